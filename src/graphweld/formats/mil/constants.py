"""The values of MIL's literals. Small ones stay arrays until an operation wants a tensor, and weights get names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.known import known
from graphweld.formats.mil.blobs import Blobs
from graphweld.formats.mil.dtypes import PACKED_BITS, dtype_holding, from_bytes, stored_size
from graphweld.formats.mil.operations import OPERATIONS
from graphweld.formats.mil.syntax import Blob, Literal, Type
from graphweld.formats.printed_types import Printed
from graphweld.formats.reading import Assembly
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Builder, Value, current
from graphweld.ir.types import BOOL, FLOATS

_AFFINE = ("constexpr_affine_dequantize", "constexpr_blockwise_shift_scale")


class Constants:
    def __init__(self, assembly: Assembly, blobs: Blobs) -> None:
        self._assembly, self._blobs = assembly, blobs

    def evaluate(self, literal: Literal, name: str, is_operand: bool = False) -> Value | Array | str:
        """If the value is a weight, it is called `name`. Numbers that are spelled out in a call are not one."""
        declared, data = literal
        if declared == Type("string") and isinstance(data, str):
            return data.strip('"')
        printed = printed_type(declared)
        shape: Any = printed.shape
        if None in shape:
            raise ReadError(f"a constant cannot have the type {printed}")
        if isinstance(data, Blob):
            return self._weight(name, data, shape, declared.element)
        array = _array(data, shape, declared.element)
        if isinstance(data, bytes) and declared.element in PACKED_BITS:
            return _unpacked(array, shape, declared.element)
        return ops.constant(array, name=name) if array.ndim and array.dtype in FLOATS and not is_operand else array

    def compressed(self, operation: str, arguments: Mapping[str, Any], names: Sequence[str]) -> list[Value] | None:
        """The named results of a `constexpr_` operation, or None if a part is missing or the user has replaced one."""
        parts = {key: x for key, x in arguments.items() if isinstance(x, Value)}
        for x in parts.values():
            node = x.made_by(ops.constant, ops.compressed_weight, ops.unpack)
            if node is None or node.attrs.get("name") in self._assembly.request.weights:
                return None
        # Sparse weights and palettes of vectors are expanded.
        if operation in _AFFINE or (operation == "constexpr_lut_to_dense" and "vector_axis" not in arguments):
            with self._assembly:  # a weight lives in the outermost region
                return [ops.compressed_weight(OPERATIONS.apply(operation, (), arguments), name=names[0])]
        with Builder() as builder:
            found = OPERATIONS.apply(operation, (), {**arguments, **{key: known(x) for key, x in parts.items()}})
            region = builder.finish(found if isinstance(found, list) else [found])
        arrays = Interpreter("strict").run(region, ())
        return [ops.constant(array, name=name) for array, name in zip_longest(arrays, names[: len(arrays)])]

    def _weight(self, name: str, blob: Blob, shape: tuple[int, ...], element: str) -> Value:
        place = {key: self.evaluate(item, name) for key, item in blob.arguments.items() if isinstance(item, Literal)}
        match place:
            case {"path": str(path), "offset": np.ndarray(shape=()) as offset} if offset.dtype.kind in "iu":
                array = self._blobs.read(path, int(offset), shape, element)
            case _:
                raise ReadError("a BLOBFILE needs a path and an offset")
        if array is not None and element in PACKED_BITS:
            with self._assembly:
                return ops.compressed_weight(_unpacked(array, shape, element), name=name)
        if array is not None:
            return ops.constant(array, name=name)
        if name not in self._assembly.request.weights:
            self._assembly.note(f"{path} was not found, so the weights in it are missing")
        return self._assembly.absent_constant(name, shape, dtype_holding(element))


def printed_type(type: Type) -> Printed:
    if type.container is not None:
        raise UnsupportedError(f"a {type.container} is not supported here", remedy="Use tensors instead.")
    return Printed(type.shape, dtype_holding(type.element))


def _unpacked(packed: Array, shape: tuple[int, ...], element: str) -> Value:
    with current().root:
        return ops.unpack(
            ops.constant(packed), bits=PACKED_BITS[element], shape=shape, signed=element.startswith("int")
        )


def _array(data: Any, shape: tuple[int, ...], element: str) -> Array:
    dtype = dtype_holding(element)

    def number(token: Any) -> Any:
        if isinstance(token, list):
            return [number(item) for item in token]
        if dtype == BOOL:
            return ("false", "true").index(token)
        return int(token) if dtype not in FLOATS else float.fromhex(token) if "x" in token else float(token)

    try:
        if isinstance(data, bytes):
            if len(data) != stored_size(element, shape):
                raise ValueError(f"they take {len(data)} bytes")
            return from_bytes(data, element, shape)
        with np.errstate(over="ignore"):
            return np.array(data if isinstance(data, np.ndarray) else number(data), dtype).reshape(shape)
    except (ValueError, OverflowError, TypeError) as error:
        raise ReadError(f"the constant's elements do not make a {element}{list(shape)}: {error}") from None
