"""Labels, from `init` and from frames, wherever a name is shown or taken."""

import formulaic
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy import stats
from likelihoods import BERNOULLI, NORMAL, REGRESSION, SQUARES, cubic, quietly, squares_nll
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import mleap_jax as ml

X, Y = cubic(60)
COLUMNS = ["one", "age", "C(k, Sum)[T.b]", "<b>$x$:y"]
FRAME = pd.DataFrame(X, columns=COLUMNS)
LABELS = tuple(f"theta[{column}]" for column in COLUMNS)
Z = 1.959963984540054


@pytest.mark.parametrize("frame", [FRAME, pl.from_pandas(FRAME)], ids=["pandas", "polars"])
def test_a_frame_labels_what_multiplies_it(frame):
    fit = ml.fit(SQUARES, np.zeros(4), (frame, Y))
    assert fit.labels == LABELS
    assert fit.names == tuple(f"theta[{k}]" for k in range(4))
    table = fit.summary().to_dict()
    assert (list(table)[-1], tuple(table["label"]), tuple(table["name"])) == (
        "label",
        LABELS,
        fit.names,
    )
    assert all(label in fit.summary() for label in LABELS)
    assert "&lt;b&gt;$x$:y" in (page := fit._repr_html_())
    assert "<b>" not in page
    assert "mathjax_ignore" in page
    assert ml.sandwich(fit).labels == LABELS
    assert ml.fit(SQUARES, np.zeros(4), (X, Y)).labels == fit.names


def test_a_model_matrix_is_a_frame():
    rows = pd.DataFrame({"y": Y, "x": X[:, 1], "k": np.resize(list("abc"), 60)})
    y, design = formulaic.model_matrix("y ~ x * k", rows)
    fit = ml.fit(REGRESSION, {"beta": np.zeros(6), "sigma": 1.0}, (design, y))
    assert fit.labels == (*(f"beta[{column}]" for column in design.columns), "sigma")
    assert ml.wald_test(fit, ["beta[x:k[T.b]]", "beta[x:k[T.c]]"]).df == 2
    new = design.model_spec.get_model_matrix(rows[:3])
    found = ml.predict(fit, lambda p, x: x @ p["beta"], new).value
    assert_allclose(found, design.to_numpy()[:3] @ fit.params["beta"])


A, B, C = "one", "age", COLUMNS[2]


@pytest.mark.parametrize(
    ("mean", "shape", "expected"),
    [
        (lambda b, x: jnp.sum(b * x), 3, [A, B, C]),
        (lambda b, x: jnp.einsum("i,i", b, (x - np.ones(3)) / 2), 3, [A, B, C]),
        (lambda b, x: b[0] + x @ b[1:], 4, ["0", A, B, C]),
        (lambda b, x: x[1:] @ b, 2, [B, C]),
        (lambda b, x: x[::-1] @ b, 3, [C, B, A]),
        (lambda b, x: jnp.concatenate([jnp.ones(1), x]) @ b, 4, ["0", A, B, C]),
        (lambda b, x: (x @ b).sum(), (3, 1), [f"{A},0", f"{B},0", f"{C},0"]),
        (lambda b, x: (x @ b.T).sum(), (1, 3), [f"0,{A}", f"0,{B}", f"0,{C}"]),
        (lambda b, x: b[x[0].astype(int) - 1] @ x, (1, 3), [f"0,{A}", f"0,{B}", f"0,{C}"]),
        (lambda b, x: x**2 @ b, 3, "012"),
        (lambda b, x: x[jnp.array([2, 0, 1])] @ b, 3, "012"),
        (lambda b, x: x[:2] @ b + x[1:] @ b, 2, "01"),
    ],
)
def test_labels_follow_the_jaxpr(mean, shape, expected):
    model = ml.Model(lambda b, x, y: (y - mean(b, x)) ** 2 / 2)
    fit = ml.fit(model, np.zeros(shape), (FRAME.iloc[:, :3], Y), fixed="theta")
    assert fit.labels == tuple(f"theta[{each}]" for each in expected)


