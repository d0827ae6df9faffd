"""What a user of release ebeb6f7 wrote and stored.

Run under that release, this file fills `data/ebeb6f7`. The stored objects refer to the likelihoods
here by name, so these must stay where they are.
"""

import inspect
import json
import lzma
import pickle
import warnings
from operator import attrgetter
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from jax.scipy import stats
from likelihoods import flat, logistic_nll, regression_nll, squares_nll

import mleap_jax as ml

FOLDER = Path(__file__).parent / "data" / "ebeb6f7"

ROW = np.arange(60)
X = np.column_stack([np.ones(60), np.sin(ROW), np.cos(3.0 * ROW)])
GROUP = ROW % 12
NOISE = np.sin(ROW**2.0)
Y = X @ [1.0, 2.0, 0.0] + NOISE + np.cos(GROUP)
LABELS = X[:, 1] + 2 * NOISE > 0
MANY_GROUPS = np.arange(630) % 210
MANY_X = np.sin(np.arange(630.0))
MANY_Y = MANY_X + np.sin(np.arange(630.0) ** 2)
TABLE = [["abc"[k % 3], Y[k]] for k in ROW]


def with_effects(p, group, x, y):
    return -stats.norm.logpdf(y, p["u"][group] + p["slope"] * x, p["sigma"])


def effect_density(p):
    return stats.norm.logpdf(p["u"], 0, p["tau"]).sum()


def calibration(p):
    return -stats.norm.logpdf(p["sigma"], 1.0, 0.1)


def choice(beta, x, y):
    return jnp.log(jnp.exp(x @ beta).sum()) - (x @ beta)[jnp.argmax(y)]


def absolute(beta, x, y):
    return jnp.abs(y - x @ beta)


def problems():
    """By name: the model, the start, the data and the options."""
    import pandas as pd

    scale, zeros = {"sigma": ml.positive}, np.zeros(3)
    regression, start = ml.Model(regression_nll, constraints=scale), {"sigma": 1.0, "beta": zeros}
    frame = pd.DataFrame(X, columns=pd.Index(["one", "sine", "cosine"], dtype=object))
    latent = ml.Latent("u", effect_density)
    parts = {"rows": regression_nll, "calibration": calibration}
    return {
        "plain": (regression, start, (X, Y), {"weights": 1.0 + ROW % 3}),
        "fractions": (regression, start, (X, Y), {"weights": 0.5 + ROW % 3}),
        "labelled": (regression, start, (frame, Y), {"fixed": "beta[cosine]"}),
        "latent": (
            ml.Model(with_effects, latent=latent, constraints=scale | {"tau": ml.positive}),
            {"u": np.zeros(12), "slope": 0.0, "sigma": 1.0, "tau": 1.0},
            (GROUP, X[:, 1], Y),
            {},
        ),
        "effects": (
            ml.Model(with_effects, constraints=scale),
            {"u": np.zeros(210), "slope": 0.0, "sigma": 1.0},
            (MANY_GROUPS, MANY_X, MANY_Y),
            {},
        ),
        "parts": (
            ml.Model(parts, constraints=scale),
            start,
            {"rows": (X, Y), "calibration": None},
            {},
        ),
        "groups": (ml.Model(choice), zeros[:2], (X[:, 1:], NOISE), {"groups": ROW % 14}),
        "kinks": (ml.Model(absolute), zeros, (X, Y), {}),
        "lasso": (ml.Model(squares_nll, ml.priors.laplace(0.1)), zeros, (X, Y), {}),
        "sparse": (ml.Model(logistic_nll), zeros, (scipy.sparse.csr_array(X), LABELS), {}),
        "far limits": (
            ml.Model(squares_nll, constraints=ml.interval(-1e7, np.inf)),
            zeros,
            (X, Y),
            {},
        ),
    }


def fits():
    found = {
        name: ml.fit(model, init, data, **options)
        for name, (model, init, data, options) in problems().items()
    }
    return found | {"clustered": ml.sandwich(found["plain"], GROUP)}


