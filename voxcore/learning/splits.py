"""Which trials each fit of a cross-validation trains on and is tested on."""

from dataclasses import dataclass, replace

import numpy as np

from voxcore.errors import UserError

UNUSED = -1  # the fold of a trial that is neither trained on nor tested
TRAIN_ONLY = -2  # the fold of a trial that every fit trains on


@dataclass(frozen=True)
class Splits:
    """Fits grouped into repeats (or permutations); a repeat tests each trial at most once."""

    labels: np.ndarray  # (repeats, n) integers from 0
    repeat: np.ndarray  # (fits,) the repeat that each fit belongs to
    tested: np.ndarray  # (fits, n) booleans
    weights: np.ndarray  # (fits, n) each trial's weight in training

    @classmethod
    def from_folds(cls, labels: np.ndarray, folds: np.ndarray, balanced: bool = False) -> "Splits":
        """Leave each fold out in turn. Labels and folds broadcast to (repeats, n)."""
        labels, folds = np.broadcast_arrays(np.atleast_2d(labels), folds)
        member = folds[:, None, :] == np.unique(folds[folds >= 0])[:, None]
        repeat, fold = np.nonzero(member.any(axis=2))
        tested = member[repeat, fold]
        weights = (~tested & (folds[repeat] != UNUSED)).astype(float)
        return cls(
            labels, repeat, tested, balance(labels[repeat], weights) if balanced else weights
        )

    def trimmed(self, rng: np.random.Generator) -> "Splits":
        """The same tests, with random training trials dropped until classes are equal in number."""
        kept = equal_classes(self.labels[self.repeat], self.weights > 0, rng)
        return replace(self, weights=self.weights * kept)

    def take(self, fits: np.ndarray | slice) -> "Splits":
        return Splits(self.labels, self.repeat[fits], self.tested[fits], self.weights[fits])

    def held_out(self, decision: np.ndarray) -> np.ndarray:
        """From every fit's decisions (fits, n, ...), each repeat's tested ones; else NaN."""
        pooled = np.full(self.labels.shape + decision.shape[2:], np.nan)
        fit, trial = np.nonzero(self.tested)
        pooled[self.repeat[fit], trial] = decision[fit, trial]
        return pooled


def equal_classes(
    labels: np.ndarray, available: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each row (rows, n), a largest random choice of available trials with equal classes."""
    order = rng.permuted(np.broadcast_to(np.arange(labels.shape[1]), labels.shape), axis=1)
    shuffled = np.take_along_axis(np.where(available, labels, -1), order, axis=1)
    member = shuffled == np.arange(labels.max(initial=1) + 1)[:, None, None]
    so_far = member.cumsum(axis=2, dtype=np.int32)
    early = member & (so_far <= so_far[..., -1:].min(axis=0))
    kept = np.empty(labels.shape, bool)
    np.put_along_axis(kept, order, early.any(axis=0), axis=1)
    return kept


def balance(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights (fits, n) rescaled so that classes weigh the same and each fit's total is kept."""
    member = np.broadcast_to(labels, weights.shape)[..., None] == np.arange(labels.max() + 1)
    totals = np.einsum("fn,fnk->fk", weights, member)
    share = totals.mean(axis=1, keepdims=True) / np.where(totals > 0, totals, 1)
    return weights * np.einsum("fk,fnk->fn", share, member)


def class_targets(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Indicators (fits, k, n) of labels (fits, n), once every fit is known to see every class."""
    n_classes = max(2, int(labels.max(initial=0)) + 1)
    member = labels[:, None, :] == np.arange(n_classes)[:, None]
    if not len(labels) or not (member & (weights[:, None, :] > 0)).any(axis=2).all():
        raise UserError(
            "A training set lacks one of the classes. Training needs trials of every class, and "
            "validation needs them in at least two runs or folds."
        )
    return np.ascontiguousarray(member[:, 1:] if n_classes == 2 else member, dtype=float)
