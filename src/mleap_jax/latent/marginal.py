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
from ..objective.queries import Evaluation, HostEvaluation
from ..objective.terms import DataTerm, Term
from ..plan import Engine
from .integrals import Laplace, Quadrature
from .integrand import Integrand
from .modes import Failure, Trouble, find_mode
from .program import LatentProgram
from .variables import Theta

# Newton's steps for a mode: from the user's start, and from one that was found nearby. A trial
# point that needs more is far from any that the outer solver would accept.
_FIRST_STEPS, _LATER_STEPS = 1000, 100
# Standard deviations by which a mode's tangent may miss it. That cancels in a central difference.
_PREDICTED = 1e-7


class Integrated(NamedTuple):
    x: Floats
    jacobian: Floats  # of θ's moving entries
    integral: Laplace


@dataclass(eq=False)
class MarginalTerm:
    """The rows that read u and its density, with u integrated out; NaN where u has no mode."""

    program: LatentProgram
    joint: Objective
    counts: Floats | None = None  # of each block, in a resample
    failure: Failure | None = field(default=None, init=False)  # the latest that u was to blame for
    # The lowest, and the latest.
    _known: dict[str, Integrated] = field(default_factory=dict, init=False)

    @cached_property
    def integrand(self) -> Integrand:
        return Integrand(self.program, self.inside, self.joint.team)

    @property
    def inside(self) -> list[DataTerm]:
        return list(compress(self.joint.data, self.program.inside))

    def at(self, x: Floats) -> Integrated | Failure:
        """From the nearest mode that is known."""
        nearest = min(self._known.values(), key=lambda p: np.abs(p.x - x).sum(), default=None)
        if nearest is not None and np.array_equal(nearest.x, x):
            return nearest
        if nearest is None:
            point = self._from(x, self._anchor[self.program.layout.latent], _FIRST_STEPS)
        else:
            point = self._from(x, nearest.integral.mode.u, _LATER_STEPS)
        if isinstance(point, Integrated):
            self._known["latest"] = point
            if not self._known.get("lowest", point).integral.value < point.integral.value:
                self._known["lowest"] = point
        return point

    @property
    def _anchor(self) -> Floats:
        return np.asarray(self.joint.context.anchor)

    def theta_at(self, x: Floats) -> tuple[Theta, Floats]:
        """With the Jacobian of its moving entries."""
        kernels = self.program.kernels
        variables = self.program.variables
        moving, jacobian = kernels.run(Engine.HOST, variables.constrained, (), self._anchor, x)
        return variables.theta(moving, self._anchor), jacobian

    def _from(
        self, x: Floats, start: Floats, steps: int, enough: float = 0.0
    ) -> Integrated | Failure:
        program = self.program
        theta, jacobian = self.theta_at(x)
        mode = find_mode(self.integrand, theta, start, steps, enough)
        if isinstance(mode, Failure):
            self.failure = self.failure if mode.trouble is Trouble.NOT_FINITE else mode
            return mode
        given = self.integrand, theta, mode, self.counts
        if program.nodes > 1:
            rows = sum(term.section.table.rows * term.section.rows_a_unit for term in self.inside)
            return Integrated(np.array(x), jacobian, Quadrature(*given, program.nodes, rows))
        return Integrated(np.array(x), jacobian, Laplace(*given))

    def values(self, points: Sequence[Floats], index: Indices | None = None) -> list[float]:
        return [
            p.integral.value if isinstance(p, Integrated) else np.nan for p in map(self.at, points)
        ]

    def gradient(self, x: Floats) -> HostEvaluation:
        return _evaluation(self.at(x), len(x))

    def tangents(self, point: Integrated, directions: Floats) -> tuple[Floats, Floats]:
        """How the mode moves along each of some `directions`, and f's curvature in θ as it does."""
        theta = point.integral.theta
        mode = point.integral.mode
        changes = point.jacobian @ directions
        still = np.zeros(len(mode.u))
        direct = np.empty(changes.T.shape)
        pushes = np.empty((directions.shape[1], len(still)))
        for k, change in enumerate(changes.T):
            direct[k], pushes[k] = self.integrand.hvp(theta, mode.u, change, still)
        moves = -np.reshape([mode.factor.solve(push) for push in pushes], pushes.shape)
        return moves, _chained(direct, changes) + moves @ pushes.T

    def _curving(self, point: Integrated, directions: Floats) -> tuple[Floats, Floats]:
        """The same, with the curvature that the constraints add."""
        moves, curvature = self.tangents(point, directions)
        program = self.program
        slopes = np.where(point.jacobian.any(axis=1), point.integral.slopes_of_f, 0)
        given = self._anchor, point.x, slopes
        turning = program.kernels.run(Engine.HOST, program.variables.turning, (), *given)
        return moves, curvature + directions.T @ turning @ directions

    def profiled(self, x: Floats) -> HostEvaluation:
        """With the Hessian of f at its mode, which lacks only that of the volume around it."""
        point = self.at(x)
        here = _evaluation(point, len(x))
        if isinstance(point, Failure):
            return here._replace(hessian=np.full((len(x), len(x)), np.nan))
        hessian = self._curving(point, np.eye(len(x)))[1]
        return here._replace(hessian=(hessian + hessian.T) / 2)

    def products(self, x: Floats, directions: Floats) -> HostEvaluation:
        return self._differences(x, directions, differences.extrapolated)

    def hessian(self, x: Floats) -> HostEvaluation:
        """At half the cost of `products`, by which the verdict measures what is in doubt."""
        here = self._differences(x, np.eye(len(x)), differences.central, _PREDICTED)
        return here._replace(hessian=(here.hessian + here.hessian.T) / 2)

    def _differences(
        self,
        x: Floats,
        directions: Floats,
        rule: Callable[[differences.Line, float], Floats],
        enough: float = 0.0,
    ) -> HostEvaluation:
        """Of the exact gradient."""
        point = self.at(x)
        columns = np.zeros(directions.shape)
        if isinstance(point, Failure):
            return _evaluation(point, len(x))._replace(hessian=columns * np.nan)

        def gradient(direction: Floats, move: Floats, length: float) -> Floats:
            u = point.integral.mode.u + length * move
            there = self._from(x + length * direction, u, _LATER_STEPS, enough)
            return _evaluation(there, len(x)).gradient

        cancellation = point.integral.mode.factor.cancellation.max()
        used = np.flatnonzero(directions.any(axis=0))
        moves, rough = self._curving(point, directions[:, used])
        for k, move, curvature in zip(used, moves, rough.diagonal()):
            step = differences.step(x, direction := directions[:, k], curvature, cancellation)
            columns[:, k] = rule(partial(gradient, direction, move), step)
        return _evaluation(point, len(x))._replace(hessian=columns)

    def submatrix(self, x: Floats, index: Indices) -> Floats:
        directions = (np.arange(len(x))[:, None] == index) * 1.0
        return directions.T @ self.products(x, directions).hessian


