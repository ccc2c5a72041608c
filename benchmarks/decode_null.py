"""How often `decode` finds an effect in autocorrelated noise, from files to p-value.

`python -m benchmarks.decode_null [DATA_SETS]`; each fixed design gets twice as many.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Row, show
from offline_analysis.decoding import decode
from offline_analysis.jobs import Workers
from tests.offline_analysis.synthetic import null_results, write_dataset

DESIGNS: dict[str, tuple[dict, dict]] = {
    "random order": ({}, {}),
    "rapid events, single-trial GLM": (
        {"trials": 24, "spacing": 4.0, "duration": 1.0},
        {"estimator": "glm"},
    ),
    "rapid events, window means": ({"trials": 24, "spacing": 4.0, "duration": 1.0}, {}),
    "alternating classes": ({"order": "alternating"}, {}),
    "streaks of three": ({"order": "threes", "spacing": 8.0}, {}),
    "one class a half run": ({"order": "halves", "spacing": 8.0}, {}),
    "three to one": ({"classes": "aaab"}, {}),
    "one run, in stretches": ({"runs": 1, "trials": 50}, {"leave_out": "stretch"}),
    "across four people": ({"people": 4, "runs": 1, "mni": True}, {"leave_out": "subject"}),
}


def _row(design: str, results: pd.DataFrame) -> Row:
    covered = ((results["ci_low"] <= 0.5) & (results["ci_high"] >= 0.5)).mean()
    note = f"of {len(results)} have p < 0.05; the interval holds chance in {covered:.1%}"
    return Row(f"Null data: {design}", 100 * (results["p_value"] < 0.05).mean(), "%", note=note)


def by_design(datasets: int) -> Iterator[Row]:
    """Each design is fixed, and only the noise is drawn anew."""
    for design, (data, options) in DESIGNS.items():
        with tempfile.TemporaryDirectory() as folder:
            yield _row(design, null_results(Path(folder), datasets, data, options))


def one_by_one(datasets: int) -> Iterator[Row]:
    """Separate data sets, each with its own random order of trials."""
    summaries, clusters = [], []
    for seed in range(datasets):
        with tempfile.TemporaryDirectory() as folder:
            result = decode(
                write_dataset(Path(folder), seed),
                workers=Workers(1, quiet=True),
                classes=["a", "b"],
                realign=False,
                permutations=200,
                searchlight=True,
            )
        summaries.append(result.summary)
        clusters += [s.test.p_cluster.min() < 0.05 for _, s, _ in result.searchlights if s.test]
    yield _row("separate data sets", pd.DataFrame(summaries))
    yield Row("Null data: searchlight", 100 * np.mean(clusters), "%", note="have any cluster")


def measure(datasets: int = 100) -> list[Row]:
    return [*one_by_one(datasets), *by_design(2 * datasets)]


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
