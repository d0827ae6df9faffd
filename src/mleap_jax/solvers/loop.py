"""The loop that drives the solvers whose state has a fixed size, and may therefore be traced.

Such a solver is a pure step, `tell(state, answer) -> state`. The state says where to evaluate the
loss next and whether it is done. A step may run on the host, or many at once in compiled code.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from ..common import Array, Floats, Mask, PyTree, T, namespace
from ..linalg.dense import dot
from ..objective.queries import Evaluation, HostEvaluation
from ..progress import Progress

LONGEST_LOG_STEP = 2.0  # a longer one could leap onto the plateau beside a constraint's limit
_SETTLED_GAIN = 1e-3  # a stage that lowers the loss by less has confirmed the one before


class Stop(Enum):
    """Why a solver stopped, which says nothing yet of what it found."""

    FINISHED = auto()
    OUT_OF_STEPS = auto()
    BLEW_UP = auto()
    IMPATIENT = auto()
    CALLED_OFF = auto()


class Run(NamedTuple):
    """Where a solver stopped, and how it got there."""

    x: Floats
    history: Floats  # the starting loss, then one per step
    stop: Stop
    evaluation: HostEvaluation | None = None  # at x, with the Hessian, if the solver has it
    basis: np.ndarray | None = None  # of that Hessian: directions, or the coordinates' indices
    nonconvex_steps: int = 0  # those taken where the Hessian was not positive definite
    validation: Floats | None = None  # the mean held-out nll, parallel to the history
    chosen: int = -1  # the place of x in the history

    @property
    def steps(self) -> int:
        return len(self.history) - 1

    def after(self, earlier: "Run") -> "Run":
        return self._replace(
            history=np.concatenate([earlier.history, self.history[1:]]),
            nonconvex_steps=earlier.nonconvex_steps + self.nonconvex_steps,
        )


class State(Protocol):
    """What the loop reads of a solver's state."""

    @property
    def x(self) -> Array: ...
    @property
    def candidate(self) -> Array: ...
    @property
    def loss(self) -> Array | float: ...
    @property
    def done(self) -> Array | np.bool_: ...


S = TypeVar("S", bound=State)
# Takes at least one step and at most so many, and returns the state and the loss after each.
Advance = Callable[[S, int], tuple[S, list[float]]]


def run(advance: Advance[S], state: S, steps: int, progress: Progress) -> tuple[S, Run]:
    """Evaluate the start, then take up to `steps` steps."""
    history: list[float] = []
    while len(history) <= steps and not np.asarray(state.done):
        state, losses = advance(state, steps + 1 - len(history))
        history += losses
        progress.advance(len(losses), history[-1])
    stop = Stop.FINISHED if np.asarray(state.done) else Stop.OUT_OF_STEPS
    return state, Run(np.asarray(state.x), np.array(history), stop)


def one_at_a_time(evaluate: Callable[[Floats], T], tell: Callable[[S, T], S]) -> Advance[S]:
    """Steps that return to the host for each evaluation."""

    def advance(state: S, most: int) -> tuple[S, list[float]]:
        state = tell(state, evaluate(np.asarray(state.candidate)))
        return state, [float(state.loss)]

    return advance


def choose(condition: Array | np.bool_ | bool, yes: PyTree, no: PyTree) -> PyTree:
    """`yes` or `no` for each problem. `condition` has the leading axes of their leaves."""
    if isinstance(condition, (np.bool_, bool)):
        return yes if condition else no
    xp = namespace(condition)

    def pick(a: Array, b: Array) -> Array:
        spare = max(xp.ndim(a), xp.ndim(b)) - condition.ndim
        return xp.where(condition.reshape(condition.shape + (1,) * spare), a, b)

    return jax.tree.map(pick, yes, no)


def repeat_while(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` for JAX's arrays, and Python's loop for NumPy's."""
    while namespace(wanted := condition(state)) is np:
        if not wanted:
            return state
        state = body(state)
    return jax.lax.while_loop(condition, body, state)


def reach(logarithmic: Mask) -> Floats:
    """The longest step in each coordinate."""
    return np.where(logarithmic, LONGEST_LOG_STEP, np.inf)


def all_finite(tree: PyTree) -> Array:
    """Whether every number of one problem is finite."""
    total: Any = sum((0 * leaf).sum() for leaf in jax.tree.leaves(tree))
    return total == total


def loss_change(
    old: Evaluation[Any, Any],
    new: Evaluation[Any, Any],
    x: Array,
    y: Array,
    margin: Array | float,
) -> Array:
    """The change from x to y. Where rounding hides it in the values, the gradients still tell."""
    xp = namespace(y)
    measured = new.value - old.value
    integrated = dot(old.gradient + new.gradient, y - x) / 2
    if old.l1 is not None and new.l1 is not None:
        integrated += dot(old.l1 + new.l1, xp.abs(y) - xp.abs(x)) / 2
    return choose((abs(measured) < margin) & (xp.abs(integrated) < margin), integrated, measured)


def unevaluated(size: int, hessian: bool = False, l1: bool = False) -> Evaluation[Floats, Any]:
    """A placeholder that any finite evaluation improves on."""
    value, magnitude = np.array([np.inf, 0])
    zeros = np.zeros(size)
    matrix = np.zeros((size, size * hessian))
    return Evaluation(value, magnitude, zeros, matrix, zeros if l1 else None)


def in_stages(stage: Callable[[Floats, int], Run], x: Floats, steps: int, first: int) -> Run:
    """Run ever longer stages, each of which takes fresh units, as curvature changes on the way."""
    whole = stage(x, min(first, steps))
    length = first
    while whole.steps < steps:
        finished = whole.stop is Stop.FINISHED
        length = 2 * length
        latest = stage(whole.x, min(length, steps - whole.steps))
        whole = latest.after(whole)
        # Finishing in stale units proves nothing, so it takes a stage that adds next to nothing.
        gain = latest.history[0] - latest.history[-1]
        if latest.stop is Stop.FINISHED and (finished or not gain > _SETTLED_GAIN):
            break
    return whole
