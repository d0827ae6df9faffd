"""`fit_path`: one model under a range of strengths of its prior, with cross-validation."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..common import (
    ConvergenceWarning,
    Floats,
    Mask,
    PyTree,
    listing,
    refuse_traced,
    whole_number,
)
from ..datasets import Section, by_part, refuse_unaligned_parts, unit_codes
from ..execution.processes import Device, working_on
from ..model import Model
from ..names import Catalogue, Names
from ..progress import Progress
from ..solvers.options import Solver
from .problem import Problem, check_model
from .result import Fit
from .robust.sandwich import with_weights_as
from .solving import away_from_limits, check_solver, solve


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
    _catalogue: Catalogue | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names if self._catalogue is None else self._catalogue.labels

    def __repr__(self) -> str:
        best = "" if self.best is None else f", best at {self.best_strength:.4g}"
        return f"<Path: {self.converged.sum()} of {len(self.strengths)} converged{best}>"


def fit_path(
    model: Model,
    init: PyTree,
    data: PyTree,
    strengths: ArrayLike,
    *,
    folds: PyTree = None,
    seed: int = 0,
    solver: Solver | None = None,
    weights: PyTree = None,
    sampling: bool | None = None,
    groups: PyTree = None,
    fixed: Names | None = None,
    dtype: DTypeLike = "float64",
    devices: Sequence[Device] | None = None,
    progress: bool | None = None,
) -> Path:
    """Fit with the log-prior multiplied by each strength, each fit starting from the last.

    `folds`, a count or a label for each row, adds cross-validation. Every fold is fitted at the
    same strengths. The other options are `fit`'s.
    """
    refuse_traced(strengths, "`strengths`")
    strengths = np.array(strengths, float)
    if (
        strengths.ndim != 1
        or not len(strengths)
        or not (np.isfinite(strengths) & (strengths >= 0)).all()
    ):
        raise ValueError("`strengths` must be a list of finite numbers that are not negative.")
    check_model(model)
    refuse_traced((data, weights, groups), "Some of the data")
    labels = None if np.isscalar(folds) else folds
    refuse_unaligned_parts(model._parts, data, weights=weights, groups=groups, folds=labels)
    with working_on(devices):
        problem = Problem.of(
            model, init, data, weights, groups, fixed=fixed, dtype=dtype, devices=devices
        ).for_solver(solver)
        check_solver(problem, solver, repeated=True)
        sampling = problem.is_sampling(sampling)
        if not model._priors:
            raise ValueError("`fit_path` varies the strength of a prior, and the model has none.")
        dataset = problem.dataset
        layout = problem.objective.program.layout
        held_out = [] if folds is None else _folds(problem, folds, seed)
        with Progress(progress, "fit", len(strengths) * (1 + len(held_out))) as bar:
            walk = _Walk(strengths, solver, seed, bar)
            total = np.zeros(len(strengths))
            failures = np.zeros(len(strengths), bool)
            for fold in held_out:
                train, test = (
                    problem.on(dataset.map(Section.with_weights, dataset.split(w))) for w in fold()
                )
                for k, fit in walk(train):
                    total[k] += test.objective.of_rows_alone().value(fit._solution.x)
                    failures[k] |= not fit.converged
            cv_loss = total / sum(term.count for term in problem.objective.data)
            best = int(np.argmin(np.nan_to_num(cv_loss, nan=np.inf)))
            theta = np.empty((len(strengths), len(problem.init)))
            status = np.empty(len(strengths), object)
            message = ""
            chosen = None
            for k, fit in walk(problem):
                theta[k] = fit._solution.theta
                status[k] = fit.status
                chosen = fit if k == best else chosen
                message = message if fit.converged else f" {fit.message}"
        if chosen is not None and held_out:
            chosen = with_weights_as(sampling, chosen, problem.with_strength(strengths[best]))
    converged = np.array([each.proper for each in status])
    if not converged.all() or failures.any():
        warnings.warn(
            f"Fits did not converge at strengths {listing(strengths[~converged | failures])}"
            f"{' in some folds' if converged.all() else ''}.{message}",
            ConvergenceWarning,
            stacklevel=2,
        )
    path = Path(
        strengths, layout.tree(theta), converged, status, layout.names, _catalogue=layout.catalogue
    )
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
            start = away_from_limits(problem, fit) if fit._is_optimum else start
            self.bar.advance(1)
            yield k, fit


def _folds(problem: Problem, folds: PyTree, seed: int) -> list[Callable[[], tuple[Floats, Floats]]]:
    """For each fold, a function that gives the weights kept and held out; so nothing is copied."""
    sections = problem.dataset.observed
    if problem.dataset.is_joint or not sections:
        raise ValueError("Cross-validation needs independent rows, which a joint model lacks.")
    if problem.model.latent is not None:
        raise ValueError(
            "Cross-validation needs independent rows, and latent variables tie them together. To "
            "choose a prior's strength, make its coefficients latent too and estimate their scale."
        )
    if problem.objective.lockstep:
        raise ValueError("Cross-validation runs within one process.")
    weights = np.concatenate([section.weights for section in sections])
    counted = np.flatnonzero(weights)
    if isinstance(folds, Mapping) or np.ndim(folds):
        labels = by_part(folds, problem.model._parts, "folds")
        label = np.concatenate(unit_codes(sections, labels, "folds")[1])
    else:
        count = whole_number("folds", folds, least=2)
        if count > len(counted):
            raise ValueError(
                f"`folds` is {count}, but there are only {len(counted)} rows or groups."
            )
        label = np.zeros(len(weights), int)
        rng = np.random.default_rng(seed)
        dealt = 0
        # Each section gives each fold its share.
        for units in problem.dataset.split(np.arange(len(weights))):
            units = units[weights[units] != 0]
            label[units] = (dealt + rng.permutation(len(units))) % count
            dealt = dealt + len(units)
    present = np.unique(label[counted])
    if len(present) < 2:
        raise ValueError("`folds` must label at least two folds.")

    def split(fold: int) -> tuple[Floats, Floats]:
        return weights * (label != fold), weights * (label == fold)

    return [partial(split, fold) for fold in present]
