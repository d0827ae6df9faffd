"""The slope of the exact integral, estimated from draws of u. It shows what a rule leaves out.

That slope is the mean of f's over the draws, by Fisher's identity. Stein's identity then adds terms
of mean zero, which cancel all the noise in a Gaussian model and most of it in a like one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from .integrals import Laplace
from .summand import Slopes

PAIRS = 4  # of chains with opposite momenta. Each pair gives one independent estimate
_FIRST_STEPS, _MOST_STEPS = 2, 64  # in a trajectory
_ACCEPTED = 0.6  # the mean probability below which steps are shortened
_SHORTENING = 1.5


class _State(NamedTuple):
    """Of each chain. u is the mode plus `move`, which is `white` coloured by the factor."""

    white: Floats
    move: Floats
    value: Floats
    in_theta: Floats
    in_u: Floats
    force: Floats  # that in white coordinates, beyond the standard Normal's


@dataclass(eq=False)
class Sampled(Laplace):
    """Its gradient is the exact integral's, as estimated from some means over draws."""

    slopes: Slopes | None = None
    moments: Floats | None = None  # of H⁻¹∇f times the move, on the pattern
    mean: Floats | None = None  # of the move

    @cached_property
    def with_the_mode_held(self) -> Slopes:
        assert self.slopes is not None and self.moments is not None
        trace = self.integrand.pull(self.theta, self.mode.u, self.moments, 0.0)
        return Slopes(self.slopes.theta + trace.theta, self.slopes.u + trace.u)


class Chains:
    """Hamiltonian Monte Carlo, split so that Laplace's Normal part is followed exactly.

    That is Shahbaba, Lan, Johnson and Neal's (2014). A quarter turn then gives a fresh draw.
    """

    def __init__(self, laplace: Laplace, earlier: "Chains | None", seed: int = 0) -> None:
        self._laplace = laplace
        self._factor = laplace.mode.factor
        size = laplace.integrand.size
        self.inverse = self._factor.inverse()[: laplace.integrand.pattern.length]
        self._rng: np.random.Generator = earlier._rng if earlier else np.random.default_rng(seed)
        self._steps: int = earlier._steps if earlier else _FIRST_STEPS
        self._state: _State = self._at(np.zeros((2 * PAIRS, size)))
        if earlier:
            resumed = self._at(earlier._state.white)
            self._state = _chosen(np.isfinite(resumed.force.sum(axis=1)), resumed, self._state)
        # On the way to their typical distance, all entries err in the energy with the same sign.
        while self._advance(np.sqrt(size)) < _ACCEPTED and self._steps < _MOST_STEPS:
            continue

    def estimates(self, draws: int) -> list[Sampled]:
        """One from each pair of chains, after so many more draws."""
        laplace = self._laplace
        pattern = laplace.integrand.pattern
        sums = [np.zeros(())] * 4
        for _ in range(draws):
            self._advance()
            state = self._state
            pulled = self._factor.coloured(state.force) + state.move
            moments = np.array([pattern.outer(*each) for each in zip(pulled, state.move)])
            found = state.in_theta, state.in_u, moments, state.move
            sums = [total + each[:PAIRS] + each[PAIRS:] for total, each in zip(sums, found)]
        given = laplace.integrand, laplace.theta, laplace.mode, None
        return [
            Sampled(*given, Slopes(in_theta, in_u), self.inverse - np.append(moments, 0), mean)
            for in_theta, in_u, moments, mean in zip(*(total / (2 * draws) for total in sums))
        ]

    def draw(self, trajectories: int) -> Floats:
        """One chain's u, after so many more."""
        for _ in range(trajectories):
            self._advance()
        return self._laplace.mode.u + self._state.move[0]

    def _at(self, white: Floats) -> _State:
        laplace = self._laplace
        move = self._factor.coloured(white)
        value, (in_theta, in_u) = laplace.integrand.descents(laplace.theta, laplace.mode.u + move)
        return _State(white, move, value, in_theta, in_u, self._factor.whitened(in_u) - white)

    def _advance(self, leniency: float = 1.0) -> float:
        """One trajectory of each chain, and their mean probability of being accepted."""
        old = new = self._state
        first = self._factor.within(self._rng.standard_normal((PAIRS, old.white.shape[1])))
        momentum = first = np.vstack([first, -first])
        angle = np.pi / 2 / self._steps
        for _ in range(self._steps):
            momentum = momentum - angle / 2 * new.force
            white = np.cos(angle) * new.white + np.sin(angle) * momentum
            momentum = np.cos(angle) * momentum - np.sin(angle) * new.white
            new = self._at(white)
            momentum -= angle / 2 * new.force
        rise = new.value - old.value + (np.vecdot(momentum, momentum) - np.vecdot(first, first)) / 2
        chance = np.where(np.isfinite(rise), np.exp(-np.maximum(rise, 0) / leniency), 0)
        self._state = _chosen(np.tile(self._rng.random(PAIRS), 2) < chance, new, old)
        if chance.mean() < _ACCEPTED:
            self._steps = min(int(np.ceil(_SHORTENING * self._steps)), _MOST_STEPS)
        return float(chance.mean())


def _chosen(is_new: Mask, new: _State, old: _State) -> _State:
    return _State(*(np.where(is_new, mine.T, theirs.T).T for mine, theirs in zip(new, old)))
