"""Refusing a loss that misreads its data or is not finite, by row and parameter."""

from collections.abc import Iterable

import numpy as np

from ..common import Floats, listing
from ..datasets import named
from ..execution.audits import refuse_faults
from ..screening import contents, first_gap, has_gaps, refuse_rounded
from ..tracing.determinants import refuse_indefinite
from .core import Objective
from .generic import off_zero
from .terms import DataTerm


def check_functions(objective: Objective, theta: Floats, at_start: bool = True) -> None:
    """Refuse a bad index, a missing value that counts as an outcome, or a column that is rounded.

    At the end of a fit, only what may have changed since its start is looked at again.
    """
    check_priors(objective, theta)
    leaves = objective.program.layout.shaped(theta)
    with objective.team.together():
        for term in objective.data:
            _check_rows(objective, term, leaves, at_start)


def check_priors(objective: Objective, theta: Floats) -> None:
    """The same for the functions that take no data."""
    program = objective.program
    for name, function in (*program.functions.of_params, *program.functions.rules):
        audit = function.audit(has_gaps=False)
        if audit:
            refuse_faults(audit, name, program.layout.shaped(theta))


def check_fields(objective: Objective, theta: Floats) -> None:
    """Refuse a precision of `ml.gmrf` that is indefinite."""
    program = objective.program
    for _, function in program.functions.of_params:
        refuse_indefinite(function.jaxpr, function.consts, program.layout.shaped(theta))


def _check_rows(objective: Objective, term: DataTerm, leaves: list[Floats], at_start: bool) -> None:
    nll = term.formula.nll
    section = term.section
    if at_start:
        refuse_rounded(section, nll, term.formula.dtype, "Use dtype='float64'")
    # NaN in a design matrix spoils a plain gradient, so it is searched only if that has happened.
    is_plain = not (objective.program.layout.anchored or objective.facts.piecewise)
    in_products = not is_plain or term.formula.strong_zeros
    audit = nll.audit(has_gaps(section.table, nll.compared_columns(in_products)))
    if audit:
        refuse_faults(audit, named("nll", section.part), leaves, section)


def check_start(objective: Objective, x: Floats, gradient_too: bool) -> float:
    """The loss at the start, or an error that says why there is none."""
    theta = objective.program.push(objective.context, x, np.empty((len(x), 0)))[0]
    check_functions(objective, theta)
    # The proximal solver begins with this gradient, and on a path it is known already.
    is_wanted = gradient_too or objective.l1_mask is not None
    here = objective.gradient(x) if is_wanted and not objective.facts.piecewise else None
    value = objective.value(x) if here is None else float(here.value)
    if not np.isfinite(value):
        with objective.team.together():
            if not np.isfinite(objective.penalty(x)):
                check_fields(objective, theta)
                raise ValueError(
                    "`log_prior` is not finite at `init`. Start inside the prior's support."
                )
            for term in objective.data:
                _explain_value(term, x)
        raise ValueError("The loss overflows at `init`. Start nearer the data.")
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
                    f".{contents(term.section, found[0], 'f')} {remedy}"
                )
    raise ValueError(f"The gradient of the loss for {names} is not finite at `init`. {remedy}")


def _explain_value(term: DataTerm, x: Floats) -> None:
    found = _first_bad_row(term, term.by_row(term.formula.terms, x))
    if found is None:
        return
    row, value = found
    if term.rows.indivisible:
        gap = first_gap(term.rows.table)  # which spoils the other rows' terms too
        row = row if gap is None else gap
    suspects = contents(term.section, row, "f")
    if suspects:
        remedy = "Fill in or remove such rows, or give them weight 0."
    else:
        remedy = (
            f"Start {listing([leaf.name for leaf in term.formula.layout.leaves])} where every row "
            "is possible, give a scale or a probability its constraint, and check that the row's "
            "values and indices are in range."
        )
    raise ValueError(f"`nll` is {value} at `init`{term.section.place(row)}.{suspects} {remedy}")


def _first_bad_row(
    term: DataTerm, by_row: Iterable[tuple[slice, Floats]]
) -> tuple[int | None, float] | None:
    """The first result that counts and is not finite, and its row if it has one."""
    weights = term.rows.table.weights
    for rows, results in by_row:
        bad = ~np.isfinite(results) & (True if weights is None else weights[rows] != 0)
        if bad.any():
            first = int(np.argmax(bad))
            return (first + (rows.start or 0) if bad.ndim else None), float(results.flat[first])
    return None
