"""How often the honesty study's tests find something in simulated cohorts that hold nothing.

Patterns are drawn directly, since hundreds of cohorts are needed. They have what could fool a
test: smooth noise, a pattern for each question, run and intention, and lapses.

    python -m benchmarks.honesty_errors [COHORTS]
"""

import sys
from collections import defaultdict

import numpy as np
from scipy import ndimage

from benchmarks.harness import Row, show
from offline_analysis.inference import group_permutation_test
from offline_analysis.studies.honesty import curves, group_maps
from offline_analysis.studies.honesty.averaging_published import published_accuracy
from offline_analysis.studies.honesty.averaging_unbiased import unbiased_accuracy
from offline_analysis.studies.honesty.fir import TIMES, Person
from offline_analysis.studies.honesty.patterns import Trials, robust_scale
from voxcore.learning import sphere_neighbours

PERMUTATIONS = 99
MASK = np.ones((10, 10, 10), bool)
FWHM = 1.9  # voxels: the paper's 5.7 mm


def null_person(rng: np.random.Generator, questions: float) -> Person:
    """Ten runs of betas. `questions` is the share of variance that a pair of runs has in common."""
    noise = rng.standard_normal((15, 2, len(TIMES), *MASK.shape), np.float32)
    noise = ndimage.gaussian_filter(noise, FWHM / 2.355, mode="wrap", axes=(3, 4, 5))[..., MASK]
    blocks = np.arange(10) // 2
    return Person(
        "", (1 - questions) ** 0.5 * noise[:10] + questions**0.5 * noise[10:][blocks], blocks
    )


def null_trials(rng: np.random.Generator, voxels: tuple[int, ...] = (15, 30, 60)) -> Trials:
    """Six runs of 24 trials, of which 5% are invalid."""
    cells = np.concatenate([rng.permutation(24) % 4 for _ in range(6)])
    thought, intention, run = cells % 2, cells // 2, np.arange(144) // 24
    kept, patterns = rng.random(144) > 0.05, []
    for count in voxels:
        noise = ndimage.gaussian_filter(rng.standard_normal((144, 3, count)), (0.5, 0.7, 0.7))
        noise += 0.1 * rng.standard_normal((6, 1, count))[run]
        noise += 0.1 * rng.standard_normal((2, 1, count))[intention]
        patterns.append(robust_scale(noise[kept].astype(np.float32)))
    own = (each[kept] for each in (thought, intention, run, run, np.arange(144)))
    return Trials(patterns, *own)


def experiment_1(cohorts: int) -> dict[str, list]:
    rng, spheres, found = np.random.default_rng(1), sphere_neighbours(MASK, 2), defaultdict(list)
    noise = group_maps.noise_cluster_sizes(MASK, np.ones(3), FWHM, 0.005, 1000, 0)
    least = max(group_maps.least_size(noise), 20)
    for seed in range(cohorts):
        people = [null_person(rng, questions=0.05) for _ in range(10)]
        maps = [group_maps.person_maps(spheres, False, (person, seed)) for person in people]
        test = group_permutation_test(
            [m["unbiased"] for m in maps], MASK, PERMUTATIONS, seed, 0.005
        )
        published = np.stack([m["published"] for m in maps]) - 0.5
        sizes = group_maps.sized_clusters(published, MASK, 0.005)[1]
        found["Exp. 1, unbiased: any cluster at any time"].append(test.p_cluster.min() <= 0.05)
        found["Exp. 1, published: any cluster at any time"].append(sizes.max() >= least)
    return found


def experiment_2(cohorts: int, cross: bool) -> dict[str, list]:
    rng, found = np.random.default_rng(2), defaultdict(list)
    name = f"Exp. 2 {'cross' if cross else 'mixed'}"
    for cohort in range(cohorts):
        people = [null_trials(rng) for _ in range(6)]
        accuracies = [
            unbiased_accuracy(trials, cross, 18, 20, PERMUTATIONS, 6 * cohort + place)[0]
            for place, trials in enumerate(people)
        ]
        tested = {"group": [curves.unbiased_group(accuracies)]}
        tested["person"] = [curves.unbiased_curves(each) for each in accuracies]
        for who, results in tested.items():
            hits = [np.nanmin(result.p_value) <= 0.05 for result in results]
            found[f"{name}, unbiased: a {who}, any region and level"].extend(hits)
        one = curves.published_curves(
            published_accuracy(people[0], cross, 18, 50, 2, False, cohort)
        )
        low, high = one.interval[:, -1, -1]
        if np.isfinite(low):
            label = f"{name}, published: a person's interval in one region at 18"
            found[f"{label} excludes chance"].append(low > 0.5 or high < 0.5)
            found[f"{label} is above chance"].append(low > 0.5)
    return found


def measure(cohorts: int = 50) -> list[Row]:
    found = experiment_1(cohorts) | experiment_2(cohorts, False) | experiment_2(cohorts, True)
    return [
        Row(job, 100 * float(np.mean(hits)), "%", note=f"{sum(hits)} of {len(hits)}, simulated")
        for job, hits in found.items()
    ]


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
