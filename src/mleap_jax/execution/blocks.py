"""Rows as a kernel sees them, and how compiled code takes chunks of them."""

from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..common import Array, Shape


class Block(NamedTuple):
    """Rows that a kernel sees at once. Padding repeats a real row, at weight 0."""

    columns: tuple[Array, ...]
    weights: Array | None = None
    # If given, each column is a flat window on the user's memory whose rows start this far in.
    skews: Array | None = None
    # If given, the columns are the user's own, and are made `ready` a chunk at a time: they take
    # this row's types, and its values wherever the weight is 0.
    stand_in: tuple[Array, ...] | None = None

    @property
    def rows(self) -> int:
        return len(self.columns[0] if self.weights is None else self.weights)

    @property
    def ready(self) -> "Block":
        if self.stand_in is None:
            return self

        def mended(column: Array, row: Array) -> Array:
            column = column.astype(row.dtype)
            if self.weights is None:
                return column
            counted = jnp.expand_dims(self.weights != 0, range(self.weights.ndim, column.ndim))
            return jnp.where(counted, column, row)

        return Block(tuple(map(mended, self.columns, self.stand_in)), self.weights)

    def weighted(self, terms: jax.Array) -> jax.Array:
        """Every kernel differentiates this, which takes a third as long in `lax` as in `jnp`."""
        if self.weights is None:
            return terms
        weights = lax.convert_element_type(self.weights, terms.dtype)
        zeros = lax.full_like(weights, 0)
        # 0 × ∞ in the padding would turn an infinite loss into NaN.
        return lax.select(lax.ne(weights, zeros), lax.mul(weights, terms), zeros)

    def weighted_sum(self, terms: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sum of a term for each row, and that of their absolute values."""
        terms = self.weighted(terms)
        axes = tuple(range(terms.ndim))
        return lax.reduce_sum(terms, axes), lax.reduce_sum(lax.abs(lax.stop_gradient(terms)), axes)

    def chunk(self, number: Array, size: int, shapes: list[Shape], shards: int) -> "Block":
        """`size` rows from each shard. The last chunk overlaps the one before, at weight 0."""
        start = jnp.minimum(number * size, self.rows // shards - size)

        def cut(column: Array) -> Array:
            split = column.reshape(shards, len(column) // shards, *column.shape[1:])
            part = lax.dynamic_slice_in_dim(
                split, start, size, axis=1, allow_negative_indices=False
            )
            return part.reshape(shards * size, *column.shape[1:])

        if self.skews is None:
            columns = tuple(map(cut, self.columns))
        else:
            columns = tuple(
                lax.dynamic_slice_in_dim(
                    flat, skew + start * prod(shape), size * prod(shape)
                ).reshape(size, *shape)
                for flat, skew, shape in zip(self.columns, self.skews, shapes)
            )
        fresh = jnp.tile(start + jnp.arange(size) >= number * size, shards)
        weights = fresh * (1.0 if self.weights is None else cut(self.weights))
        return Block(columns, weights, stand_in=self.stand_in).ready

    def gather(self, index: Array, scale: Array) -> "Block":
        def pick(column: Array) -> Array:
            return (
                jnp.asarray(column)
                .at[index]
                .get(mode="promise_in_bounds", wrap_negative_indices=False)
            )

        weights = scale if self.weights is None else scale * pick(self.weights)
        return Block(jax.tree.map(pick, self.columns), weights, stand_in=self.stand_in).ready
