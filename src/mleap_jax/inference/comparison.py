"""Comparing models: the likelihood-ratio test and the evidence."""

import warnings
from math import prod
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Mask, full_precision, listing
from ..data import Table, as_table
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..objective.core import Objective
from ..objective.kinks import generic
from ..verdict.status import Status
from .guards import require_converged, require_estimates

_SHORTFALL, _SHORTFALL_ROUNDING = 1e-4, 1e-9  # absolute and relative; two fits may tie this loosely
_ON_LIMIT = 1e-8  # a value fixed this near a limit is meant to be on it
_COMPARED_NUMBERS = 2**24  # of larger data, evenly spaced rows are compared
_NEARBY = 1e-3  # relative; a prior's slope may vanish at the mode itself


class LRTest(NamedTuple):
    """A likelihood-ratio statistic, referred to chi-squared."""

    statistic: float
    df: int
    pvalue: float


def lr_test(restricted: Fit, full: Fit) -> LRTest:
    """Test a model against a larger one that contains it, both fitted to the same data."""
    for fit in (restricted, full):
        require_estimates(fit, "lr_test")
        if fit.model._priors:
            raise ValueError(
                "A likelihood-ratio test needs maximum-likelihood fits, with no prior."
            )
    if not _same_rows(
        *(as_table(fit.data, fit.weights, joint=fit.model.joint) for fit in (restricted, full))
    ):
        raise ValueError("The two fits are to different data or weights, so cannot be compared.")
    if _flat_leaves(restricted) != _flat_leaves(full):
        raise ValueError(
            "The two fits integrate different coefficients under a flat density, as REML does, so "
            "their likelihoods cannot be compared. To test coefficients, fit both by ML."
        )
    escaping = [fit.flagged if fit.status is Status.UNBOUNDED else () for fit in (restricted, full)]
    if len(escaping[0]) != len(escaping[1]):  # what is tested is then among them
        require_converged(full if escaping[1] else restricted, "lr_test")
    df = _dimension(full) - _dimension(restricted)
    if df <= 0:
        raise ValueError(
            "`restricted` must have fewer free parameters than `full`, and come first."
        )
    statistic = 2 * (full.loglik - restricted.loglik)
    if statistic < -_SHORTFALL - _SHORTFALL_ROUNDING * abs(full.loglik):
        raise ValueError(
            "`restricted` has the higher likelihood, so the models are not nested or `full` is at "
            "a poor local optimum. Refit it from the restricted estimates."
        )
    at_limit = [fit.flagged * fit.converged for fit in (restricted, full)]
    added = [name for name in at_limit[1] if name not in restricted.names]
    if null := [*_fixed_at_limit(restricted, full), *added] or _new_variances(restricted, full):
        warnings.warn(
            f"Under the null, {listing(null)} lies on the boundary of its range, so the statistic "
            "is not chi-squared. For one such parameter, halve the p-value.",
            stacklevel=2,
        )
    elif at_limit[0]:
        warnings.warn(
            f"{listing(at_limit[0])} is estimated on the boundary of its range, so the statistic "
            "may not be chi-squared. Hold it there in both fits, or simulate the statistic.",
            stacklevel=2,
        )
    statistic = max(statistic, 0.0)
    return LRTest(statistic, df, float(scipy.special.chdtrc(df, statistic)))


def _dimension(fit: Fit) -> int:
    """The number of parameters, or of their combinations that the data determine."""
    if fit.converged:
        return fit._solution.layout.size
    covariance = fit._solution.covariance.factored
    own = 0 if covariance.local is None else len(np.unique(covariance.local.model_root.indices))
    return covariance.free_root.shape[1] + own


def _flat_leaves(fit: Fit) -> list[int]:
    """The sizes of the latent leaves that have no density."""
    layout = fit._solution.layout
    flat = (leaf for leaf in layout.leaves if leaf.name in fit._solution.flat_leaves)
    return sorted(prod(leaf.shape) for leaf in flat)


