"""Many objectives of one model, packed to be evaluated side by side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Array, Floats, Indices, bucket, power_of_two
from ..data import Table, convert
from ..datasets import Dataset, Section
from ..execution.blocks import Block
from ..execution.rows import ROW_STEP
from ..memory import aligned_empty
from ..plan import CPU_TAPE, DEVICE_TAPE, rows_within_memory
from .core import Formulas, Objective, Operands
from .likelihood import Likelihood
from .queries import Query, add

_CPU_NUMBERS = 2**17  # in one stack, derivatives included, so that it stays in cache
_DEVICE_NUMBERS = 2**27
# In one stack, since all of them wait for the slowest. The second is enough to fill a large GPU.
_CPU_FITS, _DEVICE_FITS = 2**11, 2**15
_MATRICES_A_FIT = 16  # of the Hessian's size, in Newton's step and the check of its answer
_TILES_A_GROUP = 4  # for the median group, so that about an eighth of the rows are padding
_LARGEST_TILE = 256  # rows; adding up tiles of this size already costs next to nothing
_SPARE_SLOTS = 1.25  # for stacks whose groups are smaller than the median


class Tiles(NamedTuple):
    """Rows of one section. Each tile belongs to one fit, so fits of any sizes share one shape."""

    tiles: Block  # arrays of (tile, row, …)
    owners: Array | None = None  # the fit of each tile; None for one tile to a fit
    shared: Block | None = None  # the rows, if fits differ in their weights at most


Stack = tuple[Tiles, ...]  # for each section

_NO_TILES = Tiles(Block(()))  # for a section with no data


def ask_stack(formulas: Formulas, query: Query, operands: Operands, *args: jax.Array) -> Any:
    """The answer for each fit in the stack `operands.data`; `args` have a leading axis of fits."""

    def over_section(formula: Likelihood, section: Tiles) -> Any:
        tiles, owners, shared = section

        def over_rows(tile: Block, *where: jax.Array) -> Any:
            if shared is not None:
                tile = shared if tile.weights is None else shared._replace(weights=tile.weights)
            return formula.total(query, operands.context, tile, *where)

        if owners is None:
            return jax.vmap(over_rows)(tiles, *args)
        parts = jax.vmap(over_rows)(tiles, *(arg[owners] for arg in args))
        return jax.tree.map(lambda part: jax.ops.segment_sum(part, owners, len(args[0])), parts)

    totals = reduce(add, map(over_section, formulas.data, operands.data))
    return jax.vmap(partial(formulas.with_penalties, operands, query))(totals, *args)


class Packing(ABC):
    """How some fits are packed into stacks of one shape, `slots` fits to a stack."""

    slots: int
    members: list[Indices]  # the fits in each stack; one that is in none must be fitted alone
    counts: Floats  # each fit's total weight
    rows: int  # of a typical fit

    @property
    def shared(self) -> Sequence[Block | None]:
        """By section, any rows that every stack has."""
        return ()

    @abstractmethod
    def stack(self, number: int) -> Stack: ...

    @abstractmethod
    def alone(self, fit: int) -> Dataset: ...

    def _split_evenly(self, fits: int, rows: int, objective: Objective) -> None:
        stacks = -(-fits // int(np.clip(_room(objective) / rows, 1, _most_fits(objective))))
        self.slots = bucket(-(-fits // stacks))
        self.members = np.split(np.arange(fits), np.arange(self.slots, fits, self.slots))

    def _filled(self, number: int) -> Indices:
        return np.resize(self.members[number], self.slots)


def _room(objective: Objective) -> float:
    """The rows that one stack can hold."""
    cost = objective.facts.likelihood
    on_cpu = objective.team.on_cpu
    rows = (_CPU_NUMBERS if on_cpu else _DEVICE_NUMBERS) / (cost.width + objective.size)
    return min(rows, rows_within_memory(cost, objective.size, on_cpu))


def _most_fits(objective: Objective) -> int:
    fits, numbers = (_CPU_FITS, CPU_TAPE) if objective.team.on_cpu else (_DEVICE_FITS, DEVICE_TAPE)
    return int(np.clip(numbers / (_MATRICES_A_FIT * max(objective.size, 1) ** 2), 1, fits))


class EqualSets(Packing):
    """Data sets on the leading axis of each column. `objective` is that of the first."""

    def __init__(
        self, sets: Sequence[Table], weights: Sequence[Floats | None], objective: Objective
    ) -> None:
        self._sets = sets
        self._weights = weights
        self._dtype = objective.program.dtype
        self._first = [term.section for term in objective.data]
        self.rows = objective.facts.rows
        fits = max(table.rows for table in sets)
        self._split_evenly(fits, bucket(self.rows), objective)
        self.counts = np.zeros(fits)
        for term, each in zip(objective.data, weights):
            self.counts += term.count if each is None else np.abs(each).sum(1)

    def stack(self, number: int) -> Stack:
        tiles = partial(self._tiles, self._filled(number))
        return tuple(map(tiles, self._first, self._sets, self._weights))

    def _tiles(self, fits: Indices, first: Section, sets: Table, given: Floats | None) -> Tiles:
        columns = tuple(convert(c, self._dtype) for c in sets.take(fits).columns)
        if first.joint:
            return Tiles(Block(columns))
        rows = first.table.rows
        weights = np.zeros((len(fits), bucket(rows)))
        weights[:, :rows] = 1 if given is None else given[fits]
        owners, uncounted = np.nonzero(weights == 0)
        real = np.abs(weights).argmax(1)[owners]

        def padded(column: Array) -> np.ndarray:
            tiles = aligned_empty(weights.shape + column.shape[2:], column.dtype)
            tiles[:, :rows] = column
            tiles[owners, uncounted] = tiles[owners, real]
            return tiles

        return Tiles(Block(tuple(map(padded, columns)), weights))

    def alone(self, fit: int) -> Dataset:
        def one(first: Section, sets: Table, weights: Floats | None) -> Section:
            columns = tuple(column[0] for column in sets.take(slice(fit, fit + 1)).columns)
            table = first.table.holding(columns, None if weights is None else weights[fit])
            return replace(first, table=table)

        return Dataset(tuple(map(one, self._first, self._sets, self._weights)))


class _Labelled:
    """The rows of one section, each labelled by its fit."""

    def __init__(self, section: Section, owner: Indices, fits: int, room: float) -> None:
        self.section = section
        self._weights = section.weights
        counted = np.flatnonzero(self._weights)
        self._order = counted[np.argsort(owner[counted], kind="stable")]
        self._sizes = np.bincount(owner[counted], minlength=fits)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.counts = np.bincount(owner, np.abs(self._weights), fits) * float(section.rows_a_unit)
        self._tile = min(power_of_two(np.median(self._sizes) / _TILES_A_GROUP), _LARGEST_TILE)
        self.needs = -(-self._sizes // self._tile)
        self.room = bucket(np.clip(room / self._tile, 1, self.needs.sum()))  # in tiles
        self.has_a_tile_each = bool((self.needs == 1).all())

    def tiles(self, fits: Indices, dtype: np.dtype) -> Tiles:
        needs = self.needs[fits]
        table = self.section.table
        owners = np.repeat(np.arange(len(fits)), needs)
        ranks = np.arange(len(owners)) - np.repeat(np.cumsum(needs) - needs, needs)
        place = ranks[:, None] * self._tile + np.arange(self._tile)
        spare = (0, self.room - len(owners))
        owners = np.pad(owners, spare)
        place = np.pad(place, (spare, (0, 0)), constant_values=table.rows)
        real = place < self._sizes[fits[owners], None]
        rows = self._order.take(self._starts[fits[owners], None] + place * real, mode="clip")
        columns = (convert(c, dtype) for c in table.take(rows.ravel()).columns)
        tiles = tuple(column.reshape(rows.shape + column.shape[1:]) for column in columns)
        return Tiles(
            Block(tiles, self._weights[rows] * real), None if self.has_a_tile_each else owners
        )

    def rows_of(self, fit: int) -> Indices:
        return self._order[self._starts[fit] :][: self._sizes[fit]]


class RaggedSets(Packing):
    """Rows labelled by their fit. A fit takes as many tiles as it needs, so little is padding."""

    def __init__(
        self, dataset: Dataset, owners: Sequence[Indices], fits: int, objective: Objective
    ) -> None:
        self._dataset = dataset
        self._dtype = objective.program.dtype
        total = sum(map(len, owners))
        self.rows = -(-total // fits)
        room = min(_room(objective), _SPARE_SLOTS * _most_fits(objective) * self.rows)
        self._labelled = [
            _Labelled(section, owner, fits, room * len(owner) / total)
            for section, owner in zip(dataset.observed, owners)
        ]
        self.counts = np.sum([each.counts for each in self._labelled], axis=0)
        typical = min(each.room / np.median(each.needs).clip(1) for each in self._labelled)
        self.slots = bucket(np.clip(_SPARE_SLOTS * typical, 1, min(fits, _most_fits(objective))))
        for each in self._labelled:
            each.room = self.slots if each.has_a_tile_each else each.room
        self.members = [] if dataset.is_joint else list(self._packed())

    def _packed(self) -> Iterator[Indices]:
        needs = np.column_stack([each.needs for each in self._labelled])
        room = np.array([each.room for each in self._labelled])
        fits = np.flatnonzero(needs.any(axis=1) & (needs <= room).all(axis=1))
        while len(fits):
            count = (needs[fits[: self.slots]].cumsum(axis=0) <= room).all(axis=1).sum()
            yield fits[:count]
            fits = fits[count:]

    def stack(self, number: int) -> Stack:
        tiles = (each.tiles(self.members[number], self._dtype) for each in self._labelled)
        return tuple(next(tiles) if s.has_data else _NO_TILES for s in self._dataset.sections)

    def alone(self, fit: int) -> Dataset:
        return self._dataset.map(Section.take, [each.rows_of(fit) for each in self._labelled])


class Resamples(Packing):
    """Bootstrap replicates: the units of `objective`, each time with the weights from `draw`."""

    def __init__(self, draw: Callable[[int], np.ndarray], fits: int, objective: Objective) -> None:
        self._dataset = Dataset(tuple(term.section for term in objective.data))
        self._draw = draw
        self.rows = objective.facts.rows
        self._dtype = objective.program.dtype
        self._split_evenly(fits, bucket(self.rows, ROW_STEP), objective)
        self.counts = np.full(fits, objective.count)

    @cached_property
    def shared(self) -> Sequence[Block | None]:
        def block(table: Table) -> Block:
            return Block(*table.read(slice(None), bucket(table.rows, ROW_STEP), self._dtype))

        return [block(s.table) if s.has_data else None for s in self._dataset.sections]

    def stack(self, number: int) -> Stack:
        draws = np.array([self._draw(fit) for fit in self._filled(number).tolist()], float)
        parts = iter(self._dataset.split(draws.T))

        def tiles(block: Block) -> Tiles:
            weights = next(parts).T
            padding = (0, 0), (0, block.rows - weights.shape[1])
            return Tiles(Block((), np.pad(weights, padding)), shared=block)

        return tuple(_NO_TILES if block is None else tiles(block) for block in self.shared)

    def alone(self, fit: int) -> Dataset:
        return self._dataset.map(Section.with_weights, self._dataset.split(self._draw(fit) * 1.0))
