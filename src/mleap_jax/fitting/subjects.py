"""What a fit's likelihood is the density of, which tells whether two can be compared."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common import Floats
from ..datasets import Part, Section
from ..latent.flatness import flat_signature
from ..latent.marginal import Marginal
from ..tracing.roles import Span, roles
from .checksums import Checksum, columns_by_row
from .problem import Problem

_SAME = 1e-6  # relative, for sums that have been rounded to float32


class Explained(NamedTuple):
    """One part's columns, each known by its checksum."""

    part: Part
    used: Sequence[int]
    responses: Sequence[int]
    are_sure: bool  # or else they only include the response

    def differs_from(self, other: "Explained") -> bool:
        def has_its_own(one: Explained, other: Explained) -> bool:
            return one.are_sure and not set(one.responses) <= set(other.used)

        if not (self.responses and other.responses):
            return False
        has_none_in_common = set(self.responses).isdisjoint(other.responses)
        return has_none_in_common or (has_its_own(self, other) and has_its_own(other, self))


class Subject(NamedTuple):
    explained: Sequence[Explained]
    flat: Sequence[float]  # the signature of the latent directions that have no density

    @classmethod
    def of_plain(cls, explained: Sequence[Any], flat: Sequence[float]) -> "Subject":
        return cls([Explained(*each) for each in explained], flat)

    @property
    def plain(self) -> tuple[Any, ...]:
        return list(map(tuple, self.explained)), self.flat

    def explains_other_columns_than(self, other: "Subject") -> bool:
        theirs = {each.part: each for each in other.explained}
        return any(each.differs_from(theirs.get(each.part, each)) for each in self.explained)

    def has_the_units_of(self, other: "Subject") -> bool:
        return len(self.flat) == len(other.flat) and np.allclose(self.flat, other.flat, _SAME, 0)


def subject_of(problem: Problem, start: Floats, sums: Sequence[Checksum]) -> Subject:
    """`start` is the fit's own, as the user's flat parameters."""
    objective = problem.objective
    by_part = {each.part: each.in_order for each in sums}
    # The sections of one part differ only in the size of their groups.
    terms = {term.section.part: term for term in objective.data if term.section.has_data}
    explained = []
    for part, term in terms.items():
        nll = term.formula.nll.dense or term.formula.nll
        section = term.section
        found = roles(nll.jaxpr, nll.parameters, int(section.joint or section.members is not None))
        used, responses = (_sums(section, by_part[part], spans) for spans in found[:2])
        explained.append(Explained(part, used, responses, found.are_sure))
    flat = []
    if isinstance(objective, Marginal):
        layout = objective.program.layout
        flat = flat_signature(objective, layout.unconstrain(start), start[layout.latent])
    return Subject(explained, flat)


def _sums(section: Section, sums: Sequence[Sequence[int]], spans: Iterable[Span]) -> list[int]:
    by_argument = dict(zip(columns_by_row(section.given), sums))
    return sorted({each for k, start, stop in spans for each in by_argument.get(k, ())[start:stop]})
