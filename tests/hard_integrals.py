"""Models on which Laplace's approximation is poor, with their exact likelihoods."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy
from jax import lax
from jax.scipy import stats
from jax.scipy.special import logsumexp
from latent_cases import normal
from reference import FOLDER

import mleap_jax as ml

TAU = {"tau": ml.positive}


def reference(name):
    path = FOLDER / name
    return json.loads(path.with_suffix(".json").read_text()), pd.read_csv(path.with_suffix(".csv"))


def logit(eta, y):
    return jnp.logaddexp(0, eta) - y * eta


def poisson(eta, y):
    return -stats.poisson.logpmf(y, jnp.exp(eta))


def log_gamma(p):
    return (stats.gamma.logpdf(jnp.exp(p["u"]), 1 / p["spread"], scale=p["spread"]) + p["u"]).sum()


def weibull_frailty(time, event, rx, litter, nodes=None):
    def nll(p, time, event, rx, litter):
        z = p["shape"] * jnp.log(time / 100) + p["beta"][0] + p["beta"][1] * rx + p["u"][litter]
        return jnp.exp(z) - event * (z + jnp.log(p["shape"] / time))

    constraints = {"shape": ml.positive, "spread": ml.positive}
    model = ml.Model(nll, latent=ml.Latent("u", log_gamma, nodes=nodes), constraints=constraints)
    init = {"beta": np.zeros(2), "shape": 1, "spread": 1, "u": np.zeros(max(litter) + 1)}
    return model, init, (time, event, rx, litter)


def litters(count, spread, seed=0):
    """Three rats in each, of which about one in seven has an event."""
    rng = np.random.default_rng(seed)
    litter, rx = np.repeat(np.arange(count), 3), np.tile([1, 0, 0], count)
    rate = rng.gamma(1 / spread, spread, count)[litter] * np.exp(-1.9 + 0.7 * rx)
    time = 100 * (rng.exponential(size=len(rx)) / rate) ** 0.25
    return np.minimum(time, 100), 1 * (time < 100), rx, litter


def weibull_exactly(time, event, rx, litter):
    """The gamma frailty is integrated out by hand, with a row for each litter."""

    def nll(p, time, event, rx):
        z = p["shape"] * jnp.log(time / 100) + p["beta"][0] + p["beta"][1] * rx
        spread, events = p["spread"], event.sum()
        rising = (jnp.log1p(spread * jnp.arange(3)) * (jnp.arange(3) < events)).sum()
        own = (event * (z + jnp.log(p["shape"] / time))).sum()
        return (1 / spread + events) * jnp.log1p(spread * jnp.exp(z).sum()) - rising - own

    model = ml.Model(nll, constraints={"shape": ml.positive, "spread": ml.positive})
    rows = tuple(np.reshape(each, (-1, 3)) for each in (time, event, rx))
    return ml.fit(model, {"beta": np.zeros(2), "shape": 1, "spread": 1}, rows)


def cox_frailty(time, event, rx, litter, nodes=None):
    def nll(p, last, event, rx, litter):
        eta = p["beta"] * rx + p["u"][litter]
        return event * (jnp.log(jnp.cumsum(jnp.exp(eta))[last]) - eta)

    order = np.argsort(-np.asarray(time), kind="stable")
    time, *others = (np.asarray(each)[order] for each in (time, event, rx, litter))
    latent = ml.Latent("u", log_gamma, nodes=nodes)
    model = ml.Model(nll, latent=latent, constraints={"spread": ml.positive}, joint=True)
    init = {"beta": 0, "spread": 1, "u": np.zeros(max(litter) + 1)}
    return model, init, (np.searchsorted(-time, -time, "right") - 1, *others)


def intercepts(family, X, g, y, nodes=None):
    def nll(p, x, g, y):
        return family(x @ p["beta"] + p["u"][g], y)

    model = ml.Model(nll, latent=ml.Latent("u", normal("u"), nodes=nodes), constraints=TAU)
    return model, {"beta": np.zeros(X.shape[1]), "tau": 1, "u": np.zeros(max(g) + 1)}, (X, g, y)


def gamma_rows(mean, shape, y):
    return -stats.gamma.logpdf(y, shape, scale=mean / shape)


def identity_link(seed, nodes=None):
    """Each group's integrand ends where its mean does, and may have two modes."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(80), 3)
    y = rng.gamma(1.5, np.abs(20 + 6 * rng.normal(size=80))[g] / 1.5)

    def nll(p, g, y):
        return gamma_rows(p["mean"] + p["u"][g], p["shape"], y)

    constraints = dict.fromkeys(["mean", "shape", "tau"], ml.positive)
    model = ml.Model(nll, latent=ml.Latent("u", normal("u"), nodes=nodes), constraints=constraints)
    return model, dict.fromkeys(constraints, 1) | {"u": np.zeros(80)}, (g, y)


