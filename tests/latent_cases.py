"""The reference cases with latent variables, written as a user would write them."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import stats
from jax.scipy.special import gammaln
from reference import FOLDER

import mleap_jax as ml

SCALES = {"tau": ml.positive, "sigma": ml.positive}


def normal(*names):
    """Each leaf has a scale of its own in `tau`."""

    def log_density(p):
        scales = jnp.atleast_1d(p["tau"])
        return sum(stats.norm.logpdf(p[name], 0, scales[k]).sum() for k, name in enumerate(names))

    return log_density


def cbpp(d):
    def nll(p, x, herd, size, y):
        eta = x @ p["beta"] + p["u0"][herd]
        choose = gammaln(size + 1) - gammaln(y + 1) - gammaln(size - y + 1)
        return size * jnp.logaddexp(0, eta) - y * eta - choose

    latent = ml.Latent("u0", normal("u0"))
    model = ml.Model(nll, latent=latent, constraints={"tau": ml.positive})
    init = {"beta": np.zeros(4), "tau": np.ones(1), "u0": np.zeros(15)}
    return model, init, (d.iloc[:, 2:6], d["herd"], d["size"], d["y"])


def intercepts(d):
    factors = {f"u{k}": d[name] for k, name in enumerate(d.columns[2:])}

    def nll(p, codes, y):
        mean = p["beta"][0] + sum(p[name][code] for name, code in codes.items())
        return -stats.norm.logpdf(y, mean, p["sigma"])

    model = ml.Model(nll, latent=ml.Latent([*factors], normal(*factors)), constraints=SCALES)
    init = {"beta": np.zeros(1), "tau": np.ones(len(factors)), "sigma": 1}
    init |= {name: np.zeros(codes.max() + 1) for name, codes in factors.items()}
    return model, init, (factors, d["y"])


def sleepstudy(d, on="u"):
    def nll(p, x, subject, y):
        return -stats.norm.logpdf(y, x @ (p["beta"] + p["u"][subject]), p["sigma"])

    def log_density(p):
        return stats.multivariate_normal.logpdf(p["u"], jnp.zeros(2), p["cov"]).sum()

    constraints = {"cov": ml.positive_definite, "sigma": ml.positive}
    model = ml.Model(nll, latent=ml.Latent(on, log_density), constraints=constraints)
    init = {"beta": np.zeros(2), "cov": np.eye(2), "sigma": 1, "u": np.zeros((18, 2))}
    return model, init, (d[["const", "days"]], d["subject"], d["y"])


def nile(d):
    def nll(p, t, y):
        return -stats.norm.logpdf(y, p["u"][t], p["sigma"])

    walk = ml.Latent("u", lambda p: stats.norm.logpdf(jnp.diff(p["u"]), 0, p["tau"]).sum())
    init = {"sigma": 1, "tau": 1, "u": np.zeros(len(d))}
    return ml.Model(nll, latent=walk, constraints=SCALES), init, (d["t"], d["y"])


def orange(d):
    def nll(p, age, tree, y):
        top, middle, width = p["beta"]
        mean = (top + p["u"][tree]) * jax.nn.sigmoid((age - middle) / width)
        return -stats.norm.logpdf(y, mean, p["sigma"])

    model = ml.Model(nll, latent=ml.Latent("u", normal("u")), constraints=SCALES)
    init = {"beta": np.array([150, 500, 300]), "sigma": 10, "tau": 10, "u": np.zeros(5)}
    return model, init, (d["age"], d["tree"], d["y"])


def wine(d):
    def nll(p, x, judge, y):
        cuts = jnp.concatenate([jnp.array([-jnp.inf]), p["cuts"], jnp.array([jnp.inf])])
        below = jax.nn.sigmoid(cuts - x @ p["beta"] - p["u"][judge])
        return -jnp.log(below[y + 1] - below[y])

    constraints = {"cuts": ml.ordered, "tau": ml.positive}
    model = ml.Model(nll, latent=ml.Latent("u", normal("u")), constraints=constraints)
    init = {"beta": np.zeros(2), "cuts": np.arange(4), "tau": 1, "u": np.zeros(9)}
    return model, init, (d.iloc[:, 1:3], d["judge"], d["y"])


def mcycle(d):
    def nll(p, x, z, y):
        return -stats.norm.logpdf(y, x @ p["beta"] + z @ p["u"], p["sigma"])

    model = ml.Model(nll, latent=ml.Latent(["beta", "u"], normal("u")), constraints=SCALES)
    init = {"beta": np.zeros(2), "sigma": 1, "tau": 1, "u": np.zeros(18)}
    return model, init, (d.iloc[:, 1:3], d.iloc[:, 3:], d["y"])


def salamanders(d):
    def nll(p, x, site, y):
        mu, theta, zero = jnp.exp(x @ p["beta"] + p["u"][site]), p["theta"], x[:2] @ p["gamma"]
        count = stats.nbinom.logpmf(y, theta, theta / (theta + mu))
        return jnp.logaddexp(0, zero) - jnp.where(y == 0, jnp.logaddexp(zero, count), count)

    constraints = {"theta": ml.positive, "tau": ml.positive}
    model = ml.Model(nll, latent=ml.Latent("u", normal("u")), constraints=constraints)
    init = {"beta": np.zeros(8), "gamma": np.zeros(2), "theta": 1, "tau": 1, "u": np.zeros(23)}
    return model, init, (d.iloc[:, 1:-1], d["site"], d["y"])


CASES = {
    "binomial_cbpp": cbpp,
    "quadrature_cbpp": cbpp,
    "boundary_dyestuff2": intercepts,
    "crossed_penicillin": intercepts,
    "lmm_sleepstudy": sleepstudy,
    "reml_sleepstudy": lambda d: sleepstudy(d, on=["beta", "u"]),
    "local_level_nile": nile,
    "nonlinear_orange": orange,
    "ordinal_wine": wine,
    "spline_mcycle": mcycle,
    "zinb_salamanders": salamanders,
}


def with_nodes(model, nodes):
    return replace(model, latent=replace(model.latent, nodes=nodes))


def load(name):
    """The known answer, and the arguments of `ml.fit` with the rule of integration that R used."""
    path = FOLDER / "latent" / name
    known = json.loads(path.with_suffix(".json").read_text())
    model, *others = CASES[name](pd.read_csv(path.with_suffix(".csv")))
    return known, (with_nodes(model, 25 if name.startswith("quadrature") else 1), *others)


def grouped(seed=0, groups=12, rows=5, tau=1.0):
    """Rows `x, g, y` of a balanced design with a random intercept."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), rows)
    X = np.column_stack([np.ones(len(g)), rng.normal(size=len(g))])
    return X, g, X @ [1, 0.5] + tau * rng.normal(size=groups)[g] + rng.normal(size=len(g))


