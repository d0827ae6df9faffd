from fractions import Fraction

import numpy as np
import pytest
from jax.scipy import stats
from likelihoods import BERNOULLI, cubic
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import closed_form


def exact_ridge(x, y, degree, lam):
    """The normal equations, solved in rational arithmetic."""
    rows = np.array(
        [[Fraction(v) ** k for k in range(degree + 1)] + [Fraction(t)] for v, t in zip(x, y)]
    )
    system = rows.T[:-1] @ rows + Fraction(lam) * np.eye(degree + 1, degree + 2, dtype=object)
    for k in range(degree + 1):
        pivot = system[k] / system[k, k]
        system -= np.outer(system[:, k], pivot)
        system[k] = pivot
    return system[:, -1].astype(float)


@pytest.mark.parametrize("lam", [0, 1e-6, 3])
def test_calendar_years_against_exact_arithmetic(lam):
    years = np.arange(1990.0, 2021.0)
    y, design = np.sin(years / 3), np.vander(years, 4, increasing=True)
    exact = exact_ridge(years, y, 3, lam)
    assert_allclose(closed_form.least_squares(design, y, lam), exact, rtol=1e-9)
    regression = ml.PolynomialRegression(3, "ridge", lam).fit(years[:, None], y)
    assert_allclose(regression.coef_, exact, rtol=1e-6)
    assert_allclose(regression.predict(years[:, None]), design @ exact, atol=1e-7)


@pytest.mark.parametrize("rows", [3, 200])
def test_rank_deficient_gives_the_least_norm(rows):
    X, y = cubic(rows)
    X = np.column_stack([X, 3 * X[:, 1], 0 * y])
    assert_allclose(closed_form.least_squares(X, y), np.linalg.pinv(X) @ y, atol=1e-10)


def test_weights_are_repeats():
    (X, y), counts = cubic(), np.arange(200) % 3
    expected = np.linalg.lstsq(X.repeat(counts, axis=0), y.repeat(counts))[0]
    y[0] = np.nan
    assert_allclose(closed_form.least_squares(X, y, weights=counts), expected)
    with pytest.raises(ValueError, match="row 0"):
        closed_form.least_squares(X, y)
    with pytest.raises(ValueError, match="lam"):
        closed_form.least_squares(X[1:], y[1:], -1)


def test_conjugate_pairs_match_fits():
    def fitted(nll, prior, y, constraint=None):
        return pytest.approx(ml.fit(ml.Model(nll, prior, constraints=constraint), 0.5, y).params)

    flips, counts = [1, 0, 0, 0], [3, 0, 4]
    assert closed_form.bernoulli_beta(flips, 3, 2) == fitted(
        BERNOULLI.nll, lambda p: stats.beta.logpdf(p, 3, 2), flips, ml.unit_interval
    )
    assert closed_form.poisson_gamma(counts, 2, 4) == fitted(
        lambda m, y: -stats.poisson.logpmf(y, m),
        lambda m: stats.gamma.logpdf(m, 2, scale=0.25),
        counts,
        ml.positive,
    )
    assert closed_form.normal_normal(counts, 2, 1, 3) == fitted(
        lambda m, y: -stats.norm.logpdf(y, m, 2), ml.priors.normal(3, loc=1), counts
    )
    assert_allclose(closed_form.categorical_dirichlet([0, 0, 2], 2), [3 / 6, 1 / 6, 2 / 6])
    assert (closed_form.bernoulli_beta(flips), closed_form.poisson_gamma(counts)) == (0.25, 7 / 3)
