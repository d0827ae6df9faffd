"""The loss as SGD sees it: one shuffled batch of rows at a time."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..common import Array, Indices, PyTree, Shape
from ..data import convert
from ..execution import xla
from ..execution.blocks import Block
from ..memory import aligned_empty
from ..parameters import joined
from ..plan import Engine
from . import queries
from .core import Formulas, Objective, Operands
from .likelihood import Likelihood
from .queries import Evaluate
from .terms import DataTerm

# Batches are fetched in groups, since each fetch has a fixed cost. Before 0.12, JAX shares a large
# group among a CPU's cores. Since then it does best with a small one that is prefetched.
_GROUP_NUMBERS = 2**18
# An accelerator runs a whole group between two returns to the host.
_DEVICE_GROUP_NUMBERS, _DEVICE_GROUP_STEPS = 2**25, 256
_PREFETCHED_NUMBERS = 2**15
_CAN_GAIN_BY_PREFETCHING = jax.__version_info__ >= (0, 12)
_PREFETCHED_WIDTHS = range(8, 129)  # a narrower row is one read, and a wider one is streamed
_CACHE_LINE = 64  # bytes
_LOAD_NUMBERS = 2**22  # gathered at once from several sections that are streamed
_KEYS_TRIED = 16  # enough to tell one rate of dropout from another


class Step(Hashable, Protocol):
    """An optimiser. Equal ones share compiled code."""

    def working_form(self, x: Array, /) -> PyTree:
        """x as its steps take it. A network's are twice as fast leaf by leaf as on one vector."""

    def __call__(self, evaluate: Evaluate, x: Any, memory: Any, /) -> tuple[PyTree, PyTree]:
        """The next x and memory, given a function that evaluates one batch."""

    def estimate(self, x: Array, memory: Any, /) -> Array:
        """The parameters that it would return if it stopped here."""


class Trajectory(NamedTuple):
    """Where SGD has got to."""

    x: Array
    memory: PyTree  # whatever else the step keeps
    ends: Array  # the estimate at the end of each epoch


class Shuffle(NamedTuple):
    """What SGD is to visit of one section."""

    block: Block
    orders: Sequence[Indices]  # the rows of each epoch in turn; none if there are no data
    size: int  # rows in a batch


