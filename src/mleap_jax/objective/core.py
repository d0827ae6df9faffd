"""The objective that solvers and the verdict see."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from ..common import Array, PyTree, power_of_two
from ..constraints import Exit
from ..data import Table
from ..model import Model
from ..names import Names, as_tuple
from ..parameters import Layout, flatten
from . import queries
from .blocks import Block
from .kinks import find_kinks
from .minibatches import Minibatches
from .processes import Team
from .program import Context, Program
from .queries import Evaluation, Query
from .rows import Rows

DENSE_LIMIT = 2000  # the most parameters for which a Hessian is formed unasked
_WHOLE_HESSIAN = 128  # up to here, a submatrix is cut from the whole Hessian


def program_for(
    model: Model, init: PyTree, table: Table, fixed: Names | None, dtype: Any, team: Team
) -> tuple[Program, Context, Array, Array]:
    """The model's program for these shapes, traced at most once, and the start, free and flat."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be an ml.Model, such as ml.Model(nll), not {model!r}.")
    theta, structure, shapes = flatten(init)
    columns = tuple(
        (c.shape[0 if model.joint else 1 :], c.dtype.kind.replace("u", "i")) for c in table.columns
    )
    fixed = as_tuple(fixed, "fixed")
    key = (structure, shapes, fixed, table.structure, columns, dtype, team.size, team.on_cpu)
    if key not in model._programs:
        layout = Layout(structure, shapes, model.constraints, fixed)
        layout.unconstrain(theta)  # a bad start is the plainer error, so it comes first
        model._programs[key] = Program(model, layout, table, dtype, team)
    program = model._programs[key]
    start = program.layout.unconstrain(theta)
    context = Context(anchor=theta if fixed else None)
    if program.log_prior is not None:
        context = context._replace(strength=np.float64(1))
        kinked = np.asarray(program.compiled(_kinks)(context, start))
        context = context._replace(kinked=kinked if kinked.any() else None)
    return program, context, start, theta


def _kinks(program: Program, context: Context, x: Array) -> Array:
    return find_kinks(lambda x: program.penalty(context, x)[0], x, ~program.layout.constrained)


