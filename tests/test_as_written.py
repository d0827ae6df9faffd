"""The function that is fitted is the one that was written, on every route."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import counted
from jax import lax
from jax.scipy import special, stats
from likelihoods import ROUTES, SCALE, cubic, flat
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan

SAMPLE = np.array([1.0, 2, 4, 8, 9, 11, 12, 15, 20, 21, 30])


def through_origin(z, y):
    return z @ y / (z @ z)


def slope_on(feature, **options):
    return ml.Model(lambda b, t, y: (y - b * feature(t)) ** 2 / 2, **options)


def test_each_fit_sees_what_is_closed_over_now():
    def check_loss(m, y):
        return jnp.maximum(tau * (y - m), (tau - 1) * (y - m))

    model, found = ml.Model(check_loss), []
    for tau in (0.1, 0.9):
        found.append(float(ml.fit(model, 0, SAMPLE).params))
        assert model.loss(0.0, SAMPLE) == pytest.approx(tau * SAMPLE.sum())
    assert found == pytest.approx([2, 21])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("form", ["plain", "jit", "scan", "prior"])
def test_an_array_that_is_changed_in_place(form, dtype):
    shift = np.array([1.0, 2.0])

    def step(total, _):
        return total + jnp.sum(shift), None

    offset = {
        "plain": lambda: jnp.sum(shift),
        "prior": lambda: 0,
        "jit": jax.jit(lambda: jnp.sum(shift * 1)),
        "scan": lambda: lax.scan(step, 0.0, length=1)[0],
    }[form]
    prior = (lambda m: m * (-11 * shift).sum()) if form == "prior" else None
    model = ml.Model(lambda m, y: (y - m - offset()) ** 2 / 2, prior)
    first = ml.fit(model, 0, SAMPLE, dtype=dtype)
    assert ml.fit(model, 0, SAMPLE, dtype=dtype).params == first.params
    shift[0] = 5
    second = ml.fit(model, 0, SAMPLE, dtype=dtype)
    assert_allclose([first.params, second.params], SAMPLE.mean() - np.array([3, 7]), rtol=1e-5)
    # The earlier fit keeps its own.
    limits = np.array(ml.profile_interval(first))
    assert_allclose(limits, first.params + np.array([-1, 1]) * 1.959964 / 11**0.5, rtol=1e-4)


def test_an_unchanged_closure_compiles_nothing():
    weights = np.arange(4.0)
    helper = jax.jit(lambda beta: beta * (1 + weights))
    model = ml.Model(lambda beta, x, y: (y - x @ helper(beta)) ** 2)
    with plan.forced(**ROUTES["resident"]):
        ml.fit(model, np.zeros(4), cubic(seed=0))
        with counted() as compilations:
            ml.fit(model, np.zeros(4), cubic(seed=1))
    assert not compilations


def test_dicts_keep_the_users_order():
    def nll(p, row):
        y, shift = row.values()
        return -stats.norm.logpdf(y - shift, *p.values())

    model, data = ml.Model(nll, constraints={"deviation": ml.positive}), {"y": SAMPLE}
    data["shift"] = np.ones(11)
    fit = ml.fit(model, {"mu": 0, "deviation": 1}, data)
    expected = {"mu": SAMPLE.mean() - 1, "deviation": SAMPLE.std()}
    assert fit.params == pytest.approx(expected)
    assert model.loss(expected, data) == pytest.approx(fit.loss)
    assert ml.delta(fit, lambda p: next(iter(p.values())))[0] == pytest.approx(expected["mu"])
    assert ml.argmin(model, {"mu": 9.0, "deviation": 9.0}, data)[0]["mu"] == pytest.approx(
        expected["mu"], 1e-3
    )


@pytest.mark.parametrize(
    ("feature", "t"),
    [
        (lambda t: jnp.floor(t / 0.1), np.arange(10) / 10),
        (lambda t: (t / 0.1 >= 3) + (t * 0.1 * 10 > 0.7) + 1.0, np.arange(10) / 10),
        (lambda t: jnp.floor(jnp.log(t) / np.log(10)), 10.0 ** np.arange(10)),
    ],
    ids=["floor", "comparison", "logarithm"],
)
def test_a_threshold_is_met_alike_on_every_route(feature, t):
    model, y = slope_on(feature), np.arange(10.0) ** 2
    with jax.enable_x64(True):
        z = np.asarray(jax.jit(feature)(t))
        assert model.loss(1.0, (t, y)) == pytest.approx(np.sum((y - z) ** 2) / 2)
    for route in ("host", "resident"):
        with plan.forced(**ROUTES[route]):
            fit = ml.fit(model, 0, (t, y))
            assert fit.params == pytest.approx(through_origin(z, y))
            scores = z * (y - fit.params * z)
            assert ml.sandwich(fit).stderr == pytest.approx(np.linalg.norm(scores) / (z @ z))
            assert_allclose(ml.predict(fit, lambda b, t: b * feature(t), t).value, fit.params * z)


def test_integer_arithmetic_is_exact():
    t = 1_700_000_000 + np.arange(0, 700, 7)
    y = 0.1 * (t % 60) + np.resize([0.3, -0.3], 100)
    fit = ml.fit(slope_on(lambda t: t - (t // 60) * 60), 0, (t, y), dtype="float32")
    assert fit.params == pytest.approx(through_origin(t % 60, y), 1e-5)


@pytest.mark.parametrize(
    "cube",
    [
        lambda x: lax.scan(lambda _, x: (None, x**3), None, x[None])[1][0],
        lambda x: lax.cond(x > 0, lambda: x**3, lambda: x),
        jax.checkpoint(lambda x: x**3),
        lambda x: lax.fori_loop(0, 2, lambda _, power: power * x, x),
    ],
    ids=["scan", "cond", "checkpoint", "loop"],
)
def test_an_integer_product_does_not_wrap_in_any_body(cube):
    x, y = 3_500_000 + 1000 * np.arange(11), SAMPLE
    fit = ml.fit(slope_on(lambda x: cube(x) / 1e19), 0, (x, y))
    assert fit.params == pytest.approx(through_origin(x**3.0 / 1e19, y))


def test_a_negative_power_of_an_integer():
    k, y = np.arange(-2, 2), SAMPLE[:4]
    fit = ml.fit(slope_on(lambda k: 10**k), 0, (k, y))
    assert fit.params == pytest.approx(through_origin(10.0**k, y))


def test_a_function_applied_in_place():
    X, y = cubic()
    model = ml.Model(lambda b, x, y: (y - x.at[2].apply(jnp.log) @ b) ** 2)
    logged = np.column_stack([X[:, :2], np.log(X[:, 2]), X[:, 3]])
    assert_allclose(ml.fit(model, np.zeros(4), (X, y)).params, np.linalg.lstsq(logged, y)[0])


def test_argmin_does_not_round_unix_times_away():
    t = 1.7e9 + np.arange(100.0)
    model = ml.Model(lambda p, t, y: (y - p[0] - p[1] * (t - 1.7e9)) ** 2)
    data = t, 0.5 * np.arange(100) + np.resize([1, -1], 100)
    with pytest.raises(ValueError, match="float32 cannot hold"):
        ml.argmin(model, np.zeros(2), data)
    assert not jax.jit(lambda data: ml.argmin(model, np.zeros(2), data)[1])(data)


def gaussian_evidence(precision, y):
    """Of y = u + standard noise, where u's log-density is −uᵀ precision u / 2."""
    whole = precision + np.eye(len(y))
    return (y @ np.linalg.solve(whole, y) - y @ y - np.linalg.slogdet(whole)[1]) / 2 + len(
        y
    ) * np.log(2 * np.pi) / 2


