"""What one analysis produced, and the table and report that gather a folder's outcomes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError

from voxcore.errors import UserError
from voxcore.files import write_atomically
from voxcore.report import Notes, Report

FORMAT = 1
KEY_COLUMNS = ["analysis", "group", "region", "level", "measure"]
COLUMNS = ["analysis", "method", *KEY_COLUMNS[1:], "value", "p_value", "n", "paper_value"]
_FOLDER = Path("work", "outcomes")
_MOST_SUMMARISED = 20  # rows of one analysis


class Outcome(BaseModel):
    """Kept on disk, so that analyses run at different times share one table and one report."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    study: str
    analysis: str
    data: str = ""  # a fingerprint of the runs
    simulated: bool = False
    quick: bool = False
    settings: dict[str, Any] = {}
    seconds: float = 0
    not_run: str = ""  # why
    rows: list[dict[str, Any]] = []
    blocks: list[dict[str, Any]] = []
    headlines: list[tuple[str, str, str]] = []
    exclusions: list[tuple[str, str]] = []
    methods: list[str] = []
    warnings: list[str] = []
    notes: list[str] = []
    files: list[str] = []  # relative to the output folder

    def save(self, out: Path) -> None:
        write_atomically(out / _FOLDER / f"{self.analysis}.json", self.model_dump_json().encode())

    def discard(self, out: Path, keep: Sequence[str] = ()) -> None:
        """Remove this outcome's maps, tables and figures, but for those in `keep`."""
        stale = set(self.files) - set(keep)
        for folder in ("maps", "tables", "figures"):
            for path in (out / folder).glob("*"):
                if f"{folder}/{path.name}" in stale:
                    path.unlink()
        (out / _FOLDER / f"{self.analysis}.json").unlink(missing_ok=True)


def read_outcomes(out: Path) -> dict[str, Outcome]:
    """The outcomes already in an output folder, by analysis."""
    outcomes = {}
    for path in sorted((out / _FOLDER).glob("*.json")):
        try:
            outcome = Outcome.model_validate_json(path.read_bytes())
        except ValidationError:
            outcome = None
        if outcome is None or (outcome.format, outcome.analysis) != (FORMAT, path.stem):
            raise UserError(
                f"{path} is damaged or comes from another version of voxloop. Delete it, or "
                "choose another output folder."
            )
        outcomes[outcome.analysis] = outcome
    return outcomes


def results_table(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """The rows of results.tsv."""
    rows = [
        row | {"quick": outcome.quick, "simulated": outcome.simulated}
        for outcome in outcomes
        for row in outcome.rows
    ]
    columns = dict.fromkeys([*COLUMNS, "quick", "simulated", *(key for row in rows for key in row)])
    numbers = {"value": float, "p_value": float, "paper_value": float, "n": "Int64"}
    return pd.DataFrame(rows, columns=list(columns)).astype(numbers)


def fill_report(report: Report, outcomes: Sequence[Outcome], level: str) -> None:
    """Add a summary beside the paper's values, then a section for each analysis."""
    if quick := [outcome.analysis for outcome in outcomes if outcome.quick]:
        which = "" if len(quick) == len(outcomes) else f" ({', '.join(quick)})"
        report.warn(
            f"Quick first look{which}: fewer repeats and permutations than the paper's, so values "
            "are noisier and p-values coarser. Run without --quick before quoting any."
        )
    for why in dict.fromkeys(outcome.not_run for outcome in outcomes if outcome.not_run):
        names = [outcome.analysis for outcome in outcomes if outcome.not_run == why]
        report.warn(f"{', '.join(names)} {'was' if len(names) == 1 else 'were'} not run: {why}")
    summary = _side_by_side(results_table(outcomes)).dropna(subset="paper")
    summary = summary[summary.groupby("analysis")["paper"].transform("size") <= _MOST_SUMMARISED]
    if len(summary):
        section = report.section(
            "Beside the paper",
            "Trust the unbiased value: nothing in it was fitted, tuned or chosen on the data that "
            "score it. The published value follows the paper's own procedure on these data. The "
            "last column is what the paper reported for its own participants.",
        )
        section.table(
            _tidy(summary, level),
            "Results that the paper also reports. Long lists are further down.",
        )
        section.blocks[-1]["folded"] = False  # the first thing that a reader looks for
    for outcome in outcomes:
        _add_section(report, outcome, level)


def _add_section(report: Report, outcome: Outcome, level: str) -> None:
    section = report.section(outcome.analysis)
    if outcome.not_run:
        section.text(f"Not run: {outcome.not_run}")
    if own := [f"{k} = {v}" for k, v in outcome.settings.items() if report.settings.get(k) != v]:
        section.text(f"Run earlier, with {', '.join(own)}.")
    section.blocks.extend(outcome.blocks)
    if outcome.rows:
        table = _tidy(_side_by_side(results_table([outcome])), level).drop(columns="analysis")
        section.table(table, f"Group results. The analysis took {outcome.seconds:.1f} s.")
    report.headlines.extend(outcome.headlines)
    report.include(
        Notes(warnings=outcome.warnings, exclusions=outcome.exclusions, methods=outcome.methods)
    )
    for note in outcome.notes:
        report.exclude("Note", note)


def _side_by_side(results: pd.DataFrame) -> pd.DataFrame:
    """One row for both methods of each result."""
    merged: dict[tuple, dict] = {}
    for row in results.to_dict("records"):
        key = tuple(row[column] for column in KEY_COLUMNS)
        method = row["method"]
        while method in merged.get(key, {}):  # rows told apart only by their extra columns
            key = (*key, "again")
        cells = merged.setdefault(key, {column: row[column] for column in [*KEY_COLUMNS, "n"]})
        cells |= {method: row["value"], f"{method} p": row["p_value"]}
        if pd.notna(row["paper_value"]):
            cells["paper"] = row["paper_value"]
    values = ["n", "unbiased", "unbiased p", "published", "published p", "paper"]
    return pd.DataFrame(list(merged.values()), columns=KEY_COLUMNS + values)


def _tidy(table: pd.DataFrame, level: str) -> pd.DataFrame:
    """Group, region and level in one column, and no column that nothing fills."""
    levels = [own and level.format(own) for own in table["level"]]
    parts = zip(table["group"], table["region"], levels, strict=True)
    table = table.drop(columns=["region", "level"]).rename(columns={"group": "of"})
    table["of"] = [", ".join(filter(None, row)) for row in parts]
    return table.loc[:, (table.notna() & table.ne("")).any()]
