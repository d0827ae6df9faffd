"""From any start to a point that satisfies the rules, by making their violation least."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..matrices import Matrix, in_units, is_finite, row_norms, scaled
from ..objective.atoms import Atoms
from ..objective.generic import generic
from ..objective.queries import Evaluation, HostEvaluation
from ..progress import Progress
from . import damped, loop, newton
from .convex.minimum import minimise
from .convex.problem import ROUNDING, Problem, Rows

_STEPS = 200
# The weight of a step's square, so that it goes no further than it must: at first, and at least.
_PROXIMITY, _LEAST_PROXIMITY = 1e-3, 1e-11
_STUCK = 1e-9  # of the violation, a gain that is none
_NUDGES = 0.0, 0.1, -1.0  # of each coordinate's size; a rule may have no slope at the start


def nearest_feasible(atoms: Atoms, x: Floats, inset: float = 0.0) -> tuple[Floats, Floats]:
    """The point, and the multipliers of the rules and limits that it breaks, which are else 0.

    It lies so far within each inequality, where a step of 1 moves a coordinate by its own size.
    """
    settings = newton.Settings(loop.reach(atoms.objective.logarithmic), atoms.objective.epsilon)
    first = None
    for nudge in _NUDGES:
        start = x + nudge * (1 + np.abs(x)) * (generic(len(x)) - 1.4)
        problem = _Violation.at_start(atoms, start, inset)
        last, _ = damped.solve(problem.loss, problem, _STEPS, Progress(), settings, _PROXIMITY)
        if last.is_feasible:
            return atoms.limits.clipped(last.x), np.zeros(len(atoms.kinds))
        first = first or last
    assert first is not None
    return first.x, first.blame


@dataclass(eq=False)
class _Violation:
    """The sum of the distances by which the rules and limits are broken."""

    atoms: Atoms
    x: Floats
    unit: Floats
    scales: Floats  # one over the length of each one's slopes at the start
    inset: float
    multipliers: Floats | None = None

    @classmethod
    def at_start(cls, atoms: Atoms, x: Floats, inset: float) -> "_Violation":
        found = cls(atoms, x, 1 + np.abs(x) * ~atoms.objective.logarithmic, np.ones(1), inset)
        slopes = found._slopes
        # Columns in very different units would leave all the work to the largest.
        columns = row_norms(in_units(slopes, found.unit).T)
        unit = found.unit * np.where(
            columns > 0, np.nan_to_num(columns[columns > 0].min(initial=np.inf)) / columns, 1
        )
        unit = np.where(np.isfinite(unit), unit, found.unit)
        lengths = row_norms(slopes, unit)
        return replace(found, unit=unit, scales=np.where(lengths > 0, 1 / lengths, 1))

    @cached_property
    def _kinds(self) -> np.ndarray:
        return self.atoms.kinds

    def _excess(self, x: Floats) -> Floats:
        is_inequality = self._kinds == Kind.AT_MOST
        return self.atoms.arguments(x) * self.scales + self.inset * is_inequality

    def _distances(self, excess: Floats) -> Floats:
        return np.where(self._kinds == Kind.EQUAL, np.abs(excess), np.maximum(excess, 0))

    def loss(self, x: Floats) -> float:
        return float(self._distances(self._excess(x)).sum())

    @cached_property
    def _slopes(self) -> Matrix:
        return self.atoms.slopes(self.atoms.lagrangian(np.zeros(len(self._kinds))), self.x)

    @cached_property
    def _rows(self) -> tuple[Mask, Rows]:
        """Those that are limits at all. An inequality's violation is (c + |c|) / 2."""
        excess = self._excess(self.x)
        slopes = scaled(in_units(self._slopes, self.unit), self.scales)
        errors = ROUNDING * (row_norms(slopes, np.abs(self.x) / self.unit) + np.abs(excess))
        numbers = np.arange(len(excess))
        rows = Rows(
            excess, slopes, np.full(len(excess), Kind.ABS), numbers, row_norms(slopes), errors
        )
        return excess != -np.inf, rows.among(excess != -np.inf)

    @cached_property
    def here(self) -> HostEvaluation:
        value = self.loss(self.x)
        return Evaluation(value, value, np.zeros(len(self.x)), np.empty((len(self.x), 0)))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.here.value)) and is_finite(self._rows[1].slopes)

    @property
    def is_feasible(self) -> bool:
        if not np.isfinite(self.here.value):
            return False
        present, rows = self._rows
        errors = np.nan_to_num(rows.errors) + ROUNDING * (self.inset + rows.lengths)
        return bool((self._distances(self._excess(self.x))[present] <= errors).all())

    @property
    def blame(self) -> Floats:
        """Those that are broken, and those that keep them so."""
        blame = np.nan_to_num(self._distances(self._excess(self.x)), nan=1.0)
        return blame if self.multipliers is None else self.multipliers

    def at(self, x: Floats) -> "_Violation":
        return replace(self, x=x)

    def step(self, damping: float) -> damped.Step | None:
        if self.is_feasible:
            return None
        present, rows = self._rows
        is_inequality = self._kinds[present] == Kind.AT_MOST
        size = len(self.x)
        is_dense = (
            isinstance(rows.slopes, np.ndarray) and size <= self.atoms.objective.plan.cheap_hessian
        )
        identity = np.eye(size) if is_dense else scipy.sparse.eye_array(size, format="csr")
        rows = rows if is_dense else rows._replace(slopes=scipy.sparse.csr_array(rows.slopes))
        farthest = self._distances(self._excess(self.x)).max()
        hessian = identity * (max(damping, _LEAST_PROXIMITY) / farthest)
        problem = Problem(1.0 * is_inequality @ rows.slopes, hessian, rows)
        found = minimise(problem)
        if found is None:
            return None
        self.multipliers = np.zeros(len(present))
        self.multipliers[present] = found.multipliers + is_inequality
        move = self.unit * found.step
        after = np.full(len(present), -np.inf)
        after[present] = rows.at(found.step)
        gain = self.here.value - self._distances(after).sum()
        if gain <= _STUCK * self.here.value:
            return self.step(_LEAST_PROXIMITY) if _LEAST_PROXIMITY < damping <= _PROXIMITY else None
        return damped.Step(self.x + move, gain, damping, path=lambda share: self.x + share * move)
