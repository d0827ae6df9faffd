"""Preconditioned L-BFGS with backtracking. With an L1 prior it stays within an orthant (OWL-QN)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array
from ..objective import queries, rounding, scaling
from ..objective.core import Objective
from ..objective.face import least_subgradient
from ..objective.queries import Evaluation
from ..progress import Progress
from . import loop

_MEMORY = 20


class State(NamedTuple):
    metric: Array  # the first guess at H⁻¹: its diagonal, or the whole matrix
    reach: Array
    epsilon: Array
    enough: Array
    x: Array
    here: Evaluation
    candidate: Array
    moves: Array  # newest first; zero rows until the memory fills
    turns: Array  # the change in gradient over each move
    fraction: Array  # of the quasi-Newton step
    done: Array

    @property
    def trial(self) -> tuple[Array]:
        return (self.candidate,)

    @property
    def loss(self) -> Array:
        return self.here.value


def tell(state: State, new: Evaluation) -> State:
    first, finite = jnp.isinf(state.here.value), loop.all_finite(new)
    blur = rounding.blur(state.here.magnitude, state.epsilon)
    change = loop.loss_change(state.here, new, state.x, state.candidate, blur)
    move, turn = state.candidate - state.x, new.gradient - state.here.gradient
    promised = least_subgradient(state.x, state.here) @ move
    accept = first | (finite & (change <= 1e-4 * jnp.minimum(promised, 0)))
    x, here = loop.choose(accept, (state.candidate, new), (state.x, state.here))

    if here.l1 is not None:
        turn = jnp.where((x == 0) & (move == 0), 0, turn)
    convex = move @ turn > 1e-3 * jnp.abs(promised)
    remembered = [
        jnp.roll(old, 1, 0).at[0].set(pair)
        for old, pair in ((state.moves, move), (state.turns, turn))
    ]
    moves, turns = loop.choose(accept & ~first & convex, remembered, [state.moves, state.turns])
    fraction = jnp.where(
        accept, jnp.where(convex | first, 1, 3 * state.fraction), state.fraction / 4
    )

    slope = least_subgradient(x, here)
    direction = -_inverse_hessian_times(slope, moves, turns, state.metric)
    if here.l1 is not None:
        direction = jnp.where((x == 0) & (here.l1 > 0) & (direction * slope >= 0), 0, direction)
    candidate = x + direction * jnp.minimum(fraction, jnp.min(state.reach / jnp.abs(direction)))
    if here.l1 is not None:
        candidate = jnp.where((here.l1 > 0) & (candidate * x < 0), 0, candidate)

    target = jnp.maximum(state.enough**2, state.epsilon**1.7 * here.magnitude + 1e-45)
    arrived = -slope @ direction <= target
    stuck = jnp.all(candidate == x) | (fraction < 1e-30) | ~loop.all_finite(candidate)
    done = arrived | stuck | (here.value < rounding.RUNAWAY)
    return state._replace(
        x=x, here=here, candidate=candidate, moves=moves, turns=turns, fraction=fraction, done=done
    )


def _inverse_hessian_times(slope: Array, moves: Array, turns: Array, metric: Array) -> Array:
    bends = jnp.sum(moves * turns, axis=1)
    inverse = jnp.where(bends > 0, 1 / bends, 0)

    def backward(vector: Array, pair: Array) -> tuple[Array, Array]:
        move, turn, weight = pair
        share = weight * (move @ vector)
        return vector - share * turn, share

    def forward(vector: Array, pair: Array) -> tuple[Array, None]:
        move, turn, weight, share = pair
        return vector + (share - weight * (turn @ vector)) * move, None

    vector, shares = lax.scan(backward, slope, (moves, turns, inverse))
    if metric.ndim == 2:
        vector = metric @ vector
    else:
        vector *= metric * jnp.where(bends[0] > 0, bends[0] / (turns[0] ** 2 @ metric), 1)
    return lax.scan(forward, vector, (moves, turns, inverse, shares), reverse=True)[0]


METHOD = loop.Method(queries.gradient, tell)


def descend(
    objective: Objective,
    x: Array,
    metric: Array,
    steps: int,
    progress: Progress,
    enough: float = 0.0,
) -> tuple[State, loop.Run]:
    here = loop.unevaluated(len(x), l1=objective.kinked is not None)
    memory = np.zeros((_MEMORY, len(x)))
    reach = np.where(objective.constrained, 2.0, np.inf)
    epsilon, target = np.array([objective.epsilon, enough])
    state = State(
        metric, reach, epsilon, target, x, here, x, memory, memory, np.float64(1), np.False_
    )
    return loop.run(objective, METHOD, state, steps, progress)


def solve(
    objective: Objective, x: Array, steps: int, progress: Progress, enough: float = 0.0
) -> loop.Run:
    def stage(x: Array, steps: int) -> loop.Run:
        return descend(objective, x, scaling.units(objective, x) ** 2, steps, progress, enough)[1]

    return loop.in_stages(stage, x, steps, first=30)
