"""JAX's default device beside the CPU, scikit-learn and a hand-written Optax loop.

It needs only the library's own dependencies. Without a GPU, try --rows 200000 --fits 2000.
"""

import argparse
import itertools
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
from harness import machine, race, table
from sklearn.linear_model import LogisticRegression

import mleap_jax as ml
from mleap_jax.common import full_precision
from mleap_jax.fitting.problem import Problem

ROWS, COLUMNS, FITS, BATCH, EPOCHS = 10_000_000, 100, 100_000, 1000, 3
MODEL, CPU = ml.Model(problems.logistic), jax.devices("cpu")[:1]
ADAM = ml.SGD(optax.adam(1e-3), batch_size=BATCH, epochs=EPOCHS)


def on_device(data, dtype):
    with jax.enable_x64(True):
        return jax.block_until_ready(
            jax.device_put(tuple(a.astype(dtype, copy=False) for a in data))
        )


def logistic(data):
    fit = partial(ml.fit, MODEL, np.zeros(data[0].shape[1]))
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=1e-7)
    results, times, _ = race(
        {"sklearn": lambda: peer.fit(*data).coef_[0], "cpu": partial(fit, data, devices=CPU)}, 1
    )
    yield "logistic, scikit-learn", times["sklearn"], ""
    yield "logistic, our CPU", times["cpu"], f"{times['sklearn'] / times['cpu']:.1f}× scikit-learn"
    for dtype in ("float64", "float32"):
        placed = on_device(data, dtype)
        fits, seconds, _ = race(
            {
                "from NumPy": partial(fit, data, dtype=dtype),
                "on the device": partial(fit, placed, dtype=dtype),
            },
            2,
        )
        for source, result in fits.items():
            assert (
                result.converged
                and (np.abs(result.params - results["sklearn"]) < 0.1 * result.stderr).all()
            )
            yield (
                f"logistic, {dtype}, {source}",
                seconds[source],
                f"{times['sklearn'] / seconds[source]:.1f}× scikit-learn",
            )
        yield gradient_pass(placed, dtype)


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
    return (
        f"gradient pass, {dtype}",
        times["pass"],
        f"{bandwidth:.0f} GB/s, {times['pass'] / times['floor']:.1f}× one read of the data",
    )


@jax.enable_x64(True)
def sgd(data):
    rows, optimizer = len(data[1]) // BATCH * BATCH, ADAM.optimizer
    X, y = on_device([a[:rows] for a in data], "float64")

    @jax.jit
    def epoch(carry, X, y, key):
        def step(carry, index):
            loss = jax.vmap(problems.logistic, (None, 0, 0))
            gradient = jax.grad(lambda beta: rows * loss(beta, X[index], y[index]).mean())(carry[0])
            updates, memory = optimizer.update(gradient, carry[1])
            return (carry[0] + updates, memory), None

        return jax.lax.scan(step, carry, jax.random.permutation(key, rows).reshape(-1, BATCH))[0]

    def by_hand():
        carry = (beta := jnp.zeros(X.shape[1])), optimizer.init(beta)
        for key in jax.random.split(jax.random.key(0), EPOCHS):
            carry = epoch(carry, X, y, key)
        return np.asarray(carry[0])

    times = race(
        {
            "ours": partial(ml.fit, MODEL, np.zeros(X.shape[1]), (X, y), solver=ADAM),
            "hand": by_hand,
        },
        2,
    )[1]
    return "SGD", times["ours"], f"{times['hand'] / times['ours']:.2f}× a hand-written loop"


def small_fits(fits):
    run = partial(
        ml.fit_many, problems.SMALL_WEIBULL, problems.SMALL_START, problems.small_sets(fits)
    )
    results, times, _ = race({"device": run, "cpu": partial(run, devices=CPU)}, 1)
    np.testing.assert_allclose(*(result.params["shape"] for result in results.values()), rtol=1e-8)
    return f"{fits:,} small fits", times["device"], f"{times['cpu'] / times['device']:.1f}× our CPU"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--fits", type=int, default=FITS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ml.ConvergenceWarning)  # three epochs of SGD do not converge
    print(f"{jax.devices()[0].device_kind}; {machine()}")

    def rows():
        data = problems.glm_data(problems.logistic, options.rows, COLUMNS)
        yield from logistic(data)
        yield sgd(data)
        yield small_fits(options.fits)

    table(["case", "seconds", "comparison"], ((name, f"{s:.3g}", note) for name, s, note in rows()))


if __name__ == "__main__":
    main()
