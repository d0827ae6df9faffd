"""Where the rows live: resident on the devices, or streamed to them in loads."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

import jax
import numpy as np

from ..common import Array, full_precision, power_of_two
from ..data import Table, convert, working_dtype
from ..memory import aligned_empty, empty_window, window
from .blocks import Block
from .processes import Team

# The CPU streams large arrays: in place, and with a load on each core.
CPU_RESIDENT_BYTES = 2**25
CPU_LOAD_BYTES = 2**23
DEVICE_LOAD_BYTES = 2**27
KEPT_COPY_BYTES = 2**29  # copies of the rows are kept from pass to pass up to this much
SLABS_PER_LOAD = 128  # SGD mixes this many stretches of a file

T = TypeVar("T")

_pool = cache(ThreadPoolExecutor)  # starting threads would cost as much as a short pass


def in_parallel(
    task: Callable[[int], T], count: int, team: Team, independent: bool = False, warm: bool = False
) -> Iterator[T]:
    """`task` of 0, 1, … in order. Tasks that span devices stay in turn, for their collectives."""
    if (team.size > 1 and not independent) or count == 1:
        yield from map(task, range(count))
        return

    def guarded(number: int) -> T:
        with full_precision(), jax.default_device(team.first):
            return task(number)

    if not warm:
        yield task(0)  # compile once, before the threads race to
    pool = _pool(min(os.cpu_count() or 1, 16) if team.on_cpu else 2 * team.size)
    yield from pool.map(guarded, range(not warm, count))


class Rows:
    def __init__(self, table: Table, team: Team, dtype: Any, joint: bool) -> None:
        self.table, self.team, self.dtype, self.joint = table, team, dtype, joint
        self.count = float(team.total(table.total_weight))
        self.length = int(team.total(table.rows))
        per_device = int(team.largest(-(-table.rows // team.local)))
        self._row_bytes = table.width * dtype.itemsize
        self.resident: Block | None = None
        self.latest: dict[Any, Any] = {}  # of streamed rows, the last answer to each query
        if joint:
            whole = (c if isinstance(c, jax.Array) else np.asarray(c) for c in table.columns)
            self.resident = Block(team.place(tuple(convert(c, dtype) for c in whole)))
        elif not team.largest(self._must_stream(per_device)):
            self.resident = self._whole(per_device * team.local)
        else:
            budget = CPU_LOAD_BYTES if team.on_cpu else DEVICE_LOAD_BYTES
            size = power_of_two(min(max(budget / self._row_bytes, 16), per_device / 8))
            self._load_size, self.loads = size * team.local, -(-per_device // size)
            self._kept: dict[int, Block] = {}
            self._room = 0 if table.on_disk or not team.on_cpu else KEPT_COPY_BYTES

    def _must_stream(self, per_device: int) -> bool:
        if self.table.on_disk:
            return True
        if any(isinstance(column, jax.Array) for column in self.table.columns):
            return False
        if self.team.on_cpu:
            return per_device * self._row_bytes > CPU_RESIDENT_BYTES
        stats = self.team.first.memory_stats() or {}
        free = stats.get("bytes_limit", np.inf) - stats.get("bytes_in_use", 0)
        return bool(per_device * self._row_bytes > 0.6 * free)

    def _whole(self, size: int) -> Block:
        table = self.table
        if self.team.distributed or size > table.rows:
            return self.team.place(Block(*table.read(slice(None), size, self.dtype)))
        columns = tuple(convert(column, self.dtype) for column in table.columns)
        if table.weights is not None and not table.weights.all():
            counted = table.weights > 0
            index = np.where(counted, np.arange(size), np.argmax(counted))
            columns = tuple(column[index] for column in columns)
        if self.team.devices is None and size * self._row_bytes < 2**15 and self.team.on_cpu:
            return Block(columns, table.weights)  # passing so little costs less than placing it
        return self.team.place(Block(columns, table.weights))

    def map(self, kernel: Callable[[Block], T], warm: bool) -> Iterator[T]:
        """`kernel` of each load, fetched to the host."""

        def task(number: int) -> T:
            return jax.tree.map(np.asarray, kernel(self._load(number)))

        return in_parallel(task, self.loads, self.team, warm=warm)

    def _load(self, number: int) -> Block:
        if number in self._kept:
            return self._kept[number]
        table, size = self.table, self._load_size
        rows = slice(min(number * size, table.rows), min((number + 1) * size, table.rows))
        if self.team.size > 1 or not self.team.on_cpu:
            return self.team.place(Block(*table.read(rows, size, self.dtype)))
        plain = table.weights is None and rows.stop - rows.start == size
        weights = self._unit_weights if plain else table.read_weights(rows, size)
        windows, copied, all_count = [], weights.nbytes, plain or weights.all()
        for k, column in enumerate(table.columns):
            dtype = working_dtype(column.dtype.kind, self.dtype)
            usable = column.dtype == dtype and all_count
            if not (view := window(column, rows.start, size) if usable else None):
                flat, target = empty_window((size, *column.shape[1:]), dtype)
                table.read_into(target, k, rows, weights)
                view, copied = (flat, 0), copied + flat.nbytes
            windows.append(view)
        flats, skews = zip(*windows)
        block = self.team.place(Block(flats, weights, np.array(skews)))
        if copied <= self._room:
            self._room -= copied
            self._kept[number] = block
        return block

    @cached_property
    def _unit_weights(self) -> Array:
        """One array for all the loads, or those that are kept would hold a number a row."""
        weights = aligned_empty((self._load_size,), np.float64)
        weights.fill(1)
        return weights

    def sample(self, size: int, rng: np.random.Generator) -> "Rows":
        """A random row from each of `size` stretches, weighted to stand for all the rows."""
        table = self.table
        counted = None if table.weights is None else np.flatnonzero(table.weights)
        available = table.rows if counted is None else len(counted)
        edges = np.linspace(0, available, min(size, available) + 1).astype(int)
        index = rng.integers(edges[:-1], edges[1:])
        index = index if counted is None else counted[index]
        part = table.take(index)
        weights = np.ones(len(index)) if part.weights is None else part.weights
        part = replace(part, weights=weights * (table.total_weight / weights.sum()))
        return Rows(part, self.team, self.dtype, joint=False)

    @property
    def epoch_rows(self) -> int:
        """The rows that one epoch visits; across processes that includes the padding."""
        if not self.team.distributed:
            return self.length
        if self.resident is not None:
            return self.resident.rows
        return self.loads * self._load_size // self.team.local * self.team.size

    @cached_property
    def to_shuffle(self) -> Block | None:
        """All the rows in one block, if need be a copy, which SGD reads far faster than loads."""
        table, team = self.table, self.team
        size = table.rows * self._row_bytes
        copyable = team.on_cpu and team.size == 1 and not table.on_disk and size <= KEPT_COPY_BYTES
        if self.resident is not None or not copyable:
            return self.resident
        self._kept, self._room = {}, KEPT_COPY_BYTES - size
        columns, _ = table.read(slice(None), table.rows, self.dtype)
        return team.place(Block(columns, table.weights))

    def shuffled_loads(self, rng: np.random.Generator, batch: int) -> Iterator[tuple[Block, Array]]:
        """One epoch of streamed rows: loads, each with the order in which to visit its rows."""
        if self.team.distributed:
            size, loads = self._load_size, self.loads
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
