"""A loss whose likelihood has kinks: where they lie, and the smooth loss with their signs given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ..common import Array, Floats, Mask
from ..datasets import Dataset, Section
from ..execution.blocks import Block
from ..matrices import Matrix, stacked
from ..plan import KinkRoute, for_kinks
from ..tracing.jaxprs import equations
from ..tracing.kinks import Kinks
from ..tracing.sparse import reading, with_sparse_rows
from ..tracing.traced import Traced
from .core import Objective
from .formula import Context, differentiating
from .likelihood import Likelihood


class Linearised(NamedTuple):
    """Near x, kink j adds `weights[j] * |arguments[j] + slopes[j] @ dx|` to the loss."""

    arguments: Floats
    weights: Floats  # negative where the kink is a ridge and not a valley
    slopes: Matrix


@dataclass(frozen=True, eq=False)
class _Kinked:
    """The formulas for one section's kinks."""

    likelihood: Likelihood
    kinks: Kinks
    sparse: dict[int, str]
    joint: bool

    def _traced(self, function: Callable[..., jax.Array], *more: jax.ShapeDtypeStruct) -> Traced:
        return with_sparse_rows(self.kinks.traced.like(function, *more), self.sparse, "nll")

    @property
    def _each(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.kinks.count,), self.likelihood.dtype)

    @cached_property
    def signed(self) -> Traced:
        """`nll`, with the signs as one more argument."""
        return self._traced(lambda *args: self.kinks.evaluated(args[:-1], args[-1])[0], self._each)

    @cached_property
    def _shifted(self) -> tuple[Traced, Traced]:
        return (
            self._traced(lambda *a: self.kinks.evaluated(a[:-1], None, a[-1])[0].sum(), self._each),
            self._traced(lambda *args: self.kinks.evaluated(args, None)[1]),
        )

    def linearised(self, context: Context, block: Block, x: jax.Array) -> jax.Array:
        """With axes (unit, kink, number): the argument, the weight and then the slopes."""
        value, arguments = (reading(each, context.matrices) for each in self._shifted)
        params = partial(self.likelihood.params, context)
        names = {eqn.primitive.name for eqn in equations(self.kinks.traced.jaxpr)}
        forward = self.kinks.count > len(x) and "custom_vjp_call" not in names
        jacobian = jax.jacfwd if forward else jax.jacrev

        def of_unit(*row: Array) -> jax.Array:
            weights = jax.grad(partial(value, *params(x), *row))(jnp.zeros_like(self._each))
            slopes, found = jacobian(lambda x: 2 * (arguments(*params(x), *row),), has_aux=True)(x)
            return jnp.column_stack([found, weights, slopes])

        with differentiating():
            return (
                of_unit(*block.columns)[None] if self.joint else jax.vmap(of_unit)(*block.columns)
            )


