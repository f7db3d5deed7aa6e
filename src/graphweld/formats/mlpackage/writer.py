"""Writes a package: a manifest, the model as a protobuf, and its weights."""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

from graphweld import ops
from graphweld.formats import stand_ins
from graphweld.formats.mil.blobs import WEIGHTS, BlobFile
from graphweld.formats.mil.function import function_of
from graphweld.formats.mil.syntax import Blob, Block, Declaration, Literal, Statement, Type, Variable
from graphweld.formats.mlpackage.messages import ELEMENTS
from graphweld.formats.mlpackage.reader import model_class
from graphweld.formats.writing import Written
from graphweld.ir import Builder, DType, Graph, TensorType
from graphweld.ir.copying import inline
from graphweld.ir.types import BOOL, I8, I16, I32, U8, U16

_VERSION, _OPERATION_SET = 9, "CoreML8"  # iOS 18
_AUTHOR = "com.apple.CoreML"
_CODES = {element: code for code, element in ELEMENTS.items()}
_ARRAY_TYPES = {"fp16": "FLOAT16", "fp32": "FLOAT32", "int32": "INT32"}
_FIELDS = {"fp32": "floats", "bool": "bools", "int16": "ints", "uint16": "ints", "int32": "ints"}  # others are bytes


def write(graph: Graph, path: Path | None) -> Written:
    assert path is not None
    graph.require_complete()
    model, weights = model_class()(specificationVersion=_VERSION), BlobFile(WEIGHTS)
    function = function_of(_with_array_types(graph), weights, weights)
    _describe(model.description, function)
    for key, value in stand_ins.metadata(graph).items():
        model.description.metadata.userDefined[key] = value
    model.mlProgram.version = 1
    main = model.mlProgram.functions["main"]
    main.opset = _OPERATION_SET
    _declare(main.inputs, function.parameters)
    _block(main.block_specializations[_OPERATION_SET], function._replace(parameters=[]))
    data = path / "Data" / _AUTHOR
    files = {data / WEIGHTS: weights.pieces(), data / "model.mlmodel": model.SerializeToString(deterministic=True)}
    return Written(files={**files, path / "Manifest.json": _manifest()})


def _with_array_types(graph: Graph) -> Graph:
    """Core ML's arrays hold neither flags nor small integers, which cross as int32, and an input has an axis."""

    def outside(dtype: DType) -> DType:
        return I32 if dtype in (BOOL, I8, I16, U8, U16) else dtype

    with Builder() as builder:
        params = {
            name: builder.parameter(TensorType(x.shape or [1], outside(x.dtype))) for name, x in graph.inputs.items()
        }
        inputs = [ops.reshape(ops.cast(params[name], x.dtype), x.shape) for name, x in graph.inputs.items()]
        results, count = [ops.cast(y, outside(y.dtype)) for y in inline(graph.body, inputs)], len(graph.outputs)
        writes = [ops.reshape(y, params[name].shape) for name, y in zip(graph.written, results[count:])]
        return graph.with_body(builder.finish([*results[:count], *writes]))


def _manifest() -> bytes:
    items = {
        str(uuid.uuid5(uuid.NAMESPACE_OID, name)).upper(): {
            "author": _AUTHOR,
            "description": f"CoreML Model {what}",
            "name": name,
            "path": f"{_AUTHOR}/{name}",
        }
        for name, what in (("model.mlmodel", "Specification"), ("weights", "Weights"))
    }
    contents = {"fileFormatVersion": "1.0.0", "itemInfoEntries": items, "rootModelIdentifier": next(iter(items))}
    return json.dumps(contents, indent=4).encode()


def _describe(description: Any, function: Block) -> None:
    for type, name in function.parameters:
        if type.container:
            _array(description.state.add(name=name).type.stateType.arrayType, type)
        else:
            _array(description.input.add(name=name).type.multiArrayType, type)
    types = {name: type for statement in function.statements for type, name in statement.results}
    for (name,) in function.results:
        _array(description.output.add(name=name).type.multiArrayType, types[name], is_output=True)


def _array(message: Any, type: Type, *, is_output: bool = False) -> None:
    message.dataType = _ARRAY_TYPES[type.element]
    if None not in type.shape:
        message.shape.extend(type.shape or [1])
    elif not is_output:
        for size in type.shape:
            low, high = (1, -1) if size is None else (size, size)
            message.shape.append(low)
            message.shapeRange.sizeRanges.add(lowerBound=low, upperBound=high)


def _block(message: Any, block: Block) -> None:
    _declare(message.inputs, block.parameters)
    for statement in block.statements:
        _statement(message.operations.add(type=statement.operation), statement)
    message.outputs.extend(result.name for result in block.results)


def _statement(message: Any, statement: Statement) -> None:
    _declare(message.outputs, statement.results)
    if statement.results:
        _literal(message.attributes["name"], Literal(Type("string"), statement.results[0].name))
    for key, argument in statement.arguments.items():
        if statement.operation == "const":
            _literal(message.attributes[key], argument)
            continue
        for item in argument if isinstance(argument, list) else [argument]:
            if isinstance(item, Variable):
                message.inputs[key].arguments.add(name=item.name)
            else:
                _literal(message.inputs[key].arguments.add().value, item)
    for block in statement.blocks:
        _block(message.blocks.add(), block)


def _declare(messages: Any, declarations: list[Declaration]) -> None:
    for type, name in declarations:
        _type(messages.add(name=name).type, type)


def _type(message: Any, type: Type) -> None:
    tensor = (message.stateType.wrappedType if type.container else message).tensorType
    tensor.dataType, tensor.rank = _CODES[type.element], len(type.shape)
    for size in type.shape:
        tensor.dimensions.add(**({"unknown": {}} if size is None else {"constant": {"size": size}}))


def _literal(message: Any, literal: Literal) -> None:
    type, data = literal
    _type(message.type, type)
    if isinstance(data, Blob):
        message.blobFileValue.fileName = data.arguments["path"].data
        message.blobFileValue.offset = int(data.arguments["offset"].data)
    elif isinstance(data, str):
        message.immediateValue.tensor.strings.values.append(data)
    elif type.element in _FIELDS:
        getattr(message.immediateValue.tensor, _FIELDS[type.element]).values.extend(data.ravel().tolist())
    else:
        message.immediateValue.tensor.bytes.values = data.tobytes()
