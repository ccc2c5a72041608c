"""Refining a warp by greedy diffeomorphic demons (Vercauteren et al. 2009).

A step of ANTs' SyN on a 2 mm grid takes seconds, so SyN finds the coarse warp and this adds the
detail. Fields are (3, x, y, z) displacements in voxels, from the fixed image to the moving one.
"""

import numpy as np

from voxcore.imaging.sampling import resample
from voxcore.imaging.smoothing import Smoother

_WINDOW = 5.0  # FWHM in voxels within which brightness and contrast are matched
_FAINT = 0.05  # contrast, as a share of the brain's brightness, below which detail is noise
_DAMPING = 0.05
_STRIDE = 1.5  # damping and smoothing shorten a step, which this makes up for
_INVERSION_STEPS = 12


def refine(
    fixed: np.ndarray,
    moving: np.ndarray,
    seen: np.ndarray,
    field: np.ndarray,
    steps: int,
    fluid: float,
    elastic: float,
) -> np.ndarray:
    """A better `field` between two images (x, y, z) whose tissue has a brightness of about 1.

    Only voxels of `moving` that are `seen` pull. Each update is smoothed by `fluid`, and the whole
    field by `elastic`, both FWHM in voxels.
    """
    window, update, whole = (Smoother(fixed.shape, (1, 1, 1), w) for w in (_WINDOW, fluid, elastic))
    fixed, moving, seen = (np.asfortranarray(x, np.float32) for x in (fixed, moving, seen))
    grid, field = _stack(np.indices(fixed.shape)), _stack(field)

    def detail(image: np.ndarray) -> np.ndarray:
        centred = image - window(image)
        return centred / np.sqrt(window(centred * centred) + np.float32(_FAINT**2))

    target = detail(fixed)
    for _ in range(steps):
        places = grid + field
        warped = detail(_sample(moving, places))
        weight = _sample(seen, places)
        slopes = np.gradient(np.float32(0.5) * (target + warped))
        error = (target - warped) * weight
        # A Gauss-Newton step for each neighbourhood; the error's own square keeps it short.
        stiffness = update(sum(s * s for s in slopes) * weight + error * error) + _DAMPING
        step = _stack([update(error * slope) / stiffness for slope in slopes]) * np.float32(_STRIDE)
        places = grid + step
        field = _stack([whole(s + _sample(f, places)) for s, f in zip(step, field, strict=True)])
    return field


def inverse(field: np.ndarray) -> np.ndarray:
    """The field that undoes `field`, by damped fixed-point iteration."""
    grid, field = _stack(np.indices(field.shape[1:])), _stack(field)
    back = -field
    for _ in range(_INVERSION_STEPS):
        places = grid + back
        back -= np.float32(0.6) * (back + _stack([_sample(part, places) for part in field]))
    return back


def _stack(parts: np.ndarray | list[np.ndarray]) -> np.ndarray:
    """(3, x, y, z) float32 with each part in Fortran order, so that kernels copy nothing."""
    stacked = np.empty((3, *parts[0].shape[::-1]), np.float32).transpose(0, 3, 2, 1)
    for out, part in zip(stacked, parts, strict=True):
        out[...] = part
    return stacked


def _sample(image: np.ndarray, places: np.ndarray) -> np.ndarray:
    points = places.transpose(0, 3, 2, 1).reshape(3, -1).T
    return resample(image, points, cubic=False).reshape(image.shape, order="F")
