"""All the data of a model, in sections that each have one `nll` and one shape of arguments.

A part of a model has one section, or with `groups` a section for each size of group.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np

from .alignment import refuse_unaligned
from .common import Floats, Indices, PyTree, listing
from .data import Table, as_labels, as_table
from .sparse import Compressed

Part: TypeAlias = str | None  # None in a model that has no parts
Parts: TypeAlias = Mapping[Part, bool]  # whether each is joint

NO_DATA = Table((), jax.tree.structure(()), ())


@dataclass(frozen=True, eq=False)
class Section:
    """Each row of `table` is a unit, which `nll` is called on; or, if `joint`, all of it is."""

    part: Part
    table: Table
    joint: bool
    # Where the units are groups: the part as it was given, and the rows and label of each.
    source: Table | None = None
    members: Indices | None = None
    groups: np.ndarray | None = None

    @property
    def has_data(self) -> bool:
        return bool(self.table.columns)

    @property
    def rows_a_unit(self) -> int:
        return int(self.has_data) if self.members is None else self.members.shape[1]

    @property
    def given(self) -> Table:
        """The rows as the user numbers them."""
        return self.source or self.table

    @property
    def weights(self) -> Floats:
        return np.ones(self.table.rows) if self.table.weights is None else self.table.weights

    @property
    def signature(self) -> tuple[Any, ...]:
        """All that a trace of `nll` depends on."""
        table = self.table
        return self.part, self.joint, table.structure, table.orders, self.arguments, *table.sparse

    @property
    def arguments(self) -> tuple[tuple[tuple[int, ...], str], ...]:
        """The shape and the kind of number of each of `nll`'s arguments after the parameters."""
        table = self.table
        first = 0 if self.joint else 1
        return tuple(
            (shape[first:], "f" if k in table.sparse else column.dtype.kind.replace("u", "i"))
            for k, (shape, column) in enumerate(zip(table.shapes, table.columns))
        )

    def sparse_labels(self, before: int) -> dict[int, str]:
        """Those of the sparse arguments by position, if so many others come `before` the data."""
        return {before + k: self.table.labels[k] for k in self.table.sparse}

    def rows_of(self, unit: int) -> list[int]:
        return [unit] if self.members is None else self.members[unit].tolist()

    def place(self, unit: int | None) -> str:
        """Words for where a unit is, which begin with a space unless there are none."""
        part = "" if self.part is None else f"part {self.part!r}"
        if unit is None or not self.has_data:
            return part and f" in {part}"
        where = f"row {unit}"
        if self.groups is not None:
            where = f"group {self.groups[unit]} (rows {listing(self.rows_of(unit))})"
        return f" in {where}" + (part and f" of {part}")

    def by_unit(self, by_row: np.ndarray, option: str) -> np.ndarray:
        """One value for each unit, from one for each row."""
        if self.members is None:
            return by_row
        values = by_row[self.members]
        mixed = np.flatnonzero((values != values[:, :1]).any(axis=1))
        if len(mixed):
            raise ValueError(
                f"`{option}` must be the same for all the rows of a group, which is one unit, but "
                f"they differ{self.place(mixed[0])}."
            )
        return values[:, 0]

    def with_weights(self, weights: Floats | None) -> "Section":
        return replace(self, table=self.table.holding(self.table.columns, weights))

    def without_rows(self) -> "Section":
        """With only what a trace needs, so that no copy of the data is kept alive."""
        shapes: Any = tuple(jax.ShapeDtypeStruct(c.shape, c.dtype) for c in self.table.columns)
        return replace(self, table=self.table.holding(shapes, None), source=None)

    def take(self, units: Indices) -> "Section":
        taken = replace(self, table=self.table.take(units))
        if self.members is None or self.groups is None:
            return taken
        return replace(taken, members=self.members[units], groups=self.groups[units])


@dataclass(frozen=True, eq=False)
class Dataset:
    sections: tuple[Section, ...]

    @classmethod
    def of(cls, parts: Parts, data: PyTree, weights: Any = None, groups: Any = None) -> "Dataset":
        refuse_unaligned_parts(parts, data, weights=weights, groups=groups)
        return cls.of_tables(parts, as_tables(parts, data, weights), groups)

    @classmethod
    def of_tables(cls, parts: Parts, tables: Mapping[Part, Table], groups: Any = None) -> "Dataset":
        labels = by_part(groups, parts, "groups")
        sections = list[Section]()
        for part, table in tables.items():
            if labels[part] is None:
                sections.append(Section(part, table, parts[part] or not table.columns))
            elif parts[part] or not table.columns:
                raise ValueError(
                    f"`{named('groups', part)}` splits the rows for an `nll` that is joint or has "
                    "no data. Leave out `joint`: `nll` then sees one whole group at a time."
                )
            else:
                sections += _by_size(part, table, labels[part])
        return cls(tuple(section for section in sections if section.table.rows))

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        return tuple(section.signature for section in self.sections)

    @property
    def is_joint(self) -> bool:
        """Whether some data are not independent units."""
        return any(section.joint and section.has_data for section in self.sections)

    @property
    def matrices(self) -> dict[str, Compressed] | None:
        """All that are sparse, by label."""
        found = (pair for section in self.sections for pair in section.table.compressed.items())
        return dict(found) or None

    @property
    def arrays(self) -> list[Any]:
        """Every section's columns and weights."""
        return [each for s in self.sections for each in (*s.table.columns, s.table.weights)]

    @property
    def devices(self) -> list[Any]:
        """Those that hold the most widely spread JAX array, in the order of its rows."""
        held = [each for each in self.arrays if isinstance(each, jax.Array)]
        places = (array.sharding.devices_indices_map(array.shape) for array in held)
        widest = max(places, key=len, default={})
        return sorted(widest, key=lambda device: [part.start or 0 for part in widest[device]])

    @property
    def observed(self) -> list[Section]:
        return [section for section in self.sections if section.has_data]

    def map(self, change: Callable[[Section, Any], Section], values: Sequence[Any]) -> "Dataset":
        """With `change(section, value)` in the place of each section that is `observed`."""
        given = iter(values)
        changed = (change(s, next(given)) if s.has_data else s for s in self.sections)
        return Dataset(tuple(section for section in changed if section.table.rows))

    def with_keys_as_in(self, other: "Dataset") -> "Dataset":
        """Columns that go by name, in the order in which `nll` gets those of `other`."""
        models = {section.part: section.table for section in other.sections}

        def reordered(section: Section) -> Section:
            table = section.table
            model = models.get(section.part, section.table)
            if table.orders == model.orders or table.structure != model.structure:
                return section
            return replace(section, table=replace(table, orders=model.orders))

        return Dataset(tuple(map(reordered, self.sections)))

    def split(self, by_unit: np.ndarray) -> list[np.ndarray]:
        """Values for the units of all the `observed` sections end to end, by section."""
        return np.split(by_unit, np.cumsum([s.table.rows for s in self.observed])[:-1])


