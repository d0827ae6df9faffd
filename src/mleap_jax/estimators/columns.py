"""A frame, an array or a sparse matrix, read by column."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import narwhals
import numpy as np
import scipy
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array

from ..common import Floats, Indices, Mask, listing
from ..data import is_missing, unmasked
from ..matrices import Matrix
from ..sparse import as_csr, is_sparse, places, with_values

_CATEGORICAL = narwhals.Categorical, narwhals.Enum, narwhals.String, narwhals.Boolean


class Columns:
    """Nothing is copied until it is asked for."""

    def __init__(self, X: Any, estimator: BaseEstimator) -> None:
        self.is_sparse = is_sparse(X)
        self._series = list[Any]()
        self.names: Sequence[Any] = ()
        if narwhals.dependencies.is_into_dataframe(X):
            self._series = series = list(narwhals.from_native(X, eager_only=True).iter_columns())
            if not series or not len(series[0]):
                raise ValueError("`X` has no rows or no columns.")
            dated = [each.name for each in series if each.dtype.is_temporal()]
            if dated:
                raise TypeError(f"Column {dated[0]!r} holds dates. Make it numbers or categories.")
            self.given = X
            self.names = [each.name for each in series]
            self.rows = len(series[0])
            self.width = len(series)
        else:
            X = np.array(X, object) if isinstance(X, list | tuple) else unmasked(X)
            X = scipy.sparse.csr_array(X) if self.is_sparse else X
            self.given = check_array(
                X, accept_sparse="csr", dtype=None, ensure_all_finite=False, estimator=estimator
            )
            self.rows, self.width = self.given.shape

    def __getitem__(self, position: int) -> np.ndarray:
        if self._series:
            return self._series[position].to_numpy()
        if self.is_sparse:
            return self._by_column[:, [position]].toarray().ravel()
        return self.given[:, position]

    @cached_property
    def _by_column(self) -> Any:
        return self.given.tocsc()

    def is_text(self, position: int) -> bool:
        """Whether it is categorical by its type."""
        if self._series and self._series[position].dtype in _CATEGORICAL:
            return True
        column = self[position]
        if column.dtype != object:
            return column.dtype.kind in "bSU"
        return any(isinstance(value, str | bytes | bool | np.bool_) for value in column)

    def chosen(self, listed: Iterable[Any], option: str) -> Mask:
        """From names, positions or a mask."""
        listed = list(listed)
        mask = np.zeros(self.width, bool)
        if len(listed) == self.width and all(isinstance(v, bool | np.bool_) for v in listed):
            return np.array(listed)
        positions: dict[Any, int] = {k: k for k in range(-self.width, self.width)}
        named = {name: k for k, name in enumerate(self.names)}
        # Among columns that are named by numbers, a number is a name.
        positions = named if all(column in named for column in listed) else positions | named
        unknown = [column for column in listed if column not in positions]
        if unknown:
            raise ValueError(f"`{option}` names {listing(unknown)}, which `X` does not have.")
        mask[[positions[column] for column in listed]] = True
        return mask

    def numbers(self, position: int, counted: Mask | None) -> Floats:
        """With NaN for what is missing. A row that is not `counted` may hold anything."""
        column = self[position] if counted is None else self[position][counted]
        try:
            numbers = _as_floats(column)
        except ValueError as error:
            name = self._name(position)
            raise ValueError(
                f"Column {name} was numeric in training, but now holds text."
            ) from error
        infinite = np.isinf(numbers)
        if infinite.any():
            row = np.arange(self.rows)[slice(None) if counted is None else counted][infinite][0]
            raise ValueError(f"Column {self._name(position)} is infinite in row {row}.")
        return numbers

    def counts(self, positions: Indices, counted: Mask | None) -> Matrix:
        """Those columns, in the rows that are `counted`. They stay sparse if they are."""
        if self._series:
            matrix = np.column_stack([self._as_counts(k, self[k]) for k in positions])
        else:
            matrix = self.given if len(positions) == self.width else self.given[:, positions]
        if self.is_sparse:
            matrix = with_values(matrix, np.asarray(matrix.data, float))
        elif matrix.dtype.kind not in "biuf":
            matrix = np.column_stack(list(map(self._as_counts, positions, matrix.T)))
        if counted is not None and not counted.all():
            matrix = matrix[counted]
        values = np.asarray(matrix.data if self.is_sparse else matrix)
        if not (values.min(initial=0) >= 0 and values.max(initial=0) < np.inf):
            rows = np.arange(self.rows) if counted is None else np.flatnonzero(counted)
            matrix = as_csr(scipy.sparse.csr_array(matrix), "`X`")  # repeated entries add up
            self._check_counts(matrix, rows, positions)
        return matrix

    def _as_counts(self, position: int, column: np.ndarray) -> Floats:
        try:
            return _as_floats(column)
        except ValueError as error:
            raise ValueError(
                f"Column {self._name(position)} holds text, not counts. Leave it out of `counts`, "
                "or count its words with scikit-learn's CountVectorizer."
            ) from error

    def _check_counts(self, matrix: Matrix, rows: Indices, positions: Indices) -> None:
        bad = np.flatnonzero(~((matrix.data >= 0) & (matrix.data < np.inf)))[:1]
        for value, row, column in zip(matrix.data[bad], *places(matrix, bad)):
            fault = "Negative values" if -np.inf < value < 0 else "NaN or infinite values"
            raise ValueError(
                f"{fault} in data that are counts: `X` is {value:g} in row {rows[row]}, column "
                f"{self._name(positions[column])}. Columns that are not counts need `counts=` to "
                "leave them out."
            )

    def _name(self, position: int) -> str:
        return repr(self.names[position] if self.names else int(position))


def _as_floats(column: np.ndarray) -> Floats:
    filled = np.where(is_missing(column), np.nan, column) if column.dtype == object else column
    return np.asarray(filled, float)
