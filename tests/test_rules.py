"""`subject_to`: optima, multipliers, and inference on the surface."""

import pickle

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse as sp
import scipy.stats
from convex import MIXING, SIZE, clarabel, regression
from jax.scipy import stats
from jax.scipy.special import xlog1py
from likelihoods import SQUARES, quietly, squares_nll
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax import plan

X, Y = regression()
ZEROS = np.zeros(SIZE)
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def fitted(*rules, start=ZEROS, **options):
    return ml.fit(ml.Model(squares_nll, subject_to=rules), start, (X, Y), **options)


@pytest.fixture(scope="module")
def contrasts():
    """A fit whose coefficients sum to zero, the same in a basis of contrasts, and that basis."""
    basis = scipy.linalg.null_space(np.ones((1, SIZE)))
    plain = ml.fit(SQUARES, ZEROS[1:], (X @ basis, Y))
    return fitted(ml.equal(jnp.sum), start=np.ones(SIZE)), plain, basis


def test_an_equality_is_a_reparameterisation(contrasts):
    fit, plain, basis = contrasts
    assert fit.status == "converged" and not fit.flagged
    assert_allclose(fit.params, basis @ plain.params, atol=1e-12)
    assert_allclose([fit.aic, fit.bic], [plain.aic, plain.bic])
    assert_allclose(fit.cov, basis @ plain.cov @ basis.T, atol=1e-13)
    assert_allclose(ml.sandwich(fit).cov, basis @ ml.sandwich(plain).cov @ basis.T, atol=1e-13)
    assert "Equalities: 1" in str(fit.summary())
    assert ml.verify(fit)


def test_tests_and_profiles_are_on_the_surface(contrasts):
    fit, plain, _ = contrasts
    full = ml.fit(SQUARES, ZEROS, (X, Y))
    test = ml.lr_test(fit, full)
    assert test[:2] == pytest.approx(ml.wald_test(full, jnp.sum)[:2])
    assert ml.wald_test(fit, "theta")[:2] == pytest.approx(ml.wald_test(plain, "theta")[:2])
    limits = np.array(ml.profile_interval(fit, names="theta[0]"))[:, 0]
    assert_allclose(limits, np.array(fit.conf_int())[:, 0], rtol=1e-6)
    rise = ml.profile(fit, {"theta[0]": limits})
    assert_allclose(rise, scipy.stats.chi2.ppf(0.95, 1) / 2, rtol=1e-5)
    assert_allclose(ml.bootstrap(fit, 3).params.sum(axis=1), 0, atol=1e-13)


def test_it_is_stored_whole(contrasts, tmp_path):
    fit = contrasts[0]
    fit.save(tmp_path / "fit.npz")
    loaded = ml.load(tmp_path / "fit.npz", fit.model, (X, Y))
    for other in (ml.load(tmp_path / "fit.npz"), loaded, pickle.loads(pickle.dumps(fit))):
        assert (other.multipliers, other.aic) == (fit.multipliers, fit.aic)
        assert np.array_equal(other.cov, fit.cov)
    with pytest.raises(ValueError, match="differs in its `subject_to`"):
        ml.load(tmp_path / "fit.npz", SQUARES)


def test_a_fit_on_its_limits_is_stored_whole(tmp_path):
    limits = ml.interval(np.zeros(SIZE), np.linspace(1, 3, SIZE))
    model = ml.Model(squares_nll, constraints=limits, subject_to=ml.equal(jnp.sum, 4))
    fit = ml.fit(model, ZEROS, (X, Y))
    fit.save(tmp_path / "fit.npz")
    for other in (ml.load(tmp_path / "fit.npz", model, (X, Y)), pickle.loads(pickle.dumps(fit))):
        assert np.array_equal(other.stderr, fit.stderr, equal_nan=True)
        assert other.params[0] == 1 and ml.verify(other)


