"""Checking compiled results against the interpreter, with an allowance for near ties.

Rounding can swap two nearly equal keys of a sort, or move a value across a threshold, and so change a result by any
amount. No tolerance on the outputs tells that from a fault. So, when results differ, the graph is compiled again with
the operands of every such decision as outputs. If each agrees with the interpreter's, the interpreter repeats the run
and makes its own decisions on the compiled operands. The compiled results must then agree with that run.
A kernel may quantise by other arithmetic than the interpreter's, so its codes are taken too, if only ties differ.

A deep network can also magnify rounding past the tolerance. Both sides are then judged against a run in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graphweld import ops
from graphweld.errors import Error, Origin
from graphweld.explain.comparison import NARROW_TOLERANCE, TOLERANCE, relative_error, weakness
from graphweld.explain.quantization import differs_by_ties, is_quantized
from graphweld.interpreter import COARSE, Interpreter, interpret
from graphweld.ir import Array, Builder, Graph, Node, Value
from graphweld.ir.arguments import match_arguments
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import F32, FLOATS, NARROW_FLOATS

Compiler = Callable[[Graph], Callable[..., Sequence[Array]]]

_ROUNDINGS = (ops.floor, ops.ceil, ops.trunc, ops.round)
_LEEWAY = 3  # two right orders of summation differ by about this factor in their errors


@dataclass(frozen=True)
class Difference:
    name: str
    written: bool  # an input that the model writes to, not an output
    error: float | None  # None for a result made of random numbers
    tolerance: float
    by_float64: bool = False  # it is beyond the tolerance, but about as near to float64 as the interpreter's

    @property
    def ok(self) -> bool:
        return self.error is None or self.error <= self.tolerance or self.by_float64


@dataclass(frozen=True)
class Verdict:
    differences: Sequence[Difference]
    warnings: Sequence[str]
    near_ties: Sequence[Origin] = ()  # the decisions that rounding changed, if the results agree only for that reason
    unfolded: bool = False  # constants were also passed as inputs, since folding alone gave some result

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)


def run_on_copies(graph: Graph, run: Callable[..., Sequence[Array]], inputs: Mapping[str, Array]) -> list[Array]:
    """The outputs, then the new values of the written inputs. `inputs` stays as it is."""
    own = {name: array.copy() if name in graph.written else array for name, array in inputs.items()}
    return [*run(own), *(own[name] for name in graph.written)]


def check(
    graph: Graph, inputs: Mapping[str, Array], results: Sequence[Array], compile: Compiler, precision: str = "default"
) -> Verdict:
    """Judges `results`, which `run_on_copies` got from `compile(graph)`."""
    verdict = _judge(graph, inputs, results, compile, precision)
    if not verdict.ok or not (constants := _folded_constants(graph)):
        return verdict
    graph, values = _as_inputs(graph, constants)
    inputs = {**inputs, **values}
    again = _judge(graph, inputs, run_on_copies(graph, compile(graph), inputs), compile, precision)
    worse = [max(pair, key=lambda d: (not d.ok, d.error or 0)) for pair in zip(verdict.differences, again.differences)]
    return Verdict(worse, verdict.warnings, list(dict.fromkeys([*verdict.near_ties, *again.near_ties])), unfolded=True)


def _folded_constants(graph: Graph) -> list[Node]:
    """The constants behind the results that no input reaches: the weights, or the literals if there are none."""
    varying = _downstream(graph, lambda node: not node.is_repeatable, set(graph.body.params))
    needed = {value for value in graph.body.results if value not in varying and not _is_given(value)}
    for node in reversed(graph.body.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    constants = [node for node in graph.body.nodes if node.op is ops.constant and node.output in needed]
    return [node for node in constants if node.attrs["name"] is not None] or constants


def _as_inputs(graph: Graph, constants: Sequence[Node]) -> tuple[Graph, dict[str, Array]]:
    """A graph that takes those constants as further inputs, and their values."""
    values = {f"constant {at}": node.attrs["value"] for at, node in enumerate(constants)}
    with Builder() as builder:
        arguments = [builder.parameter(param.type) for param in graph.body.params]
        lifted = {node: [builder.parameter(node.output.type)] for node in constants}
        body = builder.finish(inline(graph.body, arguments, lambda node, xs: lifted.get(node) or copy_node(node, xs)))
    return replace(graph, body=body, input_names=(*graph.input_names, *values)), values


def _judge(
    graph: Graph, inputs: Mapping[str, Array], results: Sequence[Array], compile: Compiler, precision: str
) -> Verdict:
    names = (*graph.output_names, *graph.written)
    random = _downstream(graph, lambda node: not node.is_repeatable)
    tolerance = _tolerances(graph)
    if precision in COARSE:  # compiled code rounds fewer operands than the interpreter, so neither is the reference
        precision, tolerance = "default", _coarse_tolerances(graph, inputs, random, precision)

    def differences(expected: Sequence[Array]) -> list[Difference]:
        return [
            Difference(name, at >= len(graph.outputs), None if v in random else relative_error(a, b), tolerance(v))
            for at, (name, v, a, b) in enumerate(zip(names, graph.body.results, results, expected, strict=True))
        ]

    expected = run_on_copies(graph, lambda own: interpret(graph, own, precision=precision), inputs)
    warnings = [
        f"{name} is random, so it is not compared" if value in random else f"{name} {why}, which proves little"
        for name, value, array in zip(names, graph.body.results, expected)
        if (why := weakness(array)) or value in random
    ]
    verdict = Verdict(_with_float64(graph, inputs, results, expected, differences(expected)), warnings)
    # Float64 moves ties too, and so would excuse a fault as large as the noise of quantisation.
    is_doubtful = is_quantized(graph) and any(difference.by_float64 for difference in verdict.differences)
    if (verdict.ok and not is_doubtful) or not (decisions := [node for node in graph.body.nodes if _decides(node)]):
        return verdict
    operands = [value for node in decisions for value in node.inputs if value.dtype in FLOATS]
    operands += [node.output for node in decisions if node.op is ops.quantize]
    operands = [value for value in dict.fromkeys(operands) if value not in random and not _is_given(value)]
    arrays, sizes = match_arguments(graph.inputs, (), [inputs])
    try:
        replay = _Replay(precision, sizes, decisions, _observe(graph, operands, compile, inputs), tolerance)
        excused = Verdict(differences(replay.run(graph.body, arrays)), warnings, replay.changed)
    except Error:
        return verdict
    return excused if excused.ok and replay.changed and not replay.strayed else verdict


def _with_float64(
    graph: Graph,
    inputs: Mapping[str, Array],
    results: Sequence[Array],
    expected: Sequence[Array],
    differences: list[Difference],
) -> list[Difference]:
    """Excuses small differences that float32 explains. A run in float64 would skip any rounding to 16 bits."""
    rounded = _downstream(graph, lambda node: bool(node.inputs) and any(v.dtype in NARROW_FLOATS for v in node.outputs))
    doubtful = [
        not difference.ok and (difference.error or 0) <= NARROW_TOLERANCE and value not in rounded
        for difference, value in zip(differences, graph.body.results)
    ]
    if not any(doubtful):
        return differences
    arrays, sizes = match_arguments(graph.inputs, (), [inputs])
    try:
        exact = Interpreter("float64", sizes).run(graph.body, arrays)
    except Error:
        return differences
    return [
        replace(difference, by_float64=is_doubtful and _is_as_near(*trio))
        for difference, is_doubtful, *trio in zip(differences, doubtful, results, expected, exact)
    ]


def _is_as_near(actual: Array, expected: Array, exact: Array) -> bool:
    """On average too, or one element at which float64 decides differently would excuse all the others."""
    if not relative_error(actual, exact) <= _LEEWAY * relative_error(expected, exact) < math.inf:
        return False
    finite = np.isfinite(exact)
    ours, theirs = (np.abs(array[finite] - exact[finite]).sum() for array in (actual, expected))
    return bool(ours <= _LEEWAY * theirs)


def _downstream(graph: Graph, starts: Callable[[Node], bool], among: set[Value] | None = None) -> set[Value]:
    """The results of the nodes that `starts` picks, the values `among`, and all that is computed from either."""
    found = set(among or ())
    for node in graph.body.nodes:
        if starts(node) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _tolerances(graph: Graph) -> Callable[[Value], float]:
    """A result that passed through 16 bits is no more exact for being widened afterwards."""
    varying = _downstream(graph, lambda node: False, set(graph.body.params))
    narrow = _downstream(graph, lambda node: any(v in varying and v.dtype in NARROW_FLOATS for v in node.outputs))

    def tolerance(value: Value) -> float:
        if value.dtype not in FLOATS:
            return 0.0
        return NARROW_TOLERANCE if value in narrow or value.dtype in NARROW_FLOATS else TOLERANCE

    return tolerance


def _coarse_tolerances(
    graph: Graph, inputs: Mapping[str, Array], random: set[Value], precision: str
) -> Callable[[Value], float]:
    """A few times the error of rounding the operands of every product."""
    runs = [run_on_copies(graph, partial(interpret, graph, precision=p), inputs) for p in (precision, "default")]
    pairs = [pair for v, *pair in zip(graph.body.results, *runs) if v.dtype in FLOATS and v not in random]
    error = max((relative_error(*pair) for pair in pairs), default=NARROW_TOLERANCE)
    allowed = min(max(_LEEWAY * error, NARROW_TOLERANCE), 10 * NARROW_TOLERANCE)
    return lambda value: allowed if value.dtype in FLOATS else 0.0


def _decides(node: Node) -> bool:
    """Whether the node's results can jump when a floating-point operand changes a little."""
    if isinstance(node.op, ops.Composite):
        return any(map(_decides, node.op.decomposition(*(value.type for value in node.inputs), **node.attrs).nodes))
    if node.regions or node.op is ops.bitcast or not node.inputs or node.inputs[0].dtype not in FLOATS:
        return False
    return node.op in _ROUNDINGS or any(value.dtype not in FLOATS for value in node.outputs)


