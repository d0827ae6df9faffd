"""The root of a sum of squares, however the squares are picked out, scaled and added up."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from ..common import Floats, Indices
from ..tracing.jaxprs import REARRANGING, aval, bind
from ..tracing.norms import squared
from .graph import Graph
from .sites import Evaluated, Given, Kind, Read, Site, times

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_IN_ORDER = {"reshape", "squeeze", "convert_element_type", "copy"}


class _Components(NamedTuple):
    """The numbers `scales * root.ravel()[places]`, each in the norm at one of the `results`."""

    root: Var
    places: Indices
    scales: Floats
    results: Indices

    def numbers(self, root: jax.Array) -> jax.Array:
        picked = jnp.ravel(root)
        if not np.array_equal(self.places, np.arange(len(picked))):
            picked = picked[self.places]
        return picked if (self.scales == 1).all() else picked * self.scales

    def _is_regular(self, count: int) -> bool:
        """Whether each of so many norms has an equal run of them, and needs no indices."""
        return np.array_equal(self.results, np.arange(count).repeat(len(self.results) // count))

    def summed(self, numbers: jax.Array, count: int) -> jax.Array:
        if self._is_regular(count):
            return numbers.reshape(count, -1).sum(axis=1)
        return jnp.zeros(count, numbers.dtype).at[self.results].add(numbers)

    def spread(self, norms: jax.Array) -> jax.Array:
        if self._is_regular(len(norms)):
            return jnp.repeat(norms, len(self.results) // len(norms))
        return norms[self.results]


@dataclass(frozen=True, eq=False)
class Norm(Site):
    graph: Graph

    @classmethod
    def of(cls, eqn: JaxprEqn, graph: Graph) -> "Norm | None":
        name = eqn.primitive.name
        is_root = name == "sqrt" or (name == "pow" and graph.number(eqn.invars[1]) == 0.5)
        return cls(eqn, graph) if is_root and _is_sum_of_squares(eqn.invars[0], graph) else None

    @cached_property
    def _components(self) -> list[_Components]:
        """There are none if some square is subtracted."""
        everything = scipy.sparse.eye_array(self.result.size, format="csr")
        found = []
        for root, matrix in _coefficients(self.eqn.invars[0], everything, self.graph):
            entries = matrix.sorted_indices().tocoo()
            if (entries.data < 0).any():
                return []
            results, places = entries.coords
            if len(results):
                found.append(_Components(root, places, np.sqrt(entries.data), results))
        return found

    @cached_property
    def _results(self) -> Indices:
        return np.concatenate([np.empty(0, int), *(each.results for each in self._components)])

    @cached_property
    def kinds(self) -> Indices:
        return np.where(np.bincount(self._results)[self._results] > 1, Kind.NORM, Kind.ABS)

    @cached_property
    def owners(self) -> Indices:
        _, first, atom = np.unique(self._results, return_index=True, return_inverse=True)
        return first[atom]

    def evaluated(self, read: Read, given: Given | None) -> Evaluated:
        components = self._components
        parts = [each.numbers(read(each.root)).astype(self.result.dtype) for each in components]
        arguments = jnp.concatenate(parts)
        if given is None:
            return Evaluated(arguments)
        ends = np.cumsum([0, *map(len, parts)]).tolist()
        shares = [given.part(slice(*pair), self.result.dtype) for pair in pairwise(ends)]

        def summed(terms: Iterable[jax.Array]) -> jax.Array:
            sums = (each.summed(own, self.result.size) for each, own in zip(components, terms))
            return reduce(lax.add, sums)

        along = summed(times(own.signs, part) for own, part in zip(shares, parts))
        rest = (
            own.curvatures * (part - own.signs * each.spread(along)) ** 2 / 2 + own.shifts
            for each, own, part in zip(components, shares, parts)
        )
        return Evaluated(arguments, [(along + summed(rest)).reshape(self.result.shape)])


def _root_of(eqn: JaxprEqn) -> Var | None:
    """What it squares, perhaps within a product with itself."""
    if eqn.primitive.name != "dot_general":
        return squared(eqn)
    left, right = eqn.invars
    is_inner = left is right and isinstance(left, Var) and aval(left).ndim == 1
    return left if is_inner and not aval(eqn.outvars[0]).ndim else None  # type: ignore[return-value]


def _is_sum_of_squares(atom: Var | Literal, graph: Graph) -> bool:
    eqn = graph.maker(atom)
    if eqn is None or atom not in graph.varying:
        return False
    if _root_of(eqn) is not None:
        return True
    passing = _linear_in(eqn, graph)
    return bool(passing) and all(_is_sum_of_squares(eqn.invars[k], graph) for k in passing)


def _linear_in(eqn: JaxprEqn, graph: Graph) -> Collection[int]:
    """The operands of which it is a linear map that is known beforehand; or else none."""
    name = eqn.primitive.name
    varying = [k for k, atom in enumerate(eqn.invars) if graph.varies(atom)]
    others = [atom for atom in eqn.invars if not graph.varies(atom)]
    if not all(map(graph.is_constant, others)):
        return ()
    if name in ("add", "add_any", "concatenate", "stack"):
        is_linear = all(graph.number(atom) == 0 for atom in others)
    elif name == "pad":
        is_linear = graph.number(eqn.invars[1]) == 0
    elif name == "scatter-add":
        is_linear = graph.number(eqn.invars[0]) == 0 and aval(eqn.outvars[0]).ndim == 1
    elif name == "dot_general":
        is_linear = len(varying) == 1 and aval(eqn.invars[varying[0]]).ndim == 1
    elif name == "mul":
        is_linear = len(varying) == 1
    else:
        moves = REARRANGING.get(name) == 1 and len(eqn.outvars) == 1
        is_linear = varying == [0] and (moves or name in (*_IN_ORDER, "reduce_sum", "div"))
    return varying if is_linear else ()


def _coefficients(
    atom: Var | Literal, onward: "csr_array", graph: Graph
) -> Sequence[tuple[Var, "csr_array"]]:
    """Each root, with the matrix that takes its squares to `onward @ atom`."""
    eqn = graph.maker(atom)
    assert eqn is not None
    root = _root_of(eqn)
    if root is not None:
        is_summed = eqn.primitive.name == "dot_general"
        return [(root, onward[:, np.zeros(aval(root).size, int)] if is_summed else onward)]
    return [
        found
        for k in _linear_in(eqn, graph)
        for found in _coefficients(eqn.invars[k], onward @ _matrix(eqn, k, graph), graph)
    ]


def _matrix(eqn: JaxprEqn, operand: int, graph: Graph) -> "csr_array":
    """That of the equation in one flattened operand."""
    name = eqn.primitive.name
    result = aval(eqn.outvars[0])
    source = aval(eqn.invars[operand])
    outputs = np.arange(result.size).reshape(result.shape)
    inputs = np.arange(source.size).reshape(source.shape)
    scales: Floats | float = 1.0
    if name == "dot_general":
        (axis,) = eqn.params["dimension_numbers"][0][1 - operand]
        features = np.moveaxis(graph.value(eqn.invars[1 - operand]), axis, -1)
        return scipy.sparse.csr_array(features.reshape(result.size, -1) * 1.0)
    if name in _IN_ORDER:
        inputs = outputs
    elif name == "reduce_sum":
        outputs = np.expand_dims(outputs, eqn.params["axes"])
    elif name == "scatter-add":
        outputs = graph.value(eqn.invars[1]).reshape(source.shape)
    elif name in ("mul", "div"):
        scales = graph.value(eqn.invars[1 - operand]) ** (1.0 if name == "mul" else -1.0)
    elif name in REARRANGING:
        inputs = _places(eqn, operand, graph)
    entries, rows, columns = (each.ravel() for each in np.broadcast_arrays(scales, outputs, inputs))
    kept = (entries != 0) & (columns >= 0) & (rows >= 0) & (rows < result.size)
    found = entries[kept], (rows[kept], columns[kept])
    return scipy.sparse.csr_array(found, (result.size, source.size))


def _places(eqn: JaxprEqn, operand: int, graph: Graph) -> Indices:
    """Where in that operand each number of the result comes from, or −1."""
    moved = REARRANGING[eqn.primitive.name] or len(eqn.invars)
    inputs = [np.zeros(aval(atom).shape) for atom in eqn.invars[:moved]]
    inputs[operand] += np.arange(1, inputs[operand].size + 1).reshape(inputs[operand].shape)
    inputs += map(graph.value, eqn.invars[moved:])
    with jax.ensure_compile_time_eval():
        (numbers,) = bind(eqn, inputs, eqn.params)
    return np.nan_to_num(np.asarray(numbers)).astype(int) - 1
