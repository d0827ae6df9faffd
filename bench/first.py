"""First calls, each in a new process with no compilation cache.

A "jit" is the time of one `jax.jit` call for the same loss's value, gradient and Hessian. The
clock starts once the user's own imports are done, so what the library imports later is counted.
"""

import argparse
import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"


def timed(run):
    gc.collect()  # or the collection that the imports have made due falls on one side, by chance
    began = time.perf_counter()
    result = run()
    return time.perf_counter() - began, result


def problem(name):
    """The model, start and data of a case, and whether it has a score for each row."""
    import problems

    if hasattr(problems, name):
        return *getattr(problems, name)(), False
    sys.path.append(str(TESTS))
    import reference

    model, init, frames, *_ = reference.problem(name)
    has_scores = name not in ("arma11_lakehuron", "cox_veteran")  # their terms are not independent
    return model, init, tuple(part.to_numpy(float) for part in frames), has_scores


def by_us(name):
    import mleap_jax as ml

    model, init, data, has_scores = problem(name)

    def run():
        fit = ml.fit(model, init, data)
        assert fit.converged and (ml.sandwich(fit) if has_scores else fit).stderr is not None
        return fit.history[0]

    return timed(run)


def by_jit(name):
    import jax
    from jax.flatten_util import ravel_pytree

    model, init, data, _ = problem(name)
    jax.config.update("jax_enable_x64", True)
    start, unravel = ravel_pytree(init)

    def loss(theta, *data):
        nll = partial(model.nll, unravel(theta))
        return (nll if model.joint else jax.vmap(nll))(*data).sum()

    # JAX has no Hessian for diffrax's default adjoint, so there the jit stops at the gradient.
    hessian = (lambda *_: None) if name == "ode_by_checkpoints" else jax.hessian(loss)
    both = jax.jit(lambda *args: (jax.value_and_grad(loss)(*args), hessian(*args)))
    return timed(lambda: float(jax.block_until_ready(both(start, *data))[0][0]))


def error_curve():
    import numpy as np

    import mleap_jax as ml

    rng = np.random.default_rng(0)
    x, x_test = rng.uniform(0, 1, (2, 30))
    y, y_test = (np.sin(6 * each) + rng.normal(0, 0.2, 30) for each in (x, x_test))
    seconds, curve = timed(lambda: ml.error_curve(x, y, x_test, y_test, range(1, 13)))
    assert np.isclose(curve.train[2], np.mean((np.polyval(np.polyfit(x, y, 3), x) - y) ** 2))
    return seconds, None


def imports():
    return [timed(partial(importlib.import_module, name))[0] for name in ("jax", "mleap_jax")]


def row_counts(fits=1000):
    """Seconds for us and for iminuit, then the memory and maps after each quarter of our fits."""
    import numpy as np
    import problems
    from harness import memory_maps, private_memory
    from minuit import minuit_weibull

    import mleap_jax as ml

    times, events = problems.small_sets(1, 100 + fits)
    sets = [(times[0, :rows], events[0, :rows]) for rows in range(100, 100 + fits)]
    usage = []

    def ours():
        for number, data in enumerate(sets, 1):
            fit = ml.fit(problems.SMALL_WEIBULL, problems.SMALL_START, data)
            if number % (fits // 4) == 0:
                usage.append((private_memory() / 2**20, memory_maps()))
        return fit

    (seconds, fit), (peer, found) = timed(ours), timed(lambda: [minuit_weibull(*d) for d in sets])
    assert np.allclose(list(fit.params.values()), found[-1], rtol=1e-3)
    return seconds, peer, usage


def in_new_process(function, *args):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    code = f"import first, json; print(json.dumps(first.{function.__name__}(*{args!r})))"
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent, env=environment))


def against_jit(name, turns):
    """Median seconds for us and for the jit, which take turns and must agree on the loss."""
    pairs = [[in_new_process(side, name) for side in (by_us, by_jit)] for _ in range(turns)]
    (_, ours), (_, theirs) = pairs[0]
    assert abs(ours - theirs) <= 1e-8 * abs(theirs), f"{name}: {ours} against {theirs}"
    return [statistics.median(seconds for seconds, _ in side) for side in zip(*pairs)]


def row(case, ours, peer, unit):
    return case, f"{ours:.3g}", f"{peer:.3g}", f"**{ours / peer:.2f}** {unit}"


def reference_rows(turns):
    sys.path.append(str(TESTS))
    import reference

    if not reference.FOLDER.is_dir():
        print(f"The R cases are left out: {reference.FOLDER} is absent.", file=sys.stderr)
        return
    times = {name: against_jit(name, turns) for name in reference.CASES}
    yield from (row(name, *pair, "jits") for name, pair in times.items())
    median = statistics.median(ours / jit for ours, jit in times.values())
    yield "median of those", "", "", f"**{median:.2f}** jits"


def model_rows(turns):
    for name in ("small_logistic", "ode_by_scan", "ode_by_diffrax", "ode_by_checkpoints"):
        times = against_jit(name, turns)
        yield row(name, *times, "jits")
        if name == "small_logistic":
            ours = statistics.median(in_new_process(error_curve)[0] for _ in range(turns))
            yield row("error_curve", ours, times[1], "logistic jits")


def other_rows(turns):
    jax, ours = map(statistics.median, zip(*(in_new_process(imports) for _ in range(turns))))
    yield row("import", ours, jax, "of JAX's")
    ours, peer, usage = in_new_process(row_counts)
    memory, maps = (", ".join(f"{value:.0f}" for value in each) for each in zip(*usage))
    yield row("1,000 row counts", ours, peer, f"iminuit loops; MiB {memory}; maps {maps}")


def main():
    from harness import machine, table

    groups = {"reference": reference_rows, "models": model_rows, "other": other_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"by default all of: {', '.join(groups)}")
    parser.add_argument("--turns", type=int, default=3, help="processes for each median")
    options = parser.parse_args()
    print(machine())
    rows = (each for name in options.groups or groups for each in groups[name](options.turns))
    table(["case", "ours (s)", "peer (s)", "our time"], rows)


if __name__ == "__main__":
    main()
