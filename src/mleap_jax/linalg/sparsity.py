"""The shape of a sparse Hessian: a pattern, and a dense border of a few coordinates.

    H = [[D, C], [Cᵀ, A]]

D, the interior, is held by slot. Eliminating it leaves the Schur complement A − CᵀD⁻¹C.
"""

from functools import cached_property

import numpy as np

from ..common import Floats, Indices, Mask
from ..plan import Limits
from .factor import Factor
from .ordering import Ordering, order
from .pattern import NONE, Pattern

_SMALL_BLOCK = 16  # coordinates; a larger block must be fully linked to be held as a matrix
_PADDING = 16  # times the entries of the blocks, which they may take when all are as wide


class Sparsity:
    """The `pattern` has no link at the `border`. `kinds` gives each coordinate's leaf."""

    def __init__(
        self, pattern: Pattern, border: Mask, kinds: Indices, limits: Limits, in_blocks: bool = True
    ) -> None:
        """Unless it may be `in_blocks`, it is factored as a whole even if it falls into some."""
        self._in_blocks = in_blocks
        self.pattern = pattern
        self.border = border
        self.kinds = kinds
        self._limits = limits
        self._latest: tuple[Floats, Factor] | None = None

    @cached_property
    def ordering(self) -> Ordering:
        return order(self.pattern, self.kinds, largest=self._limits.front)

    @property
    def widest_dense(self) -> int:
        """The order of the largest dense matrix in a solve."""
        return max(self.ordering.widest_front, int(self.border.sum()))

    @cached_property
    def axes(self) -> Floats:
        """Those of the border, as columns."""
        return unit_columns(self.border)

    def holding(self, values: Floats, free: Mask) -> Floats:
        """The matrix among the `free` coordinates, and the identity elsewhere."""
        pattern = self.pattern
        is_kept = np.concatenate([free, free[pattern.rows] & free[pattern.columns], [False]])
        return np.where(is_kept, values, np.arange(pattern.length) < pattern.size)

    def factor(self, values: Floats, free: Mask, epsilon: float) -> Factor:
        """Of that. A quadratic loss gives the same matrix at every step, and to its verdict."""
        values = self.holding(values, free)
        if self._latest is None or not np.array_equal(values, self._latest[0]):
            self._latest = None  # so that two are not held at once
            self._latest = values, Factor(self.ordering, values, epsilon)
        return self._latest[1]

    def among(self, index: Indices) -> tuple["Sparsity", Indices]:
        """That of some coordinates, which rise; and the slots here that its own stand for."""
        whole = self.pattern
        place = np.full(whole.size, NONE)
        place[index] = np.arange(len(index))
        rows = place[whole.rows]
        columns = place[whole.columns]
        kept = np.flatnonzero((rows != NONE) & (columns != NONE))
        pattern = Pattern(len(index), [rows[kept] * len(index) + columns[kept]])
        part = Sparsity(pattern, self.border[index], self.kinds[index], self._limits)
        return part, np.concatenate([index, whole.size + kept, [whole.spare]])

    @cached_property
    def blocks(self) -> Indices | None:
        """The small, independent set that each coordinate is in, or `NONE` for the border.

        None if the interior is linked, as a series or a lattice is.
        """
        if not self._in_blocks:
            return None
        pattern = self.pattern
        sizes = np.bincount(pattern.blocks[~self.border])
        widest = sizes.max(initial=0)
        if widest > max(_SMALL_BLOCK, pattern.degrees.max(initial=0) + 1):
            return None
        padded = np.count_nonzero(sizes) * widest**2
        if padded > _PADDING * (pattern.size + 2 * len(pattern.keys)):
            return None
        numbers = np.append(np.cumsum(sizes > 0) - 1, NONE)
        return numbers[np.where(self.border, NONE, pattern.blocks)]


def unit_columns(chosen: Mask) -> Floats:
    """The columns of the identity at the `chosen` places."""
    index = np.flatnonzero(chosen)
    columns = np.zeros((len(chosen), len(index)))
    columns[index, np.arange(len(index))] = 1
    return columns
