"""Minus the log-posterior, in coordinates w that make it about a standard Normal's."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from ...atoms.sites import Kind
from ...common import Floats, Mask
from ...latent.marginal import Integrated, Marginal
from ...matrices import Matrix
from ...objective import scaling
from ...objective.active_set import l1_of
from ...objective.atoms import Atoms
from ...objective.core import Objective
from ...objective.generic import generic
from ...plan import rows_within_memory
from .effects import Effects, Placed
from .target import Target

# An axis is halved or doubled until one step along it raises the potential by so much, where a
# Normal's rises by 1/2. One that is still level after so many doublings has no end.
_LEAST_RISE, _MOST_RISE, _DOUBLINGS = 1 / 8, 2.0, 30
_INVOLVED = 0.1  # the share of a coordinate's spread along such an axis, for it to be named
_POINTS_AT_ONCE = 64  # in a stack; every stack has one shape, and so one kernel
_NUMBERS_AT_ONCE = 2**20  # in such a stack
_TYPICAL_VALUES = 6_000  # that importance sampling asks for
_FLAT = 1e-9  # relative; an inequality that departs less from its tangent is linear


class Energy(NamedTuple):
    """At each of some points."""

    value: Floats  # infinite where there is no density
    gradient: Floats  # 0 there


class Polytope(NamedTuple):
    """Where `normals` @ w is at most `limits`."""

    normals: Floats
    limits: Floats


class Potential:
    """w is a move along the `axes` from the `centre`, followed by the effects' own coordinates.

    exp(−potential) integrates to the same total over w as exp(−loss) does on the user's scale.
    """

    def __init__(self, target: Target, centre: Floats) -> None:
        self.centre = centre
        self.target = target
        self._for_values = target.joint.for_many_values(_TYPICAL_VALUES)
        outer = target.outer
        self.axes, self.is_tied = _axes(outer, centre)
        self._effects = None
        if isinstance(outer, Marginal):
            point = outer.integral.at(centre)
            assert isinstance(point, Integrated)
            spreads = np.linalg.norm(self.axes, axis=1)
            self._effects = Effects(outer.integral, point, np.where(spreads > 0, spreads, 1))
        self.size = self.axes.shape[1] + int(self.target.is_effect.sum())
        self._log_volume = np.log(np.abs(np.linalg.qr(self.axes).R.diagonal())).sum()
        self.endless = self._calibrate()

    def _calibrate(self) -> Mask:
        """Curvature misses kinks and edges. Returns the coordinates of any axis that has no end."""
        count = self.axes.shape[1]
        lengths = np.ones(count)
        here = self.values(np.zeros((1, self.size)))
        may_grow, may_shrink = np.ones((2, count), bool)
        for _ in range(_DOUBLINGS):
            (axes,) = np.nonzero(may_grow | may_shrink)
            if not len(axes):
                break
            steps = lengths[axes, None] * (axes[:, None] == np.arange(self.size))
            rises = self.values(np.vstack([steps, -steps])).reshape(2, -1) - here
            rise = np.where(rises < np.inf, rises, -np.inf).max(axis=0)
            may_grow[axes] &= (-np.inf < rise) & (rise < _LEAST_RISE)
            may_shrink[axes] &= rise > _MOST_RISE
            lengths *= 2.0**may_grow / 2.0**may_shrink
        shares = np.abs(self.axes) / np.linalg.norm(self.axes, axis=1, keepdims=True)
        self.axes = self.axes * lengths
        self._log_volume += np.log(lengths).sum()
        return (shares[:, may_grow] > _INVOLVED).any(axis=1)

    def _points(self, w: Floats) -> tuple[Floats, Placed | None]:
        """In the joint objective's coordinates."""
        count = self.axes.shape[1]
        moves = w[:, :count] @ self.axes.T
        if self._effects is None:
            return self.centre + moves, None
        placed = self._effects.placed(moves, w[:, count:])
        x = np.empty((len(w), len(self.target.is_effect)))
        x[:, ~self.target.is_effect] = self.centre + moves
        x[:, self.target.is_effect] = placed.u
        return x, placed

    def values(self, w: Floats) -> Floats:
        return self._in_stacks(
            lambda x, placed: self._completed(self._for_values.values_at(x), x, placed), w
        )

    def on_the_users_scale(self, w: Floats) -> Floats:
        joint = self.target.joint

        def entries(x: Floats, _: Placed | None) -> Floats:
            leaves = joint.program.constrained(joint.context, x)
            return np.hstack([leaf.reshape(len(x), -1) for leaf in leaves])

        return self._in_stacks(entries, w)

    def _in_stacks(self, function: Callable[[Floats, Placed | None], Floats], w: Floats) -> Floats:
        joint = self.target.joint
        most = rows_within_memory(joint.facts.likelihood, 0, joint.team.on_cpu)  # of a joint model
        step = int(np.clip(min(_NUMBERS_AT_ONCE / self.size, most), 1, _POINTS_AT_ONCE))
        stacks = (
            w.take(start + np.arange(step), 0, mode="clip") for start in range(0, len(w), step)
        )
        return np.concatenate([function(*self._points(each)) for each in stacks])[: len(w)]

    def _completed(self, losses: Floats, x: Floats, placed: Placed | None) -> Floats:
        values = losses - self._log_volume + (0 if placed is None else placed.loss)
        return np.where(np.isfinite(values) & self.target.is_allowed(x), values, np.inf)

    def slopes(self, w: Floats) -> Energy:
        x, placed = self._points(w)
        here = self.target.joint.gradients_at(x)
        gradient = self._pulled(here.gradient, placed)
        losses = np.where(np.isfinite(gradient).all(axis=1), here.value, np.inf)
        values = self._completed(losses, x, placed)
        return Energy(values, np.where((values < np.inf)[:, None], gradient, 0))

    @cached_property
    def polytope(self) -> Polytope:
        """From the inequalities, limits and edges of the prior that are linear."""
        outer = self.target.outer
        atoms = Atoms(outer, of_rows=False)
        is_flat = atoms.kinds == Kind.AT_MOST
        if not is_flat.any():
            return Polytope(np.empty((0, self.size)), np.empty(0))
        here = atoms.arguments(self.centre)
        normals = _slopes(atoms, self.centre) @ self.axes
        for side in (1, -1):
            move = side * generic(self.axes.shape[1])
            miss = atoms.arguments(self.centre + self.axes @ move) - here - normals @ move
            is_flat &= np.abs(miss) < _FLAT * (np.abs(here) + np.abs(normals) @ np.abs(move))
        effects = self.size - self.axes.shape[1]
        return Polytope(np.pad(normals[is_flat], [(0, 0), (0, effects)]), -here[is_flat])

    def _pulled(self, gradient: Floats, placed: Placed | None) -> Floats:
        if placed is None:
            return gradient @ self.axes
        in_x, in_white = placed.pull(gradient[:, self.target.is_effect])
        return np.hstack([(gradient[:, ~self.target.is_effect] + in_x) @ self.axes, in_white])


