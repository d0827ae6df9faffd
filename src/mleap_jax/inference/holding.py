"""Holding a quantity at a chosen value while the rest are fitted."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from ..common import ConvergenceWarning, Floats, Indices, PyTree, listing
from ..fitting.atoms import solved
from ..fitting.outcome import Outcome
from ..fitting.result import Fit
from ..fitting.solving import problem_behind
from ..fitting.starts import feasible
from ..objective import scaling
from ..objective.atoms import Atoms
from ..objective.core import Objective
from ..objective.holds import Hold, Targets
from ..objective.rounding import N
from ..plan import Engine
from ..progress import Progress
from ..solvers import loop
from ..verdict.status import Cause, Status
from .derived import Derived, jacobian
from .design_effects import design_effects

ROUGH = 1e-2  # in standard errors: near enough to a limit, an optimum or a height to count
_GUESSED_SCALE = 1e-2  # of the estimate's size, where there is no standard error
# A hold's weight in each try, over the slope that is expected. The rounding in what is held counts
# as many times over, so the lightest that will do is the best.
_WEIGHTS = 1e2 * 1e3 ** np.arange(6)
_UNSEEN = 1e-7  # in the loss: what a missed target may cost, and what a heavier hold may change
_ROUNDING = 1e-13  # of a target's size, by which it may be missed at any cost
# In each coordinate's standard errors: moves that show a function's curvature, or where it begins.
_ASIDE = 0.1, 1, 10
_LOOKS = 8  # such moves, of which some will raise a product of two coordinates and some lower it
_NO_SLOPE = 1e-6  # of the change that they make; a smaller standard error is no guide
_WALLS = {Cause.AT_WALL, Cause.AT_RULE, Cause.EDGE}
_BETTER = 1e-3  # a loss lower by this much is another optimum


class Rest(NamedTuple):
    """The optimum at the targets, or as near to them as it can be."""

    x: Floats
    values: Floats  # of what is held
    rise: float  # in the loss, which is negative in a better basin
    slopes: Floats  # of the rise in each target, if they are known
    reached: bool
    may_be_barred: bool  # by a wall, a rule or a range, and not just by a steep loss
    failed: bool


class Held:
    """Some entries of the parameters, or a function of them. Use it within `full_precision`."""

    def __init__(self, fit: Fit, what: Indices | Callable[[PyTree], PyTree]) -> None:
        self.fit = fit
        solution = fit._solution
        layout = fit._solution.layout
        self._derived: Derived | None = None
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
            read = gradient[0] != 0
            self.stderr = solution.covariance.stderr_of(gradient)
            self.determined = fit._is_optimum or bool(solution.covariance.estimable(gradient)[0])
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
        # The rise in the loss that counts as 1. All rises here are in that unit.
        self.design_effect = float(design_effects(solution.covariance, gradient).mean())
        self.determined &= self.design_effect > 0
        guess = _GUESSED_SCALE * np.fmax(np.fmax(np.abs(self.estimate), size), _GUESSED_SCALE)
        self.scale = np.where(self.stderr > 0, self.stderr, guess)
        self.problem = problem_behind(fit, interior=True)
        self._lowest = 0.0, self.estimate
        self._starts = dict.fromkeys((-1, 1), self.problem.start)
        if self._derived is not None:
            self._look_aside()

    def _look_aside(self) -> None:
        """A function with no slope, as b² at 0, gives a hold no scale and nothing to pull on."""
        objective = self.problem.objective
        x = self.problem.start
        moves = np.random.default_rng(0).normal(size=(_LOOKS, len(x)))
        moves *= np.minimum(scaling.units(objective, x), loop.reach(objective.logarithmic))
        for length in _ASIDE:
            points = x + length * np.vstack([moves, -moves])
            changes = np.concatenate([self._values_at(point) for point in points]) - self.estimate
            largest = np.abs(changes[np.isfinite(changes)]).max(initial=0)
            if largest > 0:
                break
        if not largest > 0 or self.stderr[0] > _NO_SLOPE * largest:
            return
        self.scale = np.array([largest])
        for side in self._starts:
            in_order = (feasible(objective, points[k]) for k in np.argsort(-side * changes))
            possible = (point for point in in_order if np.isfinite(objective.value(point)))
            with suppress(ValueError):  # no way back onto the rules was found
                self._starts[side] = next(possible, x)

    def start_towards(self, side: int) -> Floats:
        """For the first point on that side (±1) of the estimate."""
        return self._starts[side]

    @cached_property
    def _hold(self) -> Hold:
        program = self.problem.objective.program
        count = len(self.entries)
        if self._derived is not None:
            return Hold.of(program.layout, count, self._derived.traced)
        return program.derived((Hold, count), lambda: Hold.of(program.layout, count))

    def require_scale(self) -> None:
        if not self.design_effect > 0:
            raise ValueError(
                f"{listing(self.labels)} has no robust standard error, so there is none by which "
                "to scale its profile. Use `ml.bootstrap`."
            )

    def _values(self, theta: Floats) -> Floats:
        derived = self._derived
        if derived is None:
            return theta[self.entries]
        return derived.kernels.run(Engine.HOST, jacobian, (derived.traced,), theta, np.eye(1))[0]

    def _values_at(self, x: Floats) -> Floats:
        return self._values(self.problem.objective.push(x, np.empty((len(x), 0)))[0])

    def rest(
        self, targets: Floats, start: Floats, slope: float = 0.0, ceiling: float = np.inf
    ) -> Rest:
        """Given any `slope` at the start. It may stop short once the rise is above a `ceiling`."""
        reach = np.minimum(self.scale, np.abs(targets - self.limits).min(axis=0))
        rest = None
        for weights in _WEIGHTS[:, None] * np.fmax(1 / reach, abs(slope)):
            before = rest
            rest = self._rest(targets, weights, start if before is None else before.x)
            if before is not None and rest.failed and not before.failed:
                return before
            is_steady = before is not None and abs(rest.rise - before.rise) < _UNSEEN
            if rest.reached or rest.rise > ceiling or (is_steady and rest.may_be_barred):
                break
        assert rest is not None
        return rest

    def _rest(self, targets: Floats, weights: Floats, start: Floats) -> Rest:
        objective = self.problem.objective
        given = Targets(self.entries, targets, weights * self.design_effect)
        held = self._hold.added(objective, given)
        run, verdict, _ = self._solved(held, self._moved(held, targets, start))

        values = self._values_at(run.x)
        self.note(rise := self.rise_to(objective.value(run.x)), values)
        # A kink at the estimate may be far steeper than the hold, so staying there is never near.
        allowed = np.minimum(_UNSEEN / weights, np.abs(targets - self.estimate) / 2)
        allowed += _ROUNDING * np.abs(targets)
        reached = bool((np.abs(values - targets) <= allowed).all())
        slopes = np.full(len(targets), np.nan)
        if verdict.surface is not None:
            signs = verdict.surface.multipliers[-len(targets) :]
            slopes = weights * (-signs if reached else np.sign(targets - values))
        failed = verdict.status is Status.NOT_CONVERGED and verdict.distance > ROUGH
        is_walled = not reached and not _WALLS.isdisjoint(verdict.findings)
        may_be_barred = is_walled or objective.has_rules or self._derived is not None
        return Rest(run.x, values, rise, slopes, reached, may_be_barred, failed and not is_walled)

    def _moved(self, held: Objective, targets: Floats, start: Floats) -> Floats:
        """The start with its own coordinates on the targets, if that is allowed and is lower."""
        own = self.own_coordinates(targets[None])
        if not own or held.has_rules:
            return start
        moved = start.copy()
        moved[list(own)] = np.concatenate(list(own.values()))
        return moved if np.less(*held.values(moved, start)) else start

    def own_coordinates(self, targets: Floats) -> dict[int, Floats]:
        """For each entry with a free coordinate to itself, that and its values at the targets."""
        found = {}
        layout = self.fit._solution.layout
        leaves = layout.leaves if self._derived is None else ()
        for (entry, values), leaf in product(zip(self.entries, targets.T), leaves):
            if leaf.constraint.elementwise and entry in leaf.free_entries:
                own = leaf.constraint.among(leaf.shape, np.array([entry - leaf.entries.start]))
                found[int(layout.own_coordinates[entry])] = np.asarray(own.unconstrain(values))
        return found

    def _solved(self, objective: Objective, x: Floats) -> Outcome:
        """As in a fit, atoms in the rows that seldom hold an optimum wait until they are needed."""
        start = self.problem.start
        first = Atoms(objective, of_rows=objective.facts.piecewise)
        outcome = solved(first, x, start, None, Progress())
        if outcome.is_settled or len((atoms := Atoms(objective)).kinds) == len(first.kinds):
            return outcome
        return solved(atoms, outcome.run.x, start, None, Progress())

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
