"""Every pair of features in one Poisson model, against a dense version of it in NumPy."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.sparse
from jax.scipy import stats
from likelihoods import quietly
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import mleap_jax as ml
from mleap_jax import plan

FEATURES = [
    "sparse",
    "effects",
    "series",
    "latent",
    "lasso",
    "positive",
    "fixed",
    "weights",
    "groups",
    "parts",
    "joint",
    "disk",
    "float32",
    "devices",
    "validation",
    "rule",
]
RULED_OUT = {
    ("latent", "validation"): "sum over rows",
    ("weights", "joint"): "independent rows",
    ("groups", "joint"): "Leave out `joint`",
    ("joint", "devices"): "no independent rows",
    ("joint", "validation"): "independent rows",
    ("validation", "rule"): "cannot honour",
}
ROWS, LEVELS, STRENGTH, LATENT_SD, FIRST_PART = 120, 5, 15.0, 0.7, 72

RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 4)) * [1, 1, 0.05, 1] * (RNG.random((ROWS, 4)) < 0.6)
G, T, H = RNG.integers(LEVELS, size=(3, ROWS))
SETS = np.arange(ROWS) // 4
SETS[:2] = 1  # so that there are three sizes
Y = RNG.poisson(np.exp(X @ [0.5, -0.4, 0, 0.3] + np.sin(G) / 2 + T / 8 + np.cos(2 * H)))
WEIGHTS = 1 + SETS % 3
CONTRAST = np.array([1.0, 1, 0, 0])


def leaves(on):
    lengths = {"a": "effects", "s": "series", "u": "latent"}
    init = {name: np.zeros(LEVELS) for name, feature in lengths.items() if feature in on}
    return init | {"b": np.full(4, 0.25), "rate": 1.0}


def smooth_prior(p):
    """It serves both NumPy and JAX."""
    total = -((p["rate"] - 1) ** 2) / 2
    if "a" in p:
        total -= p["a"] @ p["a"] / 2
    if "s" in p:
        total -= 2 * ((p["s"][1:] - p["s"][:-1]) ** 2).sum() + p["s"] @ p["s"] / 2
    return total


def fitted(on, folder):
    def terms(p, x, g, t, h, y, _):
        eta = x @ p["b"] + jnp.log(p["rate"])
        for name, codes in (("a", g), ("s", t), ("u", h)):
            eta += p[name][codes] if name in p else 0
        each = jnp.exp(eta) - y * eta
        return each.sum() if "groups" in on else each

    def log_prior(p):
        return smooth_prior(p) - (STRENGTH * jnp.abs(p["b"]).sum() if "lasso" in on else 0)

    def by_part(value):
        if "parts" not in on:
            return value
        cuts = {"early": slice(FIRST_PART), "late": slice(FIRST_PART, None)}
        return {part: jax.tree.map(lambda c: c[cut], value) for part, cut in cuts.items()}  # noqa: B023

    columns = [scipy.sparse.csr_array(X) if "sparse" in on else X, G, T, H, Y, SETS]
    for k in range("sparse" in on, len(columns)) if "disk" in on else ():
        np.save(folder / f"{k}.npy", columns[k])
        columns[k] = np.load(folder / f"{k}.npy", mmap_mode="r")
    density = ml.Latent("u", lambda p: stats.norm.logpdf(p["u"], 0, LATENT_SD).sum(), nodes=1)
    model = ml.Model(
        {"early": terms, "late": terms} if "parts" in on else terms,
        log_prior,
        constraints={"rate": ml.positive} if "positive" in on else None,
        latent=density if "latent" in on else None,
        joint="joint" in on,
        subject_to=[ml.equal(lambda p: CONTRAST @ p["b"])] * ("rule" in on),
    )
    data = by_part(tuple(columns))
    options = {
        "fixed": ("fixed", "b[3]"),
        "weights": ("weights", by_part(WEIGHTS)),
        "groups": ("groups", by_part(SETS)),
        "float32": ("dtype", "float32"),
        "devices": ("devices", jax.devices("cpu")[:2]),
        "validation": ("solver", ml.SGD(optax.adam(0.01), epochs=2, validation=data)),
    }
    chosen = dict(options[feature] for feature in on if feature in options)
    is_sparse = {"sparse_hessian": True} if {"effects", "series"} & set(on) else {}
    with plan.forced(**({} if "latent" in on else is_sparse)):
        fit = quietly(ml.fit, model, leaves(on), data, **chosen)
        return fit, None if "validation" in on else fit.stderr


def dense_nll(p, weights):
    """With any latent variables integrated out by Laplace's formula."""
    eta = X @ p["b"] + np.log(p["rate"])
    for name, codes in (("a", G), ("s", T)):
        eta = eta + (p[name][codes] if name in p else 0)
    if "u" not in p:
        return weights @ (np.exp(eta) - Y * eta)
    u = np.array(p["u"])
    for _ in range(4):
        mean = np.exp(eta + u[H])
        curvature = np.bincount(H, weights * mean) + LATENT_SD**-2
        u -= (np.bincount(H, weights * (mean - Y)) + u / LATENT_SD**2) / curvature
    joint = weights @ (mean - Y * (eta + u[H])) + u @ u / (2 * LATENT_SD**2)
    return joint + np.log(curvature * LATENT_SD**2).sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize("on", list(combinations(FEATURES, 2)), ids="+".join)
