"""A trust region on the exact Hessian: Nocedal and Wright, Numerical Optimization, chapter 4.

Its step takes NumPy or JAX arrays, for one problem or with leading axes for a stack of them.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Array, Floats, namespace
from ..linalg.dense import dot, eigh, norm, times
from ..objective import queries, rounding
from ..objective.core import Ask, Objective
from ..objective.faces import Smooth
from ..objective.queries import ArrayEvaluation, Evaluation
from ..progress import Progress
from . import compiled, loop
from .loop import choose

# The actual gain over the predicted: enough to accept a step, to keep the radius, and to widen it.
ACCEPTED, _KEPT, _WIDENED = 1e-4, 0.25, 0.75
_WIDENING, _NARROWING = 2, 3  # factors on the last step's length
_LONGEST_LOG_STEP = 4 * loop.LONGEST_LOG_STEP  # the trust region is a second guard
LEAST_SCALE = 1e-20  # a coordinate with less curvature has no units of its own
EIGENVALUE_ERROR = 4  # in units of the largest one's rounding
_CLEARLY_NEGATIVE = 1e3  # times that error
_FIRST_CONDITION = 1e3  # the first radius treats the Hessian as conditioned no worse than this
_LONGEST_FIRST_STEP = 1e30  # a longer one means that there is no curvature to go by
_SHIFT_ITERATIONS = 6  # they converge quadratically, and the radius need not be met exactly
_NOT_ZERO = {8: 1e-100, 4: 1e-18}  # a divisor whose square does not underflow, by its bytes
# A gain within so many rounding errors that has not fallen by this factor is a stall.
STALL_ROUNDING, _STALL_FACTOR, MOST_STALLS = 100, 10, 3


class StepRule(NamedTuple):
    """How to behave where the loss is not convex. No one choice finds every optimum."""

    first_step: float  # as a share of Newton's
    follows_negative_curvature: bool  # otherwise its absolute value is used


# In the order in which they are tried. `bench/rules.py` shows what is lost without each.
STEP_RULES = (
    StepRule(0.01, follows_negative_curvature=False),
    StepRule(1.0, follows_negative_curvature=True),
    StepRule(0.03, follows_negative_curvature=True),
    StepRule(0.002, follows_negative_curvature=False),
)


class Settings(NamedTuple):
    """What stays the same throughout a run."""

    reach: Floats  # the longest step in each coordinate
    epsilon: float
    basis: Floats | None = None  # its columns span the moves allowed; a zero one allows none
    noise: float = 0.0  # the measured error in the loss
    enough: float = 0.0  # stop so many standard errors from the minimum, or else at rounding level
    rule: StepRule = STEP_RULES[0]

    @classmethod
    def of(cls, logarithmic: np.ndarray, epsilon: float) -> "Settings":
        return cls(np.where(logarithmic, _LONGEST_LOG_STEP, np.inf), epsilon)


class State(NamedTuple):
    """The best point so far, and the step proposed from it."""

    x: Array
    here: Evaluation[Any, Any]
    candidate: Array
    scale: Array  # the largest √|H_jj| so far
    resolution: Array  # how far rounding moves x, in standard errors
    radius: Array
    length: Array  # of the step to the candidate
    gain: Array  # predicted for that step
    stalls: Array  # in a row
    nonconvex_steps: Array
    done: Array

    @property
    def loss(self) -> Array:
        return self.here.value


def init(x: Array) -> State:
    zero = np.zeros(())[()]
    false = np.zeros((), bool)[()]
    here = loop.unevaluated(len(x), hessian=True)
    scale = np.zeros(len(x))
    return State(x, here, x, scale, zero, zero, zero, zero, zero, zero, false)


def tell(settings: Settings, state: State, new: ArrayEvaluation[Array]) -> State:
    """Accept or reject the candidate, given the loss there, and propose the next."""
    xp = namespace(new.gradient)
    epsilon = settings.epsilon
    rule = settings.rule
    basis = settings.basis
    first = state.here.value == np.inf
    total = new.value + new.magnitude + new.gradient.sum(-1) + new.hessian.sum((-2, -1))
    finite = abs(total) < np.inf
    margin = settings.noise + rounding.margin(state.here.magnitude, epsilon, state.resolution)
    change = loop.loss_change(state.here, new, state.x, state.candidate, margin)
    agreement = choose(finite, -change / state.gain, -1.0)
    x, here = choose(first | (agreement > ACCEPTED), (state.candidate, new), (state.x, state.here))

    jacobi_scale = xp.sqrt(abs(here.hessian.diagonal(axis1=-2, axis2=-1)))
    resolution = state.resolution
    if basis is None:  # otherwise, or if it has been measured, `noise` stands for it
        found = xp.minimum(
            rounding.resolution(x, jacobi_scale, epsilon), rounding.COARSEST_RESOLUTION
        )
        resolution = choose(settings.noise > 0, resolution, found)
    scale = xp.maximum(state.scale, xp.where(jacobi_scale > LEAST_SCALE, jacobi_scale, 0))
    unit = xp.where(scale > 0, scale, 1)

    # The quadratic model, along its own axes.
    curvature, axes = eigh(here.hessian / unit[..., None, :] / unit[..., None])
    gradient = here.gradient if basis is None else here.gradient @ basis
    slope = times(axes.mT, gradient / unit)
    largest = xp.maximum(-curvature[..., :1], curvature[..., -1:])
    not_zero = _NOT_ZERO[slope.itemsize]
    floor = xp.maximum(EIGENVALUE_ERROR * epsilon * largest, not_zero)
    negative = curvature < -_CLEARLY_NEGATIVE * floor
    nonconvex = negative.any(-1)
    absolute = xp.maximum(abs(curvature), floor)
    descending = nonconvex & rule.follows_negative_curvature
    curvature = xp.where(negative & descending[..., None], curvature, absolute)

    natural = norm(slope / xp.maximum(absolute, largest / _FIRST_CONDITION))
    natural = natural * choose(nonconvex, rule.first_step, 1.0)
    radius = _next_radius(agreement, state.radius, state.length)
    radius = choose(first, choose(natural < _LONGEST_FIRST_STEP, natural, 1.0), radius)
    step = _trust_step(curvature, slope, xp.maximum(radius, not_zero))
    move = times(axes, step) / unit
    move = move if basis is None else move @ basis.T
    shortening = (settings.reach / abs(move)).min(-1, initial=1, keepdims=True)
    step = step * shortening
    candidate = x + move * shortening
    gain = -dot(step, slope + curvature * step / 2)

    distance = dot(slope, slope / absolute) ** 0.5
    stalls = state.stalls + (gain > state.gain / _STALL_FACTOR)
    stalls = choose(gain > STALL_ROUNDING * _rounding_error(settings, here), 0 * stalls, stalls)
    arrived = is_near(settings, here, distance, resolution) & ~descending
    stuck = (stalls > MOST_STALLS) | (candidate == x).all(-1) | ~xp.isfinite(gain)
    return State(
        x=x,
        here=here,
        candidate=candidate,
        scale=scale,
        resolution=resolution,
        radius=radius,
        length=norm(step),
        gain=gain,
        stalls=stalls,
        nonconvex_steps=state.nonconvex_steps + nonconvex,
        done=arrived | stuck | (here.value < rounding.RUNAWAY) | (first & ~finite),
    )


def _next_radius(agreement: Any, radius: Any, length: Any) -> Array:
    """Given the actual gain over the predicted, for a step of this `length`."""
    radius = choose(agreement > _KEPT, radius, length / _NARROWING)
    widened = namespace(agreement).maximum(radius, _WIDENING * length)
    return choose(agreement > _WIDENED, widened, radius)


def is_near(settings: Settings, here: Evaluation[Any, Any], distance: Any, resolution: Any) -> Any:
    """Whether the `distance` left is as small as it need or can be."""
    least = rounding.SAFETY * (settings.epsilon * _rounding_error(settings, here)) ** 0.5
    return (distance <= settings.enough) | (distance <= least) | (distance <= resolution / 2)


def _rounding_error(settings: Settings, here: Evaluation[Any, Any]) -> Any:
    return settings.epsilon * here.magnitude + rounding.LEAST_LOSS


class _Shifted(NamedTuple):
    iterations: int
    shift: Array  # added to every eigenvalue
    step: Array
    length: Array


def _trust_step(curvature: Array, slope: Array, radius: Array) -> Array:
    """Minimise a diagonal quadratic within `radius`, by Moré and Sorensen's iteration."""
    xp = namespace(slope)
    lifted = curvature - xp.minimum(curvature[..., :1], 0)  # a negative eigenvalue comes first

    def shifted(iterations: int, shift: Array) -> _Shifted:
        step = -slope / (lifted + shift[..., None])
        return _Shifted(iterations, shift, step, norm(step))

    def refine(last: _Shifted) -> _Shifted:
        unit = last.step / last.length[..., None]
        rate = dot(unit, unit / (lifted + last.shift[..., None]))
        shift = last.shift + (last.length / radius - 1) / rate
        return shifted(last.iterations + 1, choose(last.length > radius, shift, last.shift))

    def too_long(last: _Shifted) -> Array | np.bool_:
        return (last.length > radius).any() & (last.iterations < _SHIFT_ITERATIONS)

    least = (xp.abs(slope) / radius[..., None] - lifted).max(
        -1, initial=_NOT_ZERO[slope.itemsize] ** 2
    )
    _, _, step, length = loop.repeat_while(too_long, refine, shifted(0, least))
    # At a saddle the slope may have no part along the way down, so go there with what is left.
    spare = xp.sqrt(xp.maximum(radius**2 - length**2, 0)[..., None] + step**2)
    lowest = (np.arange(step.shape[-1]) == 0) & (curvature < 0)
    return xp.where(lowest, xp.where(slope > 0, -spare, spare), step)


