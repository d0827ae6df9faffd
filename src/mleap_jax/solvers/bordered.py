"""Newton's method where the Hessian is block-diagonal with a border, at a cost linear in both.

The trust region is a box along the axes of each block and of the Schur complement, so that a group
with a long way to go holds no other back.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.bordered import Bordered
from ..curvature.interface import by_block
from ..linalg.dense import eigh, times
from ..objective import rounding
from ..objective.core import Objective
from ..progress import Progress
from . import loop, newton

# Of epsilon. An axis whose curvature and slope have shrunk so far, beside the most that it has
# shown, is flat or has no minimum. To go on along it would only lead into rounding error.
_SPENT = 0.75
# Towards infinity Newton's steps keep one length. Those that have done so, to within these ratios,
# are doubled up to this limit, so that a separated group takes 8 steps and not 30.
_STEADY, _LONGEST_STRETCH = (0.7, 1.3), 8


class State(NamedTuple):
    """The best point so far, and the step proposed from it."""

    x: Floats
    candidate: Floats
    curvature: Bordered | None = None
    inner_scale: Floats | float = 0.0  # the largest √|H_jj| so far, by block and place
    outer_scale: Floats | float = 0.0  # the same for the border
    own_step: Floats | float = 0.0  # each block's last Newton step with the border held
    stretch: Floats | float = 1.0
    radius: float = 0.0
    length: float = 0.0  # of the step to the candidate
    gain: float = 0.0  # predicted for that step
    resolution: float = 0.0
    stalls: int = 0
    nonconvex_steps: int = 0
    done: np.bool_ = np.False_

    @property
    def loss(self) -> float:
        return np.inf if self.curvature is None else self.curvature.here.value


class _Axes(NamedTuple):
    """Quadratics along their own axes."""

    vectors: Floats
    slope: Floats
    bend: Floats  # the size of the curvature; infinite along an axis that is to be left alone
    nonconvex: bool

    @classmethod
    def of(cls, matrix: Floats, gradient: Floats, epsilon: float, noise: float) -> "_Axes":
        curvature, vectors = eigh(matrix) if matrix.shape[-1] > 1 else _trivial(matrix)
        slope, spent = times(vectors.mT, gradient), epsilon**_SPENT
        idle = (np.abs(curvature) < spent) & (np.abs(slope) < rounding.SAFETY * max(spent, noise))
        bend = np.where(
            idle, np.inf, np.maximum(np.abs(curvature), newton.EIGENVALUE_ERROR * epsilon)
        )
        return cls(np.asarray(vectors), np.asarray(slope), bend, bool((curvature < -spent).any()))

    def damped(self, radius: float, stretch: Floats | float = 1.0) -> Floats:
        """The least curvature that keeps each step within `radius`."""
        return np.maximum(self.bend / stretch, np.abs(self.slope) / radius)


def _trivial(matrix: Floats) -> tuple[Floats, Floats]:
    return matrix.diagonal(axis1=-2, axis2=-1), np.ones_like(matrix)


def tell(settings: newton.Settings, free: Mask, state: State, new: Bordered) -> State:
    """Accept or reject the candidate, given the loss there, and propose the next."""
    if state.curvature is None:
        state = state._replace(curvature=new)
        return _proposed(settings, free, state) if new.finite else state._replace(done=np.True_)
    old = state.curvature.here
    margin = settings.noise + rounding.margin(old.magnitude, settings.epsilon, state.resolution)
    change = loop.loss_change(old, new.here, state.x, state.candidate, margin)
    agreement = -change / state.gain if new.finite and np.isfinite(change) else -1.0
    radius = float(newton.next_radius(agreement, state.radius, state.length))
    if agreement > newton.ACCEPTED:
        state = state._replace(x=state.candidate, curvature=new)
    else:
        state = state._replace(own_step=0.0)
    return _proposed(settings, free, state._replace(radius=radius))


def _proposed(settings: newton.Settings, free: Mask, state: State) -> State:
    assert state.curvature is not None
    x, curvature, epsilon = state.x, state.curvature, settings.epsilon
    here, index = curvature.here, curvature.effects.index
    inner_sharpness = np.sqrt(np.abs(curvature.within.diagonal(axis1=1, axis2=2)))
    outer_sharpness = np.sqrt(np.abs(np.diag(curvature.corner)))
    inner_scale, inner_unit = _units(state.inner_scale, inner_sharpness)
    outer_scale, outer_unit = _units(state.outer_scale, outer_sharpness)
    inner_unit = inner_unit * by_block(free, index)
    sizes = by_block(x, index) * inner_sharpness, x[curvature.effects.border] * outer_sharpness
    resolution = min(
        epsilon * np.sqrt(sum(np.vdot(s, s) for s in sizes)), rounding.COARSEST_RESOLUTION
    )

    within = curvature.within * inner_unit[:, :, None] * inner_unit[:, None, :]
    inner = _Axes.of(within, by_block(here.gradient, index) * inner_unit, epsilon, 0.0)
    across = inner.vectors.mT @ (curvature.across * inner_unit[:, :, None]) * outer_unit
    across = across.reshape(index.size, -1)
    border_slope = here.gradient @ curvature.border * outer_unit
    # The border answers to the rows of every block, so its steps are this much longer.
    breadth = np.sqrt(len(index))
    radius = state.radius
    if not radius:  # the first
        radius = max(np.abs(inner.slope).max(), np.abs(border_slope).max(initial=0) / breadth)
        radius = max(radius * (settings.rule.first_step if inner.nonconvex else 1), epsilon)

    damped = inner.damped(radius)
    response = across / damped.reshape(-1, 1)
    schur = curvature.corner * outer_unit * outer_unit[:, None] - across.T @ response
    outer = _Axes.of(schur, border_slope - inner.slope.ravel() @ response, epsilon, resolution)
    outer_step = -outer.slope / outer.damped(radius * breadth)
    border_step = outer.vectors @ outer_step
    border_move = curvature.border @ (border_step * outer_unit)
    shortening = np.min(settings.reach / np.abs(border_move), initial=1)
    following = -(response @ border_step).reshape(index.shape) * shortening

    own, last = -inner.slope / inner.bend, times(inner.vectors.mT, state.own_step + 0 * damped)
    steady = (_STEADY[0] < own / last) & (own / last < _STEADY[1])
    reach = by_block(1 / settings.reach, index)
    steady &= ~reach.any(axis=1, keepdims=True)  # beside a limit, rounding comes too soon
    stretch = np.where(steady, np.minimum(2 * state.stretch, _LONGEST_STRETCH), 1.0)

    def moved(own_part: Floats) -> Floats:
        parts = times(inner.vectors, own_part + following) * inner_unit
        move = np.zeros(len(x) + 1)
        move[index] = parts / np.abs(parts * reach).max(axis=1, keepdims=True, initial=1)
        return move[:-1] + border_move * shortening

    inner_step = -inner.slope / inner.damped(radius, stretch)
    candidate, gain = (
        x + moved(inner_step),
        float(-here.gradient @ moved(-inner.slope / damped) / 2),
    )
    length = max(np.abs(inner_step).max(), np.abs(outer_step).max(initial=0) * shortening / breadth)
    distance = np.sqrt(sum(np.sum(each.slope**2 / each.bend) for each in (inner, outer)))
    stalls, finished = newton.progress_made(
        settings, here, distance, resolution, gain, state.gain, state.stalls
    )
    stuck = stalls > newton.MOST_STALLS or (candidate == x).all() or not 0 < length < np.inf
    return State(
        x=x,
        candidate=candidate,
        curvature=curvature,
        inner_scale=inner_scale,
        outer_scale=outer_scale,
        own_step=np.asarray(times(inner.vectors, own)),
        stretch=stretch,
        radius=radius,
        length=length,
        gain=max(gain, rounding.LEAST_LOSS),
        resolution=resolution,
        stalls=int(stalls),
        nonconvex_steps=state.nonconvex_steps + (inner.nonconvex or outer.nonconvex),
        done=np.bool_(finished or stuck or here.value < rounding.RUNAWAY),
    )


def _units(largest: Floats | float, sharpness: Floats) -> tuple[Floats, Floats]:
    scale = np.maximum(largest, np.where(sharpness > newton.LEAST_SCALE, sharpness, 0))
    return scale, 1 / np.where(scale > 0, scale, 1)


def solve(
    objective: Objective,
    x: Floats,
    steps: int,
    progress: Progress,
    settings: newton.Settings,
    free: Mask | None = None,
) -> loop.Run:
    """Up to `steps` steps, in the `free` coordinates of the blocks and the settings' basis."""
    effects = objective.effects
    assert effects is not None
    seeds = effects.seeds(settings.basis)

    def evaluate(x: Floats) -> Bordered:
        return Bordered(objective.products(x, seeds), effects, seeds, objective.epsilon)

    step = partial(tell, settings, np.ones(len(x), bool) if free is None else free)
    state, run = loop.run(loop.one_at_a_time(evaluate, step), State(x, x), steps, progress)
    here = state.curvature.here if state.curvature and settings.basis is None else None
    return run._replace(evaluation=here, nonconvex_steps=state.nonconvex_steps)
