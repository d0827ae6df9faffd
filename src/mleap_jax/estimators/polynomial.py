"""Polynomial regression with scikit-learn's interface."""

from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ..alignment import refuse_unaligned
from ..common import Floats
from ..data import as_weights, unmasked
from ..fitting.robust.sandwich import with_weights_as
from ..fitting.scheme import is_sampling
from ..fitting.solving import problem_behind
from ..migrations import former_names
from ..solvers.options import Solver
from .curves import CurveFitter, evaluate
from .regression import as_regression

__getattr__ = former_names(__name__)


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
        sigma_: the root mean squared residual, which is the MLE of σ.
        stderr_: the standard errors of `coef_` at that σ; under a penalty, from the posterior.
            If a `sample_weight` is not whole, they are the sandwich's.
        fit_: the `Fit` of the Normal model in `coef` and `sigma`; None in closed form.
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
        refuse_unaligned(X, "`X`", y=y, sample_weight=sample_weight)
        X, y = validate_data(self, unmasked(X), unmasked(y), dtype=np.float64, y_numeric=True)
        design = np.asarray(X)
        response = np.asarray(y)
        weights: Floats = np.ones(len(design))
        if sample_weight is not None:
            weights = as_weights(np.asarray(unmasked(sample_weight)), response.shape)
        curve = fitter.fit(design, response, weights)
        self._basis = curve.basis
        self.coef_ = curve.coef
        self._in_basis = curve.in_basis
        self.powers_ = curve.basis.powers
        counted = weights > 0
        fitted = evaluate(curve.basis, design[counted], curve.coef, curve.in_basis)
        variance = np.average((response[counted] - fitted) ** 2, weights=weights[counted])
        self.sigma_ = float(np.sqrt(variance))
        self._roots = (curve.root, curve.root_in_basis)
        sampling = is_sampling(None, [weights])
        if sampling and self.sigma_:
            scores = evaluate(curve.basis, design[counted], *self._roots)
            scores *= (weights[counted] * (response[counted] - fitted) / self.sigma_)[:, None]
            meat_root = np.asarray(np.linalg.qr(scores, "r")).T
            plain, centred = self._roots
            self._roots = plain @ meat_root, None if centred is None else centred @ meat_root
        spread = np.hypot.reduce(self._roots[0], axis=1, initial=0)
        self.stderr_ = np.where(curve.undetermined, np.nan, self.sigma_ * spread)
        self.fit_ = as_regression(fitter, curve, self.sigma_, design, response, weights)
        if sampling and self.fit_ is not None:
            with self.fit_._working():
                self.fit_ = with_weights_as(sampling, self.fit_, problem_behind(self.fit_))
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """The curve at `X`; with `return_std`, its standard error too, which leaves out σ."""
        check_is_fitted(self)
        design = validate_data(self, unmasked(X), dtype=np.float64, reset=False)
        mean = evaluate(self._basis, design, self.coef_, self._in_basis)
        if not return_std:
            return mean
        if not hasattr(self, "_roots"):
            raise ValueError("This estimator was stored without standard errors. Fit it again.")
        spread = np.linalg.norm(evaluate(self._basis, design, *self._roots), axis=1)
        undetermined = np.isnan(self.stderr_[self.coef_ != 0]).any()
        return mean, np.where(undetermined, np.nan, self.sigma_ * spread)
