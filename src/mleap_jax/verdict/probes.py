"""Asking the loss itself, and not its derivatives, what lies around a point."""

import numpy as np

from ..common import Floats, Mask
from ..objective import rounding
from ..objective.active_set import Smooth
from ..objective.kinks import generic
from ..objective.queries import HostEvaluation
from .plain import LEAST_MARGIN, PROBE_DISTANCES, PROBE_MARGINS, rises_as_predicted
from .status import Cause

# Rounding makes the loss a staircase, which evenly spaced points can climb as if it were a ramp.
_OFFSETS = 2.3 * np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])
_BEYOND_CUBIC = np.linalg.svd(np.vander(_OFFSETS, 4))[0][:, 4:]
LOG_STEP = 0.02  # ten of these on a log scale span many stairs, and a cubic still fits


def values_at(objective: Smooth, points: Floats) -> Floats:
    """The loss at an even number of points."""
    return np.concatenate([objective.values(*pair) for pair in zip(points[::2], points[1::2])])


def noise(objective: Smooth, x: Floats, step: Floats) -> float:
    """Rounding error as measured: what a cubic leaves unexplained within ten steps of `x`."""
    values = values_at(objective, x + _OFFSETS[:, None] * step)
    if not np.isfinite(values).all():
        return 0.0
    return float(np.sqrt(np.mean(((values - values[0]) @ _BEYOND_CUBIC) ** 2)))


class Probe:
    """Evaluates the loss near `x`, and remembers the lowest point that it comes across."""

    def __init__(
        self, objective: Smooth, x: Floats, here: HostEvaluation, sharpness: Floats, free: Mask
    ):
        self.objective, self.x, self.here, self.sharpness = objective, x, here, sharpness
        self.free, self.lowest, self.lowest_value = free, x, float(here.value)
        self.resolution = rounding.resolution(x, sharpness, objective.epsilon)
        signs = np.where(generic(len(x)) > 1.4, 1, -1)
        self._generic = (
            free * signs * generic(len(x)) * np.minimum(1 / sharpness, 100 * (1 + np.abs(x)))
        )
        margin = rounding.margin(here.magnitude, objective.epsilon, self.resolution)
        self.margin = float(margin + rounding.SAFETY * self._noise() + LEAST_MARGIN)

    def _noise(self) -> float:
        objective = self.objective
        size = np.abs(self.x) + objective.constrained  # a logarithm of 0 is no small number
        least = 300 * objective.epsilon * size
        step = np.clip(1e-5 * np.abs(self._generic), least, least + 1e-6 * size)
        return noise(objective, self.x, step * np.sign(self._generic))

    def at(self, first: Floats, second: Floats) -> Floats:
        """The rise in the loss after each of two moves."""
        values = self.objective.values(self.x + first, self.x + second)
        for move, value in zip((first, second), values):
            if (
                -np.inf < value < self.lowest_value
                and value + self._doubt(move) < self.lowest_value
            ):
                self.lowest, self.lowest_value = self.x + move, float(value)
        return values - self.here.value

    def _doubt(self, move: Floats) -> float:
        """A long move brings rounding error of its own, most of all towards a limit."""
        far = rounding.resolution(move, self.sharpness, self.objective.epsilon)
        doubt = rounding.margin(self.here.magnitude, 0.0, far)
        if (e_folds := np.abs(move * self.objective.constrained).max()) > 1:
            doubt += rounding.SAFETY * noise(
                self.objective, self.x + move, LOG_STEP * move / e_folds
            )
        return float(doubt)

    def around(self, move: Floats) -> Floats:
        return self.at(move, -move)

    @property
    def drop(self) -> float:
        """How much lower the loss has been seen to go, beyond rounding."""
        return max(self.here.value - self.lowest_value - self.margin, 0.0)

    def is_quadratic(self, direction: Floats) -> bool:
        """Whether, at some measurable length, the loss follows its curvature along `direction`."""
        slope = self.here.gradient @ direction
        measurable = np.sqrt(2 * PROBE_MARGINS * self.margin)
        lengths = np.unique(
            np.maximum(measurable * np.array([1, 1 / 30]), PROBE_DISTANCES * abs(slope))
        )
        return any(
            rises_as_predicted(self.around(t * direction), 0.0, slope, t) for t in lengths[::-1]
        )

    def bends(self, direction: Floats) -> bool:
        """Whether the loss changes at all along a direction that has no curvature to speak of."""
        unit = direction / np.linalg.norm(self.sharpness * direction)
        rises = np.array([self.around(length * unit) for length in 10.0 ** np.arange(-3, 4)])
        return not (np.abs(rises) < 100 * self.margin).all()

    def roughness(self) -> Cause | None:
        """A kink, a wall or wrong derivatives, from how the first measurable rises grow."""
        # At the tip of a cone the curvature is vast, so there a standard error is no guide.
        width = 1e-6 * np.abs(self.x).max()
        wider = np.sign(self._generic) * width * (np.abs(self._generic) < width)
        if wider.any() and self._roughness_along(wider) is Cause.KINK:
            return Cause.KINK
        return self._roughness_along(self._generic)

    def _roughness_along(self, direction: Floats) -> Cause | None:
        bend = direction @ self.here.hessian @ direction
        rises: list[float] = []
        for length in self.margin * 4.0 ** np.arange(-4, 90):
            rise = self.around(length * direction).sum()
            if not np.isfinite(rise):
                return Cause.EDGE if length < 1e-6 else None
            rises = [*rises, rise] if rise > rounding.SAFETY * self.margin else []
            if len(rises) == 3 or length > 1e3:
                break
        growth = np.divide(rises[1:], rises[:-1])
        if len(rises) == 3 and (np.abs(growth - 4) < 1.5).all():
            return Cause.KINK
        if len(rises) == 3 and (np.abs(growth - 16) < 0.5).all():
            return None if 0.8 < rises[-1] / (bend * length**2) < 1.25 else Cause.WRONG_DERIVATIVES
        return None

    def escapes(self, direction: Floats) -> bool:
        """Whether the loss never rises onward along `direction`, yet does on the way back."""
        allowance = 100 * self.margin + 1e-9
        for k, share in enumerate((0.003, 0.03, 0.25, 0.5, 1, 2, 4, 16, 64)):
            onward, back = self.at(2 * share * direction, -share * direction)
            # Overflow after a level stretch comes from how the loss is written, and is no rise.
            if onward > allowance and (np.isfinite(onward) or not k):
                return False
            if back > 100 * allowance:
                return True
        return False

    def curvature_is_steady(self, basis: Floats) -> Mask:
        """For each whitened direction, whether its curvature survives a few Newton steps' move.

        In a narrow curved valley no straight probe is quadratic, but real curvature is steady,
        and what is left over on a curved ridge of equal optima is not.
        """
        slope = self.here.gradient @ basis
        size = min(300 * self.resolution, 0.01) + 1e-3 * np.sqrt(
            self.objective.epsilon * self.here.magnitude
        )
        steady = np.ones(basis.shape[1], bool)
        for move in (4 * slope, size * generic(len(slope)), size / generic(len(slope)) ** 4):
            for side in (basis @ move, -basis @ move):
                hessian = self.objective.curvature(self.x + side, basis).hessian
                steady &= np.abs(np.diag(hessian) - 1) < 0.1
        return steady
