"""Running the chosen solver, or the plan's, and reaching a verdict on where it stopped."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ..common import Floats, TooLargeError
from ..latent import barrier
from ..latent.marginal import Marginal
from ..objective import rounding
from ..objective.atoms import Atoms
from ..objective.core import Objective
from ..objective.generic import off_zero
from ..plan import LOOK_AHEAD_LIMIT, MATRIX_LIMIT, Method
from ..progress import Progress
from ..solvers import approach, descent, lbfgs, stochastic
from ..solvers.loop import Run, Stop
from ..solvers.options import GD, LBFGS, SGD, Newton, Solver, is_optax_sgd
from ..solvers.watch import Watch
from ..verdict.judgement import judge
from ..verdict.plain import plain_minimum
from ..verdict.status import Cause, Status, Verdict
from . import atoms as with_atoms
from .charted import charted_minimum, doubted
from .outcome import Outcome, explained, judged
from .poles import at_a_pole
from .retries import ROUGH, Retries
from .valleys import growing_without_end

# Distances in standard errors.
SGD_DISTANCE = 0.1  # what SGD's noise is allowed to leave
_LAST_STEP = 5e-4  # a Newton step this short does not change the Hessian, so it comes for free
_LAST_STEPS = _LAST_STEP, 1e-2  # nor does a longer one, beside what rounding does to it
_NEAR, _NEAR_A_LIMIT = 1e-4, 0.03  # beside a limit the loss is linear, so its gap overstates them
_PLAINLY_FAR = 1.0  # from where there is no more to say of a run than that it is short
_LBFGS_DISTANCE = 1e-5  # from where Newton's method takes over

_DEGENERATE = Status.NOT_IDENTIFIED, Status.BOUNDARY
_FAULTS_OF_THE_LOSS = Cause.KINK, Cause.WRONG_DERIVATIVES, Cause.STEPS

_LOOK_AHEAD_STEPS = 300
_LBFGS_STEPS = 200
_MARGINAL_STEPS = 600  # there a Hessian takes two gradients for each parameter


@dataclass(frozen=True)
class Search:
    objective: Objective
    start: Floats
    start_value: float
    progress: Progress
    seed: int = 0
    stops_at_atoms: bool = False  # smooth steps get no second try from a kink or an edge
    earlier: Outcome | None = None  # the minimum of a loss much like this one, to go on from

    def by(self, solver: Solver | None) -> Outcome:
        if isinstance(solver, Newton | None):
            outcome = self._after_knots(solver)
        else:
            outcome = self._as_if_smooth(solver)
        if outcome.verdict.status.proper or outcome.verdict.cause is Cause.ROUNDED:
            return outcome
        if self.objective.facts.sorts and outcome.verdict.status is Status.NOT_IDENTIFIED:
            # Across such a kink the curvature has no bound, and beside that all the rest is none.
            outcome = outcome._replace(verdict=outcome.verdict.also(Cause.KINK))
        if outcome.verdict.status is not Status.UNBOUNDED:
            outcome = growing_without_end(self.objective, outcome.run, self.start) or outcome
        return at_a_pole(self.objective, outcome.run.x, outcome.run) or outcome

    def after(self, earlier: Outcome) -> Outcome:
        """The default solver, from the minimum of a loss that was much like this one."""
        outcome = replace(self, earlier=earlier).by(None)
        return outcome._replace(run=outcome.run.after(earlier.run))

    def _after_knots(self, solver: Newton | None) -> Outcome:
        objective = self.objective
        x = None
        if with_atoms.may_have_knots(objective) and (solver is None or solver.max_steps is None):
            with suppress(TooLargeError):
                x = with_atoms.with_knots_held(objective, self.start)
        if x is None or not (value := objective.value(x)) < self.start_value:
            return self._with_atoms(solver)
        best = replace(self, start=x, start_value=value)._with_atoms(solver)
        first = Run(x, np.array([self.start_value, value]), Stop.FINISHED)
        best = best._replace(run=best.run.after(first))
        if best.verdict.status.proper or not objective.plan.thorough:
            return best
        rival = self._with_atoms(solver)
        return rival if rival.improves_on(best, self.start) else best

    def _with_atoms(self, solver: Newton | None) -> Outcome:
        """They are solved for at once, or else when smooth steps have failed."""
        objective = self.objective
        steps = None if solver is None else solver.max_steps
        atoms = Atoms.of(objective) if objective.facts.piecewise else None
        first = atoms and with_atoms.solved(atoms, self.start, self.start, steps, self.progress)
        if first and (first.is_settled or first.run.steps == steps or objective.has_rules):
            return first
        if first and not objective.plan.thorough:
            return first
        smooth = replace(self, stops_at_atoms=objective.may_have_atoms)._as_if_smooth(solver)
        if smooth.verdict.status is Status.NOT_CONVERGED and smooth.run.steps != steps:
            x = smooth.run.x if np.isfinite(smooth.verdict.value) else self.start
            onward = self._ahead(x, steps, self.progress)
            if onward and not smooth.improves_on(onward, self.start):
                smooth = onward._replace(run=onward.run.after(smooth.run))
            elif objective.may_have_atoms and smooth.verdict.cause in ROUGH:
                smooth = self._as_if_smooth(solver)
        return first if first and first.improves_on(smooth, self.start) else smooth

    def _ahead(self, x: Floats, steps: int | None, progress: Progress) -> Outcome | None:
        """The bottom that atoms have kept a run from, if they are few enough to solve for."""
        atoms = Atoms.of(self.objective)
        with suppress(TooLargeError):
            found = atoms and with_atoms.solved(atoms, x, self.start, steps, progress)
            return found if found and found.is_settled else None
        return None

    def _as_if_smooth(self, solver: Solver | None) -> Outcome:
        objective, x = self._entry(solver)
        progress = self.progress
        if not objective.size:
            return judged(objective, Run(x, np.array([self.start_value]), Stop.FINISHED), x)
        match solver:
            case None:
                return self._by_default(x)
            case Newton(max_steps=steps) if objective.plan.method is Method.TRUNCATED_NEWTON:
                return self._newton.locally(
                    x, objective.plan.newton_steps if steps is None else steps
                )
            case Newton(max_steps=steps):
                is_whole = objective.l1_mask is None and objective.sparsity is None
                if is_whole and objective.size > MATRIX_LIMIT:
                    raise TooLargeError(
                        f"Newton's method would need a {objective.size:,} × {objective.size:,} "
                        "Hessian. Use ml.LBFGS() or the default solver."
                    )
                return self._newton.exhaustively(x, steps)
            case LBFGS(max_steps=steps):
                steps = lbfgs.DEFAULT_STEPS if steps is None else steps
                run = self._by_lbfgs(x, steps, enough=0.0)
            case GD(optimizer=None, steps=steps):
                run = descent.solve(
                    objective, x, descent.UNTUNED_STEPS if steps is None else steps, progress
                )
            case GD(optimizer=optimizer, steps=steps) if optimizer is not None:
                run = descent.follow(
                    objective,
                    x,
                    optimizer,
                    descent.GIVEN_STEPS if steps is None else steps,
                    progress,
                )
            case SGD():
                run = self.by_epochs(solver, Watch())
        allowed = SGD_DISTANCE if isinstance(solver, SGD) else 0.0
        return self._cut_short(run, solver, allowed) or self.investigated(run, allowed)

    def _cut_short(self, run: Run, solver: Solver | None, allowed: float) -> Outcome | None:
        """A run that ran out of steps on its way down needs no diagnosis, if that would be dear."""
        objective = self.objective
        is_wide = objective.size > objective.plan.cheap_hessian
        is_dear = is_wide or not objective.plan.thorough
        last = run.history[run.chosen]
        is_ordinary = last > rounding.RUNAWAY and not self.has_soared(run)
        if not (run.stop is Stop.OUT_OF_STEPS and is_dear and is_ordinary):
            return None
        distance = max(allowed, _NEAR_A_LIMIT) if is_wide else _PLAINLY_FAR
        if not lbfgs.can_go_lower(as_needed_by(solver, objective), run, distance):
            return None
        verdict = Verdict(run.x, last, {Cause.OUT_OF_STEPS: None})
        if is_wide or objective.l1_mask is not None:
            return Outcome(run, verdict)
        how = objective.logarithmic, objective.count, objective.epsilon
        plain = plain_minimum(objective.values, run.x, objective.hessian(run.x), None, *how)
        if plain.conditioned:
            verdict = verdict._replace(
                distance=float(plain.distance), factor=np.asarray(plain.factor)
            )
        return Outcome(run, verdict)

    def by_epochs(self, solver: SGD, watch: Watch) -> Run:
        objective, x = self._entry(solver)
        if objective.size:
            given = self.start_value, self.seed, self.progress, watch
            return stochastic.solve(as_needed_by(solver, objective), x, solver, *given)
        watch.note(x, watch.held_out_loss(x))
        return watch.result(x, [self.start_value], Stop.FINISHED)

    def _entry(self, solver: Solver | None) -> tuple[Objective, Floats]:
        """The loss and the start as `solver` is to see them."""
        if getattr(solver, "optimizer", None) is not None:
            return self.objective.with_l1_by_autodiff(), self.start
        if self.earlier:
            return self.objective, self.earlier.run.x
        smooth = self.objective.l1_mask is None
        return self.objective, off_zero(self.start) if smooth else self.start

    @property
    def _newton(self) -> Retries:
        return Retries(self.objective, self.start, self.progress, self.seed, self.stops_at_atoms)

    def _by_lbfgs(self, x: Floats, steps: int, enough: float) -> Run:
        objective = self.objective
        earlier = self.earlier
        if earlier and earlier.face is None and (root := earlier.verdict.factor) is not None:
            metric = root @ root.T
            return lbfgs.descend(objective, x, metric, _LBFGS_STEPS, self.progress, enough)[1]
        if isinstance(objective, Marginal) and objective.l1_mask is None:
            return barrier.solve(objective, x, steps, self.progress, enough)
        return lbfgs.solve(objective, x, steps, self.progress, enough)

    def _by_default(self, x: Floats) -> Outcome:
        objective = self.objective
        l1_mask = self.objective.l1_mask
        basis = None
        match objective.plan.method:
            case Method.LBFGS:
                return self._as_if_smooth(LBFGS())
            case Method.TRUNCATED_NEWTON:
                return self._as_if_smooth(Newton())
            case Method.NEWTON:
                # All that is not zero would enter the first working set.
                if l1_mask is not None and np.count_nonzero(x) > objective.plan.dense_limit:
                    x = x * ~l1_mask
                return self._newton.exhaustively(x, None)
            case Method.LBFGS_THEN_NEWTON if isinstance(objective, Marginal):
                run = self._by_lbfgs(x, _MARGINAL_STEPS, _LBFGS_DISTANCE)
            case Method.LBFGS_THEN_NEWTON:
                run = approach.between_hessians(
                    objective, x, self.start_value, _LAST_STEP, self.progress
                )
                if run.evaluation is None:
                    return self._finished(run)
            case Method.SAMPLE_THEN_NEWTON:
                run, basis = approach.by_sampling(
                    objective, x, self.start_value, _LAST_STEP, self.seed, self.progress
                )
        allowed = np.clip(np.sqrt(rounding.SAFETY * objective.noise(run.x)), *_LAST_STEPS)
        charted = charted_minimum(objective, run, allowed)
        if charted:
            return charted
        here = run.evaluation or objective.hessian(run.x)
        verdict = judge(objective, run.x, self.start, here, allowed=allowed, thorough=False)
        is_done = verdict.cause in (Cause.MINIMUM, Cause.AT_LIMIT)
        is_done |= objective.by_differences and Outcome(run, verdict).is_exactly_flat
        if is_done and verdict.factor is not None:
            at_rest = objective.gradient(verdict.x) if verdict.limits else here
            step = verdict.factor @ (at_rest.gradient @ verdict.factor)
            return Outcome(run._replace(x=verdict.x - step, evaluation=None), verdict)
        growing = growing_without_end(objective, run, self.start)
        if growing or verdict.cause is Cause.COLLAPSES:
            return growing or Outcome(run, verdict)
        return self._finished(run, basis)

    def _finished(self, run: Run, basis: Floats | None = None) -> Outcome:
        """By Newton's method, from where gradients have come."""
        outcome = doubted(self.objective, self._newton.exhaustively(run.x, None, basis))
        return outcome._replace(run=outcome.run.after(run))

    def has_soared(self, run: Run) -> bool:
        first, last = run.history[[0, -1]]
        return bool(last - first > max(abs(first), self.objective.count))

    def investigated(self, run: Run, allowed: float) -> Outcome:
        """Judge a gradient method's answer, which stays exactly as it is.

        Such methods seldom get far enough to show a limit, an escape or a ridge for what it is,
        so Newton's method looks ahead, and what it finds is reported if it lies close by.
        """
        if self.objective.is_deferred:
            return replace(self, objective=self.objective.analysed()).investigated(run, allowed)
        objective = self.objective
        first = run.history[0]
        last = run.history[run.chosen]
        if self.has_soared(run) or (run.stop is Stop.BLEW_UP and last >= first):
            return Outcome(run, Verdict(run.x, last, {Cause.BLEW_UP: None}))
        outcome = judged(objective, run, self.start, allowed, thorough=objective.plan.thorough)
        if outcome.verdict.cause is Cause.MINIMUM and not objective.has_rules:
            return outcome
        return self._beside_atoms(outcome, allowed) or self._beside_newton(outcome, allowed)

    def _beside_atoms(self, outcome: Outcome, allowed: float) -> Outcome | None:
        """The verdict on the optimum ahead, if atoms have kept a run from it."""
        run, verdict, _ = outcome
        objective = self.objective
        is_rough = objective.facts.piecewise or verdict.cause in ROUGH
        if not (objective.has_rules or (is_rough and not verdict.status.proper)):
            return None
        ahead = self._ahead(run.x, None, Progress())
        if ahead is None:
            return None
        last = run.history[run.chosen]
        gap = _gap(last, ahead.verdict)
        if gap > max(allowed, _NEAR):
            return Outcome(run, Verdict(run.x, last, {Cause.ZIGZAG: None}, gap))
        return Outcome(run, ahead.verdict._replace(value=last), ahead.face)

    def _beside_newton(self, outcome: Outcome, allowed: float) -> Outcome:
        run, verdict, _ = outcome
        if not self._can_look_ahead(outcome):
            return _as_reached(outcome, allowed)
        last = run.history[run.chosen]
        x = off_zero(run.x) if self.objective.l1_mask is None else run.x
        onward = Retries(self.objective, self.start, Progress())
        _, found, face = onward.locally(x, _LOOK_AHEAD_STEPS)
        gap = _gap(last, found)
        if found.status is Status.UNBOUNDED or found.cause in _FAULTS_OF_THE_LOSS:
            if gap > max(allowed, _NEAR_A_LIMIT):  # errors hold only where they were worked out
                found = found._replace(factor=None)
            return Outcome(run, found._replace(value=last), face)
        if found.status in _DEGENERATE:
            outcome = Outcome(run, found, face)
        elif verdict.status is not Status.NOT_CONVERGED:
            outcome = outcome._replace(verdict=_short(verdict, gap))
        return _as_reached(outcome, allowed)

    def _can_look_ahead(self, outcome: Outcome) -> bool:
        objective = self.objective
        if (outcome.face or objective).size > LOOK_AHEAD_LIMIT and objective.sparsity is None:
            return False
        is_plainly_far = _PLAINLY_FAR < outcome.verdict.distance < np.inf
        return objective.plan.thorough or not is_plainly_far


