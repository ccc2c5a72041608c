import json
import subprocess
import tracemalloc

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from scanner_sim import Participant, write_cohort
from tasks.paradigms import all_paradigms
from tasks.schedule import Options
from voxcore.bids import find_runs, read_participants
from voxloop.cli import main

SHORT = Options(runs=2, trials=4)
SMALL = {"resolution": 10, "options": SHORT}


def contents(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("study", "space"), [*((study, "native") for study in all_paradigms()), ("suitcase", "mni")]
)
def test_cohorts_are_valid_bids(tmp_path, study, space):
    write_cohort(study, tmp_path, 1, space=space, **SMALL)
    result = subprocess.run(["bids-validator-deno", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("space", ["native", "mni"])
def test_files_hold_the_run_that_is_made_in_memory_and_its_truth(tmp_path, space):
    write_cohort("suitcase", tmp_path, 2, space=space, only_runs=[2], **SMALL)
    person = Participant("suitcase", "02", space=space, **SMALL)
    made, (_, run) = person.run(2), find_runs(tmp_path)
    assert run.simulated and run.name == made.name and run.in_mni == (space == "mni")
    assert np.array_equal(run.load()[0], made.data) and np.allclose(run.affine, made.affine)
    assert np.allclose(run.events().onset, made.events.onset)
    assert read_participants(tmp_path).group.tolist() == ["contraband-first", "search-first"]
    if space == "mni":
        assert run.mask_path and len(run.confounds()) == run.n_volumes
    else:
        assert run.t1 and len(run.slice_times) == run.shape[2]

    truth = tmp_path / "sourcedata" / "truth"
    motion = pd.read_csv(run.name.path(truth, "motion.tsv"), sep="\t")
    assert np.allclose(motion.iloc[:, :6], made.motion, atol=1e-6)
    names = json.loads((truth / "sub-02" / "sub-02_patterns.json").read_bytes())["Sources"]
    maps = nib.load(truth / "sub-02" / "sub-02_patterns.nii.gz").dataobj
    knowing = person.scanner.brain.patterns()["knowing"]
    assert knowing.any() and np.array_equal(maps[..., names.index("knowing")], knowing)


def test_the_seed_alone_fixes_every_byte(tmp_path):
    alone, shared, other = (
        contents(write_cohort("faces", tmp_path / str(n), 2, seed, jobs=jobs, **SMALL))
        for n, (seed, jobs) in enumerate([(1, 1), (1, 2), (2, 1)])
    )
    assert alone == shared
    assert all(alone[path] != other[path] for path in alone if path.suffix == ".gz")


def test_memory_grows_with_neither_people_nor_runs(tmp_path):
    def peak(name, people, runs):
        tracemalloc.start()
        options = Options(runs=runs, trials=4)
        write_cohort("faces", tmp_path / name, people, space="mni", resolution=6, options=options)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak("warm", 1, 1)
    assert peak("many", 6, 3) < 1.1 * peak("one", 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["face"], "Did you mean 'faces'"),
        (["faces", "--subjects", "0"], "--subjects is 0"),
        (["faces", "--effect", "nan"], "--effect is nan"),
        (["faces", "--resolution", "0"], "--resolution is 0"),
        (["faces", "--only-runs", "11"], "no run 11"),
        (["faces", "--trials", "3"], "must be even"),
        (["honesty-slow", "--subjects", "9999", "--resolution", "1.5"], "GB free"),
    ],
)
def test_bad_requests_are_explained_and_write_nothing(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["simulate", arguments[0], str(tmp_path / "out"), *arguments[1:]])
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "participants.tsv").write_bytes(b"real data")
    with pytest.raises(SystemExit, match="not empty"):
        main(["simulate", "faces", str(tmp_path)])
    assert list(contents(tmp_path).values()) == [b"real data"]
