"""Searchlight maps: how well the sphere around each voxel tells the classes apart."""

from itertools import pairwise

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from scipy import sparse

from voxcore.errors import UserError, suggest
from voxcore.learning.metrics import auc
from voxcore.learning.searchlight_logistic import decisions_by_set
from voxcore.learning.searchlight_spheres import sphere_neighbours
from voxcore.learning.splits import TRAIN_ONLY, Splits

MEASURES = {"gnb": ("accuracy",), "logistic": ("accuracy", "auc")}
PERMUTATIONS_AT_ONCE = 100


def searchlight(
    X: np.ndarray,
    y: np.ndarray,
    groups: np.ndarray,
    mask: np.ndarray,
    radius: float = 2,
    classifier: str = "gnb",
    C: float = 1.0,
    measure: str = "accuracy",
    balanced: bool = False,
    jobs: int = 1,
) -> np.ndarray:
    """Leave-one-group-out accuracy, averaged over the groups, for each voxel of the mask.

    X is (n, mask.sum()), in the order of `data[mask]`. y is (n,), or (permutations, n) for that
    many maps. Trials of group -1 are always trained on and never tested. The radius is in voxels,
    inclusive. "gnb" is Gaussian naive Bayes, and "logistic" is ridge logistic regression with
    scikit-learn's C, which also offers the "auc" of the pooled decisions and several `jobs`.
    `balanced` makes every class count the same, in training and in the accuracy.
    """
    X, y, groups, mask = np.asarray(X), np.asarray(y), np.asarray(groups), np.asarray(mask, bool)
    if classifier not in MEASURES:
        raise UserError(f"Unknown classifier '{classifier}'. {suggest(classifier, MEASURES)}")
    if measure not in MEASURES[classifier]:
        choices = suggest(measure, MEASURES[classifier])
        raise UserError(f"The {classifier} searchlight has no measure '{measure}'. {choices}")
    if not mask.any():
        raise UserError("The searchlight's mask is empty.")
    if X.shape != (groups.size, mask.sum()) or y.shape[-1:] != groups.shape:
        raise UserError(
            f"X must be (trials, mask voxels) = ({groups.size}, {mask.sum()}), with a label and a "
            f"group for each trial; X is {X.shape}, y {y.shape} and groups {groups.shape}."
        )
    classes, labels = np.unique(y, return_inverse=True)
    if measure == "auc" and len(classes) != 2:
        raise UserError(f"The AUC needs two classes, and there are {len(classes)}.")
    labels = labels.reshape(y.shape)
    train_only = groups == -1
    folds = np.unique(groups, return_inverse=True)[1]
    spheres = sphere_neighbours(mask, radius)
    if classifier == "gnb":
        from voxcore.learning.naive_bayes_searchlight import naive_bayes_searchlight

        folds = np.where(train_only, -1, folds)
        return naive_bayes_searchlight(X, labels, folds, spheres, balanced=balanced)

    folds, labels = np.where(train_only, TRAIN_ONLY, folds), np.atleast_2d(labels)
    edges = np.linspace(0, X.shape[1], effective_n_jobs(jobs) + 1).astype(int)
    maps = []
    for start in range(0, len(labels), PERMUTATIONS_AT_ONCE):
        splits = Splits.from_folds(labels[start : start + PERMUTATIONS_AT_ONCE], folds, balanced)
        parts = Parallel(jobs)(
            delayed(logistic_scores)(X, splits, spheres[first:last], C, measure, balanced)
            for first, last in pairwise(np.unique(edges))
        )
        maps.append(np.concatenate(parts, axis=1))
    return np.concatenate(maps).reshape(*y.shape[:-1], -1)


def logistic_scores(
    X: np.ndarray,
    splits: Splits,
    sets: sparse.csr_array,
    C: float,
    measure: str = "auc",
    balanced: bool = False,
) -> np.ndarray:
    """The score (repeats, sets) of ridge logistic regression in each set of voxels."""
    labels = splits.labels
    credit = _credit(splits, balanced)
    scores = []
    for decision in decisions_by_set(X, splits, sets, C):
        if measure == "auc":
            scores.append(auc(labels, decision))
        else:
            predicted = decision > 0 if decision.ndim == 3 else decision.argmax(axis=3)
            scores.append(np.einsum("srn,rn->sr", predicted == labels, credit))
    return np.concatenate(scores).T


def _credit(splits: Splits, balanced: bool) -> np.ndarray:
    """Each trial's share (repeats, n) of an accuracy in which every fold counts the same."""
    share = splits.tested.astype(float)
    if balanced:
        labels = splits.labels[splits.repeat]
        for label in range(labels.max() + 1):
            member = splits.tested & (labels == label)
            share /= np.where(member, member.sum(axis=1, keepdims=True), 1)
    credit = np.nan_to_num(splits.held_out(share / share.sum(axis=1, keepdims=True)))
    return credit / credit.sum(axis=1, keepdims=True)
