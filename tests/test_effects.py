"""The sparse Hessian: where it is found, and that it agrees with the dense one."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.signal import convolve2d
from likelihoods import flat, objective_of, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.common import full_precision
from mleap_jax.curvature.forms import curvature_at

GROUPS = 12
RNG = np.random.default_rng(0)
G, H = np.arange(GROUPS).repeat(10), RNG.integers(GROUPS, size=10 * GROUPS)
X = RNG.normal(size=(len(G), 2))
Y = RNG.normal(size=GROUPS)[G] + X @ [1, -1] + RNG.normal(size=len(G))
DATA = {"g": G, "h": H, "x": X, "y": Y}
INIT = {"a": np.zeros(GROUPS), "b": np.ones(GROUPS), "w": np.zeros((GROUPS, 2)), "c": np.zeros(2)}


def cost(eta, row):
    return jnp.logaddexp(eta - row["y"], row["y"] - eta)


def effect(p, r):
    return p["a"][r["g"]]


def smoothness(p):
    return -(jnp.diff(p["a"]) ** 2).sum() / p["c"][0] ** 2


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(
    ("eta", "prior", "most_links"),  # for each group
    [
        (lambda p, r: p["a"][r["g"]] + r["x"] @ p["c"], None, 0),
        (lambda p, r: jnp.take(p["a"], r["g"]) * jnp.exp(p["b"])[r["g"]], None, 1),
        (lambda p, r: p["a"][r["g"]] + (p["w"][r["g"]] * r["x"]).sum(-1), None, 3),
        (lambda p, r: p["w"][r["g"], r["h"] % 2] * p["w"].T[0, r["g"]], None, 1),
        (lambda p, r: (p["w"] @ p["c"])[r["g"]], None, 6),
        (lambda p, r: jnp.append(0, p["a"][1:])[r["g"]] + p["c"][0], None, 0),
        (lambda p, r: p["a"].at[0].set(0)[r["g"]] * p["b"][r["g"]], None, 1),
        (lambda p, r: p["a"][0] + p["a"][1 + r["g"] // 2], None, 0),
        (effect, lambda p: stats.norm.logpdf(p["a"], *p["c"]).sum(), 0),
        (effect, lambda p: -p["a"] @ p["a"], 0),
        (effect, smoothness, 1),
        (effect, lambda p: -(jnp.convolve(p["a"], np.array([1.0, -2, 1])) ** 2).sum(), 2),
        (effect, lambda p: -jnp.sin(convolve2d(p["w"], np.ones((2, 2)), "same")).sum(), 5),
        (lambda p, r: p["a"][r["g"]] + p["b"][r["h"]], None, 8),
        (lambda p, r: jnp.sinh(p["a"])[r["g"]] - (p["c"][0] * p["a"] ** 2)[r["h"]], None, 5),
        (lambda p, r: p["a"][r["g"]] * p["a"][r["g"] - 1], None, 1),
        (lambda p, r: (p["a"] - p["a"].mean())[r["g"]], None, 0),
        (lambda p, r: jnp.cumsum(p["a"])[r["g"]], None, 6),
        (lambda p, r: p["a"][r["g"]] * p["b"][::-1][r["g"]], None, 1),
        (lambda p, r: p["a"][jnp.searchsorted(jnp.arange(9.0), r["y"])], None, 0),
    ],
)
def test_a_pattern_is_found_and_holds_the_whole_hessian(eta, prior, most_links, joint):
    model = ml.Model(lambda p, row: cost(eta(p, row), row), prior, joint=joint)
    with full_precision(), plan.forced(sparse_hessian=True):
        objective = objective_of(model, INIT | {"c": np.ones(2)}, DATA)
        x = RNG.uniform(0.5, 1.5, objective.size)
        assert len(objective.sparsity.pattern.keys) <= most_links * GROUPS
        assert objective.sparsity.border.sum() <= GROUPS
        matrix = curvature_at(objective, x).times(np.eye(len(x)))
        assert_allclose(matrix, objective.hessian(x).hessian, atol=1e-12)


def correlated(p):
    return jnp.diag(p["c"]) + 0.1


@pytest.mark.parametrize(
    "prior",
    [
        lambda p: stats.multivariate_normal.logpdf(p["w"], p["c"], correlated(p)).sum(),
        lambda p: -jnp.einsum("gi,ij,gj->", p["w"], jnp.linalg.inv(correlated(p)), p["w"]),
        lambda p: -(p["w"].T @ p["w"] * correlated(p)).sum(),
        lambda p: -(jnp.sort(p["w"], axis=1)[:, 0] ** 2).sum(),
    ],
    ids=["cholesky", "inverse", "scatter matrix", "sort"],
)
def test_groups_stay_apart_under_a_prior_with_shared_parameters(prior):
    groups = 150
    model = ml.Model(lambda p, g, y: (y - p["w"][g, 0]) ** 2 * p["w"][g, 1], prior)
    data = np.arange(groups).repeat(2), RNG.normal(size=2 * groups)
    with full_precision():
        objective = objective_of(model, {"w": np.ones((groups, 2)), "c": np.ones(2)}, data)
        x = RNG.uniform(0.5, 1.5, objective.size)
        assert len(objective.sparsity.pattern.keys) == groups
        matrix = curvature_at(objective, x).times(np.eye(len(x)))
        assert_allclose(matrix, objective.hessian(x).hessian, atol=1e-9)


def running_total(w, x):
    """Over more turns than a scan's carry is followed for, each of which reads another entry."""
    turns = jnp.tile(w, 10).at[:18].set(x[0])
    return jax.lax.scan(lambda total, each: (jnp.sin(total) + each, None), x[1], turns)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: stats.multivariate_normal.logpdf(x, w, w[1] * jnp.eye(2) + 0.1),
        lambda w, x: jnp.linalg.solve(jnp.eye(2) + jnp.outer(w, w), x)[0],
        lambda w, x: jnp.sort(w * x)[0] * w[0],
        lambda w, x: jnp.interp(w[0], jnp.arange(5.0), jnp.arange(5.0) ** 2) * w[1],
        lambda w, x: w[jnp.argmax(w * x)] * w[0],
        running_total,
    ],
    ids=["cholesky", "lu", "sort", "interp", "argmax", "scan"],
)
def test_groups_stay_apart_whatever_a_row_does_with_its_effects(function):
    model = ml.Model(lambda w, row: cost(function(w[row["g"]], row["x"]), row))
    with full_precision(), plan.forced(sparse_hessian=True):
        objective = objective_of(model, np.ones((GROUPS, 2)), DATA)
        x = RNG.uniform(0.5, 1.5, objective.size)
        assert_allclose(objective.sparsity.blocks, np.arange(GROUPS).repeat(2))
        matrix = curvature_at(objective, x).times(np.eye(len(x)))
        assert_allclose(matrix, objective.hessian(x).hessian, atol=1e-10)


