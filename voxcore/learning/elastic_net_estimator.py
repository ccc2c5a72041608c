"""Elastic-net logistic regression as a scikit-learn estimator."""

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from voxcore.errors import UserError
from voxcore.learning.elastic_net import elastic_net_path


class ElasticNetLogistic(ClassifierMixin, BaseEstimator):
    """One point of `elastic_net_path`, for two classes: `penalty` is glmnet's λ, `l1_ratio` its α.

    Columns are standardised inside. Fitting sets `classes_`, and `coef_` and `intercept_` on the
    scale of X.
    """

    def __init__(self, penalty: float = 0.05, l1_ratio: float = 0.5) -> None:
        self.penalty = penalty
        self.l1_ratio = l1_ratio

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: np.ndarray, y: np.ndarray) -> "ElasticNetLogistic":
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        if type_of_target(y) != "binary":
            raise UserError("Only binary classification is supported. Try RidgeLogistic.")
        if not self.penalty > 0:
            raise UserError(f"penalty must be above 0, not {self.penalty}.")
        # Walking down from a large penalty is faster than starting at a small one.
        lambdas = self.penalty * np.logspace(2, 0, 20)
        path = elastic_net_path(X, y, self.l1_ratio, lambdas=lambdas)
        self.coef_ = sparse.csr_array(path.coefs[-1:]).toarray()
        self.classes_, self.intercept_ = path.classes, path.intercepts[-1:]
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_[0] + self.intercept_

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: np.ndarray) -> np.ndarray:
        second = self.decision_function(X) > 0
        return self.classes_[second.astype(int)]
