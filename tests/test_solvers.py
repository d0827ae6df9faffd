"""Each solver against the closed form, and Optax optimisers against the textbook."""

import _thread
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from likelihoods import (
    LOGISTIC,
    REGRESSION,
    REGRESSION_START,
    SQUARES,
    classes,
    cubic,
    irls,
    objective_of,
    quietly,
    squares_nll,
)
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.__main__ import main
from mleap_jax.common import full_precision
from mleap_jax.objective import minibatches

RIDGE = ml.Model(squares_nll, ml.priors.normal(0.5))
X, Y = cubic()


@pytest.mark.parametrize(("model", "lam"), [(SQUARES, 0), (RIDGE, 4)], ids=["mle", "ridge"])
@pytest.mark.parametrize(
    ("solver", "tolerance"),
    [(None, 1e-10), (ml.Newton(), 1e-10), (ml.LBFGS(), 1e-8), (ml.GD(), 1e-6), (ml.SGD(), None)],
)
def test_untuned_solvers_reach_the_normal_equations(model, lam, solver, tolerance):
    fit, hessian = ml.fit(model, np.zeros(4), (X, Y), solver=solver), X.T @ X + lam * np.eye(4)
    assert (
        np.abs(fit.params - np.linalg.solve(hessian, X.T @ Y)) < (tolerance or fit.stderr / 5)
    ).all()
    assert_allclose(fit.cov, np.linalg.inv(hessian), rtol=1e-9)
    assert len(fit.history) == fit.steps + 1
    assert_allclose(fit.history[[0, -1]], [model.loss(np.zeros(4), (X, Y)), fit.loss], rtol=1e-5)
    assert ml.verify(fit).ok


@pytest.mark.parametrize("solver", [ml.LBFGS(), ml.GD(), ml.SGD()])
def test_untuned_solvers_need_no_scaled_data(solver):
    design, y = X * [1, 1e4, 1e-4, 50], 300 * Y + 1e4
    fit = ml.fit(REGRESSION, REGRESSION_START, (design, y), solver=solver)
    assert_allclose(
        (fit.params["beta"] - np.linalg.lstsq(design, y)[0]) / fit.stderr["beta"], 0, atol=0.1
    )


@pytest.mark.parametrize("steps", [0, 1, 70])
def test_gd_takes_textbook_steps(steps):
    beta = np.zeros(4)
    for _ in range(steps):
        beta = beta - 1e-3 * (X.T @ (X @ beta - Y) + 4 * beta)
    with pytest.warns(ml.ConvergenceWarning, match="ran out of steps"):
        fit = ml.fit(RIDGE, np.zeros(4), (X, Y), solver=ml.GD(optax.sgd(1e-3), steps=steps))
    assert_allclose(fit.params, beta, rtol=1e-12)
    assert fit.steps == steps
    assert not ml.verify(fit).ok and "too few" in str(ml.verify(fit))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(2e-3, momentum=0.9),
        optax.chain(
            optax.clip_by_global_norm(50.0), optax.adam(optax.cosine_decay_schedule(0.1, 1000))
        ),
        optax.lbfgs(),
    ],
    ids=["momentum", "chain", "lbfgs"],
)
def test_any_optax_optimizer(optimizer):
    fit = ml.fit(SQUARES, np.zeros(4), (X, Y), solver=ml.GD(optimizer))
    assert_allclose(fit.params, np.linalg.lstsq(X, Y)[0], atol=1e-6)


def test_an_optimizer_sees_the_users_structure():
    frozen = optax.partition(
        {"on": optax.adam(0.1), "off": optax.set_to_zero()}, {"beta": "on", "sigma": "off"}
    )
    fit = quietly(ml.fit, REGRESSION, REGRESSION_START, (X, Y), solver=ml.SGD(frozen, epochs=3))
    assert fit.params["sigma"] == 1 and fit.params["beta"].all()


@pytest.mark.parametrize(
    "solver", [ml.GD(optax.sgd(1.0)), ml.GD(optax.sgd(0.02), steps=9), ml.SGD(optax.sgd(1.0))]
)
def test_a_step_size_that_blows_up(solver):
    with pytest.warns(ml.ConvergenceWarning, match="step size is too large"):
        fit = ml.fit(SQUARES, np.zeros(4), (X, Y), solver=solver)
    assert np.isfinite(fit.params).all() and np.isfinite(fit.history).all() and not fit.converged


@pytest.mark.parametrize(
    "solver", [ml.Newton(max_steps=1), ml.LBFGS(max_steps=1), ml.GD(steps=1), ml.SGD(epochs=1)]
)
def test_a_limit_on_steps_is_kept_and_reported(solver):
    with pytest.warns(ml.ConvergenceWarning, match="ran out of steps"):
        assert ml.fit(LOGISTIC, np.zeros(4), classes(), solver=solver).steps == 1


class BatchGradient:
    def __call__(self, evaluate, x, _):
        return x, evaluate(x).gradient

    def estimate(self, x, _=None):
        return x

    working_form = estimate


batch_gradient = BatchGradient()


