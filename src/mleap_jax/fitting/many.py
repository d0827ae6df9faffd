"""`fit_many`: thousands of fits of one model, each with its own verdict."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, ConvergenceWarning, PyTree, full_precision, listing, whole_number
from ..data import Table, as_labels, as_table, as_weights
from ..model import Model
from ..names import Names
from ..objective import queries, stacks, xla
from ..objective.core import as_dtype
from ..objective.kinks import off_zero
from ..objective.processes import Team
from ..objective.program import Context, Program, strict_value
from ..objective.queries import Query
from ..objective.rows import in_parallel
from ..progress import Progress
from ..solvers import newton
from ..solvers.loop import run_stacked
from ..solvers.options import Solver
from ..verdict.status import Status
from .problem import Problem, check_solver
from .result import Fit
from .shortcut import confirm

_STACKED_PARAMETERS = 64
_STACKED_STEPS = 50  # a fit that needs more goes on alone, and holds up no other


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """The results of many fits, along a leading axis."""

    params: PyTree
    stderr: PyTree
    loglik: Array
    status: Array
    converged: Array
    groups: Array
    names: tuple[str, ...]
    messages: dict[int, str]  # by position, for each fit whose status is not "converged"

    def __repr__(self) -> str:
        return f"<Fits: {tally(self.status)}>"


def tally(status: Array) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(map(str, status)).most_common())


def fit_many(
    model: Model,
    init: PyTree,
    data: PyTree,
    *,
    by: Any = None,
    weights: Array | None = None,
    solver: Solver | None = None,
    fixed: Names | None = None,
    starts: int = 1,
    seed: int = 0,
    dtype: Any = "float64",
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Fits:
    """Fit each data set on the leading axis of `data`, or each group of rows labelled `by`.

    The other options are `fit`'s, except that `devices` share out the fits. A data set that
    `fit` would refuse is `not_converged`, with the reason in `messages`. One warning covers all.
    """
    team = Team(devices)
    if team.distributed:
        raise ValueError("`fit_many` runs within one process. Give each its own share of the fits.")
    check_solver(model, solver, repeated=True)
    starts = whole_number("starts", starts)
    options = {
        "fixed": fixed,
        "dtype": as_dtype(dtype),
        "devices": team.devices and team.devices[:1],
    }
    with full_precision():
        if by is None:
            sets = as_table(data)
            groups, first = np.arange(sets.rows), _first_set(sets, model.joint)
            if weights is not None:
                first = first.weighted(np.ones(first.rows), model.joint)
                weights = as_weights(weights, (sets.rows, first.rows))
            problem = Problem.on_table(model, init, first, **options)
            plan: stacks.Plan = stacks.EqualSets(
                sets, first, weights, problem.objective.program, team
            )
        else:
            table = as_table(data).weighted(weights, model.joint)
            groups, group = as_labels(by, table.rows, "by")
            sample = table.take(np.flatnonzero(group == 0) if model.joint else slice(0, 1))
            problem = Problem.on_table(model, init, replace(sample, weights=None), **options)
            plan = stacks.Groups(table, group, len(groups), problem.objective.program, team)
        fits = solve_many(problem, plan, team, progress, solver, starts=starts, seed=seed)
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


def solve_many(
    problem: Problem,
    plan: stacks.Plan,
    team: Team,
    progress: bool | None,
    solver: Solver | None = None,
    **search: int,
) -> Fits:
    """Settle what can be settled side by side, and give each of the rest `fit`'s full search."""
    objective, total = problem.objective, len(plan.counts)
    theta, stderr = np.tile(problem.init, (total, 1)), np.full((total, len(problem.init)), np.nan)
    loglik, status = np.full(total, np.nan), np.empty(total, object)
    status.fill(Status.NOT_CONVERGED)
    messages, refusals, converged = {}, [], np.zeros(total, bool)
    stackable = solver is None and search.get("starts", 1) == 1 and objective.kinked is None
    with Progress(progress, "fit", total) as bar:
        if stackable and 0 < objective.size <= _STACKED_PARAMETERS and plan.members:
            task = partial(_solve_stack, problem, plan, team)
            for fits, *results in in_parallel(task, len(plan.members), team, independent=True):
                theta[fits], stderr[fits], loglik[fits] = results
                status[fits], converged[fits] = np.array([Status.CONVERGED], object), True
                bar.advance(len(fits))
        for fit in np.flatnonzero(~converged).tolist():
            try:
                alone = _solve_alone(problem, plan.alone(fit), solver, search)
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
    layout = objective.program.layout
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


def _solve_alone(
    problem: Problem, table: Table, solver: Solver | None, search: dict[str, int]
) -> Fit:
    if not table.rows or not table.total_weight:
        raise ValueError("This data set has no rows of positive weight.")
    return problem.on(table).solve(solver, Progress(), **search)


def _solve_stack(problem: Problem, plan: stacks.Plan, team: Team, number: int) -> tuple[Array, ...]:
    """The fits of one stack that reach a plain minimum, with their results."""
    objective, fits = problem.objective, plan.members[number]
    stack = plan.stack(number)
    if team.devices:
        stack = jax.device_put(stack, team.devices[number % team.size])
    state = newton.init(newton.settings(objective), off_zero(problem.start))
    counts = np.pad(plan.counts[fits], (0, plan.slots - len(fits)))
    settle = objective.program.compiled(_settle, option=xla.OWN_SUMS)
    settled, *results = map(np.asarray, settle(objective.context, stack, state, counts))
    kept = np.flatnonzero(settled)
    return fits[kept], *(result[kept] for result in results)


def _settle(
    program: Program, context: Context, stack: stacks.Stack, start: newton.State, counts: Array
) -> tuple[Array, ...]:
    """Whether each fit is a plain minimum, and its results. A spare slot has a count of 0."""

    def ask(query: Query, *where: Array) -> Any:
        return stack.ask(program, query, context, *where)

    def values(first: Array, second: Array) -> Array:
        return ask(queries.values, jnp.stack([first, second], axis=1)).T

    def report(x: Array, factor: Array, loss: Array) -> tuple[Array, ...]:
        theta, root = program.pushed(context.anchor, x, factor)
        return theta, jnp.linalg.norm(root, axis=1), program.penalty(context, x)[0] - loss

    states = run_stacked(ask, newton.METHOD, start, counts > 0, _STACKED_STEPS)
    settled, plain = confirm(program, values, states, None, counts)
    settled &= counts > 0
    if program.has_indexing:
        settled &= jnp.isfinite(ask(strict_value, states.x))
    return settled, *jax.vmap(report)(states.x, plain.factor, states.loss)
