"""A run of SGD that is watched: its held-out rows, its callback, and the verdict on it."""

from collections.abc import Callable

import numpy as np

from ..common import Floats
from ..datasets import Dataset, named
from ..objective import checks, rounding
from ..objective.active_set import least_subgradient
from ..objective.core import Objective
from ..solvers.loop import Run, Stop
from ..solvers.options import SGD, Callback, NotStored
from ..solvers.watch import Watch
from .problem import Problem

_REASONS = {
    Stop.IMPATIENT: "the held-out loss had ceased to fall",
    Stop.CALLED_OFF: "the callback said so",
    Stop.OUT_OF_STEPS: "that was the last",
}


def watch_for(problem: Problem, solver: SGD, callback: Callback | None) -> Watch:
    """`callback` is the solver's, made to run under its author's JAX settings."""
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
    if problem.given.groups is not None:
        raise ValueError(
            "`validation` has no labels to split its rows into `groups`. Stack each group's rows "
            "on a second axis in both sets, or evaluate `model.loss(…, groups=…)` in a `callback`."
        )
    try:
        with problem.objective.team.together():
            dataset = Dataset.of(problem.model._parts, solver.validation)
            _check_columns(problem.dataset, dataset)
        held_out = problem.on(dataset).objective.of_rows_alone()
        checks.check_start(held_out, problem.start, gradient_too=False)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`validation` must be usable as `data` is, and is not. {error}") from error
    return held_out


def _check_columns(training: Dataset, validation: Dataset) -> None:
    """A frame that is read as a matrix is read by position."""
    expected = {section.part: section.table.headings for section in training.sections}
    for section in validation.sections:
        for theirs, ours in zip(section.table.headings, expected.get(section.part, ())):
            if theirs and ours and theirs != ours:
                raise ValueError(
                    f"It has the columns {list(theirs)}, where `{named('data', section.part)}` has "
                    f"{list(ours)}."
                )


def can_go_lower(objective: Objective, run: Run, allowed: float) -> bool:
    """Whether `run` is shown, with no Hessian, to be over `allowed` standard errors from optimal.

    Any point whose loss is lower by `gain` shows it. On a parabola there is one straight downhill
    if, and only if, the point at which the tangent has fallen by twice as much is one.
    """
    here = objective.gradient(run.x)
    gain = allowed**2 / 2 + rounding.margin(here.magnitude, objective.epsilon)
    slope = least_subgradient(run.x, here)
    downhill = objective.value(run.x - 2 * gain * slope / (slope @ slope))
    return bool(np.fmin(downhill, run.history.min()) < here.value - gain)


def account(run: Run) -> str:
    """Words for why and where the run stopped."""
    words = f"after epoch {run.steps}, because {_REASONS.get(run.stop, 'it made no more progress')}"
    if run.chosen == -1:
        return words
    return f"{words}. The parameters are those of epoch {run.chosen}, the best on `validation`"
