"""How far a step that keeps to a fit's face may be from the optimum, if that has left the face."""

from functools import cached_property

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats
from ..fitting.robust.deletions import FoldLosses, RowLosses
from ..objective import scaling
from ..objective.active_set import l1_of
from ..objective.atoms import Atoms
from ..objective.core import Objective
from ..objective.generic import generic
from ..objective.queries import HostEvaluation

_LEAST_CURVATURE = 1e-4  # of a zero's own, that is left once the other coefficients have adjusted
_MET = 1e-9  # of the change that a step of one standard error could make in an equality


class Departures:
    """For leaving folds out. The `basis` spans the face at `x`, and distances are in its units."""

    def __init__(self, objective: Objective, x: Floats, basis: Floats, restrictions: int) -> None:
        """`restrictions` counts the directions that equalities take away."""
        self._objective = objective
        self._x = x
        self._basis = basis
        self._is_held = ~basis.any(axis=1)
        self._lost = objective.size - basis.shape[1] - restrictions

    def of(self, batch: FoldLosses, steps: Floats, enough: float) -> Floats:
        """A distance for each of its folds. One above `enough` may be given as infinite."""
        objective = self._objective
        if objective.facts.piecewise:
            return self._from_atoms(batch, steps, enough)
        if objective.l1_mask is None and not self._lost:
            return np.zeros(len(steps))
        if not isinstance(batch, RowLosses) or self._lost != self._is_held.sum():
            return np.full(len(steps), np.inf)
        return self._from_axes(batch, steps)

    def _from_axes(self, batch: RowLosses, steps: Floats) -> Floats:
        """A LASSO's zeros and the limits that hold are each released by their own slope."""
        here, images, curvatures = self._expansion
        slopes = here.gradient + steps @ images.T - batch.gradients_after(steps)
        weights = l1_of(here)
        is_zero = self._is_held & (weights > 0)
        excess = (np.abs(slopes) - weights).clip(0)[:, is_zero]
        overshoot = (self._x + steps @ self._basis.T) * np.sign(self._x)
        overshoot = overshoot.clip(max=0)[:, (weights > 0) & ~is_zero]
        spreads = np.linalg.norm(self._basis[(weights > 0) & ~is_zero], axis=1)
        squares = excess**2 @ (1 / curvatures[is_zero]) + overshoot**2 @ spreads**-2
        is_released = (np.sign(slopes) * here.gradient <= 0)[:, self._is_held & ~is_zero]
        return np.where(is_released.any(axis=1), np.inf, np.sqrt(squares))

    @cached_property
    def _expansion(self) -> tuple[HostEvaluation, Floats, Floats]:
        """With the Hessian times the basis, and each coordinate's curvature as the face adjusts."""
        objective = self._objective
        images = objective.products(self._x, self._basis).hessian
        own = scaling.units(objective, self._x) ** -2
        curvatures = np.maximum(own - np.vecdot(images, images), _LEAST_CURVATURE * own)
        return objective.gradient(self._x), images, curvatures

    def _from_atoms(self, batch: FoldLosses, steps: Floats, enough: float) -> Floats:
        """Convex atoms only shorten the step that there would be without them."""
        distances = np.full(len(steps), np.inf)
        if isinstance(batch, RowLosses) and self._whole_basis is not None:
            distances = np.linalg.norm(batch.gradients @ self._whole_basis, axis=1)
        for k in np.flatnonzero(distances > enough) if not self._lost else ():
            distances[k] = 0 if self._is_on_the_face(self._x + self._basis @ steps[k]) else np.inf
        return distances

    @cached_property
    def _whole_basis(self) -> Floats | None:
        objective = self._objective
        if (
            objective.size > objective.plan.dense_limit
            or objective.logarithmic[self._is_held].any()
        ):
            return None
        basis, is_curved = scaling.whitening(objective.hessian(self._x).hessian, objective.epsilon)
        return basis if is_curved.all() else None

    def _is_on_the_face(self, x: Floats) -> bool:
        atoms, here, reach = self._atoms
        there = atoms.arguments(x)
        is_kept = np.sign(there) == np.sign(here)
        return bool(
            np.where(atoms.kinds == Kind.EQUAL, np.abs(there) <= _MET * reach, is_kept).all()
        )

    @cached_property
    def _atoms(self) -> tuple[Atoms, Floats, Floats]:
        atoms = Atoms(self._objective)
        here = atoms.arguments(self._x)
        spreads = np.linalg.norm(self._basis, axis=1)
        nearby = atoms.arguments(self._x + spreads * generic(len(spreads)))
        return atoms, here, np.abs(nearby - here) + np.abs(here) / _MET
