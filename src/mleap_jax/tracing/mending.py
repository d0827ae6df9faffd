"""The rewrites that every user's function gets, so that it computes what was written."""

import jax
from jax.extend.core import ClosedJaxpr

from .integers import Widening, may_overflow
from .jaxprs import pruned, transformed
from .norms import without_roots
from .shadows import Shadowed
from .special import stand_ins
from .thresholds import sealing


def mended(closed: ClosedJaxpr, parameters: int) -> ClosedJaxpr:
    """With jitted calls opened, no integer left to wrap around, and thresholds met alike."""
    closed = transformed(closed, stand_ins(closed.jaxpr))
    rule = without_roots(closed.jaxpr)
    if rule:
        closed = _pruned(transformed(closed, rule))
    if may_overflow(closed.jaxpr):
        closed = _widened(closed)
    rule = sealing(closed.jaxpr, parameters)
    if rule:
        closed = transformed(closed, rule)
    return closed


def _widened(closed: ClosedJaxpr) -> ClosedJaxpr:
    def evaluate(*args: jax.Array) -> list[jax.Array]:
        results = Widening(closed.jaxpr).run(closed, list(map(Shadowed, args)))
        return [each.value for each in results]

    return _pruned(transformed(jax.make_jaxpr(evaluate)(*closed.in_avals)))


def _pruned(closed: ClosedJaxpr) -> ClosedJaxpr:
    return ClosedJaxpr(pruned(closed.jaxpr), closed.consts)
