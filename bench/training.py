"""Thirty validated epochs of a network on scikit-learn's digits, beside a hand-written Optax loop.

The loop scans each epoch in one jitted call, with the same shuffles, and takes the held-out loss
in another. Two slower loops are timed warm: one that also takes the training loss, as `history`
needs, and one that jits a step at a time. Every case runs in a fresh process.
"""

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
HIDDEN = (8,), (16,), (28,), (128,), (256, 256)
CASES = {
    f"{'-'.join(map(str, (64, *hidden, 10)))}, {dtype}": (hidden, dtype)
    for dtype in ("float64", "float32")
    for hidden in HIDDEN
}


def nll(layers, x, label):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return jax.nn.logsumexp(logits) - logits[label]


def hand_written(optimizer, init, training, held_out, dtype, scanned=True, history=False):
    def mean_loss(layers, X, y):
        return jax.vmap(nll, (None, 0, 0))(layers, X, y).mean()

    def step(carry, X, y, index):
        gradient = jax.grad(lambda p: len(y) * mean_loss(p, X[index], y[index]))(carry[0])
        updates, memory = optimizer.update(gradient, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), memory

    @jax.jit
    def epoch(carry, X, y, batches):
        return jax.lax.scan(lambda c, index: (step(c, X, y, index), None), carry, batches)[0]

    validate, advance = jax.jit(mean_loss), epoch if scanned else jax.jit(step)

    @jax.enable_x64(dtype == "float64")
    def run():
        layers, data, others = jax.tree.map(jnp.array, (init, training, held_out))
        carry, losses = (layers, optimizer.init(layers)), []
        for number in range(1, EPOCHS + 1):
            batches = np.random.default_rng([0, number]).permutation(TRAINING_ROWS)
            batches = batches.reshape(-1, BATCH)
            for index in [batches] if scanned else batches:
                carry = advance(carry, *data, index)
            pending = [validate(carry[0], *rows) for rows in [others, data][: 1 + history]]
            losses.append([float(loss) for loss in pending])
        return np.array(losses)[:, 0]

    return run


def measure(name):
    (hidden, dtype), (X, y), rng = (
        CASES[name],
        load_digits(return_X_y=True),
        np.random.default_rng(0),
    )
    training, held_out = (
        (X[rows] / 16, y[rows]) for rows in np.split(rng.permutation(len(y)), [TRAINING_ROWS])
    )
    init = [
        (rng.normal(size=shape) * (2 / shape[0]) ** 0.5, np.zeros(shape[1]))
        for shape in pairwise((64, *hidden, 10))
    ]
    optimizer = optax.adam(1e-3)
    solver = ml.SGD(optimizer, batch_size=BATCH, epochs=EPOCHS, validation=held_out)
    ours = partial(ml.fit, ml.Model(nll), init, training, solver=solver, dtype=dtype)
    jax.jit(jnp.sin)(1.0)  # starting XLA is no part of either's time
    loop = partial(hand_written, optimizer, init, training, held_out, dtype)
    rivals = {"ours": ours, "hand": loop()}
    rivals |= {"history": loop(history=True), "steps": loop(scanned=False)}
    results, warm, first = race(rivals, 9)
    fit = results["ours"]
    return [
        name,
        f"{len(fit.names):,}",
        f"{first['ours']:.2f} s, {warm['ours']:.3f} s",
        f"{first['hand']:.2f} s, {warm['hand']:.3f} s",
        f"{first['hand'] / first['ours']:.2f}×, {warm['hand'] / warm['ours']:.2f}×",
        *(f"{warm[other] / warm['ours']:.2f}×" for other in ("history", "steps")),
        f"{np.abs(fit.validation_history[1:] / results['hand'] - 1).max():.0e}",
    ]


if __name__ == "__main__":
    header = (
        "network",
        "parameters",
        "ours: first, warm",
        "by hand",
        "speed",
        "with its training loss",
        "a step at a time",
        "held-out losses differ",
    )
    in_fresh_processes(__doc__, CASES, measure, header)