def _slopes(atoms: Atoms, x: Floats) -> Matrix:
    return atoms.slopes(atoms.lagrangian(np.zeros(len(atoms.kinds))), x)[:, : len(x)]


def _axes(objective: Objective, x: Floats) -> tuple[Floats, Mask]:
    """Columns that whiten the Hessian within any equalities; and the coordinates that those tie."""
    if not len(x):
        return np.empty((0, 0)), np.empty(0, bool)
    here = objective.hessian(x)
    # A Laplace density of rate λ has the variance 2/λ².
    of_kinks = np.diag(l1_of(here) ** 2 / 2 * (x == 0))
    hessian = np.nan_to_num(here.hessian, posinf=0, neginf=0) + of_kinks
    free = np.diag(scaling.units_of(hessian.diagonal()))
    is_tied = np.zeros(len(x), bool)
    if any(rule.kind is Kind.EQUAL for rule in objective.program.rules):
        atoms = Atoms(objective, of_rows=False, of_prior=False)
        normals = _slopes(atoms, x)[atoms.kinds == Kind.EQUAL] @ free
        is_tied = normals.any(axis=0)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        free = free @ scipy.linalg.null_space(normals / np.where(lengths > 0, lengths, 1))
    return free @ scaling.whitening(free.T @ hessian @ free, objective.epsilon)[0], is_tied
