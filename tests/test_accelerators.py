"""What is done for a GPU, run on the CPU's four devices."""

import gc
import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from likelihoods import (
    LOGISTIC,
    NORMAL,
    NORMAL_START,
    ROUTES,
    classes,
    irls,
    logistic_nll,
    objective_of,
    quietly,
)
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import data as tables
from mleap_jax import plan
from mleap_jax.common import full_precision
from mleap_jax.execution import kernels
from mleap_jax.execution.processes import Team
from mleap_jax.fitting import stacked
from mleap_jax.objective import stacks


@pytest.fixture
def accelerator(monkeypatch):
    """The CPU passes for one, with as much memory free as the test says."""
    device = SimpleNamespace(free=8e10)
    monkeypatch.setattr(Team, "on_cpu", False)
    monkeypatch.setattr(Team, "free_memory", property(lambda _: device.free))
    monkeypatch.setattr(tables, "_workable", lambda array, _: array)
    return device


@contextmanager
def executables():
    """Each program that is compiled within the block, with its name."""
    found, compile_kernel = [], kernels._compile

    def recording(function, args, options):
        jitted = compile_kernel(function, args, options)
        found.append((function.func.__name__, jitted.lower(*args).compile()))
        return jitted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_compile", recording)
        yield found


def test_a_process_asks_only_its_own_devices(monkeypatch):
    class Device:
        platform = "gpu"

        def __init__(self, process_index, used):
            self.process_index, self.used = process_index, used

        def memory_stats(self):
            assert self.process_index == 1
            return {"bytes_limit": 100, "bytes_in_use": self.used}

    monkeypatch.setattr(jax, "Device", Device)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(Team, "largest", lambda _, value: value)
    team = Team(devices := [Device(0, 0), Device(1, 10), Device(1, 30)])
    assert team.first is devices[1] and team.free_memory == 70


@pytest.mark.parametrize("lookup", [lambda a, g: a[g], jnp.take], ids=["index", "take"])
def test_two_groups_on_millions_of_float32_rows(lookup, accelerator):
    group = np.arange(4_000_000, dtype=np.int32) % 2
    y = np.random.default_rng(0).random(len(group), np.float32) < 0.3 + 0.4 * group
    model = ml.Model(lambda a, g, y: jnp.logaddexp(0, lookup(a, g)) - y * lookup(a, g))
    fit = ml.fit(model, np.zeros(2), (group, y), dtype="float32", solver=ml.Newton())
    share = y.reshape(-1, 2).mean(axis=0)
    stderr = (2e6 * share * (1 - share)) ** -0.5
    assert_allclose((fit.params - np.log(share / (1 - share))) / stderr, 0, atol=0.01)
    assert_allclose(fit.stderr, stderr, rtol=1e-4)


def decay(p, x, y):
    def step(level, _):
        return level + 0.002 * jnp.tanh(p[0] * x - p[1] * level), None

    return (y - jax.lax.scan(step, 0 * x, length=500)[0]) ** 2 / 2


class Compiled(Exception):
    """Ends a fit whose first program is all that is wanted."""


@pytest.mark.parametrize("many", [False, True])
def test_a_long_loop_is_given_fewer_rows_at_once(many, accelerator, monkeypatch):
    def measured(function, args, _):
        analysis = jax.jit(function).lower(*args).compile().memory_analysis()
        raise Compiled(analysis.temp_size_in_bytes)

    monkeypatch.setattr(kernels, "_compile", measured)
    # On threads, the next stack would begin in earnest once the patch is gone.
    monkeypatch.setattr(stacked, "in_parallel", lambda task, count, _: map(task, range(count)))
    data = tuple(np.ones((2, 10_000, 100) if many else (2, 1_000_000)))
    with pytest.raises(Compiled) as caught, full_precision():
        if many:
            ml.fit_many(ml.Model(decay), np.ones(2), data)
        objective_of(ml.Model(decay), np.ones(2), data).hessian(np.ones(2))
    assert 2**27 < caught.value.args[0] < 2**33


