"""Whether the loss is least at an end of a constrained parameter's range."""

from typing import NamedTuple

import numpy as np

from ..common import Array
from ..constraints import Exit
from ..objective.face import Smooth
from ..objective.queries import Evaluation

_RUN = 4  # this many drops in constant ratio are not chance


class Limit(NamedTuple):
    exit: Exit
    direction: Array
    bottomless: bool  # the loss has no infimum there


def find_limits(
    objective: Smooth, x: Array, start: Array, here: Evaluation
) -> tuple[list[Limit], Array, Array | None]:
    """The limits reached, `x` moved to rest beside them, and any lower point passed on the way."""
    limits, lower = [], None
    for exit in objective.exits:
        direction = np.zeros(len(x))
        direction[exit.coordinates] = exit.sign
        travelled = np.min(exit.sign * (x - start)[exit.coordinates])
        # On a log scale, the curvature is (distance to the limit / standard error)².
        if travelled < -8 or (travelled < 8 and direction @ here.hessian @ direction > 0.25):
            continue
        depths = np.arange(-min(max(travelled, 0) + 12, 800) // 2 * 2, 40.0)
        points = x + depths[:, None] * direction
        values = np.concatenate(
            [objective.values(*pair) for pair in zip(points[::2], points[1::2])]
        )
        floor = 1e3 * objective.epsilon * min(here.magnitude, objective.count) + 1e-14
        now = int(np.argmin(np.abs(depths)))
        rest = _levels_off(values, now, floor)
        if rest is not None:
            limits.append(Limit(exit, direction, bottomless=False))
            x = points[rest]
        elif _keeps_falling(values[depths + travelled > 12]):
            limits.append(Limit(exit, direction, bottomless=True))
        elif travelled > 0 and np.nanmin(values[: now + 1], initial=np.inf) < values[now] - 1e-6:
            lower = points[np.nanargmin(values[: now + 1])]
    return limits, x, lower


def _levels_off(values: Array, now: int, floor: float) -> int | None:
    """The last clean point of a geometric descent to a finite infimum, if there is one.

    Past it rounding takes over, and can take the loss below its true infimum.
    """
    drops = -np.diff(values)
    ratios = drops[1:] / drops[:-1]
    shrinking = (ratios > 0.01) & (ratios < 0.9) & (np.abs(drops[1:]) > floor)
    steady = shrinking[1:] & shrinking[:-1] & (np.abs(np.log(ratios[1:] / ratios[:-1])) < 0.4)
    runs = np.flatnonzero(np.convolve(steady, np.ones(_RUN - 2), "valid") == _RUN - 2)
    if not len(runs):
        return None
    end = runs[-1] + _RUN
    if not 0 < drops[end - 1] < 1e-2 or (drops[now:end] < -floor).any():
        return None
    return int(end)


def _keeps_falling(values: Array) -> bool:
    """Whether the last finite stretch of the loss falls at an undiminished rate.

    It is given only what lies far out, since a loss may also fall right up to a nearby wall.
    """
    finite = np.flatnonzero(np.isfinite(values))
    drops = -np.diff(values[finite[-16:-4]])
    return len(drops) > 8 and bool((drops > 1e-3).all() and drops[-1] > 0.9 * drops[0])
