"""Priors with kinks, beside CVXPY with Clarabel, skglm and scikit-learn.

Every case runs in a fresh process, so our first call includes all tracing and compilation. Each
peer gets the loosest tolerance at which its loss is within 1e-8 of ours, relatively.
"""

import time
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
from harness import PeakMemory, in_fresh_processes, race
from sklearn import linear_model

import mleap_jax as ml

ACCURACY = 1e-8
TOLERANCES = 10.0 ** -np.arange(2, 13)


def clarabel(shape, loss_of):
    """As a user calls it: the problem is stated and solved, which gives no verdict or errors."""
    import cvxpy as cp

    def solve(tol):
        unknown = cp.Variable(shape)
        problem = cp.Problem(cp.Minimize(loss_of(cp, unknown)))
        problem.solve("CLARABEL", tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol)
        return unknown.value

    return solve


def half_squares(signal, y):
    return ((y - signal) ** 2).sum() / 2


def fused(length=30_000, weight=5):
    rng = np.random.default_rng(0)
    y = np.repeat(2 * rng.normal(size=length // 250), 250) + rng.normal(size=length)
    model = ml.Model(half_squares, lambda t: -weight * jnp.abs(jnp.diff(t)).sum(), joint=True)

    def stated(cp, t):
        return cp.sum_squares(y - t) / 2 + weight * cp.tv(t)

    def loss(t):
        return half_squares(t, y) + weight * np.abs(np.diff(t)).sum()

    return (model, np.zeros(length), y), clarabel(length, stated), loss


def total_variation(side=96, weight=0.15):
    rng = np.random.default_rng(0)
    down, across = np.mgrid[:side, :side] / side
    disc = (down - 0.4) ** 2 + (across - 0.4) ** 2 < 0.08
    y = disc + 0.5 * ((down > 0.6) & (across > 0.5)) + 0.2 * rng.normal(size=disc.shape)

    def variation(xp, t):
        corner = t[:-1, :-1]
        return xp.sqrt((t[1:, :-1] - corner) ** 2 + (t[:-1, 1:] - corner) ** 2).sum()

    def stated(cp, t):
        return cp.sum_squares(y - t) / 2 + weight * cp.tv(t)

    def loss(t):
        return half_squares(t, y) + weight * variation(np, t)

    model = ml.Model(half_squares, lambda t: -weight * variation(jnp, t), joint=True)
    return (model, np.zeros(y.shape), y), clarabel(y.shape, stated), loss


def group_lasso(peer, rows=2000, columns=250, size=5, weight=40):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = 1.0 * (X[:, :50] @ (0.3 * rng.normal(size=50)) + rng.logistic(size=rows) > 0)
    model = ml.Model(
        lambda b, x, y: jnp.logaddexp(0, x @ b) - y * (x @ b),
        lambda b: -weight * jnp.linalg.norm(b.reshape(-1, size), axis=1).sum(),
    )

    def stated(cp, b):
        norms = cp.norm(cp.reshape(b, (columns // size, size), order="C"), axis=1)
        return cp.sum(cp.logistic(X @ b)) - (y @ X) @ b + weight * cp.sum(norms)

    def skglm(tol):
        from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers, utils

        members, starts = utils.data.grp_converter(size, columns)
        estimator = GeneralizedLinearEstimator(
            datafits.LogisticGroup(starts, members),
            penalties.WeightedGroupL2(weight / rows, np.ones(columns // size), starts, members),
            solvers.GroupProxNewton(tol=tol, fit_intercept=False),
        )
        return estimator.fit(X, y).coef_.ravel()

    def loss(b):
        norms = np.linalg.norm(b.reshape(-1, size), axis=1)
        return np.sum(np.logaddexp(0, X @ b) - y * (X @ b)) + weight * norms.sum()

    rival = skglm if peer == "skglm" else clarabel(columns, stated)
    return (model, np.zeros(columns), (X, y)), rival, loss


def wide_lasso(peer, rows=1500, columns=6000, correlation=0.6, weight=100):
    """Neighbouring columns are correlated, and about 350 coefficients end away from zero."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    for j in range(1, columns):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    truth = np.zeros(columns)
    truth[rng.choice(columns, 150, replace=False)] = rng.normal(size=150)
    y = X @ truth + rng.normal(size=rows)
    model = ml.Model(lambda b, x, y: (y - x @ b) ** 2 / 2, ml.priors.laplace(1 / weight))

    def skglm(tol):
        from skglm import Lasso

        return Lasso(weight / rows, tol=tol, fit_intercept=False).fit(X, y).coef_

    def sklearn(tol):
        return linear_model.Lasso(weight / rows, tol=tol, fit_intercept=False).fit(X, y).coef_

    def loss(b):
        return half_squares(X @ b, y) + weight * np.abs(b).sum()

    return (model, np.zeros(columns), (X, y)), {"skglm": skglm, "scikit-learn": sklearn}[peer], loss


CASES = {
    "fused LASSO, 30,000; Clarabel": fused,
    "total variation, 96 × 96; Clarabel": total_variation,
    "logistic group LASSO, 2,000 × 250; Clarabel": partial(group_lasso, "Clarabel"),
    "logistic group LASSO, 2,000 × 250; skglm": partial(group_lasso, "skglm"),
    "LASSO, 1,500 × 6,000; skglm": partial(wide_lasso, "skglm"),
    "LASSO, 1,500 × 6,000; scikit-learn": partial(wide_lasso, "scikit-learn"),
    "signal of 100,000; alone": partial(fused, 100_000),
    "signal of 1,000,000; alone": partial(fused, 1_000_000),
}


def measure(name):
    warnings.simplefilter("ignore")  # the peers' loosest tolerances
    arguments, peer, loss = CASES[name]()

    def ours():
        fit = ml.fit(*arguments)
        assert fit.status == "converged", fit.message
        return fit.params

    with PeakMemory() as memory:
        least, first = timed(ours)
    if name.endswith("alone"):
        return [name, f"{first:.2f}, {timed(ours)[1]:.2f}", "", "", f"{memory.extra:.0f}", ""]

    # The peer's first call comes before its tolerance is known: add what it alone paid.
    start_up = timed(peer, TOLERANCES[0])[1] - timed(peer, TOLERANCES[0])[1]
    tol = next(t for t in TOLERANCES if loss(peer(t)) <= loss(least) * (1 + ACCURACY))
    results, warm, _ = race({"ours": ours, "theirs": partial(peer, tol)})
    their_first = warm["theirs"] + max(start_up, 0)
    return [
        name,
        f"{first:.2f}, {warm['ours']:.3f}",
        f"{their_first:.2f}, {warm['theirs']:.3f}",
        f"{their_first / first:.2f}×, {warm['theirs'] / warm['ours']:.2f}×",
        f"{memory.extra:.0f}",
        f"{loss(results['theirs']) / loss(least) - 1:.0e}",
    ]


def timed(run, *arguments):
    began = time.perf_counter()
    return run(*arguments), time.perf_counter() - began


if __name__ == "__main__":
    header = "case; peer", "ours: first, warm (s)", "peer (s)", "speed-up", "MiB", "peer's excess"
    in_fresh_processes(__doc__, CASES, measure, header)
