"""Coordinates that can move together, while the rows still tell which of them left the support."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..objective.active_set import Smooth
from ..objective.core import Objective
from ..objective.effects import BORDER
from ..objective.kinks import generic


class Sweep(NamedTuple):
    """One coordinate, or one from each block."""

    members: Indices
    possible: Callable[[Floats], Mask]  # for each member: its part of the loss is finite there

    def moved(self, x: Floats, lengths: Floats) -> Floats:
        point = x.copy()
        point[self.members] += lengths
        return point


def sweeps_of(objective: Smooth, x: Floats, unit: Floats, free: Mask) -> list[Sweep]:
    """They cover the `free` coordinates. The loss must be finite at `x`."""

    def finite(point: Floats) -> Mask:
        return np.isfinite([objective.value(point)])

    sweeps = list(_by_place(objective, x, unit, free)) if isinstance(objective, Objective) else []
    single = free.copy()
    for sweep in sweeps:
        single[sweep.members] = False
    return sweeps + [Sweep(k, finite) for k in np.flatnonzero(single)[:, None]]


def _by_place(objective: Objective, x: Floats, unit: Floats, free: Mask) -> Iterator[Sweep]:
    """One for each place in a block, if each row uses one block and this process sees them all."""
    effects = objective.effects
    if effects is None or not effects.one_a_term or objective.lockstep:
        return
    scores = objective.data.scores(x, effects.numbered(unit * generic(len(x))))
    owners = effects.owners(np.vstack([each for _, each in scores]))
    if (weights := objective.rows.table.weights) is not None:
        owners[weights == 0] = BORDER
    for place in effects.index.T:
        blocks = np.flatnonzero(np.append(free, False)[place])
        yield Sweep(place[blocks], partial(_possible, objective, owners, blocks))


def _possible(objective: Objective, owners: Indices, blocks: Indices, x: Floats) -> Mask:
    data = objective.data
    terms = np.concatenate([each for _, each in data.by_row(data.formula.terms, x)])
    return ~np.isin(blocks, owners[~np.isfinite(terms)])
