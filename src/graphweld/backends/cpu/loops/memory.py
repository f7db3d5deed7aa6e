"""Pointers, and access through them. An index's dependence on the lane decides what kind of access it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.backends.cpu.loops.lanes import any_lane, extract
from graphweld.backends.cpu.loops.program import ADDRESS
from graphweld.backends.cpu.loops.structure import draft, emit, lane, when
from graphweld.backends.cpu.loops.values import Reg, as_reg, compute, convert, index, select, vector
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import BOOL, I64, U8

_WIDEST_LOAD = 256  # bytes: 32 lanes of 64 bits


@dataclass(frozen=True)
class Pointer:
    """An address seen as an array of `dtype`, plus an offset in elements that is not added until it is used."""

    base: Reg
    dtype: DType
    offset: Dim = 0

    def __add__(self, offset: Dim) -> Pointer:
        return Pointer(self.base, self.dtype, self.offset + offset)

    def __getitem__(self, at: Dim) -> Reg:
        return load(self + at)

    def __setitem__(self, at: Dim, value: Any) -> None:
        store(self + at, value)

    @property
    def address(self) -> Reg:
        """One address, or one for each lane."""
        if self.offset == 0:
            return self.base
        offset = index(self.offset)
        return compute("address", ADDRESS, offset.lanes, [self.base, offset], self.dtype.itemsize)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype)


def _stride(pointer: Pointer, lanes: int) -> tuple[Pointer, Dim | None]:
    """The first lane's pointer and the distance between lanes, if they are evenly spaced."""
    name = str(lane(lanes))
    stride = dims.coefficient(pointer.offset, name)
    first = Pointer(pointer.base, pointer.dtype, dims.substitute(pointer.offset, {name: 0}))
    return first, None if stride is None or draft().lanes_of(first.offset) > 1 else stride


def _needed(mask: Reg | None) -> Reg | None:
    return None if mask is None or mask.literal else mask


def load(pointer: Pointer, mask: Reg | None = None) -> Reg:
    """Reads the lanes that `mask` allows. The others touch no memory, and are 0 unless all read one address."""
    if pointer.dtype == BOOL:
        return convert(load(Pointer(pointer.base, U8, pointer.offset), mask), BOOL)
    lanes, mask = draft().lanes_of(pointer.offset), _needed(mask)
    first, stride = _stride(pointer, lanes) if lanes > 1 else (pointer, 1)
    if stride == 1:
        if mask is not None and mask.lanes > 1 and lanes > 1:
            return compute("load", pointer.dtype, lanes, [first.address, mask])
        address = first.address
        if mask is not None:
            address = select(any_lane(mask), address, table(np.zeros(_WIDEST_LOAD, U8)).base)
        return compute("load", pointer.dtype, lanes, [address])
    if stride is not None and mask is None:  # faster than the gather instruction
        return vector([first[at * stride] for at in range(lanes)])
    return compute("gather", pointer.dtype, lanes, [pointer.address, _all_unless(mask, lanes)])


def store(pointer: Pointer, value: Any, mask: Reg | None = None) -> None:
    lanes, mask = draft().lanes_of(pointer.offset), _needed(mask)
    value = as_reg(value, pointer.dtype, lanes)
    assert value.lanes == lanes, "a vector needs an index with lanes"
    if pointer.dtype == BOOL:
        return store(Pointer(pointer.base, U8, pointer.offset), convert(value, U8), mask)
    first, stride = _stride(pointer, lanes) if lanes > 1 else (pointer, 1)
    if mask is not None and lanes == 1:
        with when(any_lane(mask)):
            store(pointer, value)
    elif stride == 1:
        emit("store", None, [first.address, value, *([] if mask is None else [_all_unless(mask, lanes)])])
    elif stride is not None and mask is None:
        for at in range(lanes):
            first[at * stride] = extract(value, at)
    else:
        emit("scatter", None, [pointer.address, value, _all_unless(mask, lanes)])


def _all_unless(mask: Reg | None, lanes: int) -> Reg:
    return as_reg(True if mask is None else mask, BOOL, lanes)


def prefetch(pointer: Pointer, level: int = 1, *, write: bool = False) -> None:
    """Asks for a line in the cache of that level. The address need not be valid."""
    emit("prefetch", None, [pointer.address], (level, write))


def stack(dtype: DType, count: int) -> Pointer:
    """An array in the function's stack frame."""
    return Pointer(compute("stack", ADDRESS, 1, (), max(count, 1) * dtype.itemsize), dtype)


def table(values: np.ndarray[Any, Any]) -> Pointer:
    """A read-only array in the code."""
    return Pointer(compute("table", ADDRESS, 1, (), values.tobytes()), values.dtype)


def atomic(operation: str, pointer: Pointer, *values: Any) -> Reg:
    """Sequentially consistent "load", "xchg", "add" or "cmpxchg" (expected, new) on an int64. Returns the old value."""
    return compute("atomic", I64, 1, [pointer.address, *(as_reg(value, I64) for value in values)], operation)
