"""Operations that may have kinks which are no atoms."""

from jax.extend.core import ClosedJaxpr

from ..tracing.traced import Traced
from .graph import Graph

_WORDS = {
    "sort": "`sort` (or a median or quantile)",
    "top_k": "`top_k`",
    "svd": "singular values",
    "eigh": "eigenvalues",
    "cummax": "`cummax`",
    "cummin": "`cummin`",
    "while": "a `while_loop`",
}
ORDERING = {"sort", "top_k", "svd", "cummax", "cummin"}  # these are seldom used where smooth


def unsolved(traced: Traced) -> dict[str, str]:
    """Those that the gradient passes through, with words for each."""
    if _WORDS.keys().isdisjoint(eqn.primitive.name for eqn in traced.jaxpr.eqns):
        return {}
    graph = Graph(ClosedJaxpr(traced.jaxpr, traced.consts), range(traced.parameters))
    names = {eqn.primitive.name for eqn in graph.sloping}
    return {name: words for name, words in _WORDS.items() if name in names}
