"""ONNX's element types, and stored tensors as arrays. Large ones are views of their files' bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message

from graphweld.contents import Buffer, contents
from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.folders import locate, stays_inside
from graphweld.formats.onnx.messages import GraphProto, SparseTensorProto, TensorProto
from graphweld.formats.onnx.wire import INLINE, REMEDY, parse
from graphweld.ir import Array, DType
from graphweld.ir.types import DTYPES, F32, I8, I32, I64, U8

_SPELLINGS = {"float32": "float", "float64": "double"}
CODES: dict[DType, int] = {
    dtype: TensorProto.DataType.Value(_SPELLINGS.get(dtype.name, dtype.name).upper()) for dtype in DTYPES
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items()}
_PLAIN_FIELDS = {CODES[F32]: "float_data", CODES[I64]: "int64_data", **{CODES[x]: "int32_data" for x in (I8, U8, I32)}}
_HOLDERS = {f"{kind}Proto" for kind in ("Graph", "Function", "Node", "Attribute", "SparseTensor", "Tensor")}

WEIGHT = "weight"  # as a tensor's description, this keeps a scalar or a few integers from being taken for arithmetic

# Quantised weights of these types are seen in a wider type, which is exact.
WIDENED: dict[int, DType] = {
    code: wide
    for code, name in _NAMES.items()
    for prefix, wide in {("int2", "int4"): I8, ("uint2", "uint4"): U8, ("float4", "float8"): F32}.items()
    if name.startswith(prefix)
}
PACKED_BITS = {code: int(_NAMES[code][-1]) for code, wide in WIDENED.items() if wide != F32}


def name_of(code: int) -> str:
    return str(_NAMES.get(code, code))


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        remedy = "Use bool, an 8- to 64-bit integer, float16, bfloat16, float32 or float64."
        raise UnsupportedError(f"the element type {name_of(code)} is not supported", remedy=remedy)
    return _DTYPES[code]


class Storage:
    """Where one model's tensors lie: in its own bytes, and in files beside it."""

    def __init__(self, data: Buffer, model: Path | None, mapped: bool = False) -> None:
        self._data, self._model, self._mapped = data, model, mapped
        self._files: dict[str, Buffer | None] = {}

    def read(self, tensor: TensorProto) -> Array | None:
        """The tensor's elements, or None if the file that holds them is absent."""
        dtype, shape = WIDENED.get(tensor.data_type) or dtype_of(tensor.data_type), tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a size is negative")
            place = {entry.key: entry.value for entry in tensor.external_data}
            if INLINE not in place and tensor.data_location != TensorProto.EXTERNAL:
                return _decoded(tensor, dtype)
            is_packed = tensor.data_type in WIDENED
            if (raw := self._bytes(place, None if is_packed else math.prod(shape) * dtype.itemsize)) is None:
                return None
            if is_packed:
                whole = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(raw))
                return _decoded(whole, dtype)
            return np.frombuffer(raw, dtype).reshape(shape)
        except (ValueError, TypeError, OverflowError) as error:
            problem = f"the data of {tensor.name or 'a tensor'} do not make a {dtype}{list(shape)}: {error}"
            raise ReadError(problem, remedy=REMEDY) from None

    def read_packed(self, tensor: TensorProto) -> Array | None:
        """The bytes of a tensor of 2- or 4-bit integers, or None if the file that holds them is absent."""
        as_bytes = TensorProto()
        as_bytes.CopyFrom(tensor)
        as_bytes.data_type = TensorProto.UINT8
        as_bytes.dims[:] = [(math.prod(tensor.dims) * PACKED_BITS[tensor.data_type] + 7) // 8]
        return self.read(as_bytes)

    def read_sparse(self, tensor: SparseTensorProto) -> Array:
        values: Any = self.read(tensor.values)
        places: Any = self.read(tensor.indices)
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense[np.unravel_index(places, dense.shape) if places.ndim == 1 else tuple(places.T)] = values
        except (ValueError, TypeError, IndexError, AttributeError, MemoryError) as error:
            raise ReadError(f"the sparse tensor {tensor.values.name} is corrupt: {error}", remedy=REMEDY) from None
        return dense

    def _bytes(self, place: Mapping[str, str], size: int | None) -> memoryview | None:
        if INLINE in place:
            start, stop = map(int, place[INLINE].split(":"))
            return memoryview(self._data).toreadonly()[start:stop]
        path = place.get("location", "")
        if path not in self._files:
            self._files[path] = self._open(path)
        if (file := self._files[path]) is None:
            return None
        start = int(place.get("offset", 0))
        stop = start + int(place.get("length", len(file) - start if size is None else size))
        if not 0 <= start <= stop <= len(file):
            remedy = "Use the whole data file that was saved with this model. If it came from Git, run `git lfs pull`."
            raise ReadError(f"bytes {start} to {stop} lie outside {path}, which has {len(file)}", remedy=remedy)
        return memoryview(file).toreadonly()[start:stop]

    def _open(self, path: str) -> Buffer | None:
        target = locate(path, self._model)
        return None if target is None else contents(target, mapped=self._mapped)


def _decoded(tensor: TensorProto, dtype: DType) -> Array:
    """The usual forms spare importing the onnx package."""
    if tensor.data_type in _DTYPES and tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype).reshape(tuple(tensor.dims))
    if field := _PLAIN_FIELDS.get(tensor.data_type):
        return np.array(getattr(tensor, field)).astype(dtype).reshape(tuple(tensor.dims))
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor).astype(dtype, copy=False)


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    """Of two with one name, ONNX Runtime takes the later."""
    return {it.name: it for it in graph.initializer} | {it.values.name: it for it in graph.sparse_initializer}


def external_files(model: Path) -> list[str]:
    """The files in its own folder that a model keeps tensors in."""
    pending, paths = [parse(contents(model, mapped=True))], set()
    while pending:
        message = pending.pop()
        if not isinstance(message, TensorProto):
            for field, held in message.ListFields():
                if field.message_type and field.message_type.name in _HOLDERS:
                    pending += [held] if isinstance(held, Message) else held
        elif message.data_location == TensorProto.EXTERNAL:
            paths |= {entry.value for entry in message.external_data if entry.key == "location"}
    return sorted(filter(stays_inside, paths))
