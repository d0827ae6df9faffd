"""The Hessian at one point, made ready for the many products of conjugate gradients."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from .designs import positions
from .terms import Term, diagonal_of

_MOST_FULL = 32  # each costs a product at every point
_NONE: Mask = np.zeros((), bool)


class Operator(NamedTuple):
    times: Callable[[Floats], Floats]
    diagonal: Floats
    floor: Floats | None = None  # H − diag(floor) is known to be positive semidefinite
    full: Mask = _NONE  # the coordinates that every row uses, such as an intercept
    border: Floats | None = None  # their rows of H
    # Each row of each has coordinates whose common shift only the prior resists, as in a softmax.
    # One past the last stands for a coordinate that is held.
    shifts: tuple[Indices, ...] = ()

    @classmethod
    def if_diagonal(cls, term: Term, x: Floats, index: Indices | None) -> "Operator | None":
        """That of a term such as a prior that is independent for each parameter."""
        diagonal = diagonal_of(term, x)
        if diagonal is None:
            return None
        diagonal = diagonal if index is None else diagonal[index]
        return cls(partial(np.multiply, diagonal), diagonal, diagonal)

    @classmethod
    def sum(cls, parts: Sequence["Operator"]) -> "Operator":
        floors = [part.floor for part in parts if part.floor is not None]

        def times(vector: Floats) -> Floats:
            return reduce(np.add, (part.times(vector) for part in parts))

        diagonal = np.sum([part.diagonal for part in parts], axis=0)
        full = reduce(np.logical_or, (part.full for part in parts))
        full = full & (full.cumsum() <= _MOST_FULL)
        border = [times(np.eye(1, len(full), k)[0]) for k in np.flatnonzero(full).tolist()]
        floor = np.sum(floors, axis=0) if len(floors) == len(parts) else None
        shifts = next((part.shifts for part in parts if part.shifts), ())
        return cls(times, diagonal, floor, full, np.array(border) if border else None, shifts)

    def among(self, index: Indices | None) -> "Operator":
        """With any other coordinates held."""
        if index is None or len(index) == len(self.diagonal):
            return self

        def times(part: Floats) -> Floats:
            whole = np.zeros(len(self.diagonal))
            whole[index] = part
            return self.times(whole)[index]

        floor = None if self.floor is None else self.floor[index]
        place = positions(index, len(self.diagonal))
        shifts = tuple(place[each] for each in self.shifts)
        full = np.broadcast_to(self.full, self.diagonal.shape)[index]
        return Operator(times, self.diagonal[index], floor, full, shifts=shifts)
