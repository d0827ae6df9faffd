"""Conjugate gradients: Nocedal and Wright, Numerical Optimization, algorithm 5.3."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..common import Floats

Product = Callable[[Floats], Floats]

_ROUNDS = 2  # of as many steps as there are unknowns; one would do but for rounding
_SINGULAR = 1e-9  # a curvature, beside the identity's


class Iterate(NamedTuple):
    solution: Floats
    residual: Floats
    size: float  # the squared residual, in the preconditioner's metric
    downhill: Floats | None = None  # a direction of negative curvature, which ends the search


def iterates(times: Product, precondition: Product, right: Floats) -> Iterator[Iterate]:
    """From zero, for as long as they are asked for."""
    solution = np.zeros_like(right)
    residual = right
    direction = precondition(right)
    size = inner(right, direction)
    while True:
        yield Iterate(solution, residual, size)
        image = times(direction)
        curvature = inner(direction, image)
        if not curvature > 0:
            yield Iterate(solution, residual, size, direction)
            return
        solution = solution + size / curvature * direction
        residual = residual - size / curvature * image
        onward = precondition(residual)
        size, previous = inner(residual, onward), size
        direction = onward + size / previous * direction


def inner(first: Floats, second: Floats) -> float:
    """Not by BLAS, whose threads go on spinning, on cores that the next product needs."""
    return float(np.einsum("i,i", first, second))


def solve_each(times: Product, right: Floats, tolerance: float) -> Floats:
    """The same for a stack of small systems near the identity, a row for each.

    They may be indefinite. One that is singular is solved in its other directions.
    """
    solution = np.zeros_like(right)
    residual = direction = right
    size = np.vecdot(right, right)
    enough = tolerance**2 * size
    for _ in range(_ROUNDS * right.shape[1]):
        is_going = size > enough
        if not is_going.any():
            break
        image = times(direction)
        curvature = np.vecdot(direction, image)
        is_going &= np.abs(curvature) > _SINGULAR * np.vecdot(direction, direction)
        length = np.where(is_going, size / curvature, 0)[:, None]
        solution += length * direction
        residual = residual - length * image
        size, previous = np.vecdot(residual, residual) * is_going, size
        direction = residual + np.where(is_going, size / previous, 0)[:, None] * direction
    return solution
