"""Options for XLA's CPU compiler. They come and go between versions, and only affect speed."""

from functools import cache

import jax

Options = tuple[tuple[str, str | int], ...]

# XLA hands sums over many short rows to a library that is slower than its own loops.
OWN_SUMS: Options = (
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
)
# The older code generator and fewer passes of LLVM take a third less time, for code as quick.
QUICK_TO_COMPILE: Options = (
    ("xla_cpu_use_fusion_emitters", False),
    ("xla_backend_optimization_level", 1),
)


def known(options: Options) -> dict[str, str | int]:
    """Those of `options` that this version of XLA takes."""
    return dict(filter(_is_known, options))


@cache
def _is_known(option: tuple[str, str | int]) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True
