"""Philips PAR/REC: one pair for a whole run, or the real-time dump's one pair a volume."""

from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.parrec import PARRECHeader, parse_PAR_header

from realtime.sources.formats.vendor import LOCALISER, SHORTEST_3D_TR, T1_NAME
from realtime.sources.settings import ExportSettings
from realtime.sources.slabs import Incomplete, Refused, Scan, Slab, Unwanted, person_of

_MAGNITUDE = (0, 16)  # the dump calls it 16, and its phase 17
_LONGEST_TR = 20  # seconds. The dump writes seconds where the heading says milliseconds.


def recognises(head: bytes, path: Path) -> bool:
    return b"DATA DESCRIPTION FILE" in head[:200] or path.suffix.lower() == ".rec"


def partners(path: Path) -> list[Path]:
    """The names that the other file of a pair may have, the one in the same case first."""
    other = {".par": ".rec", ".rec": ".par"}.get(path.suffix.lower())
    suffixes = sorted((other, other.upper()), reverse=path.suffix.islower()) if other else []
    return [path.with_suffix(suffix) for suffix in suffixes]


def read(content: bytes, path: Path, settings: ExportSettings) -> list[Slab]:
    if path.suffix.lower() != ".par":
        raise Unwanted
    if b"END OF DATA DESCRIPTION FILE" not in content[-400:]:
        raise Incomplete
    general, rows = parse_PAR_header(StringIO(content.decode("latin-1"), newline=None))
    is_dump = general["max_dynamics"] == 1 and general["recon_nr"] == 0
    scan = _scan(general, path, is_dump, settings)

    columns, lines = rows["recon resolution"][0]
    dtype = {8: "u1", 16: "<u2"}[rows["image pixel size"][0]]
    rec = next(partner for partner in partners(path) if partner.exists())
    stored = np.fromfile(rec, dtype)
    if stored.size < (rows["index in REC file"].max() + 1) * lines * columns:
        raise Incomplete
    images = stored[: stored.size - stored.size % (lines * columns)].reshape(-1, lines, columns)

    rows = rows[np.isin(rows["image_type_mr"], _MAGNITUDE)]
    if not rows.size:
        raise Unwanted(f"{scan.title}: its phase images are passed over.")
    rows = rows[np.lexsort([rows[f"{key} number"] for key in ("slice", "echo", "dynamic scan")])]
    changes = np.diff(rows["echo number"]) | np.diff(rows["dynamic scan number"])
    groups = np.split(rows, np.flatnonzero(changes) + 1)
    # An aborted run ends in part of a volume.
    whole = [
        group for group in groups if len(set(group["slice number"])) == len(group) == scan.slices
    ]
    if not whole:
        raise Refused(f"{scan.title}: a PAR file lists no whole volume.")
    one_volume = general | dict.fromkeys(("max_dynamics", "max_echoes"), 1)
    one_volume = {key: value for key, value in one_volume.items() if key != "max_gradient_orient"}
    one_volume.pop("max_diffusion_values", None)
    affine = PARRECHeader(one_volume, whole[0]).get_affine()
    return [
        Slab.from_affine(
            scan,
            general["acq_nr"] if is_dump else int(group["dynamic scan number"][0]),
            _displayed_values(images, group),
            affine,
            echo=int(group["echo number"][0]),
            echo_time=round(
                float(group["echo_time"][0]) / (1 if is_dump and _in_seconds(general) else 1000), 6
            ),
        )
        for group in whole
    ]


def _in_seconds(general: dict[str, Any]) -> bool:
    return bool(general["repetition_time"][0] <= _LONGEST_TR)


def _displayed_values(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    stored = images[rows["index in REC file"]].T
    values = (stored * rows["rescale slope"] + rows["rescale intercept"]).astype(np.float32)
    if not np.isfinite(values).all():
        raise Incomplete
    return values


def _scan(general: dict[str, Any], path: Path, is_dump: bool, settings: ExportSettings) -> Scan:
    title = "The PAR/REC dump" if is_dump else f"Series {general['acq_nr']}"
    description = f"{general['protocol_name']} {general['tech']}"
    functional = is_dump or general["max_dynamics"] > 1 or general["epi_factor"] > 1
    if general["diffusion"] or (not functional and LOCALISER.search(description)):
        raise Unwanted(f"{title} is passed over: it is a localiser or a diffusion scan.")
    if not functional and not (general["scan_mode"] == "3D" and T1_NAME.search(description)):
        raise Unwanted(f"{title} is passed over: it is neither a functional run nor a 3D T1.")
    tr = float(general["repetition_time"][0]) / (1 if is_dump and _in_seconds(general) else 1000)
    if general["scan_mode"] == "3D" and tr < SHORTEST_3D_TR:
        tr = 0
    if functional and not (tr or settings.tr):
        raise Refused(f"{title} gives no time between volumes. State it with --tr SECONDS.")
    examination = general["exam_date"]
    person = person_of(general["patient_name"], "", "", examination)
    # An anonymised header may have no date, and then only the file's place tells runs apart.
    series = f"{general['acq_nr']}|{general['recon_nr']}|{examination or path}"
    return Scan(
        key=f"{path.parent if is_dump else series}|{examination}|{person}",
        title=title,
        tr=tr or settings.tr or 0,
        slices=general["max_slices"],
        echoes=general["max_echoes"] if functional else 1,
        volumes=None if is_dump else general["max_dynamics"],
        anatomical=not functional,
        key_is_reused=is_dump,
        person=person,
        sidecar={"Manufacturer": "Philips"}
        | ({} if is_dump else {"SeriesNumber": general["acq_nr"]}),
    )
