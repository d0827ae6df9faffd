"""A covariance, and other records of numbers, as named arrays."""

from typing import Any

import numpy as np
import scipy

from ...curvature.undetermined import Undetermined
from ...plan import MATRIX_LIMIT
from ..covariance import Covariance, Estimability, Factored, Local, Recorded
from ..precision import Precision, RobustPrecision
from ..solution import Solution
from ..summary import shown_entries

Arrays = dict[str, np.ndarray]


def as_arrays(prefix: str, record: Any) -> Arrays:
    """The fields of a record of arrays, dense or sparse."""
    arrays: Arrays = {}
    for name in () if record is None else record.__match_args__:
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

    found = {field: value(f"{prefix} {field}") for field in kind.__match_args__}
    found = {field: each for field, each in found.items() if each is not None}
    return kind(**found) if found else None


def covariance_arrays(solution: Solution) -> Arrays:
    covariance = solution.covariance
    arrays: Arrays = {"missing": covariance.missing}
    estimability = covariance.estimability
    if estimability is not None:
        arrays |= {"inestimable": estimability.entries}
        arrays |= as_arrays("undetermined", estimability.undetermined)
    if not isinstance(covariance, Factored) and len(covariance.missing) > MATRIX_LIMIT:
        shown = shown_entries(solution)
        solvable = covariance.solvable
        arrays |= {} if solvable is None else {"solvable": solvable}
        return arrays | {"shown": shown, "shown stderr": covariance.stderr(shown)}
    covariance = covariance.factored
    arrays["root"] = covariance.root
    if not np.array_equal(covariance.free_root, covariance.root):
        arrays["free_root"] = covariance.free_root
    if covariance.model_root is not None:
        arrays["model_root"] = covariance.model_root
    if covariance.unmeasured is not None:
        arrays["unmeasured"] = covariance.unmeasured
    arrays |= as_arrays("local", covariance.local)
    return arrays | as_arrays("precision", covariance.conditional)


def covariance_from(arrays: Arrays, sampling: bool) -> Covariance:
    missing = arrays["missing"]
    estimability = None
    if "inestimable" in arrays:
        undetermined = from_arrays(Undetermined, "undetermined", arrays)
        estimability = Estimability(arrays["inestimable"], undetermined)
    if "shown" in arrays:
        shown = dict(zip(arrays["shown"].tolist(), arrays["shown stderr"].tolist()))
        return Recorded(shown, missing, arrays.get("solvable"), estimability, sampling)
    root = arrays["root"]
    if len(root) != len(missing):
        raise ValueError("the arrays do not match each other")
    return Factored(
        root,
        missing,
        arrays.get("free_root", root),
        arrays.get("model_root"),
        from_arrays(Local, "local", arrays),
        estimability,
        _precision(arrays),
        arrays.get("unmeasured"),
    )


def _precision(arrays: Arrays) -> Precision | None:
    if "precision entries" in arrays:  # as in version 1
        fields = "links", "values", "kinds", "entries"
        return Precision(*(arrays[f"precision {field}"] for field in fields))
    kind = RobustPrecision if "precision overlap" in arrays else Precision
    return from_arrays(kind, "precision", arrays)
