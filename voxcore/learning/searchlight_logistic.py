"""Cross-validated ridge logistic regression in many small sets of voxels: spheres or regions.

A set's folds are solved together in single precision, each from zero, so no fit starts from
anything that saw its test trials. A fit that single precision can't finish is redone in double.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from voxcore.learning import ridge
from voxcore.learning.ridge_kernel import descend
from voxcore.learning.splits import Splits, class_targets

TOLERANCE = 1e-4  # in logits
ITERATIONS = 150
SINGLE_PRECISION_SCALES = (0.1, 1e5)  # of C times a pattern's mean squared length
SETS_AT_ONCE = 128  # bounds the decisions held in memory


def decisions_by_set(
    X: np.ndarray, splits: Splits, sets: sparse.csr_array, C: float = 1.0
) -> Iterator[np.ndarray]:
    """Held-out decisions (sets, repeats, n) or (sets, repeats, n, k), a few sets at a time.

    X is (n, voxels) and each row of `sets` marks some voxels. Untested trials get NaN.
    """
    ridge.check_inputs(X, C)
    labels, repeat = splits.labels, splits.repeat
    targets = class_targets(labels[repeat], splits.weights)
    solver = SetSolver(targets, splits.weights)
    fit, trial = np.nonzero(splits.tested)
    # Scaled so that the kernel is a plain Gram matrix; a voxel's trials are contiguous.
    voxels = np.ascontiguousarray(((X - X.mean(axis=0, dtype=float)) * C**0.5).T, np.float32)
    k = targets.shape[1]
    held_out = (fit[:, None] * k + np.arange(k)) * len(X) + trial[:, None]
    for start in range(0, sets.shape[0], SETS_AT_ONCE):
        bounds = sets.indptr[start : start + SETS_AT_ONCE + 1]
        decision = np.full((len(bounds) - 1, *labels.shape, k), np.nan, np.float32)
        decision[:, repeat[fit], trial] = [
            solver.logits(voxels[sets.indices[first:last]]).take(held_out)
            for first, last in pairwise(bounds)
        ]
        yield decision[..., 0] if k == 1 else decision


class SetSolver:
    """Fits the same folds to one set of voxels after another."""

    def __init__(self, targets: np.ndarray, weights: np.ndarray) -> None:
        self.targets, self.weights = targets.astype(np.float32), weights.astype(np.float32)
        self.exact = targets, weights
        self.misjudged = 1.0  # measured over likely curvature, in the set before

    def logits(self, voxels: np.ndarray) -> np.ndarray:
        """Logits (fits, k, n) for centred, scaled `voxels` (p, n)."""
        n = voxels.shape[1]
        scale = float(np.vdot(voxels, voxels)) / n
        logits, pull, chance = np.zeros((3, *self.targets.shape), np.float32)
        slow = np.arange(len(logits))
        if SINGLE_PRECISION_SCALES[0] < scale < SINGLE_PRECISION_SCALES[1]:
            likely = ridge.likely_curvature(scale)
            curvature = likely * self.misjudged
            if operator := _preconditioner(voxels, curvature):
                shared = *operator, np.full(n, curvature, np.float32)
                tolerance = TOLERANCE * min(1.0, scale / 10)
                unfinished = []
                for start in range(0, len(logits), ridge.BATCH):
                    part = slice(start, start + ridge.BATCH)
                    state = logits[part], pull[part], chance[part]
                    problem = self.targets[part], self.weights[part]
                    left = descend(*shared, *problem, *state, tolerance, ITERATIONS)
                    unfinished.append(left + start)
                slow = np.concatenate(unfinished)
                variance = float((chance[0] * (1 - chance[0]) @ self.weights[0]).mean()) / n
                self.misjudged = max(1.5 * variance / likely, 0.1)
        if len(slow):
            targets, weights = self.exact
            kernel = ridge.gram_matrix(voxels.T.astype(float))
            logits[slow] = ridge.solve(kernel, targets[slow], weights[slow], ridge.TOLERANCE)[0]
        return logits


def _preconditioner(voxels: np.ndarray, curvature: float) -> tuple[np.ndarray, np.ndarray] | None:
    """`descend`'s H for a constant curvature, factorised on the shorter side of `voxels`."""
    p, n = voxels.shape
    matrix = blas.ssyrk(curvature, voxels.T, trans=int(p < n), lower=True)
    size = len(matrix)
    matrix.ravel("K")[:: size + 1] += 1
    factor, failed = lapack.spotrf(matrix, lower=True, overwrite_a=True)
    if failed:
        return None
    if p < n:
        whitened = np.empty((p + 1, n), np.float32)
        whitened[:p] = blas.strsm(1, factor, voxels.T, side=1, lower=True, trans_a=True).T
        whitened[p] = (curvature * n) ** -0.5  # the intercept
        return np.ascontiguousarray(whitened.T), whitened
    inverse, _ = lapack.strtri(factor, lower=True, overwrite_c=True)
    operator = (1 / n - inverse.T @ inverse) / curvature
    operator.ravel()[:: n + 1] += 1 / curvature
    return operator, np.empty((0, 0), np.float32)
