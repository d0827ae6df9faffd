"""A model's loss as a plain JAX function of the parameters and the rows, for any transform."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .common import Array, PyTree
from .data import convert
from .datasets import Dataset, Part, Section, named
from .labels import Headings, with_columns
from .names import Labels, labelled, leaf_name
from .sparse import Compressed
from .tracing.sparse import on_sparse_rows
from .tracing.traced import mended, trace
from .trees import Carried

Nll = Callable[..., jax.Array]


class Density(Protocol):
    """What is read of a `Model`."""

    def _terms(self, part: Part, joint: bool, params: PyTree, *data: PyTree) -> jax.Array: ...
    @property
    def _has_penalty(self) -> bool: ...
    def _log_prior(self, params: PyTree) -> jax.Array: ...
    def _log_density(self, params: PyTree) -> jax.Array: ...


class Arrays(NamedTuple):
    """The numbers of a data set, in the caller's precision."""

    data: list[PyTree]  # for each section
    weights: list[Array | None]
    matrices: Mapping[str, Compressed]

    @classmethod
    def of(cls, dataset: Dataset) -> "Arrays":
        dtype, tables = jnp.result_type(float), [section.table for section in dataset.sections]
        return cls(
            [t.structure.unflatten(convert(column, dtype) for column in t.columns) for t in tables],
            [None if t.weights is None else convert(t.weights, dtype) for t in tables],
            jax.tree.map(np.ndarray.view, dataset.matrices or {}),
        )

    @property
    def rows(self) -> jax.Array:
        """Their total weight, and at least 1."""
        lengths = (
            max((len(c) for c in jax.tree.leaves(d) if c.ndim), default=0) for d in self.data
        )
        counts = (n if w is None else w.sum() for n, w in zip(lengths, self.weights))
        return jnp.maximum(sum(counts), 1.0)


class _Call(NamedTuple):
    """What is compiled in of one section."""

    part: Part
    joint: bool
    headings: Headings
    sparse: tuple[tuple[int, str, int], ...]  # the position, label and width of each such column
    shapes: tuple[tuple[int, ...], ...]  # so that each executable counts against the cache

    @classmethod
    def of(cls, section: Section) -> "_Call":
        table = section.table
        sparse = tuple((k, table.labels[k], each.shape[1]) for k, each in table.sparse.items())
        return cls(section.part, section.joint, table.headings, sparse, tuple(table.shapes))


class Summation(NamedTuple):
    """All that is not numbers, which identifies the compiled code."""

    calls: tuple[_Call, ...]
    labels: Labels
    carried: Carried
    # A row of weight 0 has its true slope in that weight, at the cost of each row's gradient.
    slopes_at_zero: bool = False

    @classmethod
    def of(cls, dataset: Dataset, labels: Labels, carried: Carried) -> "Summation":
        return cls(tuple(map(_Call.of, dataset.sections)), labels, carried)

    def loss(self, model: Density, numbers: PyTree, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The loss, and the sum of its terms' absolute values."""
        closed = jax.make_jaxpr(partial(self._total, model))(numbers, arrays)
        value, magnitude = mended(closed, *jax.tree.leaves((numbers, arrays)))
        return value, magnitude

    def labels_for(self, model: Density, numbers: PyTree, arrays: Arrays) -> Labels:
        """Those of `init`, and those of the frames' columns that the parameters multiply."""
        uses, numbers = [], jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, float), numbers)
        for call, rows in zip(self.calls, arrays.data):
            if call.headings:
                unit = rows if call.joint else jax.tree.map(lambda column: column[0], rows)
                jaxpr = jax.make_jaxpr(self._nll(model, call, arrays))(numbers, *unit).jaxpr
                uses.append((jaxpr, call.headings))
        paths = jax.tree.leaves_with_path(numbers)
        return with_columns(self.labels, [leaf_name(path) for path, _ in paths], uses)

    def _total(self, model: Density, numbers: PyTree, arrays: Arrays) -> tuple[Array, Array]:
        numbers, terms = jax.tree.map(lambda p: jnp.asarray(p, float), numbers), []
        for call, rows, weights in zip(self.calls, arrays.data, arrays.weights):
            nll = self._nll(model, call, arrays)
            if weights is not None:
                rows = self._harmless(nll, numbers, rows, weights)
            each = nll(numbers, *rows) if call.joint else jax.vmap(partial(nll, numbers))(*rows)
            terms.append(each if weights is None else weights * each)
        if model._has_penalty:
            params = self.carried.around(numbers)
            with labelled(self.labels_for(model, numbers, arrays)):
                terms += [-model._log_prior(params), -model._log_density(params)]
        zero = jnp.zeros(())
        magnitude = sum((jnp.abs(each).sum() for each in terms), zero)
        return sum((each.sum() for each in terms), zero), lax.stop_gradient(magnitude)

    def _nll(self, model: Density, call: _Call, arrays: Arrays) -> Nll:
        def nll(numbers: PyTree, *row: PyTree) -> jax.Array:
            return model._terms(call.part, call.joint, self.carried.around(numbers), *row)

        name = named("nll", call.part)
        return partial(_on_sparse, nll, name, call.sparse, arrays.matrices) if call.sparse else nll

    def _harmless(self, nll: Nll, numbers: PyTree, rows: PyTree, weights: Array) -> PyTree:
        """With a row that counts in the place of those that do not, since 0 × NaN is NaN."""
        kept = counted = weights > 0
        if self.slopes_at_zero:
            at, given = lax.stop_gradient((numbers, rows))
            found = jax.vmap(partial(jax.value_and_grad(nll), at))(*given)
            sums = (leaf.reshape(len(leaf), -1).sum(1) for leaf in jax.tree.leaves(found))
            kept |= jnp.isfinite(sum(sums))
        row = jnp.where(kept, jnp.arange(len(kept)), jnp.argmax(counted))
        return jax.tree.map(lambda column: column[row], rows)


def _on_sparse(
    nll: Nll,
    name: str,
    sparse: Sequence[tuple[int, str, int]],
    matrices: Mapping[str, Compressed],
    params: PyTree,
    *row: PyTree,
) -> jax.Array:
    """`nll`, given the numbers of the rows that are `sparse`."""
    args, structure = jax.tree.flatten((params, *row))
    avals = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    before, dtype = len(jax.tree.leaves(params)), jnp.result_type(float)
    for k, _, width in sparse:
        avals[before + k] = jax.ShapeDtypeStruct((*avals[before + k].shape, width), dtype)
    traced = trace(lambda *args: nll(*jax.tree.unflatten(structure, args)), avals, dtype, name)
    labels = {before + k: label for k, label, _ in sparse}
    return on_sparse_rows(traced, labels, matrices, name, *args)