def named(option: str, part: Part) -> str:
    return option if part is None else f"{option}[{part!r}]"


def by_part(value: Any, parts: Parts, option: str, every: bool = False) -> dict[Part, Any]:
    """An option's value for each part. It may leave some out, unless it needs `every` one."""
    if None in parts:
        return {None: value}
    value = {} if value is None and not every else value
    if not isinstance(value, Mapping):
        raise TypeError(
            f"The model has the parts {list(parts)}, so `{option}` must be a dict with those "
            f"keys, not a {type(value).__name__}."
        )
    faults = [f"has {key!r}, which is not among them" for key in value if key not in parts]
    faults += [f"lacks {part!r}" for part in parts if every and part not in value]
    if faults:
        raise ValueError(
            f"The model's parts are {list(parts)}, but `{option}` {', and '.join(faults)}."
            + " A part that takes no data is given None." * every
        )
    return {part: value.get(part) for part in parts}


def as_tables(parts: Parts, data: PyTree, weights: Any = None) -> dict[Part, Table]:
    """The rows of each part, with their weights."""
    given = by_part(data, parts, "data", every=True)
    frequencies = by_part(weights, parts, "weights")
    bare = [part for part in parts if part is not None and given[part] is None]
    tables = {}
    for part, joint in parts.items():
        if part not in bare:
            # Beside an extended term, to have seen no events is a measurement too.
            table = as_table(given[part], joint=joint, name=named("data", part), least=not bare)
            table = table.weighted(frequencies[part], joint, named("weights", part))
            tables[part] = table.checked()
        elif frequencies[part] is not None:
            raise ValueError(f"Part {part!r} has no data, so it has no rows for `weights`.")
        else:
            tables[part] = NO_DATA
    return tables


def refuse_unaligned_parts(parts: Parts, data: PyTree, **others: Any) -> None:
    options = {name: by_part(value, parts, name) for name, value in others.items()}
    for part, rows in by_part(data, parts, "data", every=True).items():
        given = {named(name, part): options[name][part] for name in options}
        refuse_unaligned(rows, named("data", part), **given)


def unit_codes(
    sections: Sequence[Section], labels: Mapping[Part, Any], option: str, rows: Sequence[int] = ()
) -> tuple[np.ndarray, list[Indices]]:
    """The distinct labels of all the parts, and for each section its units' places among them.

    `rows` says how many labels each section's part needs, where that is not its number of rows.
    """
    lengths = dict(zip((s.part for s in sections), rows or [s.given.rows for s in sections]))
    lacking = [part for part in lengths if labels[part] is None]
    if lacking:
        raise ValueError(f"`{option}` has no labels for part {listing(list(map(repr, lacking)))}.")
    own = {part: as_labels(labels[part], n, named(option, part)) for part, n in lengths.items()}
    distinct = next(iter(own.values()))[0]
    codes = {part: own[part][1] for part in own}
    if len(own) > 1:
        pooled = np.concatenate([each.astype(object) for each, _ in own.values()])
        distinct, places = as_labels(pooled, len(pooled), option)
        by_parts = np.split(places, np.cumsum([len(each) for each, _ in own.values()]))
        codes = {part: each[codes[part]] for part, each in zip(own, by_parts)}
    return distinct, [section.by_unit(codes[section.part], option) for section in sections]


def _by_size(part: Part, table: Table, labels: Any) -> Iterator[Section]:
    """A row of weight 0 is left out of its group."""
    distinct, group = as_labels(labels, table.rows, named("groups", part))
    counted = np.arange(table.rows) if table.weights is None else np.flatnonzero(table.weights)
    order = counted[np.argsort(group[counted], kind="stable")]
    sizes = np.bincount(group[counted], minlength=len(distinct))
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes[sizes > 0]):
        chosen = np.flatnonzero(sizes == size)
        members = order[starts[chosen, None] + np.arange(size)]
        rows = table.holding(table.columns, None).pick(members)
        rows = rows if table.on_disk else rows.take(slice(None))
        section = Section(part, rows, False, table, members, distinct[chosen])
        if table.weights is not None:
            section = section.with_weights(section.by_unit(table.weights, "weights"))
        yield section
