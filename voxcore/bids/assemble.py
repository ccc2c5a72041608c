"""Putting one run together from its images and all the files that apply to them."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from voxcore.bids.images import open_image
from voxcore.bids.layout import Entities, File, Layout, read_json
from voxcore.bids.run import Run
from voxcore.errors import UserError

_SECONDS = {"msec": 1e-3, "usec": 1e-6}


def _own(paths: list[Path], entities: Entities) -> Path | None:
    """The most specific file, unless it belongs to another take of the run."""
    for path in reversed(paths):
        theirs = File.parse(path).entities
        if "sub" not in theirs or "take" not in entities.get("acq", "") or "acq" in theirs:
            return path
    return None


def assemble_run(files: list[File], layout: Layout, raw: Layout | None, notes: list[str]) -> Run:
    """The run whose image, or echoes, are `files`. A derivative inherits from `raw` too."""
    file, entities = files[0], files[0].entities
    if len({each.entities.get("echo") for each in files}) < len(files):
        raise UserError(f"{file.path} and {files[1].path.name} name the same run. Remove one.")
    layouts = [raw, layout] if raw else [layout]
    sidecar: dict[str, Any] = {}
    for each in layouts:
        sidecar |= each.sidecar(entities, "bold")
    image = open_image(file.path)
    if image.ndim != 4:
        raise UserError(f"{file.path} has shape {image.shape}, but a run needs four dimensions.")

    echoes = [(f.path, layout.sidecar(f.entities, "bold").get("EchoTime", 0)) for f in files]
    if len(files) > 1 and not all(echo_time for _, echo_time in echoes):
        raise UserError(f"{file.path}: add EchoTime to each echo's sidecar, to combine them.")
    events = [path for each in layouts for path in each.inherited(entities, "events.tsv")]
    confounds = layout.inherited(
        entities | {"desc": "confounds"}, "timeseries.tsv", "regressors.tsv"
    )
    masks = layout.inherited(entities | {"desc": "brain"}, "mask.nii.gz", "mask.nii")
    masks = [
        path for path in masks if File.parse(path).entities.get("space") == entities.get("space")
    ]
    tr = _repetition_time(file.path, image, sidecar, notes)
    _check_slice_timing(file.path, sidecar, tr)
    axis = image.header.get_dim_info()[2]
    if axis in (0, 1) and len(sidecar.get("SliceTiming") or ()) == image.shape[axis]:
        sidecar.setdefault("SliceEncodingDirection", "ij"[axis])  # BIDS falls back on the header
    events_path = _own(events, entities)
    delay = _events_delay(events_path, sidecar, notes)
    return Run(
        name=file.run_name,
        path=file.path,
        tr=tr,
        shape=image.shape,
        affine=image.affine,
        sidecar=sidecar,
        space=file.space,
        simulated=bool(sidecar.get("Simulated") or layout.description.get("Simulated")),
        events_path=events_path,
        confounds_path=_own(confounds, entities),
        mask_path=_own(masks, entities),
        t1=_anatomy(layouts, entities),
        echoes=tuple(echoes) if len(files) > 1 else (),
        events_delay=delay,
        notes=tuple(notes),
    )


def _events_delay(path: Path | None, sidecar: dict[str, Any], notes: list[str]) -> float:
    """The service may find that a task began late, but never changes the console's own file."""
    delay = sidecar.get("TaskStartedAt")
    if path is None or not delay or "OnsetsShiftedBy" in read_json(path.with_suffix(".json")):
        return 0.0
    if not isinstance(delay, int | float):
        raise UserError(f"{path}: its run's TaskStartedAt is {delay!r}, not a number of seconds.")
    notes.append(
        f"{path.name}: the task began {delay:g} s after the scan; that is added to onsets."
    )
    return float(delay)


def _anatomy(layouts: list[Layout], entities: Entities) -> Path | None:
    """The person's T1, from the same day if there is one."""
    files = [
        file
        for layout in layouts
        for file in layout.images("anat", "T1w", entities["sub"])
        if "space" not in file.entities
    ]
    files.sort(key=lambda file: file.entities.get("ses") != entities.get("ses"))
    return files[0].path if files else None


def _repetition_time(
    path: Path, image: nib.Nifti1Image, sidecar: dict[str, Any], notes: list[str]
) -> float:
    unit = image.header.get_xyzt_units()[1]
    header = float(image.header.get_zooms()[3]) * _SECONDS.get(unit, 1.0)
    unset = header in (0.0, 1.0)  # what tools write when they don't know
    stated = sidecar.get("RepetitionTime")
    if stated is None:
        if unset or unit == "unknown" or header > 30 or "VolumeTiming" in sidecar:
            raise UserError(f'{path} has no TR. Add "RepetitionTime", in seconds, to its sidecar.')
        notes.append(f"{path.name} has no RepetitionTime; its header's {header:g} s is used.")
        return round(header, 6)
    if not isinstance(stated, int | float) or not 0 < stated <= 30:
        raise UserError(f"{path}: RepetitionTime is {stated!r}, but must be a number of seconds.")
    if not np.isclose([header, header / 1000], stated, rtol=1e-3).any():
        if not unset:
            raise UserError(
                f"{path}: the header's TR is {header:g} s, but the sidecar's RepetitionTime is "
                f"{stated:g} s. Check the scan protocol and correct the one that is wrong."
            )
        notes.append(
            f"{path.name}: the header's TR of {header:g} s is taken for a placeholder, and the "
            f"sidecar's {stated:g} s is used."
        )
    return float(stated)


def _check_slice_timing(path: Path, sidecar: dict[str, Any], tr: float) -> None:
    times = sidecar.get("SliceTiming") or []
    if not isinstance(times, list) or not all(
        isinstance(time, int | float) and 0 <= time <= tr for time in times
    ):
        raise UserError(
            f"{path}: SliceTiming must list seconds between 0 and the TR of {tr:g} s. Correct the "
            "sidecar; milliseconds are a common cause."
        )