def test_multipliers_are_the_slopes_of_the_least_loss():
    fit = fitted(
        ml.equal(jnp.sum, 1),
        ml.at_most(lambda b: MIXING @ b, [-1, -1, np.inf, 50]),
        ml.at_least(lambda b: -b @ b, -9),
    )
    _, best, problem = clarabel(
        lambda b: cp.sum_squares(Y - X @ b) / 2,
        lambda b: [cp.sum(b) == 1, MIXING @ b <= [-1, -1, 99, 50], cp.sum_squares(b) <= 9],
    )
    assert fit.status == "boundary" and "subject_to" in fit.message
    assert_allclose(fit.params, best, atol=1e-5)
    for ours, theirs, side in zip(fit.multipliers, problem.constraints, (-1, -1, 1)):
        assert_allclose(ours, side * np.squeeze(theirs.dual_value), rtol=1e-4, atol=1e-6)
    assert [np.shape(each) for each in fit.multipliers] == [(), (4,), ()]
    assert not fit.multipliers[1][2:].any()


def test_redundant_and_idle_rules_are_harmless(contrasts):
    fit = fitted(
        ml.equal(jnp.sum),
        ml.equal(lambda b: jnp.array([2, -1]) * b.mean()),
        ml.at_most(lambda b: b, 100),
        ml.equal(lambda b: b[:0]),
    )
    assert fit.status == "converged"
    assert_allclose([fit.aic, *fit.stderr], [contrasts[0].aic, *contrasts[0].stderr])


def test_a_curved_surface_from_where_it_has_no_normal():
    points = np.array([3.0, 4]) + np.random.default_rng(0).normal(size=(50, 2))
    model = ml.Model(lambda m, z: ((z - m) ** 2).sum() / 2, subject_to=ml.equal(lambda m: m @ m, 1))
    fit = ml.fit(model, np.zeros(2), points)
    total = points.sum(axis=0)
    length = np.linalg.norm(total)
    tangent = total[::-1] * [1, -1] / length
    assert_allclose(fit.params, total / length, rtol=1e-12)
    assert_allclose(fit.cov, np.outer(tangent, tangent) / length, rtol=1e-8)
    assert fit.multipliers[0] == pytest.approx((50 - length) / 2)


def test_a_profile_ends_where_the_rules_do():
    rules = [ml.at_most(lambda b: b @ b, 0.3), ml.equal(jnp.sum)]
    fit = ml.fit(ml.Model(squares_nll, subject_to=rules), np.zeros(4), (np.eye(4), np.zeros(4)))
    lower, upper = ml.profile_interval(fit, names="theta[0]")
    assert_allclose([-lower[0], upper[0]], (0.3 * 3 / 4) ** 0.5, rtol=1e-8)


def test_a_limit_beyond_which_rounding_takes_over():
    def nll(p, x, y):
        return -stats.t.logpdf(y, p["df"], x @ p["b"], p["scale"])

    positive = dict.fromkeys(["df", "scale"], ml.positive)
    model = ml.Model(nll, constraints=positive, subject_to=ml.equal(lambda p: p["b"].sum()))
    init = {"df": 5.0, "b": np.zeros(3), "scale": 1.0}
    for seed in range(6):  # tails that are lighter than any t's
        x, y = np.split(np.random.default_rng(seed).uniform(-1, 1, (60, 4)), [3], axis=1)
        fit = quietly(ml.fit, model, init, (x, y.ravel()))
        assert fit.status == "unbounded" and fit.flagged == ("df",)


def test_a_step_too_short_to_move_a_large_location_is_not_taken():
    y = 1.7e9 + np.random.default_rng(0).normal(0, 0.01, 20)
    model = ml.Model(
        lambda p, y: -stats.norm.logpdf(y, p[0], p[1]), subject_to=ml.equal(lambda p: p[1], 0.006)
    )
    fit = ml.fit(model, np.array([1.7e9, 1]), y)
    assert fit.converged and len(fit.history) < 10
    assert fit.params[0] - 1.7e9 == pytest.approx((y - 1.7e9).mean(), abs=1e-6)


