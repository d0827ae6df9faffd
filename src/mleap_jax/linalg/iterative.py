"""Conjugate gradients: Nocedal and Wright, Numerical Optimization, algorithm 5.3."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..common import Floats

Product = Callable[[Floats], Floats]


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
