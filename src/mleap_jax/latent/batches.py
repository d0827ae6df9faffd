"""Rows that can share one u at each node, when each is averaged over the entries that it reads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..common import Indices, Mask, TooLargeError
from ..linalg.pattern import NONE, members, scrambled
from ..plan import MOST_WEIGHTS, QUADRATURE_LIMIT
from ..structure import sets
from .population import Population


class Batch(NamedTuple):
    rows: Indices
    read: Indices  # their distinct sets of entries
    of_row: Indices  # the number of each one's set


def batches(population: Population, read: Indices) -> Iterator[Batch]:
    """An entry's nodes depend on which others of its group are read, and at which places."""
    read, of_row = np.unique(_in_whole_groups(population, read), axis=0, return_inverse=True)
    if read.size * read.shape[1] > MOST_WEIGHTS:
        raise TooLargeError(
            f"With `marginal=True` a row of `fn` reads {read.shape[1]:,} latent variables, whose "
            "covariances would not fit in memory. Index them, as in `u[code]`."
        )
    peers = np.where(together(population, read), read[:, None], NONE).reshape(read.size, -1)
    claims = np.unique(peers, axis=0, return_inverse=True)[1].reshape(read.shape)
    waiting = scrambled(len(read))
    while len(waiting):
        winners = np.zeros(population.size + 1, int)
        winners[read[waiting]] = claims[waiting]  # the last set wins all of its entries
        has_won = (winners[read[waiting]] == claims[waiting]).all(axis=1)
        chosen = np.sort(waiting[has_won])
        waiting = waiting[~has_won]
        rows = np.flatnonzero(np.isin(of_row, chosen))
        yield Batch(rows, read[chosen], np.searchsorted(chosen, of_row.ravel()[rows]))


def together(population: Population, read: Indices) -> Mask:
    """For each set, which of its pairs of entries are in one group."""
    groups = np.append(population.groups, NONE)[read]
    return (groups[:, None] == groups[..., None]) & (read != NONE)[..., None]


def _in_whole_groups(population: Population, read: Indices) -> Indices:
    """Only a Normal density has a known integral over the entries that are not read."""
    groups = np.where(population.is_skewed, population.groups, NONE)
    met = np.append(groups, NONE)[read]
    is_wanted = population.is_skewed & np.isin(groups, met)
    if not is_wanted.any():
        return sets.tidied(read)
    whole = members(np.where(is_wanted, groups, NONE))
    if whole.shape[1] > QUADRATURE_LIMIT or population.equalities.normals[:, is_wanted].any():
        raise ValueError(
            f"`marginal=True` cannot average over {population.named(is_wanted)}, whose density is "
            f"not Normal and links more than {QUADRATURE_LIMIT} numbers. Write it as a function of "
            "Normal or independent variables."
        )
    others = np.where(met[..., None] == NONE, NONE, whole[met])
    return sets.tidied(np.hstack([read, others.reshape(len(read), -1)]))
