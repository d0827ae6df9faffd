"""What the checks on input cost a large fit, and what seeing closures costs a refit."""

import statistics
import time
import timeit
from contextlib import ExitStack
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import machine, table
from jax.scipy import stats

import mleap_jax as ml
from mleap_jax import functions
from mleap_jax.fitting import single
from mleap_jax.objective import checks

ROWS, COLUMNS, TURNS = 1_000_000, 50, 11
# All that a fit spends on labels, closures, indices, missing values and rounding.
CHECKS = (single, "refuse_unaligned_parts"), (functions, "current"), (checks, "check_functions")


def logistic(eta, y):
    return jnp.logaddexp(0, eta) - y * eta


def timed(run, places):
    """The median seconds of a warm call, and of its part in these functions."""
    spent = []

    def watched(function, *args, **options):
        began = time.perf_counter()
        result = function(*args, **options)
        spent.append(time.perf_counter() - began)
        return result

    run()
    with ExitStack() as patches:
        for module, name in places:
            patch = mock.patch.object(module, name, partial(watched, getattr(module, name)))
            patches.enter_context(patch)
        turns = []
        for _ in range(TURNS):
            spent.clear()
            turns.append((timeit.timeit(run, number=1), sum(spent)))
    return map(statistics.median, zip(*turns))


def large_fits():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS)))
    score = X @ np.full(COLUMNS, 0.1) + rng.logistic(size=ROWS)
    y, codes, beta = (score > 0) * 1.0, pd.Series(rng.integers(5, size=ROWS)), np.zeros(COLUMNS)
    plain = ml.Model(lambda b, x, y: logistic(x @ b, y))
    compared = ml.Model(lambda b, x, score: logistic(x @ b, jnp.where(score > 0, 1, 0)))
    indexed = ml.Model(lambda p, g, x, y: logistic(p[0][g] + x @ p[1], y))
    masked = score.mask(codes == 0)
    cases = {
        "plain": partial(ml.fit, plain, beta, (X, y)),
        "float32": partial(ml.fit, plain, beta, (X, y), dtype="float32"),
        "a compared column": partial(ml.fit, compared, beta, (X, score)),
        "with NaN at weight 0": partial(ml.fit, compared, beta, (X, masked), weights=codes > 0),
        "an index": partial(ml.fit, indexed, (np.zeros(5), beta), (codes, X, y)),
    }
    for name, run in cases.items():
        whole, part = timed(run, CHECKS)
        yield name, f"{whole:.3f}", f"{1e3 * part:.1f}", f"**{part / whole:.1%}**"


def refits():
    rng = np.random.default_rng(0)
    y, offsets = rng.normal(size=200), rng.normal(size=200)

    def normal(p, y):
        return -stats.norm.logpdf(y, p[0], jnp.exp(p[1]))

    def series(p, y):
        def step(shock, value):
            return value - p[0] * shock, normal(p, value - p[0] * shock)

        return jax.lax.scan(step, 0.0, y)[1]

    cases = {
        "Normal": (normal, False),
        "closing over an array": (lambda p, y: normal(p, y - offsets), True),
        "a `scan`": (series, True),
    }
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    for name, (nll, joint) in cases.items():
        run = partial(ml.fit, ml.Model(nll, joint=joint), np.zeros(2), y)
        run()
        compilations.clear()
        whole, part = timed(run, [(functions, "current")])
        compiled = sum(compilations)
        with jax.enable_x64(True):
            trace = partial(plain_trace, nll, np.zeros(2), y if joint else y[0])
            plain = statistics.median(timeit.repeat(trace, setup=run, number=1, repeat=TURNS))
        milliseconds = (f"{1e3 * each:.2f}" for each in (whole, part, plain))
        yield name, *milliseconds, f"**{part / plain:.2f}**", compiled


def plain_trace(function, *args):
    return jax.make_jaxpr(lambda *args: function(*args))(*args)


if __name__ == "__main__":
    print(machine(), end="\n\n")
    table(["`nll`", "warm fit (s)", "checks (ms)", "share"], large_fits())
    print()
    header = "refit (ms)", "seeing closures (ms)", "`make_jaxpr` (ms)", "ratio", "compilations"
    table(["`nll`", *header], refits())
