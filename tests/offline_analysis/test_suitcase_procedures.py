import numpy as np
import pytest
from scipy import stats

from benchmarks.glmnet_peer import load_glmnet, run_r
from offline_analysis.cache import Cache
from offline_analysis.jobs import Workers
from offline_analysis.studies.suitcase.options import SuitcaseOptions
from offline_analysis.studies.suitcase.procedures import Scores, Validator


def validator(cache=None, jobs=1, **options):
    options = {"permutations": 19, "repeats": 2, "outer_repeats": 1, "l1_steps": 2} | options
    return Validator(SuitcaseOptions(**options), Workers(jobs, quiet=True), Cache(cache))


def maps(seed, effect=0.0, people=20, voxels=150):
    """Noise with differences between people. Voxels 0-4 fall in class 1, and 5-9 rise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((people, 2, voxels)) + rng.standard_normal((people, 1, voxels))
    X[:, 1, :10] += effect * np.repeat([-1, 1], 5)
    return X.reshape(2 * people, voxels).astype(np.float32)


def test_on_noise_only_the_unbiased_procedure_is_at_chance_with_uniform_p():
    unbiased = [validator(seed=k).unbiased(maps(k)) for k in range(40)]
    published = [validator(seed=k, permutations=0).published(maps(k)) for k in range(12)]
    assert np.mean([own.value("auc") for own in unbiased]) == pytest.approx(0.5, abs=0.03)
    assert np.mean([own.value("auc") for own in published]) < 0.45
    p = np.array([own.p_value("auc") for own in unbiased])
    assert np.sum(p <= 0.05) <= 6
    assert stats.kstest(p - 0.025, "uniform").pvalue > 0.01


def test_a_planted_effect_is_found_with_its_sign():
    X = maps(0, effect=1.6)
    for scores in (validator().unbiased(X), validator(l1_steps=1).published(X)):
        assert scores.value("auc") > 0.85
        assert scores.p_value("auc") == (0.05 if scores.counts_itself else 0)
    survival = validator().unbiased(X).survival
    assert survival[:5].mean() < -0.6 and survival[5:10].mean() > 0.6
    assert np.abs(survival[10:]).mean() < 0.3


def test_the_published_scores_are_those_of_cv_glmnet_on_the_same_folds():
    X = maps(1, effect=0.9)
    ours = validator(permutations=0, l1_steps=4).published(X)
    (theirs,) = run_r(
        load_glmnet(1e-11) + """
        y <- rep(0:1, 20); lambda <- glmnet(X, y, family = "binomial", alpha = alpha)$lambda
        cv <- cv.glmnet(X, y, family = "binomial", alpha = alpha, foldid = folds, lambda = lambda,
                        keep = TRUE)
        emit(cv$fit.preval[, which.min(cv$cvm)])""",
        X=X, folds=ours.folds[0] + 1, alpha=np.array([ours.l1_ratio]),
    )  # fmt: skip
    assert np.ptp(theirs) > 1
    np.testing.assert_allclose(ours.odds[0, 0], theirs, atol=0.02)


@pytest.mark.parametrize("outer_folds", [2, 5, 10])
def test_stricter_validations_keep_people_whole(outer_folds):
    X, runner = maps(2, effect=2, people=10), validator(permutations=3)
    for scores in (runner.unbiased(X, outer_folds), runner.published_double(X, outer_folds)):
        assert (scores.folds[:, ::2] == scores.folds[:, 1::2]).all()
        assert len(np.unique(scores.folds)) == outer_folds
        assert scores.value("auc") > 0.7
    swaps = runner.unbiased(X, outer_folds).labels
    assert (swaps[:, ::2] != swaps[:, 1::2]).all() and (swaps[1:] != swaps[0]).any()


def test_groups_differ_only_when_their_effects_do():
    runner, strong = validator(), maps(3, effect=2, people=12)
    weak, also_strong = maps(4, people=12), maps(5, effect=2, people=12)
    difference, p = runner.difference(strong, weak)
    areas = [runner.unpermuted().unbiased(X).value("auc") for X in (strong, weak)]
    assert difference == pytest.approx(areas[0] - areas[1])
    assert p == 0.05
    assert runner.difference(strong, also_strong)[1] > 0.1


def test_a_fold_with_one_class_has_no_auc_but_still_an_accuracy():
    odds = np.array([[[-1.0, 1.0, 2.0, -2.0]]])
    scores = Scores(np.array([[0, 1, 1, 1]]), np.array([[0, 0, 1, 1]]), odds)
    assert (scores.value("auc"), scores.value("accuracy")) == (1, 0.75)
    assert scores.p_value("auc") is None


def test_saved_work_is_reused_only_for_the_same_data(tmp_path):
    first = validator(tmp_path, permutations=2).unbiased(maps(6, 1))
    saved = sorted(tmp_path.rglob("*.npz"))
    assert (validator(tmp_path, permutations=2).unbiased(maps(6, 1)).odds == first.odds).all()
    assert saved == sorted(tmp_path.rglob("*.npz")) != []
    assert (validator(tmp_path, permutations=2).unbiased(maps(7, 1)).odds != first.odds).any()
