"""Full-batch gradient descent: a user's Optax optimiser exactly, or an untuned one of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..common import Array
from ..objective import queries, rounding, scaling
from ..objective.core import Objective
from ..objective.face import least_subgradient
from ..objective.queries import Evaluation
from ..progress import Progress
from . import loop
from .optimizers import Optimizer


class Given(NamedTuple):
    x: Array  # the last finite iterate
    loss: Array
    candidate: Array
    memory: Any
    done: Array

    @property
    def trial(self) -> tuple[Array]:
        return (self.candidate,)


@dataclass(frozen=True)
class _GivenStep:
    """Not a closure, so that an equal optimiser finds the same compiled code."""

    optimizer: Optimizer

    def __call__(self, state: Given, new: Evaluation, ask: Callable[..., Any]) -> Given:
        finite = loop.all_finite((state.candidate, new.value))
        x, loss = loop.choose(finite, (state.candidate, new.value), (state.x, state.loss))
        candidate, memory = self.optimizer.step(
            x, state.memory, new, partial(ask, queries.gradient)
        )
        return Given(x, loss, candidate, memory, ~finite)


def follow(
    objective: Objective, x: Array, optimizer: Any, steps: int, progress: Progress
) -> loop.Run:
    adapted = Optimizer(optimizer, objective.split)
    method = loop.Method(queries.gradient, _GivenStep(adapted), searches=True)
    state = Given(x, np.float64(np.inf), x, adapted.init(x), np.False_)
    _, run = loop.run(objective, method, state, steps, progress)
    if run.stop is loop.Stop.FINISHED:
        return run._replace(history=run.history[:-1], stop=loop.Stop.BLEW_UP)
    return run


class Accelerated(NamedTuple):
    """Nesterov's method with proximal steps, restarted whenever momentum carries it uphill."""

    rates: Array  # a step size for each coordinate
    epsilon: Array
    x: Array
    here: Evaluation
    candidate: Array
    landing: Array  # where the last plain step ended
    streak: Array  # steps since the last restart
    done: Array

    @property
    def trial(self) -> tuple[Array]:
        return (self.candidate,)

    @property
    def loss(self) -> Array:
        return self.here.value


def shrink(x: Array, amount: Array) -> Array:
    """The proximal step of an L1 term."""
    return x - jnp.clip(x, -amount, amount)


def _tell(state: Accelerated, new: Evaluation) -> Accelerated:
    blur = rounding.blur(state.here.magnitude, state.epsilon)
    change = loop.loss_change(state.here, new, state.x, state.candidate, blur)
    accept = jnp.isinf(state.here.value) | (loop.all_finite(new) & (change <= 0))
    x, here = loop.choose(accept, (state.candidate, new), (state.x, state.here))
    rates = jnp.where(accept | (state.streak > 1), state.rates, state.rates / 2)
    streak = jnp.where(accept, state.streak, 0)

    landing = x - rates * here.gradient
    if here.l1 is not None:
        landing = shrink(landing, rates * here.l1)
    candidate = landing + streak / (streak + 3) * (landing - state.landing)
    if here.l1 is not None:
        candidate = jnp.where((here.l1 > 0) & (candidate * landing <= 0), landing, candidate)

    left = rates @ least_subgradient(x, here) ** 2
    arrived = left <= state.epsilon**1.7 * here.magnitude + 1e-45
    done = arrived | jnp.all(landing == x) | ~jnp.isfinite(left) | (here.value < rounding.RUNAWAY)
    return Accelerated(rates, state.epsilon, x, here, candidate, landing, streak + 1, done)


METHOD = loop.Method(queries.gradient, _tell)


def solve(objective: Objective, x: Array, steps: int, progress: Progress) -> loop.Run:
    def stage(x: Array, steps: int) -> loop.Run:
        unit = scaling.units(objective, x)
        steepest = scaling.steepest_curvature(
            lambda v: unit * objective.product(x, unit * v), len(x)
        )
        here = loop.unevaluated(len(x), l1=objective.kinked is not None)
        rates, epsilon = 0.9 * unit**2 / steepest, np.float64(objective.epsilon)
        state = Accelerated(rates, epsilon, x, here, x, x, np.float64(0), np.False_)
        return loop.run(objective, METHOD, state, steps, progress)[1]

    return loop.in_stages(stage, x, steps, first=5)
