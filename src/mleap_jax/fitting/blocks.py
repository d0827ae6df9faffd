"""The part of a covariance that comes from small, independent blocks, such as each group's effects.

The root of its inverse is as sparse as the Hessian, so it is held as it is. A `Precision` has the
same methods, and must solve for what this multiplies.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices
from ..linalg.pattern import NONE
from ..matrices import Matrix
from ..parameters import Layout

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class BlockRoot(NamedTuple):
    """It adds `root @ root.T` to the covariance of the user's entries."""

    root: "csr_array"
    model_root: "csr_array"  # the same from the Hessian, if `root` is a robust one
    free_root: Floats  # that in free coordinates, with a column for each place in a block
    overlap: Floats | None = None  # O adds O Rᵀ + R Oᵀ, for the dense root R from the Hessian

    @property
    def bread(self) -> "BlockRoot":
        return self._replace(root=self.model_root, overlap=None)

    @property
    def rank(self) -> int:
        return len(np.unique(self.model_root.indices))

    @property
    def variances(self) -> Floats:
        return (self.root**2).sum(axis=1)

    def variances_of(self, jacobian: Matrix) -> Floats:
        return ((scipy.sparse.csr_array(jacobian) @ self.root) ** 2).sum(axis=1)

    def covariance_of(self, jacobian: Matrix | None = None) -> Floats:
        root = self.root if jacobian is None else scipy.sparse.csr_array(jacobian) @ self.root
        return (root @ root.T).toarray()

    def dense_roots(self, layout: Layout) -> tuple[Floats, Floats]:
        _, free_root = self.directions(layout)
        used = np.unique(free_root.indices)
        return self.model_root[:, used].toarray(), free_root[:, used].toarray()

    def directions(self, layout: Layout) -> tuple[Indices, "csr_array"]:
        of_coordinate, of_entry = layout.ties()
        entries, columns = self.model_root.nonzero()
        of_tie = np.full(layout.size, NONE)
        of_tie[of_entry[entries]] = columns // self.free_root.shape[1]
        blocks = np.where(self.free_root.any(axis=1), of_tie[of_coordinate], NONE)
        return blocks, by_blocks(self.free_root, blocks)

    def robust(self, scores: "csr_array", overlap: Floats) -> "BlockRoot":
        return self._replace(root=self.model_root @ scores.T, overlap=self.model_root @ overlap)


def by_blocks(columns: Floats, block: Indices) -> "csr_array":
    """A sparse matrix in which each block has a copy of these columns for its own rows."""
    rows = np.nonzero(columns)
    width = columns.shape[1]
    places = rows[0], block[rows[0]] * width + rows[1]
    shape = len(columns), (block.max(initial=0) + 1) * width
    return scipy.sparse.csr_array((columns[rows], places), shape=shape)
