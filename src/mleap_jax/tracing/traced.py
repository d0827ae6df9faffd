"""Tracing a user's function once, so that everything later works from its jaxpr."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ..common import Array
from . import precision
from .float32 import narrow_custom_rules
from .integers import Widening
from .jaxprs import aval, interpret
from .special import SHORT_FORMS, needing_floats


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of arrays with one result, and with no calls to jitted functions left in it."""

    jaxpr: Jaxpr
    consts: Sequence[Array]
    dense: "Traced | None" = None  # if it takes the numbers of sparse rows: the same, of the rows

    def __call__(self, *args: Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *args)[0]

    @property
    def avals(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(aval(v).shape, aval(v).dtype) for v in self.jaxpr.invars]

    def like(self, function: Callable[..., jax.Array], *more: jax.ShapeDtypeStruct) -> "Traced":
        """Another function, traced for the same arguments and any `more`."""
        closed = jax.make_jaxpr(function)(*self.avals, *more)
        return Traced(closed.jaxpr, closed.consts)


def trace(
    function: Callable[..., jax.Array],
    avals: Sequence[jax.ShapeDtypeStruct],
    dtype: np.dtype,
    name: str,
    text: Sequence[Hashable] = (),
) -> Traced:
    """Trace `function` as if JAX's default precision were `dtype`."""

    def attempt() -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *args: function(*args))(*avals)

    with jax.enable_x64(dtype == np.float64):
        with _explained(name, avals, text):
            closed = precision.traced_afresh(attempt, dtype)
        flat = jax.make_jaxpr(partial(mended, closed))(*avals)
    precision.unpin(closed)
    if dtype == np.float32:
        narrow_custom_rules(flat.jaxpr)
    return Traced(flat.jaxpr, flat.consts)


def mended(closed: ClosedJaxpr, *args: Array) -> list[jax.Array]:
    """Evaluate with jitted calls inlined, and with no integer product left to wrap around."""
    widening = Widening()

    def rule(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array] | None:
        name = eqn.params.get("name")
        if eqn.primitive.name == "jit":
            call = eqn.params["jaxpr"]
            for (known, module), short_form in SHORT_FORMS.items():
                if name == known and module in call.jaxpr.debug_info.func_src_info:
                    return [short_form(*inputs)]
            return interpret(call.jaxpr, call.consts, inputs, rule)
        if eqn.primitive.name == "custom_jvp_call" and (function := needing_floats(eqn)):
            return [function(*map(widening.as_float, inputs))]
        return widening(eqn, inputs)

    return interpret(closed.jaxpr, closed.consts, args, rule)


@contextmanager
def _explained(
    name: str, avals: Sequence[jax.ShapeDtypeStruct], text: Sequence[Hashable]
) -> Iterator[None]:
    """JAX's errors, put in terms of what the user wrote."""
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
