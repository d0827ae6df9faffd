"""A regression table, as text, HTML or columns."""

import html
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..common import Indices, critical_value, listing

_LONGEST = 40  # a longer table shows the first few rows of each leaf
_SHORTENED, _MODES = 24, 8  # rows of estimates, and of latent variables
_LAPLACE = "Laplace's approximation"


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, display it in a notebook, or pass `to_dict()` to a data frame."""

    _columns: Callable[[Indices | slice], dict[str, Any]]
    _shown: Indices
    _order: Indices | slice
    _size: int
    _level: float
    _notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Every row, by column: name, estimate, stderr, z, pvalue, lower and upper."""
        return self._columns(self._order)

    def to_frame(self, backend: Literal["pandas", "polars"] = "pandas") -> Any:
        """`to_dict()` as a pandas or Polars frame."""
        import narwhals

        return narwhals.from_dict(self.to_dict(), backend=backend).to_native()

    @cached_property
    def _cells(self) -> list[list[str]]:
        tail = (1 - self._level) / 2
        rows = [
            [
                "",
                "estimate",
                "std. error",
                "z",
                "p",
                f"{100 * tail:.4g}%",
                f"{100 - 100 * tail:.4g}%",
            ]
        ]
        for name, *numbers in zip(*self._columns(self._shown).values()):
            estimate, stderr, z, p, lower, upper = numbers
            cells = [
                f"{estimate:.6g}",
                f"{stderr:.4g}",
                f"{z:.2f}",
                "<0.001" if p < 1e-3 else f"{p:.3f}",
                f"{lower:.5g}",
                f"{upper:.5g}",
            ]
            if stderr == 0:
                cells[1:] = ["fixed", "", "", "", ""]
            rows.append([name, *("" if cell == "nan" else cell for cell in cells)])
        if len(self._shown) < self._size:
            rows.append([f"... {self._size - len(self._shown):,} more", *[""] * 6])
        return rows

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._cells)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
            for name, *rest in self._cells
        ]
        rule = "-" * len(lines[0])
        notes = [textwrap.fill(note, max(len(rule), 88)) for note in self._notes]
        return "\n".join([lines[0], rule, *lines[1:], rule, *notes])

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(row(cells, "td") for cells in self._cells[1:])
        head = row(self._cells[0], "th")
        notes = "<br>".join(map(html.escape, self._notes))
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{notes}</p>"


def summarise(fit: Any, level: float) -> Summary:
    solution = fit._solution
    layout, size = solution.layout, len(solution.theta)

    def columns(entries: Indices | slice) -> dict[str, Any]:
        estimate, stderr = solution.theta[entries].copy(), solution.covariance.stderr(entries)
        lower, upper = layout.limits[:, entries]
        # Zero is no null hypothesis for a parameter whose range excludes it, or for a prediction.
        tested = (lower < 0) & (upper > 0) & (stderr > 0) & ~layout.latent[entries]
        z = estimate / np.where(tested, stderr, np.nan)
        half = critical_value(level) * stderr
        return {
            "name": [layout.names[k] for k in np.arange(size)[entries]],
            "estimate": estimate,
            "stderr": stderr,
            "z": z,
            "pvalue": np.array([math.erfc(abs(each) / math.sqrt(2)) for each in z]),
            "lower": estimate - half,
            "upper": estimate + half,
        }

    place = np.concatenate([np.cumsum(~solution.zeros[leaf.entries]) for leaf in layout.leaves])
    place = np.where(solution.zeros, size, place)
    estimated, latent = np.flatnonzero(~layout.latent), np.flatnonzero(layout.latent)
    shown = _shortened(estimated, place, len(estimated), _SHORTENED)
    shown = np.append(shown, _shortened(latent, place, size, _MODES))
    order = np.append(estimated, latent) if len(latent) else slice(None)
    figures = f"n = {solution.total_weight:,.10g}   log-likelihood = {fit.loglik:.8g}"
    if fit.model._priors:
        figures += f"   loss with prior = {fit.loss:.8g}"
    else:
        figures += f"   AIC = {fit.aic:.8g}   BIC = {fit.bic:.8g}"
    notes = [figures, f"Covariance: {solution.covariance_kind}."]
    if solution.zeros.any():
        notes.append(
            f"Exact zeros: {solution.zeros.sum():,}. Standard errors are conditional on them."
        )
    if (integrated := fit.model.latent) is not None:
        nodes = f"adaptive quadrature with {integrated.nodes} nodes"
        notes.append(
            f"Integrated out by {nodes if integrated.nodes > 1 else _LAPLACE}: "
            f"{listing(layout.latent_leaves)}, shown as conditional modes with prediction errors."
        )
    notes.append(f"Status: {fit.status}. {fit.message}")
    return Summary(columns, shown, order, size, level, tuple(notes))


def _shortened(entries: Indices, place: Indices, length: int, most: int) -> Indices:
    """In a table of this `length`, if it is long, the `most` that come first in their leaves."""
    if length <= _LONGEST:
        return entries
    return np.sort(entries[np.argsort(place[entries], kind="stable")[:most]])
