"""The directions that leave some linear functions unchanged, by eliminating variables.

Each stage solves some of the rows for some of the variables, and substitutes them in the rest. Rows
that follow from others vanish on the way. The basis of a sparse matrix stays sparse: ties become
indicators of their clusters, and second differences become splines.
"""

from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from ..matrices import Matrix, dense, row_norms, scaled
from ..plan import are_few_long_rows
from .pattern import NONE, independent_set, scrambled

_RANK = 1e-11  # of a row's length; less than this is what rounding leaves of zero
_FEW_NUMBERS = 2**14  # in a block that is quicker to finish as a dense one
_FULL = 0.2  # the share of non-zeros at which a larger one is
_MOST_NUMBERS = 2**26  # in such a block
LONG_ROW = 256  # entries. To solve it for one of them would link all the others to each other


class _Stage(NamedTuple):
    solved: Indices  # the rows
    inverse: Matrix  # from changes in those to a move
    basis: Matrix  # from the next stage's variables to this one's
    kept: Indices  # the variable here that each of those is, or `NONE`
    later: Indices  # the other rows
    rest: Matrix  # their slopes here


class NullSpace:
    """That of a matrix whose columns are in comparable units."""

    def __init__(self, matrix: Matrix, preference: Floats | None = None) -> None:
        """Of sparse rows that say the same, that with the greater `preference` is solved."""
        self._count, self.size = matrix.shape
        self._lengths = row_norms(matrix)
        self._stages: list[_Stage] = []
        self._is_dense = isinstance(matrix, np.ndarray)
        rows = np.flatnonzero(self._lengths)
        matrix = scaled(matrix[rows], 1 / self._lengths[rows])
        preference = np.zeros(self._count) if preference is None else preference
        while len(rows):
            stage = _next_stage(matrix, preference[rows])
            self._stages.append(stage._replace(solved=rows[stage.solved], later=rows[stage.later]))
            if not len(stage.later):
                break
            matrix, remains = _substituted(stage)
            rows = rows[stage.later[remains]]

    @cached_property
    def basis(self) -> Matrix:
        """As columns. Its rows at `kept` are those of the identity."""
        if not self._stages:
            return (np.eye if self._is_dense else _identity)(self.size)
        return reduce(lambda later, own: own @ later, (s.basis for s in self._stages[::-1]))

    @cached_property
    def kept(self) -> Indices:
        """The variable that each column of the basis stands for, or `NONE`."""
        kept = np.arange(self.size)
        for stage in self._stages:
            kept = np.append(kept, NONE)[stage.kept]
        return kept

    @property
    def rank(self) -> int:
        return self.size - len(self.kept)

    def move(self, changes: Floats) -> Floats:
        """One that makes these changes in the rows, if any does."""
        left = changes / np.where(self._lengths > 0, self._lengths, 1)
        parts = []
        for stage in self._stages:
            parts.append(stage.inverse @ left[stage.solved])
            left[stage.later] -= stage.rest @ parts[-1]
        move = np.zeros(len(self.kept))
        for stage, part in zip(self._stages[::-1], parts[::-1]):
            move = part + stage.basis @ move
        return move

    def multipliers(self, slope: Floats) -> Floats:
        """Multiples of the rows that add up to `slope`, if any do. It is the adjoint of `move`."""
        slopes = [slope]
        for stage in self._stages[:-1]:
            slopes.append(slopes[-1] @ stage.basis)
        shares = np.zeros(self._count)
        for stage, own in zip(self._stages[::-1], slopes[::-1]):
            shares[stage.solved] = (own - shares[stage.later] @ stage.rest) @ stage.inverse
        return shares / np.where(self._lengths > 0, self._lengths, 1)


def _identity(size: int) -> Matrix:
    return scipy.sparse.eye_array(size, format="csr")


def _next_stage(matrix: Matrix, preference: Floats) -> _Stage:
    if isinstance(matrix, np.ndarray):
        return _by_qr(matrix)
    counts = np.diff(matrix.indptr)
    columns = np.flatnonzero(np.bincount(matrix.indices))
    numbers = len(counts) * len(columns)
    is_single = counts == 1
    if is_single.any():
        return _by_pivots(matrix, is_single, preference)
    if counts.min() > LONG_ROW and are_few_long_rows(len(counts), len(columns)):
        return _by_rotations(matrix)
    if numbers <= _FEW_NUMBERS or (matrix.nnz > _FULL * numbers and numbers < _MOST_NUMBERS):
        return _within(_by_qr(dense(matrix[:, columns])), columns, matrix.shape[1])
    return _by_pivots(matrix, counts <= max(LONG_ROW, counts.min()), preference)


def _substituted(stage: _Stage) -> tuple[Matrix, Mask]:
    """The later rows in the next variables, and which of them have anything left."""
    matrix = scipy.sparse.csr_array(stage.rest @ stage.basis)
    lengths = np.repeat(row_norms(stage.rest), np.diff(matrix.indptr))
    matrix.data[np.abs(matrix.data) <= _RANK * lengths] = 0
    matrix.eliminate_zeros()
    remains = np.diff(matrix.indptr) > 0
    return matrix[remains], remains


