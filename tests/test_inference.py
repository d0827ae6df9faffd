import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from likelihoods import (
    BERNOULLI,
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    OVERDISPERSED,
    SQUARES,
    classes,
    cubic,
    flat,
    quietly,
    squares_nll,
)
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import betaln, gammaln

import mleap_jax as ml

X, Y = cubic()
CRITICAL = scipy.stats.chi2.ppf(0.95, 1)
COUNTS = np.arange(200) % 3
JOINT = ml.Model(lambda mu, y: ((y - mu) ** 2).sum(), joint=True)


def squares(**options):
    return ml.fit(SQUARES, np.zeros(4), (X, Y), **options)


@pytest.mark.parametrize("clusters", [None, [("site", k % 7) for k in range(200)]])
def test_sandwich_with_weights_and_a_fixed_parameter(clusters):
    fit = ml.sandwich(ml.sandwich(squares(weights=COUNTS, fixed="theta[2]")), clusters)
    design, y = X[:, [0, 1, 3]].repeat(COUNTS, axis=0), Y.repeat(COUNTS)
    scores = design * (y - design @ np.linalg.lstsq(design, y)[0])[:, None]
    if clusters:
        scores = np.eye(7)[(np.arange(200) % 7).repeat(COUNTS)].T @ scores
    expected = np.linalg.norm(scores @ np.linalg.inv(design.T @ design), axis=0)
    assert_allclose(fit.stderr, np.insert(expected, 2, 0))
    assert ("7 clusters" if clusters else "HC0") in str(fit.summary())


def test_delta_method():
    fit = ml.fit(NORMAL, NORMAL_START, Y)
    value, stderr = ml.delta(
        fit, lambda p: {"variance": p["sigma"] ** 2, "both": p["mu"] * jnp.array([1, -2])}
    )
    assert_allclose(flat(value), [Y.mean(), -2 * Y.mean(), Y.var()])
    assert_allclose(flat(stderr), np.array([Y.std(), 2 * Y.std(), Y.var() * 2**0.5]) / 200**0.5)


def test_profile_of_a_probability():
    assert_allclose(
        ml.profile_interval(ml.fit(BERNOULLI, 0.5, [1, 1] + [0] * 8)), [0.03636, 0.49944], atol=1e-5
    )
    none = ml.profile_interval(ml.fit(BERNOULLI, 0.5, [0] * 10))
    assert_allclose(none, [0, 1 - np.exp(-CRITICAL / 20)], rtol=1e-6)


def test_profile_of_a_simplex_entry_is_the_binomial_one():
    model = ml.Model(lambda p, y: -jnp.log(p[y]), constraints=ml.simplex)
    fit = ml.fit(model, np.ones(3) / 3, [0, 1, 2], weights=[5, 3, 2])
    limits = np.array(ml.profile_interval(fit, names="theta[2]"))
    assert_allclose(limits, [[np.nan, np.nan, 0.03636], [np.nan, np.nan, 0.49944]], atol=1e-5)


def test_a_profile_ends_at_a_constraint_or_at_infinity():
    bounded = ml.Model(lambda mu, y: (y - mu) ** 2 / 2, constraints=ml.positive)
    assert_allclose(
        ml.profile_interval(ml.fit(bounded, 1, [0.5])), [0, 0.5 + CRITICAL**0.5], rtol=1e-6
    )
    level = ml.Model(lambda b, y: (y - jnp.tanh(b)) ** 2 / 2)
    assert_allclose(
        ml.profile_interval(ml.fit(level, 0, [0.7] * 4)),
        [np.arctanh(0.7 - CRITICAL**0.5 / 2), np.inf],
        rtol=1e-6,
    )


@pytest.mark.slow
def test_profile_with_a_nuisance_parameter_at_its_limit():
    y = [2, 3, 2, 3, 2, 3]
    lower, upper = ml.profile_interval(ml.fit(OVERDISPERSED, {"mu": 1, "a": 1}, y))

    def excess(a):
        drop = scipy.stats.poisson.logpmf(y, 2.5) - scipy.stats.nbinom.logpmf(
            y, 1 / a, 1 / (1 + 2.5 * a)
        )
        return 2 * drop.sum() - CRITICAL

    assert_allclose([lower["a"], upper["a"]], [0, brentq(excess, 0.01, 5)], rtol=1e-5)
    assert lower["mu"] < 2.5 < upper["mu"]


def test_a_profile_that_finds_a_better_optimum_says_so():
    fit = ml.fit(ml.Model(lambda mu, y: -stats.cauchy.logpdf(y, mu)), -2.0, [-2, -2, 2, 2, 2.0])
    with pytest.warns(ml.ConvergenceWarning, match="better optimum"):
        ml.profile_interval(fit)


def test_bootstrap_of_a_mean():
    result = ml.bootstrap(ml.fit(NORMAL, NORMAL_START, Y, fixed="sigma"), 2000)
    assert result.converged.all() and result.stderr["sigma"] == 0
    assert result.stderr["mu"] == pytest.approx(Y.std() / 200**0.5, rel=0.06)
    assert_allclose(
        [side["mu"] for side in result.conf_int()],
        Y.mean() + np.array([-1.96, 1.96]) * Y.std() / 200**0.5,
        atol=0.012,
    )


