"""Legalization: leaves a graph with only the operations that a dialect has."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.writing.canonicalization import canonical_form, canonicalize
from graphweld.formats.writing.checks import with_checks_as_lookups
from graphweld.formats.writing.constant_folding import captured_constants, folded, within_dtypes
from graphweld.formats.writing.dialect import Dialect, Substitute
from graphweld.formats.writing.naming import Names
from graphweld.formats.writing.outlining import group
from graphweld.formats.writing.substitutes import substitutes
from graphweld.ir import Array, Builder, Graph, Node, Region, Value, current
from graphweld.ir.copying import copy_node, inline, rebuild


def legalize(graph: Graph, dialect: Dialect) -> Graph:
    """An equivalent graph in which every node has a row, or a refusal that names the first that cannot have one.

    Composites are decomposed, and primitives replaced as `substitutes/` says. Constants and missing constants need
    rows like any other node. The result is only for writing: its nodes have the operands that their rows asked for.
    """
    for name, type in (*graph.inputs.items(), *graph.outputs.items()):
        if type.dtype not in dialect.dtypes:
            raise UnsupportedError(f"{dialect.name} has no {type.dtype}, which {name!r} is", remedy=_REMEDY)
    body = canonicalize(within_dtypes(with_checks_as_lookups(ops.without_slopes(graph.body)), dialect.dtypes))
    return graph.with_body(_with_row_operands(_legal(body, dialect), dialect))


def writes_as_outputs(graph: Graph) -> Graph:
    """For a dialect that cannot write to an input: each new value is a further output, `<input>_new`."""
    names = Names(str, reserved=(*graph.input_names, *graph.output_names, *graph.weight_types, *graph.missing))
    added = tuple(names.take(f"{name}_new") for name in graph.written)
    return replace(graph, output_names=graph.output_names + added, written=())


MOST_INLINE = 64  # elements, which is about what fits a line or two of text
_REMEDY = "Choose another dialect, or cut the graph before this point with outputs= or --output."


def _legal(region: Region, dialect: Dialect, known: Sequence[Array | None] = ()) -> Region:
    """`known` holds the values of the last parameters, where they are constant."""
    with Builder() as builder:
        params = [builder.parameter(param.type) for param in region.params]
        for at, array in enumerate(known, len(params) - len(known)):
            params[at] = params[at] if array is None else ops.constant(array)
        return builder.finish(inline(region, params, partial(_visit, dialect, ()))).pruned()


def _visit(dialect: Dialect, trail: tuple[Substitute, ...], old: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """`trail` holds the substitutes that led to this node, none of which may be used again."""
    node = Node(old.op, inputs, old.attrs, [value.type for value in old.outputs], current().origin)
    if simpler := _replacement(canonical_form, node):
        return inline(*simpler, partial(_visit, dialect, trail))
    # A broadcast waits until it is clear that a row needs it.
    if node.op is not ops.broadcast and (arrays := folded(node, dialect.fold_limit)):
        return [ops.constant(array) for array in arrays]
    if dialect.find(node):
        known = captured_constants(node, dialect.fold_limit) if node.regions else ()
        return copy_node(node, inputs, **{key: _legal(inner, dialect, known) for key, inner in node.regions.items()})
    for substitute in (*dialect.substitutes.get(node.op, ()), *substitutes(node.op)):
        # What a region holds is smaller than the node, so using a substitute again there comes to an end.
        if (substitute not in trail or node.regions) and (replacement := _replacement(substitute, node)):
            with suppress(UnsupportedError):  # what it built until then is dead, and will be pruned
                return inline(*replacement, partial(_visit, dialect, (*trail, substitute)))
    if isinstance(node.op, ops.Composite) or node.op is group:
        body = node.attrs["body"] if node.op is group else _decomposition(node)
        return inline(body, inputs, partial(_visit, dialect, trail))
    kind = f"{node.attrs['kind']} " if "kind" in node.attrs else ""
    types = ", ".join(str(value.type) for value in node.inputs or node.outputs)
    raise UnsupportedError(f"{dialect.name} cannot express {kind}{node.op}({types})", remedy=_REMEDY)


def _decomposition(node: Node) -> Region:
    assert isinstance(node.op, ops.Composite)
    return node.op.decomposition(*(value.type for value in node.inputs), **node.attrs)


def _replacement(substitute: Substitute, node: Node) -> tuple[Region, list[Value]] | None:
    """What a substitute puts in the node's place, if it applies, and the values that this takes."""
    with Builder(current()) as builder:
        if (results := substitute(node, *node.inputs)) is None:
            return None
        return builder.finish([results] if isinstance(results, Value) else results).pruned(), list(builder.captured)


def _with_row_operands(region: Region, dialect: Dialect) -> Region:
    """The region with the operands that the rows ask for, and without what only led to the others."""
    values = {param: param for param in region.params}
    nodes = []
    for old in region.nodes:
        row = dialect.find(old)
        if row is None and old.op is ops.require:  # the builder adds these by itself
            continue
        operands = row.operands(old) if row and row.operands else old.inputs
        attrs = {**old.attrs, **{key: _with_row_operands(inner, dialect) for key, inner in old.regions.items()}}
        op = old.op
        if op is ops.broadcast and (arrays := folded(old, dialect.fold_limit)):
            op, operands, attrs = ops.constant, (), {"value": arrays[0], "name": None}
        nodes.append(Node(op, [values[x] for x in operands], attrs, [x.type for x in old.outputs], old.origin))
        values.update(zip(old.outputs, nodes[-1].outputs))
    return Region(region.params, tuple(nodes), tuple(values[value] for value in region.results)).pruned()


def with_large_constants_named(graph: Graph) -> Graph:
    """The graph with its large anonymous constants made weights, so that they are stored as such."""
    names = Names(str, reserved=(*graph.input_names, *graph.output_names, *graph.weight_types, *graph.missing))
    packed = {node.inputs[0].node for node in graph.body.nodes if node.op is ops.unpack}  # named once they are unpacked

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        is_anonymous = node.op is ops.constant and node.attrs["name"] is None and node not in packed
        if is_anonymous and node.attrs["value"].size > MOST_INLINE:
            return copy_node(node, inputs, name=names.fresh("const_"))
        return copy_node(node, inputs)

    return graph.with_body(rebuild(graph.body.pruned(), visit))