def _is_given(value: Value) -> bool:
    """Whether the value is an input or a constant, which both sides have exactly."""
    while node := value.made_by(ops.broadcast, ops.reshape):
        value = node.inputs[0]
    return value.node is None or value.node.op is ops.constant


def _observe(
    graph: Graph, values: Sequence[Value], compile: Compiler, inputs: Mapping[str, Array]
) -> dict[Value, Array]:
    """What compiled code computes for intermediate values. The results stay, so that the code changes little."""
    copies: dict[Value, Value] = {}

    def visit(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        copies.update(zip(node.outputs, copy_node(node, operands)))
        return [copies[value] for value in node.outputs]

    with Builder() as builder:
        results = inline(graph.body, [builder.parameter(param.type) for param in graph.body.params], visit)
        seen = [ops.cast(copies[v], F32) if v.dtype in NARROW_FLOATS else copies[v] for v in values]
        body = builder.finish([*seen, *results])
    probe = replace(graph, body=body, output_names=tuple(map(str, range(len(body.results)))), written=())
    return dict(zip(values, compile(probe)(inputs)))


class _Replay(Interpreter):
    """An interpreter whose decisions take the operands that compiled code had."""

    def __init__(
        self,
        precision: str,
        sizes: dict[str, int],
        decisions: Sequence[Node],
        compiled: Mapping[Value, Array],
        tolerance: Callable[[Value], float],
    ) -> None:
        super().__init__(precision, sizes)
        self.decisions, self.compiled, self.tolerance = set(decisions), compiled, tolerance
        self.changed: list[Origin] = []
        self.strayed = False

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        own = super().run_node(node, operands)
        if node not in self.decisions:
            return own
        theirs = [self.compiled.get(value, array) for value, array in zip(node.inputs, operands)]
        if any(relative_error(a, b) > self.tolerance(value) for value, a, b in zip(node.inputs, theirs, operands)):
            self.strayed = True
            return own
        results = super().run_node(node, [np.asarray(a, b.dtype) for a, b in zip(theirs, operands)])
        if node.op is ops.quantize and (codes := self.compiled.get(node.output)) is not None:
            x, *rest = theirs
            if differs_by_ties(codes, lambda x: Interpreter.run_node(self, node, [x, *rest])[0], x, TOLERANCE):
                results = [codes]
        jumped = any(relative_error(a, b) > self.tolerance(value) for value, a, b in zip(node.outputs, results, own))
        if jumped or (node.op in (*_ROUNDINGS, ops.round_blocks) and relative_error(results[0], own[0])):
            self.changed.append(node.origin if any(node.origin) else Origin(operation=node.op.name))
        return results
