"""A calibrated linear classifier whose every setting is chosen inside its training trials.

Ridge logistic models are fitted for several choices of voxels and penalty. Few trials can't
tell which is best, so they are averaged by how well each predicts held-out runs. Classes count
alike, however many trials each has.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from voxcore.learning import fit_ridge, gram_matrix
from voxcore.learning.splits import balance

MIN_TRIALS = 2  # of each class
# All voxels, weighted by a power of their mean squared response, and the odds on each beforehand.
_EXPONENTS = {0: 0.3, 1: 0.6, 2: 1.0}
_RESPONSE_WEIGHT = 4.0  # a mean response says more of a voxel than as much variance does
_VOXEL_COUNTS = (125, 500, 2000)  # or those that best separate the classes
_SELECTION_ODDS = 0.1  # beforehand: where the signal is faint, selection picks mostly noise
_PENALTIES = (30.0, 300.0)  # C, for patterns scaled to unit length
_INNER_FOLDS = 5
_TRIALS_OVER_FOLDS, _LEAST_FOLDS = 4000, 3
_EVIDENCE_WEIGHT = 0.5  # held-out trials are not independent, so their verdict is tempered
_LEAST_SPREAD = 0.15  # of the logits: a model that seems useless still ranks its trials


@dataclass(frozen=True, eq=False)
class Classifier:
    weights: np.ndarray  # (classes, features), giving calibrated logits
    intercepts: np.ndarray  # (classes,)
    threshold: float  # the least probability that counts as a decision

    def probabilities(self, patterns: np.ndarray) -> np.ndarray:
        """(..., classes) from (..., features)."""
        return softmax(patterns @ self.weights.T + self.intercepts, axis=-1)


def can_fit(labels: np.ndarray, classes: int) -> bool:
    return bool(np.bincount(labels, minlength=classes).min() >= MIN_TRIALS)


def affordable_folds(trials: int) -> int:
    """Many trials lose little by a large fold, and each fit of them is dear."""
    return max(_TRIALS_OVER_FOLDS // trials, _LEAST_FOLDS)


def fit_classifier(
    patterns: np.ndarray, labels: np.ndarray, groups: np.ndarray, target_accuracy: float
) -> Classifier:
    """Fit patterns (trials, features) to labels from 0. Inner folds keep `groups` whole.

    The threshold is the lowest at which decided trials should reach `target_accuracy`.
    """
    folds = _inner_folds(labels, groups)
    candidates = _Candidates(patterns, labels, groups)
    held_out = np.zeros((len(candidates.odds), len(labels), labels.max() + 1))
    for fold in np.unique(folds):
        tested = folds == fold
        held_out[:, tested] = [fit.logits[tested] for fit in candidates.fit(~tested)]
    # A fitted intercept leans to the larger class, so the boundary is set from held-out trials.
    offsets = (1 / len(labels) - _balance(labels) / len(labels)) @ held_out
    held_out += offsets[:, None]
    slopes, losses = np.transpose([_calibrate(logits, labels) for logits in held_out])
    shares = softmax(np.log(candidates.odds) - _EVIDENCE_WEIGHT * losses) * slopes
    # The slope may fall but not rise: these are the very trials that chose the blend.
    shares *= min(_calibrate(np.tensordot(shares, held_out, 1), labels)[0], 1.0)
    weights = np.zeros((held_out.shape[2], patterns.shape[1]))
    for share, fit in zip(shares, candidates.fit(np.ones(len(labels), bool)), strict=True):
        weights += share * fit.emphasis**2 * (fit.dual.T.astype(np.float32) @ candidates.centred)
    threshold = _threshold(softmax(np.tensordot(shares, held_out, 1), axis=1), target_accuracy)
    intercepts = shares @ offsets - weights @ candidates.mean
    return Classifier(weights.astype(np.float32), intercepts, threshold)


@dataclass(frozen=True)
class _Fit:
    emphasis: np.ndarray  # (features,) factors on the patterns; 0 leaves a voxel out
    logits: np.ndarray  # (trials, classes), 0 for the mean training pattern
    dual: np.ndarray  # (training trials, classes)


class _Candidates:
    """Every way of weighting the voxels, at every penalty."""

    def __init__(self, patterns: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        self.labels = labels
        self.mean = patterns.mean(axis=0)
        self.centred = patterns - self.mean
        self._squares = self.centred**2
        # Classes differ most where trials move the signal at all. This needs no labels, so all
        # inner folds can share it.
        power = self._squares.mean(axis=0) + _RESPONSE_WEIGHT * _steady_power(patterns, groups)
        power /= max(power.max(), 1e-12)
        self._shared = [(power**k, gram_matrix(self.centred * power**k)) for k in _EXPONENTS]
        self._counts = [count for count in _VOXEL_COUNTS if 2 * count <= patterns.shape[1]]
        odds = [*_EXPONENTS.values()] + [_SELECTION_ODDS] * len(self._counts)
        self.odds = np.repeat(odds, len(_PENALTIES))

    def fit(self, training: np.ndarray) -> list[_Fit]:
        member = (self.labels == np.arange(self.labels.max() + 1)[:, None]) & training
        labels = self.labels[training]
        weights = _balance(labels)
        rank = np.argsort(np.argsort(-self._separation(member), kind="stable"))
        selected = [(rank < n, gram_matrix(self.centred[:, rank < n])) for n in self._counts]
        fits = []
        for emphasis, gram in self._shared + selected:
            size = max(np.diag(gram)[training].mean(), 1e-30)
            rows = gram[training]
            own = rows[:, training]
            for penalty in _PENALTIES:
                dual = fit_ridge(own, labels, weights, penalty / size).dual[0]
                if len(member) == 2:
                    dual = np.outer(dual, [-0.5, 0.5])
                logits = rows.T @ dual
                fits.append(_Fit(emphasis, logits - logits[training].mean(axis=0), dual))
        return fits

    def _separation(self, member: np.ndarray) -> np.ndarray:
        """The share of each feature's variance in training that lies between the classes."""
        indicator = member.astype(np.float32)
        sums, sizes = indicator @ self.centred, indicator.sum(axis=1)
        common = sums.sum(axis=0) ** 2 / sizes.sum()
        total = indicator.sum(axis=0) @ self._squares - common
        return ((1 / sizes) @ sums**2 - common) / np.maximum(total, 1e-6)


