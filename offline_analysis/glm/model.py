"""Least squares with AR(1) noise, for all voxels at once.

The estimator is nilearn's: each voxel's coefficient ρ comes from its ordinary residuals, in steps
of 0.01, and the model is fitted again after whitening by W = I − ρL, where L delays by a volume.
But nothing is whitened here. With S = L + Lᵀ, take an orthonormal basis U of the design in which
UᵀSU = diag(λ), and let u be its last row. Then

    UᵀWᵀWU = diag(1 + ρ² − ρλ) − ρ²uuᵀ,

which the Sherman-Morrison formula inverts, so a fit needs only the products UᵀY and UᵀSY.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numba
import numpy as np
import pandas as pd
from scipy import special

from voxcore.errors import UserError, suggest

Noise = Literal["ar1", "ols"]
Weights = str | Mapping[str, float]

_STEPS = 100  # of ρ between 0 and 1
_BLOCK = 1024  # voxels at a time, so that their products stay in the processor's cache
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Contrast:
    """An effect and its variance, (voxels,) each."""

    effect: np.ndarray
    variance: np.ndarray
    dof: float

    @property
    def t(self) -> np.ndarray:
        """0 where a voxel never varies."""
        spread = np.sqrt(self.variance)
        return np.divide(self.effect, spread, out=np.zeros_like(spread), where=spread > 0)

    @property
    def p(self) -> np.ndarray:
        """One-sided and uncorrected."""
        return special.stdtr(self.dof, -self.t.astype(float))

    @property
    def z(self) -> np.ndarray:
        t = self.t.astype(float)
        return -np.sign(t) * special.ndtri(np.maximum(special.stdtr(self.dof, -np.abs(t)), 1e-300))


class _Basis:
    """What a fit needs of the design alone."""

    def __init__(self, design: pd.DataFrame) -> None:
        matrix = design.to_numpy(float)
        if not np.isfinite(matrix).all():
            raise UserError("The design matrix holds NaN or infinite values.")
        if not (np.ptp(matrix, axis=0) == 0)[matrix[0] != 0].any():
            raise UserError("The design matrix needs a constant column.")
        self.names = [str(name) for name in design]
        lengths = np.linalg.norm(matrix, axis=0)
        self.lengths = np.where(lengths > 0, lengths, 1.0)  # rank must not depend on units
        left, singular, right = np.linalg.svd(matrix / self.lengths, full_matrices=False)
        rank = int(np.sum(singular > _NEGLIGIBLE * singular[0]))
        self.dof = len(matrix) - rank
        if self.dof < 1:
            raise UserError(
                f"The design has {rank} independent regressors for {len(matrix)} volumes. Use "
                "fewer conditions, delays or confounds."
            )
        left, self.row_space = left[:, :rank], right[:rank]
        neighbours = np.zeros_like(left)
        neighbours[1:] += left[:-1]
        neighbours[:-1] += left[1:]
        self.eigenvalues, rotation = np.linalg.eigh(left.T @ neighbours)
        self.vectors = left @ rotation
        self.projector = np.vstack([self.vectors.T, (neighbours @ rotation).T]).astype(np.float32)
        self.to_betas = (self.row_space.T / singular[:rank]) @ rotation / self.lengths[:, None]
        self.constant = self.vectors.sum(axis=0)

    def variance_factors(self, contrast: np.ndarray) -> np.ndarray:
        """cᵀ(UᵀWᵀWU)⁻¹c for every step of ρ, from −0.99 to 0.99."""
        rho = np.arange(1 - _STEPS, _STEPS) / _STEPS
        inverse = 1 / (1 + rho[:, None] ** 2 - np.outer(rho, self.eigenvalues))
        last = self.vectors[-1]
        correction = (rho * (inverse @ (contrast * last))) ** 2 / (1 - rho**2 * (inverse @ last**2))
        return inverse @ contrast**2 + correction


class Fit:
    """One design fitted to one run. `rho` and `noise_variance` are (voxels,)."""

    def __init__(
        self, basis: _Basis, coordinates: np.ndarray, steps: np.ndarray, variance: np.ndarray
    ) -> None:
        self._basis, self._coordinates, self._steps = basis, coordinates, steps
        self.names, self.dof, self.noise_variance = basis.names, basis.dof, variance

    @property
    def rho(self) -> np.ndarray:
        return self._steps / _STEPS

    def estimable(self, weights: Weights) -> bool:
        """Whether the design has these regressors, and can tell this contrast from the rest."""
        if not _as_mapping(weights).keys() <= set(self.names):
            return False
        vector, rows = self._vector(weights) / self._basis.lengths, self._basis.row_space
        outside = vector - rows.T @ (rows @ vector)
        return bool(np.linalg.norm(outside) <= 1e-4 * np.linalg.norm(vector))

    def betas(self, names: Sequence[str] | None = None) -> np.ndarray:
        """(names, voxels); NaN for a regressor that is absent or not estimable in this run."""
        names = self.names if names is None else names
        rows = np.full((len(names), len(self._coordinates)), np.nan, np.float32)
        for row, name in zip(rows, names, strict=True):
            if self.estimable(name):
                row[:] = self._basis.to_betas[self.names.index(name)]
        return rows @ self._coordinates

    def contrast(self, weights: Weights) -> Contrast:
        """One regressor by name, or a weighted sum such as {"old": 1, "new": -1}."""
        vector = self._vector(weights) @ self._basis.to_betas
        if not self.estimable(weights):
            raise UserError(
                f"The contrast {weights} can't be estimated, because other regressors add up to "
                "the same time course. Drop or merge regressors."
            )
        factors = self._basis.variance_factors(vector).astype(np.float32)
        variance = self.noise_variance * factors[self._steps + (_STEPS - 1)]
        return Contrast(vector.astype(np.float32) @ self._coordinates, variance, self.dof)

    def residuals(self, series: "Series") -> np.ndarray:
        """(volumes, voxels): what the model leaves of the series it was fitted to, not whitened."""
        centred = self._coordinates - np.outer(np.float32(self._basis.constant), series.mean)
        return series.centred - self._basis.vectors.astype(np.float32) @ centred

    def _vector(self, weights: Weights) -> np.ndarray:
        vector = np.zeros(len(self.names))
        for name, weight in _as_mapping(weights).items():
            if name not in self.names:
                raise UserError(
                    f"The design has no regressor '{name}'. {suggest(name, self.names)}"
                )
            vector[self.names.index(name)] = weight
        return vector


class Series:
    """A run's (volumes, voxels), ready for any number of designs.

    `percent` rescales each voxel to percent of its mean, unless the data are already centred.
    """

    def __init__(self, data: np.ndarray, percent: bool = False) -> None:
        data = np.ascontiguousarray(data, np.float64 if data.dtype == np.float64 else np.float32)
        self.mean, spread, self._lagged = _moments(data)
        if not np.isfinite(spread).all():
            raise UserError("The data hold NaN or infinite values. Mask those voxels out.")
        varying = spread > 0
        scale = np.ones_like(self.mean)
        positive = self.mean > np.sqrt(spread / len(data))
        if percent := percent and 2 * np.sum(positive & varying) > np.sum(varying):
            scale = np.divide(100, self.mean, out=np.zeros_like(scale), where=self.mean > 0)
        self.centred = _centre(data, self.mean, scale)
        self._squares, self._lagged = spread * scale**2, self._lagged * scale**2
        self.mean = np.zeros(len(scale), np.float32) if percent else self.mean.astype(np.float32)

    def fit(self, design: pd.DataFrame, noise: Noise = "ar1") -> Fit:
        if noise not in ("ar1", "ols"):
            raise UserError(f"Unknown noise model '{noise}'. Choose from: ar1, ols.")
        n_volumes, n_voxels = self.centred.shape
        if len(design) != n_volumes:
            raise UserError(f"The design has {len(design)} rows for {n_volumes} volumes.")
        basis = _Basis(design)
        coordinates = np.empty((len(basis.eigenvalues), n_voxels), np.float32)
        steps, variance = np.empty(n_voxels, np.int16), np.empty(n_voxels, np.float32)
        for start in range(0, n_voxels, _BLOCK):
            block = slice(start, start + _BLOCK)
            coordinates[:, block], steps[block], variance[block] = _solve(
                basis.projector @ self.centred[:, block],
                self._squares[block],
                self._lagged[block],
                self.centred[-1, block].astype(float),
                self.mean[block],
                basis.eigenvalues,
                basis.vectors[-1],
                basis.constant,
                _STEPS * n_volumes / (n_volumes - 1) if noise == "ar1" else 0.0,
            )
        return Fit(basis, coordinates, steps, variance / np.float32(basis.dof))


def fit_glm(data: np.ndarray, design: pd.DataFrame, noise: Noise = "ar1") -> Fit:
    """Fit (volumes, voxels) in their own units. For several designs, make one `Series`."""
    return Series(data).fit(design, noise)


def combine(fits: Iterable[Fit], weights: Weights) -> Contrast | None:
    """Fixed effects: a contrast's mean over the runs that can estimate it; None if none can."""
    parts = [fit.contrast(weights) for fit in fits if fit.estimable(weights)]
    if not parts:
        return None
    return Contrast(
        np.mean([part.effect for part in parts], axis=0),
        np.mean([part.variance for part in parts], axis=0) / len(parts),
        sum(part.dof for part in parts),
    )


