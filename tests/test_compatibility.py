"""Programs and stored results from both releases. dad48dc's checkpoint: `test_checkpoints`."""

import inspect
import json
import lzma
import pickle
import shutil
from operator import attrgetter

import jax
import numpy as np
import optax
import pytest
import released
import released_ebeb6f7 as later
from likelihoods import flat, quietly
from numpy.testing import assert_allclose
from released import LABELS, TABLE, WEIGHTS, X, Y

import mleap_jax as ml

SIGNATURES = json.loads(released.PICKLES.with_name("signatures_dad48dc.json").read_text())
LATER_SIGNATURES = json.loads((later.FOLDER / "signatures.json").read_text())
LATER_FITS = [*later.problems(), "clustered"]
NEW_DEFAULTS = {("Latent", "nodes"): None}  # each has its upgrade step in the changelog


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(released.PICKLES.read_bytes())


@pytest.fixture(scope="module")
def fresh():
    return released.results()


@pytest.mark.parametrize(("name", "signature"), [*SIGNATURES.items(), *LATER_SIGNATURES.items()])
def test_public_names_take_the_same_arguments(name, signature):
    public = attrgetter(name)(ml)
    if signature is None:
        return
    then = inspect.signature(eval(f"lambda {signature[1:-1]}: None", {"inf": np.inf}))
    now = inspect.signature(public).parameters
    for position, old in enumerate(then.parameters.values()):
        default = NEW_DEFAULTS.get((name, old.name), old.default)
        assert (now[old.name].kind, now[old.name].default) == (old.kind, default)
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[position] == old.name


@pytest.mark.parametrize("name", ["plain", "robust", "fixed", "ridge", "lasso", "boundary"])
def test_a_stored_fit_opens_whole(name, stored, fresh):
    def numbers(fit):
        shown = fit.params, fit.stderr, fit.cov, fit.conf_int(), fit.loss, fit.loglik, fit.bic
        inferred = ml.sandwich(fit).stderr, ml.delta(fit, lambda p: jax.tree.leaves(p)[0][1] ** 2)
        return flat((shown, inferred, ml.profile_interval(fit, names=fit.names[1])))

    old, new = stored[name], fresh[name]
    assert_allclose(numbers(old), numbers(new), rtol=1e-6, atol=1e-8)
    words = attrgetter("names", "status", "flagged", "message", "solver", "converged")
    assert words(old) == words(new)
    assert old.status in str(old.summary()) and old.steps == len(old.history) - 1
    assert ml.verify(old).ok
    assert str(pickle.loads(pickle.dumps(old)).summary()) == str(old.summary())


def test_stored_fits_can_be_resampled_and_compared(stored, fresh):
    expected = np.linalg.lstsq(X * WEIGHTS[:, None] ** 0.5, Y * WEIGHTS**0.5)[0]
    assert_allclose(stored["plain"].params["beta"], expected)
    assert_allclose(*(flat(ml.bootstrap(fits["plain"], 5).params) for fits in (stored, fresh)))
    full = ml.fit(stored["fixed"].model, fresh["plain"].params, (X, Y))
    rss = [np.linalg.lstsq(X[:, :k], Y)[1][0] for k in (2, 3)]
    assert ml.lr_test(stored["fixed"], full).statistic == pytest.approx(
        40 * np.log(rss[0] / rss[1])
    )


@pytest.mark.parametrize("name", ["polynomial", "polynomial ridge", "polynomial lasso"])
def test_a_stored_regression_predicts_and_refits(name, stored, fresh):
    old, new = stored[name], fresh[name]
    assert_allclose(old.predict(X[:, 1:2]), X @ new.coef_, atol=1e-10)
    assert old.get_params() == new.get_params() and ml.verify(old.fit_).ok
    assert_allclose(old.fit(X[:, 1:2], Y).coef_, new.coef_, atol=1e-10)


