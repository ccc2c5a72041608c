"""Cross-validation of the whole procedure, for the true labels and their permutations alike."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import special

from offline_analysis.cache import Arrays, Cache, fingerprint
from offline_analysis.decoding.folds import Folds
from offline_analysis.jobs import Workers
from voxcore.learning import fit_ridge, gram_matrix, probabilities, ridge_weights

INNER_FOLDS = 5
_TOLERANCE = 1e-4  # in logits
_TIE_BREAK = 1e-4
_WORK_A_JOB = 200_000  # labellings × folds × trials; fixed, so results don't depend on workers


@dataclass(frozen=True)
class Model:
    """Ridge logistic regression on the `voxels` with the highest F in training (0 = all)."""

    C: float = 1.0
    voxels: int = 0


def candidate_models(C: Sequence[float], voxels: Sequence[int], available: int) -> list[Model]:
    counts = dict.fromkeys(count if count < available else 0 for count in voxels or [0])
    return [Model(penalty, count) for count, penalty in itertools.product(counts, C)]


@dataclass(frozen=True)
class Problem:
    """One set of patterns to decode. With several models, each training set chooses its own."""

    gram: np.ndarray  # (trials, trials)
    X: np.ndarray | None  # (trials, voxels), kept only if voxels are selected
    labellings: np.ndarray  # (1 + permutations, trials), the true labels first
    folds: Folds
    models: list[Model]

    @classmethod
    def of(
        cls, X: np.ndarray, labellings: np.ndarray, folds: Folds, models: list[Model]
    ) -> "Problem":
        selects = any(model.voxels for model in models)
        return cls(gram_matrix(X), X if selects else None, labellings, folds, models)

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


def score(problems: Sequence[Problem], workers: Workers, cache: Cache, label: str) -> list[Scores]:
    """Cross-validate every labelling of every problem, in pieces that are cached one by one."""
    keys = [fingerprint(problem) for problem in problems]
    by_key = dict(zip(keys, problems, strict=True))
    jobs = []
    for key, problem in by_key.items():
        effort = problem.folds.train.size * (INNER_FOLDS if problem.X is not None else 1)
        step = int(np.clip(_WORK_A_JOB // effort, 8, 256))
        jobs += [(key, at, at + step) for at in range(0, len(problem.labellings), step)]
    work = partial(_score_piece, by_key)
    pieces: dict[str, list[Arrays]] = {key: [] for key in keys}
    done = cache.map(workers, "scores", work, jobs, label=label, threads=True)
    for (key, *_), piece in zip(jobs, done, strict=True):
        pieces[key].append(piece)
    return [
        Scores(
            np.concatenate([piece["accuracy"] for piece in pieces[key]]),
            np.concatenate([piece["confidence"] for piece in pieces[key]]),
            pieces[key][0]["probability"],
            pieces[key][0]["chosen"],
        )
        for key in keys
    ]


def _score_piece(problems: dict[str, Problem], job: tuple[str, int, int]) -> Arrays:
    key, start, stop = job
    problem, folds = problems[key], problems[key].folds
    labels = problem.labellings[start:stop]
    probability = np.full((*labels.shape, problem.n_classes), np.nan)
    chosen = np.zeros((len(folds.train), len(labels)), int)
    # Folds that test different runs of another condition share one training set.
    trains, train_of = np.unique(folds.train, axis=0, return_inverse=True)
    for index, train in enumerate(trains):
        test = folds.test[train_of == index].any(axis=0)
        chosen[train_of == index] = best = _choose(problem, labels, train)
        for model in np.unique(best):
            rows = np.flatnonzero(best == model)
            fitted = _predict(problem, problem.models[model], labels[rows], train, test)
            probability[np.ix_(rows, test)] = fitted
    tested = folds.test.any(axis=0)
    accuracy, confidence = _measures(probability[:, tested], labels[:, tested])
    first = {"probability": probability[0], "chosen": chosen[:, 0]} if start == 0 else {}
    return {"accuracy": accuracy, "confidence": confidence, **first}


def _members(labels: np.ndarray, n_classes: int) -> np.ndarray:
    return labels[..., None] == np.arange(n_classes)


def _class_weights(labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Weights like `labels` (rows, trials) that sum to 1 in a row and equally over its classes."""
    counts = _members(labels, n_classes).sum(axis=1)
    weights = 1 / np.take_along_axis(counts, labels, axis=1)
    return weights / weights.sum(axis=1, keepdims=True)


