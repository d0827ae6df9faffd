"""Opening pickles, and above all those of earlier releases.

What a fit holds within is pickled as plain values with a version, which `solution` opens. Version 1
held the library's own objects, each named by its module. A module that has gone is stood in for
here. One that has only lost a name sets `__getattr__ = former_names(__name__)`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

VERSION = 2
_ROOT = __name__.rpartition(".")[0]


def solution(version: int, state: dict[str, Any]) -> Any:
    """Pickles name this function, so it must stay where it is."""
    if version > VERSION:
        raise ValueError(
            f"This fit was pickled in version {version}, which is newer than this release's "
            f"{VERSION}. Upgrade mleap_jax to load it."
        )
    return _module("fitting.storage.pickles").restored(state)


class _Solution:
    """That of version 1: its fields in order, whose objects have the attributes of that time."""

    def __new__(cls, *fields: Any) -> Any:
        old = _module("fitting.record").Solution(*fields)
        layout = vars(old.layout)
        added = {"latent_leaves": (), "axes": (), "carried": _module("trees").NOTHING, "orders": ()}
        layout.update(added | layout)
        covariance = vars(old.covariance)
        covariance["sparse"] = covariance.get("local") or covariance.get("conditional")
        return solution(VERSION, _module("fitting.storage.pickles").plain(old))


def _module(name: str) -> ModuleType:
    return import_module(f"{_ROOT}.{name}")


class _Discarded:
    """Takes the place of something that is now computed afresh when it is needed."""

    def __new__(cls, *fields: object) -> "_Discarded":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _Precision:
    """That of latent variables, whose mask of entries came first."""

    def __new__(cls, entries: object, *fields: object) -> Any:
        return _module("fitting.precision").Precision(*fields, entries)


class _Conditional:
    """A precision, with its factor and its variances."""

    def __new__(cls, precision: object, *computed: object) -> Any:
        return precision


_DISCARDED = "migrations", "_Discarded"
_SOLUTION = "migrations", "_Solution"

# For each module, the names that it once had, with the module and the name that serve now.
_MOVED = {
    "fitting.covariance": {
        "Conditional": ("migrations", "_Conditional"),
        "Local": ("fitting.blocks", "BlockRoot"),
        "Precision": ("migrations", "_Precision"),
    },
    "fitting.result": {"Solution": _SOLUTION},
    "estimators.polynomial": {
        "ErrorCurve": ("estimators.degrees", "ErrorCurve"),
        "error_curve": ("estimators.degrees", "error_curve"),
        "_laplace": ("estimators.curves", "_laplace"),
        "_laplace_on_slopes": ("estimators.curves", "_laplace_on_slopes"),
        "_squared_error": ("estimators.curves", "_squared_error"),
    },
}
_GONE = {
    "fitting.solution": {"Solution": _SOLUTION, "Outline": ("fitting.record", "Outline")},
    "latent.factor": {"Factor": _DISCARDED},
    "latent.ordering": dict.fromkeys(("Core", "Front", "Ordering", "Pairs", "Round"), _DISCARDED),
}


def former_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for this module, which finds what has left it."""
    homes = (_MOVED | _GONE)[module.removeprefix(f"{_ROOT}.")]

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, new_name = homes[name]
        return getattr(_module(home), new_name)

    return find


def stand_in_for_modules() -> None:
    for gone in _GONE:
        module = ModuleType(f"{_ROOT}.{gone}")
        vars(module)["__getattr__"] = former_names(module.__name__)
        sys.modules[module.__name__] = module
