"""Networks as `init`, random keys, and SGD that is validated, patient or called off."""

import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from likelihoods import LOGISTIC, ROUTES, SQUARES, classes, cubic, flat, quietly, squares_nll
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import mleap_jax as ml
from mleap_jax import plan
from mleap_jax.objective.core import Objective

# Few rows for so many columns, so that the held-out loss falls and then rises.
X, Y = classes(440, columns=30)
TRAINING, HELD_OUT, START = (X[:40], Y[:40]), (X[40:], Y[40:]), np.zeros(30)
ADAM, PLAIN = optax.adam(0.01), optax.sgd(1e-3)


def logistic_loss(beta, data):
    return np.mean(np.logaddexp(0, data[0] @ beta) - data[1] * (data[0] @ beta))


def train(model=LOGISTIC, optimizer=ADAM, seed=0, **options):
    solver = ml.SGD(optimizer, **{"batch_size": 16, "epochs": 40} | options)
    return ml.fit(model, START, TRAINING, solver=solver, seed=seed)


def dropped(beta, x, y, key):
    kept = 1 if key is None else 2 * jax.random.bernoulli(key, 0.5, x.shape)
    return LOGISTIC.nll(beta, x * kept, y)


DROPOUT = ml.Model(dropped, keyed=True)


@pytest.mark.parametrize("optimizer", [ADAM, None], ids=["adam", "untuned"])
def test_the_histories_are_of_the_parameters_that_the_callback_sees(optimizer):
    seen = []
    model = ml.Model(LOGISTIC.nll, ml.priors.normal(3.0))
    fit = train(model, optimizer, epochs=5, validation=HELD_OUT, callback=lambda *a: seen.append(a))
    epochs, params, losses = zip(*seen)
    assert epochs == (1, 2, 3, 4, 5) and losses == tuple(fit.history[1:])
    assert_allclose(fit.validation_history, [logistic_loss(p, HELD_OUT) for p in (START, *params)])
    assert_array_equal(fit.params, params[-1])
    unwatched = quietly(train, model, optimizer, epochs=5)
    assert_array_equal(fit.params, unwatched.params)
    assert unwatched.status == "not_converged" and unwatched.validation_history is None


def test_larger_data_have_their_losses_compiled(monkeypatch):
    on_host = train(validation=HELD_OUT)
    monkeypatch.setattr(plan, "EPOCHS", 10**9)
    compiled = train(validation=HELD_OUT)
    assert_allclose(compiled.history, on_host.history, rtol=1e-13)
    assert compiled.validation_history[-1] == pytest.approx(logistic_loss(on_host.params, HELD_OUT))


def test_patience_returns_the_best_epoch_with_no_warning_and_no_errors():
    whole, fit = train(validation=HELD_OUT), train(validation=HELD_OUT, patience=3)
    best = whole.validation_history.argmin()
    assert 0 < best == fit.steps - 3 < 30
    assert_array_equal(fit.params, train(validation=HELD_OUT, epochs=best).params)
    assert fit.loss == pytest.approx(40 * logistic_loss(fit.params, TRAINING)) == -fit.loglik
    assert (fit.status, fit.converged) == ("stopped", False) and np.isnan(fit.stderr).all()
    assert f"epoch {best}, the best" in str(fit.summary())
    with pytest.raises(ValueError, match="stopped"):
        ml.sandwich(fit)


def test_a_callback_stops_the_run_under_its_authors_settings():
    fit = train(callback=lambda epoch, *_: epoch == 4 and jnp.ones(()).dtype == np.float32)
    assert (fit.steps, fit.status) == (4, "stopped") and "callback" in fit.message
    with pytest.raises(ZeroDivisionError):
        train(callback=lambda *_: 1 / 0)


def test_blas_has_its_threads_again_after_runs_that_overlap_or_fail():
    def threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    began, ended, meanwhile = threading.Event(), threading.Event(), []

    def start_another_and_fail(*_):
        pool.submit(train, epochs=1, callback=lambda *_: began.set() or ended.wait(60))
        meanwhile.extend(began.wait(60) and threads())
        raise KeyError

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        before = threads()
        with pytest.raises(KeyError):
            train(callback=start_another_and_fail)
        ended.set()
        pool.shutdown()
        assert threads() == before and (not before or 1 in meanwhile)


