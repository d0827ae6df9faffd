"""The memory of `gpu.py`'s programs on a GPU that is not here, by XLA's own analysis.

The fits run on the CPU, by the route that they would take on the GPU, and each program that they
build is compiled for the target too. That needs the `cuda` extra, `JAX_PLATFORMS=cpu`, and at full
size 18 GiB of memory.
"""

import argparse
import gc
import re
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import problems
from gpu import ADAM, COLUMNS, FITS, MODEL, ROWS, on_device
from harness import table
from jax.experimental.topologies import get_topology_desc

import mleap_jax as ml
from mleap_jax import data as tables
from mleap_jax.execution import kernels
from mleap_jax.execution.processes import Team

GIB = 2**30
JAX_SHARE = 0.75  # of a card's memory, which is what JAX takes by default


def bytes_held():
    gc.collect()
    return sum({each.unsafe_buffer_pointer(): each.nbytes for each in jax.live_arrays()}.values())


def imitate(config):
    """From now on the CPU passes for the target. Returns its memory, and a log of the programs."""
    devices = get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices
    gpu = jax.NamedSharding(jax.sharding.Mesh(devices, "gpu"), jax.P())
    memory = JAX_SHARE * int(re.search(r"device_memory_size: (\d+)", config)[1])
    programs, compile_kernel = [], kernels._compile

    def on_target(leaf):
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=gpu, weak_type=kind.weak_type)

    def recording(function, args, options):
        compiled = jax.jit(function).lower(*jax.tree.map(on_target, args)).compile()
        sizes, loops = compiled.memory_analysis(), re.findall(r" while\(.*", compiled.as_text())
        sent = sum(leaf.nbytes for leaf in jax.tree.leaves(args) if isinstance(leaf, np.ndarray))
        work = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
        uncounted = sum("known_trip_count" not in loop for loop in loops)
        programs.append((bytes_held() + sent, work, uncounted))
        return compile_kernel(function, args, options)

    kernels._compile, tables._workable = recording, lambda array, _: array
    Team.on_cpu, Team.free_memory = False, property(lambda _: memory - bytes_held())
    return memory, programs


def cases(rows, fits):
    sets = problems.small_sets(fits)
    yield (
        f"{fits:,} small fits",
        partial(ml.fit_many, problems.SMALL_WEIBULL, problems.SMALL_START, sets),
    )
    data = problems.glm_data(problems.logistic, rows, COLUMNS)
    for dtype in ("float64", "float32"):
        placed = on_device(data, dtype)
        data = jax.device_get(placed)  # views, since the host has no room for copies
        fit = partial(ml.fit, MODEL, np.zeros(COLUMNS), dtype=dtype)
        yield f"logistic, {dtype}", lambda f=fit, both=(data, placed): list(map(f, both))
        if dtype == "float64":
            yield "SGD", partial(fit, placed, solver=ADAM)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="a GpuTargetConfigProto of XLA's, as text")
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--fits", type=int, default=FITS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ml.ConvergenceWarning)
    memory, programs = imitate(options.target.read_text())

    def measured():
        for name, run in cases(options.rows, options.fits):
            programs.clear()
            run()
            held, work, uncounted = np.transpose(programs)
            peak = max(held + work)
            assert peak < memory, f"{name} needs {peak / GIB:.1f} GiB"
            yield name, len(programs), f"{max(work) / GIB:.2f}", f"{peak / GIB:.1f}", sum(uncounted)

    print(f"JAX {jax.__version__} would have {memory / GIB:.1f} GiB.")
    header = "case", "programs", "most working memory (GiB)", "with data", "loops of unknown length"
    table(header, measured())


if __name__ == "__main__":
    main()
