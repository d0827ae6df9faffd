"""`fit_many`: thousands of fits of one model, each with its own verdict."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from numpy.typing import DTypeLike

from ..common import (
    ConvergenceWarning,
    Floats,
    Indices,
    Mask,
    PyTree,
    listing,
    refuse_traced,
)
from ..data import Table, as_weights
from ..datasets import Dataset, Section, as_tables, by_part, refuse_unaligned_parts, unit_codes
from ..execution.processes import Device, Team, working_on
from ..model import Model
from ..names import Labels, Names
from ..objective import checks, stacks
from ..progress import Progress
from ..solvers.options import Solver
from ..verdict.status import Cause, Status
from .float32 import for_stacks
from .problem import Options, Problem, as_dtype, check_model
from .result import Fit
from .robust.sandwich import NO_ERRORS, with_weights_as
from .scheme import is_sampling
from .solving import check_solver, check_starts, solve
from .stacked import Estimates, solve_stacks


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """The results of many fits, along a leading axis."""

    params: PyTree
    stderr: PyTree
    loglik: Floats
    status: np.ndarray
    converged: Mask
    groups: np.ndarray
    names: tuple[str, ...]
    messages: dict[int, str]  # by position, for each that is not "converged" or has no sandwich
    labels: tuple[str, ...] = ()
    _intervals: tuple[int, ...] = ()  # the fits that have a whole interval of optima

    def __repr__(self) -> str:
        return f"<Fits: {tally(self.status)}>"


def tally(status: np.ndarray) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(map(str, status)).most_common())


def fit_many(
    model: Model,
    init: PyTree,
    data: PyTree,
    *,
    by: PyTree = None,
    weights: PyTree = None,
    sampling: bool | None = None,
    solver: Solver | None = None,
    fixed: Names | None = None,
    starts: int = 1,
    seed: int = 0,
    dtype: DTypeLike = "float64",
    devices: Sequence[Device] | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit each data set on the leading axis of `data`, or each group of rows labelled `by`.

    The other options are `fit`'s, except that `devices` share out the fits. A data set that
    `fit` would refuse is `not_converged`, with the reason in `messages`. One warning covers all.
    """
    team = Team(devices)
    if team.distributed:
        raise ValueError("`fit_many` runs within one process. Give each its own share of the fits.")
    check_model(model)
    refuse_traced((data, weights, by), "Some of the data")
    starts = check_starts(starts)
    options: Options = {
        "fixed": fixed,
        "dtype": as_dtype(dtype),
        "devices": team.devices and team.devices[:1],
    }
    refuse_unaligned_parts(model._parts, data, weights=weights, by=by)
    with working_on(devices):
        if by is None:
            problem, packing, given = _equal_sets(model, init, data, weights, options)
            groups = np.arange(len(packing.counts))
        else:
            rows = Dataset.of(model._parts, data, weights)
            given = [section.table.weights for section in rows.sections]
            groups, owners = unit_codes(rows.observed, by_part(by, model._parts, "by"), "by")
            problem, packing = ragged_sets(model, init, rows, owners, len(groups), **options)
        problem = problem.for_solver(solver)
        check_solver(problem, solver, repeated=True)
        checks.check_priors(problem.objective, problem.init)
        sampling = is_sampling(sampling, given)
        fits = solve_many(problem, packing, team, progress, solver, starts, seed, sampling)
    failed = np.flatnonzero(~fits.converged)
    if len(failed):
        warnings.warn(
            f"{len(failed):,} of {len(groups):,} fits did not converge "
            f"({tally(fits.status[failed])}): {listing(groups[failed])}. "
            f"The first: {fits.messages[failed[0]]}",
            ConvergenceWarning,
            stacklevel=2,
        )
    return replace(fits, groups=groups)


def _equal_sets(
    model: Model, init: PyTree, data: PyTree, weights: PyTree, options: Options
) -> tuple[Problem, stacks.Packing, list[Floats | None]]:
    """The first set's problem, all the sets, and the weights of each part."""
    parts = model._parts
    sets = as_tables(dict.fromkeys(parts, False), data)
    given = by_part(weights, parts, "weights")
    if any(table.sparse for table in sets.values()):
        raise ValueError(
            "A sparse matrix has no axis for data sets. Stack the rows, and pass `by=`."
        )
    if len({table.rows for table in sets.values() if table.columns}) != 1:
        raise ValueError("Every part of `data` needs as many data sets, on its first axis.")
    first = {part: _first_set(table, parts[part]) for part, table in sets.items()}
    frequencies: list[Floats | None] = []
    for part, table in first.items():
        if given[part] is not None:
            first[part] = table.weighted(np.ones(table.rows), parts[part] or not table.columns)
        shape = sets[part].rows, table.rows
        frequencies.append(
            None if given[part] is None else as_weights(given[part], shape, signed=True)
        )
    problem = Problem.on_dataset(model, init, Dataset.of_tables(parts, first), **options)
    problem = for_stacks(problem)
    packing = stacks.EqualSets(list(sets.values()), frequencies, problem.objective)
    return problem, packing, frequencies


