"""Checks that a graph is well formed. A failure here is a fault in a reader or a pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphweld.errors import GraphError
from graphweld.ir import dims
from graphweld.ir.graph import Graph
from graphweld.ir.nodes import Node, Region
from graphweld.ir.types import TensorType


def verify(graph: Graph, *, is_fresh: bool = False) -> None:
    """The types of a graph that `is_fresh` from a builder have only just been inferred."""
    body, inputs = graph.body, graph.parameters
    if len(inputs) != len(graph.input_names) or len(set(graph.output_names)) != len(graph.output_names):
        raise GraphError("two inputs or two outputs have the same name")
    if len(body.results) != len(graph.output_names) + len(graph.written):
        raise GraphError("the body's results do not match the outputs and written inputs")
    for name, value in zip(graph.written, body.results[len(graph.output_names) :]):
        if inputs.get(name) != value.type:
            raise GraphError(f"{value.type} is written to input {name!r}, which is {inputs.get(name)}")
    for name, array in graph.state.items():
        if name not in graph.written or (array is not None and TensorType(array.shape, array.dtype) != inputs[name]):
            raise GraphError(f"state {name!r} is not written, or does not fit its initial value")
    declared = [size for type in inputs.values() for size in type.shape]
    _verify_region(body, set(dims.solve(declared, [0] * len(declared))), is_fresh)


def _verify_region(region: Region, sizes: set[str], is_fresh: bool) -> None:
    defined = set(region.params)
    if unknown := set(_symbols(tuple(param.type for param in region.params))) - sizes:
        raise GraphError(f"no input's shape determines {sorted(unknown)}")
    for node in region.nodes:
        if not defined.issuperset(node.inputs):
            raise GraphError(f"{node.op} uses a value before its definition", where=node.origin)
        if not is_fresh:
            _verify_types(node)
        for inner in node.regions.values():
            _verify_region(inner, set(sizes), is_fresh)
        sizes.update(_symbols(node.attrs.get("symbol")))
        if unknown := set(_symbols((*node.attrs.values(), *(value.type for value in node.outputs)))) - sizes:
            raise GraphError(f"{node.op} uses the undefined sizes {sorted(unknown)}", where=node.origin)
        defined.update(node.outputs)
    if not defined.issuperset(region.results):
        raise GraphError("a region returns a value that it does not define")


def _verify_types(node: Node) -> None:
    inferred = node.op.infer(*(value.type for value in node.inputs), **node.attrs)
    if ([inferred] if isinstance(inferred, TensorType) else list(inferred)) != [v.type for v in node.outputs]:
        raise GraphError(f"the results of {node.op} should be {inferred}", where=node.origin)


def _symbols(attr: Any) -> Iterator[str]:
    if isinstance(attr, dims.Expr):
        yield from attr.symbols
    elif isinstance(attr, TensorType):
        yield from () if attr.is_static else _symbols(attr.shape)
    elif isinstance(attr, tuple):
        for item in attr:
            if type(item) is not int:
                yield from _symbols(item)
