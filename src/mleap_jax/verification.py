"""Checking a fit against a reference, or against the mathematics of its own loss."""

from dataclasses import dataclass

import jax
import numpy as np

from .common import Floats, Mask, PyTree
from .curvature.dense import Dense
from .fitting.atoms import face_of
from .fitting.report import explanation
from .fitting.result import Fit
from .fitting.search import SGD_DISTANCE, Search
from .fitting.solving import problem_behind
from .objective import rounding, scaling
from .objective.active_set import ActiveSet
from .objective.atoms import Atoms
from .objective.core import Objective
from .objective.faces import Face, Smooth
from .objective.generic import generic
from .plan import DENSE_LIMIT
from .progress import Progress
from .solvers import sequential
from .solvers.loop import Run, Stop
from .solvers.options import GD, SGD
from .trees import numbers_in
from .verdict.frames import whiten

_TOLERANCE = 1e-6  # relative, by default
# In standard errors: how far off the optimum the gradient is checked, drawn in until the loss is
# finite; and the steps of the differences, of which the best counts.
_OFFSETS = 0.3 * 0.1 ** np.arange(8)
_DIFFERENCE_STEPS = (1e-1, 1e-2, 1e-3, 1e-4)
_EACH_COORDINATE, _RANDOM_DIRECTIONS = 20, 8  # are checked up to so many, and else so many of these
_LEAST_SLOPE = 0.1  # against which a miss is measured
_AGREEMENT, _AGREEMENT_ROUNDING = 1e-5, 1e3  # relative, and in units of epsilon
# A quadratic's Hessian changes by no more than so many epsilons over so many standard errors.
_QUADRATIC_ROUNDING, _QUADRATIC_MOVE = 1e4, 3
_REFINEMENTS = 3  # the first step solves the normal equations; the others refine away rounding


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. It is true if every check passed."""

    ok: bool
    max_error: float  # max|θ − ref| / max|ref|; NaN with nothing to compare
    checks: tuple[str, ...]  # what ran
    _lines: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n  ".join(["verify: ok" if self.ok else "verify: FAILED", *self._lines])


def verify(fit: Fit, reference: PyTree = None, *, tol: float | None = None) -> Report:
    """Compare a fit with `reference`, a pytree like `fit.params` or its flat values.

    With none, check the gradient against finite differences and the optimality conditions, and
    solve the normal equations of any leaves in which the loss is quadratic. `tol` is 1e-6 by
    default, and for SGD a tenth of a standard error.
    """
    if tol is not None and not tol >= 0:
        raise ValueError(f"`tol` must not be negative, but is {tol!r}.")
    results: dict[str, tuple[bool, str]] = {}
    theta = fit._solution.theta
    error = np.nan
    expected: Floats | None
    with fit._working():
        if reference is not None:
            name = "reference"
            expected = _flat_reference(fit, reference)
        else:
            problem = problem_behind(fit)
            whole = problem.objective
            x = problem.start
            active, z = _smooth_part(fit, whole, x)
            results["gradient"] = _gradient_agrees(active, z)
            condition = "optimality" if active is whole else "subgradient optimality"
            results[condition] = _is_optimal(fit, whole, x)
            name = "normal equations"
            expected = _normal_equations(whole, active, z)
        if expected is not None:
            compared = ~np.isnan(expected)
            size = np.abs(expected[compared]).max() or 1.0
            error = float(np.abs(theta - expected)[compared].max() / size)
            tol = _default_tolerance(fit, compared, size) if tol is None else tol
            advice = "" if error <= tol else _likely_cause(fit)
            results[name] = error <= tol, f"relative error {error:.1e}, tolerance {tol:.1e}{advice}"
    lines = (f"{name}: {'ok' if ok else 'FAILED'}, {text}" for name, (ok, text) in results.items())
    return Report(all(ok for ok, _ in results.values()), error, tuple(results), tuple(lines))


def _smooth_part(fit: Fit, whole: Objective, x: Floats) -> tuple[Smooth, Floats]:
    """The loss on the atoms that hold `x`, and that point in its coordinates."""
    is_held = whole.facts.piecewise or fit.flagged or fit._solution.on_kinks is not None
    atoms = Atoms.of(whole) if is_held else None
    ending = atoms and sequential.solve(atoms, x, 0, Progress())[1]
    if ending:
        face = face_of(ending, x)
        return face, face.origin
    if whole.l1_mask is None:
        return whole, x
    active = ActiveSet(whole, x, whole.gradient(x))
    return active, active.origin


def _flat_reference(fit: Fit, reference: PyTree) -> Floats:
    """The reference in flat order, with NaN for the keys of a dict that it leaves out."""
    params = numbers_in(fit.params)
    reference = numbers_in(reference)
    given = [np.asarray(leaf, float) for leaf in jax.tree.leaves(reference)]
    if not given or not all(np.isfinite(leaf).all() for leaf in given):
        raise ValueError("`reference` must hold finite numbers.")
    if isinstance(reference, dict) and isinstance(params, dict):
        unknown = reference.keys() - params.keys()
        if unknown:
            raise ValueError(f"`reference` has {sorted(unknown)}, which the fit does not.")
        reference = jax.tree.map(lambda leaf: leaf * np.nan, params) | reference
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(reference)], dtype=float)
    if len(flat) != len(fit._solution.theta):
        raise ValueError(f"`reference` has {len(flat)} values, but the fit has {len(fit.names)}.")
    return flat


def _default_tolerance(fit: Fit, compared: Mask, size: float) -> float:
    if not isinstance(fit.solver, SGD) or len(compared) > DENSE_LIMIT:
        return _TOLERANCE
    stderr = np.nan_to_num(fit._solution.covariance.stderr()[compared])
    return float(max(SGD_DISTANCE * stderr.max() / size, _TOLERANCE))


def _is_optimal(fit: Fit, objective: Objective, x: Floats) -> tuple[bool, str]:
    """From the loss and the estimates alone, with no regard to what the fit says of itself."""
    allowed = SGD_DISTANCE * isinstance(fit.solver, SGD)
    loss = objective.value(x)
    start = objective.program.layout.unconstrain(fit._solution.init)
    search = Search(objective, start, loss, Progress())
    outcome = search.investigated(Run(x, np.array([loss]), Stop.FINISHED), allowed)
    if not outcome.verdict.status.proper:
        return False, explanation(objective, outcome)
    return True, f"{outcome.verdict.distance:.1e} standard errors from the optimum"


def _gradient_agrees(objective: Smooth, x: Floats) -> tuple[bool, str]:
    """Checked away from the optimum, where even a gradient that is off by a factor is zero."""
    if not len(x):
        return True, "nothing is free"
    unit = np.minimum(scaling.units(objective, x), 1 + np.abs(x))
    uphill = np.copysign(unit, objective.gradient(x).gradient)  # and so away from any wall
    for share in _OFFSETS:
        point = x + share * uphill * generic(len(x)) / np.sqrt(len(x))
        here = objective.gradient(point)
        if np.isfinite(here.value):
            break
    directions = (
        np.eye(len(x))
        if len(x) <= _EACH_COORDINATE
        else np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, len(x))) / len(x) ** 0.5
    )
    margin = rounding.margin(
        here.magnitude, objective.epsilon, rounding.resolution(x, 1 / unit, objective.epsilon)
    )
    worst = 0.0
    for direction in directions * unit:
        slope = here.gradient @ direction
        misses = []
        for step in _DIFFERENCE_STEPS:
            near, far = (
                np.subtract(*objective.values(point + h * direction, point - h * direction))
                for h in (step, 2 * step)
            )
            miss = abs((8 * near - far) / (12 * step) - slope) - margin / step / rounding.SAFETY
            misses.append(miss / (abs(slope) + _LEAST_SLOPE))
        worst = max(worst, np.nan_to_num(misses, nan=np.inf).min())
    if worst <= max(_AGREEMENT, _AGREEMENT_ROUNDING * objective.epsilon):
        return True, "autodiff agrees with finite differences"
    return (
        False,
        f"autodiff is off by {worst:.1e} from finite differences: a wrong custom gradient?",
    )


def _normal_equations(whole: Objective, objective: Smooth, z: Floats) -> Floats | None:
    """Their solution in the leaves in which the loss is quadratic, and NaN in the others."""
    is_curved = isinstance(objective, Face) and objective.is_curved
    if not 0 < len(z) <= whole.plan.dense_limit or is_curved:
        return None
    index = np.arange(len(z)) if isinstance(objective, Objective) else objective.index
    curvature = Dense(objective.hessian(z), objective.epsilon)
    here = curvature.here
    jacobi_scale = curvature.jacobi_scale

    def is_quadratic(chosen: Mask) -> bool:
        move = chosen * generic(len(z)) * (np.abs(z) + _QUADRATIC_MOVE / jacobi_scale)
        block = np.ix_(chosen, chosen)
        allowed = _QUADRATIC_ROUNDING * objective.epsilon * jacobi_scale
        for side in (move, -move):
            there = objective.hessian(z + side)
            excess = np.abs(there.hessian - here.hessian) - np.outer(allowed, jacobi_scale)
            # Between kinks the Hessian is constant too, but across one the gradient jumps.
            jump = np.abs(there.gradient - here.gradient - here.hessian @ side)
            jump -= allowed * (jacobi_scale @ np.abs(side) + np.sqrt(there.magnitude))
            if not ((excess[block] <= 0).all() and (jump[chosen] <= 0).all()):
                return False
        return True

    quadratic = np.zeros(whole.size, bool)
    for leaf in whole.program.layout.leaves:
        wider = quadratic.copy()
        wider[leaf.coordinates] = ~whole.program.layout.constrained[leaf.coordinates]
        if wider[index].any() and (wider != quadratic).any() and is_quadratic(wider[index]):
            quadratic = wider
    if not quadratic.any():
        return None
    root = whiten(objective, z, curvature.among(quadratic[index]), jacobi_scale).rising
    if not root.size:
        return None
    for _ in range(_REFINEMENTS):
        z = z - root @ (objective.gradient(z).gradient @ root)
    x = z if isinstance(objective, Objective) else objective.point(z)
    theta = whole.push(x, np.empty((len(x), 0)))[0]
    return np.where(whole.program.layout.entries_of(quadratic), theta, np.nan)


def _likely_cause(fit: Fit) -> str:
    if np.dtype(fit._solution.options["dtype"]) == np.float32:
        return "; float32 holds only about 7 digits, so use float64 or a wider `tol`"
    root = None if len(fit.names) > DENSE_LIMIT else fit._solution.covariance.factored.free_root
    if isinstance(fit.solver, GD | SGD) and root is not None and root.size:
        condition = np.linalg.cond(root) ** 2
        return f"; {fit.steps} steps may be too few for a condition number of {condition:.1e}"
    return "" if fit.converged else f"; the fit is {fit.status}"
