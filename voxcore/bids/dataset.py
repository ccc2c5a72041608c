"""Finding the runs of raw BIDS, voxloop recordings and fMRIPrep derivatives."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from voxcore.bids.images import open_image
from voxcore.bids.layout import Entities, File, Layout, read_json
from voxcore.bids.names import RunName
from voxcore.bids.run import Run
from voxcore.errors import UserError, suggest

_PREFERRED_SPACES = ("MNI152NLin2009cAsym", "MNI", "T1w", "native")
_SECONDS = {"msec": 1e-3, "usec": 1e-6}


def find_runs(
    root: Path | str,
    task: str | None = None,
    subjects: Iterable[str] | None = None,
    space: str | None = None,
    *,
    raw_root: Path | str | None = None,
) -> list[Run]:
    """The functional runs under `root`, by subject, session, task and run; never empty.

    `space` is "mni", "native" or a label such as "MNI152NLin6Asym:res-2", and is looked for in
    `root/derivatives` too. Without it, raw runs are preferred, then MNI, then the person's own
    space. A derivative takes events from its raw data set, which `raw_root` can name. Of a
    repeated run only the last completed take is returned, and its `notes` say so.
    """
    root = Path(root).absolute()  # cluster workers have another working directory
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the BIDS folder that holds sub-*.")
    layout, files = _locate(root, space)
    files = _keep(files, "task", [task] if task else None, root)
    if subjects is not None:
        files = _keep(files, "sub", [label.removeprefix("sub-") for label in subjects], root)
    files = _one_space(files)
    raw = (
        Layout(Path(raw_root).absolute())
        if raw_root
        else layout.source()
        if _space(files[0])
        else None
    )

    by_name: dict[RunName, list[File]] = defaultdict(list)
    for file in files:
        by_name[_name(file)].append(file)
    takes: dict[RunName, list[RunName]] = defaultdict(list)
    for name in sorted(by_name, key=_order):
        takes[replace(name, take=1)].append(name)

    runs = []
    for names in takes.values():
        completed = [name for name in names if _completed(by_name[name][0], layout)]
        chosen = (completed or names)[-1]
        notes = [
            f"{name.stem} was passed over for take {chosen.take} of the same run."
            for name in names
            if name != chosen
        ]
        if not completed:
            notes.append(f"{chosen.stem} did not end normally; what was recorded is used.")
        runs.append(_run(chosen, by_name[chosen], layout, raw, notes))
    return runs


def absent_runs(root: Path | str, runs: Sequence[Run]) -> list[RunName]:
    """Runs of these people and tasks that have events but no image, or leave a gap in numbers."""
    present = {replace(run.name, take=1) for run in runs}
    expected = {replace(name, run=n) for name in present for n in range(1, name.run or 0)}
    # Some labs number runs across tasks or days, so only a number that nothing has is a gap.
    layout = Layout(Path(root))
    taken = {(f.entities["sub"], f.entities.get("run")) for f in layout.images("func", "bold")}
    taken |= {(name.subject, str(name.run)) for name in present}
    expected = {name for name in expected if (name.subject, str(name.run)) not in taken}
    wanted = {(name.subject, name.task) for name in present}
    for folder in {run.events_path.parent for run in runs if run.events_path}:
        for file in layout.listing(folder):
            whose = file.entities.get("sub"), file.entities.get("task")
            if file.ending == "events.tsv" and whose in wanted and "run" in file.entities:
                expected.add(replace(_name(file), take=1))
    used = {(name.subject, name.session, name.task, name.run) for name in present}
    return sorted(
        (n for n in expected if (n.subject, n.session, n.task, n.run) not in used), key=_order
    )


def _order(name: RunName) -> tuple:
    session = (name.session or "").zfill(12)
    return (name.subject, session, name.task, name.run or 0, name.acquisition or "", name.take)


def _space(file: File) -> str | None:
    return file.entities.get("space", "native" if "desc" in file.entities else None)


def _grid(file: File) -> str:
    """The space with its cohort and resolution, spelt as in fMRIPrep's --output-spaces."""
    extras = [f":{key}-{file.entities[key]}" for key in ("cohort", "res") if key in file.entities]
    return (_space(file) or "raw") + "".join(extras)


