"""`fit_many`: thousands of fits of one model, each with its own verdict."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..common import (
    ConvergenceWarning,
    Floats,
    Indices,
    Mask,
    PyTree,
    full_precision,
    listing,
    whole_number,
)
from ..data import Table, as_labels, as_table, as_weights, warn_of_unaligned
from ..execution.processes import Device, Team
from ..model import Model
from ..names import Names
from ..objective import stacks
from ..progress import Progress
from ..solvers.options import Solver
from ..verdict.status import Status
from .problem import Options, Problem, as_dtype, check_model
from .result import Fit
from .safeguards import warn_of_decisive_gaps
from .solving import check_solver, solve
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
    messages: dict[int, str]  # by position, for each fit whose status is not "converged"

    def __repr__(self) -> str:
        return f"<Fits: {tally(self.status)}>"


def tally(status: np.ndarray) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(map(str, status)).most_common())


def fit_many(
    model: Model,
    init: PyTree,
    data: PyTree,
    *,
    by: ArrayLike | None = None,
    weights: ArrayLike | None = None,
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
    check_solver(model, solver, repeated=True)
    starts = whole_number("starts", starts)
    options: Options = {
        "fixed": fixed,
        "dtype": as_dtype(dtype),
        "devices": team.devices and team.devices[:1],
    }
    warn_of_unaligned(data, weights=weights, by=by)
    with full_precision():
        if by is None:
            sets = as_table(data)
            groups, first = np.arange(sets.rows), _first_set(sets, model.joint)
            frequencies = None
            if weights is not None:
                first = first.weighted(np.ones(first.rows), model.joint)
                frequencies = as_weights(weights, (sets.rows, first.rows))
            problem = Problem.on_table(model, init, first, **options)
            packing: stacks.Packing = stacks.EqualSets(sets, frequencies, problem.objective)
            table = first if model.joint else _end_to_end(problem, sets, frequencies)
        else:
            table = as_table(data).weighted(weights, model.joint)
            groups, group = as_labels(by, table.rows, "by")
            sample = table.take(np.flatnonzero(group == 0) if model.joint else slice(0, 1))
            problem = Problem.on_table(model, init, replace(sample, weights=None), **options)
            packing = stacks.Groups(table, group, len(groups), problem.objective)
        fits = solve_many(problem, packing, team, progress, solver, starts=starts, seed=seed)
        if by is None or not model.joint:
            warn_of_decisive_gaps(problem, table, problem.start)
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


def _first_set(sets: Table, joint: bool) -> Table:
    if not joint and any(len(column.shape) < 2 for column in sets.columns):
        raise ValueError(
            "Each part of `data` needs two leading axes, data sets and rows. "
            "For one table of rows in groups, pass `by=`."
        )
    first = sets.holding(tuple(column[0] for column in sets.take(slice(0, 1)).columns), None)
    first.check_rows(joint)
    return first


def _end_to_end(problem: Problem, sets: Table, weights: Floats | None) -> Table:
    """The rows of all the sets, if any column is to be searched for gaps."""
    if not problem.objective.program.compared_columns:
        return problem.objective.rows.table
    columns = tuple(np.reshape(c[:], (-1, *c.shape[2:])) for c in sets.columns)
    return sets.holding(columns, None if weights is None else weights.ravel())


def solve_many(
    problem: Problem,
    packing: stacks.Packing,
    team: Team,
    progress: bool | None,
    solver: Solver | None = None,
    **search: int,
) -> Fits:
    """Settle what can be settled side by side, and give each of the rest `fit`'s full search."""

    def alone(fit: int) -> Fit:
        table = packing.alone(fit)
        if not table.rows or not table.total_weight:
            raise ValueError("This data set has no rows of positive weight.")
        return solve(problem.on(table), solver, Progress(), **search)

    stackable = solver is None and search.get("starts", 1) == 1
    settled = solve_stacks(problem.objective, problem.start, packing, team) if stackable else ()
    return collect(problem, len(packing.counts), alone, progress, settled)


def collect(
    problem: Problem,
    total: int,
    solve_alone: Callable[[int], Fit],
    progress: bool | None,
    settled: Iterable[tuple[Indices, Estimates]] = (),
) -> Fits:
    """So many fits like `problem`: those that are `settled`, and then each of the others."""
    theta, stderr = np.tile(problem.init, (total, 1)), np.full((total, len(problem.init)), np.nan)
    loglik, status = np.full(total, np.nan), np.empty(total, object)
    status.fill(Status.NOT_CONVERGED)
    messages, refusals, converged = {}, [], np.zeros(total, bool)
    with Progress(progress, "fit", total) as bar:
        for fits, estimates in settled:
            theta[fits], stderr[fits], loglik[fits] = estimates
            status[fits], converged[fits] = np.array([Status.CONVERGED], object), True
            bar.advance(len(fits))
        for fit in np.flatnonzero(~converged).tolist():
            try:
                alone = solve_alone(fit)
            except ValueError as error:
                messages[fit] = str(error)
                refusals.append(error)
            else:
                theta[fit], stderr[fit] = alone._solution.theta, alone._solution.covariance.stderr()
                loglik[fit], status[fit], converged[fit] = (
                    alone.loglik,
                    alone.status,
                    alone.converged,
                )
                if alone.status is not Status.CONVERGED:
                    messages[fit] = alone.message
            bar.advance(1)
    if len(refusals) == total:
        raise refusals[0]
    layout = problem.objective.program.layout
    return Fits(
        layout.tree(theta),
        layout.tree(stderr),
        loglik,
        status,
        converged,
        np.arange(total),
        layout.names,
        messages,
    )
