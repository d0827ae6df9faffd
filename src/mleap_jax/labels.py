"""Where labels come from: pandas objects in `init`, and the frames that parameters multiply."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

import jax
import numpy as np
from jax.extend.core import Jaxpr

from .alignment import refuse_misplaced
from .common import Indices, PyTree, listing
from .data import Table, headings_of, own_labels
from .names import Axis, Labels, leaf_name
from .tracing.jaxprs import aval
from .tracing.pairings import UNKNOWN, Marks, pairings
from .trees import numbers_in

Headings = Sequence[tuple[str, ...]]  # of each of `nll`'s arguments; empty unless it is a frame


def labels_in(init: PyTree) -> Labels:
    """The index of each Series, and the index and columns of each frame."""
    found = []
    for path, leaf in jax.tree.leaves_with_path(numbers_in(init)):
        axes = tuple(map(own_labels, getattr(leaf, "axes", ()))) or ((), headings_of(leaf))
        for axis in axes:
            _refuse_repeats(axis, f"{leaf_name(path)} in `init`")
        found.append(axes if any(axes) else ())
    return tuple(found) if any(found) else ()


@contextmanager
def checking_lengths(
    leaves: Sequence[str], labels: Labels, tables: Sequence[Table]
) -> Iterator[None]:
    """JAX's complaint about shapes, put in terms of labels if their number is the cause."""
    try:
        yield
    except TypeError as error:
        widths = {shape[-1] for table in tables for shape in table.shapes if len(shape) > 1}
        for leaf, axes in zip(leaves, labels):
            lengths = [len(axis) for axis in axes if axis]
            if "shape" in str(error) and lengths and widths and widths.isdisjoint(lengths):
                raise ValueError(
                    f"{leaf} has {listing(lengths)} labels in `init`, but the data have "
                    f"{listing(sorted(widths))} columns: {error}"
                ) from error
        raise


def with_columns(
    given: Labels, leaves: Sequence[str], uses: Iterable[tuple[Jaxpr, Headings]]
) -> Labels:
    """`given`, and wherever it has none, the one column that each position multiplies."""
    uses = [(jaxpr, headings) for jaxpr, headings in uses if any(headings)]
    if not uses:
        return given
    found = _multiplied(uses, len(leaves))
    merged = [
        tuple(_merged(name, *pair) for pair in zip_longest(own, axes, fillvalue=()))
        for name, own, axes in zip(leaves, given or [()] * len(leaves), found)
    ]
    return tuple(axes if any(axes) else () for axes in merged) if any(map(any, merged)) else ()


def _multiplied(uses: Sequence[tuple[Jaxpr, Headings]], leaves: int) -> list[list[Axis]]:
    shapes = [aval(variable).shape for variable in uses[0][0].invars[:leaves]]
    positions = sum(map(sum, shapes))
    runs = iter(
        np.split(np.arange(positions), np.cumsum([n for s in shapes for n in s], dtype=int))
    )
    of_leaves = [tuple(next(runs) for _ in shape) for shape in shapes]
    numbers: dict[str, int] = {}  # of the columns, which follow those of the positions

    def of_argument(shape: tuple[int, ...], names: tuple[str, ...]) -> Marks:
        marks = np.array([numbers.setdefault(name, positions + len(numbers)) for name in names])
        return (*[None] * (len(shape) - 1), marks) if names else ()

    met: list[Indices] = [np.empty((0, 2), int)]
    for jaxpr, headings in uses:
        arguments = (aval(variable).shape for variable in jaxpr.invars[leaves:])
        marks = [*of_leaves, *map(of_argument, arguments, headings)]
        met += map(np.column_stack, pairings(jaxpr, marks))
    position, column = np.unique(np.sort(np.concatenate(met), axis=1), axis=0).T
    paired = (position != UNKNOWN) & (position < positions) & (column >= positions)
    position = position[paired]
    column = column[paired]
    labels = np.full(positions, None)
    labels[position] = np.array(list(numbers), object)[column - positions]
    labels[np.bincount(position, minlength=positions) > 1] = None
    frames = {names for _, headings in uses for names in headings if names}
    for names in frames:
        if not set(labels).isdisjoint(names):
            _refuse_repeats(names, "a frame in `data`")
    return [[_if_distinct(tuple(labels[run])) for run in axes] for axes in of_leaves]


def _if_distinct(axis: Axis) -> Axis:
    """One leaf may multiply two frames that have a column's name in common."""
    counts = Counter(axis)
    kept = tuple(label if counts[label] == 1 else None for label in axis)
    return () if all(label is None for label in kept) else kept


def _merged(leaf: str, given: Axis, columns: Axis) -> Axis:
    refuse_misplaced(given, f"{leaf} in `init`", columns, "it multiplies the columns")
    return given or columns


def _refuse_repeats(labels: Axis, where: str) -> None:
    repeated = [repr(label) for label, count in Counter(labels).items() if count > 1]
    if repeated:
        raise ValueError(
            f"Labels must be distinct, but {listing(repeated)} is repeated in {where}. Rename "
            "them, or pass `.to_numpy()` to do without labels."
        )
