"""Groups of many sizes share a few padded traces, which must change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax.common import full_precision
from mleap_jax.fitting.problem import Problem

SIZES = np.array([1, 2, 3, 4, 5, 5, 6, 7, 8, 8])
LABELS = np.repeat(np.arange(len(SIZES)), SIZES)


def choice(b, x, y):
    return jax.nn.logsumexp(x @ b) - y @ (x @ b) / y.sum()


def with_its_length(b, x, y):
    residuals = y - x @ b - 8.0
    return (residuals - residuals.mean()).var() + jnp.log(len(y)) * b[0] ** 2 + 8.0 * b[1]


def series(b, x, y):
    return ((y[1:] - b[0] * y[:-1] - x[1:] @ b) ** 2).sum() + (y[0] - b[1]) ** 2


def exploded(b, x, y):
    return (jax.lax.cumlogsumexp(x @ b, reverse=True) - x @ b).sum()


def by_place(b, x, y):
    waits = jnp.concatenate([jnp.zeros(1), jnp.cumsum(jnp.exp(x @ b))])[:-1]
    return jnp.logaddexp(0, waits - np.arange(len(y)) * b[0]).sum() + jnp.prod(
        jax.nn.sigmoid(x @ b)
    )


def picked(b, x, y):
    scores = jax.nn.log_softmax(x @ b)
    return -scores[jnp.argmax(-y)] + (x @ b)[jnp.argmin(y)] ** 2 + jnp.all(y < 0.9) * b[0]


def pairs(b, x, y):
    gaps = (x @ b)[:, None] - x @ b
    return jnp.where(y[:, None] > y, jax.nn.softplus(gaps), 0).sum() + (x * b).ravel().max()


def undefined_beyond(b, x, y):
    return jnp.sqrt((len(y) - jnp.arange(len(y))) * jnp.exp(x @ b)).sum()


def last(b, x, y):
    return (y[-1] - x[-1] @ b) ** 2


def sorted_rows(b, x, y):
    return jnp.sort(y) @ jnp.exp(x @ b)


def reversed_rows(b, x, y):
    return y[::-1] @ jnp.exp(x @ b)


def appended(b, x, y):
    return jnp.cumsum(jnp.append(x @ b, 1.0)).max() ** 2


def by_branch(b, x, y):
    return jnp.exp(x @ b).sum() if len(y) % 2 else jnp.sin(x @ b).sum()


def correlated(b, x, y):
    covariance = jnp.eye(len(y)) + jnp.exp(b[0])
    return -jax.scipy.stats.multivariate_normal.logpdf(y, x @ b, covariance)


PADDED = [choice, with_its_length, series, exploded, by_place, picked, pairs, undefined_beyond]
OTHERS = [last, sorted_rows, reversed_rows, appended, by_branch, correlated]


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("nll", PADDED + OTHERS)
def test_the_sum_is_that_of_each_group_by_itself(nll):
    rng = np.random.default_rng(0)
    X, y, b = rng.normal(size=(len(LABELS), 2)), rng.random(len(LABELS)), np.array([0.3, -0.7])
    weights = 1.0 + np.arange(len(SIZES)) % 3
    options = {"fixed": None, "dtype": "float64", "devices": None}
    with full_precision():
        objective = Problem.of(
            ml.Model(nll), b, (X, y), weights[LABELS], LABELS, **options
        ).objective
        found = objective.hessian(b)
        each = [term.hessian(b) for term in objective.data]
        with jax.disable_jit():
            rows = [k == LABELS for k in range(len(SIZES))]
            value = sum(w * nll(b, X[own], y[own]) for w, own in zip(weights, rows))
    assert_allclose(found.value, value, rtol=1e-12)
    assert_allclose(found.gradient, sum(one.gradient for one in each), rtol=1e-10)
    assert_allclose(found.hessian, sum(one.hessian for one in each), rtol=1e-10, atol=1e-12)
    assert nll in OTHERS or len(objective.terms) <= len(objective.data) - 3


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_fit_of_many_sizes(dtype):
    labels = np.repeat(np.arange(30), np.arange(3, 33))
    y = np.random.default_rng(0).normal(size=len(labels))
    model = ml.Model(lambda mu, y: len(y) * (y.mean() - mu) ** 2 / 2)
    fit = ml.fit(model, 0.0, y, groups=labels, dtype=dtype)
    assert_allclose([fit.params, fit.stderr], [y.mean(), len(y) ** -0.5], atol=1e-6)
