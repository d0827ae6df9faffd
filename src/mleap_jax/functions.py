"""A model's functions as they are at one moment, traced for some parameters and data."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from .caches import Cache
from .common import PyTree, Shape, is_traced
from .data import working_dtype
from .datasets import Part, Section, named
from .labels import checking_lengths, with_columns
from .names import Labels, labelled, leaf_names
from .tracing import slips
from .tracing.products import with_products
from .tracing.sparse import with_sparse_rows
from .tracing.traced import Function, Reading, Traced
from .trees import Form


class Density(Protocol):
    """What is read of a `Model`."""

    def _terms(
        self, part: Part, joint: bool, params: PyTree, *data: PyTree, key: jax.Array | None = None
    ) -> jax.Array: ...

    @property
    def _of_params(self) -> dict[str, Callable[[PyTree], jax.Array]]: ...

    @property
    def _excesses(self) -> dict[str, Callable[[PyTree], jax.Array]]: ...

    @property
    def _traces(self) -> Cache[Any]: ...


class Request(NamedTuple):
    """What the functions are to be traced for."""

    form: Form
    sections: Sequence[Section]
    dtype: np.dtype  # of the rows
    prior_dtype: np.dtype
    axes: Labels  # those of `init`
    keyed: bool = False  # the data of a random key follow each row
    traced: Sequence[Any] = ()  # the parameters' leaves, where a transform may have traced them

    @property
    def key(self) -> Hashable:
        signatures = tuple(section.signature for section in self.sections)
        return self.form, signatures, self.dtype, self.prior_dtype, self.keyed


@dataclass(frozen=True)
class Functions:
    """Two of these are equal only if the functions compute the same."""

    nlls: tuple[Traced, ...]  # for each section
    of_params: tuple[tuple[str, Traced], ...]  # `log_prior` and `log_density`, where there are any
    axes: Labels  # with those of the frames' columns that the parameters multiply
    rules: tuple[tuple[str, Traced], ...] = ()  # the excess of each, which is no part of the loss

    def named(self, name: str) -> Traced | None:
        return dict(self.of_params).get(name)

    @property
    def consts(self) -> list[Any]:
        each = [*self.nlls, *(traced for _, traced in (*self.of_params, *self.rules))]
        return [constant for traced in each for constant in traced.consts]


def current(model: Density, request: Request) -> Functions:
    """One plain trace of each function. All else is reused if none of them has changed."""
    sections = request.sections
    leaves = leaf_names(request.form.structure)
    with checking_lengths(leaves, request.axes, [section.given for section in sections]):
        readings = [_nll(model, request, section).read() for section in sections]
    nlls = _reused(model, readings, request.key, partial(_checked, model, request, readings))
    # The sections of one part differ only in the size of their groups.
    uses = {s.part: (nll.jaxpr, s.table.headings) for s, nll in zip(sections, nlls)}
    axes = with_columns(request.axes, leaves, uses.values())
    with labelled(axes):
        functions = model._of_params | model._excesses
        others = [_of_params(request, *pair).read() for pair in functions.items()]
    traced = _reused(model, others, None, lambda: tuple(map(Reading.traced, others)))
    by_name = tuple(zip(functions, traced))
    terms = len(model._of_params)
    return Functions(nlls, by_name[:terms], axes, by_name[terms:])


class Snapshot:
    """Holds the functions that a fit first saw, whatever they close over later."""

    def __init__(self, model: Density) -> None:
        self._model = model
        self._first: tuple[Request, Hashable, Functions] | None = None

    def functions(self, request: Request) -> Functions:
        if self._first is None:
            found = current(self._model, request)
            shapes_only = request._replace(sections=[s.without_rows() for s in request.sections])
            self._first = shapes_only, request.key, found
            return found
        first, key, found = self._first
        if request.key == key:
            return found
        if _keys(current(self._model, first)) != _keys(found):
            raise ValueError(
                "Something that the model's functions close over has changed since the fit, and "
                "data of another shape need them to be traced again. Restore it, or fit again."
            )
        return current(self._model, request)


def _keys(functions: Functions) -> list[Hashable]:
    others = dict(functions.of_params + functions.rules).values()
    return [traced.key for traced in (*functions.nlls, *others)]


def _reused(
    model: Density,
    readings: Sequence[Reading],
    key: Hashable,
    build: Callable[[], tuple[Traced, ...]],
) -> tuple[Traced, ...]:
    if not readings or any(is_traced(c) for each in readings for c in each.closed.consts):
        return build()  # a traced value must not outlive its transform
    return model._traces.get((key, *(each.key for each in readings)), build)


def _checked(model: Density, request: Request, readings: Sequence[Reading]) -> tuple[Traced, ...]:
    def checked(section: Section, reading: Reading) -> Traced:
        traced = reading.traced()
        name = reading.function.name
        if section.has_data and (section.joint or section.members is not None):
            _refuse_slips(model, request, section, traced)
        elif section.has_data:
            traced = with_products(traced)
        return with_sparse_rows(traced, section.sparse_labels(traced.parameters), name)

    return tuple(map(checked, request.sections, readings))


def _refuse_slips(model: Density, request: Request, section: Section, traced: Traced) -> None:
    name = named("nll", section.part)
    rows = section.table.rows

    def doubled() -> Jaxpr:
        def shape(given: Shape) -> Shape:
            return (2 * rows, *given[1:]) if given[:1] == (rows,) else given

        return _nll(model, request, section, shape).read().traced().jaxpr

    if slips.pairs_all_rows(traced.jaxpr, traced.parameters):
        raise ValueError(
            f"`{name}` combines a column of shape (n, 1) with a vector of shape (n,), which "
            "broadcasts to n × n and pairs every row with every other. Pass a vector, such as "
            "df['y'] and not df[['y']], or take `[:, 0]` of the column."
        )
    if section.joint and slips.is_a_mean(traced.jaxpr, traced.parameters, rows, doubled):
        raise ValueError(
            f"The joint `{name}` is a mean over the rows, but a log-likelihood is their sum. A "
            "mean would make standard errors √n times too large, and a prior n times too strong. "
            "Use `.sum()`, or return one term for each row."
        )


def _nll(
    model: Density,
    request: Request,
    section: Section,
    reshaped: Callable[[Shape], Shape] = lambda shape: shape,
) -> Function:
    form = request.form
    dtype = request.dtype
    keyed = request.keyed
    table = section.table
    leaves = len(form.shapes)

    def nll(*args: jax.Array) -> jax.Array:
        row = table.unflatten(args[leaves : len(args) - keyed])
        key = jax.random.wrap_key_data(args[-1]) if keyed else None
        params = form.unflatten(args[:leaves])
        return model._terms(section.part, section.joint, params, *row, key=key)

    avals = _avals_of_params(request, dtype)
    for column, (shape, kind) in zip(table.columns, section.arguments):
        avals.append(_aval(column, reshaped(shape), working_dtype(kind, dtype)))
    if keyed:
        avals.append(jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))))
    return Function(named("nll", section.part), nll, avals, leaves, dtype, table.text)


def _of_params(request: Request, name: str, function: Callable[[PyTree], jax.Array]) -> Function:
    form = request.form
    dtype = request.prior_dtype
    avals = _avals_of_params(request, dtype)
    return Function(name, lambda *args: function(form.unflatten(args)), avals, len(avals), dtype)


def _avals_of_params(request: Request, dtype: np.dtype) -> list[Any]:
    pairs = zip_longest(request.traced, request.form.shapes)
    return [_aval(leaf, shape, dtype) for leaf, shape in pairs]


def _aval(given: Any, shape: Shape, dtype: np.dtype) -> Any:
    """Within `shard_map`, a type also says across which devices the value varies."""
    if is_traced(given) and jax.sharding.get_abstract_mesh().manual_axes:
        return jax.typeof(jnp.zeros_like(given, dtype, shape))
    return jax.ShapeDtypeStruct(shape, dtype)
