"""From a verdict on the free vector to estimates, errors and words on the user's scale."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy

from ..atoms.search import Found
from ..atoms.unsolved import unsolved
from ..common import Floats, Mask, listing
from ..constraints import AT_A_LIMIT
from ..curvature.interface import Interior
from ..curvature.undetermined import Undetermined
from ..latent.marginal import Marginal
from ..matrices import Matrix, in_units, row_norms
from ..objective.core import Objective
from ..objective.faces import Face
from ..objective.generic import generic
from ..objective.terms import DataTerm
from ..solvers.loop import Run, Stop
from ..solvers.options import Solver
from ..verdict.status import BlockRoots, Cause, Status, Verdict
from . import inner
from .blocks import BlockRoot, by_blocks
from .covariance import Estimability, Factored, Implicit
from .optima import Optima
from .outcome import Outcome
from .precision import Precision
from .problem import Fingerprint, Problem
from .record import Solution
from .result import Fit

_AT_REST = 1e-6  # in the loss, between a limit and a point of rest beside it
_STILL = 1e-7  # of what an entry would move by with no atom to hold it
_ROUNDINGS = 1e3  # of the largest entry of its leaf, within which one that is held is zero
_REASONS = {
    Stop.IMPATIENT: "the held-out loss had ceased to fall",
    Stop.CALLED_OFF: "the callback said so",
    Stop.OUT_OF_STEPS: "that was the last",
}


class _UserScale:
    """Carries directions from the coordinates that the verdict saw to the user's entries."""

    def __init__(self, objective: Objective, outcome: Outcome) -> None:
        self._objective = objective
        self._x = outcome.run.x
        self._active = outcome.active
        verdict = outcome.verdict
        layout = objective.program.layout
        self.held, self.on_kinks, self.still, binding = np.zeros((4, len(layout.fixed)), bool)
        if verdict.held is not None:
            self.held[verdict.held] = True
        if verdict.surface is not None:
            self.still = self._still_entries(verdict.surface.still)
            self.on_kinks = layout.entries_of(verdict.surface.on_kinks)
            binding = layout.entries_of(verdict.surface.binding)
            self.held |= binding & self.still
        blamed = verdict.findings.get(verdict.cause)
        self.flagged = self.held | binding
        if blamed is not None and not verdict.status.proper:
            self.flagged = self.moved(blamed)

    def _still_entries(self, still: Mask) -> Mask:
        """Where a constraint ties entries together, one may be constant though no coordinate is."""
        layout = self._objective.program.layout
        face = self._active
        entries = ~layout.entries_of(~still) & layout.entries_of(still)
        if isinstance(face, Face) and not all(
            leaf.constraint.elementwise for leaf in layout.leaves
        ):
            jacobian = self._jacobian(np.ones(len(still), bool))
            moves = row_norms(jacobian @ face.in_units)
            entries |= moves < _STILL * row_norms(jacobian, face.unit)
        return entries

    def in_full(self, directions: np.ndarray | None) -> np.ndarray:
        if directions is None:
            return np.empty((self._objective.size, 0))
        return directions if self._active is None else self._active.embed(directions)

    def movable(self, solvable: Mask) -> Mask:
        """The free coordinates that these move."""
        if isinstance(self._active, Face):
            return row_norms(self._active.basis, 1.0 * solvable) > 0
        return self.in_full(solvable)

    def push(self, directions: Floats | None) -> tuple[Floats, Floats]:
        return self._objective.push(self._x, self.in_full(directions))

    def moved(self, directions: Floats) -> Mask:
        coordinates = np.any(self.in_full(directions), axis=1)
        layout = self._objective.program.layout
        return layout.entries_of(coordinates, lambda: self.push(directions)[1])

    def sparse_part(self, verdict: Verdict) -> BlockRoot | Precision | None:
        if verdict.local is not None:
            return self._block_root(verdict.local)
        return verdict.interior and self._precision(verdict.interior)

    def _block_root(self, roots: BlockRoots) -> BlockRoot:
        free_root = self.in_full(roots.root)
        in_blocks = by_blocks(free_root, self.in_full(roots.of_coordinate))
        root = self._jacobian(np.asarray(free_root.any(axis=1))) @ in_blocks
        return BlockRoot(root, root, free_root)

    def _precision(self, interior: Interior) -> Precision:
        sparsity = interior.sparsity
        values = sparsity.holding(interior.values, interior.solved)
        if isinstance(self._active, Face):
            basis = in_units(scipy.sparse.csr_array(self._active.basis), 1.0 * interior.solved)
            jacobian = self._jacobian(~self._active.is_still) @ basis
            on_face = Precision(
                sparsity.pattern.keys, values, sparsity.kinds, jacobian, interior.solved
            )
            return replace(on_face, basis=basis).factored_as(interior.factor)
        solved = self.in_full(interior.solved)
        if self._active is None:
            given = sparsity.pattern.keys, values, sparsity.kinds, self._jacobian(solved), solved
            return Precision(*given).factored_as(interior.factor)
        whole = self._objective.sparsity
        assert whole is not None
        in_whole = np.zeros(whole.pattern.length)
        in_whole[whole.among(self._active.index)[1]] = values
        values = whole.holding(in_whole, solved)
        return Precision(whole.pattern.keys, values, whole.kinds, self._jacobian(solved), solved)

    def _jacobian(self, moving: Mask) -> Matrix:
        objective = self._objective
        return objective.program.jacobian(objective.context, self._x, moving)

    def undetermined(self, free: Undetermined) -> Undetermined:
        unit = self.push((free.unit * generic(len(free.unit)))[:, None])[1][:, 0]
        return Undetermined(self.push(free.directions)[1], np.abs(unit), free.tolerance)


