"""Cross-validation of the whole procedure, for the true labels and their permutations alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from offline_analysis.cache import Arrays, Cache, fingerprint
from offline_analysis.decoding.folds import Folds
from offline_analysis.decoding.settings import Settings
from offline_analysis.jobs import Workers
from voxcore.learning import fit_ridge, gram_matrix, probabilities, ridge_weights
from voxcore.learning.searchlight_logistic import SetSolver
from voxcore.learning.splits import class_targets

INNER_FOLDS = 5
UNEVEN = 1.25  # the ratio of class sizes from which the boundary is placed with care
_TOLERANCE = 1e-4  # in logits
_TIE_BREAK = 1e-4
# Labellings in a job: fixed, so that results don't depend on workers. Those of a job share a Gram
# matrix, unless each selects its own voxels.
_SHARING, _SELECTING = 1024, 128


@dataclass(frozen=True)
class Model:
    """Ridge logistic regression on the `voxels` with the highest F in training (0 = all)."""

    C: float = 1.0
    voxels: int = 0
    weighting: bool = True

    def scale(self, X: np.ndarray) -> np.ndarray:
        """(voxels,) factors from training patterns: each voxel's mean squared response.

        Patterns are in units of a voxel's own fluctuation, so this is large where trials move the
        voxel, alike or by class, and the penalty then spares it. It needs no labels, so every
        permutation of a fold shares one Gram matrix.
        """
        if not self.weighting:
            return np.ones(X.shape[1], X.dtype)
        power = np.einsum("tv,tv->v", X, X)
        return power / max(np.sqrt(np.mean(power**2)), 1e-30)


def candidate_models(settings: Settings, available: int) -> list[Model]:
    counts = dict.fromkeys(count if count < available else 0 for count in settings.voxels or [0])
    return [Model(C, count, settings.weighting) for count in counts for C in settings.C]


@dataclass(frozen=True)
class Problem:
    """One set of patterns to decode. With several models, each training set chooses its own."""

    X: np.ndarray  # (trials, voxels)
    labellings: np.ndarray  # (1 + permutations, trials), the true labels first
    folds: Folds
    models: list[Model]

    @property
    def n_classes(self) -> int:
        return int(self.labellings[0].max()) + 1


@dataclass(frozen=True)
class Scores:
    """Held-out results. The first entry of `accuracy` and `confidence` is for the true labels."""

    accuracy: np.ndarray  # (1 + permutations,) the mean of the classes' hit rates
    confidence: np.ndarray  # the same mean of the probability given to the true class
    probability: np.ndarray  # (trials, classes) under the true labels; NaN where never tested
    chosen: np.ndarray  # (folds,) index of the model used under the true labels

    @property
    def statistic(self) -> np.ndarray:
        """Accuracy, its ties broken by confidence. With few trials, ties would cost much power."""
        return self.accuracy + _TIE_BREAK * self.confidence


Job = tuple[str, tuple[int, ...], int, int]  # problem, folds, first labelling, one past the last


def score(problems: Sequence[Problem], workers: Workers, cache: Cache, label: str) -> list[Scores]:
    """Cross-validate every labelling of every problem, in pieces that are cached one by one."""
    keys = [fingerprint(problem) for problem in problems]
    by_key = dict(zip(keys, problems, strict=True))
    jobs = [job for key, problem in by_key.items() for job in _jobs(key, problem)]
    done = cache.map(
        workers, "scores", partial(_score_job, by_key), jobs, None, label, threads=True
    )
    scores = {
        key: Scores(
            np.zeros(len(problem.labellings)),
            np.zeros(len(problem.labellings)),
            np.full((len(problem.X), problem.n_classes), np.nan),
            np.zeros(len(problem.folds.test), int),
        )
        for key, problem in by_key.items()
    }
    for (key, folds, start, stop), piece in zip(jobs, done, strict=True):
        total = scores[key]
        total.accuracy[start:stop] += piece["accuracy"]
        total.confidence[start:stop] += piece["confidence"]
        if start == 0:
            total.probability[by_key[key].folds.tested(folds)] = piece["first"]
            total.chosen[list(folds)] = piece["chosen"]
    for total in scores.values():
        total.accuracy.round(12, out=total.accuracy)
    return [scores[key] for key in keys]


def _jobs(key: str, problem: Problem) -> Iterator[Job]:
    # Folds that test different runs of another condition share one training set.
    sharing: dict[bytes, list[int]] = {}
    for fold, train in enumerate(problem.folds.train):
        sharing.setdefault(train.tobytes(), []).append(fold)
    selects = any(model.voxels for model in problem.models)
    step = _SELECTING if selects else _SHARING
    for folds in sharing.values():
        for start in range(0, len(problem.labellings), step):
            yield key, tuple(folds), start, start + step


def _score_job(problems: dict[str, Problem], job: Job) -> Arrays:
    """These folds' share of each labelling's accuracy and confidence."""
    key, folds, start, stop = job
    problem = problems[key]
    labels = problem.labellings[start:stop]
    train, test = problem.folds.train[folds[0]], problem.folds.tested(folds)
    best = _choose(problem, labels, train)
    probability = np.empty((len(labels), test.sum(), problem.n_classes))
    for model in np.unique(best):
        rows = best == model
        probability[rows] = _predict(problem, problem.models[model], labels[rows], train, test)
    tested = problem.folds.tested()
    weights = _class_weights(labels[:, tested], problem.n_classes)[:, test[tested]]
    accuracy, confidence = _measures(probability, labels[:, test], weights)
    first = {"first": probability[0], "chosen": best[0]}
    return {"accuracy": accuracy, "confidence": confidence, **first}


def _members(labels: np.ndarray, n_classes: int) -> np.ndarray:
    return labels[..., None] == np.arange(n_classes)


def _class_weights(labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Weights like `labels` (rows, trials) that sum to 1 in a row and equally over its classes."""
    counts = _members(labels, n_classes).sum(axis=1)
    weights = 1 / np.take_along_axis(counts, labels, axis=1)
    return weights / weights.sum(axis=1, keepdims=True)


