"""Kinks that are multiples of each other, of which only the sum is a valley or a ridge.

Rows with one covariate share a broken stick's knot, and pull on it in both directions.
"""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..matrices import Matrix, row_norms
from ..objective.generic import generic

_CANCELLED = 1e-9  # of the weights that meet on one kink


class Duplicates(NamedTuple):
    weights: Floats  # each leader has those of all that follow it, and they have none
    leader: Indices | slice
    orientation: Floats | float  # the sign of each one's multiple of its leader

    @classmethod
    def of(cls, arguments: Floats, weights: Floats, slopes: Matrix, chosen: Mask) -> "Duplicates":
        """Among the `chosen` kinks. With no ridge among them there is nothing to cancel."""
        if not (weights[chosen] < 0).any():
            return cls(weights, slice(None), 1.0)
        unit = np.nan_to_num(1 / row_norms(slopes.T), posinf=1)
        size, shape = ((slopes @ (unit * generic(len(unit)) ** k))[chosen] for k in (1, -np.e))
        size = np.where(size == 0, 1, size)
        keys = (arguments[chosen] / size + 1j * (shape / size)).astype(np.complex64)
        _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
        ratio = size / size[firsts][group]
        own = weights[chosen] * np.abs(ratio)
        net = np.bincount(group, own)
        leaders = np.flatnonzero(chosen)[firsts]
        merged = np.where(chosen, 0, weights)
        merged[leaders] = net * (np.abs(net) > _CANCELLED * np.bincount(group, np.abs(own)))
        leader = np.arange(len(weights))
        leader[chosen] = leaders[group]
        orientation = np.ones(len(weights))
        orientation[chosen] = np.sign(ratio)
        return cls(merged, leader, orientation)
