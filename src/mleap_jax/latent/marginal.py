"""The marginal loss, as an objective like any other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices
from ..datasets import Dataset
from ..objective import differences, queries
from ..objective.core import Objective
from ..objective.generic import generic
from ..objective.queries import Evaluation, HostEvaluation
from ..objective.terms import DataTerm, Term
from ..plan import QUADRATURE_LIMIT, Engine
from .charts import Chart
from .integrals import Laplace
from .integrand import Integrand
from .integration import Integration
from .modes import Failure, Mode, Trouble, find_mode
from .program import LatentProgram
from .subspace import restrict
from .variables import Theta

# Newton's steps for a mode: from the user's start, and from one that was found nearby. A trial
# point that needs more is far from any that the outer solver would accept.
_FIRST_STEPS, _LATER_STEPS = 1000, 100
# Standard deviations by which a mode's tangent may miss it. That cancels in a central difference.
_PREDICTED = 1e-7
_UNDONE, _NIL = 1e-8, 1e-15  # curvatures as the mode moves, beside that with it held
_FAR = 10  # times a coefficient
_NEARBY = 1e-2  # a move in the free coordinates that shows what depends on them, and is linear


class Integrated(NamedTuple):
    x: Floats
    jacobian: Floats  # of θ's moving entries
    integral: Laplace


class _Tangents(NamedTuple):
    mode: Mode
    along: Floats
    moves: Floats
    curvature: Floats

    def are_of(self, mode: Mode, directions: Floats) -> bool:
        return self.mode is mode and np.array_equal(self.along, directions)


@dataclass(eq=False)
class MarginalTerm:
    """The rows that read u and its density, with u integrated out; NaN where u has no mode."""

    program: LatentProgram
    joint: Objective
    integration: Integration
    is_refined: bool  # a fit is to check that rule, and replace it if need be
    counts: Floats | None = None  # of each block, in a resample
    failure: Failure | None = field(default=None, init=False)  # the latest that u was to blame for
    # The lowest, and the latest.
    _known: dict[str, Integrated] = field(default_factory=dict, init=False)
    _tangents: _Tangents | None = field(default=None, init=False)  # the latest

    @cached_property
    def integrand(self) -> Integrand:
        program = self.program
        integrand = Integrand(program, self.inside, self.joint.team)
        x = program.layout.unconstrain(self._anchor)
        nearby = x + _NEARBY * generic(len(x))
        restrict(integrand, self.theta_at(x)[0], lambda: self.theta_at(nearby)[0], self._first)
        if (program.nodes or 1) > 1 and integrand.is_linked:
            raise ValueError(
                f"`nodes` above 1 needs independent blocks of at most {QUADRATURE_LIMIT} latent "
                f"numbers, but here {integrand.widest_block:,} depend on each other, as they do "
                "with crossed or nested effects, in a series and under REML. Leave out `nodes`, "
                "and Laplace's approximation is checked and corrected."
            )
        return integrand

    def use(self, integration: Integration) -> None:
        """Another rule, from now on."""
        self.integration = integration
        for name, point in self._known.items():
            self._known[name] = point._replace(integral=point.integral.by(integration))

    @property
    def inside(self) -> list[DataTerm]:
        return list(compress(self.joint.data, self.program.inside))

    def at(self, x: Floats) -> Integrated | Failure:
        """From the nearest mode that is known."""
        nearest = min(self._known.values(), key=lambda p: np.abs(p.x - x).sum(), default=None)
        if nearest is not None and np.array_equal(nearest.x, x):
            return nearest
        if nearest is None:
            point = self._from(x, self._first, _FIRST_STEPS)
        else:
            point = self._from(x, self._guess(nearest, x), _LATER_STEPS)
        if isinstance(point, Integrated):
            self._known["latest"] = point
            if not self._known.get("lowest", point).integral.value < point.integral.value:
                self._known["lowest"] = point
        return point

    def _guess(self, known: Integrated, x: Floats) -> Floats:
        """The known mode, along its tangent if that is at hand and near, or spares an overflow."""
        kept = self._tangents
        is_near = np.abs(x - known.x).max() < _NEARBY
        if kept and is_near and kept.are_of(known.integral.mode, np.eye(len(x))):
            return kept.mode.u + (x - known.x) @ kept.moves
        move = (x - known.x) * ~self.program.layout.logarithmic
        if not (np.abs(move) > _FAR * (1 + np.minimum(np.abs(x), np.abs(known.x)))).any():
            return known.integral.mode.u
        return known.integral.mode.u + self.tangents(known, move[:, None])[0][0]

    @property
    def _anchor(self) -> Floats:
        return np.asarray(self.joint.context.anchor)

    @property
    def _first(self) -> Floats:
        return self.program.equalities.nearest(self._anchor[self.program.layout.latent])

    def theta_at(self, x: Floats) -> tuple[Theta, Floats]:
        """With the Jacobian of its moving entries."""
        kernels = self.program.kernels
        variables = self.program.variables
        moving, jacobian = kernels.run(Engine.HOST, variables.constrained, (), self._anchor, x)
        return variables.theta(moving, self._anchor), jacobian

    def _from(
        self, x: Floats, start: Floats, steps: int, enough: float = 0.0
    ) -> Integrated | Failure:
        theta, jacobian = self.theta_at(x)
        mode = find_mode(self.integrand, theta, start, steps, enough)
        if isinstance(mode, Failure):
            self.failure = self.failure if mode.trouble is Trouble.NOT_FINITE else mode
            return mode
        laplace = Laplace(self.integrand, theta, mode, self.counts)
        return Integrated(np.array(x), jacobian, laplace.by(self.integration))

    def values(self, points: Sequence[Floats], index: Indices | None = None) -> list[float]:
        return [self._value(self.at(x)) for x in points]

    def _value(self, point: Integrated | Failure) -> float:
        if isinstance(point, Failure):
            return np.nan
        return point.integral.value + self.integration.added(point.integral.theta)[0]

    def _evaluation(self, point: Integrated | Failure, size: int) -> HostEvaluation:
        value = np.float64(self._value(point))
        if isinstance(point, Failure):
            return Evaluation(value, value, np.full(size, np.nan), np.zeros((size, 0)))
        added = self.integration.added(point.integral.theta)[1]
        gradient = chained(point.integral.gradient + added, point.jacobian)
        return Evaluation(
            value, np.float64(point.integral.magnitude), gradient, np.zeros((size, 0))
        )

    def gradient(self, x: Floats) -> HostEvaluation:
        return self._evaluation(self.at(x), len(x))

    def tangents(self, point: Integrated, directions: Floats) -> tuple[Floats, Floats]:
        """How the mode moves along each of some `directions`, and f's curvature in θ as it does."""
        theta = point.integral.theta
        mode = point.integral.mode
        if (kept := self._tangents) and kept.are_of(mode, directions):
            return kept.moves, kept.curvature.copy()
        changes = point.jacobian @ directions
        still = np.zeros(len(mode.u))
        direct: Floats = np.empty(changes.T.shape)
        pushes = np.empty((directions.shape[1], len(still)))
        for k, change in enumerate(changes.T):
            direct[k], pushes[k] = self.integrand.hvp(theta, mode.u, change, still)
        moves = -np.reshape([mode.factor.solve(push) for push in pushes], pushes.shape)
        direct = chained(direct, changes)
        curvature = direct + moves @ pushes.T
        # The mode may undo a move in θ, as an intrinsic field does an intercept's. What is left is
        # then rounding error, and nil once the two have cancelled within each term.
        for k in np.flatnonzero(
            np.abs(curvature.diagonal()) < _UNDONE * direct.diagonal()
        ).tolist():
            in_theta, in_u = self.integrand.hvp(theta, mode.u, changes[:, k], moves[k])
            if abs(chained(in_theta, changes[:, [k]]) + in_u @ moves[k]) < _NIL * direct[k, k]:
                curvature[k] = curvature[:, k] = 0
        self._tangents = _Tangents(mode, directions, moves, curvature.copy())
        return moves, curvature

    def _curving(self, point: Integrated, chart: Chart, steps: Floats) -> tuple[Floats, Floats]:
        """The same along some `steps`, with the curvature that constraints and the chart add."""
        directions = chart.axes @ steps
        moves, curvature = self.tangents(point, directions)
        program = self.program
        slopes = np.where(point.jacobian.any(axis=1), point.integral.slopes_of_f, 0)
        given = self._anchor, point.x, slopes
        turning = program.kernels.run(Engine.HOST, program.variables.turning, (), *given)
        curvature += directions.T @ turning @ directions
        return moves, curvature + steps.T @ chart.turning(slopes @ point.jacobian) @ steps

    def profiled(self, chart: Chart) -> HostEvaluation:
        """With the Hessian of f at its mode, which lacks only that of the volume around it."""
        size = len(chart.origin)
        point = self.at(chart.origin)
        here = chart.pulled(self._evaluation(point, size))
        if isinstance(point, Failure):
            return here._replace(hessian=np.full((size, size), np.nan))
        hessian = self._curving(point, chart, np.eye(size))[1]
        return here._replace(hessian=(hessian + hessian.T) / 2)

    def products(self, x: Floats, directions: Floats) -> HostEvaluation:
        return self._differences(Chart(x), directions, differences.extrapolated)

    def hessian(self, x: Floats) -> HostEvaluation:
        return self.charted(Chart(x), np.eye(len(x)))

    def charted(self, chart: Chart, basis: Floats) -> HostEvaluation:
        """At half the cost of `products`, by which the verdict measures what is in doubt."""
        here = self._differences(chart, basis, differences.central, _PREDICTED)
        is_seen = here.hessian.any(axis=0)
        hessian = basis.T @ here.hessian * np.outer(is_seen, is_seen)
        return here._replace(hessian=(hessian + hessian.T) / 2)

    def _differences(
        self,
        chart: Chart,
        steps: Floats,
        rule: Callable[[differences.Line, float], Floats],
        enough: float = 0.0,
    ) -> HostEvaluation:
        """Of the exact gradient."""
        x = chart.origin
        point = self.at(x)
        here = chart.pulled(self._evaluation(point, len(x)))
        columns = np.zeros(steps.shape)
        if isinstance(point, Failure):
            return here._replace(hessian=columns * np.nan)

        def gradient(step: Floats, move: Floats, length: float) -> Floats:
            u = point.integral.mode.u + length * move
            there = self._from(chart.point(length * step), u, _LATER_STEPS, enough)
            return self._evaluation(there, len(x)).gradient @ chart.frame(length * step)

        cancellation = point.integral.mode.factor.cancellation.max()
        used = np.flatnonzero(steps.any(axis=0))
        moves, rough = self._curving(point, chart, steps[:, used])
        for k, move, curvature in zip(used, moves, rough.diagonal()):
            if curvature or not move.any():
                length = differences.step(x, chart.axes @ steps[:, k], curvature, cancellation)
                columns[:, k] = rule(partial(gradient, steps[:, k], move), length)
        return here._replace(hessian=columns)

    def submatrix(self, x: Floats, index: Indices) -> Floats:
        directions = (np.arange(len(x))[:, None] == index) * 1.0
        return directions.T @ self.products(x, directions).hessian


