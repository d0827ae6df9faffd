"""From the coordinates that a verdict saw to the user's entries."""

import numpy as np
import scipy

from ..common import Floats, Mask
from ..curvature.interface import Interior
from ..curvature.undetermined import Undetermined
from ..matrices import Matrix, in_units, row_norms
from ..objective.core import Objective
from ..objective.generic import generic
from ..objective.tangents import Tangents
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
        self._face = outcome.face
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
        face = self._face
        entries = ~layout.entries_of(~still) & layout.entries_of(still)
        if isinstance(face, Tangents) and not all(
            leaf.constraint.elementwise for leaf in layout.leaves
        ):
            jacobian = self._jacobian(np.ones(len(still), bool))
            moves = row_norms(jacobian @ face.in_units)
            entries |= moves < _STILL * row_norms(jacobian, face.unit)
        return entries

    def in_full(self, directions: np.ndarray | None) -> np.ndarray:
        if directions is None:
            return np.empty((self._objective.size, 0))
        return directions if self._face is None else self._face.embed(directions)

    def movable(self, solvable: Mask) -> Mask:
        """The free coordinates that these move."""
        return solvable if self._face is None else row_norms(self._face.basis, 1.0 * solvable) > 0

    def push(self, directions: Floats) -> tuple[Floats, Floats]:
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
        solved = interior.solved
        basis = None
        if self._face is None:
            jacobian = self._jacobian(solved)
        else:
            basis = in_units(scipy.sparse.csr_array(self._face.basis), 1.0 * solved)
            jacobian = self._jacobian(~self._face.is_still) @ basis
        given = sparsity.pattern.keys, values, sparsity.kinds, jacobian, solved
        return Precision(*given, basis=basis).factored_as(interior.factor)

    def _jacobian(self, moving: Mask) -> Matrix:
        objective = self._objective
        return objective.program.jacobian(objective.context, self._x, moving)

    def undetermined(self, free: Undetermined) -> Undetermined:
        unit = self.push((free.unit * generic(len(free.unit)))[:, None])[1][:, 0]
        return Undetermined(self.push(free.directions)[1], np.abs(unit), free.tolerance)