def test_groups_and_joint_models_are_labelled():
    def total(*rows):
        return squares_nll(*rows).sum()

    assert ml.fit(ml.Model(total, joint=True), np.zeros(4), (FRAME, Y)).labels == LABELS
    assert (
        ml.fit(ml.Model(total), np.zeros(4), (FRAME, Y), groups=np.arange(60) // 7).labels == LABELS
    )


WEIGHTS = pd.DataFrame(np.zeros((2, 3)), index=["a,b", "c"], columns=[1, 2, 3])
TARGET = ml.Model(lambda p, y: jnp.sum((p["W"] - y) ** 2) / 2)


@pytest.mark.parametrize(
    ("fixed", "entries"),
    [
        ("W[a,b,'2']", [1]),
        ("W[:,0]", [0, 3]),
        ("W[c]", [3, 4, 5]),
        ("W[c, 1:]", [4, 5]),
        ("W[0,1]", [1]),
        (["W[-1,::2]", "W[a,b,'1']"], [0, 3, 5]),
    ],
)
def test_options_take_labels_and_slices(fixed, entries):
    fit = ml.fit(TARGET, {"W": WEIGHTS}, Y, fixed=fixed)
    assert fit.labels[1] == "W[a,b,'2']"  # quoted, or it would read as the name of the third column
    assert np.flatnonzero(fit.stderr["W"] == 0).tolist() == entries


def test_priors_profiles_and_plots_take_labels():
    model = ml.Model(squares_nll, ml.priors.normal(0.1, on=["theta[age]", "theta[2:]"]))
    fit = ml.fit(model, np.zeros(4), (FRAME, Y))
    assert_allclose(fit.params, np.linalg.solve(X.T @ X + np.diag([0, 100, 100, 100]), X.T @ Y))
    assert_allclose(model.loss(fit.params, (FRAME, Y)), fit.loss, rtol=1e-5)
    fit = ml.fit(model, pd.Series(0.0, COLUMNS), (X, Y))
    lower, _ = ml.profile_interval(fit, names=LABELS[3])
    assert_allclose(lower, [np.nan] * 3 + [fit.conf_int()[0][3]], rtol=1e-6)
    ax = ml.plot.estimates(fit, names=LABELS[2:])
    ax.figure.canvas.draw()
    assert [t.get_text() for t in ax.get_yticklabels()] == [LABELS[2], r"theta[<b>\$x\$:y]"]
    path = ml.fit_path(model, np.zeros(4), (FRAME, Y), [1.0, 2.0])
    legend = ml.plot.path(path, names="theta[age]").get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["theta[age]"]
    pyplot.close("all")


def test_messages_show_labels_and_flagged_keeps_names():
    fit = quietly(ml.fit, SQUARES, np.zeros(5), (FRAME.assign(twice=2 * X[:, 1]), Y))
    assert "theta[age], theta[twice]" in fit.message
    assert fit.flagged == ("theta[1]", "theta[4]")


def test_bad_labels():
    with pytest.raises(ValueError, match="'a' is repeated in theta in `init`"):
        ml.fit(SQUARES, pd.Series(0.0, list("abca")), (X, Y))
    with pytest.raises(ValueError, match="'a' is repeated in a frame"):
        ml.fit(SQUARES, np.zeros(4), (pd.DataFrame(X, columns=list("abca")), Y))
    with pytest.raises(ValueError, match=r"theta has 3 labels.*4 columns"):
        ml.fit(SQUARES, pd.Series(0.0, COLUMNS[:3]), (FRAME, Y))
    for name in ("theta[height]", "theta[4]", "theta[2:2]", "theta[0,0]"):
        with pytest.raises(ValueError, match=r"not a parameter. The parameters are theta\[one\]"):
            ml.fit(SQUARES, np.zeros(4), (FRAME, Y), fixed=name)
    with pytest.raises(ValueError, match="paired by position"):
        ml.fit(SQUARES, pd.Series(0.0, COLUMNS[::-1]), (FRAME, Y))


def test_a_symmetric_entry_prints_once():
    model = ml.Model(
        lambda S, x: -stats.multivariate_normal.logpdf(x, jnp.zeros(2), S),
        constraints=ml.positive_definite,
    )
    summary = ml.fit(model, np.eye(2), X[:, 1:3]).summary()
    assert [str(summary).count(f"theta[{i},{j}]") for i, j in np.ndindex(2, 2)] == [1, 0, 1, 1]
    assert "more" not in summary
    assert len(summary.to_frame()) == 4


def test_limits_on_the_unconstrained_scale():
    fit = ml.fit(BERNOULLI, 0.5, np.arange(20) == 0)
    assert fit.conf_int()[0] < 0
    assert "constrained=True" in fit.summary()
    expected = expit(logit(0.05) + np.array([-Z, Z]) / np.sqrt(20 * 0.05 * 0.95))
    assert_allclose(fit.conf_int(constrained=True), expected, rtol=1e-6)
    assert_allclose(fit.summary(constrained=True).to_dict()["lower"], expected[0], rtol=1e-6)
    assert "constrained=True" not in fit.summary(constrained=True)

    fit = ml.fit(NORMAL, {"mu": 0.0, "sigma": 1.0}, Y)
    lower, upper = fit.conf_int(constrained=True)
    assert_allclose(
        [lower["sigma"], upper["sigma"]], Y.std() * np.exp(np.array([-Z, Z]) / 120**0.5)
    )
    assert lower["mu"] == fit.conf_int()[0]["mu"]
    assert "constrained=True" not in fit.summary()
