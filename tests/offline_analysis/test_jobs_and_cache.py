import os

import numpy as np
import pytest

from offline_analysis.cache import Cache, fingerprint
from offline_analysis.jobs import Workers
from voxcore.errors import UserError


@pytest.mark.parametrize(("jobs", "threads"), [(1, False), (2, False), (2, True)])
def test_results_keep_their_order_and_progress_is_shown(jobs, threads, capsys):
    assert Workers(jobs).map(abs, range(-5, 0), "Work", threads=threads) == [5, 4, 3, 2, 1]
    assert "Work: 5/5" in capsys.readouterr().err


def test_a_dead_local_worker_is_explained():
    with pytest.raises(UserError, match="smaller --jobs"):
        Workers(2).map(os._exit, [1, 1])


def test_fingerprints_follow_content_and_structure(tmp_path):
    path = tmp_path / "events.tsv"
    path.write_bytes(b"a")
    before = fingerprint(path)
    path.write_bytes(b"b")
    values = [before, path, 1, "1", [[1], 2], [1, [2]], np.zeros(4), np.zeros((2, 2)), None]
    assert len({fingerprint(value) for value in values}) == len(values)
    assert fingerprint(path) != before
    assert fingerprint({"a": 1, "b": 2}) == fingerprint({"b": 2, "a": 1})


def test_work_resumes_and_damaged_entries_are_redone(tmp_path):
    cache, calls = Cache(tmp_path), []

    def square(number):
        calls.append(number)
        if calls == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"value": number**2}

    def run(settings):
        return [int(r["value"]) for r in cache.map(Workers(1), "s", square, range(4), settings)]

    with pytest.raises(KeyboardInterrupt):
        run("a")
    assert run("a") == [0, 1, 4, 9]
    assert calls == [0, 1, 2, 2, 3]
    entry = next(tmp_path.rglob("*.npz"))
    entry.write_bytes(entry.read_bytes()[:100])
    assert (run("a"), len(calls)) == ([0, 1, 4, 9], 6)
    assert (run("b"), len(calls)) == ([0, 1, 4, 9], 10)
