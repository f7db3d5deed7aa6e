"""The section that `show_meta_data=True` prints: a JSON table of objects that refer to each other by row."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphweld.errors import Origin, ReadError
from graphweld.formats.relay.syntax import Meta
from graphweld.formats.tvm_params import read_tensor, tensor_bytes
from graphweld.ir import Array

_START = re.compile(r'\{\s*"root"\s*:\s*\d+\s*,\s*"nodes"')

# Every field is a string, and only TVM's declarations say whether "3" is a number or a row of the table.
_ROWS = {
    *("axis", "axes", "shape", "newshape", "out_shape", "size", "pooled_size", "pool_size", "output_size", "reps"),
    *("begin", "end", "strides", "padding", "dilation", "kernel_size", "channels", "units", "pad_width"),
    *("exclusive", "batch_dims", "index_rank", "lhs_end", "rhs_end", "seq_axis", "batch_axis", "window_shape"),
    *("mode", "reduction", "equation", "layout", "out_layout", "sizes", "ratios", "steps", "offsets", "variances"),
    *("indices_or_sections", "repeats", "k", "output_padding", "crop_size"),
}
_PLAIN_AXIS = re.compile(
    "(SliceAxis|Concatenate|ExpandDims|Split|Softmax|BiasAdd|PRelu|Argsort|TopK|OneHot|.*Norm|.*uantize)Attrs"
)


class Metadata:
    """The first section in `text[start:end]`. With none there, it holds nothing."""

    def __init__(self, text: str, start: int, end: int, where: Origin) -> None:
        self._table: Any = None
        if match := _START.search(text, start, end):
            self._where = where._replace(line=text.count("\n", 0, match.start()) + 1)
            with self._reading("the metadata"):
                self._table = json.JSONDecoder(strict=False).raw_decode(text, match.start())[0]

    def __bool__(self) -> bool:
        return self._table is not None

    def constant(self, reference: Meta) -> Array:
        with self._reading(f"constant {reference.id} of the metadata"):
            encoded = self._table["b64ndarrays"][int(self._find(reference)["attrs"]["data"])]
            return read_tensor(base64.b64decode(encoded))

    def record(self, reference: Meta) -> dict[str, Any]:
        with self._reading(f"{reference.kind} {reference.id} of the metadata"):
            plain = ("axis", "begin", "end") if _PLAIN_AXIS.fullmatch(reference.kind) else ()
            return {
                name: self._object(int(text)) if name in _ROWS and name not in plain and text.isdigit() else _pod(text)
                for name, text in self._find(reference).get("attrs", {}).items()
            }

    def value(self, reference: Meta) -> Any:
        """A number or a string that the printer had no spelling for. Any other object is None."""
        with self._reading(f"{reference.kind} {reference.id} of the metadata"):
            return self._plain(self._find(reference))

    def _find(self, reference: Meta) -> Any:
        nodes = self._table["nodes"]
        group = nodes[self._table["root"]]
        if "keys" in group:  # since March 2019, each kind is numbered apart
            group = nodes[group["data"][[_kind(key) for key in group["keys"]].index(reference.kind)]]
        node = nodes[group["data"][int(reference.id)]]
        if _kind(node["type_key"]) != reference.kind:
            raise ValueError(f"it is a {node['type_key']}")
        return node

    def _object(self, row: int) -> Any:
        node = self._table["nodes"][row]
        if node["type_key"] == "Array":
            return [self._plain(self._table["nodes"][item]) for item in node.get("data", ())]
        return self._plain(node)

    def _plain(self, node: Any) -> Any:
        kind = _kind(node["type_key"])
        if kind == "Array":
            return [_pod(self._table["nodes"][item]["attrs"]["value"]) for item in node.get("data", ())]
        if kind == "String":
            return node.get("repr_str", "")
        return _pod(node["attrs"]["value"]) if kind.endswith("Imm") else None

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            remedy = "Copy the whole section, or delete it and give the constants with --weights."
            raise ReadError(f"cannot read {what}: {error}", where=self._where, remedy=remedy) from None


def section(constants: Sequence[Array]) -> str:
    """The table for these constants. Row 0 is the null object."""
    blank = {"_checked_type_": "0", "span": "0", "virtual_device_": "0"}
    nodes = [
        {"type_key": ""},
        {"type_key": "Map", "keys": ["relay.Constant"], "data": [2]},
        {"type_key": "Array", "data": list(range(3, 3 + len(constants)))},
        *({"type_key": "relay.Constant", "attrs": {"data": str(at), **blank}} for at in range(len(constants))),
    ]
    encoded = [base64.b64encode(tensor_bytes(array)).decode() for array in constants]
    return json.dumps({"root": 1, "nodes": nodes, "b64ndarrays": encoded, "attrs": {"tvm_version": "0.19.0"}})


def _kind(type_key: str) -> str:
    return type_key.rpartition(".")[2]


def _pod(text: str) -> int | float | str:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?([\d.]+(e[-+]?\d+)?|inf|nan)", text) else text