def _in_space(file: File, space: str) -> bool:
    label, *extras = space.lower().replace("res-0", "res-").split(":")
    own, *own_extras = _grid(file).lower().split(":")
    if label == "native":
        return own in ("native", "t1w", "anat", "func", "boldref", "individual", "scanner")
    return (own.startswith("mni") if label == "mni" else own == label) and (
        set(extras) <= set(own_extras)
    )


def _locate(root: Path, space: str | None) -> tuple[Layout, list[File]]:
    seen: set[str] = set()
    for folder in (root, *sorted(root.glob("derivatives/*/"))):
        layout = Layout(folder)
        files = [
            file
            for file in layout.images("func", "bold")
            if "task" in file.entities and file.entities.get("part", "mag") == "mag"
        ]
        seen |= {_grid(file) for file in files}
        if files := [file for file in files if space is None or _in_space(file, space)]:
            return layout, files
    if space and seen:
        raise UserError(f"{root} has no runs in space '{space}'. {suggest(space, sorted(seen))}")
    raise UserError(
        f"{root} holds no runs named like sub-01/func/sub-01_task-NAME_bold.nii.gz. Give the top "
        "folder of a BIDS data set or of fMRIPrep's output."
    )


def _keep(files: list[File], key: str, wanted: Sequence[str] | None, root: Path) -> list[File]:
    if not wanted:
        return files
    present = sorted({file.entities[key] for file in files})
    for label in wanted:
        if label not in present:
            raise UserError(f"{root} has no runs of {key}-{label}. {suggest(label, present)}")
    return [file for file in files if file.entities[key] in wanted]


def _one_space(files: list[File]) -> list[File]:
    """Keep one version of every run, the same for all."""

    def rank(file: File) -> tuple:
        space = _space(file)
        likes = [not (space or "").startswith(start) for start in _PREFERRED_SPACES]
        description = file.entities.get("desc", "preproc")
        return (space is not None, description != "preproc", likes, _grid(file), description)

    best = min(map(rank, files))
    kept = [file for file in files if rank(file) == best]
    # fMRIPrep may write single echoes beside their combination.
    combined = {_name(file) for file in kept if "echo" not in file.entities}
    return [file for file in kept if "echo" not in file.entities or _name(file) not in combined]


def _name(file: File) -> RunName:
    entities = file.entities
    # Entities that RunName lacks still tell runs apart, so they join the acquisition label.
    acquisition = "".join(key + entities[key] for key in ("ce", "rec", "dir") if key in entities)
    labels = entities | {"acq": acquisition + entities.get("acq", "")}
    pairs = [f"{k}-{labels[k]}" for k in ("sub", "ses", "task", "acq", "run") if labels.get(k)]
    return RunName.parse("_".join(pairs) + "_bold.nii.gz")


def _completed(file: File, layout: Layout) -> bool:
    return all(
        layout.sidecar(file.entities, suffix).get("Completed", True)
        for suffix in ("bold", "events")
    )


def _own(paths: list[Path], entities: Entities) -> Path | None:
    """The most specific file, unless it belongs to another take of the run."""
    for path in reversed(paths):
        theirs = File.parse(path).entities
        if "sub" not in theirs or "take" not in entities.get("acq", "") or "acq" in theirs:
            return path
    return None


def _run(
    name: RunName, files: list[File], layout: Layout, raw: Layout | None, notes: list[str]
) -> Run:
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
    events_path = _own(events, entities)
    delay = _events_delay(events_path, sidecar, notes)
    return Run(
        name=name,
        path=file.path,
        tr=tr,
        shape=image.shape,
        affine=image.affine,
        sidecar=sidecar,
        space=_space(file),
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
