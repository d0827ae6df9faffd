"""Optima at or near a limit, where a plainly written likelihood drowns in rounding error.

Which way that error falls differs between machines, so each test tries many problems.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from likelihoods import OVERDISPERSED
from numpy.testing import assert_allclose

import mleap_jax as ml


def assert_at_limit(fit, mean, stderr):
    assert (fit.status, fit.flagged) == ("boundary", ("a",))
    assert_allclose([fit.params["mu"], fit.stderr["mu"]], [mean, stderr], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "problems"),
    [pytest.param(40, 150, marks=pytest.mark.each_jax), (200_000, 1)],
)
def test_underdispersed_counts_are_poisson(rows, problems):
    for seed in range(problems):
        rng = np.random.default_rng(seed)
        y = rng.binomial(rng.integers(3, 60), rng.uniform(0.6, 0.8), rows)
        fit = ml.fit(OVERDISPERSED, {"mu": rng.lognormal(), "a": rng.lognormal()}, y)
        assert_at_limit(fit, y.mean(), np.sqrt(y.mean() / rows))


@pytest.mark.slow
def test_underdispersed_proportions_are_binomial():
    def beta_binomial(p, y):
        total = 1 / p["a"] - 1
        a, b = p["mu"] * total, (1 - p["mu"]) * total
        seen = gammaln(y + a) + gammaln(10 - y + b) - gammaln(10 + a + b)
        return gammaln(a) + gammaln(b) - gammaln(a + b) - seen

    model = ml.Model(beta_binomial, constraints=ml.interval(0, 1))
    for seed in range(150):
        rng = np.random.default_rng(seed)
        y = rng.integers(0, 3, 40) + rng.integers(2, 6)
        fit = ml.fit(model, {"mu": rng.uniform(0.1, 0.9), "a": rng.uniform(0.1, 0.9)}, y)
        share = y.mean() / 10
        assert_at_limit(fit, share, np.sqrt(share * (1 - share) / 400))


@pytest.mark.slow
def test_dispersion_is_inside_its_limit_when_the_variance_exceeds_the_mean():
    seen = set()
    for seed in range(150):
        rng = np.random.default_rng(seed)
        y = rng.poisson(rng.uniform(1, 20), 2000)
        excess = (y.var() / y.mean() - 1) * np.sqrt(len(y) / 2)  # in standard errors
        fit = ml.fit(OVERDISPERSED, {"mu": 1, "a": 1}, y)
        seen.add(fit.status)
        assert fit.converged
        assert 0 < excess < 0.01 or fit.status == ("converged" if excess > 0 else "boundary")
    assert seen == {"converged", "boundary"}


def test_variance_component_on_either_side_of_zero():
    model = ml.Model(lambda v, y: (jnp.log1p(v) + y**2 / (1 + v)) / 2, constraints=ml.positive)
    y = np.random.default_rng(0).normal(size=200)
    y /= np.sqrt(np.mean(y**2))
    for excess in np.outer([-1, 1], 10.0 ** np.arange(-5, 0, 0.5)).ravel():
        fit = ml.fit(model, 1.0, y * np.sqrt(1 + excess))
        assert fit.status == ("converged" if excess > 0 else "boundary")
        assert fit.params == pytest.approx(max(excess, 0), abs=1e-7)
