"""The likelihoods and simulated data of the benchmarks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import mleap_jax as ml


def logistic(beta, x, y):
    eta = x @ beta
    return jnp.logaddexp(0, eta) - y * eta


def poisson(beta, x, y):
    eta = x @ beta
    return jnp.exp(eta) - y * eta  # log y! is constant, and the peers leave it out too


def weibull(p, x, time, event):
    z = p["shape"] * (jnp.log(time) - x @ p["beta"])
    return jnp.exp(z) - event * (jnp.log(p["shape"] / time) + z)


def plain_weibull(p, time, event):
    z = p["shape"] * (jnp.log(time) - jnp.log(p["scale"]))
    return jnp.exp(z) - event * (jnp.log(p["shape"]) - jnp.log(time) + z)


SMALL_WEIBULL = ml.Model(plain_weibull, constraints=ml.positive)
SMALL_START = {"scale": 1.0, "shape": 1.0}
NORMAL = ml.Model(
    lambda p, y: -stats.norm.logpdf(y, p["mu"], p["sigma"]), constraints={"sigma": ml.positive}
)
NORMAL_START = {"mu": 0.0, "sigma": 1.0}


def design(rows, columns, rng):
    X = rng.standard_normal((rows, columns))
    X[:, 0] = 1
    return X, rng.standard_normal(columns) / np.sqrt(columns)


def glm_data(family, rows, columns, variant="", seed=0):
    rng = np.random.default_rng(seed)
    X, beta = design(rows, columns, rng)
    if variant == "rare dummy":
        X[:, 1] = np.arange(rows) % 10_000 == 0
    eta = X @ beta
    y = (
        eta + rng.logistic(size=rows) > 0 if family is logistic else rng.poisson(np.exp(eta / 2))
    ) * 1.0
    if variant == "sorted":
        order = np.argsort(y, kind="stable")
        X, y = X[order], y[order]
    if variant == "raw units":
        X[:, 1:] += rng.uniform(0, 10, columns - 1)
        X[:, 1:] *= 10.0 ** rng.integers(-3, 4, columns - 1)
    return X, y


def censored(scale, rng):
    life, limit = (
        scale * rng.weibull(1.5, scale.shape),
        2 * scale * rng.exponential(size=scale.shape),
    )
    return np.minimum(life, limit), (life <= limit) * 1.0


def small_sets(fits, rows=200):
    return censored(np.full((fits, rows), 2.0), np.random.default_rng(0))


def small_logistic():
    return ml.Model(logistic), np.zeros(6), glm_data(logistic, 400, 6)


def growth(solve):
    """Logistic growth seen at 11 times, with `solve(slope, start, times)` for the ODE."""

    def nll(p, times, y):
        path = solve(lambda u: p["rate"] * u * (1 - u / p["limit"]), p["start"], times)
        return -stats.norm.logpdf(y, path, p["sigma"])

    times = np.arange(11.0)
    y = 10 / (1 + 9 * np.exp(-0.8 * times)) + np.random.default_rng(0).normal(0, 0.2, 11)
    init = {"limit": 8.0, "rate": 1.0, "sigma": 1.0, "start": 1.0}
    return ml.Model(nll, constraints=ml.positive, joint=True), init, (times, y)


def ode_by_scan(steps=20):
    def runge_kutta(slope, start, times):
        def step(u, _, h=1 / steps):
            second = slope(u + h / 2 * slope(u))
            third = slope(u + h / 2 * second)
            return u + h / 6 * (slope(u) + 2 * second + 2 * third + slope(u + h * third)), u

        return jax.lax.scan(step, start, length=steps * len(times))[1][::steps]

    return growth(runge_kutta)


def ode_by_diffrax(adjoint="DirectAdjoint"):
    import diffrax

    def adaptive(slope, start, times):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, _: slope(u)),
            diffrax.Tsit5(),
            t0=0.0,
            t1=10.0,
            dt0=0.1,
            y0=start,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(1e-10, 1e-10),
            adjoint=getattr(diffrax, adjoint)(),
        ).ys

    return growth(adaptive)


def ode_by_checkpoints():
    return ode_by_diffrax("RecursiveCheckpointAdjoint")
