"""The rewrites that every user's function gets, so that it computes what was written."""

import jax
from jax.extend.core import ClosedJaxpr

from .integers import Widening, may_overflow
from .jaxprs import pruned, transformed
from .shadows import Shadowed
from .special import stand_ins
from .thresholds import sealing


def mended(closed: ClosedJaxpr, parameters: int) -> ClosedJaxpr:
    """With jitted calls opened, no integer left to wrap around, and thresholds met alike."""
    closed = transformed(closed, stand_ins(closed.jaxpr))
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

    widened = transformed(jax.make_jaxpr(evaluate)(*closed.in_avals))
    return ClosedJaxpr(pruned(widened.jaxpr), widened.consts)
