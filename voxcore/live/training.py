"""Training a live model on BIDS runs."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import threadpool_limits

from voxcore.bids import Run
from voxcore.bids.events import find_column, label_names, match_labels
from voxcore.bids.images import stream_volumes
from voxcore.errors import UserError, suggest
from voxcore.imaging.realign import FWHM
from voxcore.live.history import SETTLING
from voxcore.live.lessons import TARGET_ACCURACY, Lesson, fit_model, validate
from voxcore.live.model import Model
from voxcore.live.pipeline import Pipeline, Timing, combine_echoes
from voxcore.live.space import Grid, Space, inside, read_mask
from voxcore.live.trials import Row, background_types, label_of
from voxcore.preset import Preset

log = logging.getLogger(__name__)

_MOST_THREADS = 4  # each run in hand keeps minutes of signal


def train(runs: Sequence[Run], preset: Preset, mask: Path | None = None) -> Model:
    """A model of one person's runs or, from several people, one for anyone."""
    return Trainer(preset, mask).train(runs)


@dataclass
class Trainer:
    """Trains models, remembering each run's trials so that adding a run costs that run alone.

    A `mask` takes the place of the preset's exclusions. With `in_mni`, even one person's model is
    for anyone. Unless `strict`, a run that can't be aligned is passed over.
    """

    preset: Preset
    mask: Path | None = None
    fwhm: float = FWHM
    target_accuracy: float = TARGET_ACCURACY
    in_mni: bool = False
    strict: bool = True
    _spaces: dict[tuple, Space] = field(default_factory=dict)
    _lessons: dict[tuple, Lesson] = field(default_factory=dict)

    def train(self, runs: Sequence[Run], validated: bool = True) -> Model:
        """`about["validation"]` comes from leaving out each run, or each person, in turn."""
        preset = self.preset if self.mask is None else replace(self.preset, exclude=())
        rows = {run: event_rows(run, preset) for run in runs}
        _require_classes(rows, preset)
        background = background_types((row for each in rows.values() for row in each), preset)
        people = sorted({run.name.subject for run in runs})
        grid = None
        if self.in_mni or len(people) > 1:
            grid = Grid.standard(preset.exclude, self.fwhm)
            if self.mask is not None:
                grid = grid.keeping(inside(*read_mask(self.mask), grid.coordinates))
        spaces = {
            person: self._space([run for run in runs if run.name.subject == person], grid, preset)
            for person in people
        }
        with threadpool_limits(1):
            lessons = Parallel(n_jobs=min(cpu_count(), _MOST_THREADS), prefer="threads")(
                delayed(self._lesson)(run, spaces[run.name.subject], rows[run], background)
                for run in runs
            )
        by_person = [people.index(run.name.subject) for run in runs] if len(people) > 1 else None
        lesson = Lesson.join(lessons, by_person)
        if by_person:  # one person's answer to a question says nothing of another's
            lesson = replace(lesson, items=np.full(len(lesson.items), ""))
        about = {
            "trained": time.strftime("%Y-%m-%d"),
            "runs": [run.name.stem for run in runs],
            "trials": np.bincount(lesson.labels, minlength=len(preset.classes)).tolist(),
            "spoilt": int(lesson.spoilt.sum()),
            "simulated": any(run.simulated for run in runs),
            "left_out": "person" if by_person else "run",
        }
        where, participant = (spaces[people[0]], people[0]) if grid is None else (grid, None)
        target = self.target_accuracy
        model = fit_model(lesson, preset, where, participant, background, target, about)
        if validated:
            model.about["validation"] = validate(lesson, len(preset.classes), target).summary()
        return model

    def _space(self, runs: list[Run], grid: Grid | None, preset: Preset) -> Space:
        first = next((run for run in runs if run.n_volumes * run.tr > 2 * SETTLING), runs[0])
        if (key := (first.path, grid is None)) not in self._spaces:
            reference, affine = _reference(first), first.affine
            self._spaces[key] = (
                Space.native(reference, affine, self.fwhm, self.mask, preset.exclude, first.in_mni)
                if grid is None
                else Space.registered(grid, reference, affine, first.in_mni)
            )
        return self._spaces[key]

    def _lesson(
        self, run: Run, space: Space, rows: list[Row], background: frozenset[str]
    ) -> Lesson:
        stamps = [(file, file.stat().st_mtime_ns) for file in run.files[:2]]
        key = (space, background, run.events_delay, *stamps)
        if key in self._lessons:
            return self._lessons[key]
        pipeline = Pipeline(space, run.affine, _timing(run))
        lesson = Lesson.of_run(pipeline, _volumes(run), rows, self.preset, background)
        if self.strict and pipeline.misfits > run.n_volumes / 2:
            raise UserError(
                f"{run.path.name} can't be brought into line with this person's first run. It may "
                "show someone else, or another part of the head. Leave it out with --runs."
            )
        labelled = sum(label_of(row, self.preset) >= 0 for row in rows)
        if lost := labelled - len(lesson.labels):
            log.warning(
                "%s: %d of %d trials have no usable volumes.", run.name.stem, lost, labelled
            )
        self._lessons[key] = lesson
        return lesson


def event_rows(run: Run, preset: Preset) -> list[Row]:
    """A run's events as the wire carries them."""
    events = run.events()
    column = find_column(events, preset.label_column, run.events_path or run.path)
    events = events.rename(columns={column: preset.label_column}).dropna(subset="onset")
    return events.astype(object).where(events.notna(), None).to_dict("records")


def _require_classes(rows: dict[Run, list[Row]], preset: Preset) -> None:
    labels = pd.Series([row[preset.label_column] for each in rows.values() for row in each])
    found = set(match_labels(labels, preset.classes))
    for index, name in enumerate(preset.classes):
        if index not in found:
            raise UserError(
                f"No event has '{name}' as its {preset.label_column}. "
                f"{suggest(name, label_names(labels))}"
            )


def _volumes(run: Run) -> Iterator[np.ndarray | None]:
    """The volumes as the scanner sent them: nothing mended with hindsight."""
    paths, missing = [path for path, _ in run.echoes] or [run.path], set(run.missing_volumes)
    for k, echoes in enumerate(zip(*map(stream_volumes, paths), strict=False)):
        yield None if k in missing else np.stack(echoes, -1) if run.echoes else echoes[0]


def _timing(run: Run) -> Timing:
    slice_times = run.slice_times if run.slice_axis == 2 else None
    if slice_times is None and "StartTime" in run.sidecar:
        slice_times = np.full(run.shape[2], run.start_time)
    times = None if slice_times is None else slice_times.tolist()
    return Timing(run.tr, times, [time for _, time in run.echoes])


def _reference(run: Run) -> np.ndarray:
    """The first volume whose contrast is surely steady, or else the last."""
    for k, volume in enumerate(_volumes(run)):
        if volume is not None:
            chosen = volume
            if k * run.tr >= 2 * SETTLING:
                break
    return combine_echoes(chosen, _timing(run).echo_times).copy(order="F")
