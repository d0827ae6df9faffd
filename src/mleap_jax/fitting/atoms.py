"""Solving a loss with atoms, and the verdict on where that ends.

With multipliers for signs the loss is smooth, and its gradient is a subgradient. On the atoms that
hold, it has a proper minimum just where the real loss has, so the usual verdict serves.
"""

from functools import partial

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..linalg.nullspace import NullSpace
from ..matrices import in_units, row_norms
from ..objective import rounding, scaling
from ..objective.atoms import Atoms
from ..objective.core import Objective
from ..objective.generic import generic
from ..objective.tangents import Tangents
from ..plan import steps_with_atoms
from ..progress import Progress
from ..solvers import sequential
from ..solvers.convex.problem import sizes
from ..solvers.local_model import LocalModel
from ..solvers.loop import Run, Stop
from ..solvers.restoration import restored
from ..solvers.sequential import Ending
from ..verdict.falls import running_away
from ..verdict.judgement import judge
from ..verdict.limits import TRAVELLED
from ..verdict.plain import NEGLIGIBLE
from ..verdict.status import Cause, Status, Surface, Verdict
from . import intervals
from .outcome import Outcome, explained
from .retries import Retries, Toward

_SAMPLE = 2000  # rows, for a fit that only has to come near
_INVOLVED = 1e-7  # relative; a smaller part of a slope is rounding
_SHARES = 4.0 ** -np.arange(4)  # of the way to a point that the verdict has proposed
_ASIDE = 1e-7  # standard errors, to either side of the kinks that hold
_SAME_WEIGHT = 1e-3  # relative
_POLE = 1e-3  # in the loss; the last few roundings before an edge are worth so much only at a pole


def solved(
    atoms: Atoms, x: Floats, start: Floats, steps: int | None, progress: Progress
) -> Outcome:
    """From a feasible `x`, for a search that began at `start`."""
    steps = steps_with_atoms(atoms.objective.facts, len(atoms.kinds)) if steps is None else steps
    retries = Retries(atoms.objective, start, Progress())

    def descend(x: Floats, steps: int) -> tuple[Outcome, Toward]:
        run, ending = sequential.solve(atoms, x, steps, progress)
        outcome = _judged(atoms.objective, run, ending, start)
        return outcome, partial(_toward, outcome, ending)

    return retries.across_faces(descend, _narrowed(atoms, x), steps)


def _narrowed(atoms: Atoms, x: Floats) -> Floats:
    """All that is not zero would enter the first working set. If it is too much, begin at 0."""
    objective = atoms.objective
    if objective.sparsity is not None or np.count_nonzero(x) <= objective.plan.dense_limit:
        return x
    zeros = x * objective.logarithmic
    arguments = atoms.arguments(zeros)
    is_broken = np.where(atoms.kinds == Kind.EQUAL, arguments != 0, arguments > 0)
    is_feasible = not (is_broken & (atoms.kinds >= Kind.AT_MOST)).any()
    return zeros if is_feasible and objective.value(zeros) < objective.value(x) else x


def _toward(outcome: Outcome, ending: Ending | None, z: Floats) -> Floats:
    """The face runs straight through other kinks, so only a part of the way may be lower."""
    run, verdict, face = outcome
    assert face is not None and ending is not None
    furthest = run.x
    for share in _SHARES:
        target = run.x + share * (face.point(z) - run.x)
        found = restored(ending.model, target, ending.multipliers.held)
        if found is not None and found.value < verdict.value + verdict.margin:
            return found.x
        if share == 1 and found is not None and found.value < np.inf:
            furthest = found.x
    return furthest


def may_have_knots(objective: Objective) -> bool:
    found = (term.formula.atoms for term in objective.data)
    is_solvable = not (objective.facts.latent or objective.lockstep)
    return is_solvable and any(
        each and each.has_plain_kinks and each.are_knots.any() for each in found
    )


def with_knots_held(objective: Objective, x: Floats) -> Floats | None:
    """A rough fit of everything else, if there are knots. Wild first steps would lose them.

    A broken stick's knot that has left the data's range finds no slope to bring it back. Only
    kinks with rows on both sides count, so a guard such as `maximum(p, 1e-12)` does not.
    """
    sample = objective.sample(_SAMPLE, 0) if objective.facts.rows > _SAMPLE else objective
    atoms = Atoms(sample)
    chosen = atoms.are_straddled(atoms.arguments(x)) & atoms.are_knots
    if not chosen.any():
        return None
    slopes = atoms.slopes(atoms.lagrangian(np.sign(atoms.arguments(x)) * atoms.are_knots), x)
    knots = row_norms(slopes[chosen].T)[: len(x)] > 0
    if knots.all() or not knots.any():
        return None
    steps = steps_with_atoms(sample.facts, len(atoms.kinds))
    return sequential.solve(atoms, x, steps, Progress(), free=~knots)[0].x


