"""A run of SGD that is watched: its held-out rows, its callback, and the verdict on it."""

from collections.abc import Callable, Mapping

import numpy as np

from ..common import Floats, PyTree
from ..data import Table, differences
from ..datasets import Dataset, Part, as_tables, by_part, named, refuse_unaligned_parts
from ..objective import checks
from ..objective.core import Objective
from ..progress import Progress
from ..solvers.lbfgs import can_go_lower
from ..solvers.loop import Stop
from ..solvers.options import SGD, Callback, NotStored
from ..solvers.watch import Watch
from ..verdict.status import Cause, Verdict
from .outcome import Outcome
from .problem import Problem
from .search import SGD_DISTANCE, Search, as_needed_by


def train(
    problem: Problem, solver: SGD, callback: Callback | None, seed: int, progress: Progress
) -> Outcome:
    """A watched run need not converge, so nothing is spent on finding out why it has not.

    `callback` stands for the solver's, made to run under its author's JAX settings.
    """
    objective = problem.objective
    brief = as_needed_by(solver, objective)
    value = checks.check_start(brief, problem.start, gradient_too=objective.size > 0)
    search = Search(objective, problem.start, value, progress, seed)
    run = search.by_epochs(solver, _watch(problem, solver, callback or solver.callback))
    blew_up = run.stop is Stop.BLEW_UP or search.has_soared(run)
    if not blew_up and not can_go_lower(brief, run, SGD_DISTANCE):
        outcome = search.investigated(run, SGD_DISTANCE)
        if outcome.verdict.status.proper:
            return outcome
    cause = Cause.BLEW_UP if blew_up else Cause.STOPPED
    return Outcome(run, Verdict(run.x, run.history[run.chosen], {cause: None}))


def _watch(problem: Problem, solver: SGD, callback: Callback | None) -> Watch:
    if any(isinstance(option, NotStored) for option in (solver.validation, solver.callback)):
        NotStored.refuse()
    held_out = None if solver.validation is None else _held_out(problem, solver)
    return Watch(held_out, solver.patience, callback and _of_x(problem.objective, callback))


def _of_x(objective: Objective, callback: Callback) -> Callable[[int, Floats, float], bool]:
    def ask(epoch: int, x: Floats, loss: float) -> bool:
        theta = objective.push(x, np.empty((len(x), 0)))[0]
        with objective.team.together():
            wish = bool(callback(epoch, objective.program.layout.tree(theta.copy()), float(loss)))
        return bool(objective.team.largest(wish))

    return ask


def _held_out(problem: Problem, solver: SGD) -> Objective:
    try:
        with problem.objective.team.together():
            parts = problem.model._parts
            refuse_unaligned_parts(parts, solver.validation)
            tables = as_tables(parts, solver.validation)
            dataset = Dataset.of_tables(parts, tables, _held_out_groups(problem, tables))
            _check_columns(problem.dataset, dataset)
        held_out = as_needed_by(solver, problem.on(dataset).objective.of_rows_alone())
        checks.check_start(held_out, problem.start, gradient_too=False)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`validation` must be usable as `data` is, and is not. {error}") from error
    return held_out


def _held_out_groups(problem: Problem, tables: Mapping[Part, Table]) -> PyTree:
    """Their labels are in the same column as those of `groups` are in `data`."""
    parts = problem.model._parts
    given = by_part(problem.given.groups, parts, "groups")
    training = {section.part: section.given for section in problem.dataset.sections}
    found = {
        part: _same_column(np.asarray(labels), training[part], tables[part])
        for part, labels in given.items()
        if labels is not None
    }
    return found.get(None) if None in parts else found


def _same_column(labels: np.ndarray, training: Table, validation: Table) -> np.ndarray:
    for k, (own, held_out) in enumerate(zip(training.columns, validation.columns)):
        if k in training.sparse or own.shape[1:] != held_out.shape[1:]:
            continue
        for place in np.argwhere(np.asarray(own[:1]) == labels[0]):
            column = slice(None), *place[1:]
            if np.array_equal(own[column], labels):
                return np.asarray(held_out[column])
    raise ValueError(
        "Its rows need labels to be split into `groups`. Give `groups` as numbers that are also a "
        "column of `data`, and that column of `validation` will serve. `nll` may ignore it."
    )


def _check_columns(training: Dataset, validation: Dataset) -> None:
    """A frame that is read as a matrix is read by position."""
    expected = {section.part: section.table.headings for section in training.sections}
    for section in validation.sections:
        for theirs, ours in zip(section.table.headings, expected.get(section.part, ())):
            if theirs and ours and theirs != ours:
                raise ValueError(
                    f"Its columns are not those of `{named('data', section.part)}`: "
                    f"{differences(ours, theirs)}."
                )
