"""Sequences and optionals, which exist only while reading. A sequence is a list of tensors, or a loop's rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common
from graphweld.formats.known import known
from graphweld.formats.onnx.operations.table import Subgraph, rule
from graphweld.formats.onnx.sizes import sizes
from graphweld.formats.tables import Raw
from graphweld.ir import Value, dims
from graphweld.ir.types import BOOL, I64
from graphweld.ops.operands import axis_of


@dataclass(frozen=True)
class Appended:
    """Stands for a sequence inside a loop's body, which may do nothing with it but add these to its end."""

    items: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Rows(Sequence[Value]):
    """The sequence that a loop built, as one tensor. Taking it apart needs a fixed number of rows."""

    stacked: Value

    def __len__(self) -> int:
        return common.fixed(self.stacked.shape[0])

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        return ops.squeeze(ops.narrow(self.stacked, 0, range(len(self))[at], 1), 0)


@rule("SequenceEmpty")
def sequence_empty(dtype: int = 1) -> list[Value]:
    return []


@rule("SequenceConstruct")
def sequence_construct(*inputs: Value) -> list[Value]:
    return list(inputs)


@rule("SequenceLength")
def sequence_length(sequence: Sequence[Value]) -> Value:
    return ops.scalar(sequence.stacked.shape[0] if isinstance(sequence, Rows) else len(sequence), I64)


@rule("SequenceAt")
def sequence_at(sequence: Sequence[Value], position: Value) -> Value:
    if isinstance(sequence, list) and (place := known(position)) is not None:
        return sequence[place.item()]
    stacked = sequence.stacked if isinstance(sequence, Rows) else ops.stack(sequence, 0)
    return ops.take(stacked, ops.wrap_index(ops.reshape(position, ()), stacked.shape[0]), 0)


@rule("SequenceInsert")
def sequence_insert(sequence: Raw, tensor: Value, position: int | None = None) -> list[Value] | Appended:
    if isinstance(sequence, Appended) and position is None:
        return Appended((*sequence.items, tensor))
    place = len(sequence) if position is None else position
    if abs(place) > len(sequence):
        raise GraphError(f"a sequence of {len(sequence)} tensors has no position {place}")
    return [*sequence[:place], tensor, *sequence[place:]]


@rule("SequenceErase")
def sequence_erase(sequence: list[Value], position: int = -1) -> list[Value]:
    rest = list(sequence)
    del rest[position]
    return rest


@rule("SequenceMap")
def sequence_map(first: list[Value], *others: Value, body: Subgraph, outputs: int) -> tuple[list[Value], ...]:
    rows = [body(x, *(it[at] if isinstance(it, Sequence) else it for it in others)) for at, x in enumerate(first)]
    return tuple([row[at] for row in rows] for at in range(outputs))


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: Sequence[Value], axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, Rows):
        return (ops.stack if new_axis else ops.concat)(list(sequence), axis)
    at = axis_of(axis, sequence.stacked.rank - 1 + new_axis)
    x = ops.move_axis(sequence.stacked, 0, at)
    return x if new_axis else ops.reshape(x, (*x.shape[:at], dims.product(x.shape[at : at + 2]), *x.shape[at + 2 :]))


@rule("SplitToSequence")
def split_to_sequence(input: Value, split: Value | None = None, axis: int = 0, keepdims: int = 1) -> list[Value]:
    if split is not None and split.rank:
        return ops.split(input, axis, sizes(split))
    each = 1 if split is None else common.fixed(sizes(split)[0])
    parts = [ops.slice_range(input, axis, at, at + each) for at in range(0, common.fixed(input.shape[axis]), each)]
    return parts if keepdims or split is not None else [ops.squeeze(part, axis) for part in parts]


@rule("Optional")
def optional(input: Raw = None, type: Raw = None) -> Any:
    return input


@rule("OptionalHasElement")
def optional_has_element(input: Raw = None) -> Value:
    return ops.constant(input is not None, BOOL)


@rule("OptionalGetElement")
def optional_get_element(input: Raw = None) -> Any:
    if input is None:
        raise GraphError("the optional is empty")
    return input
