"""The structure that is found in a jaxpr gives the dense answer, at a cost to match."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from latent_cases import assert_same

import mleap_jax as ml
from mleap_jax.fitting.solving import problem_behind
from mleap_jax.latent.sites import Sites
from mleap_jax.linalg import ordering
from mleap_jax.linalg.pattern import Pattern
from mleap_jax.structure.links import Links

SIZE, ROWS = 120, 500


def independent(p):
    return stats.norm.logpdf(p["u"], 0, p["tau"]).sum()


def correlated(p):
    cov = p["tau"] ** 2 * (0.4 + 0.6 * jnp.eye(3))
    return stats.multivariate_normal.logpdf(p["u"].reshape(-1, 3), jnp.zeros(3), cov).sum()


def walk(order):
    return lambda p: stats.norm.logpdf(jnp.diff(p["u"], order), 0, p["tau"]).sum()


def scanned(p):
    """An AR(2), as a loop."""

    def turn(past, u):
        return (u, past[0]), stats.norm.logpdf(u, 0.6 * past[0] - 0.2 * past[1], p["tau"])

    return jax.lax.scan(turn, (0.0, 0.0), p["u"])[1].sum()


def accumulated(p):
    """A nonlinear state, backwards, with the total carried along."""

    def turn(carry, u):
        last, total = carry
        return (u, total + stats.norm.logpdf(u, 0.5 * jnp.tanh(last), p["tau"])), None

    return jax.lax.scan(turn, (0.0, 0.0), p["u"], reverse=True)[0][1]


def lattice(p):
    field = p["u"].reshape(-1, 10)
    differences = sum((jnp.diff(field, axis=axis) ** 2).sum() for axis in (0, 1))
    return independent(p) - differences / p["tau"] ** 2


def remembering(p):
    def turn(mean, u):
        return 0.5 * mean + 0.3 * u, stats.norm.logpdf(u, mean, p["tau"])

    return jax.lax.scan(turn, 0.0, p["u"])[1].sum()


def picked(u, a, b, x):
    return u[a]


def crossed(u, a, b, x):
    return u[a % (len(u) - 20)] + u[len(u) - 20 + b % 20]


# name: the predictor, the density, and the most links for each entry; None if it is dense
STRUCTURES = {
    "intercepts": (picked, independent, 0),
    "slopes": (lambda u, a, b, x: x[:3] @ u.reshape(-1, 3)[a // 3], correlated, 1),
    "nested": (lambda u, a, b, x: u[a | 3] + u[a & ~3 | b % 3], independent, 1),
    "crossed": (crossed, independent, 8),
    "a reference level": (lambda u, a, b, x: jnp.append(0, u)[a], independent, 0),
    "a product of effects": (lambda u, a, b, x: u[a | 1] * jnp.exp(u[a & ~1] / 4), independent, 1),
    "random walk": (picked, walk(1), 1),
    "second differences": (picked, walk(2), 2),
    "scanned": (picked, scanned, 2),
    "accumulated": (picked, accumulated, 1),
    "lattice": (picked, lattice, 2),
    "long memory": (picked, remembering, None),
    "summed steps": (lambda u, a, b, x: jnp.cumsum(u)[a] / 5, independent, None),
    "basis": (lambda u, a, b, x: jnp.cos(x[0] * jnp.arange(len(u))) @ u / 8, independent, None),
}


def problem(name, size=SIZE, rows=ROWS):
    """Poisson counts, so that the Hessian in u changes with everything."""
    predictor, log_density, _ = STRUCTURES[name]
    rng = np.random.default_rng(0)
    truth = np.sin(np.arange(size) / 5) / 2 + rng.normal(size=size) / 2
    row = *rng.integers(size, size=(2, rows)), rng.normal(size=(rows, 3))
    y = rng.poisson(np.exp(1 + jax.vmap(predictor, (None, 0, 0, 0))(jnp.asarray(truth), *row) / 2))

    def nll(p, a, b, x, y):
        eta = 1 + p["beta"] * x[1] + predictor(p["u"], a, b, x)
        return jnp.exp(eta) - y * eta

    model = ml.Model(
        nll, latent=ml.Latent("u", log_density, nodes=1), constraints={"tau": ml.positive}
    )
    return model, {"beta": 0.0, "tau": 1.0, "u": np.zeros(size)}, (*row, y)


def integrand_of(fit):
    with jax.enable_x64():
        return problem_behind(fit).objective.integral.integrand


QUICK = "intercepts", "slopes", "nested", "crossed", "random walk", "basis"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in STRUCTURES],
)
def test_each_structure_gives_the_dense_answer(name, monkeypatch):
    monkeypatch.setattr(ordering, "BLAS_COST", 1.0)  # as if large, so that it stays sparse
    fit, links = ml.fit(*problem(name)), STRUCTURES[name][2]
    assert links is None or len(integrand_of(fit).pattern.keys) <= links * SIZE

    everything = np.flatnonzero(np.tri(SIZE, k=-1))
    monkeypatch.setattr(Links, "pattern", lambda _: Pattern(SIZE, [everything]))
    monkeypatch.setattr(ordering, "_cost_in_fronts", lambda *_: 0)
    monkeypatch.setattr(Sites, "of", lambda *_: None)
    assert_same(fit, ml.fit(*problem(name)))


def test_the_loss_is_laplaces_formula():
    model, _, data = arguments = problem("a product of effects", 30, 200)
    fit = ml.fit(*arguments)
    with jax.enable_x64():

        def joint(u):
            return model.loss(fit.params | {"u": u}, data)

        value, slope = jax.value_and_grad(joint)(fit.params["u"])
        hessian = np.asarray(jax.hessian(joint)(fit.params["u"]))
        np.testing.assert_allclose(slope, 0, atol=1e-8)
        assert fit.loss == pytest.approx(value + np.linalg.slogdet(hessian / 2 / np.pi)[1] / 2)
    assert ml.verify(fit).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested", "crossed", "second differences", "lattice"])
def test_sparse_structures_stay_sparse_when_large(name):
    fit = ml.fit(*problem(name, 10_000, 40_000))
    assert fit.status == "converged"
    assert abs(fit.params["beta"]) < 4 * fit.stderr["beta"]
    elimination = integrand_of(fit).ordering
    assert max((front.width for front in elimination.fronts), default=0) < 1000
    assert elimination.length < 40 * 10_000


@pytest.mark.slow
def test_ridge_by_evidence_with_over_a_thousand_coefficients():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 1200))
    y = X @ rng.normal(size=1200) / 40 + rng.normal(size=1500)
    model = ml.Model(
        lambda p, x, y: -stats.norm.logpdf(y, x @ p["u"], p["sigma"]),
        latent=ml.Latent("u", independent),
        constraints={"sigma": ml.positive, "tau": ml.positive},
    )
    fit = ml.fit(model, {"sigma": 1, "tau": 1, "u": np.zeros(1200)}, (X, y))
    spectrum, axes = np.linalg.eigh(X @ X.T)
    rotated = ml.Model(
        lambda p, s, y: -stats.norm.logpdf(y, 0, jnp.sqrt(p["sigma"] ** 2 + s * p["tau"] ** 2)),
        constraints=model.constraints,
    )
    assert_same(fit, ml.fit(rotated, {"sigma": 1, "tau": 1}, (spectrum.clip(0), y @ axes)))


@pytest.mark.parametrize(
    ("predictor", "log_density"),
    [
        (lambda u, a, b, x: u[a // 2] + u[25_000 + b // 2], independent),
        (lambda u, a, b, x: jnp.cumsum(u)[a], independent),
        (picked, lambda p: independent(p) - p["u"].sum() ** 2),
        (picked, remembering),
    ],
    ids=["two large factors", "summed steps", "a sum to zero", "long memory"],
)
def test_a_structure_that_is_too_large_is_refused(predictor, log_density):
    rng = np.random.default_rng(0)
    model = ml.Model(
        lambda p, a, b, y: (y - predictor(p["u"], a, b, None)) ** 2,
        latent=ml.Latent("u", log_density),
    )
    data = *rng.integers(50_000, size=(2, 500_000)), rng.normal(size=500_000)
    with pytest.raises(ValueError, match=r"too entangled.*limit is.*u\[code\]"):
        ml.fit(model, {"tau": 1.0, "u": np.zeros(50_000)}, data)
