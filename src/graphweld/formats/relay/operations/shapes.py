"""Operators that create, rearrange or index tensors."""

from __future__ import annotations

import itertools
import re
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import recipes
from graphweld.formats.known import shape_tensor
from graphweld.formats.relay.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value, dims
from graphweld.ops.operands import axis_of


@rule("reshape")
def reshape(data: Value, newshape: list[Dim], allowzero: bool = False, reverse: bool = False) -> Value:
    """0 copies a size, -1 infers one, -2 copies the rest, -3 merges two, and -4 splits one into the next two codes."""
    only("reverse", reverse, False)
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


@rule("dyn.reshape")
def dynamic_reshape(data: Value, shape: list[Dim], newshape: Any = None, allowzero: bool = False) -> Value:
    return reshape(data, shape, allowzero)


@rule("nn.batch_flatten")
def batch_flatten(data: Value) -> Value:
    return ops.reshape(data, (data.shape[0], dims.product(data.shape[1:])))


@rule("transpose")
def transpose(data: Value, axes: list[int] | None = None) -> Value:
    return ops.transpose(data, axes or reversed(range(data.rank)))


@rule("expand_dims")
def expand_dims(data: Value, axis: int, num_newaxis: int = 1) -> Value:
    first = axis_of(axis, data.rank + 1)
    return ops.unsqueeze(data, range(first, first + num_newaxis))


@rule("squeeze")
def squeeze(data: Value, axis: list[int] | None = None) -> Value:
    return ops.squeeze(data, [at for at, size in enumerate(data.shape) if size == 1] if axis is None else axis)


@rule("concatenate")
def concatenate(data: tuple[Value, ...], axis: int = 0) -> Value:
    return ops.concat(data, axis)


@rule("stack")
def stack(data: tuple[Value, ...], axis: int = 0) -> Value:
    return ops.stack(data, axis)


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


@rule("dyn.strided_slice")
def dynamic_strided_slice(
    data: Value,
    starts: list[Dim],
    stops: list[Dim],
    steps: list[int],
    slice_mode: str = "end",
    begin: None = None,
    end: None = None,
    strides: None = None,
) -> Value:
    return strided_slice(data, starts, stops, steps, slice_mode)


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
def repeat(data: Value, repeats: int, axis: int) -> Value:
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
    return recipes.pad_from_inside(data, pad_width, choose("pad_mode", pad_mode, {"reflect": True, "edge": False}))


@rule("layout_transform")
def layout_transform(data: Value, src_layout: str, dst_layout: str) -> Value:
    """In a layout such as NCHW16c, a small letter is an inner block of its capital's axis."""
    if src_layout == dst_layout:
        return data
    source, target = (
        {letter: int(n or 0) for n, letter in re.findall(r"(\d*)(\D)", layout)} for layout in (src_layout, dst_layout)
    )
    majors = [letter for letter in target if letter.isupper()]
    if len(source) != data.rank or set(majors) != {letter.upper() for letter in source}:
        raise GraphError(f"cannot change {data.type} from layout {src_layout} to {dst_layout}")
    sizes = dict(zip(source, data.shape))
    parts: dict[str, Dim] = {}
    for major in majors:
        extent, block = sizes[major] * sizes.get(major.lower(), 1), target.get(major.lower())
        parts |= {major: extent // block, major.lower(): block} if block else {major: extent}
    order = [list(source).index(letter) for major in majors for letter in (major, major.lower()) if letter in source]
    regrouped = ops.reshape(ops.transpose(data, order), parts.values())
    return ops.transpose(regrouped, [list(parts).index(letter) for letter in target])


@rule("take")
def take(data: Value, indices: Value, axis: int | None = None, batch_dims: int = 0, mode: str = "clip") -> Value:
    only("mode", mode, "clip", "wrap", "fast")
    data, axis = (ops.reshape(data, [-1]), 0) if axis is None else (data, axis)
    extent, indices = data.shape[axis_of(axis, data.rank)], ops.cast(indices, "int64")
    if mode == "clip":
        indices = recipes.clamp(indices, 0, extent - 1)
    elif mode == "wrap":
        indices = recipes.floor_mod(indices, ops.scalar(extent, "int64"))
    return recipes.gather_batched(data, indices, axis, batch_dims)


@rule("gather")
def gather(data: Value, indices: Value, axis: int) -> Value:
    return ops.take_along(data, indices, axis)


@rule("gather_nd")
def gather_nd(data: Value, indices: Value, batch_dims: int = 0, index_rank: int | None = None) -> Value:
    only("batch_dims", batch_dims, 0)
    return ops.gather(
        data, [ops.squeeze(row, 0) for row in ops.split(indices, 0, [1] * recipes.fixed(indices.shape[0]))]
    )


@rule("adv_index")
def adv_index(inputs: tuple[Value, ...]) -> Value:
    data, *indices = inputs
    return ops.gather(data, [ops.wrap_index(index, size) for index, size in zip(indices, data.shape)])


@rule("meshgrid")
def meshgrid(data: tuple[Value, ...], indexing: str = "ij") -> tuple[Value, ...]:
    only("indexing", indexing, "ij")
    shape = [line.type.size for line in data]
    return tuple(ops.broadcast(ops.per_channel(line, len(data), axis), shape) for axis, line in enumerate(data))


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
    return recipes.arange(first, end, stride, dtype)


@rule("shape_of")
def shape_of(data: Value, dtype: str = "int32") -> Value:
    return shape_tensor(data.shape, dtype)


@rule("ndarray_size")
def ndarray_size(data: Value, dtype: str = "int32") -> Value:
    return ops.scalar(data.type.size, dtype)
