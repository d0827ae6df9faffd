"""The loss as SGD sees it: one shuffled batch of rows at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array
from .blocks import Block
from .program import Context, Program
from .queries import Query
from .rows import Rows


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
        self.count = -(-len(order) // size)
        padded = np.zeros(-(-block.rows // size) * size, np.int32 if block.rows < 2**31 else int)
        padded[: len(order)] = order
        self._program = program
        rows = np.array([len(order), source.epoch_rows])
        order = padded.reshape(-1, size)
        self._data = context, block, order if source.team.devices else jax.device_put(order), rows

    def fused(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """Compile `function(ask, *static, ...)`, where `ask` takes a batch's number first."""
        return partial(self._program.compiled(_with_batches, function, static), *self._data)


def _with_batches(
    program: Program,
    function: Any,
    static: Any,
    context: Context,
    block: Block,
    order: Array,
    rows: Array,
    *args: Any,
) -> Any:
    def ask(number: Array, query: Query, *where: Array) -> Any:
        size = order.shape[1]
        taken = jnp.minimum(size, rows[0] - number * size)
        scale = jnp.where(jnp.arange(size) < taken, rows[1] / taken, 0)
        index = jax.lax.dynamic_index_in_dim(
            order, number, keepdims=False, allow_negative_indices=False
        )
        return program.ask(query, context, block.gather(index, scale), *where)

    return function(ask, *static, *args)
