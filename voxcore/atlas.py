"""MNI space: its grids, tissue maps and AAL regions, on any grid and without the network."""

import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal

import nibabel as nib
import numpy as np
from scipy import ndimage

from voxcore.errors import UserError, suggest

Shape = tuple[int, ...]
Tissue = Literal["t1", "gm", "wm"]

SPACE = "MNI152NLin2009aSym"  # nilearn's template, by its BIDS name
_DATA = Path(__file__).parent / "data"
_BOX_MM = np.array([[-78, -112, -74], [78, 78, 86]])
_OCCIPITAL = ("Calcarine", "Cuneus", "Lingual", "Occipital")
GROUPS = {
    "occipital": _OCCIPITAL,
    "visual": (*_OCCIPITAL, "Fusiform"),
    "motor": ("Precentral", "Postcentral", "Supp_Motor_Area", "Paracentral_Lobule", "Rolandic"),
    "cerebellum": ("Cerebelum", "Vermis"),
}


def mni_grid(mm: float) -> tuple[tuple[int, int, int], np.ndarray]:
    """Shape and RAS+ affine of a grid that holds the brain and has a voxel at the origin."""
    first, last = np.floor(_BOX_MM[0] / mm), np.ceil(_BOX_MM[1] / mm)
    affine = np.diag([mm, mm, mm, 1.0])
    affine[:3, 3] = first * mm
    nx, ny, nz = (int(n) for n in last - first + 1)
    return (nx, ny, nz), affine


def coordinates(shape: Shape, affine: np.ndarray) -> np.ndarray:
    """The position in mm of every voxel, (x, y, z, 3)."""
    return np.moveaxis(np.indices(shape[:3]), 0, -1) @ affine[:3, :3].T + affine[:3, 3]


@cache
def template(tissue: Tissue, mm: Literal[1, 2] = 2) -> tuple[np.ndarray, np.ndarray]:
    """nilearn's ICBM152 T1, grey or white matter, from 0 to 1, and its affine. Read-only."""
    # Found without importing nilearn, which takes longer than most of our commands.
    spec = importlib.util.find_spec("nilearn")
    assert spec is not None and spec.origin is not None
    name = f"mni_icbm152_{tissue}_tal_nlin_sym_09a_converted.nii.gz"
    voxels, affine = _load(Path(spec.origin).parent / "datasets" / "data" / name)
    values = voxels.astype(np.float32) / np.float32(voxels.max())
    if mm == 2:
        for _ in range(3):  # a triangular filter along each axis in turn
            halved = 0.5 * values[::2]
            between = 0.25 * values[1::2]
            halved[1:] += between[: len(halved) - 1]
            halved[: len(between)] += between
            values = np.moveaxis(halved, 0, -1)
        affine = affine @ np.diag([2, 2, 2, 1])
    values = np.asfortranarray(values)
    values.flags.writeable = False
    return values, affine


def tissue_map(tissue: Tissue, shape: Shape, affine: np.ndarray) -> np.ndarray:
    """A template on a grid whose affine leads to MNI mm."""
    return _on_grid(*template(tissue), shape, affine, order=1)


def brain_mask(shape: Shape, affine: np.ndarray) -> np.ndarray:
    """The brain, ventricles included."""
    return ndimage.binary_fill_holes(tissue_map("t1", shape, affine) > 0.2)


def grey_mask(shape: Shape, affine: np.ndarray, threshold: float = 0.3) -> np.ndarray:
    """Voxels whose probability of grey matter is above the threshold."""
    return tissue_map("gm", shape, affine) > threshold


@cache
def region_names() -> tuple[str, ...]:
    """AAL's 116 names: label k is `region_names()[k - 1]`. The first 90 are cerebral."""
    return tuple((_DATA / "aal.txt").read_text(encoding="utf-8").split())


def region_labels(names: str | Iterable[str]) -> list[int]:
    """Labels for AAL names ("Insula_L"), their first words ("Insula") or `GROUPS`, in any case."""
    known = [name.lower() for name in region_names()]
    found: set[int] = set()
    for name in [names] if isinstance(names, str) else names:
        for stem in (stem.lower() for stem in GROUPS.get(name.lower(), (name,))):
            # Both sides of a whole name win: "Frontal_Mid" does not take in "Frontal_Mid_Orb".
            matches = [k for k, n in enumerate(known, 1) if n in (stem, f"{stem}_l", f"{stem}_r")]
            matches = matches or [k for k, n in enumerate(known, 1) if n.startswith(f"{stem}_")]
            if not matches:
                hint = suggest(name, [*GROUPS, *region_names()])
                raise UserError(f"'{name}' is not a region of the AAL atlas. {hint}")
            found.update(matches)
    return sorted(found)


