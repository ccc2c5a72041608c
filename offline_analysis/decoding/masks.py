"""Masks and atlases on the grid of the data. One from another space is refused, not guessed at."""

from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from offline_analysis.decoding.settings import Settings
from offline_analysis.masks import atlas_regions
from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.images import open_image, read_voxels
from voxcore.errors import UserError
from voxcore.report import Notes


def user_mask(run: Run, settings: Settings, notes: Notes) -> np.ndarray | None:
    """Boolean (x, y, z): the voxels that --mask, --regions or --atlas allow; None if no limit."""
    limits = []
    if settings.mask:
        values = _on_grid(settings.mask, run, settings, notes)
        graded = values.max() <= 1 and (values % 1).any()
        if graded:
            notes.warn(f"{settings.mask.name} holds probabilities; voxels over 0.5 are used.")
        limits.append(values > 0.5 if graded else values != 0)
    if regions := region_masks(run, settings, notes):
        limits.append(regions[0] > 0)
    if not limits:
        return None
    if not (mask := np.logical_and.reduce(limits)).any():
        raise UserError(f"The mask and regions leave no voxel of {run.path.name}.")
    return mask


def excluded(run: Run, settings: Settings, work_dir: Path) -> np.ndarray:
    """Boolean (x, y, z): the AAL regions of --exclude."""
    if not settings.exclude:
        return np.zeros(run.shape[:3], bool)
    if run.in_mni:
        return atlas.region_mask(settings.exclude, run.shape[:3], run.affine, dilate_mm=4)

    from offline_analysis.preprocess import mni_mask_to_native

    shape, affine = atlas.mni_grid(2)
    regions = atlas.region_mask(settings.exclude, shape, affine, dilate_mm=4)
    try:
        return mni_mask_to_native(regions, affine, run, work_dir)
    except UserError as error:
        raise UserError(
            f"The {' and '.join(settings.exclude)} regions can't be found, to leave them out. "
            f"{error} Or give a --mask, or keep them with --exclude none."
        ) from error


def region_masks(
    run: Run, settings: Settings, notes: Notes
) -> tuple[np.ndarray, dict[str, list[int]]] | None:
    """Labels (x, y, z), 0 outside every region, and the labels that make up each named region."""
    if settings.atlas:
        return atlas_regions(_on_grid(settings.atlas, run, settings, notes), settings.atlas)
    if not settings.regions:
        return None
    wanted = atlas.region_names() if settings.regions == ("all",) else settings.regions
    regions = {name: atlas.region_labels(name) for name in wanted}
    labels = atlas.label_image(run.shape[:3], run.affine)
    return labels * np.isin(labels, np.concatenate(list(regions.values()))), regions


def _on_grid(path: Path, run: Run, settings: Settings, notes: Notes) -> np.ndarray:
    image = open_image(path)
    if np.prod(image.shape[3:]) > 1:
        raise UserError(f"{path} has shape {image.shape}, but a mask or atlas is one volume.")
    values = np.nan_to_num(read_voxels(path), posinf=0, neginf=0).reshape((*image.shape, 1)[:3])
    if not values.any():
        raise UserError(f"{path} is empty: every voxel is zero.")
    to_mask = np.linalg.inv(image.affine) @ run.affine
    # The same voxels, perhaps cropped or stored in another order, need no judgement.
    same_voxels = np.allclose(to_mask, to_mask.round(), atol=0.02) and np.isclose(
        abs(np.linalg.det(to_mask)), 1, atol=0.02
    )
    shifted = values.shape == run.shape[:3] and not np.allclose(to_mask, np.eye(4), atol=0.02)
    shifted &= np.allclose(to_mask[:3, :3], np.eye(3), atol=0.02)
    if not same_voxels or (shifted and not run.in_mni):
        if not (settings.resample_mask or (run.in_mni and _looks_like_mni(values, image.affine))):
            where = "MNI space" if run.in_mni else "the person's own space"
            raise UserError(
                f"{path} seems to be in another space. It has "
                f"{_describe(image.shape, image.affine)}; the data, in {where}, has "
                f"{_describe(run.shape, run.affine)}. "
                + ("" if run.in_mni else "If it is in MNI space, add --space mni. ")
                + "If it does line up with the data in a viewer, add --resample-mask."
            )
        notes.warn(f"{path.name} was taken to be in the data's space, and resampled to its grid.")
    result = ndimage.affine_transform(
        values, to_mask, output_shape=run.shape[:3], order=0, mode="grid-constant"
    )
    if not result.any():
        raise UserError(f"{path} lies outside the field of view of {run.path.name}.")
    return result


def _looks_like_mni(values: np.ndarray, affine: np.ndarray) -> bool:
    upright = np.count_nonzero(np.abs(affine[:3, :3]) > 1e-3) == 3
    return upright and atlas.brain_mask(values.shape, affine)[values != 0].mean() > 0.7


def _describe(shape: tuple[int, ...], affine: np.ndarray) -> str:
    sizes = "×".join(f"{size:.3g}" for size in nib.affines.voxel_sizes(affine))
    origin = ", ".join(f"{mm:.0f}" for mm in affine[:3, 3])
    return f"{'×'.join(map(str, shape[:3]))} voxels of {sizes} mm from {origin}"
