import io
import json
import zipfile

import numpy as np
import pytest

from tests import heads
from voxcore import atlas
from voxcore.bids import find_runs
from voxcore.errors import UserError
from voxcore.imaging import rigid_matrix
from voxcore.live.classifier import fit_classifier
from voxcore.live.lessons import Lesson, fit_model, validate
from voxcore.live.model import Model
from voxcore.live.pipeline import Pipeline, Timing
from voxcore.live.space import Grid, Space
from voxcore.live.training import train
from voxcore.live.trials import TrialCutter
from voxcore.patterns import trial_regressors
from voxcore.preset import Preset

GLM, MEAN = Preset(("a", "b"), estimator="glm"), Preset(("a", "b"))


@pytest.fixture(scope="module")
def space():
    return Space.native(heads.head(), heads.AFFINE)


def cut(space, preset, data, rows, events_lag=None, timing=None):
    """Each trial, with events known from the start or sent so many volumes after their onset."""
    pipeline = Pipeline(space, heads.AFFINE, timing or Timing(heads.TR))
    cutter, trials = TrialCutter(pipeline, preset, frozenset()), []
    for index in range(data.shape[3] + (events_lag or 0)):
        known = np.inf if events_lag is None else (index + 1 - events_lag) * heads.TR
        for number, row in enumerate(rows):
            if row["onset"] < known:
                cutter.add_event(number, row)
        if index < data.shape[3]:
            cutter.add_volume(data[..., index])
        trials += cutter.due(known)
    return [*trials, *cutter.due(final=True)], cutter


@pytest.mark.parametrize("preset", [GLM, MEAN])
def test_a_pattern_owes_nothing_to_later_volumes_labels_or_when_events_come(space, preset):
    data, rows = heads.run(1, volumes=130)
    trials, _ = cut(space, preset, data, rows)
    changed = data.copy()
    changed[..., 100:] = heads.run(2, volumes=30)[0]
    unlabelled = [row | {"trial_type": "unknown"} for row in rows]
    others, cutter = cut(space, preset, changed, unlabelled, events_lag=9)
    assert len(others) == len(rows) and not cutter.stale
    for trial, other in zip(trials, others, strict=True):
        assert np.array_equal(trial.pattern, other.pattern) == (trial.last_volume < 100)


def test_events_too_late_for_the_history_are_reported(space):
    assert cut(space, MEAN, *heads.run(1, volumes=150), events_lag=120)[1].stale


def test_slice_times_are_allowed_for(space):
    late = np.where(np.arange(18) < 9, 0.0, 1.95)
    times = (np.arange(64) * 2.0 + late[:, None]).ravel()
    response = trial_regressors(np.array([100.0]), np.array([6.0]), times).reshape(18, 64)
    noise = np.random.default_rng(0).normal(0, 40, (*heads.SHAPE, 64))
    data = heads.head()[..., None] + 90 * response + noise
    rising, depth = Preset(("a", "b"), window=(3, 5)), space.points[:, 2]

    def late_over_early(slice_times):
        (trial,), _ = cut(space, rising, data, [{"onset": 100}], timing=Timing(2.0, slice_times))
        return trial.pattern[depth > 10].mean() / trial.pattern[depth < -10].mean()

    assert late_over_early(None) > 2 and abs(late_over_early(late) - 1) < 0.2


def test_a_jolt_spoils_its_trial_alone(space):
    data, rows = heads.run(1)
    for index in (31, 32):
        data[..., index] = heads.moved(data[..., index], rigid_matrix([2, 0, 0, 0, 0, 0]))
    trials, _ = cut(space, MEAN, data, rows)
    assert [rows[trial.number]["onset"] for trial in trials if trial.spoilt] == [58]


