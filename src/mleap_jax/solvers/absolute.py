"""Minimising a quadratic plus a sum of absolute values, exactly.

An interior-point method (Mehrotra 1992) shows which terms end on their kinks, and linear algebra
then puts them there. Where there are many optima it heads for the middle of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Mask
from ..matrices import Matrix, gram, scaled, singular_axes, stacked

_SIDES = np.array([[1.0], [-1.0]])
_MOST_STEPS = 100  # it usually takes under 20
_TO_BOUNDARY = 0.9995  # the share of the way that a step may go
# A variable that is headed for 0 has a predicted change of −1 times itself, and another has none.
# Both of a degenerate pair have −½, and that term is better taken to be off its kink.
_VANISHING = -0.6
_INSIDE = 1e-9  # by which a multiplier must be within ±1, for its term to be held on the kink
_ROUNDING = 100 * np.finfo(float).eps
NOT_ZERO = 1e-150  # added to a length
_RANK = 1e-11  # of the largest singular value; a smaller one is rounding
FLAT = 1e-10  # a curvature that is none, where the terms' slopes alone would give about 1
_LEVEL = 1e-11  # of all their slopes, a slope that is none
# Portnoy and Koenker (1997): from a sample of (√p·n)^⅔ terms, so many times that stay in doubt.
# If that proves too few they grow by the second factor; with under the third, nothing is gained.
_DOUBTFUL, _GROWTH, _WORTH_SAMPLING = 2.5, 1.5, 6


class Quadratic(NamedTuple):
    """gradient·d + ½ dᵀ hessian d + Σ |offsets + slopes d|, in well-scaled coordinates."""

    gradient: Floats
    hessian: Floats
    offsets: Floats
    slopes: Matrix
    lengths: Floats  # of its rows
    errors: Floats  # rounding, in the offsets

    def among(self, terms: np.ndarray | slice) -> "Quadratic":
        return Quadratic(self.gradient, self.hessian, *(part[terms] for part in self[2:]))

    def gain(self, step: Floats) -> float:
        change = self.slopes @ step
        after = self.offsets + change
        # Subtracting would lose the change in a term that is large.
        kept = after * self.offsets > 0
        rises = np.where(kept, np.sign(after) * change, np.abs(after) - np.abs(self.offsets))
        return -float(step @ (self.gradient + self.hessian @ step / 2) + rises.sum())

    def sides(self, step: Floats) -> Floats:
        """The sign of each term after the step, or 0 if it is rounding error."""
        after = self.offsets + self.slopes @ step
        allowed = self.errors + _ROUNDING * self.lengths * np.linalg.norm(step)
        return np.asarray(np.sign(after) * (np.abs(after) > allowed))


class Minimum(NamedTuple):
    step: Floats
    signs: Floats  # ±1, or the multiplier of a term that is on its kink
    # A term that is 0 with a sign of ±1 bounds some flat direction, or leaves it no room at all.
    cornered: bool = False


def minimise(problem: Quadratic) -> Minimum | None:
    """None if there seems to be no minimum. The Hessian must be positive semidefinite."""
    count, size = problem.slopes.shape
    sample = int((count * size**0.5) ** (2 / 3))
    if count <= _WORTH_SAMPLING * sample or not sample:
        return _by_interior_points(problem)
    # Most terms are far from their kinks, and a sample shows which. They are added up as one.
    part = problem.among(np.random.default_rng(0).choice(count, sample, replace=False))
    gradient, hessian = (sample / count * each for each in problem[:2])
    rough = _by_interior_points(part._replace(gradient=gradient, hessian=hessian))
    if rough is None:
        return _by_interior_points(problem)
    after = problem.offsets + problem.slopes @ rough.step
    signs = np.where(after < 0, -1.0, 1.0)
    distance = np.abs(after) / problem.lengths
    doubtful = np.zeros(count, bool)
    wanted = int(_DOUBTFUL * sample)
    while wanted < count:
        doubtful |= distance <= np.partition(distance, wanted)[wanted]
        found = _by_interior_points(_with_the_rest(problem, doubtful, signs))
        if found is None:
            break
        whole = signs.copy()
        whole[doubtful] = found.signs[:-1]
        wrong = (problem.sides(found.step) != signs) & ~doubtful
        if not wrong.any() and found.signs[-1] == 1:
            return found._replace(signs=whole)
        doubtful = doubtful | wrong
        wanted = int(_GROWTH * wanted) + 1
    return _by_interior_points(problem)


def _with_the_rest(problem: Quadratic, chosen: Mask, signs: Floats) -> Quadratic:
    part = problem.among(chosen)
    rest = signs * ~chosen
    slopes = rest @ problem.slopes
    return part._replace(
        offsets=np.append(part.offsets, rest @ problem.offsets),
        slopes=stacked([part.slopes, slopes[None]]),
        lengths=np.append(part.lengths, np.linalg.norm(slopes) + NOT_ZERO),
        errors=np.append(part.errors, 0),
    )


class _Point(NamedTuple):
    """Each term is `parts[0] − parts[1]`, and its sign is both `1 − slacks[0]` and `slacks[1] − 1`.

    Parts and slacks stay positive, while their products go to 0.
    """

    step: Floats
    parts: Floats
    slacks: Floats

    @property
    def signs(self) -> Floats:
        return (self.slacks[1] - self.slacks[0]) / 2


def _by_interior_points(problem: Quadratic) -> Minimum | None:
    offsets = problem.offsets
    guess = np.zeros(0)
    step: Floats = np.zeros(len(problem.gradient))
    if not len(offsets):
        return on_kinks(problem, Minimum(step, offsets))
    parts = np.maximum(_SIDES * offsets, 0) + (np.abs(offsets).mean() or 1.0)
    point = _Point(step, parts, np.ones_like(parts))
    found = None
    for _ in range(_MOST_STEPS):
        newton = _newton(problem, point)
        if newton is None:
            break
        step, parts, slacks = point
        predicted = newton(-point.parts)
        landing = parts + predicted.parts
        vanishing = (predicted.parts < _VANISHING * parts).all(axis=0)
        before = guess
        guess = np.where(landing[0] > landing[1], 1.0, -1.0) * ~vanishing
        if np.array_equal(before, guess):
            signs = np.where(vanishing, point.signs.clip(_INSIDE - 1, 1 - _INSIDE), guess)
            found = on_kinks(problem, Minimum(step, signs)) or found
            if found and not found.cornered:
                break
        gap = (parts * slacks).mean()
        reached = _advanced(point, predicted, 1.0, tied=False)
        wanted = gap * ((reached.parts * reached.slacks).mean() / gap) ** 3
        corrected = newton((wanted - predicted.parts * predicted.slacks) / slacks - parts)
        point = _advanced(point, corrected, _TO_BOUNDARY, tied=problem.hessian.any())
    return found


def _newton(problem: Quadratic, point: _Point) -> Callable[[Floats], _Point] | None:
    """From a change in the parts with all else held, the changes that keep every equation true."""
    gradient, hessian, offsets, slopes, *_ = problem
    step, parts, slacks = point
    ratios = parts / slacks
    weights = 1 / ratios.sum(axis=0)
    matrix = hessian + gram(scaled(slopes, np.sqrt(weights)))
    matrix[np.diag_indices_from(matrix)] += _ROUNDING * matrix.diagonal().max()
    factor, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    slope = gradient + hessian @ step
    signs = point.signs
    misses = offsets + slopes @ step - parts[0] + parts[1]

    def changes(wanted: Floats) -> _Point:
        rest = (misses - wanted[0] + wanted[1]) * weights
        move = -scipy.linalg.lapack.dpotrs(factor, slope + (signs + rest) @ slopes, lower=True)[0]
        turn = _SIDES * (rest + weights * (slopes @ move))
        return _Point(move, wanted + ratios * turn, -turn)

    return None if failed or not np.isfinite(factor).all() else changes


def _advanced(point: _Point, change: _Point, share: float, tied: bool | np.bool_) -> _Point:
    """That `share` of the way to the boundary. A Hessian leaves the two lengths `tied`."""
    primal = share * _reach(point.parts, change.parts)
    dual = share * _reach(point.slacks, change.slacks)
    primal, dual = (min(primal, dual),) * 2 if tied else (primal, dual)
    return _Point(*(a + length * b for a, b, length in zip(point, change, (primal, primal, dual))))


def _reach(positive: Floats, change: Floats) -> float:
    """The share of a change that keeps them all so."""
    return -1 / min(float((change / positive).min()), -1)


def on_kinks(problem: Quadratic, guess: Minimum) -> Minimum | None:
    """The minimum, if the `guess` has each term on the right side of its kink, or on it.

    The Hessian need only be semidefinite along those kinks.
    """
    step, signs, _ = guess
    held = np.abs(guess.signs) < 1
    part = problem.among(held)
    hessian = problem.hessian
    signs = signs.copy()
    normals = Normals(part)
    step = step - normals.move(part.offsets + part.slopes @ step)

    def slope() -> Floats:
        return np.asarray(problem.gradient + hessian @ step + signs @ problem.slopes)

    curvature, axes = np.linalg.eigh(normals.along.T @ hessian @ normals.along)
    axes = normals.along @ axes
    curved = curvature > FLAT
    slopes = slope() @ axes
    level = _LEVEL * (problem.lengths.sum() + np.linalg.norm(problem.gradient))
    if (curvature < -FLAT).any() or (np.abs(slopes[~curved]) > level).any():
        return None
    step = step - axes[:, curved] @ (slopes[curved] / curvature[curved])
    signs[held] -= normals.multipliers(slope())
    sides = problem.sides(step)
    if not (np.abs(signs[held]) < 1 - _INSIDE).all() or ((sides != 0) & (sides != signs)).any():
        return None
    touching = problem.among(~held & (sides == 0))
    bounding = np.abs(touching.slopes @ axes[:, ~curved]) > _INSIDE * touching.lengths[:, None]
    return Minimum(step, signs, bool(bounding.any()))


class Normals:
    """Least squares in the slopes of some terms, by the corrected seminormal equations."""

    def __init__(self, terms: Quadratic) -> None:
        self._rows = scaled(terms.slopes, 1 / terms.lengths)
        self._lengths = terms.lengths
        values, axes = singular_axes(self._rows)
        spanned = values > _RANK * values.max()
        self.across = axes[:, spanned]
        self.along = axes[:, ~spanned]
        self._root = self.across / values[spanned]

    def move(self, changes: Floats) -> Floats:
        """The shortest that makes these changes in the terms."""
        wanted = changes / self._lengths
        move = np.zeros(len(self._root))
        for _ in range(2):
            move += self._root @ ((wanted - self._rows @ move) @ self._rows @ self._root)
        return move

    def multipliers(self, slope: Floats) -> Floats:
        """The least of the terms' slopes that add up to this one."""
        shares = np.zeros(len(self._lengths))
        for _ in range(2):
            shares += self._rows @ (self._root @ ((slope - shares @ self._rows) @ self._root))
        return shares / self._lengths
