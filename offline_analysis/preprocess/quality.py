"""The page on which to check preprocessing, and the table behind it."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from offline_analysis.jobs import Workers
from offline_analysis.preprocess.pictures import person_pictures
from offline_analysis.preprocess.pipeline import Outcome
from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.images import read_voxels
from voxcore.report import Report
from voxcore.tables import write_table

_RESTLESS_PERCENT = 20


def write_report(outcome: Outcome, out: Path, workers: Workers) -> Path:
    """Write quality.tsv and report.html in `out`, and return the latter."""
    runs = outcome.runs
    report = Report("Preprocessing", simulated=runs[0].simulated, settings=asdict(outcome.settings))
    outcome.describe(report)
    table = pd.DataFrame([_summary(run) for run in runs])
    write_table(out / "quality.tsv", table)
    groups = {
        subject: (person, own)
        for subject, person in outcome.people.items()
        if (own := [run for run in runs if run.name.subject == subject])
    }
    report.headline(
        "Runs", str(len(runs)), f"of {len(groups)} {'people' if len(groups) > 1 else 'person'}"
    )
    report.headline("Framewise displacement", f"{table.mean_fd_mm.median():.2f} mm", "median run")
    report.headline("Temporal SNR", f"{table.tsnr.median():.0f}", "median run, before smoothing")
    for row in table[table.outlier_percent > _RESTLESS_PERCENT].itertuples():
        report.warn(f"{row.run}: {row.outlier_percent:.0f}% of volumes are outliers.")
    for run in runs:
        for note in run.notes:
            report.warn(note)
    if outcome.settings.slice_timing and not table.slice_timing.eq("yes").all():
        report.warn("Runs whose sidecar has no SliceTiming were not corrected for it.")
    report.section("Runs").table(table, "Outliers are marked in the confounds, not removed.")

    pictures = workers.map(person_pictures, groups.values(), "Drawing pictures")
    for (subject, (person, _)), own_pictures in zip(groups.items(), pictures, strict=True):
        section = report.section(f"sub-{subject}")
        if outcome.settings.space == "mni":
            section.text(
                f"Normalised from the {'T1' if person.t1 else 'functional image'}, whose inner "
                f"structure then correlates {person.normalisation().similarity:.2f} with the "
                "template's."
            )
        for png, caption in own_pictures:
            section.figure(png, caption)
    return report.write(out / "report.html")


def _summary(run: Run) -> dict[str, str | float]:
    table = run.confounds()
    assert table is not None and run.mask_path is not None
    discarded = run.sidecar["UnsteadyVolumes"]
    displacement = table["framewise_displacement"][discarded + 1 :]
    outliers = table.filter(like="motion_outlier").shape[1]
    row = {
        "run": run.name.stem,
        "volumes": run.n_volumes,
        "discarded": discarded,
        "lost": table.filter(like="lost_volume").shape[1],
        "slice_timing": "yes" if run.sidecar["SliceTimingCorrected"] else "no",
        "mean_fd_mm": round(displacement.mean(), 3),
        "max_fd_mm": round(displacement.max(), 2),
        "outlier_percent": round(100 * outliers / (run.n_volumes - discarded), 1),
        "tsnr": run.sidecar["TemporalSNR"],
    }
    if run.in_mni:
        covered = read_voxels(run.mask_path)[atlas.brain_mask(run.shape, run.affine)]
        row["brain_covered_percent"] = round(100 * float(np.mean(covered)), 1)
    return row
