"""How often `decode` finds an effect in autocorrelated noise, from files to p-value."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, show
from offline_analysis.decoding import decode
from offline_analysis.jobs import Workers
from tests.offline_analysis.synthetic import write_dataset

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
    "searchlight, any cluster": ({}, {"searchlight": True}),
}


def measure(datasets: int = 200, designs: int = 3) -> list[Row]:
    rows = []
    for design, (data, options) in list(DESIGNS.items())[:designs]:
        outcomes = []
        for seed in range(datasets):
            with tempfile.TemporaryDirectory() as folder:
                result = decode(
                    write_dataset(Path(folder), seed, **data),
                    workers=Workers(1, quiet=True),
                    classes=["a", "b"],
                    realign=False,
                    permutations=200,
                    **options,
                )
            p, summary, spheres = result.p_value, result.summary, result.decoded[0].searchlight
            if spheres and spheres.test:
                p = spheres.test.p_cluster.min()
            outcomes.append((p < 0.05, summary["ci_low"] <= 0.5 <= summary["ci_high"]))
        rate, coverage = np.mean(outcomes, axis=0)
        note = f"of {datasets} have p < 0.05; the interval holds chance in {coverage:.1%}"
        rows.append(Row(f"Null data: {design}", 100 * rate, "%", note=note))
        print(rows[-1].job, f"{rate:.1%}", file=sys.stderr)
    return rows


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
