"""Options for XLA's CPU compiler. They come and go between versions, and only affect speed."""

from functools import cache

import jax

Option = tuple[str, str | int]

# XLA hands sums over many short rows to a library that is slower than its own loops.
OWN_SUMS = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
# Fewer of LLVM's passes take less time, and leave a pass over the rows no slower.
QUICK_TO_COMPILE = "xla_backend_optimization_level", 1


@cache
def if_known(option: Option) -> dict[str, str | int]:
    """`option` as `jax.jit` takes it, or nothing if this version of XLA lacks it."""
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))  # type: ignore[list-item]
    except jax.errors.JaxRuntimeError:
        return {}
    return dict([option])
