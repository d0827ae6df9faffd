"""`fit_path`: one model under a range of strengths of its prior, with cross-validation."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..common import ConvergenceWarning, Floats, Mask, PyTree, full_precision, listing, whole_number
from ..data import Table, as_labels, warn_of_unaligned
from ..execution.processes import Device
from ..model import Model
from ..names import Names
from ..objective.core import Objective
from ..progress import Progress
from ..solvers.options import Solver
from .problem import Problem
from .result import Fit
from .safeguards import warn_of_decisive_gaps
from .solving import check_solver, solve


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """Fits along a leading axis, in the order of `strengths`."""

    strengths: Floats
    params: PyTree
    converged: Mask
    status: np.ndarray  # of `Status`
    names: tuple[str, ...]
    cv_loss: Floats | None = None  # the mean held-out nll
    best: Fit | None = None  # on all the rows, at the strength with the least `cv_loss`
    best_strength: float | None = None

    def __repr__(self) -> str:
        best = "" if self.best is None else f", best at {self.best_strength:.4g}"
        return f"<Path: {self.converged.sum()} of {len(self.strengths)} converged{best}>"


def fit_path(
    model: Model,
    init: PyTree,
    data: PyTree,
    strengths: ArrayLike,
    *,
    folds: ArrayLike | None = None,
    seed: int = 0,
    solver: Solver | None = None,
    weights: ArrayLike | None = None,
    fixed: Names | None = None,
    dtype: DTypeLike = "float64",
    devices: Sequence[Device] | None = None,
    progress: bool | None = None,
) -> Path:
    """Fit with the log-prior multiplied by each strength, each fit starting from the last.

    `folds`, a count or a label for each row, adds cross-validation. Every fold is fitted at the
    same strengths. The other options are `fit`'s.
    """
    strengths = np.array(strengths, float)
    if (
        strengths.ndim != 1
        or not len(strengths)
        or not (np.isfinite(strengths) & (strengths >= 0)).all()
    ):
        raise ValueError("`strengths` must be a list of finite numbers that are not negative.")
    check_solver(model, solver, repeated=True)
    warn_of_unaligned(data, weights=weights, folds=folds)
    with full_precision():
        problem = Problem.of(model, init, data, weights, fixed=fixed, dtype=dtype, devices=devices)
        if not model._priors:
            raise ValueError("`fit_path` varies the strength of a prior, and the model has none.")
        table, layout = problem.objective.rows.table, problem.objective.program.layout
        held_out = [] if folds is None else _folds(problem, table, folds, seed)
        with Progress(progress, "fit", len(strengths) * (1 + len(held_out))) as bar:
            walk = _Walk(strengths, solver, seed, bar)
            total, failures = np.zeros(len(strengths)), np.zeros(len(strengths), bool)
            everything = np.ones(table.rows) if table.weights is None else table.weights
            for fold in held_out:
                train, test = (
                    problem.on(table.holding(table.columns, w))
                    for w in (everything - fold(), fold())
                )
                for k, fit in walk(train):
                    total[k] += _likelihood(test.objective, fit._solution.x)
                    failures[k] |= not fit.converged
            cv_loss = total / problem.objective.count
            best = int(np.argmin(np.nan_to_num(cv_loss, nan=np.inf)))
            theta, status = (
                np.empty((len(strengths), len(problem.init))),
                np.empty(len(strengths), object),
            )
            message, chosen = "", None
            for k, fit in walk(problem):
                theta[k], status[k] = fit._solution.theta, fit.status
                chosen = fit if k == best else chosen
                message = message if fit.converged else f" {fit.message}"
        warn_of_decisive_gaps(problem, table, fit._solution.x)
    converged = np.array([each.proper for each in status])
    if not converged.all() or failures.any():
        warnings.warn(
            f"Fits did not converge at strengths {listing(strengths[~converged | failures])}"
            f"{' in some folds' if converged.all() else ''}.{message}",
            ConvergenceWarning,
            stacklevel=2,
        )
    path = Path(strengths, layout.tree(theta), converged, status, layout.names)
    if chosen is None or not held_out:
        return path
    return replace(path, cv_loss=cv_loss, best=chosen, best_strength=float(strengths[best]))


@dataclass(frozen=True)
class _Walk:
    strengths: Floats
    solver: Solver | None
    seed: int
    bar: Progress

    def __call__(self, problem: Problem) -> Iterator[tuple[int, Fit]]:
        """From the strongest prior down, where each fit is a good start for the next."""
        start = problem.start
        for k in np.argsort(-self.strengths, kind="stable"):
            scaled = replace(problem.with_strength(self.strengths[k]), start=start)
            fit = solve(scaled, self.solver, Progress(), seed=self.seed)
            start = fit._solution.x if fit.status == "converged" else start
            self.bar.advance(1)
            yield k, fit


def _likelihood(objective: Objective, x: Floats) -> float:
    return objective.with_strength(0.0).value(x)


def _folds(
    problem: Problem, table: Table, folds: ArrayLike, seed: int
) -> list[Callable[[], Floats]]:
    """For each fold, a function that gives the weights held out; so nothing is copied."""
    if problem.model.joint:
        raise ValueError("Cross-validation needs independent rows, which a joint model lacks.")
    if problem.model.latent is not None:
        raise ValueError(
            "Cross-validation needs independent rows, and latent variables tie them together. To "
            "choose a prior's strength, make its coefficients latent too and estimate their scale."
        )
    if problem.objective.lockstep:
        raise ValueError("Cross-validation runs within one process.")
    weights = np.ones(table.rows) if table.weights is None else table.weights
    counted = np.flatnonzero(weights)
    if np.ndim(folds):
        label = as_labels(folds, table.rows, "folds")[1]
    else:
        if (count := whole_number("folds", folds, least=2)) > len(counted):
            raise ValueError(f"`folds` is {count}, but there are only {len(counted)} rows.")
        label = np.zeros(table.rows, int)
        label[counted] = np.random.default_rng(seed).permutation(len(counted)) % count
    present = np.unique(label[counted])
    if len(present) < 2:
        raise ValueError("`folds` must label at least two folds.")
    return [partial(lambda fold: weights * (label == fold), fold) for fold in present]
