"""Putting a point back on the atoms that hold it, which curve away from their tangents.

Every point of a run is feasible, so its steps are judged by the loss alone, and need no merit
function. The correction also removes the Maratos effect: Nocedal and Wright, section 15.6.
"""

from typing import NamedTuple

import numpy as np

from ..atoms.sites import Kind
from ..common import Floats, Mask
from ..linalg.nullspace import NullSpace
from ..matrices import in_units, largest_in_rows, row_norms
from .convex.problem import ROUNDING
from .local_model import LocalModel

_CORRECTIONS = 12  # Newton's; a linear atom needs none
_EXACT_TRIES = 2  # of those, after which a limit that rounding keeps breaking is kept clear of
_WIDENING = 4  # of the gap that is then kept, each time that it proves too little
_ALONE = 1 - 1e-15  # of a row's length, in the one entry that then stands for it
_SLIGHT = 1e3  # errors in an argument: a correction of so few may be as long as the last


class Restored(NamedTuple):
    x: Floats
    held: Mask  # the atoms that it is on


def restored(model: LocalModel, x: Floats, held: Mask, exactly: bool) -> Restored | None:
    """None if it cannot be made feasible.

    It rests a few roundings within an inequality, unless that bounds one coordinate and is to be
    met `exactly`. The loss may be undefined on the very edge, as a log-binomial's is.
    """
    watched = held | ((model.atoms.kinds == Kind.AT_MOST) & (model.weights != 0))
    found = _Restoration(model, x, watched, held[watched], exactly).run()
    if found is None:
        return None
    watched[watched] = found.held
    return Restored(found.x, watched)


class _Restoration:
    """Its arrays are for the numbers that are `watched`: those that hold, and the inequalities."""

    def __init__(
        self, model: LocalModel, x: Floats, watched: Mask, held: Mask, exactly: bool
    ) -> None:
        self._model = model
        self._x = x
        self._watched = watched
        self._held = held
        self._exactly = exactly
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

    def _zeroed(self, x: Floats) -> Floats:
        """With zero for what is only the rounding in a move to it."""
        return np.where(np.abs(x) <= self._noise, 0, x)

    def _on_singles(self) -> tuple[Floats, Floats]:
        """Exactly on the atoms that read one coordinate alone; and the arguments there."""
        x = self._zeroed(self._x)
        arguments = self._arguments(x)
        if not np.abs(arguments[self._is_single]).sum() > 0:
            return x, arguments
        x[self._columns] = x[self._columns] - arguments[self._is_single] / self._own_slopes
        x = self._zeroed(x)
        return x, self._arguments(x)

    def _errors(self, x: Floats) -> Floats:
        model = self._model
        of_move = ROUNDING * self._lengths * (self._reach if self._exactly else max(self._reach, 1))
        return np.maximum(model.errors[self._watched], model.rounding(self._slopes, x)) + of_move

    def run(self) -> Restored | None:
        model = self._model
        held = self._held
        is_inequality = self._kinds == Kind.AT_MOST
        x, arguments = self._on_singles()
        longest = self._reach
        slack = np.ones(len(held))  # rounding may also come from terms whose slopes cancel
        for correction in range(_CORRECTIONS + 1):
            is_late = correction >= _EXACT_TRIES
            is_broken = is_inequality & ~(arguments <= 0)
            slack[is_broken & is_late] *= _WIDENING
            errors = slack * self._errors(x)
            is_exact = self._is_single & (self._exactly and not is_late)
            misses = arguments + errors * (is_inequality & ~is_exact)
            allowed = errors * (_WIDENING**2 if is_late else np.where(is_inequality, 0.5, 1))
            is_near = np.abs(misses) <= _SLIGHT * (errors + ROUNDING * self._lengths)
            is_done = not (is_broken | (held & ~(np.abs(misses) <= allowed))).any()
            if is_done or correction == _CORRECTIONS:
                break
            if correction:
                self._slopes = model.atoms.slopes(model.lagrangian, x)[self._watched]
            rows = held | is_broken
            move = self._move(rows, misses)
            if move is None or not (np.abs(move).max() < longest or is_near[rows].all()):
                break
            longest = np.abs(move).max()
            held = rows
            x = self._zeroed(x - self._unit * move)
            arguments = self._arguments(x)
        is_lost = is_broken | (~is_near & (self._kinds == Kind.EQUAL))
        return None if is_lost.any() else Restored(x, held & is_near)

    def _move(self, rows: Mask, misses: Floats) -> Floats | None:
        normals = in_units(self._slopes[rows], self._model.units * self._model.is_free)
        if not np.isfinite(misses[rows].sum() + normals.sum()):
            return None
        return NullSpace(normals).move(misses[rows])[: len(self._x)]
