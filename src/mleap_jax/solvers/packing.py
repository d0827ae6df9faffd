"""A solver's state as one vector.

XLA copies each array that a loop carries, and hands more than a few such copies to its threads.
On a small problem, waking them takes longer than all the steps do.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import jax
import numpy as np

from ..common import Array, PyTree, namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Unlike `ravel_pytree`, this dispatches nothing to JAX for NumPy arrays."""

    numbers: Array
    structure: Any = field(metadata={"static": True})
    kinds: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        numbers = namespace(leaves[0]).concatenate([leaf.ravel() for leaf in leaves], dtype=float)
        return cls(numbers, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


def unpacked(state: Any) -> PyTree:
    """The tree in `state`, or `state` itself if it is not packed."""
    if not isinstance(state, Packed):
        return state
    traced = isinstance(state.numbers, jax.core.Tracer)
    numbers, leaves = state.numbers if traced else np.asarray(state.numbers), []
    start = 0
    for shape, dtype in state.kinds:
        stop = start + prod(shape)
        leaves.append(numbers[start:stop].reshape(shape).astype(dtype))
        start = stop
    return state.structure.unflatten(leaves)
