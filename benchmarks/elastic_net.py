"""One elastic-net path against glmnet at its defaults: CPU time, and how exact each answer is."""

from collections.abc import Iterator

import numpy as np

from benchmarks.glmnet_peer import brain_like, glmnet_paths, objective, standardised_coefs
from benchmarks.harness import Row, show, timed
from voxcore.learning import elastic_net_path

TARGETS = {0: 2, 0.05: 10, 0.5: 10, 0.95: 10, 1: 2}
REPEATS = 7


def independent(samples: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    """Uncorrelated features, on which coordinate descent is at its best. Ten carry signal."""
    rng = np.random.default_rng(13)
    X = rng.standard_normal((samples, features))
    return X, (X[:, :10] @ rng.normal(0, 0.6, 10) + rng.logistic(size=samples) > 0) * 1.0


def study_size() -> Iterator[Row]:
    X, y = brain_like(seed=11)
    cases = [(X, y, alpha) for alpha in TARGETS]
    defaults, tight = glmnet_paths(cases, REPEATS), glmnet_paths(cases, thresh=1e-15)
    for alpha, (default, seconds), (exact, _) in zip(TARGETS, defaults, tight, strict=True):
        ours, path = timed(elastic_net_path, X, y, alpha, repeats=REPEATS)
        # glmnet's first ridge model is the one for an infinite penalty, so it is left out.
        truth = standardised_coefs(X, exact)[1:]
        errors = [
            np.abs(standardised_coefs(X, each)[1:] - truth).max() / np.abs(truth).max()
            for each in (path, default)
        ]
        note = f"largest error {errors[0]:.0e}, glmnet's {errors[1]:.0e}"
        job = f"Path, 40 × 21,000 smooth, α = {alpha}"
        yield Row(job, ours, "ms", "glmnet", 1000 * seconds, TARGETS[alpha], note)


def other_sizes() -> Iterator[Row]:
    smooth = [(20, (60, 60, 58)), (200, (28, 30, 25)), (20, (10, 10, 10)), (500, (5, 5, 4))]
    problems = [("smooth", *brain_like(people, shape, seed=12), 0.5) for people, shape in smooth]
    plain = [(1000, 100, 0), (1000, 100, 0.5), (1000, 100, 1), (10_000, 20, 0.5), (4000, 400, 0.5)]
    plain += [(500, 1000, 0), (500, 1000, 0.5)]
    problems += [("independent", *independent(n, p), alpha) for n, p, alpha in plain]
    peers = glmnet_paths([problem[1:] for problem in problems], 3)
    for (kind, X, y, alpha), (theirs, seconds) in zip(problems, peers, strict=True):
        ours, path = timed(elastic_net_path, X, y, alpha, repeats=3)
        shared = min(len(path.lambdas), len(theirs.lambdas))
        excess = objective(X, y, path, alpha)[1:shared] - objective(X, y, theirs, alpha)[1:shared]
        note = f"objective less glmnet's: {excess.min():.0e} to {excess.max():.0e}"
        job = f"Path, {X.shape[0]:,} × {X.shape[1]:,} {kind}, α = {alpha}"
        yield Row(job, ours, "ms", "glmnet", 1000 * seconds, 2, note)


def measure() -> Iterator[Row]:
    yield from study_size()
    yield from other_sizes()


if __name__ == "__main__":
    show(measure())
