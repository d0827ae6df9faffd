"""Newton's step with a sparse Hessian: a factor for its interior, and eigenvalues for its border.

Each coordinate is damped in proportion to its own slope, as in Polyak's (2009) regularised Newton
method. That keeps it within 1/damping standard errors, so a group with a long way to go holds no
other back.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from ..curvature.sparse import Sparse
from ..linalg.dense import eigh
from ..objective import rounding
from ..objective.active_set import least_subgradient
from ..objective.core import Objective
from ..progress import Progress
from . import damped, loop, newton, orthants

_ENOUGH = 1e-9  # standard errors, for terms of ordinary size; the verdict asks for no more
# Of epsilon. A direction whose curvature and slope have shrunk so far, beside the most that it has
# shown, is flat or has no minimum. To go on along it would only lead into rounding error.
_SPENT = 0.75
# Of epsilon, as above. The interior follows a border that goes to infinity, and if that were to
# stop first, the interior would go on by itself into rounding error. So both stop a little sooner.
_FADED = 0.65
_ENOUGH_BESIDE_ESCAPE = 3e-4
_BINDING = 0.5  # of the length that the damping allows; a shorter step is much as Newton's own
_LEFT_IN_ORTHANT = 1e-6  # of the slope; an exact solve that crosses no zero leaves less
# Towards infinity Newton's steps keep one length. Those that have done so, to within these ratios,
# are doubled up to this limit, so that a separated group takes 8 steps and not 30.
_STEADY = 0.7, 1.3
_LONGEST_STRETCH = 8
_SELF_CONTAINED = 1.5  # a part's curvature over its slope, which is 1 if it is a step by itself


def solve(
    objective: Objective,
    x: Floats,
    steps: int,
    progress: Progress,
    settings: newton.Settings,
    free: Mask | None = None,
) -> loop.Run:
    """In the `free` coordinates; and for the border, in the settings' basis if they have one."""
    free = np.ones(len(x), bool) if free is None else free
    problem = _Factored(objective, x, settings, free, first_step=settings.rule.first_step)
    return damped.solve(objective.value, problem, steps, progress, settings)[1]


class _Scales(NamedTuple):
    """The largest √|curvature| so far, which is one over the unit of a step."""

    interior: Floats | float = 0.0
    border: Floats | float = 0.0


class _Stride(NamedTuple):
    move: Floats | float = 0.0  # Newton's own
    stretch: Floats | float = 1.0
    candidate: Floats | None = None


