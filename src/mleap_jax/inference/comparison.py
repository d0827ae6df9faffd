"""Comparing models: the likelihood-ratio test, information criteria and the evidence."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple, cast

import numpy as np

from ..common import Floats, Mask, listing
from ..fitting.checksums import Checksum, same_observations
from ..fitting.problem import ChangedError
from ..fitting.result import Fit
from ..fitting.robust.sandwich import with_sandwich
from ..fitting.scheme import Scheme
from ..fitting.solving import problem_behind
from ..fitting.subjects import Subject
from ..objective.core import Objective
from ..objective.generic import generic
from ..tables import Printable
from ..verdict.status import Status
from .design_effects import design_effects, restrictions
from .guards import labels_of, require_converged, require_estimates
from .leave_out import LeftOut, total_and_error

_SHORTFALL, _SHORTFALL_ROUNDING = 1e-4, 1e-9  # absolute and relative; two fits may tie this loosely
_ON_LIMIT = 1e-8  # a value fixed this near a limit is meant to be on it
_NEARBY = 1e-3  # relative; a prior's slope may vanish at the mode itself


class LRTest(NamedTuple):
    """A likelihood-ratio statistic, which for robust fits is divided by its mean design effect."""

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
    null = [*_fixed_at_limit(restricted, full), *added] or _new_variances(restricted, full)
    if null:
        warnings.warn(
            f"Under the null, {labels_of(full, null)} lies on the boundary of its range. The "
            "p-value allows for that, so do not halve it. For several such parameters it is an "
            "upper bound.",
            stacklevel=2,
        )
    elif at_limit[0]:
        warnings.warn(
            f"{labels_of(restricted, at_limit[0])} is estimated on the boundary of its range, so "
            "the statistic may not be chi-squared. Hold it there in both fits, or simulate the "
            "statistic.",
            stacklevel=2,
        )
    effects, scheme = _design(restricted, full, df)
    statistic = max(statistic, 0.0) / effects.mean()
    # Satterthwaite's approximation, for design effects that are unequal.
    dispersion = np.mean(effects**2) / effects.mean() ** 2

    def tail(df: int) -> float:
        return scheme.tail(statistic / dispersion, df / dispersion) if df else float(statistic == 0)

    # Self and Liang's (1987) mixture for one parameter, and Kodde and Palm's (1986) bound for more.
    pvalue = (tail(df - 1) + tail(df)) / 2 if null else tail(df)
    return LRTest(float(statistic), df, pvalue)


def _design(restricted: Fit, full: Fit, df: int) -> tuple[Floats, Scheme]:
    """The design effects of what is tested, if either fit is robust."""
    if not _is_robust(full):
        if not _is_robust(restricted):
            return np.ones(df), Scheme()
        with full._working():
            full = with_sandwich(full, problem_behind(full), restricted._solution.scheme)
    solution = full._solution
    effects = np.array([np.nan])
    if solution.covariance.is_robust:
        effects = design_effects(solution.covariance, restrictions(restricted, full, df))
    if not effects.mean() > 0:
        raise ValueError(
            "What is tested has no robust standard error, so there is none by which to scale the "
            "likelihood ratio. Use `ml.bootstrap`."
        )
    return effects, solution.scheme


def _is_robust(fit: Fit) -> bool:
    return fit._solution.covariance.is_robust or bool(fit._solution.scheme.sampling)


def _dimension(fit: Fit) -> int:
    """The number of parameters, or of their combinations that the data determine."""
    if fit._is_optimum:
        return fit._solution.dimension
    return fit._solution.covariance.model_based.factored.rank


def _new_variances(restricted: Fit, full: Fit) -> list[str]:
    """To leave out a random effect is to set its variance to zero."""
    small, large = (fit._solution.layout for fit in (restricted, full))
    if small.latent.sum() >= large.latent.sum():
        return []
    added = [name for name in large.latent_leaves if name not in small.latent_leaves]
    return [f"the variance of {listing(added or large.latent_leaves)}"]


def _fixed_at_limit(restricted: Fit, full: Fit) -> list[str]:
    small = restricted._solution
    large = full._solution.layout
    values = dict(zip(small.layout.named(small.layout.fixed), small.theta[small.layout.fixed]))
    return [
        name
        for name, limits in zip(large.named(~large.fixed), large.limits.T[~large.fixed])
        if name in values and np.abs(limits - values[name]).min() <= _ON_LIMIT
    ]


def _require_comparable(fits: Mapping[str, Fit], nested: bool, of_likelihoods: bool = True) -> None:
    """A flat density's units cancel in a held-out score, but not in a likelihood."""
    observed = {name: _observations(name, fit) for name, fit in fits.items()}
    for (one, (sums, subject)), (other, (their_sums, theirs)) in combinations(observed.items(), 2):
        pair = f"The fits {one} and {other}"
        if not same_observations(sums, their_sums, nested):
            raise ValueError(
                f"{pair} are to different data or weights, so cannot be compared. If only their "
                "covariates differ, give both all the columns."
            )
        if subject.explains_other_columns_than(theirs):
            raise ValueError(
                f"{pair} explain different columns, so they are to different data and cannot be "
                "compared. If it is only their covariates that differ, give both models one "
                "matrix of them."
            )
        if of_likelihoods and not subject.has_the_units_of(theirs):
            raise ValueError(
                f"{pair} integrate different coefficients under a flat density, as REML and a "
                "spline do, so their likelihoods depend on the units and cannot be compared. Fit "
                "both by ML, with those coefficients as parameters, or give them a proper density."
            )


