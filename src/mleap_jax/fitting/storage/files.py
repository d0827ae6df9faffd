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
from ...common import PyTree
from ...data import as_labels
from ...datasets import Part
from ...names import as_tuple
from ...parameters import Layout
from ...solvers import options
from ...trees import Carried, Form
from ...verdict.status import Status
from ..checksums import Checksum
from ..optima import Optima
from ..problem import ChangedError, Fingerprint, Options
from ..record import Misfit, Outline, Solution
from ..scheme import BY_ROW, Scheme
from ..subjects import Subject
from .arrays import Arrays, as_arrays, covariance_arrays, covariance_from, from_arrays, without_data
from .trees import described, rebuilt

FORMAT, VERSION = "mleap_jax fit", 3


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
    solution = fit._solution
    layout = fit._solution.layout
    fingerprint = fit._solution.fingerprint
    by_row = {name: _by_part(getattr(solution.scheme, name)) for name in BY_ROW}
    by_row["groups"] = {
        part: as_labels(labels, len(labels), "groups")[1]
        for part, labels in _by_part(solution.groups).items()
    }
    try:
        sums, subject = fit._observations()
        misfit = fit._misfit
    except ChangedError:  # the estimates are still worth keeping
        sums = subject = misfit = None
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
        "integration": solution.options.get("integration"),
        "dtype": np.dtype(solution.options["dtype"]).name,
        "solver": _described_solver(fit.solver),
        "fingerprint": fingerprint,
        "outline": fit._outline,
        "checksums": sums,
        "subject": subject,
        "rules": len(solution.multipliers),
        "restrictions": solution.restrictions,
        "orders": layout.orders,
        "sampling": solution.scheme.sampling,
        "degrees": solution.scheme.degrees,
        "sandwich": solution.scheme.kind,
        **{name: list(by_part) for name, by_part in by_row.items()},
    }
    arrays = {name: getattr(solution, name) for name in _ARRAYS} | {"history": fit.history}
    arrays |= covariance_arrays(without_data(solution)) | as_arrays("optima", solution.optima)
    arrays |= {} if solution.on_kinks is None else {"on kinks": solution.on_kinks}
    if solution.validation_history is not None:
        arrays["validation history"] = solution.validation_history
    arrays |= {} if solution.edf is None else {"edf": solution.edf}
    arrays |= as_arrays("misfit", misfit)
    arrays |= {f"multipliers {k}": each for k, each in enumerate(solution.multipliers)}
    for name, by_part in by_row.items():
        arrays |= {f"{name} {number}": each for number, each in enumerate(by_part.values())}
    text = json.dumps(header, default=_as_json)
    if _layout(json.loads(text)).names != layout.names:
        raise ValueError("This pytree of parameters cannot be stored without code. Use a dict.")
    arrays["header"] = np.frombuffer(text.encode(), np.uint8)
    archives.write(Path(path), arrays, f".{uuid.uuid4().hex}.partial")  # writers may overlap


def _by_part(option: PyTree) -> dict[Part, Any]:
    given = option if isinstance(option, Mapping) else {None: option}
    return {part: each for part, each in given.items() if each is not None}


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `Fit`, all but the model and its data."""
    damaged = f"{os.fspath(path)} is truncated, damaged or not a saved fit."
    try:
        arrays = archives.read(Path(path))
        header = json.loads(arrays["header"].tobytes())
        kind = header["format"]
        version = header["version"]
        if kind == FORMAT and version in range(1, VERSION + 1):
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
    layout = _layout(header)
    fingerprint = header["fingerprint"]
    covariance = covariance_from(arrays, bool(header.get("sampling")))
    by_entry = arrays["theta"], arrays["init"], arrays["zeros"], covariance.missing
    if {each.shape for each in by_entry} != {layout.fixed.shape} or len(arrays["x"]) != layout.size:
        raise ValueError("the arrays do not match the header")

    def by_row(name: str) -> PyTree:
        found = {part: arrays[f"{name} {k}"] for k, part in enumerate(header.get(name, ()))}
        return found.get(None, found or None)

    sums = header["checksums"]
    subject = header.get("subject")
    stored: dict[str, Any] = header | arrays
    outline = Outline(*header["outline"])
    settings: Options = {
        "fixed": tuple(header["fixed"]),
        "dtype": header["dtype"],
        "devices": None,
        "closed": layout.closed,
    }
    if outline.nodes:
        settings["integration"] = header.get("integration") or {"nodes": outline.nodes}
    solution = Solution(
        layout=layout,
        **{name: stored[name] for name in (*_ARRAYS, *_PLAIN)},
        options=settings,
        covariance=covariance,
        fingerprint=fingerprint and Fingerprint(*fingerprint),
        flat_leaves=tuple(header["flat"]),
        groups=by_row("groups"),
        headings=tuple(map(tuple, header["headings"])),
        optima=from_arrays(Optima, "optima", arrays),
        outline=outline,
        checksums=None if sums is None else [Checksum(*each) for each in sums],
        on_kinks=arrays.get("on kinks"),
        validation_history=arrays.get("validation history"),
        scheme=Scheme(
            header.get("sampling"),
            degrees=header.get("degrees", np.inf),
            kind=header.get("sandwich", "HC0"),
            **{name: by_row(name) for name in BY_ROW},
        ),
        subject=subject and Subject.of_plain(*subject),
        misfit=from_arrays(Misfit, "misfit", arrays),
        multipliers=tuple(arrays[f"multipliers {k}"] for k in range(header.get("rules", 0))),
        restrictions=header.get("restrictions", 0),
        edf=arrays.get("edf"),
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
    chosen = list(map(_constraint, header["constraints"]))
    axes = tuple(tuple(map(tuple, leaf)) for leaf in header["labels"])
    shapes = tuple(map(tuple, header["shapes"]))
    held = tuple(header["fixed"])
    orders = tuple(map(tuple, header.get("orders", ())))
    form = Form(structure, shapes, Carried(tuple(header.get("carried", ()))), orders)
    return Layout(form, structure.unflatten(chosen), held, tuple(header["latent"]), axes)


def _described_constraint(constraint: constraints.Constraint) -> Any:
    if isinstance(constraint, constraints.Closed):
        return {"closed": _described_constraint(constraint.interval)}
    if isinstance(constraint, constraints.Box):
        return {"lo": constraint.lo, "hi": constraint.hi}
    if not isinstance(constraint, constraints.Interval):
        return repr(constraint)
    is_wide = isinstance(constraint, constraints.WideInterval)
    return [constraint.lo, constraint.hi, *["wide"] * is_wide]


def _constraint(description: Any) -> constraints.Constraint:
    if isinstance(description, str):
        return _CONSTRAINTS[description]
    if isinstance(description, dict) and "closed" in description:
        return constraints.Closed(_constraint(description["closed"]))
    if isinstance(description, dict):
        return constraints.interval(description["lo"], description["hi"])
    lo, hi, *wide = description
    return (constraints.WideInterval if wide else constraints.Interval)(lo, hi)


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
