"""Hamiltonian Monte Carlo on many chains in step, which share one call for their gradients.

A trajectory bounces off a linear inequality (Neal, 2011, section 5.5.1), and is lost at any other
edge of the support.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...common import Floats, Mask
from ...linalg.dense import eigh
from ...progress import Progress
from .potential import Energy, Polytope, Potential

_QUARTER_TURN = 2.0  # after its jitter, a trajectory so long gives a fresh draw from a Normal
_JITTER = 0.4, 1.2  # each chain's step, as a multiple of the common one
_LONGEST_STEP, _MOST_STEPS = 1.0, 128  # a Normal is unstable beyond 2; the second bounds the time
_ACCEPTED, _MOST_LOST = 0.8, 0.3  # the shares of trajectories that are aimed at
_DIVERGENT = 1000.0  # a rise in the energy
# Iterations in each window of the warm-up. It ends after the fourth or a later one, once that has
# changed no scale by more than this factor.
_WINDOWS, _FEWEST_WINDOWS, _SETTLED = (15, 20, 30, 50, 60, 60, 80, 80, 100, 100), 4, 1.5
_LAST_TUNING = 20  # iterations, with the final metric
_GAIN, _GAIN_DELAY = 1.5, 4  # so that a step which is never accepted shrinks 50-fold in four tries
_ITERATIONS_A_DRAW = 4  # that the warm-up counts as one independent draw
_MOST_BOUNCES = 1000  # in one step, or on a start's way inside
_TRIES, _DRAWN_IN = 100, 0.7  # for a start, each nearer to the mode by this factor
_OUTLYING = 50  # a rise in the potential, beyond twice what a Normal's draws have


class Metric(NamedTuple):
    """w is `mean` plus a dense `root` times the first few of v, and `scales` times the rest."""

    mean: Floats
    root: Floats
    scales: Floats

    def coloured(self, v: Floats) -> Floats:
        count = len(self.root)
        return np.hstack([v[:, :count] @ self.root.T, v[:, count:] * self.scales])

    def pulled(self, slopes: Floats) -> Floats:
        count = len(self.root)
        return np.hstack([slopes[:, :count] @ self.root, slopes[:, count:] * self.scales])

    def whitened(self, w: Floats) -> Floats:
        count = len(self.root)
        moves = w - self.mean
        return np.hstack(
            [np.linalg.solve(self.root, moves[:, :count].T).T, moves[:, count:] / self.scales]
        )

    @property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.root)[1] + np.log(self.scales).sum())

    def fitted(self, w: Floats) -> tuple["Metric", float]:
        """To some draws, and the most by which that changes a scale. Few draws change little."""
        count = len(self.root)
        v = self.whitened(w)
        v -= v.mean(axis=0)
        independent = len(v) / _ITERATIONS_A_DRAW
        variances = (v**2).mean(axis=0) + 1 / independent
        own = v[:, :count]
        trust = independent / (independent + count)
        covariance = trust * own.T @ own / len(v)
        np.fill_diagonal(covariance, variances[:count])
        spread, axes = eigh(covariance)
        scales = np.sqrt(variances[count:])
        metric = Metric(w.mean(axis=0), self.root @ (axes * np.sqrt(spread)), self.scales * scales)
        return metric, float(np.exp(np.abs(np.log(variances)).max() / 2))


class _Transition(NamedTuple):
    chance: Floats  # of being accepted
    is_divergent: Mask
    is_lost: Mask  # beyond an edge


@dataclass(eq=False)
class Hamiltonian:
    potential: Potential
    rng: np.random.Generator
    w: Floats
    here: Energy
    metric: Metric
    step: float = 0.5
    duration: float = _QUARTER_TURN
    gradients: int = 0  # the calls so far

    @classmethod
    def around_the_mode(
        cls, potential: Potential, count: int, rng: np.random.Generator
    ) -> "Hamiltonian":
        size = potential.size
        w = np.zeros((count, size))
        centre = potential.values(w[:1])
        is_bad = np.ones(count, bool)
        for attempt in range(_TRIES):
            fresh = _DRAWN_IN**attempt * rng.standard_normal((is_bad.sum(), size))
            w[is_bad] = _reflected_in(potential.polytope, fresh)
            here = potential.slopes(w)
            is_bad = ~(here.value < centre + size + _OUTLYING)
            if not is_bad.any():
                break
        else:
            raise ValueError(
                "The posterior has no density anywhere around its mode, so it cannot be drawn. "
                "Write a pair of inequalities that meet as one `ml.equal`."
            )
        dense = potential.axes.shape[1]
        metric = Metric(np.zeros(size), np.eye(dense), np.ones(size - dense))
        return cls(potential, rng, w, here, metric)

    def warm_up(self, bar: Progress) -> None:
        bar.restart(sum(_WINDOWS[:_FEWEST_WINDOWS]) + _LAST_TUNING)
        for number, length in enumerate(_WINDOWS, 1):
            self.metric, change = self.metric.fitted(self._tuned(length, bar))
            if number >= _FEWEST_WINDOWS and change < _SETTLED:
                break
        self._tuned(_LAST_TUNING, bar)

    def _tuned(self, length: int, bar: Progress) -> Floats:
        """The later draws of so many, during which the steps adapt by Robbins and Monro's rule."""
        draws = []
        for k in range(length):
            chance, _, is_lost = self._advance()
            gain = _GAIN / np.sqrt(1 + k / _GAIN_DELAY)
            accepted = chance[~is_lost].mean() if not is_lost.all() else 0
            self.step = min(self.step * np.exp(gain * (accepted - _ACCEPTED)), _LONGEST_STEP)
            self.duration *= np.exp(gain * (_MOST_LOST - is_lost.mean()))
            self.duration = min(self.duration, _QUARTER_TURN)
            draws.append(self.w)
            bar.advance(1)
        return np.vstack(draws[length // 4 :])

    def draws(self, length: int, thinning: int, bar: Progress) -> tuple[Floats, float]:
        """By iteration and chain, with the share of trajectories that diverged."""
        bar.restart(length * thinning)
        draws = np.empty((length, *self.w.shape))
        divergent = 0.0
        for k in range(length * thinning):
            divergent += self._advance().is_divergent.mean()
            draws[k // thinning] = self.w
            bar.advance(1)
        return draws, divergent / (length * thinning)

    def _advance(self) -> _Transition:
        count = len(self.w)
        metric = self.metric
        steps = int(np.clip(np.ceil(self.duration / self.step), 1, _MOST_STEPS))
        step = min(self.step, self.duration) * self.rng.uniform(*_JITTER, count)
        w: Floats = self.w
        momentum: Floats = self.rng.standard_normal(w.shape)
        energy = self.here.value + np.vecdot(momentum, momentum) / 2
        momentum -= step[:, None] / 2 * metric.pulled(self.here.gradient)
        is_divergent, is_lost = np.zeros((2, count), bool)
        for _ in range(steps):
            is_going = ~(is_divergent | is_lost)
            w, momentum = self._drifted(w, momentum, step * is_going)
            there = self.potential.slopes(w)
            kick = step[:, None] / 2 * metric.pulled(there.gradient)
            momentum -= kick
            rise = there.value + np.vecdot(momentum, momentum) / 2 - energy
            momentum -= kick
            is_lost |= is_going & (there.value == np.inf)
            is_divergent |= ~is_lost & ~(rise < _DIVERGENT)
            momentum[is_divergent] = 0
        self.gradients += steps
        chance = np.where(is_divergent | is_lost, 0, np.exp(-rise.clip(0)))
        is_taken = self.rng.random(count) < chance
        self.w = np.where(is_taken[:, None], w, self.w)
        value = np.where(is_taken, there.value, self.here.value)
        self.here = Energy(value, np.where(is_taken[:, None], there.gradient, self.here.gradient))
        return _Transition(chance, is_divergent, is_lost)

    def _drifted(self, w: Floats, momentum: Floats, time: Floats) -> tuple[Floats, Floats]:
        """In a straight line but for bounces. A chain that has too many ends nowhere."""
        polytope = self.potential.polytope
        if not len(polytope.limits):
            return w + time[:, None] * self.metric.coloured(momentum), momentum
        normals = self.metric.pulled(polytope.normals)
        for _ in range(_MOST_BOUNCES):
            speeds = momentum @ normals.T
            slack = (polytope.limits - w @ polytope.normals.T).clip(0)
            waits = np.where(speeds > 0, slack / speeds, np.inf)
            wait = np.minimum(waits.min(axis=1), time)
            w = w + wait[:, None] * self.metric.coloured(momentum)
            time = time - wait
            if not time.any():
                return w, momentum
            normal = normals[waits.argmin(axis=1)]
            push = 2 * (time > 0) * np.vecdot(momentum, normal) / np.vecdot(normal, normal)
            momentum = momentum - push[:, None] * normal
        return np.where(time[:, None] > 0, np.nan, w), momentum


def _reflected_in(polytope: Polytope, w: Floats) -> Floats:
    """Mirrored in the plane that it is furthest behind, until there is none: Motzkin's method."""
    lengths = np.linalg.norm(polytope.normals, axis=1)
    for _ in range(_MOST_BOUNCES * bool(len(lengths))):
        depths = ((w @ polytope.normals.T - polytope.limits) / lengths).clip(0)
        if not depths.any():
            break
        plane = depths.argmax(axis=1)
        w = w - 2 * (depths.max(axis=1) / lengths[plane])[:, None] * polytope.normals[plane]
    return w