def _as_mapping(weights: Weights) -> Mapping[str, float]:
    return {weights: 1.0} if isinstance(weights, str) else weights


@numba.njit(cache=True, nogil=True)
def _moments(data: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each voxel's mean, and about that mean its sums of squares and of lagged products."""
    n_volumes, n_voxels = data.shape
    mean, squares, lagged = np.zeros(n_voxels), np.zeros(n_voxels), np.zeros(n_voxels)
    for t in range(n_volumes):
        for v in range(n_voxels):
            mean[v] += data[t, v]
    mean /= n_volumes
    for t in range(n_volumes):
        now, before, has_before = data[t], data[max(t - 1, 0)], 1.0 if t else 0.0
        for v in range(n_voxels):
            value = now[v] - mean[v]
            squares[v] += value * value
            lagged[v] += has_before * value * (before[v] - mean[v])
    return mean, squares, lagged


@numba.njit(cache=True, nogil=True)
def _centre(data: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    centred = np.empty(data.shape, np.float32)
    for t in range(data.shape[0]):
        for v in range(data.shape[1]):
            centred[t, v] = (data[t, v] - mean[v]) * scale[v]
    return centred


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _solve(
    products: np.ndarray,
    squares: np.ndarray,
    lagged: np.ndarray,
    final: np.ndarray,
    mean: np.ndarray,
    eigenvalues: np.ndarray,
    last: np.ndarray,
    constant: np.ndarray,
    steps_per_unit: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Coordinates in U, steps of ρ and whitened residual sums of squares, from [UᵀY; UᵀSY]."""
    rank, count = len(eigenvalues), len(squares)
    # The same three statistics for the ordinary residuals e: eᵀe, eᵀLe and their last value.
    floor = _NEGLIGIBLE**2 * squares
    squares, lagged, final = squares.copy(), lagged.copy(), final.copy()
    for k in range(rank):
        for v in range(count):
            own = np.float64(products[k, v])
            squares[v] -= own * own
            lagged[v] -= own * (products[rank + k, v] - 0.5 * eigenvalues[k] * own)
            final[v] -= own * last[k]
    steps = np.zeros(count, np.int16)
    for v in range(count):
        if squares[v] > floor[v]:
            steps[v] = int(
                min(max(steps_per_unit * lagged[v] / squares[v], 1 - _STEPS), _STEPS - 1)
            )
    rho = steps / _STEPS
    remaining = (1 + rho**2) * squares - 2 * rho * lagged - (rho * final) ** 2

    # One Newton step from the ordinary solution is exact. Its right-hand side is UᵀWᵀWe.
    change, lean = np.empty((rank, count)), np.empty((rank, count))
    along, leverage = np.zeros(count), np.zeros(count)
    for k in range(rank):
        for v in range(count):
            shifted = products[rank + k, v] - eigenvalues[k] * products[k, v]
            gradient = -rho[v] * (shifted + rho[v] * last[k] * final[v])
            inverse = 1 / (1 + rho[v] * (rho[v] - eigenvalues[k]))
            change[k, v], lean[k, v] = gradient * inverse, last[k] * inverse
            remaining[v] -= gradient * change[k, v]
            along[v] += last[k] * change[k, v]
            leverage[v] += last[k] * lean[k, v]
    extra = rho**2 * along / (1 - rho**2 * leverage)
    coordinates = np.empty((rank, count), np.float32)
    for k in range(rank):
        for v in range(count):
            step = change[k, v] + lean[k, v] * extra[v]
            coordinates[k, v] = products[k, v] + step + constant[k] * mean[v]
    return coordinates, steps, np.maximum(remaining - extra * along, floor)
