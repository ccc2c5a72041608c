"""The same answer however the work is shared out, interrupted or resumed."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import distributed
import numpy as np
import pandas as pd
import pytest

from offline_analysis.decoding import decode
from offline_analysis.jobs import Workers
from tests.offline_analysis.synthetic import write_dataset
from voxcore.errors import UserError

OPTIONS = {"classes": ["a", "b"], "realign": False, "permutations": 2000, "searchlight": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("bids"), effect=0.3)


@pytest.fixture(scope="module")
def alone(root):
    return decode(root, workers=Workers(1), **OPTIONS)


def assert_same(result, expected):
    assert result.summary == expected.summary
    np.testing.assert_array_equal(result.null["accuracy"], expected.null["accuracy"])
    # A kernel just compiled and one from numba's cache can differ in the last bit.
    pd.testing.assert_frame_equal(result.null, expected.null, rtol=1e-12, atol=0)
    tests = [each.decoded[0].searchlight.test for each in (result, expected)]
    np.testing.assert_array_equal(tests[0].p_voxel, tests[1].p_voxel)


def test_more_cores(root, alone):
    assert_same(decode(root, workers=Workers(3), **OPTIONS), alone)


def test_a_dask_cluster_that_loses_a_worker(root, alone):
    class Stall(distributed.WorkerPlugin):
        """Freezes its worker as that starts a job, after finishing five."""

        started = 0

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing"
            if self.started > 5:
                stalled.touch()
                time.sleep(600)

    stalled = root / "stalled"
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        distributed.LocalCluster(n_workers=0, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny"]
        command += ["--nthreads", "1", "--no-dashboard", "--host", "127.0.0.1"]
        processes = [subprocess.Popen(command)]
        try:
            client.wait_for_workers(1)
            client.run(lambda dask_worker: dask_worker.plugins.update(stall=Stall()))
            running = pool.submit(decode, root, workers=Workers(scheduler=address), **OPTIONS)
            processes.append(subprocess.Popen(command))
            while not (stalled.exists() or running.done()):
                time.sleep(0.02)
            assert not running.done()
            processes[0].kill()
            assert_same(running.result(), alone)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def test_a_scheduler_that_is_not_there(address, monkeypatch):
    monkeypatch.setattr("offline_analysis.jobs._CONNECT_SECONDS", 0.2)
    with pytest.raises(UserError, match="No Dask scheduler answers"):
        Workers(scheduler=address).map(abs, [1])


def test_resuming_after_a_kill(root, alone, tmp_path):
    command = [sys.executable, "-m", "voxloop", "decode", root, tmp_path, "--classes", "a", "b"]
    command += ["--no-realign", "--permutations", "2000", "--searchlight", "--jobs", "1"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(tmp_path.glob("work/scores/*.npz")):
            time.sleep(0.01)
        process.kill()
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/*/*.npz")}
    assert len(kept) >= 5
    assert_same(decode(root, tmp_path, workers=Workers(1), **OPTIONS), alone)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
