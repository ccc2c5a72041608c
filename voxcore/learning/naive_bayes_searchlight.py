"""A Gaussian naive Bayes searchlight for many labellings at once.

A sphere's log odds are a sum of terms that each depend on one voxel, so the terms are computed
once and added up sphere by sphere. Labellings lie along the last axis of every array, where they
fill the processor's vector lanes. Terms are single precision, and a decision that rounding or
variance smoothing could turn is made again in double precision, so answers are scikit-learn's.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from voxcore.errors import UserError

VARIANCE_SMOOTHING = 1e-9  # of the largest variance among a model's voxels, as in scikit-learn
_ROUNDING = 3e-7  # of a standardised variance in single precision
_LANES = 128
_RING_BYTES = 32 << 20
_CHUNK = 32  # voxels whose moments come from one matrix product
_STRIDE = 8  # sphere members added in one pass

_kernel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
_inlined = numba.njit(inline="always", fastmath=True, error_model="numpy")


class _Data(NamedTuple):
    """What no fold or labelling changes."""

    values: np.ndarray  # (voxels, trials), centred
    powers: np.ndarray  # (chunks, 2 × _CHUNK, trials): each voxel standardised, then its squares
    smoothing: np.ndarray  # (voxels,) the most that is added to a standardised variance; -1: flat
    starts: np.ndarray  # (spheres + 1,) into `members`
    members: np.ndarray  # voxels
    ring: int  # terms are kept for this many consecutive voxels, a power of two


class _Fold(NamedTuple):
    """One fold of a block of labellings."""

    labels: np.ndarray  # (lanes, trials); -1 for the test trials
    averager: np.ndarray  # (trials, classes × lanes): weights that give the training means
    counts: np.ndarray  # (classes, lanes) of training trials
    tests: np.ndarray  # trials
    truth: np.ndarray  # (tests × lanes,)
    credit: np.ndarray  # (tests × lanes,): the whole points that a right answer earns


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
    stack = np.atleast_2d(labels).astype(np.int32)
    held_out = [np.asarray(groups) == group for group in np.unique(groups) if group != -1]
    classes = np.arange(max(stack.max() + 1, 2))[:, None, None]
    if not all((classes == stack[:, ~test]).any(axis=2).all() for test in held_out):
        raise UserError("Leaving one group out needs every class in at least two groups.")
    most_tests = max(test.sum() for test in held_out)
    data = _prepare(X, spheres, fewest_training=len(X) - most_tests)

    lane_bytes = 4 * (len(classes) - 1) * most_tests * data.ring
    lanes = int(np.clip(_RING_BYTES // lane_bytes // 8 * 8, 8, _LANES))
    accuracy = np.empty((len(stack), spheres.shape[0]), np.float32 if labels.ndim > 1 else float)
    for start in range(0, len(stack), lanes):
        folds, full_marks = _folds(stack[start : start + lanes], classes, held_out, balanced)
        points = np.zeros((spheres.shape[0], len(folds[0].labels)), np.int32)
        for fold in folds:
            _score(data, fold, pooled, points)
        _transposed_shares(points, full_marks, accuracy[start : start + lanes])
    return accuracy if labels.ndim > 1 else accuracy[0]


def _prepare(X: np.ndarray, spheres: sparse.csr_array, fewest_training: int) -> _Data:
    starts, members = spheres.indptr.astype(np.int32), spheres.indices.astype(np.int32)
    if not np.diff(starts).all():
        raise UserError("Every sphere or region needs at least one voxel.")
    if not np.isfinite(X).all():
        raise UserError("The searchlight's data hold NaN or infinity. Mask those voxels out.")
    values = np.array(X.T, dtype=np.float64, order="C")
    powers = np.zeros((-(-len(values) // _CHUNK), 2 * _CHUNK, len(X)), np.float32)
    values -= values[:, :1].copy()  # leaves a flat voxel exactly 0, which its mean might not
    values -= values.mean(axis=1, keepdims=True)
    variance = np.einsum("vt,vt->v", values, values) / len(X)
    standard, squares = powers.reshape(-1, 2, len(X))[: len(values)].swapaxes(0, 1)
    standard[:] = values / np.sqrt(np.where(variance > 0, variance, 1))[:, None]
    np.square(standard, out=squares)
    largest, span = _survey(starts, members, variance)
    # A training set's variance is at most this many times that of all the trials.
    most = VARIANCE_SMOOTHING * largest * len(X) / fewest_training
    smoothing = np.divide(most, variance, out=np.full(len(values), -1.0), where=variance > 0)
    return _Data(values, powers, smoothing.clip(max=1e6), starts, members, 1 << span.bit_length())


def _folds(
    block: np.ndarray, classes: np.ndarray, held_out: list[np.ndarray], balanced: bool
) -> tuple[list[_Fold], int]:
    """The folds of `block` (lanes, trials), and the points for getting every trial right."""
    is_class = classes == block  # (classes, lanes, trials)
    # A trial's share of the accuracy is 1 / its divisor. Whole points keep equal scores equal.
    divisors = np.ones(block.shape, np.int64)
    for test in held_out:
        counts = is_class[:, :, test].sum(axis=2, keepdims=True)
        by_class = (is_class[:, :, test] * counts).sum(axis=0) * (counts > 0).sum(axis=0)
        divisors[:, test] = len(held_out) * (by_class if balanced else test.sum())
    full_marks = min(math.lcm(*np.unique(divisors).tolist()), 2**31 - block.shape[1])
    credit = np.rint(full_marks / divisors).astype(np.int32)
    folds = []
    for test in held_out:
        trained = (is_class & ~test).reshape(-1, len(test))
        sizes = trained.sum(axis=1)
        averager = np.array(trained.T / sizes, np.float32, order="C")
        labels = np.ascontiguousarray(np.where(test, np.int32(-1), block))
        truth, earned = block.T[test].ravel(), credit.T[test].ravel()
        by_lane = sizes.reshape(len(classes), -1)
        folds.append(_Fold(labels, averager, by_lane, np.flatnonzero(test), truth, earned))
    return folds, full_marks


@numba.njit(cache=True, nogil=True)
def _transposed_shares(points: np.ndarray, full_marks: int, accuracy: np.ndarray) -> None:
    for first in range(0, len(points), _CHUNK):
        for lane in range(len(accuracy)):
            for sphere in range(first, min(first + _CHUNK, len(points))):
                accuracy[lane, sphere] = min(points[sphere, lane] / full_marks, 1.0)


@_kernel
def _survey(
    starts: np.ndarray, members: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, int]:
    """The largest variance in each voxel's spheres, and how far back any sphere reaches."""
    largest = variance.copy()
    reached = span = 0
    for sphere in range(len(starts) - 1):
        top, earliest = 0.0, len(variance)
        for place in range(starts[sphere], starts[sphere + 1]):
            top = max(top, variance[members[place]])
            reached, earliest = max(reached, members[place]), min(earliest, members[place])
        span = max(span, reached - earliest)
        for place in range(starts[sphere], starts[sphere + 1]):
            largest[members[place]] = max(largest[members[place]], top)
    return largest, span


