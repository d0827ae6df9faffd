"""The quick check at the ends of parameters' ranges, for a stack of fits.

It settles only what `limits` would be sure to find, from the derivatives at one point.
"""

from collections.abc import Callable
from typing import Any

from ..common import Array, Mask, namespace
from ..constraints import AT_A_LIMIT
from ..objective.queries import Evaluation
from .plain import NEAR_A_LIMIT, negligible

_LINKED = 0.01  # the correlations of a coordinate at a limit, all of which vanish as it nears that
_POWERS = (0.9, 2.2)  # of the gap to a limit, with which the loss rises: 1, or 2 for a scale
_RISES = (0.1, 0.6)  # from a minimum to the limit, over the curvature: 1/2, or 1/8 for a scale


def sides_reached(here: Evaluation[Array, Any], finite_ends: Mask, epsilon: float) -> Array:
    """The side (±1) of the limit that each coordinate is plainly settling on, or else 0.

    On its log scale the loss is then a·exp(∓kx) with a > 0, plus a function of the others. That
    `a` is the limit's multiplier. `finite_ends` has a row for each side.
    """
    xp = namespace(here.gradient)
    slope: Any = here.gradient
    curvature = here.hessian.diagonal(axis1=-2, axis2=-1)
    scale = xp.sqrt(curvature)
    correlations = abs(here.hessian) / scale[..., None] / scale[..., None, :]
    is_apart = correlations.sum(-1) < 1 + _LINKED
    power = curvature / abs(slope)
    is_exponential = (power > _POWERS[0]) & (power < _POWERS[1])
    has_end = xp.where(slope > 0, *finite_ends)
    is_there = scale < negligible(epsilon)
    return xp.where(has_end & is_exponential & is_apart & is_there, -xp.sign(slope), 0)


def holding(here: Evaluation[Array, Any], held: Array) -> Evaluation[Array, Any]:
    """With no slope in what is `held`, and with the identity for its part of the Hessian."""
    xp = namespace(here.gradient)
    is_cut = held[..., None] | held[..., None, :]
    hessian = xp.where(is_cut, xp.eye(held.shape[-1]), here.hessian)
    return here._replace(gradient=xp.where(held, 0, here.gradient), hessian=hessian)


def just_inside(
    value: Callable[[Array], Array], x: Array, here: Evaluation[Array, Any], finite_ends: Mask
) -> Array:
    """The coordinates whose minimum is near a limit, yet real: the loss there is a parabola's."""
    xp = namespace(x)
    curvature = here.hessian.diagonal(axis1=-2, axis2=-1)
    below, above = finite_ends
    is_near = (below | above) & (curvature < NEAR_A_LIMIT**2)
    is_upper = above & (~below | (x > 0))
    limit = xp.where(is_upper, AT_A_LIMIT, -AT_A_LIMIT)
    rise = (value(xp.where(is_near, limit, x)) - here.value) / (curvature * is_near).sum(-1)
    return is_near & ((rise > _RISES[0]) & (rise < _RISES[1]))[..., None]