@pytest.mark.parametrize("order", [1, -1])
def test_latent_links_of_two_shapes(order):
    def density(p):
        sums = [p["u"].sum(), p["u"].sum(1)][::order]
        return -((p["u"] ** 2).sum() + sum((each**2).sum() for each in sums)) / 2

    y = np.random.default_rng(0).normal(size=20)
    model = ml.Model(
        lambda p, k, y: (y - p["u"].ravel()[k]) ** 2 / 2, latent=ml.Latent("u", density)
    )
    fit = ml.fit(model, {"u": np.zeros((2, 10))}, (np.arange(20), y))
    precision = np.eye(20) + 1 + np.kron(np.eye(2), np.ones((10, 10)))
    assert fit.loglik == pytest.approx(gaussian_evidence(precision, y))


def test_gammaln_of_a_scalar_latent_variable():
    def nll(p, y):
        return special.gammaln(p["a"]) - (p["a"] - 1) * jnp.log(y) + y

    latent = ml.Latent("a", lambda p: stats.norm.logpdf(p["a"], 5, 3))
    fit = ml.fit(ml.Model(nll, latent=latent), {"a": 2.0}, SAMPLE)
    a = float(fit.params["a"])
    slope = 11 * special.digamma(a) - np.log(SAMPLE).sum() + (a - 5) / 9
    assert fit.converged and abs(slope) < 1e-4


