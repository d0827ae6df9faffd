"""The coordinates that a step may move, where atoms hold most of the others at zero."""

import numpy as np
import scipy

from ..atoms.sites import Kind
from ..common import Floats, Indices, Mask
from .convex.problem import Rows

_ENTERING = 128  # zeros that may join it in one step, or else as many as are in it


def ranked(wanted: Mask, urge: Floats) -> tuple[Indices, Indices]:
    """The `wanted` ones with those others that have the most `urge` to leave; and the next."""
    urge = np.where(wanted, -np.inf, urge)
    entering = min(np.sum(urge > 0), max(wanted.sum(), _ENTERING))
    queue = np.argsort(-urge)
    wanted = wanted.copy()
    wanted[queue[:entering]] = True
    return np.flatnonzero(wanted), queue[entering:][: max(wanted.sum(), _ENTERING)]


def of_atoms(
    rows: Rows, gradient: Floats, multipliers: Floats, is_met: Mask, is_zero: Mask
) -> tuple[Indices, Indices]:
    """A zero stays out if the atoms that read it alone can take up its slope."""
    slopes = scipy.sparse.csr_array(rows.slopes)
    counts = np.diff(slopes.indptr)
    is_simple = is_met & (rows.sizes(1.0 * (counts != 1)) == 0)
    simple = slopes[is_simple]
    columns = simple.indices
    kinds = rows.kinds[is_simple]
    slope = gradient + (multipliers * ~is_simple) @ slopes

    in_norms = kinds == Kind.NORM
    most = np.where(in_norms, 0, np.where(kinds == Kind.ABS, 1, np.inf))
    least = np.where(kinds == Kind.AT_MOST, 0, -most)
    ends = np.sort([least * simple.data, most * simple.data], axis=0)
    lower, upper = (np.bincount(columns, end, len(slope)) for end in ends)
    left = slope + np.clip(-slope, lower, upper)
    urge = np.abs(left) / np.maximum(np.abs(slope), np.finfo(float).tiny)

    owners = rows.owners[is_simple][in_norms]
    needed = np.sqrt(np.bincount(owners, (left[columns] / simple.data)[in_norms] ** 2))[owners]
    of_norms = np.full(len(slope), np.inf)
    np.minimum.at(of_norms, columns[in_norms], 1 - 1 / needed)
    urge = np.where(np.isposinf(of_norms) | (left == 0), urge, of_norms)
    is_held = is_zero & (np.bincount(columns, minlength=len(slope)) > 0)
    return ranked(~is_held, urge)
