"""Shrinking a graph while it still fails.

The interpreter runs the graph once. After that any set of its nodes is a graph too: what they read from the others
becomes an input, with the value that it had. Delta debugging looks for a small such set.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from graphweld import ops
from graphweld.errors import Error, InputError
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Builder, Graph, Node, TensorType, Value, dims, verify
from graphweld.ir.arguments import match_arguments
from graphweld.ir.copying import sized

Item = TypeVar("Item")

_SIZES = (ops.require, ops.define_size)  # these have nothing left to do once all sizes are numbers


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: Mapping[str, Array]

    @property
    def nodes(self) -> list[Node]:
        """Those that compute something."""
        return [node for node in self.graph.body.nodes if _computes(node)]


def reduce_case(case: Case, fails: Callable[[Case], bool], progress: Callable[[int], None] = lambda _: None) -> Case:
    """A case that still fails, and would not without any one of its nodes. `progress` hears how many are left."""
    cutter = _Cutter(case)

    def still_fails(nodes: Sequence[Node], outputs: Sequence[Value] | None = None) -> bool:
        candidate = cutter.cut(nodes, outputs)
        if is_failing := bool(candidate and fails(candidate)):
            progress(len(nodes))
        return is_failing

    if not still_fails(case.nodes):
        raise InputError(
            "the failure goes away when the sizes are fixed and written inputs become outputs",
            remedy="Reduce this one by hand, with --output.",
        )
    nodes = _minimise(case.nodes, still_fails)
    outputs = _minimise(cutter.exposed(nodes), lambda outputs: still_fails(nodes, outputs))
    return cutter.cut(nodes, outputs) or case


def _computes(node: Node) -> bool:
    return node.op is not ops.constant and node.op not in _SIZES


def _minimise(items: Sequence[Item], fails: Callable[[Sequence[Item]], bool]) -> Sequence[Item]:
    pieces = 2
    while len(items) > 1:
        pieces = min(pieces, len(items))
        if smaller := next(filter(fails, _parts(items, pieces)), None):
            items, pieces = smaller, 2 if len(smaller) * 2 <= len(items) + 1 else max(pieces - 1, 2)
        elif pieces == len(items):
            break
        else:
            pieces *= 2
    return items


def _parts(items: Sequence[Item], pieces: int) -> Iterator[Sequence[Item]]:
    spans = [(at * len(items) // pieces, (at + 1) * len(items) // pieces) for at in range(pieces)]
    yield from (items[start:stop] for start, stop in spans)
    if pieces > 2:
        yield from ([*items[:start], *items[stop:]] for start, stop in spans)


class _Cutter:
    def __init__(self, case: Case) -> None:
        self.graph = graph = case.graph
        arrays, sizes = match_arguments(graph.inputs, (), [case.inputs])
        self.arrays: dict[Value, Array] = dict(zip(graph.body.params, arrays))
        own = {value for node in graph.body.nodes for value in node.outputs}

        def record(value: Value, array: Array) -> None:
            if value in own:
                self.arrays[value] = array

        Interpreter("default", sizes, record).run(graph.body, arrays)
        # A size that a loop or a region defines is defined afresh in every cut that has the node.
        defined = {node.attrs["symbol"] for node in graph.body.nodes if node.op is ops.define_size}
        inner = {node.attrs["symbol"] for node in graph.body.walk() if "symbol" in node.attrs} - defined
        fixed = sizes.keys() - {name for symbol in inner for name in dims.symbols(symbol)}
        self.copy = sized({name: sizes[name] for name in fixed})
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
                        copies.update(zip(node.outputs, self.copy(node, [operand(x) for x in node.inputs])))
                body = builder.finish([copies[value] for value in outputs]).pruned()
            graph = Graph(body, tuple(inputs), tuple(self.names[value] for value in outputs))
            verify(graph)
        except Error:
            return None
        return Case(graph, inputs) if outputs else None
