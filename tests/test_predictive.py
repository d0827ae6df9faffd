"""`ml.predictive` beside SciPy's distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.scipy import special
from jax.scipy import stats as densities
from scipy import stats

import mleap_jax as ml

LEVELS = np.array([1e-4, 0.001, 0.025, 0.3, 0.5, 0.9, 0.999])
POSITIVE = {"s": ml.positive}


def location(p, x):
    return p["a"] + p["b"] * x


def negative_binomial(p, x, y):
    mean, size = jnp.exp(location(p, x)), p["s"]
    return -(
        special.gammaln(y + size)
        - special.gammaln(size)
        - special.gammaln(y + 1)
        + size * jnp.log(size / (size + mean))
        + y * jnp.log(mean / (size + mean))
    )


def extreme_value(p, x, y):
    t = 1 + 0.3 * (y - location(p, x)) / p["s"]
    return jnp.log(p["s"]) + (1 + 1 / 0.3) * jnp.log(t) + t ** (-1 / 0.3)


def gamma(p, x, y):
    rate = jnp.exp(-location(p, x))
    return rate * y - (p["s"] - 1) * jnp.log(y) - p["s"] * jnp.log(rate) + special.gammaln(p["s"])


def beta(p, x, y):
    return -densities.beta.logpdf(y, jnp.exp(location(p, x)), p["s"])


def normal(p, x, y):
    return ((y - location(p, x)) / p["s"]) ** 2 / 2 + jnp.log(p["s"])


def poisson(p, x, y):
    return jnp.exp(location(p, x)) - y * location(p, x) + special.gammaln(y + 1)


def student(df):
    return lambda p, x, y: -densities.t.logpdf(y, df, location(p, x), p["s"])


# `nll`, SciPy's distribution from the location and s, and the true a, b and s.
FAMILIES = {
    "normal": (normal, stats.norm, (1, 2, 0.5)),
    "raw units": (normal, stats.norm, (1.7e9, 1e4, 0.01)),
    "tiny units": (normal, stats.norm, (1e-9, 1e-9, 1e-10)),
    "student": (student(2.5), lambda m, s: stats.t(2.5, m, s), (100, 30, 2)),
    "no variance": (student(1.5), lambda m, s: stats.t(1.5, m, s), (0, 1, 2)),
    "cauchy": (student(1), stats.cauchy, (5, 1, 0.1)),
    "laplace": (
        lambda p, x, y: jnp.abs(y - location(p, x)) / p["s"] + jnp.log(p["s"]),
        stats.laplace,
        (3, 1, 2),
    ),
    "lognormal": (
        lambda p, x, y: normal(p, x, jnp.log(y)) + jnp.log(y),
        lambda m, s: stats.lognorm(s, scale=np.exp(m)),
        (8, 1, 2.5),
    ),
    "gamma": (gamma, lambda m, s: stats.gamma(s, scale=np.exp(m)), (5, 1, 4)),
    "pole": (gamma, lambda m, s: stats.gamma(s, scale=np.exp(m)), (-3, 1, 0.1)),
    "beta": (beta, lambda m, s: stats.beta(np.exp(m), s), (-0.5, 0.5, 0.4)),
    "moving edge": (extreme_value, lambda m, s: stats.genextreme(-0.3, m, s), (4, 0.2, 0.5)),
    "poisson": (poisson, lambda m, s: stats.poisson(np.exp(m)), (0.5, 1, 1)),
    "large counts": (poisson, lambda m, s: stats.poisson(np.exp(m)), (9, 2, 1)),
    "negative binomial": (
        negative_binomial,
        lambda m, s: stats.nbinom(s, s / (s + np.exp(m))),
        (6, 1, 0.6),
    ),
    "bernoulli": (
        lambda p, x, y: jax.nn.softplus(location(p, x)) - y * location(p, x),
        lambda m, s: stats.bernoulli(scipy.special.expit(m)),
        (0.3, 1, 1),
    ),
    "binomial": (
        lambda p, x, y: -densities.binom.logpmf(y, 12, jax.nn.sigmoid(location(p, x))),
        lambda m, s: stats.binom(12, scipy.special.expit(m)),
        (-1, 1, 1),
    ),
}


def fitted(name, rows=120, seed=0):
    nll, family, (a, b, s) = FAMILIES[name]
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = family(a + b * x, s).rvs(random_state=rng)
    has_scale = name not in ("poisson", "large counts", "bernoulli", "binomial")
    model = ml.Model(nll, constraints=POSITIVE)
    fit = ml.fit(model, {"a": a, "b": b, "s": s}, (x, y), fixed=None if has_scale else "s")
    return fit, x, y, family(location(fit.params, x), fit.params["s"])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_distribution_is_scipys(name):
    fit, _, y, exact = fitted(name)
    found = ml.predictive(fit, 1)
    quantiles = exact.ppf(LEVELS[:, None])
    spread = exact.ppf(0.9) - exact.ppf(0.1)
    error = np.abs(found.quantile(LEVELS) - quantiles)
    if hasattr(exact.dist, "pmf"):
        assert (error <= 1).all() and (error > 0).mean() < 0.01
        below = stats.norm.cdf(found.residuals())
        assert (exact.cdf(y - 1) - 1e-4 < below).all() and (below < exact.cdf(y) + 1e-4).all()
    else:
        assert (error < 1e-3 * np.maximum(spread, np.abs(quantiles - exact.median()))).all()
        assert (error < 1e-3 * np.abs(quantiles)).all() or exact.support()[0].min() != 0
        np.testing.assert_allclose(found.residuals(), stats.norm.ppf(exact.cdf(y)), atol=1e-3)
    scale = np.where(np.isfinite(exact.std()), exact.std(), spread)
    np.testing.assert_allclose((found.mean - exact.mean()) / scale, 0 * exact.mean(), atol=1e-3)
    np.testing.assert_allclose(found.std, exact.std(), rtol=1e-3)


@pytest.mark.parametrize("name", ["gamma", "poisson"])
def test_draws_are_seeded_and_follow_the_distribution(name):
    fit, _, _, exact = fitted(name, rows=30)
    found = ml.predictive(fit, 1)
    draws = found.sample(4000, seed=3)
    assert draws.shape == (4000, 30)
    np.testing.assert_array_equal(draws, found.sample(4000, seed=3))
    assert (np.abs(draws.mean(axis=0) - exact.mean()) < 4.5 * exact.std() / 4000**0.5).all()
    assert np.abs(np.corrcoef(draws.T) - np.eye(30)).max() < 0.08


def test_draws_are_independent_of_covariates_that_have_the_same_seed():
    x = np.random.default_rng(0).random(300)
    fit = ml.fit(ml.Model(poisson), {"a": 0, "b": 0}, (x, np.arange(300) % 2))
    found = ml.predictive(fit, 1)
    assert np.abs(np.corrcoef([x, found.sample(1)[0], found.residuals()])[0, 1:]).max() < 0.2


def test_whole_numbers_under_a_continuous_density_are_continuous():
    y = np.random.default_rng(0).normal(170, 9, 200).round().astype(int)
    model = ml.Model(lambda p, y: -densities.norm.logpdf(y, p["m"], p["s"]), constraints=POSITIVE)
    found = ml.predictive(ml.fit(model, {"m": 0, "s": 1}, y), 0)
    np.testing.assert_allclose(found.quantile(0.9), stats.norm.ppf(0.9, y.mean(), y.std()), 1e-5)


def test_a_narrow_peak_on_a_wide_background():
    def nll(p, y):
        peak = densities.norm.pdf(y, p["at"], 0.01)
        return -jnp.log(p["share"] * peak + (1 - p["share"]) * densities.expon.pdf(y, scale=50))

    rng = np.random.default_rng(0)
    y = np.append(rng.exponential(50, 990), rng.normal(91.2, 0.01, 10))
    fit = ml.fit(
        ml.Model(nll, constraints={"share": ml.unit_interval}), {"at": 91.2, "share": 0.1}, y
    )
    at, share = fit.params["at"], fit.params["share"]
    exact = share * stats.norm.cdf(y, at, 0.01) + (1 - share) * stats.expon.cdf(y, scale=50)
    np.testing.assert_allclose(stats.norm.cdf(ml.predictive(fit, 0).residuals()), exact, atol=2e-5)


def test_categories_that_index():
    y = np.random.default_rng(0).choice(4, 200, p=[0.1, 0.2, 0.3, 0.4])
    fit = ml.fit(ml.Model(lambda p, y: -jnp.log(p[y]), constraints=ml.simplex), np.ones(4) / 4, y)
    found = ml.predictive(fit, 0)
    np.testing.assert_allclose(found.mean, y.mean())
    np.testing.assert_array_equal(found.quantile([0.05, 0.95])[:, 0], [0, 3])


def test_a_mass_at_zero_beside_a_density():
    def tobit(p, x, y):
        at_zero = densities.norm.logcdf(-location(p, x) / p["s"])
        return -jnp.where(y == 0, at_zero, densities.norm.logpdf(y, location(p, x), p["s"]))

    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = np.maximum(0.3 + x + rng.normal(size=200), 0)
    fit = ml.fit(ml.Model(tobit, constraints=POSITIVE), {"a": 0, "b": 0, "s": 1}, (x, y))
    found = ml.predictive(fit, 1)
    mean, s = location(fit.params, x), fit.params["s"]
    exact = np.maximum(stats.norm.ppf(0.4, mean, s), 0)
    np.testing.assert_allclose(found.quantile(0.4), exact, atol=1e-3)
    assert (found.quantile(0.4)[exact == 0] == 0).all()
    exact_mean = mean * stats.norm.cdf(mean / s) + s * stats.norm.pdf(mean / s)
    np.testing.assert_allclose(found.mean, exact_mean, atol=1e-4)
    assert stats.kstest(found.residuals(), "norm").pvalue > 0.05


@pytest.mark.parametrize("side", [1, -1])
def test_a_support_with_one_infinite_limit(side):
    y = side * stats.pareto(1.5).rvs(200, random_state=0)
    model = ml.Model(lambda p, y: (p + 1) * jnp.log(side * y) - jnp.log(p), constraints=ml.positive)
    fit = ml.fit(model, 1.0, y)
    found = ml.predictive(fit, 0, support=sorted([side, side * np.inf]))
    exact = side * stats.pareto(fit.params).ppf(LEVELS if side > 0 else 1 - LEVELS)
    np.testing.assert_allclose(found.quantile(LEVELS)[:, 0], exact, 1e-3)


def test_masses_at_both_ends_of_the_unit_interval():
    def nll(p, y):
        inside = jnp.log(p["w"][1]) + densities.beta.logpdf(
            jnp.where(y % 1 == 0, 0.5, y), 2, p["s"]
        )
        return -jnp.where(y == 0, jnp.log(p["w"][0]), jnp.where(y == 1, jnp.log(p["w"][2]), inside))

    y = np.concatenate([np.zeros(20), np.ones(30), np.random.default_rng(0).beta(2, 3, 50)])
    model = ml.Model(nll, constraints={"w": ml.simplex, "s": ml.positive})
    fit = ml.fit(model, {"w": np.ones(3) / 3, "s": 1}, y)
    found = ml.predictive(fit, 0)
    middle = stats.beta(2, fit.params["s"]).median()
    np.testing.assert_allclose(found.quantile([0.19, 0.45, 0.71])[:, 0], [0, middle, 1], 1e-4)
    shares = stats.norm.cdf(found.residuals())
    assert (
        shares[:20].max() < 0.2 < shares[50:].min()
        and shares[50:].max() < 0.7 < shares[20:50].min()
    )
    assert np.ptp(shares[:20]) > 0.1 and np.ptp(shares[20:50]) > 0.2


def test_integers_of_either_sign():
    y = stats.dlaplace(0.3).rvs(200, random_state=0)
    model = ml.Model(
        lambda a, y: a * jnp.abs(y) - jnp.log(jnp.tanh(a / 2)), constraints=ml.positive
    )
    fit = ml.fit(model, 1.0, y)
    found = ml.predictive(fit, 0)
    exact = stats.dlaplace(fit.params)
    np.testing.assert_array_equal(found.quantile(LEVELS)[:, 0], exact.ppf(LEVELS))
    np.testing.assert_allclose(found.std, exact.std(), 1e-3)


def test_a_category_that_was_not_observed():
    model = ml.Model(
        lambda p, y: -jnp.log(p[y]), lambda p: jnp.log(p).sum(), constraints=ml.simplex
    )
    fit = ml.fit(model, np.ones(3) / 3, np.array([0, 2, 2]))
    np.testing.assert_allclose(ml.predictive(fit, 0, support=range(3)).mean, 1 / 6 + 2 * 3 / 6)
    with pytest.raises(ValueError, match="pass it as `support`"):
        ml.predictive(fit, 0)


def test_integers_with_a_given_limit():
    def nll(p, y):
        return jnp.log1p(-jnp.exp(-p) * (1 + p)) - densities.poisson.logpmf(y, p)

    y = np.array([2, 2, 3, 5, 2, 4])
    fit = ml.fit(ml.Model(nll, constraints=ml.positive), 1.0, y)
    np.testing.assert_allclose(ml.predictive(fit, 0, support=(2, np.inf)).mean, y.mean(), 1e-6)


@pytest.mark.parametrize("constant", [0, np.log(np.pi / 2) / 2])
def test_a_folded_density_keeps_to_its_side(constant):
    y = np.abs(np.random.default_rng(0).normal(size=100))
    model = ml.Model(lambda s, y: (y / s) ** 2 / 2 + jnp.log(s) + constant, constraints=ml.positive)
    fit = ml.fit(model, 1.0, y)
    np.testing.assert_allclose(
        ml.predictive(fit, 0).mean, stats.halfnorm(0, fit.params).mean(), 1e-4
    )


def test_limits_of_a_truncation_and_its_normaliser():
    def whole(p, y):
        return -densities.norm.logpdf(y, p["m"], p["s"])

    def truncated(p, y):
        return whole(p, y) + jnp.log(jnp.diff(densities.norm.cdf(limits, p["m"], p["s"])))[0]

    limits = np.array([2.0, 7.0])
    y = stats.truncnorm(-0.5, 2, 3, 2).rvs(400, random_state=0)
    fit = ml.fit(ml.Model(truncated, constraints=POSITIVE), {"m": 3, "s": 1}, y)
    m, s = fit.params["m"], fit.params["s"]
    found = ml.predictive(fit, 0, support=(2, 7)).quantile(LEVELS)[:, 0]
    np.testing.assert_allclose(found, stats.truncnorm(*(limits - m) / s, m, s).ppf(LEVELS), 1e-4)
    with pytest.raises(ValueError, match="pass it as `support`"):
        ml.predictive(fit, 0)
    forgetful = ml.fit(ml.Model(whole, constraints=POSITIVE), {"m": 3, "s": 1}, y)
    with pytest.raises(ValueError, match=r"from 2 to 7 depends on m, s .* truncated"):
        ml.predictive(forgetful, 0, support=(2, 7))
    with pytest.raises(ValueError, match="must hold every response"):
        ml.predictive(fit, 0, support=(3, 7))


@pytest.mark.filterwarnings("ignore::mleap_jax.ConvergenceWarning")
@pytest.mark.parametrize("prior", [None, ml.priors.normal(1.0, on="s")])
def test_a_forgotten_log_sigma_is_named(prior):
    _, x, y, _ = fitted("normal")
    model = ml.Model(lambda p, x, y: normal(p, x, y) - jnp.log(p["s"]), prior, constraints=POSITIVE)
    with pytest.raises(ValueError, match=r"the line depends on s in .* normaliser"):
        ml.predictive(ml.fit(model, {"a": 0, "b": 0, "s": 1}, (x, y)), 1)


def test_a_forgotten_factorial_is_refused():
    _, x, y, _ = fitted("poisson")
    model = ml.Model(lambda p, x, y: poisson(p, x, y) - special.gammaln(y + 1))
    with pytest.raises(ValueError, match="log y!"):
        ml.predictive(ml.fit(model, {"a": 0, "b": 0}, (x, y)), 1)


def test_one_censored_row_is_refused_until_it_is_marked_as_observed():
    def nll(p, hours, failed):
        return hours / p - failed * jnp.log(1 / p)

    hours = np.random.default_rng(0).exponential(900, 300)
    failed = np.arange(300) != 7
    fit = ml.fit(ml.Model(nll, constraints=ml.positive), 1.0, (hours, failed))
    with pytest.raises(ValueError, match=r"in row 7\. Other rows pass, so these may be censored"):
        ml.predictive(fit, 0)
    found = ml.predictive(fit, 0, (hours, np.ones(300, bool)))
    np.testing.assert_allclose(found.quantile(0.5), fit.params * np.log(2), 1e-4)


def test_new_rows_need_no_response_and_may_lie_far_away():
    fit, *_ = fitted("raw units")
    x = np.array([-400.0, 0.3, np.nan, 5000])
    expected = location(fit.params, x)
    for data in [x, (x,), (x, None), (x, np.zeros(4))]:
        found = ml.predictive(fit, 1, data)
        np.testing.assert_allclose(found.mean, expected, rtol=0, atol=1e-3 * fit.params["s"])
    outliers = expected + fit.params["s"] * np.array([-30, 9, 0, np.nan])
    found = ml.predictive(fit, 1, (x, outliers)).residuals()
    np.testing.assert_allclose(found, [-30, 9, np.nan, np.nan], atol=0.01)
    with pytest.raises(ValueError, match="need the responses"):
        ml.predictive(fit, 1, x).residuals()


def test_data_as_users_hold_them():
    fit, x, y, exact = fitted("poisson")
    init = {"a": 0, "b": 0}
    frame = pd.DataFrame({"x": x, "count": y, "note": "text"})
    by_name = ml.Model(lambda p, row: poisson(p, row["x"], row["count"]))
    in_a_matrix = ml.Model(lambda p, row: poisson(p, row[0], row[1]))
    sparse = ml.Model(lambda p, x, y: poisson(p, x @ np.ones(1), y))
    parts = ml.Model({"counts": poisson, "other": lambda p: 0.0 * p["a"]})
    cases = [
        (ml.fit(by_name, init, frame), "count"),
        (ml.fit(in_a_matrix, init, (frame[["x", "count"]],)), "count"),
        (ml.fit(ml.Model(poisson), init, (frame["x"], frame["count"])), "count"),
        (ml.fit(ml.Model(poisson), init, (list(x), y.astype(np.uint8)), dtype="float32"), -1),
        (ml.fit(sparse, init, (scipy.sparse.csr_array(x[:, None]), y)), 1),
        (ml.fit(parts, init, {"counts": (x, y), "other": None}), ("counts", 1)),
    ]
    for each, response in cases:
        np.testing.assert_allclose(ml.predictive(each, response).mean, exact.mean(), 1e-4)
    new = ml.predictive(cases[0][0], "count", frame[["x"]].iloc[:5])
    np.testing.assert_allclose(new.std, exact.std()[:5], 1e-4)
    found = ml.predictive(fit, 1)
    x[:] = 0
    np.testing.assert_allclose(found.mean, exact.mean(), 1e-4)


def test_what_has_no_scalar_distribution_is_refused():
    y = np.random.default_rng(0).normal(size=(20, 2))
    squares = ml.Model(lambda p, y: ((y - p) ** 2).sum() / 2)
    with pytest.raises(ValueError, match="is a vector"):
        ml.predictive(ml.fit(squares, 0.0, y), 0)
    with pytest.raises(ValueError, match="vector of responses"):
        ml.predictive(ml.fit(squares, 0.0, y[:, 0], groups=np.arange(20) // 2), 0)
    with pytest.raises(ValueError, match="independent rows"):
        ml.predictive(ml.fit(ml.Model(squares.nll, joint=True), 0.0, y[:, 0]), 0)
    fit = ml.fit(squares, 0.0, y[:, 0])
    with pytest.raises(ValueError, match="'y' is neither"):
        ml.predictive(fit, "y")
    with pytest.raises(MemoryError, match="fewer at a time"):
        ml.predictive(fit, 0).sample(10**9)
    with pytest.raises(ValueError, match="between 0 and 1"):
        ml.predictive(fit, 0).quantile(95)


def test_the_parametric_bootstrap_gives_each_repeat_its_own_response():
    counts, repeats = np.arange(6), np.array([30, 70, 60, 25, 0, 15])
    model = ml.Model(lambda p, y: -densities.poisson.logpmf(y, p), constraints=ml.positive)
    fit = ml.fit(model, 1.0, counts, weights=repeats)
    boot = ml.bootstrap(fit, 1000, simulate=ml.predictive(fit, 0))
    np.testing.assert_allclose(boot.stderr, np.sqrt(fit.params / repeats.sum()), rtol=0.08)
    with pytest.raises(ValueError, match="rows that were fitted"):
        ml.bootstrap(fit, simulate=ml.predictive(fit, 0, counts + 1))


@pytest.mark.slow
@pytest.mark.parametrize("skewed", [False, True])
def test_the_parametric_bootstrap_draws_latent_variables_afresh(skewed):
    def nll(p, group, y):
        return -densities.norm.logpdf(y, p["m"] + p["u"][group], 0.5)

    def log_density(p):  # of a Normal, or of the logarithm of an exponential
        return (p["u"] - jnp.exp(p["u"]) if skewed else densities.norm.logpdf(p["u"])).sum()

    rng = np.random.default_rng(0)
    group = np.arange(60) // 3
    y = rng.normal(size=20)[group] + rng.normal(0, 0.5, 60)
    model = ml.Model(nll, latent=ml.Latent("u", log_density))
    fit = ml.fit(model, {"m": 0, "u": np.zeros(20)}, (group, y))
    boot = ml.bootstrap(fit, 200, simulate=ml.predictive(fit, 1))
    expected = np.sqrt((1 + 0.25 / 3) / 20)  # either density has unit information on its location
    np.testing.assert_allclose(boot.stderr["m"], expected, rtol=0.17)
    assert abs(boot.params["m"].mean() - fit.params["m"]) < 0.3 * expected
