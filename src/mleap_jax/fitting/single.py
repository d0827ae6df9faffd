"""`fit`: check the input, build the objective, search, and report."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..common import Array, ConvergenceWarning, PyTree, full_precision, listing, whole_number
from ..data import Table, as_table
from ..model import Model
from ..names import Names
from ..objective import checks, scaling
from ..objective.core import Objective, as_dtype, program_for
from ..objective.kinks import off_zero
from ..objective.processes import Team
from ..objective.program import Program
from ..objective.rows import Rows
from ..parameters import flatten
from ..progress import Progress
from ..solvers.options import GD, SGD, Solver
from ..verdict.status import Cause
from .covariance import Factored, Implicit, push
from .result import Fit, Solution
from .search import Outcome, Search


def fit(
    model: Model,
    init: PyTree,
    data: PyTree,
    *,
    solver: Solver | None = None,
    weights: Array | None = None,
    fixed: Names | None = None,
    starts: int = 1,
    seed: int = 0,
    dtype: Any = "float64",
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Minimise the model's loss from `init`, and say whether the result can be believed.

    Args:
        model: the likelihood, prior and constraints.
        init: the start, any pytree of numbers or arrays, strictly inside its constraints.
        data: a tuple is unpacked into `nll`'s arguments; anything else is one argument.
        solver: `Newton`, `LBFGS`, `GD` or `SGD`; None chooses one that needs no tuning.
        weights: a frequency for each row.
        fixed: names of parameters to hold at their `init` values.
        starts: adds `starts - 1` perturbed starts and keeps the best proper optimum.
        seed: for those starts, for shuffling and for sampling rows.
        dtype: the precision in which rows are evaluated, "float64" or "float32".
        devices: JAX devices over which to split the rows.
        progress: show a bar; None does so on a terminal or in a notebook, after about 2 s.

    Warns:
        ConvergenceWarning: if the fit is not `converged`.
    """
    with full_precision():
        problem = Problem.of(model, init, data, weights, fixed=fixed, dtype=dtype, devices=devices)
        with progress_bar(progress, solver) as bar:
            result = problem.solve(solver, bar, starts=starts, seed=seed)
    if not result.converged:
        warnings.warn(f"{result.status}: {result.message}", ConvergenceWarning, stacklevel=2)
    return result


def progress_bar(show: bool | None, solver: Solver | None) -> Progress:
    if isinstance(solver, SGD):
        return Progress(show, "epoch", solver.epochs)
    return Progress(show, total=solver.steps + 1 if isinstance(solver, GD) and solver.steps else None)


