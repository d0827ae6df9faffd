"""What a rule's slope lacks of the exact integral's, from as many draws as a decision needs."""

from typing import NamedTuple

import numpy as np

from ..common import Floats, Mask
from .integrals import Laplace
from .marginal import chained
from .sampling import PAIRS, Chains

_DRAWS = 2, 8, 32, 128  # of each chain, in turn. Those before a stage are its warm-up
_CLEAR = 3  # times its own standard error, by which an estimate must clear a threshold
_CHANCE = 2  # times the noise of the stage before, by which a new estimate may differ from it
_PRECISE = 0.15  # standard errors of the estimates, within which more draws would change nothing


class Measurement(NamedTuple):
    """In standard errors of the estimates."""

    size: float  # less what noise adds to a length
    slopes: Floats
    noise: float


class Shortfall:
    """Gradients are in θ's moving entries, whose `changes` over one standard error are columns."""

    def __init__(
        self,
        integral: Laplace,
        own: Floats,
        laplace: Floats,
        changes: Floats,
        earlier: "Shortfall | None",
    ) -> None:
        """The chains go on from those of an `earlier` point, if there is one."""
        self._chains: Chains = Chains(integral, earlier._chains if earlier else None)
        self._own = own
        self._changes = changes
        self._stages = iter(_DRAWS)
        # What to expect if the chains have yet to move. At the mode Laplace's slope is right.
        self.gradient = 0 * own if earlier else laplace - own
        self._latest = Measurement(0.0, np.empty(0), 0.0)
        self._draw(next(self._stages))

    def _draw(self, draws: int) -> None:
        estimates = self._chains.estimates(draws)
        gradients = np.array([each.gradient for each in estimates]) - self._own
        moved = np.linalg.norm(chained(gradients.mean(axis=0) - self.gradient, self._changes))
        self._drift = max(moved - _CHANCE * self._latest.noise, 0)
        self._means = np.array([each.mean for each in estimates])
        self.gradient = gradients.mean(axis=0)
        by_pair = chained(gradients, self._changes)
        slopes = by_pair.mean(axis=0)
        variances = np.linalg.svd(by_pair - slopes, compute_uv=False) ** 2 / (PAIRS * (PAIRS - 1))
        size = np.sqrt(max(slopes @ slopes - variances.sum(), 0))
        self._latest = Measurement(float(size), slopes, float(np.sqrt(np.linalg.norm(variances))))

    def measured(self, threshold: float | None) -> Measurement:
        """Until its size is clearly on one side of a `threshold`, or else until it is precise."""
        while not self._is_settled(threshold) and (draws := next(self._stages, None)):
            self._draw(draws)
        return self._latest

    def _is_settled(self, threshold: float | None) -> bool:
        """Chains that are still leaving the mode agree with each other, but drift."""
        size, _, noise = self._latest
        gap = 0.0 if threshold is None else abs(size - threshold)
        return bool(gap > _CLEAR * noise + self._drift or noise + self._drift / _CLEAR < _PRECISE)

    def in_latent(self, wanted: Mask) -> Floats:
        """How far the mean of these entries surely is from their mode, in standard deviations."""
        variances = self._chains.inverse[: len(wanted)]
        wanted = wanted & (variances > 0)
        shifts = wanted * self._means / np.sqrt(np.where(wanted, variances, 1))
        mean = shifts.mean(axis=0)
        noise = shifts.std(axis=0, ddof=1) / np.sqrt(PAIRS)
        return np.sign(mean) * np.maximum(np.abs(mean) - _CLEAR * noise, 0)