def test_a_stack_holds_only_so_many_fits(accelerator):
    with full_precision():
        model = ml.Model(NORMAL.nll)
        objective, fits = objective_of(model, NORMAL_START, np.ones(2)), 1_000_000
        rows = ml.fitting.problem.Dataset.of(model._parts, np.ones(2 * fits))
        ragged = stacks.RaggedSets(rows, [np.arange(2 * fits) // 2], fits, objective)
        for packing in (stacks.Resamples(None, fits, objective), ragged):
            assert 2**13 < packing.slots <= 2**15
            assert np.array_equal(np.concatenate(packing.members), np.arange(fits))


def test_numpy_columns_beside_a_jax_array_are_streamed_if_they_do_not_fit(accelerator):
    (X, y), model = classes(20_000), ml.Model(logistic_nll)
    accelerator.free = X.nbytes / 2
    with full_precision():
        for data, streamed in [((X, jnp.asarray(y)), True), ((jnp.asarray(X), y), False)]:
            assert objective_of(model, np.zeros(4), data).plan.streamed == streamed
            with plan.forced(engine=plan.Engine.XLA):
                assert_allclose(ml.fit(model, np.zeros(4), data).params, irls(X, y)[0], atol=1e-9)


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("solver", [None, ml.SGD(optax.sgd(1e-5), epochs=1)])
def test_cross_validation_makes_no_copies_on_the_device(solver, accelerator, monkeypatch):
    (X, y), run, peak = classes(20_001, columns=20), kernels.Kernels.run, []
    X, weights = X.astype(np.float32), np.sign(np.arange(len(y)))
    X[0] = np.nan

    def held():
        sizes = {each.unsafe_buffer_pointer(): each.nbytes for each in jax.live_arrays()}
        return sum(sizes.values())

    def path(data):
        model = ml.Model(logistic_nll, ml.priors.normal(1.0))
        options = {"folds": 2, "weights": weights, "solver": solver}
        return quietly(ml.fit_path, model, np.zeros(20), data, [1.0], **options).cv_loss

    monkeypatch.setattr("mleap_jax.objective.likelihood.DEVICE_CHUNK", 2**15)
    with plan.forced(**ROUTES["resident"]):
        expected, placed = path((X, y)), jnp.asarray(X)
        monkeypatch.setattr(
            kernels.Kernels, "run", lambda *a, **k: peak.append(held()) or run(*a, **k)
        )
        gc.collect()
        before = held()
        assert_allclose(path((placed, y)), expected, rtol=1e-9)
    assert max(peak) - before < X.nbytes  # y, the weights of each fold, and SGD's shuffle


SOLVERS = [None, ml.LBFGS(), ml.GD(), ml.SGD(), ml.SGD(optax.adam(0.01), epochs=2)]


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("streamed", [False, True])
def test_nothing_runs_on_a_device_that_was_not_named(streamed):
    model, data = ml.Model(logistic_nll, ml.priors.normal(1.0)), classes(500)
    chosen = jax.devices()[2:3]
    with executables() as found, plan.forced(**ROUTES["resident"] | {"streamed": streamed}):
        for solver in SOLVERS[2:][::-1] if streamed else SOLVERS[:2]:
            fit = quietly(ml.fit, model, np.zeros(4), data, solver=solver, devices=chosen)
        ml.sandwich(fit)
        ml.fit_many(model, np.zeros(4), data, by=np.arange(500) % 2, devices=chosen)
    used = {
        d for _, each in found for s in jax.tree.leaves(each.output_shardings) for d in s.device_set
    }
    assert used == set(chosen)


@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("named", [None, 4, 1])
def test_data_that_are_sharded_already(named, ambient):
    (X, y), mesh = classes(400), jax.make_mesh((4,), ("data",))
    X, devices = X.astype(np.float32), named and jax.devices()[:named]
    sharded = jax.device_put((X, y > 0), NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh if ambient else None):
        fit = ml.fit(LOGISTIC, np.zeros(4), sharded, devices=devices)
        robust = ml.sandwich(fit).stderr
    assert_allclose((fit.params, fit.stderr), irls(X.astype(float), y), atol=1e-9)
    assert_allclose(robust, ml.sandwich(ml.fit(LOGISTIC, np.zeros(4), (X, y))).stderr)


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("optimizer", [optax.noisy_sgd(1e-3, key=1), None], ids=["given", "none"])
def test_sgds_loops_have_known_trip_counts(optimizer, streamed, request):
    solver, data = ml.SGD(optimizer, batch_size=3, epochs=2), classes(1000)
    fit = partial(quietly, ml.fit, init=np.zeros(4), data=data, solver=solver)
    with plan.forced(**ROUTES["resident"] | {"streamed": streamed}):
        on_cpu = fit(model=ml.Model(logistic_nll))
        request.getfixturevalue("accelerator")
        with executables() as found:
            on_device = fit(model=ml.Model(logistic_nll))
    loops = [line for _, each in found for line in re.findall(r" while\(.*", each.as_text())]
    assert "_fold" in dict(found) and loops and all("known_trip_count" in line for line in loops)
    if streamed:  # which mixes the rows in another order
        assert on_device.loss < on_device.history[0]
    else:
        assert_allclose(on_device.params, on_cpu.params, rtol=1e-10)


@jax.custom_jvp
def softplus(e):
    return jnp.logaddexp(0, e)


@jax.custom_jvp
def sigmoid(e):
    return jax.nn.sigmoid(e)


softplus.defjvps(lambda change, _, e: change * sigmoid(e) * jnp.ones(2).mean())
sigmoid.defjvps(lambda change, s, _: change * s * (np.ones(1) - s)[0])


@jax.custom_vjp
def softplus_backwards(e):
    return softplus(e)


softplus_backwards.defvjp(
    lambda e: (softplus(e), e * jnp.ones(1)), lambda e, slope: (slope * sigmoid(e) @ jnp.ones(1),)
)


def in_a_loop(e):
    return jax.lax.map(softplus, e[None])[0]


@pytest.mark.parametrize("function", [softplus, softplus_backwards, in_a_loop])
def test_custom_derivatives_in_float32(function):
    model, data = ml.Model(lambda beta, x, y: function(x @ beta) - y * (x @ beta)), classes()
    fit = ml.fit(model, np.zeros(4), data, dtype="float32")
    assert_allclose((fit.params, fit.stderr), irls(*data), atol=1e-4)
    assert "differences" not in str(fit.summary())
