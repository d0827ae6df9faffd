"""The one door by which a user's function enters. Everything later works from its jaxpr."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from ..common import Array, classic_primitives, is_traced
from . import faults, precision
from .digests import digest
from .float32 import with_narrow_rules
from .jaxprs import CALLS, aval, live_equations, pruned, transformed, used_inputs
from .mending import mended
from .scipy_products import scipy_products


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of arrays with one result. No jitted call is left in it, but for `one_hot`."""

    jaxpr: Jaxpr
    consts: Sequence[Array]
    parameters: int  # so many of its inputs, after which come the data
    dense: "Traced | None" = None  # if it takes the numbers of sparse rows: the same, of the rows
    key: Hashable = None  # that of its `Reading`

    def __call__(self, *args: Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *args)[0]

    @property
    def avals(self) -> list[Any]:
        return [aval(variable) for variable in self.jaxpr.invars]

    def like(self, function: Callable[..., jax.Array], *more: jax.ShapeDtypeStruct) -> "Traced":
        """Another function, traced for the same arguments and any `more`."""
        closed = jax.make_jaxpr(function)(*self.avals, *more)
        return Traced(closed.jaxpr, closed.consts, self.parameters)

    @cached_property
    def columns_read(self) -> list[int]:
        """The data that it uses."""
        return [k - self.parameters for k in used_inputs(self.jaxpr) if k >= self.parameters]

    @cached_property
    def columns_read_as_floats(self) -> list[int]:
        """The data that it uses, but for integers that it does not convert as they are."""
        live = live_equations(self.jaxpr)
        conversions = (eqn for eqn in live if "new_dtype" in eqn.params)
        to_floats = (eqn for eqn in conversions if eqn.params["new_dtype"] == self.avals[0].dtype)
        converted = {id(eqn.invars[0]) for eqn in to_floats}
        columns = self.jaxpr.invars[self.parameters :]
        return [
            k
            for k in self.columns_read
            if aval(columns[k]).dtype.kind == "f" or id(columns[k]) in converted
        ]

    @cached_property
    def columns_subtracted(self) -> list[tuple[int, int]]:
        """The pairs of data, one of which it takes from the other."""
        places = {id(v): k for k, v in enumerate(self.jaxpr.invars[self.parameters :])}
        pairs = (eqn.invars for eqn in self.jaxpr.eqns if eqn.primitive.name == "sub")
        return [(places[id(a)], places[id(b)]) for a, b in pairs if {id(a), id(b)} <= places.keys()]

    def compared_columns(self, in_products: bool = True) -> Sequence[int]:
        """The data in which NaN could decide something. See `faults.compared_inputs`."""
        return self._compared_columns[in_products]

    def audit(self, has_gaps: bool) -> "Audit | None":
        """What finds a `Fault` in the result; None if there can be none.

        `has_gaps` says whether a compared column may hold NaN.
        """
        return self._audit_with_gaps if has_gaps or self._closes_over_gaps else self._index_audit

    @cached_property
    def _compared_columns(self) -> list[list[int]]:
        find = partial(faults.compared_inputs, self.jaxpr, self.parameters)
        return [find(in_products=False), find(in_products=True)]

    @cached_property
    def _closes_over_gaps(self) -> bool:
        floats = (each for each in self.consts if jnp.issubdtype(each.dtype, jnp.floating))
        has_nan = any(not is_traced(each) and np.isnan(each).any() for each in floats)
        return has_nan and faults.has_decisions(self.jaxpr)

    @cached_property
    def _index_audit(self) -> "Audit | None":
        return self._audit(lambda *_: None) if faults.has_indexing(self.jaxpr) else None

    @cached_property
    def _audit_with_gaps(self) -> "Audit":
        def has_gap(*row: jax.Array) -> jax.Array:
            each = [jnp.isnan(row[k]).any() for k in self.compared_columns()]
            return reduce(jnp.logical_or, each, jnp.array(self._closes_over_gaps))

        return self._audit(has_gap)

    def _audit(self, has_gap: Callable[..., jax.Array | None]) -> "Audit":
        opened = transformed(ClosedJaxpr(self.jaxpr, self.consts), opened=CALLS)

        def traced(find: Callable[..., jax.Array]) -> Traced:
            def codes(*args: jax.Array) -> jax.Array:
                gap = has_gap(*args[self.parameters :])
                return find(opened, self.parameters, gap, *args).astype(float)

            whole = self.like(codes)
            return Traced(pruned(whole.jaxpr), whole.consts, self.parameters)

        return Audit(cache(partial(traced, faults.faults)), cache(partial(traced, faults.suspects)))


