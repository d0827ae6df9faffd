"""The structure of a pytree as JSON, which holds no code."""

from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import jax

from ...common import PyTree


class Fields(SimpleNamespace):
    """Stands in for a named tuple or a dataclass of the user's, with the same fields in order."""

    def __iter__(self) -> Iterator[PyTree]:
        return iter(vars(self).values())

    def __getitem__(self, position: int) -> PyTree:
        return list(self)[position]


jax.tree_util.register_pytree_with_keys(
    Fields,
    lambda node: (
        [(jax.tree_util.GetAttrKey(k), v) for k, v in vars(node).items()],
        (*vars(node),),
    ),
    lambda names, values: Fields(**dict(zip(names, values))),
)


def described(node: PyTree) -> Any:
    """A pytree as JSON. A class of the user's is known only by the names of its fields."""
    if node is None or isinstance(node, int):
        return node
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    keys = [key for (key,), _ in children]
    values = [described(child) for _, child in children]
    if type(node) is dict or (keys and isinstance(keys[0], jax.tree_util.DictKey)):
        kind = "dict" if type(node) is dict else "ordered dict"
        return {"kind": kind, "keys": [key.key for key in keys], "values": values}
    if keys and isinstance(keys[0], jax.tree_util.GetAttrKey):
        return {"kind": "fields", "keys": [key.name for key in keys], "values": values}
    return {"kind": "list" if isinstance(node, list) else "tuple", "keys": [], "values": values}


def rebuilt(description: Any) -> PyTree:
    if not isinstance(description, dict):
        return description
    kind = description["kind"]
    values = list(map(rebuilt, description["values"]))
    keys = [tuple(key) if isinstance(key, list) else key for key in description["keys"]]
    if kind == "fields":
        return Fields(**dict(zip(description["keys"], values)))
    if kind in ("list", "tuple"):
        return values if kind == "list" else tuple(values)
    return {"dict": dict, "ordered dict": OrderedDict}[kind](zip(keys, values))
