"""A likelihood whose rows meet the parameters in linear predictors alone, and are long or sparse.

SciPy or BLAS multiplies by X, and kernels see only the predictors. The Hessian is XᵀWX, so its
diagonal is known, a product with it costs two passes, and a part of it needs only those columns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ..common import Floats, Indices, Mask, T, power_of_two
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..execution.rows import in_parallel
from ..linalg.pattern import NONE, spared
from ..matrices import Matrix
from ..plan import Engine
from ..structure.reads import Kind
from . import queries
from .designs import Design
from .formula import Context, differentiating
from .linear import Inner, Linear
from .operators import Operator
from .pieces import DensePiece, Parts, Piece, Predictor, SparsePiece
from .queries import Evaluation, Query
from .terms import Arguments, DataTerm

# Rows in a piece, within a factor of two: enough to repay a thread and few enough to share out; and
# fewer, within these bounds, if W would have more than so many numbers.
_PIECE_ROWS, _PIECE_NUMBERS = (2**11, 2**14), 2**20
_FEWEST_PIECES = 4  # if there are several
_PIECE_STEP = 2**9  # rows; data of nearly one length then share their kernels
_KEPT = 16  # numbers of W for a row, or its non-zeros if more; a larger one is applied afresh
_SPARE_COLUMNS = 2  # a copy of some columns serves until it has so many times those that are wanted
_NEARLY_ALL = 0.99  # of the rows; the commonest words gain less as a border than they cost
_ROUNDING = 100  # epsilons of a row's curvature, by which it may seem to be negative

Hvp = Callable[[Floats], Floats]  # a piece's W, times a change in each variable of each row


class _Sources(NamedTuple):
    """Those at one point. Each number in them is a function of one coordinate."""

    x: Floats
    parts: Parts
    slopes: Floats  # by coordinate, as is the next
    curvatures: Floats
    variables: dict[int, Floats]  # of each piece, from a gradient for the Hessian that follows


class _Curved(NamedTuple):
    x: Floats
    hvps: Sequence[Hvp]


class _Prepared(NamedTuple):
    """The latest operator, with which a verdict begins where a solver has ended."""

    x: Floats
    design: Design
    operator: Operator | None


@dataclass(eq=False)
class DesignTerm(DataTerm):
    """Strong zeros, and the questions that are asked of each row, go the general way."""

    _narrowed: Design | None = field(default=None, init=False)  # an L1 prior's latest
    _prepared: _Prepared | None = field(default=None, init=False)
    _curved: _Curved | None = field(default=None, init=False)
    _sources: _Sources | None = field(default=None, init=False)

    @cached_property
    def _linear(self) -> Linear:
        assert self.formula.linear is not None
        return self.formula.linear

    @cached_property
    def _blocks(self) -> list[Block]:
        if self._linear.is_sparse:
            return [block for _, block in self.rows.chunks(self._rows_a_piece)]
        return list(self.rows.summands(self.formula.host_chunk(1)))

    @property
    def _rows_a_piece(self) -> int:
        """So that they are a power of two in number and about equal, and no thread is left idle."""
        total = self.rows.table.rows
        least = int(np.clip(_PIECE_NUMBERS // self._linear.inner_size**2, *_PIECE_ROWS))
        count = max(power_of_two(total / least / 2), _FEWEST_PIECES)
        return least if total <= 2 * least else -(-total // (count * _PIECE_STEP)) * _PIECE_STEP

    @cached_property
    def _whole(self) -> Design:
        linear = self._linear
        size = self.formula.layout.size
        assert linear.coordinates is not None
        predictors = [
            Predictor(
                np.where(own == NONE, size, own), slice(first, first + inner.size), inner.sources
            )
            for inner, own, first in zip(linear.inner, linear.coordinates, linear.edges.tolist())
        ]
        kind = SparsePiece if linear.is_sparse else DensePiece
        pieces: list[Piece] = [
            kind(predictors, list(self._features(block))) for block in self._blocks
        ]
        return Design(np.arange(size), predictors, pieces)

    def _features(self, block: Block) -> Iterator[Matrix]:
        found = self.formula.kernels.run(Engine.HOST, self._linear.features, (), block)
        for inner, features in zip(self._linear.inner, found):
            eqn = inner.reads[0].eqn
            if eqn is not None and inner.kind is Kind.SPARSE:
                matrix = self.rows.table.compressed[eqn.params["label"]]
                yield matrix.rows(features.ravel(), eqn.params["width"])
            elif self._linear.is_sparse:
                yield scipy.sparse.csr_array(np.asarray(features, float))
            else:
                yield features

    def _sources_at(self, x: Floats) -> _Sources:
        if self._sources is None or not np.array_equal(self._sources.x, x):
            found = self._kernel(_with_two_derivatives, x)
            parts, *derivatives = (
                list(map(Inner.by_feature, self._linear.inner, f)) for f in found
            )
            by_coordinate = np.zeros((2, len(x) + 1))
            for row, derivative in zip(by_coordinate, derivatives):
                for predictor, part in zip(self._whole.predictors, derivative):
                    row[predictor.coordinates] = part
            slopes, curvatures = by_coordinate[:, :-1]
            self._sources = _Sources(x, parts, slopes, curvatures, {})
        return self._sources

    def _turning(self, x: Floats) -> Floats:
        """What the sources' own curvature adds to the Hessian's diagonal."""
        curvatures = self._sources_at(x).curvatures
        return curvatures * self._in_sources(x).gradient if curvatures.any() else curvatures

    @cached_property
    def _full(self) -> Mask:
        return self._whole.total([self._whole.pieces[0].fill()]) >= _NEARLY_ALL

    def _design(self, index: Indices | None) -> Design:
        """For the coordinates at `index`, and perhaps some more."""
        if index is None or len(index) == len(self._whole.chosen):
            return self._whole
        known = self._narrowed
        near = known and len(known.chosen) <= _SPARE_COLUMNS * len(index)
        if known and near and np.isin(index, known.chosen, kind="table").all():
            return known
        del known
        return self._narrowed_to(index)

    def _narrowed_to(self, index: Indices) -> Design:
        # Sparse columns are read no faster from a copy, so two copies of those are never held.
        earlier = None if self._linear.is_sparse else self._narrowed
        self._narrowed = self._prepared = None
        self._narrowed = self._whole.among(index, self._each, earlier)
        return self._narrowed

    def _kernel(self, method: Callable[..., Any], *args: Any, static: tuple[int, ...] = ()) -> Any:
        formula = self.formula
        context = self.context._replace(matrices=None)
        fixed = method, self._linear, *static
        return formula.kernels.run(Engine.HOST, _differentiated, fixed, context, *args)

    def _each(self, task: Callable[[int], T]) -> Iterator[T]:
        count = len(self._blocks)
        if count > 1 and self._linear.is_sparse:  # BLAS has threads of its own
            return in_parallel(task, count, self.rows.team)
        return map(task, range(count))

    def _by_piece(self, x: Floats, order: int, then: Callable[[int, Any, Hvp], T]) -> Iterator[T]:
        """`then` of each piece's number, its `RowDerivatives` and its W."""
        linear = self._linear
        design = self._whole
        sources = self._sources_at(x)
        parts = sources.parts
        known = sources.variables
        if self._narrowed is not None and (few := self._narrowed.narrowed(parts)) is not None:
            design = self._narrowed
            parts = few
        kept = order == 2 and linear.inner_size**2 <= max(_KEPT, self.rows.table.nonzeros)

        def task(k: int) -> T:
            variables = known.pop(k) if k in known else design.pieces[k].pushed(parts)
            if order == 1:
                known[k] = variables
            given = self._blocks[k], x, variables
            found = self._kernel(Linear.by_row, *given, static=(order,))
            afresh = partial(self._kernel, Linear.slope_changes, *given)
            return then(
                k, found, partial(np.einsum, "abn,bn->an", found.curvatures) if kept else afresh
            )

        return self._each(task)

    def _times(
        self, design: Design, hvps: Sequence[Hvp], slopes: Floats, turning: Floats, vector: Floats
    ) -> Floats:
        pieces = design.pieces
        parts = design.split(slopes * vector)
        images = self._each(lambda k: pieces[k].pulled(hvps[k](pieces[k].pushed(parts))))
        return slopes * design.total(images) + turning * vector

    def ask_each(self, query: Query, arguments: Sequence[Arguments]) -> list[Any]:
        if self.formula.strong_zeros or query in (queries.values, queries.gradients):
            return super().ask_each(query, arguments)
        return [self._answer(query, np.array(x), *more) for x, *more in arguments]

    def stride(self, length: int) -> int:
        return 1

    def _new_columns(self, x: Floats, index: Indices, places: Indices) -> Floats:
        return self._columns(x, index, places)

    def _answer(self, query: Query, x: Floats, *more: np.ndarray) -> Any:
        if query in (queries.value, queries.value_within):
            return sum(self._by_piece(x, 0, lambda _, found, __: found.value))
        if query is queries.gradient:
            here = self._in_sources(x)
            return here._replace(gradient=here.gradient * self._sources_at(x).slopes)
        if query is queries.submatrix:
            design = self._narrowed_to(more[0])
            return self._hessian(x, design, more[1])
        if query is queries.hessian:
            return self.gradient(x)._replace(
                hessian=self._hessian(x, self._whole, self._whole.chosen)
            )
        if self._curved is None or not np.array_equal(self._curved.x, x):
            self._curved = _Curved(x, list(self._by_piece(x, 2, lambda *given: given[-1])))
        given = self._whole, self._curved.hvps, self._sources_at(x).slopes, self._turning(x)
        images = [self._times(*given, each) for each in more[0].T]
        return self.gradient(x)._replace(hessian=np.reshape(images, (len(images), len(x))).T)

    def _in_sources(self, x: Floats) -> queries.HostEvaluation:
        """With each coordinate standing for the number in the sources that depends on it."""
        whole = self._whole
        sums = np.zeros((len(self._blocks), 2))

        def pulled(k: int, found: Any, _: Hvp) -> list[Floats]:
            sums[k] = found.value, found.magnitude
            return whole.pieces[k].pulled(found.slopes)

        gradient = whole.total(self._by_piece(x, 1, pulled))
        value, magnitude = sums.sum(axis=0)
        return Evaluation(value, magnitude, gradient, np.empty((len(x), 0)))

    def _hessian(self, x: Floats, design: Design, places: Indices) -> Floats:
        """Its columns at these `places` among the design's coordinates."""
        size = len(places)
        right = design if size == len(design.chosen) else design.among(places, self._each)

        def blocks(k: int, found: Any, _: Hvp) -> list[Floats]:
            return design.pieces[k].blocks(found.curvatures, right.pieces[k], size)

        hessian = design.hessian(right, self._by_piece(x, 2, blocks))
        slopes = spared(self._sources_at(x).slopes)[design.chosen]
        hessian *= np.outer(slopes, slopes[places])
        hessian[places, np.arange(size)] += spared(self._turning(x))[design.chosen[places]]
        return hessian

    def operator(self, x: Floats, index: Indices | None) -> Operator | None:
        """None if the second derivatives cannot be had plainly."""
        design = self._design(index)
        known = self._prepared
        if known is None or known.design is not design or not np.array_equal(known.x, x):
            x = np.array(x)
            known = self._prepared = _Prepared(x, design, self._operator(x, design))
        places = None if index is None else design.chosen.searchsorted(index)
        return known.operator and known.operator.among(places)

    def _operator(self, x: Floats, design: Design) -> Operator | None:
        epsilon = np.finfo(self.formula.dtype).eps
        hvps: list[Any] = [None] * len(self._blocks)
        convex = np.zeros(len(hvps), bool)
        shifting = np.zeros((len(hvps), len(design.predictors)), bool)

        def diagonal(k: int, found: Any, hvp: Hvp) -> list[Floats]:
            hvps[k] = hvp
            convex[k] = _is_semidefinite(found.curvatures, epsilon)
            shifting[k] = [
                _ignores_shift(found.curvatures[f.variables], epsilon) for f in design.predictors
            ]
            return design.pieces[k].diagonal(found.curvatures)

        try:
            total = design.total(self._by_piece(x, 2, diagonal))
        except NotDifferentiable:
            return None
        slopes = self._sources_at(x).slopes[design.chosen]
        turning = self._turning(x)[design.chosen]
        total = total * slopes**2 + turning
        if not np.isfinite(total).all():
            return None
        self._curved = _Curved(x, hvps)
        return Operator(
            times=partial(self._times, design, hvps, slopes, turning),
            diagonal=total,
            floor=turning if convex.all() else None,
            full=self._full[design.chosen],
            shifts=tuple(
                predictor.coordinates
                for predictor, by_piece in zip(design.predictors, shifting.T)
                if by_piece.all() and np.isin(spared(slopes)[predictor.coordinates], (0, 1)).all()
            ),
        )