def as_dtype(dtype: Any) -> Any:
    if dtype not in ("float64", "float32", np.float64, np.float32, float):
        raise ValueError(f"`dtype` must be 'float64' or 'float32', not {dtype!r}.")
    return np.dtype(dtype)


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss on a flat vector, free of constraints. Answers are NumPy float64."""

    program: Program
    context: Context
    rows: Rows

    @property
    def size(self) -> int:
        return int(self.program.layout.size)

    @property
    def epsilon(self) -> float:
        return self.program.epsilon

    @property
    def count(self) -> float:
        """The number of observations, for judging the size of a typical term."""
        return self.rows.count

    @property
    def work(self) -> float:
        """Roughly, the arithmetic in one gradient."""
        width = self.program.width
        return width if self.program.joint else self.rows.length * (width + 20.0)

    @property
    def exits(self) -> Sequence[Exit]:
        return self.program.layout.exits

    @property
    def constrained(self) -> Array:
        return self.program.layout.constrained

    @property
    def kin(self) -> list[Array]:
        """Groups of coordinates that play like roles, being entries of one array."""
        return [np.arange(self.size)[leaf.coordinates] for leaf in self.program.layout.leaves]

    @property
    def kinked(self) -> Array | None:
        return self.context.kinked

    @property
    def resident(self) -> bool:
        """Whether a solver can run inside one compiled function, by `fused`."""
        return self.rows.resident is not None

    @property
    def lockstep(self) -> bool:
        """Whether other processes must make the very same calls."""
        return self.rows.team.distributed

    @property
    def split(self) -> Callable[[Array], PyTree]:
        return self.program.layout.split

    def with_context(self, **changes: Any) -> "Objective":
        return replace(self, context=self.context._replace(**changes))

    def with_strength(self, strength: float) -> "Objective":
        """With the log-prior multiplied by `strength`."""
        return self.with_context(strength=np.float64(strength))

    def sample(self, size: int, seed: int) -> "Objective":
        """A cheap likeness of this objective, from about `size` observations per process."""
        return replace(self, rows=self.rows.sample(size, np.random.default_rng(seed)))

    def fused(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """Compile `function(ask, *static, ...)`, in which `ask` can be traced."""
        compiled = self.program.compiled(_with_ask, function, static)
        return partial(compiled, self.context, self.rows.resident)

    def minibatches(
        self, shuffles: Sequence[np.random.Generator], size: int, room: int = 1
    ) -> Iterator[Minibatches]:
        """An epoch for each generator, up to `room`: all in one part, or else a part to a load."""
        rows = self.rows
        part = partial(Minibatches, self.program, self.context, rows, size, room)
        if rows.to_shuffle is not None:
            yield part(rows.to_shuffle, [rng.permutation(rows.epoch_rows) for rng in shuffles])
            return
        (rng,) = shuffles
        for block, order in rows.shuffled_loads(rng, size):
            yield part(block, [order])

    def ask(self, query: Query, *args: Array) -> Any:
        program, context = self.program, self.context
        if self.resident:
            answer = program.compiled(Program.ask, query)(context, self.rows.resident, *args)
        else:
            total = self._streamed(query, *map(np.array, args))
            answer = program.compiled(Program.with_prior, query)(context, total, *args)
        return jax.tree.map(np.asarray, answer)

    def _streamed(self, query: Query, *args: Array) -> Any:
        """One pass over the rows, unless it would repeat the last, as each fit on a path does."""
        asked, total = self.rows.latest.get(query, ((), None))
        anywhere = query is queries.submatrix and self.program.is_quadratic
        if total is None or not all(map(np.array_equal, args[anywhere:], asked[anywhere:])):
            over_rows = self.program.compiled(Program.over_rows, query)
            key = query, args[-1].shape
            parts = self.rows.map(
                lambda block: over_rows(self.context, block, *args), key in self.program.warm
            )
            total = reduce(partial(jax.tree.map, operator.add), parts)
            self.rows.latest[query] = args, total
            self.program.warm.add(key)
        return total

    def values(self, first: Array, second: Array, index: Array | None = None) -> Array:
        """The loss at two points in one pass, which is quicker if they are zero outside `index`."""
        if index is None or self.size <= _WHOLE_HESSIAN:
            return self.ask(queries.values, np.array([first, second]))
        return self.ask(queries.values_within, np.array([first, second]), self._padded(index))

    def value(self, x: Array) -> float:
        if self.work < 1e6:  # a wasted evaluation costs less than another compilation
            return float(self.values(x, x)[0])
        return float(self.ask(queries.value, x))

    def hessian(self, x: Array) -> Evaluation:
        if self.work * self.size < 1e7:  # likewise
            return self.curvature(x, np.eye(self.size))
        return self.ask(queries.hessian, x)

    def gradient(self, x: Array) -> Evaluation:
        return self.ask(queries.gradient, x)

    def product(self, x: Array, direction: Array) -> Array:
        return self.ask(queries.product, x, direction).hessian

    def curvature(self, x: Array, basis: Array) -> Evaluation:
        # Zero columns keep the shape, and so the compiled code, whatever is held.
        used = basis.shape[1]
        spare = (self.size if self.size <= DENSE_LIMIT else power_of_two(used)) - used
        evaluation = self.ask(queries.curvature, x, np.pad(basis, ((0, 0), (0, spare))))
        return evaluation._replace(hessian=evaluation.hessian[:used, :used])

    def submatrix(self, x: Array, index: Array, likely: Array | None = None) -> Array:
        """The Hessian among some coordinates, outside which `x` is zero.

        `likely` ranks those that may be wanted next. They fill the padding, which can save a pass.
        """
        if self.size <= _WHOLE_HESSIAN or self.program.by_differences:
            return self.curvature(x, (np.arange(self.size)[:, None] == index) * 1.0).hessian
        (_, fetched), _ = self.rows.latest.get(queries.submatrix, ((x, index[:0]), None))
        needed = self._padded(index)
        if len(fetched) != len(needed) or not np.isin(index, fetched).all():
            spare = index[:0] if likely is None else likely[~np.isin(likely, index)]
            fetched = self._padded(np.union1d(index, spare[: len(needed) - len(index)]))
        place = np.searchsorted(fetched, index)
        return self.ask(queries.submatrix, x, fetched)[np.ix_(place, place)]

    def _padded(self, index: Array) -> Array:
        """To one of a few lengths, so that little is compiled."""
        length = max(power_of_two(len(index)), _WHOLE_HESSIAN)
        return np.append(index, np.full(length - len(index), self.size))

    def penalty(self, x: Array) -> float:
        if self.program.log_prior is None and self.context.tether is None:
            return 0.0
        return float(self.program.compiled(Program.penalty)(self.context, x)[0])

    def by_row(
        self, function: Callable[..., Array], *args: Array, directions: int = 1
    ) -> Iterator[tuple[slice, Array]]:
        """`function(program, context, columns, *args)` on this process's rows, in stretches."""
        compiled, table = self.program.compiled(function), self.rows.table
        if self.program.joint:
            assert self.rows.resident is not None
            yield slice(None), np.asarray(compiled(self.context, self.rows.resident.columns, *args))
            return
        size = min(self.program.chunk_rows(directions), table.rows)
        for start in range(0, table.rows, size):
            rows = slice(start, min(start + size, table.rows))
            columns, _ = table.read(rows, size, self.program.dtype)
            yield rows, np.asarray(compiled(self.context, columns, *args))[: rows.stop - start]


def _with_ask(
    program: Program, function: Any, static: Any, context: Context, block: Block, *args: Any
) -> Any:
    def ask(query: Query, *where: Array) -> Any:
        return program.ask(query, context, block, *where)

    return function(ask, *static, *args)
