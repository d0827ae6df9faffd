"""A fitted polynomial as a `Fit` of the model that the user asked for, whatever found it."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Floats, PyTree
from ..constraints import positive
from ..fitting.covariance import Factored
from ..fitting.result import Fit
from ..model import Model
from ..parameters import Layout, joined
from ..trees import flatten
from ..verdict.status import Status
from .curves import Curve, CurveFitter


def _normal(params: PyTree, monomials: jax.Array, y: jax.Array) -> jax.Array:
    return -jax.scipy.stats.norm.logpdf(y, monomials @ params["coef"], params["sigma"])


# Both are in units of σ², so that λ means what it does beside half the squared error.
def _ridge(lam: float, first: int, params: PyTree) -> jax.Array:
    return -lam / 2 * jnp.square(params["coef"][first:] / params["sigma"]).sum()


def _lasso(lam: float, first: int, params: PyTree) -> jax.Array:
    return -lam * jnp.abs(params["coef"][first:]).sum() / params["sigma"] ** 2


_CONSTRAINTS = {"sigma": positive}
_REGRESSION = Model(_normal, constraints=_CONSTRAINTS)


def as_regression(
    fitter: CurveFitter, curve: Curve, sigma: float, X: Floats, y: Floats, weights: Floats
) -> Fit | None:
    """With parameters `coef` and `sigma`. Under a penalty σ is held at its estimate."""
    inner = curve.fit
    count = float(weights.sum())
    first = int(not fitter.penalize_intercept)
    if inner is None:
        return None
    sigma = max(sigma, np.finfo(float).tiny ** 0.5)  # a perfect fit has no logarithm
    model = _REGRESSION
    fixed = ("sigma",) * bool(fitter.lam)
    penalty = 0.0
    if fitter.lam:
        power, prior = (2, _ridge) if fitter.penalty == "ridge" else (1, _lasso)
        model = Model(_normal, partial(prior, fitter.lam, first), constraints=_CONSTRAINTS)
        penalty = fitter.lam / power * float(np.sum(np.abs(curve.coef[first:]) ** power))
    leaves, form = flatten({"coef": curve.coef, "sigma": sigma})
    theta = joined(leaves)
    layout = Layout(form, _CONSTRAINTS, fixed)

    # The estimates of the coefficients and of log σ are uncorrelated.
    free_root = np.pad(sigma * curve.root, (0, int(not fixed)))
    if not fixed:
        free_root[-1, -1] = (2 * count) ** -0.5
    root = np.vstack([free_root[: len(curve.coef)], sigma * free_root[-1] * (not fixed)])
    missing = np.append(curve.undetermined, False)
    zeros = missing & (fitter.penalty == "lasso") & (theta == 0)
    loglik = float(-count * (np.log(2 * np.pi) / 2 + np.log(sigma) + 0.5))
    loss = penalty / sigma**2 - loglik
    solution = inner._solution._replace(
        layout=layout,
        x=layout.unconstrain(theta),
        theta=theta,
        init=theta,
        options=inner._solution.options | {"fixed": fixed},
        total_weight=count,
        zeros=zeros,
        covariance=Factored(root, missing, free_root),
        covariance_kind="inverse Hessian of the loss" if fixed else "observed information",
        fingerprint=None,
        snapshot=None,
    )
    flagged = layout.named(missing & ~zeros)
    if flagged and inner.converged:
        message = "The data cannot determine this degree. Lower it, or add a penalty."
        inner = replace(inner, status=Status.NOT_IDENTIFIED, message=message)
    with np.errstate(over="ignore"):
        history = loss + (inner.history - inner.loss) / sigma**2
        monomials = curve.basis.monomials(X)
    return replace(
        inner,
        model=model,
        data=(monomials, np.array(y, float)),
        weights=None if (weights == 1).all() else weights.copy(),
        loss=loss,
        loglik=loglik,
        history=history,
        flagged=flagged,
        _solution=solution,
    )