def as_needed_by(solver: Solver | None, objective: Objective) -> Objective:
    """SGD with an optimiser asks for only a few gradients of all the rows."""
    if is_optax_sgd(solver):
        is_open_ended = solver._is_watched or solver.checkpoint is not None
        return objective.for_checks(None if is_open_ended else solver.epochs)
    return objective


def _as_reached(outcome: Outcome, allowed: float) -> Outcome:
    """A verdict may be on a point further on, or at rest beside a limit. This is on the run's."""
    run, verdict, _ = outcome
    last = run.history[run.chosen]
    gap = _gap(last, verdict)
    at_limit = {Cause.AT_LIMIT, Cause.AT_WALL} & set(verdict.findings)
    is_near = gap <= max(allowed, _NEAR_A_LIMIT if at_limit else _NEAR)
    if not is_near and verdict.status in _DEGENERATE:
        verdict = _short(verdict, gap)
    if run.stop is Stop.BLEW_UP and verdict.status is Status.NOT_CONVERGED:
        verdict = verdict.also(Cause.BLEW_UP)
    return outcome._replace(verdict=explained(verdict, run)._replace(value=last))


def _short(verdict: Verdict, distance: float) -> Verdict:
    return verdict.also(Cause.SHORT)._replace(distance=distance, held=None, limits=())


def _gap(loss: float, lower: Verdict) -> float:
    """How far, in standard errors, a point with this `loss` is from a `lower` one."""
    return float(np.sqrt(2 * max(loss - lower.value - lower.margin, 0)))
