"""Explaining a loss or gradient that is not finite at the start, by row and parameter."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from ..common import Floats, listing
from .core import Objective
from .generic import off_zero
from .terms import DataTerm


def check_start(objective: Objective, x: Floats, gradient_too: bool) -> float:
    """The loss at the start, or an error that says why there is none."""
    # The proximal solver begins with this gradient, and on a path it is known already.
    here = objective.gradient(x) if gradient_too or objective.l1_mask is not None else None
    value = objective.value(x) if here is None else float(here.value)
    if not np.isfinite(value):
        with objective.team.together():
            if not np.isfinite(objective.penalty(x)):
                raise ValueError(
                    "`log_prior` is not finite at `init`. Start inside the prior's support."
                )
            for term in objective.data:
                _explain_value(term, x)
        raise ValueError("The loss overflows at `init`. Start nearer the data.")
    for term in objective.data:
        if term.formula.has_indexing:
            with objective.team.together():
                _check_indices(term, term.by_row(term.formula.strict.terms, x))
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
    names = listing(layout.labelled(layout.entries_of(bad)))
    remedy = (
        "Its slope is infinite or undefined there, as that of a square root is at 0. Start "
        "elsewhere, or give the parameter a constraint that keeps it away."
    )
    with objective.team.together():
        for term in objective.data:
            slopes = ((rows, each[:, np.argmax(bad)]) for rows, each in term.gradients(x))
            if not term.rows.indivisible and (found := _first_bad_row(term, slopes)):
                raise ValueError(
                    f"The gradient of `nll` for {names} is not finite{term.section.place(found[0])}"
                    f".{_contents(term, found[0], 'f')} {remedy}"
                )
    raise ValueError(f"The gradient of the loss for {names} is not finite at `init`. {remedy}")


def impossible_row(objective: Objective, x: Floats) -> str:
    """Words for the first row whose `nll` is not finite at `x`; none if there is no such row."""
    for term in objective.data:
        if found := _first_bad_row(term, term.by_row(term.formula.terms, x)):
            return term.section.place(found[0])
    return ""


def _check_indices(term: DataTerm, strict_terms: Iterable[tuple[slice, Floats]]) -> None:
    if found := _first_bad_row(term, strict_terms):
        row = found[0] or (_largest_code(term) if term.rows.indivisible else 0)
        raise ValueError(
            f"`nll` indexes out of range{term.section.place(row)}, which JAX would silently clamp "
            f"or drop.{_contents(term, row, 'iu')} Codes must run from 0 to one less than the "
            "length of what they index."
        )


def _explain_value(term: DataTerm, x: Floats) -> None:
    found = _first_bad_row(term, term.by_row(term.formula.terms, x))
    if found is None:
        return
    row, value = found
    if term.rows.indivisible:
        row = _first_gap(term) if _first_gap(term) is not None else row
    if contents := _contents(term, row, "f"):
        remedy = "Fill in or remove such rows, or give them weight 0."
    else:
        remedy = (
            f"Start {listing([leaf.name for leaf in term.formula.layout.leaves])} where every row "
            "is possible, give a scale or a probability its constraint, and check that the row's "
            "values and indices are in range."
        )
    raise ValueError(f"`nll` is {value} at `init`{term.section.place(row)}.{contents} {remedy}")


def _first_bad_row(
    term: DataTerm, by_row: Iterable[tuple[slice, Floats]]
) -> tuple[int | None, float] | None:
    """The first result that counts and is not finite, and its row if it has one."""
    weights = term.rows.table.weights
    for rows, results in by_row:
        bad = ~np.isfinite(results) & (True if weights is None else weights[rows] > 0)
        if bad.any():
            first = int(np.argmax(bad))
            return (first + (rows.start or 0) if bad.ndim else None), float(results.flat[first])
    return None


def _first_gap(term: DataTerm) -> int | None:
    """In a joint model one bad row spoils the others' terms, so look at the data themselves."""
    gaps = (np.argwhere(np.isnan(np.atleast_1d(np.asarray(c)))) for c in term.rows.table.columns)
    return min((int(gap[0, 0]) for gap in gaps if len(gap)), default=None)


def _largest_code(term: DataTerm) -> int | None:
    """The same for an index: the row that holds it, if only one column could."""
    codes = [c for c in term.rows.table.columns if c.dtype.kind in "iu" and len(c.shape) == 1]
    if len(codes) != 1:
        return None
    column = np.asarray(codes[0])
    forbidden = term.formula.layout.latent.any() and column.min() < 0
    return int(np.argmin(column) if forbidden else np.argmax(np.abs(column)))


def _contents(term: DataTerm, unit: int | None, kinds: str) -> str:
    """The suspects in a row or a group: its integers, or its floats that are not finite."""
    section, table, found = term.section, term.section.given, []
    for row in [] if unit is None else section.rows_of(unit):
        for label, column, headings in zip(
            table.labels, table.columns, table.headings or repeat(())
        ):
            if (
                label not in table.compressed
                and column.dtype.kind in kinds
                and row < (column.shape or [0])[0]
            ):
                cells = np.asarray(column[row : row + 1])[0]
                suspect = ~np.isfinite(cells) if kinds == "f" else np.ones(cells.shape, bool)
                for index in np.argwhere(suspect):
                    within = f" in column {listing(index)}" if len(index) else ""
                    within += f" ({headings[index[0]]})" if headings else ""
                    within += "" if section.members is None else f" in row {row}"
                    found.append(f"{label} is {cells[tuple(index)]}{within}")
    return f" There {listing(found)}." if found else ""
