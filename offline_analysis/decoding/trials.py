"""From events files to the table of trials that are decoded, with a reason for each left out."""

import difflib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from offline_analysis.decoding.settings import Settings
from voxcore.bids import Run, find_runs, read_participants
from voxcore.bids.dataset import absent_runs
from voxcore.bids.events import find_column, label_names, match_labels
from voxcore.errors import UserError, suggest
from voxcore.report import Notes

_ENTITIES = ("subject", "session", "task", "run", "acquisition")


@lru_cache(maxsize=1024)
def _events(run: Run) -> pd.DataFrame:
    """Read once an analysis: a `Run` equals only itself, and each analysis finds its own."""
    return run.events()


def label_events(run: Run, settings: Settings) -> pd.DataFrame:
    """Every event of a run: `onset`, `duration`, `kind` (its value in the label column), `label`
    (its class, or -1 if it is not to be decoded), `trains`, `tests` and perhaps `item`."""
    events = _events(run)
    path = run.events_path or run.path
    values = events[find_column(events, settings.label_column, path)]
    as_training = match_labels(values, settings.classes)
    as_test = match_labels(values, settings.test_classes or settings.classes)
    wanted = _meets(settings.where, events, run)
    trains = wanted & (as_training >= 0) & _meets(settings.train, events, run)
    tests = wanted & (as_test >= 0) & _meets(settings.test, events, run)
    table = events[["onset", "duration"]].assign(
        kind=values,
        label=np.select([trains, tests], [as_training, as_test], -1),
        trains=trains,
        tests=tests,
    )
    if settings.item_column:
        table["item"] = events[find_column(events, settings.item_column, path)]
    return table


def _meets(conditions: Sequence[str], events: pd.DataFrame, run: Run) -> np.ndarray:
    """Rows that meet every condition, each COLUMN=VALUE[,VALUE] or COLUMN!=VALUE[,VALUE]."""
    keep = np.ones(len(events), bool)
    for condition in conditions:
        column, equals, values = condition.partition("=")
        if not (equals and values):
            raise UserError(f"'{condition}' must be written COLUMN=VALUE, as in correct=1.")
        name = column.removesuffix("!").strip()
        if name in _ENTITIES and name not in events:
            cells = pd.Series([getattr(run.name, name)] * len(events))
        else:
            cells = events[find_column(events, name, run.events_path or run.path)]
        keep &= (match_labels(cells, values.split(",")) >= 0) != column.endswith("!")
    return keep


def choose_runs(bids: Path, settings: Settings, notes: Notes) -> list[Run]:
    """The runs, as stored, that hold trials of the classes. Nothing costly is done here."""
    runs = [run for task in settings.task or [None] for run in _find(bids, task, settings)]
    tables, faults = {}, {}
    for run in runs:
        try:
            tables[run] = label_events(run, settings)
        except UserError as error:
            faults[run] = error
    chosen = [run for run, table in tables.items() if (table["label"] >= 0).any()]
    tasks = sorted({run.name.task for run in chosen})
    for run, fault in faults.items():
        if not tables or (run.events_path and run.name.task in tasks):
            raise fault
    _check_classes(list(tables.values()), settings, notes)
    named = settings.task or any(c.startswith("task=") for c in settings.train + settings.test)
    if len(tasks) > 1 and not named:
        raise UserError(
            f"The tasks {' and '.join(tasks)} each have these classes. Choose with --task; it "
            "takes several if they are to be pooled."
        )

    for run in runs:
        if run in chosen:
            for note in run.notes:
                what, passed_over, why = note.partition(" was passed over ")
                if passed_over:
                    notes.exclude(what, f"It was passed over {why}")
                else:
                    notes.warn(note)
            unsteady = run.sidecar.get("UnsteadyVolumes", 0)
            if lost := [volume for volume in run.missing_volumes if volume >= unsteady]:
                notes.exclude(f"{run.name.stem}: {len(lost)} volume(s)", "They were not recorded.")
        elif run.name.task in tasks:
            why = "It has no events file." if run in faults else "It has no trial of these classes."
            notes.exclude(run.name.stem, why)
    for name in absent_runs(bids, [run for run in runs if run.name.task in tasks]):
        notes.exclude(name.stem, "The run is missing: there is no image of it.")
    if not settings.subjects:
        people = {run.name.subject for run in runs} | set(read_participants(bids).index)
        for subject in sorted(people - {run.name.subject for run in chosen}):
            notes.exclude(f"sub-{subject}", "They have no run with trials of these classes.")
    return chosen


def _find(bids: Path, task: str | None, settings: Settings) -> list[Run]:
    subjects = settings.subjects or None
    try:
        return find_runs(bids, task, subjects, settings.space, raw_root=settings.raw)
    except UserError:
        if settings.space not in ("mni", "native"):
            raise
    return find_runs(bids, task, subjects, raw_root=settings.raw)  # to be taken there later


def _check_classes(tables: list[pd.DataFrame], settings: Settings, notes: Notes) -> None:
    events = pd.concat(tables)
    present = label_names(events["kind"])
    classes = tuple(dict.fromkeys(settings.classes + settings.test_classes))
    found = match_labels(events["kind"], classes)
    for index, name in enumerate(classes):
        if index not in found:
            raise UserError(
                f"No event has {settings.label_column} '{name}'. {suggest(name, present)} "
                "Another column can be chosen with --label-column."
            )
    for role, flag, names in (
        ("train", "trains", settings.classes),
        ("test", "tests", settings.test_classes or settings.classes),
    ):
        for index, name in enumerate(names):
            if not (events[flag] & (events["label"] == index)).any():
                rules = " and ".join(settings.where + getattr(settings, role))
                raise UserError(f"No '{name}' trial has {rules}, so there is none to {role} on.")
    others = events["kind"][found < 0].dropna().astype(str).value_counts()
    for value, count in others[others <= 2].items():
        if near := difflib.get_close_matches(str(value).lower(), classes, n=1, cutoff=0.75):
            notes.warn(f"{count} event(s) labelled '{value}' were not decoded. Is it '{near[0]}'?")
