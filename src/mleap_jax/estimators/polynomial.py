"""Polynomial regression with scikit-learn's interface."""

from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ..common import Floats
from ..data import as_weights
from ..solvers.options import Solver
from .curves import Curve, CurveFitter, _laplace, _laplace_on_slopes, _squared_error
from .degrees import ErrorCurve, error_curve

# Stored pickles look for the others here.
__all__ = [
    "ErrorCurve",
    "PolynomialRegression",
    "_laplace",
    "_laplace_on_slopes",
    "_squared_error",
    "error_curve",
]


class PolynomialRegression(RegressorMixin, BaseEstimator):
    """Minimises ½‖Φθ − y‖², plus (λ/2)‖θ‖² for "ridge" or λ‖θ‖₁ for "lasso".

    Args:
        degree: the highest total power.
        penalty: None, "ridge" or "lasso", on the monomial coefficients.
        lam: λ.
        penalize_intercept: whether the penalty covers the constant term.
        solver: any of `fit`'s, or "closed_form" except for the LASSO.

    Attributes:
        coef_: the coefficients of 1, x, x², …, in the order of `PolynomialFeatures`.
        powers_: the exponent of each column in each term.
        fit_: the `Fit` in the internal basis, for its history and verdict; None in closed form.
    """

    def __init__(
        self,
        degree: int = 1,
        penalty: str | None = None,
        lam: float = 0.0,
        penalize_intercept: bool = True,
        solver: Solver | Literal["closed_form"] | None = None,
    ) -> None:
        self.degree = degree
        self.penalty = penalty
        self.lam = lam
        self.penalize_intercept = penalize_intercept
        self.solver = solver

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        fitter = CurveFitter(
            self.degree, self.penalty, self.lam, self.penalize_intercept, self.solver
        )
        design, response = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        weights: Floats = np.ones(len(design))
        if sample_weight is not None:
            weights = as_weights(np.asarray(sample_weight), response.shape)
        self._basis, self.coef_, self._in_basis, self.fit_ = fitter.fit(design, response, weights)
        self.powers_ = self._basis.powers
        return self

    def predict(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        curve = Curve(self._basis, self.coef_, self._in_basis, self.fit_)
        return curve.predict(validate_data(self, X, dtype=np.float64, reset=False))
