"""Coordinates for the effects in which they are near standard Normal, whatever their scale is.

Laplace's approximation would do that with u = û(x) + L(x)⁻ᵀz, at the price of a factor for each x.
Here the factor is that at the mode. The directions that diagonalise the prior's precision beside it
are then rescaled, as they would be if each precision were log-linear in x, which it is for a scale.
That is the partial non-centring of Papaspiliopoulos, Roberts and Sköld (2007).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

from ...common import Floats, Indices
from ...latent.marginal import Integrated, MarginalTerm
from ...latent.summand import Expansion, total
from ...linalg.dense import eigh, inverse_root
from ...linalg.factor import LOG_ROOT_TWO_PI
from ...linalg.pattern import NONE, Pattern, spared
from ...matrices import Matrix
from ...objective.generic import generic
from ...plan import DENSE_LIMIT

_STEP = 1e-3  # of a standard error, or of a logarithm, for differences in x
_LEAST_SHARE = 1e-6  # of a direction's precision that the prior gives, for it to be rescaled
_ALIKE = 1e-6  # in the logarithms of precisions that change together
_MOST_EXPONENT = 100.0
_DENSE = 2**16  # numbers in a matrix of directions, up to which dense products are the quicker


class Placed(NamedTuple):
    u: Floats
    loss: Floats  # what the change of variables adds
    pull: Callable[[Floats], tuple[Floats, Floats]]  # from slopes in u, all of those in x and z


class Effects:
    """Around the mode at some x. Arrays have a leading axis of points."""

    def __init__(self, term: MarginalTerm, point: Integrated, spreads: Floats) -> None:
        """`spreads` are rough standard errors of x."""
        integrand = term.integrand
        mode = point.integral.mode
        self._u = mode.u
        self._factor = mode.factor
        self._pattern = pattern = integrand.pattern
        self._constant = mode.factor.log_heights.sum() + integrand.size * LOG_ROOT_TWO_PI

        parts = zip(integrand.likelihoods, term.inside)
        priors = [integrand.density, *(each for each, data in parts if not data.reads_data)]

        def prior(move: Floats | float) -> Expansion:
            theta = term.theta_at(point.x + move)[0]
            return total(each.expand(theta, spared(mode.u)) for each in priors)

        here = prior(0.0)
        steps = _STEP * np.where(term.program.layout.logarithmic, np.minimum(spreads, 1), spreads)
        normals = integrand.equalities.normals
        nearby = prior(steps * generic(len(steps))).hessian
        blocks = _blocks(pattern, integrand.variables.kinds, normals, here.hessian, nearby)
        self._axes, self._duals = _directions(
            pattern, blocks, normals, mode.here.hessian, here.hessian
        )

        shares, self._offsets = self._along_axes(here)
        self._shares = shares.clip(max=1)
        changes = np.empty((2, len(steps), len(shares)))
        for k, move in enumerate(np.diag(steps)):
            ahead, behind = (self._along_axes(prior(side * move)) for side in (1, -1))
            changes[:, k] = np.log(ahead[0] / behind[0]), ahead[1] - behind[1]
        self._rates, drifts = np.nan_to_num(changes, posinf=0, neginf=0) / (2 * steps[:, None])
        # The mode's tangent includes some shrinkage, which the rescaling is to supply instead.
        tangents = term.tangents(point, np.eye(len(steps)))[0]
        shrinkage = self._shares * self._rates * self._offsets
        self._drifts = tangents @ self._duals + drifts + shrinkage
        self._tangents = tangents + shrinkage @ self._axes.T

    def _along_axes(self, prior: Expansion) -> tuple[Floats, Floats]:
        """The prior's precision, and the mode's offset from the prior's own."""
        axes = self._axes
        precisions = (axes * (self._pattern.matrix(prior.hessian).tocsr() @ axes)).sum(axis=0)
        return precisions, prior.gradient[:-1] @ axes / precisions

    def placed(self, moves: Floats, white: Floats) -> Placed:
        """For these `moves` of x."""
        axes, duals, factor = self._axes, self._duals, self._factor
        from_prior = self._shares * np.exp(
            (moves @ self._rates).clip(-_MOST_EXPONENT, _MOST_EXPONENT)
        )
        variances = 1 / (1 - self._shares + from_prior)
        scales = np.sqrt(variances)
        noise = factor.coloured(white)
        own = noise @ duals
        offsets = self._offsets + moves @ self._drifts
        u = self._u + moves @ self._tangents + noise
        u += ((scales - 1) * own + (variances - 1) * offsets) @ axes.T
        idle = white - factor.within(white)  # which equalities leave without effect
        loss = self._constant + np.vecdot(idle, idle) / 2 - np.log(scales).sum(axis=1)

        def pull(slopes: Floats) -> tuple[Floats, Floats]:
            along = slopes @ axes
            in_log_scales = along * (scales * own + 2 * variances * offsets) - 1
            in_x = slopes @ self._tangents.T + ((variances - 1) * along) @ self._drifts.T
            in_x -= (in_log_scales * from_prior * variances / 2) @ self._rates.T
            return in_x, factor.whitened(slopes + ((scales - 1) * along) @ duals.T) + idle

        return Placed(u, loss, pull)


