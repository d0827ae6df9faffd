"""Naive Bayes for counts, beside scikit-learn's and beside `fit`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import CategoricalNB, GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline

import mleap_jax as ml

RNG = np.random.default_rng(0)
LABEL = RNG.integers(0, 3, 200)
COUNTS = RNG.poisson(RNG.gamma(0.4, 1, (3, 30))[LABEL]) * (np.arange(200) != 5)[:, None]
WEIGHTS = RNG.integers(0, 4, 200) * RNG.uniform(0.5, 2, 200)
FORMS = {
    "csr": sp.csr_matrix,
    "csc": sp.csc_array,
    "dok": sp.dok_array,
    "uint8": lambda X: sp.coo_array(X.astype(np.uint8)),
    "float32": lambda X: sp.csr_array(X.astype(np.float32)),
    "array": np.asarray,
    "list": np.ndarray.tolist,
    "frame": lambda X: pd.DataFrame(X).add_prefix("word "),
}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("form", FORMS)
def test_counts_equal_multinomial_nb(form, weights):
    X = FORMS[form](COUNTS)
    ours = ml.NaiveBayes(0.3, counts=None if sp.issparse(X) else "all").fit(X, LABEL, weights)
    peer = MultinomialNB(alpha=0.3).fit(COUNTS, LABEL, weights)
    assert_allclose(ours.predict_log_proba(X), peer.predict_log_proba(COUNTS), atol=1e-10, rtol=0)
    assert_allclose(ours.attributes_[7].counts, peer.feature_count_, atol=1e-10, rtol=0)


def test_batches_add_up_whether_sparse_or_dense():
    ours = ml.NaiveBayes().partial_fit(sp.csr_array(COUNTS[:2]), LABEL[:2], classes=[0, 1, 2])
    ours.partial_fit(COUNTS[2:], LABEL[2:])
    expected = MultinomialNB().fit(COUNTS, LABEL).predict_proba(COUNTS)
    assert_allclose(ours.predict_proba(COUNTS), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("form", ["frame", "csr"])
def test_counts_mix_with_categories_and_numbers(form):
    code, number = (LABEL + RNG.integers(0, 2, 200)) % 3, LABEL + RNG.normal(size=200)
    X = FORMS[form](np.column_stack([code, COUNTS, number]))
    counts = list(X.columns[1:-1]) if form == "frame" else range(1, 31)
    ours = ml.NaiveBayes(categorical=[0], counts=counts).fit(X, LABEL)
    peers = (MultinomialNB(), CategoricalNB(), GaussianNB(var_smoothing=0))
    parts = zip(peers, (COUNTS, code[:, None], number[:, None]))
    joint = sum(peer.fit(x, LABEL).predict_joint_log_proba(x) for peer, x in parts)
    expected = softmax(joint - 2 * np.log(np.bincount(LABEL) / 200), axis=1)
    assert_allclose(ours.predict_proba(X), expected, atol=1e-10, rtol=0)


def test_text_in_a_pipeline():
    texts = [" ".join(np.repeat([f"w{k}" for k in range(30)], row)) for row in COUNTS]
    ours, peer = (
        make_pipeline(CountVectorizer(), bayes).fit(texts[:150], LABEL[:150]).predict_proba(texts)
        for bayes in (ml.NaiveBayes(), MultinomialNB())
    )
    assert_allclose(ours, peer, atol=1e-10, rtol=0)


def test_the_frequencies_are_the_map_that_fit_finds():
    def nll(p, x, y):
        return -(x @ jnp.log(p["words"]).T)[y] - jnp.log(p["class"][y])

    X = sp.csr_array(COUNTS)
    model = ml.Model(nll, lambda p: 2 * jnp.log(p["words"]).sum(), constraints=ml.simplex)
    fit = ml.fit(model, {"words": np.full((3, 30), 1 / 30), "class": np.ones(3) / 3}, (X, LABEL))
    bayes = ml.NaiveBayes(2).fit(X, LABEL)
    assert_allclose(bayes.attributes_[0].probabilities(2), fit.params["words"], rtol=1e-8)
    assert_allclose(bayes.class_prior_, fit.params["class"], rtol=1e-8)


@pytest.mark.parametrize("form", ["csr", "array"])
def test_without_smoothing_a_word_vetoes_only_where_it_occurs(form):
    bayes = ml.NaiveBayes(0, counts="all").fit(FORMS[form]([[1, 1, 0], [2, 0, 0]]), [0, 1])
    found = bayes.predict_proba(FORMS[form]([[1, 0, 5], [1, 1, 0], [0, 0, 0]]))
    assert_allclose(found, [[1 / 3, 2 / 3], [1, 0], [1 / 2, 1 / 2]])


@pytest.mark.parametrize("form", ["csc", "array", "frame"])
@pytest.mark.parametrize("value", [-2, np.nan, np.inf])
def test_a_bad_count_is_named_and_changes_nothing(form, value):
    bad = COUNTS.astype(float)
    bad[17, 4] = value
    bayes = ml.NaiveBayes(counts="all").fit(FORMS[form](COUNTS), LABEL)
    before, bad = bayes.attributes_[0].counts.copy(), FORMS[form](bad)
    for use in (
        lambda: bayes.partial_fit(bad, LABEL, None, np.arange(200) > 3),
        lambda: bayes.predict(bad),
    ):
        with pytest.raises(ValueError, match=rf"is {value} in row 17, column ('word )?4"):
            use()
    assert_allclose(bayes.attributes_[0].counts, before)
    bayes.fit(bad, LABEL, np.arange(200) != 17)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"counts": "every"}, "`counts` must be"),
        ({"counts": 3}, "`counts` must be"),
        ({"counts": ["c"]}, "`counts` names c"),
        ({"counts": ["a"], "categorical": ["a"]}, "Both"),
        ({"counts": "all"}, "'b' holds text"),
    ],
)
def test_bad_choices_of_columns(options, match):
    with pytest.raises(ValueError, match=match):
        ml.NaiveBayes(**options).fit(pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), [0, 1])