def _with_two_derivatives(linear: Linear, context: Context, x: jax.Array) -> tuple[Any, ...]:
    """The sources, whose exact zeros are kept, and their derivatives along all coordinates."""

    def slopes(x: jax.Array) -> Any:
        return jax.jvp(partial(linear.sources, context), (x,), (jnp.ones_like(x),))[1]

    values = linear.sources(context._replace(l1_mask=None), x)
    return values, *jax.jvp(slopes, (x,), (jnp.ones_like(x),))


def _differentiated(method: Callable[..., T], *args: Any) -> T:
    with differentiating():
        return method(*args)


def _ignores_shift(curvatures: Floats, epsilon: float) -> bool:
    """Whether these variables of each row matter only through their differences."""
    return bool(
        np.abs(curvatures.sum(axis=0)).max() < _ROUNDING * epsilon * np.abs(curvatures).max()
    )


def _is_semidefinite(curvatures: Floats, epsilon: float) -> bool:
    """Whether each row's matrix is, to within rounding: by Gaussian elimination on all at once."""
    rest = (
        curvatures
        + _ROUNDING
        * epsilon
        * np.abs(curvatures).max(initial=0)
        * np.eye(len(curvatures))[..., None]
    )
    while len(rest):
        if not (rest[0, 0] > 0).all():
            return False
        rest[1:, 1:] -= rest[1:, :1] * (rest[:1, 1:] / rest[0, 0])
        rest = rest[1:, 1:]
    return True
