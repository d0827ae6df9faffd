"""From the coordinates that a verdict saw to the user's entries."""

from dataclasses import replace

import numpy as np
import scipy

from ..common import Floats, Mask
from ..curvature.interface import Interior
from ..curvature.undetermined import Undetermined
from ..matrices import Matrix, in_units, row_norms
from ..objective.core import Objective
from ..objective.faces import Face
from ..objective.generic import generic
from ..verdict.status import BlockRoots, Verdict
from .blocks import BlockRoot, by_blocks
from .outcome import Outcome
from .precision import Precision

_STILL = 1e-7  # of what an entry would move by with no atom to hold it


class UserScale:
    """Which entries are held or flagged, and how directions move them."""

    def __init__(self, objective: Objective, outcome: Outcome) -> None:
        self._objective = objective
        self._x = outcome.run.x
        self._active = outcome.active
        verdict = outcome.verdict
        layout = objective.program.layout
        self.held, self.on_kinks, self.still, binding = np.zeros((4, len(layout.fixed)), bool)
        if verdict.held is not None:
            self.held[verdict.held] = True
        if verdict.surface is not None:
            self.still = self._still_entries(verdict.surface.still)
            self.on_kinks = layout.entries_of(verdict.surface.on_kinks)
            binding = layout.entries_of(verdict.surface.binding)
            self.held |= binding & self.still
        blamed = verdict.findings.get(verdict.cause)
        self.flagged = self.held | binding
        if blamed is not None and not verdict.status.proper:
            self.flagged = self.moved(blamed)

    def _still_entries(self, still: Mask) -> Mask:
        """Where a constraint ties entries together, one may be constant though no coordinate is."""
        layout = self._objective.program.layout
        face = self._active
        entries = ~layout.entries_of(~still) & layout.entries_of(still)
        if isinstance(face, Face) and not all(
            leaf.constraint.elementwise for leaf in layout.leaves
        ):
            jacobian = self._jacobian(np.ones(len(still), bool))
            moves = row_norms(jacobian @ face.in_units)
            entries |= moves < _STILL * row_norms(jacobian, face.unit)
        return entries

    def in_full(self, directions: np.ndarray | None) -> np.ndarray:
        if directions is None:
            return np.empty((self._objective.size, 0))
        return directions if self._active is None else self._active.embed(directions)

    def movable(self, solvable: Mask) -> Mask:
        """The free coordinates that these move."""
        if isinstance(self._active, Face):
            return row_norms(self._active.basis, 1.0 * solvable) > 0
        return self.in_full(solvable)

    def push(self, directions: Floats | None) -> tuple[Floats, Floats]:
        return self._objective.push(self._x, self.in_full(directions))

    def moved(self, directions: Floats) -> Mask:
        coordinates = np.any(self.in_full(directions), axis=1)
        layout = self._objective.program.layout
        return layout.entries_of(coordinates, lambda: self.push(directions)[1])

    def sparse_part(self, verdict: Verdict) -> BlockRoot | Precision | None:
        if verdict.local is not None:
            return self._block_root(verdict.local)
        return verdict.interior and self._precision(verdict.interior)

    def _block_root(self, roots: BlockRoots) -> BlockRoot:
        free_root = self.in_full(roots.root)
        in_blocks = by_blocks(free_root, self.in_full(roots.of_coordinate))
        root = self._jacobian(np.asarray(free_root.any(axis=1))) @ in_blocks
        return BlockRoot(root, root, free_root)

    def _precision(self, interior: Interior) -> Precision:
        sparsity = interior.sparsity
        values = sparsity.holding(interior.values, interior.solved)
        if isinstance(self._active, Face):
            basis = in_units(scipy.sparse.csr_array(self._active.basis), 1.0 * interior.solved)
            jacobian = self._jacobian(~self._active.is_still) @ basis
            on_face = Precision(
                sparsity.pattern.keys, values, sparsity.kinds, jacobian, interior.solved
            )
            return replace(on_face, basis=basis).factored_as(interior.factor)
        solved = self.in_full(interior.solved)
        if self._active is None:
            given = sparsity.pattern.keys, values, sparsity.kinds, self._jacobian(solved), solved
            return Precision(*given).factored_as(interior.factor)
        whole = self._objective.sparsity
        assert whole is not None
        in_whole = np.zeros(whole.pattern.length)
        in_whole[whole.among(self._active.index)[1]] = values
        values = whole.holding(in_whole, solved)
        return Precision(whole.pattern.keys, values, whole.kinds, self._jacobian(solved), solved)

    def _jacobian(self, moving: Mask) -> Matrix:
        objective = self._objective
        return objective.program.jacobian(objective.context, self._x, moving)

    def undetermined(self, free: Undetermined) -> Undetermined:
        unit = self.push((free.unit * generic(len(free.unit)))[:, None])[1][:, 0]
        return Undetermined(self.push(free.directions)[1], np.abs(unit), free.tolerance)
