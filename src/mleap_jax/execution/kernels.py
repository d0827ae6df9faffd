"""A JAX function made ready to run on either engine, once for each shape of its arguments."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ..caches import EXECUTABLES, Budget, Cache
from ..common import PyTree
from ..plan import Engine
from ..tracing.jaxprs import bind, equations
from . import interpreter, xla
from .elementwise import Operation

# A host kernel is only a list of functions, but its folded constants take memory. The limit is
# for each owner: under a common one, the many sections of ragged groups would evict each other's.
_HOST_KERNELS = 64


class NotDifferentiable(TypeError):
    """JAX lacks a derivative that a kernel needs."""

    def __init__(self, reason: object) -> None:
        super().__init__(
            f"JAX cannot differentiate this model ({reason}). Name the parameter in `fixed`, or "
            "give the operation a `jax.custom_jvp`."
        )


class Kernels:
    """The kernels of one owner. They go when it does, or when newer ones need the room."""

    def __init__(self) -> None:
        self._lowered: Cache[Callable[..., PyTree]] = Cache(Budget(_HOST_KERNELS))
        self._traced: Cache[ClosedJaxpr] = Cache(Budget(_HOST_KERNELS))
        self._compiled: Cache[Callable[..., PyTree]] = Cache(EXECUTABLES)

    def run(
        self,
        engine: Engine,
        function: Callable[..., PyTree],
        static: tuple[Hashable, ...],
        *args: PyTree,
        options: xla.Options = (),
    ) -> PyTree:
        """`function(*static, *args)`: NumPy arrays from the host, and JAX arrays from XLA."""
        return self.ready(engine, function, static, *args, options=options)()

    def ready(
        self,
        engine: Engine,
        function: Callable[..., PyTree],
        static: tuple[Hashable, ...],
        *args: PyTree,
        options: xla.Options = (),
    ) -> Callable[[], PyTree]:
        """That call, with its kernel built, and yet to be made."""
        key, leaves = _keyed(function, static, args)
        bound = partial(function, *static)
        if engine is Engine.HOST:
            return partial(self._lowered.get(key, lambda: _lower(bound, args)), *leaves)
        return partial(self._compiled.get(key, lambda: _compile(bound, args, options)), *args)

    def jaxpr(
        self, function: Callable[..., PyTree], static: tuple[Hashable, ...], *args: PyTree
    ) -> ClosedJaxpr:
        """That of the same call, for which only the shapes and types of the `args` matter."""
        key, _ = _keyed(function, static, args)
        return self._traced.get(
            key, lambda: jax.make_jaxpr(partial(function, *static))(*_shapes(args))
        )


def _keyed(
    function: Callable[..., PyTree], static: tuple[Hashable, ...], args: PyTree
) -> tuple[tuple[Any, ...], list[Any]]:
    """What tells this call's kernel from others; and the leaves of its `args`."""
    leaves, structure = jax.tree.flatten(args)
    kinds = [(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]
    return (function, static, structure, *kinds), leaves


def _shapes(args: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)


def _lower(function: Callable[..., PyTree], args: tuple[PyTree, ...]) -> Callable[..., PyTree]:
    closed, results = jax.make_jaxpr(function, return_shape=True)(*_shapes(args))
    _check_derivatives(closed.jaxpr)
    lowered = interpreter.lower(closed, partial(_compiled_alone, Kernels()))
    structure = jax.tree.structure(results)
    return lambda *leaves: jax.tree.unflatten(structure, lowered(*map(np.asarray, leaves)))


def _compile(
    function: Callable[..., PyTree], args: tuple[PyTree, ...], options: xla.Options
) -> Callable[..., PyTree]:
    """A jitted function for these shapes alone, so that dropping it frees its code."""
    jitted = jax.jit(function, compiler_options=xla.if_known(options) if options else None)
    traced = jitted.trace(*args)
    _check_derivatives(traced.jaxpr.jaxpr)
    traced.lower().compile()  # now, while other threads wait; JAX keeps it for the calls
    return jitted


def _compiled_alone(kernels: Kernels, eqn: JaxprEqn) -> Operation:
    """An operation that NumPy lacks goes to XLA by itself, which is quick to compile."""

    def primitive(*operands: jax.Array) -> list[jax.Array]:
        return bind(eqn, operands, eqn.params)

    def operation(*operands: np.ndarray) -> list[Any]:
        results = kernels.run(Engine.XLA, primitive, (), *operands)
        return [np.asarray(r) if isinstance(r.dtype, np.dtype) else r for r in results]

    return operation


def _check_derivatives(jaxpr: Jaxpr) -> None:
    """Forward mode through a `custom_vjp` traces, and would only fail later."""
    if any(eqn.primitive.name == "custom_lin" for eqn in equations(jaxpr)):
        raise NotDifferentiable("a `custom_vjp` has no forward mode")
