"""A primal-dual interior-point method, with Mehrotra's (1992) predictor and corrector.

Where there are many optima it heads for the middle of them.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...atoms.sites import Kind
from ...common import Floats
from .cones import BELOW, BOTH_SIDES, Change, Norms, Scalars
from .normal import Normal, Stiffness
from .problem import Minimum, Problem

_MOST_STEPS = 100  # it usually takes under 20
_TO_BOUNDARY, _TO_A_CONE = 0.9995, 0.99  # the share of the way that a step may go
_SHORTEST, _MOST_SHORT = 1e-3, 5  # so many such steps in a row mean that it is stuck

Family = Scalars | Norms


def guesses(problem: Problem) -> Iterator[Minimum]:
    """One for each step, with its duality gap. There are no equalities, and norms come last."""
    rows = problem.rows
    is_norm = rows.kinds == Kind.NORM
    owners = np.unique(rows.owners[is_norm], return_inverse=True)[1]
    places, families = _start(problem, owners)
    normal = Normal(problem, owners)
    is_linear = not (is_norm.any() or problem.hessian.diagonal().any())
    share = _TO_A_CONE if is_norm.any() else _TO_BOUNDARY
    step = np.zeros(len(problem.gradient))
    short = 0
    for _ in range(_MOST_STEPS):
        newton = _newton(problem, normal, step, places, families)
        if newton is None or short == _MOST_SHORT:
            return
        _, predicted = newton([each.wanted() for each in families])
        gap = sum(each.gap() for each in families)
        held, multipliers = map(np.concatenate, zip(*map(_guess, families, predicted)))
        yield Minimum(step, multipliers, held, gap=gap)

        lengths = _lengths(families, predicted, 1.0, is_linear)
        reached = sum(each.gap(change, lengths) for each, change in zip(families, predicted))
        product = gap * (reached / gap) ** 3 / sum(each.degree for each in families)
        move, changes = newton([f.wanted(product, each) for f, each in zip(families, predicted)])
        lengths = _lengths(families, changes, share, is_linear)
        short = short + 1 if max(lengths) < _SHORTEST else 0
        step = step + lengths[0] * move
        families = [each.advanced(change, lengths) for each, change in zip(families, changes)]
        if not np.isfinite(step).all():
            return


def _guess(family: Family, predicted: Change) -> tuple[np.ndarray, Floats]:
    return family.guess(predicted)


def _start(problem: Problem, owners: np.ndarray) -> tuple[list[slice], list[Family]]:
    """With products as large as the kinks' arguments are, or as one Newton step would make them."""
    rows = problem.rows
    kinks = rows.are_kinks
    pull = np.sqrt(np.mean(problem.gradient**2))
    product = pull**2
    if kinks.any():
        is_curved = problem.hessian.diagonal().any()
        product = np.mean(np.abs(rows.offsets[kinks]) + rows.lengths[kinks] * pull * is_curved)
    product = float(product) or 1.0
    counts = [np.count_nonzero(rows.kinds == kind) for kind in (Kind.ABS, Kind.AT_MOST, Kind.NORM)]
    places = [slice(stop - count, stop) for count, stop in zip(counts, np.cumsum(counts))]
    families: list[Family] = [
        Scalars.near(BOTH_SIDES, rows.offsets[places[0]], product),
        Scalars.near(BELOW, rows.offsets[places[1]], product),
        Norms.near(owners, rows.offsets[places[2]], product),
    ]
    present = np.flatnonzero(counts)
    return [places[k] for k in present], [families[k] for k in present]


def _newton(
    problem: Problem, normal: Normal, step: Floats, places: list[slice], families: list[Family]
) -> Callable[[Sequence[Floats]], tuple[Floats, list[Change]]] | None:
    """From what each family wants, the step and the changes that keep every equation true."""
    slopes = problem.rows.slopes
    last = families[-1]
    norms = (last.vectors, last.owners) if isinstance(last, Norms) else (step[:0], np.empty(0, int))
    stiffness = Stiffness(np.concatenate([each.diagonal for each in families]), *norms)
    solve = normal.solver(stiffness)
    if solve is None:
        return None
    values = problem.rows.at(step)
    slope = problem.gradient + problem.hessian @ step
    multipliers = np.concatenate([each.multipliers for each in families])

    def changes(wanted: Sequence[Floats]) -> tuple[Floats, list[Change]]:
        each = list(zip(families, places, wanted))
        rest = np.concatenate([family.rest(values[own], target) for family, own, target in each])
        move = -solve(slope + (multipliers + rest) @ slopes)
        moves = slopes @ move
        turns = rest + stiffness.times(moves)
        return move, [family.change(target, moves[own], turns[own]) for family, own, target in each]

    return changes


def _lengths(
    families: Sequence[Family], changes: Sequence[Change], share: float, is_linear: bool
) -> tuple[float, float]:
    """Primal and dual, which may differ only in a linear program."""
    reaches = [family.reach(change) for family, change in zip(families, changes)]
    primal, dual = np.minimum(share * np.min(reaches, axis=0), 1)
    return (primal, dual) if is_linear else (min(primal, dual),) * 2
