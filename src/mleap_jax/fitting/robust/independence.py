"""Whether the scores of a joint `nll`'s terms can be taken for independent."""

from dataclasses import replace

import numpy as np

from ...common import Floats, Indices, Mask
from ...datasets import named
from ...execution.rows import Indivisible
from ...objective.terms import DataTerm

_ROUNDING = 1e3  # epsilons of the largest term, within which a term has not changed
_HALVINGS = 4  # random ways to halve the units; a pair stays together in all with a chance of 1/16
_ROWS_TRIED = 6  # adjacent, so that rows which share a small group cannot pass for a series
# Of the most that one row changes another's term: what counts at all, and what may be left of it
# at the far end of a series.
_MATERIAL, _FADED = 1e-3, 0.05


def refuse_dependent(term: DataTerm, x: Floats, clusters: Indices | None) -> None:
    """Each term must come from its own cluster's rows, or else from its own row.

    The terms of a time series will do too. Each is a density given the past, so their scores are
    uncorrelated (Bollerslev and Wooldridge, 1992).
    """
    probe = _Probe(term, x)
    units = np.arange(len(probe.terms)) if clusters is None else clusters
    if not probe.reaches_across(units) or (clusters is None and probe.is_a_series()):
        return
    others = "other rows" if clusters is None else "rows of other `clusters`"
    raise ValueError(
        f"A term of the joint `{named('nll', term.section.part)}` depends on {others}, as a Cox "
        "model's do through the risk sets, so the sandwich of their scores would be wrong. Write "
        "each term from its own rows alone, as `groups=` does, or refit to resampled rows."
    )


class _Probe:
    """Overwrites rows with others, and sees which terms change."""

    def __init__(self, term: DataTerm, x: Floats) -> None:
        self._term = term
        self._x = x
        self._columns = [np.asarray(column) for column in term.rows.table.columns]
        lengths = [len(column) for column in self._columns if column.ndim]
        (terms,) = term.formula.shape
        self._rows = np.arange(terms if terms in lengths else max(lengths, default=1))
        self.terms = self._terms_of(self._rows)
        self._rounding = _ROUNDING * np.finfo(term.rows.dtype).eps * np.abs(self.terms).max()

    def _terms_of(self, source: Indices) -> Floats:
        term = self._term
        columns = (c[source] if c.shape[:1] == source.shape else c for c in self._columns)
        rows = Indivisible(
            term.rows.table.holding(tuple(columns), None), term.rows.team, term.rows.dtype
        )
        return next(replace(term, rows=rows).by_row(term.formula.terms, self._x))[1]

    def _changes(self, source: Indices) -> Floats:
        changes = np.nan_to_num(np.abs(self._terms_of(source) - self.terms), nan=np.inf)
        return np.where(changes > self._rounding, changes, 0)

    def reaches_across(self, units: Indices) -> bool:
        if len(self._rows) != len(units):  # it is not known which term is which row's
            return any(len(np.unique(units[each > 0])) > 1 for each in self._of_single_rows())
        rng = np.random.default_rng(0)
        halves: list[Mask] = [
            (rng.permutation(units.max() + 1) % 2 == 0)[units] for _ in range(_HALVINGS)
        ]
        return any(
            self._changes(np.where(kept, self._rows, np.argmin(kept)))[kept].any()
            for half in halves
            for kept in (half, ~half)
        )

    def is_a_series(self) -> bool:
        """Whether a row changes no term before its own, and later ones less and less.

        The first few terms are left out, since a recursion may start from a mean of all the rows.
        """
        skipped = len(self.terms) // 8
        last = len(self.terms) * 3 // 4
        firsts = []
        for changes in filter(np.any, (each[skipped:] for each in self._of_single_rows())):
            first = int(np.argmax(changes > _MATERIAL * changes.max()))
            on_others = np.delete(changes, first).max(initial=0)
            if changes[max(last - skipped, first + 1) :].max(initial=0) > _FADED * on_others:
                return False
            firsts.append(int(np.argmax(changes > _MATERIAL * on_others)))
        return bool(firsts) and bool((np.diff(firsts) > 0).all())

    def _of_single_rows(self) -> list[Floats]:
        """The most that each term changes, when each of some rows is replaced by a few others."""
        rows = self._rows
        found = []
        donors = rows[:: max(len(rows) // _HALVINGS, 1)]
        for row in rows[len(rows) // 3 :][: min(_ROWS_TRIED, max(len(rows) // 3, 2))]:
            each = [self._changes(np.where(rows == row, donor, rows)) for donor in donors]
            found.append(np.max(each, axis=0))
        return found