class Minibatches:
    """Shuffled rows on the device. Each batch's loss is an unbiased estimate of the whole.

    Every section has as many batches. There is `room` for more epochs, to keep one shape.
    """

    def __init__(
        self,
        objective: Objective,
        room: int,
        generators: Sequence[np.random.Generator],
        shuffles: Sequence[Shuffle],
    ) -> None:
        team = objective.team
        pairs = list(zip(objective.data, shuffles))
        visited = [(term, each) for term, each in pairs if each.orders]
        block, orders, size = visited[0][1]
        self._batches = -(-len(orders[0]) // size)
        width = max(term.rows.table.width for term, _ in visited)
        beyond_cache = team.on_cpu and team.size == 1 and block.rows * width > _GROUP_NUMBERS
        prefetch = _CAN_GAIN_BY_PREFETCHING and beyond_cache and width in _PREFETCHED_WIDTHS
        a_batch = sum(each.size * term.rows.table.width for term, each in visited)
        if team.on_cpu:  # where steps that are not wanted cost nothing, and near sizes share code
            most = max(-(-block.rows // size), self._batches)
            longest = (_PREFETCHED_NUMBERS if prefetch else _GROUP_NUMBERS) // a_batch
        else:
            most = self._batches
            longest = min(_DEVICE_GROUP_NUMBERS // a_batch, _DEVICE_GROUP_STEPS)
        groups = -(-most // max(longest, 1))
        self._groups = groups
        self._group = -(-most // groups)
        shape = room, groups, self._group
        indices = [_padded(each, shape) if each.orders else None for each in shuffles]
        seeds = None
        if objective.keyed:  # spawned, so that the shuffles are those of a model with no keys
            seeds = np.resize([rng.spawn(1)[0].integers(2**63) for rng in generators], room)
        in_place = team.on_cpu or team.size > 1
        operands = objective.operands(each.block for each in shuffles)
        self._objective = objective
        self._how = _Looping(prefetch, counted=not team.on_cpu)
        self._data = operands, indices if in_place else jax.device_put(indices), seeds
        self._lengths = [
            (np.int64(len(each.orders and each.orders[0])), np.int64(_epoch_rows(term)))
            for term, each in pairs
        ]
        self.count = len(orders) * self._batches

    def reach(self, start: int, steps: int) -> int:
        """Where a `fold` from `start` is to stop, if about so many steps are wanted."""
        return min(start + (self._group if self._how.counted else steps), self.count)

    def fold(self, step: Step, start: int, stop: int, walk: Trajectory) -> Trajectory:
        """`step` for each of these batches, compiled."""
        objective = self._objective
        groups = (self._group_of(start), self._group_of(stop - 1) + 1)
        span = _Span(*np.array([start, stop, self._batches, *groups], np.int64))
        static = _formulas(objective), step, self._how
        options = xla.QUICK_TO_COMPILE if objective.team.on_cpu else ()
        return objective.program.kernels.run(
            Engine.XLA, _fold, static, *self._data, self._lengths, span, walk, options=options
        )

    def _group_of(self, batch: int) -> int:
        epoch, within = divmod(batch, self._batches)
        return epoch * self._groups + within // self._group


class _Span(NamedTuple):
    """The batches of one fold. Each sum that is done here is a kernel less for XLA to compile."""

    start: Array
    stop: Array
    per_epoch: Array
    first_group: Array
    end_group: Array


class _Looping(NamedTuple):
    prefetch: bool
    # One group a call, with every turn taken. A GPU would otherwise ask the host at each of them.
    counted: bool


def _formulas(objective: Objective) -> Formulas:
    plain = objective.formulas
    if not objective.keyed:
        return plain
    pairs = zip(objective.keyed, plain.data)
    return plain._replace(
        data=tuple(k.with_strong_zeros if f.strong_zeros else k for k, f in pairs)
    )


def keyed_losses(objective: Objective, x: Any) -> list[float]:
    """The `nll` of one row of each section under some fixed keys, if the model takes keys."""

    def losses(formula: Likelihood, term: DataTerm) -> jax.Array:
        row = tuple(convert(column, term.rows.dtype) for column in term.rows.table.real_row)
        keys = jax.random.split(jax.random.key(0), _KEYS_TRIED)
        return jax.vmap(lambda k: formula.loss(term.context, _with_keys(Block(row), k), x)[0])(keys)

    return [float(losses(*pair).sum()) for pair in zip(objective.keyed, objective.data)]


def _with_keys(block: Block, key: jax.Array) -> Block:
    """With the data of a key for each row as its last column; or of one, if it has no rows."""
    keys = jax.random.split(key, block.rows) if block.columns else key
    return block._replace(columns=(*block.columns, jax.random.key_data(keys)))


def _padded(shuffle: Shuffle, shape: Shape) -> Indices:
    narrow = shuffle.block.rows <= np.iinfo(np.int32).max
    index = aligned_empty((*shape, shuffle.size), np.int32 if narrow else int)
    index.fill(0)
    for padded, order in zip(index.reshape(len(index), -1), shuffle.orders):
        padded[: len(order)] = order
    return index


def _epoch_rows(term: DataTerm) -> int:
    return term.rows.epoch_rows(term.plan.streamed) if term.section.has_data else 0


def epoch_rows(objective: Objective) -> int:
    return sum(map(_epoch_rows, objective.data))


def minibatches(
    objective: Objective, shuffles: Sequence[np.random.Generator], size: int, room: int = 1
) -> Iterator[Minibatches]:
    """An epoch for each generator, up to `room`: all in one part, or else a part to a load."""
    part = partial(Minibatches, objective, room, shuffles)
    if len(objective.data) > 1:
        yield from map(part, _stratified(objective, shuffles, size))
        return
    (term,) = objective.data
    whole = term.rows.to_shuffle(term.plan.streamed)
    if whole is not None:
        yield part([Shuffle(whole, [rng.permutation(_epoch_rows(term)) for rng in shuffles], size)])
        return
    (rng,) = shuffles
    for block, order in term.rows.shuffled_loads(rng, size):
        yield part([Shuffle(block, [order], size)])


def _stratified(
    objective: Objective, shuffles: Sequence[np.random.Generator], size: int
) -> Iterator[list[Shuffle]]:
    """Each batch takes its share of every section, and a short one is gone through many times."""
    terms = objective.data
    lengths = [term.rows.length for term in terms]
    sizes = list(map(min, objective.shares(size), lengths))
    batches = max(-(-length // each) for length, each in zip(lengths, sizes))
    a_batch = sum(each * term.rows.table.width for term, each in zip(terms, sizes))
    loads = -(-batches * a_batch // _LOAD_NUMBERS) if objective.plan.streamed else 1
    a_load = -(-batches // loads)
    orders = [
        [np.resize(rng.permutation(length), (loads, a_load * each)) for rng in shuffles]
        for length, each in zip(lengths, sizes)
    ]

    def shuffled(load: int, term: DataTerm, orders: list[Indices], size: int) -> Shuffle:
        rows = term.rows
        wanted = [order[load] for order in orders if term.section.has_data]
        if objective.plan.streamed and wanted:
            count = len(wanted[0]) + -len(wanted[0]) % rows.team.size
            block = rows.team.place(Block(*rows.table.read(wanted[0], count, rows.dtype)))
            return Shuffle(block, [np.arange(len(wanted[0]))], size)
        return Shuffle(rows.resident, wanted, size)

    for load in range(loads):
        yield list(map(partial(shuffled, load), terms, orders, sizes))


def _fold(
    formulas: Formulas,
    step: Step,
    how: _Looping,
    operands: Operands,
    indices: Sequence[jax.Array | None],
    seeds: jax.Array | None,
    lengths: Sequence[tuple[jax.Array, jax.Array]],
    span: _Span,
    walk: Trajectory,
) -> Trajectory:
    _, groups, group, _ = jax.tree.leaves(indices)[0].shape
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def over_group(number: Array, walk: Trajectory) -> Trajectory:
        epoch = lax.div(number, groups)
        first = lax.rem(number, groups) * group

        def fetch(block: Block, index: jax.Array | None, length: tuple[jax.Array, ...]) -> Block:
            if index is None:
                return block
            rows, all_rows = length
            size = index.shape[-1]
            taken = jnp.clip(rows - (first + jnp.arange(group)[:, None]) * size, 1, size)
            wanted = at(index.reshape(-1, group, size), number)
            wanted = _prefetched(block, wanted) if how.prefetch else wanted
            return block.gather(wanted, (jnp.arange(size) < taken) * (all_rows / taken))

        fetched = tuple(map(fetch, operands.data, indices, lengths))

        def over_batch(place: jax.Array, state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            batch = jax.tree.map(lambda column: at(column, place), fetched)
            if seeds is not None:
                key = jax.random.fold_in(jax.random.key(seeds[epoch]), first + place)
                batch = tuple(map(_with_keys, batch, jax.random.split(key, len(batch))))
            evaluate = partial(formulas.ask, operands._replace(data=batch), queries.gradient)
            return step(evaluate, *state)

        def if_wanted(place: jax.Array, state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            return jax.tree.map(partial(jnp.where, place < last), over_batch(place, state), state)

        before = epoch * span.per_epoch + first
        last = jnp.minimum(jnp.minimum(span.stop - before, span.per_epoch - first), group)
        state = step.working_form(walk.x), walk.memory
        if how.counted:
            x, memory = lax.fori_loop(0, group, if_wanted, state)
        else:
            x, memory = lax.fori_loop(jnp.maximum(span.start - before, 0), last, over_batch, state)
        x = joined(jax.tree.leaves(x))
        ends = lax.dynamic_update_index_in_dim(walk.ends, step.estimate(x, memory), epoch, 0)
        return Trajectory(x, memory, ends)

    if how.counted:
        return over_group(span.first_group, walk)
    return lax.fori_loop(span.first_group, span.end_group, over_group, walk)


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
