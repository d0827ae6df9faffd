"""Naive Bayes for a table of categorical and Gaussian attributes, and counts such as of words."""

import math
from collections.abc import Iterator
from typing import Any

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

from ..alignment import refuse_unaligned
from ..common import Floats, Mask, listing
from ..data import as_weights, is_missing, unmasked
from .attributes import Categorical, Gaussian, Multinomial
from .columns import Columns

_BATCH = 2**15  # rows, so that taking a matrix's columns stays within the cache


class NaiveBayes(ClassifierMixin, BaseEstimator):
    """Picks the class v with the largest P(v) Π P(aᵢ | v).

    A missing value or an unseen category drops out of the product. A row that every class finds
    impossible gets the class priors.

    Args:
        alpha: added to each category's or word's count: 0 is the MLE, and more is the MAP under a
            Dirichlet(alpha + 1) prior. Class priors are not smoothed.
        categorical: "from_dtype" takes text, boolean and category columns as categorical. A list
            of names or positions adds numeric ones, and "all" adds every one.
        counts: the columns that together form one multinomial attribute, as a list of names or
            positions. "all" is every one that `categorical` does not list. None is "all" for a
            sparse matrix, and otherwise no column.

    Attributes:
        classes_, class_prior_: the labels and their frequencies.
        attributes_: for each column, `categories`, `counts` and `probabilities(alpha)`, or
            `mean` and `variance`, with a row for each class. The columns of counts share one,
            which has their `columns`, `counts` and `probabilities(alpha)`.
    """

    classes_: np.ndarray
    # For pickles that have neither.
    counts: Any = None
    _words: Multinomial | None = None

    def __init__(
        self, alpha: float = 1.0, categorical: Any = "from_dtype", counts: Any = None
    ) -> None:
        self.alpha = alpha
        self.categorical = categorical
        self.counts = counts

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        has_counts = self.counts is not None
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = not has_counts
        tags.input_tags.positive_only = tags.classifier_tags.poor_score = has_counts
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
        columns = self._columns(X, reset=first)
        if target is None:
            raise ValueError("NaiveBayes requires y to be passed, but the target y is None.")
        refuse_unaligned(X, "`X`", y=target, sample_weight=weights)
        y = column_or_1d(unmasked(target), warn=True)
        check_consistent_length(range(columns.rows), y)
        missing = is_missing(y)
        if missing.any():
            raise ValueError(f"`y` has no class (NaN or None) in row {missing.argmax()}.")
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
        counted = None
        if weights is not None:
            weights = as_weights(np.asarray(unmasked(weights)), y.shape)
            counted = weights > 0
            y = y[counted]
            weights = weights[counted]
        present, label = np.unique(y, return_inverse=True)
        known = (present if classes is None else np.unique(classes)) if first else self.classes_
        if not np.isin(present, known).all():
            raise ValueError(
                f"`y` holds {listing(np.setdiff1d(present, known))}, which `classes` did not name."
            )
        label = np.searchsorted(known, present)[label]
        if first:
            self.classes_ = known
            self.class_count_ = np.zeros(len(known))
            self._choose_attributes(columns)
        for rows, attribute, values in self._batches(columns, counted):
            attribute.update(values, label[rows], None if weights is None else weights[rows])
        self.class_count_ = self.class_count_ + np.bincount(label, weights, len(known))
        self.class_prior_ = self.class_count_ / self.class_count_.sum()
        return self

    def _log_joint(self, X: Any) -> Floats:
        check_is_fitted(self)
        columns = self._columns(X, reset=False)
        with np.errstate(divide="ignore"):
            prior = np.log(self.class_prior_)
        joint = np.tile(prior, (columns.rows, 1))
        for rows, attribute, values in self._batches(columns, None):
            joint[rows] += attribute.log_density(values, self.alpha)
        if np.isneginf(joint).any():
            joint[np.isneginf(joint).all(axis=1)] = prior
        return joint

    def _batches(self, columns: Columns, counted: Mask | None) -> Iterator[tuple[slice, Any, Any]]:
        # Every column is checked first, so that an error leaves the counts as they were.
        words = self._words
        alone = np.ones(columns.width, bool)
        single = []
        if words is not None:
            counts = columns.counts(words.columns, counted)
            alone[words.columns] = False
        for k in np.flatnonzero(alone).tolist():
            attribute = self.attributes_[k]
            if isinstance(attribute, Gaussian):
                single.append((attribute, columns.numbers(k, counted)))
            else:
                single.append((attribute, columns[k] if counted is None else columns[k][counted]))
        if words is not None:
            yield slice(None), words, counts
        for start in range(0, len(single[0][1]) if single else 0, _BATCH):
            rows = slice(start, start + _BATCH)
            for attribute, column in single:
                yield rows, attribute, column[rows]

    def _columns(self, X: Any, reset: bool) -> Columns:
        columns = Columns(X, self)
        validate_data(self, columns.given, skip_check_array=True, reset=reset)
        return columns

    def _choose_attributes(self, columns: Columns) -> None:
        categorical = self.categorical
        counts = self.counts
        if isinstance(categorical, str) and categorical not in ("from_dtype", "all"):
            raise ValueError("`categorical` must be 'from_dtype', 'all' or a list of columns.")
        if counts is not None and not (
            counts == "all" if isinstance(counts, str) else np.iterable(counts)
        ):
            raise ValueError("`counts` must be None, 'all' or a list of columns.")
        if isinstance(categorical, str):
            listed = np.full(columns.width, categorical == "all")
        else:
            listed = columns.chosen(categorical, "categorical")
        if counts is None or isinstance(counts, str):
            together = ~listed & (counts is not None or columns.is_sparse)
        else:
            together = columns.chosen(counts, "counts")
            if (
                not isinstance(categorical, str)
                and (both := np.flatnonzero(together & listed)).size
            ):
                raise ValueError(f"Both `counts` and `categorical` name column {listing(both)}.")
        classes = len(self.classes_)
        self._words = Multinomial(classes, np.flatnonzero(together)) if together.any() else None
        self.attributes_: list[Any] = [self._words] * columns.width
        for k in np.flatnonzero(~together).tolist():
            kind = Categorical if listed[k] or columns.is_text(k) else Gaussian
            self.attributes_[k] = kind(classes)