@dataclass(frozen=True)
class Problem:
    """Checked input, with its objective. Use it within `full_precision`."""

    model: Model
    data: PyTree
    weights: Array | None
    options: dict[str, Any]
    objective: Objective
    start: Array
    init: Array  # the same, as the user's flat parameters

    @classmethod
    def of(cls, model: Model, init: PyTree, data: PyTree, weights: Array | None, **options: Any) -> "Problem":
        with Team(options["devices"]).together():
            table = as_table(data, weights, joint=getattr(model, "joint", False))
        return replace(cls.on_table(model, init, table, **options), data=data, weights=weights)

    @classmethod
    def on_table(cls, model: Model, init: PyTree, table: Table, **options: Any) -> "Problem":
        team, dtype = Team(options["devices"]), as_dtype(options["dtype"])
        joint = getattr(model, "joint", False)
        if joint and team.size > 1:
            raise ValueError("A joint model has no independent rows to split over `devices`.")
        with team.together():
            program, context, start = program_for(model, init, table, options["fixed"], dtype, team)
        team.check_agreement(start, table.width)
        objective = Objective(program, context, Rows(table, team, dtype, joint))
        return cls(model, None, None, options, objective, start, flatten(init)[0])

    @classmethod
    def behind(cls, fit: Fit, interior: bool = False) -> "Problem":
        """The problem that `fit` solved, starting from its solution.

        With `interior`, what has reached a limit starts where it first did: beside a limit the
        loss is too level for a solver to find its way back.
        """
        solution = fit._solution
        # The estimates may lie too near a limit to be mapped back, so `init` is used.
        problem = cls.of(fit.model, solution.layout.tree(solution.init), fit.data, fit.weights, **solution.options)
        objective = problem.objective
        if objective.context.strength is not None:
            objective = objective.with_strength(solution.strength)
        at_limit = objective.constrained & (np.abs(solution.x - problem.start) > 8) & bool(fit.flagged)
        return replace(problem, objective=objective, start=np.where(at_limit & interior, problem.start, solution.x))

    def on(self, table: Table) -> "Problem":
        """The same, on other rows."""
        if self.model.joint:  # their number is part of what is traced
            init = self.objective.program.layout.tree(self.init)
            return self.on_table(self.model, init, table, **self.options)
        old = self.objective.rows
        rows = Rows(table, old.team, old.dtype, old.joint)
        return replace(self, objective=replace(self.objective, rows=rows))

    def solve(self, solver: Solver | None, progress: Progress, starts: int = 1, seed: int = 0) -> Fit:
        check_solver(self.model, solver, whole_number("starts", starts))
        objective, seed = self.objective, whole_number("seed", seed, least=0)
        value = checks.check_start(objective, self.start)
        if solver is not None and objective.size:
            checks.check_gradient(objective, off_zero(self.start))
        best = Search(objective, self.start, value, progress, seed).by(solver)
        if not best.run.steps and best.verdict.cause is Cause.EDGE:
            checks.check_gradient(objective, off_zero(self.start))
        for start, value in self._other_starts(best, starts - 1, seed):
            rival = Search(objective, start, value, progress, seed).by(solver)
            ranks = [(not o.verdict.status.proper, o.verdict.value) for o in (rival, best)]
            best = rival if ranks[0] < ranks[1] else best
        return self._report(best, solver)

    def _other_starts(self, first: Outcome, count: int, seed: int) -> Iterator[tuple[Array, float]]:
        """Starts scattered at several scales, and drawn in until the loss is finite."""
        objective, rng = self.objective, np.random.default_rng(seed)
        if not count or not objective.size:
            return
        centre = first.run.x if first.verdict.status.proper else self.start
        one_row = scaling.units(objective, centre) * np.sqrt(objective.count)
        spread = np.maximum(np.maximum(np.abs(self.start), np.abs(centre - self.start)), one_row)
        spread = np.where(objective.constrained, 1.0, spread)
        for k in range(count):
            move = rng.normal(size=objective.size) * (spread, np.minimum(2 * one_row, spread), 3 * spread)[k % 3]
            for _ in range(30):
                start = (centre if k % 3 == 1 else self.start) + move
                if np.isfinite(value := objective.value(start)):
                    yield start, value
                    break
                move /= 2

    def _report(self, outcome: Outcome, solver: Solver | None) -> Fit:
        (run, verdict, face), objective = outcome, self.objective
        layout, x = objective.program.layout, run.x

        def in_full(directions: Array | None) -> Array:
            if directions is None:
                return np.empty((len(x), 0))
            return directions if face is None else face.embed(directions)

        def moved(directions: Array | None) -> Array:
            """The entries that move along any of these directions."""
            free = in_full(directions)
            return layout.entries_of(free.any(axis=1), lambda: push(objective, x, free)[1])

        held = np.zeros(len(layout.fixed), bool)
        held[[] if verdict.held is None else verdict.held] = True
        flagged = held if verdict.blamed is None else moved(verdict.blamed)
        zeros = np.zeros_like(held)
        if objective.kinked is not None:
            zeros = layout.entries_of(objective.kinked & (x == 0))
        missing = held | flagged | zeros
        if verdict.undetermined is not None:
            missing |= moved(verdict.undetermined)
        lazy = verdict.matrix_free and verdict.cause is Cause.MINIMUM
        if verdict.factor is None and not lazy:
            missing = ~layout.fixed

        def factored(factor: Array | None) -> tuple[Array, Factored]:
            free_root = in_full(factor)
            theta, root = push(objective, x, free_root)
            return theta, Factored(root, missing, free_root)

        def pull(gradient: Array) -> Array:
            free = objective.program.compiled(Program.pulled)(objective.context.anchor, x, gradient)
            return np.asarray(free)[slice(None) if face is None else face.index]

        covariance: Factored | Implicit
        theta, covariance = factored(verdict.factor)
        if lazy:
            covariance = Implicit(face or objective, verdict.x, missing, pull, lambda f: factored(f)[1])
        names = layout.named(flagged) if flagged.any() else ()
        far = f"about {verdict.distance:.2g} standard errors" if 0 < verdict.distance < np.inf else "some way"
        message = verdict.cause.value[1].format(names=listing(names), distance=far)
        if verdict.matrix_free:
            message += " With so many parameters, identification was not tested."
        if objective.epsilon > 1e-10 and verdict.cause in (Cause.SHORT, Cause.FLAT, Cause.KINK):
            message += " float32 may be unable to confirm the answer: try dtype='float64'."
        kind = "inverse Hessian of the loss" if self.model._priors else "observed information"
        if objective.program.by_differences:
            kind += ", from finite differences of the gradient"
        strength = float(1 if objective.context.strength is None else objective.context.strength)
        solution = Solution(layout, x, theta, self.init, self.options, objective.count, strength, zeros, verdict.distance, covariance, kind)
        loss = float(verdict.value)
        run.history.flags.writeable = False
        return Fit(self.model, self.data, self.weights, solver, loss, objective.penalty(x) - loss, run.history, verdict.status, message, names, solution)


def check_solver(model: Model, solver: Solver | None, starts: int) -> None:
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(
            "`solver` must be None, ml.Newton(), ml.LBFGS(), ml.GD() or ml.SGD(), not "
            f"{type(solver).__name__}. An Optax optimiser goes inside: ml.GD(optax.adam(0.01))."
        )
    if isinstance(solver, SGD) and model.joint:
        raise ValueError("SGD needs independent rows, which a joint model lacks. Use ml.GD().")
    if isinstance(solver, SGD) and solver.checkpoint is not None and starts > 1:
        raise ValueError("One `checkpoint` cannot serve several `starts`.")
