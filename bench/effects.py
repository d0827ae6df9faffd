"""Logistic regression with an effect per group, beside pyfixest."""

import argparse
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyfixest
from harness import PeakMemory, machine, race, table

import mleap_jax as ml

SLOPES = 10


def logistic(p, group, x, y):
    eta = p["effect"][group] + x @ p["beta"]
    return jnp.logaddexp(0, eta) - y * eta


def beside_pyfixest(groups, rows):
    rng = np.random.default_rng(0)
    group, X = rng.integers(groups, size=rows), rng.normal(size=(rows, SLOPES))
    eta = 0.5 * rng.normal(size=groups)[group] + X @ np.linspace(-0.5, 0.5, SLOPES)
    y = (eta + rng.logistic(size=rows) > 0) * 1.0
    columns = [f"x{k}" for k in range(SLOPES)]
    frame = pd.DataFrame(X, columns=columns).assign(group=group, y=y)
    model, init = ml.Model(logistic), {"effect": np.zeros(groups), "beta": np.zeros(SLOPES)}
    memory = []

    def ours():
        with PeakMemory() as peak:
            fit = ml.fit(model, init, (group, X, y))
            stderr = fit.stderr
        memory.append(peak.extra)
        return fit, stderr

    formula = f"y ~ {' + '.join(columns)} | group"
    exact = pyfixest.ssc(k_adj=False, G_adj=False)
    theirs = partial(pyfixest.feglm, formula, frame, family="logit", vcov="iid", ssc=exact)
    with warnings.catch_warnings(action="ignore"):  # both warn of the separated groups
        results, warm, first = race({"ours": ours, "feglm": theirs}, 3)
    (fit, stderr), peer = results.values()
    np.testing.assert_allclose((fit.params["beta"] - peer.coef()) / peer.se(), 0, atol=0.01)
    np.testing.assert_allclose(stderr["beta"], peer.se(), rtol=1e-3)
    sizes, events = (np.bincount(group, weights, groups) for weights in (None, y))
    separated = (sizes > 0) & ((events == 0) | (events == sizes))
    assert fit.flagged == tuple(f"effect[{k}]" for k in np.flatnonzero(separated))
    assert np.array_equal(np.isnan(stderr["effect"]), separated | (sizes == 0))
    ratios = (f"**{each['feglm'] / each['ours']:.3g}×**" for each in (first, warm))
    seconds = (f"{first[name]:.3g}, {warm[name]:.3g}" for name in results)
    table(
        ["first call", "warm", "our seconds", "feglm's", "memory (MiB)", "separated groups"],
        [[*ratios, *seconds, f"{memory[0]:.0f}", separated.sum()]],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    print(machine())
    beside_pyfixest(rows // 10, rows)