@pytest.mark.slow
def test_bootstrap_of_clusters_and_of_weights():
    fit = ml.fit(NORMAL, NORMAL_START, Y[:50].repeat(4))
    clustered = ml.bootstrap(fit, 2000, clusters=np.arange(200) // 4)
    assert clustered.stderr["mu"] == pytest.approx(Y[:50].std() / 50**0.5, rel=0.06)
    weighted = ml.fit(NORMAL, NORMAL_START, Y[:50], weights=np.full(50, 4))
    assert_allclose(*(ml.bootstrap(each, 20).params["mu"] for each in (fit, weighted)))


def test_failed_replicates_are_counted():
    design, y = classes()
    design[:, 3], y[:3] = np.arange(200) < 3, [0, 1, 1]
    with pytest.warns(ml.ConvergenceWarning, match="of 30 bootstrap replicates"):
        result = ml.bootstrap(ml.fit(LOGISTIC, np.zeros(4), (design, y)), 30)
    assert 0 < result.failed < 30 and result.stderr[3] < 3


def test_likelihood_ratio():
    rss = [np.linalg.lstsq(X[:, :k], Y)[1][0] for k in (2, 4)]
    for restricted in (
        squares(fixed=["theta[2]", "theta[3]"]),
        ml.fit(SQUARES, np.zeros(2), (X[:, :2], list(Y))),
    ):
        test = ml.lr_test(restricted, squares())
        assert_allclose(
            [test.statistic, test.df, test.pvalue],
            [rss[0] - rss[1], 2, np.exp((rss[1] - rss[0]) / 2)],
        )


def test_a_null_on_the_boundary_warns():
    model = ml.Model(lambda mu, y: (y - mu) ** 2 / 2, constraints=ml.positive)
    with pytest.warns(UserWarning, match="boundary"):
        assert ml.lr_test(
            ml.fit(model, 0, [2.0], fixed="theta"), ml.fit(model, 1, [2.0])
        ).statistic == pytest.approx(4)


def test_evidence_is_exact_for_a_linear_gaussian_model():
    model = ml.Model(lambda b, x, y: -stats.norm.logpdf(y, x @ b, 0.3), ml.priors.normal(2))
    fit = ml.fit(model, np.zeros(4), (X, Y))
    exact = scipy.stats.multivariate_normal.logpdf(Y, cov=4 * X @ X.T + 0.09 * np.eye(200))
    assert_allclose([ml.log_evidence(fit), ml.log_evidence(ml.sandwich(fit))], exact, rtol=1e-11)


def test_evidence_is_on_the_users_scale():
    model = ml.Model(lambda p, y: -jnp.log(p[y]), lambda p: gammaln(3.0), constraints=ml.simplex)
    fit = ml.fit(model, np.ones(3) / 3, [0, 1, 2], weights=[2000, 3000, 5000])
    assert ml.log_evidence(fit) == pytest.approx(
        np.log(2) + betaln(2001, 3001) + betaln(5002, 5001), abs=1e-3
    )


def with_prior(prior):
    return ml.fit(ml.Model(squares_nll, prior), np.zeros(4), (X, Y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ml.sandwich(squares(), [1, 2]), "one label for each of 200"),
        (lambda: ml.sandwich(squares(), ["a"] * 200), "single cluster"),
        (lambda: ml.bootstrap(squares(), clusters=[None] + [1] * 199), "no label for row 0"),
        (lambda: ml.bootstrap(ml.fit(JOINT, 0, Y)), "joint"),
        (lambda: ml.sandwich(ml.fit(JOINT, 0, Y)), "one term per row"),
        (lambda: ml.profile_interval(squares(), 95), "between 0 and 1"),
        (lambda: squares().conf_int(0), "between 0 and 1"),
        (lambda: ml.lr_test(squares(), squares(fixed="theta[0]")), "fewer free"),
        (
            lambda: ml.lr_test(ml.fit(SQUARES, np.zeros(2), (X[:, :2], Y + 1)), squares()),
            "different data",
        ),
        (lambda: ml.lr_test(squares(fixed="theta[0]"), squares(weights=COUNTS)), "different data"),
        (lambda: ml.lr_test(squares(), with_prior(ml.priors.normal(1))), "no prior"),
        (
            lambda: ml.log_evidence(with_prior(ml.priors.normal(1, on="theta[0]"))),
            r"none on theta\[1\]",
        ),
        (lambda: ml.log_evidence(with_prior(ml.priors.laplace(1))), "smooth"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "ask",
    [
        ml.sandwich,
        ml.profile_interval,
        ml.bootstrap,
        ml.log_evidence,
        lambda f: ml.delta(f, sum),
        lambda f: ml.lr_test(f, f),
    ],
)
def test_inference_needs_a_converged_fit(ask):
    with pytest.raises(ValueError, match="needs a converged fit"):
        ask(quietly(squares, solver=ml.Newton(max_steps=0)))
