"""The few places at which one row reads the parameters, such as `a[g]`, `x @ b` or a scale.

What is computed from the parameters alone is shared by all rows. A read takes a few numbers from
one such source, and the row's term is a small function of its reads. However a source is spelled,
the Hessian is Σ AᵢᵀHᵢAᵢ in the sources, where Hᵢ is small and Aᵢ comes from the data.
"""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ..common import Array, Indices
from ..linalg.pattern import NONE
from ..sparse import Compressed
from ..tracing.jaxprs import (
    REARRANGING,
    aval,
    bind,
    computed,
    dependants,
    is_float,
    leading_to,
    variables,
    without_repeats,
)
from ..tracing.sparse import product_p, reading
from ..tracing.traced import Traced
from .walk import Known, Walk

FEW = 16  # numbers that one row reads; its Hessian has the square of this many

Matrices = Mapping[str, Compressed] | None


class Kind(Enum):
    PICK = auto()  # entries at an index that comes from the row
    PRODUCT = auto()  # entries times a vector that comes from the row
    SPARSE = auto()  # the same for a sparse vector
    WHOLE = auto()  # all of the source, for every row


class Read(NamedTuple):
    kind: Kind
    source: Var
    result: Var
    eqn: JaxprEqn | None = None  # which makes the one from the other

    @property
    def size(self) -> int:
        return aval(self.result).size

    @property
    def operands(self) -> list[Any]:
        """What it takes from the row: indices, features, or the number of a sparse row."""
        atoms = [] if self.eqn is None else self.eqn.invars
        return [a for a in atoms if a is not self.source][-1 if self.kind is Kind.SPARSE else 0 :]

    @property
    def axis(self) -> int:
        """That along which a product's source meets the features."""
        if self.eqn is None or self.kind is not Kind.PRODUCT:
            return 0
        side = int(self.eqn.invars[1] is self.source)
        return self.eqn.params["dimension_numbers"][0][side][0]


