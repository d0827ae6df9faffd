"""Which entries a walk has seen meet, and so the pattern of a Hessian."""

from itertools import chain

import numpy as np

from ..common import Indices, Mask
from ..linalg.pattern import NONE, Pattern, TooDenseError, clique_links, distinct
from ..plan import MOST_LINKS
from . import sets

_PENDING = 2**22  # numbers in sets, after which they become keys; and keys, before repeats go


class Links:
    """The entries in each set that is added are linked to each other.

    Up to `room` entries may be set aside in a border, which is taken to be linked to everything.
    """

    def __init__(self, size: int, room: int = 0, most: float = MOST_LINKS) -> None:
        self.size = size
        self.border: Mask = np.zeros(size, bool)
        self._room = room
        self._most = most
        # These wait, since a later set may show at no cost that the Hessian is dense.
        self._cliques: list[Indices] = []
        self._products: list[list[Indices]] = []
        self._keys: list[Indices] = []
        self._settled = 0  # keys that are known to be distinct
        self._latest: Indices = np.empty(0, int)
        self._seen: set[int] = set()

    def sets_aside(self, common: Indices) -> bool:
        """Put these entries in the border, if it has room for them."""
        new = common[(common != NONE) & ~self.border[common]]
        if len(new) > self._room:
            return False
        self.border[new] = True
        self._room -= len(new)
        return True

    def add(self, cliques: Indices) -> None:
        is_repeated = cliques is self._latest or np.array_equal(cliques, self._latest)
        if cliques.shape[-1] < 2 or is_repeated:
            return
        self._latest = cliques
        if sets.is_wide_and_common(cliques) and self.sets_aside(cliques):
            return
        rows = sets.without_repeats(cliques)
        digest = hash((rows.shape, rows.tobytes()))
        if digest in self._seen:
            return
        self._seen.add(digest)
        self._refuse_beyond_limit(np.count_nonzero(rows != NONE, axis=1).max() ** 2 / 2)
        self._cliques.append(rows)
        self._bound_memory()

    def add_product(self, factors: list[Indices]) -> None:
        """Of these factors, number by number."""
        self._products.append(factors)
        self._bound_memory()

    def _bound_memory(self) -> None:
        if sum(each.size for each in chain(self._cliques, *self._products)) > _PENDING:
            self._make_keys()

    def _make_keys(self) -> None:
        while self._products:
            factors = self._products.pop()
            self.add(sets.linked_by_product(factors, factors[0].ndim - 1))
        while self._cliques:
            self._keys.append(clique_links(self._cliques.pop(), self.size))
            if sum(map(len, self._keys)) > 2 * self._settled + _PENDING:
                self._keys = [distinct(np.concatenate(self._keys))]
                self._settled = len(self._keys[0])
                self._refuse_beyond_limit(self._settled)

    def pattern(self) -> Pattern:
        self._make_keys()
        found = Pattern(self.size, self._keys)
        self._refuse_beyond_limit(len(found.keys))
        return found

    def _refuse_beyond_limit(self, count: float) -> None:
        if count > self._most:
            raise TooDenseError(
                f"their Hessian would have {count:,.0f} entries off its diagonal, and the limit is "
                f"{self._most:,.0f}"
            )