def chained(slopes: Floats, jacobian: Floats) -> Floats:
    """The slope in a fixed entry need not be finite."""
    return np.where(jacobian.any(axis=1), slopes, 0) @ jacobian


@dataclass(frozen=True, eq=False)
class Marginal(Objective):
    """The loss in θ alone."""

    program: LatentProgram
    integral: MarginalTerm = field(kw_only=True)

    @classmethod
    def around(cls, joint: Objective, integration: Integration | None = None) -> "Marginal":
        """From the objective in which u is held at its start, as it stays in `data`.

        `integration` is that of an earlier fit, if it is being taken up again.
        """
        program = joint.program
        given = (joint.facts, joint.plan, joint.data, joint.penalties)
        assert isinstance(program, LatentProgram)
        is_refined = integration is None and program.nodes is None
        integration = integration or Integration(program.nodes or 1)
        return cls(program, *given, integral=MarginalTerm(program, joint, integration, is_refined))

    @property
    def outside(self) -> list[DataTerm]:
        """The sections that read no latent variable."""
        return [term for term, inside in zip(self.data, self.program.inside) if not inside]

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.integral, *self.outside, *self.penalties

    def on(self, dataset: Dataset) -> "Marginal":
        term = self.integral
        return self.around(super().on(dataset), None if term.is_refined else term.integration)

    def resampled(self, counts: Floats, dataset: Dataset) -> "Marginal":
        """With each block counted so many times, and the rows outside weighted as in `dataset`."""
        integral = replace(self.integral, counts=counts)
        integral.integrand = self.integral.integrand
        return replace(self.on(dataset), integral=integral)

    @property
    def by_differences(self) -> bool:
        return True

    def push(self, x: Floats, directions: Floats) -> tuple[Floats, Floats]:
        """The latent entries are the modes, and move as they do."""
        theta, moved = map(np.array, super().push(x, directions))
        point = self.integral.at(x)
        latent = self.program.layout.latent
        if isinstance(point, Failure):
            return np.where(latent, np.nan, theta), moved
        theta[latent] = point.integral.mode.u
        moved[latent] = self.integral.tangents(point, directions)[0].T
        return theta, moved

    def noise(self, x: Floats) -> float:
        """The rounding error that the inner Hessian brings to the loss."""
        point = self.integral.at(x)
        if isinstance(point, Failure):
            return np.inf
        return float(self.epsilon * point.integral.mode.factor.cancellation.sum())

    def chart(self, x: Floats) -> Chart:
        """In each covariance, the combinations of effects that the data show best come first."""
        chart = Chart.at(x, self.program.layout)
        point = self.integral.at(x)
        if isinstance(point, Failure) or not chart.covariances:
            return chart
        slopes = chained(point.integral.slopes_of_f, point.jacobian)
        return chart.aligned(np.nan_to_num(slopes, posinf=0, neginf=0))

    def profiled(self, chart: Chart) -> HostEvaluation:
        """In a chart, with the part of the Hessian that needs no further mode."""
        return reduce(queries.add, self._others(chart), self.integral.profiled(chart))

    def charted(self, chart: Chart, basis: Floats) -> HostEvaluation:
        """In a chart, with the whole Hessian in some `basis` of it."""
        others = (e._replace(hessian=basis.T @ e.hessian @ basis) for e in self._others(chart))
        return reduce(queries.add, others, self.integral.charted(chart, basis))

    def _others(self, chart: Chart) -> list[HostEvaluation]:
        return [chart.pulled(term.hessian(chart.origin)) for term in self.terms[1:]]