def ragged_sets(
    model: Model,
    init: PyTree,
    rows: Dataset,
    owners: Sequence[Indices],
    fits: int,
    axes: Labels = (),
    **options: Unpack[Options],
) -> tuple[Problem, stacks.Packing]:
    """The fits to which `owners` assign each section's units, and a problem like theirs."""

    def sample(section: Section, owner: Indices) -> Section:
        chosen = np.flatnonzero(owner == owner.min()) if section.joint else np.zeros(1, int)
        return section.take(chosen).with_weights(None)

    problem = Problem.on_dataset(model, init, rows.map(sample, owners), axes, **options)
    problem = for_stacks(problem)
    return problem, stacks.RaggedSets(rows, owners, fits, problem.objective)


def _first_set(sets: Table, joint: bool) -> Table:
    if not joint and any(len(column.shape) < 2 for column in sets.columns):
        raise ValueError(
            "Each part of `data` needs two leading axes, data sets and rows. "
            "For one table of rows in groups, pass `by=`."
        )
    first = sets.holding(tuple(column[0] for column in sets.take(slice(0, 1)).columns), None)
    if first.columns:
        first.check_rows(joint)
    return replace(first, headings=())


def solve_many(
    problem: Problem,
    packing: stacks.Packing,
    team: Team,
    progress: bool | None,
    solver: Solver | None = None,
    starts: int = 1,
    seed: int = 0,
    sampling: bool = False,
) -> Fits:
    """Settle what can be settled side by side, and give each of the rest `fit`'s full search."""

    def alone(fit: int) -> Fit:
        dataset = packing.alone(fit)
        if not any(section.table.total_weight for section in dataset.sections):
            raise ValueError("This data set has no rows of positive weight.")
        one = problem.on(dataset)
        return with_weights_as(sampling, solve(one, solver, Progress(), starts, seed), one)

    objective = problem.objective
    has_plain_rows = len(objective.data) == 1 and not objective.data[0].section.joint
    stackable = solver is None and starts == 1 and (has_plain_rows or not sampling)
    settled = solve_stacks(objective, problem.start, packing, team, sampling) if stackable else ()
    return collect(problem, len(packing.counts), alone, progress, settled)


def collect(
    problem: Problem,
    total: int,
    solve_alone: Callable[[int], Fit],
    progress: bool | None,
    settled: Iterable[tuple[Indices, Estimates]] = (),
) -> Fits:
    """So many fits like `problem`: those that are `settled`, and then each of the others."""
    layout = problem.objective.program.layout
    theta = np.tile(problem.init, (total, 1))
    stderr = np.full((total, len(problem.init)), np.nan)
    loglik = np.full(total, np.nan)
    status = np.empty(total, object)
    status.fill(Status.NOT_CONVERGED)
    messages: dict[int, str] = {}
    refusals = []
    converged = np.zeros(total, bool)
    intervals: list[int] = []
    with Progress(progress, "fit", total) as bar:
        for fits, estimates in settled:
            theta[fits], stderr[fits], loglik[fits], at_limit = estimates
            status[fits] = np.array([Status.CONVERGED], object)
            for limits in np.unique(at_limit[at_limit.any(axis=1)], axis=0):
                alike = fits[(at_limit == limits).all(axis=1)]
                status[alike] = np.array([Status.BOUNDARY], object)
                message = Cause.AT_LIMIT.explanation.format(names=listing(layout.labelled(limits)))
                messages |= dict.fromkeys(alike.tolist(), message)
            converged[fits] = True
            bar.advance(len(fits))
        for fit in np.flatnonzero(~converged).tolist():
            try:
                alone = solve_alone(fit)
            except ValueError as error:
                messages[fit] = str(error)
                refusals.append(error)
            else:
                theta[fit] = alone._solution.theta
                stderr[fit] = alone._solution.covariance.stderr()
                loglik[fit] = alone.loglik
                status[fit] = alone.status
                converged[fit] = alone.converged
                if (
                    alone.status is not Status.CONVERGED
                    or alone._solution.covariance_kind == NO_ERRORS
                ):
                    messages[fit] = alone.message
                    intervals += [fit] * (alone._has_estimates and not alone._is_optimum)
            bar.advance(1)
    if len(refusals) == total:
        raise refusals[0]
    return Fits(
        layout.tree(theta),
        layout.tree(stderr),
        loglik,
        status,
        converged,
        np.arange(total),
        layout.names,
        dict(sorted(messages.items())),
        layout.labels,
        tuple(intervals),
    )
