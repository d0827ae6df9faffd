"""Tracing a user's function once, so that everything later works from its jaxpr."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..common import Array
from .jaxprs import equations, interpret


@dataclass(frozen=True, eq=False)
class Traced:
    jaxpr: Any
    consts: list[Array]

    def __call__(self, *args: Array) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *args)[0]


def trace(
    function: Callable[..., Array], avals: Sequence[Any], dtype: Any, name: str, text: Any = ()
) -> Traced:
    """Trace `function` as if JAX's default precision were `dtype`."""

    def attempt() -> Any:
        with jax.enable_x64(dtype == np.float64):
            return jax.make_jaxpr(lambda *args: function(*args))(*avals)

    try:
        try:
            closed = attempt()
            pinned = _has_other_precision(closed, dtype)
        except jax.errors.JAXTypeError:
            raise
        except (TypeError, ValueError):
            pinned = True  # an array pinned to the other precision can also make a trace fail
        if pinned:
            # A live jitted function pins the NumPy arrays that it closes over to its precision.
            closed = None
            jax.clear_caches()
            closed = attempt()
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
    with jax.enable_x64(dtype == np.float64):
        flat = jax.make_jaxpr(lambda *args: interpret(closed.jaxpr, closed.consts, args, _inline))(
            *avals
        )
    if _nested_constants(closed.jaxpr):
        jax.clear_caches()  # or a jitted function of the user's would stay pinned to ours
    return Traced(flat.jaxpr, flat.consts)


def _inline(eqn: Any, inputs: list[Array]) -> list[Array] | None:
    if eqn.primitive.name != "jit":
        return None
    return interpret(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, inputs, _inline)


def _nested_constants(jaxpr: Any) -> list[Array]:
    calls = (eqn.params["jaxpr"] for eqn in equations(jaxpr) if eqn.primitive.name == "jit")
    return [c for call in calls for c in call.consts if _is_host_float(c)]


def _is_host_float(constant: Any) -> bool:
    on_host = hasattr(constant, "shape") and not isinstance(constant, jax.Array)
    return on_host and constant.dtype.kind == "f"


def _has_other_precision(closed: Any, dtype: Any) -> bool:
    literals = [v.val for e in closed.eqns for v in e.invars if isinstance(v, core.Literal)]
    constants = [*closed.consts, *literals, *_nested_constants(closed.jaxpr)]
    return any(_is_host_float(c) and c.dtype != dtype for c in constants)
