"""Conjugate gradients with a Hessian, preconditioned by what is known of its structure."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices
from ..linalg.iterative import inner, iterates
from ..objective.operators import Operator

_SINGULAR = 1e-12  # an eigenvalue of the full columns' correlations that is only rounding
_LEAST_LEFT = 1e-3  # of another column's curvature, once they have been taken out of it

Until = Callable[[Floats], bool]


class Solved(NamedTuple):
    solution: Floats
    left: float  # the share of the squared residual
    downhill: Floats | None = None  # a direction of negative curvature, if one ended the search


def conjugate_gradients(
    operator: Operator,
    unit: Floats,
    damping: float,
    right: Floats,
    target: float,
    steps: int,
    until: Until | None = None,
) -> Solved:
    """Solve with H + `damping` in these units. A coordinate whose unit is 0 is held.

    They stop when only the `target` share of the squared residual is left, or at a solution that
    satisfies `until`.
    """
    centring = _centring(operator, unit, damping)
    shifts = [_Shifts.of(operator, each, unit, damping) for each in operator.shifts]

    def precondition(residual: Floats) -> Floats:
        return sum((each.solved(residual) for each in shifts), centring(residual))

    def times(direction: Floats) -> Floats:
        return unit * operator.times(unit * direction) + damping * direction

    first = inner(right, right)
    for number, latest in enumerate(iterates(times, precondition, right)):
        left = inner(latest.residual, latest.residual)
        if left <= target * first or number == steps or (until and until(latest.solution)):
            break
    return Solved(latest.solution, left and left / first, latest.downhill)


def _centring(operator: Operator, unit: Floats, damping: float) -> Callable[[Floats], Floats]:
    """Exact in the full columns, and diagonal in what they leave of the others.

    With an intercept that is centring the design, which halves the steps and fills nothing in.
    """
    if operator.border is None or not (kept := unit[operator.full] > 0).any():
        return lambda residual: residual
    full = np.flatnonzero(operator.full)[kept]
    rows = operator.border[kept] * unit * unit[full, None]
    curvature, axes = np.linalg.eigh(rows[:, full] + damping * np.eye(len(full)))
    root = axes / np.sqrt(np.where(curvature > _SINGULAR, curvature, 1))
    rows = np.einsum("ab,an->bn", root, rows)
    rows[:, full] = 0
    left = np.maximum(1 + damping - (rows**2).sum(axis=0), _LEAST_LEFT)

    def precondition(residual: Floats) -> Floats:
        shares = residual[full] @ root
        result = (residual - np.einsum("b,bn->n", shares, rows)) / left
        result[full] = root @ (shares - np.einsum("bn,n->b", rows, result))
        return result

    return precondition


class _Shifts(NamedTuple):
    """Directions with far less curvature than the diagonal suggests, each solved for by itself."""

    coordinates: Indices
    directions: Floats  # each with a curvature of 1

    @classmethod
    def of(
        cls, operator: Operator, coordinates: Indices, unit: Floats, damping: float
    ) -> "_Shifts":
        floor = np.zeros(len(unit)) if operator.floor is None else operator.floor
        coordinates = coordinates[
            np.append((unit > 0) & (floor > 0), False)[coordinates].all(axis=1)
        ]
        directions = 1 / unit[coordinates]
        curvature = (floor[coordinates] + damping * directions**2).sum(axis=1, keepdims=True)
        return cls(coordinates, directions / np.sqrt(curvature))

    def solved(self, residual: Floats) -> Floats:
        result = np.zeros(len(residual))
        lengths = np.vecdot(residual[self.coordinates], self.directions)
        result[self.coordinates] = lengths[:, None] * self.directions
        return result
