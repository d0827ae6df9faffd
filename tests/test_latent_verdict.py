"""What is said of a marginal loss with no interior optimum, of u with no mode, and of bad input."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from latent_cases import SCALES, by_hand, grouped, mixed, mixed_nll, normal, start

import mleap_jax as ml

MIXED = mixed()
X, G, Y = grouped()


def failing(*arguments, **options):
    with pytest.warns(ml.ConvergenceWarning):
        return ml.fit(*arguments, **options)


def test_a_variance_at_zero_is_a_boundary():
    y = Y - 0.9 * Y.reshape(12, 5).mean(axis=1)[G]  # group means closer than chance would have them
    fit = ml.fit(MIXED, start(12, 1), (X[:, :1], G, y))
    assert (fit.status, fit.flagged) == ("boundary", ("tau",))
    assert fit.params["sigma"] == pytest.approx(y.std())
    assert fit.stderr["beta"] == pytest.approx(y.std() / np.sqrt(60), rel=1e-5)
    assert np.isnan(fit.stderr["tau"])


@pytest.mark.parametrize("excess", [-0.1, -1e-3, 1e-2, 0.1, 0.3])
def test_a_variance_that_is_barely_determined_is_at_its_limit_only_if_anova_says_so(excess):
    means = Y.reshape(12, 5).mean(axis=1)[G] - Y.mean()
    within = Y - Y.mean() - means
    variance = within @ within / 48
    y = within + means * np.sqrt((1 + excess) * variance / 5 / means.var())
    fit = ml.fit(MIXED, start(12, 1), (X[:, :1], G, y))
    assert fit.status == ("converged" if excess > 0 else "boundary")
    assert fit.params["tau"] ** 2 == pytest.approx(max(excess, 0) * variance / 5, abs=1e-5)


def test_a_series_that_does_not_move_is_a_boundary():
    def walk(p):
        return stats.norm.logpdf(jnp.diff(p["u"]), 0, p["tau"]).sum()

    y = np.diff(np.random.default_rng(0).normal(size=101))
    model = mixed(
        log_density=walk, nll=lambda p, t, y: -stats.norm.logpdf(y, p["u"][t], p["sigma"])
    )
    fit = ml.fit(model, {"sigma": 1, "tau": 1, "u": np.zeros(100)}, (np.arange(100), y))
    assert (fit.status, fit.flagged) == ("boundary", ("tau",))
    assert fit.params["sigma"] == pytest.approx(y.std(ddof=1), rel=1e-5)


def slopes_nll(p, x, g, y):
    return -stats.norm.logpdf(y, x @ (p["beta"] + p["u"][g]), p["sigma"])


def from_correlation(p):
    return jnp.outer(p["tau"], p["tau"]) * jnp.array([[1, p["rho"]], [p["rho"], 1]])


FORMS = {
    "matrix": (lambda p: p["cov"], {"cov": ml.positive_definite}, {"cov": np.eye(2)}),
    "correlation": (
        from_correlation,
        {"tau": ml.positive, "rho": ml.interval(-1, 1)},
        {"tau": np.ones(2), "rho": 0.0},
    ),
}


def slopes_models(covariance, constraints, _):
    def log_density(p):
        return stats.multivariate_normal.logpdf(p["u"], 0 * p["beta"], covariance(p)).sum()

    def marginal(p, X, y):
        cov = X @ covariance(p) @ X.T + p["sigma"] ** 2 * jnp.eye(len(y))
        return -stats.multivariate_normal.logpdf(y, X @ p["beta"], cov)

    constraints = constraints | {"sigma": ml.positive}
    latent = mixed("u", log_density, slopes_nll, constraints=constraints)
    return latent, ml.Model(marginal, constraints=constraints)


SLOPES = {form: slopes_models(*parts) for form, parts in FORMS.items()}


@pytest.mark.parametrize(("form", "sign"), [("matrix", -1), ("correlation", 1)])
def test_a_correlation_of_one_is_a_boundary(form, sign):
    rng = np.random.default_rng(0)
    x = np.tile(np.column_stack([np.ones(5), np.arange(-2, 3)]), (12, 1, 1))
    noise = rng.normal(size=(12, 5))
    noise -= 0.7 * noise @ x[0] @ np.linalg.pinv(x[0])
    y = noise + rng.normal(size=(12, 1)) * (x @ [1, sign / 2])
    init = {"beta": np.zeros(2), "sigma": 1.0} | FORMS[form][2]
    latent, closed = SLOPES[form]
    fit = ml.fit(latent, init | {"u": np.zeros((12, 2))}, (x.reshape(60, 2), G, y.ravel()))
    known = ml.fit(closed, init, (x, y))
    assert (fit.status, fit.flagged) == ("boundary", known.flagged)
    cov = FORMS[form][0](fit.params)
    assert float(cov[0, 1] / np.sqrt(cov[0, 0] * cov[1, 1])) == pytest.approx(sign, abs=1e-5)
    assert fit.loglik == pytest.approx(known.loglik, abs=1e-6)
    np.testing.assert_allclose(fit.stderr["beta"], known.stderr["beta"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "seed"), [(2, 7), (2, 11), (3, 2), (3, 3), (3, 4)])
def test_a_singular_covariance_is_the_optimum_on_its_cone(width, seed):
    """Raw units, and effects that barely vary. No direction into the cone may lower the loss."""
    rng, unit = np.random.default_rng(seed), [1, 300, 0.01][seed % 3]
    x = rng.normal(size=(20, 8, width))
    x[..., 0], x[..., 1] = 1, x[..., 1] * 10 + 50 if seed % 2 else x[..., 1]
    scales = [[1, 0, 0], [0, 0, 0], [0, 0.5, 0], [1, 0.3, 0.3]][seed // 2 % 4][:width]
    mean = np.einsum("grk,gk->gr", x, 0.3 + rng.normal(size=(20, width)) * scales)
    y = unit * (mean + rng.normal(size=mean.shape))
    latent, closed = SLOPES["matrix"]
    init = {"beta": np.zeros(width), "cov": np.eye(width), "sigma": 1, "u": np.zeros((20, width))}
    fit = ml.fit(latent, init, (x.reshape(160, -1), np.arange(160) // 8, y.ravel()))
    with jax.enable_x64():
        loss, slopes = jax.value_and_grad(closed.loss)(fit.params, (x, y))
    units = unit / np.sqrt((x**2).mean(axis=(0, 1)))
    assert fit.status == "boundary"
    assert fit.loss == pytest.approx(float(loss), abs=1e-5)
    assert np.linalg.eigvalsh(np.asarray(slopes["cov"]) * np.outer(units, units)).min() > -0.05


@pytest.mark.slow
def test_one_row_a_group_cannot_tell_the_two_variances_apart():
    x, g, y = grouped(groups=60, rows=1)
    fit = failing(MIXED, start(60), (x, g, y))
    assert fit.status == "not_identified"
    assert set(fit.flagged) == {"sigma", "tau"}
    variance = np.linalg.lstsq(x, y)[1] / 60
    known = np.sqrt(variance * np.diag(np.linalg.inv(x.T @ x)))
    np.testing.assert_allclose(fit.stderr["beta"], known, rtol=1e-4)


@pytest.mark.parametrize("mix", [[0, 1], [2, -0.3]])
def test_a_redundant_column_leaves_the_other_errors_right(mix):
    fit, known = failing(MIXED, start(12, 3), (np.c_[X, X @ mix], G, Y)), by_hand(X, G, Y)
    assert fit.status == "not_identified"
    assert set(fit.flagged) == {f"beta[{k}]" for k in np.flatnonzero([*mix, 1])}
    for name in ("sigma", "tau"):
        assert fit.stderr[name] == pytest.approx(known.stderr[name], rel=1e-4)


def test_a_repeated_column_under_reml_leaves_all_that_is_estimable():
    reml = mixed(["beta", "u"])
    fit, known = (
        failing(reml, start(12, 3), (np.c_[X, X[:, 1]], G, Y)),
        ml.fit(reml, start(), (X, G, Y)),
    )
    assert (fit.status, fit.flagged) == ("not_identified", ("beta[1]", "beta[2]"))
    assert np.isnan(fit.stderr["beta"][1:]).all()

    def estimable(p):
        return jnp.hstack([p["beta"][0], p["beta"][1:].sum(), p["tau"], p["sigma"], p["u"]])

    np.testing.assert_allclose(ml.delta(fit, estimable), ml.delta(known, estimable), rtol=1e-5)


def test_an_empty_level_with_a_flat_density_is_named():
    model = mixed(log_density=lambda p: 0.0)
    fit = failing(model, start(13, 1), (X[:, 1:], G, Y), fixed="tau")
    assert (fit.status, fit.flagged) == ("not_identified", ("u[12]",))
    known = np.linalg.lstsq(np.c_[X[:, 1], np.eye(12)[G]], Y)[0]
    np.testing.assert_allclose([*fit.params["beta"], *fit.params["u"][:12]], known, atol=1e-6)


def test_a_response_repeated_within_plots_is_unbounded():
    plot = np.arange(120) // 3
    site = plot // 5
    rng = np.random.default_rng(0)
    y = rng.normal(size=8)[site] + rng.normal(size=40)[plot]

    def nll(p, site, plot, y):
        return -stats.norm.logpdf(y, p["beta"][0] + p["u"][site] + p["v"][plot], p["sigma"])

    init = start(8, 1) | {"tau": np.ones(2), "v": np.zeros(40)}
    fit = failing(mixed(["u", "v"], normal("u", "v"), nll), init, (site, plot, y))
    assert (fit.status, fit.flagged) == ("unbounded", ("sigma",))


def on_days(seed, origin, on=("beta", "u"), slope=0.5):
    rng = np.random.default_rng(seed)
    g, day = np.arange(150) // 6, np.tile(np.arange(6) - 2.5, 25)
    effects = rng.normal(size=(25, 2)) @ [[1, 0.3 * slope], [0, slope]]
    y = 3 + 0.4 * day + effects[g, 0] + effects[g, 1] * day + rng.normal(size=150)
    model = SLOPES["matrix"][0]
    model = replace(model, latent=replace(model.latent, on=on))
    init = {"beta": np.zeros(2), "cov": np.eye(2), "sigma": 1, "u": np.zeros((25, 2))}
    return ml.fit(model, init, (np.c_[np.ones(150), origin + day], g, y))


@pytest.mark.parametrize("on", ["u", ("beta", "u")])
@pytest.mark.parametrize(("seed", "slope", "status"), [(0, 0.5, "converged"), (4, 0, "boundary")])
def test_a_slope_on_raw_dates_is_fitted_as_a_centred_one(on, seed, slope, status):
    fit, known = (on_days(seed, origin, on, slope) for origin in (19_500, 0))
    assert fit.status == known.status == status
    assert fit.steps < 2 * known.steps
    assert fit.loglik == pytest.approx(known.loglik, abs=1e-3)
    for each in ("params", "stderr"):
        found, wanted = (getattr(one, each) for one in (fit, known))
        assert found["sigma"] == pytest.approx(wanted["sigma"], rel=3e-3)
        assert found["beta"][1] == pytest.approx(wanted["beta"][1], rel=3e-3)


def test_a_covariance_that_float64_cannot_hold_is_named():
    with pytest.warns(ml.ConvergenceWarning, match="Centre the covariates"):
        assert on_days(0, 3e7, "u").status == "not_converged"


def logit(p, x, g, y):
    eta = x @ p["beta"] + p["u"][g]
    return jnp.logaddexp(0, eta) - y * eta


def test_a_separating_covariate_is_unbounded():
    treated = np.arange(60) % 5 == 0
    fit = failing(
        mixed(nll=logit), start(), (np.c_[X[:, 0], treated], G, (Y > 1) | treated), fixed="sigma"
    )
    assert fit.status == "unbounded"
    assert "beta[1]" in fit.flagged


def two_wells(p):
    return -((p["u"] ** 2 - 30) ** 2).sum() / p["tau"]


def even(p, x, g, y):
    return mixed_nll(p | {"u": p["u"] ** 2}, x, g, y)


@pytest.mark.parametrize(
    ("model", "init", "data", "status", "words"),
    [
        (
            mixed(nll=logit, log_density=lambda p: 0.0),
            start(),
            (X, G, (Y > 1) | (G == 3)),
            "unbounded",
            r"no mode.*u\[",
        ),
        (
            mixed(log_density=lambda p: 10 * (p["u"] ** 2).sum()),
            start(),
            (X, G, Y),
            "unbounded",
            "signs",
        ),
        (
            mixed(nll=even, log_density=two_wells),
            start(),
            (X, G, Y),
            "not_converged",
            "between modes",
        ),
        (
            mixed(log_density=lambda p: stats.laplace.logpdf(p["u"], 0, p["tau"] / 5).sum()),
            start(),
            (X, G, Y),
            "not_converged",
            "kink",
        ),
    ],
    ids=["separated", "wrong sign", "saddle", "kink"],
)
def test_an_inner_failure_is_reported_with_no_numbers(model, init, data, status, words):
    with pytest.warns(ml.ConvergenceWarning, match=words):
        fit = ml.fit(model, init, data)
    assert fit.status == status
    assert np.isnan([fit.loglik, *fit.stderr["beta"], *fit.stderr["u"]]).all()


def test_effects_under_a_prior_are_sent_to_latent():
    model = ml.Model(mixed_nll, normal("u"), constraints=SCALES)
    with pytest.warns(ml.ConvergenceWarning, match="ml.Latent"):
        assert ml.fit(model, start(), grouped(tau=0.2)).status == "unbounded"


def test_another_collapse_is_not():
    model = ml.Model(mixed_nll, lambda p: stats.norm.logpdf(p["u"]).sum(), constraints=SCALES)
    assert "Latent" not in failing(model, start(), (X, G, X @ [1, 2]), fixed="tau").message


def with_code(code):
    return X, np.where(np.arange(60) == 7, code, G), Y


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (mixed("v"), {}, r"ml.Latent.*'v'"),
        (mixed("u[0]"), {}, "whole"),
        (mixed(constraints=SCALES | {"u": ml.positive}), {}, "u is latent.*constrained"),
        (MIXED, {"fixed": "u[3]"}, "u is latent.*`fixed`"),
        (mixed(log_density=lambda p: stats.norm.logpdf(p["u"])), {}, r"log_density.*\(12,\)"),
        (mixed(log_prior=normal("u")), {}, "`log_prior` uses u"),
        (mixed(["beta", "u"], nodes=5), {}, "`nodes`.*independent blocks"),
        (MIXED, {"data": with_code(12)}, "out of range in row 7"),
        (MIXED, {"data": with_code(-1)}, "out of range in row 7"),
        (mixed(joint=True), {"data": with_code(12)}, "out of range in row 7"),
        (mixed(joint=True), {"data": with_code(-1)}, "out of range in row 7"),
        (MIXED, {"data": (X, G, np.where(G == 2, np.nan, Y))}, "row 10"),
        (mixed(constraints=None), {"init": start() | {"tau": 0.0}}, "`log_density`.*not finite"),
        (MIXED, {"solver": ml.SGD()}, "SGD needs a loss that is a sum over rows"),
    ],
)
def test_bad_input_names_its_cause(model, options, words):
    with pytest.raises(ValueError, match=words):
        ml.fit(model, **{"init": start(), "data": (X, G, Y)} | options)


def test_nodes_are_refused_for_crossed_effects():
    def nll(p, x, g, h, y):
        return mixed_nll(p, x, g, y - p["v"][h])

    model = mixed(["u", "v"], lambda p: normal("u")(p) + normal("v")(p), nll, nodes=5)
    with pytest.raises(ValueError, match=r"`nodes`.*crossed"):
        ml.fit(model, start() | {"v": np.zeros(5)}, (X, G, np.arange(60) % 5, Y))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ml.Latent([], normal("u")), "`on`"),
        (lambda: ml.Latent("u", None), "`log_density`"),
        (lambda: ml.Latent("u", normal("u"), nodes=0), "nodes"),
        (lambda: ml.Latent("u", normal("u"), nodes=2.5), "nodes"),
        (lambda: ml.Model(mixed_nll, latent="u"), "`latent`"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
