"""The prior as a term of the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..atoms.search import Found
from ..atoms.sites import Given, Kind
from ..common import Array, Floats
from ..plan import Engine
from ..tracing.traced import Traced
from .formula import Context, Formula, differentiating
from .free_reads import degree_in_x
from .generic import generic, off_zero
from .queries import Evaluation, Focus, Query

_SAME = 1e-9  # relative; a multiple of one coordinate differs from that by rounding alone


@dataclass(eq=False)
class Prior(Formula[Array]):
    """−strength × log_prior. Its L1 terms are reported apart from its smooth gradient.

    They are the kinks whose argument is a multiple of one coordinate. Any solver can hold those.
    """

    log_prior: Traced

    @cached_property
    def atoms(self) -> Found | None:
        return Found.of(self.log_prior)

    @cached_property
    def is_piecewise_linear(self) -> bool:
        return degree_in_x(self.log_prior, self.layout, between_kinks=True) <= 1

    def loss(
        self, context: Context, strength: Array, x: jax.Array, focus: Focus | None = None
    ) -> tuple[jax.Array, jax.Array]:
        value = -self.log_prior(*self.leaves(context, x, focus)) * strength
        return value, jnp.abs(lax.stop_gradient(value))

    def answer(self, query: Query, context: Context, strength: Array, *args: jax.Array) -> Any:
        answer = super().answer(query, context, strength, *args)
        x = args[0]
        if context.l1_mask is None or not isinstance(answer, Evaluation):
            return answer
        marked = Context(context.anchor, l1_places=context.l1_places)
        weights = strength * self._l1_weights(marked, off_zero(x))
        smooth = answer.gradient - jnp.where(x < 0, -weights, weights)
        return answer._replace(gradient=smooth, l1=weights)

    def _arguments(self, context: Context, x: jax.Array) -> jax.Array:
        assert self.atoms is not None
        return jnp.concatenate(self.atoms.evaluated(self.leaves(context, x), None)[1])

    @cached_property
    def _l1_weights(self) -> Callable[[Context, jax.Array], jax.Array]:
        """Traced once for all its kernels."""
        return jax.jit(self._weights_of_kinks)

    def _weights_of_kinks(self, context: Context, x: jax.Array) -> jax.Array:
        """As they are at `x`: a scale that is itself a parameter moves them, as concavity does."""
        atoms = self.atoms
        assert atoms is not None and context.l1_places is not None
        zeros = np.zeros(len(atoms.kinds))
        direction = 1.0 * ~self.layout.constrained
        with differentiating():
            arguments, slopes = jax.jvp(lambda x: self._arguments(context, x), (x,), (direction,))
            signs = jnp.where(atoms.kinds == Kind.ABS, jnp.sign(arguments), 0)
            leaves = self.leaves(context, x)
            weights = jax.grad(lambda s: atoms.evaluated(leaves, Given(signs, zeros, s))[0][0])(
                zeros
            )
        return jnp.zeros(len(x) + 1).at[context.l1_places].add(-weights * jnp.abs(slopes))[:-1]

    def with_its_kinks(self, context: Context, x: Floats, engine: Engine) -> Context:
        """The `context`, with the L1 terms and with whether there are other kinks."""
        atoms = self.atoms
        if atoms is None or not atoms.has_kinks or not len(x) or not len(atoms.kinds):
            return context
        is_plain = ~self.layout.constrained

        def run(
            function: Any, context: Context, plain: Floats | float, moved: Floats = x
        ) -> Floats:
            point = np.where(is_plain, plain, moved)
            return np.asarray(self.kernels.run(engine, function, (), context, point))

        spread = generic(len(x))
        points: tuple[Any, ...] = 0, 1, np.arange(1, len(x) + 1), spread, -spread
        at_zero, slopes, numbered, ahead, behind = (
            run(self._arguments, context, p) for p in points
        )
        places = np.nan_to_num(np.rint(numbered / slopes) - 1).clip(0, len(x) - 1).astype(int)
        misses = np.abs(ahead - slopes * spread[places]) + np.abs(ahead + behind)
        is_l1 = (atoms.kinds == Kind.ABS) & (at_zero == 0) & (misses < _SAME * np.abs(slopes))
        is_l1 &= not np.isin(atoms.kinds, (Kind.NORM, Kind.MAX)).any()
        elsewhere = run(self._arguments, context, spread, x + spread)
        is_still = (elsewhere == at_zero) & (behind == at_zero)
        mask = np.zeros(len(x), bool)
        if is_l1.any():
            marked = context._replace(l1_places=np.where(is_l1, places, len(x)))
            weights = run(self._l1_weights, marked, 0)
            mask = (weights > 0) & (weights < np.inf)
            is_unused = (weights == 0) & (run(self._l1_weights, marked, spread) == 0)
            is_l1 &= (mask | is_unused)[places]
        if mask.any():
            l1_places = np.where(is_l1 & mask[places], places, len(x))
            context = context._replace(l1_mask=mask, l1_places=l1_places)
        has_others = ((atoms.kinds <= Kind.MAX) & ~is_l1 & ~is_still).any()
        return context._replace(has_other_kinks=np.True_ if has_others else None)
