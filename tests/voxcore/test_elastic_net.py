import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from benchmarks.glmnet_peer import (
    brain_like,
    glmnet_paths,
    load_glmnet,
    objective,
    run_r,
    standardised_coefs,
    violation,
)
from voxcore.errors import UserError
from voxcore.learning import ElasticNetLogistic, elastic_net_path
from voxcore.learning.elastic_net_cv import cross_validate, tune_and_test

ALPHAS = [0, 0.05, 0.5, 0.95, 1]


def problem(kind):
    rng = np.random.default_rng(3)
    X, y = brain_like(shape=(10, 10, 8))
    if kind == "correlated":
        X = 0.1 * X + rng.standard_normal((40, 3)) @ rng.standard_normal((3, 800))
    elif kind == "constant":
        X[:, ::3] = 0.1
    elif kind == "duplicated":
        X = np.hstack([X, X[:, :400], -3 * X[:, :200]])
    elif kind == "separable":
        X[:, 7] = 10 * y + 0.01 * X[:, 7]
    elif kind == "unbalanced":
        X, y = 1e4 + X * np.geomspace(0.01, 100, 800), (np.arange(40) < 9) * 1.0
    elif kind == "many samples":
        X, y = brain_like(people=70, shape=(8, 8, 6))
    elif kind == "nearly square":
        X, y = brain_like(people=100, shape=(6, 6, 5))
    elif kind.startswith("tall"):
        X = rng.standard_normal((150, 12)) + rng.standard_normal((150, 1))
        noise = 0 if "separable" in kind else rng.logistic(size=150)
        y = (X[:, 0] - X[:, 1] + noise > 0) * 1.0
    return X, y


KINDS = ["smooth", "correlated", "constant", "duplicated", "separable", "unbalanced"]
KINDS += ["many samples", "nearly square", "tall", "tall separable"]
CASES = [(kind, alpha) for kind in KINDS for alpha in ALPHAS]


@pytest.fixture(scope="module")
def glmnet():
    paths = glmnet_paths([(*problem(kind), alpha) for kind, alpha in CASES])
    return {case: path for case, (path, _) in zip(CASES, paths, strict=True)}


@pytest.mark.parametrize(("kind", "alpha"), CASES)
def test_paths_are_optimal_and_at_least_as_good_as_glmnets(glmnet, kind, alpha):
    X, y = problem(kind)
    ours, theirs = elastic_net_path(X, y, alpha), glmnet[kind, alpha]
    shared = min(len(ours.lambdas), len(theirs.lambdas))
    assert abs(len(ours.lambdas) - len(theirs.lambdas)) <= 3
    np.testing.assert_allclose(ours.lambdas[:shared], theirs.lambdas[:shared], rtol=1e-5)
    assert violation(X, y, ours, alpha).max() < 2e-3
    excess = objective(X, y, ours, alpha)[:shared] - objective(X, y, theirs, alpha)[:shared]
    assert excess.max() < 1e-7


def test_coefficients_are_closer_to_a_tight_glmnet_than_its_default_is(glmnet):
    X, y = problem("smooth")
    tight = glmnet_paths([(X, y, alpha) for alpha in ALPHAS], thresh=1e-14)
    for alpha, (exact, _) in zip(ALPHAS, tight, strict=True):
        ours, default = (
            # glmnet's first ridge model is the one for an infinite penalty.
            np.abs(standardised_coefs(X, path) - standardised_coefs(X, exact))[1:].max()
            for path in (elastic_net_path(X, y, alpha), glmnet["smooth", alpha])
        )
        assert ours < min(default, 1e-3)


@given(
    st.integers(2, 50), st.integers(1, 300), st.sampled_from([*ALPHAS, 0.3, 0.99, 0.999]),
    st.integers(1, 60), st.integers(0, 999),
)  # fmt: skip
def test_any_shape_and_any_spacing_of_penalties(n, p, alpha, count, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, (n, p)) + rng.standard_normal((n, 1))
    y = rng.permutation(np.arange(n) < rng.integers(1, n)) * 1.0
    path = elastic_net_path(X, y, alpha, lambdas=10 ** rng.uniform(-3, 0.5, count))
    assert violation(X, y, path, alpha).max() < 1e-2


def test_two_samples_make_every_voxel_a_duplicate():
    X = np.random.default_rng(0).standard_normal((2, 20_000))
    for alpha in (0.1, 0.5, 0.9):
        assert violation(X, np.arange(2), elastic_net_path(X, [0, 1], alpha), alpha).max() < 0.05


