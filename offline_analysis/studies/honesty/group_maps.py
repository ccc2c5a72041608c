"""Experiment 1 on arrays: searchlight maps, and both ways of finding their group clusters."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from offline_analysis.cache import Arrays
from offline_analysis.inference import ALPHA, Lattice, one_sample_t, tail_p
from offline_analysis.studies.honesty.fir import Person
from voxcore.imaging import Smoother
from voxcore.learning.naive_bayes_searchlight import naive_bayes_searchlight

_MOST_RELABELLINGS = 32


def block_swaps(blocks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Labellings (labellings, runs × 2) that swap no and yes in whole blocks; the true one first.

    Swapping every block changes no accuracy, so the last block stays as it is.
    """
    free = int(blocks.max())
    if 2**free <= _MOST_RELABELLINGS:
        swapped = np.arange(2**free)[:, None] >> np.arange(free + 1) & 1
    else:
        swapped = rng.integers(2, size=(_MOST_RELABELLINGS, free + 1))
        swapped[0] = 0
    return swapped_labels(swapped[:, blocks])


def swapped_labels(swapped: np.ndarray) -> np.ndarray:
    """(labellings, runs × 2), from 1 for each run whose no and yes change places."""
    return np.stack([swapped, 1 - swapped], axis=-1).reshape(len(swapped), -1)


def person_maps(spheres: sparse.csr_array, pooled: bool, job: tuple[Person, int]) -> Arrays:
    """Accuracy: `published` (times, voxels), and `unbiased` (labellings, times, voxels)."""
    person, seed = job
    runs, _, times, voxels = person.betas.shape
    labellings = block_swaps(person.blocks, np.random.default_rng(seed))
    published = np.empty((times, voxels), np.float32)
    unbiased = np.empty((len(labellings), times, voxels), np.float32)
    for time in range(times):
        X = person.betas[:, :, time].reshape(2 * runs, voxels)
        by_run, by_block = np.arange(runs).repeat(2), person.blocks.repeat(2)
        published[time] = naive_bayes_searchlight(X, labellings[0], by_run, spheres, pooled)
        unbiased[:, time] = naive_bayes_searchlight(X, labellings, by_block, spheres, pooled)
    return {"published": published, "unbiased": unbiased}


def noise_cluster_sizes(
    mask: np.ndarray, voxel_mm: np.ndarray, fwhm: float, p: float, simulations: int, seed: int
) -> np.ndarray:
    """The largest cluster, in voxels, of each of many maps of smooth noise thresholded at `p`."""
    rng, lattice = np.random.default_rng(seed), Lattice(mask)
    smooth, height = Smoother(mask.shape, voxel_mm, fwhm), -special.ndtri(p)
    inside = np.ravel_multi_index(np.nonzero(mask), mask.shape, order="F")
    sizes = np.empty(simulations, int)
    for index in range(simulations):
        noise = smooth(rng.standard_normal(mask.shape[::-1], np.float32).T).T.take(inside)
        clusters = lattice.clusters(noise, noise.mean() + height * noise.std())[1]
        sizes[index] = np.bincount(clusters, minlength=1).max()
    return sizes


def least_size(noise_sizes: np.ndarray) -> int:
    """The smallest cluster that noise reaches with a probability of at most 5%."""
    sizes = np.arange(1, noise_sizes.max() + 2)
    return int(sizes[np.argmax(tail_p(sizes, noise_sizes) <= ALPHA)])


def t_threshold(people: int, p: float) -> float:
    """The paper's p is two-sided: 0.005 is t = 3.69 for ten people."""
    return -float(special.stdtrit(people - 1, p / 2))


def sized_clusters(
    maps: np.ndarray, mask: np.ndarray, p: float, two_sided: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """t of `maps` (people, times, voxels) against 0, and the size of each voxel's cluster."""
    t = one_sample_t(maps)
    labels = Lattice(mask).label(t, t_threshold(len(maps), p), two_sided)
    return t, np.where(labels > 0, np.bincount(labels.ravel())[labels], 0)


def region_accuracies(
    person: Person,
    regions: Sequence[tuple[int, np.ndarray]],
    labellings: np.ndarray,
    folds: np.ndarray,
    pooled: bool,
) -> np.ndarray:
    """(labellings, regions). A region is the index of a time, and its voxels' indices."""
    X = np.concatenate([person.betas[:, :, time, voxels] for time, voxels in regions], axis=-1)
    starts = np.cumsum([0, *(len(voxels) for _, voxels in regions)])
    sets = sparse.csr_array((np.ones(starts[-1]), np.arange(starts[-1]), starts))
    X = X.reshape(2 * len(folds), -1)
    return naive_bayes_searchlight(X, labellings, folds.repeat(2), sets, pooled)
