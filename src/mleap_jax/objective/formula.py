"""A term of the loss as a pure function, apart from the numbers that it is evaluated on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, T
from ..execution.kernels import Kernels, NotDifferentiable
from ..parameters import Layout
from ..sparse import Compressed
from ..tracing.zeros import with_strong_zeros
from . import queries
from .generic import off_zero
from .queries import Evaluation, Focus, Query

Operand = TypeVar("Operand")


class Context(NamedTuple):
    """What every term needs in order to read the free vector."""

    anchor: Array | None = None  # flat parameters, for the values of those that are fixed
    l1_mask: Array | None = None  # the coordinates with an L1 term
    matrices: Mapping[str, Compressed] | None = None  # the sparse data, which rows refer to
    l1_places: Array | None = None  # for each number of the prior's atoms: its L1 term's coordinate
    has_other_kinks: np.bool_ | None = None  # the prior has


@dataclass(eq=False)
class Formula(ABC, Generic[Operand]):
    """It lives with the model and keeps its kernels, so its `Operand` may change at no cost."""

    layout: Layout
    kernels: Kernels = field(default_factory=Kernels, init=False)
    by_differences: bool = field(default=False, init=False)  # JAX had no second derivative
    strong_zeros: bool = field(default=False, kw_only=True)

    @cached_property
    def with_strong_zeros(self) -> Self:
        """The same, but 0 × ∞ and 0 × NaN are 0 in its derivatives, which makes them slower."""
        return self if self.strong_zeros else replace(self, strong_zeros=True)

    @property
    def is_piecewise_linear(self) -> bool:
        """Whether it is known to have no curvature."""
        return False

    def derivative(self, function: Callable[[], T]) -> T:
        """`function()`, which differentiates this formula."""
        with differentiating():
            return with_strong_zeros(function) if self.strong_zeros else function()

    @abstractmethod
    def loss(
        self, context: Context, operand: Operand, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """A `queries.Loss`, once the first two arguments are bound."""

    def answer(self, query: Query, context: Context, operand: Operand, *args: jax.Array) -> Any:
        """The answer to `query`, from all of `operand` at once."""
        loss = partial(self.loss, context, operand)
        if query in (queries.value, queries.values, queries.value_within, queries.magnitude):
            return query(loss, *args)
        answer = self.derivative(partial(query, loss, *args))
        if self.strong_zeros and isinstance(answer, Evaluation):  # the value keeps its own zeros
            value, magnitude = (jax.vmap(loss) if query is queries.gradients else loss)(args[0])
            return answer._replace(value=value, magnitude=magnitude)
        return answer

    def total(self, query: Query, context: Context, operand: Operand, *args: jax.Array) -> Any:
        """The same for compiled code, which is quicker and smaller in parts."""
        return self.answer(query, context, operand, *args)

    def leaves(self, context: Context, x: jax.Array, focus: Focus | None = None) -> list[jax.Array]:
        """The user's parameters at `x`, which SGD's steps pass already split into leaves."""
        free = x if isinstance(x, tuple) else free_leaves(self.layout, context, x, focus)
        pairs = zip(self.layout.leaves, free)
        return [leaf.constrain(each.astype(float), context.anchor) for leaf, each in pairs]


def free_leaves(
    layout: Layout, context: Context, x: jax.Array, focus: Focus | None = None
) -> list[jax.Array]:
    """Each leaf's coordinates, with any move that `focus` makes."""
    if context.l1_mask is not None:
        x = off_zero(x)
    leaves = []
    for leaf in layout.leaves:
        free = x[leaf.coordinates]
        if focus is not None and len(free):
            free = free.at[within(focus.coordinates, leaf.coordinates)].add(focus.move, mode="drop")
        leaves.append(free.reshape(leaf.free_shape))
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