def mixed_nll(p, x, g, y):
    return -stats.norm.logpdf(y, x @ p["beta"] + p["u"][g], p["sigma"])


def mixed(on="u", log_density=None, nll=mixed_nll, log_prior=None, nodes=None, **options):
    latent = ml.Latent(on, log_density or normal("u"), nodes=nodes)
    return ml.Model(nll, log_prior, latent=latent, **{"constraints": SCALES} | options)


def start(groups=12, coefficients=2):
    return {"beta": np.zeros(coefficients), "sigma": 1.0, "tau": 1.0, "u": np.zeros(groups)}


def marginal_nll(p, X, y):
    """That model for one group, with u integrated out by hand."""
    cov = p["sigma"] ** 2 * jnp.eye(len(y)) + p["tau"] ** 2
    return -stats.multivariate_normal.logpdf(y, X @ p["beta"], cov)


def by_hand(X, g, y, log_prior=None, **options):
    """Its fit, with a row for each group."""
    init = {"beta": np.zeros(X.shape[1]), "sigma": 1.0, "tau": 1.0}
    data = X.reshape(g.max() + 1, -1, X.shape[1]), y.reshape(g.max() + 1, -1)
    return ml.fit(ml.Model(marginal_nll, log_prior, constraints=SCALES), init, data, **options)


def assert_same(fit, known, tolerance=1e-5):
    """In the leaves that `known` has, and in its standard errors."""
    np.testing.assert_allclose(fit.loglik, known.loglik, rtol=0, atol=1e-8)
    for name, stderr in known.stderr.items():
        scale = np.where(stderr > 0, stderr, 1)
        np.testing.assert_allclose(
            (fit.params[name] - known.params[name]) / scale, 0, atol=tolerance
        )
        np.testing.assert_allclose(fit.stderr[name], stderr, rtol=tolerance)
