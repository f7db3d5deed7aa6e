"""Turns the protobuf of a MIL function into the syntax tree that its text would give."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.mil.syntax import Blob, Block, Declaration, Limited, Literal, Statement, Type, Variable

ELEMENTS = {1: "bool", 2: "string", 10: "fp16", 11: "fp32", 12: "fp64", 13: "bf16", 40: "fp8e4m3fn", 41: "fp8e5m2"}
ELEMENTS |= {21: "int8", 22: "int16", 23: "int32", 24: "int64", 25: "int4", 31: "uint8", 32: "uint16", 33: "uint32"}
ELEMENTS |= {34: "uint64", 35: "uint4", 36: "uint2", 37: "uint1", 38: "uint6", 39: "uint3"}
_CHANNEL_ORDERS = {20: "RGB", 30: "BGR"}


def function_of(message: Any) -> Block:
    if message.opset not in message.block_specializations:
        raise ReadError(f"the function has no body for its operation set {message.opset!r}")
    body = _block(message.block_specializations[message.opset])
    return body._replace(parameters=list(map(_declaration, message.inputs)))


def limited_inputs(features: Any) -> Limited:
    def is_limited(array: Any) -> bool:
        ranges = [(size.lowerBound, size.upperBound) for size in array.shapeRange.sizeRanges]
        is_bounded = any(low != high and (low > 1 or high != -1) for low, high in ranges)
        return is_bounded or len(array.enumeratedShapes.shapes) > 1

    arrays = {feature.name: feature.type.multiArrayType for feature in features}
    return [(name, list(array.shape)) for name, array in arrays.items() if is_limited(array)]


def colour_images(features: Any) -> list[tuple[str, str]]:
    """The name of each, and the order of its channels."""
    spaces = {feature.name: feature.type.imageType.colorSpace for feature in features}
    return [(name, _CHANNEL_ORDERS[space]) for name, space in spaces.items() if space in _CHANNEL_ORDERS]


def _block(message: Any) -> Block:
    parameters, statements = map(_declaration, message.inputs), map(_statement, message.operations)
    return Block(list(parameters), list(statements), [Variable(name) for name in message.outputs])


def _statement(message: Any) -> Statement:
    arguments: dict[str, Any] = {}
    for key in sorted(message.inputs):
        bindings = message.inputs[key].arguments
        items = [_literal(item.value) if item.HasField("value") else Variable(item.name) for item in bindings]
        arguments[key] = items[0] if len(items) == 1 else items
    arguments |= {key: _literal(message.attributes[key]) for key in sorted(message.attributes) if key != "name"}
    results, blocks = map(_declaration, message.outputs), map(_block, message.blocks)
    return Statement(list(results), message.type, arguments, list(blocks))


def _declaration(message: Any) -> Declaration:
    return Declaration(_type(message.type), message.name)


def _type(message: Any) -> Type:
    match message.WhichOneof("type"):
        case "tensorType":
            tensor = message.tensorType
            if tensor.rank != len(tensor.dimensions) or any(size.unknown.variadic for size in tensor.dimensions):
                raise UnsupportedError("a tensor's rank is not fixed", remedy="Convert it with inputs of fixed rank.")
            shape = tuple(size.constant.size if size.HasField("constant") else None for size in tensor.dimensions)
            return Type(ELEMENTS.get(tensor.dataType, f"type {tensor.dataType}"), shape)
        case "stateType":
            return _type(message.stateType.wrappedType)._replace(container="state")
        case "listType" if message.listType.type.HasField("tensorType"):
            return _type(message.listType.type)._replace(container="list")
        case None:
            raise ReadError("a value has no type")
        case container:
            return Type("", container=container.removesuffix("Type"))


def _literal(message: Any) -> Literal:
    type = _type(message.type)
    if message.HasField("blobFileValue"):
        path, offset = message.blobFileValue.fileName, np.array(message.blobFileValue.offset, np.uint64)
        return Literal(type, Blob({"path": Literal(Type("string"), path), "offset": Literal(Type("uint64"), offset)}))
    tensor = message.immediateValue.tensor
    field = tensor.WhichOneof("value")
    values: Any = getattr(tensor, field).values if field else ()
    if field == "strings":
        return Literal(type, values[0] if len(values) == 1 else list(values))
    return Literal(type, values if field == "bytes" else np.array(values))
