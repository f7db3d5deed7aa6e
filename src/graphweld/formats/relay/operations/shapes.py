"""Operators that create, rearrange or index tensors."""

from __future__ import annotations

import itertools
import re
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common
from graphweld.formats.known import known, shape_tensor
from graphweld.formats.relay.operations.table import OPERATIONS, rule
from graphweld.formats.tables import Raw, choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import I32, I64, INTEGERS
from graphweld.ops.operands import axis_of


@rule("reshape")
def reshape(data: Value, newshape: list[Dim], allowzero: bool = False, reverse: bool = False) -> Value:
    """0 copies a size, -1 infers one, -2 copies the rest, -3 merges two, and -4 splits one into the next two codes."""
    if reverse:  # the codes are matched from the right
        mirrored = reshape(ops.reshape(data, data.shape[::-1]), newshape[::-1], allowzero)
        return ops.reshape(data, mirrored.shape[::-1])
    codes = iter(newshape if isinstance(newshape, list) else [newshape])
    shape: list[Dim] = []
    at = 0
    for code in codes:
        if code == -2:
            shape += data.shape[at:]
        elif code == -3:
            shape.append(data.shape[at] * data.shape[at + 1])
        elif code == -4:
            first, second = itertools.islice(codes, 2)
            whole = data.shape[at]
            shape += [whole // second if first == -1 else first, whole // first if second == -1 else second]
        else:
            shape.append(data.shape[at] if code == 0 and not allowzero else code)
        at = data.rank if code == -2 else at + 2 if code == -3 else at + 1
    return ops.reshape(data, shape)


@rule("contrib_reverse_reshape", "_contrib_reverse_reshape")
def reverse_reshape(data: Value, newshape: list[Dim], allowzero: bool = False, reverse: bool = True) -> Value:
    return reshape(data, newshape, allowzero, reverse=True)


@rule("reshape_like")
def reshape_like(
    data: Value,
    like: Value,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Value:
    after = () if lhs_end is None else data.shape[lhs_end:]
    return ops.reshape(data, (*data.shape[:lhs_begin], *like.shape[rhs_begin:rhs_end], *after))


@rule("collapse_sum_to")
def collapse_sum_to(data: Value, target: list[Dim], shape: Any = None, dtype: str = "") -> Value:
    padded = [1] * (data.rank - len(target)) + target
    axes = [axis for axis, size in enumerate(padded) if size == 1]
    return ops.reshape(ops.reduce(data, "sum", axes, keepdims=True), target)


@rule("collapse_sum_like")
def collapse_sum_like(data: Value, like: Value) -> Value:
    return collapse_sum_to(data, list(like.shape))


@rule("dyn.reshape")
def dynamic_reshape(
    data: Value, shape: list[Dim], newshape: Any = None, allowzero: bool = False, reverse: bool = False
) -> Value:
    return reshape(data, shape, allowzero, reverse)


@rule("nn.batch_flatten")
def batch_flatten(data: Value) -> Value:
    return ops.reshape(data, (data.shape[0], dims.product(data.shape[1:])))


@rule("transpose")
def transpose(data: Value, axes: list[int] | None = None) -> Value:
    return ops.transpose(data, axes or reversed(range(data.rank)))


@rule("expand_dims")
def expand_dims(data: Value, axis: Any, num_newaxis: int = 1) -> Value:
    (axis,) = axis if isinstance(axis, list) else [axis]
    first = axis_of(axis, data.rank + 1)
    return ops.unsqueeze(data, range(first, first + num_newaxis))


@rule("squeeze")
def squeeze(data: Value, axis: list[int] | None = None) -> Value:
    return ops.squeeze(data, [at for at, size in enumerate(data.shape) if size == 1] if axis is None else axis)


def _of_one_width(parts: tuple[Value, ...]) -> list[Value]:
    """An int32 constant among int64 parts comes from a literal whose width was not printed."""
    is_wide = any(part.dtype == I64 for part in parts)
    return [ops.cast(x, I64) if is_wide and x.dtype == I32 and known(x) is not None else x for x in parts]


@rule("concatenate")
def concatenate(data: tuple[Value, ...], axis: int = 0) -> Value:
    return ops.concat(_of_one_width(data), axis)


@rule("stack")
def stack(data: tuple[Value, ...], axis: int = 0) -> Value:
    return ops.stack(_of_one_width(data), axis)


@rule("split")
def split(data: Value, indices_or_sections: int | list[int], axis: int = 0) -> tuple[Value, ...]:
    extent = data.shape[axis_of(axis, data.rank)]
    if isinstance(indices_or_sections, int):
        return tuple(ops.split(data, axis, [extent // indices_or_sections] * indices_or_sections))
    cuts: list[Dim] = [0, *indices_or_sections, extent]
    return tuple(ops.split(data, axis, [end - start for start, end in itertools.pairwise(cuts)]))


@rule("strided_slice")
def strided_slice(
    data: Value,
    begin: list[Any],
    end: list[Any],
    strides: list[int] | None = None,
    slice_mode: str = "end",
    axes: list[int] | None = None,
) -> Value:
    by_size = choose("slice_mode", slice_mode, {"end": False, "size": True})
    for at, (start, stop, step) in enumerate(itertools.zip_longest(begin, end, strides or [])):
        axis = axes[at] if axes else at
        if by_size:
            data = ops.slice_range(ops.slice_range(data, axis, start, None), axis, 0, None if stop == -1 else stop)
        else:
            data = ops.slice_range(data, axis, start, stop, 1 if step is None else step)
    return data


@rule("slice_axis")
def slice_axis(data: Value, axis: int, begin: int = 0, end: int | None = None) -> Value:
    return ops.slice_range(data, axis, begin, end or None)  # an end of 0 is how early Relay wrote "to the end"


@rule("slice_like")
def slice_like(data: Value, shape_like: Value, axes: list[int] | None = None) -> Value:
    for axis in range(min(data.rank, shape_like.rank)) if axes is None else axes:
        data = ops.narrow(data, axis, 0, shape_like.shape[axis_of(axis, data.rank)])
    return data


@rule("reverse")
def reverse(data: Value, axis: int) -> Value:
    return ops.flip(data, axis)


@rule("tile")
def tile(data: Value, reps: list[int]) -> Value:
    return ops.tile(data, reps)


@rule("repeat")
def repeat(data: Value, repeats: int, axis: int = 0) -> Value:
    axis = axis_of(axis, data.rank)
    before, extent, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    copies = ops.broadcast(ops.unsqueeze(data, axis + 1), (*before, extent, repeats, *after))
    return ops.reshape(copies, (*before, extent * repeats, *after))


@rule("broadcast_to")
def broadcast_to(data: Value, shape: list[Dim], dtype: str = "") -> Value:
    only("dtype", dtype, "", data.dtype.name)
    return ops.broadcast(data, shape)


@rule("nn.pad")
def pad(data: Value, pad_value: Value | float = 0, *, pad_width: list[list[int]], pad_mode: str = "constant") -> Value:
    if pad_mode == "constant":
        return ops.pad(data, pad_width, ops.cast(pad_value, data.dtype) if isinstance(pad_value, Value) else pad_value)
    only("pad_mode", pad_mode, "reflect", "edge")
    return common.pad_from_inside(data, pad_width, pad_mode)


@rule("nn.mirror_pad")
def mirror_pad(data: Value, pad_width: list[list[int]], mode: str = "SYMMETRIC") -> Value:
    only("mode", mode, "SYMMETRIC", "REFLECT")
    return common.pad_from_inside(data, pad_width, mode.lower())


@rule("nn.dilate")
def dilate(data: Value, strides: list[int] | None = None, dilation_value: float = 0) -> Value:
    for axis, stride in zip(range(data.rank), strides or [1, 1], strict=True):
        gaps = [(0, stride - 1 if at == axis + 1 else 0) for at in range(data.rank + 1)]
        shape = [size * stride if at == axis else size for at, size in enumerate(data.shape)]
        spread = ops.reshape(ops.pad(ops.unsqueeze(data, axis + 1), gaps, dilation_value), shape)
        data = ops.narrow(spread, axis, 0, shape[axis] - stride + 1)
    return data


@rule("layout_transform")
def layout_transform(data: Value, src_layout: str, dst_layout: str) -> Value:
    """In a layout such as NCHW16c, a small letter is an inner block of its capital's axis."""
    if src_layout == dst_layout:
        return data
    source, target = _axes(src_layout), _axes(dst_layout)
    majors = [letter for letter, _ in target if letter.isupper()]
    if len(source) != data.rank or set(majors) != {letter.upper() for letter, _ in source}:
        raise GraphError(f"cannot change {data.type} from layout {src_layout} to {dst_layout}")

    def grouped(axes: list[tuple[str, int]]) -> list[int]:
        """The axes in the order in which each capital is followed by its blocks."""
        return sorted(range(len(axes)), key=lambda at: (majors.index(axes[at][0].upper()), axes[at][0].islower()))

    def extent(letter: str, block: int) -> Dim:
        whole = dims.product(size for (other, _), size in zip(source, data.shape) if other.upper() == letter)
        return block or whole // dims.product(size for other, size in target if other == letter.lower())

    order = grouped(target)
    regrouped = ops.reshape(ops.transpose(data, grouped(source)), [extent(*target[at]) for at in order])
    return ops.transpose(regrouped, [order.index(at) for at in range(len(order))])


def _axes(layout: str) -> list[tuple[str, int]]:
    return [(letter, int(block or 0)) for block, letter in re.findall(r"(\d*)(\D)", layout)]


@rule("nn.depth_to_space")
def depth_to_space(data: Value, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Value:
    moved = common.depth_to_space(layout_transform(data, layout, "NCHW"), block_size, mode)
    return layout_transform(moved, "NCHW", layout)


@rule("nn.space_to_depth")
def space_to_depth(data: Value, block_size: int, layout: str = "NCHW", mode: str = "DCR") -> Value:
    moved = common.space_to_depth(layout_transform(data, layout, "NCHW"), block_size, "DCR")
    return layout_transform(moved, "NCHW", layout)


@rule("nn.space_to_batch_nd")
def space_to_batch(data: Value, block_shape: list[int], paddings: list[list[int]], pad_value: float = 0) -> Value:
    count = len(block_shape)
    rest = data.shape[1 + count :]
    data = ops.pad(data, [[0, 0], *paddings, *[[0, 0]] * len(rest)], pad_value)
    kept = [size // block for size, block in zip(data.shape[1:], block_shape)]
    blocks = ops.reshape(data, (data.shape[0], *itertools.chain(*zip(kept, block_shape)), *rest))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, blocks.rank))
    return ops.reshape(ops.transpose(blocks, order), (data.shape[0] * dims.product(block_shape), *kept, *rest))


@rule("nn.batch_to_space_nd")
def batch_to_space(data: Value, block_shape: list[int], crops: list[list[int]]) -> Value:
    count, batch = len(block_shape), data.shape[0] // dims.product(block_shape)
    blocks, rest = ops.reshape(data, (*block_shape, batch, *data.shape[1:])), data.shape[1 + count :]
    pairs = (axis for at in range(count) for axis in (count + 1 + at, at))
    spread = ops.transpose(blocks, (count, *pairs, *range(2 * count + 1, blocks.rank)))
    whole = ops.reshape(spread, (batch, *(size * block for size, block in zip(data.shape[1:], block_shape)), *rest))
    return ops.pad(whole, [(0, 0), *((-before, -after) for before, after in crops), *[(0, 0)] * len(rest)])


@rule("meshgrid")
def meshgrid(data: tuple[Value, ...], indexing: str = "ij") -> tuple[Value, ...]:
    shape = [line.type.size for line in data]
    grids = (ops.broadcast(ops.per_channel(line, len(data), axis), shape) for axis, line in enumerate(data))
    is_swapped = choose("indexing", indexing, {"ij": False, "xy": len(data) > 1})
    return tuple(ops.swap_axes(grid, 0, 1) if is_swapped else grid for grid in grids)


@rule("zeros")
def zeros(shape: list[Dim], dtype: str) -> Value:
    return ops.full(shape, 0, dtype)


@rule("ones")
def ones(shape: list[Dim], dtype: str) -> Value:
    return ops.full(shape, 1, dtype)


@rule("full")
def full(fill_value: Value, shape: list[Dim], dtype: str = "") -> Value:
    return ops.broadcast(ops.cast(fill_value, dtype or fill_value.dtype), shape)


@rule("arange")
def arange(
    first: Value,
    end: Value,
    stride: Value,
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: str = "float32",
) -> Value:
    """The attributes `start`, `stop` and `step` only refer to the operands again."""
    if known(end) is None and (origin := known(first)) is not None and known(stride) == 1 and end.dtype in INTEGERS:
        count = ops.define_size(ops.maximum(end - origin.item(), 0))
        return ops.cast(ops.iota(count) + origin.item(), dtype)
    return common.arange(first, end, stride, dtype)


@rule("shape_of")
def shape_of(data: Value, dtype: str = "int32") -> Value:
    return shape_tensor(data.shape, dtype)


@rule("ndarray_size")
def ndarray_size(data: Value, dtype: str = "int32") -> Value:
    return ops.scalar(data.type.size, dtype)


def _add_dynamic(name: str, attribute: str, at: int) -> None:
    """A `dyn` operator takes one attribute as its operand `at`, and prints that attribute empty."""

    def dynamic(*operands: Raw, **attributes: Raw) -> Any:
        others = (*operands[:at], *operands[at + 1 :])
        return OPERATIONS.apply(name, others, attributes | {attribute: operands[at]})

    rule(f"dyn.{name}")(dynamic)


for _name, _attribute, _at in (
    *(("zeros", "shape", 0), ("ones", "shape", 0), ("full", "shape", 1), ("broadcast_to", "shape", 1)),
    *(("tile", "reps", 1), ("nn.pad", "pad_width", 1), ("topk", "k", 1), ("one_hot", "depth", 3)),
    *(("image.resize", "size", 1), ("squeeze", "axis", 1), ("expand_dims", "axis", 1)),
    ("sparse_to_dense", "output_shape", 3),
):
    _add_dynamic(_name, _attribute, _at)
