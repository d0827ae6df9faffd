"""The middle of the sandwich: the variance of the total score, from the scores of the draws."""

from collections.abc import Sequence

import jax
import numpy as np
import scipy

from ...common import Floats, Indices, bucket, namespace
from ...objective.core import Objective
from ...objective.terms import DataTerm
from ..covariance import Factored
from .deletions import Folds
from .draws import Draws
from .measurements import Measurement

_DOMINANT = 0.5  # the leverage at which a part of one row is fitted too closely to show its spread


class Meat:
    """Along the columns of `bread.free_root`. With strata it is Binder's (1983) estimator."""

    def __init__(
        self,
        objective: Objective,
        x: Floats,
        bread: Factored,
        draws: Draws,
        sparse: Sequence["scipy.sparse.csr_array"] = (),
    ) -> None:
        """If the bread has a `sparse` part, that is the units' scores in it, for each term."""
        self._sparse = dict(zip(draws.terms, sparse))
        self._objective = objective
        self._x = x
        self._bread = bread
        self._draws = draws
        size = bread.free_root.shape[1]
        strata = draws.strata
        clusters = 0 if draws.clusters is None else len(draws.repeats)
        self._squares = np.zeros((size, size))
        self._sums = np.zeros((clusters, size))
        self._totals = np.zeros((0 if strata is None else len(strata.sizes), size))
        # Each unit's or cluster's sparse scores, and their products with the rest.
        self._own: list[scipy.sparse.csr_array] = []
        self._overlap = np.zeros((sparse[0].shape[1] if sparse else 0, size))
        self._by_rows = 0.0  # the sum of the units' squared scores

        # The scores of repeated rows are squared one by one, and a draw's are added up first.
        is_repeated = not draws.sampling and draws.clusters is None
        self._scale = np.sqrt(draws.weights) if is_repeated else draws.weights
        if strata is not None:
            corrections = strata.unsampled * strata.sizes / (strata.sizes - 1)
            self._scale = self._scale * np.sqrt(draws.by_unit(corrections[strata.of_draw]))
        self.matrix = self._added_up()

    def _added_up(self) -> Floats:
        draws = self._draws
        bread = self._bread
        theta = self._objective.push(self._x, bread.free_root[:, :0])[0]
        measured = [Measurement(term, theta, bread.hessian_root) for term in draws.without_data]
        if draws.by_deletion:
            self._add_changes()
            return np.asarray(self._squares + sum(each.variance() for each in measured))
        numbers = draws.split(np.arange(len(draws.weights)))
        members = draws.members()
        for term, units in zip(draws.terms, numbers):
            if len(members) > 1 and self._is_one_row(term, members[term.section.part]):
                alone = Measurement(term, theta, bread.hessian_root)
                if alone.leverage > _DOMINANT:
                    measured.append(alone)
                    continue
            self._add_rows(term, units)
        if draws.latent:
            self._add(draws.latent.scores(bread.free_root), numbers[-1])
        matrix = self._objective.team.total(self._squares + self._sums.T @ self._sums)
        if draws.strata is not None:
            matrix = matrix - self._totals.T / draws.strata.sizes @ self._totals
        return np.asarray(matrix + sum(each.variance() for each in measured))

    def _add_changes(self) -> None:
        """MacKinnon and White's (1985) HC3, with each draw's change in the place of its score."""
        folds = Folds.of(self._objective, self._draws)
        for batch in folds.batches(self._x, self._bread.free_root):
            scaled = batch.steps() * np.sqrt(folds.repeats[batch.folds, None])
            self._squares += scaled.T @ scaled
        self._by_rows = float(np.trace(self._squares))

    def _is_one_row(self, term: DataTerm, units: Indices) -> bool:
        is_local = self._objective.lockstep or bool(self._sparse)
        return not is_local and len(units) == 1 and term.count == 1 and not term.section.joint

    def _add_rows(self, term: DataTerm, units: Indices) -> None:
        bread = self._bread
        clusters = self._draws.clusters
        own = self._sparse.get(term)
        if own is not None:
            own = scipy.sparse.diags_array(self._scale[units]) @ own
        stretches = term.scores(self._x, bread.free_root, fetched=False)
        for rows, scores in stretches if len(self._squares) else ():
            scaled = self._add(scores, units[rows])
            if own is not None and clusters is None:
                self._overlap += own[rows].T @ np.asarray(scaled)
        if own is None:
            return
        self._by_rows += np.square(own.data).sum()
        if clusters is not None:
            members = np.ones(len(units)), (clusters[units], np.arange(len(units)))
            own = scipy.sparse.csr_array(members, shape=(len(self._sums), len(units))) @ own
        self._own.append(own)

    def _add(self, scores: Floats, units: Indices) -> Floats:
        """They are added up where they are, and only the sums come to the host."""
        draws = self._draws
        scaled = times_each(scores, self._scale[units])
        self._by_rows += float(namespace(scaled).vdot(scaled, scaled))
        codes = units if draws.clusters is None else draws.clusters[units]
        if draws.clusters is None:
            self._squares += np.asarray(scaled.T @ scaled)
        else:
            _add_by_code(self._sums, codes, scaled)
        if draws.strata is not None:
            repeated = times_each(scaled, np.sqrt(draws.repeats[codes]))
            _add_by_code(self._totals, draws.strata.of_draw[codes], repeated)
        return scaled

    @property
    def typical(self) -> float:
        """The standard deviation of the total score in an average direction, with no clusters."""
        total = float(self._objective.team.total(self._by_rows))
        return float(np.sqrt(total / max(len(self._squares) + len(self._overlap), 1)))

    def in_sparse_part(self) -> tuple["scipy.sparse.csr_array", Floats]:
        """Each draw's sparse scores, and their products with its other scores."""
        if not len(self._sums):
            return scipy.sparse.vstack(self._own), self._overlap
        own = sum(self._own[1:], self._own[0])
        return own, own.T @ self._sums


def times_each(scores: Floats, factors: Floats) -> Floats:
    """A factor for each row. They are usually all 1, and then need not be sent to a device."""
    return scores if (factors == 1).all() else scores * factors[:, None]


def _add_by_code(sums: Floats, codes: Indices, scores: Floats) -> None:
    if isinstance(scores, np.ndarray):
        np.add.at(sums, codes, scores)
        return
    present, places = np.unique(codes, return_inverse=True)
    found = jax.ops.segment_sum(scores, places, bucket(len(present)))
    sums[present] += np.asarray(found)[: len(present)]
