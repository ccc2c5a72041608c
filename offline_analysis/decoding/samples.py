"""From a BIDS folder to trial patterns: of each person, or of everyone on one grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from offline_analysis.cache import Arrays, Cache
from offline_analysis.decoding import masks
from offline_analysis.decoding.patterns import extract, plan_run
from offline_analysis.decoding.settings import Settings
from offline_analysis.decoding.trials import label_events
from offline_analysis.jobs import Workers
from tasks.paradigms import paradigm_of_task
from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.events import match_labels
from voxcore.errors import UserError
from voxcore.report import Notes

OVERLAP_SECONDS = 6.0  # a window takes in the response to any other event this close
BLOCK_SECONDS = 10.0
MNI_MM = 4.0


@dataclass(frozen=True)
class Sample:
    """The trials that are decoded together."""

    name: str
    trials: pd.DataFrame
    X: np.ndarray  # (trials, voxels)
    mask: np.ndarray  # (x, y, z)
    mean: np.ndarray  # (x, y, z), to draw maps on
    run: Run  # any of the runs: they share its grid
    motion: np.ndarray | None  # (trials, 6)


def resolve(settings: Settings, runs: Sequence[Run], notes: Notes) -> Settings:
    """Fill in what the settings leave to the design. Only timing is looked at, never voxels."""
    paradigm = paradigm_of_task(runs[0].name.task)
    if paradigm and "planned_onset" in runs[0].events():  # not another lab's task of that name
        preset = paradigm.preset
        asked = match_labels(pd.Series(settings.classes), preset.classes)
        if settings.label_column == preset.label_column and (asked >= 0).all():
            settings = replace(settings, item_column=settings.item_column or preset.item_column)
            if settings.estimator == "auto" and settings.window is None:
                settings = replace(settings, window=preset.window, estimator=preset.estimator)
            chosen = settings.exclude or settings.mask or settings.regions or settings.atlas
            if preset.exclude and not chosen:
                settings = replace(settings, exclude=preset.exclude)
                notes.exclude(
                    f"Regions: {' '.join(preset.exclude)}",
                    "What is seen or pressed can give this task's answer away. "
                    "--exclude none keeps them.",
                )
    if settings.exclude == ("none",):
        settings = replace(settings, exclude=())
    tables = [label_events(run, settings) for run in runs]
    events = pd.concat(tables)
    duration = float(events["duration"][events["label"] >= 0].fillna(0).median())
    if settings.estimator == "auto":
        crowded = np.concatenate([_is_crowded(table) for table in tables]).mean() > 0.5
        glm = crowded and not settings.window and duration < BLOCK_SECONDS
        settings = replace(settings, estimator="glm" if glm else "mean")
    if settings.high_pass is None:
        # Twice the period of a cycle of two blocks and their rests, so long blocks aren't filtered.
        settings = replace(settings, high_pass=max(128.0, 8 * duration))
    if settings.confounds is None and duration >= BLOCK_SECONDS:
        # A run has few blocks, and six regressors as slow as they are take much of their signal.
        settings = replace(settings, confounds=())
    return settings


def _is_crowded(events: pd.DataFrame) -> np.ndarray:
    """For each decoded trial, whether an event that is not decoded begins close to it."""
    onsets, decoded = events["onset"].to_numpy(), events["label"].to_numpy() >= 0
    others = onsets[~decoded]
    before = np.searchsorted(others, onsets[decoded] - OVERLAP_SECONDS, side="right")
    return np.searchsorted(others, onsets[decoded] + OVERLAP_SECONDS) > before


def prepare(
    bids: Path,
    work_dir: Path,
    runs: Sequence[Run],
    settings: Settings,
    workers: Workers,
    notes: Notes,
) -> list[Run]:
    """These runs, realigned or normalised if they need to be."""
    # Faults are looked for before the minutes that preprocessing can take.
    atlas.region_labels([name for name in settings.regions + settings.exclude if name != "all"])
    people = sorted({run.name.subject for run in runs})
    group_map = settings.searchlight and len(people) > 1 and not settings.space
    needs_mni = settings.across_people or settings.regions
    raw = runs[0].space is None
    if settings.space == "mni" or needs_mni or (group_map and raw and settings.realign):
        if runs[0].in_mni:
            return list(runs)
        if not (raw and settings.realign and settings.space in (None, "mni")):
            raise UserError(
                "Decoding across people, --regions and --space mni need MNI space, but "
                f"these runs stay in {runs[0].space or 'scanner'} space. Give runs in MNI space, "
                "or raw ones without --no-realign or another --space."
            )
        space = "mni"
    elif raw and settings.realign and min(runs[0].shape[:3]) > 1:
        space = "native"
    else:
        if settings.realign and runs[0].space == "native":
            from offline_analysis.preprocess.pipeline import require_aligned

            require_aligned(runs)
        if raw:
            why = " (a single slice cannot be)" if settings.realign else ""
            notes.method(f"The runs were used as stored, and not realigned{why}.")
        return list(runs)

    from offline_analysis.preprocess import prepared_runs

    names = {run.name for run in runs}
    return [
        run
        for task in sorted({name.task for name in names})
        for run in prepared_runs(
            bids,
            work_dir,
            task,
            space=space,
            resolution=MNI_MM,
            workers=workers,
            subjects=sorted({name.subject for name in names if name.task == task}),
            report=notes,
        )
        if run.name in names
    ]


def load_samples(
    groups: dict[str, list[Run]],
    settings: Settings,
    workers: Workers,
    cache: Cache,
    notes: Notes,
    work_dir: Path,
) -> list[Sample]:
    """A sample for each named group of runs that has a usable trial."""
    plans = []
    for name, runs in groups.items():
        _check_one_grid(runs)
        mask = masks.user_mask(runs[0], settings, notes)
        plans += [(name, *plan_run(run, settings, mask, notes)) for run in runs]
    plans = [plan for plan in plans if len(plan[1])]
    jobs = [job for _, _, job, _ in plans]
    made = cache.map(workers, "patterns", extract, jobs, label="Trial patterns", threads=True)
    parts: dict[str, list] = {}
    for (name, trials, job, motion), arrays in zip(plans, made, strict=True):
        if arrays["mask"].any():
            parts.setdefault(name, []).append((trials, arrays, motion))
        else:
            notes.exclude(job.run.name.stem, "No voxel in the mask varies over time.")
    for name in groups.keys() - parts.keys():
        notes.exclude(name, "No usable trial is left.")
    return [
        _join(name, groups[name][0], part, settings, notes, work_dir)
        for name, part in parts.items()
    ]


def _join(
    name: str,
    run: Run,
    parts: list[tuple[pd.DataFrame, Arrays, np.ndarray | None]],
    settings: Settings,
    notes: Notes,
    work_dir: Path,
) -> Sample:
    tables, arrays, motions = zip(*parts, strict=True)
    mask = np.logical_and.reduce([each["mask"] for each in arrays])
    usual = np.median([each["mask"].sum() for each in arrays])
    if mask.sum() < 0.7 * usual:
        notes.warn(f"{name}: only {mask.sum()} of {usual:.0f} voxels have signal in every run.")
    mask &= ~masks.excluded(run, settings, work_dir)
    if not mask.any():
        raise UserError(f"{name}: no voxel of the mask has signal in every run.")
    known = [motion for motion in motions if motion is not None]
    return Sample(
        name,
        pd.concat(tables, ignore_index=True),
        np.vstack([each["patterns"][:, mask[each["mask"]]] for each in arrays]),
        mask,
        arrays[0]["mean"],
        run,
        np.vstack(known) if len(known) == len(motions) else None,
    )


def _check_one_grid(runs: Sequence[Run]) -> None:
    first = runs[0]
    corners = np.array([[0, 0, 0], first.shape[:3]])
    for run in runs[1:]:
        moved = nib.affines.apply_affine(np.linalg.inv(first.affine) @ run.affine, corners)
        if run.shape[:3] != first.shape[:3] or np.abs(moved - corners).max() > 0.5:
            raise UserError(
                f"{run.path.name} and {first.path.name} are on different grids, so their voxels "
                "don't correspond. Give the raw runs without --no-realign, or runs in one space."
            )
