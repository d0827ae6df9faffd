"""From a verdict on the free vector to estimates, errors and words on the user's scale."""

from collections.abc import Iterator

import numpy as np

from ..atoms.search import Found
from ..atoms.unsolved import unsolved
from ..common import Floats, listing
from ..constraints import AT_A_LIMIT
from ..latent.marginal import Marginal
from ..objective.core import Objective
from ..objective.tangents import Tangents
from ..objective.terms import DataTerm
from ..solvers.loop import Run, Stop
from ..solvers.options import Solver
from ..verdict.status import Cause, Status, Verdict
from . import inner
from .covariance import Estimability, Factored, Implicit
from .optima import Optima
from .outcome import Outcome
from .problem import Fingerprint, Problem
from .record import Solution
from .result import Fit
from .user_scale import UserScale

_AT_REST = 1e-6  # in the loss, between a limit and a point of rest beside it
_ROUNDINGS = 1e3  # of the largest entry of its leaf, within which one that is held is zero
_REASONS = {
    Stop.IMPATIENT: "the held-out loss had ceased to fall",
    Stop.CALLED_OFF: "the callback said so",
    Stop.OUT_OF_STEPS: "that was the last",
}


def report(
    problem: Problem, solver: Solver | None, outcome: Outcome, optima: Optima | None = None
) -> Fit:
    """`outcome` as the user is to see it."""
    objective = problem.objective
    run, verdict, _ = outcome
    layout = objective.program.layout
    scale = UserScale(objective, outcome)

    held = scale.held
    flagged = scale.flagged
    zeros = scale.still & ~held & ~scale.on_kinks
    if objective.l1_mask is not None and verdict.surface is None:
        zeros = layout.entries_of(objective.l1_mask & (run.x == 0))
    missing = held | (flagged & (not verdict.status.proper)) | zeros | scale.on_kinks
    estimability = None
    conditional = None if verdict.factor is None else inner.conditional(objective, run.x)
    undetermined = verdict.undetermined and scale.undetermined(verdict.undetermined)
    if verdict.undetermined is not None:
        missing |= scale.moved(verdict.undetermined.cleaned)
    if conditional is not None:
        undetermined = inner.undetermined(objective, run.x, undetermined)
    if undetermined is not None:
        in_latent = layout.latent & undetermined.cleaned.any(axis=1)
        missing |= in_latent
        if verdict.cause is Cause.UNDETERMINED:
            flagged = scale.flagged = in_latent
        estimability = Estimability(missing & ~held & ~zeros & ~scale.on_kinks, undetermined)

    free_root = scale.in_full(verdict.factor)
    theta, root = objective.push(run.x, free_root)
    theta = _exact(objective, outcome, scale, theta)
    fingerprint = Fingerprint.of(verdict)
    covariance: Factored | Implicit
    if verdict.solvable is not None and verdict.status is not Status.NOT_CONVERGED:
        gaps = missing, scale.movable(verdict.solvable), estimability
        on_a_face = isinstance(outcome.face, Tangents)
        covariance = Implicit(problem.recipe, run.x, *gaps, fingerprint, on_a_face)
    elif verdict.factor is None:
        covariance = Factored(root, ~layout.fixed, free_root)
    else:
        sparse = conditional or scale.sparse_part(verdict)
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
            options=inner.options(objective, problem.options),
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
            multipliers=_multipliers(objective, outcome),
            restrictions=0 if verdict.surface is None else verdict.surface.restrictions,
            edf=inner.degrees_of_freedom(objective, run.x, conditional),
        ),
    )


def _exact(objective: Objective, outcome: Outcome, scale: UserScale, theta: Floats) -> Floats:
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


def _multipliers(objective: Objective, outcome: Outcome) -> tuple[Floats, ...]:
    """For each rule, the slope of the least loss in its `value`."""
    program = objective.program
    surface = outcome.verdict.surface
    on_latent = program.is_on_latent
    flat = np.full(len(on_latent), np.nan)
    if surface is not None:
        flat[~on_latent] = surface.multipliers
    if on_latent.any():
        flat[on_latent] = -inner.multipliers(objective, outcome.run.x)
    rules = enumerate(zip(program.rule_shapes, program.rule_sides))
    return tuple(
        0.0 - side * flat[program.rule_of_number == k].reshape(shape) for k, (shape, side) in rules
    )


def explanation(objective: Objective, outcome: Outcome) -> str:
    """The message that a fit with this outcome has."""
    return _message(objective, outcome, UserScale(objective, outcome))


def _message(objective: Objective, outcome: Outcome, scale: UserScale) -> str:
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


def _remarks(objective: Objective, verdict: Verdict, scale: UserScale) -> Iterator[str]:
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