def test_what_an_equality_holds_constant_has_no_error():
    fit = fitted(ml.equal(lambda b: b[0], 0.3))
    held = ml.fit(SQUARES, np.r_[0.3, ZEROS[1:]], (X, Y), fixed="theta[0]")
    assert fit.params[0] == 0.3 and np.isnan(fit.stderr[0])
    assert_allclose([fit.aic, *fit.stderr[1:]], [held.aic, *held.stderr[1:]])


@pytest.mark.parametrize(
    "nll",
    [
        lambda b, x, y: -y * (x @ b) - xlog1py(1 - y, -jnp.exp(x @ b)),
        lambda b, x, y: -y * (x @ b) - (1 - y) * jnp.log(1 - jnp.exp(x @ b)),
    ],
)
def test_log_binomial_regression_from_a_start_where_it_is_not_finite(nll):
    rng = np.random.default_rng(1)
    design = np.column_stack([np.ones(200), rng.uniform(0, 1, 200), rng.integers(0, 2, 200)])
    y = 1.0 * (rng.random(200) < np.exp(design @ [-1.5, 1.3, 0.4]))
    fit = ml.fit(
        ml.Model(nll, subject_to=ml.at_most(lambda b: design @ b)), np.zeros(3), (design, y)
    )
    least, best, _ = clarabel(
        lambda b: -y @ design @ b - cp.sum(cp.log(1 - cp.exp(design[y == 0] @ b))),
        lambda b: [design @ b <= 0],
        shape=3,
    )
    assert fit.status == "boundary" and abs((design @ fit.params).max()) < 1e-12
    assert fit.loss == pytest.approx(least, rel=1e-8)
    assert_allclose(fit.params, best, atol=1e-4)
    assert (fit.stderr > 0).all() and ml.verify(fit)
    lower, upper = ml.profile_interval(fit, names="theta[1]")
    assert lower[1] < fit.params[1] < upper[1]


@pytest.mark.parametrize("count", [5, 3000])
@pytest.mark.parametrize("form", ["codes", "sparse"])
def test_effects_that_sum_to_zero_are_identified(count, form):
    group = np.arange(count).repeat(4)
    y = np.random.default_rng(0).normal(size=4 * count)
    is_sparse = form == "sparse"
    model = ml.Model(
        lambda p, g, y: (
            (y - p["mean"] - (g @ p["effect"] if is_sparse else p["effect"][g])) ** 2 / 2
        ),
        subject_to=ml.equal(lambda p: p["effect"].sum()),
    )
    rows = sp.eye_array(count, format="csr")[group] if is_sparse else group
    fit = ml.fit(model, {"mean": 0, "effect": np.ones(count)}, (rows, y))
    assert_allclose(fit.params["effect"], y.reshape(-1, 4).mean(axis=1) - y.mean(), atol=1e-10)
    assert fit.stderr["mean"] == pytest.approx((4 * count) ** -0.5)
    assert_allclose(fit.stderr["effect"], ((1 - 1 / count) / 4) ** 0.5)


def test_isotonic_regression_within_a_budget():
    y = np.linspace(0, 3, 2500) + np.random.default_rng(0).normal(size=2500)
    rules = ml.at_least(jnp.diff), ml.at_most(jnp.mean, 1)
    model = ml.Model(lambda t, y: ((y - t) ** 2).sum() / 2, joint=True, subject_to=rules)
    rising = scipy.optimize.isotonic_regression(y).x
    assert_allclose(ml.fit(model, y, y).params, rising - rising.mean() + 1, atol=1e-10)


def test_a_linear_program_and_one_with_no_bottom():
    def model(*rules):
        return ml.Model({"cost": lambda b: -b @ np.array([1.0, 2])}, subject_to=rules)

    sides = ml.at_most(lambda b: np.array([[1, 1], [1, 3]]) @ b, [4, 6])
    assert_allclose(ml.fit(model(sides), np.zeros(2), {"cost": None}).params, [3, 1])
    open_ended = quietly(ml.fit, model(ml.at_most(lambda b: b[0])), np.zeros(2), {"cost": None})
    assert open_ended.status == "unbounded"