def identity_link_exactly(y):
    means = np.exp(np.linspace(np.log(0.02), np.log(150), 1500))

    def nll(p, y):
        logs = stats.norm.logpdf(means, p["mean"], p["tau"]) + np.log(np.gradient(means))
        return -logsumexp(logs - gamma_rows(means[:, None], p["shape"], y).sum(axis=1))

    model = ml.Model(nll, constraints=ml.positive)
    return ml.fit(model, {"mean": 20, "shape": 1.5, "tau": 6}, y.reshape(-1, 3))


def nested(sites, plots, rows, scales, seed=0, nodes=None):
    """Binary rows, in plots within sites."""
    rng = np.random.default_rng(seed)
    plot = np.repeat(np.arange(sites * plots), rows)
    site = plot // plots
    eta = (
        scales[0] * rng.normal(size=sites)[site] + scales[1] * rng.normal(size=sites * plots)[plot]
    )
    y = rng.logistic(size=len(eta)) < eta - 0.5

    def nll(p, site, plot, y):
        return logit(p["mean"] + p["u"][site] + p["v"][plot], y)

    latent = ml.Latent(["u", "v"], normal("u", "v"), nodes=nodes)
    init = {"mean": 0, "tau": np.ones(2), "u": np.zeros(sites), "v": np.zeros(sites * plots)}
    return ml.Model(nll, latent=latent, constraints=TAU), init, (site, plot, y)


def nested_exactly(site, plot, y):
    """By one fixed grid within another, from the number of plots with each count of successes."""
    rows = len(y) // (plot.max() + 1)
    counts = np.eye(rows + 1)[np.bincount(plot, y).astype(int)].reshape(
        site.max() + 1, -1, rows + 1
    )
    z = np.linspace(-6, 6, 97)
    log_weights = scipy.stats.norm.logpdf(z) + np.log(z[1] - z[0])

    def nll(p, counts):
        eta = (p["mean"] + p["tau"][0] * z[:, None] + p["tau"][1] * z)[..., None]
        logs = np.arange(rows + 1) * eta - rows * jnp.logaddexp(0, eta)
        return -logsumexp(log_weights + logsumexp(logs + log_weights[:, None], axis=1) @ counts)

    return ml.fit(ml.Model(nll, constraints=TAU), {"mean": 0, "tau": np.ones(2)}, counts.sum(1))


def series(family, length, mean, phi, tau, seed=0, nodes=None):
    """Around a stationary autoregression."""
    rng = np.random.default_rng(seed)
    steps = tau * rng.normal(size=length + 200)
    eta = mean + scipy.signal.lfilter([1], [1, -phi], steps)[200:]
    y = rng.poisson(np.exp(eta)) if family is poisson else 1 * (rng.logistic(size=length) < eta)

    def autoregression(p):
        u, phi, tau = p["u"], p["phi"], p["tau"]
        first = stats.norm.logpdf(u[0], 0, tau / jnp.sqrt(1 - phi**2))
        return first + stats.norm.logpdf(u[1:], phi * u[:-1], tau).sum()

    model = ml.Model(
        lambda p, t, y: family(p["mean"] + p["u"][t], y),
        latent=ml.Latent("u", autoregression, nodes=nodes),
        constraints=TAU | {"phi": ml.interval(-1, 1)},
    )
    return model, {"mean": 0, "phi": 0, "tau": 1, "u": np.zeros(length)}, (np.arange(length), y)


def series_exactly(family, y, near):
    """By a filter on a fixed grid of states."""
    z = np.linspace(-6, 6, 81)

    def nll(p, y):
        spread = jnp.sqrt(1 - p["phi"] ** 2)
        moves = stats.norm.pdf(z, p["phi"] * z[:, None], spread) * (z[1] - z[0])
        chances = jnp.exp(-family(p["mean"] + z * p["tau"] / spread, y[:, None]))

        def step(belief, chance):
            total = belief @ chance
            return belief * chance / total @ moves, -jnp.log(total)

        return lax.scan(step, stats.norm.pdf(z) * (z[1] - z[0]), chances)[1]

    model = ml.Model(nll, constraints=TAU | {"phi": ml.interval(-1, 1)}, joint=True)
    return ml.fit(model, {name: near[name] for name in ("mean", "phi", "tau")}, y)


def distance(fit, known):
    """The largest between their estimates, in the standard errors of the one that is `known`."""
    gaps = (abs(fit.params[name] - known.params[name]) / se for name, se in known.stderr.items())
    return max(map(np.max, gaps))
