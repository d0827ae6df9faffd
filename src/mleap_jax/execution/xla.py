"""Options for XLA's CPU compiler. They come and go between versions, and only affect speed."""

from functools import cache

import jax

Options = tuple[tuple[str, str | int], ...]

# Fewer of LLVM's passes take less time, and leave a pass over the rows no slower.
QUICK_TO_COMPILE: Options = (("xla_backend_optimization_level", 1),)
# For sums over chunks, which are too short to need a tree for accuracy. XLA's plain loops fuse
# with what they add up; its trees, its library's sums and its rewritten `X @ beta` do not.
SHORT_SUMS: Options = (
    *QUICK_TO_COMPILE,
    ("xla_disable_hlo_passes", "tree_reduction_rewriter,gemv-rewriter"),
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
    ("xla_cpu_prefer_vector_width", 512),
    # One operation after another: each is too brief to repay handing it to another thread.
    ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
)


@cache
def if_known(options: Options) -> dict[str, str | int]:
    """`options` as `jax.jit` takes them, or nothing if this version of XLA lacks one."""
    try:
        jax.jit(lambda: 0).lower().compile(dict(options))  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError:
        return {}
    return dict(options)
