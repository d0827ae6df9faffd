"""Preconditioned L-BFGS with backtracking. With an L1 prior it stays within an orthant (OWL-QN)."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..objective import rounding, scaling
from ..objective.active_set import least_subgradient
from ..objective.core import Objective
from ..objective.queries import HostEvaluation
from ..progress import Progress
from . import loop

DEFAULT_STEPS = 20_000
_MEMORY = 20  # pairs; the top of the range that Nocedal and Wright advise
_PROOF_STEPS = 30  # in search of a lower point; one is usually enough
_FIRST_STAGE = 30  # steps before the units are first measured again
_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant
_CLEARLY_CONVEX = 1e-3  # the curvature along a move, beside its slope, for the pair to be kept
_LENGTHENING, _SHORTENING = 3, 4  # of a step that met no curvature, and of one that failed
_SHORTEST = 1e-30  # of the quasi-Newton step
# A rise that the slopes cannot explain is rounding, up to a size that changes no inference. So many
# times that rise is then left to the gradients, and this share of it is the least gain to seek.
_NOISIEST, _NOISE_MARGIN, _NOISE_GAIN = 1e-3, 4, 1e-4


class Settings(NamedTuple):
    """What stays the same throughout a run."""

    metric: Floats  # the first guess at H⁻¹: its diagonal, or the whole matrix
    reach: Floats  # the longest step in each coordinate
    epsilon: float
    enough: float  # stop so many standard errors from the minimum, or else at rounding level
    noisiest: float = _NOISIEST


class Pair(NamedTuple):
    move: Floats
    turn: Floats  # the change in the gradient over it
    curvature: float  # their product


class State(NamedTuple):
    x: Floats
    here: HostEvaluation
    candidate: Floats
    pairs: tuple[Pair, ...] = ()  # newest first
    fraction: float = 1.0  # of the quasi-Newton step
    done: np.bool_ = np.False_
    decrement: float = np.inf  # the square of the distance left, in standard errors
    noise: float = 0.0  # in the loss, as failed steps have shown it

    @property
    def loss(self) -> float:
        return self.here.value


def tell(settings: Settings, state: State, new: HostEvaluation) -> State:
    """Accept or reject the candidate, given the loss there, and propose the next."""
    x, here, _, pairs, fraction, *_, noise = state
    move = state.candidate - x
    turn = new.gradient - here.gradient
    promised = float(least_subgradient(x, here) @ move)
    margin = rounding.margin(here.magnitude, settings.epsilon) + noise
    change = loop.loss_change(here, new, x, state.candidate, margin)
    explained = rounding.SAFETY * (abs(promised) + abs(move @ new.gradient)) + noise
    if np.isinf(here.value):
        x = state.candidate
        here = new
    elif loop.all_finite(new) and change <= _SUFFICIENT_DECREASE * min(promised, 0):
        x = state.candidate
        here = new
        if here.l1 is not None:
            turn = np.where((x == 0) & (move == 0), 0, turn)
        curvature = float(move @ turn)
        if curvature > _CLEARLY_CONVEX * abs(promised):
            pairs = (Pair(move, turn, curvature), *pairs[: _MEMORY - 1])
            fraction = 1.0
        else:
            fraction *= _LENGTHENING
    elif explained < change < settings.noisiest:
        noise = _NOISE_MARGIN * float(change)
        fraction = 1.0
    else:
        fraction /= _SHORTENING
    return proposing(settings, State(x, here, x, pairs, fraction, noise=noise))


def proposing(settings: Settings, state: State) -> State:
    """With the next candidate."""
    x, here, _, pairs, fraction, *_ = state
    slope = least_subgradient(x, here)
    direction = -_inverse_hessian_times(slope, pairs, settings.metric)
    if here.l1 is not None:
        direction = np.where((x == 0) & (here.l1 > 0) & (direction * slope >= 0), 0, direction)
    candidate = x + direction * np.min(settings.reach / np.abs(direction), initial=fraction)
    if here.l1 is not None:
        candidate = np.where((here.l1 > 0) & (candidate * x < 0), 0, candidate)

    least = rounding.least_gain(here.magnitude, settings.epsilon)
    target = max(settings.enough**2, least, _NOISE_GAIN * state.noise)
    stuck = (candidate == x).all() or fraction < _SHORTEST or not np.isfinite(candidate).all()
    decrement = float(-slope @ direction)
    done = decrement <= target or stuck or here.value < rounding.RUNAWAY
    return State(x, here, candidate, pairs, fraction, np.bool_(done), decrement, state.noise)


def _inverse_hessian_times(slope: Floats, pairs: tuple[Pair, ...], metric: Floats) -> Floats:
    """The two-loop recursion: Nocedal and Wright, Numerical Optimization, algorithm 7.4."""
    vector = slope.copy()
    shares = []
    for move, turn, curvature in pairs:
        shares.append(move @ vector / curvature)
        vector -= shares[-1] * turn
    if metric.ndim == 2:
        vector = metric @ vector
    else:
        vector *= metric * (pairs[0].curvature / (pairs[0].turn ** 2 @ metric) if pairs else 1)
    for (move, turn, curvature), share in zip(pairs[::-1], shares[::-1]):
        vector += (share - turn @ vector / curvature) * move
    return vector


def settings_for(objective: Objective, metric: Floats, enough: float) -> Settings:
    return Settings(metric, loop.reach(objective.logarithmic), objective.epsilon, enough)


def descend(
    objective: Objective,
    x: Floats,
    metric: Floats,
    steps: int,
    progress: Progress,
    enough: float = 0.0,
) -> tuple[State, loop.Run]:
    """One stage, with this first guess at the inverse Hessian."""
    settings = settings_for(objective, metric, enough)
    state = State(x, loop.unevaluated(len(x), l1=objective.l1_mask is not None), x)
    advance = loop.one_at_a_time(objective.gradient, partial(tell, settings))
    return loop.run(advance, state, steps, progress)


def can_go_lower(objective: Objective, run: loop.Run, distance: float) -> bool:
    """Whether `run` is shown, with no Hessian, to end over `distance` standard errors from optimal.

    Any point whose loss is lower by `gain` shows it. The first step is the one that finds such a
    point straight downhill on a parabola, if there is any.
    """
    here = objective.gradient(run.x)
    gain = distance**2 / 2 + rounding.margin(here.magnitude, objective.epsilon)
    if run.history.min() < here.value - gain:
        return True
    slope = least_subgradient(run.x, here)
    metric = np.full(len(slope), 2 * gain / (slope @ slope))
    settings = settings_for(objective, metric, enough=0.0)
    state = proposing(settings, State(run.x, here, run.x))
    for _ in range(_PROOF_STEPS):
        if state.done or state.loss < here.value - gain:
            break
        state = tell(settings, state, objective.gradient(state.candidate))
    return bool(state.loss < here.value - gain)


def solve(
    objective: Objective, x: Floats, steps: int, progress: Progress, enough: float = 0.0
) -> loop.Run:
    """Stages that are each scaled by the Hessian's diagonal where they begin."""

    def stage(x: Floats, steps: int) -> loop.Run:
        return descend(objective, x, scaling.units(objective, x) ** 2, steps, progress, enough)[1]

    return loop.in_stages(stage, x, steps, _FIRST_STAGE)
