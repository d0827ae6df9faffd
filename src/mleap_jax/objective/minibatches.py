"""The loss as SGD sees it: one shuffled batch of rows at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array
from . import queries
from .blocks import Block
from .program import Context, Program
from .rows import Rows

_GROUP_NUMBERS = 2**15  # small batches are fetched in groups, since each fetch has a fixed cost


class Minibatches:
    """Shuffled rows on the device. Each batch's loss is an unbiased estimate of the whole."""

    def __init__(
        self,
        program: Program,
        context: Context,
        source: Rows,
        block: Block,
        order: Array,
        size: int,
    ) -> None:
        self._program, self.count = program, -(-len(order) // size)
        room = -(-block.rows // size)
        group = min(max(_GROUP_NUMBERS // (size * source.table.width), 1), room)
        index = np.zeros((-(-room // group), group, size), np.int32 if block.rows < 2**31 else int)
        index.reshape(-1)[: len(order)] = order
        rows = np.array([len(order), source.epoch_rows])
        self._data = context, block, index if source.team.devices else jax.device_put(index), rows

    def fold(
        self, step: Callable[..., Any], start: int, stop: int, state: Any, *constants: Any
    ) -> Any:
        """`state = step(evaluate, state, *constants)` for each of these batches, compiled."""
        return self._program.compiled(_fold, step)(*self._data, (start, stop), state, constants)


def _fold(
    program: Program,
    step: Callable[..., Any],
    context: Context,
    block: Block,
    index: Array,
    rows: Array,
    span: tuple[Array, Array],
    state: Any,
    constants: Any,
) -> Any:
    (start, stop), (_, group, size) = span, index.shape
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def over_group(number: Array, state: Any) -> Any:
        first = number * group
        taken = jnp.clip(rows[0] - (first + jnp.arange(group)[:, None]) * size, 1, size)
        fetched = block.gather(at(index, number), (jnp.arange(size) < taken) * (rows[1] / taken))

        def over_batch(place: Array, state: Any) -> Any:
            batch = jax.tree.map(lambda column: at(column, place), fetched)
            return step(partial(program.ask, queries.gradient, context, batch), state, *constants)

        return lax.fori_loop(
            jnp.maximum(start - first, 0), jnp.minimum(stop - first, group), over_batch, state
        )

    return lax.fori_loop(start // group, -(-stop // group), over_group, state)
