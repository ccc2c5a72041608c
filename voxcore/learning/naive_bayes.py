"""The searchlight's naive Bayes model as a scikit-learn estimator."""

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.validation import check_is_fitted, validate_data


class NaiveBayes(ClassifierMixin, BaseEstimator):
    """`GaussianNB` with equal priors. With `pooled`, all classes share each feature's variance."""

    def __init__(self, pooled: bool = False) -> None:
        self.pooled = pooled

    def fit(self, X: np.ndarray, y: np.ndarray) -> "NaiveBayes":
        X, y = validate_data(self, X, y, dtype=np.float64)
        model = GaussianNB().fit(X, y)
        if self.pooled:
            model.var_[:] = model.class_prior_ @ model.var_
        model.class_prior_[:] = 1 / len(model.classes_)
        self.model_, self.classes_ = model, model.classes_
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        return softmax(self.model_.predict_joint_log_proba(X), axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
