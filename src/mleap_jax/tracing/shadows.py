"""Evaluating a jaxpr with a second array, a shadow, beside some of its values.

Shadows pass into and out of loops and branches, so a rule for them is written once, for a single
operation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from ..memory import unpinned
from .jaxprs import CHECKPOINTS, aval, checkpointed, scan_counts


class Shadowed(NamedTuple):
    value: Any
    shadow: jax.Array | None = None


Read = Callable[[Var | Literal], Shadowed]


class Shadowing(ABC):
    """The rules for one kind of shadow."""

    @abstractmethod
    def blank(self, value: Any) -> jax.Array | None:
        """A shadow that says nothing; None for a type that never has one."""

    @abstractmethod
    def step(self, eqn: JaxprEqn, read: Read) -> list[Shadowed]:
        """The outputs of an equation. `read` gives any variable before it."""

    @abstractmethod
    def enters(self, eqn: JaxprEqn, inputs: Sequence[Shadowed]) -> bool:
        """Whether a loop or a branch is to be followed inside, and not left to `step`."""

    def steered(self, outputs: list[Shadowed], choice: Shadowed) -> list[Shadowed]:
        """The outputs of a branch or a turn that was taken because of `choice`."""
        return outputs

    def run(self, closed: ClosedJaxpr, args: Sequence[Shadowed]) -> list[Shadowed]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, args))
        known.update(zip(jaxpr.constvars, (Shadowed(unpinned(each)) for each in closed.consts)))

        def read(atom: Var | Literal) -> Shadowed:
            return Shadowed(unpinned(atom.val)) if isinstance(atom, Literal) else known[atom]

        nested = {"scan": self._scan, "while": self._while, "cond": self._cond}
        nested |= dict.fromkeys(CHECKPOINTS, self._checkpoint)
        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            if eqn.primitive.name in nested and self.enters(eqn, inputs):
                outputs = nested[eqn.primitive.name](eqn, inputs)
            else:
                outputs = self.step(eqn, read)
            known.update(zip(eqn.outvars, outputs))
        return list(map(read, jaxpr.outvars))

    def shadow_of(self, item: Shadowed) -> Any:
        return self.blank(item.value) if item.shadow is None else item.shadow

    def _complete(self, items: Sequence[Shadowed], atoms: Sequence[Any]) -> list[Shadowed]:
        """With every shadow and the types of `atoms`, since each turn or branch must be alike."""
        values = (_typed(item.value, aval(atom).dtype) for item, atom in zip(items, atoms))
        return [Shadowed(value, self.shadow_of(item)) for value, item in zip(values, items)]

    def _scan(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> list[Shadowed]:
        body = eqn.params["jaxpr"]
        fixed, carried = scan_counts(eqn)

        def turn(carry: list[Shadowed], scanned: list[Shadowed]) -> tuple[Any, Any]:
            outputs = self.run(body, [*inputs[:fixed], *carry, *scanned])
            return self._complete(outputs[:carried], eqn.outvars), outputs[carried:]

        first = self._complete(inputs[fixed : fixed + carried], eqn.outvars)
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(turn, first, inputs[fixed + carried :], **options)
        return [*last, *stacked]

    def _while(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> list[Shadowed]:
        first_of_body = eqn.params["cond_nconsts"]
        first_carried = first_of_body + eqn.params["body_nconsts"]

        def condition(carry: list[Shadowed]) -> Shadowed:
            return self.run(eqn.params["cond_jaxpr"], [*inputs[:first_of_body], *carry])[0]

        def turn(carry: list[Shadowed]) -> list[Shadowed]:
            args = [*inputs[first_of_body:first_carried], *carry]
            outputs = self.steered(self.run(eqn.params["body_jaxpr"], args), condition(carry))
            return self._complete(outputs, eqn.outvars)

        first = self._complete(inputs[first_carried:], eqn.outvars)
        last = lax.while_loop(lambda carry: condition(carry).value, turn, first)
        return self.steered(last, condition(last))

    def _cond(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> list[Shadowed]:
        index, *operands = inputs

        def branch(body: ClosedJaxpr) -> list[Shadowed]:
            return self._complete(self.run(body, operands), eqn.outvars)

        branches = [partial(branch, body) for body in eqn.params["branches"]]
        return self.steered(lax.switch(index.value, branches), index)

    def _checkpoint(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> list[Shadowed]:
        return checkpointed(eqn, self.run)(inputs)


def _typed(value: Any, dtype: Any) -> Any:
    is_number = jnp.issubdtype(dtype, jnp.number)
    return lax.convert_element_type(value, dtype) if is_number else value
