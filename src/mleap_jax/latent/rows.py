"""The likelihood of independent rows, each of which reads u at a few sites."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add, itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from ..common import Floats, Indices, PyTree, T, namespace
from ..execution.kernels import Kernels
from ..linalg.filling import ByRows, upper_triangle
from ..linalg.pattern import NONE, Pattern
from ..linalg.readers import Pick, Reader
from ..objective.terms import DataTerm
from ..plan import LATENT_PASSES, Engine, engine_for
from . import summand
from .sites import Operand, Sites
from .summand import (
    Expansion,
    Grouping,
    Leaves,
    Owners,
    Runner,
    Slopes,
    Summand,
    Terms,
    theta_slopes,
)
from .variables import Theta

# Given arrays with a last axis of rows, and any others: the answer for each chunk of the rows.
Ask = Callable[..., list[Any]]


class _Maps(NamedTuple):
    """Between u and the rows' variables."""

    readers: list[Reader]
    filling: ByRows

    def read(self, u: Floats) -> Floats:
        each = [reader.read(u) for reader in self.readers]
        return each[0][..., None, :] if len(each) == 1 else namespace(u).stack(each, axis=-2)

    def transpose(self, chunks: Any) -> Floats:
        slopes = _joined(chunks)
        size = self.filling.size
        each = (r.transpose(slopes[..., a, :], size) for a, r in enumerate(self.readers))
        return reduce(add, each)

    def slopes(self, answers: list[Any]) -> Slopes:
        return Slopes(theta_slopes(answers), self.transpose([answer[1] for answer in answers]))

    @property
    def seeds(self) -> Floats:
        return np.eye(len(self.readers))[:, :, None]


