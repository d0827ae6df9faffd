"""The loop that drives every full-batch solver.

A solver names a query and a pure step, `tell(state, answer) -> state`. The state says where to
ask next (`trial`), the `loss` so far, and whether it is `done`. On resident data, blocks of steps
run inside one compiled function; on streamed data the same steps run one at a time.
"""

import time
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, PyTree, namespace
from ..objective.queries import Evaluation, Query
from ..progress import Progress
from .packing import Packed, unpacked

FIRST_BLOCK = 32  # steps, at most, before their cost is known
_LONGEST_BLOCK = 1024
_BLOCK_SECONDS = 0.2  # Ctrl-C is only heard between blocks


class Stop(Enum):
    FINISHED = auto()
    OUT_OF_STEPS = auto()
    BLEW_UP = auto()


class Run(NamedTuple):
    x: Array
    history: Array  # the starting loss, then one per step
    stop: Stop
    evaluation: Evaluation | None = None  # at x, with the Hessian, if the solver has it
    basis: Array | None = None  # of that Hessian
    wandered: int = 0  # steps taken where the loss is not convex

    @property
    def steps(self) -> int:
        return len(self.history) - 1

    def after(self, earlier: "Run") -> "Run":
        history = np.concatenate([earlier.history, self.history[1:]])
        return self._replace(history=history, wandered=earlier.wandered + self.wandered)


class Method(NamedTuple):
    query: Query
    tell: Callable[..., Any]
    searches: bool = False  # `tell` takes `ask` too, and evaluates the loss for itself
    packs: bool = False  # blocks of steps carry the state as one vector

    def carried(self, state: Any) -> Any:
        return Packed.of(state) if self.packs else state


class Pace:
    """How many steps to take between two returns to Python."""

    def __init__(self, work: float, lockstep: bool) -> None:
        self.steps = int(min(max(3e7 / work, 1), FIRST_BLOCK))
        self._lockstep = lockstep  # processes must agree, and their clocks do not
        self._since = time.monotonic()

    def took(self, steps: int) -> None:
        now = time.monotonic()
        if not self._lockstep:
            fitting = int(steps * _BLOCK_SECONDS / max(now - self._since, 1e-6))
            # A short last block that was quick says nothing against the present length.
            wanted = max(fitting, self.steps) if fitting > steps else fitting
            self.steps = max(1, min(wanted, 8 * self.steps))
        self._since = now


def run(
    objective: Any, method: Method, state: Any, steps: int, progress: Progress
) -> tuple[Any, Run]:
    """Evaluate the start, then take up to `steps` steps."""
    history: list[Array] = []
    left = steps + 1
    pace = Pace(objective.work * np.size(state.trial[-1]) / objective.size, objective.lockstep)
    done = False
    while left and not done:
        if objective.resident:
            count = min(left, pace.steps, _LONGEST_BLOCK)
            carried, losses, taken = block(objective, method, state, count)
            state = unpacked(carried)
            history.append(np.asarray(losses)[: np.asarray(taken)])
            pace.took(len(history[-1]))
        else:
            state = _single_step(objective, method, state)
            history.append(np.asarray(state.loss)[None])
        left, done = left - len(history[-1]), bool(np.asarray(state.done))
        progress.advance(len(history[-1]), history[-1][-1])
    stop = Stop.FINISHED if done else Stop.OUT_OF_STEPS
    return state, Run(np.asarray(state.x), np.concatenate(history), stop)


def block(objective: Any, method: Method, state: Any, count: int) -> Any:
    """Up to `count` steps on resident data: the carried state, the losses and their number."""
    return objective.fused(_block, method)(method.carried(state), count)


def _block(ask: Callable[..., Any], method: Method, carried: Any, count: Array) -> Any:
    def step(carry: Any) -> Any:
        carried, losses, taken = carry
        state = unpacked(carried)
        answer = ask(method.query, *state.trial)
        state = method.tell(state, answer, *[ask] * method.searches)
        return method.carried(state), losses.at[taken].set(state.loss), taken + 1

    start = carried, jnp.zeros(_LONGEST_BLOCK), 0
    return lax.while_loop(lambda carry: (carry[2] < count) & ~unpacked(carry[0]).done, step, start)


def run_stacked(
    ask: Callable[..., Any], method: Method, state: Any, wanted: Array, steps: int
) -> Any:
    """Inside a compiled function, the same steps for a stack of problems from one start."""

    def step(carry: Any) -> Any:
        states, taken = carry
        told = jax.vmap(method.tell)(states, ask(method.query, *states.trial))
        return jax.vmap(choose)(states.done, states, told), taken + 1

    states = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, wanted.shape + jnp.shape(leaf)), state
    )
    start = states._replace(done=~wanted), 0
    return lax.while_loop(lambda carry: (carry[1] <= steps) & ~carry[0].done.all(), step, start)[0]


def _single_step(objective: Any, method: Method, state: Any) -> Any:
    answer = objective.ask(method.query, *state.trial)
    if not method.searches:
        return _compiled(method.tell)(state, answer)

    def ask(query: Query, *args: Array) -> Any:
        with jax.disable_jit(False):
            return objective.ask(query, *args)

    with jax.disable_jit():  # a line search must see real numbers to stream the rows
        return method.tell(state, answer, ask)


_compiled = cache(jax.jit)


def choose(condition: Array, yes: PyTree, no: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def all_finite(tree: PyTree) -> Array:
    return jnp.isfinite(sum(jnp.sum(0 * leaf) for leaf in jax.tree.leaves(tree)))


def loss_change(old: Evaluation, new: Evaluation, x: Array, y: Array, blur: Array) -> Array:
    """The change from x to y. Where rounding hides it in the values, the gradients still tell."""
    xp, measured = namespace(x), new.value - old.value
    integrated = (old.gradient + new.gradient) @ (y - x) / 2
    if new.l1 is not None:
        integrated += (old.l1 + new.l1) @ (abs(y) - abs(x)) / 2
    return xp.where(xp.maximum(abs(measured), abs(integrated)) < blur, integrated, measured)


def unevaluated(size: int, hessian: bool = False, l1: bool = False) -> Evaluation:
    """A placeholder that any finite evaluation improves on."""
    return Evaluation(
        np.float64(np.inf),
        np.float64(0),
        np.zeros(size),
        np.zeros((size, size)) if hessian else None,
        np.zeros(size) if l1 else None,
    )


def in_stages(stage: Callable[[Array, int], Run], x: Array, steps: int, first: int) -> Run:
    """Run ever longer stages, each of which takes fresh units, as curvature changes on the way."""
    whole, length = stage(x, min(first, steps)), first
    while whole.steps < steps:
        finished, length = whole.stop is Stop.FINISHED, 2 * length
        latest = stage(whole.x, min(length, steps - whole.steps))
        whole = latest.after(whole)
        # Finishing in stale units proves nothing, so it takes a stage that adds next to nothing.
        gain = latest.history[0] - latest.history[-1]
        if latest.stop is Stop.FINISHED and (finished or not gain > 1e-3):
            break
    return whole
