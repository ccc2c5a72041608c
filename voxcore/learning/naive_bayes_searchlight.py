"""A Gaussian naive Bayes searchlight for many labellings at once.

A sphere's log odds are a sum of terms that each depend on one voxel, so the terms are computed
once and added up sphere by sphere. Labellings lie along the last axis of every array, where they
fill the processor's vector lanes. Terms are single precision, and a decision that rounding or
variance smoothing could turn is made again in double precision, so answers are scikit-learn's.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from voxcore.errors import UserError

VARIANCE_SMOOTHING = 1e-9  # of the largest variance among a model's voxels, as in scikit-learn
_NO_VARIANCE = 1e-12  # of a voxel's own variance: what is left of zero after subtracting sums
_ROUNDING = 4e-7
_LANES = 64
_WORKING_BYTES = 128 << 20
_STRIDE = 8  # sphere members added in one pass

_kernel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
_inlined = numba.njit(inline="always", fastmath=True, error_model="numpy")


class _Spheres(NamedTuple):
    starts: np.ndarray  # (spheres + 1,) into `members`
    members: np.ndarray  # voxels
    live: int  # terms are kept for this many consecutive voxels, a power of two


class _Fold(NamedTuple):
    """What a fold's models need that no labelling changes. Voxels are standardised."""

    tests: np.ndarray  # (voxels, tests)
    moments: np.ndarray  # (voxels, 2): sum and sum of squares of the training trials
    variance: np.ndarray  # (voxels,) of the training trials, in the data's units
    unit: np.ndarray  # (voxels,) the variance that standardising divided by; 0 if constant
    smoothing: np.ndarray  # (voxels,) the most that any sphere adds to a standardised variance


class _Labels(NamedTuple):
    """A block of labellings, as one fold sees them."""

    totals: np.ndarray  # (voxels, classes - 1, 2, lanes): `moments` of all trials, from class 1
    member: np.ndarray  # (classes - 1, tests, lanes): 1 where a test trial is of that class
    share: np.ndarray  # (classes, lanes): 1 / the number of training trials
    truth: np.ndarray  # (tests × lanes,)
    credit: np.ndarray  # (tests × lanes,): what a right answer adds to the accuracy


