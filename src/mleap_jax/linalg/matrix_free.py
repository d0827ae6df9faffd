"""A symmetric matrix that is known by its products, beside a sparse one that is somewhat like it.

Whatever is added to it is added to its likeness, which preconditions conjugate gradients. So the
stiff terms of an interior-point method cost them no steps.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import scipy

from ..common import Floats, Shape
from .iterative import Product, inner, iterates

_ACCURACY = 1e-7  # of the residual, in the norm of the likeness; one refinement squares it
_MOST_STEPS = 1000


@dataclass(frozen=True)
class MatrixFree:
    times: Product
    likeness: Any  # a `csr_array`

    @property
    def shape(self) -> Shape:
        return tuple(self.likeness.shape)

    def diagonal(self) -> Floats:
        return np.asarray(self.likeness.diagonal())

    def sum(self) -> float:
        return float(self.likeness.sum())

    def __matmul__(self, vector: Floats) -> Floats:
        return self.times(vector) if vector.any() else vector

    def __add__(self, other: Any) -> "MatrixFree":
        return MatrixFree(lambda vector: self @ vector + other @ vector, self.likeness + other)

    def __sub__(self, other: Any) -> "MatrixFree":
        return self + -other

    def congruent(self, basis: Any) -> "MatrixFree":
        basis = scipy.sparse.csr_array(basis)
        likeness = (basis.T @ (self.likeness @ basis)).tocsr()
        return MatrixFree(lambda vector: self @ (basis @ vector) @ basis, likeness)

    def solve(self, roughly: Product, right: Floats) -> Floats:
        """Given a way to solve `roughly`, with the likeness. NaN if it proves indefinite."""
        target = _ACCURACY**2 * inner(right, roughly(right))
        for latest in islice(iterates(self.times, roughly, right), _MOST_STEPS):
            if latest.size <= target:
                break
        return latest.solution if latest.downhill is None else latest.solution + np.nan
