"""Whether the posterior has a finite total. No sampler can tell, as the tail may lie far below."""

from collections.abc import Iterator
from itertools import permutations, product

import numpy as np

from ...common import Floats, Mask, listing
from ...fitting.outcome import Outcome
from ...fitting.report import explanation
from ...verdict.status import Cause, Status
from .potential import Potential
from .target import Target

# Two distances along a ray, between which the mass must be falling: in a logarithm, short of where
# rounding spoils functions such as gammaln; and otherwise in standard deviations.
_IN_LOGARITHMS, _IN_DEVIATIONS = np.array([18.0, 24.0]), np.array([1e8, 1e10])
_FALL = 1e-3  # in the log of the mass
# One scale may set how fast another's tail falls, as a Weibull's shape does. So the rays of the
# widest few also start from so far aside in each of the others.
_ASIDE, _MOST_ASIDE = 3.0, 6
_IMPROPER = "The posterior is improper, so there are no draws."
_NO_END = Cause.ESCAPES, Cause.RUNS_AWAY, Cause.RECEDES, Cause.NO_MODE, Cause.UNDETERMINED


def from_the_search(target: Target, outcome: Outcome) -> str | None:
    """Why the posterior is improper, if the search for its mode has shown that."""
    outer = target.outer
    verdict = outcome.verdict
    may_be_bounded = outer.may_have_atoms or outer.has_rules
    is_a_ridge = verdict.status is Status.NOT_IDENTIFIED and not may_be_bounded
    if verdict.cause in _NO_END or is_a_ridge:
        return f"{_IMPROPER} {explanation(outer, outcome)}"
    return None


def from_the_tails(target: Target, potential: Potential) -> str | None:
    """The same, from its values far out along each coordinate."""
    outer = target.outer
    layout = outer.program.layout
    if potential.endless.any():
        names = listing(layout.labelled(layout.entries_of(potential.endless)))
        return f"{_IMPROPER} It is level along a line in {names}. Add a proper prior."
    for coordinate, side, points in _rays(outer.logarithmic, potential):
        near, far = _losses(target, points)
        if not outer.logarithmic[coordinate]:
            far -= np.log(_IN_DEVIATIONS[1] / _IN_DEVIATIONS[0])
        if np.isfinite(near) and far < near + _FALL:
            moving = np.arange(outer.size) == coordinate
            names = listing(layout.labelled(layout.entries_of(moving)))
            way = "grows" if side > 0 else "falls"
            where = f"as {names} {way} to the end of its range"
            is_a_spike = outer.logarithmic[coordinate] and side < 0 and far < near - 1
            if is_a_spike and not outer.facts.latent:
                return (
                    f"There are no draws: the density grows without bound {where}. The posterior "
                    "is improper, or a funnel whose effects need their density in `log_prior`."
                )
            return f"{_IMPROPER} Its density does not die away {where}. Add a proper prior."
    return None


def _rays(is_log: Mask, potential: Potential) -> Iterator[tuple[int, int, Floats]]:
    spreads = np.linalg.norm(potential.axes, axis=1)
    (free,) = np.nonzero(~potential.is_tied)
    widest = sorted(free[is_log[free]].tolist(), key=lambda k: -spreads[k])[:_MOST_ASIDE]
    starts = [(k, k, 0.0) for k in free.tolist()]
    starts += [(k, j, side * _ASIDE) for k, j in permutations(widest, 2) for side in (-1, 1)]
    for (coordinate, other, aside), side in product(starts, (-1, 1)):
        points = np.tile(potential.centre, (2, 1))
        points[:, other] += aside
        distances = _IN_LOGARITHMS if is_log[coordinate] else _IN_DEVIATIONS * spreads[coordinate]
        points[:, coordinate] += side * distances
        yield coordinate, side, points


def _losses(target: Target, points: Floats) -> Floats:
    """With any effects integrated out."""
    joint = np.zeros((2, target.joint.size))
    joint[:, ~target.is_effect] = points
    return np.where(target.is_allowed(joint), target.outer.values(*points), np.inf)
