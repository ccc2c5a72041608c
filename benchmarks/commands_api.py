"""The Python API's share of `benchmarks.commands`. Imports are local, since they are timed."""

import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import Row

Call = tuple[str, Callable[[], Any]]  # the input in words, and the call with its import


def _patterns(samples: int, voxels: int) -> tuple[Any, Any]:
    import numpy as np

    X = np.random.default_rng(0).standard_normal((samples, voxels), np.float32)
    y = np.arange(samples) % 2
    X[:, :20] += 0.5 * y[:, None]
    return X, y


def realigner(size: int) -> Call:
    import numpy as np

    shape = ((24, 24, 16), (64, 64, 34), (140, 140, 72))[size]
    spacing = np.divide((192, 192, 120), shape)
    grid = np.ogrid[tuple(slice(-1, 1, length * 1j) for length in shape)]

    def head(shift: float) -> np.ndarray:
        x, y, z = grid[0] + shift, grid[1], grid[2]
        folds = 1 + 0.3 * np.sin(14 * x) * np.sin(11 * y) * np.sin(9 * z)
        return (1000 * folds * np.clip(6 - 9 * (x * x + y * y + z * z), 0, 1)).astype(np.float32)

    reference, moved = head(0), head(0.01)

    def call() -> None:
        from voxcore.imaging import Realigner

        fitted = Realigner(reference, np.diag([*spacing, 1]))
        for _ in range(100):
            fitted.estimate(moved)

    return f"`Realigner`, 100 volumes: {'×'.join(map(str, shape))}", call


def elastic_net_path(size: int) -> Call:
    X, y = _patterns(*((20, 100), (40, 21_000), (400, 21_000))[size])

    def call() -> None:
        from voxcore import learning

        learning.elastic_net_path(X, y)

    return f"`elastic_net_path`: {X.shape[0]:,} × {X.shape[1]:,}", call


def searchlight(classifier: str, samples: int, voxels: int, size: int) -> Call:
    import numpy as np

    X, y = _patterns(samples, (100, voxels, 10 * voxels)[size])
    side = int(np.cbrt(X.shape[1])) + 1
    mask = np.arange(side**3).reshape(side, side, side) < X.shape[1]

    def call() -> None:
        from voxcore import learning

        learning.searchlight(X, y, np.arange(samples) * 10 // samples, mask, 2, classifier)

    return f"`searchlight`, {classifier}, 10 folds: {samples} × {X.shape[1]:,}", call


def estimator(name: str, size: int) -> Call:
    X, y = _patterns(*((20, 100), (236, 23_000), (2360, 23_000))[size])

    def call() -> None:
        from voxcore import learning

        getattr(learning, name)().fit(X, y).predict_proba(X)

    return f"`{name}`, fit and predict: {X.shape[0]:,} × {X.shape[1]:,}", call


CALLS: dict[str, Callable[[int], Call]] = {
    "Realigner": realigner,
    "elastic_net_path": elastic_net_path,
    "searchlight-gnb": partial(searchlight, "gnb", 20, 33_000),
    "searchlight-logistic": partial(searchlight, "logistic", 236, 2_300),
    **{
        name: partial(estimator, name)
        for name in ("RidgeLogistic", "ElasticNetLogistic", "NaiveBayes")
    },
}


def time_call(name: str, size: int) -> Row:
    """A later call's wall time; the first also imports voxloop and loads its kernels."""
    job, call = CALLS[name](size)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Row(job, seconds[1], "s", note=f"first call {seconds[0]:.2f} s, {peak:,.0f} MB")
