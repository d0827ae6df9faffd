"""A likelihood whose sparse rows meet the parameters in linear predictors alone.

SciPy multiplies by X, and kernels see only the predictors. The Hessian is XᵀWX, and W is kept, so
that a product with it costs two passes over the non-zeros and nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..execution.rows import in_parallel
from ..plan import Engine
from ..sparse import Compressed
from . import queries
from .designs import Design, Variable
from .formula import Context, differentiating
from .linear import Linear, RowDerivatives
from .operators import Operator
from .queries import Evaluation, HostEvaluation, Query
from .terms import Arguments, DataTerm

_PIECE_ROWS = 2**14  # enough to repay a thread, and few enough to share out evenly
_SPARE_COLUMNS = 2  # a copy of some columns serves until it has so many times those that are wanted
_NEARLY_ALL = 0.99  # of the rows; the commonest words gain less as a border than they cost
_ROUNDING = 100  # epsilons of a row's curvature, by which it may seem to be negative

T = TypeVar("T")


class _Columns(NamedTuple):
    """Each piece's design, for some coordinates alone."""

    coordinates: Indices
    designs: list[Design]


@dataclass(eq=False)
class SparseTerm(DataTerm):
    """Strong zeros, and the questions that are asked of each row, go the general way."""

    _narrowed: _Columns | None = field(default=None, init=False)  # an L1 prior's latest
    _curved: tuple[Floats, list[Floats]] | None = field(default=None, init=False)  # x, and W there

    @cached_property
    def _blocks(self) -> list[Block]:
        return [block for _, block in self.rows.chunks(_PIECE_ROWS)]

    @cached_property
    def _whole(self) -> _Columns:
        return _Columns(np.arange(self.formula.layout.size), list(map(self._design, self._blocks)))

    @cached_property
    def _full(self) -> Mask:
        """The coordinates that nearly every row uses, to judge by the first piece."""
        return self._whole.designs[0].counts() >= _NEARLY_ALL * self._blocks[0].rows

    def _design(self, block: Block) -> Design:
        linear, size, variables = self.formula.linear, self.formula.layout.size, list[Variable]()
        dense = self._kernel(Linear.features, (linear,), block, np.zeros(size))
        for inner, features in zip(linear.inner, dense):
            if (column := linear.sparse_column(inner)) is None:
                matrix = scipy.sparse.csr_array(np.asarray(features, float))
            else:
                whole, rows = self.rows.table.sparse[column], np.asarray(block.columns[column])
                matrix = Compressed.of(whole).rows(rows, whole.shape[1])
            variables += (Variable.of(matrix, c, c.start) for c in inner.by_output(matrix.shape[1]))
        return Design(variables, size)

    def _columns(self, index: Indices | None) -> _Columns:
        """Those at `index`, and perhaps some more."""
        whole, known = self._whole, self._narrowed
        if index is None or len(index) == len(whole.coordinates):
            return whole
        near = known and len(known.coordinates) <= _SPARE_COLUMNS * len(index)
        if known and near and np.isin(index, known.coordinates, kind="table").all():
            return known
        known = self._narrowed = None  # so that two copies are never held
        self._narrowed = _Columns(index, list(self._each(lambda k: whole.designs[k].among(index))))
        return self._narrowed

    def _kernel(self, function: Callable[..., Any], static: tuple[Any, ...], *args: Any) -> Any:
        context = self.context._replace(matrices=None)
        return self.formula.kernels.run(Engine.HOST, function, static, context, *args)

    def _each(self, task: Callable[[int], T]) -> Iterator[T]:
        count = len(self._blocks)
        return in_parallel(task, count, self.rows.team) if count > 1 else map(task, range(count))

    def _by_piece(self, x: Floats, order: int, then: Callable[[Design, Any], T]) -> Iterator[T]:
        """`then` of each piece's design and `RowDerivatives`."""
        linear, whole, columns = self.formula.linear, self._whole, self._narrowed
        if columns is None or np.count_nonzero(x[columns.coordinates]) < np.count_nonzero(x):
            columns = whole
        part = x[columns.coordinates]

        def task(k: int) -> T:
            predictors = np.zeros((linear.inner_size, self._blocks[k].rows))
            for number in linear.sparse_variables:
                predictors[number] = columns.designs[k].pushed(number, part)
            found = self._kernel(_derivatives, (linear, order), self._blocks[k], x, predictors)
            return then(whole.designs[k], found)

        return self._each(task)

    def _bends(self, x: Floats) -> list[Floats]:
        if self._curved is None or not np.array_equal(self._curved[0], x):
            self._curved = np.array(x), list(self._by_piece(x, 2, lambda _, found: found.bends))
        return self._curved[1]

    def _sum(
        self, method: Callable[..., Floats], designs: list[Design], bends: list[Floats], *args: Any
    ) -> Floats:
        return reduce(np.add, self._each(lambda k: method(designs[k], bends[k], *args)))

    def ask_each(self, query: Query, arguments: Sequence[Arguments]) -> list[Any]:
        if self.formula.strong_zeros:
            return super().ask_each(query, arguments)
        return [self._answer(query, *args) for args in arguments]

    def _answer(self, query: Query, x: Floats, *more: np.ndarray) -> Any:
        if query in (queries.value, queries.value_within):
            return sum(self._by_piece(x, 0, lambda _, found: found.value))
        if query is queries.gradient:
            return reduce(queries.add, self._by_piece(x, 1, _evaluation))
        total = partial(self._sum, designs=self._whole.designs, bends=self._bends(x))
        if query is queries.submatrix:
            return total(lambda design, bends: design.among(more[0]).hessian(bends))
        if query is queries.hessian:
            return self.gradient(x)._replace(hessian=total(Design.hessian))
        images = [total(partial(Design.times, vector=direction)) for direction in more[0].T]
        return self.gradient(x)._replace(hessian=np.reshape(images, (len(images), len(x))).T)

    def operator(self, x: Floats, index: Indices | None) -> Operator | None:
        """None if the second derivatives cannot be had plainly."""
        columns = self._columns(index)
        try:
            bends = self._bends(x)
        except NotDifferentiable:
            return None
        diagonal = self._sum(Design.diagonal, columns.designs, bends)
        if not np.isfinite(diagonal).all():
            return None
        convex = all(_is_semidefinite(each, np.finfo(self.formula.dtype).eps) for each in bends)
        times = partial(self._sum, Design.times, columns.designs, bends)
        floor = np.zeros(len(diagonal)) if convex else None
        found = Operator(times, diagonal, floor, self._full[columns.coordinates])
        return found.among(None if index is None else columns.coordinates.searchsorted(index))


def _evaluation(design: Design, found: Any) -> HostEvaluation:
    gradient = design.pulled(found.slopes)
    return Evaluation(found.value, found.magnitude, gradient, np.empty((design.size, 0)))


def _derivatives(
    linear: Linear, order: int, context: Context, block: Block, x: jax.Array, predictors: jax.Array
) -> RowDerivatives:
    with differentiating():
        return linear.by_row(order, context, block, x, predictors)


def _is_semidefinite(bends: Floats, epsilon: float) -> bool:
    """Whether each row's matrix is, to within rounding: by Gaussian elimination on all at once."""
    slack = _ROUNDING * epsilon * np.abs(bends).max(initial=0)
    rest = bends + slack * np.eye(len(bends))[..., None]
    while len(rest):
        if not (rest[0, 0] > 0).all():
            return False
        rest = rest[1:, 1:] - rest[1:, :1] * rest[:1, 1:] / rest[0, 0]
    return True
