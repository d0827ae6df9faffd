"""Whether the loss falls right up to the edge of its support, as it does for a uniform's ends."""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.interface import Curvature
from ..objective.active_set import Smooth
from ..objective.kinks import generic

_INSIDE = 16  # roundings, by which to rest inside a wall: `a + (b - a)` must not fall beyond it
_NEAR = 1e-6  # standard errors; a solver that a wall has stopped is much nearer than this
_PRESSING = 1e-6  # a slope per standard error; overflow far out on a level stretch is no wall
_GROWTH, _FARTHEST = 4, 1e6  # of the steps towards a wall, and their limit in standard errors
_STEADY = 0.5  # how much the slope may change just inside a wall; at a pole it grows without bound
_MOST_COORDINATES = 300  # each takes some 70 evaluations


class Walls(NamedTuple):
    """The coordinates that are pressed against one."""

    met: Mask
    resting: Floats  # just inside them all
    oblique: bool = False  # where one lies depends on the other coordinates
    outside: Floats | None = None  # a point just beyond that one


def find_walls(
    objective: Smooth, x: Floats, start: Floats, curvature: Curvature, free: Mask
) -> Walls:
    """Follow each coordinate downhill, if a wall is near at all."""
    gradient, met = curvature.here.gradient, np.zeros(len(x), bool)
    unit = np.minimum(1 / curvature.sharpness, 1 + np.abs(x))
    gap = _INSIDE * objective.epsilon * np.max([np.abs(x), np.abs(x - start), unit], axis=0)
    near = np.maximum(_NEAR * unit, _INSIDE * gap)
    downhill = -np.sign(gradient) * (free & (np.abs(gradient * unit) > _PRESSING))
    if not downhill.any() or np.count_nonzero(downhill) > _MOST_COORDINATES:
        return Walls(met, x)
    if np.isfinite(objective.values(x + downhill * near, x - downhill * near)).all():
        return Walls(met, x)

    resting = x
    for k in np.flatnonzero(downhill):
        way = downhill * (np.arange(len(x)) == k)
        reach = _reach(objective, resting, way, near[k], _FARTHEST * unit[k], gap[k] / _INSIDE)
        if reach is not None:
            point = resting + (reach - gap[k]) * way
            at, before = (objective.gradient(point - t * way).gradient @ way for t in (0, near[k]))
            if at * unit[k] < -_PRESSING and abs(at - before) < _STEADY * abs(at):
                met[k], resting = True, point

    # With the others moved either way that is open to them, each wall must stay where it is.
    for k in np.flatnonzero(met):
        way = downhill * (np.arange(len(x)) == k)
        for others in np.flatnonzero(free & (way == 0))[:_MOST_COORDINATES]:
            nudge = (np.arange(len(x)) == others) * near * generic(len(x))
            for side in (-downhill[others],) if met[others] else (1, -1):
                moved = resting + side * nudge
                inside, beyond = np.isfinite(objective.values(moved, moved + 2 * gap * way))
                if not inside or beyond:
                    involved = (way != 0) | (nudge != 0)
                    return Walls(involved, x, True, resting + 2 * gap * way)
    return Walls(met, resting)


def _reach(
    objective: Smooth, x: Floats, way: Floats, first: float, last: float, precision: float
) -> float | None:
    """How far the loss stays finite along `way`, if it falls all the way there."""
    inner, outer, value = 0.0, first, objective.value(x)
    while np.isfinite(onward := objective.value(x + outer * way)):
        if onward > value or outer > last:
            return None
        inner, outer, value = outer, _GROWTH * outer, onward
    while outer - inner > precision and inner < (middle := (inner + outer) / 2) < outer:
        finite = np.isfinite(objective.value(x + middle * way))
        inner, outer = (middle, outer) if finite else (inner, middle)
    return inner