def settings_for(
    objective: Smooth,
    basis: Floats | None = None,
    noise: float = 0.0,
    enough: float = 0.0,
    rule: StepRule = STEP_RULES[0],
) -> Settings:
    if basis is not None and objective.sparsity is None:
        # Square, so that the verdict sees no curvature in what was left out.
        basis = np.hstack([basis, np.zeros((objective.size, objective.size - basis.shape[1]))])
    plain = Settings.of(objective.logarithmic, objective.epsilon)
    return plain._replace(basis=basis, noise=float(noise), enough=float(enough), rule=rule)


def solve(
    objective: Smooth, x: Floats, steps: int, progress: Progress, settings: Settings
) -> loop.Run:
    """Up to `steps` steps for one problem: on the host, until the model has earned compiling."""
    basis = settings.basis
    evaluate = objective.hessian if basis is None else partial(objective.curvature, basis=basis)
    advance = loop.one_at_a_time(evaluate, partial(tell, settings))
    if isinstance(objective, Objective) and objective.has_earned_compiling(basis is None):
        advance = compiled.in_blocks(objective, _compiled_step, settings, packed=True)
    state, run = loop.run(advance, init(x), steps, progress)
    if isinstance(objective, Objective):
        objective.count_steps(basis is None, len(run.history))
    return run._replace(
        evaluation=state.here,
        basis=np.eye(len(x)) if basis is None else basis,
        nonconvex_steps=int(state.nonconvex_steps),
    )


