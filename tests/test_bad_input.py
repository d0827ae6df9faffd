"""Each mistake gets an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from likelihoods import NORMAL, NORMAL_START, SQUARES, cubic, normal_nll

import mleap_jax as ml

X, Y = cubic()
GAPPED = np.where((np.arange(200) == 17)[:, None] & (np.arange(4) == 2), np.nan, X)
FRAME = pd.DataFrame({"y": [1.0, np.inf, 3.0], "site": list("abc")})
BASE = {"model": SQUARES, "init": np.zeros(4), "data": (X, Y)}


def scalar(nll, data=(1.0, 2.0), *prior, **options):
    return {
        "model": ml.Model(nll, *prior, **options),
        "init": 1.0,
        "data": data if isinstance(data, pd.DataFrame) else list(data),
    }


def normal(**init):
    return {"model": NORMAL, "init": NORMAL_START | init, "data": [1, 2, 6]}


def effects(nll, **options):
    return {"model": ml.Model(nll, **options), "init": np.zeros(3), "data": [1, 2, 3, 1]}


def scanned(p, groups):
    return jax.lax.scan(lambda _, g: (None, (p[g] - 1) ** 2), None, groups)[1]


CASES = [
    ({"data": (X, Y[1:])}, r"data\[0\] has 200 rows and data\[1\] has 199"),
    ({"data": (X[:0], Y[:0])}, "no rows"),
    ({"data": [X, Y]}, "tuple"),
    ({"data": (X, 3.0)}, r"data\[1\] is a single number"),
    ({"data": (GAPPED, Y)}, r"row 17. There data\[0\] is nan in column 2"),
    ({"data": (X, np.ma.masked_where(np.arange(200) == 5, Y))}, "row 5"),
    ({"data": (FRAME, FRAME["y"])}, "column 'site', row 0"),
    (scalar(lambda m, r: (r["y"] - m) ** 2, FRAME), r"row 1. There data\['y'\] is inf"),
    (scalar(lambda m, r: m * (r["site"] == "a"), FRAME), "column 'site'"),
    (scalar(lambda m, y: (y - m - y.mean()) ** 2, [1, 2, np.nan], joint=True), "row 2"),
    ({"weights": np.r_[np.ones(199), np.nan]}, "but row 199"),
    ({"weights": np.r_[np.ones(199), -1], "sampling": False}, "must not be negative"),
    ({"weights": np.ones(3)}, "one value per row"),
    ({"weights": np.zeros(200)}, "all zero"),
    ({"init": np.array([0, np.inf, 0, 0])}, r"theta\[1\] is not"),
    (normal(sigma=-1), "inside.*sigma = -1"),
    (scalar(lambda m, y: -jnp.log(y - m), [2, 1]), "inf at `init` in row 1"),
    (scalar(lambda m, y: (y - m) ** 2, [1], lambda m: jnp.log(m - 2)), "`log_prior` is not finite"),
    (scalar(lambda m, y: jnp.stack([m, y])), r"returned shape \(2,\)"),
    (scalar(lambda m, y: None), "must return a real number"),
    ({"model": ml.Model(SQUARES.nll, lambda b: -(b**2))}, r"`log_prior`.*\(4,\)"),
    (scalar(lambda m, y: np.exp(m - y)), "jax.numpy"),
    (scalar(lambda m, y: m if y > 0 else -m), "jnp.where"),
    (
        scalar(lambda k, t: k**2 + jnp.sqrt(t - k), [3, 2, 1]),
        "theta is not finite in row 2.*infinite",
    ),
    (effects(lambda p, g: (p[g] - 1) ** 2), "out of range in row 2"),
    (effects(scanned, joint=True), "out of range in row 2"),
    (normal() | {"fixed": ["m"]}, "'m', which is not a parameter"),
    (normal() | {"model": ml.Model(normal_nll, constraints={"sd": ml.positive})}, "'sd'"),
    (normal() | {"model": ml.Model(normal_nll, ml.priors.normal(1))}, "`on=`"),
    (
        {"model": ml.Model(SQUARES.nll, constraints=ml.simplex), "fixed": "theta[0]"},
        "all of it or none",
    ),
    ({"model": ml.Model(SQUARES.nll, constraints=ml.simplex), "init": np.ones(4)}, "simplex"),
    (scalar(lambda m, y: (y - m) ** 2, joint=True) | {"solver": ml.SGD()}, "independent rows"),
    ({"solver": optax.sgd(1)}, r"ml.GD\(optax"),
    ({"dtype": "float16"}, "`dtype`"),
    ({"starts": 0}, "`starts`"),
    ({"devices": []}, "`devices`"),
]


@pytest.mark.parametrize(("changes", "message"), CASES, ids=[message for _, message in CASES])
def test_fit_refuses(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ml.fit(**BASE | changes)


def test_what_only_looks_bad_is_accepted():
    def nll(p, group, bound):
        return (jnp.where(group < 2, p[group], 0) - jnp.minimum(bound, 5)) ** 2

    fit = ml.fit(ml.Model(nll), np.zeros(2), ([0, 1, 2], [1, np.inf, 0]))
    np.testing.assert_allclose(fit.params, [1, 5])


def test_a_start_that_is_bad_only_exactly_at_zero():
    with pytest.raises(ValueError, match="is inf at `init`"):
        ml.fit(ml.Model(lambda mu, y: (y - mu) ** 2 + jnp.where(mu == 0, jnp.inf, 0)), 0, [1, 2])
