"""From each person's score to the group's rows in results.tsv."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from offline_analysis.cache import Arrays
from offline_analysis.studies.faces.validation import Method, mean_known
from offline_analysis.studies.frame import Context
from voxcore.learning.metrics import permutation_p

ALPHA = 0.05
CHANCE = 0.5


def stacked(people: Mapping[str, Arrays], key: str) -> np.ndarray:
    """(people, ...) of one result."""
    return np.array([result[key] for result in people.values()])


def standard_error(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1) / np.sqrt(len(known))) if len(known) > 1 else np.nan


def t_test_p(differences: np.ndarray) -> float | None:
    """Two-sided, against zero; None for one person or no spread."""
    known, error = differences[~np.isnan(differences)], standard_error(differences)
    return float(2 * stats.t.sf(abs(known.mean()) / error, len(known) - 1)) if error > 0 else None


def sign_flips(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Group means (count, ...) of `values` (people, ...) with people's signs flipped at random."""
    return rng.choice([-1.0, 1.0], (count, len(values))) @ values / len(values)


def report_mean(
    context: Context, measure: str, values: np.ndarray, method: Method, **row: Any
) -> float:
    """A row for the mean over people, with its 95% interval."""
    n, mean = int((~np.isnan(values)).sum()), float(mean_known(values))
    reach = stats.t.ppf(0.975, n - 1) * standard_error(values) if n > 1 else np.nan
    if n:
        context.result(measure, mean, method, n=n, ci_low=mean - reach, ci_high=mean + reach, **row)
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
        null = sign_flips(change, 10_000, context.rng(measure, row))
        p_value = float(permutation_p(abs(change.mean()), np.abs(null)))
    return report_mean(context, measure, change, method, p_value=p_value, **row), p_value
