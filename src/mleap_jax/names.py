"""Names and labels for the entries of a parameter pytree, and selection by either."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from math import prod
from typing import Any

import jax
import numpy as np

from .common import Indices, Mask, PyTree, Shape, listing
from .trees import numbers_in

Names = str | Sequence[str]
# The label of each position along each axis of each leaf. An empty tuple has none, at any level.
Axis = tuple[str | None, ...]
Labels = tuple[tuple[Axis, ...], ...]

_SLICE = re.compile(r"(-?\d+)?\s*:\s*(-?\d+)?\s*(?::\s*(-?[1-9]\d*)?)?")
_in_force: ContextVar[Labels] = ContextVar("labels", default=())


def leaf_name(path: Sequence[Any]) -> str:
    name = ""
    for key in path:
        label = jax.tree_util.keystr((key,), simple=True)
        if isinstance(key, jax.tree_util.SequenceKey | jax.tree_util.FlattenedIndexKey):
            name = f"{name or 'theta'}[{label}]"
        else:
            name = f"{name}.{label}" if name else label
    return name or "theta"


def leaf_names(structure: jax.tree_util.PyTreeDef) -> list[str]:
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [leaf_name(path) for path, _ in paths]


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


@dataclass(frozen=True, eq=False)
class Catalogue:
    """What each entry is called: a name from its position, and a label that may say more."""

    leaves: tuple[str, ...]
    shapes: tuple[Shape, ...]
    axes: Labels = ()

    @classmethod
    def of(cls, params: PyTree) -> "Catalogue":
        """With the labels of any surrounding `labelled` block."""
        paths, leaves = zip(*jax.tree.leaves_with_path(numbers_in(params)))
        return cls(tuple(map(leaf_name, paths)), tuple(map(np.shape, leaves)), _in_force.get())

    @cached_property
    def names(self) -> tuple[str, ...]:
        return Catalogue(self.leaves, self.shapes).labels if self.axes else self.labels

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(
            f"{leaf}[{','.join(index)}]" if index else leaf
            for number, leaf in enumerate(self.leaves)
            for index in product(*self._shown(number))
        )

    def _shown(self, number: int) -> list[list[str]]:
        shape = self.shapes[number]
        return list(map(_shown, (self.axes and self.axes[number]) or [()] * len(shape), shape))

    def select(self, wanted: Names, option: str) -> Mask:
        """A mask of the entries that `wanted` covers."""
        mask = np.zeros(sum(map(prod, self.shapes)), bool)
        for name in as_tuple(wanted, option):
            found = np.concatenate([np.empty(0, int), *self._covered(name)])
            if not len(found):
                raise _unknown(option, name, self.labels)
            mask[found] = True
        return mask

    def _covered(self, name: str) -> Iterator[Indices]:
        starts = accumulate(map(prod, self.shapes), initial=0)
        for number, (leaf, shape, start) in enumerate(zip(self.leaves, self.shapes, starts)):
            if covers(name, leaf):
                yield start + np.arange(prod(shape))
            elif shape and name.startswith(leaf + "[") and name.endswith("]"):
                index = _parsed(name[len(leaf) + 1 : -1], self._shown(number))
                if index is not None:
                    yield start + np.arange(prod(shape)).reshape(shape)[index].ravel()


@contextmanager
def labelled(axes: Labels) -> Iterator[None]:
    """A prior is a function of the parameters alone, and this is how it learns their labels."""
    token = _in_force.set(axes)
    try:
        yield
    finally:
        _in_force.reset(token)


def _shown(axis: Axis, length: int) -> list[str]:
    """Labels are quoted if one of them would read as the name of another position."""
    positions = list(map(str, range(length)))
    if not axis:
        return positions
    others = {label for label, own in zip(axis, positions) if label != own}
    form = str if others.isdisjoint(positions) else repr
    return [own if label is None else form(label) for label, own in zip(axis, positions)]


def _parsed(text: str, axes: Sequence[list[str]]) -> tuple[int | slice, ...] | None:
    """The index that `text` spells. A label may itself hold commas, so each one is tried."""
    last = _position(text, axes[0])
    if last is not None:
        return (last,)
    for comma in re.finditer(",", text if len(axes) > 1 else ""):
        first = _position(text[: comma.start()], axes[0])
        if first is not None and (rest := _parsed(text[comma.end() :], axes[1:])) is not None:
            return first, *rest
    return None


def _position(text: str, axis: list[str]) -> int | slice | None:
    for label in (text, text := text.strip()):
        if label in axis:
            return axis.index(label)
    if re.fullmatch(r"-?\d+", text):
        return int(text) if -len(axis) <= int(text) < len(axis) else None
    parts = _SLICE.fullmatch(text)
    return None if parts is None else slice(*(part and int(part) for part in parts.groups()))


def whole_leaves(wanted: Names, leaves: Sequence[str], option: str) -> tuple[str, ...]:
    """The `leaves` that `wanted` covers."""
    names = as_tuple(wanted, option)
    for name in names:
        parents = [leaf for leaf in leaves if leaf != name and covers(leaf, name)]
        if parents:
            raise ValueError(
                f"`{option}` takes whole leaves, and {name!r} is a part of {parents[0]}. Give that "
                "part a leaf of its own in `init`."
            )
        if not any(covers(name, leaf) for leaf in leaves):
            raise _unknown(option, name, leaves)
    return tuple(leaf for leaf in leaves if any(covers(name, leaf) for name in names))


def _unknown(option: str, name: str, known: Sequence[str]) -> ValueError:
    return ValueError(
        f"`{option}` names {name!r}, which is not a parameter. The parameters are {listing(known)}."
    )
