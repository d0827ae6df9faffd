"""The NumPy arrays that a Python function can reach."""

import gc
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType

import numpy as np

_MOST_OBJECTS = 2000  # the nearest; a model's own arrays are among the first few hundred
_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "pandas", "builtins")


def arrays_in_reach(function: object) -> list[np.ndarray]:
    """Through closures, the globals that are named, attributes and containers."""
    found = [function]
    seen = {id(function)}
    for each in found:
        for referent in _referents(each):
            if id(referent) not in seen and len(found) < _MOST_OBJECTS:
                seen.add(id(referent))
                found.append(referent)
    return [each for each in found if type(each) is np.ndarray]


def _referents(item: object) -> Iterable[object]:
    if isinstance(item, ModuleType | type):
        return ()
    if isinstance(item, FunctionType):
        is_library = (item.__module__ or "").partition(".")[0] in _LIBRARIES
        named = () if is_library else map(item.__globals__.get, _names(item.__code__))
        return *(item.__closure__ or ()), item.__defaults__, *named
    return gc.get_referents(item)[:_MOST_OBJECTS]


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
