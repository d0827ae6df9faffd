"""From no guess to the exact minimum."""

import numpy as np

from ...atoms.sites import Kind
from ...common import Floats
from ...linalg.nullspace import NullSpace
from ...matrices import stacked
from . import interior
from .faces import polished
from .problem import Minimum, Problem, Rows
from .reduction import Reduced

# Gaps, beside all that is gained. A guess is tried if it has not changed, or at each fall by the
# second factor below the first; the third is the best that rounding allows.
_NEARLY, _FURTHER, _CLOSED = 1e-10, 30, 1e-14
_ACCEPTED = 1e-8  # such a gap, for a minimum that no guess has confirmed
_BALANCED = 1e-4  # of the largest slope, what such a one may have left
_NOT_FAR = 0.75  # of the kinks; an outlier among the others must not make every gap look small
# Portnoy and Koenker (1997): from a sample of (√p·n)^⅔ kinks, so many times that stay in doubt.
# If that proves too few they grow by the second factor; with under the third, nothing is gained.
_DOUBTFUL, _GROWTH, _WORTH_SAMPLING = 2.5, 1.5, 6


def minimise(problem: Problem) -> Minimum | None:
    """None if there seems to be no minimum. The Hessian must be positive semidefinite."""
    rows = problem.rows
    count, size = rows.slopes.shape
    sample = int((count * size**0.5) ** (2 / 3))
    if count <= _WORTH_SAMPLING * sample or not sample or (rows.kinds != Kind.ABS).any():
        return _by_interior_points(problem)
    return _by_sampling(problem, sample) or _by_interior_points(problem)


def _by_sampling(problem: Problem, sample: int) -> Minimum | None:
    """Most kinks are far off, and a sample shows which. They are added up as one."""
    rows = problem.rows
    count = len(rows.offsets)
    part = rows.among(np.random.default_rng(0).choice(count, sample, replace=False))
    share = sample / count
    rough = _by_interior_points(Problem(share * problem.gradient, share * problem.hessian, part))
    if rough is None:
        return None
    after = rows.at(rough.step)
    signs = np.where(after < 0, -1.0, 1.0)
    distance = np.abs(after) / rows.lengths
    doubtful = np.zeros(count, bool)
    wanted = int(_DOUBTFUL * sample)
    while wanted < count:
        doubtful |= distance <= np.partition(distance, wanted)[wanted]
        found = _by_interior_points(problem._replace(rows=_with_the_rest(rows, doubtful, signs)))
        if found is None:
            return None
        wrong = (signs * rows.at(found.step) <= rows.allowance(found.step)) & ~doubtful
        if not wrong.any() and found.multipliers[-1] == 1:
            signs[doubtful] = found.multipliers[:-1]
            doubtful[doubtful] = found.held[:-1]
            return found._replace(multipliers=signs, held=doubtful)
        doubtful |= wrong
        wanted = int(_GROWTH * wanted) + 1
    return None


def _with_the_rest(rows: Rows, chosen: np.ndarray, signs: Floats) -> Rows:
    part = rows.among(chosen)
    rest = signs * ~chosen
    slopes = rest @ rows.slopes
    return Rows(
        np.append(part.offsets, rest @ rows.offsets),
        stacked([part.slopes, slopes[None]]),
        np.append(part.kinds, Kind.ABS),
        np.append(part.owners, 0),
        np.append(part.lengths, np.linalg.norm(slopes)),
        np.append(part.errors, 0),
    )


def _by_interior_points(problem: Problem) -> Minimum | None:
    reduced = Reduced.of(problem)
    if not reduced.problem.rows.offsets.size or not reduced.problem.gradient.size:
        return polished(problem, reduced.lifted(None))
    found = guess = best = None
    pull = np.abs(reduced.problem.gradient)
    kinks = _size_of_kinks(reduced.problem.rows)
    threshold = _NEARLY
    tried = None
    for latest in interior.guesses(reduced.problem):
        is_steady = guess is not None and _are_alike(latest, guess, reduced.problem.rows)
        guess = latest
        scale = float(pull @ (np.abs(guess.step) + _CLOSED * pull) + kinks) or 1.0
        is_new = tried is None or not _are_alike(guess, tried, reduced.problem.rows)
        if (is_steady and is_new) or guess.gap < threshold * scale:
            tried = guess
            threshold = min(threshold, guess.gap / scale / _FURTHER)
            found = polished(problem, reduced.lifted(guess)) or found
        if found and not found.cornered:
            break
        if guess.gap < _ACCEPTED * scale and _is_balanced(reduced.problem, guess):
            best = guess
        if guess.gap < _CLOSED * scale:
            break
    return found or (best and _unconfirmed(problem, reduced.lifted(best)))


def _are_alike(first: Minimum, second: Minimum, rows: Rows) -> bool:
    sided = (rows.kinds == Kind.ABS) & ~first.held
    same_sides = np.array_equal(first.multipliers[sided], second.multipliers[sided])
    return np.array_equal(first.held, second.held) and same_sides


def _size_of_kinks(rows: Rows) -> float:
    sizes = np.abs(rows.offsets[rows.are_kinks])
    ordinary = np.quantile(sizes, _NOT_FAR, method="lower") if len(sizes) else 0
    return float(np.minimum(sizes, ordinary).sum())


def _is_balanced(problem: Problem, guess: Minimum) -> bool:
    """Whether it is feasible and stationary, as it never becomes if there is no minimum."""
    rows = problem.rows
    excess = rows.at(guess.step)[~rows.are_kinks].max(initial=0)
    slope = np.abs(problem.slope(guess.step, guess.multipliers)).max()
    size = np.abs(problem.gradient).max() + rows.lengths[rows.are_kinks].max(initial=0)
    return bool(slope < _BALANCED * size and excess <= _ACCEPTED * np.abs(guess.step).max())


def _unconfirmed(problem: Problem, guess: Minimum) -> Minimum:
    """Put on its atoms. Where many barely hold, as in an image, no one face may be confirmed."""
    rows = problem.rows
    move = NullSpace(rows.slopes[guess.held]).move(rows.at(guess.step)[guess.held])
    lost = problem.gain(guess.step) - problem.gain(guess.step - move)
    return guess._replace(step=guess.step - move, gap=guess.gap + max(lost, 0))