def test_a_watched_run_may_converge_or_blow_up():
    data, held_out = cubic(), cubic(seed=1)
    fit = ml.fit(SQUARES, np.zeros(4), data, solver=ml.SGD(validation=held_out))
    assert fit.status == "converged"
    assert_allclose(fit.stderr, np.sqrt(np.diag(np.linalg.inv(data[0].T @ data[0]))))
    for patience in (None, 2):
        solver = ml.SGD(optax.sgd(10.0), validation=held_out, patience=patience)
        with pytest.warns(ml.ConvergenceWarning, match="blew up"):
            fit = ml.fit(SQUARES, np.zeros(4), data, solver=solver)
        assert fit.status == "not_converged" and np.isfinite(fit.params).all()
        assert len(fit.history) == len(fit.validation_history)


def test_a_run_that_is_plainly_short_costs_no_hessian(monkeypatch):
    for query in ("hessian", "products"):
        monkeypatch.delattr(Objective, query)
    assert train(validation=HELD_OUT).status == "stopped"


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 3},
        {"callback": lambda epoch, *_: epoch >= 6},
        {"model": DROPOUT},
        {"optimizer": optax.contrib.schedule_free_adamw(0.05)},
    ],
    ids=["patience", "callback", "keyed", "schedule-free"],
)
def test_resuming_ends_as_an_unbroken_run_does(options, tmp_path):
    options = {"validation": HELD_OUT} | options
    unbroken = train(**options)
    for epochs in (2, unbroken.steps - 1, 40, 40):
        resumed = train(**options, epochs=epochs, checkpoint=tmp_path / "run")
    assert resumed.message == unbroken.message
    for shown in ("params", "history", "validation_history"):
        assert_allclose(getattr(resumed, shown), getattr(unbroken, shown), rtol=1e-13)


def test_a_stopped_run_goes_on_if_it_is_asked_to_but_not_as_another(tmp_path):
    options = {"validation": HELD_OUT, "checkpoint": tmp_path / "run"}
    train(DROPOUT, callback=lambda *_: True, **options)
    train(DROPOUT, patience=1, **options)
    assert_array_equal(train(DROPOUT, **options).params, quietly(train, DROPOUT).params)
    for other in (None, TRAINING):
        with pytest.raises(ValueError, match="another validation set"):
            train(DROPOUT, **options | {"validation": other})
    with pytest.raises(ValueError, match="random keys"):
        train(LOGISTIC, **options)


def test_a_stopped_fit_is_saved_and_pickled(tmp_path):
    fit = train(validation=HELD_OUT, patience=2, callback=lambda *_: False)
    fit.save(tmp_path / "fit.npz")
    for stored in (ml.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit))):
        assert (stored.status, stored.solver.patience) == ("stopped", 2)
        assert_array_equal(stored.validation_history, fit.validation_history)
        with pytest.raises(ValueError, match="not stored"):
            ml.fit(LOGISTIC, START, TRAINING, solver=stored.solver)


