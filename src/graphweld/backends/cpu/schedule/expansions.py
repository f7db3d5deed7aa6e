"""The CPU's own last rewrites, which leave only products that some kernel takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from graphweld import ops
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import Problem, find_microkernel
from graphweld.constants import splat_value, unbroadcast, viewed_literal
from graphweld.fusion.contractions import conv_matrices
from graphweld.fusion.indices import ample, typical
from graphweld.fusion.kinds import is_contraction, is_depthwise
from graphweld.ir import Array, DType, Node, Value, current, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import BF16, F32, F64, I8, I16, I32, U8, extremes
from graphweld.ops.contractions import without_accumulator
from graphweld.passes.expansion import Expansions, pad_narrow_image, store_outputs_last

_LARGEST_GROUP = 4

_ROUNDING_INSTRUCTIONS = 10  # to make a vector bfloat16, with its load and its store


def expansions(machine: Machine) -> Expansions:
    return dict.fromkeys((ops.matmul, ops.conv), partial(_product, machine))


def _product(machine: Machine, node: Node, x: Value, weight: Value) -> Sequence[Value] | None:
    weights = viewed_literal(weight) if weight.dtype == I8 and is_contraction(node) else None
    if node.attrs.get("accumulator") == I32:
        result = None if weights is None else _on_bytes(machine, node, x, weights)
        return [result or _in_floats(node, x, weight)]
    if weight.dtype == BF16 and _gains_by_bfloat16(machine, node):
        return copy_node(node, [ops.cast(x, BF16), weight])
    if weights is None and (widened := without_accumulator(node, x, weight)):
        return (widened.node and _product(machine, widened.node, *widened.node.inputs)) or [widened]
    if node.op is ops.matmul:
        return None
    return (pad_narrow_image if is_contraction(node) else store_outputs_last)(node, x, weight)


def _gains_by_bfloat16(machine: Machine, node: Node) -> bool:
    """Whether a dot instruction saves more on the products of an element of the lhs than it costs to round that."""
    if not is_contraction(node) or node.attrs.get("groups", 1) > 1:
        return False
    shape = node.inputs[1].shape
    columns, depth, *window = map(typical, shape if node.op is ops.conv else shape[:-3:-1])
    problem = Problem(ample(node.output.type.size // columns), math.prod(window), depth)
    if not (kind := find_microkernel(machine, BF16, BF16, "panels", problem)) or not problem.fills(kind):
        return False
    return columns * problem.taps * (1 - kind.multiplies / kind.depth_group) >= _ROUNDING_INSTRUCTIONS


def _uncentered(x: Value) -> tuple[Value, Value | None]:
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


def _largest(x: Value) -> int:
    if x.dtype.itemsize > 1 and (array := viewed_literal(x)) is not None:
        return max(-int(array.min(initial=0)), int(array.max(initial=0)))
    bytes, _ = _uncentered(x)
    return 255 if bytes.dtype.itemsize == 1 else max(map(abs, extremes(x.dtype)))


def _in_floats(node: Node, x: Value, weight: Value) -> Value:
    """Floats hold whole numbers exactly up to a point, and their kernels take any operands."""
    depth = dims.product(weight.shape[1:]) if node.op is ops.conv else weight.shape[-2]
    most = _largest(x) * _largest(weight)
    if not isinstance(depth, int) and most > 255**2:
        return without_accumulator(node, x, weight) or x
    dtype = F32 if dims.proves(2**24 - depth * most) else F64
    attrs = {key: attr for key, attr in node.attrs.items() if key != "accumulator"}
    (sums,) = current().emit(node.op, [ops.cast(x, dtype), ops.cast(weight, dtype)], **attrs)
    return ops.cast(sums, I32) if dims.proves(2**31 - 1 - depth * most) else ops.cast(ops.cast(sums, "int64"), I32)


def _on_bytes(machine: Machine, node: Node, x: Value, weights: Array) -> Value | None:
    """A product with int8 constants. Bytes multiply faster than their differences from a zero point do, so the zero
    point comes out of the sum: (x - z) @ w is x @ w - z * sum(w)."""
    is_conv, groups = node.op is ops.conv, node.attrs.get("groups", 1)
    bytes, zero_point = _uncentered(x)
    is_constant_along_depth = zero_point is None or zero_point.type.size == 1
    is_constant_along_depth |= not is_conv and zero_point is not None and zero_point.shape[-1:] == (1,)
    if is_conv and is_depthwise(node):
        is_exact = math.prod(weights.shape[1:]) * _largest(x) * 128 <= 2**24
        return copy_node(node, [x if zero_point else bytes, ops.constant(weights)])[0] if is_exact else None

    # The depth is filled up to whole groups, for whichever microkernel takes it.
    axis = 1 if is_conv else weights.ndim - 2
    if (spare := -weights.shape[axis] % _LARGEST_GROUP) and groups > 1:
        return None
    filled = np.pad(weights, [(0, spare * (at == axis)) for at in range(weights.ndim)]) if spare else weights
    matrices = conv_matrices(filled, groups) if is_conv else filled
    problem = Problem(depth=matrices.shape[-2], weights=matrices)
    rows = (find_microkernel(machine, dtype, I8, "panels", problem) for dtype in (U8, I8))
    if bytes.dtype.itemsize == 1 and is_constant_along_depth and (kind := next(filter(None, rows), None)):
        x, zero_point = _as_type(bytes, zero_point, kind.lhs)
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
