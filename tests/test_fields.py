"""`ml.gmrf`, beside dense algebra and TMB."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from hard_integrals import poisson, reference
from jax.scipy import stats
from latent_cases import SCALES, assert_same
from reference import needed
from scipy import sparse

import mleap_jax as ml


def lattice(side):
    """The row sums and the adjacencies of rook neighbours."""
    path = sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    W = sparse.kronsum(path, path, "csr")
    return sparse.diags_array(W.sum(axis=1)), W


def densely(Q, u):
    values = np.linalg.eigvalsh(Q)
    return (np.log(values[values > 1e-9] / (2 * np.pi)).sum() - u @ Q @ u) / 2


D, W = lattice(6)
L = D - W
ISLANDS = sparse.block_diag([L[:0, :0], np.subtract(*lattice(4)), [[0]], np.subtract(*lattice(3))])
PENCILS = {
    "CAR": ([D, W], [2.0, -1.7]),
    "intrinsic": ([L], [3.0]),
    "islands": ([ISLANDS], [0.4]),
    "a shared null space": ([L, L @ L], [0.5, 2.0]),
    "an indefinite part": ([L, L @ L - 3 * L], [4.0, 1.0]),
    "Matérn": ([sparse.eye_array(36), L, L @ L], [0.01, 0.2, 1.0]),
    "dense integers": ([L.toarray().astype(int).tolist(), np.eye(36, dtype=bool)], [1.0, 1e-3]),
    "float32": ([(L / 3).astype(np.float32)], [3.0]),
}


@pytest.mark.parametrize("name", PENCILS)
def test_the_density_is_normalised_off_the_null_space(name):
    matrices, coefficients = PENCILS[name]
    Q = sum(c * sparse.csr_array(m).astype(float).toarray() for c, m in zip(coefficients, matrices))
    Q = Q.round(5) if name == "float32" else Q
    u = np.random.default_rng(0).normal(size=len(Q))
    density = ml.gmrf(*matrices)
    tolerance = 1e-6 if name == "float32" else 1e-11
    with jax.enable_x64():
        for each in (density, jax.jit(density), pickle.loads(pickle.dumps(density))):
            assert float(each(u, *coefficients)) == pytest.approx(densely(Q, u), rel=tolerance)


def test_derivatives_under_every_transformation():
    u = np.random.default_rng(0).normal(size=36)
    matrices = np.array([np.eye(36), L.toarray(), (L @ L).toarray()])
    density = ml.gmrf(*matrices)

    def known(c):
        Q = jnp.tensordot(c, matrices, 1)
        return (jnp.linalg.slogdet(Q / (2 * np.pi))[1] - u @ Q @ u) / 2

    points = np.array([[0.1, 0.2, 1.0], [3.0, -0.1, 0.5]])
    with jax.enable_x64():
        for transform in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
            found = jax.jit(jax.vmap(transform(lambda c: density(u, *c))))(points)
            np.testing.assert_allclose(found, jax.vmap(transform(known))(points), rtol=1e-7)


def counts_on(log_density, on="u", nodes=1, **options):
    def nll(p, x, cell, y):
        return poisson(x @ p["beta"] + sum(p[name][cell] for name in "uv" if name in p), y)

    return ml.Model(nll, latent=ml.Latent(on, log_density, nodes=nodes), **options)


def assert_as_tmb(fit, known):
    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(known["loglik"], abs=1e-6)
    for name, stderr in known["stderr"].items():
        np.testing.assert_allclose(
            (fit.params[name] - known["params"][name]) / stderr, 0, atol=2e-3
        )
        np.testing.assert_allclose(fit.stderr[name], stderr, rtol=1e-3)
    np.testing.assert_allclose(fit.params["u"][:5], known["first_modes"], atol=1e-4)
    np.testing.assert_allclose(fit.stderr["u"][:5], known["first_mode_stderr"], rtol=1e-3)


@needed
def test_a_car_field_with_its_correlation_free():
    known, d = reference("fields/car_lattice")
    car = ml.gmrf(*lattice(50))
    model = counts_on(
        lambda p: car(p["u"], p["tau"] ** -2, -p["rho"] / p["tau"] ** 2),
        constraints={"tau": ml.positive, "rho": ml.interval(-1, 1)},
    )
    init = {"beta": np.zeros(2), "tau": 1, "rho": 0, "u": np.zeros(len(d))}
    assert_as_tmb(ml.fit(model, init, (np.c_[np.ones(len(d)), d["x"]], d.index, d["y"])), known)


@needed
def test_a_pedigree():
    known, d = reference("fields/pedigree")
    T = sparse.eye_array(len(d), format="lil")
    for parents in (d["sire"], d["dam"]):
        T[d.index[parents >= 0], parents[parents >= 0]] = -0.5
    animals = ml.gmrf(T.T @ sparse.diags_array(np.where(d["sire"] < 0, 1.0, 2.0)) @ T)

    def nll(p, x, animal, y):
        return -stats.norm.logpdf(y, p["beta"][0] + p["beta"][1] * x + p["u"][animal], p["sigma"])

    latent = ml.Latent("u", lambda p: animals(p["u"], p["tau"] ** -2))
    init = {"beta": np.zeros(2), "tau": 1, "sigma": 1, "u": np.zeros(len(d))}
    model = ml.Model(nll, latent=latent, constraints=SCALES)
    assert_as_tmb(ml.fit(model, init, (d["x"], d.index, d["y"])), known)


def mapped(noise=0.4):
    """Counts over a smooth surface with noise, two to a cell."""
    rng = np.random.default_rng(0)
    cell = np.repeat(np.arange(36), 2)
    risk = np.sin(cell // 6) + np.cos(cell % 6 / 2) + noise * rng.normal(size=36)[cell]
    X = np.c_[np.ones(72), rng.normal(size=72)]
    return X, cell, rng.poisson(np.exp(X @ [2, 0.3] + risk))


INTRINSIC = ml.gmrf(L)
CENTRED = ml.equal(lambda p: p["u"].sum(), 0)
START = {"beta": np.zeros(2), "tau": 1.0, "u": np.zeros(36)}


def intrinsic(p):
    return INTRINSIC(p["u"], p["tau"] ** -2)


@pytest.mark.parametrize(("scale", "status"), [(0.4, "boundary"), (1.2, "converged")])
def test_bym_is_the_model_in_orthonormal_coordinates(scale, status):
    values, vectors = np.linalg.eigh(L.toarray())
    basis = vectors[:, 1:]

    def noise(p):
        return stats.norm.logpdf(p["v"], 0, p["sigma"]).sum()

    def nll(p, x, cell, y):
        return poisson(x @ p["beta"] + jnp.asarray(basis)[cell] @ p["z"] + p["v"][cell], y)

    def spectral(p):
        return stats.norm.logpdf(p["z"], 0, p["tau"] / np.sqrt(values[1:])).sum() + noise(p)

    init = START | {"sigma": 1, "v": np.zeros(36)}
    model = counts_on(
        lambda p: intrinsic(p) + noise(p), ["u", "v"], constraints=SCALES, subject_to=CENTRED
    )
    fit = ml.fit(model, init, mapped(scale))
    init["z"] = init.pop("u")[1:]
    model = ml.Model(nll, latent=ml.Latent(["z", "v"], spectral, nodes=1), constraints=SCALES)
    known = ml.fit(model, init, mapped(scale))
    assert fit.status == known.status == status
    assert (fit.loglik, fit.aic) == pytest.approx((known.loglik, known.aic), abs=1e-7)
    for name in ("beta", "tau", "sigma", "v"):
        np.testing.assert_allclose(fit.params[name], known.params[name], atol=1e-5)
        np.testing.assert_allclose(fit.stderr[name], known.stderr[name], rtol=1e-4)
    field = ml.delta(known, lambda p: basis @ p["z"])
    np.testing.assert_allclose([fit.params["u"], fit.stderr["u"]], field, atol=1e-5)
    total, stderr = ml.delta(fit, lambda p: p["u"].sum())
    np.testing.assert_allclose([total, stderr**2], 0, atol=1e-12)
    assert fit.edf["u"] == pytest.approx(known.edf["z"], abs=1e-4)


@pytest.mark.parametrize("on", ["u", ["u", "beta"]])
def test_an_intrinsic_field_beside_an_intercept_keeps_what_is_estimable(on):
    scale = {"tau": ml.positive}
    known = ml.fit(counts_on(intrinsic, on, constraints=scale, subject_to=CENTRED), START, mapped())
    with pytest.warns(ml.ConvergenceWarning):
        fit = ml.fit(counts_on(intrinsic, on, constraints=scale), START, mapped())
    assert fit.status == "not_identified"
    assert "beta[0]" in fit.flagged
    assert np.isnan(fit.stderr["beta"][0])

    def estimable(p):
        return jnp.stack([p["beta"][1], p["tau"], p["beta"][0] + p["u"][7]])

    np.testing.assert_allclose(ml.delta(fit, estimable), ml.delta(known, estimable), rtol=0.02)


def test_a_field_that_vanishes_leaves_its_correlation_undetermined():
    X, cell, _ = mapped()
    y = np.round(np.exp(X @ [2, 0.3]))
    car = ml.gmrf(D, W)
    model = counts_on(
        lambda p: car(p["u"], p["tau"] ** -2, -p["rho"] / p["tau"] ** 2),
        nodes=None,
        constraints={"tau": ml.positive, "rho": ml.interval(-1, 1)},
    )
    with pytest.warns(ml.ConvergenceWarning):
        fit = ml.fit(model, START | {"rho": 0}, (X, cell, y))
    known = ml.fit(
        ml.Model(lambda p, x, y: poisson(x @ p["beta"], y)), {"beta": np.zeros(2)}, (X, y)
    )
    assert (fit.status, fit.flagged) == ("not_identified", ("rho",))
    assert_same(fit, known)


def test_a_centred_field_is_stored_whole(tmp_path):
    model = counts_on(intrinsic, nodes=None, constraints={"tau": ml.positive}, subject_to=CENTRED)
    fit = ml.fit(model, START, mapped())
    fit.save(tmp_path / "fit.npz")
    loaded = ml.load(tmp_path / "fit.npz")
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same(each, fit, 1e-10)
        np.testing.assert_allclose(each.cov, fit.cov, atol=1e-12)
        assert each.edf == fit.edf
        assert str(each.summary()) == str(fit.summary())


def test_an_equality_on_a_proper_density_has_its_multiplier():
    def held(total):
        rule = ml.equal(lambda p: 2 * p["u"][:9].sum(), total)
        model = counts_on(lambda p: stats.norm.logpdf(p["u"]).sum(), subject_to=rule)
        return ml.fit(model, {"beta": np.zeros(2), "u": np.zeros(36)}, mapped())

    fit = held(3)
    assert fit.params["u"][:9].sum() == pytest.approx(1.5)
    assert fit.multipliers[0] == pytest.approx((held(3.01).loss - held(2.99).loss) / 0.02, rel=1e-5)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (ml.equal(lambda p: (p["u"] ** 2).sum(), 1), "is not linear"),
        (ml.at_most(lambda p: p["u"].sum(), 1), "is an inequality"),
        (ml.equal(lambda p: p["u"].sum() - p["tau"], 0), "also uses tau"),
        (ml.equal(lambda p: p["u"].sum() * jnp.ones(2), [0, 1]), "contradict"),
    ],
)
def test_other_rules_on_latent_variables_are_refused(rule, words):
    with pytest.raises(ValueError, match=words):
        ml.fit(counts_on(intrinsic, subject_to=rule), START, mapped())


def test_a_scipy_matrix_multiplies_a_parameter():
    def by(matrix):
        def log_density(p):
            quadratic = p["u"] @ (matrix @ p["u"]) / 2 + (p["u"] @ matrix) @ p["u"] / 2
            return -35 * jnp.log(p["tau"] * np.sqrt(2 * np.pi)) - quadratic / (2 * p["tau"] ** 2)

        model = counts_on(log_density, constraints={"tau": ml.positive}, subject_to=CENTRED)
        return ml.fit(model, START, mapped())

    known = by(L.toarray())
    for matrix in (L, sparse.coo_matrix(L)):
        assert_same(by(matrix), known)


@pytest.mark.parametrize("spelling", ["gmrf", "product"])
def test_a_field_as_a_prior(spelling):
    y = np.random.default_rng(0).normal(size=36)
    Q = 2 * (D - 0.9 * W)
    car = ml.gmrf(D, W)
    priors = {"gmrf": lambda u: car(u, 2, -1.8), "product": lambda u: -u @ (Q @ u) / 2}
    model = ml.Model(lambda u, cell, y: (y - u[cell]) ** 2 / 2, priors[spelling])
    fit = ml.fit(model, np.zeros(36), (np.arange(36), y))
    covariance = np.linalg.inv(np.eye(36) + Q)
    np.testing.assert_allclose(fit.params, covariance @ y, atol=1e-9)
    np.testing.assert_allclose(fit.cov, covariance, atol=1e-9)


def test_an_observed_field_needs_no_latent_variables():
    y = scipy.stats.multivariate_normal(cov=np.linalg.inv((D - 0.8 * W).toarray()), seed=0).rvs(5)
    car = ml.gmrf(D, W)

    def known(p, y):
        cov = jnp.linalg.inv(D.toarray() - p["rho"] * W.toarray()) * p["tau"] ** 2
        return -stats.multivariate_normal.logpdf(y, jnp.zeros(36), cov)

    def nll(p, y):
        return -car(y, p["tau"] ** -2, -p["rho"] / p["tau"] ** 2)

    constraints = {"tau": ml.positive, "rho": ml.interval(-1, 1)}
    models = (ml.Model(each, constraints=constraints) for each in (nll, known))
    assert_same(*(ml.fit(model, {"tau": 1, "rho": 0}, y) for model in models))


@pytest.mark.parametrize(
    ("matrices", "words"),
    [
        ([W / W.sum(axis=1)[:, None]], "not symmetric"),
        ([sparse.triu(L)], "not symmetric"),
        ([W], "not positive semi-definite"),
        ([L - 1e-3 * sparse.eye_array(36)], "not positive semi-definite"),
        ([D, W[:5, :5]], "first's size"),
        ([W[:5]], "must be square"),
        ([L * np.nan], "not finite"),
    ],
)
def test_bad_matrices_are_refused(matrices, words):
    with pytest.raises(ValueError, match=words):
        ml.gmrf(*matrices)


@pytest.mark.parametrize("where", ["log_density", "log_prior"])
@pytest.mark.parametrize(
    ("density", "words"),
    [
        (lambda p: INTRINSIC(p["u"][1:], 1), "size 36"),
        (lambda p: INTRINSIC(p["u"], 1, 2), "one number as the coefficient of each"),
        (lambda p, car=ml.gmrf(D, W): car(p["u"], 1, -2 * p["tau"]), "not positive semi-definite"),  # noqa: B008
    ],
)
def test_a_misused_field_is_named(density, words, where):
    model = counts_on(density)
    with pytest.raises(ValueError, match=words):
        ml.fit(model if where == "log_density" else ml.Model(model.nll, density), START, mapped())
