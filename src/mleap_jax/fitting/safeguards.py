"""Warnings about data that can be fitted, but probably not as the user meant."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from ..common import DataWarning, Floats, Indices, listing
from ..data import Column, Table
from ..objective.kinks import generic
from .problem import Problem

_NUMBERS_AT_ONCE = 2**22  # read from a column, which may be on disk
_ROWS_TRIED = 4096  # of those with gaps in one column, evenly spread
_OFFSET = 1e-6  # relative; at a point such as zero, two outcomes may happen to cost the same
_ROUNDING = 100  # epsilons, by which two evaluations of one formula may differ


def warn_of_decisive_gaps(problem: Problem, table: Table, x: Floats) -> None:
    """NaN compares as false, so a missing value in `table` may silently count as an outcome."""
    program, found = problem.objective.program, []
    if problem.objective.lockstep:  # one process cannot evaluate rows by itself
        return
    for number in program.compared_columns:
        column = table.columns[number]
        rows = np.concatenate([*_gaps(column), np.empty(0, int)])
        rows = rows if table.weights is None else rows[table.weights[rows] > 0]
        if len(rows) and _decides(problem, table, rows, x):
            found.append(f"{table.labels[number]} is missing in {len(rows):,} rows, from {rows[0]}")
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


def _decides(problem: Problem, table: Table, rows: Indices, x: Floats) -> bool:
    """Whether any of these rows' terms changes if comparisons with NaN go the other way."""
    if not problem.model.joint:
        tried = table.take(rows[:: -(-len(rows) // _ROWS_TRIED)])
        problem = problem.on(replace(tried, weights=None))
    data, likelihood = problem.objective.data, problem.objective.program.likelihood
    x = x + _OFFSET * generic(len(x)) * np.maximum(np.abs(x), _OFFSET)
    plain, opposite = (
        np.concatenate([np.ravel(terms) for _, terms in data.by_row(formula.terms, x)])
        for formula in (likelihood, likelihood.decided_otherwise)
    )
    same = np.abs(opposite - plain) <= _ROUNDING * problem.objective.epsilon * np.abs(plain)
    return bool((np.isfinite(plain) & ~same).any())
