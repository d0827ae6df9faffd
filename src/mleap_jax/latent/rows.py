"""The likelihood of independent rows, each of which reads u at a few sites."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..common import Floats, Indices, PyTree
from ..execution.kernels import Kernels
from ..linalg.filling import ByRows, upper_triangle
from ..linalg.pattern import Pattern, add_up
from ..linalg.readers import Pick
from ..objective.terms import DataTerm
from ..plan import LATENT_PASSES, Engine, engine_for
from . import summand
from .sites import Operand, Sites
from .summand import Expansion, Leaves, Runner, Slopes, Summand, theta_slopes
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
        self._readers = list(sites.readers(found, len(blocks) * self._step))
        operands = [Operand(*each, matrices) for each in zip(blocks, constants)]
        self._filling = ByRows(self._readers)
        engine = engine_for(formula.cost, rows.length, sites.size, LATENT_PASSES)
        engine = Engine.XLA if data.plan.single_pass_engine is Engine.XLA else engine
        engine = data.plan.engine if matrices else engine
        self._operands = operands if engine is Engine.HOST else list(map(rows.team.place, operands))
        self._runner = Runner(sites, kernels, engine, rows.team, formula.xla_options)
        self._seeds = np.eye(sites.size)[:, :, None]

    def readings(self) -> Indices:
        return self._owners[:, None]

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

    def parts(self, theta: Theta, stack: Floats) -> Floats:
        ones = [np.ones(self._step)]
        answers = self._ask(summand.parts, theta, (self._read(stack),), ones)
        return add_up(self._owners, _joined([terms for _, (terms,) in answers]), self._size)

    def weighted(self, theta: Theta, stack: Floats, weights: Floats) -> Slopes:
        chunks = zip(
            self._operands, *map(self._split, (self._read(stack), weights[:, self._owners]))
        )
        pieces = [(operand, z, [scales]) for operand, z, scales in chunks]
        return self._slopes(self._runner.ask(summand.weighted, theta, pieces))

    @cached_property
    def _owners(self) -> Indices:
        last = (r.entries if isinstance(r, Pick) else r.entries.max() for r in self._readers)
        length = len(self._operands) * self._step
        return np.max([np.broadcast_to(each, length) for each in last], axis=0)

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
