"""Steps in compiled code, in blocks between which Python can hear Ctrl-C."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import PyTree
from ..objective.core import Ask, Objective
from .loop import Advance, S
from .packing import Packed, unpacked

_FIRST_BLOCK, _FIRST_BLOCK_WORK = 32, 3e7  # at most, before the cost of a step is known
_LONGEST_BLOCK = 1024
_BLOCK_SECONDS = 0.2
_BLOCK_GROWTH = 8  # from one to the next, in case the clock was misleading

# One step, given a way to ask the loss, the solver's settings and its state.
Step = Callable[[Ask, PyTree, S], S]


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


def in_blocks(
    objective: Objective, step: Step[S], settings: PyTree = None, packed: bool = False
) -> Advance[S]:
    """For rows that are not streamed. An equal `step` finds the same compiled code.

    The settings and the state may travel `packed` if float64 can hold all their numbers.
    """
    pace = Pace(objective.plan.gradient_work, objective.lockstep)
    block = objective.compiled(_block, step)

    def advance(state: S, most: int) -> tuple[S, list[float]]:
        given = np.int64(min(most, pace.steps, _LONGEST_BLOCK)), settings, state
        state, losses, taken = unpacked(block(Packed.of(given) if packed else given))
        pace.took(int(taken))
        return state, np.asarray(losses)[: int(taken)].tolist()

    return advance


class _Carry(NamedTuple):
    given: PyTree  # the most steps to take, the settings and the state
    losses: jax.Array
    taken: jax.Array


def _block(ask: Ask, step: Step[S], given: PyTree) -> PyTree:
    """The state after the steps, the losses on the way, and their number."""
    pack: Callable[[PyTree], PyTree] = Packed.of if isinstance(given, Packed) else tuple

    def turn(carry: _Carry) -> _Carry:
        most, settings, state = unpacked(carry.given)
        state = step(ask, settings, state)
        losses = carry.losses.at[carry.taken].set(state.loss)
        return _Carry(pack((most, settings, state)), losses, carry.taken + 1)

    def unfinished(carry: _Carry) -> jax.Array:
        most, _, state = unpacked(carry.given)
        return (carry.taken < most) & ~state.done

    start = _Carry(given, jnp.zeros(_LONGEST_BLOCK), jnp.zeros((), int))
    ended, losses, taken = lax.while_loop(unfinished, turn, start)
    return pack((unpacked(ended)[-1], losses, taken))