def test_further_starts_satisfy_the_rules():
    model = ml.Model(lambda m, y: (y - m) ** 2 / 2, subject_to=ml.at_least(jnp.square, 4))
    fit = ml.fit(model, -3.0, [0.5], starts=8)
    assert_allclose([each.params for each in fit.optima], [2, -2])


@pytest.mark.parametrize(
    ("rules", "options", "names"),
    [
        (
            [ml.equal(jnp.sum), ml.at_most(lambda b: b[0] - b[1]), ml.at_least(jnp.mean, 1)],
            {},
            r"satisfy `subject_to\[0\]` and `subject_to\[2\]`\.",
        ),
        ([ml.equal(lambda b: b @ b, -1)], {}, r"satisfy `subject_to\[0\]`"),
        ([ml.equal(lambda b: b[0], 1)], {"fixed": "theta[0]"}, "given `fixed`"),
        ([ml.equal(lambda b: b, [1, 2])], {}, r"returns shape \(12,\), but its `value` has shape"),
        ([ml.equal(lambda b: (b[0], b[1]))], {}, "must return one real array"),
        ([ml.at_most(lambda b: b.sum() < 1)], {}, "returns a comparison"),
        ([ml.equal(lambda b: b[12])], {}, r"subject_to\[0\]"),
        ([ml.equal(jnp.sum)], {"solver": ml.LBFGS()}, "cannot honour `subject_to`"),
        ([ml.equal(jnp.sum)], {"solver": ml.SGD()}, "cannot honour `subject_to`"),
        ([jnp.sum], {}, "use ml.equal"),
    ],
)
def test_what_cannot_be_done_is_named(rules, options, names):
    with pytest.raises((ValueError, TypeError), match=names):
        fitted(*rules, **options)


def test_more_that_cannot_be_done():
    model = ml.Model(squares_nll, constraints=ml.positive, subject_to=ml.at_most(jnp.sum, -1))
    with pytest.raises(ValueError, match=r"`subject_to\[0\]` and the limits on theta"):
        ml.fit(model, np.ones(SIZE), (X, Y))
    with pytest.raises(ValueError, match="cannot honour"):
        ml.argmin(model, np.ones(SIZE), (X, Y))
    with pytest.raises(ValueError, match="Nothing can satisfy"):
        ml.equal(jnp.sum, np.nan)
    with pytest.raises(TypeError, match="takes a function"):
        ml.at_most(MIXING, 1)


@pytest.mark.slow
def test_wide_sparse_rows_are_solved_on_the_surface_by_products(tmp_path):
    """With a ridge, the estimate and its variance follow from the small dual problem."""
    rng = np.random.default_rng(0)
    rows, size = 400, plan.MATRIX_LIMIT + 500
    design = sp.random_array((rows, size), density=0.03, rng=rng, format="csr")
    y = 1 + rng.normal(size=rows)
    model = ml.Model(squares_nll, ml.priors.normal(1.0), subject_to=ml.equal(jnp.sum))
    fit = ml.fit(model, np.zeros(size), (design, y))

    def solved(right):
        dual = np.eye(rows) + (design @ design.T).toarray()
        free = [v - design.T @ np.linalg.solve(dual, design @ v) for v in (right, np.ones(size))]
        return free[0] - free[1] * free[0].sum() / free[1].sum()

    assert fit.status == "converged"
    assert_allclose(fit.params, solved(design.T @ y), atol=1e-8)
    half = 1.0 * (np.arange(size) < size // 2)
    fit.save(tmp_path / "fit.npz")
    for each in fit, ml.load(tmp_path / "fit.npz", model, (design, y)):
        assert_allclose(ml.delta(each, lambda b: b @ half)[1] ** 2, half @ solved(half), rtol=1e-5)
