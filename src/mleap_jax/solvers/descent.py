"""Full-batch gradient descent: a user's Optax optimiser exactly, or an untuned one of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, PyTree, X, namespace
from ..objective import queries, rounding, scaling
from ..objective.active_set import least_subgradient
from ..objective.core import Ask, Objective
from ..objective.queries import ArrayEvaluation, Evaluate, Evaluation, HostEvaluation
from ..plan import Engine
from ..progress import Progress
from . import compiled, loop
from .loop import S
from .optimizers import Optimizer, Transformation

GIVEN_STEPS, UNTUNED_STEPS = 1000, 100_000  # by default
_FIRST_STAGE = 5  # steps before the units are first measured again
_RATE = 0.9  # of the longest stable step, since power iteration understates the curvature
MOMENTUM_DELAY = 3  # Nesterov's k / (k + 3)


@dataclass(frozen=True)
class _Stepper(Generic[S]):
    """Compiled steps by `tell`, which `searches` if it may evaluate the loss for itself too."""

    tell: Callable[[S, Evaluation[Any, Any], Evaluate], S]
    searches: bool = False

    def on(self, objective: Objective) -> loop.Advance[S]:
        if not objective.plan.traceable:
            return loop.one_at_a_time(objective.gradient, partial(self._streamed, objective))
        return compiled.in_blocks(objective, self)

    def __call__(self, ask: Ask, _: None, state: S) -> S:
        evaluate = partial(ask, queries.gradient)
        return self.tell(state, evaluate(state.candidate), evaluate)

    def _streamed(self, objective: Objective, state: S, new: HostEvaluation) -> S:
        if not self.searches:
            return objective.program.kernels.run(Engine.XLA, self.tell, (), state, new, None)

        def evaluate(x: Array) -> HostEvaluation:
            with jax.disable_jit(False):
                return objective.gradient(np.asarray(x))

        with jax.disable_jit():  # a line search must see real numbers to stream the rows
            return self.tell(state, new, evaluate)


class OptaxState(NamedTuple):
    """The state of a run with the user's optimiser."""

    x: Array  # the last finite estimate
    loss: Array
    candidate: Array
    memory: PyTree
    done: Array | np.bool_


@dataclass(frozen=True)
class _GivenStep:
    """Not a closure, so that an equal optimiser finds the same compiled code."""

    optimizer: Optimizer

    def __call__(
        self, state: OptaxState, new: ArrayEvaluation[Array], evaluate: Evaluate
    ) -> OptaxState:
        estimate = self.optimizer.estimate(state.candidate, state.memory)
        value = new.value
        if estimate is not state.candidate:
            value = evaluate(estimate).value
        finite = loop.all_finite((estimate, value))
        x, loss = loop.choose(finite, (estimate, value), (state.x, state.loss))
        candidate, memory = self.optimizer.step(state.candidate, state.memory, new, evaluate)
        return OptaxState(x, loss, candidate, memory, ~finite)


def follow(
    objective: Objective, x: Floats, optimizer: Transformation, steps: int, progress: Progress
) -> loop.Run:
    adapted = Optimizer(optimizer, objective.program.layout)
    searches = objective.plan.traceable or adapted.evaluates(x, loop.unevaluated(len(x)))
    advance = _Stepper(_GivenStep(adapted), searches).on(objective)
    state = OptaxState(x, np.array(np.inf), x, adapted.init(x), np.False_)
    _, run = loop.run(advance, state, steps, progress)
    if run.stop is loop.Stop.FINISHED:
        return run._replace(history=run.history[:-1], stop=loop.Stop.BLEW_UP)
    return run


class Accelerated(NamedTuple):
    """Nesterov's method with proximal steps, restarted whenever momentum carries it uphill."""

    rates: Array  # a step size for each coordinate
    epsilon: Array
    x: Array
    here: ArrayEvaluation[Array]
    candidate: Array
    landing: Array  # where the last plain step ended
    streak: Array  # steps since the last restart
    done: Array | np.bool_

    @property
    def loss(self) -> Array:
        return self.here.value


def shrink(x: X, amount: Array) -> X:
    """The proximal step of an L1 term."""
    return x - namespace(x).clip(x, -amount, amount)


def _tell(state: Accelerated, new: ArrayEvaluation[Array], _: Evaluate) -> Accelerated:
    margin = rounding.margin(state.here.magnitude, state.epsilon)
    change = loop.loss_change(state.here, new, state.x, state.candidate, margin)
    accept = jnp.isinf(state.here.value) | (loop.all_finite(new) & (change <= 0))
    x, here = loop.choose(accept, (state.candidate, new), (state.x, state.here))
    rates = jnp.where(accept | (state.streak > 1), state.rates, state.rates / 2)
    streak = jnp.where(accept, state.streak, 0)

    landing = x - rates * here.gradient
    if here.l1 is not None:
        landing = shrink(landing, rates * here.l1)
    candidate = landing + streak / (streak + MOMENTUM_DELAY) * (landing - state.landing)
    if here.l1 is not None:
        candidate = jnp.where((here.l1 > 0) & (candidate * landing <= 0), landing, candidate)

    left = rates @ least_subgradient(x, here) ** 2
    arrived = left <= rounding.least_gain(here.magnitude, state.epsilon)
    done = arrived | jnp.all(landing == x) | ~jnp.isfinite(left) | (here.value < rounding.RUNAWAY)
    return Accelerated(rates, state.epsilon, x, here, candidate, landing, streak + 1, done)


def solve(objective: Objective, x: Floats, steps: int, progress: Progress) -> loop.Run:
    def stage(x: Floats, steps: int) -> loop.Run:
        unit = scaling.units(objective, x)
        steepest = scaling.steepest_curvature(
            lambda v: unit * objective.product(x, unit * v), len(x)
        )
        here = loop.unevaluated(len(x), l1=objective.l1_mask is not None)
        rates = _RATE * unit**2 / steepest
        epsilon = np.array(objective.epsilon)
        state = Accelerated(rates, epsilon, x, here, x, x, np.zeros(()), np.False_)
        return loop.run(_Stepper(_tell).on(objective), state, steps, progress)[1]

    return loop.in_stages(stage, x, steps, _FIRST_STAGE)
