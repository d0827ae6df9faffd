"""Coordinates that can move together, while the rows still tell which of them left the support."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..objective.active_set import Smooth
from ..objective.core import Objective
from ..objective.effects import BORDER
from ..objective.generic import generic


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
    directions = effects.numbered(unit * generic(len(x)))
    owners = []
    for term in objective.data:
        if not term.section.has_data:
            return
        own = effects.owners(np.vstack([each for _, each in term.scores(x, directions)]))
        if (weights := term.rows.table.weights) is not None:
            own[weights == 0] = BORDER
        owners.append(own)
    for place in effects.index.T:
        blocks = np.flatnonzero(np.append(free, False)[place])
        yield Sweep(place[blocks], partial(_possible, objective, np.concatenate(owners), blocks))


def _possible(objective: Objective, owners: Indices, blocks: Indices, x: Floats) -> Mask:
    by_row = (each for term in objective.data for _, each in term.by_row(term.formula.terms, x))
    terms = np.concatenate(list(by_row))
    return ~np.isin(blocks, owners[~np.isfinite(terms)])
