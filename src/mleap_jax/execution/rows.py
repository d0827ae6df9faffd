"""The rows in the forms that kernels take: chunks on the host, or on devices whole or in loads.

Each form is padded to one of a few sizes, so that another row count seldom needs another kernel.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, partial
from math import prod
from typing import Self

import jax
import numpy as np

from ..common import Array, Floats, Indices, T, bucket, power_of_two, with_present_settings
from ..data import Column, Table, check_range, convert, working_dtype
from ..memory import aligned_empty, empty_window, window
from ..sparse import Compressed
from .blocks import Block
from .processes import Device, Team

CPU_LOAD_BYTES = 2**23  # a load stays in the last cache while it is worked on
DEVICE_LOAD_BYTES = 2**27  # a transfer long enough to hide its latency
KEPT_COPY_BYTES = 2**29  # copies of the rows are kept from pass to pass up to this much
SLABS_PER_LOAD = 128  # SGD mixes this many stretches of a file
ROW_STEP = 16  # rows are padded to a multiple of this, since fewer would be no quicker
_FEWEST_LOADS = 8  # so that the padding of the last one is a small part of the whole
_MOST_THREADS = 16  # more would only wait for memory


_pool = cache(ThreadPoolExecutor)  # starting threads would cost as much as a short pass


def in_parallel(task: Callable[[int], T], count: int, team: Team) -> Iterator[T]:
    """`task` of 0, 1, … in order, on threads that share the caller's JAX settings."""
    pool = _pool(min(os.cpu_count() or 1, _MOST_THREADS) if team.on_cpu else 2 * team.size)
    return pool.map(with_present_settings(task), range(count))


def fetched(task: Callable[[int], T], count: int, team: Team) -> Iterator[T]:
    """The same for compiled kernels, whose results are brought to the host."""

    def on_host(number: int) -> T:
        return jax.tree.map(np.asarray, task(number))

    if team.size > 1:  # collectives must keep their order
        return map(on_host, range(count))
    return in_parallel(on_host, count, team)


