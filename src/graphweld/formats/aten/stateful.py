"""Reading a program that may write to its own weights and attributes.

A reader folds what it knows, so it must know from the start what is state. A program that has any is read again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats.aten.attributes import STARTED, Forms
from graphweld.formats.aten.program import Contradicted, Program
from graphweld.formats.reading import Request
from graphweld.ir import Builder, Graph, Node, TensorType, Value
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import BOOL


def read_program(request: Request, read: Callable[[Program], Graph]) -> Graph:
    """`read` runs the source against the program that it is given, as often as it takes."""
    forms: Forms = {}
    while True:
        try:
            with Program(request, forms) as program:
                graph = read(program)
            if not program.attributes.differ_from_saved:
                return graph
            with Program(request, forms, later=program) as first:
                opening = read(first)
            return _joined(opening, graph)
        except Contradicted as contradicted:
            forms = contradicted.forms


def _joined(first: Graph, later: Graph) -> Graph:
    """One graph, in which a flag in the state tells the first call from the others."""
    flag, count = STARTED, len(first.output_names)
    types = first.parameters | later.parameters | {flag: TensorType((), BOOL)}
    written = tuple(dict.fromkeys([*first.written, *later.written]))
    weights: dict[str, Sequence[Value]] = {}

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op not in (ops.constant, ops.missing) or (name := node.attrs["name"]) is None:
            return copy_node(node, inputs)
        if name not in weights:
            weights[name] = builder.emit(node.op, [], **node.attrs)
        return weights[name]

    def call(graph: Graph) -> list[Value]:
        results = inline(graph.body, [params[name] for name in graph.input_names], visit)
        after = params | dict(zip(graph.written, results[len(graph.output_names) :]))
        return [*results[: len(graph.output_names)], *(after[name] for name in written)]

    with Builder() as builder:
        params = {name: builder.parameter(type) for name, type in types.items()}
        try:
            results = ops.branch(params[flag], *(functools.partial(call, graph) for graph in (later, first)))
        except GraphError:
            problem = f"the first call returns {first.outputs}, but later ones {later.outputs}"
            raise UnsupportedError(problem, remedy="Call the module once before it is saved.") from None
        writes = [ops.relabel(value, types[name].shape) for name, value in zip(written, results[count:])]
        body = builder.finish([*results[:count], *writes, ops.constant(True)])
    state = {**first.state, **later.state, flag: np.array(False)}
    notes = tuple(dict.fromkeys([*first.notes, *later.notes]))
    return replace(first, body=body, input_names=tuple(types), written=(*written, flag), notes=notes, state=state)
