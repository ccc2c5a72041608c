"""Two-pass realignment, and where a grid's voxels lie in a moving head."""

import numpy as np
from nibabel.affines import apply_affine

from voxcore.imaging import Realigner, resample

_MEAN_OF = 16  # volumes; more would barely lower the noise of a smoothed reference


def grid_points(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """(n, 3) mm of a mask's voxels, in the order of `volume.T[mask.T]`, which is memory's."""
    return np.asfortranarray(apply_affine(affine, np.argwhere(mask.T)[:, ::-1]), np.float32)


def mean_image(data: np.ndarray, affine: np.ndarray, good: np.ndarray) -> np.ndarray:
    """First pass: the mean of volumes from all through the run, aligned to one of them."""
    chosen = good[np.unique(np.linspace(0, len(good) - 1, _MEAN_OF).round().astype(int))]
    # The most typical volume, as one in mid-movement or with a spike would be a poor target.
    sample = data[::2, ::2][..., chosen]
    oddness = np.abs(sample - np.median(sample, axis=3, keepdims=True)).mean(axis=(0, 1, 2))
    realigner = Realigner(data[..., chosen[np.argmin(oddness)]], affine)
    points = grid_points(np.ones(data.shape[:3], bool), affine)
    to_voxels = np.linalg.inv(affine)
    total = np.zeros(len(points), np.float32)
    for index in chosen:
        volume = data[..., index]
        total += resample(volume, points, to_voxels @ realigner.estimate(volume))
    return total.reshape(data.shape[:3], order="F") / np.float32(len(chosen))


def track(data: np.ndarray, realigner: Realigner) -> np.ndarray:
    """Second pass: (volumes, 4, 4), where a point of the reference head lies in each volume."""
    matrices = [np.eye(4)]
    for index in range(data.shape[3]):
        matrices.append(realigner.estimate(data[..., index], matrices[-1] if index else None))
    return np.array(matrices[1:])
