"""From a `Problem` to a `Fit`, and back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ..common import Floats, TooLargeError, whole_number
from ..latent.integration import Integration
from ..latent.marginal import Marginal
from ..linalg.threads import one_blas_thread, threads_for
from ..objective import checks, queries, scaling
from ..objective.core import Objective
from ..objective.terms import DataTerm
from ..plan import Method
from ..progress import Progress
from ..solvers.options import SGD, Callback, Newton, Solver, is_optax_sgd
from ..verdict.limits import TRAVELLED
from ..verdict.status import Cause, Status
from . import inner
from .float32 import needs_float64, without_float64
from .optima import Basins, Optima
from .outcome import Outcome
from .poles import at_a_pole
from .problem import Problem
from .refining import refined, with_error
from .report import report
from .result import Fit
from .search import Search, as_needed_by
from .starts import feasible
from .training import train

_NEAR, _FAR = 2, 3  # further starts: in one row's standard errors, and in the whole spread
_MOST_STARTS = 100_000
_HALVINGS = 30  # of the move to a further start, until the loss there is finite
_BY_WAY_OF_GRADIENTS = Method.SAMPLE_THEN_NEWTON, Method.LBFGS_THEN_NEWTON


def solve(
    problem: Problem,
    solver: Solver | None,
    progress: Progress,
    starts: int = 1,
    seed: int = 0,
    callback: Callback | None = None,
) -> Fit:
    """Check the start, search from it and from any further ones, and report the best.

    `callback` stands for that of `solver`.
    """
    check_solver(problem, solver, repeated=check_starts(starts) > 1)
    objective = problem.objective
    problem = replace(problem, start=feasible(objective, problem.start))
    seed = whole_number("seed", seed, least=0)
    if (
        solver is None
        and objective.plan.method in _BY_WAY_OF_GRADIENTS
        and not objective.facts.piecewise
    ):
        for term in objective.terms:
            if isinstance(term, DataTerm):
                term.compile((queries.hessian, queries.gradient, queries.value), problem.start)
    if isinstance(objective, Marginal) and objective.integral.is_refined:
        objective.integral.use(Integration())  # on a path, the fit before has left its own
    hopeless = inner.without_a_start(objective, problem.start)
    if not np.isfinite(objective.with_l1_by_autodiff().penalty(problem.start)):
        hopeless = at_a_pole(objective, problem.start) or hopeless
    if hopeless is not None:
        return report(problem, solver, hopeless)
    if isinstance(solver, SGD) and problem.model.keyed:
        keyed = objective.program.keyed(problem.snapshot, problem.dataset.sections)
        objective = replace(objective, keyed=keyed)
    if isinstance(solver, SGD) and solver._is_watched:
        with _blas_threads(objective, solver):
            outcome = train(replace(problem, objective=objective), solver, callback, seed, progress)
        return _checked(problem, report(problem, solver, outcome))
    with _blas_threads(objective, solver):
        brief = as_needed_by(solver, objective)
        value = checks.check_start(brief, problem.start, solver is not None and objective.size > 0)
        search = Search(objective, problem.start, value, progress, seed)
        searched = partial(_best_of_starts, search, solver, starts)
        best, optima, error = refined(objective, searched, problem.start)
    if needs_float64(objective, best):
        # SGD's steps may have been stored, and are not to be taken twice.
        finer = None if isinstance(solver, SGD) else problem.in_float64()
        if finer is not None:
            return solve(finer, solver, progress, starts, seed)
        best = without_float64(best)
    fit = report(problem, solver, inner.explained(objective, best), optima)
    return _checked(problem, with_error(fit, error))


def _blas_threads(objective: Objective, solver: Solver | None) -> AbstractContextManager[None]:
    """One, where more would only spin on the cores that XLA or a sparse factor needs."""
    if is_optax_sgd(solver):
        return one_blas_thread()
    sparsity = objective.sparsity
    return nullcontext() if sparsity is None else threads_for(sparsity.widest_dense)


def _best_of_starts(
    search: Search, solver: Solver | None, starts: int, earlier: Outcome | None
) -> tuple[Outcome, Optima | None]:
    best = search.after(earlier) if earlier and solver is None else search.by(solver)
    if not best.run.steps and best.verdict.cause is Cause.EDGE:
        checks.check_gradient(search.objective, search.start)
    return with_other_starts(search, solver, best, starts)


def with_other_starts(
    search: Search, solver: Solver | None, best: Outcome, starts: int
) -> tuple[Outcome, Optima | None]:
    """The best of so many starts in all, given the first's outcome; and the optima they reach."""
    basins = Basins(search.objective)
    basins.add(best)
    for start, value in _other_starts(search, best, starts - 1):
        rival = replace(search, start=start, start_value=value).by(solver)
        basins.add(rival)
        if rival.improves_on(best, search.start, proper_first=True):
            best = rival
    return best, basins.ranked(best) if starts > 1 else None


