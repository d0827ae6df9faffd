"""The quick check that settles most fits: one or a stack, on the host or in compiled code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import linalg
from ..common import Array, Mask, namespace
from ..objective import rounding
from ..objective.kinks import generic
from ..objective.queries import Evaluation
from ..objective.rounding import N


class Plain(NamedTuple):
    """What the quick check found."""

    confirmed: Array
    conditioned: Array  # the Hessian is positive definite, with digits to spare
    distance: Array  # left to go, in standard errors
    factor: Array  # the covariance of x is factor @ factor.T
    margin: Array  # a difference in the loss that is more than rounding error


def tolerance(magnitude: N, count: Array | float, epsilon: float, resolution: N) -> N:
    """The distance, in standard errors, that counts as negligible.

    It shrinks where the terms are tiny, as they are when ½r² overstates the real noise.
    """
    xp = namespace(magnitude)
    negligible = max(1e-4, 30 * epsilon**0.5) * xp.sqrt(xp.minimum(magnitude / count, 1))
    return xp.maximum(negligible, 8 * resolution) + 1e-20


def rises_as_predicted(
    values: Array, value: Array | float, slope: Array | float, length: Array | float
) -> Array:
    """Whether the loss at ±`length` standard errors along a direction is the quadratic's."""
    ahead, behind = values - value - length**2 / 2
    allowed = 0.1 * length**2
    return (abs(ahead - slope * length) < allowed) & (abs(behind + slope * length) < allowed)


def plain_minimum(
    values: Callable[[Any, Any], Array],
    x: Array,
    here: Evaluation[Array, Any],
    basis: Array | None,
    constrained: Mask,
    count: Array | float,
    epsilon: float,
    allowed: float = 0.0,
) -> Plain:
    """Confirm a well-conditioned minimum: no way left to go, and the loss rises as it should.

    The distance alone is tiny under separation too, but there the loss does not rise both ways.
    """
    xp = namespace(x)
    sharpness = xp.sqrt(xp.diagonal(here.hessian, axis1=-2, axis2=-1))
    root = linalg.inverse_root(here.hessian / sharpness[..., None] / sharpness[..., None, :])
    conditioned = (root**2).sum(-1).max(-1) < epsilon**-0.45
    factor = root / sharpness[..., None]
    if basis is not None:
        factor = basis @ factor
        sharpness = (factor**2).sum(-1) ** -0.5
    # Within a tenth of a standard error of a limit, rounding can pass for a minimum.
    inside = ~(constrained & (sharpness < 0.1)).any(-1)
    slope = xp.einsum("...j,...jk->...k", here.gradient, factor)
    distance = xp.sqrt((slope**2).sum(-1))
    resolution = rounding.resolution(x, sharpness, epsilon)
    near = distance <= xp.maximum(allowed, tolerance(here.magnitude, count, epsilon, resolution))
    hopeful = conditioned & inside & near & (resolution < 0.01)
    margin = rounding.margin(here.magnitude, epsilon, resolution)
    if xp is np and not hopeful.any():
        return Plain(hopeful, conditioned, distance, factor, margin)

    # Newton's direction is the one that separation leads along; the other part checks the rest.
    rest = generic(slope.shape[-1]) * xp.where(slope < 0, -1, 1) / xp.sqrt(slope.shape[-1])
    direction = slope / (distance[..., None] + 1e-300) + rest
    direction /= xp.sqrt((direction**2).sum(-1, keepdims=True))
    length = xp.maximum(4 * distance, xp.sqrt(8 * margin + 1e-40))
    move = xp.einsum("...jk,...k->...j", factor, direction) * length[..., None]
    rises = rises_as_predicted(
        values(x + move, x - move), here.value, (slope * direction).sum(-1), length
    )
    return Plain(hopeful & rises, conditioned, distance, factor, margin)
