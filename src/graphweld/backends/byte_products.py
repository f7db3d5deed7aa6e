"""Forms of an integer product that a back end's kernels can take: on plain bytes, or exactly in floats."""

from __future__ import annotations

from collections.abc import Callable

from graphweld import ops
from graphweld.constants import splat_value, unbroadcast, viewed_literal
from graphweld.ir import Array, DType, Node, Value, current, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import F32, F64, I8, I16, I32, U8, extremes
from graphweld.ops.contractions import without_accumulator
from graphweld.pages import page_out
from graphweld.rearranging import padded

_LARGEST_GROUP = 4  # of bytes that an instruction multiplies at once


def uncentered(x: Value) -> tuple[Value, Value | None]:
    """The bytes and the zero point whose difference `x` is, or else `x` itself."""
    difference = x.made_by(ops.sub)
    widening = (difference.inputs[0] if difference else x).made_by(ops.cast)
    if not widening or widening.inputs[0].dtype not in (I8, U8) or x.dtype != I16:
        return x, None
    if not difference:
        return widening.inputs[0], None
    zero_point = unbroadcast(difference.inputs[1])
    source = zero_point.made_by(ops.cast)
    array, (low, high) = viewed_literal(zero_point), extremes(widening.inputs[0].dtype)
    is_byte = source.inputs[0].dtype == widening.inputs[0].dtype if source else False
    is_byte |= array is not None and bool(((low <= array) & (array <= high)).all())
    return (widening.inputs[0], zero_point) if is_byte else (x, None)


def largest(x: Value) -> int:
    if x.dtype.itemsize > 1 and (array := viewed_literal(x)) is not None:
        return max(-int(array.min(initial=0)), int(array.max(initial=0)))
    bytes, _ = uncentered(x)
    return 255 if bytes.dtype.itemsize == 1 else max(map(abs, extremes(x.dtype)))


def in_floats(node: Node, x: Value, weight: Value) -> Value:
    """Floats hold whole numbers exactly up to a point, and their kernels take any operands."""
    depth = dims.product(weight.shape[1:]) if node.op is ops.conv else weight.shape[-2]
    most = largest(x) * largest(weight)
    if not isinstance(depth, int) and most > 255**2:
        return without_accumulator(node, x, weight) or x
    dtype = F32 if dims.proves(2**24 - depth * most) else F64
    attrs = {key: attr for key, attr in node.attrs.items() if key != "accumulator"}
    (sums,) = current().emit(node.op, [ops.cast(x, dtype), ops.cast(weight, dtype)], **attrs)
    return ops.cast(sums, I32) if dims.proves(2**31 - 1 - depth * most) else ops.cast(ops.cast(sums, "int64"), I32)


def on_bytes(node: Node, x: Value, weights: Array, byte_type: Callable[[Array], DType | None]) -> Value | None:
    """A product with int8 constants. Bytes multiply faster than their differences from a zero point do, so the zero
    point comes out of the sum: (x - z) @ w is x @ w - z * sum(w).

    `byte_type` says which bytes a kernel can multiply by those weights. If none, the operand becomes int16.
    """
    is_conv, groups = node.op is ops.conv, node.attrs.get("groups", 1)
    bytes, zero_point = uncentered(x)
    is_constant_along_depth = zero_point is None or zero_point.type.size == 1
    is_constant_along_depth |= not is_conv and zero_point is not None and zero_point.shape[-1:] == (1,)

    # The depth is filled up to whole groups.
    axis = 1 if is_conv else weights.ndim - 2
    if (spare := -weights.shape[axis] % _LARGEST_GROUP) and groups > 1:
        return None
    filled = padded(weights, [(0, spare * (at == axis)) for at in range(weights.ndim)])
    if bytes.dtype.itemsize == 1 and is_constant_along_depth and (dtype := byte_type(filled)) is not None:
        x, zero_point = _as_type(bytes, zero_point, dtype)
    elif x.dtype.itemsize == 1 or x.dtype == I16:
        x, zero_point = ops.cast(x, I16), None
    else:
        return None

    # Padding stands for 0, so it holds the zero point.
    pads, attrs = [(0, 0)] * x.rank, {}
    pads[1 if is_conv else -1] = 0, spare
    if is_conv and (zero_point or spare):
        pads[2:], attrs["pads"] = node.attrs["pads"], ((0, 0),) * (x.rank - 2)
    x = ops.pad(x, pads, ops.cast(ops.reshape(zero_point, ()), x.dtype) if zero_point and is_conv else 0)
    (sums,) = copy_node(node, [x, ops.constant(filled)], **attrs)
    if zero_point is None:
        return sums
    totals = weights.sum(tuple(range(1, weights.ndim)) if is_conv else axis, I32, keepdims=True)
    page_out(weights)
    totals = totals.reshape(totals.shape[:-1]) if is_conv else totals
    if (known := splat_value(zero_point)) is not None:
        return sums - ops.constant(totals * I32.type(known))
    return sums - ops.cast(ops.reshape(zero_point, ()) if is_conv else zero_point, I32) * ops.constant(totals)


def _as_type(bytes: Value, zero_point: Value | None, dtype: DType) -> tuple[Value, Value | None]:
    """Flipping the top bit turns signed bytes into unsigned ones that are 128 more, and back."""
    if bytes.dtype != dtype:
        shift = 128 if dtype == U8 else -128
        known = 0 if zero_point is None else splat_value(zero_point)
        bytes = ops.bitcast(ops.bitcast(bytes, U8) ^ 128, dtype)
        zero_point = zero_point + shift if zero_point and known is None else ops.scalar(known + shift, I16)
    return bytes, None if zero_point is None or splat_value(zero_point) == 0 else zero_point
