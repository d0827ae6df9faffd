"""A table of results, as text, HTML or columns."""

import html
import textwrap
from abc import ABC, abstractmethod
from typing import Any, Literal


class Printable(ABC):
    """Print it, display it in a notebook, or take it as a data frame."""

    _notes: tuple[str, ...]

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def _cells(self) -> list[list[str]]:
        """By row, with the headings first."""

    def to_frame(self, backend: Literal["pandas", "polars"] = "pandas") -> Any:
        """`to_dict()` as a pandas or Polars frame."""
        return as_frame(self.to_dict(), backend)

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
        shown = f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{notes}</p>"
        if "$" not in shown and "\\" not in shown:
            return shown
        return f'<div class="tex2jax_ignore mathjax_ignore">{shown}</div>'  # or it would be typeset


def as_frame(columns: dict[str, Any], backend: Literal["pandas", "polars"]) -> Any:
    import narwhals  # slow to import, and only frames need it

    return narwhals.from_dict(columns, backend=backend).to_native()
