"""`loo`: the estimates without each row or group, and how well they then predict it."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ..common import ConvergenceWarning, Floats, Indices, Mask, PyTree, listing, refuse_numbers
from ..data import as_labels
from ..datasets import by_part, refuse_unaligned_parts, unit_codes
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.robust.deletions import Folds, one_repeat, refuse_inseparable
from ..fitting.solving import problem_behind, solve
from ..latent.marginal import Marginal
from ..latent.units import Units
from ..objective.active_set import l1_of
from ..objective.core import Objective
from ..progress import Progress
from .departures import Departures
from .guards import require_converged, require_fit

# Standard errors by which a step may seem to be off: half of a twentieth, as that is an estimate.
_ALLOWED = 0.025
# A step's error grows as the square of its length. Steps are checked from the longest down, until
# so many times the worst ratio among at least so many of them would be allowed.
_SAFETY, _FEWEST_CHECKS = 10, 4
# Leverages. Above the first a fold is always checked, and above the second always refitted.
_INFLUENTIAL, _DECISIVE = 0.1, 0.99


@dataclass(frozen=True, eq=False, repr=False)
class LeftOut:
    """A leading axis of rows or groups. `pointwise` is NaN at weight 0, or if a refit failed."""

    params: PyTree
    pointwise: Floats  # the log-density of each, from the others
    refitted: Mask  # where one step would not do
    _repeats: Floats
    _owners: Indices
    _fit: Fit

    @property
    def total(self) -> float:
        return total_and_error(self.pointwise, self._repeats)[0]

    @property
    def stderr(self) -> float:
        """That of `total`, over samples of as many units."""
        return total_and_error(self.pointwise, self._repeats)[1]

    def __repr__(self) -> str:
        counts = f"{len(self.pointwise):,} left out, {self.refitted.sum():,} refitted"
        return f"<LeftOut: {counts}, total {self.total:.6g} ± {self.stderr:.3g}>"


def total_and_error(pointwise: Floats, repeats: Floats) -> tuple[float, float]:
    terms = pointwise[repeats > 0]
    repeats = repeats[repeats > 0]
    count = repeats.sum()
    total = repeats @ terms
    with np.errstate(invalid="ignore"):
        squares = repeats @ (terms - total / count) ** 2
    return float(total), float(np.sqrt(squares * count / (count - 1)))


def loo(fit: Fit, by: PyTree = None, *, progress: bool | None = None) -> LeftOut:
    """Leave out each row in turn, or each group with a label in `by`, in sorted order.

    One Newton step serves, unless it would be off by a twentieth of a standard error; that fold is
    then refitted. A fit with `groups` leaves out those. Of a row with a frequency, one repeat goes.

    Warns:
        ConvergenceWarning: if there is no estimate without some fold.
    """
    require_fit(fit, "loo")
    if not fit._has_estimates:
        require_converged(fit, "loo")
    data = fit._given.data
    refuse_unaligned_parts(fit.model._parts, data, by=by)
    solution = fit._solution
    with fit._working():
        problem = problem_behind(fit, interior=True)
        folds, owners = _folds(fit, problem, by)
        count = len(folds.repeats)
        what = f"The estimates of {len(solution.x):,} parameters without each of {count:,} units"
        refuse_numbers(count * len(solution.x), what, "Leave out fewer, larger groups with `by`.")
        found = _Estimates(fit, problem, folds)
        with Progress(progress, "fold", int(np.count_nonzero(folds.repeats))) as bar:
            if folds.latent or not isinstance(problem.objective, Marginal):
                found.take_steps(bar)
            found.refit_the_rest(bar)
        params = found.params()
    failed = np.flatnonzero(np.isnan(found.pointwise) & found.is_refitted)
    if len(failed):
        warnings.warn(
            f"Without each of the units {listing(failed)} there is no estimate, so `total` is NaN. "
            f"The first: {found.failures[0]}",
            ConvergenceWarning,
            stacklevel=2,
        )
    return LeftOut(params, found.pointwise, found.is_refitted, folds.repeats, owners, fit)


def _folds(fit: Fit, problem: Problem, by: PyTree) -> tuple[Folds, Indices]:
    """With the fold of every unit of the data, end to end."""
    objective = problem.objective
    terms = [term for term in objective.data if term.section.has_data]
    refuse_inseparable(objective, terms)
    sections = [term.section for term in terms]
    owners = _own_folds(problem)
    if by is not None:
        owners = unit_codes(sections, by_part(by, problem.model._parts, "by"), "by")[1]
    of_all = np.concatenate([np.empty(0, int), *owners])
    removed = np.concatenate([np.empty(0), *(section.weights for section in sections)])
    repeats = np.sign(np.bincount(of_all, np.abs(removed)))
    if by is None and not fit._solution.scheme.sampling:
        removed, repeats[of_all] = one_repeat(removed)
    if repeats.sum() < 2:
        raise ValueError("There is only one unit, so nothing is left once it is left out.")
    folds = Folds(objective, terms, None, owners, problem.dataset.split(removed), repeats)
    if isinstance(objective, Marginal) and by is not None:
        with suppress(ValueError):  # folds that share latent variables have no losses of their own
            folds = _of_whole_groups(folds, Units(objective, fit._solution.x, "loo"))
    return folds, of_all


def _own_folds(problem: Problem) -> list[Indices]:
    """Each unit is one, in the order of the parts and then of the rows or the groups' labels."""
    owners: list[Indices] = []
    count = 0
    for part in problem.model._parts:
        own = [section for section in problem.dataset.observed if section.part == part]
        sizes = [section.table.rows for section in own]
        places: Indices = np.arange(sum(sizes))
        if own and own[0].groups is not None:
            labels = np.concatenate([section.groups for section in own])
            places = as_labels(labels, len(labels), "groups")[1]
        owners += np.split(count + places, np.cumsum(sizes)[:-1]) if own else []
        count += len(places)
    return owners


