"""Looking through the data for what a function would misread, and saying where it is."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import repeat, starmap
from math import prod

import jax.numpy as jnp
import numpy as np

from .common import Array, is_traced, listing
from .data import Column, Table
from .datasets import Section
from .tracing.faults import Fault
from .tracing.traced import Traced

_NUMBERS_AT_ONCE = 2**18  # read from a column, which may be on disk; they stay in cache
_ROWS_TRIED = 1024  # evenly spread, which show a column's spread well enough
# Of a column's standard deviation. Noise of this size shrinks a slope by under 1e-5 of itself.
_HARMLESS_ROUNDING = 4e-3


def has_gaps(table: Table, columns: Sequence[int]) -> bool:
    """Whether any of these columns holds NaN in a row that counts, or is traced and so may."""
    weights = None if is_traced(table.weights) else table.weights

    def has_gap(rows: slice, part: Array) -> bool:
        if not np.isnan(part.max(initial=0)):
            return False
        if weights is None:
            return True
        gaps = np.isnan(part).any(axis=tuple(range(1, part.ndim)))
        return bool((gaps & (weights[rows] != 0)).any())

    chosen = (table.columns[k] for k in columns)
    return any(is_traced(c) or any(starmap(has_gap, _stretches(c))) for c in chosen)


def _stretches(column: Column) -> Iterator[tuple[slice, Array]]:
    if not column.shape or type(column) is np.ndarray or isinstance(column, jnp.ndarray):
        yield slice(None), column  # type: ignore[misc]
        return
    step = max(_NUMBERS_AT_ONCE // max(prod(column.shape[1:]), 1), 1)
    for start in range(0, column.shape[0], step):
        rows = slice(start, start + step)
        yield rows, np.asarray(column[rows])


def refuse_rounded(section: Section, function: Traced, dtype: np.dtype, remedy: str) -> None:
    """A column far from zero for its spread, as Unix times are, does not survive float32."""
    if dtype != np.float32:
        return
    table = section.table
    rounded = [
        k
        for k in function.columns_read_as_floats
        if not is_traced(column := table.columns[k]) and column.dtype != np.float32
        if column.shape and k not in table.sparse
    ]
    differences = [pair for pair in function.columns_subtracted if set(pair) <= set(rounded)]
    for chosen in [*zip(rounded), *differences]:
        loss = _rounding([table.columns[k] for k in chosen], table.weights)
        if loss > _HARMLESS_ROUNDING:
            raise ValueError(
                f"float32 cannot hold {' − '.join(table.labels[k] for k in chosen)}: rounding "
                f"moves its values by up to {loss:.2g} of their standard deviation. {remedy}, or "
                "centre it beforehand."
            )


def _rounding(columns: Sequence[Column], weights: Array | None) -> float:
    """The most that float32 moves a column, or the difference of two, in standard deviations."""
    rows = slice(None, None, max(columns[0].shape[0] // _ROWS_TRIED, 1))
    if len({column.shape for column in columns}) > 1:
        return 0.0
    given = [np.asarray(column[rows], float) for column in columns]
    if weights is not None and not is_traced(weights):
        given = [each[weights[rows] != 0] for each in given]
    with np.errstate(all="ignore"):
        values = reduce(np.subtract, given)
        held = reduce(np.subtract, [each.astype(np.float32) for each in given])
        present = np.isfinite(values)
        counts = present.sum(axis=0)
        values = np.where(present, values, 0)
        deviations = present * (values - values.sum(axis=0) / counts)
        spread = np.sqrt(np.square(deviations).sum(axis=0) / counts)
        moves = np.abs(values - held).max(axis=0, initial=0, where=present)
        size = np.abs(given[0]).max(axis=0, initial=0, where=present)
        varies = spread > np.finfo(float).eps ** 0.75 * size
        return float(np.where(varies, moves / spread, 0).max(initial=0))


def is_too_coarse(column: Array) -> Array:
    """The same, as far as it shows in a traced column that JAX has rounded already."""
    spread = jnp.nanstd(column - column[:1], axis=0)
    moves = jnp.spacing(jnp.nanmax(jnp.abs(column), axis=0)) / 2
    return ((spread > 0) & (moves > _HARMLESS_ROUNDING * spread)).any()


def row_fault(fault: Fault, name: str, section: Section, unit: int | None) -> ValueError:
    """The error for a fault in one unit. A joint function's terms need not be rows."""
    if section.joint:
        unit = first_gap(section.table) if fault is Fault.MISSING else _worst_code(section, fault)
    suspects = contents(section, unit, "f" if fault is Fault.MISSING else "iu")
    return ValueError(fault.explanation(name, section.place(unit), suspects))


def first_gap(table: Table) -> int | None:
    """The first row that holds NaN."""
    gaps = (np.argwhere(np.isnan(np.atleast_1d(np.asarray(c)))) for c in table.columns)
    return min((int(gap[0, 0]) for gap in gaps if len(gap)), default=None)


def _worst_code(section: Section, fault: Fault) -> int | None:
    """The row that holds a bad index, if only one column could."""
    codes = [c for c in section.table.columns if c.dtype.kind in "iu" and len(c.shape) == 1]
    if len(codes) != 1:
        return None
    column = np.asarray(codes[0])
    return int(np.argmin(column) if fault is Fault.NEGATIVE else np.argmax(np.abs(column)))


def contents(section: Section, unit: int | None, kinds: str) -> str:
    """The suspects in a row or a group: its integers, or its floats that are not finite."""
    table = section.given
    found = []
    described = list(zip(table.labels, table.columns, table.headings or repeat(())))
    for row in [] if unit is None else section.rows_of(unit):
        for label, column, headings in described:
            is_suspect = label not in table.compressed and column.dtype.kind in kinds
            if not is_suspect or row >= (column.shape or [0])[0]:
                continue
            cells = np.asarray(column[row : row + 1])[0]
            suspect = ~np.isfinite(cells) if kinds == "f" else np.ones(cells.shape, bool)
            for index in np.argwhere(suspect):
                within = f" in column {listing(index)}" if len(index) else ""
                within += f" ({headings[index[0]]})" if headings else ""
                within += "" if section.members is None else f" in row {row}"
                found.append(f"{label} is {cells[tuple(index)]}{within}")
    return f" There {listing(found)}." if found else ""
