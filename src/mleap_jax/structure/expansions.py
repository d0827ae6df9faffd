"""Primitives that the walk knows by a spelling in simpler ones, which read the same numbers."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..tracing.jaxprs import aval

_MOST_TAPS = 64  # in a window; each is an equation to walk

Spelling = Callable[..., jax.Array]


def expanded(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """None if it has no such spelling."""
    spell = _SPELLINGS.get(eqn.primitive.name)
    spelling = spell and spell(eqn)
    return spelling and jax.make_jaxpr(spelling)(*map(aval, eqn.invars))


def _sparse_product(eqn: JaxprEqn) -> Spelling | None:
    """A plain matrix of `jax.experimental.sparse`, times a dense array."""
    (summed, summed_in_dense), (batch, _) = eqn.params["dimension_numbers"]
    shape = eqn.params["lhs_spinfo"].shape
    if batch or len(shape) != 2 or len(summed) != 1 or aval(eqn.invars[0]).ndim != 1:
        return None
    kept = 1 - summed[0]

    def product(values: jax.Array, *operands: jax.Array) -> jax.Array:
        *structure, dense = operands
        places = _coordinates(*structure)
        read = jnp.moveaxis(dense, summed_in_dense[0], 0)[places[summed[0]]]
        terms = jnp.expand_dims(values, range(1, read.ndim)) * read
        return jax.ops.segment_sum(terms, places[kept], shape[kept])

    return product


def _coordinates(indices: jax.Array, starts: jax.Array | None = None) -> list[jax.Array]:
    """The row and the column of each non-zero; the rows may be given by their `starts`."""
    if starts is None:
        return list(indices.T)
    return [jnp.zeros_like(indices).at[starts].add(1).cumsum() - 1, indices]


def _window_sum(eqn: JaxprEqn) -> Spelling | None:
    params = eqn.params
    window = params["window_dimensions"]
    if np.prod(window) > _MOST_TAPS:
        return None
    strides = np.array(params["window_strides"])
    spans = (np.array(aval(eqn.outvars[0]).shape) - 1) * strides + 1
    padding = [(*ends, gap - 1) for ends, gap in zip(params["padding"], params["base_dilation"])]

    def total(x: jax.Array) -> jax.Array:
        cut = partial(lax.slice, lax.pad(x, np.zeros((), x.dtype), padding))
        starts = np.array(list(np.ndindex(window))) * params["window_dilation"]
        taps = [cut(each.tolist(), (each + spans).tolist(), strides.tolist()) for each in starts]
        return jnp.stack(taps).sum(axis=0)

    return total


_SPELLINGS = {
    "bcoo_dot_general": _sparse_product,
    "bcsr_dot_general": _sparse_product,
    "reduce_window_sum": _window_sum,
}
