import numpy as np
from nilearn.glm import ARModel
from nilearn.glm.first_level import compute_regressor

from voxcore.patterns import (
    noise_correlation,
    single_trial_weights,
    trial_regressors,
    trial_weights,
)


def test_windows_share_out_the_volumes_that_they_cover():
    weights = trial_weights(np.array([0.0, 1.0, 14]), np.array([0.0, 6.0, 0]), 2.0, 10)
    np.testing.assert_allclose(weights[0, 2:4], 0.5)
    np.testing.assert_allclose(weights[1, 2:6], np.array([1, 2, 2, 1]) / 6)
    np.testing.assert_allclose(weights.sum(axis=1), [1, 1, 0.5])


def test_responses_match_nilearns():
    times = np.arange(0, 60, 0.5)
    for duration in (1.0, 15.0):
        theirs = compute_regressor(([5.0], [duration], [1.0]), "spm", times)[0]
        ours = trial_regressors(np.array([5.0]), np.array([duration]), times)
        np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_single_trial_weights_equal_a_fit_for_each_trial():
    rng = np.random.default_rng(0)
    onsets, durations = np.arange(4.0, 90, 5), np.ones(18)
    signal, confounds = rng.normal(size=(55, 3)), rng.normal(size=(55, 2))
    each = trial_regressors(onsets, durations, np.arange(55) * 2.0 + 1)
    found = single_trial_weights(onsets, durations, 2.0, 55, confounds) @ signal
    for trial, own in enumerate(each.T):
        design = np.column_stack([own, each.sum(axis=1) - own, np.ones(55), confounds])
        theirs = ARModel(design, np.array([noise_correlation(2.0)])).fit(signal).theta[0]
        np.testing.assert_allclose(found[trial], theirs)
