"""What can be asked of a loss. Every answer is linear in the loss, so chunks simply add up."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..common import Array

# Maps x to the loss and its magnitude, the sum of its terms' absolute values. With a second
# argument (index, move), x must be zero outside index, and x[index] is displaced by move.
Loss = Callable[..., tuple[Array, Array]]
Query = Callable[..., Any]


class Evaluation(NamedTuple):
    value: Array
    magnitude: Array  # what rounding error in the value is relative to
    gradient: Array  # without the L1 terms, where `l1` gives them
    hessian: Array = None
    l1: Array = None  # the weight of |x_j| in the loss


def values(loss: Loss, points: Array) -> Array:
    return jax.vmap(lambda x: loss(x)[0])(points)


def value(loss: Loss, x: Array) -> Array:
    return loss(x)[0]


def gradient(loss: Loss, x: Array) -> Evaluation:
    (total, magnitude), slope = jax.value_and_grad(loss, has_aux=True)(x)
    return Evaluation(total, magnitude, slope)


def product(loss: Loss, x: Array, direction: Array) -> Evaluation:
    """With the Hessian times `direction`."""
    evaluation, change = jax.jvp(lambda x: gradient(loss, x), (x,), (direction,))
    return evaluation._replace(hessian=change.gradient)


def product_by_differences(loss: Loss, x: Array, direction: Array) -> Evaluation:
    """The same from central differences, for a loss with no second derivative in JAX."""

    def difference(step: Array) -> Array:
        points = x + step * jnp.stack([direction, -direction])
        ahead, behind = jax.vmap(lambda x: gradient(loss, x).gradient)(points)
        return (ahead - behind) / (2 * step)

    def refine(step: Array, _: None) -> tuple[Array, Array]:
        # The first difference gives the curvature, and so a step in standard errors.
        change = difference(step)
        return jnp.fmin(1e-3 / jnp.sqrt(jnp.abs(direction @ change)), longest), change

    reach = jnp.max(jnp.abs(direction) / (1 + jnp.abs(x)))
    longest = 1e-4 / jnp.where(reach > 0, reach, 1)
    changes = jax.lax.scan(refine, 1e-4 * longest, length=2)[1]
    return gradient(loss, x)._replace(hessian=changes[-1])


def curvature(loss: Loss, x: Array, basis: Array, product: Query = product) -> Evaluation:
    """With the Hessian in a basis, BᵀHB.

    The basis passes through the user's function before anything is squared, so in a whitened
    basis the error grows with the design's condition number and not with its square.
    """
    axes = Evaluation(None, None, None, 0)
    evaluation = jax.vmap(partial(product, loss, x), in_axes=1, out_axes=axes)(basis)
    return evaluation._replace(hessian=evaluation.hessian @ basis)


def hessian(loss: Loss, x: Array, product: Query = product) -> Evaluation:
    return curvature(loss, x, jnp.eye(len(x)), product)


def values_within(loss: Loss, points: Array, index: Array) -> Array:
    return jax.vmap(lambda x: loss(x, (index, jnp.zeros(len(index))))[0])(points)


def submatrix(loss: Loss, x: Array, index: Array) -> Array:
    """The Hessian among the coordinates at `index`; one past the end stands for none."""
    return jax.hessian(lambda move: loss(x, (index, move))[0])(jnp.zeros(len(index)))


BY_DIFFERENCES: dict[Query, Query] = {
    product: product_by_differences,
    hessian: partial(hessian, product=product_by_differences),
    curvature: partial(curvature, product=product_by_differences),
}
