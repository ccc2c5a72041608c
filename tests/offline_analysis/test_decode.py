import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_curve
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from offline_analysis import decoding
from offline_analysis.cache import Cache
from offline_analysis.decoding.classify import Model, Problem, candidate_models, model_maps, score
from offline_analysis.decoding.folds import GAP, make_folds, relabel
from offline_analysis.jobs import Workers
from scanner_sim import write_cohort
from tests.offline_analysis.synthetic import AFFINE, PLANTED, null_results, write_dataset
from voxcore import atlas
from voxcore.imaging.motion import MOTION_COLUMNS
from voxcore.learning import NaiveBayes, RidgeLogistic
from voxloop.cli import main

WORKERS = Workers(1, quiet=True)
HAXBY = ["face", "house", "cat", "shoe", "bottle", "chair", "scissors", "scrambledpix"]


def decode(root, out=None, **options):
    options = {"classes": ["a", "b"], "realign": False, "permutations": 99} | options
    return decoding.decode(root, out, workers=WORKERS, **options)


def trial_table(labels, runs):
    return pd.DataFrame(
        {"label": labels, "run": [f"run-{run}" for run in runs], "subject": "sub-1"}
    ).assign(onset=10.0 * np.arange(len(runs)), duration=2.0, trains=True, tests=True)


class ByResponseSize(TransformerMixin, BaseEstimator):
    def fit(self, X, y):
        power = (X**2).mean(axis=0)
        self.scale_ = power / np.sqrt((power**2).mean())
        return self

    def transform(self, X):
        return X * self.scale_


def test_haxby_from_the_command_line(data, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["decode", str(data / "haxby_slice"), str(tmp_path), "--classes", "face", "house"])
    results = json.loads((tmp_path / "results.json").read_text("utf-8"))
    assert (results["accuracy"], results["n_trials"], results["p_value"]) == (1, 24, 1 / 1001)
    assert all((tmp_path / name).is_file() for name in results["files"])
    assert nib.load(tmp_path / "maps/sub-1_pattern.nii.gz").shape == (40, 20, 1)
    assert "24 of 24" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "shuffled within each run" in page and str(data) not in page


def test_haxby_eight_classes_beat_a_linear_svm(data):
    root = data / "haxby_slice"
    mask = root / "sourcedata/mask.nii.gz"
    result = decode(root, classes=HAXBY, window=(0, 22.5), mask=mask, permutations=0)
    assert result.accuracy >= 0.729 and result.n_trials == 96


def test_pydecnef_with_default_settings(data):
    result = decode(data / "pydecnef", classes=["living", "non_living"], realign=True)
    assert result.n_trials == 42 and result.summary["n_correct"] >= 40


@pytest.mark.parametrize(("n_classes", "voxels"), [(2, 0), (3, 0), (2, 10), (3, 10)])
def test_every_labelling_equals_scikit_learn(n_classes, voxels):
    rng = np.random.default_rng(0)
    labels, runs = np.arange(48) % n_classes, np.arange(48) // 12
    X = rng.normal(size=(48, 40)) + 0.4 * rng.normal(size=(n_classes, 40))[labels]
    trials = trial_table(labels, runs)
    folds = make_folds(trials, tuple("abc"[:n_classes]), "run")
    labellings, _ = relabel(trials, folds, 3, rng)
    problem = Problem(X, labellings, folds, [Model(0.5, voxels)])
    (scores,) = score([problem], WORKERS, Cache(None), "")
    oracle = make_pipeline(
        ByResponseSize(),
        SelectKBest(k=voxels or "all"),
        LogisticRegression(C=0.5, class_weight="balanced", tol=1e-9),
    )
    for index, y in enumerate(labellings):
        expected = cross_val_predict(
            oracle, X, y, groups=runs, cv=LeaveOneGroupOut(), method="predict_proba"
        )
        assert scores.accuracy[index] == pytest.approx(
            balanced_accuracy_score(y, expected.argmax(1))
        )
        if index == 0:
            np.testing.assert_allclose(scores.probability, expected, atol=1e-3)


