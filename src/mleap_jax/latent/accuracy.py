"""How far a rule of integration leaves the estimates from the exact integral's, and a finer one.

An error in the loss's slope moves the optimum by Σ times that. Its length in standard errors bounds
the move of every estimate, and of any function of them. Independent blocks are checked by a finer
rule, and linked variables by sampling.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ..common import Floats
from ..constraints import Exit
from ..plan import MOST_WEIGHTS
from .integrals import Laplace
from .integration import Integration
from .marginal import Integrated, Marginal, chained
from .nodes import MOST_PANELS, PANEL_NODES
from .shortfall import Shortfall
from .summand import InseparableError

_LADDER = (
    Integration(1),
    Integration(5),
    Integration(9),
    Integration(21, is_stretched=True),
    Integration(37, is_stretched=True),
    Integration(81, is_stretched=True),
    Integration(0),
)
_MOST_NODES = 10_000  # in a block's product rule
# Standard errors by which the estimates may be off. A finer rule must move them by less than a
# twentieth, since it has an error of its own. Sampling is too noisy to correct less than the next.
_SETTLED, _WORTH_TILTING, TOLERATED = 0.04, 0.25, 0.5
_FAR_OFF = 0.2  # a move on a log scale
_LOG_MOVE = 0.1  # of a scale that is barely determined, whose standard error changes about as much
_SAME_LOSS = 0.05  # where there are no standard errors to measure by
_HELPFUL = 0.6  # of Laplace's error, which is the most that a correction may leave
_TILT_REACH = 10  # standard errors, over which a tilt fades
# Beside a limit, the rules must agree on the slope to this share where the loss has risen so much.
_SAME_SLOPE, _RISE, _DEPTHS = 0.1, 0.1, 64


class Error(NamedTuple):
    """What separates the estimates from those of a better integral."""

    size: float  # in standard errors
    shift: Floats  # of the free coordinates, each in its own standard errors
    in_latent: Floats | float = 0.0  # the same for u, where it has no density


class Check:
    """At one point, where `root` @ `root.T` is the covariance, if there is one."""

    def __init__(
        self,
        objective: Marginal,
        point: Integrated,
        root: Floats | None,
        limits: Sequence[Exit],
        earlier: "Check | None",
    ) -> None:
        self._earlier: Shortfall | None = earlier._sampled_last if earlier else None
        self._objective = objective
        self._point = point
        self._root = root
        self._limits = limits
        self._integrand = point.integral.integrand
        self._now = objective.integral.integration
        self._rule = Integration(self._now.nodes, self._now.is_stretched)
        self._by = cache(point.integral.by)

    def finer(self) -> Integration | None:
        """The rule to go on with, or None if the present one will do."""
        if self._is_gaussian or self._now.tilt:
            return None
        if not self._integrand.is_linked or self._is_corrected:
            found = next(filter(self._is_adequate, self._ladder))
            if found != self._rule:
                return self._with_room(found)
        return self._tilted() if self._is_sampled and not self._limits else None

    def conclusion(self) -> tuple[Integration, Error | None]:
        """The present rule with what is known of it, once no finer one is called for."""
        now = self._now._replace(is_linked=self._integrand.is_linked)
        if self._is_gaussian:
            return now._replace(error=0.0, is_gaussian=True), None
        # Every fit's value gets that, corrected or not, or else two of them could not be compared.
        reference = self._reference(self._rule)
        if now.is_linked and self._rule.nodes == 1:
            reference = self._ladder[:2][-1]
        offset = self._integral(reference or self._rule).value - self._point.integral.value
        now = now._replace(offset=offset if np.isfinite(offset) else 0.0)
        if self._root is None:
            return now, None
        if self._is_sampled:
            size, slopes = self._shortfall.measured(TOLERATED)[:2]
            in_latent = self._shortfall.in_latent(self._objective.program.is_flat)
            error = Error(max(size, np.abs(in_latent).max()), self._shift(slopes), in_latent)
        else:
            slopes = self._slopes(reference or self._rule) - self._slopes(self._rule)
            error = Error(float(np.linalg.norm(slopes)), self._shift(slopes))
        return now._replace(error=error.size), error

    def _integral(self, rule: Integration) -> Laplace:
        return self._point.integral if rule == self._rule else self._by(rule)

    @cached_property
    def _changes(self) -> Floats:
        """Of θ's moving entries, along directions of one standard error."""
        assert self._root is not None
        return self._point.jacobian @ self._root

    def _slopes(self, rule: Integration) -> Floats:
        return chained(self._integral(rule).gradient, self._changes)

    def _log_move(self, slopes: Floats) -> float:
        assert self._root is not None
        return float(np.abs(self._root @ slopes)[self._objective.logarithmic].max(initial=0))

    def _shift(self, slopes: Floats) -> Floats:
        assert self._root is not None
        stderr = np.linalg.norm(self._root, axis=1)
        return -self._root @ slopes / np.where(stderr > 0, stderr, 1)

    @cached_property
    def _is_gaussian(self) -> bool:
        integral = self._point.integral
        return not self._integrand.is_bent(integral.theta, *integral.mode).any()

    @cached_property
    def _ladder(self) -> list[Integration]:
        """The rules that can be used, from the present one up."""
        with suppress(InseparableError):
            blocks, width = self._integrand.partition.grouping.members.shape
            rules = [rule for rule in _LADDER if self._is_affordable(rule, blocks, width)]
            return rules[rules.index(self._rule) :] if blocks else [self._rule]
        return [self._rule]

    def _is_affordable(self, rule: Integration, blocks: int, width: int) -> bool:
        if not rule.nodes and (width > 1 or self._integrand.is_linked):
            return False
        nodes = rule.nodes**width or MOST_PANELS * PANEL_NODES
        return nodes <= _MOST_NODES and nodes * blocks <= MOST_WEIGHTS

    def _reference(self, rule: Integration) -> Integration | None:
        """What a rule is checked by. In one dimension that can be one that suits any skew."""
        finer = self._ladder[self._ladder.index(rule) + 1 :]
        if finer and self._integrand.widest_block == 1:
            finer = [each for each in finer if each.is_stretched or not each.nodes] or finer
        return finer[0] if finer else None

    def _is_adequate(self, rule: Integration) -> bool:
        reference = self._reference(rule)
        if reference is None:
            return True
        if self._root is None:
            return abs(self._integral(reference).value - self._integral(rule).value) < _SAME_LOSS
        slopes = self._slopes(reference) - self._slopes(rule)
        # A correction for linked variables leaves more than that anyway.
        allowed = _WORTH_TILTING / 2 if self._integrand.is_linked and rule.nodes > 1 else _SETTLED
        is_settled = np.linalg.norm(slopes) < allowed and self._log_move(slopes) < _LOG_MOVE
        return bool(is_settled) and self._agree_beside_limits(rule, reference)

    def _with_room(self, rule: Integration) -> Integration:
        """Where a rule moves the estimates far, the integrand is likely to be more skewed."""
        if self._root is None or rule.is_stretched or rule == self._ladder[-1]:
            return rule
        is_far = self._log_move(self._slopes(rule) - self._slopes(self._rule)) > _FAR_OFF
        return self._ladder[self._ladder.index(rule) + int(is_far)]

    def _agree_beside_limits(self, rule: Integration, reference: Integration) -> bool:
        """At a variance of zero every rule is exact. Whether the optimum is there shows nearby."""
        for ray, point in self._beside_limits:
            own, better = (
                chained(point.integral.by(each).gradient, point.jacobian) @ ray
                for each in (rule, reference)
            )
            if not abs(own - better) <= _SAME_SLOPE * abs(own):
                return False
        return True

    @cached_property
    def _beside_limits(self) -> list[tuple[Floats, Integrated]]:
        """For each, its way out and the first point back along it that is measurably worse."""
        objective = self._objective
        x = self._point.x
        level = objective.value(x) + _RISE
        found = []
        for exit in self._limits:
            ray = exit.ray(len(x))
            near, far = 0, _DEPTHS
            while far - near > 1:
                middle = (near + far) // 2
                is_level = objective.value(x - middle * ray) < level
                near, far = (middle, far) if is_level else (near, middle)
            point = objective.integral.at(x - far * ray)
            found += [(ray, point)] if isinstance(point, Integrated) else []
        return found

    @property
    def _is_sampled(self) -> bool:
        """Whether no rule can show the error."""
        if self._root is None or not self._rule.nodes:
            return False
        return self._integrand.is_linked or self._reference(self._rule) is None

    @property
    def _sampled_last(self) -> Shortfall | None:
        return self._shortfall if "_shortfall" in vars(self) else self._earlier

    @cached_property
    def _shortfall(self) -> Shortfall:
        integral = self._point.integral
        own = integral.gradient + self._now.added(integral.theta)[1]
        laplace = self._integral(Integration()).gradient
        return Shortfall(integral, own, laplace, self._changes, self._earlier)

    @cached_property
    def _is_corrected(self) -> bool:
        """Whether linked variables gain by quadrature in each. In a series that may be little."""
        if self._rule.nodes != 1 or self._root is None or self._now.tilt:
            return self._rule.nodes != 1
        finer = self._reference(self._rule) if self._limits else None
        if finer and not self._agree_beside_limits(self._rule, finer):
            return True
        size, slopes, noise = self._shortfall.measured(_WORTH_TILTING)
        finer = self._reference(self._rule) if size > _SETTLED else None
        if finer is None:
            return False
        left = slopes + self._slopes(self._rule) - self._slopes(finer)
        return bool(np.linalg.norm(left) < _HELPFUL * size + noise)

    def _tilted(self) -> Integration | None:
        measured = self._shortfall.measured
        if any(measured(threshold).size < _WORTH_TILTING for threshold in (_WORTH_TILTING, None)):
            return None
        tilt = np.where(self._changes.any(axis=1), self._shortfall.gradient, 0)
        centre = self._point.integral.theta.flat
        how = {"tilt": tuple(tilt.tolist()), "centre": tuple(centre.tolist())}
        return self._rule._replace(**how, limit=_TILT_REACH * measured(None).size)  # type: ignore[arg-type]
