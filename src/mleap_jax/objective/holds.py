"""An equality that a profile adds to a model, in the elastic form Σ weight × |quantity − target|.

That is an atom like any other, and is met exactly unless its multiplier would exceed its weight. So
any point may be a start, and a target beyond a wall leads to the wall.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..atoms.search import Found
from ..common import Array
from ..parameters import Layout
from ..plan import Engine
from ..tracing.traced import Traced
from .core import Objective
from .signed import Scaled, Signed, SignedPrior
from .terms import Penalty


class Targets(NamedTuple):
    """They are operands, so one trace serves every entry and every value."""

    entries: Array
    values: Array
    weights: Array


@dataclass(eq=False)
class Hold(SignedPrior):
    """As a log-prior that takes the `Targets` too. Its own atoms come after any in the quantity."""

    @classmethod
    def of(cls, layout: Layout, count: int, derived: Traced | None = None) -> "Hold":
        """On so many entries of the flat parameters, or of a vector that is `derived` from them."""

        def log_prior(*args: jax.Array) -> jax.Array:
            *leaves, entries, values, weights = args
            theta = jnp.concatenate([leaf.ravel() for leaf in leaves])
            held = (theta if derived is None else derived(theta))[entries]
            return -jnp.abs(weights * (held - values)).sum()

        leaves = [jax.ShapeDtypeStruct(shape, float) for shape in layout.shapes]
        closed = jax.make_jaxpr(log_prior)(*leaves, np.zeros(count, int), *np.zeros((2, count)))
        return cls(layout, Traced(closed.jaxpr, closed.consts, len(leaves)))

    @cached_property
    def signed(self) -> Signed:
        form = Found.of(self.function)
        assert form is not None
        return Signed(form, self.function, True)

    @cached_property
    def with_signs(self) -> SignedPrior:
        return SignedPrior(self.layout, self.signed.function)

    def added(self, objective: Objective, targets: Targets) -> Objective:
        context = objective.context._replace(matrices=None)
        term = Penalty(self, context, Scaled(np.float64(1), tuple(targets)), Engine.HOST)
        return objective.with_penalties([*objective.penalties, term])
