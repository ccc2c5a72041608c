"""Ridge logistic regression as a scikit-learn estimator."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from voxcore.learning.ridge import probabilities, ridge_weights


class RidgeLogistic(ClassifierMixin, BaseEstimator):
    """The model of `LogisticRegression(C=C)`, solved fast when features outnumber samples.

    `balanced` is its class_weight="balanced". Fitting sets `classes_`, `coef_` and `intercept_`.
    """

    def __init__(self, C: float = 1.0, balanced: bool = False) -> None:
        self.C = C
        self.balanced = balanced

    def fit(self, X: np.ndarray, y: np.ndarray) -> "RidgeLogistic":
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32], ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.coef_, self.intercept_ = ridge_weights(X, labels, self.C, self.balanced)
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        check_is_fitted(self)
        decision = validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_
        return decision[:, 0] if len(self.classes_) == 2 else decision

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return probabilities(self.decision_function(X), len(self.classes_))

    def predict(self, X: np.ndarray) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
