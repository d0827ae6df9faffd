"""What follows SGD from epoch to epoch: the held-out loss, patience and the user's callback."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..common import Floats
from ..objective.core import Objective
from .loop import Run, Stop


@dataclass
class Watch:
    """For one run. With its defaults it does nothing."""

    held_out: Objective | None = None  # the validation rows' likelihood, with no prior
    patience: int | None = None
    callback: Callable[[int, Floats, float], bool] | None = None  # of the epoch, x and the loss
    losses: list[float] = field(default_factory=list)  # on the held-out rows, by epoch
    best: int = 0  # the first epoch with the least of them
    best_x: Floats = field(default_factory=lambda: np.empty(0))

    def held_out_loss(self, x: Floats) -> float:
        """The mean `nll`."""
        return np.nan if self.held_out is None else self.held_out.value(x) / self.held_out.count

    def note(self, x: Floats, held_out_loss: float) -> None:
        """The start, or the end of the next epoch."""
        if self.held_out is None:
            return
        if not self.losses or held_out_loss < self.losses[self.best]:
            self.best = len(self.losses)
            self.best_x = x
        self.losses.append(held_out_loss)

    @property
    def has_lost_patience(self) -> bool:
        return self.patience is not None and len(self.losses) - 1 - self.best >= self.patience

    def calls_off(self, epoch: int, x: Floats, loss: float) -> bool:
        return self.callback is not None and self.callback(epoch, x, loss)

    @property
    def arrays(self) -> dict[str, Floats]:
        """For a checkpoint."""
        kept = {"validation history": np.array(self.losses), "best": self.best_x}
        return {} if self.held_out is None else kept

    def restore(self, arrays: Mapping[str, Floats]) -> None:
        if self.held_out is not None:
            self.losses = arrays["validation history"].tolist()
            self.best_x = arrays["best"]
            self.best = int(np.nanargmin(self.losses))

    def result(self, x: Floats, history: list[float], stop: Stop) -> Run:
        """With patience, it ends at the best epoch."""
        run = Run(x, np.array(history), stop)
        if self.held_out is not None:
            run = run._replace(validation=np.array(self.losses))
        return run if self.patience is None else run._replace(x=self.best_x, chosen=self.best)
