"""Which variances a solver has taken to their limits, from a few modes on the way back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..constraints import Exit
from ..verdict.limits import FAR_FROM_A_LIMIT
from .charts import Chart
from .marginal import Marginal

# A change in the loss that counts as none beside a limit, where a density's terms often cancel; and
# so many times the rounding error that is known of, at which the solver has had to stop.
LEVEL, _ROUNDINGS = 1e-5, 100
# Strides back, on a log scale, must each add so many times as much, until the rise is plain.
_STRIDE, _MOST_STRIDES, _GROWTH, _PLAIN_RISE = 2, 12, 3, 0.05
_STEEPEST = np.exp(2 * _STRIDE) / 2  # the rise over a stride, for each unit of slope in a deviation
_ELSEWHERE, _RETURNS = 4, (6, 10)  # on a log scale: other values, and ways back from a limit
_DEEPER, _UNSPOILED = 3, 1e-8  # the way on to a point of rest, if the loss changes no more there


class Rest(NamedTuple):
    chart: Chart  # about the point of rest
    limits: list[Exit]
    vanished: Mask  # the coordinates of the chart that are lost with them
    idle: Mask  # the others that have no effect there


def rest_near(objective: Marginal, x: Floats) -> Rest | None:
    """None if the chart cannot hold the limits that have been reached."""
    chart = objective.chart(x)
    limits = [exit for exit in _suspects(objective, chart) if _is_reached(objective, chart, exit)]
    vanished = chart.vanishing([exit.coordinates[0] for exit in limits])
    if vanished is None:
        return None
    idle = np.zeros(len(x), bool)
    if limits:
        chart = _at_rest(objective, chart, limits)
        steps = np.eye(len(x))[~vanished]
        idle[~vanished] = [_is_idle(objective, chart, limits, step) for step in steps]
    return Rest(chart, limits, vanished, idle)


def _suspects(objective: Marginal, chart: Chart) -> list[Exit]:
    """Those that the curvature at the present mode does not rule out."""
    exits = [exit for exit in objective.exits if exit.finite and len(exit.coordinates) == 1]
    curvatures = np.abs(objective.profiled(chart).hessian.diagonal())
    return [exit for exit in exits if curvatures[exit.coordinates[0]] < FAR_FROM_A_LIMIT]


def _is_reached(objective: Marginal, chart: Chart, exit: Exit) -> bool:
    """Whether the loss is level here, and rises ever faster on the way back."""
    ray = exit.ray(objective.size)
    bottom = objective.gradient(chart.origin)
    margin = LEVEL + _ROUNDINGS * objective.noise(chart.origin)
    if not abs(bottom.gradient @ chart.axes @ ray) < margin < _PLAIN_RISE:
        return False
    strides = _MOST_STRIDES
    if sum(other.finite and other.ray(len(ray)) @ ray != 0 for other in objective.exits) > 1:
        strides = min(int(chart.origin @ ray / _STRIDE) + 1, strides)  # or it meets the other limit
    before = 0.0
    for k in range(1, strides + 1):
        rise = objective.value(chart.point(-k * _STRIDE * ray)) - bottom.value
        if not rise > _GROWTH * (before - margin) - margin:
            return False
        if k == 1 and rise > _STEEPEST * margin:  # as it does from a minimum that is well inside
            return False
        if rise > _PLAIN_RISE + margin:
            return True
        before = rise
    return False


def _is_idle(objective: Marginal, chart: Chart, limits: list[Exit], step: Floats) -> bool:
    """Whether a coordinate has no effect beside them, as a correlation has none without a variance.

    Nor may another value of it make it pay to leave them.
    """
    program = objective.program
    is_moved = step != 0
    if not objective.logarithmic[is_moved].any():
        return False
    if not program.in_density[program.layout.entries_of(is_moved)].any():
        return False
    level = objective.value(chart.origin)

    def rises(length: float, depth: float) -> Iterator[float]:
        back = -depth * _outward(limits, len(step))
        return (objective.value(chart.point(back + s * step)) - level for s in (length, -length))

    if not all(abs(rise) < _UNSPOILED for rise in rises(_STRIDE, 0)):
        return False
    return not any(rise < -_UNSPOILED for depth in _RETURNS for rise in rises(_ELSEWHERE, depth))


def _outward(limits: list[Exit], size: int) -> Floats:
    return np.sum([exit.ray(size) for exit in limits], axis=0)


def _at_rest(objective: Marginal, chart: Chart, limits: list[Exit]) -> Chart:
    x = chart.origin
    deeper = chart.point(_DEEPER * _outward(limits, len(x)))
    change = abs(objective.value(x) - objective.value(deeper)) + objective.noise(deeper)
    return objective.chart(deeper) if change < _UNSPOILED else chart
