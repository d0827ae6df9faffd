"""Many objectives of one model, packed to be evaluated side by side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Array, Floats, Indices, bucket, power_of_two
from ..data import Table, convert
from ..execution.blocks import Block
from ..execution.rows import ROW_STEP
from ..memory import aligned_empty
from .core import Formulas, Objective, Operands
from .queries import Query

_CPU_NUMBERS = 2**17  # in one stack, derivatives included, so that it stays in cache
_DEVICE_NUMBERS = 2**27
_CPU_FITS = 2048  # in one stack, since all of them wait for the slowest
_TILES_A_GROUP = 4  # for the median group, so that about an eighth of the rows are padding
_LARGEST_TILE = 256  # rows; adding up tiles of this size already costs next to nothing
_SPARE_SLOTS = 1.25  # for stacks whose groups are smaller than the median


class Stack(NamedTuple):
    """Tiles of rows. Each belongs to one fit, so fits of any sizes share one shape."""

    tiles: Block  # arrays of (tile, row, …)
    owners: Array | None = None  # the fit of each tile; None for one tile to a fit
    shared: tuple[Array, ...] | None = None  # the columns, if fits differ only in their weights


def ask_stack(formulas: Formulas, query: Query, operands: Operands, *args: jax.Array) -> Any:
    """The answer for each fit in the stack `operands.data`; `args` have a leading axis of fits."""
    tiles, owners, shared = operands.data

    def over_rows(tile: Block, *where: jax.Array) -> Any:
        tile = tile if shared is None else tile._replace(columns=shared)
        return formulas.data.total(query, operands.context, tile, *where)

    if owners is None:
        totals = jax.vmap(over_rows)(tiles, *args)
    else:
        parts = jax.vmap(over_rows)(tiles, *(arg[owners] for arg in args))
        add = partial(jax.ops.segment_sum, segment_ids=owners, num_segments=len(args[0]))
        totals = jax.tree.map(add, parts)
    return jax.vmap(partial(formulas.with_penalties, operands, query))(totals, *args)


class Packing(ABC):
    """How some fits are packed into stacks of one shape, `slots` fits to a stack."""

    slots: int
    members: list[Indices]  # the fits in each stack; one that is in none must be fitted alone
    counts: Floats  # each fit's total weight
    rows: int  # of a typical fit

    @abstractmethod
    def stack(self, number: int) -> Stack: ...

    @abstractmethod
    def alone(self, fit: int) -> Table: ...

    def _split_evenly(self, fits: int, rows: int, objective: Objective) -> None:
        most = _CPU_FITS if objective.rows.team.on_cpu else fits
        stacks = -(-fits // int(np.clip(_room(objective) / rows, 1, most)))
        self.slots = bucket(-(-fits // stacks))
        self.members = np.split(np.arange(fits), np.arange(self.slots, fits, self.slots))

    def _filled(self, number: int) -> Indices:
        return np.resize(self.members[number], self.slots)


def _room(objective: Objective) -> float:
    """The rows that one stack can hold."""
    numbers = _CPU_NUMBERS if objective.rows.team.on_cpu else _DEVICE_NUMBERS
    return numbers / (objective.facts.likelihood.width + objective.size)


class EqualSets(Packing):
    """Data sets on the leading axis of each column. `objective` is that of the first."""

    def __init__(self, sets: Table, weights: Floats | None, objective: Objective) -> None:
        self._sets, self._one, self._weights = sets, objective.rows.table, weights
        self._dtype, self._joint = objective.program.dtype, objective.rows.indivisible
        self.rows = objective.facts.rows
        self._split_evenly(sets.rows, 1 if self._joint else bucket(self.rows), objective)
        self.counts = (
            np.full(sets.rows, float(self._one.rows)) if weights is None else weights.sum(1)
        )

    def stack(self, number: int) -> Stack:
        fits = self._filled(number)
        columns = tuple(convert(c, self._dtype) for c in self._sets.take(fits).columns)
        if self._joint:
            return Stack(Block(columns))
        weights = np.zeros((len(fits), bucket(self.rows)))
        weights[:, : self.rows] = 1 if self._weights is None else self._weights[fits]
        owners, uncounted = np.nonzero(weights == 0)
        real = weights.argmax(1)[owners]

        def padded(column: Array) -> np.ndarray:
            tiles = aligned_empty(weights.shape + column.shape[2:], column.dtype)
            tiles[:, : self.rows] = column
            tiles[owners, uncounted] = tiles[owners, real]
            return tiles

        return Stack(Block(tuple(map(padded, columns)), weights))

    def alone(self, fit: int) -> Table:
        columns = tuple(column[0] for column in self._sets.take(slice(fit, fit + 1)).columns)
        return self._one.holding(columns, None if self._weights is None else self._weights[fit])


class Groups(Packing):
    """Rows labelled by group. A group takes as many tiles as it needs, so little is padding."""

    def __init__(self, table: Table, group: Indices, groups: int, objective: Objective) -> None:
        self._table, self._dtype, self.rows = (
            table,
            objective.program.dtype,
            -(-table.rows // groups),
        )
        self._weights = np.ones(table.rows) if table.weights is None else table.weights
        counted = np.flatnonzero(self._weights)
        self._order = counted[np.argsort(group[counted], kind="stable")]
        self._sizes = np.bincount(group[counted], minlength=groups)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.counts = np.bincount(group, self._weights, groups).astype(float)
        self._tile = min(power_of_two(np.median(self._sizes) / _TILES_A_GROUP), _LARGEST_TILE)
        self._needs = -(-self._sizes // self._tile)
        self._tiles = bucket(np.clip(_room(objective) / self._tile, 1, self._needs.sum()))
        self.slots = bucket(
            np.clip(_SPARE_SLOTS * self._tiles / np.median(self._needs).clip(1), 1, groups)
        )
        self.members = [] if objective.rows.indivisible else list(self._packed())

    def _packed(self) -> Iterator[Indices]:
        members: list[int] = []
        used = 0
        for fit, need in enumerate(self._needs):
            if not 0 < need <= self._tiles:
                continue
            if used + need > self._tiles or len(members) == self.slots:
                yield np.array(members)
                members, used = [], 0
            members.append(fit)
            used += need
        if members:
            yield np.array(members)

    def stack(self, number: int) -> Stack:
        fits = self.members[number]
        needs = self._needs[fits]
        owners = np.repeat(np.arange(len(fits)), needs)
        ranks = np.arange(len(owners)) - np.repeat(np.cumsum(needs) - needs, needs)
        place = ranks[:, None] * self._tile + np.arange(self._tile)
        spare = (0, self._tiles - len(owners))
        owners, place = (
            np.pad(owners, spare),
            np.pad(place, (spare, (0, 0)), constant_values=self._table.rows),
        )
        real = place < self._sizes[fits[owners], None]
        rows = self._order[self._starts[fits[owners], None] + place * real]
        columns = (convert(c, self._dtype) for c in self._table.take(rows.ravel()).columns)
        tiles = tuple(column.reshape(rows.shape + column.shape[1:]) for column in columns)
        return Stack(Block(tiles, self._weights[rows] * real), owners)

    def alone(self, fit: int) -> Table:
        return self._table.take(self._order[self._starts[fit] :][: self._sizes[fit]])


class Resamples(Packing):
    """Bootstrap replicates: the rows of `objective`, each time with the weights from `draw`."""

    def __init__(self, draw: Callable[[int], np.ndarray], fits: int, objective: Objective) -> None:
        self._table, self._draw, self.rows = objective.rows.table, draw, objective.rows.length
        self._size = bucket(self.rows, ROW_STEP)
        self._split_evenly(fits, self._size, objective)
        self.counts = np.full(fits, self._table.total_weight)
        self._dtype = objective.program.dtype

    @cached_property
    def _columns(self) -> tuple[Array, ...]:
        return self._table.read(slice(None), self._size, self._dtype)[0]

    def stack(self, number: int) -> Stack:
        weights = np.zeros((self.slots, self._size))
        weights[:, : self.rows] = [self._draw(fit) for fit in self._filled(number).tolist()]
        return Stack(Block((), weights), shared=self._columns)

    def alone(self, fit: int) -> Table:
        return self._table.holding(self._table.columns, self._draw(fit) * 1.0)
