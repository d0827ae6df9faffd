"""The support on which `nll` is a density: where its total does not depend on the parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...common import Floats, Indices, Mask, listing
from ...fitting.starts import feasible
from ...latent.marginal import Marginal
from ...objective import scaling
from ...objective.core import Objective
from ...objective.generic import generic
from .distributions import Distributions
from .responses import ResponseDensity
from .supports import Support, Values

_SAME_TOTAL = 3e-4  # relative; ten times the error of an integral
_PROBED_ROWS = 24  # on which a support is tried, before all the rows are
_MOST_ROWS_FAIL = 0.9  # a share, above which the few that pass do so by chance
# A trial move, as a share of what one row can resolve, and at most in standard errors. It is halved
# until it changes no row's `nll` by more than 1, and puts few rows outside their support.
_MOVE, _MOST_MOVE, _HALVINGS, _MOST_LOST = 0.3, 100, 60, 0.2
_POINTS_AT_ONCE = 2**17  # on the first grids of a chunk of rows
_MOST_ROWS = 512  # in a chunk
# Quantiles of the fitted responses, at which narrow peaks are looked for: in all, and for a row.
_SCOUTS, _SCOUTS_A_ROW = 2**13, (16, 1024)
_KEPT_CHUNKS = 24  # of about 5 MiB each


class Chunk(NamedTuple):
    rows: slice | Indices
    distributions: Distributions
    which: Indices  # of those each row has

    @property
    def log_totals(self) -> Floats:
        return self.distributions.log_totals[self.which]


@dataclass(frozen=True, eq=False)
class Family:
    """The distributions that a density gives its rows on one support, at some parameters."""

    density: ResponseDensity
    support: Support
    leaves: Sequence[Floats]
    fitted: Floats  # the responses that were, in order
    _kept: list[Chunk] = field(default_factory=list, init=False)

    def chunk(self, rows: slice | Indices) -> Chunk:
        columns, which = self.density.distinct(rows)
        count = len(columns[0])
        scouts = min(int(np.clip(_SCOUTS / count, *_SCOUTS_A_ROW)), len(self.fitted))
        places = np.linspace(0, len(self.fitted) - 1, scouts).round().astype(int)
        log_density = partial(self.density.log, self.leaves, columns)
        found = Distributions(log_density, count, self.support, self.fitted[places])
        return Chunk(rows, found, which)

    def chunks(self) -> Iterator[Chunk]:
        """Of all the rows. The first few are kept, and the rest are made again each time."""
        step = int(np.clip(_POINTS_AT_ONCE / len(self.support.grid), 1, _MOST_ROWS))
        kept = self._kept
        for number, start in enumerate(range(0, self.density.section.table.rows, step)):
            chunk = kept[number] if number < len(kept) else self.chunk(slice(start, start + step))
            if number == len(kept) < _KEPT_CHUNKS:
                kept.append(chunk)
            yield chunk


class Trial:
    """Parameters near the estimates, and some fitted rows, with which to try out a support."""

    def __init__(
        self, objective: Objective, x: Floats, theta: Floats, probed: ResponseDensity
    ) -> None:
        objective = objective.integral.joint if isinstance(objective, Marginal) else objective
        self._objective = objective
        self._layout = layout = objective.program.layout
        self._x = x
        self._theta = theta
        self._probed = probed
        reach = min(_MOVE * np.sqrt(objective.count), _MOST_MOVE) * scaling.units(objective, x)
        reach = np.where(objective.logarithmic, np.minimum(reach, 1), reach)
        self._unmoved = self._log_densities(np.zeros(len(x) + len(theta)))
        self._moves = {}
        for leaf in layout.leaves:
            in_x = np.zeros(len(x))
            in_x[leaf.coordinates] = _spread_over(reach[leaf.coordinates])
            in_u = np.zeros(len(theta))
            in_u[leaf.entries] = _spread_over(np.abs(theta[leaf.entries]) + 1)
            self._moves[leaf.name] = self._shortened(np.append(in_x, in_u * layout.latent))

    def _leaves(self, move: Floats) -> list[Floats]:
        objective = self._objective
        in_x, in_u = np.split(move, [len(self._x)])
        x = feasible(objective, self._x + in_x)
        theta = objective.push(x, np.empty((len(x), 0)))[0]
        return self._layout.shaped(np.where(self._layout.latent, self._theta + in_u, theta))

    def _log_densities(self, move: Floats) -> Floats:
        rows = np.arange(self._probed.section.table.rows)
        return self._probed.at_own_responses(self._leaves(move), rows)

    def _shortened(self, move: Floats) -> Floats:
        for _ in range(_HALVINGS):
            changes = np.abs(self._log_densities(move) - self._unmoved)
            is_lost = changes == np.inf
            if is_lost.mean() <= _MOST_LOST and not (changes[~is_lost] > 1).any():
                break
            move = move / 2
        return move

    @cached_property
    def moved(self) -> list[Floats]:
        """With every leaf moved."""
        return self._leaves(self._shortened(np.sum(list(self._moves.values()), axis=0)))

    def blamed(self, family: Family, rows: Indices) -> list[str]:
        """The leaves on which the totals of these rows depend."""
        totals = family.chunk(rows).log_totals

        def matters(move: Floats) -> bool:
            moved = replace(family, leaves=self._leaves(move))
            return bool(_differ(totals, moved.chunk(rows).log_totals).any())

        return [name for name, move in self._moves.items() if matters(move)]


def _spread_over(sizes: Floats) -> Floats:
    """A move in no special direction, as large in all as one of its entries' `sizes`."""
    signs = (-1) ** np.arange(len(sizes))
    return signs * sizes * generic(len(sizes)) / (2 * np.sqrt(len(sizes)))


