"""The one step that leaves a graph with only the operations that a dialect has."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.writing.grouping import group
from graphweld.formats.writing.naming import Names
from graphweld.formats.writing.spelling import Spelling
from graphweld.formats.writing.substitutes import Substitute, substitutes
from graphweld.ir import Builder, Graph, Node, Region, Value, current
from graphweld.ir.copying import copy_node, inline


def legalise(graph: Graph, spelling: Spelling) -> Graph:
    """An equivalent graph in which every node has a row, or a refusal that names the first that cannot have one.

    Composites are decomposed, and primitives replaced as `substitutes.py` says. Constants and missing constants need
    rows like any other node. The result is only for writing: its nodes have the operands that their rows asked for.
    """
    for name, type in (*graph.inputs.items(), *graph.outputs.items()):
        if type.dtype not in spelling.dtypes:
            raise UnsupportedError(f"{spelling.dialect} has no {type.dtype}, which {name!r} is", remedy=_REMEDY)
    return graph.with_body(_shortened(_legal(graph.body.pruned(), spelling), spelling))


def writes_as_outputs(graph: Graph) -> Graph:
    """For a dialect that cannot write to an input: each new value is a further output, `<input>_new`."""
    names = Names(str, reserved=(*graph.input_names, *graph.output_names, *graph.weights, *graph.missing))
    added = tuple(names.take(f"{name}_new") for name in graph.written)
    return replace(graph, output_names=graph.output_names + added, written=())


_REMEDY = "Choose another dialect, or cut the graph before this point with outputs= or --outputs."


def _legal(region: Region, spelling: Spelling) -> Region:
    with Builder() as builder:
        params = [builder.parameter(param.type) for param in region.params]
        return builder.finish(inline(region, params, partial(_visit, spelling, ()))).pruned()


def _visit(spelling: Spelling, trail: tuple[Substitute, ...], old: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """`trail` holds the substitutes that led to this node, none of which may be used again."""
    node = Node(old.op, inputs, old.attrs, [value.type for value in old.outputs], current().origin)
    if spelling.find(node):
        return copy_node(node, inputs, **{key: _legal(inner, spelling) for key, inner in node.regions.items()})
    if isinstance(node.op, ops.Composite) or node.op is group:
        body = node.attrs["body"] if node.op is group else _decomposition(node)
        return inline(body, inputs, partial(_visit, spelling, trail))
    for substitute, body, arguments in _replacements(node, trail):
        try:
            return inline(body, arguments, partial(_visit, spelling, (*trail, substitute)))
        except UnsupportedError:
            continue  # what it built so far is dead, and will be pruned
    kind = f"{node.attrs['kind']} " if "kind" in node.attrs else ""
    types = ", ".join(str(value.type) for value in node.inputs or node.outputs)
    raise UnsupportedError(f"{spelling.dialect} cannot express {kind}{node.op}({types})", remedy=_REMEDY)


def _decomposition(node: Node) -> Region:
    assert isinstance(node.op, ops.Composite)
    return node.op.decomposition(*(value.type for value in node.inputs), **node.attrs)


def _replacements(node: Node, trail: Sequence[Substitute]) -> Iterator[tuple[Substitute, Region, list[Value]]]:
    for substitute in substitutes(node.op):
        if substitute not in trail or node.regions:  # what a region holds is smaller, so this ends
            with Builder(current()) as draft:
                results = substitute(node, *node.inputs)
                if results is None:
                    continue
                body = draft.finish([results] if isinstance(results, Value) else results).pruned()
            yield substitute, body, list(draft.captured)


def _shortened(region: Region, spelling: Spelling) -> Region:
    """The region with the operands that the rows ask for, and without what only led to the others."""
    values = {param: param for param in region.params}
    nodes = []
    for old in region.nodes:
        row = spelling.find(old)
        operands = row.operands(old) if row and row.operands else old.inputs
        attrs = {**old.attrs, **{key: _shortened(inner, spelling) for key, inner in old.regions.items()}}
        nodes.append(Node(old.op, [values[x] for x in operands], attrs, [x.type for x in old.outputs], old.origin))
        values.update(zip(old.outputs, nodes[-1].outputs))
    return Region(region.params, tuple(nodes), tuple(values[value] for value in region.results)).pruned()
