"""Asking the loss itself, and not its derivatives, what lies around a point."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from ..common import Floats, Mask
from ..curvature.interface import Curvature
from ..objective import rounding
from ..objective.faces import Smooth
from ..objective.generic import generic
from .plain import LEAST_MARGIN, PROBE_DISTANCES, PROBE_MARGINS, rises_as_predicted
from .status import Cause

# Rounding makes the loss a staircase, which evenly spaced points can climb as if it were a ramp.
_OFFSETS = 2.3 * np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])
_CUBIC_TERMS = 4
_BEYOND_CUBIC = np.linalg.svd(np.vander(_OFFSETS, _CUBIC_TERMS))[0][:, _CUBIC_TERMS:]
LOG_STEP = 0.02  # ten of these on a log scale span many stairs, and a cubic still fits
# Noise is measured over steps of so many standard errors, but at least so many roundings of the
# parameter, and at most this share of it.
_NOISE_STEP, _ROUNDINGS, _NOISE_SHARE = 1e-5, 300, 1e-6
_MIXED_SIGNS = 1.4  # splits `generic` numbers in two uneven parts
_LONGEST_UNIT = 100  # times a parameter's size; a larger standard error is no guide to its scale
FLATNESS = 100  # margins, within which a loss is level however long the move
_CURVED_LENGTHS = 10.0 ** np.arange(-3, 4)  # standard errors

# Each probe for roughness is so many times the last. A kink's rise then grows by that factor, and
# a quadratic's by its square, each within the allowance given.
_GROWTH, _LIKE_A_KINK, _LIKE_A_QUADRATIC = 4.0, 1.5, 0.5
_ROUGHNESS_LENGTHS, _LONGEST = _GROWTH ** np.arange(-4, 90), 1e3  # in margins; in standard errors
_LONGEST_FIRST = 1e-4  # standard errors; a loss that is level so far out is level nearer in
_RISES = 3  # measurable ones in a row, which give two ratios
_ADJOINING = 1e-6  # standard errors, or a share of the parameters, within which a flaw is here
_DISAGREEMENT = 1.25  # the factor by which a rise may miss the Hessian's

# Curvature is steady if it changes by less than this share over a move of the first so many
# standard errors at most, and the second times the square root of the loss's rounding at least.
_STEADY, _STEADY_MOVE, _LEAST_MOVE = 0.1, 0.01, 1e-3
_UNEVEN = 4  # a power that makes the components of a second move unlike the first's


def values_at(objective: Smooth, points: Iterable[Floats]) -> Floats:
    """The loss at an even number of points."""
    points = iter(points)
    return np.concatenate([objective.values(*pair) for pair in zip(points, points)])


def noise(objective: Smooth, x: Floats, step: Floats) -> float:
    """Rounding error as measured: what a cubic leaves unexplained within ten steps of `x`."""
    values = values_at(objective, x + _OFFSETS[:, None] * step)
    if not np.isfinite(values).all():
        return 0.0
    return float(np.sqrt(np.mean(((values - values[0]) @ _BEYOND_CUBIC) ** 2)))


class Probe:
    """Evaluates the loss near `x`, and remembers the lowest point that it comes across."""

    def __init__(self, objective: Smooth, x: Floats, curvature: Curvature, free: Mask) -> None:
        self.objective = objective
        self.x = x
        self.curvature = curvature
        self.free = free
        self.here = curvature.here
        self.jacobi_scale = curvature.jacobi_scale
        self.lowest, self.lowest_value = x, float(self.here.value)
        self.resolution = rounding.resolution(x, self.jacobi_scale, objective.epsilon)
        signs = np.where(generic(len(x)) > _MIXED_SIGNS, 1, -1)
        unit = np.minimum(1 / self.jacobi_scale, _LONGEST_UNIT * (1 + np.abs(x)))
        self._generic = free * signs * generic(len(x)) * unit
        margin = rounding.margin(self.here.magnitude, objective.epsilon, self.resolution)
        self.margin = float(margin + rounding.SAFETY * self._noise() + LEAST_MARGIN)

    def _noise(self) -> float:
        objective = self.objective
        size = np.abs(self.x) + objective.logarithmic  # a logarithm of 0 is no small number
        least = _ROUNDINGS * objective.epsilon * size
        step = np.clip(_NOISE_STEP * np.abs(self._generic), least, least + _NOISE_SHARE * size)
        return noise(objective, self.x, step * np.sign(self._generic))

    def at(self, first: Floats, second: Floats) -> Floats:
        """The rise in the loss after each of two moves."""
        values = self.objective.values(self.x + first, self.x + second)
        for move, value in zip((first, second), values):
            if -np.inf < value < self.lowest_value and value + self.doubt(move) < self.lowest_value:
                self.lowest = self.x + move
                self.lowest_value = float(value)
        return values - self.here.value

    def doubt(self, move: Floats) -> float:
        """A long move brings rounding error of its own, most of all towards a limit."""
        far = rounding.resolution(move, self.jacobi_scale, self.objective.epsilon)
        doubt = rounding.margin(self.here.magnitude, 0.0, far)
        e_folds = np.abs(move * self.objective.logarithmic).max()
        if e_folds > 1:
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
        measurable = np.sqrt(2 * PROBE_MARGINS * self.margin) / np.array([1, rounding.SAFETY])
        lengths = np.unique(np.maximum(measurable, PROBE_DISTANCES * abs(slope)))
        return any(
            rises_as_predicted(self.around(t * direction), 0.0, slope, t) for t in lengths[::-1]
        )

    def is_curved(self, direction: Floats) -> bool:
        """Whether the loss changes at all along a direction that has no curvature to speak of."""
        unit = direction / np.linalg.norm(self.jacobi_scale * direction)
        rises = np.array([self.around(length * unit) for length in _CURVED_LENGTHS])
        return not (np.abs(rises) < FLATNESS * self.margin).all()

    def is_sudden(self, move: Floats, change: float, halvings: int, least: float) -> bool:
        """Whether over `least` of the change survives narrowing in on the half that holds more."""
        near = (0.0, 0.0)
        far = (1.0, change)
        for _ in range(halvings):
            share = (near[0] + far[0]) / 2
            middle = share, self.objective.value(self.x + share * move) - self.here.value
            nearer = abs(middle[1] - near[1]) >= abs(far[1] - middle[1])
            near, far = (near, middle) if nearer else (middle, far)
            if abs(far[1] - near[1]) <= least:
                return False
        return bool(abs(far[1] - near[1]) > least)

    def roughness(self) -> Cause | None:
        """A kink, a wall or wrong derivatives, from how the first measurable rises grow."""
        # At the tip of a cone the curvature is vast, so there a standard error is no guide.
        width = _ADJOINING * np.abs(self.x).max()
        wider = np.sign(self._generic) * width * (np.abs(self._generic) < width)
        if wider.any() and self._roughness_along(wider) is Cause.KINK:
            return Cause.KINK
        return self._roughness_along(self._generic)

    def _roughness_along(self, direction: Floats) -> Cause | None:
        # From afar a smooth loss may look like a kink, so the first probe is short in any case.
        stride = np.max(np.abs(direction[self.free] / self._generic[self.free]), initial=1)
        lengths = self.margin / stride * _ROUGHNESS_LENGTHS
        measurable = rounding.SAFETY * self.margin
        curvature = self.curvature.along(direction)
        rise_at = cache(lambda length: self.around(length * direction).sum())
        # The search begins where the curvature should first show. Anything rougher shows sooner.
        expected = np.fmin(np.sqrt(measurable / np.abs(curvature)), _LONGEST_FIRST / stride)
        first = lengths[:-1].searchsorted(expected)
        while first and not abs(rise_at(lengths[first - 1])) <= measurable:
            first -= 1

        rises: list[float] = []
        for length in lengths[first:]:
            rise = rise_at(length)
            if not np.isfinite(rise):
                return Cause.EDGE if length < _ADJOINING else None
            rises = [*rises, rise] if rise > measurable else []
            if len(rises) == _RISES or length > _LONGEST:
                break
        if len(rises) < _RISES:
            return None
        growth = np.divide(rises[1:], rises[:-1])
        if (np.abs(growth - _GROWTH) < _LIKE_A_KINK).all():
            return Cause.KINK
        if (np.abs(growth - _GROWTH**2) < _LIKE_A_QUADRATIC).all():
            ratio = rises[-1] / (curvature * length**2)
            return None if 1 / _DISAGREEMENT < ratio < _DISAGREEMENT else Cause.WRONG_DERIVATIVES
        return None

    def curvature_is_steady(self, basis: Floats) -> Mask:
        """For each whitened direction, whether its curvature survives a few Newton steps' move.

        In a narrow curved valley no straight probe is quadratic, but real curvature is steady,
        and what is left over on a curved ridge of equal optima is not.
        """
        slope = self.here.gradient @ basis
        rounded = self.objective.epsilon * self.here.magnitude
        size = min(_ROUNDINGS * self.resolution, _STEADY_MOVE) + _LEAST_MOVE * np.sqrt(rounded)
        steady = np.ones(basis.shape[1], bool)
        spread = generic(len(slope))
        for move in (PROBE_DISTANCES * slope, size * spread, size / spread**_UNEVEN):
            for side in (basis @ move, -basis @ move):
                hessian = self.objective.curvature(self.x + side, basis).hessian
                steady &= np.abs(np.diag(hessian) - 1) < _STEADY
        return steady
