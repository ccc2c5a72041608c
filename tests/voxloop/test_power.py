import pytest

from offline_analysis.jobs import Workers
from voxcore.errors import UserError
from voxloop import power as planning

SMALL = {"resolution": 14, "permutations": 39, "workers": Workers(1, quiet=True)}


def test_power_rises_from_the_error_rate_and_finished_cohorts_are_kept(tmp_path, monkeypatch):
    table = planning.power("arithmetic", tmp_path, [0, 8], [1, 2], [2], 5, **SMALL)
    null, strong = (table[table["effect"] == effect] for effect in (0, 8))
    assert (null["power"] <= 0.4).all() and strong["power"].iloc[-1] == 1
    assert strong["ci_low"].iloc[-1] == pytest.approx(5 / (5 + 1.96**2), abs=1e-3)
    assert all((tmp_path / name).exists() for name in ("power.tsv", "power.png", "report.html"))
    assert not list(tmp_path.rglob("*.nii.gz"))
    monkeypatch.delattr(planning, "write_cohort")
    assert planning.power("arithmetic", tmp_path, [0, 8], [1, 2], [2], 5, **SMALL).equals(table)


def test_a_study_is_tested_by_its_own_headline(tmp_path):
    table = planning.power("honesty-slow", tmp_path, [8], [2], [2], 1, **SMALL)
    assert list(table["power"]) == [1]


def test_a_design_too_small_to_analyse_says_why(tmp_path):
    with pytest.raises(UserError, match="No cohort of this size"):
        planning.power("faces", tmp_path, [1], [1], [1], 1, **SMALL)
