"""Which free coordinates make up each block of the Hessian, and which its border."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax.extend.core import Jaxpr

from ..common import Floats, Indices, Shape
from ..parameters import Layout
from ..tracing.effects import find_effects

_BASE = 32  # 2 to this power is far from overflowing float32
BORDER = -1  # the block of what is in none


@dataclass(frozen=True, eq=False)
class Effects:
    """No term of the loss has second derivatives across two blocks."""

    of_coordinate: Indices  # the block of each free coordinate
    of_entry: Indices  # and of each of the user's flat parameters
    one_a_term: bool  # each term of the likelihood uses a single block

    @classmethod
    def of(cls, layout: Layout, nlls: Sequence[Jaxpr], others: Sequence[Jaxpr]) -> "Effects | None":
        """Those common to the jaxprs that see data and the `others`, if there are any."""
        candidates = [
            (number, axis)
            for number, leaf in enumerate(layout.leaves)
            for axis in range(len(leaf.shape) - leaf.constraint.tied_axes)
            if leaf.shape[axis] > 1 and leaf.coordinates.stop > leaf.coordinates.start
        ]
        axes, one_a_term = find_effects([*nlls, *others], candidates, len(nlls))
        if not axes:
            return None
        coordinates, entries = np.full(layout.size, BORDER), np.full(len(layout.fixed), BORDER)
        for number, axis in axes.items():
            leaf = layout.leaves[number]
            entries[leaf.entries] = slices = _positions(leaf.shape, axis)
            coordinates[leaf.coordinates] = (
                _positions(leaf.free_shape, axis) if leaf.free is None else slices[leaf.free]
            )
        return cls(coordinates, entries, one_a_term)

    @cached_property
    def border(self) -> Indices:
        return np.flatnonzero(self.of_coordinate == BORDER)

    @cached_property
    def index(self) -> Indices:
        """The coordinates of each block, as a row. One past the last stands for none."""
        order = np.argsort(self.of_coordinate, kind="stable")[len(self.border) :]
        block = self.of_coordinate[order]
        place = np.arange(len(order)) - np.searchsorted(block, block)
        index = np.full((self.of_entry.max() + 1, place.max() + 1), len(self.of_coordinate))
        index[block, place] = order
        return index

    @property
    def width(self) -> int:
        """How many products with the Hessian reveal all of it."""
        return self.index.shape[1] + len(self.border)

    def seeds(self, border: Floats | None = None) -> Floats:
        """The directions for those: one for each place in a block, then the `border`'s."""
        size, places = len(self.of_coordinate), self.index.shape[1]
        seeds = np.zeros((size + 1, self.width))
        seeds[self.index, np.arange(places)] = 1
        if border is None:
            seeds[self.border, np.arange(places, self.width)] = 1
        else:
            kept = border[:, : len(self.border)]
            seeds[:size, places : places + kept.shape[1]] = kept
        return seeds[:size]

    def numbered(self, move: Floats) -> Floats:
        """`move` within the blocks, and then with each block's part times 2 to each of its digits.

        A power of two rounds nothing, so the ratios of the slopes are exact even in float32.
        """
        move, number = move * (self.of_coordinate != BORDER), self.of_coordinate.clip(0)
        return move[:, None] * np.column_stack(
            [np.ones(len(move)), 2.0 ** (number[:, None] // self._places % _BASE)]
        )

    def owners(self, scores: Floats) -> Indices:
        """The one block that each term uses, from its slopes along `numbered` directions."""
        digits = np.rint(np.log2(scores[:, 1:] / scores[:, :1]))
        numbers = np.nan_to_num(digits @ self._places, nan=BORDER)
        return numbers.clip(BORDER, len(self.index) - 1).astype(int)

    @cached_property
    def _places(self) -> Indices:
        """The value of each digit in a block's number."""
        return _BASE ** np.arange(len(np.base_repr(len(self.index), _BASE)))


def _positions(shape: Shape, axis: int) -> Indices:
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape).ravel()