class Audit(NamedTuple):
    """Two functions of the same arguments, each traced when it is first needed."""

    faults: Callable[[], Traced]  # the `Fault` of each number in the result, as a float
    suspects: Callable[[], Traced]  # 0 only if none has one; much cheaper


class Function(NamedTuple):
    """A user's function, as one of flat arrays."""

    name: str
    call: Callable[..., jax.Array]
    avals: Sequence[jax.ShapeDtypeStruct]
    parameters: int  # so many of its arguments, after which come the data
    dtype: np.dtype  # JAX's default precision, as it is to see it
    text: Sequence[Hashable] = ()  # the columns that it cannot have

    def read(self) -> "Reading":
        """One plain trace of it as it is now."""

        def attempt() -> ClosedJaxpr:
            return jax.make_jaxpr(lambda *args: self.call(*args))(*self.avals)

        with self._settings(), _CACHES.in_use(), scipy_products(), _explained(self):
            closed = precision.traced_afresh(attempt, self.dtype)
            if self.dtype == np.float32:
                precision.refresh(closed, self.call)
            key, _CACHES.are_stale = digest(closed)
        if _CACHES.are_stale:
            precision.unpin(closed)
        return Reading(self, closed, key)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        with jax.enable_x64(self.dtype == np.float64), classic_primitives():
            yield


class Reading(NamedTuple):
    """A function's trace as JAX gives it, which is cheap to make and to compare."""

    function: Function
    closed: ClosedJaxpr
    key: Hashable  # equal only if the function computes the same

    def traced(self) -> Traced:
        """Mended, and with its own copy of every array that it closes over."""
        function = self.function
        with function._settings():
            flat = mended(self.closed, function.parameters)
        if function.dtype == np.float32:
            flat = with_narrow_rules(flat)
        return Traced(flat.jaxpr, flat.consts, function.parameters, key=self.key)


def unjitted(function: Callable[..., Array]) -> Callable[..., Array]:
    """`jax.jit` would sort the keys of a dict on its way in."""
    is_jitted = isinstance(function, jax.stages.Wrapped)
    return getattr(function, "__wrapped__", function) if is_jitted else function


class _CachesOfJax:
    """JAX keeps the trace of a jitted function or of a loop's body, whatever that closes over.

    So once a user's have been traced, the next function is traced under a new key of JAX's caches.
    """

    def __init__(self) -> None:
        self.are_stale = False
        self._context = jax.make_user_context()
        self._keys = count()
        self._key = next(self._keys)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self.are_stale:
            self._key = next(self._keys)
        self.are_stale = True  # until the trace is seen to be plain
        with self._context(self._key):
            yield


_CACHES = _CachesOfJax()


@contextmanager
def _explained(function: Function) -> Iterator[None]:
    """JAX's errors, put in terms of what the user wrote."""
    name = function.name
    avals = function.avals
    text = function.text
    try:
        yield
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"`{name}` uses a Python `if`, `and`, `or`, `min` or `max` on a parameter or on the "
            "data, which JAX cannot trace. Use `jnp.where(condition, a, b)` or `jnp.maximum`."
        ) from error
    except (
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
        jax.errors.ConcretizationTypeError,
    ) as error:
        raise TypeError(
            f"`{name}` passes a parameter or the data to `numpy`, `scipy`, `math` or `float`, or "
            "indexes a NumPy array or list with them. Use `jax.numpy` (jnp) and `jax.scipy`."
        ) from error
    except KeyError as error:
        if error.args[0] in text:
            raise TypeError(
                f"`{name}` uses column {error.args[0]!r}, which holds text or dates, not numbers "
                "(from row 0). Encode it as integer codes or dummy columns."
            ) from None
        raise ValueError(f"`{name}` asks for {error}, which is not in `init` or `data`.") from error
    except TypeError as error:
        error.add_note(
            f"Raised by `{name}` with arguments of shapes {[aval.shape for aval in avals]}. A "
            "tuple of data is unpacked, anything else is one argument, and a list in `init` "
            "stays a list: use `np.array` for a vector."
        )
        raise
