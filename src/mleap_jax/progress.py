"""A progress bar that appears only once the work has gone on for a while."""

import sys
import time
from typing import Any

PATIENCE = 2.0  # seconds


class Progress:
    """`show=None` means on a terminal or in a notebook, once `PATIENCE` has run out."""

    def __init__(
        self,
        show: bool | None = False,
        unit: str = "step",
        total: int | None = None,
        doing: str = "fitting",
    ) -> None:
        self._show = show
        self._began = 0.0
        self._options: dict[str, Any] = {
            "desc": doing,
            "unit": unit,
            "total": total,
            "leave": bool(show),
        }
        self._done = 0
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def restart(self, total: int) -> None:
        """For a further stage of the work."""
        self._options["total"] = total
        self._done = 0
        if self._bar is not None:
            self._bar.reset(total)

    def advance(self, count: int, loss: float | None = None) -> None:
        if not self._done:  # from here, so that compiling alone does not flash a bar
            self._began = time.monotonic()
        if self._bar is None and self._is_due():
            from tqdm import tqdm

            self._bar = tqdm(initial=self._done, **self._options)
        self._done += count
        if self._bar is not None:
            if loss is not None:
                self._bar.set_postfix_str(f"loss {loss:.8g}", refresh=False)
            self._bar.update(count)

    def _is_due(self) -> bool:
        if self._show is not None:
            return self._show
        waited = time.monotonic() - self._began >= PATIENCE
        return waited and ("ipykernel" in sys.modules or _on_terminal())


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
