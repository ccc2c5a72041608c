"""Permutation tests on maps, corrected over every voxel and time by the maximum statistic.

Maps are `(voxels,)` or `(times, voxels)`, in the order of `volume[mask]`. Every p-value is
(b + 1)/(m + 1), where b of m permutations reach the observed value.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from offline_analysis.inference.clusters import Lattice
from voxcore.errors import UserError

ALPHA = 0.05

_VALUES_A_BATCH = 1 << 20
_ROUNDING = 1e-5  # a permutation that ties with the data but for float32 rounding still counts


@dataclass(frozen=True)
class MapTest:
    """A statistic with its family-wise p-values, all in the shape of one map."""

    statistic: np.ndarray
    p_voxel: np.ndarray  # by the highest voxel of each permutation
    p_cluster: np.ndarray  # by its heaviest cluster; 1 outside clusters
    threshold: float  # the height that forms clusters
    permutations: int

    def significant(
        self, alpha: float = ALPHA, by: Literal["cluster", "voxel"] = "cluster"
    ) -> np.ndarray:
        """The statistic where it is significant, and 0 elsewhere."""
        p_values = self.p_cluster if by == "cluster" else self.p_voxel
        return np.where(p_values <= alpha, self.statistic, 0)


def tail_p(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """The p of each `observed` value against one `null` (permutations,) that they all share."""
    below = np.searchsorted(np.sort(null), observed - _ROUNDING * np.abs(observed))
    return (len(null) - below + 1) / (len(null) + 1)


def max_statistic_p(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Family-wise p of each `observed` value, given `null` (permutations, *observed.shape).

    NaN marks a test that was not made: it is left out of the family and its p is NaN.
    """
    maxima = np.where(np.isnan(null), -np.inf, null).reshape(len(null), -1).max(axis=1)
    return np.where(np.isnan(observed), np.nan, tail_p(np.asarray(observed), maxima))


def max_z_p(values: np.ndarray) -> np.ndarray:
    """Family-wise p of `values[0]` against the permutations after it, on a common z scale."""
    values = values.astype(float)
    z = (values - values.mean(axis=0)) / values.std(axis=0).clip(1e-9)
    return max_statistic_p(z[0], z[1:])


def sign_flips(people: int, permutations: int, seed: int) -> np.ndarray:
    """(flips, people) of ±1. If `permutations` allows, every pattern but the true one, once."""
    if 2**people - 1 <= permutations:
        return 1 - 2 * (np.arange(1, 2**people)[:, None] >> np.arange(people) & 1)
    return 1 - 2 * np.random.default_rng(seed).integers(2, size=(permutations, people))


def permutation_test(
    observed: np.ndarray,
    null_maps: Iterable[np.ndarray],
    mask: np.ndarray,
    threshold: float,
    two_sided: bool = False,
) -> MapTest:
    """Test a map against maps made in the same way from permuted data.

    `null_maps` may be a generator: only two numbers are kept of each. `threshold` forms the
    clusters, and must not be chosen by looking at `observed`. NaN voxels are never significant.
    """
    lattice = Lattice(mask)
    peaks, masses = [], []
    for null in null_maps:
        peaks.append(np.fmax.reduce(np.abs(null) if two_sided else null, axis=None))
        masses.append(lattice.clusters(null, threshold, two_sided)[2].max(initial=0))
    above, cluster, mass = lattice.clusters(observed, threshold, two_sided)
    p_cluster = np.ones(observed.size)
    p_cluster[above] = tail_p(mass, np.array(masses))[cluster]
    height = np.abs(observed) if two_sided else observed
    p_voxel = np.where(np.isnan(height), 1, tail_p(height, np.array(peaks)))
    return MapTest(observed, p_voxel, p_cluster.reshape(observed.shape), threshold, len(peaks))


def one_sample_t(maps: np.ndarray) -> np.ndarray:
    """Student's t against 0 over the first axis; 0 where all are 0 or any is missing."""
    weights = np.full((1, len(maps)), len(maps) ** -0.5)
    return next(_t_maps(maps, [weights], len(maps) - 1))


