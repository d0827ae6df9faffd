"""Thirty epochs of a network on scikit-learn's digits, beside a hand-written Optax loop.

The loop scans each epoch in one jitted call, with the same shuffles. Beside a validated run it
takes the held-out loss in another. Ours also takes the training loss after each epoch, and a plain
run ends with the verdict. Every case runs in a fresh process.
"""

import warnings
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import in_fresh_processes, race
from sklearn.datasets import load_digits

import mleap_jax as ml

EPOCHS, BATCH, TRAINING_ROWS = 30, 32, 1440
HIDDEN = (8,), (20,), (40,), (128,), (256, 256)
CASES = {
    f"{'-'.join(map(str, (64, *hidden, 10)))}, {dtype}, {kind}": (hidden, dtype, kind != "plain")
    for kind in ("plain", "validated")
    for dtype in ("float64", "float32")
    for hidden in HIDDEN
}


def nll(layers, x, label):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return jax.nn.logsumexp(logits) - logits[label]


def mean_loss(layers, X, y):
    return jax.vmap(nll, (None, 0, 0))(layers, X, y).mean()


def hand_written(optimizer, init, training, held_out, dtype):
    @jax.jit
    def epoch(carry, X, y, batches):
        def step(carry, index):
            gradient = jax.grad(lambda p: len(y) * mean_loss(p, X[index], y[index]))(carry[0])
            updates, memory = optimizer.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), memory), None

        return jax.lax.scan(step, carry, batches)[0]

    validate = jax.jit(mean_loss)

    @jax.enable_x64(dtype == "float64")
    def run():
        layers, data, others = jax.tree.map(jnp.array, (init, training, held_out))
        carry, losses = (layers, optimizer.init(layers)), []
        for number in range(1, EPOCHS + 1):
            batches = np.random.default_rng([0, number]).permutation(TRAINING_ROWS)
            carry = epoch(carry, *data, batches.reshape(-1, BATCH))
            if others:
                losses.append(float(validate(carry[0], *others)))
        return jax.device_get(carry[0])

    return run


def measure(name):
    hidden, dtype, is_validated = CASES[name]
    X, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    training, held_out = (
        (X[rows] / 16, y[rows]) for rows in np.split(rng.permutation(len(y)), [TRAINING_ROWS])
    )
    held_out = held_out if is_validated else None
    init = [
        (rng.normal(size=shape) * (2 / shape[0]) ** 0.5, np.zeros(shape[1]))
        for shape in pairwise((64, *hidden, 10))
    ]
    optimizer = optax.adam(1e-3)
    solver = ml.SGD(optimizer, batch_size=BATCH, epochs=EPOCHS, validation=held_out)
    ours = partial(ml.fit, ml.Model(nll), init, training, solver=solver, dtype=dtype)
    warnings.simplefilter("ignore", ml.ConvergenceWarning)  # thirty epochs do not converge
    jax.jit(jnp.sin)(1.0)  # starting XLA is no part of either's time
    rivals = {"ours": ours, "hand": hand_written(optimizer, init, training, held_out, dtype)}
    results, warm, first = race(rivals, 9)
    fit = results["ours"]
    losses = [float(mean_loss(layers, *training)) for layers in (fit.params, results["hand"])]
    return [
        name,
        f"{len(fit.names):,}",
        f"{first['ours']:.2f}, {warm['ours']:.3f}",
        f"{first['hand']:.2f}, {warm['hand']:.3f}",
        f"{first['hand'] / first['ours']:.2f}×, {warm['hand'] / warm['ours']:.2f}×",
        f"{abs(losses[0] / losses[1] - 1):.0e}",
    ]


if __name__ == "__main__":
    header = "network", "parameters", "ours: first, warm (s)", "by hand", "speed", "losses differ"
    in_fresh_processes(__doc__, CASES, measure, header)
