"""Labelled trials from the live pipeline, and models fitted to them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from voxcore.errors import UserError
from voxcore.learning import auc
from voxcore.live.classifier import (
    MIN_TRIALS,
    Classifier,
    affordable_folds,
    can_fit,
    fit_classifier,
)
from voxcore.live.model import Model, item_fold
from voxcore.live.pipeline import Pipeline
from voxcore.live.space import Grid, Space
from voxcore.live.trials import Row, Trial, TrialCutter, item_of, label_of
from voxcore.preset import Preset

TARGET_ACCURACY = 0.8


@dataclass(frozen=True, eq=False)
class Lesson:
    """The labelled trials of one run or of several."""

    patterns: np.ndarray  # (trials, features)
    labels: np.ndarray
    items: np.ndarray  # each trial's question, or ""
    spoilt: np.ndarray
    groups: np.ndarray  # each trial's run or person

    @classmethod
    def of_run(
        cls,
        pipeline: Pipeline,
        volumes: Iterable[np.ndarray | None],
        rows: Sequence[Row],
        preset: Preset,
        background: frozenset[str],
    ) -> Self:
        """Pass a recorded run through the pipeline, exactly as if it were live."""
        cutter = TrialCutter(pipeline, preset, background)
        for number, row in enumerate(rows):
            cutter.add_event(number, row)
        trials: list[Trial] = []
        for voxels in volumes:
            cutter.add_volume(voxels)
            trials += cutter.due()
        trials += cutter.due(final=True)
        kept = [
            trial
            for trial in trials
            if trial.pattern is not None and label_of(rows[trial.number], preset) >= 0
        ]
        patterns = np.array([trial.pattern for trial in kept], np.float32)
        return cls(
            patterns.reshape(len(kept), len(pipeline.space.points)),
            np.array([label_of(rows[trial.number], preset) for trial in kept], int),
            np.array([item_of(rows[trial.number], preset) for trial in kept], str),
            np.array([trial.spoilt for trial in kept], bool),
            np.zeros(len(kept), int),
        )

    @classmethod
    def join(cls, lessons: Sequence[Self], groups: Sequence[int] | None = None) -> Self:
        """One lesson, in which each of these is a group unless `groups` numbers them."""
        numbers = np.repeat(groups or range(len(lessons)), [len(each.labels) for each in lessons])
        columns = (field.name for field in fields(cls) if field.name != "groups")
        joined = {
            name: np.concatenate([getattr(each, name) for each in lessons]) for name in columns
        }
        return cls(**joined, groups=numbers)

    def fit(self, chosen: np.ndarray, classes: int, target: float) -> Classifier | None:
        """A classifier of the chosen trials, less those spoilt by motion if they can be spared."""
        clean = chosen & ~self.spoilt
        if 2 * clean.sum() >= chosen.sum() and can_fit(self.labels[clean], classes):
            chosen = clean
        if not can_fit(self.labels[chosen], classes):
            return None
        return fit_classifier(
            self.patterns[chosen], self.labels[chosen], self._units()[chosen], target
        )

    def _units(self) -> np.ndarray:
        """Groups, merged where they share a question, as long as that leaves more than one."""
        units = self.groups.copy()
        for item in set(self.items) - {""}:
            sharing = np.unique(units[self.items == item])
            units[np.isin(units, sharing)] = sharing[0]
        return units if len(np.unique(units)) > 1 else self.groups


def fit_model(
    lesson: Lesson,
    preset: Preset,
    where: Space | Grid,
    participant: str | None = None,
    background: frozenset[str] = frozenset(),
    target_accuracy: float = TARGET_ACCURACY,
    about: dict | None = None,
) -> Model:
    """A model on one participant's `Space`, or for anyone on an MNI `Grid`."""
    classes = len(preset.classes)
    classifier = lesson.fit(np.ones(len(lesson.labels), bool), classes, target_accuracy)
    if classifier is None:
        counts = zip(preset.classes, np.bincount(lesson.labels, minlength=classes), strict=True)
        raise UserError(
            f"Training needs at least {MIN_TRIALS} scanned trials of each class, but has "
            + ", ".join(f"{count} {name}" for name, count in counts)
            + "."
        )
    folds = np.array([item_fold(item) if item else -1 for item in lesson.items])
    blind = {
        fold: fitted
        for fold in sorted(set(folds.tolist()) - {-1})
        if (fitted := lesson.fit(folds != fold, classes, target_accuracy)) is not None
    }
    grid, space = (where.grid, where) if isinstance(where, Space) else (where, None)
    items = frozenset(lesson.items.tolist()) - {""}
    return Model(
        preset, grid, classifier, space, participant, background, items, blind, about or {}
    )


@dataclass(frozen=True)
class Validation:
    """Held-out answers for each trial of a lesson; NaN where no model could be trained."""

    labels: np.ndarray
    probabilities: np.ndarray  # (trials, classes)
    decided: np.ndarray

    @property
    def tested(self) -> np.ndarray:
        return ~np.isnan(self.probabilities[:, 0])

    @property
    def correct(self) -> np.ndarray:
        return self.tested & (self.probabilities.argmax(axis=1) == self.labels)

    def summary(self) -> dict[str, float | int | None]:
        def share(part: np.ndarray, whole: np.ndarray) -> float | None:
            return float(part.sum() / whole.sum()) if whole.any() else None

        area = math.nan
        if self.probabilities.shape[1] == 2:
            area = float(auc(self.labels, self.probabilities[:, 1]))
        return {
            "auc": None if math.isnan(area) else area,
            "trials": int(self.tested.sum()),
            "correct": int(self.correct.sum()),
            "accuracy": share(self.correct, self.tested),
            "coverage": share(self.decided, self.tested),
            "accuracy_when_decided": share(self.correct & self.decided, self.decided),
        }


def validate(lesson: Lesson, classes: int, target_accuracy: float = TARGET_ACCURACY) -> Validation:
    """Repeat the whole of training without each group in turn, and without its questions.

    Where trials are many, neighbouring groups are left out together.
    """
    probabilities = np.full((len(lesson.labels), classes), math.nan)
    decided = np.zeros(len(lesson.labels), bool)
    folds = np.array([item_fold(item) for item in lesson.items])
    groups = np.unique(lesson.groups)
    for left_out in np.array_split(groups, min(len(groups), affordable_folds(len(folds)))):
        tested = np.isin(lesson.groups, left_out)
        seen = tested & (lesson.items != "") & np.isin(lesson.items, lesson.items[~tested])
        asked_again = np.isin(lesson.items, lesson.items[seen])
        splits = [(~tested & ~asked_again, tested)]
        if 2 * splits[0][0].sum() < (~tested).sum():  # too few left: go fold by fold, as live
            splits = [(~tested, tested & ~seen)]
            splits += [
                (~tested & (folds != k), seen & (folds == k)) for k in np.unique(folds[seen])
            ]
        for training, trials in splits:
            if trials.any() and (fitted := lesson.fit(training, classes, target_accuracy)):
                probabilities[trials] = fitted.probabilities(lesson.patterns[trials])
                confident = probabilities[trials].max(axis=1) >= fitted.threshold
                decided[trials] = confident & ~lesson.spoilt[trials]
    return Validation(lesson.labels, probabilities, decided)