@pytest.mark.parametrize("weights", [None, np.arange(200.0) % 4])
@pytest.mark.parametrize("sizes", [[50] * 4, [64, 64, 64, 8]])
def test_minibatch_gradients_average_to_the_full_one(weights, sizes):
    beta = np.arange(4.0)
    with full_precision():
        objective = objective_of(RIDGE, beta, (X, Y), weights)
        (batches,) = minibatches.minibatches(objective, [np.random.default_rng(0)], sizes[0])
        walk = minibatches.Trajectory(beta, beta, beta[None])
        gradients = [
            np.asarray(batches.fold(batch_gradient, k, k + 1, walk).memory)
            for k in range(batches.count)
        ]
    full = X.T @ ((X @ beta - Y) * (1 if weights is None else weights)) + 4 * beta
    assert_allclose(np.average(gradients, axis=0, weights=sizes), full)


def textbook_sgd(design, y, rate, batch, epochs):
    """Each epoch's end and its loss, for as long as that is finite."""
    beta, ends = np.zeros(design.shape[1]), []
    with np.errstate(all="ignore"):
        for epoch in range(epochs + 1):
            if not np.isfinite(loss := np.sum((y - design @ beta) ** 2 / 2)):
                break
            ends.append((beta, loss))
            order = np.random.default_rng([0, epoch + 1]).permutation(len(y))
            for part in np.split(order, range(batch, len(y), batch)):
                slope = design[part].T @ (design[part] @ beta - y[part]) * len(y) / len(part)
                beta = beta - rate * slope
    return ends[-1][0], [loss for _, loss in ends]


@pytest.mark.parametrize(
    ("rate", "epochs", "group"), [(1e-4, 300, 2**18), (1e-4, 40, 1000), (0.1, 300, 2**18)]
)
def test_sgd_takes_textbook_steps(rate, epochs, group, monkeypatch):
    monkeypatch.setattr(minibatches, "_GROUP_NUMBERS", group)
    monkeypatch.setattr(minibatches, "_PREFETCHED_NUMBERS", group)
    monkeypatch.setattr(minibatches, "_CAN_GAIN_BY_PREFETCHING", True)
    data, solver = classes(columns=9), ml.SGD(optax.sgd(rate), batch_size=30, epochs=epochs)
    fit = quietly(ml.fit, SQUARES, np.zeros(9), data, solver=solver)
    beta, history = textbook_sgd(*data, rate, 30, epochs)
    assert (len(history) <= epochs) == (rate > 0.01)  # that one blows up on the way
    assert_allclose(fit.params, beta, rtol=1e-9)
    assert_allclose(fit.history, history, rtol=1e-9)


@plan.forced(streamed=True)
def test_sgd_on_arrays_that_are_streamed():
    design, solver = (
        np.asfortranarray(X, np.float32),
        ml.SGD(optax.sgd(1e-3), batch_size=30, epochs=4),
    )
    fit = quietly(ml.fit, SQUARES, np.zeros(4), (design, Y), solver=solver)
    beta, history = textbook_sgd(design.astype(float), Y, 1e-3, 30, 4)
    assert_allclose([*fit.params, *fit.history], [*beta, *history], rtol=1e-12)


def test_shuffling_is_seeded():
    solver = ml.SGD(optax.adam(0.01), batch_size=30, epochs=3)
    a, b, c = (
        quietly(ml.fit, SQUARES, np.zeros(4), (X, Y), solver=solver, seed=s) for s in (1, 1, 2)
    )
    assert np.array_equal(a.params, b.params) and not np.array_equal(a.params, c.params)


@pytest.mark.parametrize("solver", [None, ml.GD()])
def test_float32_on_request(solver):
    data = classes()
    fit = ml.fit(LOGISTIC, np.zeros(4), data, dtype="float32", solver=solver)
    assert fit.params.dtype == np.float64
    assert 1e-12 < np.abs(fit.params - irls(*data)[0]).max() < 1e-4


def test_float32_says_when_it_cannot_confirm():
    with pytest.raises(ValueError, match=r"float32 cannot hold data\[1\]"):
        ml.fit(SQUARES, np.zeros(4), (X, Y + 1e7), dtype="float32")
    far = ml.Model(lambda beta, x, y: SQUARES.nll(beta, x, y + 1e7))
    with pytest.warns(ml.ConvergenceWarning, match="float32"):
        ml.fit(far, np.zeros(4), (X, Y), dtype="float32")


def excess_variance_nll(p, known, y):
    variance = known + p["excess"]
    return ((y - p["mean"]) ** 2 / variance + jnp.log(variance)) / 2


EXCESS_VARIANCE = ml.Model(excess_variance_nll, constraints={"excess": ml.positive})


def with_excess(excess, rows=2000):
    """Rows whose spread is exactly that of a known variance of 10, plus this."""
    y = np.random.default_rng(0).normal(size=rows)
    return np.full(rows, 10.0), (y - y.mean()) / y.std() * np.sqrt(10 + excess)