def face_of(ending: Ending, x: Floats, held: Mask | None = None) -> Tangents:
    """That of the atoms which hold, or of those that are `held`."""
    model = ending.model
    atoms = model.atoms
    signs = ending.multipliers.signs
    is_curved = (atoms.kinds == Kind.NORM) & ~ending.multipliers.held & (model.weights != 0)
    curvatures = None
    if is_curved.any():
        curvatures = np.where(
            is_curved, 1 / sizes(atoms.arguments(x), atoms.kinds, atoms.owners), 0
        )
        curvatures = np.nan_to_num(curvatures, posinf=0)
    held = ending.multipliers.held if held is None else held
    return Tangents(
        atoms.lagrangian(signs, curvatures),
        x,
        model.slopes[held],
        model.units,
        curvatures is not None,
        atoms.largest_dense,
    )


def face_at(objective: Objective, optimum: Floats) -> Tangents:
    """That which a fit has ended on."""
    atoms = Atoms(objective)
    steps = steps_with_atoms(objective.facts, len(atoms.kinds))
    run, ending = sequential.solve(atoms, optimum, steps, Progress())
    assert ending is not None
    return face_of(ending, run.x)


def _judged(objective: Objective, run: Run, ending: Ending | None, start: Floats) -> Outcome:
    x = run.x
    value = objective.value(x)
    if value < rounding.RUNAWAY:
        blamed = running_away(x, start, objective.gradient(x))
        return Outcome(run, Verdict(x, value, {Cause.RUNS_AWAY: blamed}))
    if ending is None:
        return Outcome(run, Verdict(x, value, {Cause.EDGE: None}))
    collapsed = _collapsed(ending, x, start)
    if collapsed.any():
        atoms = ending.model.atoms
        in_prior = ending.poles is not None and not (atoms.in_likelihood & ending.poles).any()
        cause = Cause.POLE if in_prior else Cause.COLLAPSES
        return Outcome(run, Verdict(x, value, {cause: collapsed[:, None] * 1.0}))

    face = face_of(ending, x)
    # Terms that vanish on their kinks still have slopes to round, so the tolerance may not shrink.
    error = rounding.SAFETY * ending.error
    negligible = max(NEGLIGIBLE, (error + rounding.SAFETY * ending.multipliers.gap) ** 0.5)
    verdict = judge(face, face.origin, face.coordinates(start), allowed=negligible)
    rounded = rounding.margin(ending.model.here.magnitude, objective.epsilon)
    allowed = max(verdict.margin, rounded) + error
    verdict = verdict._replace(value=value, margin=allowed)
    # The two losses differ only if some sign is not that of its argument.
    is_faithful = abs(value - face.value(face.origin)) <= allowed + ending.gain
    if not is_faithful or _is_doubtful(ending, face, x):
        verdict = verdict.also(Cause.KINK)
    least = allowed + negligible**2 / 2
    gain = ending.gain
    if verdict.held is not None:
        run, verdict = _at_rest(run, verdict, face, ending)
        gain = _gain_at_rest(run.x, verdict, face, ending) if gain > least else gain
    if gain > least:
        verdict = verdict.also(Cause.SHORT)._replace(distance=float(np.sqrt(2 * gain)))
    if verdict.status is Status.NOT_CONVERGED:
        is_stalled = verdict.cause is Cause.SHORT and run.stop is not Stop.OUT_OF_STEPS
        verdict = (
            verdict.also(Cause.KINK) if is_stalled and ending.model.atoms.has_kinks else verdict
        )
        return Outcome(run, explained(verdict, run), face)
    return _on_its_surface(Outcome(run, verdict, face), ending, start)


def _at_rest(run: Run, verdict: Verdict, face: Tangents, ending: Ending) -> tuple[Run, Verdict]:
    """Beside its limits, where the verdict has moved it. Further out rounding may take over."""
    rested = restored(ending.model, face.point(verdict.x), ending.multipliers.held)
    if rested is None:
        return run, verdict
    return run._replace(x=rested.x), verdict._replace(value=rested.value)


def _gain_at_rest(x: Floats, verdict: Verdict, face: Tangents, ending: Ending) -> float:
    """With those held, as a slope towards one may be nothing but rounding error."""
    held = [k for exit in verdict.limits for k in face.index[exit.coordinates]]
    free = ~np.isin(np.arange(len(x)), held)
    rested = sequential.solve(ending.model.atoms, x, 0, Progress(), free)[1]
    return np.inf if rested is None else rested.gain