@_inlined
def vector_log(x: np.float32) -> np.float32:
    """The logarithm to single precision. Unlike the C library's, it runs in vector lanes."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(bits - 0x3F3504F3) >> 23  # leaves a mantissa between √½ and √2
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    s = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    q = s * s
    series = np.float32(2) + q * (np.float32(2 / 3) + q * (np.float32(0.4) + q * np.float32(2 / 7)))
    return s * series + np.float32(np.int32(exponent)) * np.float32(math.log(2))


@_kernel
def _pool(moments: np.ndarray, counts: np.ndarray) -> None:
    """Change the mean squares in `moments` so that every class has the pooled variance."""
    n_classes, lanes = counts.shape
    for row in range(0, len(moments), 2):
        for lane in range(lanes):
            scatter = trials = 0.0
            for c in range(n_classes):
                k = c * lanes + lane
                scatter += counts[c, lane] * (
                    moments[row + 1, k] - moments[row, k] * moments[row, k]
                )
                trials += counts[c, lane]
            for k in range(lane, n_classes * lanes, lanes):
                moments[row + 1, k] = scatter / trials + moments[row, k] * moments[row, k]


@_inlined
def _invert(moments: np.ndarray, row: int, floor: np.float32, weights: np.ndarray) -> np.float32:
    """Fill `weights` (classes × lanes) with one voxel's inverse variances; returns the largest."""
    largest = np.int32(0)  # positive floats order as their bits do, and integers vectorise
    for k in range(len(weights)):
        variance = abs(moments[row + 1, k] - moments[row, k] * moments[row, k])
        weights[k] = np.float32(1) / (variance + floor)
        largest = max(largest, np.float32(weights[k]).view(np.int32))
    return np.int32(largest).view(np.float32)


