"""The minimum on the atoms that are guessed to hold it, and the check of that guess.

A guess that is nearly right is mended, as in the primal-dual active-set method of Hintermüller, Ito
and Kunisch (2002).
"""

from typing import NamedTuple

import numpy as np

from ...atoms.sites import Kind
from ...common import Floats, Mask
from ...linalg.nullspace import NullSpace
from ...linalg.symmetric import congruent, definite_solver
from ...matrices import Matrix, row_norms, with_diagonal
from .normal import Stiffness, normal_matrix
from .problem import INSIDE, Minimum, Problem, Rows

_GUESSES = 6  # each costs about as much as two or three interior steps
_FEW_WRONG, _WRONG_SHARE = 20, 0.05  # of the atoms; a worse guess is not worth mending
_NEWTON_STEPS = 10  # where norms curve the face
_JITTER = 1e-13  # of each direction's own curvature
_FLAT = 1e-10  # a curvature that is none, where the kinks' slopes alone would give about 1
_LEVEL = 1e-11  # of all the slopes, a slope that is none
_SHORTEST_NORM = 1e-9  # of its slopes' length: stands for 0 in the curvature of one that is leaving


class _OnFace(NamedTuple):
    step: Floats
    multipliers: Floats  # with the present direction of each norm that does not hold
    is_flat: bool
    is_stationary: bool


def polished(problem: Problem, guess: Minimum) -> Minimum | None:
    """The minimum, if `guess` is near enough. The Hessian need only be semidefinite on its face."""
    rows = problem.rows
    step, multipliers, held, *_ = guess
    is_firm = np.zeros(len(held), bool)  # it was let go, and came back
    was_released = is_firm.copy()
    wrong = _FEW_WRONG + _WRONG_SHARE * len(held)
    for _ in range(_GUESSES):
        face = rows.among(held)
        space = NullSpace(face.slopes, _room(face, multipliers[held]))
        step = step - space.move(face.at(step))
        found = _on_face(problem, space, Minimum(step, multipliers, held))
        if found is None:
            return None
        step, multipliers, is_flat, is_stationary = found
        multipliers[held] -= space.multipliers(problem.slope(step, multipliers))
        values = rows.at(step)
        allowed = rows.allowance(step)
        is_met = rows.sizes(values) <= allowed
        crossed = ~held & _are_crossed(rows, values, multipliers, allowed)
        released = held.copy()
        released[held] = _room(face, multipliers[held]) < np.where(is_firm[held], -INSIDE, INSIDE)
        changes = int(np.count_nonzero(crossed | released))
        if not changes and is_stationary and is_met[held].all():
            return Minimum(step, multipliers, held, is_flat and bool((is_met & ~held).any()))
        if not 0 < changes <= wrong or (is_flat and crossed.any()):
            return None
        wrong = changes
        is_firm |= crossed & was_released
        was_released |= released
        held = (held | crossed) & ~released
        multipliers = np.where(released, _at_the_edge(rows, multipliers), multipliers)
    return None


def _room(rows: Rows, multipliers: Floats) -> Floats:
    """How far each is within its range: at most 1, and negative outside it."""
    scale = np.abs(multipliers[~rows.are_kinks]).max(initial=0) or 1.0
    of_constraints = np.where(rows.kinds == Kind.EQUAL, 1, multipliers / scale)
    return np.where(rows.are_kinks, 1 - rows.sizes(multipliers), of_constraints)


def _at_the_edge(rows: Rows, multipliers: Floats) -> Floats:
    sizes = rows.sizes(multipliers)
    return np.where(rows.are_kinks, multipliers / np.where(sizes > 0, sizes, 1), 0)


def _are_crossed(rows: Rows, values: Floats, multipliers: Floats, allowed: Floats) -> Mask:
    along = rows.inner(values, multipliers)
    return np.where(rows.are_kinks, along < -allowed, values > allowed)


def _on_face(problem: Problem, space: NullSpace, start: Minimum) -> _OnFace | None:
    """By Newton's method, which stops if a norm passes through 0. None if it is not convex."""
    rows = problem.rows
    step = start.step
    multipliers = start.multipliers.copy()
    basis = space.basis
    reduced = congruent(problem.hessian, basis)
    reference = row_norms(basis.T, np.sqrt(np.abs(problem.hessian.diagonal()))) ** 2
    is_curved = ~start.held & (rows.kinds == Kind.NORM)
    norms = rows.among(is_curved)
    on_face = norms.slopes @ basis
    level = _LEVEL * (rows.lengths[rows.are_kinks].sum() + np.linalg.norm(problem.gradient))
    is_flat = False
    last = np.inf
    for _ in range(_NEWTON_STEPS if len(reference) else 0):
        matrix: Matrix = reduced
        if is_curved.any():
            multipliers[is_curved], stiffness = _curvatures(norms, step, multipliers[is_curved])
            matrix = normal_matrix(reduced, on_face, stiffness)
        own = np.maximum(reference, matrix.diagonal())
        jitter = np.where(own > _FLAT, _JITTER * own, _FLAT)
        solver = definite_solver(with_diagonal(matrix, jitter))
        if solver is None:
            return None
        is_flat = bool((solver.pivots < jitter / _JITTER**0.25).any())
        slope = problem.slope(step, multipliers) @ basis
        move = solver.solve(slope)
        if not np.isfinite(move).all():
            return None
        move += solver.solve(slope - matrix @ move)
        step = step - basis @ move
        left = np.abs(slope - matrix @ move).max()
        gain = float(slope @ move)
        if not is_curved.any() or not _LEVEL**2 < gain < last:
            break
        if (norms.inner(norms.at(step), multipliers[is_curved]) < 0).any():
            return _OnFace(step, multipliers, is_flat, False)
        last = gain
    else:
        return _OnFace(
            step, _directions(rows, step, multipliers, is_curved), False, not len(reference)
        )
    if is_curved.any():
        multipliers = _directions(rows, step, multipliers, is_curved)
        left = np.abs(problem.slope(step, multipliers) @ basis).max()
    return _OnFace(step, multipliers, is_flat, bool(left <= level))


def _directions(rows: Rows, step: Floats, multipliers: Floats, chosen: Mask) -> Floats:
    """With the `chosen` ones along their arguments, unless those are only rounding error."""
    values = rows.at(step)
    sizes = rows.sizes(values)
    return np.where(chosen & (sizes > rows.allowance(step)), values / sizes, multipliers)


def _curvatures(norms: Rows, step: Floats, before: Floats) -> tuple[Floats, Stiffness]:
    """The slope and the Hessian of each norm in its own argument."""
    directions = _directions(norms, step, before, np.ones(len(before), bool))
    sizes = np.maximum(norms.sizes(norms.at(step)), _SHORTEST_NORM * norms.sizes(norms.lengths))
    owners = np.unique(norms.owners, return_inverse=True)[1]
    return directions, Stiffness(1 / sizes, directions / np.sqrt(sizes), owners)


def is_within_gap(problem: Problem, guess: Minimum) -> bool:
    """Whether a guess of no step, which comes from a minimum with a gap, is still as good."""
    if not guess.gap:
        return False
    rows = problem.rows
    slope = problem.slope(guess.step, guess.multipliers)
    curvature = problem.hessian.diagonal()
    distance = slope @ (slope / np.where(curvature > 0, curvature, 1))
    slack = rows.sizes(rows.offsets) - rows.inner(rows.offsets, guess.multipliers)
    slack = slack[rows.are_kinks].max(initial=0)
    return bool(
        distance / 2 + slack <= guess.gap and (_room(rows, guess.multipliers) > -INSIDE).all()
    )
