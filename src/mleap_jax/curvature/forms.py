"""Choosing the form of the Hessian."""

from ..common import Floats
from ..objective.active_set import Smooth
from ..objective.core import Objective
from ..objective.queries import HostEvaluation
from .bordered import Bordered
from .dense import Dense
from .interface import Curvature
from .products import Products


def is_dense(objective: Smooth) -> bool:
    return objective.effects is None and objective.size <= objective.plan.dense_limit


def curvature_at(objective: Smooth, x: Floats, known: HostEvaluation | None = None) -> Curvature:
    """In the form that the plan calls for. A solver may have `known` blocks and border already."""
    if is_dense(objective):
        return Dense(objective.hessian(x), objective.epsilon)
    if isinstance(objective, Objective) and objective.effects is not None:
        seeds = objective.effects.seeds()
        here = known or objective.products(x, seeds)
        return Bordered(here, objective.effects, seeds, objective.epsilon)
    return Products(objective.gradient(x), objective, x)
