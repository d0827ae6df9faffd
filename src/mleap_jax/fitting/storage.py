"""A fit as one `.npz` file: a JSON header and arrays, with no pickle and no code.

docs/inference.md describes the format. What is written here must stay readable for ever.
"""

import json
import os
import uuid
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy

from .. import archives, constraints
from ..common import PyTree
from ..curvature.undetermined import Undetermined
from ..data import as_labels
from ..names import as_tuple
from ..parameters import Layout
from ..plan import MATRIX_LIMIT
from ..solvers import options
from ..verdict.status import Status
from .checksums import Checksum
from .covariance import (
    Conditional,
    Covariance,
    Estimability,
    Factored,
    Local,
    Precision,
    Recorded,
)
from .optima import Optima
from .problem import Fingerprint
from .solution import Outline, Solution
from .summary import shown_entries

FORMAT, VERSION = "mleap_jax fit", 1

Arrays = dict[str, np.ndarray]

_CONSTRAINTS = {
    "simplex": constraints.simplex,
    "ordered": constraints.ordered,
    "positive_definite": constraints.positive_definite,
}
_SOLVERS = {"Newton": options.Newton, "LBFGS": options.LBFGS, "GD": options.GD, "SGD": options.SGD}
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
        "params": _described(layout.structure.unflatten(range(len(layout.shapes)))),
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
    arrays |= _covariance_arrays(solution) | _prefixed("optima", solution.optima)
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
    covariance = _covariance(arrays)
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
        optima=_gathered(Optima, "optima", arrays),
        outline=Outline(*header["outline"]),
        checksums=[Checksum(*each) for each in header["checksums"]],
    )
    arrays["history"].flags.writeable = False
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


def _described(node: PyTree) -> Any:
    """A pytree as JSON. A class of the user's is known only by the names of its fields."""
    if node is None or isinstance(node, int):
        return node
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    keys, values = [key for (key,), _ in children], [_described(child) for _, child in children]
    if type(node) is dict or (keys and isinstance(keys[0], jax.tree_util.DictKey)):
        kind = "dict" if type(node) is dict else "ordered dict"
        return {"kind": kind, "keys": [key.key for key in keys], "values": values}
    if keys and isinstance(keys[0], jax.tree_util.GetAttrKey):
        return {"kind": "fields", "keys": [key.name for key in keys], "values": values}
    return {"kind": "list" if isinstance(node, list) else "tuple", "keys": [], "values": values}


def _tree(described: Any) -> PyTree:
    if not isinstance(described, dict):
        return described
    kind, values = described["kind"], list(map(_tree, described["values"]))
    keys = [tuple(key) if isinstance(key, list) else key for key in described["keys"]]
    if kind == "fields":
        return _record(*keys)(*values)
    if kind in ("list", "tuple"):
        return values if kind == "list" else tuple(values)
    return {"dict": dict, "ordered dict": OrderedDict}[kind](zip(keys, values))


@cache
def _record(*names: str) -> Any:
    """A named tuple that pickles. `namedtuple` refuses any name that is not an identifier."""
    methods = {"__reduce__": lambda self: (_filled, (names, tuple(self)))}
    return type("Params", (namedtuple("Params", names),), methods)


def _filled(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _record(*names)(*values)


def _layout(header: dict[str, Any]) -> Layout:
    structure: Any = jax.tree.structure(_tree(header["params"]))
    chosen = [
        _CONSTRAINTS[each] if isinstance(each, str) else constraints.interval(*each)
        for each in header["constraints"]
    ]
    axes = tuple(tuple(map(tuple, leaf)) for leaf in header["labels"])
    shapes, held = tuple(map(tuple, header["shapes"])), tuple(header["fixed"])
    return Layout(
        structure, shapes, structure.unflatten(chosen), held, tuple(header["latent"]), axes
    )


def _described_constraint(constraint: constraints.Constraint) -> Any:
    is_interval = isinstance(constraint, constraints.Interval)
    return constraint.limits(()) if is_interval else repr(constraint)


def _described_solver(solver: options.Solver | None) -> dict[str, Any] | None:
    if solver is None:
        return None
    given = {field.name: getattr(solver, field.name) for field in fields(solver)}
    if given.get("optimizer") is not None:
        given["optimizer"] = True
    return {"kind": type(solver).__name__, **given}


def _solver(described: dict[str, Any] | None) -> options.Solver | None:
    if described is None:
        return None
    if described.get("optimizer"):
        described["optimizer"] = options.NotStored()
    return _SOLVERS[described.pop("kind")](**described)


def _prefixed(prefix: str, record: Any) -> Arrays:
    """The fields of a named tuple of arrays, dense or sparse."""
    arrays: Arrays = {}
    for name, value in ({} if record is None else record._asdict()).items():
        if hasattr(value, "indptr"):
            parts = "data", "indices", "indptr", "shape"
            arrays |= {
                f"{prefix} {name} {part}": np.asarray(getattr(value, part)) for part in parts
            }
        elif value is not None:
            arrays[f"{prefix} {name}"] = np.asarray(value)
    return arrays


def _gathered(kind: Any, prefix: str, arrays: Arrays) -> Any:
    """The inverse of that."""

    def value(name: str) -> Any:
        if f"{name} indptr" in arrays:
            parts = tuple(arrays[f"{name} {part}"] for part in ("data", "indices", "indptr"))
            matrix = scipy.sparse.csr_array(parts, shape=tuple(arrays[f"{name} shape"]))
            matrix.check_format()
            return matrix
        return arrays[name][()] if name in arrays else None

    found = {field: value(f"{prefix} {field}") for field in kind._fields}
    found = {field: each for field, each in found.items() if each is not None}
    return kind(**found) if found else None


def _covariance_arrays(solution: Solution) -> Arrays:
    covariance = solution.covariance
    arrays: Arrays = {"missing": covariance.missing}
    if (estimability := covariance.estimability) is not None:
        arrays |= {"inestimable": estimability.entries}
        arrays |= _prefixed("undetermined", estimability.undetermined)
    if not isinstance(covariance, Factored) and len(covariance.missing) > MATRIX_LIMIT:
        shown, solvable = shown_entries(solution), covariance.solvable
        arrays |= {} if solvable is None else {"solvable": solvable}
        return arrays | {"shown": shown, "shown stderr": covariance.stderr(shown)}
    covariance = covariance.factored
    arrays["root"] = covariance.root
    if not np.array_equal(covariance.free_root, covariance.root):
        arrays["free_root"] = covariance.free_root
    if covariance.model_root is not None:
        arrays["model_root"] = covariance.model_root
    precision = covariance.conditional and covariance.conditional.precision
    return arrays | _prefixed("local", covariance.local) | _prefixed("precision", precision)


def _covariance(arrays: Arrays) -> Covariance:
    missing, estimability = arrays["missing"], None
    if "inestimable" in arrays:
        undetermined = _gathered(Undetermined, "undetermined", arrays)
        estimability = Estimability(arrays["inestimable"], undetermined)
    if "shown" in arrays:
        shown = dict(zip(arrays["shown"].tolist(), arrays["shown stderr"].tolist()))
        return Recorded(shown, missing, arrays.get("solvable"), estimability)
    root, precision = arrays["root"], _gathered(Precision, "precision", arrays)
    if len(root) != len(missing):
        raise ValueError("the arrays do not match each other")
    return Factored(
        root,
        missing,
        arrays.get("free_root", root),
        arrays.get("model_root"),
        _gathered(Local, "local", arrays),
        estimability,
        precision and Conditional.of(precision, precision.factor()),
    )
