"""Gaussian smoothing, a slice at a time so that the work stays in the processor's cache."""

from collections.abc import Sequence

import numpy as np
from numba import njit

FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
_REACH_IN_SIGMAS = 3.0


class Smoother:
    """Smooths volumes of one shape by `fwhm` mm, reflecting them at their edges."""

    def __init__(self, shape: Sequence[int], voxel_mm: Sequence[float] | np.ndarray, fwhm: float):
        self.shape = tuple(shape[:3])
        self.fwhm = fwhm
        self._kernels = tuple(
            _half_kernel(fwhm / FWHM_PER_SIGMA / float(size)) for size in voxel_mm[:3]
        )

    def __call__(self, volume: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """float32 (x, y, z) in Fortran order, as `out` must be. It can't be `volume` itself."""
        if out is None:
            out = np.empty(self.shape, np.float32, order="F")
        if not volume.shape == out.shape == self.shape:
            raise ValueError(f"Expected a volume of shape {self.shape}, not {volume.shape}.")
        kx, ky, kz = self._kernels
        _smooth(np.asfortranarray(volume, np.float32).T, kx, ky, kz, out.T)
        return out


def _half_kernel(sigma: float) -> np.ndarray:
    distances = np.arange(int(_REACH_IN_SIGMAS * sigma + 0.5) + 1)
    weights = np.exp(-0.5 * (distances / max(sigma, 1e-6)) ** 2)
    return (weights / (2 * weights.sum() - 1)).astype(np.float32)


@njit(cache=True, inline="always")
def _reflect(index: int, length: int) -> int:
    index %= 2 * length
    return index if index < length else 2 * length - 1 - index


@njit(cache=True, fastmath=True)
def _scale(out: np.ndarray, weight: float, values: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = weight * values[i]


@njit(cache=True, fastmath=True)
def _add_pair(out: np.ndarray, weight: float, before: np.ndarray, after: np.ndarray) -> None:
    for i in range(out.size):
        out[i] += weight * (before[i] + after[i])


@njit(cache=True)
def _convolve(values: np.ndarray, kernel: np.ndarray, stride: int, out: np.ndarray) -> None:
    """Filter a flat array that is padded at both ends by the kernel's reach."""
    middle = (kernel.size - 1) * stride
    _scale(out, kernel[0], values[middle:])
    for k in range(1, kernel.size):
        _add_pair(out, kernel[k], values[middle - k * stride :], values[middle + k * stride :])


@njit(cache=True, nogil=True)
def _smooth(
    volume: np.ndarray, kx: np.ndarray, ky: np.ndarray, kz: np.ndarray, out: np.ndarray
) -> None:
    nz, ny, nx = volume.shape
    rx, ry = kx.size - 1, ky.size - 1
    width = nx + 2 * rx
    planes = volume.reshape(nz, ny * nx)
    across_z = np.empty(ny * nx, np.float32)
    padded = np.empty((ny + 2 * ry, width), np.float32)
    across_y = np.zeros(ny * width + 2 * rx, np.float32)
    across_x = np.empty(ny * width, np.float32)
    margins = np.concatenate((np.arange(rx), np.arange(nx + rx, width)))
    mirrored = np.array([_reflect(x - rx, nx) for x in margins], np.int64)
    for z in range(nz):
        _scale(across_z, kz[0], planes[z])
        for k in range(1, kz.size):
            _add_pair(across_z, kz[k], planes[_reflect(z - k, nz)], planes[_reflect(z + k, nz)])
        for y in range(ny + 2 * ry):
            row = across_z[_reflect(y - ry, ny) * nx :]
            inner = padded[y, rx:]
            for x in range(nx):
                inner[x] = row[x]
            for m in range(margins.size):
                padded[y, margins[m]] = row[mirrored[m]]
        _convolve(padded.ravel(), ky, width, across_y[: ny * width])
        _convolve(across_y, kx, 1, across_x)
        for y in range(ny):
            row = across_x[y * width :]
            for x in range(nx):
                out[z, y, x] = row[x]
