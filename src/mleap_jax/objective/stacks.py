"""Many objectives of one model, evaluated side by side in one compiled function."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Array, power_of_two
from ..data import Table, convert
from .blocks import Block
from .processes import Team
from .program import Context, Program
from .queries import Query

_CPU_NUMBERS = 2**18  # in one stack, derivatives included
_DEVICE_NUMBERS = 2**27


class Stack(NamedTuple):
    """Tiles of rows. Each belongs to one fit, so fits of any sizes share one shape."""

    tiles: Block  # arrays of (tile, row, …)
    owners: Array | None = None  # the fit of each tile; None for one tile to a fit
    shared: Any = None  # the columns, if all fits have the same rows and only the weights differ

    def ask(self, program: Program, query: Query, context: Context, *args: Array) -> Any:
        """The answer for each fit; `args` have a leading axis of fits."""

        def over_rows(tile: Block, *where: Array) -> Any:
            tile = tile if self.shared is None else tile._replace(columns=self.shared)
            return program.over_rows(query, context, tile, *where)

        if self.owners is None:
            totals = jax.vmap(over_rows)(self.tiles, *args)
        else:
            owners = self.owners
            parts = jax.vmap(over_rows)(self.tiles, *(arg[owners] for arg in args))
            add = partial(jax.ops.segment_sum, segment_ids=owners, num_segments=len(args[0]))
            totals = jax.tree.map(add, parts)
        return jax.vmap(partial(program.with_prior, query, context))(totals, *args)


class Plan:
    """How some fits are packed into stacks of one shape, `slots` fits to a stack."""

    slots: int
    members: list[Array]  # the fits in each stack; one that is in none must be fitted alone
    counts: Array  # each fit's total weight

    def stack(self, number: int) -> Stack:
        raise NotImplementedError

    def alone(self, fit: int) -> Table:
        raise NotImplementedError

    def _split_evenly(self, fits: int, room: float, team: Team) -> None:
        stacks = -(-fits // int(np.clip(room, 1, 2048 if team.on_cpu else fits)))
        self.slots = -(-fits // stacks)
        self.members = np.split(np.arange(fits), np.arange(self.slots, fits, self.slots))

    def _filled(self, number: int) -> Array:
        return np.resize(self.members[number], self.slots)


def _room(program: Program, team: Team) -> float:
    """The rows that one stack can hold."""
    numbers = _CPU_NUMBERS if team.on_cpu else _DEVICE_NUMBERS
    return numbers / (program.width + program.layout.size)


class EqualSets(Plan):
    """Data sets on the leading axis of each column."""

    def __init__(
        self, sets: Table, one: Table, weights: Array | None, program: Program, team: Team
    ):
        self._sets, self._one, self._weights, self._dtype = sets, one, weights, program.dtype
        rows = 1 if program.joint else one.rows
        self._split_evenly(sets.rows, _room(program, team) / rows, team)
        self.counts = np.full(sets.rows, float(one.rows)) if weights is None else weights.sum(1)

    def stack(self, number: int) -> Stack:
        fits = self._filled(number)
        columns = tuple(convert(c, self._dtype) for c in self._sets.take(fits).columns)
        if self._weights is None:
            return Stack(Block(columns))
        weights = self._weights[fits]
        real = np.where(weights > 0, np.arange(weights.shape[1]), weights.argmax(1)[:, None])
        return Stack(Block(tuple(c[np.arange(len(fits))[:, None], real] for c in columns), weights))

    def alone(self, fit: int) -> Table:
        columns = tuple(column[0] for column in self._sets.take(slice(fit, fit + 1)).columns)
        return self._one.holding(columns, None if self._weights is None else self._weights[fit])


class Groups(Plan):
    """Rows labelled by group. A group takes as many tiles as it needs, so little is padding."""

    def __init__(self, table: Table, group: Array, groups: int, program: Program, team: Team):
        self._table, self._dtype, self._joint = table, program.dtype, program.joint
        self._weights = np.ones(table.rows) if table.weights is None else table.weights
        counted = np.flatnonzero(self._weights)
        self._order = counted[np.argsort(group[counted], kind="stable")]
        self._sizes = np.bincount(group[counted], minlength=groups)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.counts = np.bincount(group, self._weights, groups)
        self._tile = min(power_of_two(np.median(self._sizes) / 4), 256)
        self._needs = -(-self._sizes // self._tile)
        self._tiles = int(np.clip(_room(program, team) / self._tile, 1, self._needs.sum()))
        self.slots = int(min(groups, max(1, 1.25 * self._tiles / np.median(self._needs).clip(1))))
        self.members = [] if program.joint else list(self._packed())

    def _packed(self) -> Iterator[Array]:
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
        owners, place = np.pad(owners, spare), np.pad(place, (spare, (0, 0)), constant_values=2**62)
        real = place < self._sizes[fits[owners], None]
        rows = self._order[self._starts[fits[owners], None] + place * real]
        columns = (convert(c, self._dtype) for c in self._table.take(rows.ravel()).columns)
        tiles = tuple(column.reshape(rows.shape + column.shape[1:]) for column in columns)
        return Stack(Block(tiles, self._weights[rows] * real), owners)

    def alone(self, fit: int) -> Table:
        rows = self._order[self._starts[fit] :][: self._sizes[fit]]
        if self._joint or not len(rows):
            return self._table.take(rows)
        # A few sizes only, so that little is compiled.
        size = max(power_of_two(len(rows)), 4 * self._tile)
        return self._table.holding(*self._table.take(rows).read(slice(None), size, self._dtype))


class Resamples(Plan):
    """Bootstrap replicates: the same rows, each time with other weights."""

    def __init__(
        self,
        table: Table,
        resident: Block | None,
        draw: Any,
        fits: int,
        program: Program,
        team: Team,
    ):
        self._table, self._resident, self._draw = table, resident, draw
        self._split_evenly(fits, _room(program, team) / table.rows, team)
        if resident is None or team.size > 1:
            self.members = []
        self.counts = np.full(fits, table.total_weight)

    def stack(self, number: int) -> Stack:
        assert self._resident is not None
        weights = np.array([self._draw(fit) for fit in self._filled(number)], float)
        return Stack(Block((), weights), shared=self._resident.columns)

    def alone(self, fit: int) -> Table:
        return self._table.holding(self._table.columns, self._draw(fit) * 1.0)
