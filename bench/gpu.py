"""The GPU's tests, and then JAX's default device beside the CPU and a hand-written JAX loop.

It needs only the library's own dependencies, and pytest. Without a GPU, try --share 0.02.
"""

import argparse
import itertools
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
import scipy.sparse
from harness import machine, race, table

import mleap_jax as ml
from mleap_jax.common import full_precision
from mleap_jax.fitting.problem import Problem

ROWS, COLUMNS, FITS = 10_000_000, 100, 100_000
SPARSE_ROWS, POSTERIOR_ROWS = 1_000_000, 200_000
MODEL = ml.Model(problems.logistic)
ADAM = ml.SGD(optax.adam(1e-3), batch_size=1000, epochs=3)
TESTS = Path(__file__).parents[1] / "tests" / "test_gpu.py"


def on_device(data, dtype):
    with jax.enable_x64(True):
        return jax.block_until_ready(
            jax.device_put(tuple(a.astype(dtype, copy=False) for a in data))
        )


def compared(name, ours, hand, gap, tolerance):
    """`ours` takes the devices. `gap` is how far its result is from the hand-written loop's."""
    rivals = {"ours": partial(ours, jax.devices()[:1]), "hand": jax.enable_x64(True)(hand)}
    results, warm, first = race(rivals, 2)
    on_cpu, _, cpu = race({"cpu": partial(ours, jax.devices("cpu")[:1])}, 0)  # once, to save time
    gaps = [gap(each, results["hand"]) for each in (results["ours"], on_cpu["cpu"])]
    assert max(gaps) < tolerance, f"the rivals disagree on {name}: {gaps}"
    return (
        name,
        f"{first['ours']:.3g}, {warm['ours']:.3g}",
        f"{cpu['cpu'] / first['ours']:.3g}×",
        f"{first['hand'] / first['ours']:.3g}×, {warm['hand'] / warm['ours']:.3g}×",
    )


def newton(data, dtype):
    def ours(devices):
        fit = ml.fit(MODEL, np.zeros(COLUMNS), data, dtype=dtype, devices=devices)
        assert fit.converged
        return fit

    def gap(fit, found):
        return np.abs((fit.params - found[0]) / fit.stderr).max()

    return compared(f"Newton, {dtype}", ours, partial(by_hand.newton, *data), gap, 0.1)


def sgd(data, dtype):
    def ours(devices):
        return ml.fit(MODEL, np.zeros(COLUMNS), data, solver=ADAM, dtype=dtype, devices=devices)

    def gap(fit, found):  # their shuffles differ
        return np.abs(fit.params - found).max()

    return compared(f"SGD, {dtype}", ours, partial(by_hand.sgd, ADAM, *data), gap, 0.05)


def many_fits(fits):
    sets = problems.small_sets(fits)

    def ours(devices):
        return ml.fit_many(problems.SMALL_WEIBULL, problems.SMALL_START, sets, devices=devices)

    def gap(found, others):
        return np.abs((found.params["shape"] - others[:, 1]) / found.stderr["shape"]).max()

    return compared("many fits", ours, lambda: np.asarray(by_hand.weibulls(*sets)), gap, 0.01)


def sparse_fit(rows, nonzeros=40):
    rng = np.random.default_rng(0)
    width = max(rows // 10, 2500)
    places = np.arange(rows).repeat(nonzeros), rng.integers(width, size=rows * nonzeros)
    X = scipy.sparse.csr_array((np.ones(rows * nonzeros), places), (rows, width))
    y = 1.0 * (X @ rng.normal(0, 0.2, width) + rng.logistic(size=rows) > 0)
    model = ml.Model(problems.logistic, ml.priors.normal(1.0))

    def ours(devices):
        fit = ml.fit(model, np.zeros(width), (X, y), devices=devices)
        assert fit.converged
        return fit

    def gap(fit, found):
        return np.abs(fit.params - found).max()

    return compared("sparse fit", ours, partial(by_hand.sparse_newton, X, y), gap, 1e-3)


def posterior(rows):
    data = problems.glm_data(problems.logistic, rows, 20)

    def ours(devices):
        found = ml.posterior(ml.fit(MODEL, np.zeros(20), data, devices=devices))
        assert found.converged
        return found

    def gap(found, draws):
        return np.abs((found.mean - draws.mean(axis=0)) / found.std).max()

    return compared("posterior", ours, partial(by_hand.posterior, *data), gap, 0.2)


@full_precision()
def gradient_pass(data, dtype):
    beta, read = np.full(data[0].shape[1], 0.01), jax.jit(jnp.sum)
    objective = Problem.of(MODEL, beta, data, None, fixed=None, dtype=dtype, devices=None).objective
    points = (beta + 1e-9 * k for k in itertools.count())  # a repeated pass would be remembered
    rivals = {
        "pass": lambda: objective.gradient(next(points)),
        "floor": lambda: float(read(data[0])),
    }
    times = race(rivals)[1]
    bandwidth = data[0].nbytes / times["pass"] / 1e9
    ratio = times["pass"] / times["floor"]
    return f"A gradient in {dtype} reads {bandwidth:.0f} GB/s, and takes {ratio:.1f} plain reads."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the rows and of the fits")
    share = parser.parse_args().share
    # First, since JAX takes most of the card's memory for the process that starts it.
    tests = [sys.executable, "-m", "pytest", "--quiet", "--noconftest", "-m", "gpu", TESTS]
    failure = subprocess.call(tests)
    warnings.simplefilter("ignore", ml.ConvergenceWarning)  # three epochs of SGD do not converge
    print(f"{jax.devices()[0].device_kind}; {machine()}")
    passes = []

    def rows():
        data = problems.glm_data(problems.logistic, int(share * ROWS), COLUMNS)
        for dtype in ("float64", "float32"):
            data = tuple(each.astype(dtype, copy=False) for each in data)
            yield newton(data, dtype)
            yield sgd(data, dtype)
            passes.append(gradient_pass(on_device(data, dtype), dtype))
        yield many_fits(int(share * FITS))
        yield sparse_fit(int(share * SPARSE_ROWS))
        yield posterior(int(share * POSTERIOR_ROWS))

    table(["case", "our seconds: first, warm", "beside the CPU", "beside the loop"], rows())
    print(*passes, sep="\n")
    sys.exit(failure)


if __name__ == "__main__":
    main()
