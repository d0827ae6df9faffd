"""Tall matrices, dense or sparse alike."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy

from .common import Floats

Matrix: TypeAlias = Any  # a NumPy array or SciPy's `csr_array`, which have no type in common

_SQUARABLE = 1e-8  # the least eigenvalue of AᵀA over the largest, at which it keeps half its digits
_NUMBERS_AT_ONCE = 2**20


def dense(matrix: Matrix) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stacked(parts: Sequence[Matrix]) -> Matrix:
    """One above another; sparse if the first is."""
    if isinstance(parts[0], np.ndarray):
        return np.vstack(list(map(dense, parts)))
    return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, parts)), "csr")


def scaled(matrix: Matrix, factors: Floats) -> Matrix:
    """With each row times its factor."""
    if isinstance(matrix, np.ndarray):
        return matrix * factors[:, None]
    return scipy.sparse.diags_array(factors) @ matrix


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
