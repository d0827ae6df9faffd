"""Codes that only say which levels of exchangeable effects a row has in common."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ..common import Array
from ..parameters import Leaf
from ..structure.known import Known
from ..structure.walk import Walk
from ..tracing.jaxprs import REARRANGING, aval, dependants, leading_to, live_equations, variables
from ..tracing.traced import Traced


def with_any_level(fn: Traced, leaves: Sequence[Leaf]) -> Traced:
    """Each such code gives way to its rank within its row, so that a new one is as good as any."""
    jaxpr = fn.jaxpr.replace(eqns=live_equations(fn.jaxpr))
    theta, *columns = jaxpr.invars
    inputs = [Known.of_entries(np.arange(aval(theta).size)), *[Known()] * len(columns)]
    indexings = [eqn for eqn in jaxpr.eqns if eqn.primitive.name in ("gather", "dynamic_slice")]
    of_row = dependants(jaxpr, columns)

    def is_pick(eqn: JaxprEqn) -> bool:
        """Whether it takes one level of one of the leaves as that is."""
        source, *indices = eqn.invars
        steps = leading_to(jaxpr, [source])
        if not steps or any(step.primitive.name not in REARRANGING for step in steps):
            return False
        if eqn.primitive.name == "gather":
            axes = eqn.params["dimension_numbers"].start_index_map
            joined = next((e for e in jaxpr.eqns if indices[0] in e.outvars), None)
            indices = joined.invars if joined and len(axes) > 1 else indices
            if axes[0] or len(indices) != len(axes):
                return False
        alone = jaxpr.replace(eqns=steps, outvars=[source])
        reads = Walk(alone, fn.consts, inputs).results[0].in_full(aval(source).shape)
        is_leaf = any(_is_by_level(reads, leaf) for leaf in leaves)
        is_by_first = eqn.params["slice_sizes"][0] == 1 and of_row.isdisjoint(
            variables(indices[1:])
        )
        return is_leaf and is_by_first

    picks = set(map(id, filter(is_pick, indexings)))
    rest = jaxpr.replace(eqns=[eqn for eqn in jaxpr.eqns if id(eqn) not in picks])
    (result,) = jaxpr.outvars
    codes = [
        k
        for k, column in enumerate(columns)
        if aval(column).dtype.kind in "iu"
        if result in dependants(jaxpr, [column]) - dependants(rest, [column])
    ]

    def recoded(theta: jax.Array, *given: Array) -> jax.Array:
        row = list(given)
        every = jnp.concatenate([jnp.ravel(row[k]) for k in codes])
        is_first = ~jnp.tril(every[:, None] == every, -1).any(axis=1)
        for k in codes:
            row[k] = (is_first & (every < row[k][..., None])).sum(axis=-1, dtype=row[k].dtype)
        return fn(theta, *row)

    return fn.like(recoded) if codes else fn


def _is_by_level(reads: np.ndarray, leaf: Leaf) -> bool:
    """Whether the first axis of an array that reads these entries is that of a leaf."""
    levels = leaf.shape[0]
    width = (leaf.entries.stop - leaf.entries.start) // levels
    own = (reads.reshape(len(reads), -1) - leaf.entries.start) // width
    return len(own) == levels and bool((own == np.arange(levels)[:, None]).all())
