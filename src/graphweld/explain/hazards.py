"""What float16 does to each operation on its own, when it is given exact operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphweld import ops
from graphweld.errors import Origin, RunError
from graphweld.explain.alignment import distance
from graphweld.explain.recording import MOVES, Reference, place, sizes_of
from graphweld.ir import Array, Graph, Node, Value
from graphweld.ir.types import F16, F32, FLOATS

_HALF = np.finfo(F16)
_NOTABLE = 2.0**-7  # of a result's largest value: sixteen times what rounding it costs
_SUMS = (ops.add, ops.sub, ops.reduce, ops.cumulate, ops.matmul, ops.conv, ops.pool)


@dataclass(frozen=True)
class Hazard:
    kind: str  # "overflow", "underflow", "cancellation", or else "rounding"
    where: Origin
    error: float  # of this operation alone, relative to its largest result
    detail: str


def survey(
    graph: Graph, inputs: Mapping[str, Array], rounds: Callable[[Node], bool]
) -> tuple[list[Array], dict[Node, Hazard]]:
    """The results in float64, and the worst that float16 does to each node that `rounds`, in the order of the run."""
    recorder = _HazardRecorder(sizes_of(graph, inputs), rounds, dict(zip(graph.body.params, graph.input_names)))
    return recorder.run(graph.body, [inputs[name] for name in graph.input_names]), recorder.hazards


def halved(array: Array) -> Array:
    """Floats rounded to float16, and held in float32."""
    with np.errstate(all="ignore"):
        return array.astype(F16).astype(F32) if array.dtype in FLOATS else array


def _shortened(array: Array) -> Array:
    """Floats rounded as by a float16 whose exponent had no limits."""
    if array.dtype not in FLOATS:
        return array
    fraction, exponent = np.frexp(array.astype(np.float64))
    return np.asarray(np.ldexp(halved(np.asarray(fraction)).astype(np.float64), exponent))


class _HazardRecorder(Reference):
    def __init__(self, sizes: dict[str, int], rounds: Callable[[Node], bool], inputs: Mapping[Value, str]) -> None:
        super().__init__("float64", sizes)
        self.hazards: dict[Node, Hazard] = {}
        self._rounds, self._inputs = rounds, inputs

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        exact = super().run_node(node, operands)
        if node.outputs and not node.regions and self._rounds(node):
            hazard = self._judge(node, operands, exact)
            if node not in self.hazards or hazard.error > self.hazards[node].error:
                self.hazards[node] = hazard
        return exact

    def _error(
        self, node: Node, operands: Sequence[Array], exact: Sequence[Array], rounding: Callable[[Array], Array]
    ) -> float:
        try:
            results = super().run_node(node, [rounding(array) for array in operands])
        except RunError:
            return math.inf
        return max(distance(rounding(result), wanted) for result, wanted in zip(results, exact))

    def _judge(self, node: Node, operands: Sequence[Array], exact: Sequence[Array]) -> Hazard:
        where, error = place(node), self._error(node, operands, exact, halved)
        if error > _NOTABLE:
            named = [*zip(map(self._describe, node.inputs), operands), *(("its result", array) for array in exact)]
            floats = [(name, array[np.isfinite(array)]) for name, array in named if array.dtype in FLOATS]
            for name, array in floats:
                if np.isinf(halved(array)).any():
                    extreme = float(array[np.abs(array).argmax()])
                    return Hazard("overflow", where, error, f"{name} reaches {extreme:.3g}, and float16 ends at 65504")
            tiny = [(name, np.abs(array[(array != 0) & (np.abs(array) < _HALF.tiny)])) for name, array in floats]
            tiny = [(name, array) for name, array in tiny if array.size]
            if tiny and self._error(node, operands, exact, _shortened) < error / 2:
                name, array = min(tiny, key=lambda item: float(np.median(item[1])))
                detail = f"{name} falls to {float(np.median(array)):.3g}, and float16 loses digits below 6.1e-05"
                return Hazard("underflow", where, error, detail)
            if _sums(node) and all(array.dtype in FLOATS for array in exact):
                largest = max((float(np.abs(array).max(initial=0)) for _, array in floats[: len(operands)]), default=0)
                detail = f"the result depends on small differences between numbers of up to {largest:.3g}"
                return Hazard("cancellation", where, error, detail)
        size = "changes" if math.isinf(error) else f"moves by {error:.1e} of its largest value"
        return Hazard("rounding", where, error, f"with exact operands rounded to float16, its result {size}")

    def _describe(self, value: Value) -> str:
        while value.node and value.node.op in (*MOVES, ops.cast):
            value = value.node.inputs[0]
        node = value.node
        name = (
            (node.attrs["name"] if node.op is ops.constant else node.origin.name) if node else self._inputs.get(value)
        )
        return f"its operand {name!r}" if name else "a constant" if value.made_by(ops.constant) else "an operand"


def _sums(node: Node) -> bool:
    if isinstance(node.op, ops.Composite):
        return any(map(_sums, node.op.decomposition(*(value.type for value in node.inputs), **node.attrs).nodes))
    return node.op in _SUMS
