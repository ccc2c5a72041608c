"""One elastic-net path against glmnet: CPU time, and distance from the exact solution."""

import time

import numpy as np

from benchmarks.glmnet_peer import brain_like, glmnet_paths, standardised_coefs
from benchmarks.harness import Row, show
from voxcore.learning import elastic_net_path

TARGETS = {0: 1, 0.05: 10, 0.5: 10, 0.95: 10, 1: 1}
REPEATS = 7


def _milliseconds(X: np.ndarray, y: np.ndarray, alpha: float, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.process_time()
        elastic_net_path(X, y, alpha)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def measure() -> list[Row]:
    X, y = brain_like(seed=11)
    cases, rows = [(X, y, alpha) for alpha in TARGETS], []
    defaults, tight = glmnet_paths(cases, REPEATS), glmnet_paths(cases, thresh=1e-15)
    for alpha, (default, seconds), (exact, _) in zip(TARGETS, defaults, tight, strict=True):
        # glmnet's first ridge model is the one for an infinite penalty, so it is left out.
        truth = standardised_coefs(X, exact)[1:]
        errors = [
            np.abs(standardised_coefs(X, path)[1:] - truth).max() / np.abs(truth).max()
            for path in (elastic_net_path(X, y, alpha), default)
        ]
        note = f"largest error {errors[0]:.0e}, glmnet's {errors[1]:.0e}"
        ours = _milliseconds(X, y, alpha, REPEATS)
        job = f"Path, 40 × 21,000, α = {alpha}"
        rows.append(Row(job, ours, "ms", "glmnet", 1000 * seconds, TARGETS[alpha], note))
    sizes = [(20, (60, 60, 58)), (200, (28, 30, 25)), (20, (10, 10, 10)), (500, (5, 5, 4))]
    cases = [(*brain_like(people, shape, seed=12), 0.5) for people, shape in sizes]
    for (X, y, alpha), (_, seconds) in zip(cases, glmnet_paths(cases, 2), strict=True):
        job = f"Path, {X.shape[0]:,} × {X.shape[1]:,}, α = {alpha}"
        rows.append(Row(job, _milliseconds(X, y, alpha, 2), "ms", "glmnet", 1000 * seconds, 2))
    return rows


if __name__ == "__main__":
    show(measure())
