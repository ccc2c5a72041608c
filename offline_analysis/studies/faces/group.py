"""From each person's score to the group's rows in results.tsv."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from offline_analysis.cache import Arrays
from offline_analysis.inference import ALPHA, mean_known, sign_flips, t_interval, t_test_p
from offline_analysis.studies.frame import Context, Method
from voxcore.learning.metrics import permutation_p

CHANCE = 0.5


def stacked(people: Mapping[str, Arrays], key: str) -> np.ndarray:
    """(people, ...) of one result."""
    return np.array([result[key] for result in people.values()])


def report_mean(
    context: Context, measure: str, values: np.ndarray, method: Method, **row: Any
) -> float:
    """A row for the mean over people, with its 95% interval."""
    n, mean = int((~np.isnan(values)).sum()), float(mean_known(values))
    if n:
        low, high = t_interval(values)
        context.result(measure, mean, method, n=n, ci_low=low, ci_high=high, **row)
    return mean


def report_published(context: Context, aucs: np.ndarray, **row: Any) -> float | None:
    p_value = t_test_p(aucs - CHANCE)
    report_mean(context, "auc", aucs, "published", p_value=p_value, **row)
    return p_value


def report_permuted(
    context: Context, measure: str, aucs: np.ndarray, null: np.ndarray, **row: Any
) -> float:
    """The group's mean against the means of its permutations; `null` is (people, permutations)."""
    known = ~np.isnan(aucs)
    p_value = float(permutation_p(mean_known(aucs), mean_known(null[known])))
    report_mean(context, measure, aucs, "unbiased", p_value=p_value, **row)
    return p_value


def report_prevalence(context: Context, p_values: np.ndarray, **row: Any) -> int:
    """How many people show the effect on their own, and the share of the population that implies.

    A share γ of people with the effect gives significant tests at a rate of at most γ + α(1 − γ),
    so the estimate and its one-sided 95% bound err on the low side.
    """
    count, n = int((p_values <= ALPHA).sum()), len(p_values)
    lowest = stats.beta.ppf(0.05, count, n - count + 1) if count else 0.0
    estimate, bound = (max(0.0, (rate - ALPHA) / (1 - ALPHA)) for rate in (count / n, lowest))
    context.result("people_significant", count, n=n, **row)
    p_value = float(stats.binom.sf(count - 1, n, ALPHA))
    context.result("prevalence", estimate, p_value=p_value, n=n, ci_low=bound, ci_high=1.0, **row)
    return count


def report_difference(
    context: Context,
    measure: str,
    first: Mapping[str, Arrays],
    second: Mapping[str, Arrays],
    method: Method,
    **row: Any,
) -> tuple[float, float | None]:
    """A paired, two-sided test of first minus second: Student's if published, else sign flips."""
    change = np.array([first[who][method] - second[who][method] for who in first if who in second])
    change = change[~np.isnan(change)]
    p_value = t_test_p(change)
    if method == "unbiased" and len(change) > 1:
        null = (
            sign_flips(len(change), 10_000, context.seed_for(measure, row)) @ change / len(change)
        )
        p_value = float(permutation_p(abs(change.mean()), np.abs(null)))
    return report_mean(context, measure, change, method, p_value=p_value, **row), p_value
