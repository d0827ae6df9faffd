"""The integrand's terms, each credited to the block of latent variables that it reads."""

from collections.abc import Sequence

import numpy as np

from ..common import Floats, Indices
from ..linalg.pattern import spared
from .summand import Grouping, Slopes, Summand, total_slopes
from .variables import Theta

_NUMBERS_AT_ONCE = 2**15  # in one array of a pass, which then stays in cache
_LONGEST_STACK = 32  # for each colour, so that a short rule is not mostly padding


class Partition:
    """Each u in a stack comes with a colour, and sees the blocks of that colour alone.

    An array by block has one more place, for the terms that read none of them.

    Raises:
        InseparableError: if a summand adds up its blocks' terms where they cannot be reached.
    """

    def __init__(self, summands: Sequence[Summand], grouping: Grouping) -> None:
        self.grouping = grouping
        self._terms = {summand: summand.terms(grouping) for summand in summands}
        # One length for every stack, so that one kernel serves every rule.
        longest = max(summand.length for summand in summands)
        colours = grouping.colours.max(initial=0) + 1
        self.step = int(np.clip(_NUMBERS_AT_ONCE // longest, 1, _LONGEST_STACK * colours))

    def at(self, theta: Theta, u: Floats, summand: Summand | None = None) -> Floats:
        """The terms of f, or of one summand, by block. There must be a single colour."""
        return self.values(theta, u[None], np.zeros(1, int), summand)[0]

    def values(
        self, theta: Theta, stack: Floats, colours: Indices, summand: Summand | None = None
    ) -> Floats:
        """The same for each u in a stack."""
        count = self.grouping.count
        sums = np.zeros((len(stack), count + 1))
        whole = np.zeros(len(stack))
        for terms in self._terms.values() if summand is None else [self._terms[summand]]:
            totals, by_block = terms.values(theta, spared(stack), colours)
            sums += by_block
            whole += totals
        sums[:, count] = whole - sums[:, :count].sum(axis=1)
        return sums

    def slopes(self, theta: Theta, stack: Floats, colours: Indices, weights: Floats) -> Slopes:
        """The gradient of those times `weights`, with the `constant_slopes` once for each u."""
        given = theta, spared(stack), colours, weights
        return total_slopes(terms.slopes(*given) for terms in self._terms.values())

    def constant_slopes(self, theta: Theta, u: Floats, length: int) -> Floats | float:
        """Those in θ of what no weight reaches, such as q log τ. A stack has this `length`."""
        stack = np.tile(spared(u), (length, 1))
        given = theta, stack, np.zeros(length, int), np.zeros((length, self.grouping.count + 1))
        with_constants = (terms for terms in self._terms.values() if terms.has_constants)
        return sum((terms.slopes(*given).theta / length for terms in with_constants), 0.0)
