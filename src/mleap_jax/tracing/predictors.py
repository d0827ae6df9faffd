"""Finding the parameters that reach a row only through products such as `x @ beta`."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .jaxprs import aval, dependants


class Predictor(NamedTuple):
    """The product of a vector of data with a parameter leaf, which is a vector or a matrix."""

    leaf: int
    axis: int  # of the leaf, along which it meets the data
    features: Var
    equations: tuple[JaxprEqn, ...]  # each place where the user wrote this same product

    @property
    def size(self) -> int:
        return aval(self.equations[0].outvars[0]).size


def find_predictors(jaxpr: Jaxpr, eligible: Sequence[bool]) -> list[Predictor]:
    """The products of each `eligible` leaf that has no other use. Leaves are the first inputs."""
    leaves = jaxpr.invars[: len(eligible)]
    varying = dependants(jaxpr, leaves)
    predictors: list[Predictor] = []
    for number, leaf in enumerate(leaves):
        usable = eligible[number] and aval(leaf).size and aval(leaf).ndim <= 2
        if not usable or leaf in _variables(jaxpr.outvars):
            continue
        uses: dict[tuple[int, Var] | None, list[JaxprEqn]] = {}
        for eqn in jaxpr.eqns:
            if leaf in _variables(eqn.invars):
                uses.setdefault(_product(eqn, leaf, varying), []).append(eqn)
        if None not in uses:
            predictors += [Predictor(number, *use, tuple(uses[use])) for use in uses if use]
    return predictors


def _product(eqn: JaxprEqn, leaf: Var, varying: set[Var]) -> tuple[int, Var] | None:
    """The leaf's axis and the data, if `eqn` multiplies the leaf by a vector of data."""
    if eqn.primitive.name != "dot_general":
        return None
    side = int(eqn.invars[1] is leaf)
    axes, other = eqn.params["dimension_numbers"][0][side], eqn.invars[1 - side]
    if isinstance(other, Literal) or other in varying or aval(other).ndim != 1 or len(axes) != 1:
        return None
    return axes[0], other


def _variables(atoms: Sequence[Var | Literal]) -> set[Var]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}
