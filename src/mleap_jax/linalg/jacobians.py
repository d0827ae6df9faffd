"""A sparse Jacobian from a few forward derivatives: Curtis, Powell and Reid (1974).

Entries that no result reads together share a colour, and one derivative serves them all.
"""

from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Indices, Mask
from .colouring import vertex_colours
from .pattern import NONE, Pattern


class Compression(NamedTuple):
    colours: Indices  # by entry; `NONE` if its slopes are not wanted

    @classmethod
    def of(cls, together: Pattern, wanted: Mask, border: Mask) -> "Compression":
        """Given which entries are read `together`. Each of the `border` has a colour to itself."""
        pattern = together.without(border)
        shared = vertex_colours(pattern.rows, pattern.columns, pattern.size)
        colours = np.where(wanted, shared, NONE)
        colours[border] = colours.max() + 1 + np.arange(border.sum())
        return cls(colours)

    @property
    def directions(self) -> int:
        return int(self.colours.max()) + 1

    @property
    def seeds(self) -> Floats:
        """As columns."""
        return (self.colours[:, None] == np.arange(self.directions)) * 1.0

    def jacobian(self, reads: Indices, slopes: Floats) -> "scipy.sparse.csr_array":
        """From the entries that each result `reads`, padded, and its `slopes` along the seeds."""
        results, places = np.nonzero(reads != NONE)
        entries = reads[results, places]
        found = slopes[results, self.colours[entries]], (results, entries)
        jacobian = scipy.sparse.csr_array(found, (len(reads), len(self.colours)))
        jacobian.eliminate_zeros()
        return jacobian