def _collapsed(ending: Ending, x: Floats, start: Floats) -> Mask:
    """A scale that has closed in on an exact fit; or what has reached a pole on an atom."""
    model = ending.model
    atoms = model.atoms
    if ending.poles is not None:
        return _involved(model, ending.poles)
    pressure = np.abs(ending.multipliers.signs * model.weights) * model.errors
    at_poles = atoms.are_edges & ending.multipliers.held & (pressure > _POLE)
    if at_poles.any() and atoms.objective.epsilon < _POLE**3:
        return _involved(model, at_poles)
    shrunk = atoms.objective.logarithmic & (np.abs(x - start) > TRAVELLED)
    kinks = (atoms.kinds == Kind.ABS) & (model.weights > 0) & atoms.in_likelihood
    total, error = (
        model.weights[kinks] @ np.abs(e[kinks]) for e in (model.arguments, model.errors)
    )
    return shrunk & bool(kinks.any() and total <= error)


def _is_doubtful(ending: Ending, face: Tangents, x: Floats) -> bool:
    """Whether x is on a ridge, or on a kink whose weight jumps just there."""
    model = ending.model
    atoms = model.atoms
    if model.on_ridges.any() or model.has_cusps:
        return True
    held = ending.multipliers.held
    kinks = held & (atoms.kinds == Kind.ABS) & (model.weights > 0)
    if not (atoms.has_branches and kinks.any()):
        return False
    lengths = row_norms(model.slopes, model.units)
    aside = face.space.move((_ASIDE * lengths * kinks * generic(len(held)))[held])
    aside = (model.units * aside)[: len(x)]
    ahead, behind = (atoms.weights(face.whole, x + side * aside)[kinks] for side in (1, -1))
    return bool((np.abs(ahead - behind) > _SAME_WEIGHT * np.abs(ahead + behind)).any())


def _involved(model: LocalModel, chosen: Mask) -> Mask:
    """The coordinates that these atoms read."""
    slopes = abs(in_units(model.slopes[chosen], model.units))
    lengths = row_norms(slopes)
    return np.asarray(np.where(lengths > 0, 1 / lengths, 0) @ slopes > _INVOLVED)[: len(model.x)]


def _on_its_surface(outcome: Outcome, ending: Ending, start: Floats) -> Outcome:
    """With what the atoms that hold mean for the status and the errors."""
    run, verdict, face = outcome
    assert isinstance(face, Tangents)
    model = ending.model
    atoms = model.atoms
    signs, held, _ = ending.multipliers
    x = run.x
    is_binding = held & (atoms.kinds == Kind.AT_MOST)
    numbers = np.arange(len(held))
    causes = {
        Cause.AT_WALL: atoms.are_edges,
        Cause.AT_RULE: ~atoms.are_edges & (numbers < atoms.of_limits.start),
        Cause.AT_LIMIT: numbers >= atoms.of_limits.start,
    }
    for cause, own in causes.items():
        verdict = verdict.also(cause) if (is_binding & own).any() else verdict
    equalities = in_units(model.slopes[atoms.kinds == Kind.EQUAL], model.units)
    surface = Surface(
        still=face.is_still,
        on_kinks=_involved(
            model, held & (atoms.in_rows | atoms.are_knots) & (atoms.kinds <= Kind.MAX)
        ),
        binding=_involved(model, is_binding),
        multipliers=(signs * held)[atoms.of_rules],
        restrictions=NullSpace(equalities).rank,
    )
    if verdict.cause in intervals.LEVEL and verdict.undetermined and not verdict.curved:
        x, verdict, surface = intervals.between_atoms(x, verdict, surface, face, ending, start)
    elif verdict.cause is Cause.MINIMUM and (held & atoms.are_knots).any():
        verdict, face = _with_knots_free(verdict, face, face_of(ending, x, held & ~atoms.are_knots))
    value = verdict.value if x is run.x else atoms.objective.value(x)
    verdict = verdict._replace(value=value, surface=surface, restart=None)
    return Outcome(run._replace(x=x), verdict, face)


def _with_knots_free(verdict: Verdict, face: Tangents, wider: Tangents) -> tuple[Verdict, Tangents]:
    """A knot lands on a row's value by chance, and is no better known for that."""
    if wider.sparsity is None:
        hessian = wider.hessian(wider.origin).hessian
        root, is_curved = scaling.whitening(hessian, wider.epsilon)
        if is_curved.all() and (np.vecdot(root.T, root.T @ hessian) > 0).all():
            return verdict._replace(x=wider.origin, factor=root, interior=None), wider
    return verdict._replace(factor=None, interior=None), face
