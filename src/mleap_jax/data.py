"""Data as users hold it, as a table of arrays with rows on the leading axis."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike

from .common import Array, Floats, Indices, Mask, PyTree, Shape, is_traced, listing
from .memory import aligned_empty
from .sparse import Compressed, as_csr, is_sparse, without_gaps
from .trees import KeyOrders, in_order, is_key, key_orders

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Scattered rows on disk are read in stretches of at most so many numbers, and this share of the
# file. Rows less than the same share of a stretch apart are read together.
_STRETCH_NUMBERS, _STRETCH_PARTS = 2**20, 8


class Stored(Protocol):
    """An array on disk, such as HDF5's or Zarr's. All that is asked of it is slicing."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: Any, /) -> Any: ...


Column: TypeAlias = Array | Stored
Selection: TypeAlias = slice | Indices  # of rows


@dataclass(frozen=True, eq=False)
class _Picked:
    """Some rows of a column. Like those on disk, they are read only when they are asked for."""

    column: Column
    index: Indices  # with two axes for groups of rows

    @property
    def shape(self) -> Shape:
        return *self.index.shape, *self.column.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        return _take(self, rows)


@dataclass(frozen=True, eq=False)
class Table:
    """The arguments of `nll` after the parameters, flattened. Nothing is copied or loaded."""

    columns: tuple[Column, ...]
    structure: jax.tree_util.PyTreeDef
    labels: tuple[str, ...]
    text: tuple[Hashable, ...] = ()  # columns left out, an error only if `nll` asks for one
    weights: Floats | None = None
    headings: tuple[tuple[str, ...], ...] = ()  # of each column that is a frame, if any is
    # Parallel to the columns, if any is sparse. Such a column holds only its rows' numbers.
    matrices: tuple["csr_array | None", ...] = ()
    orders: KeyOrders = ()

    def unflatten(self, columns: Iterable[Any]) -> tuple[PyTree, ...]:
        return in_order(self.structure.unflatten(columns), self.orders)

    @property
    def sparse(self) -> dict[int, "csr_array"]:
        return {k: matrix for k, matrix in enumerate(self.matrices) if matrix is not None}

    @property
    def compressed(self) -> dict[str, Compressed]:
        """The sparse matrices as kernels take them, by label."""
        return {self.labels[k]: Compressed.of(matrix) for k, matrix in self.sparse.items()}

    @property
    def nonzeros(self) -> int:
        """In a typical row."""
        return sum(-(-each.nnz // max(each.shape[0], 1)) for each in self.sparse.values())

    @property
    def shapes(self) -> list[Shape]:
        """Of the columns, as the user sees them."""
        widths = {k: matrix.shape[1:] for k, matrix in self.sparse.items()}
        return [column.shape + widths.get(k, ()) for k, column in enumerate(self.columns)]

    @cached_property
    def rows(self) -> int:
        return next((column.shape[0] for column in self.columns if column.shape), 1)

    @cached_property
    def width(self) -> int:
        return max(1, sum(prod(column.shape[1:]) for column in self.columns))

    @property
    def total_weight(self) -> float:
        """A negative weight adds to it too, since it is what rounding and tolerances go by."""
        return float(self.rows if self.weights is None else np.abs(self.weights).sum())

    @property
    def on_disk(self) -> bool:
        return any(isinstance(c, np.memmap) or not _in_memory(c) for c in self.columns)

    @cached_property
    def on_device(self) -> bool:
        return any(isinstance(column, jax.Array) for column in self.columns)

    @cached_property
    def real_row(self) -> tuple[Array, ...]:
        """A row that counts, to stand in for those that do not: 0 × NaN would be NaN."""
        cost = np.zeros(()) if self.weights is None else np.where(self.weights != 0, 0, np.inf)
        for k, matrix in self.sparse.items():  # the shortest, since it may be read many times
            cost = cost + np.diff(matrix.indptr)[self.columns[k][:]].reshape(self.rows, -1).sum(1)
        row = int(np.argmin(cost))
        return tuple(np.asarray(column[row : row + 1]) for column in self.columns)

    def check_rows(self, joint: bool, name: str = "data", least: int = 1) -> None:
        if not self.columns:
            raise ValueError(f"`{name}` holds no numeric arrays.")
        if self.rows < least:
            raise ValueError(f"`{name}` has no rows.")
        if joint:
            return
        for label, column in zip(self.labels, self.columns):
            if not column.shape:
                raise ValueError(
                    f"{label} is a single number, but each part of `data` needs one entry per row. "
                    "Let `nll` close over a constant; pass one column of values as a list or array."
                )
            if column.shape[0] != self.rows:
                raise ValueError(
                    f"The parts of `data` have unequal lengths: {self.labels[0]} has {self.rows} "
                    f"rows and {label} has {column.shape[0]}. Rows lie on the first axis."
                )

    def holding(self, columns: tuple[Column, ...], weights: Floats | None) -> "Table":
        return replace(self, columns=columns, weights=weights)

    def weighted(self, weights: ArrayLike | None, joint: bool, name: str = "weights") -> "Table":
        """With a user's weights, once they have been checked."""
        if weights is None:
            return self
        if joint:
            raise ValueError(
                "`weights` repeat independent rows, which a joint model does not have. "
                "Pass them as data and apply them inside `nll`."
            )
        return replace(self, weights=as_weights(weights, (self.rows,), name, signed=True))

    def checked(self) -> "Table":
        """With no NaN among the non-zeros, where `nll` could not see it."""
        matrices = (
            None if matrix is None else without_gaps(matrix, label, self.weights)
            for matrix, label in zip(self.matrices, self.labels)
        )
        return replace(self, matrices=tuple(matrices)) if self.matrices else self

    def take(self, index: Selection) -> "Table":
        """The rows at a slice or at an array of positions, in memory."""
        columns = tuple(_take(column, index) for column in self.columns)
        weights = None if self.weights is None else self.weights[index]
        return self.holding(columns, weights)

    def pick(self, index: Indices) -> "Table":
        """The rows at these positions, left where they are."""
        columns = tuple(_Picked(column, index) for column in self.columns)
        return self.holding(columns, None if self.weights is None else self.weights[index])

    def read(
        self, index: Selection, size: int, dtype: np.dtype
    ) -> tuple[tuple[Array, ...], Floats]:
        """Those rows and their weights, padded to `size` rows at weight 0."""
        weights = self.read_weights(index, size)
        (uncounted,) = (weights == 0).nonzero()

        def read_column(number: int) -> Array:
            column = self.columns[number]
            wanted = working_dtype(column.dtype.kind, dtype)
            if not len(uncounted) and (column.dtype == wanted or isinstance(column, jax.Array)):
                return convert(_take(column, index), dtype)
            target = aligned_empty((size, *column.shape[1:]), wanted)
            self.read_into(target, number, index, uncounted)
            return target

        return tuple(map(read_column, range(len(self.columns)))), weights

    def read_weights(self, index: Selection, size: int) -> Floats:
        weights = np.zeros(size)
        count = len(range(self.rows)[index] if isinstance(index, slice) else index)
        weights[:count] = 1.0 if self.weights is None else self.weights[index]
        return weights

    def read_into(
        self, target: np.ndarray, number: int, index: Selection, uncounted: Indices
    ) -> None:
        """One column of what `read` returns, converted and padded in a single copy."""
        part = _take(self.columns[number], index, target)
        check_range(part, target.dtype)
        target[: len(part)] = part  # NumPy copies nothing if it is there already
        if len(uncounted):
            target[uncounted] = self.real_row[number]


def as_table(data: PyTree, *, joint: bool = False, name: str = "data", least: int = 1) -> Table:
    """`name` is for messages, and there must be at `least` so many rows."""
    if isinstance(data, list) and any(np.ndim(v) and hasattr(v, "shape") for v in data):
        raise TypeError(
            f"`{name}` is a list of arrays, which could be rows or arguments. Pass a tuple, such "
            "as (X, y), for several arguments, or one stacked array."
        )
    headings: dict[int, tuple[str, ...]] = {}
    text: list[Any] = []
    labels: dict[int, str] = {}
    matrices: dict[int, csr_array] = {}

    def column(value: Any, label: str) -> Column | None:
        if not is_sparse(value) or value.ndim == 1:
            return _numeric(value, label)
        numbers = np.arange(value.shape[0])
        matrices[id(numbers)] = as_csr(value, label)
        return numbers

    def gather(value: Any, label: str) -> PyTree:
        if _is_mapping(value):
            found = {
                key: (gather if _is_mapping(v) else column)(v, f"{label}[{key!r}]")
                for key, v in value.items()
            }
            text.extend(key for key, array in found.items() if array is None)
            labels.update({id(array): f"{label}[{key!r}]" for key, array in found.items()})
            headings.update({id(found[key]): headings_of(v) for key, v in value.items()})
            return {key: array for key, array in found.items() if array is not None}
        array = column(value, label)
        if array is None:
            raise TypeError(
                f"{label} is not numeric{_first_text(value)}. Encode text as integer codes or "
                "dummy columns, and dates as numbers."
            )
        labels[id(array)] = label
        headings[id(array)] = headings_of(value)
        return array

    if isinstance(data, tuple):
        arguments = tuple(gather(value, f"{name}[{k}]") for k, value in enumerate(data))
    else:
        arguments = (gather(frame_columns(data) or data, name),)
    columns, structure = jax.tree.flatten(arguments)
    names = tuple(labels[id(c)] for c in columns)
    table = Table(tuple(columns), structure, names, tuple(text), orders=key_orders(arguments))
    table.check_rows(joint, name, least)
    if matrices:
        table = replace(table, matrices=tuple(matrices.get(id(c)) for c in columns))
    if any(headings.values()):
        return replace(table, headings=tuple(headings[id(c)] for c in columns))
    return table


def headings_of(value: Any) -> tuple[str, ...]:
    """The names of a frame's columns; none for anything else."""
    return own_labels(getattr(value, "column_names", None) or getattr(value, "columns", ()))


def differences(expected: tuple[str, ...], given: tuple[str, ...]) -> str:
    """Words for how one frame's headings are not another's."""
    missing, extra = (
        [repr(c) for c in a if c not in b] for a, b in [(expected, given), (given, expected)]
    )
    faults = [f"{listing(missing)} is missing"] * bool(missing)
    faults += [f"{listing(extra)} is new"] * bool(extra)
    return " and ".join(faults) or "they are in another order"


def own_labels(index: Any) -> tuple[str, ...]:
    """As text; or none, if they only count from 0 as pandas' do by default."""
    labels = tuple(map(str, index))
    return () if all(label == str(k) for k, label in enumerate(labels)) else labels


def unmasked(value: Any) -> Any:
    """A masked array with NaN, or None among text, for what is masked; anything else as it is."""
    if not isinstance(value, np.ma.MaskedArray):
        return value
    if not np.ma.is_masked(value):
        return value.data
    if value.dtype.kind in "iuf":
        return np.ma.filled(value.astype(float), np.nan)
    return np.where(value.mask, np.array(None), value.data.astype(object))


def as_weights(
    weights: ArrayLike, shape: Shape, name: str = "weights", signed: bool = False
) -> Floats:
    """They may be negative only if `signed`."""
    array = _numeric(weights, f"`{name}`")
    if array is None:
        raise TypeError(f"`{name}` must be numbers.")
    if array.shape != shape:
        raise ValueError(f"`{name}` must have one value per row, {shape}, not {array.shape}.")
    if is_traced(array):
        return array  # type: ignore[return-value]  # for `Model.loss` and `argmin`
    array = np.asarray(array, float)
    bad = np.argwhere(~(np.isfinite(array) & (signed | (array >= 0))))
    if len(bad):
        raise ValueError(
            f"`{name}` must be finite{'' if signed else ' and not negative'}, but row "
            f"{listing(bad[0])} has {array[tuple(bad[0])]}. Use 0 to leave a row out."
        )
    if not array.any():
        raise ValueError(f"`{name}` are all zero, so there are no rows to fit.")
    return array


def as_floats(value: ArrayLike, label: str) -> Floats:
    """Numbers in memory, with NaN for what is missing."""
    array = _numeric(value, label)
    if array is None:
        raise ValueError(f"{label} is not numeric{_first_text(value)}.")
    return np.asarray(array, float)


def as_labels(labels: Any, rows: int, option: str) -> tuple[np.ndarray, Indices]:
    """The sorted distinct labels, and each row's position among them."""
    array = np.asarray(unmasked(labels), dtype=object if isinstance(labels, list | tuple) else None)
    if array.ndim == 2 and isinstance(labels[0], tuple):
        array = np.fromiter(labels, object)
    if array.shape != (rows,):
        raise ValueError(f"`{option}` needs one label for each of {rows} rows, not {array.shape}.")
    missing = np.flatnonzero(is_missing(array))
    if len(missing):
        raise ValueError(f"`{option}` has no label for row {missing[0]}.")
    if array.dtype != object:
        return np.unique(array, return_inverse=True)
    distinct = sorted(set(array), key=label_order)
    position = {label: k for k, label in enumerate(distinct)}
    return np.fromiter(distinct, object), np.array([position[label] for label in array])


def label_order(label: Any) -> tuple[str, Any]:
    """A sort key for labels of mixed types: numbers first, then each type by itself."""
    return "" if _is_number(label) else type(label).__name__, label


def is_missing(array: np.ndarray) -> Mask:
    if array.dtype != object:
        return array != array
    # pandas' NA compares as NA, neither true nor false.
    return np.array(
        [v is None or ((v == v) is not True and (v == v) is not np.True_) for v in array], bool
    )


def frame_columns(data: Any) -> dict[Any, Any] | None:
    """The columns of a data frame or record array by name; None for anything else."""
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names or ()} or None
    if not hasattr(data, "columns"):
        return None
    import narwhals  # slow to import, and only frames need it

    frame = narwhals.from_native(data, eager_only=True)
    return {series.name: series.to_numpy() for series in frame.iter_columns()}


def working_dtype(kind: str, dtype: np.dtype) -> np.dtype:
    """Integers are widened: JAX takes the logarithm of an int32 in float32, and uint8 wraps."""
    if kind in "iu":
        return np.dtype(f"i{dtype.itemsize}")
    return np.dtype(bool) if kind == "b" else dtype


def convert(column: Column, dtype: np.dtype) -> Array:
    target = working_dtype(column.dtype.kind, dtype)
    check_range(column, target)
    if isinstance(column, jax.Array):
        return column.astype(target)
    # A fresh view, because JAX pins an array that it has seen to that trace's precision.
    return np.asarray(column, target).view()


def check_range(column: Any, target: np.dtype) -> None:
    if target.kind == "i" and not np.can_cast(column.dtype, target) and column.size:
        span = np.iinfo(target)
        if int(column.max()) > span.max or int(column.min()) < span.min:
            raise ValueError(f"The data hold integers too large for {target}. Pass them as floats.")


def _in_memory(column: Any) -> bool:
    return isinstance(column, np.ndarray | jax.Array)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_sparse(value)  # as one in DOK format is


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def _take(column: Column, index: Selection, spare: np.ndarray | None = None) -> Array:
    """Those rows. If they must be gathered, it is into the start of `spare` where that suits."""
    if isinstance(column, _Picked):
        index = column.index[index]
        rows = _take(column.column, index.ravel(), spare if index.ndim == 1 else None)
        return rows.reshape(index.shape + rows.shape[1:])
    if isinstance(column, jax.Array):  # it stays on its device
        return column[index]
    if (
        isinstance(column, np.ndarray)
        and column.flags.c_contiguous
        and not isinstance(index, slice)
    ):
        if spare is None or spare.dtype != column.dtype:
            spare = aligned_empty((len(index), *column.shape[1:]), column.dtype)
        # Several times as fast as indexing; in its default mode it would copy twice.
        return np.asarray(column).take(index, axis=0, out=spare[: len(index)], mode="wrap")
    if isinstance(index, slice) or _in_memory(column):
        return np.asarray(column[index])
    # All that is asked of an array on disk is slicing, so read the stretches that are wanted.
    order = np.argsort(index, kind="stable")
    wanted = index[order]
    stretch = max(
        1,
        min(_STRETCH_NUMBERS // max(1, prod(column.shape[1:])), column.shape[0] // _STRETCH_PARTS),
    )
    breaks = np.flatnonzero(
        (np.diff(wanted // stretch) > 0) | (np.diff(wanted) > stretch // _STRETCH_PARTS)
    )
    rows = np.empty((len(index), *column.shape[1:]), column.dtype)
    for places, run in zip(np.split(order, breaks + 1), np.split(wanted, breaks + 1)):
        if len(run):
            rows[places] = np.asarray(column[int(run[0]) : int(run[-1]) + 1])[run - run[0]]
    return rows


def _numeric(value: Any, label: str) -> Column | None:
    """`value` as an array of numbers, or None if it holds anything else."""
    value = unmasked(value)
    if isinstance(value, jax.Array):
        if is_key(value):
            raise TypeError(
                f"{label} holds random keys. Draw the numbers beforehand and pass those, or pass "
                "an integer for each row and call `jax.random.key` on it in `nll`. For fresh keys "
                "at each step of SGD, use `ml.Model(nll, keyed=True)`."
            )
        if value.dtype.kind == "c":
            return None
        return value if is_traced(value) else _workable(value, label)
    if not isinstance(value, np.ndarray):
        if is_sparse(value) and value.ndim == 1:  # one number for each row
            value = value.toarray()
        elif hasattr(type(value), "todense"):  # SciPy's and JAX's alike
            raise TypeError(
                f"{label} is sparse. Only a matrix in a model's `data` can be, and it must be "
                "SciPy's, such as a `scipy.sparse.csr_array`."
            )
        elif hasattr(value, "to_numpy"):
            value = np.asarray(value)
        elif isinstance(value, np.generic) or not isinstance(getattr(value, "dtype", 0), np.dtype):
            try:
                value = np.asarray(value)
            except ValueError as error:
                raise ValueError(f"{label} has rows of unequal lengths.") from error
    if value.dtype == object:
        flat = value.ravel()
        if any(isinstance(v, str | bytes) for v in flat):
            return None
        if value.ndim == 1 and any(isinstance(v, list | tuple | np.ndarray) for v in flat):
            return _numeric(flat.tolist(), label)
        try:
            return np.where(is_missing(flat), np.nan, flat).astype(float).reshape(value.shape)
        except (TypeError, ValueError):
            return None
    return value if value.dtype.kind in "biuf" else None


def _workable(array: jax.Array, label: str) -> Array:
    """The same memory, in the form that is easiest to slice."""
    if not array.is_fully_addressable:
        raise ValueError(
            f"{label} is spread over several processes. Pass each process its own rows, such as "
            "the `addressable_shards`, with `devices=jax.devices()`."
        )
    if [device.platform for device in array.devices()] == ["cpu"]:
        return np.asarray(array)  # which needs no compiling
    sharding = array.sharding
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        # Under `make_mesh`'s explicit axes, every index must say how its result is sharded.
        mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        return jax.device_put(array, NamedSharding(mesh, sharding.spec))
    return array


def _first_text(value: Any) -> str:
    for name, column in (frame_columns(value) or {None: value}).items():
        cells = np.atleast_1d(np.asarray(column, object))
        for index in np.ndindex(cells.shape):
            if not _is_number(cells[index]):
                where = "" if name is None else f"column {name!r}, "
                return f": {where}row {index[0]} holds {cells[index]!r}"
    return ""
