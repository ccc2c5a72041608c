"""Experiment 2: how far averaging trials lifts each person's accuracy, and across intentions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from offline_analysis.cache import Arrays
from offline_analysis.inference import ALPHA
from offline_analysis.studies.frame import METHODS, Context, Method, NotPossible
from offline_analysis.studies.honesty import curves, figures
from offline_analysis.studies.honesty.averaging_published import published_accuracy
from offline_analysis.studies.honesty.averaging_unbiased import unbiased_accuracy
from offline_analysis.studies.honesty.curves import Curves
from offline_analysis.studies.honesty.patterns import Trials, load_people
from offline_analysis.studies.honesty.regions import UNION
from offline_analysis.studies.honesty.trials import INTENTIONS
from voxcore.report import format_p


@dataclass(frozen=True)
class Result:
    group: Curves
    people: dict[str, Curves]
    averages: dict[str, np.ndarray]  # for each level, how many averages a test has

    @property
    def top_level(self) -> int:
        return int(np.flatnonzero(np.isfinite(self.group.accuracy).any(axis=0))[-1]) + 1


def mixed_intention(context: Context) -> None:
    context.text(
        "The published form averages and splits trials without regard to runs, and its intervals "
        "come from averaging the same trials again, so they say nothing about new data and often "
        "exclude chance on noise. The unbiased form tests on runs that training never saw, and "
        "its p-values are corrected over all regions and levels."
    )
    _report(context, cross=False)


def cross_intention(context: Context) -> None:
    context.text(
        "Training sees one intention and testing the other. The unbiased form also keeps them in "
        "different runs, which leaves a quarter of the trials to average, so it can stop at a "
        "lower level than the paper's."
    )
    _report(context, cross=True)


def _unbiased_job(job: tuple[Trials, int], **settings: Any) -> Arrays:
    accuracy, averages = unbiased_accuracy(job[0], seed=job[1], **settings)
    return {"accuracy": accuracy, "averages": averages.mean(axis=0)}


def _published_job(job: tuple[Trials, int], cross: bool, levels: int, **settings: Any) -> Arrays:
    trials, seed = job
    cells = np.bincount(trials.thought + 2 * cross * trials.intention, minlength=2 + 2 * cross)
    pairs = cells.reshape(-1, 2).min(axis=1)[:, None] // np.arange(1, levels + 1)
    accuracy = published_accuracy(trials, cross, levels, seed=seed, **settings)
    return {"accuracy": accuracy, "averages": 2 * pairs.mean(axis=0)}


def _decode(context: Context, method: Method, cross: bool) -> Result | None:
    """None if nobody has the trials for it."""
    people, options = context.once(load_people)[1], context.options
    job: Callable[..., Arrays] = _unbiased_job if method == "unbiased" else _published_job
    own = ("permutations",) if method == "unbiased" else ("shuffles", "pooled")
    settings = {"cross": cross, **options.model_dump(include={"levels", "repeats", *own})}
    done = context.cache.map(
        context.workers,
        f"averaging-{method}",
        partial(job, **settings),
        [(trials, context.seed_for(method, cross, subject)) for subject, trials in people.items()],
        settings,
        f"Averaging and voting, {method}",
        threads=True,
    )
    kept = {}
    for subject, arrays in zip(people, done, strict=True):
        if np.isfinite(arrays["accuracy"]).all(axis=0).any():
            kept[subject] = arrays
        else:
            why = "Too few runs, or too few valid trials of some kind, to train and to test."
            context.exclude(f"sub-{subject}: {context.analysis}, {method}", why)
    if not kept:
        return None
    averages = {subject: arrays["averages"] for subject, arrays in kept.items()}
    if method == "published":
        each = {s: curves.published_curves(arrays["accuracy"]) for s, arrays in kept.items()}
        return Result(curves.published_group(list(each.values())), each, averages)
    each = {s: curves.unbiased_curves(arrays["accuracy"]) for s, arrays in kept.items()}
    return Result(curves.unbiased_group([a["accuracy"] for a in kept.values()]), each, averages)


def _report(context: Context, cross: bool) -> None:
    names, options = context.once(load_people)[0], context.options
    context.methods(
        "Gaussian naive Bayes with equal priors took each time as a sample, and an average's three "
        "times voted. Averages never reused a trial, and remainders were dropped. Unbiased: a "
        "model with pooled variance was trained on the single trials of half the runs, for every "
        f"half; the other half was averaged; and {options.permutations:,} permutations of the "
        "trials' labels, within run and intention, gave the maximum z over regions and levels. "
        f"Published: all trials were averaged {options.repeats} times at random, one yes and one "
        f"no average or one intention was left out at a time, and training labels were shuffled "
        f"{options.shuffles} times."
    )
    for method in METHODS:
        if result := _decode(context, method, cross):
            _add_rows(context, method, names, result)
            if context.brief:
                return
            _add_figures(context, method, names, result, cross)
            context.table(f"{method}_people", _people_table(names, result), show=False)
            if method == "unbiased":
                _add_headline(context, names, result)
    if not context.outcome.rows:
        raise NotPossible("nobody has valid trials of each kind both to train and to test.")


def _add_rows(context: Context, method: Method, names: list[str], result: Result) -> None:
    group, people, top = result.group, list(result.people.values()), result.top_level
    for region, name in enumerate(names):
        for index in np.flatnonzero(np.isfinite(group.accuracy[region])):
            at, level = (region, index), int(index) + 1
            having = [s for s, each in result.people.items() if np.isfinite(each.accuracy[at])]
            common: dict = {"region": name, "level": level, "n": len(having)}
            context.result(
                "accuracy",
                group.accuracy[at],
                method,
                p_value=group.p_value[at],
                ci_low=group.interval[0][at],
                ci_high=group.interval[1][at],
                shuffled=group.shuffled[0][at],
                averages=np.mean([result.averages[subject][index] for subject in having]),
                significant_people=sum(each.p_value[at] <= ALPHA for each in people),
                **common,
            )
            if level == top and len(group.directions) > 1:
                for intention, accuracy in zip(INTENTIONS, group.directions, strict=True):
                    context.result(f"accuracy_trained_{intention}", accuracy[at], method, **common)
        gains = np.array([each.gain[region] for each in people])
        if np.isfinite(group.gain[region]):
            context.result(
                "gain_index",
                group.gain[region] if method == "unbiased" else np.nanmedian(gains),
                method,
                region=name,
                p_value=group.gain_p[region],
                n=np.isfinite(gains).sum(),
                significant_people=sum(each.gain_p[region] <= ALPHA for each in people),
            )


def _add_figures(
    context: Context, method: Method, names: list[str], result: Result, cross: bool
) -> None:
    gains = np.array([each.gain for each in result.people.values()])
    medians = curves.over_people(gains, median=True)
    order = [int(k) for k in np.argsort(-medians, kind="stable") if np.isfinite(medians[k])]
    panel, grid = ("5B", "7") if cross else ("5A", "6")
    context.figure(
        f"{method}_figure{panel}",
        figures.gains(gains, names, order, list(result.people)),
        f"Figure {panel}, {method}. The gain index sums accuracy above a half over the levels. "
        "Bars are medians, and marks are people.",
    )
    shading = (
        "Dots mark a person's p ≤ 0.05, corrected over regions and levels."
        if method == "unbiased"
        else "Coloured shading is the 95% interval across repeats."
    )
    context.figure(
        f"{method}_figure{grid}",
        figures.accuracy_grid(result.people, names, order, marks=method == "unbiased"),
        f"Figure {grid}, {method}. Accuracy against the number of trials averaged. Grey holds 95% "
        f"of the results with shuffled labels. {shading}",
    )
    if cross:
        context.figure(
            f"{method}_figure8",
            figures.directions(result.group, names, order, result.top_level),
            f"Figure 8, {method}. The group's accuracy with {result.top_level} trials averaged, by "
            "the intention that trained the model. Grey holds 95% of the shuffled results for the "
            "mean of the two.",
        )


def _add_headline(context: Context, names: list[str], result: Result) -> None:
    accuracy, p_values = (
        x[names.index(UNION)] for x in (result.group.accuracy, result.group.p_value)
    )
    if len(reached := np.flatnonzero(np.isfinite(accuracy))):
        top = reached[-1]
        context.headline(
            f"{context.analysis}, union of regions",
            f"{accuracy[top]:.1%}",
            f"averaging {top + 1} trials, p = {format_p(p_values[top])}; single {accuracy[0]:.1%}",
        )


def _people_table(names: list[str], result: Result) -> pd.DataFrame:
    rows = []
    for subject, own in result.people.items():
        by_intention = (
            zip(INTENTIONS, own.directions, strict=True) if len(own.directions) > 1 else ()
        )
        columns = {
            "accuracy": own.accuracy,
            "p_value": own.p_value,
            **dict(zip(("ci_low", "ci_high"), own.interval, strict=True)),
            **dict(zip(("shuffled", "shuffled_low", "shuffled_high"), own.shuffled, strict=True)),
            **{f"trained_{intention}": values for intention, values in by_intention},
        }
        region, index = at = np.nonzero(np.isfinite(own.accuracy))
        table = {"subject": f"sub-{subject}", "region": np.array(names)[region], "level": index + 1}
        table |= {"averages": result.averages[subject][index], "gain_index": own.gain[region]}
        rows.append(pd.DataFrame(table | {name: values[at] for name, values in columns.items()}))
    return pd.concat(rows).dropna(axis=1, how="all")
