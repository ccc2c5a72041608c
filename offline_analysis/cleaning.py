"""What every analysis does to a run's time series: which volumes count, and removing drift."""

import numpy as np
import pandas as pd

from voxcore.bids import Run


def unusable_volumes(run: Run, confounds: pd.DataFrame | None) -> np.ndarray:
    """(volumes,) bool: lost, or not yet steady by the sidecar or by the run's `confounds`."""
    unusable = np.arange(run.n_volumes) < run.sidecar.get("UnsteadyVolumes", 0)
    unusable[run.missing_volumes] = True
    if confounds is not None:
        unusable |= confounds.filter(like="non_steady_state").to_numpy().any(axis=1)
    return unusable


def slow_cosines(position: np.ndarray, seconds: float, period: float) -> np.ndarray:
    """(volumes, k): the constant, then each cosine with a period of at least `period` seconds.

    `position` is each volume's middle as a share of the run, which lasts `seconds`.
    """
    return np.cos(np.pi * position[:, None] * np.arange(int(2 * seconds / period + 1e-9) + 1))


def standardise(series: np.ndarray, nuisance: np.ndarray) -> np.ndarray:
    """z-scores (volumes, k) of what `nuisance` leaves; zero for a column that does not vary.

    `nuisance` (volumes, regressors) is orthonormal, and spans the constant.
    """
    level = np.abs(series.mean(axis=0))
    basis = nuisance.astype(series.dtype)
    clean = series - series[-1]  # so that float32 holds the fluctuations, not the baseline
    clean -= basis @ (basis.T @ clean)
    deviation = np.sqrt(np.einsum("tv,tv->v", clean, clean) / len(clean))
    clean *= np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-6 * level)
    return clean
