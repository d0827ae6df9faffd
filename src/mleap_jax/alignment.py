"""Refusing pandas objects whose labels disagree, since everything here is paired by position."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .common import PyTree, listing


def refuse_unaligned(data: PyTree, name: str = "data", /, **others: Any) -> None:
    """Those of equal length in `data`, or among the `others`, must have one index."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return

    def indexes(value: Any, label: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, pandas.Series | pandas.DataFrame):
            yield label, value.index
        elif value is data and isinstance(value, tuple):
            for position, part in enumerate(value):
                yield from indexes(part, f"{label}[{position}]")
        elif isinstance(value, Mapping) and not hasattr(value, "shape"):
            for key, part in value.items():
                yield from indexes(part, f"{label}[{key!r}]")

    found = list(indexes(data, name))
    for option, value in others.items():
        found += indexes(value, f"`{option}`")
    by_length: dict[int, tuple[str, Any]] = {}
    for label, index in found:
        first, expected = by_length.setdefault(len(index), (label, index))
        if not index.equals(expected):
            raise ValueError(
                f"{first} and {label} have different pandas indexes: {_difference(expected, index)}"
                ". Rows are paired by position, which would pair the wrong ones. Align them with "
                "`.loc`, or call `dropna` once on the whole frame. If position is what is meant, "
                "pass `.to_numpy()`."
            )


def _difference(first: Any, second: Any) -> str:
    unmatched = first[~first.isin(second)]
    if len(unmatched):
        return f"only the first has {listing(unmatched)}"
    return "the same labels are in another order"


def refuse_misplaced(
    labels: Sequence[Any], what: str, expected: Sequence[Any], partner: str
) -> None:
    """A label that both have must be in one place. They may differ by being names of one's own."""
    places = {label: place for place, label in enumerate(expected) if label is not None}
    if any(places.get(label, place) != place for place, label in enumerate(labels)):
        raise ValueError(
            f"The labels of {what} are {listing(labels)}, but {partner} {listing(expected)}. They "
            "are paired by position, so put them in that order with `.reindex`, or pass "
            "`.to_numpy()` if position is what is meant."
        )