@pytest.mark.parametrize(("voxels", "separation"), [(5, 4), (3000, 7), (3000, 14)])
def test_a_rare_class_is_not_swamped(voxels, separation):
    rng = np.random.default_rng(0)
    labels = (np.arange(200) % 5 == 0).astype(int)
    X = rng.normal(size=(200, voxels)) + separation / np.sqrt(voxels) * labels[:, None]
    folds = make_folds(trial_table(labels, np.arange(200) // 40), ("a", "b"), "run")
    (scores,) = score([Problem(X, labels[None], folds, [Model()])], WORKERS, Cache(None), "")
    false, true, _ = roc_curve(labels, scores.probability[:, 1])
    best_possible = (true + 1 - false).max() / 2
    assert best_possible > 0.85 and scores.accuracy[0] > best_possible - 0.04


@pytest.mark.parametrize("classifier", [RidgeLogistic, NaiveBayes])
def test_our_classifiers_pass_scikit_learns_checks(classifier):
    assert len(check_estimator(classifier(), on_skip=None)) > 40


def test_tuning_sees_only_the_training_runs():
    rng = np.random.default_rng(1)
    labels, runs = np.resize([0, 1], 80), np.arange(80) // 20
    X = rng.normal(size=(80, 300))
    X[:, :3] += 1.2 * labels[:, None]
    folds = make_folds(trial_table(labels, runs), ("a", "b"), "run")
    models = candidate_models(decoding.Settings(("a", "b"), voxels=(300, 3), weighting=False), 300)
    (scores,) = score([Problem(X, labels[None], folds, models)], WORKERS, Cache(None), "")
    pipeline = make_pipeline(SelectKBest(), LogisticRegression(tol=1e-9))
    search = GridSearchCV(pipeline, {"selectkbest__k": [300, 3]}, cv=LeaveOneGroupOut())
    for train, test in zip(folds.train, folds.test, strict=True):
        expected = search.fit(X[train], labels[train], groups=runs[train]).predict_proba(X[test])
        np.testing.assert_allclose(scores.probability[test], expected, atol=1e-3)


def test_the_pattern_ignores_a_voxel_that_only_cancels_noise():
    rng = np.random.default_rng(0)
    labels, noise = np.resize([0, 1], 400), rng.normal(size=400)
    X = np.column_stack([labels + noise, noise]) + 0.05 * rng.normal(size=(400, 2))
    weights, pattern = model_maps(X, labels, Model(C=100))
    assert weights[0, 1] < -0.8 * weights[0, 0]
    assert pattern[0, 0] > 5 * abs(pattern[0, 1])


@pytest.mark.parametrize("order", ["random", "threes"])
def test_null_data_keeps_the_error_rate(tmp_path, order):
    results = null_results(tmp_path, 300, {"order": order}, {})
    assert 0.02 <= (results["p_value"] < 0.05).mean() <= 0.08


def test_streaks_survive_relabelling():
    trials = trial_table(np.resize(np.repeat([0, 1], 6), 48), np.arange(48) // 12)
    folds = make_folds(trials, ("a", "b"), "run")
    labellings, how = relabel(trials, folds, 50, np.random.default_rng(0))
    assert "rotated" in how and len(np.unique(labellings, axis=0)) > 45
    assert (np.diff(labellings.reshape(-1, 12)) != 0).sum(axis=1).max() == 2


def test_runs_of_one_class_exchange_labels_whole():
    trials = trial_table(np.arange(48) // 6 % 2, np.arange(48) // 6)
    folds = make_folds(trials, ("a", "b"), "run")
    labellings, _ = relabel(trials, folds, 50, np.random.default_rng(0))
    assert not np.ptp(labellings.reshape(-1, 6), axis=1).any()
    assert len(np.unique(labellings, axis=0)) > 20


def test_a_repeated_item_is_never_on_both_sides_and_keeps_one_label():
    items = np.concatenate([np.arange(8), np.arange(16), np.arange(8, 16)])
    trials = trial_table(items % 2, np.arange(32) // 8).assign(item=items)
    folds = make_folds(trials, ("a", "b"), "run")
    assert not any(
        set(items[a]) & set(items[b]) for a, b in zip(folds.train, folds.test, strict=True)
    )
    labellings, _ = relabel(trials, folds, 20, np.random.default_rng(0))
    np.testing.assert_array_equal(labellings[:, :8], labellings[:, 8:16])


def test_stretches_keep_their_distance():
    trials = trial_table(np.resize([0, 1], 50), np.zeros(50, int))
    folds, onsets = make_folds(trials, ("a", "b"), "stretch"), trials["onset"].to_numpy()
    assert (folds.test.sum(axis=0) == 1).all()
    for train, test in zip(folds.train, folds.test, strict=True):
        assert np.abs(onsets[train][:, None] - onsets[test]).min() >= GAP


def test_trials_among_other_events_get_a_glm(tmp_path):
    write_dataset(tmp_path, effect=4, trials=30, spacing=4, duration=1, classes="abc")
    assert decode(tmp_path, classes=list("abc")).settings.estimator == "mean"
    result = decode(tmp_path)
    assert result.settings.estimator == "glm" and result.p_value == 0.01


@pytest.mark.parametrize("transfers", [True, False])
def test_training_on_one_condition_and_testing_on_another(tmp_path, transfers):
    write_dataset(tmp_path, effect=2, trials=24, transfers=transfers)
    result = decode(tmp_path, train="context=x", test="context=y", searchlight=True)
    at_the_site = result.decoded[0].searchlight.accuracy.reshape(6, 6, 6)[1, 1, 1]
    assert result.n_trials == 48 and (result.folds["n_train"] == 36).all()
    for accuracy in (result.accuracy, at_the_site):
        assert accuracy > 0.8 if transfers else accuracy < 0.2


def test_testing_on_other_classes_and_other_runs(tmp_path):
    write_dataset(tmp_path, effect=4)
    swapped = tmp_path / "sub-01/func/sub-01_task-x_run-04_events.tsv"
    text = swapped.read_text("utf-8").replace("\ta\t", "\tc\t").replace("\tb\t", "\td\t")
    swapped.write_text(text, "utf-8")
    assert decode(tmp_path, test_classes=["c", "d"]).accuracy > 0.9
    assert decode(tmp_path, train="run=1,2", test="run=3").folds["n_train"].tolist() == [24]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    root = tmp_path_factory.mktemp("group")
    return write_dataset(root, effect=1, people=4, runs=3, shape=(9, 9, 6), mni=True)


def test_across_people(group):
    result = decode(group, leave_out="subject", smooth=4)
    assert result.folds["left_out"].tolist() == ["sub-01", "sub-02", "sub-03", "sub-04"]
    assert result.p_value == 0.01 and result.summary["ci_low"] > 0.5


def test_searchlight_regions_and_stale_maps(group, tmp_path):
    labels = np.zeros((9, 9, 6), np.int16)
    labels[PLANTED], labels[6:, 6:] = 1, 7
    nib.Nifti1Image(labels, AFFINE).to_filename(tmp_path / "atlas.nii.gz")
    (tmp_path / "atlas.tsv").write_text("index\tname\n1\tplanted $\\x$\n", "utf-8")
    out = tmp_path / "out"

    decode(group, out, searchlight=True)
    significant = nib.load(out / "maps/group_searchlight_logp-cluster.nii.gz").get_fdata() > 1.3
    assert significant[PLANTED].all() and not significant[6:, 6:].any()
    assert pd.read_csv(out / "clusters.tsv", sep="\t")["region"].notna().all()
    assert "Simulated data" in (out / "report.html").read_text("utf-8")

    regions = decode(group, out, atlas=tmp_path / "atlas.nii.gz").regions.set_index("region")
    assert regions["p_corrected"].iloc[0] < 0.05 < regions["p_corrected"]["region 7"]
    assert not list(out.glob("maps/*searchlight*")) and not (out / "clusters.tsv").exists()


def test_our_own_tasks_leave_out_the_regions_that_give_the_answer_away(tmp_path):
    write_cohort("suitcase", tmp_path, subjects=1, space="mni", runs=2, resolution=12)
    options = {"classes": ["knowing", "reckless"], "permutations": 0}
    guarded, whole = decode(tmp_path, **options), decode(tmp_path, exclude="none", **options)
    run = whole.decoded[0].run
    visual = atlas.region_mask("visual", run.shape[:3], run.affine)
    assert whole.decoded[0].mask[visual].any() and not guarded.decoded[0].mask[visual].any()


def test_named_regions(group):
    result = decode(group, regions=["Putamen", "Insula_R", "Vermis"], subjects=["01"])
    assert result.regions["region"].tolist() == ["Putamen", "Insula_R"]
    assert result.notes.exclusions[0][0] == "sub-01: Vermis"


def test_one_persons_searchlight_is_corrected_by_default(group):
    found = decode(group, searchlight=True, subjects=["02"]).decoded[0].searchlight
    significant = (found.test.significant() > 0).reshape(9, 9, 6)
    assert significant[1, 1, 1] and not significant[6:, 6:].any()


def test_motion_that_follows_the_blocks_is_reported_and_regressed_out(tmp_path):
    write_dataset(tmp_path, mni=True, duration=10)
    rng = np.random.default_rng(0)
    for path in tmp_path.rglob("*_events.tsv"):
        motion = rng.normal(size=(82, 6))
        for onset in pd.read_csv(path, sep="\t").query("trial_type == 'a'")["onset"]:
            motion[int(onset / 2) + 2 : int(onset / 2) + 4, 0] += 4
        table = pd.DataFrame(motion, columns=MOTION_COLUMNS)
        name = path.name.replace("events", "desc-confounds_timeseries")
        table.to_csv(path.with_name(name), sep="\t", index=False)
    assert decode(tmp_path, permutations=0).settings.confounds == ()
    result = decode(tmp_path)
    assert "Head motion alone" in result.notes.warnings[0]
    assert result.settings.confounds == MOTION_COLUMNS