def _blocks(
    pattern: Pattern, kinds: Indices, normals: Floats, prior: Floats, nearby: Floats
) -> Indices:
    """For each entry, the set within its leaf that is diagonalised together; or `NONE`."""
    size = pattern.size
    is_own = kinds[pattern.rows] == kinds[pattern.columns]
    blocks = Pattern(size, [pattern.keys[is_own]]).blocks
    is_alone = np.zeros(size, bool)
    is_bound = np.asarray(normals.any(axis=0))
    changes = np.log(np.abs(nearby[:size] / prior[:size]))
    for kind in range(kinds[-1] + 1):
        leaf = kinds == kind
        if is_bound[leaf].any():
            blocks[leaf] = blocks[leaf][0]
        elif not prior[size:-1][is_own & leaf[pattern.rows]].any():
            is_alone[leaf] = np.ptp(changes[leaf]) > _ALIKE  # each has a scale of its own
    is_alone |= np.bincount(blocks)[blocks] > DENSE_LIMIT
    blocks = np.where(is_alone, size + np.arange(size), blocks)
    return np.where(is_alone & is_bound, NONE, blocks)


def _directions(
    pattern: Pattern, blocks: Indices, normals: Floats, hessian: Floats, prior: Floats
) -> tuple[Matrix, Matrix]:
    """Columns V in which each block of H is the identity and the prior's is diagonal; and H V."""
    found = list(_by_size(pattern, blocks, normals, hessian, spared(prior[:-1])))
    empty = scipy.sparse.csr_array((pattern.size, 0))
    axes, duals = (
        scipy.sparse.hstack([empty, *(each[k] for each in found)], "csr") for k in (0, 1)
    )
    is_dense = np.prod(axes.shape) < max(_DENSE, 4 * axes.nnz)
    return (axes.toarray(), duals.toarray()) if is_dense else (axes, duals)


def _by_size(
    pattern: Pattern, blocks: Indices, normals: Floats, hessian: Floats, prior: Floats
) -> Iterator[list[Matrix]]:
    _, numbers, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    sizes = sizes[numbers] * (blocks != NONE)
    for size in np.unique(sizes[sizes > 0]):
        (alike,) = np.nonzero(sizes == size)
        entries = alike[np.argsort(blocks[alike], kind="stable")].reshape(-1, size)
        slots = pattern.slots(entries[:, :, None], entries[:, None, :])
        roots = np.nan_to_num(inverse_root(hessian[slots]))
        forbidden = normals[:, entries].transpose(1, 0, 2) @ roots
        roots = roots - roots @ np.linalg.pinv(forbidden) @ forbidden
        shares, turns = eigh(roots.mT @ prior[slots] @ roots)
        axes = roots @ turns
        block, column = np.nonzero(shares > _LEAST_SHARE)
        places = entries[block].ravel(), np.arange(len(block)).repeat(size)
        yield [
            scipy.sparse.csr_array(
                (each[block, :, column].ravel(), places), (pattern.size, len(block))
            )
            for each in (axes, hessian[slots] @ axes)
        ]