def report(
    problem: Problem, solver: Solver | None, outcome: Outcome, optima: Optima | None = None
) -> Fit:
    """`outcome` as the user is to see it."""
    objective = problem.objective
    run, verdict, _ = outcome
    layout = objective.program.layout
    scale = _UserScale(objective, outcome)

    held = scale.held
    flagged = scale.flagged
    zeros = scale.still & ~held & ~scale.on_kinks
    if objective.l1_mask is not None and verdict.surface is None:
        zeros = layout.entries_of(objective.l1_mask & (run.x == 0))
    missing = held | (flagged & (not verdict.status.proper)) | zeros | scale.on_kinks
    estimability = None
    conditional = None if verdict.factor is None else inner.conditional(objective, run.x)
    if verdict.undetermined is not None:
        missing |= scale.moved(verdict.undetermined.cleaned)
        undetermined = scale.undetermined(verdict.undetermined)
        if conditional is not None:
            unit = np.hypot(undetermined.unit, np.sqrt(conditional.variances))
            undetermined = undetermined._replace(unit=unit)
            missing |= layout.latent & undetermined.cleaned.any(axis=1)
        estimability = Estimability(missing & ~held & ~zeros & ~scale.on_kinks, undetermined)

    theta, root = scale.push(verdict.factor)
    theta = _exact(objective, outcome, scale, theta)
    fingerprint = Fingerprint.of(verdict)
    covariance: Factored | Implicit
    if verdict.solvable is not None and verdict.status is not Status.NOT_CONVERGED:
        gaps = missing, scale.movable(verdict.solvable), estimability
        on_a_face = isinstance(outcome.active, Face)
        covariance = Implicit(problem.recipe, run.x, *gaps, fingerprint, on_a_face)
    elif verdict.factor is None:
        covariance = Factored(root, ~layout.fixed, scale.in_full(None))
    else:
        sparse = conditional or scale.sparse_part(verdict)
        free_root = scale.in_full(verdict.factor)
        covariance = Factored(root, missing, free_root, None, sparse, estimability)

    for losses in (run.history, run.validation):
        if losses is not None:
            losses.flags.writeable = False
    return Fit(
        model=problem.model,
        data=problem.given.data,
        weights=problem.given.weights,
        solver=solver,
        loss=float(verdict.value),
        loglik=objective.penalty(run.x) - float(verdict.value),
        history=run.history,
        status=verdict.status,
        message=_message(objective, outcome, scale),
        flagged=layout.named(flagged),
        _solution=Solution(
            layout=layout,
            x=run.x,
            theta=theta,
            init=problem.init,
            options=problem.options,
            total_weight=observations(objective, sampling=False),
            strength=objective.strength,
            zeros=zeros,
            distance=verdict.distance,
            covariance=covariance,
            covariance_kind=_covariance_kind(objective),
            fingerprint=fingerprint,
            flat_leaves=objective.program.flat if isinstance(objective, Marginal) else (),
            groups=problem.given.groups,
            headings=tuple({h: h for s in problem.dataset.sections for h in s.table.headings if h}),
            optima=optima,
            on_kinks=scale.on_kinks if scale.on_kinks.any() else None,
            validation_history=run.validation,
            snapshot=problem.snapshot,
            multipliers=_multipliers(objective, verdict),
            restrictions=0 if verdict.surface is None else verdict.surface.restrictions,
        ),
    )


