"""Filling in a sparse Hessian, term by term.

Products with the border's directions give its columns. A term's share of the interior comes from
more products, one for each colour; or, where rows link their few reads in many ways, from each
row's own small Hessian.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, Mask, T
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..linalg.filling import ByColours, ByRows, upper_triangle
from ..linalg.pattern import NONE, Pattern, TooDenseError, refuse_if_many
from ..linalg.readers import Pick
from ..linalg.sparsity import Sparsity
from ..plan import Limits
from ..structure.reads import FEW, Kind
from . import queries
from .formula import Context
from .free_reads import FreeReads
from .likelihood import Likelihood
from .patterns import links_of
from .queries import Evaluation, HostEvaluation
from .terms import DataTerm, Penalty

Term = DataTerm | Penalty


class SparseHessian(NamedTuple):
    here: HostEvaluation  # with the Hessian times each of the border's directions
    values: Floats  # the interior, by slot

    @property
    def is_finite(self) -> bool:
        parts = self.here.value, self.here.gradient, self.here.hessian, self.values
        return all(np.isfinite(part).all() for part in parts)


class Assembly:
    """For the terms of an objective, in their order. Making one may raise a `TooDenseError`."""

    def __init__(self, terms: Sequence[Term], limits: Limits, of_first: "Assembly | None" = None):
        """What is known `of_first` terms is not worked out again."""
        self._found: list[tuple[Pattern, Mask]] = [] if of_first is None else list(of_first._found)
        self._found += (links_of(term, limits) for term in terms[len(self._found) :])
        layout = terms[0].formula.layout
        border = reduce(np.logical_or, (own for _, own in self._found))
        if border.sum() > limits.border:
            raise TooDenseError(f"{border.sum():,} of them are linked to all the others")
        patterns = [own.without(border) for own, _ in self._found]
        pattern = Pattern(layout.size, [own.keys for own in patterns])

        self._shares: list[_Share] = []
        if of_first is not None and of_first._has_shape(pattern, border):
            self.sparsity: Sparsity = of_first.sparsity
            self._shares += of_first._shares
        else:
            self.sparsity = Sparsity(pattern, border, layout.kinds, limits)
        self.work = self.sparsity.ordering.work
        done = len(self._shares)
        self._shares += map(partial(_Share, self.sparsity), terms[done:], patterns[done:])

    def _has_shape(self, pattern: Pattern, border: Mask) -> bool:
        own = self.sparsity
        return np.array_equal(own.pattern.keys, pattern.keys) and np.array_equal(own.border, border)

    @property
    def width(self) -> int:
        """The most directions in which any term is differentiated."""
        return int(self.sparsity.border.sum()) + max(share.width for share in self._shares)

    @property
    def products(self) -> int:
        """How many the first term is asked for at once, and so has a kernel for."""
        first = self._shares[0]
        return int(self.sparsity.border.sum()) + (0 if first.by_row else first.width)

    def hessian(self, terms: Sequence[Term], x: Floats, border: Floats) -> SparseHessian:
        """With these directions for the `border`."""
        values = np.zeros(self.sparsity.pattern.length)
        each = [share.add(term, x, border, values) for share, term in zip(self._shares, terms)]
        values[: len(x)][self.sparsity.border] = 0
        values[-1] = 0
        return SparseHessian(reduce(queries.add, each), values)


class _Share:
    """One term's part of the interior."""

    def __init__(self, sparsity: Sparsity, term: Term, own: Pattern) -> None:
        self._sparsity = sparsity
        self._own = own
        self.by_row = _RowHessians.of(term, sparsity, own) if isinstance(term, DataTerm) else None
        self.width = self.by_row.picks.size if self.by_row else self._by_colours.colouring.count

    @cached_property
    def _by_colours(self) -> ByColours:
        filling = ByColours(self._own)
        filling.place(self._sparsity.pattern)
        return filling

    def add(self, term: Term, x: Floats, border: Floats, values: Floats) -> HostEvaluation:
        """Add it to the `values`, and return the rest of the term's expansion."""
        if self.by_row is not None and isinstance(term, DataTerm):
            try:
                here, own = self.by_row.summed(term, x)
                values += own
                return term.products(x, border) if border.size else here
            except NotDifferentiable:  # products can come from differences
                self.by_row = None
        colouring = self._by_colours.colouring
        seeds = np.zeros((len(x), colouring.count + border.shape[1]))
        seeds[np.arange(len(x)), colouring.colours] = ~self._sparsity.border
        seeds[:, colouring.count :] = border
        here = term.products(x, seeds)
        values += self._by_colours.filled(here.hessian.T)
        return here._replace(hessian=here.hessian[:, colouring.count :])


