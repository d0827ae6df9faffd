"""The terms of the loss that do not depend on the rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..common import Array
from ..tracing.traced import Traced
from . import l1
from .formula import Context, Formula, differentiating
from .queries import Evaluation, Focus, Query


@dataclass(eq=False)
class Prior(Formula[Array]):
    """−strength × log_prior. Its L1 terms are reported apart from its smooth gradient."""

    log_prior: Traced

    def loss(
        self, context: Context, strength: Array, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        return _with_magnitude(-self.log_prior(*self.leaves(context, x, focus)) * strength)

    def answer(self, query: Query, context: Context, strength: Array, *args: jax.Array) -> Any:
        answer = super().answer(query, context, strength, *args)
        x = args[0]
        if context.l1_mask is None or not isinstance(answer, Evaluation):
            return answer
        plain = Context(context.anchor)
        weights = l1.weights(lambda x: self.loss(plain, strength, x)[0], x, context.l1_mask)
        smooth = answer.gradient - jnp.where(x < 0, -weights, weights)
        return answer._replace(gradient=smooth, l1=weights)

    def find_l1(self, context: Context, x: jax.Array) -> jax.Array:
        """A mask of the coordinates that have an L1 term."""
        with differentiating():
            return l1.find(
                lambda x: self.loss(context, jnp.ones(()), x)[0], x, ~self.layout.constrained
            )


class Targets(NamedTuple):
    """½ Σ stiffness (θ[entry] − centre)², on a few of the user's parameters."""

    entry: Array
    centre: Array
    stiffness: Array


@dataclass(eq=False)
class QuadraticPenalty(Formula[Targets]):
    """What holds parameters near chosen values while a profile is traced."""

    derived: Traced | None = None  # a vector function of θ, whose entries are held instead

    def loss(
        self, context: Context, targets: Targets, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        theta = jnp.concatenate([leaf.ravel() for leaf in self.leaves(context, x, focus)])
        held = (theta if self.derived is None else self.derived(theta))[targets.entry]
        return _with_magnitude(jnp.sum((held - targets.centre) ** 2 * targets.stiffness) / 2)


class Pin(NamedTuple):
    """½ |normals (x − centre)|²."""

    centre: Array
    normals: Array


class Pinning(Formula[Pin]):
    """What stands for the kinks that hold x, while the verdict looks along them."""

    def loss(
        self, context: Context, pin: Pin, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        x = x if focus is None else x.at[focus.coordinates].add(focus.move, mode="drop")
        return _with_magnitude(jnp.sum((pin.normals @ (x - pin.centre)) ** 2) / 2)


def _with_magnitude(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    return value, jnp.abs(lax.stop_gradient(value))
