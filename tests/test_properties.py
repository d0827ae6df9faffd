"""Invariances that any fit must have, and the verdict against an independent oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from likelihoods import LOGISTIC, POISSON, classes, flat, quietly, with_intercept
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import mleap_jax as ml

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)
models = st.sampled_from([LOGISTIC, POISSON])


def fit(model, X, y, **options):
    return ml.fit(model, np.zeros(X.shape[1]), (X, y), **options)


@seeded
@given(models, seeds, st.sampled_from([1e-6, 1e-3, -1, 1e6]), st.sampled_from([0, 30, -1e5, 1e5]))
def test_units_of_a_column_do_not_matter(model, seed, scale, shift):
    X, y = classes(seed=seed)
    change = np.eye(4)
    change[0, 1], change[1, 1] = shift * scale, scale
    plain, raw = fit(model, X, y), fit(model, X @ change, y)
    assert_allclose(change @ raw.params, plain.params, atol=1e-8)
    back = np.linalg.inv(change)
    assert_allclose(raw.stderr, np.sqrt(np.diag(back @ plain.cov @ back.T)), rtol=1e-7)


@seeded
@given(models, seeds)
def test_order_of_rows_does_not_matter(model, seed):
    X, y = classes(seed=seed)
    order = np.argsort(y)
    assert_allclose(fit(model, X[order], y[order]).params, fit(model, X, y).params, atol=1e-11)


@seeded
@given(models, seeds)
def test_weights_are_repeats(model, seed):
    X, y = classes(seed=seed)
    counts = np.random.default_rng(seed).multinomial(200, np.ones(200) / 200)
    repeated = fit(model, X.repeat(counts, axis=0), y.repeat(counts))
    X[counts == 0] = np.nan
    weighted = fit(model, X, y, weights=counts)
    results = [flat((f.params, f.cov, f.loglik, f.bic)) for f in (weighted, repeated)]
    assert_allclose(*results, rtol=1e-9, atol=1e-11)


def oracle(model, X, y):
    """A linear program looks for a direction in which no row's loss rises and one's falls."""
    X = X / np.maximum(np.abs(X).max(axis=0), 1e-300)
    if model is LOGISTIC:
        helped, level = X * (2 * y - 1)[:, None], X[:0]
    else:
        helped, level = -X[y == 0], X[y > 0]
    zeros = np.zeros(len(helped)), np.zeros(len(level))
    best = linprog(-helped.sum(axis=0), -helped, zeros[0], level, zeros[1], bounds=(-1, 1))
    if -best.fun > 1e-6:
        return "unbounded"
    return "not_identified" if np.linalg.matrix_rank(X, 1e-9) < X.shape[1] else "converged"


def random_problem(seed):
    rng = np.random.default_rng(seed)
    model, kind = (LOGISTIC, POISSON)[seed % 2], seed // 2 % 6
    rows = (12, 200)[seed // 12 % 2]
    X = with_intercept(rng.normal(size=(rows, 2)), rng.random(rows) < 0.3)
    if kind >= 4:
        X[:, 2] = X[:, [0, 1, 3]] @ rng.choice([0, 1, -2.5], 3)
    eta = X @ rng.normal(size=4) * (3 if model is LOGISTIC and kind == 1 else 0.5)
    y = (eta + rng.logistic(size=rows) > 0) if model is LOGISTIC else rng.poisson(np.exp(eta))
    if kind == 2:
        y = eta > np.median(eta) if model is LOGISTIC else y * X[:, 3]
    if kind in (3, 5):
        y = y * (1 - X[:, 3])
    return model, X * 10.0 ** rng.integers(-3, 4, 4), y * 1.0


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(240, 2400, 240))]
)
def test_status_agrees_with_the_oracle(first):
    seeds = range(first, first + 240)
    problems = {seed: random_problem(seed) for seed in seeds}
    expected = {seed: oracle(*problem) for seed, problem in problems.items()}
    assert set(expected.values()) == {"converged", "unbounded", "not_identified"}
    found = {seed: quietly(fit, *problem).status for seed, problem in problems.items()}
    assert {s: (found[s], expected[s]) for s in seeds if found[s] != expected[s]} == {}
