"""The delta method for many results that each read a few of many parameters.

Their Jacobian is compressed, so the cost is linear in the results, whatever the entries.
"""

from functools import partial

import jax
import numpy as np

from ..common import Array, Floats, Indices, Mask
from ..data import Table
from ..execution.blocks import Block
from ..execution.kernels import NotDifferentiable
from ..fitting.covariance import Factored
from ..fitting.result import Fit
from ..linalg.jacobians import Compression
from ..linalg.pattern import NONE, TooDenseError
from ..objective.formula import differentiating
from ..plan import (
    CHEAP_HESSIAN,
    MOST_LINKS,
    PRODUCT_NUMBERS,
    Engine,
    most_jacobian_directions,
)
from ..structure import sets
from ..structure.known import Known
from ..structure.links import Links
from ..structure.reads import Matrices
from ..structure.walk import unlike_any_axis, walked
from ..tracing.sparse import reading
from ..tracing.traced import Traced
from .derived import FLOAT, Derived

_NUMBERS_AT_ONCE = 2**21  # in the largest array of the rows that share their colours


def with_errors(fit: Fit, derived: Derived, table: Table) -> tuple[Floats, Floats] | None:
    """The results by row, and their standard errors; None unless their gradients are sparse."""
    solution = fit._solution
    covariance = solution.covariance
    is_worthwhile = min(len(solution.theta), table.rows * derived.size) > CHEAP_HESSIAN
    if not (is_worthwhile and isinstance(covariance, Factored)):
        return None
    moving = ~solution.layout.fixed & ~solution.zeros
    step = min(max(_NUMBERS_AT_ONCE // (derived.cost.width + table.nonzeros), 1), table.rows)
    step = unlike_any_axis(step, derived.traced.jaxpr)
    value, stderr = np.empty((2, table.rows, derived.size))
    for start in range(0, table.rows, step):
        rows = slice(start, min(start + step, table.rows))
        columns = tuple(map(np.asarray, table.read(rows, step, FLOAT)[0]))
        given = solution.theta, Block(columns, np.ones(step)), table.compressed
        try:
            compression, reads = _compressed(derived, moving, *given)
            found, slopes = derived.run(Engine.HOST, along, compression.seeds, *given)
        except (TooDenseError, NotDifferentiable):
            return None
        count = rows.stop - start
        value[rows] = found[:count]
        gradients = compression.jacobian(reads, slopes.reshape(len(reads), -1))
        without_padding = gradients[: count * derived.size]
        stderr[rows] = covariance.stderr_of(without_padding).reshape(count, -1)
    return value, np.where(np.isnan(value), np.nan, stderr)


def _compressed(
    derived: Derived, moving: Mask, theta: Floats, block: Block, matrices: Matrices
) -> tuple[Compression, Indices]:
    """With the entries that each result reads."""
    size = len(theta)
    most = most_jacobian_directions(size)
    links = Links(size, most, min(size * most, MOST_LINKS))
    entries = np.where(moving, np.arange(size), NONE)
    reads = entries_read(derived, entries, theta, block, matrices, links)
    compression = Compression.of(links.pattern(), moving, links.border)

    results = block.rows * derived.size
    if compression.directions > most or results * compression.directions > PRODUCT_NUMBERS:
        raise TooDenseError("whole gradients cost no more")
    reads = reads.reshape(results, -1)
    own = np.where(links.border[reads], NONE, reads)
    return compression, np.hstack([own, sets.in_full(np.flatnonzero(links.border), (results,))])


def entries_read(
    derived: Derived,
    entries: Indices,
    theta: Floats,
    block: Block,
    matrices: Matrices,
    links: Links | None = None,
) -> Indices:
    """By row and result, a set of these numbers for the entries. `links` learns of the sets."""
    closed = derived.kernels.jaxpr(on_rows, (derived.traced,), theta, block, matrices)
    inputs = [Known.of_entries(entries), *map(Known.of_value, jax.tree.leaves((block, matrices)))]
    known = walked(closed, inputs, links, block.rows)
    if links is not None and known.reads is not None:
        links.add(known.reads)
    return known.in_full((block.rows, derived.size))


def on_rows(fn: Traced, theta: Array, block: Block, matrices: Matrices) -> jax.Array:
    of_row = partial(reading(fn, matrices), theta)
    return jax.vmap(of_row, axis_size=block.rows)(*block.columns)


def along(
    fn: Traced, seeds: jax.Array, theta: jax.Array, block: Block, matrices: Matrices
) -> tuple[jax.Array, jax.Array]:
    """The values, and their slopes along each column of `seeds`."""

    def along_one(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda theta: on_rows(fn, theta, block, matrices), (theta,), (seed,))

    with differentiating():
        return jax.vmap(along_one, 1, (None, -1))(seeds)