class Piecewise:
    """Arrays have an entry for each kink of each unit of each section, in that order."""

    def __init__(self, objective: Objective, kinked: Sequence[_Kinked | None], route: KinkRoute):
        self.objective = objective
        self._kinked = kinked
        self.route = route
        self._terms = [(term, each) for term, each in zip(objective.data, kinked) if each]

    @classmethod
    def of(cls, objective: Objective) -> "Piecewise | None":
        """None if there are no kinks, or if the plan is to leave them alone."""
        program = objective.program
        found = [term.formula.kinks for term in objective.data]
        if not any(found) or objective.facts.latent or objective.lockstep:
            return None
        units = (1 if term.rows.indivisible else term.rows.length for term in objective.data)
        count = sum(n * kinks.count for n, kinks in zip(units, found) if kinks)
        route = for_kinks(objective.facts, count, all(k.are_terms for k in found if k))
        if route is None:
            return None

        def formulas(likelihood: Likelihood, section: Section) -> _Kinked | None:
            sparse = section.sparse_labels(len(program.layout.leaves))
            kinks = likelihood.kinks
            return None if kinks is None else _Kinked(likelihood, kinks, sparse, section.joint)

        sections = (term.section for term in objective.data)
        kinked = program.derived(
            _Kinked, lambda: list(map(formulas, program.likelihoods, sections))
        )
        return cls(objective, kinked, route)

    def linearised(self, x: Floats) -> Linearised:
        count = sum(map(prod, self._shapes))
        sparse = self.route.sparse
        arguments, weights = np.empty((2, count))
        done = 0
        parts = []
        slopes = np.empty((0 if sparse else count, len(x)))
        for term, each in self._terms:
            frequencies = term.rows.table.weights
            directions = each.kinks.count * len(x)
            for rows, found in term.by_row(each.linearised, x, directions=directions):
                found = found.reshape(-1, 2 + len(x))
                if (endless := np.isinf(found[:, :1])).any():  # an infinite bound is never met
                    sides = np.sign(found[:, :1]) * np.eye(1, found.shape[1])
                    found = np.where(endless, sides, found)
                scale = 1 if frequencies is None else frequencies[rows].repeat(each.kinks.count)
                place = slice(done, done := done + len(found))
                arguments[place] = found[:, 0]
                weights[place] = found[:, 1] * scale
                if sparse:
                    parts.append(scipy.sparse.csr_array(found[:, 2:]))
                else:
                    slopes[place] = found[:, 2:]
        return Linearised(arguments, weights, stacked(parts) if sparse else slopes)

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        """The units of each section that has kinks, and the kinks of each."""
        return [
            (1 if each.joint else term.rows.length, each.kinks.count) for term, each in self._terms
        ]

    def _split(self, by_kink: np.ndarray) -> list[np.ndarray]:
        parts = np.split(by_kink, np.cumsum(list(map(prod, self._shapes)))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes)]

    @property
    def may_have_knots(self) -> bool:
        return any(each.kinks.nested or not each.kinks.are_terms for _, each in self._terms)

    def knots(self, x: Floats) -> Mask:
        """The coordinates that move innermost kinks which the rest of `nll` goes on to use.

        Only kinks with rows on both sides count, so a guard such as `maximum(p, 1e-12)` does not.
        """
        arguments, _, slopes = self.linearised(x)
        chosen = np.zeros(len(arguments))
        for part, given, (_, each) in zip(self._split(chosen), self._split(arguments), self._terms):
            for place in each.kinks.innermost:
                part[:, place] = (given[:, place] < 0).any() and (given[:, place] > 0).any()
        return np.asarray(chosen @ abs(slopes) > 0)

    def on(self, objective: Objective) -> "Piecewise":
        """For the same rows, with other penalties."""
        return Piecewise(objective, self._kinked, self.route)

    def are_nested(self, chosen: Mask) -> bool:
        """Whether the argument of one of these kinks may depend on another of them."""
        return any(
            (part[:, inner].any(axis=1) & part[:, outer].any(axis=1)).any()
            for part, (_, each) in zip(self._split(chosen), self._terms)
            for inner, outer in each.kinks.nested
        )

    def lagrangian(self, signs: Floats) -> Objective:
        """The loss with s·a for each |a|. Where a is 0, s is a multiplier between −1 and 1."""
        objective = self.objective
        parts = iter(self._split(signs))
        nlls = []
        sections = []
        for term, each in zip(objective.data, self._kinked):
            table = term.rows.table
            if each is not None:
                column = next(parts)[0] if each.joint else next(parts)
                table = replace(table, columns=(*table.columns, column))
            nlls.append((each.signed if each else term.formula.nll, term.section.joint))
            sections.append(replace(term.section, table=table))
        program = objective.program.derived(Piecewise, lambda: objective.program.with_nlls(nlls))
        smooth = Objective.of(program, objective.context, Dataset(tuple(sections)), objective.team)
        return replace(smooth, penalties=objective.penalties)
