"""Holding a quantity near a chosen value while the rest are fitted.

A quadratic penalty draws it there. The penalised optimum is exactly on the profile, under any
constraint and for any function of the parameters, with no change of coordinates.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..common import ConvergenceWarning, Floats, Indices, PyTree, listing
from ..fitting.result import Fit
from ..fitting.retries import Retries
from ..fitting.search import Search
from ..fitting.solving import problem_behind
from ..objective.generic import off_zero
from ..objective.penalties import QuadraticPenalty, Targets
from ..objective.rounding import N
from ..plan import Engine, Method
from ..progress import Progress
from ..verdict.status import Cause, Status
from .derived import Derived, jacobian
from .design_effects import design_effects

ROUGH = 1e-2  # in standard errors: near enough to a limit, an optimum or a height to count
_GUESSED_SCALE = 1e-2  # of the estimate's size, where there is no standard error
_STEPS = 1000  # Newton's, for one point
_WALLS = {Cause.AT_WALL, Cause.AT_RULE, Cause.EDGE}
_BETTER = 1e-3  # a loss lower by this much is another optimum


class Rest(NamedTuple):
    """The optimum under one such penalty."""

    x: Floats
    values: Floats  # of what it holds
    rise: float  # in the loss without it, which is negative in a better basin
    failed: bool
    walled: bool  # the edge of the likelihood's support is in the way


class Held:
    """Some entries of the parameters, or a function of them. Use it within `full_precision`."""

    def __init__(self, fit: Fit, what: Indices | Callable[[PyTree], PyTree]) -> None:
        self.fit = fit
        solution = fit._solution
        layout = fit._solution.layout
        self.formula: QuadraticPenalty | None = None
        self.determined = True  # by the data
        if callable(what):
            self._derived = derived = Derived(fit, what, "of")
            if derived.size != 1:
                raise ValueError(f"`of` must return one number, not {derived.size}.")
            ((self.estimate, gradient),) = derived.jacobians()
            self.entries = np.zeros(1, int)
            self.labels = ["the function `of`"]
            self.limits = np.array([[-np.inf], [np.inf]])
            self.flagged = np.zeros(1, bool)
            self.formula = QuadraticPenalty(layout, derived.traced)
            read = gradient[0] != 0
            self.stderr = solution.covariance.stderr_of(gradient)
            self.determined = fit.converged or bool(solution.covariance.estimable(gradient)[0])
            size = np.abs(self._values(solution.init))
            if not np.isfinite(self.estimate).all():
                raise ValueError(f"`of` is {self.estimate[0]} at the estimates.")
        else:
            self.entries = what
            self.labels = [layout.labels[k] for k in what]
            self.estimate = solution.theta[what]
            self.limits = layout.limits[:, what]
            self.flagged = np.array([layout.names[k] in fit.flagged for k in what])
            self.stderr = solution.covariance.stderr(what)
            size = np.abs(solution.init[what])
            read = np.isin(np.arange(len(solution.theta)), what)
            gradient = (what[:, None] == np.arange(len(read))) * 1.0
        refuse_latent(fit, read)
        # The rise in the loss that counts as 1. All rises and stiffnesses here are in that unit.
        self.design_effect = float(design_effects(solution.covariance, gradient).mean())
        self.determined &= self.design_effect > 0
        guess = _GUESSED_SCALE * np.fmax(np.fmax(np.abs(self.estimate), size), _GUESSED_SCALE)
        self.scale = np.where(self.stderr > 0, self.stderr, guess)
        self.problem = problem_behind(fit, interior=True)
        self._lowest = 0.0, self.estimate

    def require_scale(self) -> None:
        if not self.design_effect > 0:
            raise ValueError(
                f"{listing(self.labels)} has no robust standard error, so there is none by which "
                "to scale its profile. Use `ml.bootstrap`."
            )

    def _values(self, theta: Floats) -> Floats:
        if self.formula is None:
            return theta[self.entries]
        derived = self._derived
        return derived.kernels.run(Engine.HOST, jacobian, (derived.traced,), theta, np.eye(1))[0]

    def rest(self, centre: Floats, stiffness: Floats, start: Floats) -> Rest:
        objective = self.problem.objective
        held = objective.with_targets(
            Targets(self.entries, centre, stiffness * self.design_effect), self.formula
        )
        kinked = objective.facts.piecewise or objective.may_have_atoms
        if objective.plan.method is Method.LBFGS or objective.facts.latent or kinked:
            run, verdict, _ = Search(held, start, held.value(start), Progress()).by(None)
        else:
            start = off_zero(start) if objective.l1_mask is None else start
            run, verdict, _ = Retries(held, self.problem.start, Progress()).locally(start, _STEPS)
        values = self._values(objective.push(run.x, np.empty((len(run.x), 0)))[0])
        self.note(rise := self.rise_to(objective.value(run.x)), values)
        failed = verdict.status is Status.NOT_CONVERGED and verdict.distance > ROUGH
        return Rest(run.x, values, rise, failed, not _WALLS.isdisjoint(verdict.findings))

    def rise_to(self, loss: N) -> N:
        return (loss - self.fit.loss) / self.design_effect  # type: ignore[return-value]

    def note(self, rise: float, values: Floats) -> None:
        self._lowest = min(self._lowest, (rise, values), key=lambda pair: pair[0])

    @property
    def better_optimum(self) -> tuple[float, str] | None:
        """Its loss and its place, if one has been met."""
        rise, values = self._lowest
        fit = self.fit
        place = ", ".join(f"{label} = {value:.6g}" for label, value in zip(self.labels, values))
        is_better = rise < -_BETTER - fit._solution.distance**2 / self.design_effect
        return (fit.loss + rise * self.design_effect, place) if is_better else None


def refuse_latent(fit: Fit, entries: np.ndarray) -> None:
    layout = fit._solution.layout
    latent = layout.labelled(entries & layout.latent)
    if latent:
        raise ValueError(
            f"{listing(latent)} is integrated out, so it has no profile. `fit.conf_int()` has its "
            "prediction interval. For a coefficient under REML, fit by ML."
        )


def one_entry(fit: Fit, name: str, option: str) -> int:
    layout = fit._solution.layout
    entries = np.flatnonzero(layout.catalogue.select(name, option) & ~layout.fixed)
    if len(entries) != 1:
        raise ValueError(f"`{option}` must name one free entry, such as 'beta[0]', not {name!r}.")
    return int(entries[0])


def warn_of_better(fit: Fit, optimum: tuple[float, str], stacklevel: int) -> None:
    loss, place = optimum
    message = (
        f"Profiling found a better optimum, with loss {loss:.8g} against {fit.loss:.8g}, "
        f"near {place}. Refit from there, or use `starts=`."
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