def _steady_power(patterns: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each voxel's squared mean response, from products of different groups: drift cancels."""
    means = np.array([patterns[groups == group].mean(axis=0) for group in np.unique(groups)])
    if (count := len(means)) == 1:
        return means[0] ** 2 / _RESPONSE_WEIGHT
    return np.maximum(means.sum(axis=0) ** 2 - (means**2).sum(axis=0), 0) / (count**2 - count)


def _balance(labels: np.ndarray) -> np.ndarray:
    """Trial weights of mean 1 that give each class the same total."""
    return balance(labels, np.ones((1, len(labels))))[0]


def _inner_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whole groups if each fold leaves every class to train on; else stretches of each class."""
    count = min(_INNER_FOLDS, affordable_folds(len(labels)))
    folds = np.unique(groups, return_inverse=True)[1] % count
    if all(len(np.unique(folds[labels == label])) > 1 for label in np.unique(labels)):
        return folds
    for label in np.unique(labels):
        size = (labels == label).sum()
        folds[labels == label] = np.arange(size) * min(size, count) // size
    return folds


def _calibrate(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The factor on held-out logits that best predicts their labels, and the loss that is left.

    Targets are softened as Platt's are, so that a perfect score on few trials isn't certainty.
    """
    classes, sizes = logits.shape[1], np.bincount(labels)[labels, None]
    weights = _balance(labels)[:, None]
    targets = (np.eye(classes)[labels] * sizes + 1) / (sizes + classes) * weights
    targets /= np.mean(weights**2)  # uneven classes are worth fewer trials
    unit = 1 / max(float(logits.std()), 1e-9)
    best = minimize_scalar(
        lambda slope: -(targets * log_softmax(slope * unit * logits, axis=1)).sum(),
        bounds=(_LEAST_SPREAD, 20),
        options={"xatol": 1e-3},
    )
    return best.x * unit, best.fun


def _threshold(probabilities: np.ndarray, target_accuracy: float) -> float:
    confidence = np.sort(probabilities.max(axis=1))[::-1]
    enough = np.cumsum(confidence) / np.arange(1, len(confidence) + 1) >= target_accuracy
    lowest = confidence[enough][-1] if enough.any() else target_accuracy
    chance = 1 / probabilities.shape[1]
    # However good the average, a near toss-up is no decision.
    return float(min(max(lowest, (2 * chance + target_accuracy) / 3), target_accuracy))
