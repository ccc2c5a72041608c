"""The chance that a planned study detects its effect, from many simulated cohorts."""

import itertools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from offline_analysis.cache import Arrays, Cache
from offline_analysis.decoding import decode
from offline_analysis.jobs import Workers
from offline_analysis.studies.runner import analyze
from scanner_sim import Participant, write_cohort
from tasks.paradigms import get_paradigm
from tasks.schedule import Options
from voxcore.errors import UserError
from voxcore.report import PALETTE, Report, new_figure
from voxcore.tables import write_table

ALPHA = 0.05


@dataclass(frozen=True)
class Headline:
    """The one test that counts as detection: an analysis, and the rows that hold its p-value."""

    analysis: str
    rows: Mapping[str, str]  # where several match, they are corrected for each other already
    design: Mapping[str, str] = field(default_factory=dict)


_HEADLINES = {
    "suitcase": Headline(
        "no-occipital", {"measure": "auc", "group": "search-first"}, {"order": "search-first"}
    ),
    "faces": Headline("hit-vs-cr", {"measure": "auc"}),
    "faces-implicit": Headline("explicit", {"measure": "auc"}),
    "honesty-fast": Headline("searchlight", {"measure": "clusters"}),
    "honesty-slow": Headline("mixed-intention", {"measure": "gain_index", "region": "union"}),
}


@dataclass(frozen=True)
class Cohort:
    """One simulated study. Each of its `sizes` is analysed as the first so many people."""

    study: str
    effect: float
    runs: int
    sizes: tuple[int, ...]
    seed: int
    resolution: float | None
    permutations: int
    headline: Headline | None  # None: `decode` with the paradigm's preset

    @property
    def options(self) -> Options:
        design = self.headline.design if self.headline else {}
        return Options.model_validate({"runs": self.runs, "seed": self.seed, **design})


