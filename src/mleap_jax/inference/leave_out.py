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
from ..fitting.solving import problem_behind
from ..latent.marginal import Marginal
from ..latent.units import Units
from ..progress import Progress
from .fold_estimates import FoldEstimates
from .guards import require_converged, require_fit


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
        found = FoldEstimates(fit, problem, folds)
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
    if by is None:
        owners = _own_folds(problem)
    else:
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