def _of_whole_groups(folds: Folds, units: Units) -> Folds:
    assert isinstance(folds.objective, Marginal)
    of_groups = units.clustered({t.section: each for t, each in zip(folds.terms, folds.owners)})
    outside = [k for k, term in enumerate(folds.terms) if term in folds.objective.outside]
    return replace(
        folds,
        terms=[folds.terms[k] for k in outside],
        latent=units,
        owners=[*(folds.owners[k] for k in outside), of_groups],
        removed=[*(folds.removed[k] for k in outside), np.ones(units.count)],
    )


class _Estimates:
    """Those without each fold, in free coordinates, as they are found."""

    def __init__(self, fit: Fit, problem: Problem, folds: Folds) -> None:
        self._fit = fit
        self._problem = problem
        self._folds = folds
        self._x = fit._solution.x
        count = len(folds.repeats)
        self._points = np.tile(self._x, (count, 1))
        self._refits: dict[int, Floats] = {}  # on the user's scale
        self.pointwise = np.full(count, np.nan)
        self.is_refitted: Mask = folds.repeats > 0
        self.failures: list[str] = []

    def take_steps(self, bar: Progress) -> None:
        solution = self._fit._solution
        objective = self._problem.objective
        basis = solution.covariance.model_based.factored.densified(solution.layout).free_root
        if solution.on_kinks is not None or not basis.shape[1]:
            return
        allowed = _ALLOWED * self._standard_error()
        departures = Departures(objective, self._x, basis, solution.restrictions)
        lengths, leverages, errors = np.zeros((3, len(self.pointwise)))
        for batch in self._folds.batches(self._x, basis):
            steps = batch.steps()
            self._points[batch.folds] += steps @ basis.T
            self.pointwise[batch.folds] = -batch.losses(steps)
            lengths[batch.folds] = np.linalg.norm(steps, axis=1)
            leverages[batch.folds] = batch.leverages()
            errors[batch.folds] = departures.of(batch, steps, allowed)
            bar.advance(len(steps))
        errors[(leverages > _DECISIVE) | ~np.isfinite(self.pointwise + lengths)] = np.inf

        (doubtful,) = np.nonzero(
            (errors <= allowed) & ((lengths > allowed) | (leverages > _INFLUENTIAL))
        )
        worst = 0.0
        for rank, fold in enumerate(doubtful[np.argsort(-lengths[doubtful])].tolist()):
            is_safe = rank >= _FEWEST_CHECKS and _SAFETY * worst * lengths[fold] ** 2 < allowed
            if not is_safe or leverages[fold] > _INFLUENTIAL:
                error = self._error(fold, basis) / (1 - leverages[fold])
                errors[fold] += error
                worst = max(worst, error / max(lengths[fold], allowed) ** 2)
        self.is_refitted &= ~(errors <= allowed)
        if objective.l1_mask is not None:
            self._points[objective.l1_mask & (self._points * self._x < 0)] = 0

    def _standard_error(self) -> float:
        """The least of the fit's own, as a multiple of the inverse Hessian's."""
        covariance = self._fit._solution.covariance
        if not covariance.is_robust:
            return 1.0
        ratios = covariance.stderr() / covariance.model_based.stderr()
        return float(np.fmin.reduce(ratios, initial=np.inf) if (ratios > 0).any() else 1)

    def _error(self, fold: int, basis: Floats) -> float:
        """The length of a second step, with what a log scale makes of it."""
        point = self._points[fold]
        rest = self._folds.without(fold)
        here = rest.gradient(point)
        slope = (here.gradient + l1_of(here) * np.sign(self._x)) @ basis
        growth = np.exp(np.abs(point - self._x)[rest.logarithmic].max(initial=0))
        if self._folds.latent:  # whose losses were only quadratics
            self.pointwise[fold] = self._held_out(rest, point)
        return float(np.nan_to_num(np.linalg.norm(slope) * growth + 0 * here.value, nan=np.inf))

    def _held_out(self, rest: Objective, point: Floats) -> float:
        """Where the whole loss has no value, the fold lies outside the support."""
        density = rest.value(point) - self._problem.objective.value(point)
        return -np.inf if np.isnan(density) else density

    def refit_the_rest(self, bar: Progress) -> None:
        (folds,) = np.nonzero(self.is_refitted)
        bar.restart(len(folds))
        for fold in folds.tolist():
            rest = self._folds.without(fold)
            refit = solve(replace(self._problem, objective=rest), None, Progress())
            solution = refit._solution
            self._refits[fold] = solution.theta
            self.pointwise[fold] = np.nan
            if refit._has_estimates:
                self.pointwise[fold] = self._held_out(rest, solution.x)
            else:
                self._refits[fold] = np.where(solution.unexplained, np.nan, solution.theta)
                self.failures.append(f"{refit.status}: {refit.message}")
            bar.advance(1)

    def params(self) -> PyTree:
        """Latent entries are NaN, as in the bootstrap, but for those with a flat density."""
        solution = self._fit._solution
        objective = self._problem.objective
        leaves = objective.program.constrained(objective.context, self._points)
        is_blank = solution.layout.latent if self._folds.latent else solution.predicted
        for number, leaf in enumerate(solution.layout.leaves):
            if is_blank[leaf.entries].any():
                leaves[number] = np.broadcast_to(np.nan, leaves[number].shape)
                continue
            leaves[number] = own = np.require(leaves[number], requirements="W")
            estimate = solution.theta[leaf.entries].reshape(leaf.shape)
            is_on_a_limit = (
                estimate == solution.layout.limits[:, leaf.entries].reshape(2, *leaf.shape)
            ).any(axis=0)
            if is_on_a_limit.any():  # the free coordinates only come near it
                own[...] = np.where(is_on_a_limit, estimate, own)
            for fold, theta in self._refits.items():
                own[fold] = theta[leaf.entries].reshape(leaf.shape)
        return solution.layout.form.unflatten(leaves)
