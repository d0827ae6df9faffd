"""Warnings about data that can be fitted, but probably not as the user meant."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from ..common import DataWarning, Floats, Indices, listing
from ..data import Column, Table
from ..datasets import Dataset
from ..execution.rows import Rows
from ..objective.generic import generic
from ..objective.terms import DataTerm
from .problem import Problem

_NUMBERS_AT_ONCE = 2**22  # read from a column, which may be on disk
_ROWS_TRIED = 4096  # of those with gaps in one column, evenly spread
_OFFSET = 1e-6  # relative; at a point such as zero, two outcomes may happen to cost the same
_ROUNDING = 100  # epsilons, by which two evaluations of one formula may differ


def warn_of_decisive_gaps(problem: Problem, dataset: Dataset, x: Floats) -> None:
    """NaN compares as false, so a missing value in `dataset` may silently count as an outcome."""
    if problem.objective.lockstep:  # one process cannot evaluate rows by itself
        return
    gaps: dict[str, list[Indices]] = {}
    for section, term in zip(dataset.sections, problem.objective.data):
        table = section.table
        for number in term.formula.compared_columns:
            units = np.concatenate([*_gaps(table.columns[number]), np.empty(0, int)])
            units = units if table.weights is None else units[table.weights[units] > 0]
            if len(units) and _decides(term, table, units, x):
                if section.members is not None:
                    rows = np.concatenate([*_gaps(section.given.columns[number])])
                    units = np.intersect1d(section.members[units], rows)
                gaps.setdefault(table.labels[number], []).append(units)
    found = [
        f"{label} is missing in {sum(map(len, rows)):,} rows, from {min(each[0] for each in rows)}"
        for label, rows in gaps.items()
    ]
    if found:
        warnings.warn(
            f"{listing(found)}, and `nll` compares it or uses it as a condition, so missing counts "
            "as one of the outcomes. Remove such rows, give them weight 0, or test for them with "
            "`jnp.isnan`.",
            DataWarning,
            stacklevel=3,
        )


def _gaps(column: Column) -> Iterator[Indices]:
    step = max(_NUMBERS_AT_ONCE // max(prod(column.shape[1:]), 1), 1)
    for start in range(0, column.shape[0] if column.shape else 0, step):
        missing = np.isnan(np.asarray(column[start : start + step]))
        if missing.any():
            yield start + np.flatnonzero(missing.reshape(len(missing), -1).any(axis=1))


def _decides(term: DataTerm, table: Table, rows: Indices, x: Floats) -> bool:
    """Whether any of these rows' terms changes if comparisons with NaN go the other way."""
    likelihood = term.formula
    if not term.rows.indivisible:
        tried = replace(table.take(rows[:: -(-len(rows) // _ROWS_TRIED)]), weights=None)
        term = replace(term, rows=Rows(tried, term.rows.team, term.rows.dtype))
    x = x + _OFFSET * generic(len(x)) * np.maximum(np.abs(x), _OFFSET)
    plain, opposite = (
        np.concatenate([np.ravel(terms) for _, terms in term.by_row(formula.terms, x)])
        for formula in (likelihood, likelihood.decided_otherwise)
    )
    same = np.abs(opposite - plain) <= _ROUNDING * np.finfo(likelihood.dtype).eps * np.abs(plain)
    return bool((np.isfinite(plain) & ~same).any())
