"""Constant folding: what depends on no input is computed now, by the interpreter.

>>> show(lambda x: x * ops.sqrt(ops.full((2, 3), 3, F32) + 1))
before: mul(x, sqrt(add(3, 1)))
after:  mul(x, 2)

Views of a weight stay NumPy views of it. `RULES` fold nothing that would widen a 16-bit or a quantised weight, or fill
much new memory. Lowering expands with `DECOMPRESSION` the quantised weights that no kernel takes as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.constants import (
    broadcast_literal,
    evaluate,
    fold,
    is_foldable,
    is_large,
    literal,
    narrow_source,
    splat_value,
    unbroadcast,
)
from graphweld.errors import Error
from graphweld.ir import Array, DType, Node, Op, Region, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import I8, I64, NARROW_FLOATS, U8
from graphweld.passes.rewriter import Rules, rewrite
from graphweld.passes.speculation import can_fail

RULES, DECOMPRESSION = Rules(), Rules()

# A fold may always make this many elements. Past it, the result may be at most `_GROWTH` times its operands' size.
_FREE_ELEMENTS = 1 << 18
_GROWTH = 2

_MOVES = (ops.reshape, ops.transpose, ops.slice, ops.gather, ops.concat, ops.pad)
_DECOMPRESSING = (ops.dequantize, ops.depalettize, ops.unpack, ops.compressed_weight)


@RULES.on(ops.Elementwise)
def compute_before_repeating(node: Node) -> Value | None:
    """An operation on broadcasts is done at the small size, constant or not."""
    if not all(value.made_by(ops.broadcast) for value in node.inputs) or can_fail(node):
        return None
    sources = [unbroadcast(value) for value in node.inputs]
    shape = ops.broadcast_shape(*(source.shape for source in sources))
    if shape == node.output.shape:
        return None
    (small,) = copy_node(node, [ops.broadcast(source, shape) for source in sources])
    return ops.broadcast(small, node.output.shape)


@RULES.on(*_MOVES)
def move_narrow_data(node: Node) -> Value | None:
    """A fixed rearrangement of a widened 16-bit weight is made of the weight itself."""
    source = next(filter(None, map(narrow_source, node.inputs)), None)
    if source is None or not is_foldable(node) or not all(_fits(value, source.dtype) for value in node.inputs):
        return None
    operands = [ops.cast(value, source.dtype) if value.dtype == node.output.dtype else value for value in node.inputs]
    return ops.cast(copy_node(node, operands)[0], node.output.dtype)


def _fits(value: Value, narrow: DType) -> bool:
    """Whether `value` is a constant index, or constant data that the narrow type holds exactly."""
    if source := narrow_source(value):
        return source.dtype == narrow
    array = broadcast_literal(value)
    with np.errstate(all="ignore"):
        return array is not None and (array.dtype == I64 or np.array_equal(array.astype(narrow), array))


@RULES.on(ops.check)
def drop_passing_check(node: Node) -> Sequence[Value] | None:
    return () if splat_value(node.inputs[0]) else None


@RULES.on(Op)
def fold_constants(node: Node) -> Sequence[Value] | None:
    if node.op in (ops.constant, ops.broadcast) or _decompresses(node):
        return None
    arrays: list[Array] = []
    for value in node.inputs:
        arrays.append(broadcast_literal(value))
        if arrays[-1] is None:
            return None
    if not is_foldable(node):
        return None
    if node.op not in _MOVES and any(array.dtype in NARROW_FLOATS and is_large(array) for array in arrays):
        return None
    room = max(_FREE_ELEMENTS, _GROWTH * sum(array.size for array in arrays))
    if any(value.type.size > room for value in node.outputs):  # type: ignore[operator]
        return None
    shapes: list[Any] = [value.shape for value in node.inputs]
    operands = [array if array.shape == s else np.broadcast_to(array, s) for array, s in zip(arrays, shapes)]
    try:
        results = fold(node, operands, "default") or ()
    except Error:
        return None  # it may never run; if it does, it fails then
    with np.errstate(all="ignore"):
        stored = [array.astype(value.dtype, copy=False) for array, value in zip(results, node.outputs)]
    # Whether 16-bit arithmetic rounds here depends on the precision, so it is folded only where that does not matter.
    if any(a is not b and not np.array_equal(a, b.astype(a.dtype), equal_nan=True) for a, b in zip(results, stored)):
        return None
    return [ops.constant(array) for array in stored]


def decompress_weights(region: Region) -> Region:
    """Expands each quantised weight straight to its own type, which its decomposition would not do for 16 bits."""
    is_compressed = any(node.op in _DECOMPRESSING for node in region.walk())
    return rewrite(region, Rules(RULES, DECOMPRESSION)) if is_compressed else region


@DECOMPRESSION.on(ops.cast, *_DECOMPRESSING)
def decompress(node: Node) -> Value | None:
    if not _decompresses(node) or any(literal(value) is None for value in node.inputs):
        return None
    return ops.constant(evaluate(node.output))


def _decompresses(node: Node) -> bool:
    if node.op is not ops.cast:
        return node.op in _DECOMPRESSING
    array = literal(node.inputs[0])
    return array is not None and array.dtype in (I8, U8) and is_large(array) and node.output.dtype.itemsize > 1
