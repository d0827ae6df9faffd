"""Where a result depends on a bad index, or on a comparison with a missing value.

JAX raises no error for either. So a `Fault` is made where one arises, and follows the value as its
shadow until a `where` or a mask discards it.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..common import Array
from .jaxprs import (
    COMPARISONS,
    REARRANGING,
    aval,
    bind,
    dependants,
    dependants_within,
    differentiated,
    equations,
    is_elementwise,
    is_float,
    is_one_hot,
    variables,
    wrappings,
)
from .shadows import Read, Shadowed, Shadowing

_CODE = np.uint8
_NOT_ZERO = 1e-9  # stands in for a parameter at zero, which is no mask; its cube is a float32


class Fault(IntEnum):
    """Of several, the greatest is reported."""

    NONE = 0
    MISSING = 1
    NEGATIVE = 2
    OUT_OF_RANGE = 3

    def explanation(self, name: str, place: str = "", contents: str = "") -> str:
        if self is Fault.MISSING:
            return (
                f"`{name}` compares a missing value{place}, or uses it as a condition, so that it "
                f"would count as one of the outcomes.{contents} Remove such rows, give them weight "
                "0, or test for them with `jnp.isnan`."
            )
        if self is Fault.NEGATIVE:
            return (
                f"`{name}` indexes out of range{place}, with a negative code, which JAX would "
                f"count from the end.{contents} pandas gives -1 to a missing or unseen level: "
                "remove such rows, or mask the value with `jnp.where`. To count from the end on "
                "purpose, write `a[i % len(a)]`."
            )
        return (
            f"`{name}` indexes out of range{place}, which JAX would silently clamp or drop."
            f"{contents} Codes must run from 0 to one less than the length of what they index, or "
            "than the number of classes of `one_hot`."
        )


def has_indexing(jaxpr: Jaxpr) -> bool:
    is_found = any(_is_unchecked(eqn) or is_one_hot(eqn) for eqn in equations(jaxpr))
    return is_found or bool(wrappings(jaxpr))


def compared_inputs(jaxpr: Jaxpr, parameters: int, in_products: bool) -> list[int]:
    """The inputs after the parameters whose NaN could decide something, counted from the first.

    Unless `in_products`, it is not followed through a product with the parameters, where it would
    spoil the gradient and so be noticed. That spares a pass over a design matrix.
    """
    deciding = {id(eqn) for eqn in jaxpr.eqns if any(map(_decides, _with_nested(eqn)))}
    if not deciding:
        return []
    of_params = dependants(jaxpr, jaxpr.invars[:parameters])
    products = (eqn for eqn in differentiated(jaxpr) if eqn.primitive.name == "dot_general")
    noticed = {id(eqn) for eqn in products if eqn.outvars[0] in of_params and not in_products}

    def is_compared(column: Var) -> bool:
        reached = {column}
        for eqn in jaxpr.eqns:
            if id(eqn) not in noticed and not reached.isdisjoint(variables(eqn.invars)):
                if id(eqn) in deciding:
                    return True
                reached.update(eqn.outvars)
        return False

    columns = enumerate(jaxpr.invars[parameters:])
    return [number for number, column in columns if is_float(column) and is_compared(column)]


def has_decisions(jaxpr: Jaxpr) -> bool:
    return any(map(_decides, equations(jaxpr)))


def faults(closed: ClosedJaxpr, parameters: int, has_gap: Any, *args: Array) -> jax.Array:
    """The `Fault` of each number in the result of a jaxpr whose calls have been opened.

    NaN is looked for only where `has_gap`, since a model may guard against one of its own making.
    None stands for nowhere.
    """
    rules = _Faults(closed.jaxpr, parameters, has_gap)
    (result,) = rules.run(closed, _inputs(args, parameters))
    codes = rules.shadow_of(result)
    if has_gap is None:
        return codes
    is_plain_already = (codes == Fault.MISSING) & ~jnp.isfinite(result.value)
    return jnp.where(is_plain_already, _CODE(0), codes)


def suspects(closed: ClosedJaxpr, parameters: int, has_gap: Any, *args: Array) -> jax.Array:
    """The same, whether or not a fault is masked later. Little of the function is needed for it."""
    rules = _Suspects(closed.jaxpr, parameters, has_gap)
    (result,) = rules.run(closed, _inputs(args, parameters))
    return rules.shadow_of(result).max(initial=0)


def _inputs(args: Sequence[Array], parameters: int) -> list[Shadowed]:
    nudged = [jnp.where(leaf == 0, _NOT_ZERO, leaf) for leaf in args[:parameters]]
    return list(map(Shadowed, [*nudged, *args[parameters:]]))


class _Faults(Shadowing):
    def __init__(self, jaxpr: Jaxpr, parameters: int, has_gap: Any) -> None:
        self._has_gap = has_gap
        of_row = dependants_within(jaxpr, jaxpr.invars[parameters:])
        self._wrapping_codes = {id(eqn) for eqn in wrappings(jaxpr) if eqn.outvars[0] in of_row}
        tests = filter(_is_test_for_nan, equations(jaxpr))
        self._tested = {id(eqn.invars[0]) for eqn in tests}

    def blank(self, value: Any) -> jax.Array:
        return jnp.zeros(jnp.shape(value), _CODE)

    def enters(self, eqn: JaxprEqn, inputs: Sequence[Shadowed]) -> bool:
        return _greatest(inputs) is not None or any(map(self._may_arise, _with_nested(eqn)))

    def steered(self, outputs: list[Shadowed], choice: Shadowed) -> list[Shadowed]:
        return [_with_fault(each, _greatest([choice])) for each in outputs]

    def step(self, eqn: JaxprEqn, read: Read) -> list[Shadowed]:
        inputs = list(map(read, eqn.invars))
        values = [each.value for each in inputs]
        results = bind(eqn, values, eqn.params)
        outputs = list(map(Shadowed, results))
        if any(each.shadow is not None for each in inputs):
            outputs = list(map(_with_fault, outputs, self._passed_on(eqn, inputs, results)))
        if self._may_arise(eqn):
            outputs = [_with_fault(each, self._arising(eqn, values)) for each in outputs]
        return outputs

    def _may_arise(self, eqn: JaxprEqn) -> bool:
        looks_for_nan = self._has_gap is not None and _decides(eqn)
        is_index = id(eqn) in self._wrapping_codes or _is_unchecked(eqn) or is_one_hot(eqn)
        return looks_for_nan or is_index

    def _arising(self, eqn: JaxprEqn, values: list[Any]) -> jax.Array | None:
        if id(eqn) in self._wrapping_codes:
            return _coded(values[0], Fault.NEGATIVE)
        if not _decides(eqn):
            return _coded(_out_of_range(eqn, values), Fault.OUT_OF_RANGE)
        pairs = zip(eqn.invars, values)
        gaps = [
            jnp.isnan(x) for atom, x in pairs if is_float(atom) and id(atom) not in self._tested
        ]
        if not is_elementwise(eqn):
            gaps = [_along_its_axes(eqn, each) for each in gaps]
        return _coded(reduce(jnp.logical_or, gaps, jnp.array(False)) & self._has_gap, Fault.MISSING)

    def _passed_on(self, eqn: JaxprEqn, inputs: list[Shadowed], results: list[Any]) -> list[Any]:
        """The faults that the results inherit, in shapes that broadcast to theirs."""
        name = eqn.primitive.name
        if name == "select_n":
            chosen = lax.select_n(inputs[0].value, *map(self.shadow_of, inputs[1:]))
            return [jnp.maximum(chosen, self.shadow_of(inputs[0]))]
        if is_elementwise(eqn):
            inherited = reduce(jnp.maximum, (x.shadow for x in inputs if x.shadow is not None))
            return [jnp.where(self._masked(eqn, inputs), _CODE(0), inherited)]
        if name in REARRANGING:
            return self._rearranged(eqn, inputs)
        if "axes" in eqn.params and len(inputs) == 1:
            return [_along_its_axes(eqn, self.shadow_of(inputs[0]))]
        if name == "dot_general":
            return [_coded(_meets_a_number(eqn, inputs), _greatest(inputs))]
        if name.startswith("scatter") and inputs[1].shadow is not None:
            misplaced = jnp.max(inputs[1].shadow, axis=-1)
            others = self._by_poisoning(eqn, [inputs[0], Shadowed(inputs[1].value), inputs[2]])
            return [jnp.maximum(others[0], _of_writes(eqn, misplaced, inputs[2].value))]
        return self._by_poisoning(eqn, inputs)

    def _masked(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> Any:
        """Where one sound operand settles the result, as 0 does in a product."""
        name = eqn.primitive.name
        is_logic = name in ("and", "or") and aval(eqn.outvars[0]).dtype == bool
        if name != "mul" and not is_logic:
            return False
        settling = [
            (mask.value == (name == "or")) & (self.shadow_of(mask) == 0)
            for mask, other in (inputs, inputs[::-1])
            if other.shadow is not None
        ]
        return reduce(jnp.logical_or, settling)

    def _rearranged(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> list[jax.Array]:
        moved = REARRANGING[eqn.primitive.name] or len(inputs)
        indices = inputs[moved:]
        params = eqn.params | ({"fill_value": 0} if "fill_value" in eqn.params else {})
        operands = [*map(self.shadow_of, inputs[:moved]), *(each.value for each in indices)]
        outputs = bind(eqn, operands, params)
        of_indices = _greatest(indices)
        if of_indices is None:
            return outputs
        if eqn.primitive.name == "gather":
            by_slice = self.shadow_of(indices[0]).max(axis=-1)
            of_indices = jnp.expand_dims(by_slice, eqn.params["dimension_numbers"].offset_dims)
        return [jnp.maximum(outputs[0], of_indices)]

    def _by_poisoning(self, eqn: JaxprEqn, inputs: list[Shadowed]) -> list[Any]:
        """For any other operation: NaN shows where floats go, and the rest go everywhere."""
        fault = _greatest(inputs)
        if fault is None:
            return [_CODE(0)] * len(eqn.outvars)
        faulty = [atom for atom, each in zip(eqn.invars, inputs) if each.shadow is not None]
        if not all(map(is_float, faulty)) or eqn.primitive.name in ("sort", "top_k"):
            return [fault] * len(eqn.outvars)
        poisoned = [x if s is None else jnp.where(s > 0, jnp.nan, x) for x, s in inputs]
        return [
            _coded(jnp.isnan(result), fault) if is_float(variable) else fault
            for variable, result in zip(eqn.outvars, bind(eqn, poisoned, eqn.params))
        ]


def _coded(where: Any, fault: Any) -> jax.Array:
    return jnp.asarray(where, _CODE) * jnp.asarray(fault, _CODE)  # NumPy's `where` is slower


class _Suspects(_Faults):
    def _passed_on(self, eqn: JaxprEqn, inputs: list[Shadowed], results: list[Any]) -> list[Any]:
        return [_greatest(inputs)] * len(results)


def _with_fault(item: Shadowed, fault: jax.Array | None) -> Shadowed:
    if fault is None:
        return item
    fault = jnp.broadcast_to(fault, jnp.shape(item.value))
    return Shadowed(item.value, fault if item.shadow is None else jnp.maximum(item.shadow, fault))


def _greatest(items: Sequence[Shadowed]) -> jax.Array | None:
    each = [jnp.max(item.shadow, initial=0) for item in items if item.shadow is not None]
    return reduce(jnp.maximum, each) if each else None


def _along_its_axes(eqn: JaxprEqn, marks: jax.Array) -> jax.Array:
    """The greatest mark among the numbers that each result of a reduction or a sort comes from."""
    if "axes" in eqn.params:
        return jnp.max(marks, axis=tuple(eqn.params["axes"]), initial=0)
    return jnp.max(marks, axis=eqn.params.get("dimension"), keepdims=marks.ndim > 0, initial=0)


def _meets_a_number(eqn: JaxprEqn, inputs: list[Shadowed]) -> jax.Array:
    """Where a product of matrices multiplies something faulty by what is not a sound zero."""
    met = []
    for side, (factor, other) in enumerate((inputs, inputs[::-1])):
        if factor.shadow is not None:
            present = (other.value != 0) | (other.shadow is not None and other.shadow > 0)
            left = jnp.asarray(factor.shadow, float)
            right = jnp.asarray(present, float)
            operands = (right, left) if side else (left, right)
            met.append(lax.dot_general(*operands, eqn.params["dimension_numbers"]) > 0)
    return reduce(jnp.logical_or, met)


def _out_of_range(eqn: JaxprEqn, values: list[Any]) -> jax.Array:
    """Which results have used an index that is, in a shape that broadcasts to theirs."""
    name = eqn.primitive.name
    result = aval(eqn.outvars[0])
    shape = aval(eqn.invars[0]).shape
    if is_one_hot(eqn):
        classes = result.size // max(aval(eqn.invars[0]).size, 1)
        unseen = ~((values[0] >= 0) & (values[0] < classes) & (values[0] % 1 == 0))
        return unseen[..., None] if result.shape[:-1] == shape else unseen.any()
    if name.startswith("dynamic"):
        sizes = eqn.params.get("slice_sizes") or aval(eqn.invars[1]).shape
        starts = values[len(values) - len(shape) :]
        outside = [(k < 0) | (k > n - size) for k, n, size in zip(starts, shape, sizes)]
        return reduce(jnp.logical_or, outside, jnp.array(False))
    numbers = eqn.params["dimension_numbers"]
    if name == "gather":
        room = np.subtract(shape, eqn.params["slice_sizes"])[list(numbers.start_index_map)]
        outside = ((values[1] < 0) | (values[1] > room.astype(int))).any(axis=-1)
        return jnp.expand_dims(outside, numbers.offset_dims)
    counted = _counted_writes(eqn, values[2]).astype(int)
    written = lax.scatter_add(jnp.zeros(shape, int), values[1], counted, numbers)
    return written.sum() != counted.sum()


def _counted_writes(eqn: JaxprEqn, updates: jax.Array) -> jax.Array:
    """To add zero is to write nothing."""
    return (updates != 0) | (eqn.primitive.name != "scatter-add")


def _of_writes(eqn: JaxprEqn, by_window: jax.Array, updates: jax.Array) -> jax.Array:
    spread = jnp.expand_dims(by_window, eqn.params["dimension_numbers"].update_window_dims)
    return jnp.max(_coded(_counted_writes(eqn, updates), spread), initial=0)


def _is_unchecked(eqn: JaxprEqn) -> bool:
    """Whether `eqn` would move an index into range or drop it, and the user has not asked for that.

    Writes of integers are left alone, since `nonzero`, `repeat` and their like drop some by design.
    """
    name = eqn.primitive.name
    mode = eqn.params.get("mode")
    if mode == lax.GatherScatterMode.CLIP:
        return False
    if name.startswith("scatter") or name == "dynamic_update_slice":
        return is_float(eqn.outvars[0])
    if name == "gather" and mode == lax.GatherScatterMode.FILL_OR_DROP:
        return _is_default_fill(eqn.params["fill_value"], aval(eqn.outvars[0]).dtype)
    return name in ("gather", "dynamic_slice")


def _is_default_fill(fill: Any, dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return bool(fill == np.iinfo(dtype).min)
    return bool(fill != fill)


def _decides(eqn: JaxprEqn) -> bool:
    """Whether `eqn` turns a float into an outcome, other than by asking if it is a number."""
    name = eqn.primitive.name
    if not eqn.invars or not is_float(eqn.invars[0]):
        return False
    if name == "convert_element_type":
        return np.dtype(eqn.params["new_dtype"]).kind in "biu"
    if name in COMPARISONS:
        literals = (atom.val for atom in eqn.invars if isinstance(atom, Literal))
        return eqn.invars[0] is not eqn.invars[1] and not any(np.isinf(x).any() for x in literals)
    return name in ("argmax", "argmin", "sort")


def _is_test_for_nan(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name == "is_finite" or (name == "ne" and eqn.invars[0] is eqn.invars[1])


def _with_nested(eqn: JaxprEqn) -> list[JaxprEqn]:
    return [eqn, *(each for body in jaxprs_in_params(eqn.params) for each in equations(body))]
