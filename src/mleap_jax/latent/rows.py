"""The likelihood of independent rows, each of which reads u at a few sites."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from ..common import Floats, Indices, PyTree
from ..execution.kernels import Kernels
from ..objective.terms import DataTerm
from ..plan import LATENT_PASSES, Engine, engine_for
from . import summand
from .pattern import Pattern, add_up, links
from .readers import Pick, Product, Reader, pair
from .sites import Sites
from .summand import Expansion, Leaves, Runner, Slopes, Summand, theta_slopes
from .variables import Theta


class ByRow(Summand):
    """Its Hessian is Σ AᵢᵀHᵢAᵢ, with zᵢ = Aᵢu the variables of row i and Hᵢ their Hessian."""

    def __init__(self, sites: Sites, data: DataTerm, kernels: Kernels) -> None:
        formula, rows, self._size = data.formula, data.rows, sites.variables.size
        most = formula.host_chunk(sites.size)
        if (count := -(-rows.length // most)) > 2:  # equal ones, since padding costs what rows do
            most = -(-rows.length // count)
        blocks = [block for _, block in rows.chunks(most)]
        found, constants = zip(*(kernels.run(Engine.HOST, sites.readings, (), b) for b in blocks))
        self._readers = list(_readers(found, len(blocks) * blocks[0].rows))
        blocks = [b._replace(columns=(*b.columns, *more)) for b, more in zip(blocks, constants)]
        self._pairs = {
            (a, b): pair(self._readers[a], self._readers[b])
            for a, b in combinations_with_replacement(range(sites.size), 2)
        }
        engine = engine_for(formula.cost, rows.length, sites.size, LATENT_PASSES)
        engine = Engine.XLA if data.plan.single_pass_engine is Engine.XLA else engine
        self._blocks = blocks if engine is Engine.HOST else list(map(rows.team.place, blocks))
        self._runner = Runner(sites, kernels, engine, rows.team, formula.xla_options)
        self._seeds = np.eye(sites.size)[:, :, None]

    def readings(self) -> Indices:
        return self._owners[:, None]

    def links(self) -> Iterator[Indices]:
        return (links(*each.places(), self._size) for each in self._pairs.values())

    def place(self, pattern: Pattern) -> None:
        self._slots = {key: pattern.slots(*each.places()) for key, each in self._pairs.items()}
        self._length = pattern.length

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        answers = self._ask(summand.expand, theta, (self._read(u),), self._seeds)
        values, magnitudes, slopes, products = zip(*answers)
        hessian, local = np.zeros(self._length), _joined(products)
        for (a, b), each in self._pairs.items():
            sums = each.summed(local[a, b] if a == b else 2 * local[a, b])
            np.add.at(hessian, self._slots[a, b].ravel(), sums.ravel())
        return Expansion(sum(values), sum(magnitudes), self._transpose(slopes), hessian)

    def pull(self, theta: Theta, u: Floats, inverse: Floats, share: float) -> Slopes:
        z = self._read(u)
        weights = np.empty((len(z), *z.shape))
        for (a, b), each in self._pairs.items():
            weights[a, b] = weights[b, a] = each.by_row(inverse[self._slots[a, b]]) / 2
        shared = self._seeds, np.float64(share)
        return self._slopes(self._ask(summand.pull, theta, (z, weights), *shared))

    def bend(self, theta: Theta, u: Floats, d_theta: Leaves, d_u: Floats) -> Slopes:
        by_row = self._read(u), self._read(d_u)
        return self._slopes(self._ask(summand.bend, theta, by_row, d_theta))

    def parts(self, theta: Theta, stack: Floats) -> Floats:
        ones = [np.ones(self._blocks[0].rows)]
        answers = self._ask(summand.parts, theta, (self._read(stack),), ones)
        return add_up(self._owners, _joined([terms for _, (terms,) in answers]), self._size)

    def weighted(self, theta: Theta, stack: Floats, weights: Floats) -> Slopes:
        chunks = zip(self._blocks, *map(self._split, (self._read(stack), weights[:, self._owners])))
        pieces = [(block, z, [scales]) for block, z, scales in chunks]
        return self._slopes(self._runner.ask(summand.weighted, theta, pieces))

    @cached_property
    def _owners(self) -> Indices:
        last = (r.entries if isinstance(r, Pick) else r.entries.max() for r in self._readers)
        length = len(self._blocks) * self._blocks[0].rows
        return np.max([np.broadcast_to(each, length) for each in last], axis=0)

    def _ask(
        self, query: Callable[..., Any], theta: Theta, by_row: tuple[Floats, ...], *shared: PyTree
    ) -> list[Any]:
        chunks = zip(self._blocks, *map(self._split, by_row))
        return self._runner.ask(query, theta, [(*chunk, *shared) for chunk in chunks])

    def _split(self, array: Floats) -> list[Floats]:
        step = self._blocks[0].rows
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


def _readers(by_block: Sequence[list[Any]], length: int) -> Iterator[Reader]:
    for found in zip(*by_block):
        positions, features = zip(*found)
        if features[0] is not None:
            columns = np.concatenate([each.T for each in features], axis=1, dtype=float)
            yield from (Product(entries, columns) for entries in positions[0])
        elif positions[0].ndim == 2:
            yield from (Pick(np.broadcast_to(entry, length)) for entry in positions[0])
        else:
            yield from map(Pick, np.ascontiguousarray(np.concatenate(positions)[:, :, 0].T))
