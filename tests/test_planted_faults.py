"""The same fault, at any size and on any route, gets the verdict of an independent oracle."""

from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.scipy.special import xlogy
from likelihoods import ROUTES, flat, quietly
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.special import expit

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.fitting import search
from mleap_jax.plan import Method

SLOPES = 3
FORMS = {
    "default": {},
    "dense": {"sparse_hessian": False, "method": Method.NEWTON},
    "sparse_hessian": {"sparse_hessian": True, "method": Method.NEWTON},
    "products": {
        "sparse_hessian": False,
        "dense_limit": 0,
        "method": Method.LBFGS,
    },
}
FAULTS = "none", "all low", "all high", "both ways", "column", "flat", "empty", "mixed"


def logistic(p, g, x, y):
    eta = p["a"][g] + x @ p["beta"]
    return jnp.logaddexp(0, eta) - y * eta


def poisson(p, g, x, y):
    eta = p["a"][g] + x @ p["beta"]
    return jnp.exp(eta) - y * eta


def proportions(p, g, y, z):
    chance = p["a"][g]
    return (z - p["mean"]) ** 2 / 2 - xlogy(y, chance) - xlogy(1 - y, 1 - chance)


LOGISTIC, POISSON = ml.Model(logistic), ml.Model(poisson)
PROPORTIONS = ml.Model(proportions, constraints={"a": ml.unit_interval})


def planted(model, groups, fault, rng):
    """Six rows a group, with both outcomes in each until the fault is planted."""
    g = np.arange(groups).repeat(6)
    X = rng.normal(size=(len(g), SLOPES))
    y = (rng.random(len(g)) < expit(X @ [0.5, -0.3, 0.0])) * 1.0
    y[::6], y[1::6] = 0, 1
    if model is POISSON:
        y *= 1 + rng.poisson(2, len(y))
    low, high, absent = rng.choice(groups, 3, replace=False)
    if fault in ("all low", "both ways", "mixed"):
        y[g == low] = 0
    if fault in ("all high", "both ways"):
        y[g == high] = 1
    if fault == "column":
        X[:, 2] = (y == 0) & (np.arange(len(g)) % 6 > 1) & (rng.random(len(g)) < 0.3)
    if fault in ("flat", "mixed"):
        X[:, 2] = rng.choice([1.0, 0.0, -2.5], groups)[g] if rng.random() < 0.5 else 1.0
    kept = (g != absent) | (fault not in ("empty", "mixed"))
    return g[kept], X[kept] * 10.0 ** rng.integers(-2, 3, SLOPES), y[kept]


class Truth(NamedTuple):
    status: str
    flagged: np.ndarray
    estimable: np.ndarray
    rows: np.ndarray  # those that are not separated


def oracle(model, groups, g, X, y):
    """A linear program finds the separated rows, and Frisch–Waugh what the others determine."""
    X = X / np.abs(X).max(axis=0)
    dummies = scipy.sparse.csr_array((np.ones(len(g)), (np.arange(len(g)), g)), (len(g), groups))
    # With the effects eliminated, slopes must rank each group's events above its other rows.
    event, other = (dummies[y > 0] @ dummies.T).nonzero()
    event = np.flatnonzero(y > 0)[event]
    gaps, ranked = X[event] - X[other], y[other] == 0
    level = gaps[~ranked & (model is POISSON)]
    slopes = linprog(
        -gaps[ranked].sum(axis=0),
        A_ub=-gaps[ranked],
        b_ub=np.zeros(ranked.sum()),
        A_eq=level,
        b_eq=np.zeros(len(level)),
        bounds=(-1, 1),
        options={"presolve": False},  # with so few unknowns, it costs more than it saves
    ).x
    tied, rows = ranked & (gaps @ slopes < 1e-6), (y > 0) & (model is POISSON)
    rows[event[tied]] = rows[other[tied]] = True

    def estimable(rows):
        sizes = np.bincount(g[rows], minlength=groups)
        means = dummies[rows].T @ X[rows] / sizes.clip(1)[:, None]
        _, singular, axes = np.linalg.svd(X[rows] - means[g[rows]], full_matrices=False)
        null = axes[singular < 1e-8].T
        moves = np.abs(np.vstack([means @ null, null])).max(axis=1, initial=0) > 1e-8
        return ~moves & np.append(sizes > 0, [True] * SLOPES)

    before, after = estimable(np.ones(len(g), bool)), estimable(rows)
    if not rows.all():
        gone = np.append(np.bincount(g[rows], minlength=groups) == 0, ~X[rows].any(axis=0))
        return Truth(
            "unbounded", gone & np.append(dummies.sum(0), [1] * SLOPES).astype(bool), after, rows
        )
    return Truth("converged" if before.all() else "not_identified", ~before, after, rows)


