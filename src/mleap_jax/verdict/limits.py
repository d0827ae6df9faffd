"""Whether the loss is least at an end of a constrained parameter's range."""

from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..constraints import Exit
from ..objective.active_set import Smooth
from ..objective.queries import HostEvaluation
from .probes import LOG_STEP, noise, values_at

_RUN = 4  # this many drops in constant ratio are not chance


class Limit(NamedTuple):
    exit: Exit
    direction: Floats
    bottomless: bool = False  # the loss has no infimum there
    unstable: bool = False  # rounding error grows without bound beyond the point of rest


class Scan(NamedTuple):
    limits: list[Limit]
    resting: Floats  # `x`, moved to rest beside them
    lower: Floats | None  # a lower point that was passed on the way
    uphill: list[Floats]  # the ways out along which the loss turns up, however little


def find_limits(objective: Smooth, x: Floats, start: Floats, here: HostEvaluation) -> Scan:
    limits, lower = [], None
    uphill: list[Floats] = []
    slight = max(1e-2, 1e-5 * objective.count)  # each row adds its own rounding error
    for exit in objective.exits:
        direction = np.zeros(len(x))
        direction[exit.coordinates] = exit.sign
        travelled = np.min(exit.sign * (x - start)[exit.coordinates])
        # On a log scale, the curvature is (distance to the limit / standard error)².
        if travelled < -8 or (travelled < 8 and direction @ here.hessian @ direction > 0.25):
            continue
        depths = np.arange(-min(max(travelled, 0) + 12, 800) // 2 * 2, 40.0)
        depths -= exit.sign * x[exit.coordinates][0] % 1  # so that any start rests at one point
        points = x + depths[:, None] * direction
        values = values_at(objective, points)
        floor = 1e3 * objective.epsilon * min(here.magnitude, objective.count) + 1e-14
        now = int(np.argmin(np.abs(depths)))
        rest = _levels_off(values, now, floor, slight)
        onward = slice(now if rest is None else rest, None)
        if _turns_up(objective, points[onward], values[onward], floor):
            uphill.append(direction)
            rest = None
        if rest is not None:
            wild = (np.abs(values[rest:] - values[rest]) > 1).any()
            limits.append(Limit(exit, direction, unstable=wild))
            x = points[rest]
        elif _keeps_falling(values[depths + travelled > 12]):
            limits.append(Limit(exit, direction, bottomless=True))
        elif travelled > 0 and np.nanmin(values[: now + 1], initial=np.inf) < values[now] - 1e-6:
            lower = points[np.nanargmin(values[: now + 1])]
    return Scan(limits, x, lower, uphill)


def _levels_off(values: Floats, now: int, floor: float, slight: float) -> int | None:
    """The last clean point of a geometric descent to a finite infimum, if there is one.

    Past it rounding takes over, and can take the loss below its true infimum.
    """
    drops = -np.diff(values)
    ratios = drops[1:] / drops[:-1]
    shrinking = (ratios > 0.01) & (ratios < 0.9) & (np.abs(drops[1:]) > floor)
    steady = shrinking[1:] & shrinking[:-1] & (np.abs(np.log(ratios[1:] / ratios[:-1])) < 0.4)
    ends = _RUN + np.flatnonzero(np.convolve(steady, np.ones(_RUN - 2), "valid") == _RUN - 2)
    ends = ends[np.abs(drops[ends - 1]) < slight]  # gross errors have patterns of their own
    if not len(ends) or drops[ends[-1] - 1] < 0 or (drops[now : ends[-1]] < -floor).any():
        return None
    return int(ends[-1])


def _turns_up(objective: Smooth, points: Floats, values: Floats, floor: float) -> bool:
    """Whether the first rise is more than rounding error."""
    rises = np.diff(values)
    for k in np.flatnonzero(rises > floor)[:1]:
        error = noise(objective, points[k + 1], LOG_STEP * (points[1] - points[0]))
        return bool(0 < 30 * error < rises[k])
    return False


def _keeps_falling(values: Floats) -> bool:
    """Whether the last finite stretch of the loss falls at an undiminished rate.

    It is given only what lies far out, since a loss may also fall right up to a nearby wall.
    """
    finite = np.flatnonzero(np.isfinite(values))
    drops = -np.diff(values[finite[-16:-4]])
    return len(drops) > 8 and bool((drops > 1e-3).all() and drops[-1] > 0.9 * drops[0])
