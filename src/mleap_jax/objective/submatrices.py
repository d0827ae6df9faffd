"""The Hessian on a working set, kept so that the next working set asks only for what is new."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices


class Submatrix(NamedTuple):
    """Its `coordinates` are in order, and are padded with the size of `x`."""

    x: Floats
    coordinates: Indices
    hessian: Floats

    @classmethod
    def empty(cls) -> "Submatrix":
        return cls(np.empty(0), np.empty(0, int), np.empty((0, 0)))

    def spare(self, index: Indices, likely: Indices, stride: int) -> Indices:
        """Others to fetch with `index`, best first, that cost no further `stride` of columns."""
        is_in = partial(np.isin, kind="table")
        likely = likely[~is_in(likely, index)]
        is_new = ~is_in(likely, self.coordinates)
        room = -np.count_nonzero(~is_in(index, self.coordinates)) % stride
        likely = likely[~is_new | (is_new.cumsum() <= room)]
        is_listed = is_in(self.coordinates, np.append(index, likely))
        return np.append(likely, self.coordinates[~is_listed])

    def extended(
        self, x: Floats, index: Indices, columns: Callable[[Indices], Floats]
    ) -> "Submatrix":
        """For another `index`, given the `columns` at any places in it."""
        if np.array_equal(index, self.coordinates):
            return self._replace(x=np.array(x))
        is_real = index < len(x)
        is_known = is_real & np.isin(index, self.coordinates)
        known = np.where(is_known, self.coordinates.searchsorted(index), len(self.coordinates))
        hessian = np.pad(self.hessian, (0, 1)).take(known, 0).take(known, 1)
        new = np.flatnonzero(is_real & ~is_known)
        if len(new):
            found = columns(new)
            hessian[new] = found.T
            hessian[:, new] = found
        return Submatrix(np.array(x), index, hessian)
