"""Opening the pickles of earlier releases, which name each class and function by its module.

A module that has gone is stood in for here. One that has only lost a name sets
`__getattr__ = former_names(__name__)`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

_ROOT = __name__.rpartition(".")[0]


class _Discarded:
    """Takes the place of something that is now computed afresh when it is needed."""

    def __new__(cls, *fields: object) -> "_Discarded":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _Precision:
    """That of latent variables, whose mask of entries came first."""

    def __new__(cls, entries: object, *fields: object) -> Any:
        return import_module(f"{_ROOT}.fitting.precision").Precision(*fields, entries)


class _Conditional:
    """A precision, with its factor and its variances."""

    def __new__(cls, precision: object, *computed: object) -> Any:
        return precision


_DISCARDED = "migrations", "_Discarded"

# For each module, the names that it once had, with the module and the name that serve now.
_MOVED = {
    "fitting.covariance": {
        "Conditional": ("migrations", "_Conditional"),
        "Precision": ("migrations", "_Precision"),
    },
    "estimators.polynomial": {
        "ErrorCurve": ("estimators.degrees", "ErrorCurve"),
        "error_curve": ("estimators.degrees", "error_curve"),
        "_laplace": ("estimators.curves", "_laplace"),
        "_laplace_on_slopes": ("estimators.curves", "_laplace_on_slopes"),
        "_squared_error": ("estimators.curves", "_squared_error"),
    },
}
_GONE = {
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
        return getattr(import_module(f"{_ROOT}.{home}"), new_name)

    return find


def stand_in_for_modules() -> None:
    for gone in _GONE:
        module = ModuleType(f"{_ROOT}.{gone}")
        vars(module)["__getattr__"] = former_names(module.__name__)
        sys.modules[module.__name__] = module
