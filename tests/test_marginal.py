"""`predict(marginal=True)`, beside averages worked out by hand and passed to `ml.delta`."""

from functools import cache

import hard_integrals as hard
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from latent_cases import SCALES, grouped, mixed, start
from reference import needed
from test_fields import CENTRED, START, L, counts_on, intrinsic, mapped

import mleap_jax as ml

Z, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def assert_as(fit, fn, rows, by_hand, tolerance=1e-5):
    found = ml.predict(fit, fn, rows, marginal=True)
    value, stderr = ml.delta(fit, lambda p: jax.vmap(lambda *row: by_hand(p, *row))(*rows))
    np.testing.assert_allclose(found.value, value, rtol=tolerance)
    np.testing.assert_allclose(found.stderr, stderr, rtol=10 * tolerance)


def chance(p, x, g):
    return jax.nn.sigmoid(x @ p["beta"] + p["u"][g])


def mean_chance(p, x, g):
    return jax.nn.sigmoid(x @ p["beta"] + p["tau"] * Z) @ WEIGHTS


@cache
def fitted(on="u", tau=1.0):
    return ml.fit(mixed(on), start(), grouped(tau=tau))


ROWS = np.array([[1, -1.0], [1, 0], [1, 2], [1, 0.5], [1, 1]]), np.array([0, 11, 12, 999, -1])


@needed
def test_the_mean_probability_of_bacteria():
    known, d = hard.reference("integrals/binary_bacteria")
    X = np.c_[np.ones(len(d)), d[["drug", "drugp", "late"]]]
    fit = ml.fit(*hard.intercepts(hard.logit, X, d["id"], d["y"], nodes=25))
    found = ml.predict(fit, chance, ([[1, 0, 0, 1]], [50]), marginal=True)
    assert found.value[0] == pytest.approx(known["marginal_mean"], abs=2e-5)


@pytest.mark.parametrize("on", ["u", ("u", "beta")])
def test_any_code_gets_the_average_and_flat_leaves_stay(on):
    assert_as(fitted(on), chance, ROWS, mean_chance)
    assert_as(fitted(on), lambda p, x, g: x @ p["beta"], ROWS, lambda p, x, g: x @ p["beta"])


def test_a_robust_covariance_is_used():
    assert_as(ml.sandwich(fitted()), chance, ROWS, mean_chance)


def test_a_variance_at_zero_leaves_the_plain_prediction():
    fit = fitted(tau=0.0)
    assert fit.status == "boundary"
    assert_as(fit, chance, ROWS, lambda p, x, g: jax.nn.sigmoid(x @ p["beta"]))


def test_two_new_groups_are_independent_and_one_is_itself():
    codes = np.array([[11, 40], [40, 41], [40, 40], [0, 12], [3, 4], [4, 5]]).T

    def gap(p, a, b):
        return jnp.exp(p["u"][a] - jnp.take(p["u"], b))

    assert_as(fitted(), gap, tuple(codes), lambda p, a, b: jnp.exp(p["tau"] ** 2 * (a != b)))


def test_an_unseen_code_is_told_where_to_go():
    with pytest.raises(ValueError, match=r"out of range.*pass `marginal=True`"):
        ml.predict(fitted(), chance, (ROWS[0], abs(ROWS[1])))
    with pytest.raises(ValueError, match="only exchangeable effects"):
        ml.predict(fitted(), lambda p, x, g: p["u"][g] + x[g], ROWS, marginal=True)


def test_correlated_slopes_on_raw_days():
    X, g, y = grouped(groups=30, rows=8)
    y = y + X[:, 1] * np.random.default_rng(1).normal(size=30)[g]

    def nll(p, x, g, y):
        return -stats.norm.logpdf(y, x @ (p["beta"] + p["u"][g]), p["sigma"])

    def log_density(p):
        return stats.multivariate_normal.logpdf(p["u"], jnp.zeros(2), p["cov"]).sum()

    def mean(p, x, g):
        return jnp.exp(x @ p["beta"] + p["u"][g, 0] + p["u"][g, 1] * x[1])

    constraints = {"cov": ml.positive_definite, "sigma": ml.positive}
    model = ml.Model(nll, latent=ml.Latent("u", log_density), constraints=constraints)
    init = {"beta": np.zeros(2), "cov": np.eye(2), "sigma": 1, "u": np.zeros((30, 2))}
    for shift, tolerance in (([0, 0], 1e-5), ([0, 19_500], 1e-3)):
        fit = ml.fit(model, init, (X + shift, g, y))
        rows = ROWS[0] + shift, ROWS[1]
        lognormal = lambda p, x, g: jnp.exp(x @ p["beta"] + x @ p["cov"] @ x / 2)  # noqa: E731
        assert_as(fit, mean, rows, lognormal, tolerance)