def textbook_errors(model, fit, g, X, rows):
    """From the weighted within-group regression."""
    g, X, groups = g[rows], X[rows], len(fit.params["a"])
    eta = fit.params["a"][g] + X @ fit.params["beta"]
    weights = expit(eta) * expit(-eta) if model is LOGISTIC else np.exp(eta)
    total = np.bincount(g, weights, groups).clip(1e-300)
    means = np.column_stack([np.bincount(g, weights * x, groups) / total for x in X.T])
    scale = np.abs(X).max(axis=0).clip(1e-100)
    within = (X - means[g]) / scale
    cov = np.linalg.pinv((within.T * weights) @ within, 1e-12) / scale / scale[:, None]
    return np.sqrt(np.append(1 / total + np.vecdot(means @ cov, means), np.diag(cov)).clip(0))


@pytest.fixture(autouse=True)
def without_a_look_ahead_for_products(request, monkeypatch):
    if "products" in request.node.name:
        monkeypatch.setattr(search, "LOOK_AHEAD_LIMIT", 0)


@cache
def case(size, fault, seed):
    """A model, its data and the truth, which every route is held to."""
    rng, groups = np.random.default_rng([size, FAULTS.index(fault), seed]), size - SLOPES
    model = LOGISTIC if "high" in fault or "both" in fault else (LOGISTIC, POISSON)[seed % 2]
    data = planted(model, groups, fault, rng)
    return model, data, oracle(model, groups, *data)


def check(size, fault, seed, solver=None, **route):
    model, data, truth = case(size, fault, seed)
    with plan.forced(**route):
        init = {"a": np.zeros(size - SLOPES), "beta": np.zeros(SLOPES)}
        fit = quietly(ml.fit, model, init, data, solver=solver)
    assert (fit.status, fit.flagged) == (truth.status, tuple(np.array(fit.names)[truth.flagged]))
    assert "not tested" not in fit.message
    if solver is None:
        some = np.r_[0:3, size - SLOPES : size, np.flatnonzero(~truth.estimable)[:3]]
        stderr = ml.delta(fit, lambda p: jnp.append(p["a"], p["beta"])[some])[1]
        if route.get("dense_limit") != 0:
            some, stderr = slice(None), flat(fit.stderr)
        expected = np.where(
            truth.estimable, textbook_errors(model, fit, *data[:2], truth.rows), np.nan
        )
        assert_allclose(stderr, expected[some], rtol=1e-4)
    return truth.status


def check_limits(size, seed, solver=None, **route):
    rng, groups = np.random.default_rng([size, seed]), size - 1
    g, y = np.arange(groups).repeat(4), np.tile([0.0, 1, 1, 0], groups)
    y[3::4] = rng.random(groups) < 0.5
    for group in rng.choice(groups, 1 + seed % 3):
        y[g == group] = rng.integers(2)
    share, z = np.bincount(g, y) / 4, rng.normal(size=len(g))
    with plan.forced(**route):
        fit = ml.fit(PROPORTIONS, {"a": np.full(groups, 0.5), "mean": 0}, (g, y, z), solver=solver)
    at_limit = share % 1 == 0
    assert fit.status == "boundary"
    assert fit.flagged == tuple(f"a[{k}]" for k in np.flatnonzero(at_limit))
    assert_allclose(flat(fit.params), [*share, z.mean()], atol=1e-4 if solver else 1e-6)
    some = np.r_[0:3, np.flatnonzero(at_limit)]
    expected = np.where(at_limit, np.nan, np.sqrt(share * (1 - share) / 4))
    assert_allclose(ml.delta(fit, lambda p: p["a"][some])[1], expected[some], rtol=1e-4)


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SIZES_AND_FORMS = [
    *((20, form) for form in ("dense", "sparse_hessian", "products")),
    (2000, "default"),
    pytest.param(2000, "products", marks=[pytest.mark.slow, pytest.mark.each_jax]),
    slowly(20_000, "default"),
    slowly(20_000, "products"),
]


@pytest.mark.parametrize(("size", "form"), SIZES_AND_FORMS)
def test_each_form_of_hessian(size, form):
    seeds = range(6 if size == 20 else 2)
    seen = {check(size, fault, seed, **FORMS[form]) for fault in FAULTS for seed in seeds}
    assert seen == {"converged", "unbounded", "not_identified"}
    for seed in seeds:
        check_limits(size, seed, **FORMS[form])


@pytest.mark.slow
def test_the_largest_dense_hessian():
    """Each step takes a second at this size, so the faults are planted together."""
    assert check(2000, "mixed", 0, sparse_hessian=False, method=Method.NEWTON) == "unbounded"


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 2000, 20_000])
@pytest.mark.parametrize("route", ["host", "resident", "streamed"])
def test_each_engine(size, route):
    for fault in FAULTS:
        check(size, fault, 2, **ROUTES[route])
    check_limits(size, 2, **ROUTES[route])


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 2000, 20_000])
@pytest.mark.parametrize(
    "solver", [ml.Newton(), ml.LBFGS(), ml.GD()], ids=["Newton", "LBFGS", "GD"]
)
def test_each_solver(size, solver):
    for fault in FAULTS:
        check(size, fault, 3, solver)
    check_limits(size, 3, solver)