def _by_qr(matrix: Floats) -> _Stage:
    """All the rows at once, by least squares."""
    count, size = matrix.shape
    lengths = row_norms(matrix)
    q, r, order = scipy.linalg.qr(matrix / lengths[:, None], mode="economic", pivoting=True)
    rank = int(np.sum(np.abs(r.diagonal()) > _RANK * abs(r[0, 0])))
    pivots, others = np.split(order, [rank])
    by_place = np.argsort(others)
    kept = others[by_place]
    inverse = np.zeros((size, count))
    right = np.hstack([q[:, :rank].T / lengths, r[:rank, rank:][:, by_place]])
    solved = scipy.linalg.blas.dtrsm(1, r[:rank, :rank], right)
    inverse[pivots] = solved[:, :count]
    ratios = solved[:, count:]
    basis = np.eye(size)[:, kept]
    basis[pivots] = np.where(np.abs(ratios) > _RANK, -ratios, 0)
    return _Stage(np.arange(count), inverse, basis, kept, np.empty(0, int), matrix[:0])


def _within(stage: _Stage, columns: Indices, size: int) -> _Stage:
    """A dense stage in some `columns`, as a sparse one in them all."""
    identity = _identity(size)
    others = np.flatnonzero(~np.isin(np.arange(size), columns, kind="table"))
    inverse, basis = (identity[:, columns] @ scipy.sparse.csr_array(each) for each in stage[1:3])
    basis = scipy.sparse.hstack([identity[:, others], basis], "csr")
    kept = np.append(others, columns[stage.kept])
    return _Stage(stage.solved, inverse, basis, kept, stage.later, identity[:0])


def _by_pivots(matrix: Matrix, candidates: Mask, preference: Floats) -> _Stage:
    """Rows that do not read each other's pivots, which are large and in columns seldom read."""
    count, size = matrix.shape
    columns = matrix.indices
    rows = np.repeat(np.arange(count), np.diff(matrix.indptr))
    degrees = np.bincount(columns, minlength=size)
    merit = np.abs(matrix.data) / np.sqrt(degrees[columns])
    is_best = merit == np.maximum.reduceat(merit, matrix.indptr[:-1])[rows]
    entry = np.empty(count, int)
    entry[rows[is_best]] = np.flatnonzero(is_best)
    pivots = columns[entry]

    rank = preference + scrambled(count) / (count * count)
    best = np.full(size, -np.inf)
    np.maximum.at(best, pivots[candidates], rank[candidates])
    owner = np.full(size, NONE)
    winners = np.flatnonzero(candidates & (rank == best[pivots]))
    owner[pivots[winners]] = winners
    clashes = (owner[columns] != NONE) & (owner[columns] != rows)
    first = rows[clashes]
    second = owner[columns[clashes]]
    shuffled = scrambled(count)
    worse = np.where(shuffled[first] < shuffled[second], first, second)
    chosen = independent_set(worse, first + second - worse, owner[pivots] == np.arange(count))

    solved = np.flatnonzero(chosen)
    entries = 1 / matrix.data[entry[solved]], (pivots[solved], np.arange(len(solved)))
    inverse = scipy.sparse.csr_array(entries, (size, len(solved)))
    kept = np.flatnonzero(np.diff(inverse.indptr) == 0)
    free = _identity(size)[:, kept]
    basis = free - inverse @ (matrix[solved] @ free)
    return _Stage(solved, inverse, basis, kept, np.flatnonzero(~chosen), matrix[~chosen])


def _by_rotations(matrix: Matrix) -> _Stage:
    """The first row, by Givens' rotations of its entries in pairs. A sum gets Haar's basis."""
    count, size = matrix.shape
    identity = _identity(size)
    columns = matrix.indices[: matrix.indptr[1]]
    slopes = matrix.data[: matrix.indptr[1]]
    others = np.flatnonzero(~np.isin(np.arange(size), columns, kind="table"))
    parts = [identity[others]]
    along = identity[columns]
    while len(slopes) > 1:
        even = len(slopes) // 2 * 2
        lengths = np.hypot(slopes[:even:2], slopes[1:even:2])
        cosines = slopes[:even:2] / lengths
        sines = slopes[1:even:2] / lengths
        left = along[:even:2]
        right = along[1:even:2]
        parts.append(scaled(left, sines) - scaled(right, cosines))
        merged = scaled(left, cosines) + scaled(right, sines)
        along = scipy.sparse.vstack([merged, along[even:]], "csr")
        slopes = np.append(lengths, slopes[even:])
    basis = scipy.sparse.vstack(parts).T.tocsr()
    kept = np.append(others, np.full(len(columns) - 1, NONE))
    inverse = (along / slopes[0]).T.tocsr()
    return _Stage(np.zeros(1, int), inverse, basis, kept, np.arange(1, count), matrix[1:])
