"""The full diagnosis, for a point that is not plainly a minimum."""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from ..common import Floats, Mask
from ..objective import rounding
from ..objective.active_set import Smooth
from .frames import Frame, whiten
from .limits import Limit, find_limits
from .plain import tolerance
from .probes import Probe
from .status import Cause, Restart, Verdict


def diagnose(objective: Smooth, x: Floats, start: Floats, allowed: float) -> Verdict:
    here = objective.hessian(x)
    if here.value < rounding.RUNAWAY:
        return runaway(x, start, here.value, here.gradient)

    limits, resting, lower, uphill = find_limits(objective, x, start, here)
    if bottomless := [limit.exit.entries for limit in limits if limit.bottomless]:
        return Verdict(Cause.COLLAPSES, x, here.value, held=np.concatenate(bottomless))
    if limits:
        x, here = resting, objective.hessian(resting)
    if not np.isfinite(here.hessian).all() or not np.isfinite(here.gradient).all():
        return _at_edge(objective, x, start, here.value)
    sharpness = np.sqrt(np.abs(np.diag(here.hessian)))
    sharpness = np.where(sharpness > 1e-28, sharpness, 1.0)
    if (blamed := _collapsing(objective, x, start, sharpness)) is not None:
        return Verdict(Cause.COLLAPSES, x, here.value, blamed=blamed)

    probe = Probe(objective, x, here, sharpness, _unheld(len(x), limits))
    return _conclusion(probe, _survey(probe, start, uphill), limits, lower, start, allowed)


def _unheld(size: int, limits: list[Limit]) -> Mask:
    """Holding one coordinate of each exit holds the parameter at its limit."""
    free = np.ones(size, bool)
    if limits:
        exits = np.array([limit.direction for limit in limits])
        pivots = scipy.linalg.qr(exits, mode="r", pivoting=True)[1]
        free[pivots[: np.linalg.matrix_rank(exits)]] = False
    return free


class _Survey(NamedTuple):
    frame: Frame
    sound: Mask  # a mask of the rising directions whose curvature the loss bears out
    doubtful: Floats  # all the other directions
    rough: Cause | None
    escape: Floats | None
    curved: bool


def _survey(probe: Probe, start: Floats, uphill: list[Floats]) -> _Survey:
    basis = np.eye(len(start))[:, probe.free]
    frame = whiten(probe.objective, probe.x, probe.here.hessian, basis, probe.sharpness)
    rough = probe.roughness() if probe.free.any() else None
    sound = np.array([probe.is_quadratic(direction) for direction in frame.rising.T], bool)

    def doubtful() -> Floats:
        return np.hstack([frame.rising[:, ~sound], frame.falling, frame.null])

    escape = _escape(probe, doubtful(), frame.rising[:, ~sound], start)
    if escape is not None:
        heading = escape * probe.sharpness
        if any(way @ heading > 0.99 * np.linalg.norm(heading) for way in uphill):
            escape = None  # a minimum just inside a limit
    if escape is None and not sound.all():
        sound |= probe.curvature_is_steady(frame.rising)
    for direction in frame.falling.T:
        for length in (1e-4, 1e-2, 1.0):
            probe.around(length * direction)
    curved = escape is None and sum(map(probe.bends, doubtful().T)) > 0
    return _Survey(frame, sound, doubtful(), rough, escape, curved)


def _conclusion(
    probe: Probe,
    survey: _Survey,
    limits: list[Limit],
    lower: Floats | None,
    start: Floats,
    allowed: float,
) -> Verdict:
    objective, x, here = probe.objective, probe.x, probe.here
    frame, sound, doubtful, rough, escape, curved = survey
    factor = frame.rising[:, sound]
    distance = float(np.linalg.norm(here.gradient @ factor))
    condition = float(np.linalg.norm(probe.sharpness[:, None] * factor))
    negligible = max(
        allowed,
        tolerance(here.magnitude, objective.count, objective.epsilon, probe.resolution),
        rounding.gradient_error(probe.resolution, condition, objective.epsilon),
    )
    if escape is not None:  # there is no optimum to be near, and the rest need only have settled
        negligible = max(negligible, 1e-3)
    undetermined = _cleaned(
        doubtful,
        probe.sharpness,
        1e-7 if escape is None and not curved else 1e-4,
        objective.epsilon,
    )
    held = np.concatenate([limit.exit.entries for limit in limits]) if limits else None
    verdict = partial(
        Verdict,
        x=x,
        value=here.value,
        distance=distance,
        factor=factor,
        undetermined=undetermined,
        held=held,
        margin=probe.margin,
        unstable=tuple(limit.direction for limit in limits if limit.unstable),
    )

    if escape is not None and here.magnitude < 1e-6:  # every term has gone: nothing is left to fit
        return verdict(Cause.ESCAPES, blamed=_essential(probe, escape)[:, None], factor=None)
    if rough is Cause.EDGE and escape is None:
        return _at_edge(objective, x, start, here.value)
    if objective.epsilon > 1e-10 and probe.resolution > 0.03:
        return verdict(Cause.IMPRECISE)
    found_lower = probe.drop > negligible**2
    if found_lower or distance > negligible or lower is not None or (rough and escape is None):
        distance = max(distance, np.sqrt(2 * probe.drop))
        basis = np.hstack([frame.rising, frame.falling]) if escape is None else factor
        restart = Restart(probe.lowest, basis, probe.margin)
        if (
            lower is not None
            or (found_lower and not sound.all())
            or (found_lower and frame.null.size)
        ):
            restart = Restart(probe.lowest if lower is None else lower)
        saddle = frame.falling.size and np.linalg.norm(here.gradient @ basis) < 0.1
        cause = rough or (Cause.SADDLE if saddle else Cause.SHORT)
        return verdict(cause, distance=distance, restart=restart)
    if escape is not None:
        return verdict(Cause.ESCAPES, blamed=_essential(probe, escape)[:, None])
    if not all(limit.exit.finite for limit in limits):
        return verdict(Cause.ESCAPES)
    if undetermined.size:
        return verdict(Cause.FLAT, blamed=undetermined, curved=curved)
    polish = Restart(x, factor, probe.margin) if distance > 1e-4 * negligible else None
    return verdict(Cause.AT_LIMIT if limits else Cause.MINIMUM, restart=polish)