def _new_variances(restricted: Fit, full: Fit) -> list[str]:
    """To leave out a random effect is to set its variance to zero."""
    small, large = (fit._solution.layout for fit in (restricted, full))
    if small.latent.sum() >= large.latent.sum():
        return []
    added = [name for name in large.latent_leaves if name not in small.latent_leaves]
    return [f"the variance of {listing(added or large.latent_leaves)}"]


def _fixed_at_limit(restricted: Fit, full: Fit) -> list[str]:
    small, large = restricted._solution, full._solution.layout
    values = dict(zip(small.layout.named(small.layout.fixed), small.theta[small.layout.fixed]))
    return [
        name
        for name, limits in zip(large.named(~large.fixed), large.limits.T[~large.fixed])
        if name in values and np.abs(limits - values[name]).min() <= _ON_LIMIT
    ]


def _same_rows(first: Table, second: Table) -> bool:
    """A smaller model may use fewer columns, so each of its own must be among the other's.

    Designs may be coded differently too, so a matrix need not match if a response does.
    """
    weights = [np.ones(t.rows) if t.weights is None else t.weights for t in (first, second)]
    if not np.array_equal(weights[0], weights[1]):
        return False
    if all(any(column is other for other in second.columns) for column in first.columns):
        return True
    rows = np.flatnonzero(weights[0])
    rows = rows[:: max(1, len(rows) * max(first.width, second.width) // _COMPARED_NUMBERS)]

    def vectors(table: Table) -> list[set[bytes]]:
        kept = (c for c in table.columns if c.shape[:1] == (table.rows,))
        parts = table.holding(tuple(kept), None).take(rows).columns
        return [
            {v.tobytes() for v in np.asarray(c).reshape(len(rows), -1).T.astype(np.float32)}
            for c in parts
        ]

    mine, theirs = vectors(first), vectors(second)
    known = set().union(*theirs)
    unmatched = [part for part in mine if not part <= known]
    recoded = all(len(part) > 1 and len(part) not in map(len, theirs) for part in unmatched)
    return recoded and len(unmatched) < len(mine)


def log_evidence(fit: Fit) -> float:
    """Laplace's approximation to log P(data). The prior must be smooth and normalised."""
    require_converged(fit, "log_evidence")
    if fit.flagged:
        raise ValueError(
            f"The evidence needs an interior mode, but {listing(fit.flagged)} is at a limit."
        )
    solution, layout = fit._solution, fit._solution.layout
    if solution.strength != 1:
        raise ValueError("A prior that `fit_path` has scaled is no longer normalised.")
    # A density on the user's scale is a density of these entries.
    independent = ~layout.fixed & ~layout.latent
    for leaf in layout.leaves:
        independent[leaf.entries] &= leaf.constraint.independent(leaf.shape).ravel()
    with full_precision():
        objective = problem_behind(fit).objective
        if objective.kinked is not None:
            raise ValueError(
                "Laplace's approximation needs a smooth prior, and this one has a kink."
            )
        bare = independent & ~_has_prior(objective, solution.x)
    if bare.any() or solution.flat_leaves:
        raise ValueError(
            "The evidence needs a normalised prior on every free parameter, and there is none "
            f"on {listing([*layout.named(bare), *solution.flat_leaves])}."
        )
    covariance = solution.covariance.factored
    if covariance.local is not None and objective.program.effects is not None:
        covariance = covariance.with_no_blocks(objective.program.effects.of_coordinate)
    volume = np.linalg.slogdet(covariance.hessian_root[independent])[1]
    return float(layout.size / 2 * np.log(2 * np.pi) + volume - fit.loss)


def _has_prior(objective: Objective, x: Floats) -> Mask:
    """The entries that the prior depends on. A constant can be normalised on a bounded range."""
    layout = objective.program.layout
    if not objective.penalties:
        return np.zeros_like(layout.fixed)
    nearby = x + _NEARBY * generic(len(x)) * (1 + np.abs(x))
    slope = objective.penalties[0].gradient(nearby).gradient
    return layout.entries_of(slope != 0) | np.isfinite(layout.limits).all(axis=0)
