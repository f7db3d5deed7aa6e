"""Views, which alias their operand, and the operations that rearrange elements into a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common, limits
from graphweld.formats.aten import layout
from graphweld.formats.aten.scalars import Dims, Ints, Number, Offset, Offsets, Operand, Values, convert, promote
from graphweld.formats.aten.table import call, row
from graphweld.formats.aten.tensors import Rows, Tensor, new_list, with_view_replaced
from graphweld.formats.tables import only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.dims import maximum
from graphweld.ir.types import FLOATS, I64
from graphweld.ops.operands import axis_of


@row("alias", "lift_fresh", "resolve_conj", "resolve_neg", result="view")
def alias(self: Value) -> Value:
    return self


@row("detach", "data", result="view")
def detach(self: Value) -> Value:
    is_literal = (node := self.made_by(ops.constant)) is not None and node.attrs["name"] is None
    return self if is_literal or self.dtype not in FLOATS else ops.stop_gradient(self)


@row()
def contiguous(self: Tensor, memory_format: Any = None) -> Tensor:
    wanted = layout.in_format(self.shape, memory_format) or layout.dense(self.shape)
    return self if layout.agree(self.shape, self.strides, wanted) else Tensor(self.value, wanted)


@row("view", "_unsafe_view", result="view")
def view(self: Value, size: Dims) -> Value:
    return ops.reshape(self, size)


@row(result="view or copy")
def reshape(self: Value, shape: Dims) -> Value:
    return ops.reshape(self, shape)


@row("view_as", result="view")
@row("reshape_as", result="view or copy")
def view_as(self: Value, other: Tensor) -> Value:
    return ops.reshape(self, other.shape)


@row(result="view or copy")
def flatten(self: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    shape = self.shape or (1,)
    first, end = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape)) + 1
    return ops.reshape(self, (*shape[:first], dims.product(shape[first:end]), *shape[end:]))


@row(result="view")
def unflatten(self: Value, dim: int, sizes: Dims) -> Value:
    dim = axis_of(dim, self.rank)
    return ops.reshape(self, (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))


@row(result="view")
def squeeze(self: Value, dim: Ints | None = None) -> Value:
    axes = range(self.rank) if dim is None or not self.rank else [axis_of(axis, self.rank) for axis in dim]
    for size in (self.shape[axis] for axis in axes if not isinstance(self.shape[axis], int)):
        problem = f"squeezing {self.type} would change its rank"
        ops.require((size - 1) * (size - 1) - 1, f"{problem} (squeeze only fixed axes, or export with this size fixed)")
    return ops.squeeze(self, [axis for axis in axes if self.shape[axis] == 1])


@row(result="view")
def unsqueeze(self: Value, dim: int) -> Value:
    return ops.unsqueeze(self, dim)


@row(result="view")
def permute(self: Value, dims: Ints) -> Value:
    return ops.transpose(self, dims)


@row("transpose", "swapaxes", "swapdims", result="view")
def transpose(self: Value, dim0: int, dim1: int) -> Value:
    return ops.swap_axes(self, dim0, dim1) if self.rank else self


@row("t", "numpy_T", "T", result="view")
def reverse_axes(self: Value) -> Value:
    return ops.transpose(self, range(self.rank)[::-1])


@row("mT", result="view")
def transpose_matrices(self: Value) -> Value:
    return ops.swap_axes(self)


@row("movedim", "moveaxis", result="view")
def movedim(self: Value, source: Ints, destination: Ints) -> Value:
    moved = {axis_of(to, self.rank): axis_of(at, self.rank) for at, to in zip(source, destination, strict=True)}
    others = (axis for axis in range(self.rank) if axis not in moved.values())
    return ops.transpose(self, [moved[axis] if axis in moved else next(others, 0) for axis in range(self.rank)])


@row("expand", "broadcast_to", result="view")
def expand(self: Value, size: Dims, implicit: bool = False) -> Value:
    return ops.broadcast(self, [self.shape[at] if n == -1 else n for at, n in enumerate(size, -len(size))])


@row(result="view")
def expand_as(self: Value, other: Tensor) -> Value:
    return ops.broadcast(self, other.shape)


@row()
def broadcast_tensors(tensors: Sequence[Any]) -> list[Tensor]:
    shape = ops.broadcast_shape(*(call("size", [tensor]) for tensor in tensors))
    return new_list([call("expand", [tensor, shape]) for tensor in tensors])


def _wrapped(index: Offset, size: Dim) -> Dim:
    if isinstance(index, Number):
        return ops.define_size(ops.wrap_index(index.value, size), size)
    return index if dims.proves(index) else index + size * dims.minimum(dims.maximum(-index, 0), 1)


def _clamped(bound: Offset | None, size: Dim) -> Dim | None:
    if not isinstance(bound, Number):
        return bound
    return ops.define_size(ops.minimum(ops.maximum(ops.wrap_index(bound.value, size), 0), size), size)


def _signed(amount: Offset) -> Dim:
    """A size is never negative, but the difference of two may be."""
    if not isinstance(amount, Number):
        return amount
    return ops.define_size(ops.maximum(amount.value, 0)) - ops.define_size(ops.maximum(-amount.value, 0))


@row(result="view")
def select(self: Value, dim: int, index: Number | Dim) -> Value:
    size = self.shape[axis_of(dim, self.rank)]
    if isinstance(index, Number):
        return ops.take(self, ops.wrap_index(index.value, size), dim)
    return ops.squeeze(ops.narrow(self, dim, _wrapped(index, size), 1), dim)


@row("slice", result="view")
def slice_axis(
    self: Value, dim: int = 0, start: Offset | None = None, end: Offset | None = None, step: int = 1
) -> Value:
    if step < 1:
        raise GraphError(f"a slice's step must be positive, not {step}")
    size = self.shape[axis_of(dim, self.rank)]
    return ops.slice_range(self, dim, _clamped(start, size), _clamped(end, size), step)


@row(result="view")
def narrow(self: Value, dim: int, start: Offset, length: Dim) -> Value:
    return ops.narrow(self, dim, _wrapped(start, self.shape[dim]), length)


def _fixed(count: Dim, x: Value) -> int:
    if not isinstance(count, int):
        sizes = ", ".join(sorted(count.symbols))
        raise GraphError(f"how many pieces {x.type} makes depends on {sizes}", remedy=f"Give {sizes} a fixed size.")
    return count


@row("split", "unsafe_split", result="view")
def split(self: Value, split_size: Dim, dim: int = 0) -> Values:
    size = self.shape[dim]
    count = max(_fixed(dims.ceil_div(size, split_size), self), 1) if size != 0 else 1
    limits.NODES.check(count, "pieces")
    return ops.split(self, dim, [*[split_size] * (count - 1), size - split_size * (count - 1)])


@row("split_with_sizes", "unsafe_split_with_sizes", "split", result="view")
def split_with_sizes(self: Value, split_sizes: Dims, dim: int = 0) -> Values:
    return ops.split(self, dim, split_sizes)


@row("chunk", "unsafe_chunk", "ConstantChunk", result="view")
def chunk(self: Value, chunks: int, dim: int = 0) -> Values:
    size = self.shape[dim]
    piece = dims.ceil_div(size, chunks)
    if isinstance(size, int) and size:
        return split(self, piece, dim)
    last = size - piece * (limits.NODES.check(chunks, "pieces") - 1)
    if size != 0:
        ops.require(last - 1, f"{self.type} makes fewer than {chunks} chunks")
    return ops.split(self, dim, [*[piece] * (chunks - 1), last])


@row(result="view")
def unbind(self: Value, dim: int = 0) -> Values:
    return [select(self, dim, at) for at in range(limits.NODES.check(_fixed(self.shape[dim], self), "pieces"))]


@row(result="view")
def diagonal(self: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = movedim(self, [dim1, dim2], [0, 1])
    top, left = max(-offset, 0), max(offset, 0)
    along = ops.iota(dims.maximum(dims.minimum(x.shape[0] - top, x.shape[1] - left), 0))
    return ops.move_axis(ops.gather(x, [along + top, along + left]), 0, -1)


@row(result="view")
def unfold(self: Value, dimension: int, size: int, step: int) -> Value:
    return common.sliding_windows(self, axis_of(dimension, self.rank), size, step)


@row()
def slice_scatter(
    self: Value, src: Value, dim: int = 0, start: Offset | None = None, end: Offset | None = None, step: int = 1
) -> Value:
    return with_view_replaced(self, slice_axis(self, dim, start, end, step), src)


@row()
def select_scatter(self: Value, src: Value, dim: int, index: Number | Dim) -> Value:
    return with_view_replaced(self, select(self, dim, index), src)


@row()
def diagonal_scatter(self: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return with_view_replaced(self, diagonal(self, offset, dim1, dim2), src)


@row()
def slice_backward(grad_output: Value, input_sizes: Dims, dim: int, start: Offset, end: Offset, step: int) -> Value:
    return slice_scatter(ops.full(input_sizes, 0, grad_output.dtype), grad_output, dim, start, end, step)


@row()
def select_backward(grad_output: Value, input_sizes: Dims, dim: int, index: Number | Dim) -> Value:
    return select_scatter(ops.full(input_sizes, 0, grad_output.dtype), grad_output, dim, index)


@row("stack")
def stack_rows(tensors: list[Rows], dim: int = 0) -> Value:
    return ops.move_axis(tensors[0].stacked.value, 0, dim)


@row("cat")
def cat_rows(tensors: list[Rows], dim: int = 0) -> Value:
    dim = axis_of(dim, len(tensors[0].stacked.shape) - 1)
    return flatten(stack_rows(tensors, dim), dim, dim + 1)


@row("cat", "concat", "concatenate")
def cat(tensors: Values, dim: int = 0) -> Value:
    promoted = promote(*tensors)
    return ops.concat([x for x in promoted if x.shape != (0,)] or promoted[:1], dim)  # [] joins with any shape


@row()
def stack(tensors: Values, dim: int = 0) -> Value:
    return ops.stack(promote(*tensors), dim)


@row()
def repeat(self: Value, repeats: Dims) -> Value:
    return ops.tile(self, repeats)


@row()
def tile(self: Value, dims: Dims) -> Value:
    return ops.tile(self, dims)


@row()
def repeat_interleave(self: Value, repeats: Dim, dim: int | None = None, output_size: Dim | None = None) -> Value:
    x, axis = (flatten(self), 0) if dim is None else (self, axis_of(dim, self.rank))
    spread = ops.broadcast(ops.unsqueeze(x, axis + 1), (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]))
    return flatten(spread, axis, axis + 1)


@row()
def flip(self: Value, dims: Ints) -> Value:
    return ops.flip(self, dims)


@row()
def roll(self: Value, shifts: Offsets, dims: Ints | None = None) -> Value:
    if not dims:
        return ops.reshape(roll(flatten(self), shifts, [0]), self.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        size = self.shape[axis]
        if isinstance(shift, Number):
            self = ops.take(self, common.floor_mod(ops.iota(size) - shift.value, ops.scalar(size, I64)), axis)
        elif size != 0:
            moved = shift % maximum(size, 1)
            self = ops.concat(ops.split(self, axis, [size - moved, moved])[::-1], axis)
    return self


def _pairs(x: Value, pad: Offsets) -> list[tuple[Dim, Dim]]:
    """ATen lists the amounts from the last axis backwards."""
    pairs = list(zip(map(_signed, pad[::2]), map(_signed, pad[1::2]), strict=True))[::-1]
    return [(0, 0)] * (x.rank - len(pairs)) + pairs


@row()
def constant_pad_nd(self: Value, pad: Offsets, value: Operand | None = None) -> Value:
    return ops.pad(self, _pairs(self, pad), convert(value or 0, self.dtype))


@row("pad")
def pad_by_mode(self: Value, pad: Offsets, mode: str = "constant", value: Operand | None = None) -> Value:
    if mode == "constant":
        return constant_pad_nd(self, pad, value)
    only("mode", mode, "constant", "reflect", "replicate", "circular")
    pairs = _pairs(self, pad)
    growth = [[dims.maximum(amount, 0) for amount in pair] for pair in pairs]
    cuts = [[dims.minimum(amount, 0) for amount in pair] for pair in pairs]
    if mode == "circular":
        return common.pad_from_inside(ops.pad(self, cuts), growth, "wrap")
    return ops.pad(common.pad_from_inside(self, growth, "edge" if mode == "replicate" else mode), cuts)


def _padding(stem: str, mode: str) -> None:
    @row(*(f"{stem}_pad{rank}d" for rank in (1, 2, 3)))
    def padded(self: Value, padding: Offsets) -> Value:
        return pad_by_mode(self, padding, mode)


_padding("reflection", "reflect")
_padding("replication", "replicate")


@row()
def pixel_shuffle(self: Value, upscale_factor: int) -> Value:
    batch, image = self.shape[:-3], self.shape[-3:]
    spread = common.depth_to_space(ops.reshape(self, (dims.product(batch), *image)), upscale_factor, "CRD")
    return ops.reshape(spread, (*batch, *spread.shape[1:]))