def test_bad_options_are_refused():
    gap = HELD_OUT[0], np.where(np.arange(400) == 7, np.nan, HELD_OUT[1])
    for options, message in [
        ({"patience": 3}, "needs `validation`"),
        ({"validation": HELD_OUT, "patience": 0}, "at least 1"),
        ({"callback": 3}, "function of"),
        ({"validation": gap}, "`validation`.* row 7"),
        ({"validation": (X[:, :5], Y)}, "`validation`"),
        ({"validation": X}, "`validation`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            train(**options)
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    solver = ml.SGD(validation=(frame[["b", "a"]], Y))
    with pytest.raises(ValueError, match=r"`validation`.* in another order"):
        ml.fit(LOGISTIC, START[:2], (frame, Y), solver=solver)
    with pytest.raises(ValueError, match="follow one run"):
        ml.fit(LOGISTIC, START[:2], (frame, Y), solver=solver, starts=2)


@pytest.mark.parametrize("route", ["resident", "streamed"])
def test_each_row_step_and_part_has_a_fresh_key(route, tmp_path):
    """A step of this size adds each row's draw to its own parameter."""

    def nll(p, row, key):
        return -p[row] * (1 if key is None else jax.random.uniform(key))

    def run(seed):
        seen = [np.zeros(64)]
        solver = ml.SGD(
            optax.sgd(1 / 4), batch_size=16, epochs=3, callback=lambda _, p, __: seen.append(p)
        )
        with plan.forced(**ROUTES[route]):
            ml.fit(model, seen[0], data, solver=solver, seed=seed)
        return np.diff(seen, axis=0).ravel()

    np.save(tmp_path / "rows.npy", np.arange(64))
    model, data = ml.Model(nll, keyed=True), np.load(tmp_path / "rows.npy", mmap_mode="r")
    if route == "resident":
        model = ml.Model({"a": nll, "b": nll, "c": lambda p, key: 0.0}, keyed=True)
        data = {"a": np.arange(32), "b": np.arange(32, 64), "c": None}
    draws = np.concatenate([run(0), run(1)])
    assert len(np.unique(draws.round(10))) == 384 and draws.min() > 0 and draws.max() < 1
    assert_array_equal(run(0), draws[:192])


def test_there_is_no_key_outside_sgds_steps():
    data = classes()
    exact = ml.fit(LOGISTIC, np.zeros(4), data)
    assert DROPOUT.loss(exact.params, data) == pytest.approx(exact.loss)
    assert_allclose(ml.fit(DROPOUT, np.zeros(4), data).params, exact.params)
    assert ml.verify(ml.fit(DROPOUT, np.zeros(4), data, solver=ml.SGD()), exact.params)
    assert pickle.loads(pickle.dumps(DROPOUT)).keyed


@pytest.mark.parametrize("route", ["resident", "streamed"])
@pytest.mark.parametrize("solver", [ml.GD, ml.SGD])
def test_a_schedule_free_optimiser_returns_its_evaluation_parameters(solver, route):
    (design, y), free = cubic(100), optax.contrib.schedule_free_sgd(2e-3)
    with jax.enable_x64(True):
        state = free.init(beta := jnp.zeros(4))
        for _ in range(7):
            updates, state = free.update((design @ beta - y) @ design, state, beta)
            beta = beta + updates
        expected = np.asarray(optax.contrib.schedule_free_eval_params(state, beta))
    nested = optax.chain(optax.identity(), optax.partition({"free": free}, "free"))
    options = solver(nested, **{"steps" if solver is ml.GD else "epochs": 7})
    with plan.forced(**ROUTES[route]):
        fit = quietly(ml.fit, SQUARES, np.zeros(4), (design, y), solver=options)
    assert_allclose(fit.params, expected)
    assert fit.history[-1] == fit.loss == pytest.approx(np.sum((design @ expected - y) ** 2) / 2)


@pytest.mark.parametrize("solver", [ml.GD, ml.SGD])
@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lookahead(PLAIN, 5, 0.5), "lookahead"),
        (optax.chain(optax.clip(1.0), optax.contrib.sam(PLAIN, PLAIN, opaque_mode=True)), "sam"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "differentially_private"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_optimiser_that_cannot_be_driven_is_refused_by_name(solver, optimizer, name):
    with pytest.raises(TypeError, match=f"The optimiser .*{name}.* cannot be driven"):
        ml.fit(SQUARES, np.zeros(4), cubic(), solver=solver(optimizer))


ALIASES = [
    make
    for _, make in inspect.getmembers(optax, inspect.isfunction)
    if make.__module__.endswith(".alias") and "learning_rate" in inspect.signature(make).parameters
]


@pytest.mark.slow
@pytest.mark.parametrize("make", ALIASES)
def test_optaxs_own_optimisers_go_downhill(make):
    optimizer = make(learning_rate=1e-3, **{"key": 0} if make is optax.noisy_sgd else {})
    fit = quietly(ml.fit, SQUARES, np.ones(4), cubic(), solver=ml.SGD(optimizer, epochs=3))
    assert fit.history[-1] < fit.history[0]


def test_leaves_that_are_not_numbers_are_carried(tmp_path):
    def nll(p, x, y):
        return squares_nll(p["beta"], p["link"](x) if p["kind"] == "linked" else x, y)

    (design, y), model = cubic(), ml.Model(nll, ml.priors.normal(1.0))
    for link, kind, used in [
        (jnp.sin, "linked", np.sin(design)),
        (jnp.tanh, "linked", np.tanh(design)),
        (jnp.tanh, "plain", design),
    ]:
        init = {"link": link, "beta": np.zeros(4), "kind": kind, "nothing": None}
        fit, exact = ml.fit(model, init, (design, y)), ml.closed_form.least_squares(used, y, 1.0)
        assert_allclose(fit.params["beta"], exact)
        assert model.loss(fit.params, (design, y)) == pytest.approx(fit.loss)
    fit.save(tmp_path / "fit.npz")
    trees = fit.params, ml.sandwich(fit).stderr, ml.bootstrap(fit, 5).stderr, fit.conf_int()[0]
    assert all(tree | {"beta": 0} == init | {"beta": 0} for tree in trees)
    assert ml.verify(fit, init | {"beta": exact}) and fit.names[-1] == "beta[3]"
    assert ml.load(tmp_path / "fit.npz", model, (design, y)).params["kind"] == "plain"
    assert_allclose(ml.argmin(model, init, (design, y))[0]["beta"], exact, atol=1e-4)


def network_in(library):
    """A network with dropout, and how to call it."""
    if library == "equinox":
        eqx = pytest.importorskip("equinox")
        mlp = eqx.nn.MLP(30, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0))
        net = eqx.nn.Sequential([eqx.nn.Dropout(0.2), mlp])
        return net, lambda net, x, key: eqx.nn.inference_mode(net, key is None)(x, key=key)
    if library == "linen":
        nn = pytest.importorskip("flax.linen")

        class Layers(nn.Module):
            @nn.compact
            def __call__(self, x, key):
                x = nn.Dropout(0.2)(x, deterministic=key is None, rng=key)
                return nn.Dense(1)(jnp.tanh(nn.Dense(4)(x)))[0]

        return Layers().init(jax.random.key(0), START, None), Layers().apply
    # NNX imports JAX's private names, and so may not load beside the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.dropout = nnx.Dropout(0.2, rngs=rngs)
            self.inner, self.outer = nnx.Linear(30, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)

        def __call__(self, x, key):
            x = self.dropout(x, deterministic=key is None, rngs=key)
            return self.outer(jnp.tanh(self.inner(x)))[0]

    return Network(nnx.Rngs(0)), Network.__call__


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("library", ["equinox", "linen", "nnx"])
def test_a_module_is_trained_and_its_settings_are_not(library, dtype, tmp_path):
    net, call = network_in(library)

    def nll(net, x, y, key):
        return optax.sigmoid_binary_cross_entropy(call(net, x, key), y)

    solver = ml.SGD(optax.adamw(0.01), batch_size=32, epochs=8, validation=TRAINING)
    fit = ml.fit(ml.Model(nll, keyed=True), net, HELD_OUT, solver=solver, dtype=dtype)
    assert type(fit.params) is type(net) and len(fit.names) == 31 * 4 + 5
    assert fit.loss < 0.8 * fit.history[0]
    by_hand = jax.vmap(lambda x, y: nll(fit.params, x, y, None))(*TRAINING).mean()
    assert fit.validation_history[-1] == pytest.approx(float(by_hand), rel=1e-5)
    fit.save(tmp_path / "fit.npz")
    assert np.isin(
        fit.summary().to_dict()["estimate"], flat(ml.load(tmp_path / "fit.npz").params)
    ).all()
