"""The likelihood of independent rows, each of which reads u at a few sites."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..common import Floats, Indices, PyTree
from ..execution.kernels import Kernels
from ..linalg.filling import ByRows, upper_triangle
from ..linalg.pattern import NONE, Pattern
from ..linalg.readers import Pick
from ..objective.terms import DataTerm
from ..plan import LATENT_PASSES, Engine, engine_for
from . import summand
from .sites import Operand, Sites
from .summand import Expansion, Grouping, Leaves, Runner, Slopes, Summand, Terms, theta_slopes
from .variables import Theta


class ByRow(Summand):
    """Its Hessian is Σ AᵢᵀHᵢAᵢ, with zᵢ = Aᵢu the variables of row i and Hᵢ their Hessian."""

    def __init__(self, sites: Sites, data: DataTerm, kernels: Kernels) -> None:
        formula = data.formula
        rows = data.rows
        self._size = sites.variables.size
        most = formula.host_chunk(sites.size)
        if (count := -(-rows.length // most)) > 2:  # equal ones, since padding costs what rows do
            most = -(-rows.length // count)
        blocks = [block for _, block in rows.chunks(most)]
        matrices = data.context.matrices if rows.table.sparse else None
        readings = (kernels.run(Engine.HOST, sites.readings, (), b, matrices) for b in blocks)
        found, constants = zip(*readings)
        self._step = blocks[0].rows
        self.length = len(blocks) * self._step
        self._readers = list(sites.readers(found, self.length))
        operands = [Operand(*each, matrices) for each in zip(blocks, constants)]
        self._filling = ByRows(self._readers)
        engine = engine_for(formula.cost, rows.length, sites.size, LATENT_PASSES)
        engine = Engine.XLA if data.plan.single_pass_engine is Engine.XLA else engine
        engine = data.plan.engine if matrices else engine
        self._operands = operands if engine is Engine.HOST else list(map(rows.team.place, operands))
        self._runner = Runner(sites, kernels, engine, rows.team, formula.xla_options)
        self._seeds = np.eye(sites.size)[:, :, None]

    def readings(self) -> Indices:
        return -self._least(-np.append(np.arange(self._size), NONE))[:, None]

    def links(self) -> Iterator[Indices]:
        return self._filling.links(self._size)

    def place(self, pattern: Pattern) -> None:
        self._filling.place(pattern)

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        answers = self._ask(summand.expand, theta, (self._read(u),), self._seeds)
        values, magnitudes, slopes, products = zip(*answers)
        hessian = self._filling.filled(upper_triangle(_joined(products)))
        return Expansion(sum(values), sum(magnitudes), self._transpose(slopes), hessian)

    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        z = self._read(u)
        weights = self._filling.transposed(inverse / 2, z.shape[-1])
        shared = self._seeds, np.float64(share)
        return self._slopes(self._ask(summand.pull, theta, (z, weights), *shared))

    def hvp(self, theta: Theta, u: Floats, d_theta: Leaves, d_u: Floats) -> Slopes:
        by_row = self._read(u), self._read(d_u)
        return self._slopes(self._ask(summand.hvp, theta, by_row, d_theta))

    def descents(self, theta: Theta, stack: Floats) -> tuple[Floats, Slopes]:
        values, in_theta, in_z = zip(*self._ask(summand.descents, theta, (self._read(stack),)))
        return np.sum(values, axis=0), Slopes(np.sum(in_theta, axis=0), self._transpose(in_z))

    def terms(self, grouping: Grouping) -> Terms:
        return Terms([grouping.owners(self._least)], self._values, self._weighted, False)

    def _values(self, theta: Theta, stack: Floats) -> tuple[Floats, list[Floats]]:
        ones = [np.ones(self._step)]
        totals, terms = zip(*self._ask(summand.parts, theta, (self._read(stack),), ones))
        return np.sum(totals, axis=0), [_joined([each for (each,) in terms])]

    def _weighted(self, theta: Theta, stack: Floats, scales: Sequence[Floats]) -> Slopes:
        chunks = zip(self._operands, *map(self._split, (self._read(stack), *scales)))
        pieces = [(operand, z, [own]) for operand, z, own in chunks]
        return self._slopes(self._runner.ask(summand.weighted, theta, pieces))

    def _least(self, by_entry: Indices) -> Indices:
        """Of those at the entries that each row reads."""
        met = [by_entry[reader.entries] for reader in self._readers]
        met = [each if isinstance(r, Pick) else each.min() for r, each in zip(self._readers, met)]
        return np.min([np.broadcast_to(each, self.length) for each in met], axis=0)

    def _ask(
        self, query: Callable[..., Any], theta: Theta, by_row: tuple[Floats, ...], *shared: PyTree
    ) -> list[Any]:
        chunks = zip(self._operands, *map(self._split, by_row))
        return self._runner.ask(query, theta, [(*chunk, *shared) for chunk in chunks])

    def _split(self, array: Floats) -> list[Floats]:
        step = self._step
        return [array[..., start : start + step] for start in range(0, array.shape[-1], step)]

    def _read(self, u: Floats) -> Floats:
        each = [reader.read(u) for reader in self._readers]
        return each[0][..., None, :] if len(each) == 1 else np.stack(each, axis=-2)

    def _transpose(self, chunks: Any) -> Floats:
        slopes = _joined(chunks)
        each = (r.transpose(slopes[..., a, :], self._size) for a, r in enumerate(self._readers))
        return sum(each, np.zeros(()))

    def _slopes(self, answers: list[Any]) -> Slopes:
        return Slopes(theta_slopes(answers), self._transpose([answer[1] for answer in answers]))


def _joined(chunks: Any) -> Floats:
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=-1)