def test_a_gamma_frailty_gives_the_population_survival():
    fit = ml.fit(*hard.weibull_frailty(*hard.litters(150, 2.0)))

    def hazard(p, time):
        return jnp.exp(p["beta"][0]) * (time / 100) ** p["shape"]

    assert_as(
        fit,
        lambda p, time, litter: jnp.exp(-hazard(p, time) * jnp.exp(p["u"][litter])),
        (np.array([50, 100, 300.0]), np.array([0, 7, 150])),
        lambda p, time, litter: (1 + p["spread"] * hazard(p, time)) ** (-1 / p["spread"]),
    )


def test_neighbours_in_a_series_keep_their_correlation():
    fit = ml.fit(*hard.series(hard.poisson, 150, 2, 0.8, 0.4, nodes=1))

    def by_hand(p, t):
        return jnp.exp(p["tau"] ** 2 / (1 - p["phi"] ** 2) * (1 + p["phi"] ** 2))

    def fn(p, t):
        return jnp.exp(p["u"][t] + p["u"][t + 2])

    assert_as(fit, fn, (np.arange(40),), by_hand)
    with pytest.raises(ValueError, match="only exchangeable effects"):
        ml.predict(fit, lambda p, t: p["u"][t], np.array([150]), marginal=True)


def test_a_centred_field_has_the_variances_of_its_pseudo_inverse():
    model = counts_on(intrinsic, constraints={"tau": ml.positive}, subject_to=CENTRED)
    variances = jnp.asarray(np.linalg.pinv(L.toarray()).diagonal())
    assert_as(
        ml.fit(model, START, mapped()),
        lambda p, cell: jnp.exp(p["beta"][0] + p["u"][cell]),
        (np.arange(36),),
        lambda p, cell: jnp.exp(p["beta"][0] + p["tau"] ** 2 * variances[cell] / 2),
    )


def test_a_smooth_stays_while_groups_around_a_flat_mean_are_averaged():
    X, g, y = grouped(groups=20)
    x = X[:, 1]
    spline = ml.spline(x, 6)

    def eta(p, x, g):
        return spline(p["s"], x) + p["u"][g]

    def log_density(p):
        groups = stats.norm.logpdf(p["u"], p["mean"], p["tau"][0]).sum()
        return groups + spline.log_density(p["s"], p["tau"][1])

    model = ml.Model(
        lambda p, x, g, y: -stats.norm.logpdf(y, eta(p, x, g), p["sigma"]),
        latent=ml.Latent(["mean", "s", "u"], log_density),
        constraints=SCALES,
    )
    init = {"mean": 0, "s": np.zeros(5), "sigma": 1, "tau": np.ones(2), "u": np.zeros(20)}
    assert_as(
        ml.fit(model, init, (x, g, y + np.sin(2 * x))),
        lambda *given: jnp.exp(eta(*given)),
        (ROWS[0][:, 1], ROWS[1]),
        lambda p, x, g: jnp.exp(spline(p["s"], x) + p["mean"] + p["tau"][0] ** 2 / 2),
    )


def test_a_row_may_read_every_effect():
    assert_as(
        fitted(),
        lambda p, x: jax.nn.sigmoid(x @ p["beta"] + p["u"].sum() / np.sqrt(12)),
        ROWS[:1],
        lambda p, x: mean_chance(p, x, 0),
        1e-3,
    )


def test_what_has_no_average_is_refused():
    with pytest.raises(ValueError, match="does not settle"):
        ml.predict(fitted(), lambda p, x, g: chance(p, x, g) > 0.7, ROWS, marginal=True)
    plain = ml.fit(ml.Model(lambda p, y: (y - p) ** 2), 0.0, np.arange(3.0))
    with pytest.raises(ValueError, match="there are none"):
        ml.predict(plain, lambda p, y: p, np.zeros(1), marginal=True)

    def chain(p):
        return stats.t.logpdf(jnp.diff(p["u"], prepend=0), 8, 0, p["tau"]).sum()

    fit = ml.fit(mixed(log_density=chain, nodes=1), start(), grouped())
    with pytest.raises(ValueError, match="not Normal and links more than 3"):
        ml.predict(fit, chance, (ROWS[0], np.arange(5)), marginal=True)
