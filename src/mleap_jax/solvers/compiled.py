"""Gradient steps in compiled code, in blocks between which Python can hear Ctrl-C."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, Floats
from ..objective import queries
from ..objective.core import Ask, Objective
from ..objective.queries import Evaluation
from ..plan import Engine
from .loop import Advance, S, one_at_a_time

_FIRST_BLOCK, _FIRST_BLOCK_WORK = 32, 3e7  # at most, before the cost of a step is known
_LONGEST_BLOCK = 1024
_BLOCK_SECONDS = 0.2
_BLOCK_GROWTH = 8  # from one to the next, in case the clock was misleading

# A step. Its last argument evaluates the loss elsewhere, for a line search.
Tell = Callable[[S, Evaluation[Any], Callable[[Array], Evaluation[Any]]], S]


class Pace:
    """How many steps to take between two returns to Python. It has no effect on the result."""

    def __init__(self, work: float, lockstep: bool) -> None:
        self.steps = int(min(max(_FIRST_BLOCK_WORK / work, 1), _FIRST_BLOCK))
        self._lockstep = lockstep  # processes must agree, and their clocks do not
        self._since = time.monotonic()

    def took(self, steps: int) -> None:
        now = time.monotonic()
        if not self._lockstep and now > self._since:
            fitting = int(steps * _BLOCK_SECONDS / (now - self._since))
            # A short last block that was quick says nothing against the present length.
            wanted = max(fitting, self.steps) if fitting > steps else fitting
            self.steps = max(1, min(wanted, _BLOCK_GROWTH * self.steps))
        self._since = now


def stepping(objective: Objective, tell: Tell[S], searches: bool = False) -> Advance[S]:
    """Steps by `tell`, which `searches` if it may use its last argument."""
    if objective.plan.streamed:
        return one_at_a_time(objective.gradient, partial(_streamed_step, objective, tell, searches))
    pace = Pace(objective.plan.gradient_work, objective.lockstep)
    block = objective.compiled(_block, tell)

    def advance(state: S, most: int) -> tuple[S, list[float]]:
        state, losses, taken = block(state, min(most, pace.steps, _LONGEST_BLOCK))
        pace.took(int(taken))
        return state, np.asarray(losses)[: int(taken)].tolist()

    return advance


def _block(ask: Ask, tell: Tell[S], state: S, count: jax.Array) -> tuple[S, jax.Array, jax.Array]:
    evaluate = partial(ask, queries.gradient)

    def step(carry: tuple[S, jax.Array, jax.Array]) -> tuple[S, jax.Array, jax.Array]:
        state, losses, taken = carry
        state = tell(state, evaluate(state.candidate), evaluate)
        return state, losses.at[taken].set(state.loss), taken + 1

    start = state, jnp.zeros(_LONGEST_BLOCK), jnp.zeros((), int)
    return lax.while_loop(lambda carry: (carry[2] < count) & ~carry[0].done, step, start)


def _streamed_step(
    objective: Objective, tell: Tell[S], searches: bool, state: S, new: Evaluation[Floats]
) -> S:
    if not searches:
        return objective.program.kernels.run(Engine.XLA, tell, (), state, new, None)

    def evaluate(x: Array) -> Evaluation[Floats]:
        with jax.disable_jit(False):
            return objective.gradient(np.asarray(x))

    with jax.disable_jit():  # a line search must see real numbers to stream the rows
        return tell(state, new, evaluate)
