"""The delta method and Wald's test."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common import Floats, PyTree, listing
from ..execution.audits import NO_ROWS
from ..fitting.covariance import refuse_if_huge
from ..fitting.result import Fit
from ..linalg.dense import norm
from ..names import Names
from .derived import Derived
from .guards import require_estimates
from .sparse_gradients import with_errors

_REDUNDANT = 1e-12  # of the largest singular value, for restrictions in units of their errors
_CONSISTENT = 1e-6  # relative; redundant restrictions must agree so well


class WaldTest(NamedTuple):
    """A Wald statistic, referred to chi-squared; or with clusters or strata, over `df`, to F."""

    statistic: float
    df: int
    pvalue: float


def delta(fit: Fit, fn: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
    """The value of `fn(params)` and its standard error, each a pytree like `fn`'s result.

    Both are NaN for what a fit that is `unbounded` or `not_identified` does not determine.
    """
    require_estimates(fit, "delta")
    with fit._working():
        derived = Derived(fit, fn, "fn")
        # A function of a LASSO's zeros alone has no error, which only whole gradients show.
        sparse = None if fit._solution.zeros.any() else with_errors(fit, derived, NO_ROWS.table)
        value, stderr = map(np.ravel, sparse or _with_errors(fit, derived))
    value = np.where(np.isnan(stderr) & (not fit._is_optimum), np.nan, value)
    return derived.shaped(value), derived.shaped(stderr)


def _with_errors(fit: Fit, derived: Derived) -> Floats:
    covariance = fit._solution.covariance
    parts = ([value, covariance.stderr_of(rows)] for value, rows in derived.jacobians())
    return np.hstack([np.empty((2, 0)), *parts])


def wald_test(fit: Fit, what: Names | Callable[[PyTree], PyTree]) -> WaldTest:
    """Test that the named parameters, or all the results of `what(params)`, are zero.

    `df` leaves out restrictions that follow from the others.
    """
    require_estimates(fit, "wald_test")
    covariance = fit._solution.covariance
    with fit._working():
        value, jacobian, labels = _restrictions(fit, what)
        lost = ~(covariance.has_stderr(jacobian) & np.isfinite(jacobian.sum(axis=1) + value))
        if lost.any():
            raise ValueError(
                f"{listing(labels[lost])} has no standard error, so it has no Wald test: it is not "
                "finite, on a limit or a kink, not determined by the data, or determined by a "
                "single cluster."
            )
        root = covariance.root_of(jacobian)
    stderr = np.asarray(norm(root))
    if not np.isfinite(stderr).all():
        raise ValueError("The Hessian is too ill-conditioned to solve with, so there is no test.")
    certain = stderr == 0
    if certain.all() or value[certain].any():
        raise ValueError(f"{listing(labels[certain])} is fixed, so there is nothing to test.")
    z = value[~certain] / stderr[~certain]
    axes, spread, _ = np.linalg.svd(root[~certain] / stderr[~certain, None], full_matrices=False)
    df = int(np.sum(spread > _REDUNDANT * spread[0]))
    scheme = fit._solution.scheme
    along = z @ axes[:, :df]
    if df > scheme.degrees or norm(z - axes[:, :df] @ along) > _CONSISTENT * max(norm(z), 1):
        raise ValueError(
            f"The covariance of these {len(z)} restrictions has rank "
            f"{min(df, scheme.degrees):.0f}: they cannot all hold at once, or there are too few "
            "clusters to test so many."
        )
    statistic = float(np.sum((along / spread[:df]) ** 2))
    return WaldTest(statistic, df, scheme.tail(statistic, df))


def _restrictions(
    fit: Fit, what: Names | Callable[[PyTree], PyTree]
) -> tuple[Floats, Floats, np.ndarray]:
    """Their values, their gradients and words for each."""
    layout = fit._solution.layout
    theta = fit._solution.theta
    if callable(what):
        derived = Derived(fit, what, "what")
        refuse_if_huge(derived.size, "A test")
        value, jacobian = map(np.concatenate, zip(*derived.jacobians()))
        return value, jacobian, np.array([f"result {k} of `what`" for k in range(len(value))])
    entries = np.flatnonzero(layout.catalogue.select(what, "what"))
    if not len(entries):
        raise ValueError("`what` must name at least one parameter.")
    refuse_if_huge(len(entries), "A test")
    jacobian = (entries[:, None] == np.arange(len(theta))) & ~layout.fixed
    return theta[entries], jacobian * 1.0, np.array([layout.labels[k] for k in entries])