def others():
    lasso = problems()["lasso"][0]
    model, start, data, _ = problems()["plain"]
    return {
        "many": ml.fit_many(model, start, data, by=ROW % 2),
        "path": ml.fit_path(lasso, np.zeros(3), data, [0.1, 1.0, 3.0], folds=3),
        "bootstrap": ml.bootstrap(ml.fit(model, start, data), 20),
        "polynomial": ml.PolynomialRegression(2, "ridge", 0.5).fit(X[:, 1:2], Y),
        "bayes": ml.NaiveBayes().fit(TABLE, LABELS),
    }


def summaries():
    """Those of fits whose covariance is more than a dense root."""
    fitted = {name: ml.fit(*problems()[name][:3]) for name in ("effects", "latent")}
    wide = np.sin(np.outer(ROW[1:3], np.arange(2001)))
    ridge = ml.Model(squares_nll, ml.priors.normal(1.0))
    fitted["sandwich"] = ml.sandwich(fitted["effects"])
    fitted["matrix-free"] = ml.fit(ridge, np.zeros(2001), (wide, Y[:2]))
    return {name: fit.summary() for name, fit in fitted.items()}


def store_summaries():
    made = summaries()
    errors = {name: each.to_dict()["stderr"] for name, each in summaries().items()}
    (FOLDER / "summaries.pkl.xz").write_bytes(lzma.compress(pickle.dumps((made, errors))))


def shown_by_fit(fit):
    return flat((fit.params, fit.stderr, fit.conf_int(), fit.loss, fit.loglik, fit.aic, fit.bic))


def shown_by_others(stored):
    many, path, bootstrap = stored["many"], stored["path"], stored["bootstrap"]
    return {
        "many": flat((many.params, many.stderr, many.loglik, many.converged, many.groups)),
        "path": flat((path.params, path.cv_loss, path.best_strength, shown_by_fit(path.best))),
        "bootstrap": flat((bootstrap.params, bootstrap.stderr, bootstrap.conf_int())),
        "polynomial": flat(stored["polynomial"].predict(X[:, 2:], return_std=True)),
        "bayes": flat(stored["bayes"].predict_proba(TABLE)),
    }


def train(checkpoint, epochs):
    """A watched run in float32, whose checkpoint holds every array that the format has."""
    solver = ml.SGD(
        optax.adam(0.05),
        batch_size=16,
        epochs=epochs,
        checkpoint=checkpoint,
        validation=(X[40:], LABELS[40:]),
        patience=50,
    )
    data = X[:40], LABELS[:40]
    return ml.fit(ml.Model(logistic_nll), np.zeros(3), data, solver=solver, dtype="float32")


def signatures():
    def text(public):
        if not callable(public) or public in (ml.Fit, ml.Status) or "Warning" in str(public):
            return None
        bare = inspect.Parameter.empty
        each = inspect.signature(public).parameters.values()
        return str(inspect.Signature([parameter.replace(annotation=bare) for parameter in each]))

    names = [*ml.__all__, "Model.loss", "Fit.conf_int", "Fit.summary", "Fit.save"]
    for module in ("priors", "closed_form", "plot"):
        names += [f"{module}.{name}" for name in getattr(ml, module).__all__]
    return {name: text(attrgetter(name)(ml)) for name in names}


def store():
    FOLDER.mkdir(exist_ok=True)
    fitted, rest = fits(), others()
    for name, fit in fitted.items():
        fit.save(FOLDER / f"{name}.npz")
    shown = {name: shown_by_fit(fit) for name, fit in fitted.items()} | shown_by_others(rest)
    np.savez_compressed(FOLDER / "shown.npz", **shown)
    (FOLDER / "pickles.pkl").write_bytes(pickle.dumps(fitted | rest))
    store_summaries()
    (FOLDER / "signatures.json").write_text(json.dumps(signatures(), indent=0) + "\n")
    with warnings.catch_warnings(action="ignore"):
        train(FOLDER / "checkpoint.npz", 3)


if __name__ == "__main__":
    import released_ebeb6f7

    released_ebeb6f7.store()
