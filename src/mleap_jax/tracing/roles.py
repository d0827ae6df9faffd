"""What the data are to a likelihood: which columns it explains, and which multiply a parameter."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, Literal, Var

from .jaxprs import REARRANGING, aval, dependants, live_equations, variables

_PRODUCTS, _LOOKUPS = {"mul", "dot_general"}, {"gather", "dynamic_slice"}
_SHIFTS = {"add", "sub", "neg", "convert_element_type", "copy", *REARRANGING}


class Span(NamedTuple):
    """Some of the columns of one argument; all of them if there is no `stop`."""

    argument: int
    start: int = 0
    stop: int | None = None


class Roles(NamedTuple):
    used: frozenset[Span]
    responses: frozenset[Span]
    are_sure: bool  # or else they only include the response


class _Meeting(NamedTuple):
    """An operation on plain data and on something that depends on the parameters."""

    name: str
    data: frozenset[Span]
    others: frozenset[Span]  # the other data that the second has come from


def roles(jaxpr: Jaxpr, parameters: int, row_axes: int) -> Roles:
    """A covariate meets the parameters first, and a response meets what has come of that.

    `row_axes` is 1 if the function sees many rows at once, and otherwise 0.
    """
    sources = _sources(jaxpr, parameters, row_axes)
    of_params = dependants(jaxpr, jaxpr.invars[:parameters])

    def spans(variables: Iterator[Var]) -> frozenset[Span]:
        return frozenset().union(*(sources.get(variable, ()) for variable in variables))

    meetings = []
    for eqn in live_equations(jaxpr):
        data = spans(v for v in variables(eqn.invars) if v not in of_params)
        if data and not of_params.isdisjoint(eqn.outvars):
            others = spans(v for v in variables(eqn.invars) if v in of_params)
            meetings.append(_Meeting(eqn.primitive.name, data, others - data))

    late = [each for each in meetings if each.others]
    conditions = frozenset().union(*(each.others for each in late))
    found: set[Span] = set()
    for each in late:  # in `x @ w[g]` the covariate x comes late, but is explained by nothing
        found |= each.data - conditions if each.name in _PRODUCTS | _LOOKUPS else each.data
    if not any(each.name == "sub" for each in late):  # there is no residual, as in survival
        found.update(*(m.data for m in meetings if m.name not in _PRODUCTS | _LOOKUPS))
    used = spans(v for v in jaxpr.outvars if not isinstance(v, Literal))
    if found:
        return Roles(used, frozenset(found), are_sure=True)
    codes = frozenset().union(*(each.data for each in meetings if each.name in _LOOKUPS))
    return Roles(used, codes or used, are_sure=False)


def _sources(jaxpr: Jaxpr, parameters: int, row_axes: int) -> dict[Var, frozenset[Span]]:
    arguments = {variable: k for k, variable in enumerate(jaxpr.invars[parameters:])}
    sources = {variable: frozenset([Span(k)]) for variable, k in arguments.items()}
    for eqn in jaxpr.eqns:
        inherited = frozenset().union(*(sources.get(v, ()) for v in variables(eqn.invars)))
        sources.update(dict.fromkeys(eqn.outvars, inherited))
        whole = next(iter(variables(eqn.invars)), None)
        if whole is None or whole not in arguments or aval(whole).ndim != row_axes + 1:
            continue
        if eqn.primitive.name == "slice":
            ends = eqn.params["start_indices"][-1], eqn.params["limit_indices"][-1]
            sources[eqn.outvars[0]] = frozenset([Span(arguments[whole], *ends)])
        elif eqn.primitive.name == "unstack" and eqn.params["axis"] == row_axes:
            for k, variable in enumerate(eqn.outvars):
                sources[variable] = frozenset([Span(arguments[whole], k, k + 1)])
    return sources


def features(jaxpr: Jaxpr, parameters: int, leaves: Collection[int]) -> list[Var]:
    """What multiplies or indexes these leaves, and does not depend on the parameters."""
    of_params = dependants(jaxpr, jaxpr.invars[:parameters])
    of_row = dependants(jaxpr, jaxpr.invars[parameters:])
    unmet = {jaxpr.invars[k] for k in leaves}
    found = []
    for eqn in live_equations(jaxpr):
        name = eqn.primitive.name
        operands = variables(eqn.invars)
        if unmet.isdisjoint(operands):
            continue
        plain = [v for v in operands if v not in of_params and (v in of_row or aval(v).size > 1)]
        if name in _PRODUCTS | _LOOKUPS:
            found += plain
        if name == "sparse_product":  # whose features show only in its result
            found += eqn.outvars
        if name in _SHIFTS or (name == "mul" and not plain):
            unmet.update(eqn.outvars)
    return found
