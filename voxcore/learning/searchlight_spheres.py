"""Which voxels each searchlight sphere holds."""

import numpy as np
from scipy import sparse

from voxcore.errors import UserError

LARGEST_RADIUS = 10


def sphere_neighbours(mask: np.ndarray, radius: float) -> sparse.csr_array:
    """A (voxels, voxels) matrix whose row i is 1 at the mask's voxels within `radius` of voxel i.

    Voxels are numbered as in `data[mask]`. The radius is in voxels and inclusive: 2 gives up to
    33 neighbours and 3 gives 123.
    """
    mask = np.asarray(mask, dtype=bool)
    if not 0 <= radius <= LARGEST_RADIUS:
        raise UserError(
            f"The searchlight radius is in voxels, from 0 to {LARGEST_RADIUS}; got {radius}."
        )
    reach, count = int(radius), int(mask.sum())
    padded = np.pad(mask, reach)
    number = np.full(padded.size, -1, np.int32)
    centres = np.flatnonzero(padded)
    number[centres] = np.arange(count)
    offsets = np.indices((2 * reach + 1,) * mask.ndim).reshape(mask.ndim, -1).T - reach
    offsets = offsets[(offsets**2).sum(axis=1) <= radius**2 + 1e-9]
    strides = np.cumprod((1, *padded.shape[:0:-1]))[::-1]
    neighbours = number[centres[:, None] + offsets @ strides]
    inside = neighbours >= 0
    starts = np.append(0, np.cumsum(inside.sum(axis=1))).astype(np.int32)
    members = neighbours[inside]
    return sparse.csr_array((np.ones(len(members), np.float32), members, starts), (count, count))