PROBIT = """
import numpy as np, mleap_jax as ml
from jax.scipy import stats
signs = np.where(np.arange(24_000) % 3, 1.0, -1.0)
group = np.arange(24_000) // 3
nll = lambda p, g, s: -stats.norm.logcdf(s * (p["a"] + p["u"][g])).sum()
latent = ml.Latent("u", lambda p: stats.norm.logpdf(p["u"]).sum())
model = ml.Model(nll, joint=True, latent=latent)
fits = [
    ml.fit(model, {"a": 0.0, "u": np.zeros(n)}, (group[: 3 * n], signs[: 3 * n])) for n in (8000, 1)
]
assert abs(fits[0].params["a"] - fits[1].params["a"]) < 1e-6
"""


@pytest.mark.slow
@pytest.mark.each_jax
@pytest.mark.parametrize("flags", ["", "JAX_CUSTOM_JVP3 JAX_CUSTOM_VJP3 JAX_REMAT3"])
def test_independent_effects_in_a_joint_probit(flags):
    environment = os.environ | dict.fromkeys(flags.split(), "1")
    result = subprocess.run([sys.executable, "-c", PROBIT], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    "limits", [(-1e16, np.inf), (-np.inf, 1e16), (-1e30, 1e30), (-1e300, 1e300), (0, 1e16)]
)
def test_a_far_limit_costs_no_digits(limits):
    def nll(p, y):
        return -stats.norm.logpdf(y, p["mu"], p["sigma"])

    model = ml.Model(nll, constraints=SCALE | {"mu": ml.interval(*limits)})
    fit = ml.fit(model, {"mu": 1, "sigma": 1}, SAMPLE)
    assert_allclose(flat(fit.params), [SAMPLE.mean(), SAMPLE.std()], rtol=1e-7)
    assert fit.stderr["mu"] == pytest.approx(SAMPLE.std() / 11**0.5, 1e-5)
    lower, upper = fit.conf_int(constrained=True)
    assert 5 < lower["mu"] < SAMPLE.mean() < upper["mu"] < 20


def test_float32_does_not_round_a_duration_away():
    start, length = 1.7e9 + 1e5 * np.arange(11), SAMPLE
    model = ml.Model(lambda rate, start, end: rate * (end - start) - jnp.log(rate))
    with pytest.raises(ValueError, match=r"cannot hold data\[1\] − data\[0\]"):
        ml.fit(model, 0.1, (start, start + length), dtype="float32")


def test_the_loss_within_shard_map():
    model, codes = ml.Model(lambda a, g, y: (y - a[g]) ** 2 / 2), np.arange(11) % 2
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.sharding.PartitionSpec

    @jax.shard_map(mesh=mesh, in_specs=(spec(), spec("rows")), out_specs=spec())
    def loss(a, data):
        return lax.psum(model.loss(a, data), "rows")

    slope = jax.grad(loss)(jnp.zeros(2), (jnp.array(codes), jnp.array(SAMPLE)))
    assert_allclose(slope, -np.bincount(codes, SAMPLE))
