"""Groups of nearly one size as a single term, for the questions that only add over them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..common import power_of_two
from ..datasets import Section
from ..execution.rows import Rows
from ..tracing import ragged
from ..tracing.traced import Traced
from .program import Program
from .queries import Query
from .terms import DataTerm

_padded: WeakKeyDictionary[Rows, dict[Hashable, Any]] = WeakKeyDictionary()


class Merger(NamedTuple):
    """Which sections go together. It depends on their traces alone, so a program keeps it."""

    program: Program  # with a likelihood for each merged section
    members: list[list[int]]
    merged: list[ragged.Merged]

    @classmethod
    def of(cls, program: Program, terms: Sequence[DataTerm]) -> "Merger":
        sizes = {
            k: (t.formula.nll, t.section.rows_a_unit) for k, t in enumerate(terms) if _may_merge(t)
        }
        return program.derived((cls, *sizes.items()), lambda: cls._found(program, sizes))

    @classmethod
    def _found(cls, program: Program, sizes: dict[int, tuple[Traced, int]]) -> "Merger":
        alike: dict[Hashable, list[int]] = {}
        nlls = {}
        for k, (nll, size) in sorted(sizes.items(), key=lambda item: item[1][1]):
            nlls[k] = nll = ragged.with_plain_logsumexp(nll)
            # Within an octave, under half of a group is padding.
            alike.setdefault((power_of_two(size), ragged.outline(nll.jaxpr)), []).append(k)
        members = []
        merged = []
        for numbers in alike.values():
            found = len(numbers) > 1 and ragged.merged([nlls[k] for k in numbers])
            if found:
                members.append(numbers)
                merged.append(found)
        return cls(program.with_nlls([(each.nll, False) for each in merged]), members, merged)

    def padded(self, terms: Sequence[DataTerm]) -> tuple[list[Section], list[Rows]]:
        """A copy for each merged section, which every objective on the same rows shares."""
        first, *others = (term.rows for term in terms)
        key = self.program, *others
        copies = _padded.setdefault(first, {})
        if key not in copies:
            pairs = zip(self.members, self.merged)
            sections = [_section([terms[k] for k in ks], each.constants) for ks, each in pairs]
            copies[key] = sections, [Rows(each.table, first.team, first.dtype) for each in sections]
        return copies[key]


def _may_merge(term: DataTerm) -> bool:
    table = term.rows.table
    is_at_hand = not (table.on_disk or table.on_device or table.sparse)
    return type(term) is DataTerm and term.section.members is not None and is_at_hand


def _section(terms: Sequence[DataTerm], constants: Sequence[np.ndarray]) -> Section:
    tables = [term.rows.table for term in terms]
    columns = [
        np.concatenate([ragged.padded(np.asarray(each), alike[-1].shape[1:]) for each in alike])
        for alike in zip(*(table.columns for table in tables))
    ]
    columns += (each.repeat([table.rows for table in tables], axis=0) for each in constants)
    weights = None
    if any(table.weights is not None for table in tables):
        weights = np.concatenate([table.read_weights(slice(None), table.rows) for table in tables])
    return Section(terms[0].section.part, tables[-1].holding(tuple(columns), weights), False)


@dataclass(eq=False)
class MergedTerm(DataTerm):
    """If it needs strong zeros then so do its `members`, which SGD takes one by one."""

    members: Sequence[DataTerm] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, term: DataTerm, members: Sequence[DataTerm]) -> "MergedTerm":
        return cls(term.formula, term.context, term.section, term.rows, term.plan, members=members)

    def ask(self, query: Query, *args: np.ndarray) -> Any:
        answer = super().ask(query, *args)
        for member in self.members if self.formula.strong_zeros else ():
            member.formula = member.formula.with_strong_zeros
        return answer
