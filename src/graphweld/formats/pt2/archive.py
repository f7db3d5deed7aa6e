"""A .pt2 archive's JSON documents, and its tensors as views of the file."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from graphweld.contents import Buffer
from graphweld.errors import ReadError, UnsupportedError
from graphweld.formats.aten.scalars import PART_TYPES, element_type
from graphweld.formats.zip_archive import ZIP_ERRORS, ZipArchive
from graphweld.ir import Array, DType

REMEDY = "Copy the file again, or save it again with torch.export.save."

# The archive's codes for element types are not ATen's.
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1)),
    **dict(enumerate(["complex32", "complex64", "complex128", "bool", "bfloat16"], 9)),
    **{28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 34: "uint32", 35: "uint64"},
}
_STRIDED = 7
_MOST_INFLATED = 200  # times the file's size. Even JSON packs only about fifty to one


def dtype_name(code: int) -> str:
    return f"torch.{_DTYPES.get(code, code)}"


def dtype_of(meta: dict[str, Any]) -> DType:
    if meta["layout"] != _STRIDED:
        raise UnsupportedError("sparse tensors are not supported", remedy="Export the model with dense ones.")
    return element_type(dtype_name(meta["dtype"]))


def is_complex(meta: dict[str, Any]) -> bool:
    return dtype_name(meta["dtype"]) in PART_TYPES


class Archive:
    def __init__(self, data: Buffer) -> None:
        try:
            self._zip, self._size = ZipArchive(data), len(data)
        except ZIP_ERRORS as error:
            raise ReadError(f"the archive is cut off or corrupt: {error}", remedy=REMEDY) from None
        self._members = {member.filename.partition("/")[2]: member for member in self._zip.members}
        self._checked: dict[str, memoryview] = {}
        if "byteorder" in self._members and self._content("byteorder") != b"little":
            raise UnsupportedError("the archive is big-endian", remedy="Save it on a little-endian machine.")

    @property
    def models(self) -> list[str]:
        return [match[1] for name in self._members if (match := re.fullmatch(r"models/([^/]+)\.json", name))]

    def document(self, name: str) -> Any:
        try:
            return json.loads(bytes(self._content(name)))
        except ValueError as error:
            raise ReadError(f"{name} is not JSON: {error}", remedy=REMEDY) from None

    def payloads(self, model: str) -> dict[str, dict[str, Any]]:
        """Where each weight and constant of a model lies, by name."""
        found = {}
        for kind in ("weights", "constants"):
            if f"data/{kind}/{model}.pt" in self._members:
                remedy = "Load it with torch.export.load if you trust it, and save it with PyTorch 2.9 or later."
                raise UnsupportedError(f"the archive's {kind} are a pickle, which is never opened", remedy=remedy)
            for name, payload in self.document(f"data/{kind}/{model}_{kind}_config.json")["config"].items():
                found[name] = {**payload, "member": f"data/{kind}/{payload['path_name']}"}
        return found

    def tensor(self, name: str, payload: dict[str, Any]) -> Array:
        """A complex tensor comes as a real one, with a last axis of pairs."""
        if payload["use_pickle"]:
            raise UnsupportedError(f"{name} is a pickle, which is never opened", remedy="Export plain tensors only.")
        meta = payload["tensor_meta"]
        offset = meta["storage_offset"]["as_int"]
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        dtype = element_type(PART_TYPES[dtype_name(meta["dtype"])]) if is_complex(meta) else dtype_of(meta)
        if is_complex(meta):
            shape, strides, offset = [*shape, 2], [*(2 * n for n in strides), 1], 2 * offset
        if 0 in shape:
            return np.empty(shape, dtype)
        content = self._content(payload["member"])
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min([offset, *shape, *strides]) < 0 or (last + 1) * dtype.itemsize > len(content):
            raise ReadError(f"{name} reaches outside the {len(content)} bytes of {payload['member']}", remedy=REMEDY)
        return np.ndarray(shape, dtype, content, offset * dtype.itemsize, [n * dtype.itemsize for n in strides])

    def _content(self, name: str) -> memoryview:
        if name not in self._members:
            raise ReadError(f"the archive has no member {name}", remedy=REMEDY)
        if name not in self._checked:
            try:
                if (size := self._members[name].file_size) > _MOST_INFLATED * self._size:
                    raise ValueError(f"it claims to hold {size} bytes")
                self._checked[name] = self._zip.read(self._members[name])
            except ZIP_ERRORS as error:
                raise ReadError(f"the archive's {name} is corrupt: {error}", remedy=REMEDY) from None
        return self._checked[name]
