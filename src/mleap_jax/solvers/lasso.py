"""The exact minimum of a dense quadratic with L1 terms, by an active-set method.

Each of its passes takes a factorisation, so gradient steps first find most of the signs.
"""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..linalg.dense import solve_definite
from .descent import shrink

_SLACK = 1e-13  # relative; a zero whose slope exceeds its weight by less stays a zero
_LONGER_STEPS = (1, 0.5, 0.2, 0.05)  # shares of a step, tried beyond its first sign change
# The active-set method is finite; these guard against cycles.
_PASSES, _PASSES_A_COORDINATE = 50, 10
_COORDINATES_A_STEP = 4  # with a gradient step for so many, all cost about one factorisation
_STEADY_STEPS = 8  # gradient steps that change no sign, after which more are unlikely to


class Lasso(NamedTuple):
    """slope·d + ½ dᵀ matrix d + Σ l1 |start + d|, where the matrix's diagonal is about 1."""

    matrix: Floats
    slope: Floats
    l1: Floats
    start: Floats

    def change(self, move: Floats) -> float:
        start = self.start
        growth = np.where(
            start * (start + move) > 0, np.sign(start) * move, np.abs(start + move) - np.abs(start)
        )
        return float(move @ (self.slope + self.matrix @ move / 2) + self.l1 @ growth)


def minimum(lasso: Lasso) -> Floats | None:
    """The move there, or None if the way to it is not convex."""
    matrix, slope, l1, start = lasso
    move = _rough_minimum(lasso)
    solved = False
    for _ in range(_PASSES + _PASSES_A_COORDINATE * len(start)):
        point = start + move
        gradient = slope + matrix @ move
        excess = np.where((point == 0) & (l1 > 0), np.abs(gradient) - l1 * (1 + _SLACK), 0)
        if solved and not (excess > 0).any():
            break
        signs = np.where(point == 0, -np.sign(gradient), np.sign(point))
        active = (point != 0) | (l1 == 0) | (excess > 0)
        while True:  # a newcomer that would move against its sign stays out
            step = _newton_step(matrix, gradient + l1 * signs, active)
            if step is None:
                return None
            contrary = active & (excess > 0) & (step * signs <= 0)
            if not contrary.any():
                break
            active &= ~contrary
        if solved and not (active & (excess > 0)).any():
            break
        crossing = (l1 > 0) & ((point + step) * signs < 0)
        solved = not crossing.any()
        share = np.where(crossing, -point / step, np.inf)
        # Stop at the first zero, unless going further and dropping all that cross is better.
        lengths = [1.0] if solved else [share.min(), *(t for t in _LONGER_STEPS if t > share.min())]
        moves = [np.where(share <= t, -start, move + t * step) for t in lengths]
        move = moves[0] if solved else min(moves, key=lasso.change)
    return move


def _newton_step(matrix: Floats, slope: Floats, active: Mask) -> Floats | None:
    step = np.zeros(len(slope))
    if not active.any():
        return step
    step[active] = solve_definite(matrix.compress(active, 0).compress(active, 1), -slope[active])
    return step if np.isfinite(step).all() else None


def _rough_minimum(lasso: Lasso) -> Floats:
    """By proximal gradient steps of Barzilai and Borwein's lengths, which need not all go down."""
    matrix, slope, l1, start = lasso
    point = best = start
    gradient = slope
    lowest = l1 @ np.abs(start)
    rate = 1.0
    steady = 0
    for _ in range(len(start) // _COORDINATES_A_STEP):
        onward = shrink(point - rate * gradient, rate * l1)
        move = onward - point
        image = matrix @ move
        curvature = move @ image
        steady = steady + 1 if np.array_equal(np.sign(onward), np.sign(point)) else 0
        if not curvature > 0 or steady > _STEADY_STEPS:
            break
        point = onward
        gradient = gradient + image
        rate = float(move @ move / curvature)
        value = (point - start) @ (slope + gradient) / 2 + l1 @ np.abs(point)
        if value < lowest:
            best = point
            lowest = value
    return best - start
