"""Inference with latent variables equals that on a marginal likelihood written by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from latent_cases import assert_same, by_hand, grouped, mixed, start

import mleap_jax as ml

MIXED, REML = mixed(), mixed(["beta", "u"])
X, G, Y = DATA = grouped()
ESTIMATED = "beta", "sigma", "tau"


@pytest.fixture(scope="module")
def fit():
    return ml.fit(MIXED, start(), DATA)


@pytest.fixture(scope="module")
def known():
    return by_hand(*DATA)


def mode(p, group):
    residuals = (Y - X @ p["beta"])[group == G]
    return residuals.sum() / (5 + (p["sigma"] / p["tau"]) ** 2)


def test_prediction_errors_add_the_uncertainty_of_the_estimates(fit, known):
    given_theta = 1 / (5 / known.params["sigma"] ** 2 + 1 / known.params["tau"] ** 2)
    value, through_theta = ml.delta(known, lambda p: mode(p, 3))
    assert fit.params["u"][3] == pytest.approx(value)
    assert fit.stderr["u"][3] == pytest.approx(np.sqrt(given_theta + through_theta**2))
    assert fit.cov[7, 7] == pytest.approx(fit.stderr["u"][3] ** 2)

    _, through_theta = ml.delta(known, lambda p: p["beta"][0] + mode(p, 3))
    _, error = ml.delta(fit, lambda p: p["beta"][0] + p["u"][3])
    assert error == pytest.approx(np.sqrt(given_theta + through_theta**2))


def test_profiles(fit, known):
    for ours, theirs in zip(ml.profile_interval(fit), ml.profile_interval(known)):
        for name in ESTIMATED:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)
        assert np.isnan(ours["u"]).all()
    with pytest.raises(ValueError, match=r"u\[0\] is integrated out"):
        ml.profile_interval(fit, names="u[0]")


def test_a_profile_may_end_at_a_variance_of_zero():
    data = grouped(tau=0.4)
    ours, theirs = (
        [end["tau"] for end in ml.profile_interval(each, names="tau")]
        for each in (ml.fit(MIXED, start(), data), by_hand(*data))
    )
    assert theirs[0] == 0
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("clusters", [None, np.arange(12) // 2])
def test_the_sandwich_is_over_groups(known, clusters, nodes):
    fit = ml.fit(mixed(nodes=nodes), start(), DATA)
    ours = ml.sandwich(fit, None if clusters is None else clusters[G])
    assert_same(ours, ml.sandwich(known, clusters))


@pytest.mark.parametrize("clusters", [None, np.arange(12) // 2])
def test_the_bootstrap_resamples_groups(fit, known, clusters):
    ours = ml.bootstrap(fit, 6, clusters=None if clusters is None else clusters[G])
    theirs = ml.bootstrap(known, 6, clusters=clusters)
    for name in ESTIMATED:
        np.testing.assert_allclose(ours.params[name], theirs.params[name], atol=1e-5)
    assert np.isnan(ours.params["u"]).all()


@pytest.mark.parametrize("resample", [ml.sandwich, ml.bootstrap])
def test_resampling_needs_independent_groups(fit, resample):
    with pytest.raises(ValueError, match="needs independent groups"):
        resample(ml.fit(REML, start(), DATA))
    with pytest.raises(ValueError, match="whole groups"):
        resample(fit, clusters=np.arange(60) % 6)


def test_a_likelihood_ratio(fit, known):
    test = ml.lr_test(ml.fit(MIXED, start(), DATA, fixed="beta[1]"), fit)
    np.testing.assert_allclose(test, ml.lr_test(by_hand(*DATA, fixed="beta[1]"), known), rtol=1e-6)


def test_leaving_an_effect_out_is_a_test_on_the_boundary(fit):
    pooled = ml.Model(
        lambda p, x, g, y: -stats.norm.logpdf(y, x @ p["beta"], p["sigma"]),
        constraints={"sigma": ml.positive},
    )
    restricted = ml.fit(pooled, {"beta": np.zeros(2), "sigma": 1}, DATA)
    with pytest.warns(Warning, match="variance of u lies on the boundary"):
        assert ml.lr_test(restricted, fit).df == 1


def test_reml_cannot_test_coefficients():
    with pytest.raises(ValueError, match="REML"):
        ml.lr_test(ml.fit(REML, start(), DATA), ml.fit(MIXED, start(), DATA))


def test_the_evidence():
    def log_prior(p):
        scales = jnp.array([p["sigma"], p["tau"]])
        return stats.norm.logpdf(p["beta"]).sum() + stats.gamma.logpdf(scales, 2).sum()

    ours = ml.log_evidence(ml.fit(mixed(log_prior=log_prior), start(), DATA))
    assert ours == pytest.approx(ml.log_evidence(by_hand(*DATA, log_prior)), abs=1e-5)


def test_many_fits():
    sets = [grouped(seed) for seed in range(3)]
    fits = ml.fit_many(MIXED, start(), tuple(map(np.stack, zip(*sets))))
    known = [by_hand(*data) for data in sets]
    np.testing.assert_allclose(fits.loglik, [each.loglik for each in known])
    np.testing.assert_allclose(
        fits.stderr["tau"], [each.stderr["tau"] for each in known], rtol=1e-5
    )


def test_verify_checks_the_marginal_gradient(fit):
    report = ml.verify(fit)
    assert report.ok
    assert any("gradient" in check for check in report.checks)


def test_several_starts(known):
    assert_same(ml.fit(MIXED, start(), DATA, starts=3), known)


def test_a_path_cannot_be_cross_validated():
    model = mixed(log_prior=ml.priors.normal(1, on="beta"))
    with pytest.raises(ValueError, match="latent variables tie them"):
        ml.fit_path(model, start(), DATA, [1, 2], folds=3)


def test_the_plot_of_estimates_leaves_the_modes_out(fit):
    labels = [label.get_text() for label in ml.plot.estimates(fit).get_yticklabels()]
    assert sorted(labels) == ["beta[0]", "beta[1]", "sigma", "tau"]


@pytest.mark.parametrize("order", [1, 2])
def test_a_random_walk_is_flat_in_as_many_directions_as_its_order(order):
    def density(p):
        return stats.norm.logpdf(jnp.diff(p["u"], order), 0, p["tau"]).sum()

    model = ml.Model(
        lambda p, t, y: (y - p["u"][t]) ** 2 / 2,
        latent=ml.Latent("u", density),
        constraints={"tau": ml.positive},
    )
    t = np.arange(30)
    fit = ml.fit(model, {"u": np.zeros(30), "tau": 1.0}, (t, 5 * np.sin(t / 2)))
    assert fit._observations()[1].flat[:1] == [order]
