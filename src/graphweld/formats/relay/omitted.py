"""Attribute records that the printer left out, derived from the printed types or taken from common practice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphweld.errors import InputError
from graphweld.formats.printed import Printed
from graphweld.formats.reading import Assembly
from graphweld.formats.relay.syntax import Meta, Type
from graphweld.ir import Value

Attributes = dict[str, Any]

# No type shows a threshold, so detection takes GluonCV's defaults.
_CUSTOMARY: dict[str, Attributes] = {
    "vision.get_valid_counts": {"score_threshold": 0.01},
    "vision.nms": {"iou_threshold": 0.45, "top_k": 400, "force_suppress": False, "invalid_to_bottom": True},
    "nn.batch_matmul": {"transpose_a": False, "transpose_b": True},
}


class Records:
    """Decides each record once, and notes what it decided."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._given = {str(id): record for id, record in assembly.request.attributes.items()}
        self._decided: dict[tuple[str, str], Attributes] = {}
        self._sliced: dict[tuple[Value, int], int] = {}  # where the last slice of a value along an axis ended

    def attributes(self, record: Meta, operation: str, operands: Sequence[Any], printed: Type) -> Attributes:
        key = record.kind, record.id
        if key not in self._decided:
            # Late printers number each kind of record from 0, so a key may name the kind too.
            given = self._given.get(f"{record.kind}[{record.id}]", self._given.get(record.id))
            derived = self._derive(operation, operands, printed, given or {})
            if derived is None and given is None:
                raise InputError(
                    f"the dump omits the attributes of {operation} (record {record.id}), which no type shows",
                    remedy=f"Give them by TVM's names, as in attributes={{{record.id}: {{'axis': 1}}}}.",
                )
            self._decided[key] = {**(derived or {}), **(given or {})}
            assumed = ", ".join(
                f"{name}={value}" for name, value in self._decided[key].items() if name not in (given or {})
            )
            if assumed:
                self._assembly.note(
                    f"attributes {record.id} ({operation}, line {record.line}) are omitted; assumed {assumed}"
                )
        return self._decided[key]

    def check_all_used(self) -> None:
        used = {key for kind, id in self._decided for key in (id, f"{kind}[{id}]")}
        if unused := [id for id in self._given if id not in used]:
            remedy = "graph.notes lists the records that it omits."
            raise InputError(f"the dump omits no attribute record {', '.join(unused)}", remedy=remedy)

    def _derive(
        self, operation: str, operands: Sequence[Any], printed: Type, given: Mapping[str, Any]
    ) -> Attributes | None:
        if operation in _CUSTOMARY:
            return _CUSTOMARY[operation]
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
        if not operands or not isinstance(x := operands[0], Value):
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