def label_image(shape: Shape, affine: np.ndarray, dilate_mm: float = 0) -> np.ndarray:
    """AAL labels (0 for none). Unlabelled voxels within `dilate_mm` take the nearest label."""
    labels, source = _aal()
    result = _on_grid(labels, source, shape, affine, order=0)
    if dilate_mm > 0:
        empty = np.nonzero(result == 0)
        points = _aal_voxels(shape, affine)[empty]
        nearest = np.zeros(len(points), labels.dtype)
        for offset in _offsets(dilate_mm)[::-1]:
            found = _look_up(labels, points + offset)
            nearest = np.where(found > 0, found, nearest)
        result[empty] = nearest
    return result


def region_mask(
    names: str | Iterable[str], shape: Shape, affine: np.ndarray, dilate_mm: float = 0
) -> np.ndarray:
    """Voxels in any of the regions or groups (see `region_labels`), or within `dilate_mm`."""
    labels, source = _aal()
    chosen = np.zeros(len(region_names()) + 1, bool)
    chosen[region_labels(names)] = True
    inside = chosen[labels]
    if dilate_mm > 0 and inside.any():
        margin = int(np.ceil(dilate_mm))
        inside = np.pad(inside, margin)
        source = source.copy()
        source[:3, 3] -= source[:3, :3] @ np.full(3, margin)
        extent = ndimage.find_objects(inside.view(np.uint8))[0]
        box = tuple(slice(side.start - margin, side.stop + margin) for side in extent)
        inside[box] = _dilated(inside[box], dilate_mm)
    return _on_grid(inside.view(np.uint8), source, shape, affine, order=0) > 0


def name_at(point_mm: Iterable[float], within_mm: float = 6) -> str:
    """The AAL region at or nearest to an MNI position, or "" if none is near."""
    affine = np.eye(4)
    affine[:3, 3] = list(point_mm)
    labels = _look_up(_aal()[0], _aal_voxels((1, 1, 1), affine)[0, 0] + _offsets(within_mm))
    labels = labels[labels > 0]
    return region_names()[labels[0] - 1] if len(labels) else ""


def _load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    image = nib.Nifti1Image.from_filename(path)
    return np.asarray(image.dataobj.get_unscaled()), image.affine  # type: ignore[attr-defined]


@cache
def _aal() -> tuple[np.ndarray, np.ndarray]:
    return _load(_DATA / "aal.nii.gz")


def _aal_voxels(shape: Shape, affine: np.ndarray) -> np.ndarray:
    return np.floor(coordinates(shape, np.linalg.inv(_aal()[1]) @ affine) + 0.5).astype(int)


def _look_up(labels: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Labels at (n, 3) voxels. The atlas has an empty rim, so clipping gives 0 outside it."""
    return labels[tuple(np.clip(voxels, 0, np.array(labels.shape) - 1).T)]


def _offsets(radius: float) -> np.ndarray:
    """The whole-number steps within a radius, nearest first, (n, 3)."""
    reach = int(radius)
    steps = np.indices((2 * reach + 1,) * 3).reshape(3, -1).T - reach
    lengths = np.linalg.norm(steps, axis=1)
    return steps[np.argsort(lengths, kind="stable")[: np.sum(lengths <= radius)]]


def _dilated(mask: np.ndarray, radius: float) -> np.ndarray:
    """Exact dilation by a ball, from squared distances spread along one axis at a time."""
    squared = np.where(mask, np.int16(0), np.int16(16000))
    for axis in range(3):
        before = np.moveaxis(squared.copy(), axis, 0)
        after = np.moveaxis(squared, axis, 0)
        for step in range(1, int(radius) + 1):
            np.minimum(after[step:], before[:-step] + step**2, out=after[step:])
            np.minimum(after[:-step], before[step:] + step**2, out=after[:-step])
    return squared <= radius**2


def _on_grid(
    values: np.ndarray, source: np.ndarray, shape: Shape, affine: np.ndarray, order: int
) -> np.ndarray:
    matrix = np.linalg.inv(source) @ affine
    return ndimage.affine_transform(values, matrix, output_shape=tuple(shape[:3]), order=order)
