"""Checksums of a fit's data, which tell whether two fits are to the same observations."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ..data import Table
from ..datasets import Part
from ..sparse import transposed, with_values

_NUMBERS_AT_ONCE = 2**18
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio. Stored fits depend on it.

Sums = Sequence[Sequence[int]]  # for each array of the data, one for each of its columns


class Checksum(NamedTuple):
    """Of the rows that count in one part, rounded to float32 so that the dtype does not matter."""

    part: Part
    weights: int
    in_order: Sums
    in_any_order: Sums


def checksums(tables: Mapping[Part, Table]) -> list[Checksum]:
    return [_checksum(part, table) for part, table in tables.items() if table.columns]


def columns_by_row(table: Table) -> list[int]:
    """Those that have a checksum. A joint model's data may hold others."""
    return [k for k, shape in enumerate(table.shapes) if shape[:1] == (table.rows,)]


def _checksum(part: Part, table: Table) -> Checksum:
    weights = np.ones(table.rows) if table.weights is None else table.weights
    by_row = columns_by_row(table)
    sums = [np.zeros((2, prod(table.shapes[k][1:])), np.uint64) for k in by_row]
    # A row of weight 0 has factors of 0.
    mixed = _mixed(weights)
    factors = np.stack([mixed * (_mixed(np.arange(table.rows), np.float64) | 1), mixed])
    for k, total in zip(by_row, sums):
        matrix = table.sparse.get(k)
        if matrix is not None:
            # Zeros add nothing, so this matches the dense matrix's.
            total += (transposed(with_values(matrix, _mixed(matrix.data))) @ factors.T).T
            continue
        step = max(_NUMBERS_AT_ONCE // max(total.shape[1], 1), 1)
        for start in range(0, table.rows, step):
            cells = np.asarray(table.columns[k][start : start + step])
            total += factors[:, start : start + step] @ _mixed(cells.reshape(len(cells), -1))
    in_order, in_any_order = ([total[k].tolist() for total in sums] for k in range(2))
    return Checksum(part, int(factors[0].sum()), in_order, in_any_order)


def _mixed(numbers: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded: np.ndarray = numbers.astype(dtype) + 0  # which turns −0 into 0
    bits = rounded.view(f"u{rounded.itemsize}").astype(np.uint64)
    bits = (bits ^ bits >> 32) * _ODD
    return bits ^ bits >> 32


def same_observations(first: Sequence[Checksum], second: Sequence[Checksum], nested: bool) -> bool:
    """Whether two models explain the same rows, though they may use different covariates.

    If `nested`, the first is the smaller.
    """
    theirs = {each.part: each for each in second}
    if {each.part for each in first} != theirs.keys():  # split in different ways
        pairs = [(_pooled(first), _pooled(second))]
    elif any(each.weights != theirs[each.part].weights for each in first):
        return False
    else:
        pairs = [(each.in_order, theirs[each.part].in_order) for each in first]
    return all(_among(a, b, nested) or (not nested and _among(b, a, nested)) for a, b in pairs)


def _pooled(parts: Sequence[Checksum]) -> Sums:
    """Those of all the rows together; none if the parts have different columns."""
    if len({tuple(map(len, each.in_any_order)) for each in parts}) != 1:
        return []
    by_array = zip(*(each.in_any_order for each in parts))
    return [np.array(sums, np.uint64).sum(axis=0).tolist() for sums in by_array]


def _among(mine: Sums, theirs: Sums, nested: bool) -> bool:
    """A model may use fewer columns, so each of its own must be among the other's.

    A design may be coded differently, so a matrix need not match if a response does. One that is as
    wide as the other's could be a response itself, unless the two have a column in common.
    """
    known = set().union(*theirs)
    widths = set(map(len, theirs))
    unmatched = [sums for sums in mine if not known.issuperset(sums)]

    def is_a_design(sums: Sequence[int]) -> bool:
        return len(sums) > 1 and (len(sums) not in widths or not (nested or known.isdisjoint(sums)))

    return all(map(is_a_design, unmatched)) and len(unmatched) < len(mine)