def naive_bayes_searchlight(
    X: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    spheres: sparse.csr_array,
    pooled: bool = False,
    balanced: bool = False,
) -> np.ndarray:
    """Accuracy in each sphere, as the mean over folds that each leave one group out.

    `X` is (trials, voxels). `labels`, integers from 0, is (trials,), giving (spheres,), or
    (labellings, trials), giving (labellings, spheres) as float32. Row i of `spheres` marks the
    voxels of sphere i; any sets of voxels will do. Priors are equal. Each class has its own
    variance unless `pooled`. With `balanced`, a fold's accuracy is its mean over classes. Trials
    of group -1 are always trained on, and never tested.
    """
    stack = np.atleast_2d(labels)
    X = np.asarray(X, dtype=np.float64)
    if not np.isfinite(X).all():
        raise UserError("The searchlight's data hold NaN or infinity. Mask those voxels out.")
    held_out = [np.asarray(groups) == group for group in np.unique(groups) if group != -1]
    n_classes = max(int(stack.max()) + 1, 2)
    packed = _pack(spheres)
    unit = np.where(np.ptp(X, axis=0) > 0, X.var(axis=0), 0)
    z = (X - X.mean(axis=0)) / np.sqrt(np.where(unit > 0, unit, np.inf))
    powers = np.stack([z.T, z.T**2], axis=1)
    is_class = np.arange(n_classes)[:, None, None] == stack.T  # (classes, trials, labellings)
    if not all(is_class[:, ~test].any(axis=1).all() for test in held_out):
        raise UserError("Leaving one group out needs every class in at least two groups.")
    folds = _folds(powers, unit, held_out, packed)

    most_tests = max(test.sum() for test in held_out)
    lane_bytes = (n_classes - 1) * (4 * most_tests * packed.live + 16 * len(unit))
    lanes = int(np.clip(_WORKING_BYTES // lane_bytes // 8 * 8, 8, _LANES))
    accuracy = np.empty((len(stack), spheres.shape[0]), np.float32 if labels.ndim > 1 else float)
    for start in range(0, len(stack), lanes):
        block = is_class[:, :, start : start + lanes].astype(np.float64)
        totals = np.stack([powers.reshape(-1, len(X)) @ each for each in block[1:]])
        totals = np.ascontiguousarray(
            totals.reshape(n_classes - 1, len(unit), 2, -1).swapaxes(0, 1)
        )
        scores = np.zeros((spheres.shape[0], block.shape[2]))
        for fold, test in zip(folds, held_out, strict=True):
            _score(packed, fold, _labels(totals, block, test, balanced), pooled, scores)
        scores /= len(folds)
        accuracy[start : start + lanes] = scores.T
    return accuracy if labels.ndim > 1 else accuracy[0].round(12)


def _pack(spheres: sparse.csr_array) -> _Spheres:
    starts, members = spheres.indptr.astype(np.int64), spheres.indices.astype(np.int32)
    if not np.diff(starts).all():
        raise UserError("Every sphere or region needs at least one voxel.")
    reached = np.maximum.accumulate(np.maximum.reduceat(members, starts[:-1]))
    span = (reached - np.minimum.reduceat(members, starts[:-1])).max()
    return _Spheres(starts, members, 1 << int(span).bit_length())


def _folds(
    powers: np.ndarray, unit: np.ndarray, held_out: list[np.ndarray], spheres: _Spheres
) -> list[_Fold]:
    whole = powers.sum(axis=2)
    # A training set's variance is at most this many times that of all the trials.
    inflation = powers.shape[2] / min((~test).sum() for test in held_out)
    largest = _largest_nearby(spheres, unit) * inflation
    smoothing = VARIANCE_SMOOTHING * largest / np.where(unit > 0, unit, np.inf)
    folds = []
    for test in held_out:
        moments = whole - (powers.reshape(-1, len(test)) @ test).reshape(whole.shape)
        mean, square = moments.T / (~test).sum()
        tests = np.ascontiguousarray(powers[:, 0, test])
        folds.append(_Fold(tests, moments, (square - mean**2) * unit, unit, smoothing))
    return folds


def _labels(totals: np.ndarray, block: np.ndarray, test: np.ndarray, balanced: bool) -> _Labels:
    member = block[:, test]
    counts = member.sum(axis=1, keepdims=True)
    if balanced:
        credit = (member / np.maximum(counts, 1)).sum(axis=0) / (counts > 0).sum(axis=0)
    else:
        credit = np.full(member.shape[1:], 1 / test.sum())
    return _Labels(
        totals,
        np.ascontiguousarray(member[1:]),
        np.ascontiguousarray(1 / block[:, ~test].sum(axis=1)),
        member.argmax(axis=0).astype(np.int32).ravel(),
        credit.ravel(),
    )


@_kernel
def _largest_nearby(spheres: _Spheres, values: np.ndarray) -> np.ndarray:
    """For each voxel, the largest value in any sphere that holds it."""
    largest = values.copy()
    for sphere in range(len(spheres.starts) - 1):
        members = spheres.members[spheres.starts[sphere] : spheres.starts[sphere + 1]]
        top = 0.0
        for voxel in members:
            top = max(top, values[voxel])
        for voxel in members:
            largest[voxel] = max(largest[voxel], top)
    return largest


@_inlined
def _log(x: np.float32) -> np.float32:
    """The logarithm to single precision. Unlike the C library's, it runs in vector lanes."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(bits - 0x3F3504F3) >> 23  # leaves a mantissa between √½ and √2
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    q = s * s
    series = np.float32(2 / 3) + q * (np.float32(2 / 5) + q * np.float32(2 / 7))
    return s * (np.float32(2) + q * series) + np.float32(np.int32(exponent)) * np.float32(
        0.69314718
    )


@_inlined
def _fit_voxel(
    voxel: int, fold: _Fold, labels: _Labels, pooled: bool, sums: np.ndarray, fitted: np.ndarray
) -> None:
    """Fill `fitted` (classes, 2, lanes) with the training means and inverse variances."""
    totals, member, share = labels.totals, labels.member, labels.share
    n_classes, lanes = share.shape
    for moment in range(2):
        whole = fold.moments[voxel, moment]
        for lane in range(lanes):
            sums[0, moment, lane] = whole
        for c in range(1, n_classes):
            for lane in range(lanes):
                sums[c, moment, lane] = totals[voxel, c - 1, moment, lane]
            for test in range(fold.tests.shape[1]):
                x = fold.tests[voxel, test]
                power = x * x if moment else x
                for lane in range(lanes):
                    sums[c, moment, lane] -= power * member[c - 1, test, lane]
            for lane in range(lanes):
                sums[0, moment, lane] -= sums[c, moment, lane]
    floor = np.float32(min(fold.smoothing[voxel], 1e6))
    for c in range(n_classes):
        for lane in range(lanes):
            mean = sums[c, 0, lane] * share[c, lane]
            fitted[c, 0, lane] = mean
            fitted[c, 1, lane] = sums[c, 1, lane] * share[c, lane] - mean * mean
    if pooled:
        for lane in range(lanes):
            scatter = trials = 0.0
            for c in range(n_classes):
                scatter += fitted[c, 1, lane] / share[c, lane]
                trials += 1 / share[c, lane]
            fitted[:, 1, lane] = scatter / trials
    for c in range(n_classes):
        for lane in range(lanes):
            fitted[c, 1, lane] = np.float32(1) / (fitted[c, 1, lane] + floor)


@_inlined
def _voxel_terms(voxel: int, fold: _Fold, fitted: np.ndarray, terms: np.ndarray) -> float:
    """Fill `terms` with twice each class's log odds against class 0; returns their likely error."""
    n_classes, _, lanes = fitted.shape
    n_tests = fold.tests.shape[1]
    sharpest = np.int32(0)  # positive floats order as their bits do, and integers vectorise
    for c in range(n_classes):
        for lane in range(lanes):
            sharpest = max(sharpest, np.float32(fitted[c, 1, lane]).view(np.int32))
    farthest = 0.0
    for c in range(1, n_classes):
        first = (c - 1) * n_tests * lanes
        offsets = terms[first : first + lanes]
        for lane in range(lanes):
            offsets[lane] = _log(fitted[c, 1, lane] / fitted[0, 1, lane])
        for test in range(n_tests - 1, -1, -1):  # the first trial's terms replace the offsets
            x = np.float32(fold.tests[voxel, test])
            farthest = max(farthest, abs(x))
            row = terms[first + test * lanes : first + (test + 1) * lanes]
            for lane in range(lanes):
                base, own = x - fitted[0, 0, lane], x - fitted[c, 0, lane]
                gain = base * base * fitted[0, 1, lane] - own * own * fitted[c, 1, lane]
                row[lane] = offsets[lane] + gain
    weight = max(np.int32(sharpest).view(np.float32), 1.0)
    return (farthest + 1.5) ** 2 * weight * (_ROUNDING + fold.smoothing[voxel] * weight)


@_kernel
def _decide_exactly(
    members: np.ndarray, test: int, lane: int, fold: _Fold, labels: _Labels, pooled: bool
) -> int:
    """One sphere's class for one trial and labelling, in double precision."""
    share = labels.share[:, lane]
    n_classes = len(share)
    smoothing = 0.0
    for voxel in members:
        smoothing = max(smoothing, VARIANCE_SMOOTHING * fold.variance[voxel])
    mean, variance, cost = np.zeros((3, n_classes))
    for voxel in members:
        if fold.unit[voxel] == 0 or smoothing == 0:
            continue
        mean[0], variance[0] = fold.moments[voxel, 0], fold.moments[voxel, 1]
        for c in range(1, n_classes):
            mean[c] = labels.totals[voxel, c - 1, 0, lane]
            variance[c] = labels.totals[voxel, c - 1, 1, lane]
            for other in range(fold.tests.shape[1]):
                x = fold.tests[voxel, other] * labels.member[c - 1, other, lane]
                mean[c] -= x
                variance[c] -= x * x
            mean[0] -= mean[c]
            variance[0] -= variance[c]
        scatter = trials = 0.0
        for c in range(n_classes):
            mean[c] *= share[c]
            variance[c] = variance[c] * share[c] - mean[c] ** 2
            scatter += variance[c] / share[c]
            trials += 1 / share[c]
        for c in range(n_classes):
            spread = scatter / trials if pooled else variance[c]
            spread = spread * (spread > _NO_VARIANCE) + smoothing / fold.unit[voxel]
            cost[c] += np.log(spread) + (fold.tests[voxel, test] - mean[c]) ** 2 / spread
    return int(np.argmin(cost))


@_kernel
def _score(
    spheres: _Spheres, fold: _Fold, labels: _Labels, pooled: bool, scores: np.ndarray
) -> None:
    """Add one fold's accuracies to `scores` (spheres, lanes)."""
    n_classes, lanes = labels.share.shape
    decisions = len(labels.truth)
    width = (n_classes - 1) * decisions
    wrap, blank = spheres.live - 1, spheres.live
    terms = np.zeros((spheres.live + 1, width), np.float32)  # a ring of voxels, and a row of zeros
    errors = np.zeros(spheres.live)
    sums, fitted = np.empty((n_classes, 2, lanes)), np.empty((n_classes, 2, lanes), np.float32)
    odds, rows = np.empty(width, np.float32), np.empty(len(fold.unit) + _STRIDE, np.uint32)
    best, lead = np.empty(decisions, np.float32), np.empty(decisions, np.float32)
    choice = np.empty(decisions, np.int32)
    ready = 0
    for sphere in range(len(scores)):
        members = spheres.members[spheres.starts[sphere] : spheres.starts[sphere + 1]]
        size, error = len(members), 0.0
        for place in range(size):
            while ready <= members[place]:
                if fold.unit[ready] > 0:
                    _fit_voxel(ready, fold, labels, pooled, sums, fitted)
                    errors[ready & wrap] = _voxel_terms(ready, fold, fitted, terms[ready & wrap])
                else:
                    terms[ready & wrap], errors[ready & wrap] = 0, 0
                ready += 1
            rows[place] = members[place] & wrap
            error += errors[rows[place]]
        rows[size : size + _STRIDE] = blank

        for k in range(width):
            odds[k] = terms[rows[0], k]
        for place in range(1, size, _STRIDE):
            a, b, c, d = rows[place], rows[place + 1], rows[place + 2], rows[place + 3]
            e, f, g, h = rows[place + 4], rows[place + 5], rows[place + 6], rows[place + 7]
            for k in range(width):
                half = terms[a, k] + terms[b, k] + terms[c, k] + terms[d, k]
                odds[k] += half + (terms[e, k] + terms[f, k] + terms[g, k] + terms[h, k])

        for k in range(decisions):
            best[k], lead[k], choice[k] = max(odds[k], np.float32(0)), abs(odds[k]), odds[k] > 0
        for other in range(2, n_classes):
            row = odds[(other - 1) * decisions : other * decisions]
            for k in range(decisions):
                ahead = row[k] - best[k]
                lead[k] = ahead if ahead > 0 else min(lead[k], -ahead)
                choice[k] = other if ahead > 0 else choice[k]
                best[k] = max(best[k], row[k])
        margin, doubtful = np.float32(min(error, 1e37)), False
        for k in range(decisions):
            doubtful |= lead[k] < margin
        if doubtful:
            for k in range(decisions):
                if lead[k] < margin:
                    choice[k] = _decide_exactly(
                        members, k // lanes, k % lanes, fold, labels, pooled
                    )
        for first in range(0, decisions, lanes):
            for lane in range(lanes):
                k = np.uint64(first + lane)
                scores[sphere, lane] += labels.credit[k] * (choice[k] == labels.truth[k])
