"""Latent variables give the answers of R, of closed forms and of numerical integration."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats
from latent_cases import (
    CASES,
    SCALES,
    assert_same,
    by_hand,
    grouped,
    load,
    mixed,
    mixed_nll,
    normal,
    start,
)
from reference import needed

import mleap_jax as ml

MIXED = mixed()


@needed
@pytest.mark.parametrize("name", CASES)
def test_latent_models_match_r(name):
    known, arguments = load(name)
    fit = ml.fit(*arguments)
    assert fit.status == ("boundary" if name.startswith("boundary") else "converged")
    assert fit.loglik == pytest.approx(known["loglik"], abs=1e-6)
    for key, stderr in known["stderr"].items():
        np.testing.assert_allclose(fit.stderr[key], stderr, rtol=1e-3)
    for key, value in known["params"].items():
        scale = np.nan_to_num(fit.stderr[key], nan=0.1)  # a scale at zero has no error
        np.testing.assert_allclose((fit.params[key] - value) / scale, 0, atol=1e-3)


def linear_nll(p, x, z, a, b, y):
    mean = x @ p["beta"] + z @ p["slopes"][a] + p["level"][b]
    return -stats.norm.logpdf(y, mean, p["sigma"])


def linear_density(p):
    slopes = stats.multivariate_normal.logpdf(p["slopes"], jnp.zeros(2), p["cov"]).sum()
    steps = p["level"][1:] - p["phi"] * p["level"][:-1]
    return slopes + stats.norm.logpdf(jnp.append(p["level"][0], steps), 0, p["tau"]).sum()


LINEAR = {
    reml: ml.Model(
        linear_nll,
        latent=ml.Latent(["slopes", "level", *["beta"] * reml], linear_density),
        constraints=SCALES | {"cov": ml.positive_definite},
    )
    for reml in (False, True)
}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.booleans(), st.integers(-3, 3))
def test_a_linear_gaussian_model_equals_its_closed_form_marginal(seed, reml, decades):
    """Correlated slopes crossed with an autoregression, at random parameters and codes."""
    rng, unit = np.random.default_rng(seed), 10.0**decades
    X, z = rng.normal(size=(2, 40, 2))
    a, b, y = rng.integers(6, size=40), rng.integers(9, size=40), unit * rng.normal(size=40)
    root, (sigma, tau) = unit * rng.normal(size=(2, 3)), unit * rng.lognormal(size=2)
    held = {"cov": root @ root.T, "sigma": sigma, "tau": tau, "phi": rng.uniform(-1, 1)}
    init = held | {"beta": np.zeros(2), "slopes": np.zeros((6, 2)), "level": np.zeros(9)}
    fit = ml.fit(LINEAR[reml], init, (X, z, a, b, y), fixed=list(held))

    Z = np.hstack([(np.eye(6)[a][:, :, None] * z[:, None]).reshape(40, -1), np.eye(9)[b]])
    walk = tau * np.linalg.inv(np.eye(9) - held["phi"] * np.eye(9, k=-1))
    G = scipy.linalg.block_diag(np.kron(np.eye(6), held["cov"]), walk @ walk.T)
    V = Z @ G @ Z.T + sigma**2 * np.eye(40)
    information = X.T @ np.linalg.solve(V, X)
    beta = np.linalg.solve(information, X.T @ np.linalg.solve(V, y))
    loglik = scipy.stats.multivariate_normal.logpdf(y, X @ beta, V)
    loglik -= reml * np.linalg.slogdet(information / (2 * np.pi))[1] / 2
    modes = G @ Z.T @ np.linalg.solve(V, y - X @ beta)
    both = np.hstack([X, Z])  # Henderson's equations give the errors of both
    henderson = both.T @ both / sigma**2 + scipy.linalg.block_diag(0, 0, np.linalg.inv(G))
    errors = np.sqrt(np.diag(np.linalg.inv(henderson)))

    def flat(tree):
        return np.concatenate([tree[name].ravel() for name in ("beta", "slopes", "level")])

    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(loglik, abs=1e-8)
    np.testing.assert_allclose((flat(fit.params) - np.append(beta, modes)) / errors, 0, atol=1e-6)
    np.testing.assert_allclose(flat(fit.stderr), errors, rtol=1e-6)


@pytest.mark.parametrize(
    "solver",
    [
        None,
        ml.Newton(),
        ml.LBFGS(),
        ml.GD(),
        ml.GD(optax.adam(0.05), steps=600),
        pytest.param(ml.GD(optax.lbfgs(), steps=15), marks=pytest.mark.slow),
    ],
    ids=["default", "newton", "lbfgs", "gd", "adam", "line search"],
)
def test_every_solver_finds_the_marginal_optimum(solver):
    assert_same(ml.fit(MIXED, start(), grouped(), solver=solver), by_hand(*grouped()))


def test_reml_gives_the_anova_estimates():
    _, g, y = grouped()
    means = y.reshape(12, 5).mean(axis=1)
    within = ((y - means[g]) ** 2).sum() / (60 - 12)
    fit = ml.fit(mixed(["beta", "u"]), start(12, 1), (np.ones((60, 1)), g, y))
    assert fit.params["sigma"] ** 2 == pytest.approx(within)
    assert fit.params["tau"] ** 2 == pytest.approx(means.var(ddof=1) - within / 5)
    assert fit.stderr["beta"] == pytest.approx(scipy.stats.sem(means))


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(unit):
    X, g, y = grouped()
    fit, known = ml.fit(MIXED, start(), (X, g, unit * y)), ml.fit(MIXED, start(), (X, g, y))
    for name in known.params:
        np.testing.assert_allclose(fit.params[name] / unit, known.params[name], atol=1e-6)
        np.testing.assert_allclose(fit.stderr[name] / unit, known.stderr[name], rtol=1e-5)


def test_a_quadratic_in_calendar_years():
    X, g, y = grouped()
    t = 10 * X[:, 1]
    raw, centred = (np.vander(t + origin, 3) for origin in (2000, 0))
    fit, known = ml.fit(MIXED, start(12, 3), (raw, g, y)), by_hand(centred, g, y)
    assert fit.loglik == pytest.approx(known.loglik, abs=1e-7)
    assert fit.stderr["beta"][0] == pytest.approx(known.stderr["beta"][0], rel=1e-3)


def test_a_prior_and_fixed_values_act_on_the_marginal():
    def log_prior(p):
        return stats.gamma.logpdf(p["tau"], 3) + stats.laplace.logpdf(p["beta"][1], 0, 0.2)

    fit = ml.fit(mixed(log_prior=log_prior), start(), grouped(), fixed="sigma")
    assert_same(fit, by_hand(*grouped(), log_prior, fixed="sigma"))


def test_effects_may_be_scaled_in_the_likelihood_instead():
    def nll(p, *row):
        return mixed_nll(p | {"u": p["tau"] * p["u"]}, *row)

    model = mixed(nll=nll, log_density=lambda p: stats.norm.logpdf(p["u"]).sum())
    assert_same(ml.fit(model, start(), grouped()), by_hand(*grouped()))


def test_a_joint_likelihood():
    assert_same(ml.fit(mixed(joint=True), start(), grouped()), by_hand(*grouped()))


def test_weights_repeat_rows_within_their_group():
    data, weights = grouped(), np.arange(60) % 3
    repeated = tuple(np.repeat(column, weights, axis=0) for column in data)
    assert_same(ml.fit(MIXED, start(), data, weights=weights), ml.fit(MIXED, start(), repeated))


def test_data_as_users_hold_them():
    X, g, y = grouped()
    X, order = X.astype(np.float32), np.random.default_rng(0).permutation(60)
    held = pd.DataFrame(X[order]), g[order].astype(np.uint8), y[order].tolist()
    assert_same(ml.fit(MIXED, start(), held), ml.fit(MIXED, start(), (X.astype(float), g, y)))


def test_a_group_with_no_rows_keeps_its_prior():
    fit = ml.fit(MIXED, start(13), grouped())
    assert_same(fit, by_hand(*grouped()))
    assert fit.params["u"][12] == 0
    assert fit.stderr["u"][12] == pytest.approx(fit.params["tau"])


def test_only_the_estimated_parameters_count():
    fit, known = ml.fit(MIXED, start(), grouped()), by_hand(*grouped())
    assert fit.aic == pytest.approx(known.aic)
    assert fit.bic == pytest.approx(4 * np.log(60) - 2 * known.loglik)
    joint = mixed_nll(fit.params, *grouped()).sum() - normal("u")(fit.params)
    np.testing.assert_allclose(MIXED.loss(fit.params, grouped()), joint, rtol=1e-5)


def test_the_summary_leads_with_the_estimates():
    def nll(p, *row):
        return mixed_nll(p | {"u": p["a"]}, *row)

    init = {"a": np.zeros(100), "beta": np.zeros(2), "sigma": 1, "tau": 1}
    summary = ml.fit(mixed("a", normal("a"), nll), init, grouped(groups=100)).summary()
    assert summary.to_dict()["name"][:5] == ["beta[0]", "beta[1]", "sigma", "tau", "a[0]"]
    assert str(summary).index("tau") < str(summary).index("a[0] ", str(summary).index("beta[1]"))
    assert "Laplace's approximation: a," in str(summary)


def standard(p):
    return stats.norm.logpdf(p["u"], 0, p["tau"]).sum()


def test_a_fit_pickles():
    fit = ml.fit(mixed(log_density=standard), start(), grouped())
    restored = pickle.loads(pickle.dumps(fit))
    assert_same(restored, fit)
    assert_same(ml.sandwich(restored), ml.sandwich(fit))


@pytest.mark.parametrize("width", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_quadrature_reaches_the_integral(width):
    """A logit with correlated slopes, beside a fixed grid that is fine enough for it."""
    rng = np.random.default_rng(width)
    g, X = np.repeat(np.arange(20), 6), rng.normal(1, 1, size=(120, width))
    y = rng.random(120) < scipy.special.expit(
        (X * (0.5 + 1.5 * rng.normal(size=(20, 1))[g])).sum(1)
    )
    shape = 0.3 + 0.7 * np.eye(width)

    def nll(p, x, g, y):
        eta = x @ (p["beta"] + p["u"][g])
        return jnp.logaddexp(0, eta) - y * eta

    def log_density(p):
        cov = p["tau"] ** 2 * shape
        return stats.multivariate_normal.logpdf(p["u"], jnp.zeros(width), cov).sum()

    axis = np.linspace(-6, 6, [241, 81, 41][width - 1])
    z = np.stack(np.meshgrid(*[axis] * width), -1).reshape(-1, width)
    weights = np.prod(scipy.stats.norm.pdf(z) * (axis[1] - axis[0]), axis=1)

    def exact(beta, tau):
        eta = (beta + tau * z @ np.linalg.cholesky(shape).T) @ X.T
        logs = (y * eta - np.logaddexp(0, eta)).reshape(-1, 20, 6).sum(axis=2)
        return np.log(weights @ np.exp(logs)).sum()

    init = {"beta": 0.0, "tau": 1.0, "u": np.zeros((20, width))}
    fit, laplace = (
        ml.fit(
            mixed("u", log_density, nll, nodes=n, constraints={"tau": ml.positive}), init, (X, g, y)
        )
        for n in (25, 1)
    )
    beta, tau = fit.params["beta"], fit.params["tau"]
    assert fit.loglik == pytest.approx(exact(beta, tau), abs=1e-3)
    assert abs(laplace.loglik - fit.loglik) > 0.05
    slope = (exact(beta, tau + 1e-4) - exact(beta, tau - 1e-4)) / 2e-4
    assert abs(slope * fit.stderr["tau"]) < 3e-3


def test_quadrature_is_exact_for_a_gaussian():
    assert_same(ml.fit(mixed(nodes=4), start(), grouped()), by_hand(*grouped()))
