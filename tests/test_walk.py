"""However a banded prior is spelled, the walk finds every entry of its Hessian, and few more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose

import mleap_jax as ml
from mleap_jax.common import full_precision
from mleap_jax.execution.kernels import Kernels
from mleap_jax.plan import Engine
from mleap_jax.structure.known import Known
from mleap_jax.structure.links import Links
from mleap_jax.structure.walk import Walk
from mleap_jax.tracing.traced import Function

SIZE = 72
STEPS = np.diff(np.eye(SIZE), axis=0) * (np.arange(SIZE - 1) % 7 > 0)[:, None]  # some rows empty
SPARSE = scipy.sparse.csr_array(STEPS)


def counted(u):
    return lax.fori_loop(1, SIZE, lambda k, total: total + (u[k] - u[k - 1]) ** 2, 0.0)


def counted_backwards(u):
    def turn(place, stride):
        return place - stride, u[place] * u[place - stride]

    return lax.scan(turn, SIZE - 1, np.arange(20) % 3 + 1, reverse=True)[1].sum()


def correlated(u):
    pairs = u[2:].reshape(-1, 2).T
    matrix = jnp.array([[1, 3 * u[0]], [3 * u[0], 1]])
    return (pairs * jnp.linalg.solve(matrix, pairs)).sum()


def chosen(u):
    return jax.vmap(lambda row: row[0] * row[(row[1] > 0) + 2])(u.reshape(-1, 4)).sum()


def windows(u, *shape):
    return (lax.reduce_window(u.reshape(-1, 2), 0.0, lax.add, *shape) ** 2).sum()


# By name: the function, and the most links of any coordinate outside the border.
SPELLINGS = {
    "BCOO": (lambda u: ((BCOO.from_scipy_sparse(SPARSE) @ u) ** 2).sum(), 2),
    "BCOO on the right": (lambda u: ((u[1:] @ BCOO.from_scipy_sparse(SPARSE)) ** 2).sum(), 2),
    "BCSR": (lambda u: ((BCSR.from_scipy_sparse(SPARSE) @ jnp.c_[u, -u]) ** 2).sum(), 2),
    "dense differences": (lambda u: ((STEPS @ u) ** 2).sum(), 2),
    "a dense precision": (lambda u: u @ (STEPS.T @ STEPS) @ u, 2),
    "the same as a sum": (lambda u: (u * (STEPS.T @ STEPS @ u)).sum(), 2),
    "on two columns": (lambda u: jnp.exp(jnp.stack([u, u[::-1]]) @ STEPS.T)[1].sum(), 2),
    "norm": (lambda u: jnp.linalg.norm(jnp.diff(u)) ** 2, 2),
    "norms": (lambda u: (jnp.linalg.norm(jnp.diff(u.reshape(4, -1)), axis=1) ** 2.0).sum(), 2),
    "fori_loop": (counted, 2),
    "a carried index": (counted_backwards, 2),
    "solve": (correlated, 1),
    "moving sum": (lambda u: windows(u, (3, 1), (1, 1), "SAME"), 4),
    "strided sum": (lambda u: windows(u, (2, 2), (3, 1), ((1, 2), (0, 0)), (2, 1), (2, 1)), 7),
    "a choice in each row": (chosen, 3),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_pattern_holds_the_hessian(name):
    function, most = SPELLINGS[name]
    u = np.sin(np.arange(1.0, SIZE + 1))
    with full_precision():
        given = [jax.ShapeDtypeStruct(u.shape, float)], 1, np.dtype(float)
        traced = Function("log_prior", function, *given).read().traced()
        links = Links(SIZE, room=1)
        Walk(traced.jaxpr, traced.consts, [Known.of_entries(np.arange(SIZE))], links)
        hessian = Kernels().run(Engine.HOST, jax.hessian(function), (), u)
    pattern = links.pattern().without(links.border)
    found = pattern.matrix(np.ones(pattern.length)).toarray() + links.border + links.border[:, None]
    assert np.triu(hessian, 1).any()
    assert_allclose(hessian[found == 0], 0, atol=1e-14)
    assert pattern.degrees.max() <= most


def test_a_squared_norm_has_its_curvature_at_zero():
    model = ml.Model(lambda b, y: (y - b.sum()) ** 2 / 2, lambda b: -(jnp.linalg.norm(b) ** 2) / 2)
    fit = ml.fit(model, np.zeros(2), [-1.0, 1.0])
    assert_allclose(fit.cov, np.linalg.inv(2 + np.eye(2)))


def test_the_square_of_any_other_root_keeps_its_domain():
    assert np.isnan(ml.Model(lambda b, y: jnp.sqrt((y * b).sum()) ** 2).loss(-np.ones(2), [1.0]))