def _compiled_step(ask: Ask, settings: Settings, state: State) -> State:
    if settings.basis is None:
        return tell(settings, state, ask(queries.hessian, state.candidate))
    new = ask(queries.products, state.candidate, settings.basis)
    return tell(settings, state, new._replace(hessian=new.hessian.T @ settings.basis))


def solve_stacked(
    evaluate: Callable[[State], tuple[ArrayEvaluation[Array], Array]],
    settings: Settings,
    x: Array,
    wanted: Array,
    steps: int,
) -> State:
    """The same steps for each `wanted` problem of a stack, on the host or under a trace.

    `evaluate` gives the loss at the candidates, with its Hessian or an estimate of that; and where
    each is to begin again if it is done there, which is usually the candidate itself.
    """
    xp = namespace(wanted)

    def told(states: State, new: ArrayEvaluation[Array], onward: Array) -> State:
        after = tell(settings, states, new)
        is_moved = after.done & (xp.abs(onward - states.candidate) > 0).any(-1)
        unseen = after.here._replace(value=choose(is_moved, np.inf, after.loss))
        candidate = choose(is_moved, onward, after.candidate)
        return after._replace(here=unseen, candidate=candidate, done=after.done & ~is_moved)

    def step(carry: tuple[State, int]) -> tuple[State, int]:
        states, taken = carry
        given = states, *evaluate(states)
        if xp is not np:
            return choose(states.done, states, told(*given)), taken + 1
        # NumPy's shapes are free to change, so those that are done cost nothing more.
        live = np.flatnonzero(~states.done)
        after = told(*jax.tree.map(itemgetter(live), given))
        for whole, part in zip(jax.tree.leaves(states), jax.tree.leaves(after)):
            whole[live] = part
        return states, taken + 1

    one = init(np.zeros(x.shape[-1]))
    states = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, wanted.shape + leaf.shape), one)
    x = xp.broadcast_to(x, states.x.shape)
    start = jax.tree.map(xp.array, states._replace(x=x, candidate=x, done=~wanted)), 0
    return loop.repeat_while(lambda c: ~c[0].done.all() & (c[1] <= steps), step, start)[0]


def by_secant(state: State, gradient: Array, guess: Floats) -> Array:
    """An estimate of the Hessian at the candidate: `guess` at first, and then BFGS's updates."""
    hessian = state.here.hessian
    move = state.candidate - state.x
    expected = times(hessian, move)
    change = gradient - state.here.gradient

    def outer(vector: Array) -> Array:
        return vector[..., None] * vector[..., None, :] / dot(vector, move)[..., None, None]

    updated = choose(dot(change, move) > 0, hessian + outer(change) - outer(expected), hessian)
    return choose(state.loss == np.inf, np.broadcast_to(guess, hessian.shape), updated)
