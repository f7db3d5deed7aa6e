"""Attribute records that the printer left out, derived from the printed types or taken from common practice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphweld.errors import InputError
from graphweld.formats.printed_types import Printed
from graphweld.formats.reading import Assembly
from graphweld.formats.relay.metadata import Metadata
from graphweld.formats.relay.syntax import Meta, Type
from graphweld.ir import Value

Attributes = dict[str, Any]

# No type shows a threshold, so detection takes GluonCV's defaults.
_CUSTOMARY: dict[str, Attributes] = {
    "vision.get_valid_counts": {"score_threshold": 0.01},
    "vision.nms": {"iou_threshold": 0.45, "top_k": 400, "force_suppress": False, "invalid_to_bottom": True},
    "vision.all_class_non_max_suppression": {"output_format": "onnx"},
    "nn.batch_matmul": {"transpose_a": False, "transpose_b": True},
}


# Operations whose records their printed types can show.
_DERIVABLE = {"zeros", "ones", "full", "broadcast_to", "reshape", "cast", "slice_like", "slice_axis"}
_ALONG_AN_AXIS = {"scatter", "scatter_add", "cumsum", "cumprod"}
_HINTS = {"on_device", "device_copy", "annotation.cast_hint", "annotation.compiler_begin", "annotation.compiler_end"}
_LATE_DETECTION = {"vision.get_valid_counts", "vision.non_max_suppression"}


class Records:
    """Decides each record once, and notes what it assumed. `uses` are all the records, with their operations."""

    def __init__(self, assembly: Assembly, metadata: Metadata, uses: Mapping[Meta, str]) -> None:
        self._assembly, self._metadata, self._uses = assembly, metadata, uses
        self._given = {str(id): record for id, record in assembly.request.attributes.items()}
        self._decided: dict[tuple[str, str], Attributes] = {}
        self._sliced: dict[tuple[Value, int], int] = {}  # where the last slice of a value along an axis ended

    def attributes(self, record: Meta, operation: str, operands: Sequence[Any], printed: Type) -> Attributes:
        key = record.kind, record.id
        if key in self._decided:
            return self._decided[key]
        given = self._given_for(record)
        if self._metadata:
            return self._decided.setdefault(key, self._metadata.record(record) | dict(given or {}))
        derived = self._derive(operation, operands, printed, given or {})
        if derived is None and given is None:
            raise self._omission(record, operation)
        assumed = {name: value for name, value in (derived or {}).items() if name not in (given or {})}
        if assumed:
            listed = ", ".join(f"{name}={value}" for name, value in assumed.items())
            self._assembly.note(
                f"attributes {record.id} ({operation}, line {record.line}) are omitted; assumed {listed}"
            )
        return self._decided.setdefault(key, {**assumed, **(given or {})})

    def lacking(self) -> list[str]:
        """The records that are still to come, were not given, and cannot be worked out."""
        guessable = {*_DERIVABLE, *_CUSTOMARY, *_HINTS, *_LATE_DETECTION}
        return [
            f"{record.kind}[{record.id}] ({operation}, line {record.line})"
            for record, operation in ({} if self._metadata else self._uses).items()
            if operation not in guessable and record[:2] not in self._decided and self._given_for(record) is None
        ]

    def _given_for(self, record: Meta) -> Mapping[str, Any] | None:
        """Late printers number each kind of record from 0, so a key may name the kind too."""
        return self._given.get(f"{record.kind}[{record.id}]", self._given.get(record.id))

    def _omission(self, record: Meta, operation: str) -> InputError:
        key = f"{record.kind}[{record.id}]"
        listed = dict.fromkeys([f"{key} ({operation}, line {record.line})", *self.lacking()])
        return InputError(
            f"the dump omits attributes that no type shows: {', '.join(listed)}",
            remedy=f"Print it with show_meta_data=True, or give them by TVM's names: attributes={{{key!r}: {{...}}}}.",
        )

    def check_all_used(self) -> None:
        used = {key for kind, id in self._decided for key in (id, f"{kind}[{id}]")}
        if unused := [id for id in self._given if id not in used]:
            remedy = "graph.notes lists the records that it omits."
            raise InputError(f"the dump omits no attribute record {', '.join(unused)}", remedy=remedy)

    def _derive(
        self, operation: str, operands: Sequence[Any], printed: Type, given: Mapping[str, Any]
    ) -> Attributes | None:
        if operation in _HINTS:
            return {}
        x = operands[0] if operands and isinstance(operands[0], Value) else None
        if x and x.rank == 3 and operation in _LATE_DETECTION and len(operands) > 1:
            return _late_detection(operation, x, printed)
        if operation in _CUSTOMARY:
            return _CUSTOMARY[operation]
        if x and operation in _ALONG_AN_AXIS and (x.rank == 1 or "axis" in given):
            is_widened = operation.startswith("cum") and isinstance(printed, Printed) and printed.dtype != x.dtype
            return {"axis": 0} | ({"dtype": printed.dtype.name} if is_widened else {})
        if not isinstance(printed, Printed) or None in printed.shape:
            return None
        shape: Any = list(printed.shape)
        if operation in ("zeros", "ones", "full"):
            return {"shape": shape, "dtype": printed.dtype.name}
        if operation in ("broadcast_to", "reshape", "cast"):
            return (
                {"dtype": printed.dtype.name}
                if operation == "cast"
                else {"newshape" if operation == "reshape" else "shape": shape}
            )
        if x is None:
            return None
        shortened = [axis for axis, (have, want) in enumerate(zip(x.shape, shape)) if have != want]
        if operation == "slice_like":
            return {"axes": shortened}
        if operation == "slice_axis" and len(shortened) <= 1 <= x.rank == len(shape):
            axis = shortened[0] if shortened else 0
            begin = self._next_start(x, axis, shape[axis])
            begin = given["begin"] if isinstance(given.get("begin"), int) else begin
            end = begin + shape[axis]
            return {"axis": axis, "begin": begin, "end": None if begin < 0 == end else end}
        return None

    def _next_start(self, x: Value, axis: int, length: int) -> int:
        """Slices of one value along one axis lie end to end from 0, and start over when the next would not fit."""
        start, extent = self._sliced.get((x, axis), 0), x.shape[axis]
        if isinstance(extent, int) and start + length > extent:
            start = 0
        self._sliced[x, axis] = start + length
        return start


def _late_detection(operation: str, rows: Value, printed: Type) -> Attributes:
    """What TVM's importers pass: rows of five have no class, and are suppressed for their indices."""
    has_class = rows.shape[2] != 5
    columns: Attributes = {"id_index": 0, "score_index": 1} if has_class else {"id_index": -1, "score_index": 0}
    if operation == "vision.get_valid_counts":
        return columns
    gives_indices = not has_class if printed is None else isinstance(printed, tuple) or len(printed.shape) == 2
    return columns | {
        "coord_start": 2 if has_class else 1,
        "force_suppress": not has_class,
        "top_k": -1,
        "return_indices": gives_indices,
        "invalid_to_bottom": not gives_indices,
    }
