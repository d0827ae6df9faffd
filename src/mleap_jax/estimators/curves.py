"""Fitting a polynomial by MLE, ridge or LASSO, as a `Model` handed to `fit`."""

import math
import warnings
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from .. import closed_form
from ..common import ConvergenceWarning, Floats, Mask, TooLargeError, whole_number
from ..fitting.result import Fit
from ..fitting.single import fit
from ..model import Model
from ..solvers.options import Solver
from .bases import Chebyshev

_LARGEST_DESIGN = 2**29  # numbers, which take 4 GiB
_RANK_TOLERANCE = 1e-14  # a singular value this small beside the largest is rounding error


def _squared_error(theta: jax.Array, row: jax.Array, y: jax.Array) -> jax.Array:
    return (y - row @ theta) ** 2 / 2


def _laplace(theta: jax.Array) -> jax.Array:
    return -jnp.abs(theta).sum()


def _laplace_on_slopes(theta: jax.Array) -> jax.Array:
    return _laplace(theta[1:])


# λ goes into the design, so that these three serve every fit and are traced once for each degree.
_SMOOTH = Model(_squared_error)
_LASSO = {True: Model(_squared_error, _laplace), False: Model(_squared_error, _laplace_on_slopes)}


class Curve(NamedTuple):
    """A fitted polynomial."""

    basis: Chebyshev
    coef: Floats  # of the monomials
    in_basis: Floats | None  # the same polynomial in `basis`, where it is evaluated accurately
    fit: Fit | None  # of whatever problem was solved
    root: Floats  # the covariance of `coef` is σ² root @ root.T
    root_in_basis: Floats | None
    undetermined: Mask  # the coefficients with no standard error


def evaluate(basis: Chebyshev, X: Floats, monomial: Floats, in_basis: Floats | None) -> Floats:
    """Polynomials given by their coefficients, in `basis` if those are known."""
    return basis.monomials(X) @ monomial if in_basis is None else basis.design(X) @ in_basis