@pytest.mark.parametrize("size", [127, 128, 129])
def test_an_axis_as_long_as_the_rows_is_not_taken_for_theirs(size):
    model = ml.Model(lambda a, g, y: (jnp.sort(a)[g] * a[g] - y) ** 2)
    data = np.arange(128) % size, RNG.normal(size=128)
    with full_precision(), plan.forced(sparse_hessian=True):
        objective = objective_of(model, np.ones(size), data)
        x = RNG.uniform(0.5, 1.5, size)
        matrix = curvature_at(objective, x).times(np.eye(size))
        assert_allclose(matrix, objective.hessian(x).hessian, atol=1e-10)


def varying(p, row):
    g = row["g"]
    mean = p["a"][g] + p["w"][g, 0] * row["x"][0] + p["c"][0] * row["x"][1]
    return -stats.norm.logpdf(row["y"], mean, p["b"][g])


def shares(p, row):
    return -jnp.log(p["w"][row["g"], row["h"] % 2]) + (row["y"] - p["c"][0]) ** 2


PRIOR = ml.priors.normal(3.0, on=list(INIT))
MODELS = {
    "scales": (ml.Model(varying, PRIOR, constraints={"b": ml.positive}), INIT, None),
    "fixed": (
        ml.Model(varying, constraints={"b": ml.positive}),
        INIT,
        [f"w[{k},1]" for k in range(GROUPS)] + ["a[0]", "c[1]"],
    ),
    "simplex": (
        ml.Model(shares, PRIOR, constraints={"w": ml.simplex}),
        INIT | {"w": INIT["w"] + 0.5},
        None,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_all_inference_agrees_with_the_dense_route(name):
    (model, init, fixed), results = MODELS[name], []
    weights = 1 + H % 3
    for is_sparse in (False, True):
        with plan.forced(sparse_hessian=is_sparse):
            fit = ml.fit(model, init, DATA, fixed=fixed, weights=weights)
            assert (fit._solution.covariance.sparse is not None) == is_sparse
            fits = [fit, ml.sandwich(fit), ml.sandwich(fit, sampling=True), ml.sandwich(fit, H)]
            contrast = lambda p: p["a"][1] - p["a"][2] * p["w"][3, 0] + p["c"][0]  # noqa: E731
            results.append(
                [fit.params, ml.profile_interval(fit, names="a[3]")]
                + [(each.stderr, each.cov, ml.delta(each, contrast)) for each in fits]
                + ([] if fixed else [ml.log_evidence(fit)])
            )
            assert ml.verify(fit)
    assert_allclose(*map(flat, results), rtol=1e-6, atol=1e-6)  # the root of a rounded zero
    assert_allclose(pickle.loads(pickle.dumps(fits[-1])).cov, fits[-1].cov)


def four_rows(groups):
    return np.arange(groups).repeat(4), np.tile([0.0, 1, 1, 0], groups)


def logit(eta, y):
    return jnp.logaddexp(0, eta) - y * eta


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_one_separated_group_among_2001(dtype):
    g, y = four_rows(2001)
    model = ml.Model(lambda a, g, y: logit(a[g], y))
    fit = quietly(ml.fit, model, np.zeros(2001), (g, np.where(g == 3, 1, y)), dtype=dtype)
    assert (fit.status, fit.flagged) == ("unbounded", ("theta[3]",))
    assert_allclose(fit.stderr, np.where(np.arange(2001) == 3, np.nan, 1), rtol=1e-5)
    assert fit.steps < 15


def test_an_intercept_beside_2001_groups():
    model = ml.Model(lambda p, g, y: logit(p["a"][g] + p["mean"], y))
    fit = quietly(ml.fit, model, {"a": np.zeros(2001), "mean": 0}, four_rows(2001))
    assert (fit.status, fit.flagged) == ("not_identified", fit.names)
    value, stderr = ml.delta(
        fit, lambda p: [p["a"][0], p["a"][0] - p["a"][1], p["a"][5] + p["mean"]]
    )
    assert_allclose([value, stderr], [[np.nan, 0, 0], [np.nan, np.sqrt(2), 1]], atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("groups", [10, 2001])
def test_complete_separation_beside_groups(groups, seed):
    g, y = four_rows(groups)
    x = (2 * y - 1) * np.random.default_rng(seed).uniform(0.5, 2, len(y))
    model = ml.Model(lambda p, g, x, y: logit(p["a"][g] + p["slope"] * x, y))
    fit = quietly(ml.fit, model, {"a": np.zeros(groups), "slope": 0}, (g, x, y))
    assert fit.status == "unbounded"
    assert "slope" in fit.flagged


@pytest.mark.parametrize("groups", [10, pytest.param(2001, marks=pytest.mark.slow)])
@pytest.mark.parametrize("logged", [False, True])
def test_a_variance_that_collapses_in_two_groups(groups, logged):
    g = np.arange(groups).repeat(4)
    y = np.where((g == 3) | (g == 7), 0.1 * g, RNG.normal(size=len(g)))
    scale = jnp.exp if logged else lambda s: s
    model = ml.Model(
        lambda p, g, y: -stats.norm.logpdf(y, p["mu"][g], scale(p["s"][g])),
        constraints=None if logged else {"s": ml.positive},
    )
    with plan.forced(sparse_hessian=True):
        fit = quietly(ml.fit, model, {"mu": np.zeros(groups), "s": np.ones(groups)}, (g, y))
    assert (fit.status, fit.flagged) == ("unbounded", ("s[3]", "s[7]"))


def test_a_slope_that_separates_within_one_group():
    groups = 1500
    g, x = np.arange(groups).repeat(6), np.tile([-2.0, -1, 0, 1, 2, 3], groups)
    y = np.where(g == 9, x > 0.5, np.tile([0, 1, 0, 1, 0, 1], groups))
    model = ml.Model(lambda w, g, x, y: logit(w[g, 0] + w[g, 1] * x, y))
    fit = quietly(ml.fit, model, np.zeros((groups, 2)), (g, x, y))
    assert (fit.status, fit.flagged) == ("unbounded", ("theta[9,0]", "theta[9,1]"))


def test_effects_in_raw_units_and_far_from_the_start():
    groups = 3000
    g, year = np.arange(groups).repeat(5), RNG.uniform(1990, 2020, 5 * groups)
    y = 1 + RNG.poisson(np.exp(RNG.uniform(0, 12, groups)[g] + 0.02 * (year - 2005)))
    model = ml.Model(lambda p, g, t, y: -stats.poisson.logpmf(y, jnp.exp(p["a"][g] + p["b"] * t)))
    fit = ml.fit(model, {"a": np.zeros(groups), "b": 0}, (g, year, y))
    residuals = y - np.exp(fit.params["a"][g] + fit.params["b"] * year)
    assert_allclose(np.bincount(g, residuals) / np.sqrt(np.bincount(g, y)), 0, atol=1e-6)
    assert residuals @ (year - 2005) * fit.stderr["b"] == pytest.approx(0, abs=1e-6)


def test_a_saddle_in_the_blocks_is_left():
    model = ml.Model(lambda w, g, y: (y - w[g, 0] * w[g, 1]) ** 2 / 2, ml.priors.normal(1.0))
    fit = ml.fit(model, np.zeros((300, 2)), (np.arange(300), np.full(300, 5.0)))
    assert_allclose(np.abs(fit.params), 2)


@pytest.mark.slow
def test_a_skipped_check_is_in_the_summary():
    """Conjugate gradients cannot resolve a random walk of this length and stiffness."""
    model = ml.Model(
        lambda u, y: (jnp.diff(u, 2) ** 2).sum() + (u[0] - y[0]) ** 2 + (u[1] - y[1]) ** 2,
        joint=True,
    )
    with plan.forced(sparse_hessian=False):
        fit = ml.fit(model, np.zeros(3000), [0.0, 0.0])
    assert "identification was not tested" in " ".join(str(fit.summary()).split())
