"""Comparing models: the likelihood-ratio test, information criteria and the evidence."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
import scipy

from ..common import Floats, Mask, listing
from ..fitting.checksums import same_observations
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..objective.core import Objective
from ..objective.generic import generic
from ..tables import Printable
from ..verdict.status import Status
from .guards import labels_of, require_converged, require_estimates

_SHORTFALL, _SHORTFALL_ROUNDING = 1e-4, 1e-9  # absolute and relative; two fits may tie this loosely
_ON_LIMIT = 1e-8  # a value fixed this near a limit is meant to be on it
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
        if fit._outline.has_prior:
            raise ValueError(
                "A likelihood-ratio test needs maximum-likelihood fits, with no prior."
            )
    _require_comparable({"`restricted`": restricted, "`full`": full}, nested=True)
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
            f"Under the null, {labels_of(full, null)} lies on the boundary of its range, so the "
            "statistic is not chi-squared. For one such parameter, halve the p-value.",
            stacklevel=2,
        )
    elif at_limit[0]:
        warnings.warn(
            f"{labels_of(restricted, at_limit[0])} is estimated on the boundary of its range, so "
            "the statistic may not be chi-squared. Hold it there in both fits, or simulate the "
            "statistic.",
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


def _require_comparable(fits: Mapping[str, Fit], nested: bool) -> None:
    sums = cache(Fit._checksums)
    for (one, first), (other, second) in combinations(fits.items(), 2):
        identical = first.data is second.data is not None and first.weights is second.weights
        if not (identical or same_observations(sums(first), sums(second), nested)):
            raise ValueError(
                f"The fits {one} and {other} are to different data or weights, so cannot be "
                "compared. If only their covariates differ, give both all the columns."
            )
        if _flat_leaves(first) != _flat_leaves(second):
            raise ValueError(
                f"The fits {one} and {other} integrate different coefficients under a flat "
                "density, as REML does, so their likelihoods cannot be compared. To test "
                "coefficients, fit both by ML."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """Information criteria, with a row for each fit in the order given."""

    _columns: dict[str, Any]
    _notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """By column: name, loglik, k, aic, aicc, bic, delta and weight."""
        return {heading: column.copy() for heading, column in self._columns.items()}

    @property
    def _cells(self) -> list[list[str]]:
        rows = [["", "log-likelihood", "k", "AIC", "AICc", "BIC", "delta", "weight"]]
        for name, loglik, k, *criteria, weight in zip(*self._columns.values()):
            rounded = (f"{each:.2f}" for each in criteria)
            rows.append([str(name), f"{loglik:.3f}", str(k), *rounded, f"{weight:.3f}"])
        return rows


def compare(fits: Mapping[str, Fit]) -> Comparison:
    """AIC, AICc and BIC for maximum-likelihood fits to the same data, and Akaike's weights."""
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("`compare` takes a dict of fits, such as {'small': fit1, 'large': fit2}.")
    for name, fit in fits.items():
        require_estimates(fit, "compare")
        if fit._outline.has_prior:
            raise ValueError(
                f"`compare` needs maximum-likelihood fits, but {name!r} has a prior. Use "
                "ml.log_evidence; or, if it is a measurement, make it a part of the model."
            )
    _require_comparable({repr(name): fit for name, fit in fits.items()}, nested=False)
    loglik, k, n = (
        np.array(column)
        for column in zip(
            *((f.loglik, _dimension(f), f._solution.total_weight) for f in fits.values())
        )
    )
    with np.errstate(all="ignore"):
        aic, bic = 2 * k - 2 * loglik, k * np.log(n) - 2 * loglik
        aicc = aic + np.where(n <= k + 1, np.inf, 2 * k * (k + 1) / (n - k - 1))
        delta = aicc - aicc.min()
        weight = np.exp(-delta / 2) / np.exp(-delta / 2).sum()
    columns = {"name": list(fits), "loglik": loglik, "k": k, "aic": aic, "aicc": aicc, "bic": bic}
    notes = [f"n = {n[0]:,.10g}. delta and weight are by AICc."]
    notes += [
        f"{name} is {fit.status}, so k counts only what the data determine."
        for name, fit in fits.items()
        if not fit.converged
    ]
    return Comparison(columns | {"delta": delta, "weight": weight}, tuple(notes))


def log_evidence(fit: Fit) -> float:
    """Laplace's approximation to log P(data). The prior must be smooth and normalised."""
    require_converged(fit, "log_evidence")
    if fit.flagged:
        raise ValueError(
            f"The evidence needs an interior mode, but {labels_of(fit, fit.flagged)} is at a limit."
        )
    solution, layout = fit._solution, fit._solution.layout
    if solution.on_kinks is not None:
        raise ValueError("Laplace's approximation needs a smooth mode, and this one is on a kink.")
    if solution.strength != 1:
        raise ValueError("A prior that `fit_path` has scaled is no longer normalised.")
    # A density on the user's scale is a density of these entries.
    independent = ~layout.fixed & ~layout.latent
    for leaf in layout.leaves:
        independent[leaf.entries] &= leaf.constraint.independent(leaf.shape).ravel()
    with fit._working():
        objective = problem_behind(fit).objective
        if objective.l1_mask is not None:
            raise ValueError(
                "Laplace's approximation needs a smooth prior, and this one has a kink."
            )
        bare = independent & ~_has_prior(objective, solution.x)
    if bare.any() or solution.flat_leaves:
        raise ValueError(
            "The evidence needs a normalised prior on every free parameter, and there is none "
            f"on {listing([*layout.labelled(bare), *solution.flat_leaves])}."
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
