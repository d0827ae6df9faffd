"""What the checked integral costs beside `nodes=1`, and an irregular fit beside a regular one.

Every fit runs in a fresh process, and its time includes compilation and standard errors.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
from harness import machine, table
from jax.scipy import stats
from latent import with_nodes
from scipy.signal import lfilter

import mleap_jax as ml

FAMILIES = {
    "normal": (
        lambda p, eta, y: -stats.norm.logpdf(y, eta, p["sigma"]),
        np.random.Generator.normal,
    ),
    "counts": (lambda p, eta, y: jnp.exp(eta) - y * eta, lambda rng, eta: rng.poisson(np.exp(eta))),
    "binary": (
        lambda p, eta, y: jnp.logaddexp(0, eta) - y * eta,
        lambda rng, eta: rng.logistic(eta) > 0,
    ),
}


def intercepts(family, levels, rows, tau, mean=0.0, repeated=False, reml=False):
    """Nested factors with so many `levels`."""
    rng = np.random.default_rng(0)
    of_row, draw = FAMILIES[family]
    codes = {f"u{k}": np.arange(rows) * count // rows for k, count in enumerate(levels)}
    X = np.column_stack([np.ones(rows), rng.normal(size=rows)])
    effects = sum(tau * rng.normal(size=g.max() + 1)[g] for g in codes.values())
    y = draw(rng, X @ [mean, 0.3] + effects)
    if not tau:  # group means closer than chance would have them
        y -= 0.5 * (np.bincount(codes["u0"], y) / np.bincount(codes["u0"]))[codes["u0"]]
    X = X[:, [0, 1, 1]] if repeated else X

    def nll(p, x, codes, y):
        return of_row(p, x @ p["beta"] + sum(p[name][g] for name, g in codes.items()), y)

    def log_density(p):
        return sum(stats.norm.logpdf(p[name], 0, p["tau"][k]).sum() for k, name in enumerate(codes))

    scales = {"tau": np.ones(len(levels))} | ({"sigma": 1} if family == "normal" else {})
    latent = ml.Latent([*codes, *["beta"] * reml], log_density)
    model = ml.Model(nll, latent=latent, constraints=dict.fromkeys(scales, ml.positive))
    init = {"beta": np.zeros(X.shape[1]), **scales} | dict(zip(codes, map(np.zeros, levels)))
    return model, init, (X, codes, y)


def series(family, length, tau, mean):
    rng = np.random.default_rng(0)
    of_row, draw = FAMILIES[family]
    y = draw(rng, mean + lfilter([tau], [1, -0.85], rng.normal(size=length)))

    def log_density(p):
        u, phi, tau = p["u"], p["phi"], p["tau"]
        first = stats.norm.logpdf(u[0], 0, tau / jnp.sqrt(1 - phi**2))
        return first + stats.norm.logpdf(u[1:], phi * u[:-1], tau).sum()

    model = ml.Model(
        lambda p, t, y: of_row(p, p["mean"] + p["u"][t], y),
        latent=ml.Latent("u", log_density),
        constraints={"tau": ml.positive, "phi": ml.interval(-1, 1)},
    )
    return model, {"mean": 0, "phi": 0, "tau": 1, "u": np.zeros(length)}, (np.arange(length), y)


def frailty(litters, cox=False):
    """Three rats in each, of which about one in seven has an event."""
    rng = np.random.default_rng(0)
    litter, rx = np.repeat(np.arange(litters), 3), np.tile([1, 0, 0], litters)
    rate = rng.gamma(0.5, 2, litters)[litter] * np.exp(0.7 * rx - 1.9)
    times = (rng.exponential(size=len(rx)) / rate) ** 0.25
    order = np.argsort(-times)
    data = rx[order], litter[order], times[order].clip(max=1), times[order] < 1

    def weibull(p, rx, litter, time, event):
        z = p["shape"] * jnp.log(time) + p["mean"] + p["beta"] * rx + p["u"][litter]
        return jnp.exp(z) - event * (z + jnp.log(p["shape"] / time))

    def partial_likelihood(p, rx, litter, time, event):
        eta = p["beta"] * rx + p["u"][litter]
        return event * (jnp.log(jnp.cumsum(jnp.exp(eta))) - eta)

    def log_gamma(p):
        spread = p["spread"]
        return (stats.gamma.logpdf(jnp.exp(p["u"]), 1 / spread, scale=spread) + p["u"]).sum()

    scales = dict.fromkeys(["spread"] if cox else ["spread", "shape"], 1)
    init = {"beta": 0, "u": np.zeros(litters), **scales} | ({} if cox else {"mean": 0})
    how = {"constraints": dict.fromkeys(scales, ml.positive), "joint": cox}
    nll = partial_likelihood if cox else weibull
    return ml.Model(nll, latent=ml.Latent("u", log_gamma), **how), init, data


GAUSSIAN = partial(intercepts, "normal", [1000], 10_000)
INTEGRALS = {
    "Gaussian, 1,000 groups of 10": partial(GAUSSIAN, 1.0),
    "counts near 7, 1,000 groups of 10": partial(intercepts, "counts", [1000], 10_000, 0.5, 1.9),
    "counts near 7, a series of 1,000": partial(series, "counts", 1000, 0.2, 1.9),
    "binary, 1,000 pairs": partial(intercepts, "binary", [1000], 2000, 2.0),
    "binary, 20,000 groups of 5": partial(intercepts, "binary", [20_000], 100_000, 1.5),
    "binary, 600 pairs in 100 sites": partial(intercepts, "binary", [100, 600], 1200, 1.3),
    "binary, a series of 1,000": partial(series, "binary", 1000, 1.0, 0),
    "Weibull frailty, 100 litters": partial(frailty, 100),
    "Weibull frailty, 5,000 litters": partial(frailty, 5000),
    "Cox frailty, 100 litters": partial(frailty, 100, cox=True),
}
VERDICTS = {
    "regular": partial(GAUSSIAN, 1.0),
    "a variance of zero": partial(GAUSSIAN, 0.0),
    "a repeated column": partial(GAUSSIAN, 1.0, repeated=True),
    "the same under REML": partial(GAUSSIAN, 1.0, repeated=True, reml=True),
    "one row a group": partial(intercepts, "normal", [10_000], 10_000, 1.0),
}


def time_here(case, nodes):
    """Prints the seconds of the first call and of a warm one, the status and the estimates."""
    warnings.simplefilter("ignore", ml.ConvergenceWarning)
    model, *others = (INTEGRALS | VERDICTS)[case]()
    model, times = with_nodes(model, json.loads(nodes)), []
    for _ in range(3):
        began = time.perf_counter()
        fit = ml.fit(model, *others)
        stderr = fit.stderr
        times.append(time.perf_counter() - began)
    names = [name for name in stderr if not name.startswith("u")]
    numbers = (np.hstack([each[name] for name in names]).tolist() for each in (fit.params, stderr))
    print(json.dumps([[times[0], min(times[1:])], fit.status, *numbers]))


def time_apart(case, nodes=None):
    command = sys.executable, __file__, "--one", case, json.dumps(nodes)
    return map(np.array, json.loads(subprocess.check_output(command)))


def integrals():
    for case in INTEGRALS:
        laplace, _, unchecked, _ = time_apart(case, 1)
        times, status, estimates, stderr = time_apart(case)
        assert status == "converged", (case, status)
        error = np.abs((unchecked - estimates) / stderr).max()
        yield case, f"{error:.2f}", *(f"{r:.1f}×" for r in times / laplace), f"{times[0]:.2g}"


def verdicts():
    found = {case: tuple(time_apart(case))[:2] for case in VERDICTS}
    regular = found.pop("regular")[0]
    for case, (times, status) in found.items():
        yield case, f"`{status}`", *(f"{ratio:.1f}×" for ratio in times / regular)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        time_here(*one)
        sys.exit()
    print(machine())
    table(("case", "Laplace's error (s.e.)", "first call", "warm", "seconds"), integrals())
    table(("case", "status", "first call", "warm"), verdicts())
