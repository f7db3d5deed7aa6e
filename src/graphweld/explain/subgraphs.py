"""Cutting nodes out of a graph.

The interpreter runs the graph once. After that any set of its nodes is a graph too: what they read from the others
becomes an input, with the value that it had.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphweld import ops
from graphweld.errors import Error
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Builder, Graph, Node, Region, TensorType, Value, verify
from graphweld.ir.arguments import match_arguments
from graphweld.ir.copying import sized

_SIZES = (ops.require, ops.define_size)  # these have nothing left to do once all sizes are numbers


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: Mapping[str, Array]

    @property
    def nodes(self) -> list[Node]:
        """Those that compute something."""
        return [node for node in self.graph.body.nodes if computes(node)]

    @property
    def all_nodes(self) -> list[Node]:
        """The same, with those inside loops and branches."""
        return [node for node in self.graph.body.walk() if computes(node)]


def computes(node: Node) -> bool:
    return node.op is not ops.constant and node.op not in _SIZES


class SubgraphExtractor:
    def __init__(self, case: Case) -> None:
        self.graph = graph = case.graph
        arrays, self.sizes = match_arguments(graph.inputs, (), [case.inputs])
        self.arrays: dict[Value, Array] = dict(zip(graph.body.params, arrays))
        own = {value for node in graph.body.nodes for value in node.outputs}

        def record(value: Value, array: Array) -> None:
            if value in own:
                self.arrays[value] = array

        Interpreter("default", self.sizes, record).run(graph.body, arrays)
        self.names = self._names()

    def _names(self) -> dict[Value, str]:
        """The source's names, in letters that every format and shell leaves alone."""
        body = self.graph.body
        given = {value: node.origin.name or node.op.name for node in body.nodes for value in node.outputs}
        given |= dict(zip(body.results, self.graph.output_names)) | dict(zip(body.params, self.graph.input_names))
        taken: dict[str, Value] = {}
        for at, (value, name) in enumerate(reversed(given.items())):
            name = re.sub(r"^(?![A-Za-z])", "v", re.sub(r"\W", "_", name, flags=re.ASCII))
            while name in taken:
                name += f"_{at}"
            taken[name] = value
        return {value: name for name, value in taken.items()}

    def exposed(self, nodes: Sequence[Node]) -> list[Value]:
        """The nodes' results that anything else would have seen."""
        kept, body = set(nodes), self.graph.body
        seen = {*body.results, *(value for node in body.nodes if node not in kept for value in node.inputs)}
        return [value for node in nodes for value in node.outputs if value in seen]

    def cut(self, nodes: Sequence[Node], outputs: Sequence[Value] | None = None) -> Case | None:
        """None if these nodes make no graph."""
        outputs = self.exposed(nodes) if outputs is None else outputs
        # A size that a loop or a region defines is defined afresh in every cut that has the node.
        defined = {str(node.attrs["symbol"]) for node in Region((), tuple(nodes), ()).walk() if "symbol" in node.attrs}
        copy = sized({name: size for name, size in self.sizes.items() if name not in defined})
        copies: dict[Value, Value] = {}
        inputs: dict[str, Array] = {}

        def operand(value: Value) -> Value:
            if value not in copies:
                if constant := value.made_by(ops.constant):
                    copies[value] = ops.constant(**constant.attrs)
                else:
                    inputs[self.names[value]] = array = np.array(self.arrays[value], value.dtype, order="C")
                    copies[value] = builder.parameter(TensorType(array.shape, value.dtype))
            return copies[value]

        try:
            with Builder() as builder, np.errstate(all="ignore"):
                for node in nodes:
                    with builder.at(node.origin):
                        copies.update(zip(node.outputs, copy(node, [operand(x) for x in node.inputs])))
                body = builder.finish([copies[value] for value in outputs]).pruned()
            graph = Graph(body, tuple(inputs), tuple(self.names[value] for value in outputs))
            verify(graph)
        except Error:
            return None
        return Case(graph, inputs) if outputs else None
