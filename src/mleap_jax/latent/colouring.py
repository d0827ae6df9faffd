"""A few directions whose products with a sparse Hessian reveal all of it.

This is the method of Curtis, Powell and Reid. An entry with very many links, a hub, has a
direction to itself, from which symmetry gives its row.
"""

from typing import NamedTuple

import numpy as np

from ..common import Indices
from .pattern import Pattern, scrambled


class Colouring(NamedTuple):
    """The Hessian at (`rows`, `columns`) is entry `rows` of the product for colours[`columns`]."""

    colours: Indices
    rows: Indices
    columns: Indices


def colour(pattern: Pattern) -> Colouring:
    size, by_degree = pattern.size, np.argsort(-pattern.degrees, kind="stable")
    needed = np.arange(size + 1) + np.append(pattern.degrees[by_degree] + 1, 0)
    hubs = by_degree[: size - np.argmin(needed[::-1])]
    colours = np.full(size, -1)
    colours[hubs] = np.arange(len(hubs))
    is_hub, high, low = colours >= 0, pattern.rows, pattern.columns
    plain = ~(is_hub[high] | is_hub[low])
    first, second = np.append(high[plain], low[plain]), np.append(low[plain], high[plain])

    def best_within_two_links(ranks: Indices) -> Indices:
        for _ in range(2):
            np.maximum.at(ranks := ranks.copy(), first, ranks[second])
        return ranks

    ranks = 1 + scrambled(size)
    while (open_ := colours < 0).any():
        number = colours.max() + 1
        while open_.any():
            winners = open_ & (best_within_two_links(ranks * open_) == ranks)
            colours[winners] = number
            open_ &= best_within_two_links(ranks * winners) == 0
    own, swap = np.arange(size), is_hub[high]
    rows, columns = np.where(swap, low, high), np.where(swap, high, low)
    return Colouring(colours, np.append(own, rows), np.append(own, columns))