def test_a_tiny_penalty_on_duplicated_voxels_is_still_solved():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.standard_normal((12, 3)), 5), np.arange(12) % 2
    path = elastic_net_path(X, y, 0.95, lambdas=[0.01, 1e-3, 1e-4])
    assert violation(X, y, path, 0.95).max() < 1e-2


def test_screening_loses_no_voxel_at_full_size():
    X, y = brain_like()
    for alpha in (0.05, 0.5, 0.95, 1):
        assert violation(X, y, elastic_net_path(X, y, alpha), alpha).max() < 1e-3


def test_labels_layouts_and_types_give_the_same_path():
    X, y = problem("smooth")
    X = np.round(X * 100)
    expected = elastic_net_path(X, y).decision_function(X)
    names = np.where(y, "reckless", "knowing")
    for same in (np.asfortranarray(X), X.astype(np.int16), X.astype(np.float32), X.tolist()):
        path = elastic_net_path(same, names)
        np.testing.assert_allclose(path.decision_function(X), expected, atol=1e-3)
    assert list(path.classes) == ["knowing", "reckless"]


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_constant_data_gives_the_base_rate(alpha):
    path = elastic_net_path(np.ones((8, 20)), [0, 0, 0, 0, 0, 0, 1, 1], alpha)
    np.testing.assert_allclose(path.decision_function(np.ones((1, 20))), np.log(1 / 3), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.full((4, 9), np.nan)}, "Column 0 of X holds NaN"),
        ({"X": np.where(np.eye(4, 9, 5), np.inf, 1)}, "Column 5 of X"),
        ({"y": [0, 1, 0]}, r"\(4, 9\) and \(3,\)"),
        ({"y": [1, 1, 1, 1]}, "two classes"),
        ({"y": [0, np.nan, 0, np.nan]}, "y holds NaN"),
        ({"l1_ratio": 50}, "l1_ratio"),
        ({"lambdas": [0.1, 0]}, "positive"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(UserError, match=message):
        elastic_net_path(**{"X": np.eye(4, 9), "y": [0, 1, 0, 1]} | change)


def test_cross_validation_equals_cv_glmnet():
    X, y = problem("smooth")
    folds = np.random.default_rng(0).permutation(40) % 5
    deviance, best = run_r(
        load_glmnet(1e-11) + """
        lambda <- glmnet(X, y, family = "binomial", alpha = 0.5)$lambda
        cv <- cv.glmnet(X, y, family = "binomial", alpha = 0.5, foldid = folds, lambda = lambda)
        emit(cv$cvm); emit(cv$lambda.min)""",
        X=X, y=y, folds=folds + 1,
    )  # fmt: skip
    ours = cross_validate(X, np.stack([1 - y, y]), folds, [0.9, 0.5])
    np.testing.assert_allclose(ours.deviance[1, 1], deviance, atol=1e-3)
    assert ours.lambdas[1, 1, ours.deviance[1, 1].argmin()] == pytest.approx(best[0], rel=0.05)


def test_test_rows_leave_no_trace_in_the_model():
    X, y = problem("smooth")
    train, test, inner = np.arange(32), np.arange(32, 40), np.arange(32) // 2 % 4
    odds, _ = tune_and_test(X, y[None], train, test, inner, [0.1, 0.9])
    X[33:], y[32:] = 100 * X[33:], 1 - y[32:]
    again, _ = tune_and_test(X, y[None], train, test, inner, [0.1, 0.9])
    assert again[0, 0] == odds[0, 0] != 0


def test_the_estimator_fits_scikit_learns_model():
    X, y = problem("tall")
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    theirs = LogisticRegression(C=1 / (150 * 0.02), l1_ratio=0.5, solver="saga", tol=1e-9)
    theirs.set_params(max_iter=5000, random_state=0).fit(X, y)
    ours = ElasticNetLogistic(0.02, 0.5).fit(X, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@parametrize_with_checks([ElasticNetLogistic()])
def test_estimator_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    check(estimator)


def test_ridge_is_exact_at_penalties_far_apart():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 100)), np.arange(30) % 3 == 0
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    path = elastic_net_path(X, y, 0, lambdas=[1e4, 1, 1e-3])
    for penalty, odds in zip(path.lambdas, path.decision_function(X).T, strict=True):
        theirs = LogisticRegression(C=1 / (30 * penalty), tol=1e-12, solver="newton-cholesky")
        np.testing.assert_allclose(odds, theirs.fit(X, y).decision_function(X), atol=1e-3)
