"""Operators that make tensors from shapes, or only rearrange elements."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common
from graphweld.formats.known import known, shape_tensor
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.onnx.sizes import as_scalar, as_size, elements, sizes, vector
from graphweld.formats.onnx.tensors import dtype_of
from graphweld.formats.tables import Raw, only
from graphweld.ir import Dim, Expr, Value, current, dims
from graphweld.ir.types import F32, F64, FLOATS, I64, NARROW_FLOATS
from graphweld.ops.operands import axis_of


@rule("Constant")
def constant(
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    forms = [(value, None), (sparse_value, None), (value_float, F32), (value_floats, F32)]
    ((given, dtype),) = (form for form in (*forms, (value_int, I64), (value_ints, I64)) if form[0] is not None)
    return given if isinstance(given, Value) else ops.constant(given, dtype)


@rule("Identity")
def identity(input: Raw = None) -> Any:
    return input


@rule("Shape")
def shape_of(data: Value, start: int = 0, end: int | None = None) -> Value:
    return shape_tensor(data.shape[start:end], I64)


@rule("Size")
def size_of(data: Value) -> Value:
    return ops.scalar(data.type.size, I64)


@rule("ConstantOfShape")
def constant_of_shape(input: Value, value: Value | None = None) -> Value:
    return ops.broadcast(ops.scalar(0, F32) if value is None else ops.reshape(value, ()), sizes(input))


@rule("EyeLike")
def eye_like(input: Value, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = (ops.positions(input.shape, axis) for axis in range(input.rank))
    return ops.cast(ops.equal(rows + k, columns), input.dtype if dtype is None else dtype_of(dtype))


@rule("Range")
def arange(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    dtype = dtype_of(stash_type) if start.dtype in NARROW_FLOATS else start.dtype
    (first,), (end,), (step,) = bounds = [elements(_before_cast(x)) for x in (start, limit, delta)]
    if step == 0:
        raise GraphError("the step of a Range is 0")
    if all(isinstance(x, int | float) for (x,) in bounds) and dtype in FLOATS:
        count = max(math.ceil((end - first) / step), 0)
    elif isinstance(step, int) and isinstance(first, int | Expr) and isinstance(end, int | Expr):
        count = dims.maximum(-((first - end) // step), 0)
    else:
        span = (ops.cast(limit, F64) - ops.cast(start, F64)) / ops.cast(delta, F64)
        count = as_size(ops.maximum(ops.ceil(span), 0))
    offset, stride = (ops.cast(ops.reshape(x, ()), dtype) for x in (start, delta))
    return ops.cast(ops.cast(ops.iota(count), dtype) * stride + offset, start.dtype)


def _before_cast(x: Value) -> Value:
    """A float that holds a size or a whole number, as the integer that it is."""
    if x.dtype in FLOATS and (array := known(x)) is not None and array % 1 == 0:
        return ops.constant(array, I64)
    node = x.made_by(ops.cast)
    return node.inputs[0] if node and x.dtype in (F32, F64) and node.inputs[0].dtype == I64 else x


@rule("Reshape")
def reshape(data: Value, shape: Value, allowzero: int = 0) -> Value:
    target = elements(vector(shape))
    for axis, size in enumerate(target[: 0 if allowzero else data.rank]):
        if isinstance(size, Value):
            target[axis] = ops.select(ops.equal(size, 0), ops.scalar(data.shape[axis], I64), size)
        elif size == 0:
            target[axis] = data.shape[axis]
        elif isinstance(size, Expr) and size != data.shape[axis]:
            # Without -1, a 0 that means the operand's size fits only if another axis is empty too.
            others = [n for n in (*target[:axis], *target[axis + 1 :]) if not isinstance(n, Value)]
            spare = -1 if -1 in target else dims.product(others) - 1
            problem = f"Reshape would take {size} to mean the operand's own size when it is 0"
            ops.require(dims.maximum(dims.maximum(size - 1, -data.shape[axis]), spare), problem)
    if any(isinstance(size, Value) for size in target) and -1 not in target:
        rest = ops.scalar(data.type.size, I64) / ops.maximum(ops.abs(math.prod(target)), 1)
        target = [ops.select(size < 0, rest, size) if isinstance(size, Value) else size for size in target]
    return ops.reshape(data, map(as_size, target))


@rule("Flatten")
def flatten(input: Value, axis: int = 1) -> Value:
    return ops.reshape(input, (dims.product(input.shape[:axis]), dims.product(input.shape[axis:])))


@rule("Squeeze")
def squeeze(data: Value, axes: list[int] | None = None, *, opset: int) -> Value:
    if not axes:
        if axes is not None and opset >= 13 and 1 in data.shape:
            raise GraphError(
                "given empty axes, ONNX's Squeeze drops no axis, and ONNX Runtime's drops all of size 1",
                remedy="List the axes, or remove the node.",
            )
        for size in (size for size in data.shape if isinstance(size, Expr)):
            problem = f"Squeeze without axes would drop {size} when it is 1; fix that size with sizes= or --size"
            ops.require(dims.maximum(size - 2, -size), problem)
        axes = [axis for axis, size in enumerate(data.shape) if size == 1]
    return ops.squeeze(data, axes)


@rule("Unsqueeze")
def unsqueeze(data: Value, axes: list[int]) -> Value:
    return ops.unsqueeze(data, axes)


@rule("Transpose")
def transpose(data: Value, perm: list[int] | None = None) -> Value:
    return ops.transpose(data, reversed(range(data.rank)) if perm is None else perm)


@rule("Expand")
def expand(input: Value, shape: Value) -> Value:
    target = elements(shape)
    for at in range(-min(len(target), input.rank), 0):
        if isinstance(target[at], Value) and isinstance(input.shape[at], int) and input.shape[at] != 1:
            fits = ops.equal(target[at], 1) | ops.equal(target[at], input.shape[at])
            ops.check(fits, f"{input.type} cannot be expanded to this shape")
            target[at] = 1
    return common.expand(input, list(map(as_size, target)))


@rule("Tile")
def tile(input: Value, repeats: Value) -> Value:
    return ops.tile(input, sizes(repeats))


@rule("Concat")
def concat(*inputs: Value, axis: int) -> Value:
    """ONNX Runtime does not look at the other sizes of an empty piece."""
    full = next((x for x in inputs if x.type.size != 0), inputs[0])
    axis = axis_of(axis, full.rank)
    empty = (*full.shape[:axis], 0, *full.shape[axis + 1 :])
    is_lenient = full.type.size != 0
    return ops.concat([ops.reshape(x, empty) if is_lenient and x.shape[axis] == 0 else x for x in inputs], axis)


@rule("Split")
def split(
    input: Value, split: Value | None = None, axis: int = 0, num_outputs: int | None = None, *, outputs: int
) -> tuple[Value, ...]:
    if split is not None:
        return tuple(ops.split(input, axis, sizes(vector(split))))
    count, extent = num_outputs or outputs, input.shape[axis]
    each = dims.ceil_div(extent, count)
    return tuple(ops.slice_range(input, axis, at * each, (at + 1) * each) for at in range(count))


_TO_THE_END = (2**31 - 1, 2**63 - 1)  # to ONNX Runtime, in either direction
_may_be_short = ContextVar("may_be_short", default=False)


@rule("Slice")
def slice_of(
    data: Value, starts: Value, ends: Value, axes: list[int] | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = elements(vector(starts)), elements(vector(ends))
    strides = [1] * len(firsts) if steps is None or steps.type.size == 0 else elements(steps)
    for axis, start, end, step in zip(axes or range(len(firsts)), firsts, lasts, strides, strict=True):
        if not isinstance(step, int):
            data = _slice_by_step(data, axis, *(ops.cast(as_scalar(x, I64), I64) for x in (start, end, step)))
            continue
        if end in _TO_THE_END:
            end = -(2**63) if step < 0 else 2**63 - 1
        if isinstance(start, Value) or isinstance(end, Value):
            data = _slice_by_data(data, axis, start, end, step)
        else:
            if step < 0 and not dims.proves(start):  # unlike Python, ONNX starts at 0 at the least
                extent = data.shape[axis]
                start = dims.maximum(start + extent, 0) if isinstance(start, int) else dims.maximum(start, -extent)
            data = ops.slice_range(data, axis, start, end, step)
    return data


def _slice_by_step(data: Value, axis: int, start: Value, end: Value, step: Value) -> Value:
    extent, backward = data.shape[axis], ops.cast(step < 0, I64)
    ops.check(ops.not_equal(step, 0), "a slice's step is 0")
    is_open = (ops.equal(end, _TO_THE_END[0]) | ops.equal(end, _TO_THE_END[1])) & (step < 0)
    first = ops.clip(ops.wrap_index(start, extent), 0, extent - backward)
    last = ops.select(is_open, -1, ops.clip(ops.wrap_index(end, extent), -backward, extent - backward))
    span, stride = ops.select(step < 0, first - last, last - first), ops.clip(step, -1 - extent, extent + 1)
    count = as_size(ops.select(span > 0, (span - 1) / ops.maximum(ops.abs(stride), 1) + 1, 0), extent)
    return ops.take(data, ops.iota(count) * stride + first, axis)


def _slice_by_data(data: Value, axis: int, start: Any, end: Any, step: int) -> Value:
    extent = data.shape[axis]

    def place(bound: Any, low: int) -> Value:
        index = ops.wrap_index(bound if isinstance(bound, Value) else ops.scalar(bound, I64), extent)
        return ops.clip(index, low, extent - (step < 0))

    first = place(start, 0)
    span = place(end, 0) - first if step > 0 else first - place(end, -1)
    if step == 1 and (width := _distance(start, end)) is not None and (width < 2 or not _may_be_short.get()):
        ops.check(
            ops.equal(span, width), f"a Slice of {width} elements that passes the end of its axis is not supported"
        )
        return ops.take(data, ops.iota(width) + first, axis)
    count = as_size(ops.select(span > 0, (span - 1) / min(abs(step), 2**63 - 1) + 1, 0), extent)
    return ops.take(data, ops.iota(count) * step + first, axis)


@contextlib.contextmanager
def short_slices() -> Iterator[None]:
    """For the body of a loop whose values change size anyway: its last chunk of an axis may be shorter."""
    token = _may_be_short.set(True)
    try:
        yield
    finally:
        _may_be_short.reset(token)


def _distance(start: Any, end: Any) -> int | None:
    """The width of `x[i : i + width]` inside a loop, whose rows and carried values must keep one shape."""

    def source(x: Value) -> Value:
        while node := x.made_by(ops.reshape, ops.broadcast):
            x = node.inputs[0]
        return x

    if (
        current().parent
        and isinstance(start, Value)
        and isinstance(end, Value)
        and (node := source(end).made_by(ops.add))
    ):
        for base, width in (node.inputs, node.inputs[::-1]):
            if source(base) is source(start) and (array := known(width)) is not None and dims.proves(array.item()):
                return array.item()
    return None


@rule("Pad")
def pad(
    data: Value,
    pads: Value,
    constant_value: Value | None = None,
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Value:
    only("mode", mode, "constant", "edge", "reflect", "wrap")
    listed = [axis_of(axis, data.rank) for axis in (range(data.rank) if axes is None else axes)]
    given = elements(vector(pads))
    if len(given) != 2 * len(listed):
        raise GraphError(f"padding {len(listed)} axes needs {2 * len(listed)} amounts, not {len(given)}")
    amounts = dict(zip(listed, zip(given, given[len(listed) :])))
    pairs = [amounts.get(axis, (0, 0)) for axis in range(data.rank)]
    added = [[_positive_part(amount) for amount in pair] for pair in pairs]
    crops = [[-_positive_part(-amount) for amount in pair] for pair in pairs]
    # The algebra cannot see that an amount is the sum of those two parts, and would carry them through every layer.
    plain = [as_size(extent + before + after) for extent, (before, after) in zip(data.shape, pairs)]
    if mode == "constant":
        padded = ops.pad(ops.pad(data, added, value if constant_value is None else constant_value), crops)
        return ops.relabel(padded, plain)
    data = ops.pad(data, crops)
    for axis, (extent, (before, after)) in enumerate(zip(data.shape, added)):
        if before == after == 0:
            continue
        if mode == "edge" or (mode == "reflect" and dims.proves(extent - 1 - dims.maximum(before, after))):
            one_axis = [(before, after) if at == axis else (0, 0) for at in range(data.rank)]
            data = common.pad_from_inside(data, one_axis, mode)
            continue
        period = ops.scalar(dims.maximum(extent if mode == "wrap" else 2 * extent - 2, 1), I64)
        place = common.floor_mod(ops.iota(before + extent + after) - before, period)
        data = ops.take(data, place if mode == "wrap" else ops.minimum(place, period - place), axis)
    return ops.relabel(data, plain)


def _positive_part(amount: Any) -> Dim:
    return as_size(ops.maximum(amount, 0)) if isinstance(amount, Value) else dims.maximum(amount, 0)


@rule("DepthToSpace")
def depth_to_space(input: Value, blocksize: int, mode: str = "DCR") -> Value:
    return common.depth_to_space(input, blocksize, mode)


@rule("SpaceToDepth")
def space_to_depth(input: Value, blocksize: int, mode: str = "DCR") -> Value:
    return common.space_to_depth(input, blocksize, mode)


@rule("Trilu")
def trilu(input: Value, k: Value | None = None, upper: int = 1) -> Value:
    return common.triangle(input, 0 if k is None else ops.reshape(k, ()), bool(upper))
