"""Running a function's audit on the data, which reads only the columns that the audit needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from ..common import Array, Floats, Indices, bucket, power_of_two
from ..data import Table, convert
from ..datasets import NO_DATA, Section
from ..plan import Cost, engine_for
from ..screening import row_fault
from ..sparse import Compressed
from ..tracing.cost import cost_of
from ..tracing.faults import Fault
from ..tracing.jaxprs import used_inputs
from ..tracing.sparse import reading
from ..tracing.traced import Audit, Traced
from .kernels import Kernels
from .rows import ROW_STEP

Found = Iterator[tuple[Indices, Floats]]

NO_ROWS = Section(None, NO_DATA, joint=True)  # for a function of the parameters alone
_NUMBERS_AT_ONCE = 2**17  # in a chunk's widest array, so that it stays in cache


def refuse_faults(
    audit: Audit, name: str, leaves: Sequence[Array], section: Section = NO_ROWS
) -> None:
    """Raise an error that names the first unit with a fault, if there is one that counts."""
    for units, faults in faults_by_unit(audit, leaves, section):
        raise row_fault(Fault(int(faults[0].max())), name, section, int(units[0]))


def faults_by_unit(audit: Audit, leaves: Sequence[Array], section: Section) -> Found:
    """The units that count and have a fault, some at a time, with a row of faults for each."""
    if section.joint or section.table.rows * section.table.width <= _NUMBERS_AT_ONCE:
        yield from _Auditor.of(audit.faults()).found(leaves, section)
        return
    for units, _ in _Auditor.of(audit.suspects()).found(leaves, section):
        yield from _Auditor.of(audit.faults()).found(leaves, section, units)


class _Auditor:
    """For one of an `Audit`'s functions."""

    def __init__(self, audit: Traced) -> None:
        self._audit = Traced(audit.jaxpr, audit.consts, audit.parameters)  # or it would never die
        self._kernels = Kernels()
        self._cost: Cost = cost_of(audit.jaxpr, audit.parameters)
        used = np.array(used_inputs(audit.jaxpr), int) - audit.parameters
        self._reads_parameters = bool((used < 0).any())
        self._sound = WeakSet[Table]()  # whatever the parameters, so a fit looks only once
        self._columns: list[int] = used[used >= 0].tolist() or [0]
        sizes = [aval.size for aval in audit.avals[audit.parameters :]]
        self._columns = self._columns[: len(sizes)]
        self._width = max([self._cost.depth, *(sizes[k] for k in self._columns)])

    @classmethod
    def of(cls, audit: Traced) -> "_Auditor":
        if audit not in _auditors:
            _auditors[audit] = cls(audit)
        return _auditors[audit]

    def found(
        self, leaves: Sequence[Array], section: Section, among: Indices | None = None
    ) -> Found:
        if section.table in self._sound:
            return
        is_sound = among is None and not self._reads_parameters
        for each in self._search(leaves, section, among):
            is_sound = False
            yield each
        if is_sound:
            self._sound.add(section.table)

    def _search(self, leaves: Sequence[Array], section: Section, among: Indices | None) -> Found:
        table = section.table
        dtype = self._audit.avals[0].dtype
        leaves = [np.asarray(leaf, dtype) for leaf in leaves]
        needed = replace(table, columns=tuple(table.columns[k] for k in self._columns), matrices=())
        engine = engine_for(self._cost, 1 if section.joint else table.rows, 0, passes=1)
        run = partial(self._kernels.run, engine, self._faults, (section.joint,), table.compressed)
        if section.joint:
            whole = [convert(column, dtype) for column in needed.columns]
            faults = np.asarray(run(leaves, whole)).reshape(1, -1)
            if faults.any():
                yield np.zeros(1, int), faults
            return
        count = table.rows if among is None else len(among)
        size = min(power_of_two(_NUMBERS_AT_ONCE / self._width), bucket(table.rows, ROW_STEP))
        for start in range(0, count, size):
            stretch = slice(start, start + size)
            columns, weights = needed.read(
                stretch if among is None else among[stretch], size, dtype
            )
            faults = np.asarray(run(leaves, columns)).reshape(size, -1)
            if faults.any() and len(bad := np.flatnonzero(faults.any(axis=1) & (weights != 0))):
                yield start + bad if among is None else among[start + bad], faults[bad]

    def _faults(
        self,
        joint: bool,
        matrices: Mapping[str, Compressed],
        leaves: Sequence[jax.Array],
        columns: Sequence[jax.Array],
    ) -> jax.Array:
        audit = reading(self._audit, matrices)

        def of_unit(*needed: jax.Array) -> jax.Array:
            given = dict(zip(self._columns, needed))
            avals = audit.avals[audit.parameters :]
            return audit(*leaves, *(given.get(k, jnp.zeros_like(a)) for k, a in enumerate(avals)))

        return of_unit(*columns) if joint else jax.vmap(of_unit)(*columns)


_auditors: WeakKeyDictionary[Traced, _Auditor] = WeakKeyDictionary()
