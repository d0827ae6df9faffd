"""The numbers in a pytree of parameters, apart from the leaves that are only carried along."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from .common import Array, PyTree, Shape

# For each dict in a pytree, where each of its keys comes when they are sorted; or empty if all are.
KeyOrders = tuple[tuple[int, ...], ...]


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


class Form(NamedTuple):
    """All of `init` but its values."""

    structure: PyTreeDef  # of the numbers, with None for what is carried
    shapes: tuple[Shape, ...]
    carried: Carried = NOTHING
    orders: KeyOrders = ()

    def unflatten(self, leaves: Iterable[Array]) -> PyTree:
        return in_order(self.carried.around(self.structure.unflatten(leaves)), self.orders)


def flatten(params: PyTree) -> tuple[list[Array], Form]:
    """The numbers in `init`, as arrays."""
    numbers, carried = partition(params)
    leaves, structure = jax.tree.flatten(numbers)
    arrays = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
    if not arrays or any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError(f"`init` must be a number, an array or a pytree of them, not {params!r}.")
    shapes = tuple(array.shape for array in arrays)
    return arrays, Form(structure, shapes, carried, key_orders(params))


def key_orders(tree: PyTree) -> KeyOrders:
    """JAX sorts the keys of a dict, so that `*p.values()` would swap what the user meant."""

    def orders(tree: PyTree) -> Iterator[tuple[int, ...]]:
        for node in filter(_is_dict, jax.tree.leaves(tree, is_leaf=_is_dict)):
            places = {key: place for place, key in enumerate(sorted(node))}
            yield tuple(map(places.__getitem__, node))
            yield from orders(list(node.values()))

    found = tuple(orders(tree))
    return () if all(list(order) == sorted(order) for order in found) else found


def in_order(tree: PyTree, orders: KeyOrders) -> PyTree:
    """A tree that JAX has rebuilt, with its keys as they were."""
    given = iter(orders)

    def restored(node: Any) -> Any:
        if not _is_dict(node):
            return node
        keys = list(node)
        return {keys[k]: within(node[keys[k]]) for k in next(given)}

    def within(tree: PyTree) -> PyTree:
        return jax.tree.map(restored, tree, is_leaf=_is_dict)

    return within(tree) if orders else tree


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
    return in_order(carried.around(jax.tree.map(function, numbers)), key_orders(params))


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


def _is_dict(node: Any) -> bool:
    return type(node) is dict


def _is_none(leaf: Any) -> bool:
    return leaf is None
