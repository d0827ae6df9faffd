"""Directions in which the loss has no minimum, as under separation."""

import numpy as np

from ..common import Floats
from .probes import FLATNESS, Probe

# A way to infinity is tried at these shares of its length backward, and at twice as far onward.
# Where classes barely separate, the rise is too small to see at half way, and looks sudden at 1.
SHARES = (0.003, 0.03, 0.25, 0.5, 0.8, 1, 2, 4, 16, 64)
NEWTON_STEPS = 30  # towards infinity each lowers the loss by a factor of e, so these lead far
_LEAST_RISE = 1e-9  # onward, a smaller one is no sign of a minimum
_TOO_COARSE = 1e-3  # standard errors of rounding in the parameters, which would hide any rise
_ROUNDING = 300  # epsilons of a direction's largest component, within which another is zero
_ROUGH, _FINE = 1e-3, 1e-4  # shares of that component to drop: from a guess, and from the blame
_MINOR, _MOST_MINOR = 0.2, 20  # a part below this share may be incidental; so many are tried
_MOST_ALONE = 200  # coordinates that are tried by themselves; more than that come in blocks
_DEPENDENT = 1e-13  # a singular value this small beside the largest adds no direction
_SAME_WAY = 0.99  # as a cosine
# A level way that ends in a jump, as that of b / ‖b‖ does at the origin, is no escape. It is known
# only to the square root of the loss's rounding, so the jump is spread over about 2⁻¹⁵ of it.
_HALVINGS = 13


def least_share(wanted: float, epsilon: float) -> float:
    return max(wanted, _ROUNDING * epsilon)


def find(
    probe: Probe,
    doubtful: Floats,
    rising: Floats,
    start: Floats,
    known: Floats,
    uphill: list[Floats],
) -> Floats:
    """An escape among the `doubtful` directions, other than the one `known`; or else zero.

    The solver has been going that way, so the part of its displacement that lies in them is the
    best guess, and the way that Newton's method still points is the next. Along the ways that are
    `uphill` lies a minimum just inside a limit.
    """
    none = np.zeros(len(start))
    jacobi_scale = probe.jacobi_scale
    if not doubtful.size or probe.resolution > _TOO_COARSE:
        return none
    guesses = []
    for displacement, share in ((probe.x - start, _ROUGH), (probe.x - start, 0), (probe.x, _ROUGH)):
        directions = _cleaned(doubtful, jacobi_scale, share)
        directions /= np.abs(jacobi_scale[:, None] * directions).max(axis=0)
        if np.isfinite(directions).all():
            scaled = jacobi_scale[:, None] * directions
            guesses.append(
                directions @ np.linalg.lstsq(scaled, jacobi_scale * displacement, _DEPENDENT)[0]
            )
    onward = -NEWTON_STEPS * rising @ (probe.here.gradient @ rising)
    guesses += [onward, *(-guess for guess in guesses)]
    escape = next((guess for guess in guesses if _escapes(probe, guess, known)), none)
    heading = escape * jacobi_scale
    inside = any(way @ heading > _SAME_WAY * np.linalg.norm(heading) for way in uphill)
    return none if inside else escape


def alone(probe: Probe, escape: Floats, known: Floats) -> Floats:
    """The parts of `escape` that are each an escape by themselves, as a separated group is."""
    parts = np.zeros(len(escape))
    tried = np.argsort(-np.abs(escape))[:_MOST_ALONE]
    for k in tried[escape[tried] != 0]:
        parts[k] = escape[k] * _escapes(probe, escape * (np.arange(len(escape)) == k), known)
    return parts


def essential(probe: Probe, escape: Floats, known: Floats) -> Floats:
    """The escape, less the minor parts that neither are needed for it nor escape by themselves."""
    share = least_share(_FINE, probe.objective.epsilon)
    escape = _cleaned(escape[:, None], probe.jacobi_scale, share)[:, 0]
    size = np.abs(escape * probe.jacobi_scale)
    for minor in np.flatnonzero((size > 0) & (size < _MINOR * size.max()))[:_MOST_MINOR]:
        part = escape * (np.arange(len(escape)) == minor)
        if _escapes(probe, escape - part, known) and not _escapes(probe, part, known):
            escape = escape - part
    return escape


def _escapes(probe: Probe, direction: Floats, known: Floats) -> bool:
    """Whether the loss never rises onward along `direction`, yet does gradually on the way back."""
    if not direction.any():
        return False
    allowance = FLATNESS * probe.margin + _LEAST_RISE
    # What is known to escape is sent further, lest this direction drag it back.
    aside = known * max(1, np.abs(direction).max() / np.abs(known[known != 0]).min(initial=np.inf))
    for share in SHARES:
        backward = share * (2 * aside - direction)
        onward, back = probe.at(2 * share * (direction + aside), backward)
        # Overflow after a level stretch comes from how the loss is written, and is no rise.
        if onward > allowance and (np.isfinite(onward) or share == SHARES[0]):
            return False
        rises = back > FLATNESS * allowance and back > probe.doubt(backward)
        if rises and np.isfinite(back):
            return not probe.is_sudden(backward, back, _HALVINGS, back / 2)
        if rises and not known.any() and not _is_level_until(probe, backward, allowance):
            return True
    return False


def _is_level_until(probe: Probe, move: Floats, allowance: float) -> bool:
    """As it is where a move lands on a pole, and not where it ends in overflow."""
    just_short = probe.x + (1 - 2.0**-_HALVINGS) * move
    return bool(abs(probe.objective.value(just_short) - probe.here.value) <= allowance)


def _cleaned(directions: Floats, jacobi_scale: Floats, share: float) -> Floats:
    """With the components below this `share` of the largest set to zero."""
    size = np.abs(directions * jacobi_scale[:, None])
    return np.where(size > share * size.max(axis=0), directions, 0.0)
