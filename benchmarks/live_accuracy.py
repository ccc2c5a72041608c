"""Live against offline single-trial AUC on simulated people, with and without the effect.

    python -m benchmarks.live_accuracy [PEOPLE [STUDY ...]]

Both sides get all the raw runs of the design and the preset's mask, and leave one run out. Live is
the causal pipeline with default settings; offline is `voxloop decode` with the same smoothing.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, show
from offline_analysis.decoding import decode
from offline_analysis.jobs import Workers
from scanner_sim import Participant, write_cohort
from voxcore.bids import find_runs
from voxcore.imaging.realign import FWHM
from voxcore.live.training import train
from voxloop.demo import write_preset_mask

STUDIES = ("faces", "suitcase", "honesty-fast", "honesty-slow")
SEED = 1  # the pipeline's settings were chosen on people of seed 0
RESOLUTION = 4.0  # mm


def areas(study: str, subject: str, effect: float) -> tuple[float, float]:
    """One person's live and offline AUC; offline is not run without an effect."""
    person = Participant(study, subject, SEED, effect, resolution=RESOLUTION)
    preset = person.paradigm.preset
    with tempfile.TemporaryDirectory() as folder:
        bids, mask = Path(folder, "bids"), Path(folder, "mask.nii.gz")
        write_cohort(study, bids, [subject], SEED, effect, resolution=RESOLUTION, t1=False)
        write_preset_mask(person, mask)
        live = train(find_runs(bids), preset, mask).about["validation"]["auc"]
        if not effect:
            return live, np.nan
        settings = {"classes": preset.classes, "mask": mask, "smooth": FWHM, "permutations": 0}
        return live, decode(bids, workers=Workers(1, quiet=True), **settings).summary["auc"]


def measure(people: int = 2, studies: tuple[str, ...] = STUDIES) -> list[Row]:
    subjects = [f"{2 * k + 2:02d}" for k in range(people)]  # even: the search-first group
    rows = []
    for study in studies:
        live, offline = np.transpose([areas(study, each, 1) for each in subjects])
        null = np.array([areas(study, each, 0)[0] for each in subjects])
        note = (
            f"{people} simulated people; offline {offline.mean():.3f}; difference "
            f"{np.mean(live - offline):+.3f} ± {np.std(live - offline) / np.sqrt(people):.3f}; "
            f"live with no effect {null.mean():.3f} ± {null.std() / np.sqrt(people):.3f}"
        )
        rows.append(Row(f"Live AUC, {study}", live.mean(), "", note=note))
    return rows


if __name__ == "__main__":
    show(measure(int(sys.argv[1]), tuple(sys.argv[2:]) or STUDIES) if sys.argv[1:] else measure())
