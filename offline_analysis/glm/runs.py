"""From a run on disk to its models, and the smoothness of what they leave."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import pandas as pd

from offline_analysis.glm.model import Fit, Noise, Series
from voxcore.bids import Run
from voxcore.errors import UserError
from voxcore.imaging import Smoother

Key = TypeVar("Key")


def load_series(run: Run, mask: np.ndarray, fwhm: float = 0, percent: bool = True) -> Series:
    """A run's voxels in `mask`, smoothed by `fwhm` mm, as percent of each voxel's mean."""
    if mask.shape != run.shape[:3]:
        raise UserError(
            f"The mask has shape {mask.shape}, but {run.path.name} has {run.shape[:3]}. Resample "
            "the mask to the run's grid."
        )
    mask = mask.astype(bool)
    if not fwhm:
        return Series(run.load_masked(mask), percent)
    data, affine = run.load()
    # Transposed, each volume is contiguous as it was stored.
    smooth = Smoother(mask.shape[::-1], np.linalg.norm(affine[:3, :3], axis=0)[::-1], fwhm)
    columns = np.ravel_multi_index(np.nonzero(mask), mask.shape, order="F")
    return Series(np.stack([smooth(volume).take(columns) for volume in data.T]), percent)


def fit_run(
    run: Run,
    designs: Mapping[Key, pd.DataFrame],
    mask: np.ndarray,
    fwhm: float = 0,
    noise: Noise = "ar1",
) -> dict[Key, Fit]:
    """Every design fitted from one reading of the run, in percent signal change."""
    series = load_series(run, mask, fwhm)
    return {name: series.fit(design, noise) for name, design in designs.items()}


def residual_smoothness(residuals: np.ndarray, mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """FWHM in mm along each axis, from residuals (volumes, voxels); NaN along a single slice.

    This is the width of the Gaussian kernel that gives white noise the same correlation between
    neighbours (Forman et al. 1995), and 0 if they are uncorrelated.
    """
    lengths = np.sqrt(np.einsum("tv,tv->v", residuals, residuals))
    unit = np.ascontiguousarray((residuals / np.where(lengths > 0, lengths, 1)).T)
    index = np.full(mask.shape, -1)
    index[mask.astype(bool)] = np.where(lengths > 0, np.arange(len(lengths)), -1)
    widths = np.full(3, np.nan)
    for axis, mm in enumerate(np.linalg.norm(affine[:3, :3], axis=0)):
        along = np.moveaxis(index, axis, 0)
        paired = (along[:-1] >= 0) & (along[1:] >= 0)
        if paired.any():
            products = np.einsum("vt,vt->v", unit[along[:-1][paired]], unit[along[1:][paired]])
            correlation = min(float(products.mean()), 1 - 1e-9)
            widths[axis] = (
                mm * np.sqrt(-2 * np.log(2) / np.log(correlation)) if correlation > 0 else 0
            )
    return widths