@dataclass(frozen=True)
class _Picks:
    """Those reads of a row that depend on the interior. Each number has one coordinate there."""

    reads: FreeReads
    chosen: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.reads.each[k].size for k in self.chosen)

    def coordinates(self, _: Context, block: Block, *positions: jax.Array) -> list[jax.Array]:
        """Of each number in every row, given those of each source with `NONE` appended."""

        def of_row(*row: Array) -> jax.Array:
            arguments = [*self.reads.placeholders, *row]
            places = (self.reads.picked(self.reads.each[k], arguments) for k in self.chosen)
            return jnp.concatenate([own[place] for own, place in zip(positions, places)])

        return list(jax.vmap(of_row, out_axes=1)(*block.columns))

    def expansions(
        self, formula: Likelihood, context: Context, block: Block, x: jax.Array, inside: jax.Array
    ) -> "_Expansions":
        reads = self.reads
        chosen = [reads.each[k] for k in self.chosen]

        def term(moves: list[jax.Array], row: Sequence[Array]) -> jax.Array:
            def picked(x: jax.Array) -> list[jax.Array]:
                return reads.values(
                    [r.result for r in chosen], [*reads.arguments(context, x), *row]
                )

            def slopes(x: jax.Array) -> list[jax.Array]:
                return jax.jvp(picked, (x,), (inside,))[1]

            arguments = [*reads.arguments(context, x), *row]
            results = reads.results(arguments, context.matrices)
            shaped = (reads.shaped(move, [read])[0] for move, read in zip(moves, chosen))
            series = zip(self.chosen, shaped, *jax.jvp(slopes, (x,), (inside,)))
            for k, move, slope, curvature in series:
                results[k] += move * (slope + move * curvature / 2)
            return reads.term(results, arguments, context.matrices).astype(float)

        def loss(moves: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            terms = block.weighted(jax.vmap(term, (1, 0))(moves, block.columns))
            return terms.sum(), terms

        # An array for each read, since cutting up a single one would double the kernel's time.
        still = [jnp.zeros((read.size, block.rows)) for read in chosen]
        edges = np.cumsum([read.size for read in chosen[:-1]], dtype=int)
        seeds = np.split(np.eye(self.size)[..., None], edges, axis=1)
        expanded = partial(queries.expansion, loss, still, seeds)
        _, terms, slopes, products = formula.derivative(expanded)
        hessians = [column for each in products for column in each.swapaxes(0, 1)]
        return _Expansions(terms, list(chain(*slopes)), upper_triangle(hessians))


class _Expansions(NamedTuple):
    """Each row's weighted term, to second order in the coordinates that it picks."""

    terms: Array
    slopes: list[Array]
    triangle: list[Array]  # the upper one of its Hessian


class _RowHessians(NamedTuple):
    """For a term whose rows each pick a few coordinates of the interior."""

    picks: _Picks
    sparsity: Sparsity
    readers: list[Pick]
    filling: ByRows

    @classmethod
    def of(cls, term: DataTerm, sparsity: Sparsity, own: Pattern) -> "_RowHessians | None":
        """None unless that can be done here, and takes fewer derivatives than colours would."""
        team = term.rows.team
        if not len(own.keys) or term.rows.indivisible or team.size > 1 or not team.on_cpu:
            return None
        reads = term.formula.reads
        interior = np.where(sparsity.border, NONE, np.arange(own.size))
        positions = reads.positions_among(interior)
        if positions is None:
            return None
        picks = _Picks(reads, tuple(k for k, each in enumerate(positions) if each.max() != NONE))
        all_pick = all(reads.each[k].kind is Kind.PICK for k in picks.chosen)
        if not all_pick or picks.size > min(FEW, own.degrees.max()):
            return None
        refuse_if_many(term.rows.table.rows * picks.size * (picks.size + 1) / 2)
        given = [np.append(positions[k], NONE) for k in picks.chosen]
        picked = _joined(term.by_row(_Picks.coordinates, *given, static=(picks,)))
        readers = list(map(Pick, picked))
        filling = ByRows.of(readers)
        filling.place(sparsity.pattern)
        return cls(picks, sparsity, readers, filling)

    def summed(self, term: DataTerm, x: Floats) -> tuple[HostEvaluation, Floats]:
        """The term with its slopes in the interior, and its Hessian there by slot."""
        inside = 1.0 * ~self.sparsity.border
        static = self.picks, term.formula
        terms, slopes, triangle = _joined(
            term.by_row(
                _Picks.expansions, x, inside, directions=self.picks.size, static=static, often=True
            )
        )
        values = self.filling.filled(triangle)
        if term.formula.strong_zeros:  # which must not reach the value
            return term.gradient(x), values
        pulled = (each.transpose(own, len(x)) for each, own in zip(self.readers, slopes))
        gradient = reduce(np.add, pulled)[:-1]
        here = Evaluation(terms.sum(), np.abs(terms).sum(), gradient, np.empty((len(x), 0)))
        if not np.isfinite(here.value) or np.isfinite(gradient.sum() + values[:-1].sum()):
            return here, values
        term.formula = term.formula.with_strong_zeros
        return self.summed(term, x)


def _joined(stretches: Iterable[tuple[slice, T]]) -> T:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *(each for _, each in stretches))