def _observations(name: str, fit: Fit) -> tuple[Sequence[Checksum], Subject]:
    try:
        sums, subject = fit._observations()
    except ChangedError as error:
        raise ValueError(f"The fit {name} cannot be compared. {error}") from None
    if subject is None and fit._outline.nodes:
        raise ValueError(
            f"The file of the fit {name} does not say which of its latent variables have a flat "
            "density. Use ml.load(path, model, data)."
        )
    return sums, subject or Subject((), ())


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printable):
    """A row for each fit, with name, loglik, k, aic, aicc, bic, delta and weight."""

    _columns: dict[str, Any]
    _notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """By column."""
        return {heading: column.copy() for heading, column in self._columns.items()}

    @property
    def _cells(self) -> list[list[str]]:
        rows = [["", "log-likelihood", "k", "AIC", "AICc", "BIC", "delta", "weight"]]
        for name, loglik, k, *criteria, weight in zip(*self._columns.values()):
            rounded = (f"{each:.2f}" for each in criteria)
            rows.append([str(name), f"{loglik:.3f}", str(k), *rounded, f"{weight:.3f}"])
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class HeldOutComparison(Comparison):
    """Its columns are name, total, stderr, delta and delta_stderr."""

    @property
    def _cells(self) -> list[list[str]]:
        rows = [["", "held-out log-density", "std. error", "delta", "its std. error"]]
        for name, *numbers in zip(*self._columns.values()):
            rows.append([str(name), *(f"{each:.2f}" for each in numbers)])
        return rows


def compare(fits: Mapping[str, Fit] | Mapping[str, LeftOut]) -> Comparison:
    """Models of the same data: fits by AIC, AICc and BIC, or results of `loo` by their totals."""
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("`compare` takes a dict of fits, such as {'small': fit1, 'large': fit2}.")
    held_out = {name: each for name, each in fits.items() if isinstance(each, LeftOut)}
    if held_out and len(held_out) < len(fits):
        raise TypeError("`compare` takes either fits or results of ml.loo, and not some of each.")
    return _by_held_out(held_out) if held_out else _by_criteria(cast(Mapping[str, Fit], fits))


def _by_held_out(results: Mapping[str, LeftOut]) -> Comparison:
    fits = {repr(name): each._fit for name, each in results.items()}
    _require_comparable(fits, nested=False, of_likelihoods=False)
    (first_name, first), *_ = results.items()
    for name, each in results.items():
        if not np.array_equal(each._owners, first._owners):
            raise ValueError(
                f"{first_name!r} and {name!r} leave out different units, so their totals cannot be "
                "compared. Give `ml.loo` the same `by` for both."
            )
        if np.isnan(each.total):
            raise ValueError(f"{name!r} has no total, as it has no estimate without some units.")
    totals = np.array([each.total for each in results.values()])
    best = list(results.values())[totals.argmax()]
    with np.errstate(invalid="ignore"):
        gaps = [best.pointwise - each.pointwise for each in results.values()]
    delta, delta_stderr = np.array([total_and_error(gap, best._repeats) for gap in gaps]).T
    columns = {
        "name": list(results),
        "total": totals,
        "stderr": np.array([each.stderr for each in results.values()]),
        "delta": delta,
        "delta_stderr": delta_stderr,
    }
    count = best._repeats.sum()
    note = f"{count:,.10g} units were left out in turn. delta is the shortfall from the best."
    return HeldOutComparison(columns, (note,))


