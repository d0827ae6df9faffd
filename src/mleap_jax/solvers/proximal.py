"""Newton's method for an L1 prior: a small LASSO on a working set of coordinates at each step."""

import numpy as np
from scipy.linalg import lapack

from ..common import Array
from ..objective import rounding
from ..objective.core import Objective
from ..objective.queries import Evaluation
from ..progress import Progress
from . import loop

_LONGEST_LOG_STEP = 2.0


def solve(objective: Objective, x: Array, steps: int, progress: Progress) -> loop.Run:
    here = objective.gradient(x)
    history, damping, stop = [here.value], 0.0, loop.Stop.OUT_OF_STEPS
    index, hessian, fresh, previous = np.empty(0, int), np.empty((0, 0)), False, np.inf
    while np.isfinite(here.gradient).all() and here.value > rounding.RUNAWAY:
        if not fresh:
            index, likely = _working_set(x, here)
            hessian, fresh = objective.submatrix(x, index, likely), True
        if not np.isfinite(hessian).all():
            break
        candidate, gain, damping = _proposal(objective, x, here, index, hessian, damping)
        sharpness = np.sqrt(np.abs(np.diag(hessian)))
        resolution = min(rounding.resolution(x[index], sharpness, objective.epsilon), 1e-3)
        rounded = objective.epsilon * here.magnitude
        settled = gain <= max(1e3 * objective.epsilon * rounded, resolution**2)
        if settled or previous / 4 < gain < 100 * rounded or damping > 1e20:
            break
        if len(history) > steps:
            return loop.Run(x, np.array(history), stop)
        new = objective.gradient(candidate)
        blur = rounding.blur(here.magnitude, objective.epsilon, resolution)
        agreement = -float(loop.loss_change(here, new, x, candidate, blur)) / gain
        if agreement > 1e-4 and np.isfinite(new.value + new.gradient.sum()):
            x, here, fresh, previous = candidate, new, False, gain
            damping = damping / 10 if damping > 1e-12 else 0.0
        else:
            damping = max(10 * damping, 1e-3)
        history.append(here.value)
        progress.advance(1, here.value)
    if not fresh:
        return loop.Run(x, np.array(history), loop.Stop.FINISHED)
    return loop.Run(x, np.array(history), loop.Stop.FINISHED, here._replace(hessian=hessian), index)


def _working_set(x: Array, here: Evaluation) -> tuple[Array, Array]:
    """What is not zero with the zeros that most want to leave, and the zeros next in line."""
    wanted = (x != 0) | (here.l1 == 0)
    urge = np.where(wanted, -np.inf, (np.abs(here.gradient) - here.l1) / here.l1)
    entering, queue = min(np.sum(urge > 0), max(wanted.sum(), 128)), np.argsort(-urge)
    wanted[queue[:entering]] = True
    return np.flatnonzero(wanted), queue[entering:][: max(wanted.sum(), 128)]


def _proposal(
    objective: Objective, x: Array, here: Evaluation, index: Array, hessian: Array, damping: float
) -> tuple[Array, float, float]:
    """The minimum of the damped quadratic model, its predicted gain, and the damping it took."""
    if not len(index):
        return x, 0.0, damping
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.where(scale > 1e-20, scale, 1.0)
    start, slope, l1 = x[index] * scale, here.gradient[index] / scale, here.l1[index] / scale
    matrix = hessian / scale / scale[:, None]
    while True:
        damped = matrix + (damping + 100 * objective.epsilon) * np.eye(len(index))
        if not lapack.dpotrf(damped, lower=True)[1]:
            move = quadratic_lasso(damped, slope, l1, start)
            if np.all(np.abs(move / scale)[objective.constrained[index]] <= _LONGEST_LOG_STEP):
                break
        damping = max(4 * damping, 1e3 * objective.epsilon)
    candidate = x.copy()
    candidate[index] = np.where(start + move == 0, 0.0, x[index] + move / scale)
    growth = np.where(
        start * (start + move) > 0, np.sign(start) * move, np.abs(start + move) - np.abs(start)
    )
    return candidate, -(move @ (slope + matrix @ move / 2) + l1 @ growth), damping


def quadratic_lasso(matrix: Array, slope: Array, l1: Array, start: Array) -> Array:
    """Minimise slope·d + ½ dᵀ matrix d + Σ l1 |start + d| exactly, by an active-set method."""

    def model(move: Array) -> float:
        return float(
            move @ (slope + matrix @ move / 2) + l1 @ (np.abs(start + move) - np.abs(start))
        )

    move, solved = np.zeros(len(start)), False
    for _ in range(50 + 10 * len(start)):
        point, gradient = start + move, slope + matrix @ move
        excess = np.where((point == 0) & (l1 > 0), np.abs(gradient) - l1 * (1 + 1e-13), 0)
        if solved and not (excess > 0).any():
            break
        signs = np.where(point == 0, -np.sign(gradient), np.sign(point))
        active = (point != 0) | (l1 == 0) | (excess > 0)
        while True:  # a newcomer that would move against its sign stays out
            step = np.zeros(len(start))
            if active.any():
                right = -(gradient + l1 * signs)[active]
                step[active] = lapack.dposv(matrix[np.ix_(active, active)], right, lower=True)[1]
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
        lengths = (
            [1.0] if solved else [share.min(), *(t for t in (1, 0.5, 0.2, 0.05) if t > share.min())]
        )
        move = min((np.where(share <= t, -start, move + t * step) for t in lengths), key=model)
    return move
