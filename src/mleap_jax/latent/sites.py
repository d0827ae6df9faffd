"""The few places at which one row reads the latent variables, such as `u[g]` or `z @ u`.

With a variable of its own at each, a row has a small dense Hessian, however the rows are linked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from ..common import Array
from ..execution.blocks import Block
from ..tracing.jaxprs import REARRANGING, aval, bind, dependants, interpret, live_equations
from ..tracing.traced import Traced
from .summand import Leaves
from .variables import Theta, Variables

_MOST_VARIABLES = 16  # a row's Hessian has the square of this many, and colouring then costs less

Reading = tuple[jax.Array, jax.Array | None]  # positions in u, and any features that multiply them


class Kind(Enum):
    PICK = auto()  # entries at an index that comes from the row
    PRODUCT = auto()  # entries times a vector that comes from the row
    SHARED = auto()  # the same entries for every row


class Site(NamedTuple):
    kind: Kind
    variable: Var  # to which z is added
    eqn: JaxprEqn | None = None  # whose result that is
    side: int = 0  # the operand that holds the entries


@dataclass(frozen=True, eq=False)
class Sites:
    """A traced `nll`, with u at zero and z added at each site."""

    nll: Traced
    variables: Variables
    sites: tuple[Site, ...]
    shared_uses: frozenset[int]  # the identity of each equation that takes a shared site
    constants: tuple[Var, ...]  # a row's log-factorials, which would cost more than all the rest

    @classmethod
    def of(cls, nll: Traced, variables: Variables) -> "Sites | None":
        """None if the rows read u in some other way, or too much of it."""
        jaxpr, leaves = nll.jaxpr, len(variables.layout.leaves)
        of_params, of_row = (
            dependants(jaxpr, v) for v in (jaxpr.invars[:leaves], jaxpr.invars[leaves:])
        )
        sources = {jaxpr.invars[k] for k in variables.latent}  # only rearranged, so far
        sites, uses, constants = dict[Var, Site](), set(), []
        for eqn in live_equations(jaxpr):
            atoms = [None if isinstance(atom, Literal) else atom for atom in eqn.invars]
            read = [k for k, atom in enumerate(atoms) if atom in sources]
            others = {atom for atom in atoms if atom not in sources}
            name, result, plain = eqn.primitive.name, eqn.outvars[0], not others & of_params
            moved = name in REARRANGING and max(read, default=0) < (REARRANGING[name] or len(atoms))
            if name == "lgamma" and plain and not read and not aval(result).shape:
                constants.append(result)
            if not read:
                continue
            if plain and (moved or _is_a_copy(eqn)) and not others & of_row:
                sources.update(eqn.outvars)
            elif plain and moved and name in ("gather", "dynamic_slice"):
                sites[result] = Site(Kind.PICK, result, eqn)
            elif plain and len(read) == 1 and _is_by_a_vector(eqn, read[0]):
                sites[result] = Site(Kind.PRODUCT, result, eqn, read[0])
            else:
                sites.update({v: Site(Kind.SHARED, v) for v in atoms if v and v in sources})
                uses.add(id(eqn))
        found = cls(nll, variables, tuple(sites.values()), frozenset(uses), tuple(constants))
        bare = not isinstance(jaxpr.outvars[0], Literal) and jaxpr.outvars[0] in sources
        return found if 0 < found.size <= _MOST_VARIABLES and not bare else None

    @property
    def size(self) -> int:
        return sum(aval(site.variable).size for site in self.sites)

    def __call__(
        self, block: Block, theta: Theta, z: jax.Array, scales: Leaves | None
    ) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of rows that end in their `constants`. `z` has a column for each."""
        layout = self.variables.layout
        zeros = [lax.full(layout.shapes[k], 0, z.dtype) for k in self.variables.latent]
        leaves = self.variables.leaves(theta, zeros)

        def term(z: jax.Array, row: Sequence[Array]) -> jax.Array:
            shifts, start = {}, 0
            for site in self.sites:
                size, shape = aval(site.variable).size, aval(site.variable).shape
                shifts[site.variable], start = z[start : start + size].reshape(shape), start + size
            return self._run([*leaves, *row], shifts)[0]

        terms = jax.vmap(term, (1, 0))(z, block.columns)
        return block.weighted_sum(terms if scales is None else terms * scales[0])

    def readings(self, block: Block) -> tuple[list[Reading], list[jax.Array]]:
        """What each site reads, and the `constants`."""
        leaves = [jnp.zeros(shape) for shape in self.variables.layout.shapes]

        def found(u: jax.Array, row: Sequence[Array]) -> dict[Var, list[jax.Array]]:
            given = dict(zip(self.variables.latent, self.variables.shaped(u)))
            return self._run([given.get(k, each) for k, each in enumerate(leaves)] + [*row], {})[1]

        def of_row(*row: Array) -> tuple[list[Reading], list[jax.Array]]:
            count = jnp.arange(1.0, self.variables.size + 1)
            counted, zeroed, readings = found(count, row), found(0 * count, row), list[Reading]()
            for site in self.sites:
                entries, features, *_ = *counted[site.variable], None
                # What is constant among them, such as a reference level, cancels and gives NONE.
                positions = entries - zeroed[site.variable][0] - 1
                readings.append((_by_variable(site, positions), features))
            return readings, [zeroed[constant][0] for constant in self.constants]

        axes = [(0 if site.kind is Kind.PICK else None, 0) for site in self.sites]
        return jax.vmap(of_row, out_axes=(axes, 0))(*block.columns)

    def _run(
        self, args: Sequence[Array], shifts: dict[Var, jax.Array]
    ) -> tuple[jax.Array, dict[Var, list[jax.Array]]]:
        """`nll`, with the constants and what each site meets: its entries, then any features."""
        by_variable, met = {site.variable: site for site in self.sites}, {}
        arity = len(self.nll.jaxpr.invars)
        known: dict[Var, Any] = dict(zip(self.constants, args[arity:]))

        def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
            if eqn.outvars and (constant := eqn.outvars[0]) in self.constants:
                met[constant] = [known[constant]] if known else bind(eqn, inputs, eqn.params)
                return met[constant]
            site = by_variable.get(eqn.outvars[0]) if eqn.outvars else None
            if site is not None and site.eqn is eqn:
                (result,) = bind(eqn, inputs, eqn.params)
                factors = inputs[::-1] if site.side else inputs
                met[site.variable] = [result] if site.kind is Kind.PICK else factors
                return [lax.add(result, shifts[site.variable]) if shifts else result]
            if id(eqn) not in self.shared_uses:
                return None
            for k, atom in enumerate(eqn.invars):
                if not isinstance(atom, Literal) and atom in shared:
                    met[atom] = [inputs[k]]
                    inputs[k] = lax.add(inputs[k], shifts[atom]) if shifts else inputs[k]
            return bind(eqn, inputs, eqn.params)

        shared = {site.variable for site in self.sites if site.kind is Kind.SHARED}
        (term,) = interpret(self.nll.jaxpr, self.nll.consts, args[:arity], rule)
        return term, met


def _is_a_copy(eqn: JaxprEqn) -> bool:
    same = aval(eqn.invars[0]).dtype == aval(eqn.outvars[0]).dtype
    return same and eqn.primitive.name in ("copy", "convert_element_type")


def _is_by_a_vector(eqn: JaxprEqn, side: int) -> bool:
    if eqn.primitive.name != "dot_general" or aval(eqn.invars[1 - side]).ndim != 1:
        return False
    return len(eqn.params["dimension_numbers"][0][side]) == 1


def _by_variable(site: Site, positions: jax.Array) -> jax.Array:
    """With a row for each of the site's variables."""
    if site.kind is Kind.PRODUCT and site.eqn is not None:
        (axis,) = site.eqn.params["dimension_numbers"][0][site.side]
        positions = jnp.moveaxis(positions, axis, -1)
    positions = jnp.nan_to_num(positions, nan=-1).astype(np.int64)
    return positions.reshape(aval(site.variable).size, -1)