def _checked(problem: Problem, fit: Fit) -> Fit:
    """An index or a branch may depend on the parameters, and so be at fault only now."""
    if fit.status is not Status.NOT_CONVERGED:
        checks.check_functions(problem.objective, fit._solution.theta, at_start=False)
    return fit


def check_starts(starts: int) -> int:
    starts = whole_number("starts", starts)
    if starts > _MOST_STARTS:
        raise TooLargeError(
            f"`starts` is {starts:,}, and each is a whole fit that is kept in memory. The most is "
            f"{_MOST_STARTS:,}; a few dozen usually find every optimum, as `fit.optima` shows."
        )
    return starts


def problem_behind(fit: Fit, interior: bool = False) -> Problem:
    """The problem that `fit` solved, starting from its solution.

    With `interior`, what has reached a limit starts where it first did: beside a limit the loss is
    too level for a solver to find its way back.
    """
    solution = fit._solution
    data = fit._given
    # The estimates may lie too near a limit to be mapped back, so `init` is used.
    init = solution.layout.tree(np.where(solution.layout.latent, solution.theta, solution.init))
    problem = Problem.of(
        fit.model, init, *data, solution.layout.axes, solution.snapshot, **solution.options
    )
    problem = problem.with_strength(solution.strength)
    if solution.fingerprint is not None:
        solution.fingerprint.check(problem.objective, solution.x)
    return replace(problem, start=away_from_limits(problem, fit) if interior else solution.x)


def away_from_limits(problem: Problem, fit: Fit) -> Floats:
    """The fit's solution, but for what has gone far out on a log scale, which is at its start."""
    x = fit._solution.x
    travelled = np.abs(x - problem.start) > TRAVELLED
    return np.where(problem.objective.logarithmic & travelled & bool(fit.flagged), problem.start, x)


def check_solver(problem: Problem, solver: Solver | None, repeated: bool) -> None:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            "`solver` must be None, ml.Newton(), ml.LBFGS(), ml.GD() or ml.SGD(), not "
            f"{type(solver).__name__}. An Optax optimiser goes inside: ml.GD(optax.adam(0.01))."
        )
    model = problem.model
    dataset = problem.dataset
    if problem.objective.program.rules and not isinstance(solver, Newton | None):
        raise ValueError(
            f"ml.{type(solver).__name__}() cannot honour `subject_to`: its steps would leave the "
            "constraints. Use the default solver or ml.Newton()."
        )
    if isinstance(solver, SGD) and (dataset.is_joint or not dataset.observed):
        raise ValueError("SGD needs independent rows, which a joint model lacks. Use ml.GD().")
    if isinstance(solver, SGD) and problem.objective.lockstep and len(dataset.sections) > 1:
        raise ValueError("SGD on a model with parts runs within one process. Use ml.GD().")
    if isinstance(solver, SGD) and model.latent is not None:
        raise ValueError(
            "SGD needs a loss that is a sum over rows, which one with latent variables integrated "
            "out is not. Use the default solver, ml.LBFGS() or ml.GD()."
        )
    if isinstance(solver, SGD) and solver.checkpoint is not None and repeated:
        raise ValueError("One `checkpoint` cannot serve several fits or `starts`.")
    if isinstance(solver, SGD) and solver._is_watched and repeated:
        raise ValueError(
            "`validation`, `patience` and `callback` follow one run, and cannot serve several "
            "fits or `starts`. Call `ml.fit` for each."
        )


def _other_starts(search: Search, first: Outcome, count: int) -> Iterator[tuple[Floats, float]]:
    """Starts scattered at several scales, and drawn in until the loss is finite."""
    objective = search.objective
    given = search.start
    if not count or not objective.size:
        return
    rng = np.random.default_rng(search.seed)
    centre = first.run.x if first.verdict.status.proper else given
    one_row = scaling.units(objective, centre) * np.sqrt(objective.count)
    spread = np.maximum(np.maximum(np.abs(given), np.abs(centre - given)), one_row)
    spread = np.where(objective.logarithmic, 1.0, spread)
    kinds = (given, spread), (centre, np.minimum(_NEAR * one_row, spread)), (given, _FAR * spread)
    for k in range(count):
        origin, scale = kinds[k % len(kinds)]
        move = rng.normal(size=objective.size) * scale
        for _ in range(_HALVINGS):
            with suppress(ValueError):  # no feasible point was found from there
                start = feasible(objective, origin + move)
                value = objective.value(start)
                if np.isfinite(value):
                    yield start, value
                    break
            move /= 2
