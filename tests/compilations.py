"""Counting what XLA compiles, on any thread, and compiling references quickly."""

from contextlib import contextmanager

import jax

from mleap_jax.execution import xla

_WATCHERS = []


def _note(event, seconds, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        for names in _WATCHERS:
            names.append(details.get("fun_name"))


jax.monitoring.register_event_duration_secs_listener(_note)


@contextmanager
def counted():
    """A list that gains a name for each program compiled within the block."""
    _WATCHERS.append(names := [])
    try:
        yield names
    finally:
        _WATCHERS.pop()


def reference(function):
    """`jax.jit`, for an expected value that is computed once and so is not worth optimising."""
    options = xla.if_known((("xla_backend_optimization_level", 0),))
    return jax.jit(function, compiler_options=options)
