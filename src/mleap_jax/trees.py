"""The numbers in a pytree of parameters, apart from the leaves that are only carried along."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from typing import Any

import jax
import numpy as np

from .common import PyTree


@dataclass(frozen=True, eq=False)
class Carried:
    """Leaves such as a network's activation. Two of these are equal if a trace would be."""

    leaves: tuple[Any, ...] = ()  # for each None among the numbers, or empty if all stay None

    def around(self, numbers: PyTree) -> PyTree:
        """The whole pytree again."""
        if not self.leaves:
            return numbers
        given = iter(self.leaves)
        return jax.tree.map(lambda n: next(given) if n is None else n, numbers, is_leaf=_is_none)

    @property
    def _identity(self) -> tuple[Any, ...]:
        plain = str | int | float
        return tuple((type(v), v if isinstance(v, plain) else id(v)) for v in self.leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Carried) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


NOTHING = Carried()


def partition(params: PyTree) -> tuple[PyTree, Carried]:
    """`params` with None for each leaf that is not to be estimated, and those leaves."""
    nodes = jax.tree.leaves_with_path(params, is_leaf=_has_own_convention)
    estimated = [flag for path, node in nodes for flag in _estimated(path, node)]
    if all(estimated):
        return params, NOTHING
    leaves, structure = jax.tree.flatten(params, is_leaf=_is_none)
    flags = iter(estimated)
    kept = [leaf if leaf is not None and next(flags) else None for leaf in leaves]
    others = (leaf for leaf, number in zip(leaves, kept) if number is None)
    return jax.tree.unflatten(structure, kept), Carried(tuple(others))


def numbers_in(params: PyTree) -> PyTree:
    return partition(params)[0]


def map_numbers(function: Callable[[Any], Any], params: PyTree) -> PyTree:
    numbers, carried = partition(params)
    return carried.around(jax.tree.map(function, numbers))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _estimated(path: tuple[Any, ...], node: Any) -> list[bool]:
    if _has_own_convention(node):
        return [_is_equinox_layer(node) and _holds_floats(v) for v in jax.tree.leaves(node)]
    is_flag = isinstance(node, bool) and path and isinstance(path[-1], jax.tree_util.GetAttrKey)
    return [not is_flag and _is_numeric(node)]


def _has_own_convention(node: Any) -> bool:
    """Equinox's layers hold settings as Python numbers, and Flax keeps state beside its `Param`."""
    if _is_equinox_layer(node):
        return True
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)


def _is_equinox_layer(node: Any) -> bool:
    return type(node).__module__.startswith("equinox.nn.")


def _holds_floats(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def _is_numeric(leaf: Any) -> bool:
    """Arrays of any kind are meant as numbers, and are refused later if they are not."""
    if isinstance(leaf, jax.Array | Number):
        return not is_key(leaf)
    array = np.asarray(leaf)
    return array.ndim > 0 or array.dtype.kind in "biufc"


def _is_none(leaf: Any) -> bool:
    return leaf is None
