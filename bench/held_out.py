"""`loo` beside the fit that it follows, and `predictive` beside SciPy's quantiles.

Every case runs in a fresh process.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from harness import PeakMemory, in_fresh_processes, race
from jax.scipy import stats

import mleap_jax as ml

LEVELS = np.array([0.001, 0.025, 0.5, 0.975, 0.999])
# `nll` of the predictor, the scale and the response; and SciPy's distribution from the first two.
FAMILIES = {
    "Normal": (lambda eta, s, y: -stats.norm.logpdf(y, eta, s), scipy.stats.norm),
    "Student": (lambda eta, s, y: -stats.t.logpdf(y, 3, eta, s), lambda *a: scipy.stats.t(3, *a)),
    "gamma": (
        lambda eta, s, y: -stats.gamma.logpdf(y, s, scale=jnp.exp(eta)),
        lambda eta, s: scipy.stats.gamma(s, scale=np.exp(eta)),
    ),
    "Poisson": (
        lambda eta, s, y: -stats.poisson.logpmf(y, jnp.exp(eta)),
        lambda eta, s: scipy.stats.poisson(np.exp(eta)),
    ),
    "logistic": (
        lambda eta, s, y: jax.nn.softplus(eta) - y * eta,
        lambda eta, s: scipy.stats.bernoulli(scipy.special.expit(eta)),
    ),
}
CASES = [
    *(f"loo, {name}" for name in ("logistic", "Poisson", "Normal")),
    *(f"predictive, {name}" for name in ("Normal", "Student", "gamma", "Poisson")),
]


def problem(name, rows):
    nll, family = FAMILIES[name]
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 19))])
    y = family(X @ np.append(1, rng.normal(0, 0.2, 19)), 1.5).rvs(random_state=rng)
    init = {"beta": np.zeros(20)} | ({} if name in ("Poisson", "logistic") else {"s": 1})
    model = ml.Model(
        lambda p, x, y: nll(x @ p["beta"], p.get("s"), y),
        constraints={"s": ml.positive} if "s" in init else None,
    )
    return model, init, (X, y)


def measure(case):
    tool, name = case.split(", ")
    given = problem(name, 300_000 if tool == "loo" else 10_000)
    fit = ml.fit(*given)
    if tool == "loo":
        with PeakMemory() as memory:
            _, warm, first = race({"loo": lambda: ml.loo(fit), "fit": lambda: ml.fit(*given)})
        times = (f"{each['loo'] / warm['fit']:.1f} warm fits" for each in (first, warm))
        return [case, *times, f"{memory.extra:.0f} MiB", ""]
    exact = FAMILIES[name][1](given[2][0] @ fit.params["beta"], fit.params.get("s"))
    times = []
    with PeakMemory() as memory:
        for _ in range(2):
            began = time.perf_counter()
            found = ml.predictive(fit, 1).quantile(LEVELS)
            times.append(f"{time.perf_counter() - began:.1f} s")
    error = np.max(np.abs(found - exact.ppf(LEVELS[:, None])) / exact.std())
    return [case, *times, f"{memory.extra:.0f} MiB", f"{error:.0e}"]


if __name__ == "__main__":
    header = "case", "first call", "warm", "memory", "error"
    in_fresh_processes(__doc__, CASES, measure, header)
