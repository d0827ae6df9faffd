"""Sparse Hessians beside SciPy's `splu`, other spellings of `x @ b`, and `predict` by its rows.

Every case runs in a fresh process, so its first call includes all tracing and compilation.
"""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from harness import PeakMemory, in_fresh_processes, race
from scipy.sparse.linalg import splu

import mleap_jax as ml


def logit(eta, y):
    return jnp.logaddexp(0, eta) - y * eta


def poisson(eta, y):
    return jnp.exp(eta) - y * eta


def differences(size):
    return scipy.sparse.eye_array(size - 1, size, k=1) - scipy.sparse.eye_array(size - 1, size)


def indicators(codes, size):
    rows = np.arange(len(codes))
    return scipy.sparse.csr_array((np.ones(len(codes)), (rows, codes)), (len(codes), size))


def random_walk(rng, share):
    size = int(1_000_000 * share)
    y = rng.poisson(np.exp(1 + np.sin(np.arange(size) / 300)))
    model = ml.Model(lambda u, t, y: poisson(u[t], y), lambda u: -50 * (jnp.diff(u) ** 2).sum())
    matrix = 100 * differences(size).T @ differences(size) + scipy.sparse.eye_array(size)
    return partial(ml.fit, model, np.zeros(size), (np.arange(size), y)), matrix


def image(rng, share):
    side = round(300 * share**0.5)
    waves = np.sin(np.arange(side) / 10)
    y = rng.poisson(np.exp(1 + np.outer(waves, waves)))

    def smoothness(u):
        return -5 * sum((jnp.diff(u, axis=axis) ** 2).sum() for axis in (0, 1))

    model = ml.Model(lambda u, y: poisson(u, y).sum(), smoothness, joint=True)
    line = differences(side).T @ differences(side)
    matrix = 10 * scipy.sparse.kronsum(line, line) + scipy.sparse.eye_array(side**2)
    return partial(ml.fit, model, np.zeros((side, side)), y), matrix


