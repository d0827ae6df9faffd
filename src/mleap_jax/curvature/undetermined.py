"""The directions in which the data say nothing, and so what can still be estimated."""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..matrices import Matrix, row_norms

# A component of a direction below this share of the largest is error: for a straight flat
# direction, which is found exactly, and for one that escapes or bends, which is not.
EXACT, INEXACT = 1e-7, 1e-4


class Undetermined(NamedTuple):
    """A function is estimable if it is constant along all the `directions`."""

    directions: Floats  # columns, whose largest component is about one `unit`
    unit: Floats  # each coordinate's standard error with the others held
    tolerance: float  # in those units: a smaller component is error in the direction

    @classmethod
    def of(cls, directions: Floats, unit: Floats, tolerance: float) -> "Undetermined":
        largest = np.abs(directions / unit[:, None]).max(axis=0)
        return cls(directions[:, largest > 0] / largest[largest > 0], unit, tolerance)

    @property
    def cleaned(self) -> Floats:
        """With the components that are only error set to zero."""
        real = np.abs(self.directions) > self.tolerance * self.unit[:, None]
        return np.where(real, self.directions, 0.0)

    def estimable(self, jacobian: Matrix) -> Mask:
        """For each row, which is the gradient of one function."""
        change = np.abs(jacobian @ self.directions).max(axis=1, initial=0)
        return np.asarray(change <= self.tolerance * row_norms(jacobian, self.unit))
