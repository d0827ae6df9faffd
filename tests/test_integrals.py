"""The default integral checks itself. Each expected value is that of an exact integral."""

import pickle

import hard_integrals as hard
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.special import logsumexp
from latent_cases import assert_same, grouped, mixed, start, with_nodes
from reference import needed

import mleap_jax as ml


@needed
def test_the_rats_have_their_frailty():
    known, d = hard.reference("integrals/weibull_frailty_rats")
    fit = ml.fit(*hard.weibull_frailty(*d.to_numpy().T[:3], d["litter"]))
    assert fit.status == "converged"
    in_hundreds_of_days = fit.loglik + d["event"].sum() * np.log(100)
    assert in_hundreds_of_days == pytest.approx(known["loglik"], abs=5e-3)
    for name, stderr in known["stderr"].items():
        np.testing.assert_allclose(
            (fit.params[name] - known["params"][name]) / stderr, 0, atol=0.05
        )
        np.testing.assert_allclose(fit.stderr[name], stderr, rtol=0.06)
    assert "adaptive quadrature" in str(fit.summary())


@needed
def test_a_cox_frailty_is_corrected():
    known, d = hard.reference("integrals/cox_frailty_rats")
    fit = ml.fit(*hard.cox_frailty(*(d[name] for name in d)))
    assert fit.status == "converged"
    for name, value in known["params"].items():
        assert abs(fit.params[name] - value) < 0.25 * fit.stderr[name]


@needed
def test_binary_rows_agree_with_glmer_at_25_nodes():
    known, d = hard.reference("integrals/binary_bacteria")
    X = np.c_[np.ones(len(d)), d[["drug", "drugp", "late"]]]
    fit = ml.fit(*hard.intercepts(hard.logit, X, d["id"], d["y"]))
    for name, value in known["params"].items():
        np.testing.assert_allclose((fit.params[name] - value) / fit.stderr[name], 0, atol=0.05)


@pytest.mark.parametrize(("count", "spread"), [(150, 0.5), (400, 5.0), (3000, 2.0)])
def test_skewed_blocks_are_refined_as_far_as_the_data_need(count, spread):
    rows = hard.litters(count, spread)
    fit, known = ml.fit(*hard.weibull_frailty(*rows)), hard.weibull_exactly(*rows)
    assert fit.status == known.status == "converged"
    assert hard.distance(fit, known) < 0.05
    assert fit.loglik == pytest.approx(known.loglik, abs=0.02)


def test_an_integrand_that_ends_at_a_wall():
    model, init, data = hard.identity_link(0)
    fit = ml.fit(model, init, data)
    assert fit.status == "converged"
    assert hard.distance(fit, hard.identity_link_exactly(data[1])) < 0.05


def test_blocks_of_two_numbers():
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(4), [-1, -0.3, 0.3, 1]]
    y = rng.logistic(size=(300, 4)) < ([0.3, 0.5] + 2 * rng.normal(size=(300, 2))) @ X.T
    z = np.stack(np.meshgrid(*[np.linspace(-6, 6, 49)] * 2), axis=-1).reshape(-1, 2)
    logs = -(z**2).sum(axis=1) / 2

    def exactly(p, y):
        eta = (p["beta"] + p["tau"] * z) @ X.T
        return logsumexp(logs) - logsumexp(logs - hard.logit(eta, y).sum(axis=1))

    init = {"beta": np.zeros(2), "tau": np.ones(2)}
    patterns, counts = np.unique(y, axis=0, return_counts=True)
    known = ml.fit(ml.Model(exactly, constraints=hard.TAU), init, patterns, weights=counts)
    model = ml.Model(
        lambda p, g, y: hard.logit(jnp.asarray(X) @ (p["beta"] + p["u"][g]), y).sum(),
        latent=ml.Latent("u", lambda p: stats.norm.logpdf(p["u"], 0, p["tau"]).sum()),
        constraints=hard.TAU,
    )
    fit = ml.fit(model, init | {"u": np.zeros((300, 2))}, (np.arange(300), y))
    assert fit.status == "converged"
    assert hard.distance(fit, known) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("ones", [3, 6])
