"""The sparse factor, against dense linear algebra."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from mleap_jax.linalg.factor import Factor
from mleap_jax.linalg.filling import ByColours, ByRows
from mleap_jax.linalg.ordering import order
from mleap_jax.linalg.pattern import Pattern, TooDenseError, links
from mleap_jax.linalg.readers import Pick, Product

RNG = np.random.default_rng(0)


def laplacian(size):
    steps = scipy.sparse.eye_array(size - 1, size, k=1) - scipy.sparse.eye_array(size - 1, size)
    return steps.T @ steps


def gram(rows, columns, density):
    design = scipy.sparse.random_array((rows, columns), density=density, rng=RNG)
    return design.T @ design


LATTICE = scipy.sparse.kronsum(laplacian(36), laplacian(36))
MATRICES = {
    "diagonal": scipy.sparse.eye_array(30),
    "chain": laplacian(500),
    "lattice": LATTICE,
    "squared lattice": LATTICE @ LATTICE,
    "two lattices": scipy.sparse.block_diag([LATTICE, laplacian(7), LATTICE]),
    "random": gram(900, 800, 0.004),
    "full": gram(60, 40, 0.9),
}


def by_slot(matrix):
    first, second = (index.astype(int) for index in scipy.sparse.coo_array(matrix).coords)
    pattern = Pattern(len(matrix), [links(first, second, len(matrix))])
    return pattern, np.concatenate([matrix.diagonal(), matrix[pattern.rows, pattern.columns], [0]])


def factored(matrix):
    pattern, values = by_slot(matrix)
    return Factor(order(pattern, np.zeros(len(matrix), int)), values)


@pytest.mark.parametrize("name", MATRICES)
def test_every_answer_is_the_dense_one(name):
    size = MATRICES[name].shape[0]
    units = np.exp(RNG.normal(size=size))
    matrix = (MATRICES[name].toarray() + np.eye(size) / 10) * units * units[:, None]
    inverse = np.linalg.inv(matrix)
    factor = factored(matrix)
    pattern, values = by_slot(matrix)
    right = RNG.normal(size=(3, size))

    assert factor.definite
    assert_allclose(np.log(factor.pivots).sum(), np.linalg.slogdet(matrix)[1])
    assert_allclose(factor.solve(right), right @ inverse, rtol=1e-6)
    white = factor.whitened(right)
    assert_allclose(white @ white.T, right @ inverse @ right.T)
    on_pattern = np.append(inverse.diagonal(), inverse[pattern.rows, pattern.columns])
    assert_allclose(factor.inverse()[: pattern.spare], on_pattern, rtol=1e-6, atol=1e-12)

    filling = ByColours(pattern)
    filling.place(pattern)
    products = filling.colouring.seeds() @ matrix
    assert_allclose(filling.filled(products)[:-1], values[:-1])
    weights = filling.transposed(factor.inverse(), len(products))
    assert_allclose((weights * products).sum(), size, rtol=1e-6)  # tr(H⁻¹H)


def test_rows_fill_in_the_sum_of_their_own_hessians():
    size, rows = 9, 40
    picks = RNG.integers(6, size=(2, rows))  # which are the same in some rows
    features = RNG.normal(size=(3, rows))
    maps = np.stack([*np.eye(size)[picks], features.T @ np.eye(size)[6:]], axis=1)
    roots = RNG.normal(size=(rows, 3, 3))
    own = roots @ roots.mT
    filling = ByRows.of([*map(Pick, picks), Product(np.arange(6, 9), features)])
    pattern = Pattern(size, filling.links(size))
    filling.place(pattern)
    values = filling.filled([own[:, a, b] for a, b in zip(*np.triu_indices(3))])
    matrix = (maps.mT @ own @ maps).sum(axis=0)
    assert_allclose(pattern.matrix(values).toarray(), matrix)
    assert_allclose(filling.transposed(values).T, maps @ matrix @ maps.mT)


@pytest.mark.parametrize(("name", "nullity"), [("chain", 1), ("lattice", 1), ("two lattices", 3)])
def test_one_pivot_is_replaced_for_each_flat_direction(name, nullity):
    factor = factored(MATRICES[name].toarray())
    assert (factor.replaced | (factor.inflation() > 1e12)).sum() == nullity


def test_negative_curvature_is_marked():
    assert factored(LATTICE.toarray() - np.eye(LATTICE.shape[0]) / 1000).falling.any()


def test_a_pattern_that_fills_in_is_refused():
    first, second = RNG.integers(25_000, size=(2, 200_000))
    pattern = Pattern(50_000, [links(first, 25_000 + second, 50_000)])
    with pytest.raises(TooDenseError):
        order(pattern, np.arange(50_000) // 25_000)
