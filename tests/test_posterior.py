"""`ml.posterior` beside closed forms, quadrature and posteriordb."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from arviz_stats.base import array_stats
from jax.scipy import stats as densities
from jax.scipy.stats import cauchy, norm
from reference import FOLDER, needed
from scipy import stats

import mleap_jax as ml
from mleap_jax import plan

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:(unbounded|not_identified|not_converged):")


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_moments(found, mean, std):
    assert found.converged
    np.testing.assert_allclose((flat(found.mean) - mean) / std, 0, atol=0.1)
    np.testing.assert_allclose(flat(found.std) / std, 1, atol=0.1)


def squares(b, x, y):
    return -norm.logpdf(y, x @ b)


def around(p, y):
    return ((y - p) ** 2).sum() / 2


def linear():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(30), 2000 + rng.normal(size=30), rng.normal(size=30)])
    return X, X @ [1, 0.001, 2] + rng.normal(size=30)


@pytest.mark.parametrize("engine", plan.Engine)
def test_a_conjugate_regression_with_its_evidence(engine):
    X, y = linear()
    fit = ml.fit(ml.Model(squares, ml.priors.normal(3.0)), np.zeros(3), (X, y))
    with plan.forced(engine=engine):
        found = ml.posterior(fit)
    covariance = np.linalg.inv(X.T @ X + np.eye(3) / 9)
    mean, std = covariance @ X.T @ y, np.sqrt(covariance.diagonal())
    assert_moments(found, mean, std)
    assert "importance sampling" in found.message and (found.ess > 2500).all()
    np.testing.assert_allclose((found.interval(0.9)[1] - mean) / std, 1.645, atol=0.12)
    marginal = stats.Covariance.from_cholesky(np.linalg.cholesky(9 * X @ X.T + np.eye(30)))
    exact = stats.multivariate_normal(cov=marginal).logpdf(y)
    assert found.log_evidence == pytest.approx(exact, abs=0.03)


def dirichlet(**options):
    model = ml.Model(lambda p, y: -jnp.log(p[y]), **options)
    exact = stats.dirichlet([3, 4, 1, 2])
    return (model, np.ones(4) / 4, np.array([0, 0, 1, 1, 1, 3])), exact.mean(), exact.var() ** 0.5


def sorted_normals(**options):
    exact = np.sort(np.random.default_rng(0).normal(size=(100_000, 8)))
    return (
        (ml.Model(around, **options), np.arange(8.0), np.zeros((1, 8))),
        exact.mean(0),
        exact.std(0),
    )


def inverse_wishart():
    y = np.random.default_rng(0).normal(size=(30, 2)) @ [[1, 2], [0, 3]]
    model = ml.Model(
        lambda p, y: -densities.multivariate_normal.logpdf(y, jnp.zeros(2), p),
        constraints=ml.positive_definite,
    )
    exact = stats.invwishart(30 - 3, y.T @ y)
    return (model, np.eye(2), y), exact.mean().ravel(), exact.var().ravel() ** 0.5


def like(exact, *problem):
    return problem, exact.mean(), exact.std()


def tail(**options):
    model = ml.Model(around, **options)
    return like(stats.truncnorm(3, np.inf, -3), model, np.ones(3), np.full((1, 3), -3.0))


CLOSED_FORMS = {
    "a mode on a limit": lambda: like(
        stats.beta(1, 11),
        ml.Model(lambda p, y: -densities.bernoulli.logpmf(y, p), constraints=ml.unit_interval),
        0.5,
        np.zeros(10),
    ),
    "simplex": lambda: dirichlet(constraints=ml.simplex),
    "a box": lambda: like(
        stats.truncnorm([-1, -np.inf], [2, -0.5]),
        ml.Model(around, constraints=ml.interval([-1, -np.inf], [2, -0.5])),
        np.array([0, -1.0]),
        np.zeros((1, 2)),
    ),
    "a wide interval": lambda: like(
        stats.norm(3), ml.Model(around, constraints=ml.interval(-1e9, 1e9)), 0.0, [3.0]
    ),
    "inequalities": lambda: sorted_normals(subject_to=ml.at_least(jnp.diff)),
    "ordered": lambda: sorted_normals(constraints=ml.ordered),
    "positive definite": inverse_wishart,
    "an equality": lambda: dirichlet(constraints=ml.positive, subject_to=ml.equal(jnp.sum, 1)),
    "edges": lambda: tail(log_prior=lambda p: jnp.where(p >= 0, 0, -jnp.inf).sum()),
    "a curved wall": lambda: (
        (
            ml.Model(lambda p, y: y + 0 * p[0], subject_to=ml.at_most(lambda p: p @ p, 4)),
            np.ones(2),
            [0],
        ),
        0,
        1,
    ),
    "an edge in the rows": lambda: like(
        stats.pareto(19, scale=5),
        ml.Model(lambda p, y: -densities.uniform.logpdf(y, 0, p), constraints=ml.positive),
        10.0,
        np.linspace(1, 5, 20),
    ),
    "laplace": lambda: like(
        stats.laplace(scale=0.01),
        ml.Model(lambda p, y: around(p, y) / 1e4, ml.priors.laplace(0.01)),
        np.ones(10),
        np.zeros((1, 10)),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (k > 4)) for k, name in enumerate(CLOSED_FORMS)]
)
def test_constraints_and_kinks(name):
    problem, mean, std = CLOSED_FORMS[name]()
    assert_moments(ml.posterior(ml.fit(*problem)), mean, std)


EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def school(p, k, y, error):
    return -norm.logpdf(y, p["theta"][k], error)


def spread(p):
    return norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()


def hyperprior(p):
    return norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5) + np.log(2)


def schools(spelling):
    options = {"constraints": {"tau": ml.positive}}
    data = np.arange(8), EFFECTS, ERRORS
    if spelling == "latent":
        model = ml.Model(school, hyperprior, latent=ml.Latent("theta", spread), **options)
    elif spelling == "prior":
        model = ml.Model(school, [hyperprior, spread], **options)
    else:
        model = ml.Model({"rows": school, "spread": lambda p: -spread(p)}, hyperprior, **options)
        data = {"rows": data, "spread": None}
    return ml.fit(model, {"mu": 0, "tau": 1, "theta": np.zeros(8)}, data)


@pytest.mark.parametrize(
    "spelling", ["latent", *(pytest.param(s, marks=slow) for s in ["prior", "part"])]
)
def test_a_funnel_beside_quadrature(spelling):
    mu, tau = np.meshgrid(np.linspace(-20, 30, 300), np.arange(0.025, 100, 0.05))
    variances = tau[..., None] ** 2 + ERRORS**2
    density = stats.norm.pdf(EFFECTS, mu[..., None], variances**0.5).prod(axis=-1)
    density *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5)
    shares = 1 - ERRORS**2 / variances
    means = np.dstack([mu, tau, mu[..., None] + shares * (EFFECTS - mu[..., None])])
    within = np.dstack([0 * mu, 0 * tau, shares * ERRORS**2])
    mean, square = (
        np.tensordot(density / density.sum(), each) for each in (means, means**2 + within)
    )
    found = ml.posterior(schools(spelling))
    assert_moments(found, mean, np.sqrt(square - mean**2))
    assert (found.draws["tau"] < 0.5).mean() == pytest.approx(
        density[:10].sum() / density.sum(), abs=0.025
    )
    if spelling != "part":
        assert found.log_evidence == pytest.approx(
            np.log(density.sum() * 0.05 * 50 / 299), abs=0.05
        )


@slow
def test_a_laplace_prior_of_unknown_scale():
    def log_prior(p):
        return densities.laplace.logpdf(p["b"], 0, p["t"]).sum() - p["t"]

    y = np.array([0.3, -1.2, 0.1, 2.0, -0.4, 0.7])
    model = ml.Model(
        lambda p, k, y: -norm.logpdf(y, p["b"][k]), log_prior, constraints={"t": ml.positive}
    )
    found = ml.posterior(ml.fit(model, {"b": np.ones(6), "t": 1}, (np.arange(6), y)))
    t = np.arange(0.002, 8, 0.004)[:, None]
    sides = (side * y / t + scipy.special.log_ndtr(-side * y - 1 / t) for side in (1, -1))
    density = np.exp((np.logaddexp(*sides) + 0.5 / t**2 - np.log(2 * t)).sum(axis=1) - t[:, 0])
    mean = density @ t[:, 0] / density.sum()
    std = np.sqrt(density @ (t[:, 0] - mean) ** 2 / density.sum())
    assert found.converged and abs(found.mean["t"] - mean) < 0.1 * std
    assert found.std["t"] == pytest.approx(std, rel=0.1)
    assert found.log_evidence == pytest.approx(np.log(density.sum() * 0.004), abs=0.06)


@slow
@pytest.mark.parametrize("is_latent", [True, False])
def test_a_field_that_sums_to_zero(is_latent):
    size = 12
    steps = np.diff(np.eye(size), axis=0)
    field = ml.gmrf(steps.T @ steps)
    y = np.sin(np.arange(size) / 2) + np.random.default_rng(0).normal(size=size)
    latent = ml.Latent("u", lambda p: field(p["u"], p["t"] ** -2))
    model = ml.Model(
        lambda p, k, y: -norm.logpdf(y, p["u"][k]),
        lambda p: -p["t"] + (0 if is_latent else latent.log_density(p)),
        constraints={"t": ml.positive},
        latent=latent if is_latent else None,
        subject_to=ml.equal(lambda p: p["u"].sum()),
    )
    found = ml.posterior(ml.fit(model, {"t": 1, "u": np.zeros(size)}, (np.arange(size), y)))
    precisions, axes = (each[..., 1:] for each in np.linalg.eigh(steps.T @ steps))
    t = np.arange(0.002, 8, 0.004)[:, None]
    variances = t**2 / precisions
    density = stats.norm.pdf(y @ axes, 0, np.sqrt(1 + variances)).prod(axis=1) * np.exp(-t[:, 0])
    shares = variances / (1 + variances)
    means = np.hstack([t, shares * (y @ axes) @ axes.T])
    squares = means**2 + np.hstack([0 * t, shares @ axes.T**2])
    mean, square = (density @ each / density.sum() for each in (means, squares))
    assert_moments(found, mean, np.sqrt(square - mean**2))
    assert np.abs(found.draws["u"].sum(axis=1)).max() < 1e-9


def garch(case):
    first = case["sigma1"] ** 2

    def nll(p, y):
        def step(variance, error):
            return (p["alpha0"] + p["alpha1"] * error**2 + p["beta1"] * variance,) * 2

        variances = jnp.append(first, jax.lax.scan(step, first, y[:-1] - p["mu"])[1])
        return -norm.logpdf(y, p["mu"], jnp.sqrt(variances))

    model = ml.Model(
        nll,
        joint=True,
        constraints=dict.fromkeys(["alpha0", "alpha1", "beta1"], ml.positive),
        subject_to=ml.at_most(lambda p: p["alpha1"] + p["beta1"], 1),
    )
    return ml.fit(model, {"mu": 0, "alpha0": 1, "alpha1": 0.3, "beta1": 0.3}, np.array(case["y"]))


def kilpisjarvi(case):
    def log_prior(p):
        return sum(norm.logpdf(p[k], case[f"pmu{k}"], case[f"ps{k}"]) for k in ("alpha", "beta"))

    def nll(p, x, y):
        return -norm.logpdf(y, p["alpha"] + p["beta"] * x, p["sigma"])

    model = ml.Model(nll, log_prior, constraints={"sigma": ml.positive})
    return ml.fit(model, {"alpha": 0, "beta": 0, "sigma": 1}, (case["x"], case["y"]))


@needed
@slow
@pytest.mark.parametrize("name", ["eight_schools", "garch", "kilpisjarvi"])
def test_posteriordb(name):
    case = json.loads((FOLDER / "posteriors" / f"{name}.json").read_text())
    fits = {
        "eight_schools": lambda _: schools("latent"),
        "garch": garch,
        "kilpisjarvi": kilpisjarvi,
    }
    found = ml.posterior(fits[name](case["data"]))
    known = [case["reference"][each] for each in sorted(case["reference"])]
    assert_moments(found, *(np.array([each[key] for each in known]) for key in ("mean", "sd")))


def logistic(b, x, y):
    return jax.nn.softplus(x @ b) - y * (x @ b)


def weibull(p, hours, failed):
    z = p["shape"] * jnp.log(hours / p["scale"])
    return jnp.exp(z) - failed * (z + jnp.log(p["shape"] / hours))


def jeffreys():
    model = ml.Model(
        school,
        lambda p: -jnp.log(p["tau"]),
        latent=ml.Latent("theta", spread),
        constraints={"tau": ml.positive},
    )
    return model, {"mu": 0, "tau": 1, "theta": np.zeros(8)}, (np.arange(8), 9 * EFFECTS, ERRORS)


LINE = np.column_stack([np.ones(10), np.arange(10.0)])
HOURS = [410, 760, 980, 1250, 1490, 1830, 2000, 2000], [1, 1, 1, 1, 1, 1, 0, 0]
IMPROPER = {
    "goes to infinity": lambda: (ml.Model(logistic), np.zeros(2), (LINE, LINE[:, 1] > 4)),
    "flat along": lambda: (ml.Model(squares), np.zeros(3), (LINE[:, [0, 1, 1]], LINE[:, 1])),
    "level along": lambda: (
        ml.Model(squares, ml.priors.laplace(1.0, on="theta[0]")),
        np.zeros(3),
        (LINE[:, [0, 1, 1]], LINE[:, 1]),
    ),
    "tau falls": jeffreys,  # whose plateau lies e⁻¹⁰⁰ below the mode
    "scale grows": lambda: (
        ml.Model(weibull, constraints=ml.positive),
        {"shape": 1, "scale": 1},
        HOURS,
    ),
}


@pytest.mark.parametrize("cause", IMPROPER)
def test_an_improper_posterior_is_named(cause):
    fit = ml.fit(*IMPROPER[cause]())
    with pytest.warns(ml.ConvergenceWarning, match=f"improper.*{cause}"):
        found = ml.posterior(fit)
    assert (
        not found.converged and np.isnan(flat(found.draws)).all() and np.isnan(found.log_evidence)
    )
    assert "Not converged" in found.summary()


def test_an_optimum_that_the_draws_miss_is_named():
    model = ml.Model(lambda p, y: (y - p**2) ** 2 / 2, ml.priors.normal(10.0))
    fit = ml.fit(model, 1.0, np.full(10, 9.0))
    with pytest.warns(ml.ConvergenceWarning, match="missed another mode, which differs in theta"):
        assert not ml.posterior(fit).converged


@slow
def test_chains_that_do_not_mix_are_named():
    ring = ml.Model(lambda p, y: (y - jnp.linalg.norm(p)) ** 2 * 1e8, ml.priors.normal(1.0, loc=1))
    with pytest.warns(ml.ConvergenceWarning, match=r"not mixed in theta\[0\]"):
        assert not ml.posterior(ml.fit(ring, np.ones(2), [1.0])).converged


@slow
def test_a_mode_with_little_mass_is_no_missed_one():
    def nll(p, k, y, error):
        return -norm.logpdf(y, p["mu"] + p["tau"] * p["z"][k], error)

    priors = hyperprior, ml.priors.normal(1.0, on="z")
    model = ml.Model(nll, priors, constraints={"tau": ml.positive})
    fit = ml.fit(model, {"mu": 0, "tau": 1, "z": np.zeros(8)}, (np.arange(8), EFFECTS, ERRORS))
    assert all(ml.posterior(fit, seed=seed).converged for seed in range(2))


def test_neals_funnel_is_drawn_exactly():
    def nll(p, _):
        return -norm.logpdf(p["v"], 0, 3) - norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()

    found = ml.posterior(ml.fit(ml.Model(nll), {"v": 0, "x": np.ones(9)}, [0]))
    white = found.draws["x"] * np.exp(-found.draws["v"] / 2)[:, None]
    assert found.converged
    np.testing.assert_allclose([found.std["v"] / 3, *white.std(axis=0)], 1, atol=0.05)


def test_a_funnel_within_the_rows_is_named():
    def nll(p, k, y, error):
        return school(p, k, y, error) - norm.logpdf(p["theta"][k], p["mu"], p["tau"])

    model = ml.Model(nll, hyperprior, constraints={"tau": ml.positive})
    fit = ml.fit(model, {"mu": 0, "tau": 1, "theta": np.zeros(8)}, (np.arange(8), EFFECTS, ERRORS))
    with pytest.warns(ml.ConvergenceWarning, match="as tau falls .* funnel"):
        assert not ml.posterior(fit).converged


def test_the_result_is_seeded_and_shaped_like_the_parameters(capsys):
    X, y = linear()
    model = ml.Model(lambda p, x, y: squares(p["<b>"], x, y) + 0 * p["held"])
    fit = ml.fit(model, {"<b>": np.zeros(3), "held": 0.1}, (X, y), fixed="held")
    found = ml.posterior(fit, 202, seed=1, progress=True)
    assert "sampling" in capsys.readouterr().err
    assert found.draws["<b>"].shape == (202, 3) and (found.draws["held"] == 0.1).all()
    assert found.mean["held"] == 0.1 and found.std["held"] == 0 and np.isnan(found.log_evidence)
    np.testing.assert_array_equal(flat(found.draws), flat(ml.posterior(fit, 202, seed=1).draws))
    assert not np.array_equal(flat(found.draws), flat(ml.posterior(fit, 202, seed=2).draws))
    assert "&lt;b&gt;" in found._repr_html_() and "<b>" not in found._repr_html_()
    np.testing.assert_allclose(found.summary().to_dict()["mean"], flat(found.mean))
    chains = found.to_arviz().posterior["<b>"]
    assert chains.dims[:2] == ("chain", "draw") and chains.shape == (4, 50, 3)
    assert (array_stats.rhat(chains.values, 0, 1) < 1.05).all()


def test_the_jacobian_is_that_of_the_free_entries():
    model = ml.Model(lambda p, y: (y * p).sum(), constraints=ml.positive)
    found = ml.posterior(ml.fit(model, np.array([1.0, 0]), [[2.0, 2.0]], fixed="theta[1]"))
    np.testing.assert_allclose([found.mean, found.std], [[0.5, 0], [0.5, 0]], rtol=0.08)


def test_it_pickles():
    found = ml.posterior(ml.fit(ml.Model(squares), np.zeros(3), linear()))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(found)).draws, found.draws)


def test_what_has_no_posterior_is_refused():
    model = ml.Model(squares)
    fit = ml.fit(model, np.zeros(3), linear())
    with pytest.raises(ValueError, match="sampling weights"):
        ml.posterior(ml.fit(model, np.zeros(3), linear(), weights=np.full(30, 0.5)))
    with pytest.raises(ValueError, match="sandwich"):
        ml.posterior(ml.sandwich(fit))
    with pytest.raises(MemoryError, match="fewer `draws`"):
        ml.posterior(fit, 10**10)
    sphere = ml.Model(around, subject_to=ml.equal(lambda p: p @ p, 1))
    with pytest.raises(ValueError, match="curved surface"):
        ml.posterior(ml.fit(sphere, np.ones(2), np.ones((1, 2))))


def test_the_plots():
    from matplotlib.figure import Figure

    X, y = linear()
    fit = ml.fit(ml.Model(squares), np.zeros(3), (X, y))
    ax = ml.plot.residuals(ml.predictive(fit, 1), Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.sort(y - X @ fit.params), atol=1e-3)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(stats.norm.ppf(0.975 ** (1 / 30)))

    found = ml.posterior(fit)
    ax = ml.plot.posterior(found, "theta[2]", Figure().subplots())
    theta, curve = ax.lines[0].get_data()
    np.testing.assert_allclose(curve, stats.norm.pdf(theta, fit.params[2], fit.stderr[2]))
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.995, abs=0.002)
    assert len(ml.plot.posterior(found)) == 3
