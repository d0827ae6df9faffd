"""`load`: a saved fit, alone or with the model and data that it came from."""

import os
from dataclasses import replace

import numpy as np

from ...common import PyTree
from ...datasets import as_tables
from ...model import Model
from ...parameters import Layout
from ..checksums import checksums, same_observations
from ..covariance import Implicit, Recorded
from ..problem import Fingerprint, check_model
from ..record import Outline
from ..result import Fit
from ..robust.sandwich import Sampled
from ..solving import problem_behind
from . import files

_SAME_LOSS = 1e-8  # relative, where the fit knows nothing of its own rounding


def load(
    path: str | os.PathLike[str],
    model: Model | None = None,
    data: PyTree = None,
    weights: PyTree = None,
) -> Fit:
    """The fit that `fit.save(path)` stored. No code in the file is run.

    Alone it has all that a `Fit` shows, and serves whatever needs only the covariance. Given the
    model, data and weights, which are checked against it, it serves all inference.
    """
    fit = Fit(model=model, data=data, weights=weights, **files.read(path))  # type: ignore[arg-type]
    if model is None:
        if data is not None or weights is not None:
            raise ValueError("`data` and `weights` are of no use without the `model`. Pass it too.")
        return fit
    fit = replace(fit, model=_checked_model(fit, model))
    if data is None:
        return fit
    _check_data(fit, model)
    solution = fit._solution
    with fit._working():
        problem = problem_behind(replace(fit, _solution=solution._replace(fingerprint=None)))
        solution = solution._replace(snapshot=problem.snapshot)
        loss = problem.objective.value(solution.x)
    expected = solution.fingerprint or Fingerprint(fit.loss, _SAME_LOSS * (1 + abs(fit.loss)))
    if np.isfinite(fit.loss) and not expected.matches(loss):
        raise ValueError(
            f"This is not the model and data that were fitted: the loss at the saved estimates was "
            f"{fit.loss:.10g}, and with them it is {loss:.10g}."
        )
    known = solution.covariance
    if isinstance(known, Recorded):
        given = known.missing, known.solvable, known.estimability, solution.fingerprint
        kind = Sampled if known.is_robust else Implicit
        covariance = kind(problem.recipe, solution.x, *given, known.on_a_face)
        solution = solution._replace(covariance=covariance)
    return replace(fit, _solution=solution)


def _checked_model(fit: Fit, model: Model) -> Model:
    """`model`, in the free coordinates that the file has."""
    check_model(model)
    layout = fit._solution.layout
    outline = Outline.of(model)
    try:
        given = model.constraints, tuple(fit._solution.options["fixed"] or ()), model._latent_names
        other = Layout(layout.form, *given, layout.axes, layout.closed)
    except ValueError as error:
        raise ValueError(f"This is not the model that was fitted. {error}") from None
    differences = {
        "constraints": any(
            repr(a.constraint) != repr(b.constraint) for a, b in zip(layout.leaves, other.leaves)
        ),
        "limits": not np.array_equal(layout.limits, other.limits),
        "`subject_to`": len(model._rules) != len(fit._solution.multipliers),
        "prior": outline.has_prior != fit._outline.has_prior,
        "latent variables": (outline.nodes, other.latent_leaves)
        != (fit._outline.nodes, layout.latent_leaves),
    }
    found = [what for what, differs in differences.items() if differs]
    if found:
        raise ValueError(f"This is not the model that was fitted: it differs in its {found[0]}.")
    if all(type(a.constraint) is type(b.constraint) for a, b in zip(layout.leaves, other.leaves)):
        return model
    stored = [getattr(leaf.constraint, "interval", leaf.constraint) for leaf in layout.leaves]
    return replace(model, constraints=layout.structure.unflatten(stored))


def _check_data(fit: Fit, model: Model) -> None:
    if fit._solution.checksums is None:
        return
    saved = {each.part: each for each in fit._solution.checksums}
    given = {each.part: each for each in checksums(as_tables(model._parts, fit.data, fit.weights))}
    if given.keys() != saved.keys():
        raise ValueError("This is not the model that was fitted: its parts with data differ.")
    for part, now in given.items():
        where = "" if part is None else f" in part {part!r}"
        if now.weights != saved[part].weights:
            raise ValueError(
                f"These are not the data that were fitted: the number of rows or their `weights` "
                f"differ{where}."
            )
        pair = [now], [saved[part]]  # either may have columns that the model does not use
        if not any(same_observations(a, b, nested=True) for a, b in (pair, pair[::-1])):
            raise ValueError(
                f"These are not the data that were fitted: their values differ{where}."
            )
