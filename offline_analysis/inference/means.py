"""Means over people, along the first axis. NaN marks someone who has no value."""

import numpy as np
from scipy import special


def mean_known(values: np.ndarray | list, axis: int = 0) -> np.ndarray:
    """The mean of the values that are not NaN, and NaN if there are none."""
    count = (~np.isnan(values)).sum(axis=axis)
    return np.nansum(values, axis=axis) / np.where(count > 0, count, np.nan)


def standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean; NaN for fewer than two values."""
    return np.sqrt(mean_known((values - mean_known(values)) ** 2) / _degrees(values))


def t_interval(values: np.ndarray) -> np.ndarray:
    """(2, ...): Student's 95% interval of the mean."""
    half = special.stdtrit(_degrees(values), 0.975) * standard_error(values)
    return np.array([mean_known(values) - half, mean_known(values) + half])


def t_test_p(values: np.ndarray) -> float | None:
    """Two-sided, of (people,) against zero; None for one person or no spread."""
    if not (error := standard_error(values)) > 0:
        return None
    return float(2 * special.stdtr(_degrees(values), -abs(mean_known(values)) / error))


def _degrees(values: np.ndarray) -> np.ndarray:
    count = (~np.isnan(values)).sum(axis=0)
    return np.where(count > 1, count - 1, np.nan)
