"""The directions in which the latent density is flat, as it is for REML's coefficients.

A flat density has no units, so the marginal likelihood takes on those of whatever multiplies it.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ..common import Floats
from ..execution.blocks import Block
from ..execution.kernels import Kernels
from ..linalg.pattern import spared
from ..objective.generic import generic
from ..objective.terms import DataTerm
from ..plan import Engine
from ..tracing.jaxprs import interpret
from ..tracing.roles import features
from ..tracing.sparse import reading
from .marginal import Marginal

_NULL = 1e-11  # of the density's curvature in one entry: a smaller eigenvalue counts as none
_ROWS_AT_ONCE = 2**14


def flat_signature(objective: Marginal, x: Floats, u: Floats) -> list[float]:
    """Their number, then a checksum of each feature that they meet. Empty if there are none.

    `x` and `u` are to be a start, since an estimated covariance may be all but singular.
    """
    integrand = objective.integral.integrand
    variables = objective.program.variables
    hessian = integrand.density.expand(objective.integral.theta_at(x)[0], spared(u)).hessian
    ridge = _NULL * np.where(hessian[: len(u)] == 0, 1, np.abs(hessian[: len(u)]))
    hessian[: len(u)] += ridge
    shares = ridge * integrand.factor(hessian).inverse()[: len(u)]  # 1 in all, for each direction
    by_leaf = np.rint(np.bincount(variables.kinds, shares))
    leaves = [leaf for leaf, count in zip(variables.latent, by_leaf) if count]
    if not leaves:
        return []
    sums = [each for term in objective.integral.inside for each in _checksums(term, leaves)]
    return [float(by_leaf.sum()), *np.unique(np.array(sums, np.float32)).tolist()]


def _checksums(term: DataTerm, leaves: list[int]) -> Floats:
    nll = term.formula.nll
    section = term.section
    wanted = features(nll.jaxpr, nll.parameters, leaves)
    kernels = Kernels()
    of_unit = partial(_by_feature, term, wanted)
    scales = np.abs(section.weights) * generic(len(section.weights))
    total = np.zeros(())
    for rows, block in term.rows.chunks(_ROWS_AT_ONCE):
        function = of_unit if section.joint else jax.vmap(of_unit)
        found = kernels.run(Engine.HOST, function, (), block._replace(weights=None))
        total = total + (found if section.joint else scales[rows] @ found[: len(scales[rows])])
    return total


def _by_feature(term: DataTerm, wanted: list[Var], unit: Block) -> jax.Array:
    nll = reading(term.formula.nll, term.context.matrices)
    met: dict[int, jax.Array] = {}

    def note(eqn: JaxprEqn, inputs: list[jax.Array]) -> None:
        met.update(zip(map(id, eqn.invars), inputs))

    leaves = (generic(each.size).reshape(each.shape) for each in nll.avals[: nll.parameters])
    interpret(nll.jaxpr, nll.consts, [*leaves, *unit.columns], note)
    sees_many_rows = term.section.joint or term.section.members is not None
    sums = [jnp.empty(0)]
    for variable in wanted:
        values = jnp.atleast_1d(met[id(variable)]).astype(float)
        values = values.reshape(len(values) if sees_many_rows else 1, -1)
        sums.append((values + 2 * jnp.abs(values)).T @ generic(len(values)))  # it cannot cancel
    return jnp.concatenate(sums)