def two_factors(rng, share):
    """Workers, each seen four times at firms near their own."""
    workers, firms = int(100_000 * share), int(10_000 * share)
    worker = np.arange(workers).repeat(4)
    firm = (worker // 10 + rng.integers(-3, 4, len(worker))) % firms
    X = rng.normal(size=(len(worker), 3))
    mean = rng.normal(size=workers)[worker] + rng.normal(size=firms)[firm] + X @ [1, -1, 0.5]

    def nll(p, worker, firm, x, y):
        return (y - p["worker"][worker] - p["firm"][firm] - x @ p["slopes"]) ** 2 / 2

    init = {"worker": np.zeros(workers), "firm": np.zeros(firms), "slopes": np.zeros(3)}
    data = worker, firm, X, mean + rng.normal(size=len(mean))
    design = scipy.sparse.hstack([indicators(worker, workers), indicators(firm, firms)[:, 1:], X])
    return partial(ml.fit, ml.Model(nll), init, data, fixed="firm[0]"), design.T @ design


def ratings(rng, share, unbeaten=False):
    """Each player has five games with each of the next four, and wins and loses some."""
    players = int(12_000 * share)
    first = np.arange(players).repeat(20)
    second = (first + np.tile(np.arange(20) // 5 + 1, players)) % players
    skill = rng.normal(size=players) / 2
    won = skill[first] - skill[second] + rng.logistic(size=len(first)) > 0
    won[::20], won[1::20] = True, False
    if unbeaten:
        won[first == 7], won[second == 7] = True, False
    model = ml.Model(lambda skill, a, b, won: logit(skill[a] - skill[b], won))
    design = (indicators(first, players) - indicators(second, players))[:, 1:]
    fit = partial(ml.fit, model, np.zeros(players), (first, second, won), fixed="theta[0]")
    return fit, design.T @ design


def beside_splu(problem, share):
    fit, matrix = problem(np.random.default_rng(0), share)
    memory = []

    def ours():
        with PeakMemory() as peak, warnings.catch_warnings(action="ignore"):
            found = fit()
            errors = found.stderr
        memory.append(peak.extra)
        return found, errors

    # With its default of pivoting by size, it runs out of memory on the two factors.
    peer = partial(splu, matrix.tocsc(), diag_pivot_thresh=0)
    results, warm, first = race({"ours": ours, "splu": peer}, 3)
    found = results["ours"][0]
    note = f"{found.status}, {found.steps} steps, {memory[0]:.0f} MiB"
    return first["ours"], warm["ours"], warm["splu"], note


def beside_plain(spelling, sparse):
    rng = np.random.default_rng(0)
    rows, width = (200_000, 20_000) if sparse else (200_000, 120)
    X = rng.normal(size=(rows, width)) if not sparse else None
    X = (
        scipy.sparse.random_array((rows, width), density=0.002, format="csr", rng=rng)
        if sparse
        else X
    )
    slopes = rng.uniform(0.05, 0.15, width)
    y = X @ slopes + rng.logistic(size=rows) > 0
    predictor, start, constraint = SPELLINGS[spelling]
    prior = ml.priors.normal(1.0) if sparse else None

    def fitting(predictor, init, constraint=None):
        model = ml.Model(lambda b, x, y: logit(predictor(b, x), y), prior, constraints=constraint)
        return partial(ml.fit, model, init, (X, y))

    ml.fit(ml.Model(lambda b, x, y: logit(x @ b, y), prior), np.zeros(width), (X, y))  # imports
    rivals = {
        "ours": fitting(predictor, start(width), constraint),
        "plain": fitting(lambda b, x: x @ b, np.zeros(width)),
    }
    results, warm, first = race(rivals, 5)
    note = f"{results['ours'].status}; first call of `x @ b`: {first['plain']:.3g} s"
    return first["ours"], warm["ours"], warm["plain"], note


def predictions(latent):
    """Of 20,000 rows from as many effects, beside a tenth of each."""

    def predicting(groups):
        rng = np.random.default_rng(0)
        g, x = np.arange(groups).repeat(3), rng.normal(size=3 * groups)
        y = rng.normal(size=groups)[g] + x + rng.normal(size=len(g))

        def mean(p, g, x):
            return p["a"][g] + p["b"] * x

        density = ml.Latent("a", lambda p: -p["a"] @ p["a"] / 2) if latent else None
        model = ml.Model(lambda p, g, x, y: (y - mean(p, g, x)) ** 2 / 2, latent=density)
        fit = ml.fit(model, {"a": np.zeros(groups), "b": 0.0}, (g, x, y))
        return partial(ml.predict, fit, mean, (g[::3], x[::3]))

    _, warm, first = race({"ours": predicting(20_000), "tenth": predicting(2_000)}, 3)
    return first["ours"], warm["ours"], warm["tenth"], ""


SPELLINGS = {
    "b[0] + x @ b[1:]": (lambda b, x: b[0] + x @ b[1:], lambda n: np.zeros(n + 1), None),
    "(x * b).sum()": (lambda b, x: (x * b).sum(), np.zeros, None),
    "x @ (b / 10)": (lambda b, x: x @ (b / 10), np.zeros, None),
    "x @ sinh(b)": (lambda b, x: x @ jnp.sinh(b), np.zeros, None),
    "x @ b, within (−5, 5)": (lambda b, x: x @ b, np.zeros, ml.interval(-5, 5)),
}
PROBLEMS = {
    "random walk, 1,000,000": random_walk,
    "image, 300 × 300": image,
    "factors of 100,000 and 10,000": two_factors,
    "12,000 ratings": ratings,
    "12,000 ratings, one unbeaten": partial(ratings, unbeaten=True),
}
CASES = {
    **{
        f"splu: {name}{words}": partial(beside_splu, problem, share)
        for name, problem in PROBLEMS.items()
        for words, share in (("", 1), (", a tenth", 0.1))
    },
    **{
        f"{kind}: `{name}`": partial(beside_plain, name, kind == "sparse")
        for kind in ("dense", "sparse")
        for name in SPELLINGS
    },
    "predict: effects": partial(predictions, latent=False),
    "predict: latent variables": partial(predictions, latent=True),
}


def measure(case):
    first, warm, peer, note = CASES[case]()
    ratios = f"{first / peer:.3g}", f"**{warm / peer:.3g}**"
    return [case, *ratios, f"{first:.3g}, {warm:.3g}", f"{peer:.3g}", note]


if __name__ == "__main__":
    header = ["case", "first call", "warm", "our seconds", "the peer's", ""]
    in_fresh_processes(__doc__, CASES, measure, header)
