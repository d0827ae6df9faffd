"""The distinct optima that several starts lead to."""

from typing import NamedTuple

import numpy as np

from ..common import Floats, PyTree
from ..objective.core import Objective
from .outcome import Outcome

_BETWEEN = 0.382  # of the way; the midpoint of two optima of a periodic loss may be a third
_SAME_LOSS = 1e-6  # a tenth of a percent of a standard error, squared


class Optimum(NamedTuple):
    """A proper optimum, and how many starts ended there."""

    loss: float
    params: PyTree
    count: int  # type: ignore[assignment]


class Optima(NamedTuple):
    """The same for all of them, best first, with the parameters flat."""

    losses: Floats
    thetas: Floats
    counts: np.ndarray


class Basins:
    """Two runs share one if their losses tie and nothing lies between, whatever the units."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._basins = list[list[Outcome]]()

    def add(self, outcome: Outcome) -> None:
        if not outcome.verdict.status.proper:
            return
        for basin in self._basins:
            if self._same(basin[0], outcome):
                return basin.append(outcome)
        self._basins.append([outcome])

    def _same(self, one: Outcome, other: Outcome) -> bool:
        verdicts = one.verdict, other.verdict
        low, high = sorted(verdict.value for verdict in verdicts)
        slack = _SAME_LOSS + sum(each.margin + each.distance**2 for each in verdicts)
        between = one.run.x + _BETWEEN * (other.run.x - one.run.x)
        return bool(high - low <= slack and self._objective.value(between) <= high + slack)

    def ranked(self, best: Outcome) -> Optima:
        """`best` stands for its own basin, and comes first among any that tie with it."""

        def rank(outcome: Outcome) -> tuple[bool, float]:
            return outcome is not best, outcome.verdict.value

        objective = self._objective
        found = sorted(((min(b, key=rank), len(b)) for b in self._basins), key=lambda f: rank(f[0]))
        thetas = [objective.push(each.run.x, np.empty((objective.size, 0)))[0] for each, _ in found]
        losses = np.array([each.verdict.value for each, _ in found])
        return Optima(losses, np.array(thetas), np.array([count for _, count in found], int))
