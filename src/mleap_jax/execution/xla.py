"""Options for XLA's CPU compiler. They come and go between versions, and only affect speed."""

from functools import cache

import jax

Option = tuple[str, str | bool]

# XLA hands sums over many short rows to a library that is slower than its own loops.
OWN_SUMS = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
# The older code generator takes half the time over many tiny operations.
QUICK_TO_COMPILE = "xla_cpu_use_fusion_emitters", False


@cache
def if_known(option: Option) -> dict[str, str | bool]:
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return {}
    return dict([option])
