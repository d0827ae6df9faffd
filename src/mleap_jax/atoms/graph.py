"""What the search for atoms asks of a jaxpr."""

from collections.abc import Collection, Sequence
from functools import cached_property

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from ..tracing.jaxprs import (
    REARRANGING,
    aval,
    computed,
    dependants,
    differentiated,
    is_float,
    variables,
)

_SPREADING = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "copy"}
_ADDITIVE = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n", "copy"}
_ADDITIVE |= {"convert_element_type", *REARRANGING}
KINKS = {"abs", "max", "min", "clamp", "reduce_max", "reduce_min"}


class Graph:
    """A jaxpr, of which the inputs at some `positions` are parameters or depend on them."""

    def __init__(self, closed: ClosedJaxpr, positions: Collection[int]) -> None:
        self.closed = closed
        self.jaxpr = jaxpr = closed.jaxpr
        self.positions = positions
        self.varying = dependants(jaxpr, [jaxpr.invars[k] for k in positions])

    @cached_property
    def _makers(self) -> dict[Var, JaxprEqn]:
        return {variable: eqn for eqn in self.jaxpr.eqns for variable in eqn.outvars}

    @cached_property
    def _of_inputs(self) -> set[Var]:
        return dependants(self.jaxpr, self.jaxpr.invars)

    @cached_property
    def sloping(self) -> list[JaxprEqn]:
        """The equations between the parameters and the result that its gradient passes through."""
        return [
            eqn
            for eqn in differentiated(self.jaxpr)
            if any(v in self.varying and aval(v).size for v in eqn.outvars)
        ]

    def maker(self, atom: Var | Literal) -> JaxprEqn | None:
        return self._makers.get(atom) if isinstance(atom, Var) else None

    def made_by(self, atom: Var | Literal) -> str:
        eqn = self.maker(atom)
        return "" if eqn is None else eqn.primitive.name

    def users(self, variable: Var) -> list[JaxprEqn]:
        return [eqn for eqn in self.jaxpr.eqns if any(atom is variable for atom in eqn.invars)]

    def varies(self, atom: Var | Literal) -> bool:
        return isinstance(atom, Var) and atom in self.varying

    def is_constant(self, atom: Var | Literal) -> bool:
        return isinstance(atom, Literal) or atom not in self._of_inputs

    def number(self, atom: Var | Literal) -> float | None:
        """The one literal that fills it, if there is one."""
        if isinstance(atom, Literal):
            return float(atom.val) if np.ndim(atom.val) == 0 else None
        eqn = self.maker(atom)
        if eqn is None or eqn.primitive.name not in (*_SPREADING, "neg"):
            return None
        inner = self.number(eqn.invars[0])
        return -inner if inner is not None and eqn.primitive.name == "neg" else inner

    def value(self, atom: Var | Literal) -> np.ndarray:
        """That of a constant."""
        with jax.ensure_compile_time_eval():
            return np.asarray(computed(self.jaxpr, self.closed.consts, {}, [atom])[0])

    def is_affine(self, eqns: Sequence[JaxprEqn], sources: Sequence[Var]) -> bool:
        """Whether these equations are, in the `sources` and between any further kinks."""
        reached = dependants(self.jaxpr, sources)
        for eqn in eqns:
            name = eqn.primitive.name
            used = [k for k, v in enumerate(eqn.invars) if isinstance(v, Var) and v in reached]
            is_scaling = name in ("mul", "dot_general") and len(used) == 1
            is_scaling |= name == "div" and used == [0]
            if used and not (is_scaling or name in _ADDITIVE or name in KINKS):
                return False
        return True

    def compares_parameters(self, eqn: JaxprEqn) -> bool:
        is_order = eqn.primitive.name in ("lt", "le", "gt", "ge") and is_float(*eqn.invars)
        return is_order and not self.varying.isdisjoint(variables(eqn.invars))