def _exact(objective: Objective, outcome: Outcome, scale: _UserScale, theta: Floats) -> Floats:
    """On any limit where the loss is finite, and with 0 for what is held within rounding of it."""
    run, verdict, _ = outcome
    layout = objective.program.layout
    if verdict.limits and verdict.status.proper:
        ray = np.zeros(len(verdict.x))
        for exit in verdict.limits:
            ray[exit.coordinates] += exit.sign
        far = run.x + AT_A_LIMIT * scale.in_full(ray)
        if abs(objective.value(far) - verdict.value) <= _AT_REST + verdict.margin:
            limits = objective.program.push(objective.context, far, np.empty((len(far), 0)))[0]
            theta = np.where(layout.latent, theta, limits)
    for leaf in layout.leaves:
        if not leaf.constraint.elementwise and scale.still[leaf.entries].any():
            own = theta[leaf.entries]
            noise = _ROUNDINGS * objective.epsilon * np.abs(own).max()
            own[scale.still[leaf.entries] & (np.abs(own) < noise)] = 0
    return theta


def _multipliers(objective: Objective, verdict: Verdict) -> tuple[Floats, ...]:
    """For each rule, the slope of the least loss in its `value`."""
    program = objective.program
    sizes = [np.prod(shape, dtype=int) for shape in program.rule_shapes]
    flat = np.full(sum(sizes), np.nan) if verdict.surface is None else verdict.surface.multipliers
    parts = zip(np.split(flat, np.cumsum(sizes)), program.rule_shapes, program.rule_sides)
    return tuple(0.0 - side * part.reshape(shape) for part, shape, side in parts)


def explanation(objective: Objective, outcome: Outcome) -> str:
    """The message that a fit with this outcome has."""
    return _message(objective, outcome, _UserScale(objective, outcome))


def _message(objective: Objective, outcome: Outcome, scale: _UserScale) -> str:
    run, verdict, _ = outcome
    if verdict.cause is Cause.STOPPED:
        return verdict.cause.explanation.format(account=_account(run))
    if not verdict.findings and verdict.complete and not scale.on_kinks.any():
        return verdict.cause.explanation
    flagged = objective.program.layout.labelled(scale.flagged)
    known = 0 < verdict.distance < np.inf
    distance = f"about {verdict.distance:.2g} standard errors" if known else "some way"
    words = {"names": listing(flagged), "distance": distance, "ends": ""}
    if verdict.surface is not None and verdict.surface.ends is not None:
        ends = sorted(
            objective.push(x, np.empty((len(x), 0)))[0][scale.flagged].tolist()
            for x in verdict.surface.ends
        )
        words["ends"] = ", from {} to {}".format(*map(_point, ends))
    explained = verdict.cause.explanation.format(**words)
    message = " ".join([explained, *_remarks(objective, verdict, scale)])
    rounded = objective.program.dtype == np.float32
    if rounded and not verdict.status.proper and "float32" not in message:
        message += " float32 may be unable to confirm the answer: try dtype='float64'."
    return message


