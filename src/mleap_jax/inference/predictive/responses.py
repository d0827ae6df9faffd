"""A response among the data, and `nll` as a function of it."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ...common import Floats, Indices, Mask, PyTree, listing, power_of_two
from ...data import Table, as_table, frame_columns
from ...datasets import Dataset, Part, Section, named
from ...execution.kernels import Kernels
from ...fitting.problem import Problem
from ...functions import Request
from ...linalg.pattern import ranks_within
from ...plan import Cost, Engine, engine_for
from ...sparse import Compressed
from ...tracing.cost import cost_of
from ...tracing.jaxprs import dependants_within, equations, variables
from ...tracing.sparse import reading
from ...tracing.traced import Traced
from ..derived import FLOAT

_TILE = 8  # responses at which a row is evaluated together, so that they share its predictors
_NUMBERS_AT_ONCE = 2**15  # in one array of a call, which then stays in cache
_FEWEST_TILES = 256  # in a call; fewer would save no time, and need a kernel of their own
_POINTS_A_ROW = 600  # at which `nll` is typically evaluated


class Place(NamedTuple):
    """Where a response is in a table."""

    column: int
    entry: int | None = None  # within a matrix

    def read(self, table: Table) -> Floats:
        values = np.array(table.columns[self.column][:], float)
        return values if self.entry is None else values[:, self.entry]

    def written(self, table: Table, y: Floats, dtype: Any = None) -> Table:
        """With these responses, in the column's own type unless another is given."""
        columns = list(table.columns)
        column = np.array(columns[self.column][:], dtype)
        column[... if self.entry is None else (..., self.entry)] = y
        columns[self.column] = column
        return table.holding(tuple(columns), table.weights)


def locate(dataset: Dataset, data: PyTree, response: Any) -> tuple[Section, Any, Place]:
    """The section that has `response`, its key within that, and its place."""
    sections = dataset.observed
    if isinstance(response, tuple) and len(response) == 2:
        sections = [section for section in sections if section.part == response[0]]
        response = response[1]
    found = {
        section.part: (section, place)
        for section in sections
        if (place := _place_in(section, data, response)) is not None
    }
    if len(found) > 1:
        raise ValueError(
            f"The parts {listing(list(map(repr, found)))} each have the response {response!r}. "
            f"Say which, as in {(next(iter(found)), response)!r}."
        )
    if not found:
        labels = [label for section in dataset.observed for label in section.given.labels]
        raise ValueError(
            "`response` must be a position in the data's tuple or the name of a numeric column, "
            f"and {response!r} is neither. The data are {listing(labels)}."
        )
    ((section, place),) = found.values()
    if section.joint:
        raise ValueError(
            "`predictive` needs independent rows, and a joint `nll` has one density for all of "
            "them. Write `nll` for one row, with anything earlier that it needs as columns."
        )
    if section.members is not None:
        raise ValueError(
            "With `groups`, `nll` is the density of a vector of responses, and `predictive` needs "
            "that of a scalar."
        )
    return section, response, place


def _place_in(section: Section, data: PyTree, response: Any) -> Place | None:
    table = section.given
    data = data if section.part is None else data[section.part]
    arguments = data if isinstance(data, tuple) else (data,)
    owners = table.structure.unflatten(range(len(table.columns)))
    if isinstance(response, str):
        places = [
            Place(k) for k, each in enumerate(table.labels) if each.endswith(f"[{response!r}]")
        ]
        places += [
            Place(k, h.index(response)) for k, h in enumerate(table.headings) if response in h
        ]
        names = [getattr(argument, "name", None) for argument in arguments]
        places += [Place(owners[k]) for k, name in enumerate(names) if name == response]
    elif isinstance(response, int | np.integer) and -len(owners) <= response < len(owners):
        places = list(map(Place, jax.tree.leaves(owners[operator.index(response)])))
    else:
        return None
    if not places:
        return None
    place = places[0]
    shape = table.shapes[place.column][1:]
    is_scalar = place.entry is not None or shape in ((), (1,))
    if len(set(places)) > 1 or not is_scalar or place.column in table.sparse:
        raise ValueError(
            f"The response {response!r} is a vector or several columns, and `predictive` sums or "
            "integrates over a scalar. Name one column, or give it a place of its own in the tuple."
        )
    return place._replace(entry=0) if shape == (1,) else place


def with_a_response(data: PyTree, response: Any, arguments: int) -> PyTree:
    """New rows may leave it out or give None, and then have NaN in its place."""
    if isinstance(response, str):
        columns = data if isinstance(data, Mapping) else frame_columns(data)
        if arguments > 1 or not columns or response in columns:
            return data
        return {**columns, response: np.full(as_table(data).rows, np.nan)}
    given = list(data) if isinstance(data, tuple) else [data]
    if len(given) == arguments - 1:
        given.insert(response % arguments, None)
    if len(given) != arguments:
        raise ValueError(f"`data` must have {arguments} parts, as the fit's did, not {len(given)}.")
    if given[response] is not None:
        return data
    others = tuple(each for each in given if each is not None)
    given[response] = np.full(as_table(others).rows, np.nan)
    return tuple(given)


