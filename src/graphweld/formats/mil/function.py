"""Turns a graph into the syntax tree of a MIL function, for its text or for a package's protobuf."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.mil import control, ranks, recurrence  # noqa: F401  (they add to the table)
from graphweld.formats.mil.blobs import BlobFile
from graphweld.formats.mil.builder import FunctionBuilder, Operand, literal, narrowed, type_of
from graphweld.formats.mil.emission import MIL, before_renamings, number_in
from graphweld.formats.mil.integers import with_overflow_checked
from graphweld.formats.mil.layers import average_pool, is_pool
from graphweld.formats.mil.syntax import Block, Declaration, Literal, Statement, Variable
from graphweld.formats.writing import Names, legalize
from graphweld.formats.writing.naming import identifier
from graphweld.ir import Graph, Node, Region, TensorType, Value, current
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import BOOL, F16, INTEGERS, U8

_RESERVED = {"any", "bool", "program", "func", "tensor", "list", "dict", "tuple", "state", "string", "true", "false"}
_RESERVED |= {"fp16", "fp32", "fp64", "bf16", "BLOBFILE", *(dtype.name for dtype in INTEGERS)}
_MOST_INLINE = 256  # elements of a constant without a name; a text's reader is slow on more


def function_of(graph: Graph, weights: BlobFile, missing: BlobFile, *, is_alone: bool = False) -> Block:
    """Adds the constants to the two files. A text that `is_alone` spells out all those that have no name."""
    for name, type in (*graph.inputs.items(), *graph.outputs.items(), *graph.missing.items()):
        type_of(type, repr(name))
    graph = legalize(graph.with_body(with_overflow_checked(_with_averages(graph.body))), MIL)
    names = Names(_safe, _RESERVED)
    sources, outputs = names.interface(graph)

    def store(node: Node) -> Operand:
        name, array, type = node.attrs["name"], node.attrs.get("value"), node.output.type
        if array is not None and (not array.size or (name is None and (is_alone or array.size <= _MOST_INLINE))):
            return literal(array)
        stored = type_of(TensorType(type.shape, U8) if type.dtype == BOOL else type)  # the file has no type for flags
        place = missing.add(stored, None) if array is None else weights.add(stored, narrowed(array))
        result = Declaration(stored, names.take("constant") if name is None else sources[name])
        out.outermost.append(Statement([result], "const", {"val": Literal(stored, place)}, []))
        weight = Variable(result.name)
        return out.define(node, "cast", x=weight, dtype="bool") if type.dtype == BOOL else weight

    out = FunctionBuilder(MIL, names, store)
    for name, value in reversed(list(zip(outputs.values(), graph.body.results))):
        out.wanted[before_renamings(value)] = name
    parameters, arguments = [], []
    for name, type in graph.inputs.items():
        is_state, x = name in graph.written, Variable(sources[name])
        parameters.append(Declaration(type_of(type)._replace(container="state" if is_state else None), x.name))
        arguments.append(out.step("read_state", type, input=x) if is_state else x)
        out.note_sizes(arguments[-1], type)
    results = out.run(graph.body, arguments)
    for (name, type), result in zip(graph.outputs.items(), results):
        if result != Variable(outputs[name]):
            out.emit("identity", [Declaration(type_of(type), outputs[name])], x=result)
    for name, result in zip(graph.written, results[len(outputs) :]):
        out.emit("write_state", [], input=Variable(sources[name]), data=result)
    return Block(parameters, out.outermost, [Variable(name) for name in outputs.values()])


def _safe(name: str) -> str:
    plain = identifier(name)
    return f"var{plain}" if plain.startswith("_") else plain


def _with_averages(region: Region) -> Region:
    """MIL's pooling divides by itself, so a division after a sum is taken into it, with any casts around both."""

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        total = inputs[0].made_by(ops.pool) if node.op is ops.div else None
        is_sum = total is not None and total.attrs["kind"] == "sum" and is_pool(total)
        if total and is_sum and number_in(inputs[1]) == math.prod(total.attrs["sizes"]):
            return current().emit(average_pool, total.inputs, **total.attrs)
        average = inputs[0].made_by(average_pool) if node.op is ops.cast else None
        if (
            average
            and (wide := average.inputs[0].made_by(ops.cast))
            and wide.inputs[0].dtype == node.output.dtype == F16
        ):
            return copy_node(average, wide.inputs)
        return copy_node(node, inputs, **{key: _with_averages(inner) for key, inner in node.regions.items()})

    return rebuild(region, visit) if any(node.op is ops.pool for node in region.walk()) else region
