"""The loss as SGD sees it: one shuffled batch of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, Indices, PyTree
from ..execution.blocks import Block
from ..memory import aligned_empty
from ..plan import Engine
from . import queries
from .core import Formulas, Objective, Operands
from .queries import ArrayEvaluation

# Takes a function that evaluates one batch, x and its own memory, and returns the last two.
Step = Callable[
    [Callable[[Array], ArrayEvaluation[jax.Array]], Array, PyTree], tuple[Array, PyTree]
]

# Batches are fetched in groups, since each fetch has a fixed cost. Before 0.12, JAX shares a large
# group among a CPU's cores. Since then it does best with a small one that is prefetched.
_GROUP_NUMBERS = 2**18
_PREFETCHED_NUMBERS = 2**15
_CAN_GAIN_BY_PREFETCHING = jax.__version_info__ >= (0, 12)
_PREFETCHED_WIDTHS = range(8, 129)  # a narrower row is one read, and a wider one is streamed
_CACHE_LINE = 64  # bytes


class Walk(NamedTuple):
    """Where SGD has got to."""

    x: Array
    memory: PyTree  # whatever else the step keeps
    ends: Array  # x at the end of each epoch


class Minibatches:
    """Shuffled rows on the device. Each batch's loss is an unbiased estimate of the whole.

    `orders` has the rows of each epoch in turn. There is `room` for more, to keep one shape.
    """

    def __init__(
        self, objective: Objective, size: int, room: int, block: Block, orders: Sequence[Indices]
    ) -> None:
        source = objective.rows
        most, rows = -(-block.rows // size), len(orders[0])
        team, width = source.team, source.table.width
        beyond_cache = team.on_cpu and team.size == 1 and block.rows * width > _GROUP_NUMBERS
        self._prefetch = _CAN_GAIN_BY_PREFETCHING and beyond_cache and width in _PREFETCHED_WIDTHS
        numbers = _PREFETCHED_NUMBERS if self._prefetch else _GROUP_NUMBERS
        groups = -(-most // max(numbers // (size * width), 1))
        shape = room, groups, -(-most // groups), size
        index = aligned_empty(shape, np.int32 if block.rows <= np.iinfo(np.int32).max else int)
        index.fill(0)
        for padded, order in zip(index.reshape(room, -1), orders):
            padded[:rows] = order
        self._objective, self._rows = objective, (rows, source.epoch_rows(objective.plan.streamed))
        in_place = team.on_cpu or team.devices
        self._data = objective.operands(block), index if in_place else jax.device_put(index)
        self.count = len(orders) * -(-rows // size)

    def fold(self, step: Step, start: int, stop: int, walk: Walk) -> Walk:
        """`step` for each of these batches, compiled."""
        objective, counts = self._objective, np.array([start, stop, *self._rows])
        static = objective.formulas, step, self._prefetch
        return objective.program.kernels.run(Engine.XLA, _fold, static, *self._data, counts, walk)


def minibatches(
    objective: Objective, shuffles: Sequence[np.random.Generator], size: int, room: int = 1
) -> Iterator[Minibatches]:
    """An epoch for each generator, up to `room`: all in one part, or else a part to a load."""
    rows, streamed = objective.rows, objective.plan.streamed
    part = partial(Minibatches, objective, size, room)
    if (whole := rows.to_shuffle(streamed)) is not None:
        yield part(whole, [rng.permutation(rows.epoch_rows(streamed)) for rng in shuffles])
        return
    (rng,) = shuffles
    for block, order in rows.shuffled_loads(rng, size):
        yield part(block, [order])


def _fold(
    formulas: Formulas,
    step: Step,
    prefetch: bool,
    operands: Operands,
    index: jax.Array,
    counts: jax.Array,
    walk: Walk,
) -> Walk:
    block = operands.data
    (start, stop, rows, all_rows), (_, groups, group, size) = counts, index.shape
    batches, index = -(-rows // size), index.reshape(-1, group, size)
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def group_of(batch: jax.Array) -> jax.Array:
        return batch // batches * groups + batch % batches // group

    def over_group(number: jax.Array, walk: Walk) -> Walk:
        epoch, first = lax.div(number, groups), lax.rem(number, groups) * group
        taken = jnp.clip(rows - (first + jnp.arange(group)[:, None]) * size, 1, size)
        wanted = _prefetched(block, at(index, number)) if prefetch else at(index, number)
        fetched = block.gather(wanted, (jnp.arange(size) < taken) * (all_rows / taken))

        def over_batch(place: jax.Array, state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            batch = jax.tree.map(lambda column: at(column, place), fetched)
            return step(
                partial(formulas.ask, operands._replace(data=batch), queries.gradient), *state
            )

        before = epoch * batches + first
        last = jnp.minimum(jnp.minimum(stop - before, batches - first), group)
        x, memory = lax.fori_loop(jnp.maximum(start - before, 0), last, over_batch, walk[:2])
        return Walk(x, memory, lax.dynamic_update_index_in_dim(walk.ends, x, epoch, 0))

    return lax.fori_loop(group_of(start), group_of(stop - 1) + 1, over_group, walk)


def _prefetched(block: Block, index: jax.Array) -> jax.Array:
    """`index` unchanged, once a number has been read from each cache line of those rows.

    In so tight a loop many reads wait for memory together; a gather's would wait in turn.
    """
    seen = jnp.zeros(index.shape, bool)
    for column in block.columns:
        cells = jnp.asarray(column).reshape(len(column), -1)
        for k in range(0, cells.shape[1], _CACHE_LINE // column.dtype.itemsize):
            seen ^= (
                cells.at[index, k].get(mode="promise_in_bounds", wrap_negative_indices=False) > 0
            )
    return jnp.maximum(index, -seen.any().astype(index.dtype))
