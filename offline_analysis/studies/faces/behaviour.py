"""What people answered: Tables S1 and S2, and recognition accuracy."""

import numpy as np
import pandas as pd

from offline_analysis.inference import mean_known, t_test_p
from offline_analysis.studies.faces.cohort import cohort, problems
from offline_analysis.studies.faces.group import report_mean
from offline_analysis.studies.faces.settings import COMPARISONS, GENDERS, RATINGS
from offline_analysis.studies.faces.trials import STATUSES, recognition_rates
from offline_analysis.studies.frame import Context

_HEADINGS = ("R old", "HC old", "LC old", "LC new", "HC new")


def behaviour(context: Context, names: tuple[str, ...]) -> None:
    found = cohort(context)
    rated = [trials[trials["response"].isin(RATINGS)] for trials in found.trials.values()]
    if rated := [trials for trials in rated if len(trials)]:
        _recognition(context, rated)
        _responses(context, rated)
    _gender_accuracy(context)

    table = pd.DataFrame(index=[person.subject for person in found.people])
    for name in names:
        counts = {
            each.person.subject: np.bincount(each.labels).min() for each in problems(context, name)
        }
        column = table[COMPARISONS[name].title] = pd.Series(counts, dtype=float)
        report_mean(context, "trials", column.to_numpy(), "published", group=name)
    table = pd.concat([table, table.agg(["mean", "count"]).round(1)])
    context.table(
        "trials",
        table.reset_index(names="Person"),
        "Table S2. Trials in each class, after outliers are removed and classes balanced. "
        f"A dash marks fewer than {context.options.min_trials}.",
    )


def _recognition(context: Context, people: list[pd.DataFrame]) -> None:
    accuracy, d_prime = np.transpose([recognition_rates(trials) for trials in people])
    mean_accuracy = report_mean(context, "accuracy", accuracy, "published")
    mean_d = report_mean(context, "d_prime", d_prime, "published", p_value=t_test_p(d_prime))
    numbers = pd.concat(people)["number"]
    middle, halves = (numbers.min() + numbers.max()) / 2, []
    for level, late in (("first-half", False), ("second-half", True)):
        half = [recognition_rates(trials[(trials["number"] > middle) == late]) for trials in people]
        halves.append(np.array(half)[:, 1])
        report_mean(context, "d_prime", halves[-1], "published", level=level)
    change = halves[1] - halves[0]
    report_mean(context, "d_prime_change", change, "published", p_value=t_test_p(change))
    by_half = " and ".join(f"{mean_known(half):.2f}" for half in halves)
    context.text(
        f"Recognition accuracy was {mean_accuracy:.2f} and d′ was {mean_d:.2f}"
        + ("." if np.isnan(change).all() else f" ({by_half} in the two halves of the test).")
    )


def _responses(context: Context, people: list[pd.DataFrame]) -> None:
    rows = []
    for measure, title in (("proportion", "Proportion"), ("response_time", "Time, s")):
        for status in STATUSES:
            ours, theirs = [], []
            for rating in RATINGS:
                shown = [trials[trials["status"] == status] for trials in people]
                values = pd.Series(
                    (trials["response"] == rating).mean()
                    if measure == "proportion"
                    else trials["response_time"][trials["response"] == rating].mean()
                    for trials in shown
                )
                where = {"group": status, "level": rating}
                mean = report_mean(context, measure, values.to_numpy(float), "published", **where)
                spread = f" ({values.std():.3f})" if values.count() > 1 else ""
                ours.append(f"{mean:.3f}{spread}" if values.count() else None)
                theirs.append(context.study.paper_value("behaviour", measure, status, "", rating))
            rows.append((title, status, "here", *ours))
            rows.append(
                (title, status, "paper", *(f"{value:.3f}" if value else None for value in theirs))
            )
    table = pd.DataFrame(rows, columns=["Measure", "Faces", "Source", *_HEADINGS])
    context.table("responses", table, "Table S1. Responses and their times: mean (SD) over people.")


def _gender_accuracy(context: Context) -> None:
    scores = []
    for person in cohort(context).people:
        events = pd.concat([run.events() for run in person.runs])
        if "gender" in events:
            answers, truth = (
                events[c].astype("string").str.lower() for c in ("response", "gender")
            )
            if (judged := answers.isin(GENDERS) & truth.isin(GENDERS)).any():
                scores.append((answers == truth)[judged].mean())
    if scores:
        mean = report_mean(context, "gender_accuracy", np.array(scores), "published")
        context.text(
            f"Male or female was judged correctly in {mean:.1%} of trials (paper: over 99%)."
        )