def _measures(
    probability: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    hits = probability.argmax(axis=-1) == labels
    for_truth = np.take_along_axis(probability, labels[..., None], axis=-1)[..., 0]
    return (weights * hits).sum(axis=1), (weights * for_truth).sum(axis=1)


def _choose(problem: Problem, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    """(rows,) the best model for each labelling, by cross-validation inside `train`."""
    groups = np.unique(problem.folds.groups[train])
    if len(problem.models) == 1 or len(groups) == 1:
        return np.zeros(len(labels), int)
    inner = np.searchsorted(groups, problem.folds.groups) % INNER_FOLDS
    weights, merit = _class_weights(labels[:, train], problem.n_classes), []
    for model in problem.models:
        probability = np.empty((*labels.shape, problem.n_classes))
        for fold in np.unique(inner[train]):
            test = train & (inner == fold)
            probability[:, test] = _predict(problem, model, labels, train & ~test, test)
        accuracy, confidence = _measures(probability[:, train], labels[:, train], weights)
        merit.append(accuracy + _TIE_BREAK * confidence)
    return np.argmax(merit, axis=0)


def _predict(
    problem: Problem, model: Model, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> np.ndarray:
    """(rows, tested trials, classes) probabilities, from a model of `train` for each labelling.

    With many voxels a model fits its training trials whatever their weights, and its intercept
    then gives nearly every new trial to the commonest class. So where classes differ in size, the
    boundary passes through the training mean instead, and is moved from there to midway between
    the classes by how each half of the training set scores the other half.
    """
    n_classes = problem.n_classes
    decision, intercept = _decide(problem, model, labels, train, test)
    counts = _members(labels[:, train], n_classes).sum(axis=1)
    intercept[np.ptp(counts, axis=1) > 0] = 0
    if (uneven := counts.max(axis=1) > UNEVEN * counts.min(axis=1)).any():
        groups = np.unique(problem.folds.groups[train])
        first = np.isin(problem.folds.groups, groups[::2])
        if len(groups) == 1:
            first = np.cumsum(train) <= train.sum() // 2
        held_out = np.zeros((uneven.sum(), len(train), decision.shape[2]))
        for half in (train & first, train & ~first):
            held_out[:, half] = _decide(problem, model, labels[uneven], train & ~half, half)[0]
        towards = _class_weights(labels[uneven][:, train], n_classes) - 1 / train.sum()
        intercept[uneven] = -np.einsum("rt,rtk->rk", towards, held_out[:, train])
    decision += intercept[:, None]
    return probabilities(decision[..., 0] if n_classes == 2 else decision, n_classes)


def _decide(
    problem: Problem, model: Model, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Logits (rows, tested trials, k) relative to the training mean's, and those (rows, k)."""
    n_classes, n_train = problem.n_classes, int(train.sum())
    k = 1 if n_classes == 2 else n_classes
    decision, intercept = np.zeros((len(labels), test.sum(), k)), np.zeros((len(labels), k))
    # A rare class can be absent from a training set once labels have moved: that is a guess.
    rows = np.flatnonzero(_members(labels[:, train], n_classes).sum(axis=1).min(axis=1))
    if not len(rows):
        return decision, intercept
    known = labels[rows][:, train]
    X = problem.X[np.concatenate([np.flatnonzero(train), np.flatnonzero(test)])]
    X *= model.scale(X[:n_train])
    weights = n_train * _class_weights(known, n_classes)
    if model.voxels:
        logits = _logits_on_best_voxels(X, known, weights, model)
        intercept[rows] = logits[:, :n_train].mean(axis=1)
        decision[rows] = logits[:, n_train:] - intercept[rows, None]
        return decision, intercept
    among, to_test = np.hsplit(gram_matrix(X)[:n_train], [n_train])
    fits = fit_ridge(among, known, weights, model.C, _TOLERANCE)
    dual = fits.dual.reshape(len(known), n_train, k)
    relative = np.tensordot(dual, to_test - among.mean(axis=1, keepdims=True), axes=(1, 0))
    decision[rows] = relative.swapaxes(1, 2)
    intercept[rows] = fits.decision.mean(axis=1).reshape(-1, k)
    return decision, intercept


def _logits_on_best_voxels(
    X: np.ndarray, labels: np.ndarray, weights: np.ndarray, model: Model
) -> np.ndarray:
    """(rows, trials, k). `labels` and `weights` (rows, n) are those of X's first n trials.

    Each labelling picks other voxels, so none can share a Gram matrix. Each is a small set, as a
    searchlight's sphere is, and goes to the same solver.
    """
    n_train = labels.shape[1]
    untrained = (0, 0), (0, len(X) - n_train)
    weights = np.pad(weights, untrained)
    targets = class_targets(np.pad(labels, untrained), weights)
    voxels = np.ascontiguousarray(((X - X.mean(axis=0)) * model.C**0.5).T, np.float32)
    logits = [
        SetSolver(targets[row, None], weights[row, None]).logits(voxels[columns])[0].T
        for row, columns in enumerate(_best_voxels(X[:n_train], labels, model.voxels))
    ]
    return np.array(logits, float)


def _best_voxels(X: np.ndarray, labellings: np.ndarray, count: int) -> list[np.ndarray]:
    """For each labelling, the columns with the highest one-way F: the most variance explained."""
    unit = X - X.mean(axis=0)
    unit /= np.maximum(np.sqrt(np.einsum("ij,ij->j", unit, unit)), 1e-12)
    members = _members(labellings, labellings.max() + 1).swapaxes(1, 2)
    scaled = (members / np.sqrt(members.sum(axis=2, keepdims=True))).astype(unit.dtype)
    if scaled.shape[1] == 2:  # about the mean, one class's sum gives the other's
        scaled = scaled[:, 1:]
    best = []
    for part in np.split(scaled, range(32, len(scaled), 32)):
        sums = (part.reshape(-1, len(X)) @ unit).reshape(*part.shape[:2], -1)
        for explained in np.einsum("rkv,rkv->rv", sums, sums):
            best.append(np.flatnonzero(explained >= np.partition(explained, -count)[-count]))
    return best


def model_maps(X: np.ndarray, labels: np.ndarray, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Weights and activation patterns (1 or classes, voxels) of one model of all the trials.

    A weight may serve only to cancel noise. The pattern, cov(X, s) / cov(s) for decisions s
    (Haufe et al. 2014), is where the decoded signal is. Here it is for decisions of unit variance.
    """
    columns = _best_voxels(X, labels[None], model.voxels)[0] if model.voxels else slice(None)
    scale = model.scale(X)[columns]
    used, _ = ridge_weights(X[:, columns] * scale, labels, model.C, balanced=True)
    weights = np.zeros((len(used), X.shape[1]), np.float32)
    weights[:, columns] = used * scale
    decisions = X @ weights.T
    decisions -= decisions.mean(axis=0)
    decisions /= np.maximum(decisions.std(axis=0), 1e-12)
    # The logits of several classes sum to zero, so their covariance has one rank too few.
    inverse = np.linalg.pinv(decisions.T @ decisions, rtol=1e-4, hermitian=True)
    return weights, inverse @ (decisions.T @ X)


def interval(accuracy: np.ndarray, n_trials: int, n_classes: int) -> tuple[float, float]:
    """A 95% Wilson interval for `accuracy[0]`, given the permutations' accuracies after it.

    Folds share training data, so hits are correlated and a binomial interval is too narrow. The
    spread of the permutations tells how many independent trials these are worth.
    """
    observed, null, chance = accuracy[0], accuracy[1:], 1 / n_classes
    n = n_trials / 2  # what two classes and few folds come to, where it cannot be measured
    if len(null) >= 20:
        n = min(n_trials, chance * (1 - chance) / max(null.var(ddof=1), 1e-12))
    z = special.ndtri(0.975)
    centre = observed + z**2 / (2 * n)
    half = z * np.sqrt(observed * (1 - observed) / n + z**2 / (4 * n**2))
    low, high = np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / n), 0, 1)
    return float(low), float(high)
