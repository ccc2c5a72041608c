"""Training a live model on BIDS runs."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from voxcore.bids import Run
from voxcore.bids.events import find_column, label_names, match_labels
from voxcore.bids.images import read_voxels
from voxcore.errors import UserError, suggest
from voxcore.imaging.realign import FWHM
from voxcore.live.history import SETTLING
from voxcore.live.lessons import TARGET_ACCURACY, Lesson, fit_model, validate
from voxcore.live.model import Model
from voxcore.live.pipeline import Pipeline, Timing, combine_echoes
from voxcore.live.space import Grid, Space, inside, read_mask
from voxcore.live.trials import Row, background_types
from voxcore.preset import Preset

log = logging.getLogger(__name__)


def reference_volume(tr: float, present: Sequence[int]) -> int:
    """The first of the present volumes whose contrast is steady."""
    return next((k for k in present if k >= math.ceil(2 * SETTLING / tr)), present[-1])


def train(
    runs: Sequence[Run],
    preset: Preset,
    mask: Path | None = None,
    fwhm: float = FWHM,
    target_accuracy: float = TARGET_ACCURACY,
    in_mni: bool = False,
) -> Model:
    """A model of one person's runs, or, from several people or with `in_mni`, one for anyone.

    Its `about["validation"]` comes from leaving out each run, or each person, in turn.
    """
    rows = {run: event_rows(run, preset) for run in runs}
    _require_classes(rows, preset)
    background = background_types((row for each in rows.values() for row in each), preset)
    people = sorted({run.name.subject for run in runs})
    grid = None
    if in_mni or len(people) > 1:
        grid = Grid.standard(preset.exclude, fwhm)
        grid = grid.keeping(inside(*read_mask(mask), grid.coordinates)) if mask else grid
    spaces = {}
    for person in people:
        first = next(run for run in runs if run.name.subject == person)
        reference, affine = _reference(first), first.affine
        if grid is None:
            spaces[person] = Space.native(
                reference, affine, fwhm, mask, preset.exclude, first.in_mni
            )
        else:
            spaces[person] = Space.registered(grid, reference, affine, first.in_mni)
    lessons = Parallel(n_jobs=-1, prefer="threads")(
        delayed(_lesson)(run, spaces[run.name.subject], rows[run], preset, background)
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
    model = fit_model(lesson, preset, where, participant, background, target_accuracy, about)
    model.about["validation"] = validate(lesson, len(preset.classes), target_accuracy).summary()
    return model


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
    echoes = [read_voxels(path) for path, _ in run.echoes] or [read_voxels(run.path)]
    missing = set(run.missing_volumes)
    for k in range(run.n_volumes):
        if k in missing:
            yield None
        else:
            yield (
                np.stack([each[..., k] for each in echoes], -1) if run.echoes else echoes[0][..., k]
            )


def _timing(run: Run) -> Timing:
    slice_times = run.slice_times if run.slice_axis == 2 else None
    if slice_times is None and "StartTime" in run.sidecar:
        slice_times = np.full(run.shape[2], run.start_time)
    times = None if slice_times is None else slice_times.tolist()
    return Timing(run.tr, times, [time for _, time in run.echoes])


def _reference(run: Run) -> np.ndarray:
    present = {k: volume for k, volume in enumerate(_volumes(run)) if volume is not None}
    volume = present[reference_volume(run.tr, list(present))]
    return combine_echoes(volume, _timing(run).echo_times).copy(order="F")


def _lesson(
    run: Run, space: Space, rows: list[Row], preset: Preset, background: frozenset[str]
) -> Lesson:
    pipeline = Pipeline(space, run.affine, _timing(run))
    lesson = Lesson.of_run(pipeline, _volumes(run), rows, preset, background)
    if pipeline.misfits > run.n_volumes / 2:
        raise UserError(
            f"{run.path.name} can't be brought into line with this person's first run. It may "
            "show someone else, or another part of the head. Leave it out with --runs."
        )
    labelled = (match_labels([row[preset.label_column] for row in rows], preset.classes) >= 0).sum()
    if lost := labelled - len(lesson.labels):
        log.warning(
            "%s: %d of %d trials fall outside its usable volumes.", run.name.stem, lost, labelled
        )
    return lesson
