"""Parsing a model without copying its weights, which protobuf would do.

Large tensors are cut out of the encoded message first. Each is left with a note of where its bytes lie in the file.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError, Message

from graphweld.contents import Buffer
from graphweld.errors import ReadError
from graphweld.formats.onnx.messages import ModelProto, StringStringEntryProto

INLINE = "graphweld.inline"  # the key, among a tensor's external data, of "start:stop" in the model's own file
REMEDY = "Download or export the model again. If it came from Git, run `git lfs pull`."

_WORTH_MAPPING = 4096  # bytes: a message under one page is left to protobuf
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
_RAW_DATA, _EXTERNAL_DATA = 9, 13
_UNUSED = ("doc_string", "metadata_props", "value_info")

# The fields that lead from a model to its tensors, by their numbers in onnx.proto.
_HOLDERS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def parse(data: Buffer) -> ModelProto:
    try:
        model = ModelProto.FromString(_without_weights(data, 0, len(data), "model"))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ReadError(f"the ONNX model is corrupt: {error}", remedy=REMEDY) from None
    _check_text(model)
    return model


def _check_text(message: Any) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        if (kind := _kind_of(field)) == "message":
            for item in (value,) if isinstance(value, Message) else value:
                _check_text(item)
        elif kind == "text" and type(value) is not str and (type(value) is bytes or bytes in map(type, value)):
            raise ReadError(f"the ONNX model is corrupt: a {field.name} is not text", remedy=REMEDY)


@functools.cache
def _kind_of(field: Any) -> str | None:
    return None if field.name in _UNUSED else {field.TYPE_STRING: "text", field.TYPE_MESSAGE: "message"}.get(field.type)


def _without_weights(data: Buffer, start: int, stop: int, message: str) -> bytes:
    pieces = []
    for number, head, body, end in _fields(data, start, stop):
        if end - body >= _WORTH_MAPPING and number in _HOLDERS[message]:
            pieces.append(_delimited(number, _without_weights(data, body, end, _HOLDERS[message][number])))
        elif end - body >= _WORTH_MAPPING and (message, number) == ("tensor", _RAW_DATA):
            place = StringStringEntryProto(key=INLINE, value=f"{body}:{end}")
            pieces.append(_delimited(_EXTERNAL_DATA, place.SerializeToString()))
        else:
            pieces.append(data[head:end])
    return b"".join(pieces)


def _fields(data: Buffer, at: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the offsets of its tag, its contents and its end."""
    while at < stop:
        tag, body = _varint(data, at)
        if tag & 7 == _VARINT:
            end = _varint(data, body)[1]
        elif tag & 7 == _DELIMITED:
            length, body = _varint(data, body)
            end = body + length
        elif tag & 7 in _FIXED_WIDTHS:
            end = body + _FIXED_WIDTHS[tag & 7]
        else:
            raise _corrupt(at)
        if end > stop:
            raise _cut_off(data, end) if stop == len(data) else _corrupt(at)
        yield tag >> 3, at, body, end
        at = end


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, at + count + 1
    raise _cut_off(data, len(data) + 1) if at + 10 > len(data) else _corrupt(at)


def _delimited(number: int, contents: bytes) -> bytes:
    head = bytearray()
    for rest in (number << 3 | _DELIMITED, len(contents)):
        while rest > 127:
            head.append(rest & 127 | 128)
            rest >>= 7
        head.append(rest)
    return bytes(head) + contents


def _cut_off(data: Buffer, needed: int) -> ReadError:
    return ReadError(f"the ONNX model is cut off: it has {len(data)} bytes, but needs {needed} or more", remedy=REMEDY)


def _corrupt(at: int) -> ReadError:
    return ReadError(f"the ONNX model is corrupt at byte {at}", remedy=REMEDY)
