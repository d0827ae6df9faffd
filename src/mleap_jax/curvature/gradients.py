"""Conjugate gradients: Nocedal and Wright, Numerical Optimization, algorithm 5.2."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common import Floats


class Solved(NamedTuple):
    solution: Floats
    left: float  # the share of the squared residual
    downhill: Floats | None = None  # a direction of negative curvature, if one ended the search


def conjugate_gradients(
    times: Callable[[Floats], Floats], right: Floats, target: float, steps: int
) -> Solved:
    """Until only the `target` share of the squared residual is left."""
    solution, residual, direction = np.zeros_like(right), right, right
    first = size = inner(right, right)
    for _ in range(steps):
        if size <= target * first:
            break
        image = times(direction)
        if not (bend := inner(direction, image)) > 0:
            return Solved(solution, size / first, direction)
        solution, residual = solution + size / bend * direction, residual - size / bend * image
        size, previous = inner(residual, residual), size
        direction = residual + size / previous * direction
    return Solved(solution, size and size / first)


def inner(first: Floats, second: Floats) -> float:
    """Not by BLAS, whose threads go on spinning, on cores that the next product needs."""
    return float(np.einsum("i,i", first, second))
