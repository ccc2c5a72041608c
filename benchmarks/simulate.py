"""Making a run, beside BrainIAK's fmrisim: `python -m benchmarks.simulate`.

Set BRAINIAK_PYTHON to the Python of an environment that has brainiak. Times are CPU seconds.
"""

import os
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, show
from scanner_sim import Participant, write_cohort


def _fmrisim(person: Participant, mean: np.ndarray, folder: Path) -> float | None:
    if "BRAINIAK_PYTHON" not in os.environ:
        return None
    scanner, phase = person.scanner, person.plan.run(1)
    np.savez(
        folder / "run.npz",
        mean=mean,
        mask=scanner.brain_mask,
        pattern=scanner.brain.patterns()["visual"],
        onsets=[trial.onset for trial in phase.trials],
        voxel_mm=scanner.grid.voxel_mm,
        tr=scanner.tr,
        volumes=phase.volumes,
    )
    script = Path(__file__).with_name("fmrisim_peer.py")
    command = [os.environ["BRAINIAK_PYTHON"], "-P", script, folder / "run.npz"]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def _peak_megabytes(folder: Path, subjects: int) -> float:
    tracemalloc.start()
    write_cohort("faces", folder / f"cohort-{subjects}", subjects, space="mni", runs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure() -> list[Row]:
    rows = []
    for space in ("native", "mni"):  # loads the templates and the compiled code
        Participant("faces", space=space, resolution=12).run(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for study, space, compare in (
            ("faces", "native", True),
            ("suitcase", "mni", True),
            ("honesty-fast", "mni", False),
            ("honesty-slow", "native", False),
        ):
            began = time.process_time()
            person = Participant(study, space=space)
            data = person.run(1).data
            in_memory = time.process_time() - began
            write_cohort(study, folder / study, 1, space=space, only_runs=[1], t1=False)
            on_disk = time.process_time() - began - in_memory
            theirs = _fmrisim(person, data.mean(axis=3), folder) if compare else None
            job = f"Simulate {study}, {space}, {'×'.join(map(str, data.shape))}"
            note = f"with a new head; {on_disk:.2f} s to .nii.gz"
            rows.append(Row(job, in_memory, "s", "fmrisim", theirs, 2, note))
        one, ten = (_peak_megabytes(folder, subjects) for subjects in (1, 10))
        rows.append(Row("Peak allocation, 10 people", ten, "MB", note=f"{one:.1f} MB for one"))
    return rows


if __name__ == "__main__":
    show(measure())