def test_each_pair_of_features_agrees_with_the_dense_model(on, tmp_path):
    if on in RULED_OUT:
        with pytest.raises(ValueError, match=RULED_OUT[on]):
            fitted(on, tmp_path)
        return
    fit, stderr = fitted(on, tmp_path)
    digits = 1e-3 if "float32" in on else 1e-5
    weights = WEIGHTS if "weights" in on else np.ones(ROWS)
    names = [name for name in fit.params if name != "u"]
    cuts = np.cumsum([np.size(fit.params[name]) for name in names])[:-1]

    def joined(tree):
        return np.hstack([tree.get(name, 0 * fit.params[name]) for name in names])

    def smooth(theta):
        p = fit.params | dict(zip(names, np.split(theta, cuts)))
        p["rate"] = p["rate"][0]
        return dense_nll(p, weights) - smooth_prior(p)

    theta = joined(fit.params)
    l1 = joined({"b": np.full(4, STRENGTH * ("lasso" in on))})
    assert_allclose(fit.loss, smooth(theta) + l1 @ np.abs(theta), rtol=digits / 10)
    if "validation" in on:
        held_out = dense_nll(fit.params, np.ones(ROWS)) / ROWS
        assert_allclose(fit.validation_history.min(), held_out, rtol=digits)
        return

    assert fit.status == "converged"
    zeros = (l1 > 0) & (theta == 0)
    assert zeros.any() == ("lasso" in on)
    moving = ~zeros & (joined({"b": np.array([0, 0, 0, "fixed" in on])}) == 0)
    gradient = approx_fprime(theta, smooth, centered=True) + l1 * np.sign(theta)
    normal = joined({"b": CONTRAST * ("rule" in on)})[moving]
    assert abs(normal @ theta[moving]) < 1e-14
    basis = scipy.linalg.null_space(normal[None])
    hessian = approx_hess3(theta, smooth, 1e-3)[np.ix_(moving, moving)]
    covariance = basis @ np.linalg.inv(basis.T @ hessian @ basis) @ basis.T
    assert gradient[moving] @ covariance @ gradient[moving] < digits**2
    assert (np.abs(gradient[zeros]) < STRENGTH).all()
    assert_allclose(joined(stderr)[moving], np.sqrt(covariance.diagonal()), rtol=10 * digits)


AFTERWARDS = [(each,) for each in FEATURES if each != "validation"]
AFTERWARDS += [("latent", each) for each in ("sparse", "lasso", "weights", "parts", "rule")]
AFTERWARDS += [("lasso", "positive"), ("sparse", "groups"), ("weights", "parts")]


@pytest.mark.slow
@pytest.mark.parametrize("on", AFTERWARDS, ids="+".join)
def test_leaving_out_and_the_posterior_agree_with_the_dense_model(on, tmp_path):
    fit, _ = fitted(on, tmp_path)
    weights = WEIGHTS if "weights" in on else np.ones(ROWS)
    draws = ml.posterior(fit).draws
    eta = draws["b"] @ X.T + np.log(draws["rate"])[:, None]
    eta += sum(draws[name][:, codes] for name, codes in zip("asu", (G, T, H)) if name in draws)
    own = draws["b"][:, 2]
    slopes = (np.exp(eta) - Y) @ (weights * X[:, 2]) + STRENGTH * ("lasso" in on) * np.sign(own)
    assert abs(np.mean(slopes * own.std())) < 0.1  # Stein's identities
    assert np.mean(slopes * (own - own.mean())) == pytest.approx(1, abs=0.1)
    if "joint" in on:
        return

    folds = SETS // 6
    by = {"early": folds[:FIRST_PART], "late": folds[FIRST_PART:]} if "parts" in on else folds
    found = ml.loo(fit, by)
    for k, held_out in enumerate(found.pointwise):
        p = {name: fit.params[name] if name == "u" else v[k] for name, v in found.params.items()}
        rest = weights * (folds != k)
        assert held_out == pytest.approx(dense_nll(p, rest) - dense_nll(p, weights), abs=2e-3)
        step = 1e-3 * p["rate"]
        nearby = (p | {"rate": p["rate"] + side * step} for side in (-1, 0, 1))
        behind, here, ahead = (dense_nll(each, rest) - smooth_prior(each) for each in nearby)
        assert abs(ahead - behind) / 2 < np.sqrt(ahead + behind - 2 * here) / 20