def _remarks(objective: Objective, verdict: Verdict, scale: _UserScale) -> Iterator[str]:
    """What else the user should know, beyond the verdict's cause."""
    if scale.on_kinks.any() and (verdict.status.proper or verdict.cause is Cause.INTERVAL):
        yield (
            f"Kinks in `nll` set {listing(objective.program.layout.labelled(scale.on_kinks))}, so "
            "the Hessian gives no standard error there: use `ml.bootstrap`."
        )
    if not verdict.complete and verdict.status is not Status.NOT_CONVERGED:
        yield (
            "The Hessian is too large to form and too ill-conditioned to search, so "
            "identification was not tested."
        )
    if verdict.cause is Cause.COLLAPSES and inner.has_effects_in_prior(objective, scale.flagged):
        yield (
            "If this is the scale of random effects, its collapse comes from estimating them "
            "under `log_prior`. Integrate them out instead, with `ml.Latent`."
        )
    if verdict.status is Status.NOT_CONVERGED:
        yield from _left_unsolved(objective)


def _left_unsolved(objective: Objective) -> Iterator[str]:
    functions = objective.program.functions
    named = [*(("nll", each) for each in functions.nlls), *functions.of_params, *functions.rules]
    for name, words in {name: w for name, each in named if (w := unsolved(each))}.items():
        yield f"`{name}` uses {' and '.join(words.values())}, whose kinks are not solved."
    for name, excess in functions.rules:
        found = Found.of(excess)
        if found and found.has_plain_kinks:
            yield (
                f"`{name}` has a kink, and a rule must be smooth. Write `abs(b) <= t` as two "
                "rules, or make the kink a prior."
            )
    in_rows = any(term.formula.atoms and term.formula.atoms.are_terms for term in objective.data)
    if in_rows and (objective.facts.latent or objective.lockstep):
        yield (
            "Kinks in `nll` are solved in one process and with no latent variables. Otherwise, use "
            "a smooth loss such as Huber's or the squared hinge."
        )


def _account(run: Run) -> str:
    """Words for why and where a watched run stopped."""
    words = f"after epoch {run.steps}, because {_REASONS.get(run.stop, 'it made no more progress')}"
    if run.chosen == -1:
        return words
    return f"{words}. The parameters are those of epoch {run.chosen}, the best on `validation`"


def _point(values: list[float]) -> str:
    shown = listing([f"{value:.8g}" for value in values])
    return shown if len(values) == 1 else f"({shown})"


def observations(objective: Objective, sampling: bool) -> float:
    """n, which counts rows. A frequency counts as so many of them."""
    return sum(_observations(term, sampling) for term in objective.data)


def _observations(term: DataTerm, sampling: bool) -> float:
    """NaN where a joint `nll`'s data have several lengths, and its terms match none of them."""
    if sampling and term.rows.table.weights is not None:
        return term.rows.counted * term.section.rows_a_unit
    if not (term.section.joint and term.section.has_data):
        return term.count
    lengths = {column.shape[0] for column in term.rows.table.columns if column.shape} or {1}
    if len(lengths) > 1:
        lengths &= set(term.formula.shape)
    return float(lengths.pop()) if lengths else np.nan


def _covariance_kind(objective: Objective) -> str:
    kind = "inverse Hessian of the loss" if objective.program.prior else "observed information"
    return kind + ", from finite differences of the gradient" * objective.by_differences
