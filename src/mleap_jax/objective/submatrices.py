"""The Hessian on a working set, kept so that the next working set asks only for what is new."""

from collections.abc import Callable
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
        likely = likely[~np.isin(likely, index)]
        is_new = ~np.isin(likely, self.coordinates)
        room = -np.count_nonzero(~np.isin(index, self.coordinates)) % stride
        likely = likely[~is_new | (is_new.cumsum() <= room)]
        return np.append(likely, np.setdiff1d(self.coordinates, np.append(index, likely)))

    def extended(
        self, x: Floats, index: Indices, stride: int, columns: Callable[[Indices], Floats]
    ) -> "Submatrix":
        """For another `index`, given the `columns` at any `stride` places in it."""
        hessian = np.zeros((len(index), len(index)))
        is_real = index < len(x)
        is_known = is_real & np.isin(index, self.coordinates)
        known = self.coordinates.searchsorted(index[is_known])
        hessian[np.ix_(is_known, is_known)] = self.hessian[np.ix_(known, known)]
        new = np.flatnonzero(is_real & ~is_known)
        for first in range(0, len(new), stride):
            places = new[first : first + stride]
            found = columns(np.resize(places, stride))[:, : len(places)]
            hessian[places] = found.T
            hessian[:, places] = found
        return Submatrix(np.array(x), index, hessian)
