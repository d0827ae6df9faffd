"""Running a jaxpr with NumPy, so that a small problem need not wait for the compiler.

A jaxpr is lowered once to a flat list of NumPy calls. Calls are inlined, repeats are shared,
constants are folded, and a broadcast stays virtual until something needs the whole array.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from ..common import Shape
from ..tracing.jaxprs import CALLS, aval, scan_counts
from ..tracing.thresholds import left_to_xla
from ..tracing.understood import is_understood
from .elementwise import Operation, elementwise
from .structural import STRUCTURAL

# Gives the outputs of an equation that has no NumPy rule, from its operands.
Fallback = Callable[[JaxprEqn], Operation]
Lowered = Callable[..., list[np.ndarray]]

_IDENTITIES = {"copy", "stop_gradient", "optimization_barrier", "name"}


class _Value(NamedTuple):
    node: int
    held: Shape  # as it is stored, which broadcasts to the variable's own shape


class _Node(NamedTuple):
    operation: Operation | None  # None for an argument or a constant
    inputs: tuple[int, ...] = ()


def lower(closed: ClosedJaxpr, fallback: Fallback) -> Lowered:
    """A function from NumPy arguments to a list of results, which must not be written to."""
    graph = _Graph(fallback)
    arguments = [graph.add(_Node(None), getattr(each, "shape", ())) for each in closed.in_avals]
    results = graph.call(closed, arguments)
    outputs = [graph.whole(value, each.shape) for value, each in zip(results, closed.out_avals)]
    return _schedule(graph, len(arguments), [value.node for value in outputs])


class _Graph:
    def __init__(self, fallback: Fallback) -> None:
        self.nodes: list[_Node] = []
        self.constants: dict[int, Any] = {}
        self._known: dict[Hashable, _Value] = {}
        self._fallback = fallback
        self._left_to_xla: set[Var] = set()

    def add(self, node: _Node, held: Shape) -> _Value:
        self.nodes.append(node)
        return _Value(len(self.nodes) - 1, held)

    def _apply(
        self, key: Hashable, operation: Operation, inputs: Sequence[_Value], held: Shape
    ) -> _Value:
        nodes = tuple(value.node for value in inputs)
        if (key, nodes) not in self._known:
            self._known[key, nodes] = self.add(_Node(operation, nodes), held)
        return self._known[key, nodes]

    def _constant(self, value: Any, variable: Var | Literal) -> _Value:
        shape = aval(variable).shape
        dtype = aval(variable).dtype
        if _is_native(variable):
            value = np.asarray(value, dtype)[()]
        key = (dtype, value.tobytes()) if isinstance(value, np.generic) else object()
        if key not in self._known:
            self._known[key] = self.add(_Node(None), shape)
            self.constants[self._known[key].node] = value
        return self._known[key]

    def whole(self, value: _Value, shape: Shape) -> _Value:
        if value.held == shape:
            return value
        return self._apply(shape, partial(np.full, shape), [value], shape)

    def call(self, body: ClosedJaxpr | Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())
        values = dict(zip(jaxpr.invars, arguments))
        values.update(zip(jaxpr.constvars, map(self._constant, consts, jaxpr.constvars)))
        self._left_to_xla |= left_to_xla(jaxpr)

        def read(atom: Var | Literal) -> _Value:
            return self._constant(atom.val, atom) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.call(eqn.params[CALLS[name]], inputs)
        if name == "custom_linear_solve":
            lengths = eqn.params["const_lengths"]
            own = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.call(eqn.params["jaxprs"].solve, own + inputs[sum(lengths) :])
        if name in _IDENTITIES or (
            name == "convert_element_type" and aval(eqn.invars[0]).dtype == eqn.params["new_dtype"]
        ):
            return inputs
        key = (eqn.primitive, *eqn.params.items())
        operation = None
        if self._is_for_numpy(eqn):
            if name == "broadcast_in_dim":
                return [self._broadcast(eqn, *inputs)]
            operation = elementwise(eqn)
            if operation:
                held = np.broadcast_shapes(*(value.held for value in inputs))
                return [self._apply(key, operation, inputs, held)]
            if name in STRUCTURAL:
                operation = STRUCTURAL[name](eqn)
            elif name in _CONTROL_FLOW:
                operation = _CONTROL_FLOW[name](eqn, self._fallback)
        inputs = [self.whole(value, aval(atom).shape) for value, atom in zip(inputs, eqn.invars)]
        shapes = [aval(variable).shape for variable in eqn.outvars]
        if operation and not eqn.primitive.multiple_results:
            return [self._apply(key, operation, inputs, *shapes)]
        results = [self._apply((key, "all"), operation or self._fallback(eqn), inputs, ())]
        return [self._apply(k, itemgetter(k), results, shape) for k, shape in enumerate(shapes)]

    def _is_for_numpy(self, eqn: JaxprEqn) -> bool:
        if not eqn.outvars or eqn.outvars[0] in self._left_to_xla:
            return False
        return is_understood(eqn) and all(map(_is_native, [*eqn.invars, *eqn.outvars]))

    def _broadcast(self, eqn: JaxprEqn, value: _Value) -> _Value:
        if not value.held:
            return value
        axes = eqn.params["broadcast_dimensions"]
        sizes = dict(zip(axes, value.held))
        order = tuple(np.argsort(axes).tolist())
        held = tuple(sizes.get(axis, 1) for axis in range(len(eqn.params["shape"])))
        if list(axes) != sorted(axes):
            value = self._apply(("order", order), methodcaller("transpose", order), [value], ())
        return self._apply(("reshape", held), methodcaller("reshape", held), [value], held)


def _schedule(graph: _Graph, arguments: int, outputs: list[int]) -> Lowered:
    """Drop what is unused, fold what is constant, and let each result replace a finished one."""
    last_use = dict.fromkeys(outputs, len(graph.nodes))
    for number in reversed(range(len(graph.nodes))):
        if number in last_use:
            for source in graph.nodes[number].inputs:
                last_use.setdefault(source, number)

    constants = graph.constants
    slots = {number: number for number in range(arguments)}
    initial: list[Any] = [None] * arguments
    spare: list[int] = []

    def reader(nodes: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
        for node in nodes:
            if node not in slots:
                slots[node] = len(initial)
                initial.append(constants[node])
        places = [slots[node] for node in nodes]
        if len(places) > 1:
            return itemgetter(*places)
        return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))

    steps = []
    for number, (operation, inputs) in enumerate(graph.nodes):
        if operation is None or number not in last_use:
            continue
        if all(source in constants for source in inputs):
            constants[number] = operation(*(constants[source] for source in inputs))
            continue
        read = reader(inputs)
        spare += {slots[s] for s in inputs if last_use[s] == number and s not in constants}
        if not spare:
            spare.append(len(initial))
            initial.append(None)
        slots[number] = spare.pop()
        steps.append((operation, read, slots[number]))
    return partial(_run, steps, reader(outputs), initial[arguments:])


def _run(
    steps: Sequence[tuple[Operation, Operation, int]],
    results: Operation,
    initial: list[Any],
    *arguments: np.ndarray,
) -> list[np.ndarray]:
    values = [*arguments, *initial]
    for operation, read, slot in steps:
        values[slot] = operation(*read(values))
    return list(results(values))


def _cond(eqn: JaxprEqn, fallback: Fallback) -> Operation:
    branches = eqn.params["branches"]
    branch = cache(lambda index: lower(branches[min(max(index, 0), len(branches) - 1)], fallback))
    return lambda index, *operands: branch(int(index))(*operands)


def _scan(eqn: JaxprEqn, fallback: Fallback) -> Operation:
    closed = eqn.params["jaxpr"]
    turns = range(eqn.params["length"])
    body = lower(closed, fallback)
    fixed, carried = scan_counts(eqn)

    def scan(*operands: np.ndarray) -> list[np.ndarray]:
        carry = list(operands[fixed:][:carried])
        sequences = operands[fixed + carried :]
        stacks = [np.empty(each.shape, each.dtype) for each in map(aval, eqn.outvars[carried:])]
        for turn in reversed(turns) if eqn.params["reverse"] else turns:
            results = body(*operands[:fixed], *carry, *(sequence[turn] for sequence in sequences))
            carry = results[:carried]
            for stack, result in zip(stacks, results[carried:]):
                stack[turn] = result
        return carry + stacks

    return scan


_CONTROL_FLOW = {"cond": _cond, "scan": _scan}


def _is_native(atom: Var | Literal) -> bool:
    """Whether NumPy computes with this type, as it does not with random keys or bfloat16."""
    dtype = aval(atom).dtype
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"
