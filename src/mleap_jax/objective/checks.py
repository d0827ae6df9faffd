"""Explaining a loss or gradient that is not finite at the start, by row and parameter."""

from collections.abc import Iterable

import numpy as np

from ..common import Floats, listing
from .core import Objective
from .kinks import off_zero


def check_start(objective: Objective, x: Floats, gradient_too: bool) -> float:
    """The loss at the start, or an error that says why there is none."""
    # The proximal solver begins with this gradient, and on a path it is known already.
    here = objective.gradient(x) if gradient_too or objective.kinked is not None else None
    value = objective.value(x) if here is None else float(here.value)
    if not np.isfinite(value):
        with objective.rows.team.together():
            _explain_value(objective, x)
        raise ValueError("The loss overflows at `init`. Start nearer the data.")
    if objective.program.has_indexing:
        strict_terms = objective.data.by_row(objective.program.likelihood.strict.terms, x)
        with objective.rows.team.together():
            if found := _first_bad_row(objective, strict_terms):
                row = found[0] or (_largest_code(objective) if objective.rows.indivisible else 0)
                raise ValueError(
                    f"`nll` indexes out of range{_place(row)}, which JAX would silently clamp "
                    f"or drop.{_contents(objective, row, 'iu')} Codes must run from 0 to one "
                    "less than the length of what they index."
                )
    if here is not None and not np.isfinite(here.gradient).all():
        check_gradient(objective, x)
    return value


def check_gradient(objective: Objective, x: Floats) -> None:
    """Raise an error that names the row, if the gradient at `x` is not finite."""
    x = off_zero(x)
    bad = ~np.isfinite(objective.gradient(x).gradient)
    if not bad.any():
        return
    layout = objective.program.layout
    names = listing(layout.named(layout.entries_of(bad)))
    remedy = (
        "Its slope is infinite or undefined there, as that of a square root is at 0. Start "
        "elsewhere, or give the parameter a constraint that keeps it away."
    )
    slopes = ((rows, each[:, np.argmax(bad)]) for rows, each in objective.data.gradients(x))
    with objective.rows.team.together():
        found = None if objective.rows.indivisible else _first_bad_row(objective, slopes)
        if found:
            raise ValueError(
                f"The gradient of `nll` for {names} is not finite{_place(found[0])}."
                f"{_contents(objective, found[0], 'f')} {remedy}"
            )
    raise ValueError(f"The gradient of the loss for {names} is not finite at `init`. {remedy}")


def impossible_row(objective: Objective, x: Floats) -> str:
    """Words for the first row whose `nll` is not finite at `x`; none if there is no such row."""
    found = _first_bad_row(objective, objective.data.by_row(objective.data.formula.terms, x))
    return _place(found[0]) if found else ""


def _explain_value(objective: Objective, x: Floats) -> None:
    if not np.isfinite(objective.penalty(x)):
        raise ValueError("`log_prior` is not finite at `init`. Start inside the prior's support.")
    found = _first_bad_row(objective, objective.data.by_row(objective.data.formula.terms, x))
    if found is None:
        return
    row, value = found
    if objective.rows.indivisible:
        row = _first_gap(objective) if _first_gap(objective) is not None else row
    if contents := _contents(objective, row, "f"):
        remedy = "Fill in or remove such rows, or give them weight 0."
    else:
        layout = objective.program.layout
        remedy = (
            f"Start {listing([leaf.name for leaf in layout.leaves])} where every row is possible, "
            "give a scale or a probability its constraint, and check that the row's values and "
            "indices are in range."
        )
    raise ValueError(f"`nll` is {value} at `init`{_place(row)}.{contents} {remedy}")


def _first_bad_row(
    objective: Objective, by_row: Iterable[tuple[slice, Floats]]
) -> tuple[int | None, float] | None:
    """The first result that counts and is not finite, and its row if it has one."""
    weights = objective.rows.table.weights
    for rows, results in by_row:
        bad = ~np.isfinite(results) & (True if weights is None else weights[rows] > 0)
        if bad.any():
            first = int(np.argmax(bad))
            return (first + (rows.start or 0) if bad.ndim else None), float(results.flat[first])
    return None


def _first_gap(objective: Objective) -> int | None:
    """In a joint model one bad row spoils the others' terms, so look at the data themselves."""
    gaps = (
        np.argwhere(np.isnan(np.atleast_1d(np.asarray(c)))) for c in objective.rows.table.columns
    )
    return min((int(gap[0, 0]) for gap in gaps if len(gap)), default=None)


def _largest_code(objective: Objective) -> int | None:
    """The same for an index: the row that holds it, if only one column could."""
    codes = [c for c in objective.rows.table.columns if c.dtype.kind in "iu" and len(c.shape) == 1]
    if len(codes) != 1:
        return None
    column = np.asarray(codes[0])
    forbidden = objective.program.layout.latent.any() and column.min() < 0
    return int(np.argmin(column) if forbidden else np.argmax(np.abs(column)))


def _place(row: int | None) -> str:
    return "" if row is None else f" in row {row}"


def _contents(objective: Objective, row: int | None, kinds: str) -> str:
    """The suspects in a row: its integers, or its floats that are not finite."""
    table, found = objective.rows.table, []
    for label, column in zip(table.labels, table.columns):
        if row is not None and column.dtype.kind in kinds and row < (column.shape or [0])[0]:
            cells = np.asarray(column[row : row + 1])[0]
            suspect = ~np.isfinite(cells) if kinds == "f" else np.ones(cells.shape, bool)
            for index in np.argwhere(suspect):
                within = f" in column {listing(index)}" if len(index) else ""
                found.append(f"{label} is {cells[tuple(index)]}{within}")
    return f" There {listing(found)}." if found else ""
