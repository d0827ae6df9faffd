"""A start that satisfies the model's rules, and at which the loss is finite."""

import numpy as np

from ..common import Floats, listing
from ..objective.atoms import Atoms
from ..objective.core import Objective
from ..solvers.feasibility import nearest_feasible

# How far within the inequalities to look, in the coordinates' sizes, if the loss is not finite on
# them. The most is tried first, since a loss that is infinite there is steep nearby.
_INSETS = 0.3 * 0.1 ** np.arange(7)
_BLAMED = 1e-6  # of the largest multiplier


def feasible(objective: Objective, x: Floats) -> Floats:
    """`x` itself if it will do. Raises a `ValueError` that names any rules which cannot be met."""
    if not objective.has_rules:
        return x
    atoms = Atoms(objective, of_rows=False, of_prior=False)
    nearest, blame = nearest_feasible(atoms, x)
    if blame.any():
        raise ValueError(_impossible(atoms, blame))
    if objective.value(nearest) < np.inf and _has_slopes(objective, nearest):
        return nearest
    for inset in _INSETS:
        inside, blame = nearest_feasible(atoms, x, inset)
        if not blame.any() and objective.value(inside) < np.inf:
            return inside
    return nearest


def _has_slopes(objective: Objective, x: Floats) -> bool:
    return bool(np.isfinite(objective.gradient(x).gradient).all())


def _impossible(atoms: Atoms, blame: Floats) -> str:
    layout = atoms.objective.program.layout
    is_blamed = np.abs(blame) > _BLAMED * np.abs(blame).max()
    program = atoms.objective.program
    of_rule = program.rule_of_number[~program.is_on_latent]
    names = [f"`subject_to[{k}]`" for k in np.unique(of_rule[is_blamed[atoms.of_rules]])]
    limited = np.isin(np.arange(layout.size), atoms.limits.coordinates[is_blamed[atoms.of_limits]])
    if limited.any():
        names.append(f"the limits on {listing(layout.labelled(layout.entries_of(limited)))}")
    others = ["`constraints`"] * bool(layout.constrained.any()) + ["`fixed`"] * bool(
        layout.fixed.any()
    )
    given = f", given {' and '.join(others)}" if others else ""
    return (
        f"No parameters were found that satisfy {' and '.join(names)}{given}. Linear rules are "
        "then impossible. Others may still be met from another start."
    )