class Reads:
    """Those of the inputs that are `varying`. Without `picks`, an indexed source is read whole."""

    def __init__(self, nll: Traced, varying: Collection[int], picks: bool = True) -> None:
        self._nll = nll
        self.jaxpr = jaxpr = without_repeats(nll.jaxpr)
        self._inputs = [jaxpr.invars[k] for k in varying if aval(jaxpr.invars[k]).size]
        self._varying = dependants(jaxpr, self._inputs)
        self._of_params = dependants(jaxpr, jaxpr.invars[: nll.parameters])
        self._of_row = dependants(jaxpr, jaxpr.invars[nll.parameters :])

        found = []
        whole = self._sources(jaxpr.outvars)
        for eqn in jaxpr.eqns:
            sources = self._sources(eqn.invars)
            if sources and not self._of_row.isdisjoint(eqn.outvars):
                kind = self._kind(eqn, sources[0])
                if kind is Kind.WHOLE or (kind is Kind.PICK and not picks):
                    whole += sources
                else:
                    found.append(Read(kind, sources[0], eqn.outvars[0], eqn))
        found += (Read(Kind.WHOLE, source, source) for source in self._narrowest(whole))
        made = [*jaxpr.invars, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)]
        self.each = tuple(sorted(found, key=lambda read: made.index(read.source)))
        self.size = sum(read.size for read in self.each)

    def _sources(self, atoms: Sequence[Var | Literal]) -> list[Var]:
        shared = (v for v in variables(atoms) if v in self._varying and v not in self._of_row)
        return [v for v in dict.fromkeys(shared) if is_float(v) and aval(v).size]

    def _kind(self, eqn: JaxprEqn, source: Var) -> Kind:
        name = eqn.primitive.name
        others = [atom for atom in eqn.invars if atom is not source]
        if not self._of_params.isdisjoint(variables(others)):
            return Kind.WHOLE
        if name in ("gather", "dynamic_slice"):
            return Kind.PICK
        if eqn.primitive is product_p:
            is_one_row = aval(others[-1]).size == 1
            return Kind.SPARSE if is_one_row else Kind.WHOLE
        if name == "dot_general" and aval(others[0]).ndim == 1:
            summed, _ = eqn.params["dimension_numbers"]
            return Kind.PRODUCT if len(summed[0]) == 1 else Kind.WHOLE
        return Kind.WHOLE

    def _narrowest(self, sources: list[Var]) -> list[Var]:
        """Earlier variables that these are computed from, so that σ stands for σ² and log σ."""
        chosen = dict.fromkeys(sources)
        for eqn in reversed(self.jaxpr.eqns):
            results = [v for v in eqn.outvars if v in chosen]
            inputs = self._sources(eqn.invars)
            added = sum(aval(v).size for v in inputs if v not in chosen)
            allowed = 0 if eqn.primitive.name in REARRANGING else FEW
            if results and added <= max(allowed, sum(aval(v).size for v in results)):
                chosen = {v: None for v in [*inputs, *chosen] if v not in results}
        return list(chosen)

    @property
    def rest(self) -> list[JaxprEqn]:
        """The equations that make the term from the results of the reads."""
        return leading_to(self.jaxpr, self.jaxpr.outvars, {read.result for read in self.each})

    @property
    def are_rearrangements(self) -> bool:
        """Whether the sources only move the varying numbers about, and are their only use."""
        sources = [read.source for read in self.each]
        for eqn in leading_to(self.jaxpr, sources):
            moves = eqn.primitive.name in (*REARRANGING, "copy", "convert_element_type")
            of_params = self._of_params.intersection(variables(eqn.invars))
            if of_params and not (moves and of_params <= self._varying and is_float(*eqn.outvars)):
                return False
        used = variables([atom for eqn in self.rest for atom in eqn.invars])
        return set(self._inputs).isdisjoint(set(used) - {read.result for read in self.each})

    def positions(self, entries: Mapping[int, Indices]) -> list[Indices] | None:
        """For each read, the one entry that each number in its source depends on, or `NONE`.

        The `entries` number those of some inputs. None if any number depends on several.
        """
        sources = [read.source for read in self.each]
        shared = self.jaxpr.replace(eqns=leading_to(self.jaxpr, sources))
        inputs = [Known.of_entries(entries.get(k)) for k in range(len(shared.invars))]
        walk = Walk(shared, self._nll.consts, inputs)
        found = [walk.known(source).in_full(aval(source).shape) for source in sources]
        return None if any(each.shape[-1] > 1 for each in found) else [f[..., 0] for f in found]

    def values(
        self,
        wanted: Sequence[Var | Literal],
        args: Sequence[Array],
        matrices: Matrices = None,
        given: Mapping[Var, Array] | None = None,
    ) -> list[jax.Array]:
        """Of any variables, under a trace. `args` may stop short of those that are not needed."""
        consts = self._nll.consts if matrices is None else reading(self._nll, matrices).consts
        known = dict(zip(self.jaxpr.invars, args)) | dict(given or {})
        return computed(self.jaxpr, consts, known, wanted)

    def results(self, args: Sequence[Array], matrices: Matrices = None) -> list[jax.Array]:
        return self.values([read.result for read in self.each], args, matrices)

    def term(
        self,
        results: Sequence[jax.Array],
        args: Sequence[Array],
        matrices: Matrices = None,
        given: Mapping[Var, Array] | None = None,
    ) -> jax.Array:
        """The row's `nll` if its reads gave these `results`."""
        known = {read.result: each for read, each in zip(self.each, results)} | dict(given or {})
        return self.values(self.jaxpr.outvars, args, matrices, known)[0]

    def shaped(self, flat: jax.Array, reads: Sequence[Read] = ()) -> list[jax.Array]:
        """Numbers for these `reads` or for all, in the shapes and types of their results."""
        parts = []
        start = 0
        for read in reads or self.each:
            part = flat[start : start + read.size].reshape(aval(read.result).shape)
            parts.append(part.astype(aval(read.result).dtype))
            start += read.size
        return parts

    def picked(self, read: Read, args: Sequence[Array]) -> jax.Array:
        """The flat places in its source of the numbers that a pick gives; `NONE` if outside."""
        assert read.eqn is not None
        places = jnp.arange(aval(read.source).size, dtype=float).reshape(aval(read.source).shape)
        inputs = [places, *self.values(read.operands, args)]
        (found,) = bind(read.eqn, inputs, read.eqn.params)
        return jnp.nan_to_num(found, nan=NONE).astype(np.int64).ravel()
