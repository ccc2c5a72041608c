"""Masks in MNI space that studies share: where everyone has data, and what a user brings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.images import open_image, read_voxels
from voxcore.errors import UserError

_LEAST_IN_BRAIN = 0.6


def common_mask(runs: Sequence[Run]) -> np.ndarray:
    """The voxels inside every run's brain mask; the template's stands in where there is none."""
    first = runs[0]
    for run in runs:
        if run.shape[:3] != first.shape[:3] or not np.allclose(run.affine, first.affine, atol=0.01):
            raise UserError(
                f"{run.path.name} and {first.path.name} are on different grids, so their voxels "
                "can't be compared. Preprocess everyone at the same resolution."
            )
    mask = np.ones(first.shape[:3], bool)
    for path in {run.mask_path for run in runs}:
        mask &= (
            atlas.brain_mask(mask.shape, first.affine) if path is None else read_voxels(path) > 0
        )
    if not mask.any():
        raise UserError("No voxel is inside everyone's brain mask. Check the normalisation.")
    return mask


def read_mni_image(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A user's masks or labels (x, y, z, volumes) and their affine, if they are in MNI space."""
    affine, values = open_image(path).affine, np.nan_to_num(read_voxels(path), posinf=0, neginf=0)
    values = values.reshape(*(*values.shape, 1)[:3], -1)
    marked = values.any(axis=3)
    if not marked.any():
        raise UserError(f"{path} is empty: every voxel is zero.")
    inside = atlas.brain_mask(marked.shape, affine)[marked].mean()
    if inside < _LEAST_IN_BRAIN:
        raise UserError(
            f"{path} seems not to be in MNI space: only {inside:.0%} of it lies in the template's "
            "brain. Normalise it first."
        )
    return values, affine


def mni_mask(path: Path, shape: tuple[int, ...], affine: np.ndarray) -> np.ndarray:
    """A user's mask on this MNI grid. A map of probabilities counts where it is over a half."""
    values, own_affine = read_mni_image(path)
    if values.shape[3] > 1:
        raise UserError(f"{path} has {values.shape[3]} volumes, but a mask is one.")
    mask = np.abs(values[..., 0]) > 0.5
    to_own = np.linalg.inv(own_affine) @ affine
    return ndimage.affine_transform(
        mask, to_own, output_shape=shape[:3], order=0, mode="grid-constant"
    )