@pytest.mark.parametrize("solver", [None, ml.LBFGS()])
@pytest.mark.parametrize(("excess", "status"), [(-1, "boundary"), (0.1, "converged")])
def test_float32_finds_an_optimum_on_or_near_a_limit(excess, status, solver):
    init = {"mean": 1.0, "excess": 1.0}
    fit = ml.fit(EXCESS_VARIANCE, init, with_excess(excess), solver=solver, dtype="float32")
    assert fit.status == status
    assert fit.params["excess"] == pytest.approx(max(excess, 0), abs=1e-3)
    assert ml.sandwich(fit).stderr["mean"] == pytest.approx(np.sqrt((10 + excess) / 2000), 1e-3)


def test_float32_says_that_there_is_no_optimum_only_as_float64_does():
    x = np.linspace(-1, 1, 40)[:, None]
    separated = LOGISTIC, np.zeros(1), (x, 1.0 * (x[:, 0] > 0))
    assert quietly(ml.fit, *separated, dtype="float32").status == "unbounded"
    at_a_limit = EXCESS_VARIANCE, {"mean": 1.0, "excess": 1.0}, with_excess(-1)
    by_sgd = quietly(ml.fit, *at_a_limit, solver=ml.SGD(), dtype="float32")
    assert by_sgd.status == "not_converged" and "dtype='float64'" in by_sgd.message


def negative_binomial_nll(p, y):
    size = 1 / p["dispersion"]
    total = size + p["mean"]
    logs = size * jnp.log(size / total) + y * jnp.log(p["mean"] / total)
    return jax.lax.lgamma(size) - jax.lax.lgamma(y + size) - logs


NEGATIVE_BINOMIAL = ml.Model(negative_binomial_nll, constraints=ml.positive)


@pytest.mark.parametrize(("rows", "seed"), [(50, 14), (500, 2), (5000, 5)])
def test_cancellation_in_float32_makes_no_minimum_beside_a_limit(rows, seed):
    y = np.random.default_rng(seed).poisson(5, rows)
    assert y.var() < y.mean()  # so no dispersion is best
    fit = ml.fit(NEGATIVE_BINOMIAL, {"dispersion": 1.0, "mean": 1.0}, y, dtype="float32")
    assert fit.status == "boundary" and fit.params["dispersion"] < 1e-5


@pytest.mark.slow
def test_nor_does_it_among_many_fits():
    y = np.random.default_rng(0).poisson(5, (100, 50))
    fits = ml.fit_many(NEGATIVE_BINOMIAL, {"dispersion": 1.0, "mean": 1.0}, y, dtype="float32")
    assert (fits.status[y.var(axis=1) < y.mean(axis=1)] == "boundary").all()


def test_a_model_for_float32_alone_is_refused_a_verdict_that_needs_float64():
    def nll(p, known, y):
        chosen = jax.lax.select(known > 0, known, jnp.float32(1))
        return excess_variance_nll(p, chosen, y)

    model = ml.Model(nll, constraints={"excess": ml.positive})
    fit = quietly(ml.fit, model, {"mean": 1.0, "excess": 1.0}, with_excess(-1), dtype="float32")
    assert fit.status == "not_converged" and "float32 cannot confirm" in fit.message


def test_progress_bar(capsys):
    ml.fit(SQUARES, np.zeros(4), (X, Y))
    assert not capsys.readouterr().err
    ml.fit(SQUARES, np.zeros(4), (X, Y), progress=True)
    assert "loss" in capsys.readouterr().err


@pytest.mark.parametrize(
    "endless", [ml.GD(optax.sgd(1e-9), steps=10**9), ml.SGD(optax.sgd(1e-9), epochs=10**9)]
)
def test_ctrl_c_is_heard_between_blocks(endless):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(2.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):  # or this would run for hours
        ml.fit(SQUARES, np.zeros(4), (X, Y), solver=endless)


@pytest.mark.parametrize("factor", [1, 2])
def test_verify_catches_a_wrong_custom_gradient(factor):
    @jax.custom_vjp
    def square(r):
        return r**2 / 2

    square.defvjp(lambda r: (square(r), r), lambda r, g: (factor * r * g,))
    fit = quietly(ml.fit, ml.Model(lambda b, x, y: square(y - x @ b)), np.zeros(4), (X, Y))
    report = ml.verify(fit)
    assert report.ok == fit.converged == (factor == 1)
    assert ("gradient: FAILED" in str(report)) == (factor != 1)


def test_verify_finds_the_quadratic_leaves():
    fit = ml.fit(REGRESSION, REGRESSION_START, (X, Y))
    report, exact = ml.verify(fit), np.linalg.lstsq(X, Y)[0]
    assert (
        report.checks == ("gradient", "optimality", "normal equations") and report.max_error < 1e-12
    )
    assert ml.verify(fit, {"beta": exact}).ok
    assert ml.verify(fit, {"beta": 1.25 * exact}).max_error == pytest.approx(0.2)
    other = ml.verify(ml.fit(LOGISTIC, np.zeros(4), classes()))
    assert other.ok and np.isnan(other.max_error)


@pytest.mark.slow
def test_the_main_job(capsys, monkeypatch):
    assert main([]) == 0
    assert capsys.readouterr().out.count("yes") == 6
    monkeypatch.setattr(ml.closed_form, "least_squares", lambda *_: jnp.ones(11))
    assert main([]) == 1
