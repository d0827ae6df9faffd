"""How a row's `nll` reads the free vector, through any constraints and fixed entries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from ..common import Array, Indices
from ..parameters import Layout
from ..structure.degrees import degree
from ..structure.reads import Reads
from ..tracing.jaxprs import aval, composed
from ..tracing.traced import Traced
from .formula import Context, free_leaves
from .queries import Focus


def _of_free_coordinates(nll: Traced, layout: Layout) -> Traced:
    leaves = layout.constraining(nll.avals[0].dtype)
    closed = composed(leaves, ClosedJaxpr(nll.jaxpr, nll.consts))
    return Traced(closed.jaxpr, closed.consts, len(layout.leaves) + 1)


def degree_in_x(function: Traced, layout: Layout, between_kinks: bool = False) -> float:
    """As a polynomial in the free coordinates."""
    jaxpr = _of_free_coordinates(function, layout).jaxpr
    free = [k for k in range(len(layout.leaves)) if aval(jaxpr.invars[k]).size]
    return degree(jaxpr, free, between_kinks)


class FreeReads(Reads):
    """Its function takes each leaf's free coordinates, then the anchor, and then the row."""

    def __init__(self, nll: Traced, layout: Layout, picks: bool = True) -> None:
        self.layout = layout
        count = len(layout.leaves)
        super().__init__(_of_free_coordinates(nll, layout), range(count), picks)
        self.free_leaves = [v for v in self.jaxpr.invars[:count] if aval(v).size]

    @property
    def placeholders(self) -> list[Array]:
        """Arguments to come before a row, where nothing that is wanted depends on them."""
        return [np.empty(0)] * (len(self.layout.leaves) + 1)

    def arguments(self, context: Context, x: jax.Array, focus: Focus | None = None) -> list[Array]:
        """Those that come before a row."""
        anchor = jnp.empty(0) if context.anchor is None else context.anchor
        return [*free_leaves(self.layout, context, x, focus), anchor]

    def positions_among(self, entries: Indices) -> list[Indices] | None:
        """`positions`, given a number or `NONE` for each coordinate."""
        return self.positions(dict(enumerate(map(np.asarray, self.layout.split(entries)))))