class Rows:
    """Independent rows, which may be split, padded, sampled and shuffled."""

    indivisible = False

    def __init__(
        self, table: Table, team: Team, dtype: np.dtype, others: Sequence["Rows"] = ()
    ) -> None:
        """`others` that differ only in their weights, as folds do, share what is on the devices."""
        self.table = table
        self.team = team
        self.dtype = dtype
        shared = (each._placed for each in others if each.table.columns is table.columns)
        self._placed: list[Array] = next(shared, [])
        self.count = float(team.total(table.total_weight))
        self.length = int(team.total(table.rows))
        counted = table.rows if table.weights is None else int(np.count_nonzero(table.weights))
        self.counted = int(team.total(counted))  # those whose weight is not 0
        self._per_device = int(team.largest(-(-table.rows // team.local)))
        self._row_bytes = table.width * dtype.itemsize
        self.bytes_per_device = self._per_device * self._row_bytes
        self.on_disk = bool(team.largest(table.on_disk))
        self.on_device = bool(team.largest(table.on_device))
        # Padding takes a copy, which is too dear for these; and across processes SGD visits it.
        self._exact = self.on_device or self.bytes_per_device > KEPT_COPY_BYTES or team.distributed
        self._room = 0 if self.on_disk else KEPT_COPY_BYTES
        self._loads: dict[int, Block] = {}
        self._chunks: dict[tuple[int, int], Block] = {}
        self._leading: Rows | None = None  # which has all the columns but the last

    def with_column(self, column: np.ndarray) -> Self:
        """With one more. The copies that padding has made of the others are shared."""
        table = replace(self.table, columns=(*self.table.columns, column))
        wider = type(self)(table, self.team, self.dtype)
        wider._leading = self
        return wider

    @property
    def bytes_to_place(self) -> int:
        """What it would add to each device to hold all the rows."""
        if not self._as_they_are:
            return self.bytes_per_device
        left = [c for c in self.table.columns if not (self._placed or isinstance(c, jax.Array))]
        return sum(prod(column.shape) for column in left) * self.dtype.itemsize // self.team.size

    @cached_property
    def _as_they_are(self) -> bool:
        """Whether the columns go to the devices with no row added or changed."""
        padded = self.team.distributed or self.table.rows % self.team.size
        return self._exact and not (padded or self.on_disk)

    def chunks(self, most: int) -> Iterator[tuple[slice, Block]]:
        """This process's rows in equal blocks of about `most`, which are views where possible."""
        table = self.table
        size = self._chunk_size(most)
        for start in range(0, table.rows, size):
            rows = slice(start, min(start + size, table.rows))
            yield rows, self._chunk(rows, size)

    def summands(self, most: int) -> Iterator[Block]:
        """The blocks of `chunks`, for a sum. The last overlaps the one before, to spare a copy."""
        table = self.table
        size = self._chunk_size(most)
        may_overlap = table.weights is None and size < table.rows
        for start in range(0, table.rows, size):
            stop = min(start + size, table.rows)
            if may_overlap and stop - start < size:
                is_fresh = np.arange(stop - size, stop) >= start
                yield self._chunk(slice(stop - size, stop), size)._replace(weights=1.0 * is_fresh)
            else:
                yield self._chunk(slice(start, stop), size)

    def _chunk_size(self, most: int) -> int:
        size = bucket(self.table.rows, ROW_STEP)
        size = size if size <= 2 * most else most
        return min(size, self._load_size) if self.on_disk else size

    def column(self, number: int, rows: slice, size: int) -> np.ndarray:
        """One column of a chunk, by itself."""
        table = self.table
        column = table.columns[number]
        target = np.empty((size, *column.shape[1:]), working_dtype(column.dtype.kind, self.dtype))
        table.read_into(target, number, rows, np.flatnonzero(table.read_weights(rows, size) == 0))
        return target

    def _chunk(self, rows: slice, size: int) -> Block:
        if self._leading is not None:
            leading = self._leading._chunk(rows, size)
            last = self.column(len(leading.columns), rows, size)
            return leading._replace(columns=(*leading.columns, last))
        block = self._chunks.get((rows.start, size))
        if block is None:
            block = Block(*self.table.read(rows, size, self.dtype))
            if self._has_room(size * self._row_bytes):
                self._chunks[rows.start, size] = block = jax.device_get(block)
        return block

    def in_one_block(self) -> Block:
        """This process's rows on the host, padded so that its devices can have equal shares."""
        size = self._per_device if self._exact else bucket(self._per_device, ROW_STEP)
        return self._chunk(slice(0, self.table.rows), size * self.team.local)

    def resident_chunks(self, most: int) -> Iterator[tuple[slice, Block]]:
        """Like `chunks`, but each is cut from what one device holds, and stays there."""
        whole = self.resident
        length = whole.rows // self.team.size
        for number, device in enumerate(self.team.local_devices):
            own = held_by(device, whole)
            for start in range(0, length, most):
                first = number * length + start
                size = min(most, length - start)
                if first < self.table.rows:
                    yield slice(first, min(first + size, self.table.rows)), _cut(own, start, size)

    @cached_property
    def resident(self) -> Block:
        """All the rows, on the devices."""
        table = self.table
        team = self.team
        if not self._as_they_are:
            return team.keep(self.in_one_block())
        if not self._placed:
            self._placed += (team.keep(_to_place(column, self.dtype)) for column in table.columns)
        block = Block(tuple(self._placed), team.keep(table.weights))
        row = tuple(convert(column, self.dtype) for column in table.real_row)
        is_ready = all(a.dtype == b.dtype for a, b in zip(block.columns, row))
        if is_ready and (table.weights is None or table.weights.all()):
            return block
        return block._replace(stand_in=row)

    @cached_property
    def resident_matrices(self) -> dict[str, Compressed]:
        """Those that its sparse columns refer to, whole on every device."""
        return self.team.share(self.table.compressed)

    @cached_property
    def _load_size(self) -> int:
        budget = CPU_LOAD_BYTES if self.team.on_cpu else DEVICE_LOAD_BYTES
        wanted = min(max(budget / self._row_bytes, ROW_STEP), self._per_device / _FEWEST_LOADS)
        return power_of_two(wanted) * self.team.local

    @property
    def _load_count(self) -> int:
        return -(-self._per_device * self.team.local // self._load_size)

    def over_loads(self, kernel: Callable[[Block], T]) -> Iterator[T]:
        """`kernel` of each load, fetched to the host."""
        return fetched(lambda number: kernel(self.load(number)), self._load_count, self.team)

    def load(self, number: int) -> Block:
        if number in self._loads:
            return self._loads[number]
        table = self.table
        size = self._load_size
        rows = slice(min(number * size, table.rows), min((number + 1) * size, table.rows))
        if self.team.is_remote:
            return self.team.place(Block(*table.read(rows, size, self.dtype)))
        plain = table.weights is None and rows.stop - rows.start == size
        weights = self._unit_weights if plain else table.read_weights(rows, size)
        windows = []
        copied = weights.nbytes
        all_count = plain or weights.all()
        for k, column in enumerate(table.columns):
            dtype = working_dtype(column.dtype.kind, self.dtype)
            usable = column.dtype == dtype and all_count
            view = window(column, rows.start, size) if usable else None
            if not view:
                flat, target = empty_window((size, *column.shape[1:]), dtype)
                table.read_into(target, k, rows, np.flatnonzero(weights == 0))
                view = (flat, 0)
                copied = copied + flat.nbytes
            windows.append(view)
        flats, skews = zip(*windows)
        block = self.team.place(Block(flats, weights, np.array(skews)))
        if self._has_room(copied):
            self._loads[number] = block
        return block

    def _has_room(self, copied: int) -> bool:
        """Whether a copy of so many bytes may be kept. If so, the room is taken."""
        fits = copied <= self._room
        self._room -= copied * fits
        return fits

    @cached_property
    def _unit_weights(self) -> Floats:
        """One array for all the loads, or those that are kept would hold a number a row."""
        weights = aligned_empty((self._load_size,), np.float64)
        weights.fill(1)
        return weights

    def sample(self, size: int, rng: np.random.Generator, copy: bool = True) -> "Rows":
        """A random row from each of `size` stretches, weighted to stand for all the rows."""
        table = self.table
        if self.indivisible or not self.count:
            return self
        counted = None if table.weights is None else np.flatnonzero(table.weights)
        available = table.rows if counted is None else len(counted)
        edges = np.linspace(0, available, min(size, available) + 1).astype(int)
        index = rng.integers(edges[:-1], edges[1:])
        index = index if counted is None else counted[index]
        part = table.take(index) if copy else table.pick(index)
        weights = np.ones(len(index)) if part.weights is None else part.weights
        part = replace(part, weights=weights * (table.total_weight / np.abs(weights).sum()))
        sample = Rows(part, self.team, self.dtype)
        sample._load_size = self._load_size  # so that the same kernels serve
        if not copy:  # nor are its loads kept, since fresh memory costs more than filling it
            sample._room = 0
        return sample

    def epoch_rows(self, streamed: bool) -> int:
        """The rows that one epoch visits; across processes that includes the padding."""
        if not self.team.distributed:
            return self.length
        if not streamed:
            return self.resident.rows
        return self._load_count * self._load_size // self.team.local * self.team.size

    def to_shuffle(self, streamed: bool) -> Block | None:
        """All the rows in one block, if need be a copy, which SGD reads far faster than loads."""
        team = self.team
        if streamed:
            alone = team.on_cpu and team.size == 1 and not self.on_disk
            if not alone or self.bytes_per_device > KEPT_COPY_BYTES:
                return None
            if "resident" not in vars(self):
                self._loads, self._room = {}, KEPT_COPY_BYTES - self.bytes_per_device
        weighted = self.table.weights is not None or team.distributed
        return self.resident if weighted else self.resident._replace(weights=None)

    def shuffled_loads(
        self, rng: np.random.Generator, batch: int
    ) -> Iterator[tuple[Block, Indices]]:
        """One epoch of streamed rows: loads, each with the order in which to visit its rows."""
        if self.team.distributed:
            size = self._load_size
            loads = self._load_count
        else:  # whole batches, so that only the epoch's last is short
            size = batch * self.team.size * max(self._load_size // (batch * self.team.size), 1)
            loads = -(-self.table.rows // size)
        slab = max(size // SLABS_PER_LOAD, 1) if self.table.on_disk else 1
        # Processes draw unequal numbers of slabs, yet must agree on each order below.
        slabs = rng.spawn(1)[0].permutation(-(-self.table.rows // slab))
        left = np.empty(0, int)
        for _ in range(loads):
            wanted = -(-(size - len(left)) // slab) + 1
            index = (slabs[:wanted, None] * slab + np.arange(slab)).ravel()
            index = np.concatenate([left, index[index < self.table.rows]])
            index, left, slabs = index[:size], index[size:], slabs[wanted:]
            block = self.team.place(Block(*self.table.read(index, size, self.dtype)))
            yield block, rng.permutation(block.rows if self.team.distributed else len(index))


def held_by(device: Device, arrays: T) -> T:
    """Its own part of each that is spread over several devices."""

    def own(array: Array) -> Array:
        if not isinstance(array, jax.Array) or len(array.devices()) == 1:
            return array
        return next(shard.data for shard in array.addressable_shards if shard.device == device)

    return jax.tree.map(own, arrays)


@partial(jax.jit, static_argnums=2)
def _cut(block: Block, start: int, size: int) -> Block:
    cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
    columns, weights = jax.tree.map(cut, (block.columns, block.weights))
    return block._replace(columns=columns, weights=weights).ready


def _to_place(column: Column, dtype: np.dtype) -> Array:
    if not isinstance(column, jax.Array):
        return convert(column, dtype)
    check_range(column, working_dtype(column.dtype.kind, dtype))
    return column


class Indivisible(Rows):
    """The data of a joint model, which every kernel sees at once and as they are."""

    indivisible = True

    def chunks(self, most: int) -> Iterator[tuple[slice, Block]]:
        yield slice(None), self._block

    def summands(self, most: int) -> Iterator[Block]:
        yield self._block

    def resident_chunks(self, most: int) -> Iterator[tuple[slice, Block]]:
        yield slice(None), self.resident

    @cached_property
    def resident(self) -> Block:
        return self.team.keep(self._block)

    @cached_property
    def _block(self) -> Block:
        whole = (c if isinstance(c, jax.Array) else np.asarray(c) for c in self.table.columns)
        return Block(tuple(convert(column, self.dtype) for column in whole))
