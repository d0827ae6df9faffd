"""SciPy's sparse matrices, in the one form that the library reads."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from .common import Array, Floats, Indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Compressed(NamedTuple):
    """The arrays of a CSR matrix. Row i's entries lie from `starts[i]` to `starts[i + 1]`."""

    values: Array
    columns: Array
    starts: Array

    @classmethod
    def of(cls, matrix: "csr_array") -> "Compressed":
        return cls(matrix.data, matrix.indices, matrix.indptr)

    def rows(self, index: Indices, width: int) -> "csr_array":
        """Those rows, which share this matrix's memory if they are consecutive."""
        first = int(index[0]) if len(index) else 0
        if not np.array_equal(index, np.arange(first, first + len(index))):
            return self.matrix(width)[index]
        starts = self.starts[first : first + len(index) + 1]
        entries = slice(starts[0], starts[-1])
        run = Compressed(self.values[entries], self.columns[entries], starts - starts[0])
        return run.matrix(width)

    def matrix(self, width: int) -> "csr_array":
        return self._viewed(scipy.sparse.csr_array((len(self.starts) - 1, width)))

    def transpose(self, width: int) -> Any:
        return self._viewed(scipy.sparse.csc_array((width, len(self.starts) - 1)))

    def _viewed(self, empty: Any) -> Any:
        """SciPy's constructors, and so `.T`, would copy arrays that are part of larger ones."""
        empty.data, empty.indices, empty.indptr = self
        return empty


def is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and scipy.sparse.issparse(value)


def as_csr(value: Any, label: str) -> "csr_array":
    """With float64 values and no repeated entry. What is like that already is not copied."""
    if value.ndim != 2 or value.dtype.kind not in "biuf":
        raise TypeError(
            f"{label} is sparse, so it must be a matrix of real numbers, but it has shape "
            f"{value.shape} and type {value.dtype}."
        )
    matrix = scipy.sparse.csr_array(value)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    matrix.data = np.ascontiguousarray(matrix.data, float)
    return matrix


def transposed(matrix: "csr_array") -> Any:
    return Compressed.of(matrix).transpose(matrix.shape[1])


def with_values(matrix: "csr_array", values: np.ndarray) -> "csr_array":
    return Compressed.of(matrix)._replace(values=values).matrix(matrix.shape[1])


def places(matrix: "csr_array", entries: Indices) -> tuple[Indices, Indices]:
    """The row and the column of each of these stored entries."""
    return np.searchsorted(matrix.indptr, entries, "right") - 1, matrix.indices[entries]


def without_gaps(matrix: "csr_array", label: str, weights: Floats | None) -> "csr_array":
    """Refuse what is not finite in a row that counts, and make it 0 in one that does not."""
    finite = np.isfinite(matrix.data)
    if finite.all():
        return matrix
    rows, columns = places(matrix, entries := np.flatnonzero(~finite))
    for k in np.flatnonzero(np.ones(len(rows)) if weights is None else weights[rows])[:1]:
        raise ValueError(
            f"{label} is {matrix.data[entries[k]]} in row {rows[k]}, column {columns[k]}. Fill in "
            "or remove such rows, or give them weight 0."
        )
    return with_values(matrix, np.where(finite, matrix.data, 0))
