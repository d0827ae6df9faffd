"""Newton's method for an L1 prior: a small LASSO on a working set of coordinates at each step."""

import numpy as np
import scipy

from ..common import Floats, Indices
from ..objective import rounding
from ..objective.active_set import l1_of
from ..objective.core import Objective
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import loop, newton

_ENTERING = 128  # zeros that may join the working set in one step, or else as many as are in it
_SETTLED = 1e3  # times the rounding error in a squared gradient
_STALL_FACTOR = 4  # a gain at rounding level that has not fallen by this much will not fall further
# Levenberg's damping: where it starts after a failed step, its factor, and its range.
_FIRST_DAMPING, _DAMPING_FACTOR, _LEAST_DAMPING, _MOST_DAMPING = 1e-3, 10, 1e-12, 1e20
# In units of rounding: what is always added to the diagonal, and the least that mends a matrix.
_JITTER, _MENDING, _MENDING_FACTOR = 100, 1e3, 4
_SLACK = 1e-13  # relative; a zero whose slope exceeds its weight by less stays a zero
_LONGER_STEPS = (1, 0.5, 0.2, 0.05)  # shares of a step, tried beyond its first sign change
_PASSES, _PASSES_A_COORDINATE = (
    50,
    10,
)  # the active-set method is finite; these guard against cycles


def solve(objective: Objective, x: Floats, steps: int, progress: Progress) -> loop.Run:
    here = objective.gradient(x)
    history, damping, stop = [here.value], 0.0, loop.Stop.OUT_OF_STEPS
    hessian: Floats = np.empty((0, 0))
    index, fresh, previous = np.empty(0, int), False, np.inf
    while np.isfinite(here.gradient).all() and here.value > rounding.RUNAWAY:
        if not fresh:
            index, likely = _working_set(x, here)
            hessian, fresh = objective.submatrix(x, index, likely), True
        if not np.isfinite(hessian).all():
            break
        candidate, gain, damping = _proposal(objective, x, here, index, hessian, damping)
        sharpness = np.sqrt(np.abs(np.diag(hessian)))
        resolution = min(
            rounding.resolution(x[index], sharpness, objective.epsilon),
            rounding.COARSEST_RESOLUTION,
        )
        rounded = objective.epsilon * here.magnitude
        settled = gain <= max(_SETTLED * objective.epsilon * rounded, resolution**2)
        if (
            settled
            or previous / _STALL_FACTOR < gain < newton.STALL_ROUNDING * rounded
            or damping > _MOST_DAMPING
        ):
            break
        if len(history) > steps:
            return loop.Run(x, np.array(history), stop)
        new = objective.gradient(candidate)
        margin = rounding.margin(here.magnitude, objective.epsilon, resolution)
        agreement = -float(loop.loss_change(here, new, x, candidate, margin)) / gain
        if agreement > newton.ACCEPTED and np.isfinite(new.value + new.gradient.sum()):
            x, here, fresh, previous = candidate, new, False, gain
            damping = damping / _DAMPING_FACTOR if damping > _LEAST_DAMPING else 0.0
        else:
            damping = max(_DAMPING_FACTOR * damping, _FIRST_DAMPING)
        history.append(here.value)
        progress.advance(1, here.value)
    if not fresh:
        return loop.Run(x, np.array(history), loop.Stop.FINISHED)
    return loop.Run(x, np.array(history), loop.Stop.FINISHED, here._replace(hessian=hessian), index)


def _working_set(x: Floats, here: HostEvaluation) -> tuple[Indices, Indices]:
    """What is not zero with the zeros that most want to leave, and the zeros next in line."""
    l1 = l1_of(here)
    wanted = (x != 0) | (l1 == 0)
    urge = np.where(wanted, -np.inf, (np.abs(here.gradient) - l1) / l1)
    entering, queue = min(np.sum(urge > 0), max(wanted.sum(), _ENTERING)), np.argsort(-urge)
    wanted[queue[:entering]] = True
    return np.flatnonzero(wanted), queue[entering:][: max(wanted.sum(), _ENTERING)]


def _proposal(
    objective: Objective,
    x: Floats,
    here: HostEvaluation,
    index: Indices,
    hessian: Floats,
    damping: float,
) -> tuple[Floats, float, float]:
    """The minimum of the damped quadratic model, its predicted gain, and the damping it took."""
    if not len(index):
        return x, 0.0, damping
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.where(scale > newton.LEAST_SCALE, scale, 1.0)
    start, slope, l1 = x[index] * scale, here.gradient[index] / scale, l1_of(here)[index] / scale
    matrix = hessian / scale / scale[:, None]
    while True:
        damped = matrix + (damping + _JITTER * objective.epsilon) * np.eye(len(index))
        if not scipy.linalg.lapack.dpotrf(damped, lower=True)[1]:
            move = quadratic_lasso(damped, slope, l1, start)
            if np.all(np.abs(move / scale)[objective.logarithmic[index]] <= loop.LONGEST_LOG_STEP):
                break
        damping = max(_MENDING_FACTOR * damping, _MENDING * objective.epsilon)
    candidate = x.copy()
    candidate[index] = np.where(start + move == 0, 0.0, x[index] + move / scale)
    growth = np.where(
        start * (start + move) > 0, np.sign(start) * move, np.abs(start + move) - np.abs(start)
    )
    return candidate, -float(move @ (slope + matrix @ move / 2) + l1 @ growth), damping


def quadratic_lasso(matrix: Floats, slope: Floats, l1: Floats, start: Floats) -> Floats:
    """Minimise slope·d + ½ dᵀ matrix d + Σ l1 |start + d| exactly, by an active-set method."""

    def model(move: Floats) -> float:
        return float(
            move @ (slope + matrix @ move / 2) + l1 @ (np.abs(start + move) - np.abs(start))
        )

    move, solved = np.zeros(len(start)), False
    for _ in range(_PASSES + _PASSES_A_COORDINATE * len(start)):
        point, gradient = start + move, slope + matrix @ move
        excess = np.where((point == 0) & (l1 > 0), np.abs(gradient) - l1 * (1 + _SLACK), 0)
        if solved and not (excess > 0).any():
            break
        signs = np.where(point == 0, -np.sign(gradient), np.sign(point))
        active = (point != 0) | (l1 == 0) | (excess > 0)
        while True:  # a newcomer that would move against its sign stays out
            step = np.zeros(len(start))
            if active.any():
                right = -(gradient + l1 * signs)[active]
                step[active] = scipy.linalg.lapack.dposv(
                    matrix[np.ix_(active, active)], right, lower=True
                )[1]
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
        move = min((np.where(share <= t, -start, move + t * step) for t in lengths), key=model)
    return move
