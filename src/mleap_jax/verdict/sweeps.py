"""Coordinates that can move together, while the rows still tell which of them left the support."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..common import Floats, Indices, Mask
from ..linalg.pattern import NONE, members
from ..objective.active_set import Smooth
from ..objective.core import Objective
from ..objective.patterns import row_blocks


class Sweep(NamedTuple):
    """One coordinate, or one from each block."""

    members: Indices
    possible: Callable[[Floats], Mask]  # for each member: its part of the loss is finite there

    def moved(self, x: Floats, lengths: Floats) -> Floats:
        point = x.copy()
        point[self.members] += lengths
        return point


def sweeps_of(objective: Smooth, free: Mask) -> list[Sweep]:
    """They cover the `free` coordinates."""

    def finite(point: Floats) -> Mask:
        return np.isfinite([objective.value(point)])

    sweeps = list(_by_place(objective, free)) if isinstance(objective, Objective) else []
    single = free.copy()
    for sweep in sweeps:
        single[sweep.members] = False
    return sweeps + [Sweep(k, finite) for k in np.flatnonzero(single)[:, None]]


def _by_place(objective: Objective, free: Mask) -> Iterator[Sweep]:
    """One for each place in a block, if each row uses one block and this process sees them all."""
    found = None if objective.sparsity is None else objective.sparsity.blocks
    if found is None or objective.lockstep:
        return
    owners = []
    for term in objective.data:
        own = row_blocks(term, found) if term.section.has_data else None
        if own is None:
            return
        weights = term.rows.table.weights
        owners.append(own if weights is None else np.where(weights == 0, NONE, own))
    for place in members(found).T:
        blocks = np.flatnonzero(np.append(free, False)[place])
        yield Sweep(place[blocks], partial(_possible, objective, np.concatenate(owners), blocks))


def _possible(objective: Objective, owners: Indices, blocks: Indices, x: Floats) -> Mask:
    by_row = (each for term in objective.data for _, each in term.by_row(term.formula.terms, x))
    terms = np.concatenate(list(by_row))
    return ~np.isin(blocks, owners[~np.isfinite(terms)])
