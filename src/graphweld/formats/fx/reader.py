"""Reading an FX graph, printed as a list of nodes or as code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld.errors import Origin, ReadError
from graphweld.formats.aten import Number, Program, Tensor
from graphweld.formats.fx import code_form, node_form, targets, types
from graphweld.formats.fx.nodes import Node, Use, map_uses
from graphweld.formats.reading import Request, needs_shapes, undefined_value, unknown_operations
from graphweld.ir import Dim, Graph, TensorType
from graphweld.ir.types import I64


def read(text: str, request: Request) -> Graph:
    with Program(request) as program:
        nodes = _parse(text, program)
        attributes = [node for node in nodes if node.opcode == "get_attr"]
        with program.assuming_scalars(node.target for node in attributes if not types.annotation(node.type)):
            return run(nodes, program)


def _parse(text: str, program: Program) -> list[Node]:
    for form in (node_form, code_form):
        if listings := form.listings(text):
            listing = listings[program.choose_graph([listing.title for listing in listings])]
            if not listing.is_whole:
                where = program.request.origin(listing.statements[-1][0])
                remedy = "Copy all of it, down to the end of its `return` line."
                raise ReadError("the dump is cut off", where=where, remedy=remedy)
            return form.parse(listing, program.request.origin())
    remedy = "Give the text of print(module.graph) or module.print_readable(); print_tabular() cannot be read."
    raise ReadError("found no FX graph", remedy=remedy)


def run(nodes: Sequence[Node], program: Program) -> Graph:
    """Builds the graph of these nodes, of which the last is the output."""
    *body, output = nodes
    functions = _functions([node for node in body if node.opcode not in ("placeholder", "get_attr")], program.request)
    values = _inputs(nodes, program)

    def look_up(use: Use) -> Any:
        if use.name not in values:
            raise undefined_value(f"%{use.name}")
        return values[use.name]

    for node in body:
        with program.at(program.request.origin(node.line, _operation(node), node.name)):
            if node.opcode == "get_attr":
                found = types.annotation(node.type)
                shape, dtype = (found.printed.shape, found.dtype) if found else (None, None)
                values[node.name] = program.weight(node.target, shape, dtype)
            elif node.opcode != "placeholder":
                values[node.name] = functions[node.opcode, node.target](*map_uses((node.args, node.kwargs), look_up))
                types.check(node.type, values[node.name])
            program.name(node.name, values.get(node.name))
    with program.at(program.request.origin(output.line, "return")):
        (result,) = output.args
        items = result if isinstance(result, list | tuple) else [result]
        return program.returning([(x.name if isinstance(x, Use) else None, map_uses(x, look_up)) for x in items])


def _operation(node: Node) -> str:
    return "call_module" if node.opcode == "call_module" else node.target.removeprefix("torch.ops.")


def _functions(calls: Sequence[Node], request: Request) -> dict[tuple[str, str], targets.Target]:
    functions, unknown = {}, dict[str, Origin]()
    for node in calls:
        if function := targets.resolve(node.opcode, node.target):
            functions[node.opcode, node.target] = function
        else:
            unknown.setdefault(_operation(node), request.origin(node.line))
    if unknown:
        error = unknown_operations(unknown)
        if "call_module" in unknown:
            error.remedy = "The dump does not hold the modules that it calls. Print the result of torch.export instead."
        raise error
    return functions


def _inputs(nodes: Sequence[Node], program: Program) -> dict[str, Any]:
    """A placeholder for a size is no input if a tensor has that size."""
    used: set[str] = set()
    map_uses([(node.args, node.kwargs) for node in nodes], lambda use: used.add(use.name))
    placeholders = [node for node in nodes if node.opcode == "placeholder"]
    sizes = _sizes(placeholders, program.request)
    values: dict[str, Any] = {}
    shapeless = []
    for node in placeholders:
        with program.at(program.request.origin(node.line, name=node.name)):
            if size := types.size_name(node.type):
                is_input = size not in sizes
                values[node.name] = Number(program.input(node.name, TensorType((), I64))) if is_input else sizes[size]
            elif tensor := _tensor(node, sizes, program):
                values[node.name] = tensor
            elif node.name in used:
                shapeless.append(node)
            else:
                program.drop_input(node.name)
    if shapeless:
        raise needs_shapes((node.name for node in shapeless), program.request.origin(shapeless[0].line))
    return values


def _sizes(placeholders: Sequence[Node], request: Request) -> dict[str, Dim]:
    """The printed sizes of the inputs. A shape given for one input fixes its symbols in all of them."""
    printed: dict[str, Dim] = {}
    given: dict[str, Dim] = {}
    for node in placeholders:
        if found := types.annotation(node.type):
            printed |= zip(found.sizes, found.shape(node.name, {}))
            if node.name in request.shapes:
                given |= zip(found.sizes, request.shapes[node.name][0])
            elif node.name in request.weights:
                given |= zip(found.sizes, request.weights[node.name].shape)
    return printed | given


def _tensor(node: Node, sizes: dict[str, Dim], program: Program) -> Tensor | None:
    found = types.annotation(node.type)
    type = (
        program.type_of(node.name, found.shape(node.name, sizes), found.dtype) if found else program.type_of(node.name)
    )
    return None if type is None else program.argument(node.name, type)
