"""Hessians whose sparse interior is linked: series, lattices, crossed factors and ratings."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from likelihoods import flat, quietly
from numpy.testing import assert_allclose
from scipy.sparse.linalg import splu

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.fitting import precision

SIZE = 30
RNG = np.random.default_rng(0)
G = np.arange(SIZE).repeat(8)
H = (G + np.tile([1, 2], 4 * SIZE)) % SIZE
X = RNG.normal(size=len(G))
DATA = {"g": G, "h": H, "x": X, "y": RNG.poisson(np.exp(2 + np.sin(G / 4) + X / 3))}


def logit(eta, y):
    return jnp.logaddexp(0, eta) - y * eta


def counts(eta):
    def nll(p, row):
        each = eta(p, row["g"], row["h"]) + p["b"] * row["x"]
        return jnp.exp(each) - row["y"] * each

    return nll


def smoothness(p):
    return -2 * (jnp.diff(p["a"]) ** 2).sum()


ONE = {"a": np.ones(SIZE), "b": 0.0}
MODELS = {
    "series": (ml.Model(counts(lambda p, g, h: p["a"][g]), smoothness), ONE, None),
    "positive series": (
        ml.Model(
            counts(lambda p, g, h: jnp.log(p["a"][g])), smoothness, constraints={"a": ml.positive}
        ),
        ONE,
        None,
    ),
    "two factors": (
        ml.Model(counts(lambda p, g, h: p["a"][g] + p["c"][h])),
        ONE | {"c": np.zeros(SIZE)},
        "c[0]",
    ),
    "with a LASSO": (
        ml.Model(
            counts(lambda p, g, h: p["a"][g] + p["c"][h]),
            lambda p: smoothness(p) - 5 * jnp.abs(p["c"]).sum(),
        ),
        ONE | {"c": np.zeros(SIZE)},
        None,
    ),
}


def contrast(p):
    return p["a"][1] - p["a"][20] * p["b"]


@pytest.mark.parametrize("name", MODELS)
def test_all_inference_agrees_with_the_dense_route(name, tmp_path):
    model, init, fixed = MODELS[name]
    results = []
    for is_sparse in (False, True):
        with plan.forced(sparse_hessian=is_sparse):
            fit = ml.fit(model, init, DATA, fixed=fixed, weights=1 + H % 3)
            assert (fit._solution.covariance.interior is not None) == is_sparse
            fits = [fit, ml.sandwich(fit, sampling=True), ml.sandwich(fit, np.arange(len(G)) % 7)]
            results.append(
                [fit.params, ml.profile_interval(fit, names="a[3]")]
                + [(each.stderr, each.cov, ml.delta(each, contrast)) for each in fits]
            )
            assert ml.verify(fit)
    assert_allclose(*map(flat, results), rtol=1e-5, atol=1e-7)
    for each in fits[:2]:
        each.save(tmp_path / "fit")
        assert_allclose(ml.load(tmp_path / "fit").cov, each.cov)
        assert_allclose(flat(ml.load(tmp_path / "fit").stderr), flat(each.stderr))


def test_robust_errors_by_differences_are_those_by_solves(monkeypatch):
    model, init, fixed = MODELS["two factors"]
    with plan.forced(sparse_hessian=False):
        dense = ml.fit(model, init, DATA, fixed=fixed)
    monkeypatch.setattr(precision, "SOLVED_NUMBERS", 0)
    with plan.forced(sparse_hessian=True):
        sparse = ml.fit(model, init, DATA, fixed=fixed)
        for clusters in (None, np.arange(len(G)) // 3):
            found, expected = (ml.sandwich(fit, clusters).stderr for fit in (sparse, dense))
            assert_allclose(flat(found), flat(expected), rtol=1e-5)


def rating(skill, first, second, won):
    return logit(skill[first] - skill[second], won)


def league(players, leagues=1):
    """Each player wins one game and loses one against each of the next two in a ring."""
    first = np.arange(players).repeat(4)
    length = players // leagues
    second = first // length * length + (first + np.tile([1, 1, 2, 2], players)) % length
    return first, second, np.tile([0, 1], 2 * players)


def test_ratings_have_the_errors_of_their_graph():
    first, second, _ = data = league(12_000)
    fit = ml.fit(ml.Model(rating), np.linspace(0, 1, 12_000), data, fixed="theta[0]")
    assert_allclose(fit.params, 0, atol=1e-6)
    games = scipy.sparse.csc_array((np.full(len(first), 0.25), (first, second)))
    hessian = scipy.sparse.csgraph.laplacian(games + games.T).tocsc()[1:, 1:]
    for player in (1, 5_000):
        variance = splu(hessian).solve(np.eye(1, 11_999, player - 1)[0])[player - 1]
        assert_allclose(fit.stderr[player], np.sqrt(variance))
    # At a probability of a half, each row's squared score is its curvature.
    assert_allclose(ml.sandwich(fit).stderr, fit.stderr, rtol=1e-4)
    assert_allclose(pickle.loads(pickle.dumps(fit)).stderr, fit.stderr)


def test_the_unbeaten_player_is_flagged():
    first, second, won = league(12_000)
    data = first, second, np.where(first == 7, 1, np.where(second == 7, 0, won))
    fit = quietly(ml.fit, ml.Model(rating), np.zeros(12_000), data, fixed="theta[0]")
    assert (fit.status, fit.flagged) == ("unbounded", ("theta[7]",))
    assert np.flatnonzero(np.isnan(fit.stderr)).tolist() == [7]


@pytest.mark.parametrize("leagues", [2, 300])
def test_leagues_that_never_meet_are_not_identified(leagues):
    fit = quietly(ml.fit, ml.Model(rating), np.zeros(3000), league(3000, leagues), fixed="theta[0]")
    assert (fit.status, fit.flagged) == ("not_identified", fit.names[3000 // leagues :])
    assert np.isfinite(ml.delta(fit, lambda skill: skill[-1] - skill[-2])[1])


def test_a_lasso_beside_15000_effects():
    g = np.arange(15_000).repeat(3)
    x = RNG.normal(size=(len(g), 6))
    y = RNG.normal(size=15_000)[g] + x[:, 0] - x[:, 1] + RNG.normal(size=len(g))
    model = ml.Model(
        lambda p, g, x, y: (y - p["a"][g] - x @ p["b"]) ** 2 / 2,
        lambda p: -1000 * jnp.abs(p["b"]).sum(),
    )
    fit = ml.fit(model, {"a": np.zeros(15_000), "b": np.zeros(6)}, (g, x, y))
    within = np.column_stack([x[:, :2], y]).reshape(-1, 3, 3)
    *active, response = (within - within.mean(axis=1, keepdims=True)).reshape(-1, 3).T
    inverse = np.linalg.inv(np.inner(active, active))
    expected = inverse @ (active @ response - np.array([1000, -1000]))
    assert_allclose(fit.params["b"], [*expected, 0, 0, 0, 0])
    assert_allclose(fit.stderr["b"][:2], np.sqrt(inverse.diagonal()))


@pytest.mark.parametrize("latent", [False, True])
def test_predictions_from_many_effects_have_the_errors_of_delta(latent):
    g = np.arange(600).repeat(3)
    h = (g // 2 + np.tile([0, 1, 2], 600)) % 300
    x = RNG.normal(size=len(g))
    y = RNG.normal(size=600)[g] + x + RNG.normal(size=len(g))

    def mean(p, g, h, x):
        return p["a"][g] + p["c"][h] + p["b"] * x

    def density(p):
        return -(p["a"] @ p["a"] + p["c"] @ p["c"]) / 2

    extras = {"latent": ml.Latent(["a", "c"], density)} if latent else {"log_prior": density}
    model = ml.Model(lambda p, g, h, x, y: (y - mean(p, g, h, x)) ** 2 / 2, **extras)
    fit = ml.fit(model, {"a": np.zeros(600), "b": 0.0, "c": np.zeros(300)}, (g, h, x, y))
    new = g[::4], RNG.integers(300, size=450), x[::4]  # mostly pairs that were never seen
    gradients = np.column_stack([np.eye(600)[new[0]], new[2], np.eye(300)[new[1]]])
    design = np.column_stack([np.eye(600)[g], x, np.eye(300)[h]])
    covariance = np.linalg.inv(design.T @ design + np.diag(np.arange(901) != 600))
    expected = np.sqrt(np.vecdot(gradients @ covariance, gradients))
    assert_allclose(ml.predict(fit, mean, new).stderr, expected, rtol=1e-6)
