"""Any Optax optimiser as a step on the flat vector."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ..common import Array, PyTree
from ..objective.queries import ArrayEvaluation


class Transformation(Protocol):
    """An Optax optimiser, described here so that Optax is imported only when one is used."""

    def init(self, params: PyTree, /) -> PyTree: ...

    def update(self, updates: PyTree, state: PyTree, /, *args: Any, **extra: Any) -> PyTree: ...


class Optimizer(NamedTuple):
    """A transformation, and how to lay the flat vector out for it."""

    transformation: Transformation
    split: Callable[[Array], PyTree]  # masks and per-layer rules need the user's structure

    def init(self, x: Array) -> PyTree:
        return self.transformation.init(self.split(jnp.asarray(x)))

    def searches(self, x: Array, here: ArrayEvaluation[Array]) -> bool:
        """Whether a step evaluates the loss for itself, as a line search does."""
        asked = []

        def evaluate(point: Array) -> ArrayEvaluation[Array]:
            asked.append(point)
            return here

        jax.eval_shape(lambda x: self.step(x, self.init(x), here, evaluate), x)
        return bool(asked)

    def step(
        self,
        x: Array,
        memory: PyTree,
        here: ArrayEvaluation[Array],
        evaluate: Callable[[Any], ArrayEvaluation[Array]],
    ) -> tuple[Array, PyTree]:
        import optax  # the default solver does without it, and so without its import time

        # Line searches differentiate this, and streamed rows cannot be traced through.
        @jax.custom_jvp
        def value(x: Array) -> Array:
            return jnp.asarray(evaluate(x).value)

        @value.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            there = evaluate(*primals)
            return jnp.asarray(there.value), jnp.dot(there.gradient, tangents[0])

        gradient = self.split(jnp.asarray(here.gradient))
        updates, memory = optax.with_extra_args_support(self.transformation).update(
            gradient,
            memory,
            self.split(x),
            value=jnp.asarray(here.value),
            grad=gradient,
            value_fn=lambda params: value(_join(params)),
        )
        return x + _join(updates), memory


def _join(tree: PyTree) -> Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])
