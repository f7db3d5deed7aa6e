"""Reading a tensor's bytes as another element type."""

from __future__ import annotations

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.aten.table import row
from graphweld.formats.aten.tensors import Tensor
from graphweld.ir import DType, Value
from graphweld.ir.types import BOOL, I64, U8


def reinterpreted(x: Value, dtype: DType) -> Value:
    """The last axis grows or shrinks with the width. Bytes are in little-endian order."""
    old, new = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    if old != new and not x.rank:
        raise GraphError(f"{x.type} has no axis along which to be viewed as {dtype}")
    bits, wide = ops.cast(x, U8) if x.dtype == BOOL else ops.bitcast(x, f"uint{old}"), f"uint{max(old, new)}"
    if old > new:
        pieces = ops.shift_right(ops.unsqueeze(bits, -1), ops.cast(ops.iota(old // new) * new, wide))
        bits = ops.merge_axes(ops.cast(pieces, f"uint{new}"), x.rank - 1)
    elif old < new:
        pieces = ops.reshape(ops.cast(bits, I64), (*x.shape[:-1], x.shape[-1] // (new // old), new // old))
        bits = ops.cast(ops.reduce(ops.shift_left(pieces, ops.iota(new // old) * old), "sum", -1), wide)
    return ops.cast(bits, BOOL) if dtype == BOOL else ops.bitcast(bits, dtype)


@row()
def view_dtype(self: Tensor, dtype: DType) -> Tensor:
    return self if dtype == self.dtype else view_dtype_copy(self.value, dtype).standing_for(self)


@row()
def view_dtype_copy(self: Value, dtype: DType) -> Tensor:
    return Tensor(reinterpreted(self, dtype))