def runaway(x: Floats, start: Floats, value: float, gradient: Floats) -> Verdict:
    share = np.nan_to_num(np.abs(gradient * (x - start)), nan=np.inf, posinf=np.inf)
    return Verdict(Cause.RUNS_AWAY, x, value, blamed=(share >= 1e-3 * share.max())[:, None] * 1.0)


def _at_edge(objective: Smooth, x: Floats, start: Floats, value: float) -> Verdict:
    """A plainly written likelihood overflows in its derivatives before it does in its value.

    If the value goes on falling towards zero beyond that point, the data are separated.
    """
    journey = x - start
    pairs = [
        objective.values(x + t * journey, x + 2 * t * journey) for t in 4.0 ** np.arange(-1, 6)
    ]
    onward = np.concatenate([[value], *pairs])
    onward = onward[: np.argmin(np.append(np.isfinite(onward), False))]
    if (
        len(onward) < 3
        or (np.diff(onward) > 1e-9).any()
        or not -1e-9 < onward[-1] < min(0.5, 0.9 * value)
    ):
        return Verdict(Cause.EDGE, x, value)
    # Blame the parameters without whose travel the loss would be clearly higher.
    undone = np.array([objective.value(x - move) for move in np.diag(journey)])
    return Verdict(Cause.ESCAPES, x, value, blamed=~(undone < 2 * value + 0.1)[:, None] * 1.0)


def _collapsing(objective: Smooth, x: Floats, start: Floats, sharpness: Floats) -> Floats | None:
    """The coordinates whose travel has shrunk some standard error to below rounding error."""
    rounded = objective.epsilon * np.abs(x) * sharpness
    if np.linalg.norm(rounded) < 0.03 * np.sqrt(objective.count) and sharpness.max() < 1e40:
        return None
    pinned = np.argmax(rounded if sharpness.max() < 1e40 else sharpness)
    length = 1e3 * max(rounded.max(), 1.0)
    move = (np.arange(len(x)) == pinned) * length / sharpness
    ahead, here, behind = (objective.gradient(x + side * move).gradient for side in (1, 0, -1))
    # The growth of log(curvature) that each coordinate's travel accounts for.
    growth = (ahead + behind - 2 * here) / length**2 * (x - start)
    blamed = (growth > 10) & (rounded < 1e-3)
    return blamed[:, None] * 1.0 if blamed.any() else None


def _escape(probe: Probe, doubtful: Floats, rising: Floats, start: Floats) -> Floats | None:
    """A direction among the doubtful ones in which the loss has no minimum.

    The solver has been going that way, so the part of its journey that lies in them is the best
    guess, and the way that Newton's method still points is the next.
    """
    if not doubtful.size or probe.resolution > 1e-3:  # rounding would hide any rise
        return None
    guesses = []
    for journey, threshold in ((probe.x - start, 1e-3), (probe.x - start, 0), (probe.x, 1e-3)):
        directions = _cleaned(doubtful, probe.sharpness, threshold, 0)
        directions /= np.abs(probe.sharpness[:, None] * directions).max(axis=0)
        if np.isfinite(directions).all():
            scaled = probe.sharpness[:, None] * directions
            guesses.append(
                directions @ np.linalg.lstsq(scaled, probe.sharpness * journey, 1e-13)[0]
            )
    guesses += [-30 * rising @ (probe.here.gradient @ rising), *(-guess for guess in guesses)]
    return next((guess for guess in guesses if guess.any() and probe.escapes(guess)), None)


def _essential(probe: Probe, escape: Floats) -> Floats:
    """The escape, less the minor parts that neither are needed for it nor escape by themselves."""
    escape = _cleaned(escape[:, None], probe.sharpness, 1e-4, probe.objective.epsilon)[:, 0]
    size = np.abs(escape * probe.sharpness)
    for minor in np.flatnonzero((size > 0) & (size < 0.2 * size.max()))[:20]:
        part = escape * (np.arange(len(escape)) == minor)
        if probe.escapes(escape - part) and not probe.escapes(part):
            escape = escape - part
    return escape


def _cleaned(directions: Floats, sharpness: Floats, threshold: float, epsilon: float) -> Floats:
    """With the components that are only rounding error set to zero."""
    size = np.abs(directions * sharpness[:, None])
    return np.where(size > max(threshold, 300 * epsilon) * size.max(axis=0), directions, 0.0)
