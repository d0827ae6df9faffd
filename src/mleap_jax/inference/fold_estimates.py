"""The estimates without each fold: by one step where that is near enough, or else by a refit."""

from dataclasses import replace

import numpy as np

from ..common import Floats, Mask, PyTree
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.robust.deletions import Folds
from ..fitting.solving import solve
from ..objective.active_set import l1_of
from ..objective.core import Objective
from ..progress import Progress
from .departures import Departures

# Standard errors by which a step may seem to be off: half of a twentieth, as that is an estimate.
_ALLOWED = 0.025
# A step's error grows as the square of its length. Steps are checked from the longest down, until
# so many times the worst ratio among at least so many of them would be allowed.
_SAFETY, _FEWEST_CHECKS = 10, 4
# Leverages. Above the first a fold is always checked, and above the second always refitted.
_INFLUENTIAL, _DECISIVE = 0.1, 0.99


class FoldEstimates:
    """Those without each fold, in free coordinates, as they are found."""

    def __init__(self, fit: Fit, problem: Problem, folds: Folds) -> None:
        self._fit = fit
        self._problem = problem
        self._folds = folds
        self._x = fit._solution.x
        count = len(folds.repeats)
        self._points = np.tile(self._x, (count, 1))
        self._refits: dict[int, Floats] = {}  # on the user's scale
        self.pointwise = np.full(count, np.nan)
        self.is_refitted: Mask = folds.repeats > 0
        self.failures: list[str] = []

    def take_steps(self, bar: Progress) -> None:
        solution = self._fit._solution
        objective = self._problem.objective
        basis = solution.covariance.model_based.factored.densified(solution.layout).free_root
        if solution.on_kinks is not None or not basis.shape[1]:
            return
        allowed = _ALLOWED * self._standard_error()
        departures = Departures(objective, self._x, basis, solution.restrictions)
        lengths, leverages, errors = np.zeros((3, len(self.pointwise)))
        for batch in self._folds.batches(self._x, basis):
            steps = batch.steps()
            self._points[batch.folds] += steps @ basis.T
            self.pointwise[batch.folds] = -batch.losses(steps)
            lengths[batch.folds] = np.linalg.norm(steps, axis=1)
            leverages[batch.folds] = batch.leverages()
            errors[batch.folds] = departures.of(batch, steps, allowed)
            bar.advance(len(steps))
        errors[(leverages > _DECISIVE) | ~np.isfinite(self.pointwise + lengths)] = np.inf

        is_doubtful = (lengths > allowed) | (leverages > _INFLUENTIAL)
        (doubtful,) = np.nonzero(is_doubtful & (errors <= allowed))
        worst = 0.0
        for rank, fold in enumerate(doubtful[np.argsort(-lengths[doubtful])].tolist()):
            is_safe = rank >= _FEWEST_CHECKS and _SAFETY * worst * lengths[fold] ** 2 < allowed
            if not is_safe or leverages[fold] > _INFLUENTIAL:
                error = self._error(fold, basis) / (1 - leverages[fold])
                errors[fold] += error
                worst = max(worst, error / max(lengths[fold], allowed) ** 2)
        self.is_refitted &= ~(errors <= allowed)
        if objective.l1_mask is not None:
            self._points[objective.l1_mask & (self._points * self._x < 0)] = 0

    def _standard_error(self) -> float:
        """The least of the fit's own, as a multiple of the inverse Hessian's."""
        covariance = self._fit._solution.covariance
        if not covariance.is_robust:
            return 1.0
        ratios = covariance.stderr() / covariance.model_based.stderr()
        return float(np.fmin.reduce(ratios, initial=np.inf) if (ratios > 0).any() else 1)

    def _error(self, fold: int, basis: Floats) -> float:
        """The length of a second step, with what a log scale makes of it."""
        point = self._points[fold]
        rest = self._folds.without(fold)
        here = rest.gradient(point)
        slope = (here.gradient + l1_of(here) * np.sign(self._x)) @ basis
        growth = np.exp(np.abs(point - self._x)[rest.logarithmic].max(initial=0))
        if self._folds.latent:  # whose losses were only quadratics
            self.pointwise[fold] = self._held_out(rest, point)
        error = float(np.linalg.norm(slope) * growth)
        return error if np.isfinite(error + here.value) else np.inf

    def _held_out(self, rest: Objective, point: Floats) -> float:
        """Where the whole loss has no value, the fold lies outside the support."""
        density = rest.value(point) - self._problem.objective.value(point)
        return -np.inf if np.isnan(density) else density

    def refit_the_rest(self, bar: Progress) -> None:
        (folds,) = np.nonzero(self.is_refitted)
        bar.restart(len(folds))
        for fold in folds.tolist():
            rest = self._folds.without(fold)
            refit = solve(replace(self._problem, objective=rest), None, Progress())
            solution = refit._solution
            self._refits[fold] = solution.theta
            self.pointwise[fold] = np.nan
            if refit._has_estimates:
                self.pointwise[fold] = self._held_out(rest, solution.x)
            else:
                self._refits[fold] = np.where(solution.unexplained, np.nan, solution.theta)
                self.failures.append(f"{refit.status}: {refit.message}")
            bar.advance(1)

    def params(self) -> PyTree:
        """Latent entries are NaN, as in the bootstrap, but for those with a flat density."""
        solution = self._fit._solution
        objective = self._problem.objective
        leaves = objective.program.constrained(objective.context, self._points)
        layout = solution.layout
        is_blank = layout.latent if self._folds.latent else solution.predicted
        is_on_a_limit = np.any(solution.theta == layout.limits, axis=0)  # which x only comes near
        for number, leaf in enumerate(layout.leaves):
            shape = leaves[number].shape
            if is_blank[leaf.entries].any():
                leaves[number] = np.broadcast_to(np.nan, shape)
                continue
            own = np.require(leaves[number], requirements=["C", "W"]).reshape(shape[0], -1)
            np.copyto(own, solution.theta[leaf.entries], where=is_on_a_limit[leaf.entries])
            for fold, theta in self._refits.items():
                own[fold] = theta[leaf.entries]
            leaves[number] = own.reshape(shape)
        return layout.form.unflatten(leaves)
