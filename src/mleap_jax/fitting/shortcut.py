"""A small, well-behaved fit in two compiled calls, since Python would cost more than it does.

It takes the steps and makes the checks that the full search begins with, and gives way to that
search unless they end in a plain minimum.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ..common import Array
from ..objective import queries, xla
from ..objective.blocks import Block
from ..objective.core import Objective
from ..objective.kinks import off_zero
from ..objective.program import Context, Program, strict_value
from ..solvers import loop, newton
from ..solvers.packing import Packed, unpacked
from ..verdict.plain import Plain, plain_minimum
from ..verdict.status import Cause, Verdict
from .outcome import Outcome
from .report import Estimates
from .retries import PLAIN_JOURNEY


def try_shortcut(objective: Objective, start: Array) -> tuple[Outcome, Estimates] | None:
    small = 0 < objective.work * objective.size < 1e6 and len(objective.program.layout.fixed) <= 64
    alone = objective.resident and objective.rows.team.size == 1
    if not (small and alone and objective.kinked is None):
        return None
    state = newton.init(newton.settings(objective), off_zero(start))
    ended = loop.block(objective, newton.METHOD, state, loop.FIRST_BLOCK)
    given = np.concatenate([start, [objective.count]])
    conclude = objective.program.compiled(_conclude, option=xla.QUICK_TO_COMPILE)
    numbers, free, own = map(
        np.asarray, conclude(objective.context, objective.rows.resident, given, *ended)
    )
    settled, taken, distance, blur, penalty = numbers[:5].tolist()
    if not settled:
        return None
    run = loop.Run(free[:, 0], numbers[5:][: int(taken)], loop.Stop.FINISHED)
    verdict = Verdict(Cause.MINIMUM, run.x, run.history[-1], distance, free[:, 1:], blur=blur)
    return Outcome(run, verdict), Estimates(own[:, 0], own[:, 1:], penalty)


def confirm(
    program: Program,
    values: Callable[[Array, Array], Array],
    state: newton.State,
    basis: Array | None,
    count: Array,
) -> tuple[Array, Plain]:
    """Whether the full search would stop at `state` too, with no second opinion."""
    constrained = program.layout.constrained
    plain = plain_minimum(values, state.x, state.here, basis, constrained, count, program.epsilon)
    return state.done & (state.wandered <= PLAIN_JOURNEY) & plain.confirmed, plain


def _conclude(
    program: Program,
    context: Context,
    block: Block,
    given: Array,
    ended: Packed,
    losses: Array,
    taken: Array,
) -> tuple[Array, Array, Array]:
    """The verdict and the estimates, in few arrays, because each one passed costs microseconds."""
    state, start, count = unpacked(ended), given[:-1], given[-1]

    def values(first: Array, second: Array) -> Array:
        return program.ask(queries.values, context, block, jnp.stack([first, second]))

    settled, plain = confirm(program, values, state, state.settings.basis, count)
    settled &= jnp.isfinite(program.ask(strict_value, context, block, start))
    numbers = [settled, taken, plain.distance, plain.blur, program.penalty(context, state.x)[0]]
    return (
        jnp.hstack([*numbers, losses[: loop.FIRST_BLOCK]]),
        jnp.column_stack([state.x, plain.factor]),
        jnp.column_stack(program.pushed(context.anchor, state.x, plain.factor)),
    )
