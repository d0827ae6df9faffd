"""Spatial fields beside SciPy's sparse LU of their precision.

Every fit runs in a fresh process, and its time includes `ml.gmrf` and every standard error.
"""

import time

import jax.numpy as jnp
import numpy as np
from harness import in_fresh_processes
from jax.scipy.special import gammaln
from scipy import sparse
from scipy.sparse.linalg import splu

import mleap_jax as ml

SIZES = {"car": (50, 150), "matern": (75, 150, 300)}
CASES = {
    f"{case} {side} × {side}, nodes={nodes}": (case, side, nodes)
    for case, sides in SIZES.items()
    for side in sides
    for nodes in (1, None)
}


def adjacency(side):
    path = sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    return sparse.kronsum(path, path, "csr")


def car(side):
    """The matrices, their coefficients, the truth, and the start with its constraints."""
    W = adjacency(side)
    starts = {"tau": (1, ml.positive), "rho": (0, ml.interval(-1, 1))}

    def coefficients(p):
        return p["tau"] ** -2, -p["rho"] / p["tau"] ** 2

    return [sparse.diags_array(W.sum(axis=1)), W], coefficients, {"tau": 0.8, "rho": 0.95}, starts


def matern(side):
    W = adjacency(side)
    G = sparse.diags_array(W.sum(axis=1)) - W
    starts = {"tau": (1, ml.positive), "kappa": (1, ml.positive)}

    def coefficients(p):
        return [p["tau"] ** -2 * each for each in (p["kappa"] ** 4, 2 * p["kappa"] ** 2, 1)]

    return [sparse.eye_array(side**2), G, G @ G], coefficients, {"tau": 0.5, "kappa": 0.25}, starts


def drawn(precision, rng):
    """Q⁻¹ L √D z has covariance Q⁻¹, where Q = L D Lᵀ."""
    lu = splu(precision, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    coloured = lu.L @ (np.sqrt(lu.U.diagonal()) * rng.normal(size=precision.shape[0]))
    return lu.solve(coloured[lu.perm_r])


def problem(case, side):
    """Counts in each cell; the precision behind them, and a function that fits them."""
    matrices, coefficients, truth, starts = globals()[case](side)
    precision = sum(c * m for c, m in zip(coefficients(truth), matrices)).tocsc()
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(side**2), rng.uniform(-1, 1, side**2)])
    y = rng.poisson(np.exp(X @ [1, 0.5] + drawn(precision, rng)))

    def nll(p, x, cell, y):
        eta = x @ p["beta"] + p["u"][cell]
        return jnp.exp(eta) - y * eta + gammaln(y + 1)

    def fitted(nodes):
        field = ml.gmrf(*matrices)
        latent = ml.Latent("u", lambda p: field(p["u"], *coefficients(p)), nodes=nodes)
        model = ml.Model(nll, latent=latent, constraints={k: c for k, (_, c) in starts.items()})
        init = {"beta": np.zeros(2), "u": np.zeros(len(y))} | {k: s for k, (s, _) in starts.items()}
        fit = ml.fit(model, init, (X, np.arange(len(y)), y))
        assert fit.status == "converged", fit.message
        assert np.isfinite(fit.stderr["u"]).all()
        assert all(abs(fit.params[k] - truth[k]) < 4 * fit.stderr[k] for k in truth)

    return precision, fitted


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def measure(name):
    """Memory is the whole process's peak, which is what a machine must have."""
    case, side, nodes = CASES[name]
    precision, fitted = problem(case, side)
    first, warm = (seconds(fitted, nodes) for _ in range(2))
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    factor = np.median([seconds(splu, precision) for _ in range(5)])
    ratios = f"**{first / factor:.0f}**", f"{warm / factor:.0f}"
    return name, *ratios, f"{first:.3g}", f"{peak / 2**20:.2f}"


if __name__ == "__main__":
    header = "field", "first call (`splu`s)", "warm", "first call (s)", "GiB"
    in_fresh_processes(__doc__, CASES, measure, header)