@dataclass(eq=False)
class _Factored:
    objective: Objective
    x: Floats
    settings: newton.Settings
    free: Mask
    first_step: float = 1.0  # the share of it to take, if the start is not convex
    earlier: _Scales = field(default_factory=_Scales)
    stride: _Stride = field(default_factory=_Stride)

    def __post_init__(self) -> None:
        sparsity = self.objective.sparsity
        assert sparsity is not None
        self._sparsity = sparsity
        self._hessian = self.objective.sparse_hessian(self.x, self.settings.basis)
        self._border = sparsity.axes if self.settings.basis is None else self.settings.basis
        self._diagonal = self._hessian.values[: len(self.x)]
        self.here = self._hessian.here

    @cached_property
    def is_finite(self) -> bool:
        return self._hessian.is_finite

    def at(self, x: Floats) -> "_Factored":
        stride = self.stride if x is self.stride.candidate else _Stride()
        return replace(self, x=x, first_step=1.0, earlier=self._scales, stride=stride)

    @cached_property
    def _corner(self) -> Floats:
        return self._border.T @ self.here.hessian

    @cached_property
    def _scales(self) -> _Scales:
        roots = (np.sqrt(np.abs(each)) for each in (self._diagonal, self._corner.diagonal()))
        real = (np.where(root > newton.LEAST_SCALE, root, 0) for root in roots)
        return _Scales(*map(np.maximum, self.earlier, real))

    @cached_property
    def _units(self) -> list[Floats]:
        """For each coordinate, and for each direction of the border."""
        return [1 / np.where(scale > 0, scale, 1) for scale in self._scales]

    @cached_property
    def _radii(self) -> list[Floats]:
        """At a damping of 1. What answers to more rows has a longer way to go in its own units."""
        unit, border_unit = self._units
        return [
            unit * np.sqrt(1 + self._sparsity.pattern.degrees),
            border_unit * np.sqrt(len(unit)),
        ]

    @cached_property
    def _curvature(self) -> Sparse:
        return Sparse(self.objective, self.x, self._sparsity, self._hessian)

    @cached_property
    def _resolution(self) -> float:
        jacobi_scale = np.sqrt(np.abs(self._diagonal))
        if self.settings.basis is None:  # otherwise the settings' noise stands for the border's
            jacobi_scale = np.sqrt(np.abs(self._curvature.diagonal))
        found = rounding.resolution(self.x, jacobi_scale, self.settings.epsilon)
        return float(min(found, rounding.COARSEST_RESOLUTION))

    @property
    def _enough(self) -> float:
        """The distance from the minimum at which to stop."""
        faded = self.settings.epsilon**_FADED * self._scales.border**2
        if (np.abs(self._corner.diagonal()) < faded).any():
            return _ENOUGH_BESIDE_ESCAPE
        return _ENOUGH * min(self.here.magnitude / self.objective.count, 1) ** 0.5

    def step(self, damping: float) -> damped.Step | None:
        slope = least_subgradient(self.x, self.here)
        shifts = self._shifts(slope, damping)
        if self.here.l1 is None:
            onward, is_convex = self._solved(shifts, self.x, slope, self.free)
            move = onward - self.x
            gain = float(move @ (shifts[0] * move - slope)) / 2
        else:
            onward, gain, is_convex = self._in_orthants(shifts, slope)
            move = onward - self.x
        length = self._length(move if move.any() else slope * self._units[0] ** 2)
        if not is_convex and self.first_step < 1 and length > 0:
            damping = 1 / (self.first_step * length)
            self.first_step = 1.0
            return self.step(damping)

        settings = self.settings._replace(enough=self._enough)
        is_near = newton.is_near(settings, self.here, np.sqrt(2 * abs(gain)), self._resolution)
        if (is_near and damping * length < _BINDING) or not length < np.inf:
            return None
        candidate = self._stretched(onward, slope)
        return damped.Step(candidate, gain, damping, 1 / length, self._resolution, is_convex)

    def _length(self, move: Floats) -> float:
        """The least radius, 1/damping, that holds it."""
        border = self._sparsity.border
        radii = self._radii[0].copy()
        if self.settings.basis is None:
            radii[border] = self._radii[1]
        return np.abs(move / radii).max()

    def _shifts(self, slope: Floats, damping: float) -> tuple[Floats, Floats]:
        """What is added to the diagonal, in the interior and for the border's directions."""
        size = np.abs(slope)
        curvature = np.abs(self._diagonal)
        is_straight = curvature * self._units[0] ** 2 < self.settings.epsilon**_SPENT
        reach = np.where(is_straight, 1 + np.abs(self.x), np.inf).clip(max=self.settings.reach)
        interior = np.maximum(damping * size / self._radii[0], size / reach - curvature)
        border = damping * np.abs(slope @ self._border) / self._radii[1]
        return interior * ~self._sparsity.border, border

    def _solved(
        self, shifts: tuple[Floats, Floats], point: Floats, slope: Floats, free: Mask
    ) -> tuple[Floats, bool]:
        """An `orthants.Solve`, once the `shifts` are bound."""
        sparsity = self._sparsity
        epsilon = self.settings.epsilon
        unit, border_unit = self._units
        inside = free & ~sparsity.border & ~self._is_spent(self._diagonal * unit**2, slope * unit)
        values = self._hessian.values.copy()
        values[: len(point)] += shifts[0]
        factor = sparsity.factor(values, inside, epsilon)
        own = factor.whitened(slope * inside)
        across = factor.whitened(self.here.hessian.T * inside)

        if self.settings.basis is None:
            border_unit = border_unit * free[sparsity.border]
        schur = self._corner + np.diag(shifts[1]) - across @ across.T
        curvature, axes = map(np.asarray, eigh(schur * border_unit * border_unit[:, None]))
        along = ((slope @ self._border - across @ own) * border_unit) @ axes
        size = np.maximum(np.abs(curvature), newton.EIGENVALUE_ERROR * epsilon)
        lengths = np.where(self._is_spent(curvature, along, self._resolution), 0, -along / size)
        border_step = border_unit * (axes @ lengths)
        reach = self.settings.reach / np.abs(self._border @ border_step)
        border_step *= np.min(reach, initial=1)

        move = self._border @ border_step - factor.coloured(own + border_step @ across)
        is_convex = not (factor.falling.any() or (curvature < -(epsilon**_SPENT)).any())
        return point + move, is_convex

    def _is_spent(self, curvature: Floats, slope: Floats, noise: float = 0.0) -> Mask:
        spent = self.settings.epsilon**_SPENT
        return (np.abs(curvature) < spent) & (np.abs(slope) < rounding.SAFETY * max(spent, noise))

    def _in_orthants(self, shifts: tuple[Floats, Floats], slope: Floats) -> orthants.Lowest:
        border = self._sparsity.border
        diagonal = shifts[0].copy()
        unit = self._units[0].copy()
        diagonal[border] = shifts[1]
        unit[border] = self._units[1]

        def times(move: Floats) -> Floats:
            return self._curvature.times(move) + diagonal * move

        allowed = _LEFT_IN_ORTHANT * float(np.linalg.norm(unit * slope))
        solve = partial(self._solved, shifts)
        return orthants.minimised(self.x, self.here, times, solve, unit, allowed)

    def _stretched(self, onward: Floats, slope: Floats) -> Floats:
        """With the part of the move that keeps its length taken further."""
        move = onward - self.x
        last = self.stride
        ratios = move / last.move
        is_steady = (_STEADY[0] < ratios) & (ratios < _STEADY[1]) & ~self._sparsity.border
        is_steady &= self.settings.reach == np.inf  # beside a limit, rounding comes too soon
        if self.here.l1 is not None:
            is_steady &= self.here.l1 == 0
        if last.candidate is not self.x or not self._is_a_step_by_itself(move * is_steady, slope):
            is_steady[:] = False
        stretch = np.where(is_steady, np.minimum(2 * last.stretch, _LONGEST_STRETCH), 1.0)
        self.stride = _Stride(move, stretch, onward + (stretch - 1) * move)
        return self.stride.candidate  # type: ignore[return-value]

    def _is_a_step_by_itself(self, part: Floats, slope: Floats) -> bool:
        """As it is not if a smooth move has been cut into pieces."""
        pattern = self._sparsity.pattern
        values = self._hessian.values
        across = values[pattern.size : -1] @ (part[pattern.rows] * part[pattern.columns])
        return bool(self._diagonal @ part**2 + 2 * across <= -_SELF_CONTAINED * (slope @ part))