def test_a_stored_classifier_goes_on_learning(stored):
    twice = ml.NaiveBayes().fit(TABLE * 2, np.tile(LABELS, 2))
    resumed = stored["bayes"].partial_fit(TABLE, LABELS)
    assert_allclose(resumed.predict_proba(TABLE), twice.predict_proba(TABLE))


@pytest.mark.parametrize("solver", [ml.GD, ml.SGD])
def test_the_loss_and_gradient_descent_are_compiled(solver):
    traced = []

    def update(gradient, state, params=None):
        traced.append(isinstance(gradient, jax.core.Tracer))
        return -1e-3 * gradient, state

    model, optimizer = (
        ml.Model(released.squares),
        optax.GradientTransformation(lambda _: (), update),
    )
    fit = quietly(ml.fit, model, np.zeros(3), (X, Y), solver=solver(optimizer))
    assert all(traced) and 0 < len(traced) < 5 < fit.steps
    steps = jax.make_jaxpr(lambda beta: model.loss(beta, (X, Y)))(np.zeros(3)).eqns
    assert [step.primitive.name for step in steps] == ["jit"]


@pytest.fixture(scope="module")
def later_stored():
    return pickle.loads((later.FOLDER / "pickles.pkl").read_bytes())


@pytest.fixture(scope="module")
def shown():
    return dict(np.load(later.FOLDER / "shown.npz"))


@pytest.mark.parametrize("name", LATER_FITS)
def test_files_and_pickles_of_ebeb6f7_show_what_they_did(name, later_stored, shown, tmp_path):
    path, pickled = later.FOLDER / f"{name}.npz", later_stored[name]
    whole = ml.load(path, pickled.model, pickled.data, pickled.weights)
    pickled.save(tmp_path / "again")
    for fit in (ml.load(path), whole, pickled, ml.load(tmp_path / "again")):
        assert_allclose(later.shown_by_fit(fit), shown[name], rtol=1e-9)
        assert fit.status in str(fit.summary())
    for fit in (whole, pickled):
        errors = ml.delta(fit, lambda p: jax.tree.leaves(p)[0])[1]
        assert_allclose(errors, jax.tree.leaves(fit.stderr)[0], rtol=1e-6)
        assert ml.verify(fit, fit.params).ok


@pytest.mark.slow
@pytest.mark.parametrize("name", LATER_FITS)
def test_fits_of_ebeb6f7_still_answer_questions(name, later_stored):
    old = later_stored[name]
    model, init, data, options = later.problems().get(name) or later.problems()["plain"]
    frequencies = {"sampling": False} if "weights" in options else {}
    new = ml.fit(model, init, data, **options, **frequencies)
    assert_allclose(flat(old.params), flat(new.params), rtol=1e-5, atol=1e-7)
    assert ml.verify(old).ok
    if name not in ("kinks", "parts"):
        errors = (flat(ml.sandwich(fit, sampling=False).stderr) for fit in (old, new))
        assert_allclose(*errors, rtol=1e-4)


def test_other_results_of_ebeb6f7(later_stored, shown):
    for name, numbers in later.shown_by_others(later_stored).items():
        assert_allclose(numbers, shown[name], rtol=1e-9)


def test_summaries_of_ebeb6f7_keep_every_part_of_their_covariance():
    old, errors = pickle.loads(lzma.decompress((later.FOLDER / "summaries.pkl.xz").read_bytes()))
    for name, summary in pickle.loads(pickle.dumps(old)).items():  # through both versions
        assert_allclose(summary.to_dict()["stderr"], errors[name], rtol=1e-9)


def test_a_checkpoint_of_ebeb6f7_resumes(tmp_path):
    path = shutil.copy(later.FOLDER / "checkpoint.npz", tmp_path)
    resumed, whole = (quietly(later.train, file, 6) for file in (path, None))
    assert (resumed.history[:4] == np.load(later.FOLDER / "checkpoint.npz")["history"]).all()
    assert_allclose(resumed.params, whole.params, rtol=1e-4)
    assert_allclose(resumed.validation_history, whole.validation_history, rtol=1e-4)