@_kernel
def _decide_exactly(data: _Data, fold: _Fold, sphere: int, decision: int, pooled: bool) -> int:
    """The class for one sphere, test trial and labelling, in double precision."""
    n_classes, lanes = fold.counts.shape
    labels, counts = fold.labels[decision % lanes], fold.counts[:, decision % lanes]
    members = data.members[data.starts[sphere] : data.starts[sphere + 1]]
    gaps, variances = np.zeros((len(members), n_classes)), np.zeros((len(members), n_classes))
    smoothing, some_training_trial = 0.0, np.argmax(labels)
    for place in range(len(members)):
        row = data.values[members[place]]
        origin = row[some_training_trial]  # a voxel flat in training then gives exact zeros
        for trial in range(len(row)):
            if labels[trial] >= 0:
                gaps[place, labels[trial]] += row[trial] - origin
                variances[place, labels[trial]] += (row[trial] - origin) * (row[trial] - origin)
        total = squares = scatter = trials = 0.0
        for c in range(n_classes):
            total, squares = total + gaps[place, c], squares + variances[place, c]
            mean = gaps[place, c] / counts[c]
            variances[place, c] = max(variances[place, c] / counts[c] - mean * mean, 0.0)
            gaps[place, c] = row[fold.tests[decision // lanes]] - origin - mean
            scatter, trials = scatter + counts[c] * variances[place, c], trials + counts[c]
        for c in range(n_classes * pooled):
            variances[place, c] = scatter / trials
        smoothing = max(smoothing, VARIANCE_SMOOTHING * (squares - total * total / trials) / trials)
    choice, least = 0, 1e300
    for c in range(n_classes if smoothing > 0 else 0):
        cost = 0.0
        for place in range(len(members)):
            variance = variances[place, c] + smoothing
            cost += math.log(variance) + gaps[place, c] * gaps[place, c] / variance
        if cost < least:
            choice, least = c, cost
    return choice


@_kernel
def _score(data: _Data, fold: _Fold, pooled: bool, points: np.ndarray) -> None:
    """Add one fold's points to `points` (spheres, lanes).

    This is one function because numba counts references to each array that crosses a call.
    """
    _, powers, smoothing, starts, members, ring = data
    labels, averager, counts, tests, truth, credit = fold
    lanes, decisions = np.uint64(len(labels)), np.uint64(len(truth))
    n_classes = len(counts)
    width = (n_classes - 1) * len(truth)
    terms = np.zeros((ring + 1, width), np.float32)  # twice the log odds against class 0; a 0 row
    errors = np.zeros(ring)  # squared
    moments = np.empty((2 * _CHUNK, averager.shape[1]), np.float32)
    weights, offsets = np.empty(averager.shape[1], np.float32), np.empty(len(labels), np.float32)
    odds, rows = np.empty(width, np.float32), np.empty(len(smoothing) + _STRIDE, np.uint32)
    best, lead = np.empty(len(truth), np.float32), np.empty(len(truth), np.float32)
    choice = np.empty(len(truth), np.int32)
    voxel = 0
    for sphere in range(len(points)):
        first, size = starts[sphere], starts[sphere + 1] - starts[sphere]
        latest = 0
        for place in range(size):
            member = members[np.uint64(first + place)]
            rows[place], latest = member & (ring - 1), max(latest, member)
        for place in range(_STRIDE):
            rows[np.uint64(size + place)] = ring

        # Bring the terms up to the sphere's last voxel.
        while voxel <= latest:
            chunk, row, slot = voxel // _CHUNK, 2 * (voxel % _CHUNK), voxel & (ring - 1)
            if row == 0:
                np.dot(powers[chunk], averager, moments)
                if pooled:
                    _pool(moments, counts)
            if smoothing[voxel] < 0:
                terms[slot], errors[slot] = 0, 0
                voxel += 1
                continue
            weight = max(float(_invert(moments, row, np.float32(smoothing[voxel]), weights)), 1.0)
            farthest, at = 0.0, np.uint64(0)
            for other in range(1, n_classes):
                own = np.uint64(other) * lanes
                for lane in range(lanes):
                    offsets[lane] = vector_log(weights[own + lane] / weights[lane])
                for test in range(len(tests)):
                    x = powers[chunk, row, tests[test]]
                    farthest = max(farthest, abs(x))
                    for lane in range(lanes):
                        base, gap = x - moments[row, lane], x - moments[row, own + lane]
                        gain = base * base * weights[lane] - gap * gap * weights[own + lane]
                        terms[slot, at + lane] = offsets[lane] + gain
                    at += lanes
            slack = _ROUNDING + 8 * smoothing[voxel]
            errors[slot] = (slack * (weight * (farthest + 1.5)) ** 2) ** 2
            voxel += 1

        # Add them up over the sphere.
        error = errors[rows[0]]
        for k in range(width):
            odds[k] = terms[rows[0], k]
        for place in range(1, size):
            error += errors[rows[place]]
        for place in range(1, size, _STRIDE):
            a, b, c, d = rows[place], rows[place + 1], rows[place + 2], rows[place + 3]
            e, f, g, h = rows[place + 4], rows[place + 5], rows[place + 6], rows[place + 7]
            for k in range(width):
                half = terms[a, k] + terms[b, k] + terms[c, k] + terms[d, k]
                odds[k] += half + (terms[e, k] + terms[f, k] + terms[g, k] + terms[h, k])

        # Choose classes, again where the lead is within the error, and score them.
        for k in range(decisions):
            best[k], lead[k], choice[k] = max(odds[k], np.float32(0)), abs(odds[k]), odds[k] > 0
        for other in range(2, n_classes):
            for k in range(decisions):
                ahead = odds[np.uint64(other - 1) * decisions + k] - best[k]
                lead[k] = ahead if ahead > 0 else min(lead[k], -ahead)
                choice[k] = other if ahead > 0 else choice[k]
                best[k] += max(ahead, np.float32(0))
        margin, narrowest = np.float32(min(np.sqrt(error), 1e37)), np.int32(0x7F000000)
        for k in range(decisions):
            narrowest = min(narrowest, np.float32(abs(lead[k])).view(np.int32))
        if np.int32(narrowest).view(np.float32) < margin:
            for doubtful in range(len(lead)):
                if lead[doubtful] < margin:
                    choice[doubtful] = _decide_exactly(data, fold, sphere, doubtful, pooled)
        for test in range(len(tests)):
            at = np.uint64(test) * lanes
            for lane in range(lanes):
                points[sphere, lane] += credit[at + lane] * (choice[at + lane] == truth[at + lane])
