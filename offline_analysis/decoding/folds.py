"""Which trials train and test each model, and the relabellings that make the null distribution.

Trials are rows of a table with `subject`, `session`, `run`, `onset`, `label` (from 0), and the
flags `trains` and `tests`, in order of time within each run.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from offline_analysis.decoding.settings import LeaveOut
from voxcore.errors import UserError
from voxcore.learning.metrics import permutation_p, permute_within

MOST_FOLDS = 20  # more runs or people than this are left out several at a time
STRETCHES = 5
GAP = 20.0  # s between a stretch that is tested and any training trial; a response has passed


@dataclass(frozen=True)
class Folds:
    """No trial is tested twice. `groups` numbers the units that every fold keeps whole."""

    names: tuple[str, ...]
    train: np.ndarray  # (folds, trials) bool
    test: np.ndarray  # (folds, trials) bool
    groups: np.ndarray  # (trials,)

    def tested(self, folds: tuple[int, ...] = ()) -> np.ndarray:
        """(trials,) bool: tested in one of these folds, or in any."""
        return np.logical_or.reduce(self.test[list(folds)] if folds else self.test)


def make_folds(trials: pd.DataFrame, classes: tuple[str, ...], leave_out: LeaveOut) -> Folds:
    """Test each group in turn, training on the others; no `item` is on both sides."""
    labels = trials["label"].to_numpy()
    trains, tests = trials["trains"].to_numpy(), trials["tests"].to_numpy()
    groups, names = pd.factorize(
        _stretches(trials) if leave_out == "stretch" else trials[leave_out]
    )
    if len(names) < 2:
        remedy = {
            "run": "Record another, or use --leave-out stretch to split the run in time.",
            "session": "Use --leave-out run.",
        }
        raise UserError(
            f"Testing on a {leave_out} that training never saw needs two or more, but there is "
            f"only one with usable trials. {remedy.get(leave_out, '')}".strip()
        )
    fold_of = groups % MOST_FOLDS
    fold_names, train, test = [], [], []
    for fold in np.unique(fold_of[tests]):
        tested, trained = tests & (fold_of == fold), trains & (fold_of != fold)
        name = ", ".join(names[np.unique(groups[tested])])
        if leave_out == "stretch":
            trained &= ~_near(trials, tested)
        if "item" in trials:
            trained &= ~trials["item"].isin(trials["item"][tested].dropna()).to_numpy()
        for label in sorted(set(range(len(classes))) - set(labels[trained])):
            raise UserError(
                f"With {name} left out, no '{classes[label]}' trial remains to train on. Each "
                f"class needs trials in at least two {leave_out}s"
                + (", of items that are not the tested ones." if "item" in trials else ".")
            )
        fold_names.append(name)
        train.append(trained)
        test.append(tested)
    for label in sorted(set(range(len(classes))) - set(labels[tests])):
        raise UserError(f"There is no trial of class '{classes[label]}' to test on.")
    return Folds(tuple(fold_names), np.array(train), np.array(test), groups)


def _stretches(trials: pd.DataFrame) -> pd.Series:
    by_run = trials.groupby("run", sort=False)["onset"]
    return "stretch " + (by_run.cumcount() * STRETCHES // by_run.transform("size") + 1).astype(str)


def _near(trials: pd.DataFrame, tested: np.ndarray) -> np.ndarray:
    start = trials["onset"]
    end = start + trials["duration"].fillna(0)
    first = start.where(tested).groupby(trials["run"]).transform("min")
    last = end.where(tested).groupby(trials["run"]).transform("max")
    return ((end > first - GAP) & (start < last + GAP)).to_numpy()


def relabel(
    trials: pd.DataFrame, folds: Folds, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, str]:
    """(1 + count, trials) labels, the true ones first, and in words how the others were made.

    Noise is correlated in time, so a relabelling must be one that the design could have dealt.
    Shuffling a design that shows a class several times in a row would break those streaks, narrow
    the null distribution and give false positives.
    """
    labels = trials["label"].to_numpy().astype(np.int16)
    keys = trials[["run", "trains", "tests"]].assign(group=folds.groups)
    strata = keys.groupby(list(keys.columns), sort=False).ngroup().to_numpy()
    if _is_constant_within(labels, strata):
        null, how = _shuffle_whole(labels, strata, trials, count, rng)
    elif (items := _repeated_items(trials)) is not None:
        null = _shuffle_units(labels, items, strata, count, rng)
        how = "exchanged between items, so that an item's repeats keep one label"
    elif _comes_in_streaks(labels, strata, rng):
        null = _rotate(labels, strata, count, rng)
        how = "rotated in time within each run, which keeps the design's streaks of one class"
    else:
        null, how = permute_within(labels, strata, count, rng), "shuffled within each run"
    return np.vstack([labels, null]), how


def _is_constant_within(labels: np.ndarray, groups: np.ndarray) -> bool:
    return bool((pd.Series(labels).groupby(groups).nunique() == 1).all())


def _comes_in_streaks(labels: np.ndarray, strata: np.ndarray, rng: np.random.Generator) -> bool:
    order = np.argsort(strata, kind="stable")
    dealt = np.vstack([labels, permute_within(labels, strata, 499, rng)])[:, order]
    neighbours = np.diff(strata[order]) == 0
    repeats = ((np.diff(dealt) == 0) & neighbours).sum(axis=1)
    return bool(permutation_p(repeats[0], repeats[1:]) <= 0.01)


def _rotate(
    labels: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    null = np.empty((count, len(labels)), labels.dtype)
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        direction = rng.choice([-1, 1], (count, 1))
        places = direction * np.arange(len(members)) + rng.integers(len(members), size=(count, 1))
        null[:, members] = labels[members[places % len(members)]]
    return null


def _shuffle_whole(
    labels: np.ndarray,
    strata: np.ndarray,
    trials: pd.DataFrame,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, str]:
    """Where each run, or each person, has a single class, the runs or people exchange labels."""
    people = pd.factorize(trials["subject"])[0]
    role = 2 * trials["trains"].to_numpy() + trials["tests"].to_numpy()
    if _is_constant_within(labels, people):
        units, pools, how = people, role, "exchanged between people"
    else:
        units, pools, how = strata, 4 * people + role, "exchanged between each person's runs"
    return _shuffle_units(labels, units, pools, count, rng), how


def _repeated_items(trials: pd.DataFrame) -> np.ndarray | None:
    """A number for each person's items, if some are repeated and each has just one label."""
    if "item" not in trials or trials["item"].isna().any():
        return None
    items = trials.groupby(["subject", "item"], sort=False).ngroup().to_numpy()
    repeated = items.max() + 1 < len(items)
    return items if repeated and _is_constant_within(trials["label"].to_numpy(), items) else None


def _shuffle_units(
    labels: np.ndarray, units: np.ndarray, pools: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Exchange labels between whole units whose first trials lie in the same pool."""
    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    return permute_within(labels[first], pools[first], count, rng)[:, unit_of]
