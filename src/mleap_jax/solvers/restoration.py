"""Putting a point back on the atoms that hold it, which curve away from their tangents.

Every point of a run is feasible, so its steps are judged by the loss alone, and need no merit
function. The correction also removes the Maratos effect: Nocedal and Wright, section 15.6.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..linalg.nullspace import NullSpace
from ..matrices import in_units, largest_in_rows, row_norms
from ..objective.generic import generic
from .convex.problem import ROUNDING
from .local_model import LocalModel

_CORRECTIONS = 12  # Newton's; a linear atom needs none
_WIDENING = 4  # of the gap within an inequality, each time that rounding breaks it
_NEARBY = 1e-12  # relative: further than rounding moves a point, and no further than it must be
_ALONE = 1 - 1e-15  # of a row's length, in the one entry that then stands for it
_SLIGHT = 1e3  # errors in an argument: a correction of so few may be as long as the last


class Restored(NamedTuple):
    x: Floats
    held: Mask  # the atoms that it is on
    value: float


def restored(model: LocalModel, x: Floats, held: Mask) -> Restored | None:
    """None if it cannot be made feasible.

    It rests on its inequalities if the loss allows. That may be infinite beyond one, or undefined
    on the very edge as a log-binomial's is, and it then rests a few roundings within them.
    """
    objective = model.atoms.objective
    is_inequality = model.atoms.kinds == Kind.AT_MOST
    watched = held | (is_inequality & model.in_force)
    for rest in Rest:
        restoration = _Restoration(model, x, watched, held[watched], rest)
        found = restoration.run()
        if found is None:
            return None
        point = found[0]
        met = watched.copy()
        met[watched] = found[1]
        value = objective.value(point)
        if not (met & is_inequality).any():
            break
        is_safe = rest is not Rest.ON or restoration.is_finite_around(point)
        if value < np.inf and is_safe:
            break
    return Restored(point, met, value)


class Rest(Enum):
    """Where a point rests beside an inequality."""

    ON = auto()
    WITHIN = auto()  # but on one that bounds a single coordinate, as that can be met exactly
    WITHIN_ALL = auto()


class _Restoration:
    """Its arrays are for the numbers that are `watched`: those that hold, and the inequalities."""

    def __init__(self, model: LocalModel, x: Floats, watched: Mask, held: Mask, rest: Rest) -> None:
        self._model = model
        self._x = x
        self._watched = watched
        self._held = held
        self._rest = rest
        self._kinds = model.atoms.kinds[watched]
        self._slopes = model.slopes[watched]
        self._unit = model.units[: len(x)]
        self._reach = np.abs((x - model.x) / self._unit).max(initial=0)

        normals = in_units(self._slopes, model.units)
        self._lengths = row_norms(normals)
        is_read = row_norms(normals[held].T)[: len(x)] > 0
        self._noise = is_read * ROUNDING * (np.abs(model.x) + self._reach * self._unit)
        columns, entries = largest_in_rows(normals)
        is_alone = (np.abs(entries) >= _ALONE * self._lengths) & (entries != 0)
        self._is_single = held & is_alone & (columns < len(x))
        self._columns = columns[self._is_single]
        self._own_slopes = (entries / model.units[columns])[self._is_single]

    def _arguments(self, x: Floats) -> Floats:
        return self._model.atoms.arguments(x)[self._watched] if len(self._held) else np.empty(0)

    def _tidied(self, x: Floats) -> Floats:
        """Within its limits, and with zero for what is only the rounding in a move to that."""
        return self._model.atoms.limits.clipped(np.where(np.abs(x) <= self._noise, 0, x))

    def _on_singles(self) -> tuple[Floats, Floats]:
        """Exactly on the atoms that read one coordinate alone; and the arguments there."""
        x = self._tidied(self._x)
        arguments = self._arguments(x)
        misses = arguments[self._is_single]
        if not np.abs(misses).sum() > 0:
            return x, arguments
        # A correction that is longer than the step could lead to another root.
        longest = self._lengths * self._reach + self._slight(self._errors(x))
        misses *= np.abs(misses) <= longest[self._is_single]
        x[self._columns] = x[self._columns] - misses / self._own_slopes
        x = self._tidied(x)
        return x, self._arguments(x)

    def _errors(self, x: Floats) -> Floats:
        model = self._model
        of_move = ROUNDING * self._lengths * max(self._reach, self._rest is Rest.WITHIN_ALL)
        return np.maximum(model.errors[self._watched], model.rounding(self._slopes, x)) + of_move

    def _slight(self, errors: Floats) -> Floats:
        return _SLIGHT * (errors + ROUNDING * self._lengths)

    def is_finite_around(self, x: Floats) -> bool:
        """In any coordinates but those that are held exactly."""
        move = _NEARBY * (np.abs(x) + self._unit) * (generic(len(x)) - 1.5)
        move[self._columns] = 0
        return bool(np.isfinite(self._model.atoms.objective.values(x + move, x - move)).all())

    def run(self) -> tuple[Floats, Mask] | None:
        model = self._model
        held = self._held
        is_inequality = self._kinds == Kind.AT_MOST
        # Of its rounding error, how far within each is to rest.
        gaps = 1.0 * is_inequality * (self._rest is not Rest.ON)
        gaps[self._is_single & (self._rest is Rest.WITHIN)] = 0
        is_strict = np.bool_(self._rest is not Rest.ON)
        x, arguments = self._on_singles()
        longest = self._reach
        for correction in range(_CORRECTIONS + 1):
            errors = self._errors(x)
            is_broken = is_inequality & ~(arguments <= errors * ~is_strict)
            if correction > 1:  # rounding may also come from terms whose slopes cancel
                gaps = np.where(is_broken & is_strict, np.maximum(_WIDENING * gaps, 1), gaps)
                errors = errors * np.maximum(gaps, _WIDENING)
            misses = arguments + errors * (gaps > 0)
            allowed = errors * np.where(gaps > 0, 0.5, 1)
            is_near = np.abs(misses) <= self._slight(errors)
            is_done = not (is_broken | (held & ~(np.abs(misses) <= allowed))).any()
            if is_done or correction == _CORRECTIONS:
                break
            if correction or (is_broken & ~held).any():
                self._slopes = model.atoms.slopes(model.lagrangian, x)[self._watched]
            rows = held | is_broken
            move = self._move(rows, misses)
            if move is None or not (np.abs(move).max() < longest or is_near[rows].all()):
                break
            longest = np.abs(move).max()
            held = rows
            x = self._tidied(x - self._unit * move)
            arguments = self._arguments(x)
        is_lost = is_broken | (~is_near & (self._kinds == Kind.EQUAL))
        return None if is_lost.any() else (x, held & is_near)

    def _move(self, rows: Mask, misses: Floats) -> Floats | None:
        normals = in_units(self._slopes[rows], self._model.units * self._model.is_free)
        if not np.isfinite(misses[rows].sum() + normals.sum()):
            return None
        return NullSpace(normals).move(misses[rows])[: len(self._x)]