def _measures(probability: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weights = _class_weights(labels, probability.shape[-1])
    hits = probability.argmax(axis=-1) == labels
    for_truth = np.take_along_axis(probability, labels[..., None], axis=-1)[..., 0]
    return (weights * hits).sum(axis=1).round(12), (weights * for_truth).sum(axis=1)


def _choose(problem: Problem, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    """(rows,) the best model for each labelling, by cross-validation inside `train`."""
    groups = np.unique(problem.folds.groups[train])
    if len(problem.models) == 1 or len(groups) == 1:
        return np.zeros(len(labels), int)
    inner = np.searchsorted(groups, problem.folds.groups) % INNER_FOLDS
    merit = []
    for model in problem.models:
        probability = np.empty((*labels.shape, problem.n_classes))
        for fold in np.unique(inner[train]):
            test = train & (inner == fold)
            probability[:, test] = _predict(problem, model, labels, train & ~test, test)
        accuracy, confidence = _measures(probability[:, train], labels[:, train])
        merit.append(accuracy + _TIE_BREAK * confidence)
    return np.argmax(merit, axis=0)


def _predict(
    problem: Problem, model: Model, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> np.ndarray:
    """(rows, tested trials, classes) probabilities, from a model of `train` for each labelling."""
    n_classes, n_train = problem.n_classes, int(train.sum())
    probability = np.full((len(labels), test.sum(), n_classes), 1 / n_classes)
    # A rare class can be absent from a training set once labels have moved: that is a guess.
    rows = np.flatnonzero(_members(labels[:, train], n_classes).any(axis=1).all(axis=1))
    known = labels[rows][:, train]

    def fit(gram: np.ndarray, labels: np.ndarray) -> np.ndarray:
        weights = n_train * _class_weights(labels, n_classes)
        fits = fit_ridge(gram[np.ix_(train, train)], labels, weights, model.C, _TOLERANCE)
        decision = np.tensordot(fits.dual, gram[np.ix_(train, test)], axes=(1, 0))
        return probabilities(np.moveaxis(decision, -1, 1) + fits.intercept[:, None], n_classes)

    if model.voxels and problem.X is not None:
        best = _best_voxels(problem.X[train], known, model.voxels)
        for row, own, columns in zip(rows, known, best, strict=True):
            probability[row] = fit(gram_matrix(problem.X.take(columns, axis=1)), own[None])[0]
    elif len(rows):
        probability[rows] = fit(problem.gram, known)
    return probability


def _best_voxels(X: np.ndarray, labellings: np.ndarray, count: int) -> list[np.ndarray]:
    """For each labelling, the columns with the highest one-way F: the most variance explained."""
    unit = X - X.mean(axis=0)
    unit /= np.maximum(np.sqrt(np.einsum("ij,ij->j", unit, unit)), 1e-12)
    best = []
    for start in range(0, len(labellings), 32):
        members = _members(labellings[start : start + 32], labellings.max() + 1).swapaxes(1, 2)
        scaled = (members / np.sqrt(members.sum(axis=2, keepdims=True))).astype(unit.dtype)
        sums = (scaled.reshape(-1, len(X)) @ unit).reshape(*scaled.shape[:2], -1)
        for explained in np.einsum("rkv,rkv->rv", sums, sums):
            best.append(np.flatnonzero(explained >= np.partition(explained, -count)[-count]))
    return best


def model_maps(X: np.ndarray, labels: np.ndarray, model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Weights and activation patterns (1 or classes, voxels) of one model of all the trials.

    A weight may serve only to cancel noise. The pattern, cov(X, s) / cov(s) for decisions s
    (Haufe et al. 2014), is where the decoded signal is. Here it is for decisions of unit variance.
    """
    columns = _best_voxels(X, labels[None], model.voxels)[0] if model.voxels else slice(None)
    used, _ = ridge_weights(X[:, columns], labels, model.C, balanced=True)
    weights = np.zeros((len(used), X.shape[1]), np.float32)
    weights[:, columns] = used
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
