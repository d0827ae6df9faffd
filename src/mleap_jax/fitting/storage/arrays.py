"""A covariance, and other records of numbers, as named arrays."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import scipy

from ...common import Mask
from ...curvature.undetermined import Undetermined
from ...plan import MATRIX_LIMIT
from ..blocks import BlockRoot
from ..covariance import Covariance, Estimability, Factored, Recorded
from ..precision import Precision, RestrictedPrecision, RobustPrecision
from ..record import Solution
from ..summary import shown_entries

Arrays = dict[str, np.ndarray]
ON_A_FACE = "on a face"  # an array that is there only if so


def _fields(record: Any) -> Sequence[str]:
    return [field.name for field in fields(record)] if is_dataclass(record) else record._fields


def as_arrays(prefix: str, record: Any) -> Arrays:
    """The fields of a record of arrays, dense or sparse."""
    arrays: Arrays = {}
    for name in () if record is None else _fields(record):
        value = getattr(record, name)
        if hasattr(value, "indptr"):
            parts = "data", "indices", "indptr", "shape"
            arrays |= {
                f"{prefix} {name} {part}": np.asarray(getattr(value, part)) for part in parts
            }
        elif value is not None:
            arrays[f"{prefix} {name}"] = np.asarray(value)
    return arrays


def from_arrays(kind: Any, prefix: str, arrays: Arrays) -> Any:
    """The inverse of that."""

    def value(name: str) -> Any:
        if f"{name} indptr" in arrays:
            parts = tuple(arrays[f"{name} {part}"] for part in ("data", "indices", "indptr"))
            matrix = scipy.sparse.csr_array(parts, shape=tuple(arrays[f"{name} shape"]))
            matrix.check_format()
            return matrix
        return arrays[name][()] if name in arrays else None

    found = {field: value(f"{prefix} {field}") for field in _fields(kind)}
    found = {field: each for field, each in found.items() if each is not None}
    return kind(**found) if found else None


def covariance_arrays(covariance: Covariance) -> Arrays:
    """Of one that is solved for on demand, only what it cannot find again."""
    arrays: Arrays = {"missing": covariance.missing}
    estimability = covariance.estimability
    if estimability is not None:
        arrays |= {"inestimable": estimability.entries}
        arrays |= as_arrays("undetermined", estimability.undetermined)
    if isinstance(covariance, Recorded):
        arrays["shown"] = np.array(list(covariance.known), int)
        arrays["shown stderr"] = np.array(list(covariance.known.values()))
    if not isinstance(covariance, Factored):
        arrays |= {ON_A_FACE: np.ones((), bool)} if covariance.on_a_face else {}
        return arrays if covariance.solvable is None else arrays | {"solvable": covariance.solvable}
    arrays["root"] = covariance.root
    if not np.array_equal(covariance.free_root, covariance.root):
        arrays["free_root"] = covariance.free_root
    if covariance.model_root is not None:
        arrays["model_root"] = covariance.model_root
    if covariance.unmeasured is not None:
        arrays["unmeasured"] = covariance.unmeasured
    prefix = "local" if isinstance(covariance.sparse, BlockRoot) else "precision"
    return arrays | as_arrays(prefix, covariance.sparse)


def without_data(solution: Solution) -> Covariance:
    """Its covariance, or as much of that as can be kept apart from the model and the data."""
    covariance = solution.covariance
    if isinstance(covariance, Factored) or len(covariance.missing) <= MATRIX_LIMIT:
        return covariance.factored
    shown = shown_entries(solution)
    known = dict(zip(shown.tolist(), covariance.stderr(shown).tolist()))
    gaps = covariance.missing, covariance.solvable, covariance.estimability
    return Recorded(known, *gaps, on_a_face=covariance.on_a_face)


def gaps_from(arrays: Arrays) -> tuple[Mask, Mask | None, Estimability | None]:
    """What has no standard error, what may be solved for, and what can still be estimated."""
    undetermined = from_arrays(Undetermined, "undetermined", arrays)
    estimability = undetermined and Estimability(arrays["inestimable"], undetermined)
    return arrays["missing"], arrays.get("solvable"), estimability


def covariance_from(arrays: Arrays, sampling: bool) -> Covariance:
    missing, solvable, estimability = gaps_from(arrays)
    if "shown" in arrays:
        shown = dict(zip(arrays["shown"].tolist(), arrays["shown stderr"].tolist()))
        return Recorded(shown, missing, solvable, estimability, sampling, ON_A_FACE in arrays)
    root = arrays["root"]
    if len(root) != len(missing):
        raise ValueError("the arrays do not match each other")
    return Factored(
        root,
        missing,
        arrays.get("free_root", root),
        arrays.get("model_root"),
        from_arrays(BlockRoot, "local", arrays) or _precision(arrays),
        estimability,
        arrays.get("unmeasured"),
    )


def _precision(arrays: Arrays) -> Precision | None:
    if "precision entries" in arrays:  # as in version 1
        fields = "links", "values", "kinds", "entries"
        return Precision(*(arrays[f"precision {field}"] for field in fields))
    if "precision normals" in arrays:
        return from_arrays(RestrictedPrecision, "precision", arrays)
    kind = RobustPrecision if "precision overlap" in arrays else Precision
    return from_arrays(kind, "precision", arrays)
