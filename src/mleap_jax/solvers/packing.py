"""A tree of numbers as one vector.

Each array costs microseconds to pass to compiled code, and a loop there copies each that it
carries. On a small problem that takes longer than all the steps do.
"""

from dataclasses import dataclass, field
from math import prod

import jax
import numpy as np

from ..common import Array, PyTree, Shape, namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Unlike `ravel_pytree`, this dispatches nothing to JAX for NumPy arrays."""

    numbers: Array
    structure: jax.tree_util.PyTreeDef = field(metadata={"static": True})
    kinds: tuple[tuple[Shape, np.dtype], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        xp = namespace(leaves[0])
        arrays = list(map(xp.asarray, leaves))
        numbers = xp.concatenate([array.ravel() for array in arrays], dtype=float)
        return cls(numbers, structure, tuple([(array.shape, array.dtype) for array in arrays]))


def unpacked(tree: PyTree) -> PyTree:
    """What `tree` holds, or `tree` itself if it is not packed."""
    if not isinstance(tree, Packed):
        return tree
    numbers = (
        tree.numbers if isinstance(tree.numbers, jax.core.Tracer) else np.asarray(tree.numbers)
    )
    leaves = []
    start = 0
    for shape, dtype in tree.kinds:
        stop = start + prod(shape)
        leaf = numbers[start:stop].reshape(shape) if shape else numbers[start]
        leaves.append(leaf if dtype == numbers.dtype else leaf.astype(dtype))
        start = stop
    return tree.structure.unflatten(leaves)
