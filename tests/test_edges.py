"""Optima where derivatives are NaN, on the edge of the support, or nowhere."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from jax.scipy.special import xlogy
from likelihoods import ROUTES, flat, quietly
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan

DOSES = [0, 0, 10, 30, 100, 300, 1000], [9.8, 10.3, 9.5, 8.4, 5.6, 2.1, 0.7]
RESPONSE = ml.Model(lambda p, x, y: (y - p[0] / (1 + (x / p[1]) ** p[2])) ** 2 / 2)
WAITS = np.array([3.2, 3.9, 4.4, 5.8, 7.1, 9.6])


@pytest.mark.parametrize("route", ROUTES)
def test_a_zero_dose(route):
    with plan.forced(**ROUTES[route]):
        fit = ml.fit(RESPONSE, np.ones(3), DOSES)
    assert_allclose(fit.params, [10.003357, 115.016524, 1.276934], rtol=1e-6)
    nearly = ml.fit(RESPONSE, fit.params, (np.maximum(DOSES[0], 1e-30), DOSES[1]))
    for ask in (lambda fit: fit, ml.sandwich):
        assert_allclose(ask(fit).stderr, ask(nearly).stderr, rtol=1e-7)
    assert ml.verify(fit)


@pytest.mark.parametrize("solver", [None, ml.LBFGS(), ml.GD(), ml.SGD()], ids=repr)
def test_censoring_at_zero_and_infinity(solver):
    def nll(p, lo, hi):
        return -jnp.log(jnp.exp(-((lo / p[0]) ** p[1])) - jnp.exp(-((hi / p[0]) ** p[1])))

    model, data = ml.Model(nll, constraints=ml.positive), ([0, 1, 2, 2, 4], [2, 3, 4, 5, np.inf])
    fit = ml.fit(model, np.ones(2), data, solver=solver)
    assert_allclose(fit.params, [3.283884, 2.289576], rtol=0.05 if solver == ml.SGD() else 1e-6)
    if solver is None:
        many = ml.fit_many(model, np.ones(2), tuple(np.tile(part, (3, 1)) for part in data))
        assert_allclose(many.params, np.tile(fit.params, (3, 1)))


def test_nan_in_a_branch_that_is_not_taken():
    rng = np.random.default_rng(0)
    X, y, seen = rng.normal(size=(50, 2)), rng.normal(size=50), rng.random(50) < 0.7
    X[~seen], y[~seen] = np.nan, np.nan
    model = ml.Model(lambda b, x, y, seen: jnp.where(seen, (y - x @ b) ** 2 / 2, 0))
    fit = ml.fit(model, np.zeros(2), (X, y, seen))
    assert_allclose(fit.params, np.linalg.lstsq(X[seen], y[seen])[0])
    assert_allclose(fit.cov, np.linalg.inv(X[seen].T @ X[seen]))


def test_nan_in_a_branch_inside_a_loop():
    def nll(mu, y):
        return jax.lax.scan(lambda s, y: (s + jnp.where(y == y, (y - mu) ** 2, 0), None), 0.0, y)[0]

    assert ml.fit(ml.Model(nll, joint=True), 0, [1, np.nan, 5]).params == pytest.approx(3)


def test_an_expected_count_of_zero():
    model = ml.Model(lambda r, t, y: r * t - xlogy(y, r * t), constraints=ml.positive)
    fit = ml.fit(model, 1, ([0, 1, 2.5], [0, 3, 4]))
    assert_allclose([fit.params, fit.stderr], [2, np.sqrt(7) / 3.5])


def test_an_infinite_slope_names_its_row():
    with pytest.raises(ValueError, match="theta is not finite in row 1"):
        ml.fit(ml.Model(lambda m, y: jnp.sqrt(y - m) + m**2), 2, [3, 2, 5])


def test_pareto():
    y = np.array([2, 2.3, 2.9, 3.4, 4.8, 7.5, 12, 31])
    nll = lambda p, y: -stats.pareto.logpdf(y, p["index"], scale=p["threshold"])  # noqa: E731
    fit = ml.fit(ml.Model(nll, constraints=ml.positive), {"index": 1, "threshold": 1}, y)
    assert (fit.status, fit.flagged) == ("boundary", ("threshold",))
    assert_allclose(flat(fit.params), [1.029366, 2], rtol=1e-6)
    assert_allclose(flat(fit.stderr), [1.029366 / np.sqrt(8), np.nan], rtol=1e-6)
    assert ml.verify(fit)
    lower, upper = ml.profile_interval(fit)
    assert upper["threshold"] == pytest.approx(2)
    ratios = np.array([lower["index"], upper["index"]]) / 1.029366
    assert_allclose(2 * len(y) * (ratios - 1 - np.log(ratios)), 1.959964**2, rtol=1e-4)


@pytest.mark.parametrize("shift", [0, -5, 1e6])
@pytest.mark.parametrize("scale", [1, 1e-4, 1e5])
def test_shifted_exponential_and_uniform(shift, scale):
    y = (WAITS + shift) * scale
    model = ml.Model(lambda p, y: -stats.expon.logpdf(y, **p), constraints={"scale": ml.positive})
    fit = ml.fit(model, {"loc": shift * scale, "scale": 1}, y)
    assert (fit.status, fit.flagged) == ("boundary", ("loc",))
    assert_allclose(flat(fit.params) / scale - [shift, 0], [3.2, 2.466667], rtol=1e-6)
    model = ml.Model(lambda p, y: -stats.uniform.logpdf(y, p[0], p[1] - p[0]))
    fit = ml.fit(model, (np.array([0, 20]) + shift) * scale, y)
    assert (fit.status, fit.flagged) == ("boundary", ("theta[0]", "theta[1]"))
    assert_allclose(fit.params / scale - shift, [3.2, 9.6], rtol=1e-7)


def test_a_gradient_method_that_a_wall_has_stopped_is_not_called_converged():
    model = ml.Model(lambda p, y: -stats.uniform.logpdf(y, p[0], p[1] - p[0]))
    fit = quietly(ml.fit, model, np.array([0, 20]), WAITS, solver=ml.LBFGS())
    assert fit.converged == np.allclose(fit.params, [3.2, 9.6], rtol=1e-3)


def test_a_wall_that_bounds_two_parameters():
    def nll(b, dose, y):
        risk = jnp.exp(b[0] + b[1] * dose)
        return jnp.where(risk > 1, jnp.inf, -xlogy(y, risk) - xlogy(10 - y, 1 - risk))

    oblique = ml.fit(ml.Model(nll), np.array([-1.0, 0]), ([0, 1, 2, 3], [2, 4, 7, 10]))
    assert (oblique.status, oblique.flagged) == ("boundary", ("theta[0]", "theta[1]"))
    assert_allclose(oblique.params, 0.462137 * np.array([-3, 1]), atol=1e-5)
    at_the_top = ml.Model(lambda b, dose, y: nll(b, dose - 3, y))
    fit = ml.fit(at_the_top, np.array([-1.0, 0]), ([0, 1, 2, 3], [2, 4, 7, 10]))
    assert (fit.status, fit.flagged) == ("boundary", ("theta[0]",))
    assert fit.params[1] == pytest.approx(0.462137, abs=1e-6)
    assert_allclose(oblique.stderr, fit.stderr[1] * np.array([3, 1]), rtol=1e-6)


def test_a_pole_is_no_wall():
    model = ml.Model(lambda loc, y: -stats.gamma.logpdf(y, 0.5, loc))
    assert not quietly(ml.fit, model, 0, WAITS).converged


def test_a_change_point():
    def nll(p, year, y):
        return -stats.poisson.logpmf(y, jnp.where(year < p["at"], p["before"], p["after"]))

    model = ml.Model(nll, constraints={"before": ml.positive, "after": ml.positive})
    data = np.arange(1950, 1970), [6, 4, 7, 5, 8, 5, 6, 4, 7, 6, 5, 7, 1, 0, 2, 1, 1, 0, 2, 1]
    for at in (1961.5, 1955.2):
        with pytest.warns(ml.ConvergenceWarning, match="step function of at"):
            fit = ml.fit(model, {"at": at, "before": 1, "after": 1}, data)
        assert (fit.status, fit.flagged) == ("not_converged", ("at",))


@pytest.mark.slow
def test_a_lognormal_that_tends_to_a_normal():
    def nll(p, y):
        log = jnp.log(y - p["loc"])
        return log - stats.norm.logpdf(log, jnp.log(p["scale"]), p["s"])

    model = ml.Model(nll, constraints={"s": ml.positive, "scale": ml.positive})
    y = [31, 38, 42, 45, 47, 49, 50, 52, 53, 55, 57, 60]
    fit = quietly(ml.fit, model, {"loc": 0, "s": 1, "scale": 1}, y)
    assert (fit.status, fit.flagged) == ("unbounded", ("loc", "s", "scale"))
    assert fit.loss == pytest.approx(41.872166, abs=1e-2)


@pytest.mark.slow
def test_a_truncated_normal_that_tends_to_an_exponential():
    def nll(p, y):
        return stats.norm.logsf(0, **p) - stats.norm.logpdf(y, **p)

    model, y = (
        ml.Model(nll, constraints={"scale": ml.positive}),
        [0.1, 0.2, 0.4, 0.5, 0.9, 1.3, 2.2, 6.4],
    )
    fit = quietly(ml.fit, model, {"loc": 0, "scale": 1}, y)
    assert (fit.status, fit.flagged) == ("unbounded", ("loc", "scale"))
    assert fit.loss == pytest.approx(11.243721, abs=1e-2)


def test_a_gamma_shape_that_collapses():
    nll = lambda p, y: -stats.gamma.logpdf(y, p["shape"], scale=p["mean"] / p["shape"])  # noqa: E731
    fit = quietly(
        ml.fit, ml.Model(nll, constraints=ml.positive), {"mean": 1, "shape": 1}, [2.5] * 3
    )
    assert (fit.status, fit.flagged) == ("unbounded", ("shape",))


# Shape parameters for those of JAX's continuous distributions that take a location and a scale.
SHAPES = {
    "beta": (2.0, 3.0),
    "chi2": (5.0,),
    "gamma": (3.0,),
    "pareto": (3.0,),
    "t": (5.0,),
    "truncnorm": (-1.0, 2.0),
}
FAMILIES = [
    name
    for name, family in vars(stats).items()
    if inspect.ismodule(family)
    and hasattr(family, "logpdf")
    and "scale" in inspect.signature(family.logpdf).parameters
]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_scale_of_each_distribution_in_jax(name):
    shapes, peer = SHAPES.get(name, ()), getattr(scipy.stats, name)
    y = peer.rvs(*shapes, scale=2.0, size=50, random_state=0)
    nll = lambda scale, y: -getattr(stats, name).logpdf(y, *shapes, scale=scale)  # noqa: E731
    fit = ml.fit(ml.Model(nll, constraints=ml.positive), 1.9 if name == "pareto" else 2.1, y)
    grid = fit.params * np.exp(np.linspace(-1, 1, 2001))
    losses = -peer.logpdf(y[:, None], *shapes, scale=grid).sum(axis=0)
    assert (np.argmin(losses), fit.loss) == (1000, pytest.approx(losses[1000]))


@pytest.mark.parametrize("name", ["gumbel_r", "gumbel_l"])
def test_gumbel(name):
    y = getattr(scipy.stats, name).rvs(3, 2, size=50, random_state=0)
    model = ml.Model(
        lambda p, y: -getattr(stats, name).logpdf(y, **p), constraints={"scale": ml.positive}
    )
    fit = ml.fit(model, {"loc": 0, "scale": 1}, y)
    assert_allclose(flat(fit.params), getattr(scipy.stats, name).fit(y), rtol=1e-7)


@pytest.mark.parametrize("groups", [5, 3000])
def test_walls_in_every_group(groups):
    rng = np.random.default_rng(groups)
    g, x = np.arange(groups).repeat(6), rng.normal(size=6 * groups)
    y = rng.normal(size=groups)[g] + rng.exponential(np.exp(0.3 * x))
    weights = np.tile([1, 1, 1, 1, 1, 0], groups)
    least, most = (f(y.reshape(-1, 6)[:, :5], axis=1) for f in (np.min, np.max))

    def shifted(p, g, x, y):
        return -stats.expon.logpdf(y, p["loc"][g], jnp.exp(p["slope"] * x))

    init = {"loc": np.full(groups, -10), "slope": 0}
    fit = ml.fit(ml.Model(shifted), init, (g, x, y), weights=weights)
    assert (fit.status, fit.flagged) == ("boundary", fit.names[:-1])
    assert_allclose(fit.params["loc"], least, atol=1e-9)
    scaled = weights * (y - least[g]) * np.exp(-fit.params["slope"] * x)
    assert scaled @ x == pytest.approx(weights @ x, abs=1e-5)
    assert fit.stderr["slope"] == pytest.approx((scaled @ x**2) ** -0.5)

    model = ml.Model(lambda p, g, y: -stats.uniform.logpdf(y, p[g, 0], p[g, 1] - p[g, 0]))
    fit = ml.fit(model, np.tile([-10, 40], (groups, 1)), (g, y), weights=weights)
    assert (fit.status, fit.flagged) == ("boundary", fit.names)
    assert_allclose(fit.params, np.column_stack([least, most]), atol=1e-9)


def test_too_many_walls_to_follow_are_not_called_an_escape():
    tops = np.linspace(1, 2, 400)
    model = ml.Model(lambda p, y: -stats.uniform.logpdf(y, 0, p).sum())
    fit = quietly(ml.fit, model, np.full(400, 5), np.outer([0.3, 1, 0.6], tops), solver=ml.LBFGS())
    assert fit.status == "not_converged"
    assert "edge" in fit.message


def test_a_threshold_where_the_density_is_infinite():
    def nll(p, y):
        return -stats.gamma.logpdf(y, p["shape"], p["loc"], p["scale"])

    model = ml.Model(nll, constraints={"shape": ml.positive, "scale": ml.positive})
    y = 3 + np.random.default_rng(0).gamma(0.6, size=500)
    fit = quietly(ml.fit, model, {"shape": 1.5, "loc": 0, "scale": 1}, y)
    assert (fit.status, fit.flagged) == ("unbounded", ("loc",))


def test_an_edge_in_a_select_whose_test_has_no_gradient():
    def nll(top, y):
        is_above = y > jax.lax.stop_gradient(top)
        return jnp.select([y < 0, is_above], [jnp.inf, jnp.inf], jnp.log(top))

    fit = ml.fit(ml.Model(nll), 5.0, [0.5, 1.0, 2.0])
    assert (fit.status, fit.params) == ("boundary", pytest.approx(2, rel=1e-12))