def _chained(slopes: Floats, jacobian: Floats) -> Floats:
    """The slope in a fixed entry need not be finite."""
    return np.where(jacobian.any(axis=1), slopes, 0) @ jacobian


def _evaluation(point: Integrated | Failure, size: int) -> HostEvaluation:
    if isinstance(point, Failure):
        return Evaluation(
            np.float64(np.nan), np.float64(np.nan), np.full(size, np.nan), np.zeros((size, 0))
        )
    integral = point.integral
    gradient = _chained(integral.gradient, point.jacobian)
    return Evaluation(
        np.float64(integral.value), np.float64(integral.magnitude), gradient, np.zeros((size, 0))
    )


@dataclass(frozen=True, eq=False)
class Marginal(Objective):
    """The loss in θ alone."""

    program: LatentProgram
    integral: MarginalTerm = field(kw_only=True)

    @classmethod
    def around(cls, joint: Objective) -> "Marginal":
        """From the objective in which u is held at its start, as it stays in `data`."""
        program = joint.program
        given = (joint.facts, joint.plan, joint.data, joint.penalties)
        assert isinstance(program, LatentProgram)
        return cls(program, *given, integral=MarginalTerm(program, joint))

    @property
    def outside(self) -> list[DataTerm]:
        """The sections that read no latent variable."""
        return [term for term, inside in zip(self.data, self.program.inside) if not inside]

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.integral, *self.outside, *self.penalties

    def on(self, dataset: Dataset) -> "Marginal":
        return self.around(super().on(dataset))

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

    def profiled(self, x: Floats) -> HostEvaluation:
        """With the part of the Hessian that needs no further mode."""
        others = (term.hessian(x) for term in self.terms[1:])
        return reduce(queries.add, others, self.integral.profiled(x))
