"""What a pickle holds of a fit's `Solution`: plain values, which name none of the classes within.

Those may then move and change. A change to these values takes a new version, and a step in
`migrations`.
"""

from typing import Any

from ...names import as_tuple
from ...parameters import Layout
from ...trees import Carried, Form
from ..checksums import Checksum
from ..covariance import Covariance, Implicit
from ..optima import Optima
from ..problem import Fingerprint, Given, Recipe
from ..record import Misfit, Outline, Solution
from ..robust.sandwich import Sampled
from ..scheme import Scheme
from ..subjects import Subject
from .arrays import ON_A_FACE, Arrays, covariance_arrays, covariance_from, gaps_from

_RECORDS: dict[str, Any] = {
    "fingerprint": Fingerprint,
    "optima": Optima,
    "outline": Outline,
    "scheme": Scheme,
    "misfit": Misfit,
}


def plain(solution: Solution) -> dict[str, Any]:
    """Traces and devices belong to this process. The loss at the estimates stands for the first."""
    layout = solution.layout
    state: dict[str, Any] = solution._asdict()
    state |= {name: state[name] and state[name]._asdict() for name in _RECORDS}
    return state | {
        "layout": {
            "form": (layout.structure, layout.shapes, layout.carried.leaves, layout.orders),
            "constraints": [leaf.constraint for leaf in layout.leaves],
            "latent": layout.latent_leaves,
            "axes": layout.axes,
        },
        "options": solution.options | {"devices": None},
        "covariance": _plain_covariance(solution.covariance),
        "checksums": state["checksums"] and list(map(tuple, state["checksums"])),
        "subject": solution.subject and solution.subject.plain,
        "snapshot": None,
    }


def _plain_covariance(covariance: Covariance) -> dict[str, Any]:
    state = {"arrays": covariance_arrays(covariance), "is_robust": covariance.is_robust}
    if not isinstance(covariance, Implicit):
        return state
    recipe = covariance.recipe
    dataset = recipe.dataset if recipe.given.data is None else None
    return state | {"source": (recipe.model, dataset, tuple(recipe.given))}


def restored(state: dict[str, Any]) -> Solution:
    fields = state | {name: state[name] and kind(**state[name]) for name, kind in _RECORDS.items()}
    fields["layout"] = _layout(as_tuple(state["options"]["fixed"], "fixed"), **state["layout"])
    fields["checksums"] = state["checksums"] and [Checksum(*each) for each in state["checksums"]]
    fields["subject"] = state["subject"] and Subject.of_plain(*state["subject"])
    solution = Solution(**fields)
    return solution._replace(covariance=_covariance(solution, **state["covariance"]))


def _layout(fixed: tuple[str, ...], form: Any, constraints: Any, latent: Any, axes: Any) -> Layout:
    structure, shapes, carried, orders = form
    form = Form(structure, shapes, Carried(carried), orders)
    return Layout(form, structure.unflatten(constraints), fixed, latent, axes)


def _covariance(
    solution: Solution, arrays: Arrays, is_robust: bool, source: Any = None
) -> Covariance:
    if source is None:
        return covariance_from(arrays, is_robust)
    model, dataset, given = source
    layout = solution.layout
    how = solution.options, solution.strength, layout.axes
    recipe = Recipe(model, layout.tree(solution.init), dataset, *how, given=Given(*given))
    kind = Sampled if is_robust else Implicit
    return kind(recipe, solution.x, *gaps_from(arrays), solution.fingerprint, ON_A_FACE in arrays)
