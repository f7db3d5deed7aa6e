"""Reading an FX graph as `print(graph)` writes it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from graphweld.errors import InputError, Origin, ReadError
from graphweld.formats.aten import Program
from graphweld.formats.fx import syntax, targets
from graphweld.formats.fx.syntax import Listing, Node, Use
from graphweld.formats.reading import Request, needs_shapes, unknown_operations
from graphweld.ir import Graph


def read(text: str, request: Request) -> Graph:
    with Program(request) as program:
        nodes = syntax.parse(_chosen(syntax.listings(text), program), request.origin())
        with program.assuming_scalars(node.target for node in nodes if node.opcode == "get_attr"):
            return run(nodes, program)


def _chosen(listings: Sequence[Listing], program: Program) -> Listing:
    """A graph goes by its number, or by a word in the lines above it."""
    if not listings:
        remedy = "Give the text of print(module.graph), which starts with `graph():`."
        raise ReadError("found no FX graph in the form of a list of nodes", remedy=remedy)
    wanted = program.request.function
    if wanted is None:
        if len(listings) > 1:
            program.note(f"the source has {len(listings)} graphs; the first was read, and function= picks another")
        return listings[0]
    for number, listing in enumerate(listings):
        if wanted == str(number) or (not wanted.isdigit() and wanted in re.findall(r"[\w.]+", listing.title)):
            return listing
    remedy = f"Give a number from 0 to {len(listings) - 1}, or a name that is printed just above a graph."
    raise InputError(f"the source has no graph {wanted!r}", remedy=remedy)


def run(nodes: Sequence[Node], program: Program) -> Graph:
    """Builds the graph of these nodes, of which the last is the output."""
    *body, output = nodes
    functions = _functions([node for node in body if node.opcode not in ("placeholder", "get_attr")], program.request)
    values = _inputs(nodes, program)

    def look_up(use: Use) -> Any:
        if use.name not in values:
            raise ReadError(f"%{use.name} is not defined", remedy="Check that no line above was lost in copying.")
        return values[use.name]

    for node in body:
        with program.at(_origin(node, program.request)):
            if node.opcode == "get_attr":
                values[node.name] = program.weight(node.target)
            elif node.opcode != "placeholder":
                values[node.name] = functions[node.opcode, node.target](*_map_uses((node.args, node.kwargs), look_up))
            program.name(node.name, values.get(node.name))
    with program.at(program.request.origin(output.line, "return")):
        (result,) = output.args
        items = result if isinstance(result, list | tuple) else [result]
        return program.returning([(x.name if isinstance(x, Use) else None, _map_uses(x, look_up)) for x in items])


def _origin(node: Node, request: Request) -> Origin:
    operation = node.target.removeprefix("torch.ops.") if node.opcode != "call_module" else f"call_module {node.target}"
    return request.origin(node.line, operation, node.name)


def _functions(calls: Sequence[Node], request: Request) -> dict[tuple[str, str], targets.Target]:
    functions, unknown = {}, dict[str, Origin]()
    for node in calls:
        if function := targets.resolve(node.opcode, node.target):
            functions[node.opcode, node.target] = function
        else:
            origin = _origin(node, request)
            unknown.setdefault(str(origin.operation), origin)
    if unknown:
        raise unknown_operations(unknown)
    return functions


def _inputs(nodes: Sequence[Node], program: Program) -> dict[str, Any]:
    used: set[str] = set()
    _map_uses([(node.args, node.kwargs) for node in nodes], lambda use: used.add(use.name))
    values, shapeless = {}, []
    for node in (node for node in nodes if node.opcode == "placeholder"):
        with program.at(program.request.origin(node.line, name=node.name)):
            if type := program.type_of(node.name):
                values[node.name] = program.argument(node.name, type)
            elif node.name in used:
                shapeless.append(node)
            else:
                program.note(f"the input {node.name} has no shape and nothing uses it, so it was dropped")
    if shapeless:
        raise needs_shapes((node.name for node in shapeless), program.request.origin(shapeless[0].line))
    return values


def _map_uses(argument: Any, function: Callable[[Use], Any]) -> Any:
    if isinstance(argument, Use):
        return function(argument)
    if isinstance(argument, list | tuple):
        return type(argument)(_map_uses(item, function) for item in argument)
    if isinstance(argument, dict):
        return {key: _map_uses(item, function) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*_map_uses((argument.start, argument.stop, argument.step), function))
    return argument