def noise_lesson(seed, shift=0.0, n=120, items=None):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 2
    patterns = rng.normal(size=(n, 400)).astype(np.float32)
    patterns[:, :20] += shift * (labels[:, None] - 0.5)
    items = np.array(items or [""] * n)
    return Lesson(patterns, labels, items, np.zeros(n, bool), np.arange(n) * 4 // n)


def test_noise_gives_chance_and_few_decisions():
    scores = [validate(noise_lesson(seed), 2).summary() for seed in range(12)]
    assert abs(np.mean([score["accuracy"] for score in scores]) - 0.5) < 0.04
    assert np.mean([score["coverage"] for score in scores]) < 0.05


def test_probabilities_are_calibrated_on_new_trials():
    new, confidence, right, decided = noise_lesson(99, 0.5, 2000), [], [], []
    for seed in range(8):
        old = noise_lesson(seed, 0.5)
        fitted = fit_classifier(old.patterns, old.labels, old.groups, 0.8)
        probabilities = fitted.probabilities(new.patterns)
        confidence.append(probabilities.max(axis=1))
        right.append(probabilities.argmax(axis=1) == new.labels)
        decided.append(confidence[-1] >= fitted.threshold)
    assert np.mean(right) > 0.65 and abs(np.mean(confidence) - np.mean(right)) < 0.05
    assert np.array(right)[np.array(decided)].mean() > 0.77


def test_a_question_is_never_decoded_by_a_model_that_saw_it():
    # Each question has its own signature and one answer; nothing marks the answer itself.
    items = [f"q{k % 30}" for k in range(120)]
    lesson = noise_lesson(0, items=items)
    lesson.patterns[:] += 2 * np.random.default_rng(1).normal(size=(30, 400))[np.arange(120) % 30]
    model = fit_model(lesson, GLM, Grid(np.ones((400, 1, 1), bool), np.eye(4)))
    blind = [
        model.classifier_for(q).probabilities(x)
        for q, x in zip(items, lesson.patterns, strict=True)
    ]
    assert (
        np.mean(model.classifier.probabilities(lesson.patterns).argmax(1) == lesson.labels) > 0.95
    )
    assert np.mean(np.argmax(blind, axis=1) == lesson.labels) < 0.7
    assert validate(lesson, 2).summary()["accuracy"] < 0.7


def test_three_classes_and_the_model_file(tmp_path):
    bids = heads.write_runs(tmp_path / "bids", [heads.run(k, classes="abc") for k in range(3)])
    model = train(find_runs(bids), Preset(("a", "B", "c"), estimator="glm"))
    assert model.about["validation"]["accuracy"] > 0.9
    model.save(path := tmp_path / "model")
    loaded = Model.load(path)
    assert (loaded.preset, loaded.participant, loaded.about) == (model.preset, "01", model.about)
    np.testing.assert_array_equal(loaded.classifier.weights, model.classifier.weights)
    np.testing.assert_array_equal(loaded.space.points, model.space.points)
    with pytest.raises(UserError, match="Did you mean 'a'"):
        train(find_runs(bids), Preset(("aa", "b")))

    content = path.read_bytes()
    for damaged in (b"", b"text", content[:-200], content[:5000] + b"x" + content[5001:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="not a voxloop model"):
            Model.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        np.save(text := io.BytesIO(), np.frombuffer(json.dumps({"version": 99}).encode(), "u1"))
        archive.writestr("description.npy", text.getvalue())
    with pytest.raises(UserError, match="Upgrade"):
        Model.load(path)


def test_a_preset_leaves_out_its_regions():
    grid = Grid.standard(("visual", "motor"))
    inside = {
        name: (atlas.region_mask([name], grid.mask.shape, grid.affine) & grid.mask).sum()
        for name in ("Calcarine", "Precentral", "Frontal_Mid")
    }
    assert inside["Calcarine"] == inside["Precentral"] == 0 < inside["Frontal_Mid"]


def test_many_runs_share_folds_and_every_trial_is_tested(monkeypatch):
    monkeypatch.setattr("voxcore.live.classifier._TRIALS_OVER_FOLDS", 360)
    lesson, fit, left_out = noise_lesson(0, 1.5), Lesson.fit, []
    lesson.groups[:] = np.arange(120) // 10

    def noting(self, chosen, *settings):
        left_out.append(sorted(set(self.groups) - set(self.groups[chosen])))
        return fit(self, chosen, *settings)

    monkeypatch.setattr(Lesson, "fit", noting)
    score = validate(lesson, 2).summary()
    assert left_out == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert score["trials"] == 120 and score["accuracy"] > 0.9
