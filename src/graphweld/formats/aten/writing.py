"""The boundary of a written PyTorch program: its weights, its outputs, and what it writes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from graphweld import ops
from graphweld.formats import stand_ins
from graphweld.formats.aten.emission import Call, literal
from graphweld.formats.writing import Dialect, Names, Written, legalize, weight_name, weights_beside
from graphweld.formats.writing.emitter import Emitter
from graphweld.formats.writing.legalization import with_large_constants_named
from graphweld.ir import Array, Graph, Node, TensorType, Value


class AtenWriter(Emitter):
    def __init__(self, graph: Graph, dialect: Dialect, names: Names, path: Path | None) -> None:
        # Unused weights are declared too, so that the source's file of weights fits what is written.
        # A compressed weight is written as its parts instead.
        compressed = {node.attrs["name"] for node in graph.body.nodes if node.op is ops.compressed_weight}
        self.arrays, self.path = {name: a for name, a in graph.weights.items() if name not in compressed}, path
        self.constants = {name: TensorType(a.shape, a.dtype) for name, a in self.arrays.items()} | graph.missing
        graph = legalize(with_large_constants_named(graph) if path else graph, dialect)
        self.constants |= graph.weight_types
        self.arrays |= graph.weights
        super().__init__(graph, dialect, names)
        self.lines: list[str] = []

    @abstractmethod
    def call(self, call: Call, results: Sequence[Value]) -> None:
        """Writes a call, naming its results with `define` once its arguments are written."""

    def emit(self, node: Node) -> None:
        if (call := self.dialect.emit(self, node, node.inputs)) is not None:
            self.call(call, [*node.outputs, *map(Value, call.unused)])

    def literal(self, array: Array) -> str:
        return self.use(self.made_by(literal(array), TensorType(array.shape, array.dtype)))

    def made_by(self, call: Call, type: TensorType, name: str | None = None) -> Value:
        result = Value(type)
        if name is not None:
            self.wanted[result] = name
        self.call(call, [result])
        return result

    def body(self, inputs: Sequence[str], weights: dict[str, str], outputs: Sequence[str]) -> list[Value]:
        """Writes the nodes, given the identifiers of the boundary, and returns the outputs."""
        graph, count = self.graph, len(outputs)
        for node in graph.body.nodes:
            if (name := weight_name(node)) is not None:
                self.bound[node.output] = weights[name]
        given = dict(zip(graph.inputs, inputs))
        inputs = [weights[name] if name in graph.state else given[name] for name in graph.input_names]
        self.learn_sizes(list(zip(inputs, graph.body.params)))
        results = list(graph.body.results)
        # A result that may share an input's memory is copied before any input is written.
        is_shared = [bool(graph.written) and not _is_fresh(value) for value in results]
        self.claim_outputs([(name, x) for name, x, shared in zip(outputs, results, is_shared) if not shared])
        self.run(graph.body, inputs)
        for at, value in enumerate(results):
            name = outputs[at] if at < count else None
            if is_shared[at] or name not in (None, self.use(value)):
                results[at] = self.made_by(Call("clone.default", value, memory_format=None), value.type, name)
        params = dict(zip(graph.input_names, graph.body.params))
        for name, value in zip(graph.written, results[count:]):
            self.made_by(Call("copy_.default", params[name], value, False), value.type)
        return results[:count]

    def finish(self, text: str, stored_as: dict[str, str]) -> Written:
        weights = {stored_as[name]: array for name, array in self.arrays.items()}
        return weights_beside(self.graph, stand_ins.comment(self.graph, "#") + text, weights, self.path)


def _is_fresh(value: Value) -> bool:
    return value.node is not None and isinstance(value.node.op, ops.Elementwise)
