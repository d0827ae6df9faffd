"""Polynomial regression by MLE, ridge or LASSO, as a `Model` handed to `fit`."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import mean_squared_error
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import closed_form
from ..common import Array, ConvergenceWarning, TooLargeError, whole_number
from ..data import as_weights
from ..fitting.single import fit
from ..model import Model
from .bases import Chebyshev

_LARGEST_DESIGN = 2**29  # numbers


def _squared_error(theta: Array, row: Array, y: Array) -> Array:
    return (y - row @ theta) ** 2 / 2


def _laplace(theta: Array) -> Array:
    return -jnp.abs(theta).sum()


def _laplace_on_slopes(theta: Array) -> Array:
    return _laplace(theta[1:])


# λ goes into the design, so that these three serve every fit and are compiled once.
_SMOOTH = Model(_squared_error)
_LASSO = {True: Model(_squared_error, _laplace), False: Model(_squared_error, _laplace_on_slopes)}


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
        solver: Any = None,
    ) -> None:
        self.degree = degree
        self.penalty = penalty
        self.lam = lam
        self.penalize_intercept = penalize_intercept
        self.solver = solver

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> "PolynomialRegression":
        self._check_options()
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        weights = (
            np.ones(len(y))
            if sample_weight is None
            else as_weights(np.asarray(sample_weight), y.shape)
        )
        X, y, weights = X[weights > 0], y[weights > 0].astype(float), weights[weights > 0]
        terms = math.comb(X.shape[1] + self.degree, self.degree)
        if terms * max(terms, len(X)) > _LARGEST_DESIGN:
            raise TooLargeError(
                f"Degree {self.degree} in {X.shape[1]} columns has {terms:,} terms, too many for "
                f"{len(X):,} rows. Lower the degree, or build the terms inside an `nll` for ml.fit."
            )
        self._basis, root = Chebyshev(X, self.degree), np.sqrt(weights)
        self.powers_ = self._basis.powers
        if not self.lam:
            self._least_squares(root[:, None] * self._basis.design(X), root * y)
        elif self.penalty == "ridge":
            self._ridge(root[:, None] * self._basis.design(X), root * y)
        else:
            self._lasso(self._basis.monomials(X), y, weights)
        return self

    def predict(self, X: Array) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        if self._in_basis is None:
            return self._basis.monomials(X) @ self.coef_
        return self._basis.design(X) @ self._in_basis

    def _check_options(self) -> None:
        whole_number("degree", self.degree, least=0)
        if self.penalty not in (None, "ridge", "lasso"):
            raise ValueError(f"`penalty` must be None, 'ridge' or 'lasso', not {self.penalty!r}.")
        if not 0 <= self.lam < math.inf:
            raise ValueError(f"`lam` must be finite and not negative, but is {self.lam!r}.")
        if self.lam and self.penalty is None:
            raise ValueError("`lam` has no effect without penalty='ridge' or penalty='lasso'.")
        if self.solver == "closed_form" and self.penalty == "lasso":
            raise ValueError("The LASSO has no closed form. Leave `solver` as None.")

    def _solve(self, orthonormal: Array, y: Array) -> Array:
        if self.solver == "closed_form":
            self.fit_ = None
            return closed_form.least_squares(orthonormal, y)
        scale = np.sqrt(len(y))  # entries of order one, as a hand-picked step size expects
        self.fit_ = fit(
            _SMOOTH, np.zeros(orthonormal.shape[1]), (orthonormal * scale, y), solver=self.solver
        )
        return self.fit_.params * scale

    def _least_squares(self, design: Array, y: Array) -> None:
        _, singular, axes = scipy.linalg.svd(design, full_matrices=False)
        kept = singular > 1e-14 * np.sqrt(design.shape[1]) * singular[0]
        if kept.sum() < design.shape[1]:
            warnings.warn(
                f"The data cannot determine degree {self.degree}: it has {design.shape[1]} "
                f"coefficients, and they fix only {kept.sum()}. This is one of many equally good "
                "fits. Lower the degree or add a penalty.",
                ConvergenceWarning,
                stacklevel=3,
            )
        back = axes[kept].T / singular[kept]
        self._in_basis: Array = back @ self._solve(design @ back, y)
        self.coef_ = self._basis.to_monomials() @ self._in_basis

    def _ridge(self, design: Array, y: Array) -> None:
        """The Normal prior enters as rows that observe each monomial coefficient to be 0."""
        to_monomials, first = self._basis.to_monomials(), int(not self.penalize_intercept)
        rows = np.vstack([design, np.sqrt(self.lam) * to_monomials[first:]])
        # The prior's rows can be vastly larger; sorting and pivoting keep QR accurate row by row.
        order = np.argsort(-np.abs(rows).max(axis=1))
        q, r, pivots = scipy.linalg.qr(rows[order], mode="economic", pivoting=True)
        q = q[np.argsort(order)]
        solution = self._solve(q, np.pad(y, (0, len(rows) - len(y))))
        self._in_basis = scipy.linalg.solve_triangular(r, solution)[np.argsort(pivots)]
        self.coef_ = to_monomials @ self._in_basis
        self.coef_[first:] = q[len(y) :] @ solution / np.sqrt(self.lam)

    def _lasso(self, design: Array, y: Array, weights: Array) -> None:
        """The zeros belong to monomials, so those stay the parameters."""
        means = np.average(design, axis=0, weights=weights) * (not self.penalize_intercept)
        means[0] = 0
        data = (design - means) / self.lam, y
        model = _LASSO[bool(self.penalize_intercept)]
        self.fit_ = fit(model, np.zeros(len(means)), data, weights=weights, solver=self.solver)
        self.coef_, self._in_basis = self.fit_.params / self.lam, None
        self.coef_[0] -= means @ self.coef_


@dataclass(frozen=True, eq=False)
class ErrorCurve:
    degrees: Array
    train: Array
    test: Array

    @property
    def best_degree(self) -> int:
        return int(self.degrees[np.argmin(self.test)])


def error_curve(
    x: Array, y: Array, x_test: Array, y_test: Array, degrees: Iterable[int], **options: Any
) -> ErrorCurve:
    """Mean squared training and test error by degree; `options` go to `PolynomialRegression`."""
    degrees = list(degrees)
    if not degrees:
        raise ValueError("`degrees` is empty.")
    sets = [
        (np.reshape(np.asarray(a), (-1, 1)) if np.ndim(a) == 1 else a, b)
        for a, b in ((x, y), (x_test, y_test))
    ]
    fits = [PolynomialRegression(degree, **options).fit(*sets[0]) for degree in degrees]
    train, test = ([mean_squared_error(b, each.predict(a)) for each in fits] for a, b in sets)
    return ErrorCurve(np.array(degrees), np.array(train), np.array(test))
