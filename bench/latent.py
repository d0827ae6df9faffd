"""Latent variables beside R's glmmTMB and lme4, and how their cost grows with size.

Every fit runs in a fresh process, and its time includes compilation and standard errors. It
has `nodes=1`, which is R's objective, but for the column that gives the default.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import PeakMemory, machine, table
from jax.scipy import stats
from jax.scipy.special import gammaln

import mleap_jax as ml

HERE = Path(__file__).resolve()
SCALES = {"tau": ml.positive, "sigma": ml.positive}


def poisson_rows(groups, rows, coefficients):
    rng = np.random.default_rng(0)
    group, X = rng.integers(groups, size=rows), rng.normal(size=(rows, coefficients))
    X[:, 0] = 1
    eta = X @ np.linspace(0.3, -0.3, coefficients) + 0.5 * rng.normal(size=groups)[group]
    return pd.DataFrame(X).add_prefix("x").assign(group=group, y=rng.poisson(np.exp(eta)))


def series_rows(states):
    rng = np.random.default_rng(0)
    level = np.cumsum(0.3 * rng.normal(size=states))
    return pd.DataFrame({"t": np.arange(states), "y": level + rng.normal(size=states)})


def intercepts(nll, d, factors, response, **scales):
    """A Normal intercept for each level of each factor, from a start of zeros and ones."""

    def log_density(p):
        return sum(stats.norm.logpdf(p[f], 0, p["tau"][k]).sum() for k, f in enumerate(factors))

    def of_row(p, x, codes, *y):
        return nll(p, x @ p["beta"] + sum(p[f][codes[f]] for f in factors), *y)

    X = d.filter(regex="^x")
    init = {"beta": np.zeros(X.shape[1]), "tau": np.ones(len(factors)), **scales}
    init |= {f: np.zeros(d[f].max() + 1) for f in factors}
    constraints = dict.fromkeys(["tau", *scales], ml.positive)
    model = ml.Model(of_row, latent=ml.Latent(factors, log_density), constraints=constraints)
    return model, init, (X, {f: d[f] for f in factors}, *(d[name] for name in response))


def poisson(d):
    return intercepts(lambda p, eta, y: jnp.exp(eta) - y * eta + gammaln(y + 1), d, ["group"], "y")


def cbpp(d):
    def nll(p, eta, y, size):
        choose = gammaln(size + 1) - gammaln(y + 1) - gammaln(size - y + 1)
        return size * jnp.logaddexp(0, eta) - y * eta - choose

    return intercepts(nll, d, ["herd"], ["y", "size"])


def insteval(d):
    def nll(p, eta, y):
        return -stats.norm.logpdf(y, eta, p["sigma"])

    return intercepts(nll, d, ["s", "d", "dept"], "y", sigma=1.0)


def series(d):
    def nll(p, t, y):
        return -stats.norm.logpdf(y, p["level"][t], p["sigma"])

    walk = ml.Latent("level", lambda p: stats.norm.logpdf(jnp.diff(p["level"]), 0, p["tau"]).sum())
    init = {"sigma": 1.0, "tau": 1.0, "level": np.zeros(len(d))}
    return ml.Model(nll, latent=walk, constraints=SCALES), init, (d["t"], d["y"])


def with_nodes(model, nodes):
    return replace(model, latent=replace(model.latent, nodes=nodes))


def time_here(case, path, turns, nodes):
    """Prints what latent.R does, after the memory of the first fit."""
    model, *others = globals()[case](pd.read_csv(path))
    given, times, memory = (with_nodes(model, json.loads(nodes)), *others), [], []
    for _ in range(1 + int(turns)):
        with PeakMemory() as peak:
            began = time.perf_counter()
            fit = ml.fit(*given)
            stderr = fit.stderr
            times.append(time.perf_counter() - began)
        memory.append(peak.extra)
    assert fit.status == "converged", fit.message
    beta = [*fit.params.get("beta", ()), *stderr.get("beta", ())]
    print(json.dumps([memory[0], times[0], statistics.median(times[1:]), fit.loglik, *beta]))


def time_apart(case, frame, turns, processes=1, peer=False, nodes=1):
    """Ours, and the peer's if it is wanted: the medians over fresh processes, taken in turns."""
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := f"{folder}/rows.csv", index=False)
        for _ in range(processes):
            command = sys.executable, HERE, "--one", case, path, str(turns), json.dumps(nodes)
            ours.append(json.loads(subprocess.check_output(command)))
            if peer:
                command = "Rscript", HERE.with_suffix(".R"), case, path, str(turns)
                theirs.append(list(map(float, subprocess.check_output(command).split())))
    return np.median(ours, axis=0), np.median(theirs, axis=0) if peer else None


def has_peers():
    command = "Rscript", "-e", "library(glmmTMB); library(lme4)"
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def beside_r(folder):
    peer, cases = has_peers(), [("poisson", poisson_rows(20_000, 200_000, 10), 1, 1)]
    if folder.is_dir():
        d = pd.read_csv(folder / "insteval.csv")
        cases.append(("insteval", d.assign(x0=1, x1=d["service"]), 1, 1))
        d = pd.read_csv(folder / "binomial_cbpp.csv")
        cases.append(
            ("cbpp", d.rename(columns=dict(zip(d.columns[2:6], ["x0", "x1", "x2", "x3"]))), 5, 7)
        )
    for case, *given in cases:
        (memory, first, warm, loglik, *beta), theirs = time_apart(case, *given, peer=peer)
        default = time_apart(case, *given, nodes=None)[0][1:3]
        cells = "", "", "", "R is not installed"
        if peer:
            (estimates, errors), (peers, peer_errors) = np.reshape([beta, theirs[3:]], (2, 2, -1))
            assert loglik > theirs[2] - 1e-4
            np.testing.assert_allclose((estimates - peers) / errors, 0, atol=0.01)
            # lmer's errors take the variances as known.
            np.testing.assert_allclose(errors, peer_errors, rtol=0.02)
            ratios = f"**{theirs[0] / first:.3g}×**", f"**{theirs[1] / warm:.3g}×**"
            by_default = "{:.3g}×, {:.3g}×".format(*theirs[:2] / default)
            cells = *ratios, by_default, f"{theirs[0]:.3g}, {theirs[1]:.3g}"
        yield case, *cells, f"{first:.3g}, {warm:.3g}", f"{memory:.0f}", f"{loglik:.6f}"


def growth():
    sizes = [("poisson", 10**k, poisson_rows(10**k, 5 * 10**k, 2)) for k in (4, 5, 6)]
    sizes += [("series", 10**k, series_rows(10**k)) for k in (3, 4, 5)]
    for case, size, frame in sizes:
        (memory, first, warm, *_), _ = time_apart(case, frame, 1)
        each = f"{1e6 * warm / size:.0f}", f"{2**20 * memory / size:,.0f}"
        yield case, f"{size:,}", f"{first:.3g}", f"{warm:.3g}", f"{memory:.0f}", *each


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = HERE.parents[2] / "shared" / "reference" / "latent"
    parser.add_argument("--data", type=Path, default=default, help="holds lme4's data sets as CSV")
    parser.add_argument("--only", choices=["peers", "growth"])
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        time_here(*arguments.one)
        sys.exit()
    print(machine())
    if arguments.only != "growth":
        header = (
            "case",
            "first call",
            "warm",
            "by default",
            "R's seconds",
            "ours",
            "memory (MiB)",
            "log-likelihood",
        )
        table(header, beside_r(arguments.data))
    if arguments.only != "peers":
        header = "case", "latent", "first call (s)", "warm (s)", "MiB", "warm µs each", "bytes each"
        table(header, growth())
