"""Naive Bayes for a table of categorical and Gaussian attributes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import narwhals
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from ..common import Floats, Mask, listing
from ..data import as_weights, is_missing, unmasked, warn_of_unaligned
from .attributes import Categorical, Gaussian

_BATCH = 2**15  # rows, so that taking a matrix's columns stays within the cache


class NaiveBayes(ClassifierMixin, BaseEstimator):
    """Picks the class v with the largest P(v) Π P(aᵢ | v).

    A missing value or an unseen category drops out of the product. A row that every class finds
    impossible gets the class priors.

    Args:
        alpha: added to each category's count: 0 is the MLE, and more is the MAP under a
            Dirichlet(alpha + 1) prior. Class priors are not smoothed.
        categorical: "from_dtype" takes text, boolean and category columns as categorical. A list
            of names or positions adds numeric ones, and "all" adds every one.

    Attributes:
        classes_, class_prior_: the labels and their frequencies.
        attributes_: for each column, `categories`, `counts` and `probabilities(alpha)`, or
            `mean` and `variance`, with a row for each class.
    """

    classes_: np.ndarray

    def __init__(self, alpha: float = 1.0, categorical: Any = "from_dtype") -> None:
        self.alpha = alpha
        self.categorical = categorical

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> "NaiveBayes":
        return self._learn(X, y, None, sample_weight, first=True)

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> "NaiveBayes":
        """Add a batch. The first call names all the `classes`, unless its `y` holds them all."""
        first = not hasattr(self, "classes_")
        if (
            not first
            and classes is not None
            and not np.array_equal(np.unique(classes), self.classes_)
        ):
            raise ValueError(f"`classes` differs from the first call's, {self.classes_}.")
        return self._learn(X, y, classes, sample_weight, first)

    def predict(self, X: Any) -> np.ndarray:
        best = self._log_joint(X).argmax(axis=1)
        return self.classes_[best]

    def predict_log_proba(self, X: Any) -> Floats:
        return log_softmax(self._log_joint(X), axis=1)

    def predict_proba(self, X: Any) -> Floats:
        return np.exp(self.predict_log_proba(X))

    def _learn(
        self,
        X: Any,
        target: ArrayLike,
        classes: ArrayLike | None,
        weights: ArrayLike | None,
        first: bool,
    ) -> "NaiveBayes":
        if not 0 <= self.alpha < math.inf:
            raise ValueError(f"`alpha` must be finite and not negative, but is {self.alpha!r}.")
        columns, textual = self._columns(X, reset=first)
        if target is None:
            raise ValueError("NaiveBayes requires y to be passed, but the target y is None.")
        warn_of_unaligned(X, y=target, sample_weight=weights)
        y = column_or_1d(unmasked(target), warn=True)
        check_consistent_length(columns[0], y)
        if (missing := is_missing(y)).any():
            raise ValueError(f"`y` has no class (NaN or None) in row {missing.argmax()}.")
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
        if weights is not None:
            weights = as_weights(np.asarray(unmasked(weights)), y.shape)
            columns, y, weights = (
                [c[weights > 0] for c in columns],
                y[weights > 0],
                weights[weights > 0],
            )
        present, label = np.unique(y, return_inverse=True)
        known = (present if classes is None else np.unique(classes)) if first else self.classes_
        if not np.isin(present, known).all():
            raise ValueError(
                f"`y` holds {listing(np.setdiff1d(present, known))}, which `classes` did not name."
            )
        label = np.searchsorted(known, present)[label]
        if first:
            self.classes_, self.class_count_ = known, np.zeros(len(known))
            chosen = self._categorical(textual, getattr(X, "columns", ()))
            kinds = (Categorical if each else Gaussian for each in chosen)
            self.attributes_: list[Any] = [kind(len(known)) for kind in kinds]
        for rows, attribute, column in self._batches(columns):
            attribute.update(column, label[rows], None if weights is None else weights[rows])
        self.class_count_ = self.class_count_ + np.bincount(label, weights, len(known))
        self.class_prior_ = self.class_count_ / self.class_count_.sum()
        return self

    def _log_joint(self, X: Any) -> Floats:
        check_is_fitted(self)
        columns, _ = self._columns(X, reset=False)
        with np.errstate(divide="ignore"):
            prior = np.log(self.class_prior_)
        joint = np.tile(prior, (len(columns[0]), 1))
        for rows, attribute, column in self._batches(columns):
            joint[rows] += attribute.log_density(column, self.alpha)
        joint[np.isneginf(joint).all(axis=1)] = prior
        return joint

    def _batches(self, columns: list[np.ndarray]) -> Iterator[tuple[slice, Any, np.ndarray]]:
        # Every column is checked first, so that an error leaves the counts as they were.
        columns = [
            self._numbers(k, c) if isinstance(a, Gaussian) else c
            for k, (a, c) in enumerate(zip(self.attributes_, columns))
        ]
        for start in range(0, len(columns[0]), _BATCH):
            rows = slice(start, start + _BATCH)
            for attribute, column in zip(self.attributes_, columns):
                yield rows, attribute, column[rows]

    def _numbers(self, position: int, column: np.ndarray) -> Floats:
        name = getattr(self, "feature_names_in_", range(self.n_features_in_))[position]
        try:
            numbers = np.asarray(
                np.where(is_missing(column), np.nan, column) if column.dtype == object else column,
                float,
            )
        except ValueError as error:
            raise ValueError(
                f"Column {name!r} was numeric in training, but now holds text."
            ) from error
        if np.isinf(numbers).any():
            raise ValueError(f"Column {name!r} is infinite in row {np.isinf(numbers).argmax()}.")
        return numbers

    def _columns(self, X: Any, reset: bool) -> tuple[list[np.ndarray], list[bool]]:
        """The columns, and whether each is categorical by its type."""
        if narwhals.dependencies.is_into_dataframe(X):
            series = list(narwhals.from_native(X, eager_only=True).iter_columns())
            if not series or not len(series[0]):
                raise ValueError("`X` has no rows or no columns.")
            columns = [each.to_numpy() for each in series]
            declared = [
                each.dtype
                in (narwhals.Categorical, narwhals.Enum, narwhals.String, narwhals.Boolean)
                for each in series
            ]
            if dated := [each.name for each in series if each.dtype.is_temporal()]:
                raise TypeError(f"Column {dated[0]!r} holds dates. Make it numbers or categories.")
        else:
            X = np.array(X, object) if isinstance(X, list | tuple) else unmasked(X)
            X = check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
            columns, declared = list(X.T), [False] * X.shape[1]
        validate_data(self, X, skip_check_array=True, reset=reset)
        return columns, [known or (reset and _is_text(c)) for known, c in zip(declared, columns)]

    def _categorical(self, textual: list[bool], names: Iterable[Any]) -> Mask:
        mask = np.array(textual)
        if isinstance(self.categorical, str):
            if self.categorical not in ("from_dtype", "all"):
                raise ValueError("`categorical` must be 'from_dtype', 'all' or a list of columns.")
            return mask | (self.categorical == "all")
        listed = list(self.categorical)
        if len(listed) == len(mask) and all(isinstance(v, bool | np.bool_) for v in listed):
            return mask | listed
        positions: dict[Any, int] = {k: k for k in range(-len(mask), len(mask))}
        named = {name: k for k, name in enumerate(getattr(self, "feature_names_in_", names))}
        # Among columns that are named by numbers, a number is a name.
        positions = named if all(column in named for column in listed) else positions | named
        if unknown := [column for column in listed if column not in positions]:
            raise ValueError(f"`categorical` names {listing(unknown)}, which `X` does not have.")
        mask[[positions[column] for column in listed]] = True
        return mask


def _is_text(column: np.ndarray) -> bool:
    if column.dtype != object:
        return column.dtype.kind in "bSU"
    return any(isinstance(value, str | bytes | bool | np.bool_) for value in column)
