"""What a user of release dad48dc wrote and stored.

Run under that release, this file writes `data/pickles_dad48dc.pkl`. The stored objects refer to
the likelihoods here by name, so these must stay where they are.
"""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import mleap_jax as ml

PICKLES = Path(__file__).parent / "data" / "pickles_dad48dc.pkl"
X = np.vander(np.linspace(-1, 1, 40), 3, increasing=True)
Y = X @ [1.0, 2.0, 0.0] + np.sin(np.arange(40.0) ** 2)
WEIGHTS = 1.0 + np.arange(40) % 3
TABLE = [["abc"[k % 3], Y[k]] for k in range(40)]
LABELS = (np.arange(40) % 3 > 0) ^ (np.arange(40) % 7 == 0)


def regression(p, x, y):
    return -stats.norm.logpdf(y, x @ p["beta"], p["sigma"])


def squares(beta, x, y):
    return (y - x @ beta) ** 2 / 2


def categorical(p, y):
    return -jnp.log(p[y])


def results():
    model = ml.Model(regression, constraints={"sigma": ml.positive})
    init, zeros = {"beta": np.zeros(3), "sigma": 1.0}, np.zeros(3)
    plain = ml.fit(model, init, (X, Y), weights=WEIGHTS)
    plain.summary(), plain.cov  # what they cache is stored too
    return {
        "plain": plain,
        "robust": ml.sandwich(plain),
        "fixed": ml.fit(model, init, (X, Y), fixed="beta[2]", solver=ml.Newton(max_steps=99)),
        "ridge": ml.fit(ml.Model(squares, ml.priors.normal(0.5)), zeros, (X, Y), solver=ml.GD()),
        "lasso": ml.fit(ml.Model(squares, ml.priors.laplace(0.2)), zeros, (X, Y)),
        "boundary": ml.fit(ml.Model(categorical, constraints=ml.simplex), zeros + 1 / 3, [0, 1, 1]),
        "polynomial": ml.PolynomialRegression(2).fit(X[:, 1:2], Y),
        "polynomial ridge": ml.PolynomialRegression(2, "ridge", 3.0).fit(X[:, 1:2], Y),
        "polynomial lasso": ml.PolynomialRegression(2, "lasso", 5.0, False).fit(X[:, 1:2], Y),
        "bayes": ml.NaiveBayes().fit(TABLE, LABELS),
    }


if __name__ == "__main__":
    import released

    PICKLES.write_bytes(pickle.dumps(released.results()))