def _by_criteria(fits: Mapping[str, Fit]) -> Comparison:
    for name, fit in fits.items():
        require_estimates(fit, "compare")
        if fit._outline.has_prior:
            raise ValueError(
                f"`compare` needs maximum-likelihood fits, but {name!r} has a prior. Use "
                "ml.loo or ml.log_evidence; or, if it is a measurement, make it a part."
            )
        _refuse_sampling(fit, "compare")
    _require_comparable({repr(name): fit for name, fit in fits.items()}, nested=False)
    loglik, k, n = (
        np.array(column)
        for column in zip(
            *((f.loglik, _dimension(f), f._solution.total_weight) for f in fits.values())
        )
    )
    with np.errstate(all="ignore"):
        aic = 2 * k - 2 * loglik
        bic = k * np.log(n) - 2 * loglik
        aicc = aic + np.where(n <= k + 1, np.inf, 2 * k * (k + 1) / (n - k - 1))
        delta = aicc - aicc.min()
        weight = np.exp(-delta / 2) / np.exp(-delta / 2).sum()
    columns = {"name": list(fits), "loglik": loglik, "k": k, "aic": aic, "aicc": aicc, "bic": bic}
    notes = [f"n = {n[0]:,.10g}. delta and weight are by AICc."]
    notes += [
        f"{name} is {fit.status}, so k counts only what the data determine."
        for name, fit in fits.items()
        if not fit._is_optimum
    ]
    notes += [
        f"{name} is approximate, and so is its log-likelihood."
        for name, fit in fits.items()
        if fit.status is Status.APPROXIMATE
    ]
    return Comparison(columns | {"delta": delta, "weight": weight}, tuple(notes))


def log_evidence(fit: Fit) -> float:
    """Laplace's approximation to log P(data). The prior must be smooth and normalised."""
    require_converged(fit, "log_evidence")
    _refuse_sampling(fit, "log_evidence")
    if fit.status is Status.APPROXIMATE:
        raise ValueError(f"The evidence needs the integral's value. {fit.message}")
    if fit.flagged:
        raise ValueError(
            f"The evidence needs an interior mode, but {labels_of(fit, fit.flagged)} is at a limit."
        )
    solution = fit._solution
    layout = fit._solution.layout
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
        if objective.program.rules:
            raise ValueError(
                "The evidence needs a normalised prior, which `subject_to` cuts short."
            )
        if objective.l1_mask is not None or objective.context.has_other_kinks:
            raise ValueError(
                "Laplace's approximation needs a smooth prior, and this one has a kink."
            )
        bare = independent & ~has_prior(objective, solution.x)
    if bare.any() or solution.flat_leaves:
        raise ValueError(
            "The evidence needs a normalised prior on every free parameter, and there is none "
            f"on {listing([*layout.labelled(bare), *solution.flat_leaves])}."
        )
    covariance = solution.covariance.model_based.factored.densified(layout)
    volume = np.linalg.slogdet(covariance.hessian_root[independent])[1]
    return float(layout.size / 2 * np.log(2 * np.pi) + volume - fit.loss)


def _refuse_sampling(fit: Fit, what: str) -> None:
    if fit._solution.scheme.sampling:
        raise ValueError(
            f"`{what}` needs a likelihood, and with sampling weights the loss is none. Use "
            "`ml.lr_test` or `ml.wald_test`; or if the weights are frequencies, fit with "
            "`sampling=False`."
        )


def has_prior(objective: Objective, x: Floats) -> Mask:
    """The entries that the prior depends on. A constant can be normalised on a bounded range."""
    layout = objective.program.layout
    if not objective.penalties:
        return np.zeros_like(layout.fixed)
    nearby = x + _NEARBY * generic(len(x)) * (1 + np.abs(x))
    slope = objective.with_l1_by_autodiff().penalties[0].gradient(nearby).gradient
    return layout.entries_of(slope != 0) | np.isfinite(layout.limits).all(axis=0)