def _differ(totals: Floats, others: Floats) -> Mask:
    """A row that the move has left with no distribution shows nothing."""
    return (np.abs(totals - others) > _SAME_TOTAL) & (others > -np.inf)


def some_of(rows: Indices) -> Indices:
    return rows[np.unique(np.linspace(0, len(rows) - 1, _PROBED_ROWS).astype(int))]


def normalised(families: Sequence[Family], trial: Trial, counted: Indices) -> Family:
    """The best whose totals are finite and constant in all the rows that are `counted`."""
    faults: list[_Fault] = []
    for family in _promising(families, trial, some_of(counted), faults):
        nearby = replace(family, leaves=trial.moved)
        pairs = [(each.log_totals, nearby.chunk(each.rows).log_totals) for each in family.chunks()]
        fault = _fault(family, counted, *np.hstack(pairs)[:, counted])
        if fault is None:
            return family
        faults.append(fault)
    raise ValueError(_explanation(faults, trial))


class _Fault(NamedTuple):
    family: Family
    rows: Indices
    log_totals: Floats
    is_partial: bool  # a good share of the rows pass

    @property
    def rank(self) -> tuple[bool, ...]:
        """The least is on the support that was most likely meant."""
        support = self.family.support
        if self.is_partial:
            return False, support.is_discrete
        is_infinite = bool(self.log_totals[0] == np.inf)
        return True, isinstance(support, Values), not support.is_discrete, is_infinite


def _promising(
    families: Sequence[Family], trial: Trial, rows: Indices, faults: list[_Fault]
) -> Iterator[Family]:
    """Those that pass on a few `rows`, best first. The others' `faults` are noted.

    A half-Normal passes on the line too, with twice the total. So a total of 1 is best, and then
    the least; but a sum cannot be weighed against an integral, and there the first kind stands.
    """
    ranks: dict[Family, tuple[bool, float]] = {}
    for family in families:
        totals = family.chunk(rows).log_totals
        moved = replace(family, leaves=trial.moved).chunk(rows).log_totals
        fault = _fault(family, rows, totals, moved)
        if fault is not None:
            faults.append(fault)
            continue
        first = next(iter(ranks), family)
        is_another_kind = family.support.is_discrete != first.support.is_discrete
        level = round(float(np.median(totals)), 2)
        if level == 0 and not is_another_kind:
            yield family
        else:
            ranks[family] = is_another_kind, level
    yield from sorted(ranks, key=ranks.__getitem__)


def _fault(family: Family, rows: Indices, totals: Floats, moved: Floats) -> _Fault | None:
    """A row may have no distribution because a covariate is missing, which is no fault."""
    is_bad = ~np.isfinite(totals) | _differ(totals, moved)
    (empty,) = np.nonzero(totals == -np.inf)
    is_bad[empty] = ~family.density.has_gaps(rows[empty])
    is_partial = is_bad.mean() < _MOST_ROWS_FAIL and not isinstance(family.support, Values)
    return _Fault(family, rows[is_bad], totals[is_bad], is_partial) if is_bad.any() else None


def _explanation(faults: Sequence[_Fault], trial: Trial) -> str:
    """In terms of the support that came nearest."""
    family, rows, totals, is_partial = min(faults, key=lambda fault: fault.rank)
    density = family.density
    where = density.section.place(int(rows[0]))
    if totals[0] == -np.inf:
        return (
            f"`{density.name}` is not finite at any response that was tried on {family.support}"
            f"{where}. Check that row's other columns, or pass its limits as `support`."
        )
    fault = "is infinite"
    if np.isfinite(totals[0]):
        fault = f"depends on {listing(trial.blamed(family, some_of(rows)) or ['the parameters'])}"
    cause = (
        "A normaliser has been forgotten, such as log σ, log y! or the probability of a truncated "
        "range"
    )
    if is_partial:
        cause = "Other rows pass, so these may be censored, or lack the normaliser of a truncation"
    tried = listing([each.family.support for each in faults if each.family is not family])
    return (
        f"`{density.name}` is not a density of this response: the total of exp(−{density.name}) "
        f"over {family.support} {fault}{where}. {cause}. A censored row has a probability and no "
        "density, so pass `data` with every row marked as observed. If the response has another "
        "range, pass it as `support`." + f" It was no better on {tried}." * bool(tried)
    )
