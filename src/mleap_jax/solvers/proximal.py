"""Newton's step under an L1 prior: a small LASSO on a working set of coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from ..common import Floats, Indices
from ..linalg.threads import threads_for
from ..objective import rounding
from ..objective.active_set import l1_of
from ..objective.core import Objective
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import damped, loop, newton
from .working_set import ranked

_SETTLED = 1e3  # times the rounding error in a squared gradient
# In units of rounding: what is always added to the diagonal, and the least that mends a matrix.
_JITTER, _MENDING, _MENDING_FACTOR = 100, 1e3, 4
_SLACK = 1e-13  # relative; a zero whose slope exceeds its weight by less stays a zero
_LONGER_STEPS = (1, 0.5, 0.2, 0.05)  # shares of a step, tried beyond its first sign change
# The active-set method is finite; these guard against cycles.
_PASSES, _PASSES_A_COORDINATE = 50, 10


def solve(objective: Objective, x: Floats, steps: int, progress: Progress) -> loop.Run:
    settings = newton.Settings(np.full(len(x), np.inf), objective.epsilon)
    last, run = damped.solve(objective.value, _Proximal(objective, x), steps, progress, settings)
    if "working_set" not in vars(last):
        return run
    index, hessian = last.working_set
    return run._replace(evaluation=last.here._replace(hessian=hessian), basis=index)


@dataclass(eq=False)
class _Proximal:
    objective: Objective
    x: Floats

    @cached_property
    def here(self) -> HostEvaluation:
        return self.objective.gradient(self.x)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.here.value + self.here.gradient.sum()))

    def at(self, x: Floats) -> "_Proximal":
        return _Proximal(self.objective, x)

    @cached_property
    def working_set(self) -> tuple[Indices, Floats]:
        """Its coordinates, and the Hessian among them."""
        l1 = l1_of(self.here)
        index, likely = ranked((self.x != 0) | (l1 == 0), (np.abs(self.here.gradient) - l1) / l1)
        return index, self.objective.submatrix(self.x, index, likely)

    def step(self, damping: float) -> damped.Step | None:
        index, hessian = self.working_set
        epsilon = self.objective.epsilon
        if not np.isfinite(hessian).all():
            return None
        with threads_for(len(index)):
            step = _proposal(self.objective, self.x, self.here, index, hessian, damping)
        resolution = rounding.resolution(self.x[index], np.sqrt(np.abs(np.diag(hessian))), epsilon)
        resolution = min(resolution, rounding.COARSEST_RESOLUTION)
        if step.gain <= max(_SETTLED * epsilon**2 * self.here.magnitude, resolution**2):
            return None
        return step._replace(resolution=resolution)


def _proposal(
    objective: Objective,
    x: Floats,
    here: HostEvaluation,
    index: Indices,
    hessian: Floats,
    damping: float,
) -> damped.Step:
    """To the minimum of the quadratic model, with as much damping as makes that convex."""
    if not len(index):
        return damped.Step(x, 0.0, damping)
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.where(scale > newton.LEAST_SCALE, scale, 1.0)
    start = x[index] * scale
    slope = here.gradient[index] / scale
    l1 = l1_of(here)[index] / scale
    matrix = hessian / scale / scale[:, None]
    while True:
        shifted = matrix + (damping + _JITTER * objective.epsilon) * np.eye(len(index))
        if not scipy.linalg.lapack.dpotrf(shifted, lower=True)[1]:
            move = quadratic_lasso(shifted, slope, l1, start)
            if np.all(np.abs(move / scale)[objective.logarithmic[index]] <= loop.LONGEST_LOG_STEP):
                break
        damping = max(_MENDING_FACTOR * damping, _MENDING * objective.epsilon)
    candidate = x.copy()
    candidate[index] = np.where(start + move == 0, 0.0, x[index] + move / scale)
    growth = np.where(
        start * (start + move) > 0, np.sign(start) * move, np.abs(start + move) - np.abs(start)
    )
    gain = -float(move @ (slope + matrix @ move / 2) + l1 @ growth)
    return damped.Step(candidate, gain, damping)


def quadratic_lasso(matrix: Floats, slope: Floats, l1: Floats, start: Floats) -> Floats:
    """Minimise slope·d + ½ dᵀ matrix d + Σ l1 |start + d| exactly, by an active-set method."""

    def model(move: Floats) -> float:
        return float(
            move @ (slope + matrix @ move / 2) + l1 @ (np.abs(start + move) - np.abs(start))
        )

    move = np.zeros(len(start))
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
