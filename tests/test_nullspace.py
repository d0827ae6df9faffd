"""Elimination, beside the singular value decomposition."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from mleap_jax.linalg.nullspace import NullSpace
from mleap_jax.matrices import dense

RNG = np.random.default_rng(0)
IDENTITY = np.eye(400)
GRID = IDENTITY.reshape(20, 20, 400)
MATRICES = {
    "zeros, some twice": IDENTITY[RNG.integers(400, size=300)],
    "ties with cycles": np.vstack([*np.diff(GRID, axis=0), *np.diff(GRID, axis=1)])[
        RNG.random(760) < 0.6
    ],
    "second differences": np.diff(IDENTITY, 2, axis=0)[RNG.random(398) < 0.95],
    "long rows": np.vstack([np.ones(400), RNG.normal(size=400), 2 * np.ones(400), IDENTITY[:9]]),
    "scattered": RNG.normal(size=(300, 400)) * (RNG.random((300, 400)) < 0.008),
    "none": IDENTITY[:0],
}


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("name", MATRICES)
def test_the_basis_the_moves_and_the_multipliers(name, form):
    matrix = MATRICES[name]
    space = NullSpace(form(matrix))
    basis = dense(space.basis)
    assert np.linalg.matrix_rank(basis) == 400 - space.rank
    assert space.rank == (np.linalg.matrix_rank(matrix) if len(matrix) else 0)
    assert_allclose(matrix @ basis, 0, atol=1e-9)
    changes = matrix @ RNG.normal(size=400)
    assert_allclose(matrix @ space.move(changes), changes, atol=1e-8)
    slope = RNG.normal(size=len(matrix)) @ matrix
    assert_allclose(space.multipliers(slope) @ matrix, slope, atol=1e-8)