def sign_flip_test(
    maps: np.ndarray,
    mask: np.ndarray,
    permutations: int = 1000,
    seed: int = 0,
    two_sided: bool = False,
    cluster_p: float = 0.001,
) -> MapTest:
    """One-sample t test of `maps` (people, [times,] voxels) against 0, by flipping their signs.

    Subtract chance from maps of accuracy first. Where there are no more patterns of signs than
    `permutations`, each is used once and the test is exact.
    """
    people = len(maps)
    if people < 2:
        raise UserError(f"A group map needs at least 2 people, but there is {people}.")
    weights = np.vstack([np.ones(people), sign_flips(people, permutations, seed)]) / np.sqrt(people)
    return _t_test(maps, weights, people - 1, mask, two_sided, cluster_p)


def two_sample_test(
    first: np.ndarray,
    second: np.ndarray,
    mask: np.ndarray,
    permutations: int = 1000,
    seed: int = 0,
    two_sided: bool = False,
    cluster_p: float = 0.001,
) -> MapTest:
    """t test of `first` minus `second`, each (people, [times,] voxels), by shuffling people."""
    sizes = len(first), len(second)
    if min(sizes) < 2:
        raise UserError(f"Comparing groups needs 2 people in each, but they have {sizes}.")
    maps = np.concatenate([first, second])
    contrast = np.repeat([1 / sizes[0], -1 / sizes[1]], sizes)
    contrast /= np.linalg.norm(contrast)
    shuffled = np.random.default_rng(seed).permuted(np.tile(contrast, (permutations, 1)), axis=1)
    weights = np.vstack([contrast, shuffled])
    return _t_test(maps - maps.mean(axis=0), weights, len(maps) - 2, mask, two_sided, cluster_p)


def group_permutation_test(
    people: Sequence[np.ndarray],
    mask: np.ndarray,
    permutations: int = 1000,
    seed: int = 0,
    cluster_p: float = 0.001,
) -> MapTest:
    """Test a group's mean map, given each person's maps under relabellings of their own data.

    Each of `people` is (relabellings, [times,] voxels) with the true labels first. A group
    permutation draws one map from everyone, so a few maps each make very many. Unlike a sign flip
    this needs no symmetry about chance, which cross-validated accuracy lacks. The statistic is
    the group's sum as a z score of its permutation distribution; the null is that nobody has
    an effect.
    """
    centre = sum(maps.mean(axis=0, dtype=np.float32) for maps in people)
    variance = np.sum([maps.var(axis=0, dtype=np.float32) for maps in people], axis=0)
    scale = np.divide(1, np.sqrt(variance), out=np.zeros_like(variance), where=variance > 1e-12)

    def z_map(choices: Iterable[int]) -> np.ndarray:
        total = np.negative(centre, dtype=np.float32)
        for maps, choice in zip(people, choices, strict=True):
            total += maps[choice]
        total *= scale
        return total

    counts = [len(maps) for maps in people]
    draws = np.random.default_rng(seed).integers(counts, size=(permutations, len(people)))
    threshold = -float(special.ndtri(cluster_p))
    return permutation_test(z_map([0] * len(people)), map(z_map, draws), mask, threshold)


def _t_test(
    maps: np.ndarray,
    weights: np.ndarray,
    degrees: int,
    mask: np.ndarray,
    two_sided: bool,
    cluster_p: float,
) -> MapTest:
    """The first row of `weights` is the true contrast, and the others are its permutations."""
    rows = max(1, _VALUES_A_BATCH // maps[0].size)
    batches = (weights[start : start + rows] for start in range(0, len(weights), rows))
    t_maps = _t_maps(maps, batches, degrees)
    threshold = -float(special.stdtrit(degrees, cluster_p / 2 if two_sided else cluster_p))
    return permutation_test(next(t_maps).copy(), t_maps, mask, threshold, two_sided)


def _t_maps(maps: np.ndarray, batches: Iterable[np.ndarray], degrees: int) -> Iterator[np.ndarray]:
    """A t map for each unit-length row of weights, from its correlation with the data."""
    flat = np.asarray(maps, dtype=np.float64).reshape(len(maps), -1)
    length = np.linalg.norm(flat, axis=0)
    unit = np.divide(flat, length, out=np.zeros_like(flat), where=(length > 0) & (length < np.inf))
    unit = unit.astype(np.float32)
    for weights in batches:
        t = weights.astype(np.float32) @ unit
        t *= np.sqrt(degrees / np.maximum(1 - t * t, 1e-6))
        yield from t.reshape(-1, *maps.shape[1:])
