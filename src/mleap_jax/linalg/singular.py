"""The null space of a sparse positive semi-definite matrix."""

import numpy as np
import scipy

from ..common import Floats, Indices, TooLargeError
from .factor import Factor
from .ordering import Ordering
from .pattern import Pattern

_RIDGE = 30  # times the largest eigenvalue that counts as zero, which lets the matrix be factored
_SPARE_VECTORS = 2  # which take up the least eigenvalues that are not zero
_ITERATIONS = 3
_MOST_NUMBERS = 2**27  # in a basis, which is 1 GiB


def null_space(
    pattern: Pattern, ordering: Ordering, values: Floats, epsilon: float
) -> Floats | None:
    """A basis as rows, by inverse iteration; None if the matrix has a negative eigenvalue.

    `values` are by slot, and have the relative error `epsilon`. Pivots would not do: the one that
    stands for a null vector collects the rounding of all the others.
    """
    size = pattern.size
    diagonal = values[:size]
    is_linked = values[size:-1] != 0
    ends = np.append(pattern.rows[is_linked], pattern.columns[is_linked])
    if (diagonal < 0).any() or not diagonal[ends].all():
        return None
    unit = np.where(diagonal > 0, diagonal, 1) ** -0.5
    scaled = values * np.concatenate([unit**2, unit[pattern.rows] * unit[pattern.columns], [0]])
    matrix = pattern.matrix(scaled).tocsr()
    zero = epsilon * max(abs(matrix).sum(axis=1).max(), 1)
    scaled[:size] += _RIDGE * zero
    factor = Factor(ordering, scaled, epsilon=0.0)
    if not factor.definite:
        return None
    nullity = round(_RIDGE * zero * factor.inverse()[:size].sum())  # or more, but no less
    if not nullity:
        return np.empty((0, size))
    if nullity * size > _MOST_NUMBERS:
        raise TooLargeError(
            f"A matrix of {size:,} entries is flat in {nullity:,} directions, which would not fit "
            "in memory. Drop the entries that nothing determines, or give them a proper density."
        )
    count = min(nullity + _SPARE_VECTORS, size)
    basis: Floats = np.random.default_rng(0).standard_normal((count, size))
    for _ in range(_ITERATIONS):
        basis = orthonormal(factor.solve(basis))
    eigenvalues, axes = np.linalg.eigh(basis @ (matrix @ basis.T))
    return axes[:, eigenvalues < zero].T @ basis * unit


def orthonormal(rows: Floats) -> Floats:
    """With the same span. They must be independent."""
    return np.linalg.qr(rows.T)[0].T


def pins(null: Floats) -> Indices:
    """An entry for each row of a null space. With those held, the matrix is definite."""
    if not len(null):
        return np.empty(0, int)
    return scipy.linalg.qr(null, mode="r", pivoting=True)[1][: len(null)]
