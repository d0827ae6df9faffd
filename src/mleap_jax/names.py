"""Names for the leaves and entries of a parameter pytree, and selection by name."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import jax
import numpy as np

from .common import Mask, listing

Names = str | Sequence[str]


def leaf_name(path: Sequence[Any]) -> str:
    name = ""
    for key in path:
        label = jax.tree_util.keystr((key,), simple=True)
        if isinstance(key, jax.tree_util.SequenceKey | jax.tree_util.FlattenedIndexKey):
            name = f"{name or 'theta'}[{label}]"
        else:
            name = f"{name}.{label}" if name else label
    return name or "theta"


def entry_names(leaf: str, shape: tuple[int, ...]) -> list[str]:
    if not shape:
        return [leaf]
    axes = (map(str, range(length)) for length in shape)
    return [f"{leaf}[{','.join(index)}]" for index in product(*axes)]


def covers(prefix: str, name: str) -> bool:
    """Whole components only: `beta` covers `beta[0]` but not `beta2`."""
    return name == prefix or name.startswith((prefix + ".", prefix + "["))


def as_tuple(names: Names | None, option: str) -> tuple[str, ...]:
    if names is None:
        return ()
    if isinstance(names, dict):
        raise TypeError(f"`{option}` takes a list of names, not a dict; values belong in `init`.")
    wanted = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"`{option}` takes names such as 'beta' or 'beta[0]', not {names!r}.")
    return wanted


def select(wanted: Names, names: Sequence[str], option: str) -> Mask:
    """A mask over `names` of those that `wanted` covers."""
    mask = np.zeros(len(names), bool)
    for prefix in as_tuple(wanted, option):
        covered = [covers(prefix, name) for name in names]
        if not any(covered):
            raise ValueError(
                f"`{option}` names {prefix!r}, which is not a parameter. "
                f"The parameters are {listing(names)}."
            )
        mask |= covered
    return mask


def whole_leaves(wanted: Names, leaves: Sequence[str], option: str) -> tuple[str, ...]:
    """The `leaves` that `wanted` covers."""
    for name in as_tuple(wanted, option):
        if parents := [leaf for leaf in leaves if leaf != name and covers(leaf, name)]:
            raise ValueError(
                f"`{option}` takes whole leaves, and {name!r} is a part of {parents[0]}. Give that "
                "part a leaf of its own in `init`."
            )
    return tuple(leaf for leaf, chosen in zip(leaves, select(wanted, leaves, option)) if chosen)