def test_clusters_that_are_all_the_same_have_no_optimum(ones):
    g = np.arange(48) // 4
    with pytest.warns(ml.ConvergenceWarning):
        fit = ml.fit(*hard.intercepts(hard.logit, np.ones((48, 1)), g, g < ones))
    assert fit.status == "unbounded"
    assert "tau" in fit.flagged
    assert fit.loglik < ones * np.log(ones / 12) + (12 - ones) * np.log(1 - ones / 12) + 1e-6


def test_a_gaussian_model_is_recognised():
    fit = ml.fit(mixed(), start(), grouped())
    assert_same(fit, ml.fit(mixed(nodes=1), start(), grouped()), 1e-12)
    assert "Gaussian in them, so that is exact" in " ".join(str(fit.summary()).split())


def test_nested_effects_are_corrected():
    model, init, data = hard.nested(60, 6, 2, [1.0, 1.5])
    known = hard.nested_exactly(*data)
    assert hard.distance(ml.fit(with_nodes(model, 1), init, data), known) > 1
    fit = ml.fit(model, init, data)
    assert fit.status == "converged"
    assert hard.distance(fit, known) < 0.25


@pytest.mark.parametrize(
    ("family", "mean", "tau", "is_corrected"),
    [(hard.poisson, 1.9, 0.2, False), (hard.logit, 0, 1.0, True)],
)
def test_a_series(family, mean, tau, is_corrected):
    model, init, data = hard.series(family, 800, mean, 0.85, tau)
    fit = ml.fit(model, init, data)
    assert fit.status == "converged"
    assert hard.distance(fit, hard.series_exactly(family, data[1], fit.params)) < 0.25
    assert ("corrected" in str(fit.summary())) == is_corrected


def test_what_cannot_be_corrected_is_approximate(tmp_path):
    """Under REML the estimates of the coefficients are modes, which lie far from the means."""
    rng = np.random.default_rng(0)
    g = np.arange(1600) // 2
    y = rng.logistic(size=1600) < 2 * rng.normal(size=800)[g] - 2
    model, init, data = hard.intercepts(hard.logit, np.ones((1600, 1)), g, y)
    reml = ml.Model(
        model.nll, latent=ml.Latent(["beta", "u"], model.latent.log_density), constraints=hard.TAU
    )
    with pytest.warns(
        ml.ConvergenceWarning, match=r"approximate.*standard errors.*beta\[0\] lower"
    ):
        fit = ml.fit(reml, init, data)
    assert (fit.status, fit.converged) == ("approximate", False)
    known = ml.fit(model, init, data)
    assert fit.params["beta"] - known.params["beta"] > 0.5 * fit.stderr["beta"]
    assert np.isfinite(ml.delta(fit, lambda p: p["tau"] ** 2)).all()
    fit.save(tmp_path / "fit.npz")
    assert ml.load(tmp_path / "fit.npz").status == "approximate"


def test_inference_uses_the_rule_that_the_fit_ended_on(tmp_path):
    rows = hard.litters(200, 2.0)
    model, init, data = hard.weibull_frailty(*rows)
    fit, known = ml.fit(model, init, data), hard.weibull_exactly(*rows)
    fit.save(tmp_path / "fit.npz")
    alone = pickle.loads(pickle.dumps(ml.load(tmp_path / "fit.npz")))
    assert str(alone.summary()) == str(fit.summary())
    fit = ml.load(tmp_path / "fit.npz", model, data)
    assert ml.verify(fit).ok
    limits = [ml.profile_interval(each, of=lambda p: p["spread"]) for each in (fit, known)]
    np.testing.assert_allclose(*limits, rtol=0.04)
    np.testing.assert_allclose(*(ml.sandwich(f).stderr["spread"] for f in (fit, known)), rtol=0.06)
    draws = ml.bootstrap(fit, 12).params["spread"]
    assert abs(np.median(draws) - known.params["spread"]) < known.stderr["spread"]


def test_each_of_many_fits_and_starts_is_refined():
    model, init, _ = hard.weibull_frailty(*hard.litters(150, 1.0))
    sets = [hard.litters(150, spread, seed=1) for spread in (4.0, 1.0)]
    fits = ml.fit_many(model, init, tuple(map(np.array, zip(*sets))))
    known = [hard.weibull_exactly(*rows) for rows in sets]
    for spread, exact in zip(fits.params["spread"], known):
        assert abs(spread - exact.params["spread"]) < 0.05 * exact.stderr["spread"]
    assert hard.distance(ml.fit(model, init, sets[0], starts=2), known[0]) < 0.05
