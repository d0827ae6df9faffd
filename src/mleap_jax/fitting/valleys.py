"""A curved valley that leads to infinity, where a model turns into a simpler one.

No straight probe stays in such a valley. So one coordinate is moved along it, halving or doubling
its travel at each step, while the others are fitted. Drops in constant ratio mean no optimum.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..curvature.dense import Dense
from ..curvature.forms import is_dense
from ..curvature.undetermined import Undetermined
from ..objective import scaling
from ..objective.core import Objective
from ..progress import Progress
from ..solvers import lbfgs, loop, newton
from ..verdict.frames import whiten
from ..verdict.limits import TRAVELLED, resting_place
from ..verdict.probes import values_at
from ..verdict.status import Cause, Status, Verdict
from .outcome import Outcome

_CRAWL = 50  # steps; Newton's method takes far fewer unless it is following a curve
_SLIGHT = 0.1  # of a typical term: the gain in the second half of them, and in the last drop
_STEPS_BACK, _FLOOR_STEPS = 3, 50  # along the valley, and to reach its floor at each
_RATIOS, _WOBBLE = (0.05, 0.9), 0.4  # of successive drops, and the most that its logarithm changes
_UNDIMINISHED = 0.75  # a coordinate with a finite limit moves half as far at each step, or less
_FASTEST = 8  # a move's growth from step to step, which is that of the pivot's cube
_POWERS = 1.0, 0.5  # of a scale that coefficients keep up with: it is a deviation, or a variance
_MOVING = 1e-6  # of its size
_TOLERANCE = 1e-4  # in the valley's direction, as for a straight escape


class _Station(NamedTuple):
    x: Floats
    value: float


def receding(objective: Objective, outcome: Outcome, start: Floats) -> Outcome:
    """`outcome`, with a new verdict if the solver has crawled along such a valley."""
    run, verdict, _ = outcome
    crawled = run.steps >= _CRAWL and verdict.status is not Status.UNBOUNDED
    if not crawled or verdict.held is not None or objective.size < 2 or not is_dense(objective):
        return outcome
    slight = _SLIGHT * min(objective.gradient(run.x).magnitude / objective.count, 1)
    if not run.history[run.steps // 2] - verdict.value < slight:
        return outcome
    pivot = int(np.argmax(np.abs(run.x - start)))
    here = _Station(run.x, verdict.value)
    behind = list(_walk(objective, here, start, pivot))
    if len(behind) < _STEPS_BACK:
        return outcome
    last, before = -np.diff([here.x, behind[0].x, behind[1].x], axis=0)
    # Rounding grows along the valley and spoils its tangent, so the steps behind point the way.
    growth = np.nan_to_num(last / before).clip(0, _FASTEST)
    ahead = _floor(objective, [here.x + last * growth], pivot)
    drops = -np.diff([station.value for station in (*behind[::-1], here, ahead) if station])
    ratios = drops[1:] / drops[:-1]
    if not (
        verdict.margin < drops[-1] < slight
        and ((_RATIOS[0] < ratios) & (ratios < _RATIOS[1])).all()
        and (np.abs(np.diff(np.log(ratios))) < _WOBBLE).all()
    ):
        return outcome

    last = np.abs(last)
    before = np.abs(before)
    blamed = (last > _UNDIMINISHED * before) & (last > _MOVING * (1 + np.abs(here.x)))
    curvature = Dense(objective.hessian(here.x), objective.epsilon)
    others = curvature.among(np.arange(objective.size) != pivot)
    tangent = _tangent(curvature.here.hessian, pivot)[:, None]
    factor = whiten(objective, here.x, others, curvature.jacobi_scale).rising
    found = Verdict(
        here.x,
        here.value,
        {Cause.RECEDES: blamed[:, None] * 1.0},
        factor=factor if curvature.finite and factor.shape[1] == objective.size - 1 else None,
        undetermined=Undetermined.of(tangent, 1 / curvature.jacobi_scale, _TOLERANCE),
        margin=verdict.margin,
    )
    return outcome._replace(verdict=found)


def growing_without_end(objective: Objective, run: loop.Run, start: Floats) -> Outcome | None:
    """The outcome if the loss falls all the way as some scales grow, with coefficients in step.

    That valley is straight on the user's scale. It is where the effects of groups lead, if each
    group's rows are all alike.
    """
    growing = np.zeros(objective.size)
    for exit in objective.exits:
        travel = exit.sign * (run.x - start)[exit.coordinates]
        if not exit.finite and (travel >= TRAVELLED).all():
            growing[exit.coordinates] = exit.sign
    if not growing.any() or objective.has_rules:
        return None
    coefficients = ~objective.logarithmic * (run.x - start)
    depths = np.arange(-np.abs(growing * (run.x - start)).max() // 2 * 2, 0)
    for power in _POWERS:
        way = run.x + np.outer(depths, growing) + np.outer(np.expm1(power * depths), coefficients)
        rest = resting_place(objective, values := values_at(objective, way))
        if rest is not None:
            blamed = (growing != 0) | (np.abs(coefficients) > TRAVELLED * (1 + np.abs(start)))
            verdict = Verdict(way[rest], values[rest], {Cause.RECEDES: blamed[:, None] * 1.0})
            return Outcome(run._replace(x=way[rest]), verdict)
    return None


def _walk(objective: Objective, here: _Station, start: Floats, pivot: int) -> Iterator[_Station]:
    """The valley's floor after each step back, for as long as the loss is finite there."""
    logged = objective.logarithmic
    for _ in range(_STEPS_BACK):
        tangent = _tangent(objective.hessian(here.x).hessian, pivot)
        travel = here.x - start
        logarithmic = linear = -np.sign(travel[pivot]) * np.log(2)
        if not logged[pivot]:
            logarithmic = -travel[pivot] * np.log(2)
            linear = -travel[pivot] / 2
        # Each other coordinate may follow the pivot itself, or its logarithm, or stay put.
        follows = logged, np.zeros_like(logged), np.arange(objective.size) != pivot
        guesses = [here.x + tangent * np.where(each, logarithmic, linear) for each in follows]
        guesses.append(here.x + linear * (np.arange(objective.size) == pivot))
        found = _floor(objective, guesses, pivot)
        if found is None:
            return
        yield (here := found)


def _floor(objective: Objective, guesses: list[Floats], pivot: int) -> _Station | None:
    """From the best of the guesses, with the pivot held."""
    values = np.nan_to_num(
        list(map(objective.value, guesses)), nan=np.inf, posinf=np.inf, neginf=np.inf
    )
    if values.min() == np.inf:
        return None
    x = guesses[values.argmin()]
    others = np.delete(np.eye(objective.size), pivot, axis=1)
    settings = newton.settings_for(objective, others)
    run = newton.solve(objective, x, _FLOOR_STEPS, Progress(), settings)
    if run.evaluation is None or not loop.all_finite(run.evaluation):
        return None
    # So far out the Hessian may be too inexact to finish with, so gradients go on from there.
    metric = others.any(axis=1) * scaling.units(objective, run.x) ** 2
    run = lbfgs.descend(objective, run.x, metric, _FLOOR_STEPS, Progress())[1]
    return _Station(run.x, run.history[-1])


def _tangent(hessian: Floats, pivot: int) -> Floats:
    """How the best of the other coordinates change with the pivot."""
    others = np.arange(len(hessian)) != pivot
    root, _ = scaling.whitening(hessian[np.ix_(others, others)], float(np.finfo(float).eps))
    return np.insert(-root @ (hessian[pivot, others] @ root), pivot, 1.0)
