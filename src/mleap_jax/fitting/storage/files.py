"""A fit as one `.npz` file: a JSON header and arrays, with no pickle and no code.

docs/saving.md describes the format. What is written here must stay readable for ever.
"""

import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ... import archives, constraints
from ...data import as_labels
from ...names import as_tuple
from ...parameters import Form, Layout
from ...solvers import options
from ...trees import Carried
from ...verdict.status import Status
from ..checksums import Checksum
from ..optima import Optima
from ..problem import Fingerprint
from ..solution import Outline, Solution
from .arrays import Arrays, as_arrays, covariance_arrays, covariance_from, from_arrays
from .trees import described, rebuilt

FORMAT, VERSION = "mleap_jax fit", 1


_CONSTRAINTS = {
    "simplex": constraints.simplex,
    "ordered": constraints.ordered,
    "positive_definite": constraints.positive_definite,
}
_SOLVERS = {"Newton": options.Newton, "LBFGS": options.LBFGS, "GD": options.GD, "SGD": options.SGD}
_NOT_STORED = "optimizer", "callback", "validation"  # code, and rows
_ARRAYS = "x", "theta", "init", "zeros"
_PLAIN = "total_weight", "strength", "distance", "covariance_kind"
_SHOWN = "loss", "loglik", "status", "message", "flagged"


def write(fit: Any, path: str | os.PathLike[str]) -> None:
    solution, layout, fingerprint = fit._solution, fit._solution.layout, fit._solution.fingerprint
    groups = solution.groups if isinstance(solution.groups, Mapping) else {None: solution.groups}
    groups = {part: labels for part, labels in groups.items() if labels is not None}
    header = {
        "format": FORMAT,
        "version": VERSION,
        **{name: getattr(fit, name) for name in _SHOWN},
        **{name: getattr(solution, name) for name in _PLAIN},
        "params": described(layout.structure.unflatten(range(len(layout.shapes)))),
        "carried": [v if isinstance(v, str | int | float) else None for v in layout.carried.leaves],
        "shapes": layout.shapes,
        "constraints": [_described_constraint(leaf.constraint) for leaf in layout.leaves],
        "labels": layout.axes,
        "headings": solution.headings,
        "fixed": as_tuple(solution.options["fixed"], "fixed"),
        "latent": layout.latent_leaves,
        "flat": solution.flat_leaves,
        "dtype": np.dtype(solution.options["dtype"]).name,
        "solver": _described_solver(fit.solver),
        "fingerprint": fingerprint,
        "outline": fit._outline,
        "checksums": fit._checksums(),
        "groups": list(groups),
    }
    arrays = {name: getattr(solution, name) for name in _ARRAYS} | {"history": fit.history}
    arrays |= covariance_arrays(solution) | as_arrays("optima", solution.optima)
    arrays |= {} if solution.on_kinks is None else {"on kinks": solution.on_kinks}
    if solution.validation_history is not None:
        arrays["validation history"] = solution.validation_history
    for number, labels in enumerate(groups.values()):
        arrays[f"groups {number}"] = as_labels(labels, len(labels), "groups")[1]
    text = json.dumps(header, default=_as_json)
    if _layout(json.loads(text)).names != layout.names:
        raise ValueError("This pytree of parameters cannot be stored without code. Use a dict.")
    arrays["header"] = np.frombuffer(text.encode(), np.uint8)
    archives.write(Path(path), arrays, f".{uuid.uuid4().hex}.partial")  # writers may overlap


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `Fit`, all but the model and its data."""
    damaged = f"{os.fspath(path)} is truncated, damaged or not a saved fit."
    try:
        arrays = archives.read(Path(path))
        header = json.loads(arrays["header"].tobytes())
        kind, version = header["format"], header["version"]
        if (kind, version) == (FORMAT, VERSION):
            return _fields(header, arrays)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(damaged) from error
    if kind != FORMAT or not isinstance(version, int) or version < VERSION:
        raise ValueError(damaged)
    raise ValueError(
        f"{os.fspath(path)} has format version {version}, which is newer than this release's "
        f"{VERSION}. Upgrade mleap_jax to load it."
    )


def _fields(header: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    layout, fingerprint = _layout(header), header["fingerprint"]
    covariance = covariance_from(arrays)
    by_entry = arrays["theta"], arrays["init"], arrays["zeros"], covariance.missing
    if {each.shape for each in by_entry} != {layout.fixed.shape} or len(arrays["x"]) != layout.size:
        raise ValueError("the arrays do not match the header")
    groups = {part: arrays[f"groups {k}"] for k, part in enumerate(header["groups"])}
    stored: dict[str, Any] = header | arrays
    solution = Solution(
        layout=layout,
        **{name: stored[name] for name in (*_ARRAYS, *_PLAIN)},
        options={"fixed": tuple(header["fixed"]), "dtype": header["dtype"], "devices": None},
        covariance=covariance,
        fingerprint=fingerprint and Fingerprint(*fingerprint),
        flat_leaves=tuple(header["flat"]),
        groups=groups.get(None, groups or None),
        headings=tuple(map(tuple, header["headings"])),
        optima=from_arrays(Optima, "optima", arrays),
        outline=Outline(*header["outline"]),
        checksums=[Checksum(*each) for each in header["checksums"]],
        on_kinks=arrays.get("on kinks"),
        validation_history=arrays.get("validation history"),
    )
    for name in arrays.keys() & {"history", "validation history"}:
        arrays[name].flags.writeable = False
    return {name: header[name] for name in _SHOWN} | {
        "status": Status(header["status"]),
        "flagged": tuple(header["flagged"]),
        "history": arrays["history"],
        "solver": _solver(header["solver"]),
        "_solution": solution,
    }


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r} cannot be stored without code. Use text or integers as keys.")


def _layout(header: dict[str, Any]) -> Layout:
    structure: Any = jax.tree.structure(rebuilt(header["params"]))
    chosen = [
        _CONSTRAINTS[each] if isinstance(each, str) else constraints.interval(*each)
        for each in header["constraints"]
    ]
    axes = tuple(tuple(map(tuple, leaf)) for leaf in header["labels"])
    shapes, held = tuple(map(tuple, header["shapes"])), tuple(header["fixed"])
    form = Form(structure, shapes, Carried(tuple(header.get("carried", ()))))
    return Layout(form, structure.unflatten(chosen), held, tuple(header["latent"]), axes)


def _described_constraint(constraint: constraints.Constraint) -> Any:
    is_interval = isinstance(constraint, constraints.Interval)
    return constraint.limits(()) if is_interval else repr(constraint)


def _described_solver(solver: options.Solver | None) -> dict[str, Any] | None:
    if solver is None:
        return None
    given = {field.name: getattr(solver, field.name) for field in fields(solver)}
    given |= {name: True for name in _NOT_STORED if given.get(name) is not None}
    return {"kind": type(solver).__name__, **given}


def _solver(given: dict[str, Any] | None) -> options.Solver | None:
    if given is None:
        return None
    given |= {name: options.NotStored() for name in _NOT_STORED if given.get(name)}
    return _SOLVERS[given.pop("kind")](**given)
