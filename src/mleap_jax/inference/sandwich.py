"""Standard errors that hold for a wrong likelihood, and for sampled or clustered rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..common import PyTree
from ..data import as_floats, as_labels
from ..datasets import refuse_unaligned_parts
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.robust.sandwich import with_sandwich
from ..fitting.scheme import BY_ROW, Scheme
from ..fitting.solving import problem_behind
from .guards import require_estimates


def sandwich(
    fit: Fit,
    clusters: PyTree = None,
    *,
    sampling: bool | None = None,
    strata: PyTree = None,
    population: PyTree = None,
    kind: str = "HC0",
) -> Fit:
    """The same fit with a robust covariance, which all further inference respects.

    The units are the rows or `groups`, or the independent groups of any latent variables. With
    `clusters` or `strata`, limits and p-values use Student's t.

    Args:
        fit: any fit with something estimable.
        clusters: a label for each row. For a model with parts this is a dict, as the next are.
        sampling: True if each row is one draw, and False if the weights are frequencies. By
            default it is as in the fit, or True for a survey.
        strata: a label for each row. This gives the survey estimator, with clusters within strata.
        population: for each row, the number of units in its stratum's population.
        kind: "HC0" has no small-sample factor unless it is for a survey. "HC3" sums the squares of
            the changes that one Newton step finds when each unit or cluster is left out.
    """
    require_estimates(fit, "sandwich")
    if kind not in ("HC0", "HC3"):
        raise ValueError(f"`kind` must be 'HC0' or 'HC3', not {kind!r}.")
    options = {"clusters": clusters, "strata": strata, "population": population}
    data = fit._given.data
    refuse_unaligned_parts(fit.model._parts, data, **options)
    with fit._working():
        problem = problem_behind(fit)
        scheme = Scheme(sampling, clusters, strata, population, kind=kind)
        robust = with_sandwich(fit, problem, following(fit, problem, scheme))
    solution = robust._solution
    return replace(robust, _solution=solution._replace(scheme=_copied(solution.scheme)))


def following(fit: Fit, problem: Problem, scheme: Scheme) -> Scheme:
    """`scheme`, with the weights meaning what they do in the fit unless it says otherwise."""
    sampling = scheme.sampling
    if sampling is None:
        sampling = scheme.is_survey or fit._solution.scheme.sampling
    return scheme._replace(sampling=problem.is_sampling(sampling))


def _copied(scheme: Scheme) -> Scheme:
    """With plain arrays of its own, which can be stored."""

    def copy(value: PyTree, option: str) -> PyTree:
        if isinstance(value, Mapping):
            return {part: copy(each, option) for part, each in value.items() if each is not None}
        if value is None:
            return None
        if option == "population":
            return np.array(as_floats(value, option))
        return as_labels(value, len(value), option)[1]

    return scheme._replace(**{name: copy(getattr(scheme, name), name) for name in BY_ROW})
