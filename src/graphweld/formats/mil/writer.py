"""Writes the text of a MIL program, and the `weight.bin` that it refers to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from graphweld.formats import stand_ins
from graphweld.formats.mil.blobs import WEIGHTS, BlobFile
from graphweld.formats.mil.function import function_of
from graphweld.formats.mil.syntax import Blob, Block, Declaration, Literal, Statement, Type, Variable
from graphweld.formats.writing import Written
from graphweld.ir import Graph

_INDENT = "    "


def write(graph: Graph, path: Path | None) -> Written:
    """A path that ends in .mlmodelc is a folder, and gets a `model.mil`."""
    weights = BlobFile(WEIGHTS)
    if path is None:
        return Written(_program(graph, function_of(graph, weights, weights, is_alone=True)))
    function = function_of(graph, weights, BlobFile("weights/missing.bin"))
    if path.suffix.lower() == ".mlmodelc":
        path /= "model.mil"
    elif weights.differs_from(path.parent / WEIGHTS):  # another text in this folder may need that file
        weights = BlobFile(f"weights/{quote(os.fsencode(path.name)).replace('%', '+')}.bin")
        function = function_of(graph, weights, BlobFile("weights/missing.bin"))
    text = _program(graph, function)
    beside = {} if weights.is_empty else {path.parent / weights.path: weights.pieces()}
    return Written(text, {**beside, path: text.encode()})


def _program(graph: Graph, function: Block) -> str:
    head = f"func main<ios18>({_declarations(function.parameters)}){_flexible_shapes(function)} "
    lines = list(_block(function, head, _INDENT))
    facts = ", ".join(f'{{"{key}", "{value}"}}' for key, value in stand_ins.metadata(graph).items())
    information = [f"[buildInfo = dict<string, string>({{{facts}}})]"] if facts else []
    return "\n".join(["program(1.3)", *information, "{", *lines[:-1], f"{lines[-1]};", "}", ""])


def _flexible_shapes(function: Block) -> str:
    """Core ML wants a default and a range for each input that has a variable size."""
    shapes = {name: type.shape for type, name in function.parameters if None in type.shape}
    if not shapes:
        return ""
    defaults = ", ".join(f'{{"{name}", {[1 if n is None else n for n in shape]}}}' for name, shape in shapes.items())
    ranges = ", ".join(f'{{"{name}", {[[1, -1] if n is None else [n, n] for n in s]}}}' for name, s in shapes.items())
    tables = (f"tuple<string, dict<string, {item}>>" for item in ("tensor<int32, [?]>", "list<tensor<int32, [2]>, ?>"))
    contents = f'(("DefaultShapes", {{{defaults}}}), ("RangeDims", {{{ranges}}}))'
    return f" [FlexibleShapeInformation = tuple<{', '.join(tables)}>({contents})]"


def _block(block: Block, head: str, indent: str) -> Iterator[str]:
    yield f"{indent}{head}{{"
    for statement in block.statements:
        *lines, last = _statement(statement, indent + _INDENT)
        yield from (*lines, f"{last};")
    yield f"{indent}}} -> {_argument(block.results)}"


def _statement(statement: Statement, indent: str) -> Iterator[str]:
    results, operation, arguments, blocks, _ = statement
    named = {"name": Literal(Type("string"), results[0].name)} if results else {}
    operands, attributes = ({}, named | arguments) if operation == "const" else (arguments, named)
    call = f"{operation}({_arguments(operands)})"
    yield indent + (f"{_declarations(results)} = {call}[{_arguments(attributes)}]" if results else call)
    for block in blocks:
        yield from _block(block, f"({_declarations(block.parameters)}) ", indent + _INDENT)


def _declarations(declarations: list[Declaration]) -> str:
    return ", ".join(f"{_type(type)} {name}" for type, name in declarations)


def _type(type: Type) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in type.shape)
    tensor = f"tensor<{type.element}, [{sizes}]>"
    return f"{type.container}<{tensor}>" if type.container else tensor if type.shape else type.element


def _arguments(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {_argument(argument)}" for key, argument in arguments.items())


def _argument(argument: Any) -> str:
    match argument:
        case Variable(name):
            return name
        case Literal(type, Blob(place)):
            return f"{_type(type)}(BLOBFILE({_arguments(place)}))"
        case Literal(type, data):
            return f"{_type(type)}({_data(data if isinstance(data, str) else data.tolist())})"
    return f"({', '.join(map(_argument, argument))})"


def _data(data: Any) -> str:
    match data:
        case list():
            return f"[{', '.join(map(_data, data))}]"
        case float():
            return re.sub(r"\.?0*p", "p", data.hex())
        case str():
            return f'"{data}"'
    return str(data).lower()
