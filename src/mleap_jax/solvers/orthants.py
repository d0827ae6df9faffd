"""Minimising a quadratic with L1 terms one orthant at a time, given any way to solve with it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..linalg.iterative import inner
from ..objective.active_set import l1_of, least_subgradient
from ..objective.queries import HostEvaluation

_ORTHANTS = 8  # in one step; the next step's gradient is a better guide than more would be

# From a point with these slopes, where the free coordinates go; and whether the way was convex.
Solve = Callable[[Floats, Floats, Mask], tuple[Floats, bool]]


class Lowest(NamedTuple):
    point: Floats
    gain: float
    is_convex: bool


def minimised(
    start: Floats,
    here: HostEvaluation,
    times: Callable[[Floats], Floats],
    solve: Solve,
    unit: Floats,
    allowed: float,
) -> Lowest:
    """Where no more slope than is `allowed` is left in these units, or the best point on the way.

    A coordinate that would change sign is left at zero, and the rest are solved for again.
    """
    point = start
    l1 = l1_of(here)
    lowest = Lowest(start, 0.0, True)
    gain = 0.0
    barred = np.zeros(len(point), bool)
    for _ in range(_ORTHANTS):
        slope = least_subgradient(point, here)
        scaled = unit * slope
        if inner(scaled, scaled) <= allowed**2:
            break
        barred &= inner(scaled, scaled * ~barred) > allowed**2
        free = ((point != 0) | (slope != 0) | (l1 == 0)) & ~barred
        signs = np.where(point == 0, -np.sign(slope), np.sign(point)) * (l1 > 0)
        onward, is_convex = solve(point, slope * free, free)
        crossing = (onward * signs <= 0) & (l1 > 0) & free
        onward[crossing] = 0
        barred |= crossing

        move = onward - point
        change = times(move)
        gain -= inner(move, here.gradient + change / 2 + l1 * signs)
        point = onward
        here = here._replace(gradient=here.gradient + change)
        if gain > lowest.gain:
            lowest = Lowest(point, gain, True)
        if not is_convex:
            return lowest._replace(is_convex=False)
    return lowest