@dataclass(frozen=True)
class CurveFitter:
    """The options of `PolynomialRegression`, checked."""

    degree: int = 1
    penalty: str | None = None
    lam: float = 0.0
    penalize_intercept: bool = True
    solver: Solver | Literal["closed_form"] | None = None
    # The default solver gets a multiple of this many coefficients, so that degrees share a kernel.
    # The spare ones are 0, and show only in the `Fit`.
    _step: int = 1

    def __post_init__(self) -> None:
        whole_number("degree", self.degree, least=0)
        if self.penalty not in (None, "ridge", "lasso"):
            raise ValueError(f"`penalty` must be None, 'ridge' or 'lasso', not {self.penalty!r}.")
        if not 0 <= self.lam < math.inf:
            raise ValueError(f"`lam` must be finite and not negative, but is {self.lam!r}.")
        if self.lam and self.penalty is None:
            raise ValueError("`lam` has no effect without penalty='ridge' or penalty='lasso'.")
        if self.solver == "closed_form" and self.penalty == "lasso":
            raise ValueError("The LASSO has no closed form. Leave `solver` as None.")

    def fit(self, X: Floats, y: Floats, weights: Floats) -> Curve:
        """For finite arrays of shapes (n, columns), (n,) and (n,)."""
        X = X[weights > 0]
        y = y[weights > 0].astype(float)
        weights = weights[weights > 0]
        terms = math.comb(X.shape[1] + self.degree, self.degree)
        if terms * max(terms, len(X)) > _LARGEST_DESIGN:
            raise TooLargeError(
                f"Degree {self.degree} in {X.shape[1]} columns has {terms:,} terms, too many for "
                f"{len(X):,} rows. Lower the degree, or build the terms inside an `nll` for ml.fit."
            )
        basis = Chebyshev(X, self.degree)
        root = np.sqrt(weights)
        if self.lam and self.penalty == "lasso":
            return self._lasso(basis, basis.monomials(X), y, weights)
        design = root[:, None] * basis.design(X)
        if not self.lam:
            return self._least_squares(basis, design, root * y)
        with np.errstate(over="ignore", invalid="ignore"):
            return self._ridge(basis, design, root[:, None] * basis.monomials(X), root * y)

    def _solve(self, orthonormal: Floats, y: Floats) -> tuple[Floats, Fit | None]:
        if self.solver == "closed_form":
            return closed_form.least_squares(orthonormal, y), None
        scale = np.sqrt(len(y))  # entries of order one, as a hand-picked step size expects
        terms = orthonormal.shape[1]
        spare = self._spare(orthonormal)
        design = np.pad(orthonormal, (0, spare))
        design[len(y) :, terms:] = np.eye(spare)
        data = design * scale, np.pad(y, (0, spare))
        result = fit(_SMOOTH, np.zeros(terms + spare), data, solver=self.solver)
        return result.params[:terms] * scale, result

    def _spare(self, design: Floats) -> int:
        return -design.shape[1] % self._step if self.solver is None else 0

    def _least_squares(self, basis: Chebyshev, design: Floats, y: Floats) -> Curve:
        _, singular, axes = np.linalg.svd(design, full_matrices=False)
        kept = singular > _RANK_TOLERANCE * np.sqrt(design.shape[1]) * singular[0]
        if kept.sum() < design.shape[1]:
            warnings.warn(
                f"The data cannot determine degree {self.degree}: it has {design.shape[1]} "
                f"coefficients, and they fix only {kept.sum()}. This is one of many equally good "
                "fits. Lower the degree or add a penalty.",
                ConvergenceWarning,
                stacklevel=4,
            )
        back = axes[kept].T / singular[kept]
        solution, result = self._solve(design @ back, y)
        to_monomials = basis.to_monomials()
        lost = np.full(len(back), kept.sum() < len(back))
        in_basis = back @ solution
        return Curve(
            basis, to_monomials @ in_basis, in_basis, result, to_monomials @ back, back, lost
        )

    def _ridge(self, basis: Chebyshev, design: Floats, monomials: Floats, y: Floats) -> Curve:
        """The Normal prior enters as rows that observe each monomial coefficient to be 0.

        The data favour Chebyshev's basis and the prior the monomials, so the better one is taken.
        """
        first = int(not self.penalize_intercept)
        terms = design.shape[1]
        changes = basis.to_monomials(), np.eye(terms)
        stacks = [
            np.vstack([data, np.sqrt(self.lam) * change[first:]])
            for data, change in zip((design, monomials), changes)
        ]
        raw = _condition(stacks[1]) < _condition(stacks[0])
        rows = stacks[raw]
        to_monomials = changes[raw]
        # The prior's rows can be vastly larger; sorting and pivoting keep QR accurate row by row.
        order = np.argsort(-np.abs(rows).max(axis=1))
        q, r, pivots = scipy.linalg.qr(rows[order], mode="economic", pivoting=True)
        q = q[np.argsort(order)]
        solution, result = self._solve(q, np.pad(y, (0, len(rows) - len(y))))
        # The estimates, and beside them a root of their covariance.
        both = np.column_stack([solution, np.eye(terms)])
        inner = scipy.linalg.solve_triangular(r, both)[np.argsort(pivots)]
        outer = to_monomials @ inner
        outer[first:] = q[len(y) :] @ both / np.sqrt(self.lam)
        in_basis, root = (None, None) if raw else (inner[:, 0], inner[:, 1:])
        return Curve(
            basis, outer[:, 0], in_basis, result, outer[:, 1:], root, np.zeros(terms, bool)
        )

    def _lasso(self, basis: Chebyshev, design: Floats, y: Floats, weights: Floats) -> Curve:
        """The zeros belong to monomials, so those stay the parameters."""
        assert self.solver != "closed_form"
        means = np.average(design, axis=0, weights=weights) * (not self.penalize_intercept)
        means[0] = 0
        design = np.pad((design - means) / self.lam, ((0, 0), (0, self._spare(design))))
        model = _LASSO[bool(self.penalize_intercept)]
        start = np.zeros(design.shape[1])
        result = fit(model, start, (design, y), weights=weights, sampling=False, solver=self.solver)
        covariance = result._solution.covariance.factored
        both = np.column_stack([result.params, covariance.root])[: len(means)] / self.lam
        both[0] -= means @ both
        return Curve(
            basis, both[:, 0], None, result, both[:, 1:], None, covariance.missing[: len(means)]
        )


def _condition(rows: Floats) -> float:
    scaled = rows / np.linalg.norm(rows, axis=0)
    return float(np.linalg.cond(scaled)) if np.isfinite(scaled).all() else np.inf