def power(
    study: str,
    out: Path,
    effects: Sequence[float] = (1.0,),
    subjects: Sequence[int] = (),
    runs: Sequence[int] = (),
    cohorts: int = 40,
    *,
    analysis: str | None = None,
    resolution: float | None = None,
    permutations: int = 99,
    seed: int = 0,
    workers: Workers | None = None,
) -> pd.DataFrame:
    """Write power.tsv, power.png and report.html, and return the table.

    People and runs default to the paper's. Finished cohorts are kept, so more can be added later.
    """
    paradigm = get_paradigm(study)
    headline = _HEADLINES.get(paradigm.name)
    if analysis is not None:
        if headline is None:
            raise UserError(f"{paradigm.name} has no analyses of its own. Leave out --analysis.")
        headline = replace(headline, analysis=analysis)
    groups = 2 if headline and headline.design else 1
    sizes = tuple(sorted(set(subjects or [paradigm.participants // groups])))
    lengths = sorted(set(runs or [len(Participant(paradigm).plan.runs)]))
    if not 1 <= cohorts <= 10_000 or sizes[0] < 1 or not 1 <= lengths[0] <= lengths[-1] <= 100:
        raise UserError("Give 1 to 10,000 --cohorts, 1 or more --subjects, and 1 to 100 --runs.")
    if permutations < 19:
        raise UserError(f"With {permutations} permutations p can't reach 0.05. Give 19 or more.")
    planned = [
        Cohort(paradigm.name, effect, length, sizes, seed + k, resolution, permutations, headline)
        for k, effect, length in itertools.product(range(cohorts), sorted(set(effects)), lengths)
    ]
    scratch = out.absolute() / "work"
    scratch.mkdir(parents=True, exist_ok=True)
    job = partial(_p_values, scratch=scratch)
    found = Cache(scratch).map(workers or Workers(), "power", job, planned, None, "Cohorts")
    tests = pd.DataFrame(
        {"effect": each.effect, "runs": each.runs, "subjects": size, "p": p, "why": why}
        for each, arrays in zip(planned, found, strict=True)
        for size, p, why in zip(sizes, arrays["p"], arrays["why"], strict=True)
    )
    if tests["p"].isna().all():
        raise UserError(f"No cohort of this size could be analysed. {tests['why'].iloc[-1]}")
    table = _rates(tests)
    _write(out, table, tests, planned[0])
    return table


def _p_values(cohort: Cohort, scratch: Path) -> Arrays:
    """The headline's p-value at each size; NaN, with the reason, where it can't be had."""
    labels = [f"{number:02d}" for number in range(1, cohort.sizes[-1] + 1)]
    p_values, reasons = [], []
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        bids = write_cohort(
            *(cohort.study, Path(folder, "bids"), labels, cohort.seed, cohort.effect),
            space="mni",
            resolution=cohort.resolution,
            options=cohort.options,
            t1=False,
        )
        for size in cohort.sizes:
            try:
                p, why = _test(cohort, bids, Path(folder, "results"), labels[:size]), ""
            except UserError as error:
                p, why = np.nan, str(error)
            p_values.append(p)
            reasons.append(why)
    return {"p": np.array(p_values, float), "why": np.array(reasons)}


def _test(cohort: Cohort, bids: Path, out: Path, people: list[str]) -> float | None:
    alone, headline = Workers(1, quiet=True), cohort.headline
    if headline is None:
        preset = get_paradigm(cohort.study).preset
        question = {key: value for key, value in asdict(preset).items() if value}
        return decode(
            bids, workers=alone, subjects=people, permutations=cohort.permutations, **question
        ).p_value
    results = analyze(
        *(cohort.study, bids, out),
        only=[headline.analysis],
        quick=True,
        subjects=people,
        workers=alone,
        settings={"permutations": cohort.permutations, "seed": cohort.seed},
    )
    for column, value in {"method": "unbiased", **headline.rows}.items():
        results = results[results[column] == value]
    if results["p_value"].isna().all():
        raise UserError(f"{headline.analysis} gave no p-value for {dict(headline.rows)}.")
    return float(results["p_value"].min())


def _rates(tests: pd.DataFrame) -> pd.DataFrame:
    """A cohort that can't be analysed counts as a failure to detect, as it would in life."""
    rows = []
    for (effect, runs, subjects), p in tests.groupby(["effect", "runs", "subjects"])["p"]:
        detected = int((p <= ALPHA).sum())
        low, high = binomtest(detected, len(p)).proportion_ci(method="wilson")
        rows.append(
            {"effect": effect, "runs": runs, "subjects": subjects, "power": detected / len(p)}
            | {"ci_low": low, "ci_high": high, "cohorts": len(p), "not_analysed": p.isna().sum()}
        )
    return pd.DataFrame(rows)


def _write(out: Path, table: pd.DataFrame, tests: pd.DataFrame, first: Cohort) -> None:
    write_table(out / "power.tsv", table)
    titles = {"subjects": "People", "effect": "Planted effect", "runs": "Runs"}
    across = max(titles, key=lambda column: table[column].nunique())
    others = [column for column in titles if column != across]
    figure, axes = new_figure(size=(7.5, 4))
    for place, (values, line) in enumerate(table.groupby(others)):
        label = ", ".join(f"{titles[c].lower()} {v:g}" for c, v in zip(others, values, strict=True))
        colour = PALETTE[place % len(PALETTE)]
        spread = np.abs(line[["ci_low", "ci_high"]].T - line["power"]).to_numpy()
        axes.errorbar(
            line[across], line["power"], spread, fmt="o-", c=colour, capsize=4, label=label
        )
    for level in (ALPHA, 0.8):
        axes.axhline(level, c="0.7", lw=1, ls=":")
    axes.set(xlabel=titles[across], ylabel="Chance of detection", ylim=(-0.03, 1.03))
    axes.set(xticks=table[across].unique(), title=f"{first.study}, simulated")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(out / "power.png", dpi=130)

    test = f"the unbiased {first.headline.analysis}" if first.headline else "decoding its preset"
    settings = {key: getattr(first, key) for key in ("seed", "resolution", "permutations")}
    report = Report(
        f"Power of {first.study}", f"Detection is p ≤ {ALPHA} in {test}.", True, settings
    )
    report.warn("An effect of 1 is set from a published result, and those tend to be too large.")
    section = report.section("Chance of detection")
    section.figure(figure, "Bars are 95% Wilson intervals. The dotted lines mark 5% and 80%.")
    section.table(table)
    for why, count in tests.loc[tests["why"] != "", "why"].value_counts().items():
        report.exclude(f"{count} analyses", why)
    report.method("Each cohort was simulated anew in MNI space; smaller ones are its first people.")
    report.write(out / "report.html")
