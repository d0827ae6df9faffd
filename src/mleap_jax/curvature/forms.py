"""Choosing the form of the Hessian."""

from ..common import Floats
from ..objective.faces import Smooth
from .dense import Dense
from .interface import Curvature
from .products import Products
from .sparse import Sparse


def is_dense(objective: Smooth) -> bool:
    return objective.sparsity is None and objective.size <= objective.plan.dense_limit


def curvature_at(objective: Smooth, x: Floats) -> Curvature:
    """In the form that the plan calls for."""
    if objective.sparsity is not None:
        return Sparse(objective, x, objective.sparsity, objective.sparse_hessian(x))
    if is_dense(objective):
        return Dense(objective.hessian(x), objective.epsilon)
    return Products(objective.gradient(x), objective, x)
