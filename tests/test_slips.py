"""An ordinary slip in the data is refused, from every entry point, and a good program is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from likelihoods import SQUARES, squares_nll
from numpy.testing import assert_allclose

import mleap_jax as ml

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(120, 3)), columns=["a", "b", "c"])
Y = pd.Series(FRAME @ [1, 2, -3] + RNG.normal(size=120), name="y")
CODES = np.arange(120) % 3
BETA, MEANS = np.linalg.lstsq(FRAME, Y)[0], Y.groupby(CODES).mean().to_numpy()
BY_GROUP = ml.Model(lambda a, g, y: (y - a[g]) ** 2 / 2)
ZEROS = np.zeros(3)

ENTRY_POINTS = {
    "fit": lambda model, data: ml.fit(model, ZEROS, data),
    "fit_many": lambda model, data: ml.fit_many(model, ZEROS, data, by=np.zeros(len(data[0]))),
    "fit_path": lambda model, data: ml.fit_path(
        ml.Model(model.nll, model.log_prior or ml.priors.normal(1.0)), ZEROS, data, [1.0]
    ),
    "argmin": lambda model, data: ml.argmin(model, ZEROS, data),
    "loss": lambda model, data: model.loss(ZEROS, data),
}
everywhere = pytest.mark.parametrize("enter", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


@pytest.fixture(scope="module")
def fit():
    return ml.fit(SQUARES, ZEROS, (FRAME, Y))


@everywhere
def test_rows_whose_labels_disagree(enter):
    for data in [(FRAME.drop(3), Y.drop(100)), (FRAME, Y.sample(frac=1, random_state=0))]:
        with pytest.raises(ValueError, match=r"different pandas indexes.*to_numpy"):
            enter(SQUARES, data)


def test_columns_whose_labels_disagree(fit):
    with pytest.raises(ValueError, match="paired by position"):
        ml.fit(SQUARES, pd.Series(0.0, ["c", "b", "a"]), (FRAME, Y))
    with pytest.raises(ValueError, match="order"):
        ml.predict(fit, lambda beta, x: x @ beta, (FRAME[["c", "b", "a"]],))
    with pytest.raises(ValueError, match="different pandas indexes"):
        ml.predict(fit, lambda beta, x, y: x @ beta + y, (FRAME, Y[::-1]))
    with pytest.raises(ValueError, match="different pandas indexes"):
        ml.closed_form.least_squares(FRAME, Y[::-1])


def test_a_frame_beside_plain_arrays():
    shuffled = FRAME.set_axis(RNG.permutation(120))
    fit = ml.fit(SQUARES, ZEROS, (shuffled, Y.to_numpy()), weights=[1] * 120)
    assert_allclose(fit.params, BETA)


@pytest.mark.parametrize("joint", [False, True])
def test_a_column_that_would_broadcast(joint):
    model = ml.Model(lambda *args: squares_nll(*args).sum(), joint=joint)
    groups = None if joint else np.arange(120) // 4
    with pytest.raises(ValueError, match="broadcasts to n × n"):
        ml.fit(model, ZEROS, (FRAME, Y.to_frame()), groups=groups)
    assert_allclose(ml.fit(model, ZEROS, (FRAME, Y), groups=groups).params, BETA)


@everywhere
@pytest.mark.parametrize(("code", "cause"), [(-1, "negative code"), (3, "out of range")])
def test_a_bad_code(enter, code, cause):
    with pytest.raises(ValueError, match=cause):
        enter(BY_GROUP, (np.where(np.arange(120) == 7, code, CODES), Y))


def test_a_negative_index_that_is_meant_or_unused():
    codes = np.where(CODES == 2, -1, CODES)
    for nll in (
        lambda a, g, y: (y - jnp.where(g < 0, a[-1], a[g])) ** 2,
        lambda a, g, y: (y - a[g % 3]) ** 2,
        lambda a, g, y: (y - a[np.array([0, 1, -1])] @ (g == jnp.array([0, 1, -1]))) ** 2,
    ):
        assert_allclose(ml.fit(ml.Model(nll), ZEROS, (codes, Y)).params, MEANS)
    ignored = ml.fit(BY_GROUP, np.zeros(2), (codes, Y), weights=codes >= 0)
    assert_allclose(ignored.params, MEANS[:2])


@everywhere
def test_an_index_past_the_end_in_a_prior(enter):
    with pytest.raises(ValueError, match="`log_prior` indexes out of range"):
        enter(ml.Model(squares_nll, lambda a: -(a[3] ** 2)), (FRAME, Y))


@pytest.mark.parametrize(
    "ask",
    [
        ml.delta,
        ml.wald_test,
        lambda fit, fn: ml.profile_interval(fit, of=fn),
        lambda fit, fn: ml.predict(fit, lambda a, x: fn(a) * x, [1.0]),
    ],
    ids=["delta", "wald_test", "profile_interval", "predict"],
)
def test_an_index_past_the_end_in_a_question(ask, fit):
    with pytest.raises(ValueError, match="indexes out of range"):
        ask(fit, lambda a: a[3])


def test_a_bad_code_beside_latent_variables_or_in_new_rows(fit):
    def model(density):
        return ml.Model(lambda p, g, y: (y - p["u"][g]) ** 2, latent=ml.Latent("u", density))

    with pytest.raises(ValueError, match="`log_density` indexes out of range"):
        ml.fit(model(lambda p: -(p["u"][3] ** 2)), {"u": ZEROS}, (CODES, Y))
    with pytest.raises(ValueError, match=r"row 0, with a negative code"):
        ml.fit(model(lambda p: -p["u"] @ p["u"]), {"u": ZEROS}, (CODES - 1, Y))
    with pytest.raises(ValueError, match=r"row 1, with a negative code"):
        ml.predict(fit, lambda a, g: a[g], [0, -1])


def test_labels_that_one_hot_would_drop():
    model = ml.Model(lambda a, g, y: (y - jax.nn.one_hot(g, 3) @ a) ** 2)
    with pytest.raises(ValueError, match="out of range in row 2"):
        ml.fit(model, ZEROS, (CODES + 1, Y))
    assert_allclose(ml.fit(model, ZEROS, (CODES, Y)).params, MEANS)


@pytest.mark.parametrize(
    "code",
    [
        lambda t: jnp.where(t == 1, 1, jnp.where(t == 2, 2, 0)),
        lambda t: jnp.digitize(t, jnp.array([0.5, 1.5])),
        lambda t: jnp.searchsorted(jnp.array([0.5, 1.5]), t),
    ],
    ids=["where", "digitize", "searchsorted"],
)
def test_a_missing_value_that_picks_a_bin(code):
    model, t = ml.Model(lambda a, t, y: (y - a[code(t)]) ** 2), np.append(CODES, np.nan)
    data = t, np.append(Y, 100)
    with pytest.raises(ValueError, match="missing value in row 120"):
        ml.fit(model, ZEROS, data)
    fit = ml.fit(model, ZEROS, data, weights=t == t)
    assert_allclose(fit.params, MEANS)
    predicted = ml.predict(fit, lambda a, t: a[code(t)], [1, np.nan])
    assert_allclose([predicted.value, predicted.stderr], [[MEANS[1], np.nan], [80**-0.5, np.nan]])


@pytest.mark.parametrize(
    "reduce", [jnp.mean, lambda terms: terms.sum() / len(terms), lambda terms: terms / len(terms)]
)
def test_a_joint_mean_over_the_rows(reduce):
    model = ml.Model(lambda *args: reduce(squares_nll(*args)), joint=True)
    with pytest.raises(ValueError, match="mean over the rows"):
        ml.fit(model, ZEROS, (FRAME, Y))


def test_means_that_are_no_slip():
    def by_totals(a, g, y):  # a sum of 60 terms whose variance happens to be large
        totals = jax.ops.segment_sum(y - a[g], jnp.arange(len(y)) % 60, 60)
        return (totals**2).sum() / 200

    def centred(beta, x, y):
        return ((y - y.mean() - (x - x.mean(0)) @ beta) ** 2).sum() / 120

    within_group = ml.Model(lambda *args: squares_nll(*args).mean())
    assert_allclose(ml.fit(within_group, ZEROS, (FRAME, Y), groups=CODES).params, BETA)
    assert_allclose(ml.fit(ml.Model(by_totals, joint=True), ZEROS, (CODES, Y)).params, MEANS)
    expected = np.linalg.lstsq(FRAME - FRAME.mean(), Y)[0]
    assert_allclose(ml.fit(ml.Model(centred, joint=True), ZEROS, (FRAME, Y)).params, expected)


def test_one_bad_code_among_many_masked_ones():
    def nll(a, g, skipped, y):
        return (y - jnp.where(skipped, 0, a[g])) ** 2

    skipped = np.arange(300_000) % 4 == 3
    codes, y = np.where(skipped, -1, np.arange(300_000) % 4), np.arange(300_000) % 4.0
    assert_allclose(ml.fit(ml.Model(nll), ZEROS, (codes, skipped, y)).params, [0, 1, 2], atol=1e-9)
    codes[250_001] = -1
    with pytest.raises(ValueError, match="row 250001, with a negative code"):
        ml.fit(ml.Model(nll), ZEROS, (codes, skipped, y))
