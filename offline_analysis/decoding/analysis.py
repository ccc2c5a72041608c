"""`decode`: one call from a BIDS folder to a tested result."""

import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offline_analysis.cache import Cache
from offline_analysis.decoding import masks, searchlight
from offline_analysis.decoding.classify import Problem, candidate_models, model_maps, score
from offline_analysis.decoding.folds import Folds, make_folds, relabel
from offline_analysis.decoding.result import Decoded, Result
from offline_analysis.decoding.samples import Sample, load_samples, prepare, resolve
from offline_analysis.decoding.settings import Settings
from offline_analysis.decoding.trials import choose_runs
from offline_analysis.jobs import Workers
from voxcore.bids import Run
from voxcore.errors import UserError
from voxcore.imaging.motion import MOTION_COLUMNS
from voxcore.report import Notes

PEOPLE_AT_ONCE = 8  # bounds memory, and leaves enough jobs for many workers
MOST_TRIALS = 20_000  # in one model; its Gram matrix is then 3 GB


def decode(
    bids: Path | str,
    out: Path | str | None = None,
    *,
    workers: Workers | None = None,
    **options: Any,
) -> Result:
    """Decode `classes` from the runs in `bids`. `options` are the fields of `Settings`.

    With `out`, results, maps and report.html are written there, and finished work is kept in
    `out/work` for the next call.
    """
    settings, bids = Settings(**options), Path(bids).absolute()
    workers = workers or Workers()
    if out is None:
        with tempfile.TemporaryDirectory() as work_dir:
            return _analyse(bids, Path(work_dir), settings, workers, Cache(None))

    from offline_analysis.decoding.outputs import write_outputs

    out = Path(out).absolute()
    if out.resolve() == bids.resolve():
        raise UserError("OUT must not be the BIDS folder itself. Give a folder for the results.")
    result = _analyse(bids, out / "work", settings, workers, Cache(out / "work"))
    write_outputs(result, out)
    return result


def _analyse(
    bids: Path, work_dir: Path, settings: Settings, workers: Workers, cache: Cache
) -> Result:
    notes, motion_is_ours_to_choose = Notes(), settings.confounds is None
    runs = choose_runs(bids, settings, notes)
    settings = resolve(settings, runs, notes)
    runs = prepare(bids, work_dir, runs, settings, workers, preparing := Notes())
    hint = "Runs that are already aligned can be given with --no-realign."
    preparing.exclusions = [(what, f"{why} {hint}") for what, why in preparing.exclusions]
    notes.include(preparing)
    result = _decode_runs(runs, settings, workers, cache, notes, work_dir)
    if (motion := result.summary["motion_alone"]) and (motion["p_value"] or 1) < 0.05:
        notes.warn(
            f"Head motion alone tells the classes apart ({motion['accuracy']:.1%}, "
            f"p = {motion['p_value']:.3g}), so part of this result may not come from the brain."
        )
        if motion_is_ours_to_choose and settings.confounds == ():
            result = _decode_runs(
                runs, replace(settings, confounds=MOTION_COLUMNS), workers, cache, notes, work_dir
            )
    if any(_has_one_order(each) for each in result.decoded):
        notes.warn(
            "The classes come in the same order in every run, so anything that follows time "
            "within a run, such as fatigue, is confounded with class."
        )
    return result


def _has_one_order(decoded: Decoded) -> bool:
    orders = decoded.trials.groupby("run")["label"].agg(tuple)
    return len(orders) > 1 and orders.nunique() == 1


def _decode_runs(
    runs: list[Run],
    settings: Settings,
    workers: Workers,
    cache: Cache,
    notes: Notes,
    work_dir: Path,
) -> Result:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        name = "group" if settings.across_people else f"sub-{run.name.subject}"
        groups.setdefault(name, []).append(run)
    names = list(groups)
    pooled = settings.searchlight and len(names) > 1 and runs[0].in_mni

    decoded: list[Decoded] = []
    relabelled_maps = []
    for start in range(0, len(names), PEOPLE_AT_ONCE):
        batch = {name: groups[name] for name in names[start : start + PEOPLE_AT_ONCE]}
        for sample in load_samples(batch, settings, workers, cache, notes, work_dir):
            try:
                folds = make_folds(sample.trials, settings.classes, settings.leave_out)
            except UserError as error:
                notes.exclude(sample.name, str(error))
                continue
            # A person's permutations don't change with who else is in the data set.
            rng = np.random.default_rng([settings.seed, zlib.crc32(sample.name.encode())])
            labellings, how = relabel(sample.trials, folds, settings.permutations, rng)
            person = _classify(sample, folds, labellings, how, settings, workers, cache, notes)
            if settings.searchlight:
                some = labellings[: searchlight.RELABELLINGS_A_PERSON + 1 if pooled else None]
                accuracy, maps = searchlight.sphere_maps(
                    sample, folds, some, settings, workers, cache
                )
                test = None if pooled else searchlight.own_test(maps, sample.mask)
                found = searchlight.Searchlight(accuracy, sample.mask, test)
                person = replace(person, searchlight=found)
                relabelled_maps += [maps] if pooled else []
            decoded.append(person)
    if not decoded:
        reasons = "\n".join(f"  {what}: {why}" for what, why in notes.exclusions[-8:])
        raise UserError(f"Nothing could be decoded.\n{reasons}")

    group = None
    if pooled:
        people = [each.searchlight for each in decoded if each.searchlight]
        group = searchlight.group_test(people, relabelled_maps, settings)
    return Result(settings, decoded, notes, group)


def _classify(
    sample: Sample,
    folds: Folds,
    labellings: np.ndarray,
    how: str,
    settings: Settings,
    workers: Workers,
    cache: Cache,
    notes: Notes,
) -> Decoded:
    if len(sample.X) > MOST_TRIALS:
        raise UserError(
            f"{sample.name} has {len(sample.X)} trials; one model takes at most {MOST_TRIALS}. "
            "Choose fewer with --subjects or --where."
        )

    def problem(X: np.ndarray) -> Problem:
        return Problem(X, labellings, folds, candidate_models(settings, X.shape[1]))

    columns = {}
    if regions := masks.region_masks(sample.run, settings, notes):
        labels = regions[0][sample.mask]
        for name, members in regions[1].items():
            if (inside := np.isin(labels, members)).any():
                columns[name] = inside
            else:
                notes.exclude(f"{sample.name}: {name}", "The region has no voxel with signal.")
    problems = [problem(sample.X), *(problem(sample.X[:, inside]) for inside in columns.values())]
    if sample.motion is not None:
        problems.append(problem(sample.motion))
    whole, *others = score(problems, workers, cache, f"Permutations, {sample.name}")

    models = problems[0].models
    trains = sample.trials["trains"].to_numpy()
    usual = models[np.bincount(whole.chosen).argmax()]
    weights, pattern = model_maps(sample.X[trains], labellings[0, trains], usual)
    return Decoded(
        name=sample.name,
        trials=sample.trials,
        folds=folds,
        relabelled=how,
        models=models,
        scores=whole,
        regions={
            name: (int(inside.sum()), scores)
            for (name, inside), scores in zip(columns.items(), others, strict=False)
        },
        motion=None if sample.motion is None else others[-1],
        mask=sample.mask,
        mean=sample.mean,
        run=sample.run,
        weights=weights,
        pattern=pattern,
    )
