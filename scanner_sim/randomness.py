"""Seeded random streams, and noise that is smooth in space and time."""

import hashlib
from functools import cache

import numpy as np
from scipy import special

from scanner_sim import kernels

FWHM_PER_SIGMA = 2.3548


def generator(*keys: object) -> np.random.Generator:
    """A stream that depends on its keys alone, so no order of work can change the data."""
    digest = hashlib.sha256("\x1f".join(map(str, keys)).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


@cache
def _normal_quantiles() -> np.ndarray:
    return special.ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.float32)


def white_noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Standard normal float32 values (within ±4.3), several times faster than NumPy's."""
    count = int(np.prod(shape))
    bits = rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)
    return kernels.look_up(_normal_quantiles(), bits[:count]).reshape(shape)


class SmoothNoise:
    """Fields of unit variance with a Gaussian spatial kernel, each correlated with the last.

    Noise is drawn on a lattice just fine enough for the kernel and spread to the voxels by one
    small matrix product an axis, so a smoother field is also a cheaper one.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        voxel_mm: np.ndarray,
        fwhm_mm: float,
        rng: np.random.Generator,
        correlation: float = 0.0,
    ) -> None:
        self._spread = [_spread(n, fwhm_mm / mm) for n, mm in zip(shape, voxel_mm, strict=True)]
        self._last_axis = np.ascontiguousarray(self._spread[2].T)
        self._rng = rng
        self._correlation = float(correlation)
        self._state = white_noise(tuple(matrix.shape[1] for matrix in self._spread), rng)

    def next(self) -> np.ndarray:
        state = self._state
        state *= self._correlation
        state += (1 - self._correlation**2) ** 0.5 * white_noise(state.shape, self._rng)
        slices = (self._spread[0] @ state.reshape(len(state), -1)).reshape(-1, *state.shape[1:])
        rows = self._spread[1] @ slices
        return (rows.reshape(-1, rows.shape[2]) @ self._last_axis).reshape(*rows.shape[:2], -1)


def _spread(voxels: int, fwhm: float) -> np.ndarray:
    """(voxels, lattice points) weights whose rows have unit length. `fwhm` is in voxels."""
    step = max(1.0, fwhm / 1.3)
    lattice = np.arange(-step, voxels + step, step)
    weights = np.exp(-0.5 * ((np.arange(voxels)[:, None] - lattice) * FWHM_PER_SIGMA / fwhm) ** 2)
    weights[weights < 1e-4] = 0  # subnormal numbers would slow the products tenfold
    return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)
