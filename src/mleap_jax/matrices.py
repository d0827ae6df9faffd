"""Tall matrices, dense or sparse alike."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy

from .common import Floats, Indices

Matrix: TypeAlias = Any  # a NumPy array or SciPy's `csr_array`, which have no type in common

_SQUARABLE = 1e-8  # the least eigenvalue of AᵀA over the largest, at which it keeps half its digits
_NUMBERS_AT_ONCE = 2**20
_SMALL = 2**15  # numbers, which NumPy passes over in the time that SciPy takes to begin


def dense(matrix: Matrix) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stacked(parts: Sequence[Matrix]) -> Matrix:
    """One above another. It is dense if it is small, or mostly of dense parts."""
    if len(parts) == 1:
        return parts[0]
    rows = sum(part.shape[0] for part in parts)
    of_dense = sum(len(part) for part in parts if isinstance(part, np.ndarray))
    if 2 * of_dense >= rows or rows * parts[0].shape[1] <= _SMALL:
        return np.vstack(list(map(dense, parts)))
    return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, parts)), "csr")


def scaled(matrix: Matrix, factors: Floats) -> Matrix:
    """With each row times its factor."""
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, None]
    rows = matrix.tocsr()
    entries = rows.data * factors.repeat(np.diff(rows.indptr)), rows.indices, rows.indptr
    return scipy.sparse.csr_array(entries, rows.shape, copy=True)


def gram(matrix: Matrix) -> Floats:
    return dense(matrix.T @ matrix)


def row_norms(matrix: Matrix, unit: Floats | None = None) -> Floats:
    """With each column times any `unit`. The columns' own are those of `matrix.T`."""
    squares = np.ones(matrix.shape[1]) if unit is None else unit**2
    if isinstance(matrix, np.ndarray):
        return np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, squares))
    return np.sqrt((matrix * matrix) @ squares)


def singular_axes(
    *parts: Matrix, unit: Floats | float = 1.0, square: Floats | None = None
) -> tuple[Floats, Floats]:
    """The singular values, one for each column, and the right singular vectors as columns.

    The matrix is the stacked `parts`, with each column times its `unit`. Its `square` may be given.
    """
    square = sum(map(gram, parts)) * np.outer(unit, unit) if square is None else square
    values, axes = np.linalg.eigh(square)
    if values[0] > _SQUARABLE * values[-1]:
        return np.sqrt(values), axes
    triangle = np.zeros_like(square)
    step = max(_NUMBERS_AT_ONCE // len(square), len(square))
    for part in parts:
        for start in range(0, part.shape[0], step):
            rows = dense(part[start : start + step]) * unit
            triangle = np.asarray(np.linalg.qr(np.vstack([triangle, rows]), "r"))
    _, values, transposed = np.linalg.svd(triangle)
    return values, transposed.T


def in_units(matrix: Matrix, unit: Floats) -> Matrix:
    """With each column times its `unit`."""
    if isinstance(matrix, np.ndarray):
        return matrix * unit
    entries = matrix.data * unit[matrix.indices], matrix.indices, matrix.indptr
    return scipy.sparse.csr_array(entries, matrix.shape, copy=True)


def with_diagonal(matrix: Matrix, added: Floats) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix + np.diag(added)
    return matrix + scipy.sparse.diags_array(added, format="csr")


def is_finite(matrix: Matrix) -> bool:
    return bool(np.isfinite(matrix.sum()))


def largest_in_rows(matrix: Matrix) -> tuple[Indices, Floats]:
    """The column and the value of each one's entry of greatest size; both 0 if it has none."""
    if isinstance(matrix, np.ndarray):
        columns = np.abs(matrix).argmax(axis=1)
        return columns, matrix[np.arange(len(matrix)), columns]
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    sizes, values = np.zeros((2, matrix.shape[0]))
    np.maximum.at(sizes, rows, np.abs(matrix.data))
    is_largest = np.abs(matrix.data) == sizes[rows]
    columns = np.zeros(len(sizes), int)
    columns[rows[is_largest]] = matrix.indices[is_largest]
    values[rows[is_largest]] = matrix.data[is_largest]
    return columns, values
