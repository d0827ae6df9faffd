"""From a verdict on the free vector to estimates, errors and words on the user's scale."""

import numpy as np

from ..common import Floats, Mask, listing
from ..objective.core import Objective
from ..solvers.options import Solver
from ..verdict.status import Cause, Verdict
from .covariance import Factored, Implicit
from .outcome import Outcome
from .problem import Problem
from .result import Fit, Solution


def report(problem: Problem, solver: Solver | None, outcome: Outcome) -> Fit:
    """`outcome` as the user is to see it."""
    objective, (run, verdict, active) = problem.objective, outcome
    program, layout = objective.program, objective.program.layout

    def in_full(directions: Floats | None) -> Floats:
        if directions is None:
            return np.empty((objective.size, 0))
        return directions if active is None else active.embed(directions)

    def moved(directions: Floats) -> Mask:
        free = in_full(directions)
        return layout.entries_of(
            np.any(free, axis=1), lambda: program.push(objective.context, run.x, free)[1]
        )

    held, zeros = np.zeros((2, len(layout.fixed)), bool)
    if verdict.held is not None:
        held[verdict.held] = True
    if objective.kinked is not None:
        zeros = layout.entries_of(objective.kinked & (run.x == 0))
    flagged = held if verdict.blamed is None else moved(verdict.blamed)
    missing = held | flagged | zeros
    if verdict.undetermined is not None:
        missing |= moved(verdict.undetermined)

    free_root = in_full(verdict.factor)
    theta, root = program.push(objective.context, run.x, free_root)
    covariance: Factored | Implicit
    if verdict.matrix_free and verdict.cause is Cause.MINIMUM:
        covariance = Implicit(problem.recipe, run.x, missing)
    else:
        covariance = Factored(root, ~layout.fixed if verdict.factor is None else missing, free_root)

    names = layout.named(flagged)
    run.history.flags.writeable = False
    return Fit(
        model=problem.model,
        data=problem.data,
        weights=problem.weights,
        solver=solver,
        loss=float(verdict.value),
        loglik=objective.penalty(run.x) - float(verdict.value),
        history=run.history,
        status=verdict.status,
        message=_message(objective, verdict, names),
        flagged=names,
        _solution=Solution(
            layout=layout,
            x=run.x,
            theta=theta,
            init=problem.init,
            options=problem.options,
            total_weight=objective.count,
            strength=objective.strength,
            zeros=zeros,
            distance=verdict.distance,
            covariance=covariance,
            covariance_kind=_covariance_kind(objective),
        ),
    )


def _message(objective: Objective, verdict: Verdict, flagged: tuple[str, ...]) -> str:
    known = 0 < verdict.distance < np.inf
    distance = f"about {verdict.distance:.2g} standard errors" if known else "some way"
    message = verdict.cause.explanation.format(names=listing(flagged), distance=distance)
    if verdict.matrix_free:
        message += " With so many parameters, identification was not tested."
    rounded = objective.program.dtype == np.float32
    if rounded and not verdict.status.proper and "float32" not in message:
        message += " float32 may be unable to confirm the answer: try dtype='float64'."
    return message


def _covariance_kind(objective: Objective) -> str:
    kind = "inverse Hessian of the loss" if objective.program.prior else "observed information"
    return kind + ", from finite differences of the gradient" * objective.by_differences
