"""A term of the loss as a pure function, apart from the numbers that it is evaluated on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ..common import Array
from ..execution.kernels import Kernels, NotDifferentiable
from ..parameters import Layout
from .kinks import off_zero
from .queries import Focus, Query

Operand = TypeVar("Operand")


class Context(NamedTuple):
    """What every term needs in order to read the free vector."""

    anchor: Array | None = None  # flat parameters, for the values of those that are fixed
    kinked: Array | None = None  # a mask of the coordinates with an L1 term


@dataclass(eq=False)
class Formula(ABC, Generic[Operand]):
    """It lives with the model and keeps its kernels, so its `Operand` may change at no cost."""

    layout: Layout
    kernels: Kernels = field(default_factory=Kernels, init=False)
    by_differences: bool = field(default=False, init=False)  # JAX had no second derivative

    @abstractmethod
    def loss(
        self, context: Context, operand: Operand, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """A `queries.Loss`, once the first two arguments are bound."""

    def answer(self, query: Query, context: Context, operand: Operand, *args: jax.Array) -> Any:
        """The answer to `query`, from all of `operand` at once."""
        with differentiating():
            return query(partial(self.loss, context, operand), *args)

    def total(self, query: Query, context: Context, operand: Operand, *args: jax.Array) -> Any:
        """The same for compiled code, which is quicker and smaller in parts."""
        return self.answer(query, context, operand, *args)

    def leaves(self, context: Context, x: jax.Array, focus: Focus | None = None) -> list[jax.Array]:
        """The user's parameters at `x`."""
        if context.kinked is not None:
            x = off_zero(x)
        leaves = []
        for leaf in self.layout.leaves:
            free = x[leaf.coordinates]
            if focus is not None and len(free):
                free = free.at[within(focus.coordinates, leaf.coordinates)].add(
                    focus.move, mode="drop"
                )
            leaves.append(leaf.constrain(free, context.anchor))
        return leaves


@contextmanager
def differentiating() -> Iterator[None]:
    """The function itself has been traced already, so what fails now is a derivative."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        raise NotDifferentiable(error) from error


def within(index: jax.Array, part: slice) -> jax.Array:
    """`index` relative to `part`, and one past its end for what lies outside it."""
    inside = (index >= part.start) & (index < part.stop)
    return jnp.where(inside, index - part.start, part.stop - part.start)
