"""Fits to simulated data sets, which are drawn and fitted a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..common import Indices
from ..datasets import Dataset, Section
from ..fitting.float32 import for_stacks
from ..fitting.many import Fits, collect
from ..fitting.problem import Problem
from ..fitting.result import Fit
from ..fitting.solving import solve
from ..fitting.stacked import Estimates, solve_stacks
from ..objective.stacks import RaggedSets
from ..progress import Progress

_NUMBERS_AT_ONCE = 2**23  # in a batch of data sets, which is 64 MiB


def simulated(
    problem: Problem, draw: Callable[[int], Dataset], replicates: int, progress: bool | None
) -> Fits:
    """`draw` gives a replicate's rows, and gives them again for one that is fitted alone."""
    problem = for_stacks(problem)
    objective = problem.objective
    like = problem.dataset

    def settled() -> Iterator[tuple[Indices, Estimates]]:
        numbers = sum(section.table.rows * section.table.width for section in like.sections)
        batches = min(-(-replicates * numbers // _NUMBERS_AT_ONCE), replicates)
        for batch in np.array_split(np.arange(replicates), batches):
            drawn = {
                k: each for k in batch.tolist() if (each := draw(k)).signature == like.signature
            }
            if drawn:
                packing = RaggedSets(*_end_to_end(list(drawn.values())), len(drawn), objective)
                for fits, estimates in solve_stacks(
                    objective, problem.start, packing, objective.team
                ):
                    yield np.array(list(drawn))[fits], estimates

    def alone(replicate: int) -> Fit:
        try:
            dataset = draw(replicate)
        except ValueError as error:  # which would pass for a replicate that has failed
            raise _BadDraw from error
        return solve(problem.on(dataset), None, Progress())

    stackable = objective.plan.stacked and like.observed and not (like.is_joint or like.matrices)
    try:
        return collect(problem, replicates, alone, progress, settled() if stackable else ())
    except _BadDraw as bad:
        raise bad.__cause__ or bad from None


class _BadDraw(Exception):
    """`simulate` has raised an error, or returned what is not data."""


def _end_to_end(datasets: Sequence[Dataset]) -> tuple[Dataset, Sequence[Indices]]:
    """All their rows, and for each section the data set of each unit."""

    def joined(first: Section, sections: Sequence[Section]) -> Section:
        columns = zip(*(section.table.take(slice(None)).columns for section in sections))
        weights = np.concatenate([section.weights for section in sections])
        table = first.table.holding(tuple(map(np.concatenate, columns)), weights)
        return replace(first, table=table)

    by_section = list(zip(*(dataset.observed for dataset in datasets)))
    owners = [np.repeat(np.arange(len(each)), [s.table.rows for s in each]) for each in by_section]
    return datasets[0].map(joined, by_section), owners
