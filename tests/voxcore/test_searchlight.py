import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict, cross_val_score

from voxcore.errors import UserError
from voxcore.learning import cross_validate_ridge, gram_matrix, searchlight, sphere_neighbours
from voxcore.learning.searchlight_logistic import decisions_by_set
from voxcore.learning.small_product import multiply
from voxcore.learning.splits import Splits

MASK = np.random.default_rng(0).random((6, 5, 5)) < 0.85


def patterns(n, classes=2, smooth=0.0):
    rng = np.random.default_rng(1)
    y = rng.permutation(np.arange(n) % classes)
    data = gaussian_filter(rng.normal(size=(n, *MASK.shape)), (0, smooth, smooth, smooth))
    data /= data.std()
    data[:, :2, :2, :2] += y[:, None, None, None]
    return data[:, MASK], y, np.arange(n) % 4


def test_spheres_are_the_voxels_within_the_radius():
    points = np.argwhere(MASK)
    near = np.linalg.norm(points[:, None] - points, axis=2) <= 2
    np.testing.assert_array_equal(sphere_neighbours(MASK, 2).toarray(), near)
    assert sphere_neighbours(np.ones((7, 7, 7)), 3).sum(axis=1).max() == 123


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 3, 16), (7, 40, 37), (10, 5, 7), (11, 1, 17)])
def test_the_tiled_product_at_its_edges(shape, dtype):
    rng = np.random.default_rng(2)
    left, right = rng.random(shape[:2], dtype), rng.random(shape[1:], dtype)
    guarded = np.zeros((shape[0] + 1, shape[2]), dtype)
    multiply(left, right, guarded[:-1])
    np.testing.assert_allclose(guarded[:-1], left @ right, rtol=1e-5)
    assert not guarded[-1].any()


@pytest.mark.parametrize(
    ("n", "classes", "smooth", "balanced"), [(42, 2, 0, False), (90, 2, 1, True), (45, 3, 0, True)]
)
def test_accuracy_is_scikit_learns(n, classes, smooth, balanced):
    X, y, groups = patterns(n, classes, smooth)
    ours = searchlight(X, y, groups, MASK, 2, "logistic", C=2, balanced=balanced)
    model = LogisticRegression(C=2, tol=1e-10, solver="newton-cholesky")
    model.set_params(class_weight="balanced" if balanced else None)
    scoring = "balanced_accuracy" if balanced else "accuracy"
    for centre in (0, 30, 61, 100):
        sphere = X[:, sphere_neighbours(MASK, 2)[[centre]].indices]
        theirs = cross_val_score(
            model, sphere, y, groups=groups, cv=LeaveOneGroupOut(), scoring=scoring
        )
        assert ours[centre] == pytest.approx(theirs.mean())


def test_auc_maps_for_permutations_and_one_way_splits():
    X, y, groups = patterns(60)
    maps = searchlight(X, [y, y[::-1]], groups, MASK, 1, "logistic", measure="auc")
    sphere = X[:, sphere_neighbours(MASK, 1)[[0]].indices]
    model = LogisticRegression(tol=1e-10)
    decision = cross_val_predict(
        model, sphere, y, groups=groups, cv=LeaveOneGroupOut(), method="decision_function"
    )
    assert maps[0, 0] == pytest.approx(roc_auc_score(y, decision))
    assert maps[0, 0] > 0.8
    assert abs(maps[1].mean() - 0.5) < 0.1
    one_way = searchlight(X, y, np.where(groups < 2, -1, 0), MASK, 1, "logistic")
    model.fit(sphere[groups < 2], y[groups < 2])
    assert one_way[0] == pytest.approx(model.score(sphere[groups >= 2], y[groups >= 2]))


@pytest.mark.parametrize("scale", [0, 1e-3, 0.1, 1, 20, 300])
@pytest.mark.parametrize("n", [24, 56])
def test_any_scale_of_data_converges(scale, n):
    X, y, groups = patterns(n)
    X, spheres = X * scale + 1000, sphere_neighbours(MASK, 2)[55:65]
    (ours,) = decisions_by_set(X, Splits.from_folds(y, groups), spheres)
    for row, decision in enumerate(ours):
        exact = cross_validate_ridge(gram_matrix(X[:, spheres[[row]].indices]), y, groups)
        np.testing.assert_allclose(decision[0], exact, atol=2e-3 * abs(exact).max() + 1e-9)


def test_trimmed_training_sets_are_balanced_and_apart_from_their_tests():
    rng = np.random.default_rng(3)
    labels = (rng.random((3, 50)) < 0.3).astype(int)
    splits = Splits.from_folds(labels, np.arange(50) % 5)
    trimmed = splits.trimmed(rng)
    ones = (splits.weights * labels[splits.repeat]).sum(axis=1)
    np.testing.assert_array_equal((trimmed.weights * labels[splits.repeat]).sum(axis=1), ones)
    np.testing.assert_array_equal(trimmed.weights.sum(axis=1), 2 * ones)
    assert not trimmed.weights[trimmed.tested].any()


def test_mistakes_are_named():
    X, y, groups = patterns(20)
    with pytest.raises(UserError, match="Did you mean 'logistic'"):
        searchlight(X, y, groups, MASK, classifier="logistc")
    with pytest.raises(UserError, match="mask voxels"):
        searchlight(X[:, 1:], y, groups, MASK)
    with pytest.raises(UserError, match="radius is in voxels"):
        searchlight(X, y, groups, MASK, radius=12)
    with pytest.raises(UserError, match="two runs"):
        searchlight(X, y, groups * 0, MASK, classifier="logistic")
