"""The operations that Inductor and ExecuTorch put into the graphs that they print."""

from __future__ import annotations

from typing import Any

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.aten.scalars import Dims, Ints
from graphweld.formats.aten.table import call, row
from graphweld.formats.aten.tensors import Tensor
from graphweld.formats.reading import note
from graphweld.formats.tables import choose
from graphweld.ir import Dim, DType, Value
from graphweld.ir.types import F32, F64, I8, I64, U64


@row("prims.inductor_seeds")
def seeds(count: int, device: Any = None) -> Value:
    return ops.cast(common.uniform([count], F64) * 2.0**53, I64)


@row("prims.inductor_seed")
def seed(device: Any = None) -> Value:
    return ops.reshape(seeds(1), ())


@row("prims.inductor_lookup_seed")
def look_up_seed(seeds: Tensor, index: int) -> Tensor:
    return call("select_copy", [seeds, 0, index])


@row("prims.inductor_random")
def random(size: Dims, seed: Value, mode: str, align_dtype: Any = None) -> Value:
    """The same seed gives the same numbers, which is how a backward graph finds a dropout mask again."""
    note("inductor_random does not draw PyTorch's numbers, so seeds from a run in PyTorch give other masks")
    return choose("mode", mode, {"rand": common.uniform, "randn": common.normal})(size, F32, ops.cast(seed, U64))


@row("prims.inductor_randint")
def random_integers(low: Dim, high: Dim, size: Dims, seed: Value) -> Value:
    return ops.cast(common.uniform(size, F64, ops.cast(seed, U64)) * (high - low), I64) + low


@row("prims.inductor_force_stride_order")
def with_strides(input: Value, stride: Dims) -> Value:
    return input


@row("dim_order_ops._clone_dim_order", "dim_order_ops._to_dim_order_copy")
def with_dim_order(self: Value, dtype: DType | None = None, dim_order: Any = None) -> Value:
    return ops.cast(self, dtype or self.dtype)


@row("prims.prepare_softmax_online")
def prepare_softmax(a: Value, dim: int) -> tuple[Value, Value]:
    largest = ops.reduce(a, "max", dim, True)
    return largest, ops.reduce(ops.exp(a - largest), "sum", dim, True)


def _window_starts(pooled: Value, stride: Ints, padding: Ints) -> list[Value]:
    axes = range(pooled.rank - len(stride), pooled.rank)
    return [ops.positions(pooled.shape, axis) * step - pad for axis, step, pad in zip(axes, stride, padding)]


@row("prims._low_memory_max_pool_with_offsets", "prims._low_memory_max_pool2d_with_offsets")
def max_pool_with_offsets(
    self: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[Value, Value]:
    """An offset says where in its window a maximum came from."""
    pooled = call(
        f"max_pool{len(kernel_size)}d_with_indices", [self, kernel_size, stride, padding, dilation, ceil_mode]
    )
    best, index = (x.value for x in pooled)
    offsets, weight = ops.full(best.shape, 0, I64), 1
    axes = zip(self.shape[-len(kernel_size) :], kernel_size, dilation, _window_starts(best, stride, padding))
    for extent, size, gap, start in reversed(list(axes)):
        offsets = offsets + (ops.rem(index, extent) - start) / gap * weight
        index, weight = index / extent, weight * size
    return best, ops.cast(offsets, I8)


@row("prims._low_memory_max_pool_offsets_to_indices")
def offsets_to_indices(
    self: Value, kernel_size: Ints, input_size: Dims, stride: Ints, padding: Ints, dilation: Ints
) -> Value:
    offsets, index = ops.cast(self, I64), ops.full(self.shape, 0, I64)
    weight: Dim = 1
    axes = zip(input_size, kernel_size, dilation, _window_starts(self, stride, padding), strict=True)
    for extent, size, gap, start in reversed(list(axes)):
        index = index + (start + ops.rem(offsets, size) * gap) * weight
        offsets, weight = offsets / size, weight * extent
    return index


@row("prims._low_memory_max_pool2d_offsets_to_indices")
def offsets_to_indices_2d(
    self: Value, kernel_width: int, input_width: Dim, stride: Ints, padding: Ints, dilation: Ints | None = None
) -> Value:
    """Heights play no part in an index, so any that an offset cannot reach will do."""
    return offsets_to_indices(self, [2**8, kernel_width], [1, input_width], stride, padding, dilation or [1, 1])
