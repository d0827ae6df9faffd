"""Which route the plan chooses, and that every route gives the same answers."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from likelihoods import (
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    REGRESSION,
    REGRESSION_START,
    ROUTES,
    SCALE,
    classes,
    cubic,
    flat,
    irls,
    logistic_nll,
    objective_of,
    quietly,
    regression_nll,
)
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.common import full_precision
from mleap_jax.plan import Cost, Engine, Facts, Method

X, Y = cubic()
DESIGN, LABELS = classes()
GLM = Facts(Cost(per_row=6, shared=0, looped=0, width=50, depth=1), 50, 400, predictors=1)
SERIES = Facts(Cost(2e4, 0, looped=1e4, width=2000, depth=2000), 4, 1, indivisible=True)
GIB = 2**30


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (GLM, {"engine": Engine.HOST, "method": Method.NEWTON, "linear": True, "stacked": True}),
        (GLM._replace(fits=10_000), {"engine": Engine.XLA}),
        (GLM._replace(devices_chosen=True), {"engine": Engine.XLA, "one_kernel": False}),
        (
            GLM._replace(rows=10**6, bytes_per_device=4 * 10**8),
            {"engine": Engine.XLA, "method": Method.SAMPLE_THEN_NEWTON, "streamed": True},
        ),
        (GLM._replace(bytes_per_device=GIB, device_memory=80 * GIB), {"streamed": False}),
        (GLM._replace(bytes_per_device=60 * GIB, device_memory=80 * GIB), {"streamed": True}),
        (GLM._replace(on_disk=True), {"engine": Engine.HOST, "streamed": True, "stacked": False}),
        (GLM._replace(sharded=True), {"stacked": False}),
        (GLM._replace(parameters=1500), {"method": Method.LBFGS_THEN_NEWTON, "stacked": False}),
        (GLM._replace(parameters=5000), {"method": Method.LBFGS}),
        (GLM._replace(parameters=5000, l1_terms=4999), {"method": Method.NEWTON}),
        (SERIES, {"engine": Engine.XLA, "one_kernel": True, "single_pass_engine": Engine.HOST}),
    ],
)
def test_the_choice_of_route(facts, expected):
    chosen = plan.choose(facts)._asdict()
    assert {name: chosen[name] for name in expected} == expected


def test_a_plan_can_be_read_and_forced():
    def engine():
        with full_precision():
            return objective_of(LOGISTIC, np.zeros(4), (DESIGN, LABELS)).plan.engine

    with plan.forced(engine=Engine.XLA):
        assert engine() is Engine.XLA
    assert engine() is Engine.HOST


def test_a_convolution_costs_a_window_for_each_result():
    model = ml.Model(lambda taps, y: jnp.convolve(y, taps, "valid") ** 2, joint=True)
    with full_precision():
        cost = objective_of(model, np.ones(100), np.ones(1099)).facts.likelihood
    assert 100 * 1000 < cost.per_row < 110 * 1000


def test_softmax_on_the_digits_takes_gradients_between_its_hessians():
    model = ml.Model(lambda W, x, y: -jax.nn.log_softmax(x @ W)[y], ml.priors.normal(1.0))
    with full_precision():
        objective = objective_of(model, np.zeros((65, 10)), (np.ones((1797, 65)), [0] * 1797))
    assert (objective.plan.method, objective.plan.linear) == (Method.LBFGS_THEN_NEWTON, True)


def lasso(scale):
    return ml.Model(regression_nll, ml.priors.laplace(scale, on="beta"), constraints=SCALE)


CATEGORICAL = ml.Model(lambda p, y: -jnp.log(p[y]), constraints=ml.simplex)
PARTLY = np.column_stack([DESIGN[:, :3], (LABELS > 0) & (np.arange(200) < 20)])
# name: `fit`'s arguments, its options, and the status
PROBLEMS = {
    "weighted": (
        (REGRESSION, REGRESSION_START, (X, Y)),
        {"weights": np.arange(200) % 3},
        "converged",
    ),
    "fixed": ((lasso(0.02), REGRESSION_START, (X, Y)), {"fixed": "beta[0]"}, "converged"),
    "separated": ((LOGISTIC, np.zeros(4), (PARTLY, LABELS)), {}, "unbounded"),
    "repeated": ((LOGISTIC, np.zeros(4), (DESIGN[:, [0, 1, 2, 1]], LABELS)), {}, "not_identified"),
    "limit": ((CATEGORICAL, np.ones(3) / 3, [0, 1, 1] * 20), {}, "boundary"),
}
OTHER_ROUTES = {name: route for name, route in ROUTES.items() if name != "host"} | {
    "compiled loop": {"steps_before_compiling": 0},
    "general Hessian": {"linear": False},
    "estimated diagonal": {"cheap_hessian": 0, "method": Method.LBFGS_THEN_NEWTON},
    "L-BFGS first": {"method": Method.LBFGS_THEN_NEWTON},
    "sample first": {"method": Method.SAMPLE_THEN_NEWTON},
}


@cache
def by_default(name):
    arguments, options, _ = PROBLEMS[name]
    return quietly(ml.fit, *arguments, **options)


@pytest.mark.parametrize("route", OTHER_ROUTES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_route_gives_the_same_fit(name, route):
    arguments, options, status = PROBLEMS[name]
    expected = by_default(name)
    with plan.forced(**OTHER_ROUTES[route]):
        fit = quietly(ml.fit, *arguments, **options)
        robust = [ml.sandwich(each).stderr for each in (fit, expected) if each.converged]
    assert (fit.status, fit.flagged) == (expected.status, expected.flagged) and fit.status == status
    gap, stderr = np.abs(flat(fit.params) - flat(expected.params)), flat(expected.stderr)
    assert (gap <= 1e-4 * stderr)[np.isfinite(stderr)].all()  # the verdict's own tolerance
    assert_allclose(flat((fit.stderr, fit.loss)), flat((expected.stderr, expected.loss)), rtol=1e-4)
    assert not robust or np.allclose(*map(flat, robust), rtol=1e-4, equal_nan=True)
    assert "differences" not in str(fit.summary())


@pytest.mark.parametrize("route", ["resident", "streamed"])
def test_kernels_compiled_ahead_may_lack_a_second_derivative(route):
    @jax.custom_vjp
    def softplus(eta):
        return jnp.logaddexp(0, eta)

    softplus.defvjp(
        lambda eta: (softplus(eta), eta), lambda eta, change: (change * jax.nn.sigmoid(eta),)
    )
    model = ml.Model(lambda beta, x, y: softplus(x @ beta) - y * (x @ beta))
    with plan.forced(**ROUTES[route], method=Method.LBFGS_THEN_NEWTON):
        fit = ml.fit(model, np.zeros(4), (DESIGN, LABELS))
    assert "differences" in str(fit.summary())
    assert_allclose([fit.params, fit.stderr], irls(DESIGN, LABELS), rtol=1e-5)


def test_the_matrix_free_route_agrees_and_pickles():
    with plan.forced(method=Method.LBFGS, dense_limit=0):
        fit = ml.fit(ml.Model(logistic_nll), np.zeros(4), (DESIGN, LABELS))
    restored = pickle.loads(pickle.dumps(fit))
    assert_allclose([restored.params, restored.stderr], irls(DESIGN, LABELS), rtol=1e-7)


@pytest.mark.parametrize("route", [ROUTES["resident"], {"stacked": False}], ids=["XLA", "alone"])
def test_stacks_give_the_same_fits_on_every_route(route):
    def results():
        by_group = ml.fit_many(NORMAL, NORMAL_START, Y, by=np.arange(200) ** 2 % 7)
        resampled = ml.bootstrap(ml.fit(NORMAL, NORMAL_START, Y), 9)
        return flat((by_group.params, by_group.stderr, by_group.loglik, resampled.params))

    expected = results()
    with plan.forced(**route):
        assert_allclose(results(), expected, rtol=1e-10)


def heteroscedastic(p, x, y):
    spread = p["s"] + jnp.exp(jnp.dot(p["gamma"], x[:2])) + (x**2 @ p["beta"]) ** 2
    return (y - p["a"] - x @ p["beta"]) ** 2 / spread + jnp.log(spread) + x @ p["beta"]


def two_matrices(p, x, y):
    hidden = jnp.tanh(x @ p["A"] + p["b"]) + x**2 @ p["A"]
    return (y - hidden.prod()) ** 2 * p["s"] + jax.nn.logsumexp(p["C"] @ x[1:] * hidden[0])


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("route", ["host", "resident", "streamed"])
@pytest.mark.parametrize(
    ("nll", "shapes", "predictors"),
    [
        (heteroscedastic, {"a": (), "beta": (4,), "gamma": (2,), "s": ()}, 5),
        (two_matrices, {"A": (4, 3), "C": (2, 3), "b": (3,), "s": ()}, 12),
    ],
)
def test_the_linear_derivatives_are_the_general_ones(nll, shapes, predictors, route):
    rng = np.random.default_rng(0)
    init = {name: rng.uniform(0.1, 1, shape) for name, shape in shapes.items()}
    model = ml.Model(nll, ml.priors.normal(1, on="s"), constraints={"s": ml.positive})
    with full_precision(), plan.forced(**ROUTES[route]):
        objective = objective_of(model, init, cubic(3001), np.arange(3001) % 3)
        assert objective.plan.linear and objective.facts.predictors == predictors
        x = flat(init)
        general = objective.curvature(x, np.eye(len(x)))
        for answer in objective.gradient(x)[:3], objective.hessian(x)[:4]:
            for fast, expected in zip(answer, general):
                assert_allclose(fast, expected, rtol=1e-10)
        assert not objective.by_differences


@pytest.mark.parametrize("route", ["host", "resident", "streamed"])
def test_a_sample_for_one_pass_holds_the_rows_of_any_other(route):
    weights, x = np.arange(200) % 3, np.full(4, 0.1)
    design = np.where(weights[:, None] > 0, DESIGN, np.nan)
    with full_precision(), plan.forced(**ROUTES[route]):
        objective = objective_of(LOGISTIC, x, (design, LABELS), weights)
        sample = objective.sample(70, 0).data[0].rows.table
        found = objective.sample(70, 0, one_pass=True).hessian(x).hessian
    rows = sample.columns[0]
    variance = sample.weights / (2 + 2 * np.cosh(rows @ x))
    assert_allclose(found, rows.T * variance @ rows, rtol=1e-12)


@pytest.mark.parametrize("joint", [False, True])
def test_long_sums_stay_accurate_in_float32(joint):
    y = np.random.default_rng(0).uniform(1, 2, 2**22).astype(np.float32)
    model = ml.Model(lambda mu, y: ((y - mu) ** 2 / 2).sum(), joint=joint)
    with plan.forced(**ROUTES["resident"]):
        fit = ml.fit(model, 0.0, y, dtype="float32")
    assert_allclose(fit.history[0], (y.astype(float) ** 2).sum() / 2, rtol=1e-6)
    assert abs(fit.params - y.mean(dtype=float)) < 0.01 * fit.stderr


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("predictor", "size", "constraint"),
    [
        (lambda b, x: b[0] + x @ b[1:], 13, None),
        (lambda b, x: (x * b).sum(), 12, None),
        (lambda b, x: x @ (b / 10), 12, None),
        (lambda b, x: x @ jnp.sinh(b), 12, None),
        (lambda b, x: x @ b, 12, ml.interval(-5, 5)),
    ],
    ids=["intercept", "sum", "scaled", "sinh", "constrained"],
)
def test_every_spelling_of_a_predictor_is_linear(predictor, size, constraint, container):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 12))
    y = rng.poisson(2, 50)
    model = ml.Model(
        lambda b, x, y: jnp.exp(predictor(b, x)) - y * predictor(b, x), constraints=constraint
    )
    x = rng.normal(size=size) / 10
    with full_precision():
        objective = objective_of(model, np.zeros(size), (container(X), y))
        with plan.forced(linear=False):
            general = objective_of(model, np.zeros(size), (X, y))
        assert objective.plan.linear
        assert_allclose(objective.hessian(x).hessian, general.hessian(x).hessian, rtol=1e-10)
