"""The kinds of fault that users of other fitting tools report, and the right result for each."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import stats
from jax.scipy.special import gammaincc
from likelihoods import (
    BERNOULLI,
    LOGISTIC,
    MIXTURE,
    NORMAL,
    NORMAL_START,
    OVERDISPERSED,
    POISSON,
    REGRESSION,
    REGRESSION_START,
    SCALE,
    SQUARES,
    classes,
    cubic,
    flat,
    irls,
    negative_binomial_nll,
    normal_nll,
    with_intercept,
)
from numpy.testing import assert_allclose

import mleap_jax as ml

SEPARATED = with_intercept([-3, -2, -1, 1, 2, 3]), [0, 0, 0, 1, 1, 1]
UNDERDISPERSED = [2, 3, 2, 3, 2, 3]
UNTUNED = [None, ml.LBFGS(), ml.GD(), ml.SGD(epochs=200)]
each_solver = pytest.mark.parametrize("solver", UNTUNED, ids=lambda s: type(s).__name__)


def failing(status, *args, match=None, **options):
    with pytest.warns(ml.ConvergenceWarning, match=match):
        fit = ml.fit(*args, **options)
    assert (fit.status, fit.converged) == (status, False)
    assert np.isfinite(flat(fit.params)).all()
    return fit


@each_solver
def test_overflow_on_the_way(solver):
    data = with_intercept([0, 0, 0, 0, 1, 1]), [1, 2, 3, 2, 40000, 50000]
    if isinstance(solver, ml.SGD):
        solver = ml.SGD()
    fit = ml.fit(POISSON, np.zeros(2), data, solver=solver)
    assert_allclose(fit.params, np.log([2, 22500]), atol=0.03 if solver == ml.SGD() else 1e-6)


def test_counts_so_large_that_each_term_cancels():
    y = np.array([1e9, 1.0001e9, 3e9, 3.0002e9])
    fit = ml.fit(POISSON, np.zeros(2), (with_intercept([0, 0, 1, 1]), y))
    assert_allclose(fit.params, np.log([y[:2].mean(), y[2:].sum() / y[:2].sum()]), rtol=1e-10)


@pytest.mark.parametrize("solver", [None, ml.LBFGS()])
def test_optimum_at_a_limit(solver):
    fit = ml.fit(OVERDISPERSED, {"mu": 1, "a": 1}, UNDERDISPERSED, solver=solver)
    assert (fit.status, fit.flagged, fit.converged) == ("boundary", ("a",), True)
    assert_allclose(
        [fit.params["mu"], fit.stderr["mu"]], [2.5, np.sqrt(2.5 / 6)], rtol=1e-4 if solver else 1e-7
    )
    poisson = scipy.stats.poisson.logpmf(UNDERDISPERSED, 2.5).sum()
    assert fit.loglik == pytest.approx(poisson, abs=1e-6 if solver is None else 1e-4)
    assert np.isnan(fit.stderr["a"])


def test_lbfgs_does_not_chase_rounding_beside_a_limit():
    for mu in np.linspace(0.5, 4, 20):
        fit = ml.fit(
            OVERDISPERSED, {"mu": mu, "a": 1}, UNDERDISPERSED, solver=ml.LBFGS(max_steps=150)
        )
        assert fit.status == "boundary"
        assert fit.steps < 150


@pytest.mark.parametrize("outcome", [0, 1])
def test_probability_at_either_limit(outcome):
    fit = ml.fit(BERNOULLI, 0.5, [outcome] * 10)
    assert fit.status == "boundary"
    assert fit.params == pytest.approx(outcome, abs=1e-9)


@pytest.mark.parametrize("absent", [0, 2])
def test_simplex_at_a_limit_keeps_the_other_errors(absent):
    model = ml.Model(lambda p, y: -jnp.log(p[y]), constraints=ml.simplex)
    seen = np.delete([0, 1, 2], absent)
    fit = ml.fit(model, np.ones(3) / 3, np.repeat(seen, [3, 7]))
    assert (fit.status, fit.flagged) == ("boundary", (f"theta[{absent}]",))
    assert_allclose(fit.stderr[seen], np.sqrt(0.3 * 0.7 / 10), rtol=1e-6)


def test_a_constrained_parameter_that_goes_to_infinity():
    model = ml.Model(lambda p, y: negative_binomial_nll(y, **p), constraints=ml.positive)
    fit = failing("unbounded", model, {"mu": 1, "size": 1}, UNDERDISPERSED)
    assert fit.flagged == ("size",)


@each_solver
def test_separation(solver):
    fit = failing("unbounded", LOGISTIC, np.zeros(2), SEPARATED, solver=solver, match="separated")
    assert "theta[1]" in fit.flagged
    assert solver is not None or fit.flagged == ("theta[1]",)


@pytest.mark.parametrize(
    "nll",
    [
        lambda b, x, y: jnp.log(1 + jnp.exp(x @ b)) - y * (x @ b),
        lambda b, x, y: -stats.bernoulli.logpmf(y, jax.nn.sigmoid(x @ b)),
    ],
    ids=["log", "logpmf"],
)
def test_separation_in_a_likelihood_that_overflows(nll):
    X, _ = classes()
    X[:, 1] += 0.2 * np.sign(X[:, 1])  # with no gap, the value itself overflows too soon to tell
    assert "theta[1]" in failing("unbounded", ml.Model(nll), np.zeros(4), (X, X[:, 1] > 0)).flagged


@pytest.mark.parametrize("gap", [1e-4, 1e-6])
def test_classes_that_barely_separate(gap):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(200), rng.normal(size=(200, 2))])
        normal = rng.normal(size=3)
        X[:6, 1] += (gap * (-1) ** np.arange(6) - X[:6] @ normal) / normal[1]
        failing("unbounded", LOGISTIC, np.zeros(3), (X, X @ normal > 0))


def test_a_wall_is_not_an_unbounded_loss():
    model = ml.Model(lambda top, y: -stats.uniform.logpdf(y, 0, top), constraints=ml.positive)
    fit = ml.fit(model, 10, [1, 2, 6])
    assert (fit.status, fit.params) == ("boundary", pytest.approx(6))


def test_a_flat_direction_is_not_drifted_along():
    model = ml.Model(lambda w, x, y: -jax.nn.log_softmax(x @ w)[y])
    fit = failing("not_identified", model, np.zeros((4, 3)), (classes()[0], np.arange(200) % 3))
    assert np.abs(fit.params).max() < 1e3


def test_partial_separation_keeps_what_is_estimable():
    X, y = classes()
    X[:, 3], y[:10] = np.arange(200) < 10, 1
    fit = failing("unbounded", LOGISTIC, np.zeros(4), (X, y))
    assert fit.flagged == ("theta[3]",)
    beta, stderr = irls(X[10:, :3], y[10:])
    assert_allclose(fit.params[:3], beta, rtol=1e-6)
    assert_allclose(fit.stderr, [*stderr, np.nan], rtol=1e-6)


@pytest.mark.parametrize("value", [4, 0, 0.1, -1e6])
def test_collapsing_variance(value):
    assert failing("unbounded", NORMAL, NORMAL_START, [value] * 3).flagged == ("sigma",)


def test_variance_collapsing_on_an_exact_regression():
    X, _ = cubic()
    fit = failing("unbounded", REGRESSION, REGRESSION_START, (X, X @ [0.1, 2.3, -1.7, 0.9]))
    assert fit.flagged == ("sigma",)


def test_collapsing_variance_on_a_scale_of_the_users_own():
    model = ml.Model(lambda p, y: -stats.norm.logpdf(y, p["mu"], jnp.exp(p["log_sd"])))
    assert failing("unbounded", model, {"mu": 0, "log_sd": 0}, [4, 4, 4]).flagged == ("log_sd",)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_extreme_units_are_no_collapse(scale):
    fit = ml.fit(NORMAL, NORMAL_START, scale * np.array([1.0, 2.0, 6.0]))
    assert_allclose(flat(fit.params), scale * np.array([3, np.sqrt(14 / 3)]), rtol=1e-9)


def test_a_nearly_exact_fit_with_correlated_parameters():
    # Rounding decides where the solver stops, so this takes many starts.
    rng, t = np.random.default_rng(0), np.linspace(0, 1.15, 24)
    truth = np.array([0.1, 1, 0.9, 3, 1.5, 5])
    y = np.exp(-np.outer(t, truth[1::2])) @ truth[::2] + 1e-13 * rng.normal(size=len(t))

    def squares(b, t, y):
        return (y - sum(b[k] * jnp.exp(-b[k + 1] * t) for k in (0, 2, 4))) ** 2 / 2

    model = ml.Model(squares)
    for _ in range(60):
        fit = ml.fit(model, truth * rng.uniform(0.99, 1.01, 6), (t, y))
        assert fit.status == "converged"
        assert_allclose(fit.params, truth, rtol=1e-7)


def test_a_perfect_fit_is_no_alarm():
    fit = ml.fit(POISSON, np.zeros(2), (with_intercept([0, 1]), [2, 8]))
    assert_allclose(fit.params, np.log([2, 4]), rtol=1e-12)
    X, _ = cubic()
    for beta in ([1.0, 2.0, 3.0, 4.0], np.zeros(4)):
        assert_allclose(ml.fit(SQUARES, np.ones(4), (X, X @ beta)).params, beta, atol=1e-12)


@each_solver
def test_repeated_column(solver):
    X, y = classes()
    X[:, 3] = X[:, 1]
    fit = failing("not_identified", LOGISTIC, np.zeros(4), (X, y), solver=solver)
    assert fit.flagged == ("theta[1]", "theta[3]")
    stderr = irls(X[:, :3], y)[1]
    assert_allclose(fit.stderr, [stderr[0], np.nan, stderr[2], np.nan], rtol=1e-6)


def test_curved_ridge_and_unused_parameter():
    X, y = cubic()
    model = ml.Model(lambda p, x, y: (y - p["c"] - p["a"] * p["b"] * x[1]) ** 2 / 2)
    fit = failing("not_identified", model, {"a": 1, "b": 2, "c": 0, "idle": 0}, (X, y))
    assert fit.flagged == ("a", "b", "idle")
    assert fit.stderr["c"] == pytest.approx(np.linalg.inv(X[:, :2].T @ X[:, :2])[0, 0] ** 0.5)


def test_cubic_in_calendar_years_is_no_alarm():
    years = np.arange(1990.0, 2021.0)
    y = np.sin(years)
    fit = ml.fit(SQUARES, np.zeros(4), (np.vander(years, 4), y))
    centred = np.vander(years - 2005, 4)  # the leading coefficient does not depend on the origin
    assert fit.params[0] == pytest.approx(np.linalg.lstsq(centred, y)[0][0], rel=1e-6)
    assert fit.stderr[0] == pytest.approx(np.linalg.inv(centred.T @ centred)[0, 0] ** 0.5, rel=1e-5)


@pytest.mark.parametrize("sigma", [1.0, np.ones(2)], ids=["shared", "separate"])
@pytest.mark.parametrize(("centres", "start"), [((-4, 4), 0), ((50, 80), 0), ((0, 10), 5)])
def test_symmetric_start(sigma, centres, start):
    rng = np.random.default_rng(1)
    groups = rng.normal(centres, 1, (100, 2))
    init = {"weight": 0.5, "mu": np.full(2, start), "sigma": sigma}
    fit = ml.fit(MIXTURE, init, groups.ravel())
    assert_allclose(np.sort(fit.params["mu"]), groups.mean(axis=0), atol=0.01)


def test_saddle_at_the_start():
    model = ml.Model(lambda p, y: (y - p[0] * p[1]) ** 2 / 2, ml.priors.normal(1.0))
    assert_allclose(np.abs(ml.fit(model, np.zeros(2), [5.0]).params), 2)
    failing(
        "not_converged", model, np.zeros(2), [5.0], solver=ml.GD(optax.sgd(0.1)), match="saddle"
    )


def test_float32_data_are_fitted_in_float64():
    fit = ml.fit(NORMAL, {"mu": 1, "sigma": 1}, np.float32([1, 2, 6]))
    assert fit.params["mu"] == pytest.approx(3, abs=1e-13)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(("shape", "jitted"), [((2,), False), ((), False), ((2,), True)])
def test_closure_shared_with_the_users_float32_jit(shape, jitted):
    offset = np.full(shape, 0.1)

    def nll(mu, y):
        return jnp.sum((y - mu - offset) ** 2)

    own = jax.jit(nll)
    assert own(0.0, 1.0).dtype == np.float32
    model = ml.Model(own if jitted else nll)
    assert ml.fit(model, 0, [1.0, 2.0, 6.0]).params == pytest.approx(2.9, abs=1e-13)
    assert own(0.0, 1.0) == pytest.approx(0.81 * offset.size)
    assert jax.jit(lambda mu: nll(mu, 1.0))(0.0).dtype == np.float32
    assert model.loss(0.0, [1.0]) == pytest.approx(0.81 * offset.size)
    assert ml.fit(model, 0, [1.0, 2.0]).params == pytest.approx(1.4, abs=1e-13)


@pytest.mark.parametrize("solver", [None, ml.GD()])
@pytest.mark.parametrize(
    "loss",
    [
        lambda e, y: jnp.maximum(e, 0) + jnp.log1p(jnp.exp(-jnp.abs(e))) - y * e,
        lambda e, y: -dist.Bernoulli(logits=e).log_prob(y),
    ],
    ids=["by hand", "numpyro"],
)
def test_wrong_gradient_at_the_start(loss, solver):
    X, y = classes()
    fit = ml.fit(ml.Model(lambda b, x, y: loss(x @ b, y)), np.zeros(4), (X, y), solver=solver)
    assert_allclose([fit.params, fit.stderr], irls(X, y), rtol=1e-6)


@pytest.mark.slow
def test_no_second_derivative():
    times = np.random.default_rng(0).gamma(2.0, 1.5, 100)
    times, seen = np.minimum(times, 5), times < 5

    def nll(p, t, seen):
        density = stats.gamma.logpdf(t, p[0], scale=p[1])
        return -jnp.where(seen, density, jnp.log(gammaincc(p[0], t / p[1])))

    def peer(p):
        gamma = scipy.stats.gamma(p[0], scale=p[1])
        return -np.where(seen, gamma.logpdf(times), gamma.logsf(times)).sum()

    fit = ml.fit(ml.Model(nll, constraints=ml.positive), np.ones(2), (times, seen))
    best = scipy.optimize.minimize(peer, [2, 1], method="Nelder-Mead", tol=1e-10).x
    hessian = [
        [
            sum(a * b * peer(best + a * u + b * v) for a in (1, -1) for b in (1, -1)) / 4e-8
            for u in np.eye(2) * 1e-4
        ]
        for v in np.eye(2) * 1e-4
    ]
    assert_allclose(fit.params, best, rtol=1e-6)
    assert_allclose(fit.cov, np.linalg.inv(hessian), rtol=1e-4)
    assert "finite differences" in str(fit.summary())


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_narrow_integers(dtype):
    X, y = with_intercept([0, 0, 1, 1]), np.array([0, 3, 200, 255])
    narrow, wide = (ml.fit(POISSON, np.zeros(2), (X, y.astype(t))) for t in (dtype, float))
    assert narrow.loglik == pytest.approx(wide.loglik, rel=1e-13)
    signed = ml.Model(lambda mu, y: (2 * y - 1 - mu) ** 2)
    assert ml.fit(signed, 0, y.astype(dtype)).params == pytest.approx(2 * y.mean() - 1)


def test_response_as_a_column():
    X, y = classes()
    assert_allclose(ml.fit(LOGISTIC, np.zeros(4), (X, y[:, None])).params, irls(X, y)[0])


@pytest.mark.parametrize(
    ("model", "init", "data"),
    [
        (ml.Model(lambda p, y: -normal_nll(p, y), constraints=SCALE), NORMAL_START, [1, 2, 6]),
        (ml.Model(lambda *a: -LOGISTIC.nll(*a)), np.zeros(4), classes()),
        (ml.Model(lambda *a: -POISSON.nll(*a)), np.zeros(4), classes()),
        (ml.Model(lambda *a: -SQUARES.nll(*a)), np.zeros(4), cubic()),
        (ml.Model(lambda *a: -BERNOULLI.nll(*a), constraints=ml.unit_interval), 0.4, [0, 1, 1]),
    ],
    ids=["normal", "logistic", "poisson", "squares", "bernoulli"],
)
def test_sign_slip(model, init, data):
    failing("unbounded", model, init, data, match="sign")


def test_holding_a_parameter():
    fit = ml.fit(NORMAL, NORMAL_START, [1, 2, 6], fixed=["mu"])
    assert fit.params["sigma"] ** 2 == pytest.approx(41 / 3, rel=1e-12)
    assert (fit.params["mu"], fit.stderr["mu"]) == (0, 0)
    assert fit.aic == pytest.approx(2 - 2 * fit.loglik)


def test_results_are_on_the_users_scale():
    fit = ml.fit(BERNOULLI, 0.5, [1, 1] + [0] * 8)
    assert_allclose([fit.params, fit.stderr], [0.2, np.sqrt(0.016)], rtol=1e-10)


def test_the_loss_is_a_sum():
    model = ml.Model(SQUARES.nll, ml.priors.normal(1.0))
    assert_allclose(ml.fit(model, np.zeros(1), ([[1], [-1]], [3, -3])).params, 2, rtol=1e-12)


@pytest.mark.parametrize(
    ("penalty", "name"),
    [
        (lambda b: jnp.sort(b) @ np.arange(-150.0, 200, 100), "sort"),
        (lambda b: 500 * jnp.linalg.norm(b.reshape(2, 2), "nuc"), "singular values"),
    ],
)
def test_a_kink_that_is_not_solved_is_named(penalty, name):
    model = ml.Model(SQUARES.nll, lambda b: -penalty(b))
    failing("not_converged", model, np.arange(4.0), cubic(), match=f"`log_prior` uses `?{name}")


def test_more_starts_find_the_better_optimum():
    y = np.concatenate([np.full(3, -6.0), np.full(8, 6.0)]) + np.linspace(-0.1, 0.1, 11)
    model = ml.Model(lambda mu, y: -stats.cauchy.logpdf(y, mu))
    assert ml.fit(model, -6.0, y).params < 0
    first, second = (ml.fit(model, -6.0, y, starts=12, seed=3) for _ in range(2))
    assert first.params == second.params == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize("origin", [1e8, 1.7e9, 1e11])
def test_a_logistic_curve_in_unix_seconds_has_no_kink(origin):
    y, t = np.array([0, 0, 1, 0, 0, 1, 0, 1, 1, 1.0]), np.arange(10.0)
    model = ml.Model(
        lambda p, t, y: jnp.logaddexp(0, p["a"] + p["b"] * t) - y * (p["a"] + p["b"] * t)
    )
    fit = ml.fit(model, {"a": 0, "b": 0}, (origin + t, y))
    rounding = origin * np.finfo(float).eps  # of a + b t, in each row
    assert fit.converged and fit.params["b"] == pytest.approx(0.543697, abs=1e-6 + rounding)


@pytest.mark.parametrize("size", [jnp.linalg.norm, jnp.sum, lambda b: jnp.abs(b[0])])
def test_a_direction_has_no_length(size):
    model = ml.Model(lambda b, x, y: (y - x @ b / size(b)) ** 2 / 2)
    with pytest.warns(ml.ConvergenceWarning):
        assert ml.fit(model, np.ones(4), cubic()).status == "not_identified"


def test_a_median_under_a_normal_prior_is_not_quadratic():
    model = ml.Model(lambda b, x, y: abs(y - x @ b), ml.priors.normal(1.0))
    report = ml.verify(ml.fit(model, np.zeros(4), cubic()))
    assert report.ok and "normal equations" not in report.checks
