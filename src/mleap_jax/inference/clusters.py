"""The independent units of a fit, and the clusters that they fall into."""

from collections.abc import Sequence

import numpy as np

from ..common import Floats, Indices, PyTree
from ..datasets import Section, by_part, unit_codes
from ..fitting.problem import Problem
from ..objective.terms import DataTerm


def observed(terms: Sequence[DataTerm]) -> list[DataTerm]:
    return [term for term in terms if term.section.has_data]


def unit_weights(term: DataTerm, what: str) -> Floats:
    """Those of its rows or groups, or of the terms that a joint `nll` returns."""
    if not term.section.joint:
        return term.section.weights
    if not term.formula.shape:
        raise ValueError(f"The {what} needs a joint `nll` to return one term per row.")
    return np.ones(term.formula.shape)


def cluster_codes(
    problem: Problem, clusters: PyTree, what: str
) -> tuple[dict[Section, Indices], int]:
    """A code for each unit of each section, and the number of clusters that have any weight.

    A label that occurs in several parts is one cluster.
    """
    if problem.objective.lockstep:
        raise ValueError("Clusters cannot be matched across processes.")
    terms = observed(problem.objective.data)
    sections, weights = [t.section for t in terms], [unit_weights(t, what) for t in terms]
    rows = [len(w) if s.joint else s.given.rows for s, w in zip(sections, weights)]
    labels = by_part(clusters, problem.model._parts, "clusters")
    codes = unit_codes(sections, labels, "clusters", rows)[1]
    present = np.unique(np.concatenate([each[w > 0] for each, w in zip(codes, weights)]))
    if len(present) < 2:
        raise ValueError("`clusters` has a single cluster, which says nothing about variation.")
    renumbered = (present.searchsorted(each).clip(max=len(present) - 1) for each in codes)
    return dict(zip(sections, renumbered)), len(present)