@dataclass(frozen=True, eq=False)
class ResponseDensity:
    """exp(−nll) of each row of a section, as a function of its response."""

    nll: Traced
    section: Section
    place: Place
    kernels: Kernels

    @classmethod
    def of(cls, problem: Problem, part: Part, table: Table, place: Place) -> "ResponseDensity":
        """In float64, for a response of the type that it has in `table`."""
        section = Section(part, table, joint=False)
        program = problem.objective.program
        request = Request(program.layout.form, [section], FLOAT, FLOAT, program.layout.axes)
        return cls(problem.snapshot.functions(request).nlls[0], section, place, program.kernels)

    @property
    def name(self) -> str:
        return named("nll", self.section.part)

    @property
    def is_of_a_count(self) -> bool:
        """Whether the response has a factorial taken, as nearly every count's does."""
        jaxpr = self.nll.jaxpr
        response = jaxpr.invars[self.nll.parameters + self.place.column]
        reached = dependants_within(jaxpr, [response]) | {response}
        factorials = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "lgamma")
        return any(not reached.isdisjoint(variables(eqn.invars)) for eqn in factorials)

    def distinct(self, rows: slice | Indices) -> tuple[list[np.ndarray], Indices]:
        """The columns of those rows that differ in what `nll` reads, and each row's among them.

        All the rows should hold one response, so that it does not tell them apart.
        """
        table = self.section.table.take(rows)
        columns = self._typed(table)
        read = [columns[k].reshape(table.rows, -1) for k in self.nll.columns_read]
        keys = np.hstack([np.zeros((table.rows, 1)), *read])
        whole_rows = np.ascontiguousarray(keys).view(f"V{keys[0].nbytes}").ravel()
        _, first, inverse = np.unique(whole_rows, return_index=True, return_inverse=True)
        return [column[first] for column in columns], inverse

    def has_gaps(self, rows: Indices) -> Mask:
        """Whether each has NaN in a column that `nll` reads."""
        gaps = np.zeros(len(rows), bool)
        columns = self._typed(self.section.table.take(rows))
        for k in self.nll.columns_read:
            gaps |= np.isnan(columns[k]).any(axis=tuple(range(1, columns[k].ndim)))
        return gaps

    def at_own_responses(self, leaves: Sequence[Floats], rows: Indices) -> Floats:
        table = self.section.table.take(rows)
        return self.log(leaves, self._typed(table), np.arange(len(rows)), self.place.read(table))

    def is_possible(self, leaves: Sequence[Floats], rows: Indices, y: Floats) -> bool:
        """Whether any of these responses has a density in any of these rows."""
        columns = self._typed(self.section.table.take(rows))
        pairs = np.arange(len(rows)).repeat(len(y)), np.tile(y, len(rows))
        return bool(np.isfinite(self.log(leaves, columns, *pairs)).any())

    def _typed(self, table: Table) -> list[np.ndarray]:
        return [np.asarray(column, aval.dtype) for column, aval in zip(table.columns, self._avals)]

    def log(
        self, leaves: Sequence[Floats], columns: Sequence[np.ndarray], rows: Indices, y: Floats
    ) -> Floats:
        """At a response for each of these `rows`, which are in order. It is −∞ if not finite."""
        slots = ranks_within(rows) % _TILE
        tiles = np.cumsum(slots == 0) - 1
        owners = rows[slots == 0]
        stack = np.repeat(y[slots == 0, None], _TILE, axis=1)
        stack[tiles, slots] = y
        stack = stack.astype(self._avals[self.place.column].dtype)
        most = max(_NUMBERS_AT_ONCE // (_TILE * self._cost.depth), 1)
        step = power_of_two(most if len(owners) > most / 2 else min(_FEWEST_TILES, most))
        run = partial(self.kernels.run, self._engine, _on_tiles, (self.nll, self.place))
        values = np.empty((len(owners) + step, _TILE))
        for start in range(0, len(owners), step):
            some = np.arange(start, start + step).clip(max=len(owners) - 1)
            own = [column[owners[some]] for column in columns]
            values[start : start + step] = run(leaves, self._matrices, own, stack[some])
        found = -values[tiles, slots]
        return np.where(np.isfinite(found), found, -np.inf)

    @property
    def _avals(self) -> list[Any]:
        return self.nll.avals[self.nll.parameters :]

    @cached_property
    def _matrices(self) -> dict[str, Compressed]:
        return self.section.table.compressed

    @cached_property
    def _cost(self) -> Cost:
        return cost_of(self.nll.jaxpr, self.nll.parameters)

    @cached_property
    def _engine(self) -> Engine:
        table = self.section.table
        cost = self._cost._replace(width=self._cost.width // _TILE)
        return Engine.HOST if table.sparse else engine_for(cost, table.rows * _POINTS_A_ROW, 0, 1)


def _on_tiles(
    nll: Traced,
    place: Place,
    leaves: Sequence[jax.Array],
    matrices: Mapping[str, Compressed],
    columns: Sequence[jax.Array],
    stack: jax.Array,
) -> jax.Array:
    def at(row: Sequence[jax.Array], y: jax.Array) -> jax.Array:
        row = list(row)
        row[place.column] = y if place.entry is None else row[place.column].at[place.entry].set(y)
        return reading(nll, matrices)(*leaves, *row)

    return jax.vmap(jax.vmap(at, (None, 0)))(columns, stack)
