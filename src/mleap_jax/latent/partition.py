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
            totals, arrays = terms.values(theta, spared(stack))
            for owners, each in zip(terms.owners, arrays):
                places = _places(owners, colours, count + 1).ravel()
                sums += np.bincount(places, each.ravel(), sums.size).reshape(sums.shape)
            whole += totals
        sums[:, count] = whole - sums[:, :count].sum(axis=1)
        return sums

    def slopes(self, theta: Theta, stack: Floats, colours: Indices, weights: Floats) -> Slopes:
        """The gradient of those times `weights`, with the `constant_slopes` once for each u."""
        answers = []
        for terms in self._terms.values():
            scales = [
                weights.take(_places(owners, colours, weights.shape[1])) for owners in terms.owners
            ]
            answers.append(terms.slopes(theta, spared(stack), scales))
        return total_slopes(answers)

    def constant_slopes(self, theta: Theta, u: Floats, length: int) -> Floats | float:
        """Those in θ of what no weight reaches, such as q log τ. A stack has this `length`."""
        stack = np.tile(spared(u), (length, 1))
        total: Floats | float = 0.0
        for terms in self._terms.values():
            if terms.has_constants:
                nothing = [np.zeros((length, *owners.shape[1:])) for owners in terms.owners]
                total = total + terms.slopes(theta, stack, nothing).theta / length
        return total


def _places(owners: Indices, colours: Indices, width: int) -> Indices:
    """Of each term's block, in a flat array by row of the stack and block."""
    return (owners[colours].T + width * np.arange(len(colours))).T