class ByRow(Summand):
    """Its Hessian is Σ AᵢᵀHᵢAᵢ, with zᵢ = Aᵢu the variables of row i and Hᵢ their Hessian.

    On a CPU, NumPy applies the Aᵢ around the kernels for each chunk. Another device holds them
    too, and applies them within one kernel, so that nothing as long as the rows comes or goes.
    """

    def __init__(self, sites: Sites, data: DataTerm, kernels: Kernels) -> None:
        formula = data.formula
        rows = data.rows
        self._team = team = rows.team
        self._size = sites.variables.size
        matrices = data.context.matrices if rows.table.sparse else None
        engine = engine_for(formula.cost, rows.length, sites.size, LATENT_PASSES)
        engine = Engine.XLA if data.plan.single_pass_engine is Engine.XLA else engine
        engine = data.plan.engine if matrices else engine
        self._is_remote = engine is Engine.XLA and team.is_remote
        self._runner = Runner(sites, kernels, engine, team, formula.xla_options)

        most = formula.host_chunk(sites.size)
        if (count := -(-rows.length // most)) > 2:  # equal ones, since padding costs what rows do
            most = -(-rows.length // count)
        blocks = [rows.in_one_block()] if self._is_remote else [b for _, b in rows.chunks(most)]
        readings = (kernels.run(Engine.HOST, sites.readings, (), b, matrices) for b in blocks)
        found, constants = zip(*readings)
        self._step = blocks[0].rows
        self.length = len(blocks) * self._step
        readers = list(sites.readers(found, self.length))
        self._maps = _Maps(readers, ByRows.of(readers))
        by_chunk = list(zip(blocks, constants))
        if engine is Engine.XLA:
            by_chunk = team.keep(by_chunk)
            matrices = team.share(matrices)
        self._operands = [Operand(*each, matrices) for each in by_chunk]

    def readings(self) -> Indices:
        return -self._least(-np.append(np.arange(self._size), NONE))[:, None]

    def links(self) -> Iterator[Indices]:
        return self._maps.filling.links(self._size)

    def place(self, pattern: Pattern) -> None:
        self._maps.filling.place(pattern)
        self._placed = self._where_used(self._maps)

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        return self._ask(summand.expand, _expansion, theta, u)

    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        return self._ask(summand.pull, _pulled, theta, u, inverse, np.float64(share))

    def hvp(self, theta: Theta, u: Floats, d_theta: Leaves, d_u: Floats) -> Slopes:
        return self._ask(summand.hvp, _changed, theta, u, d_theta, d_u)

    def descents(self, theta: Theta, stack: Floats) -> tuple[Floats, Slopes]:
        return self._ask(summand.descents, _descents, theta, stack)

    def terms(self, grouping: Grouping) -> Terms:
        owners = self._where_used(Owners(grouping.owners(self._least), grouping.count))
        values = partial(self._ask, summand.parts, _by_block, shared=(owners,))
        slopes = partial(self._ask, summand.weighted, _weighted, shared=(owners,))
        return Terms(values, slopes, False)

    def _where_used(self, arrays: T) -> T:
        return self._team.share(arrays) if self._is_remote else arrays

    def _least(self, by_entry: Indices) -> Indices:
        """Of those at the entries that each row reads."""
        readers = self._maps.readers
        met = [by_entry[reader.entries] for reader in readers]
        met = [each if isinstance(r, Pick) else each.min() for r, each in zip(readers, met)]
        return np.min([np.broadcast_to(each, self.length) for each in met], axis=0)

    def _ask(
        self,
        query: Callable[..., Any],
        around: Callable[..., T],
        theta: Theta,
        *args: PyTree,
        shared: tuple[PyTree, ...] = (),
    ) -> T:
        """`around` of an `Ask` for this `query`, the maps, what is `shared`, and the `args`."""
        args = self._placed, *shared, *args
        if self._is_remote:
            return self._runner.ask(query, theta, [(*self._operands, *args)], around)[0]

        def by_chunk(by_row: Sequence[PyTree], *others: PyTree) -> list[Any]:
            pieces = []
            for number, operand in enumerate(self._operands):
                rows = itemgetter((..., slice(number * self._step, (number + 1) * self._step)))
                pieces.append((operand, *jax.tree.map(rows, by_row), *others))
            return self._runner.ask(query, theta, pieces)

        return around(by_chunk, *args)


def _expansion(ask: Ask, maps: _Maps, u: Floats) -> Expansion:
    values, magnitudes, slopes, products = zip(*ask([maps.read(u)], maps.seeds))
    hessian = maps.filling.filled(upper_triangle(_joined(products)))
    return Expansion(sum(values), sum(magnitudes), maps.transpose(slopes), hessian)


def _pulled(ask: Ask, maps: _Maps, u: Floats, inverse: Floats, share: float) -> Slopes:
    weights = maps.filling.transposed(inverse / 2)
    return maps.slopes(ask([maps.read(u), weights], maps.seeds, share))


def _changed(ask: Ask, maps: _Maps, u: Floats, d_theta: Leaves, d_u: Floats) -> Slopes:
    return maps.slopes(ask([maps.read(u), maps.read(d_u)], d_theta))


def _descents(ask: Ask, maps: _Maps, stack: Floats) -> tuple[Floats, Slopes]:
    values, in_theta, in_z = zip(*ask([maps.read(stack)]))
    return reduce(add, values), Slopes(reduce(add, in_theta), maps.transpose(in_z))


def _by_block(
    ask: Ask, maps: _Maps, owners: Owners, stack: Floats, colours: Indices
) -> tuple[Floats, Floats]:
    z = maps.read(stack)
    totals, terms = zip(*ask([z, [namespace(z).ones(z.shape[-1])]]))
    return reduce(add, totals), owners.summed(colours, _joined([each for (each,) in terms]))


def _weighted(
    ask: Ask, maps: _Maps, owners: Owners, stack: Floats, colours: Indices, weights: Floats
) -> Slopes:
    return maps.slopes(ask([maps.read(stack), [owners.spread(colours, weights)]]))


def _joined(chunks: Any) -> Floats:
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=-1)
