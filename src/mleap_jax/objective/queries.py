"""What can be asked of a loss. Every answer is linear in the loss, so chunks and terms add up."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from ..common import Array, Floats, T

A = TypeVar("A", bound=Array, covariant=True)
N = TypeVar("N", bound=Array | float, covariant=True)


class Focus(NamedTuple):
    """A promise that x is zero outside `coordinates`, and a displacement of the entries there."""

    coordinates: jax.Array  # one past the end stands for none
    move: jax.Array


class Loss(Protocol):
    """Maps x to the loss and its magnitude, the sum of its terms' absolute values."""

    def __call__(self, x: jax.Array, focus: Focus | None = None) -> tuple[jax.Array, jax.Array]: ...


Query = Callable[..., Any]  # of a `Loss` and some arrays


class Evaluation(NamedTuple, Generic[A, N]):
    """The loss at one point, with its derivatives."""

    value: N
    magnitude: N  # what rounding error in the value is relative to
    gradient: A  # without the L1 terms, where `l1` gives them
    hessian: A  # times the directions that were asked for, so with no columns if none were
    l1: A | None = None  # the weight of |x_j| in the loss


HostEvaluation = Evaluation[Floats, float]
ArrayEvaluation = Evaluation[A, A]  # under a trace, or with a leading axis of problems
Evaluate = Callable[[Any], Evaluation[Any, Any]]  # the loss and its gradient at a point


def add(first: T, second: T) -> T:
    """The answer for the sum of two losses."""
    if isinstance(first, Evaluation) and isinstance(second, Evaluation):
        parts: Any = (
            b if a is None else a if b is None else add(a, b) for a, b in zip(first, second)
        )
        return Evaluation(*parts)  # type: ignore[return-value]
    if isinstance(first, tuple) and isinstance(second, tuple):  # a gradient, leaf by leaf
        return tuple(map(add, first, second))  # type: ignore[return-value]
    return first + second  # type: ignore[operator]


def is_spoiled(answer: Any) -> Any:
    """Whether a derivative is not finite though the value is; for one problem or a stack."""
    if not isinstance(answer, Evaluation):
        return not abs(answer.sum()) < inf
    total = answer.gradient.sum(-1) + answer.hessian.sum((-2, -1))
    return (abs(answer.value) < inf) & ~(abs(total) < inf)


def value(loss: Loss, x: jax.Array) -> jax.Array:
    return loss(x)[0]


def magnitude(loss: Loss, x: jax.Array) -> jax.Array:
    return loss(x)[1]


def value_within(loss: Loss, x: jax.Array, index: jax.Array) -> jax.Array:
    """The value at a point that is zero outside `index`."""
    return loss(x, Focus(index, jnp.zeros(len(index))))[0]


def gradient(loss: Loss, x: jax.Array) -> ArrayEvaluation[jax.Array]:
    (total, magnitude), slope = jax.value_and_grad(loss, has_aux=True)(x)
    return Evaluation(total, magnitude, slope, jnp.zeros((len(x), 0)))


def values(loss: Loss, points: jax.Array) -> jax.Array:
    return jax.vmap(partial(value, loss))(points)


def gradients(loss: Loss, points: jax.Array) -> ArrayEvaluation[jax.Array]:
    return jax.vmap(partial(gradient, loss))(points)


def products(loss: Loss, x: jax.Array, directions: jax.Array) -> ArrayEvaluation[jax.Array]:
    """With the Hessian times each column of `directions`.

    They pass through the user's function before anything is squared, so in a whitened basis the
    error grows with the design's condition number and not with its square.
    """

    def product(direction: jax.Array) -> tuple[ArrayEvaluation[jax.Array], jax.Array]:
        here, change = jax.jvp(partial(gradient, loss), (x,), (direction,))
        return here, change.gradient

    here, columns = jax.vmap(product, in_axes=1, out_axes=(None, 1))(directions)
    return here._replace(hessian=columns)


def expansion(
    loss: Callable[[T], tuple[jax.Array, jax.Array]], z: T, seeds: Any
) -> tuple[Any, ...]:
    """The value, magnitude and gradient at `z`, and the Hessian times each of the stacked `seeds`.

    They broadcast. So where z holds a few variables for each row, a seed for each variable gives
    every row's own Hessian.
    """
    slope = jax.value_and_grad(loss, has_aux=True)

    def product(seed: T) -> tuple[Any, T]:
        move = jax.tree.map(lambda each, like: jnp.broadcast_to(each, like.shape), seed, z)
        here, change = jax.jvp(slope, (z,), (move,))
        return here, change[1]

    ((total, magnitude), slopes), images = jax.vmap(product, out_axes=(None, 0))(seeds)
    return total, magnitude, slopes, images


def hessian(loss: Loss, x: jax.Array) -> ArrayEvaluation[jax.Array]:
    return products(loss, x, jnp.eye(len(x)))


def submatrix(loss: Loss, x: jax.Array, index: jax.Array, places: jax.Array) -> jax.Array:
    """Some columns of the Hessian among the coordinates at `index`, outside which `x` is zero."""

    slope = jax.grad(lambda move: loss(x, Focus(index, move))[0])

    def column(place: jax.Array) -> jax.Array:
        direction = (jnp.arange(len(index)) == place).astype(float)
        return jax.jvp(slope, (jnp.zeros(len(index)),), (direction,))[1]

    return jax.vmap(column, out_axes=1)(places)


def directions(query: Query, *args: Array) -> int:
    """How many derivatives of each number a query carries at once."""
    if query in (values, gradients):
        return len(args[0])
    return args[-1].shape[-1] if query in (products, hessian, submatrix) else 1
