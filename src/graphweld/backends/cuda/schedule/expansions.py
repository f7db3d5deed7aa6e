"""The GPU's own last rewrites: operands for tensor cores, and work that one program would otherwise do alone."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.backends.byte_products import in_floats, on_bytes
from graphweld.constants import unbroadcast, viewed_literal
from graphweld.fusion.indices import typical
from graphweld.fusion.kinds import is_contraction, is_depthwise
from graphweld.ir import Node, Shape, Value, dims
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import BF16, F32, F64, I8, I32, I64, NARROW_FLOATS, extremes
from graphweld.ops.contractions import without_accumulator
from graphweld.ops.quantization import round_blocks
from graphweld.ops.reductions import identity
from graphweld.passes.expansion import Expansions, divide_after_product
from graphweld.passes.float_normalization import widen
from graphweld.passes.speculation import can_fail

_LONG_REDUCTION, _FEW_RESULTS, _PIECES = 1 << 14, 64, 256
_MANY_INDICES = 1024
_BITS = {F32: I32, F64: I64}
_DEEPEST_MASK = 4  # operations


def _product(node: Node, x: Value, weight: Value) -> Sequence[Value] | None:
    accumulator = node.attrs.get("accumulator")
    weights = viewed_literal(weight) if weight.dtype == I8 else None
    if not is_contraction(node):
        return accumulator and [without_accumulator(node, x, weight)]
    if accumulator == I32:
        is_plain = weights is not None and not (node.op is ops.conv and is_depthwise(node))
        return [(is_plain and on_bytes(node, x, weights, lambda _: I8)) or in_floats(node, x, weight)]
    if accumulator == F32 and weight.dtype in NARROW_FLOATS and x.dtype in (F32, weight.dtype):
        x = ops.cast(x, BF16) if weight.dtype == BF16 else x  # as `precision="bfloat16"` allows
        return (node.op is ops.matmul and divide_after_product(node, x, weight)) or copy_node(node, [x, weight])
    return None


def _block_matmul(node: Node, x: Value, codes: Value, scale: Value, zero_point: Value) -> Sequence[Value] | None:
    """The kernel decodes weights to floats, so the rounding of the other operand comes first."""
    if not node.attrs["rounds"]:
        return None
    size = codes.shape[0] // next((p.shape[0] for p in (scale, zero_point) if p.rank == 2), 1)
    rounding = widen(round_blocks.decomposition(x.type, size=size, absent=None), strict=False)
    return copy_node(node, [*inline(rounding, [x]), codes, scale, zero_point], rounds=False)


def _reduce(node: Node, x: Value) -> Sequence[Value] | None:
    """A long reduction with few results takes two kernels, so that many programs share the first."""
    kind, axes = node.attrs["kind"], [axis for axis in node.attrs["axes"] if x.shape[axis] != 1]
    length = typical(dims.product(x.shape[axis] for axis in axes))
    if length < _LONG_REDUCTION or typical(node.output.type.size) >= _FEW_RESULTS:
        return None
    if len(axes) > 1:
        return copy_node(node, [ops.reduce(x, kind, axes[-1], keepdims=True)])
    (axis,), shape = axes, x.shape
    piece = dims.ceil_div(shape[axis], _PIECES)
    pads = [(0, (piece * _PIECES - size) * (at == axis)) for at, size in enumerate(shape)]
    pieces = ops.reshape(ops.pad(x, pads, identity(kind, x.dtype)), (*shape[:axis], _PIECES, piece, *shape[axis + 1 :]))
    return copy_node(node, [ops.reduce(pieces, kind, axis + 1)])


def _scatter(node: Node, x: Value, updates: Value, *indices: Value) -> Sequence[Value] | None:
    """Many updates become atomic operations on integers, so that none need wait its turn."""
    kind, count, places = node.attrs["kind"], indices[0].type.size, x.shape[: len(indices)]
    if dims.proves(_MANY_INDICES - count) or typical(dims.product(places)) > _PIECES * typical(count):
        return None
    if kind in ("max", "min") and x.dtype in _BITS:
        (keys,) = copy_node(node, [_key(x, kind), _key(updates, kind), *indices])
        return [ops.bitcast(_ordered(keys), x.dtype)]
    if kind != "set" or not dims.proves(count - 1):
        return None
    # Of the updates to one place, the last must win.
    flat = [ops.reshape(index, [count]) for index in indices]
    last = ops.scatter(ops.full(places, -1, I64), flat, ops.iota(count), "max")
    rows = ops.gather(ops.reshape(updates, (count, *x.shape[len(indices) :])), [ops.maximum(last, 0)])
    return [ops.select(ops.reshape(last >= 0, (*places, *[1] * (x.rank - len(places)))), rows, x)]


def _key(x: Value, kind: str) -> Value:
    """Integers that compare as the floats do, and among which a NaN wins."""
    dtype = _BITS[x.dtype]
    return ops.select(
        ops.not_equal(x, x), ops.scalar(extremes(dtype)[kind == "max"], dtype), _ordered(ops.bitcast(x, dtype))
    )


def _ordered(bits: Value) -> Value:
    """Reverses the order of the negative ones. It is its own inverse."""
    return ops.select(bits < 0, bits ^ extremes(bits.dtype)[1], bits)


def _select(node: Node, condition: Value, a: Value, b: Value) -> Sequence[Value] | None:
    """A mask that comes from positions is worked out where it is used. Stored, it would be as large as the scores."""
    if not condition.made_by(ops.broadcast) or not (spread := _spread(condition, _DEEPEST_MASK, condition.shape)):
        return None
    return copy_node(node, [spread, a, b])


def _spread(x: Value, depth: int, shape: Shape) -> Value | None:
    """`x` broadcast, as arithmetic of that shape on vectors, if it takes only a few steps."""
    x = unbroadcast(x)
    if sum(size != 1 for size in x.shape) <= 1:
        return ops.broadcast(x, shape)
    if not (depth and x.node and isinstance(x.node.op, ops.Elementwise)) or can_fail(x.node):
        return None
    operands = [_spread(operand, depth - 1, shape) for operand in x.node.inputs]
    return copy_node(x.node, list(filter(None, operands)))[0] if all(operands) else None


EXPANSIONS: Expansions = {
    ops.select: _select,
    ops.matmul: _product,
    ops.conv: _product,
    ops.block_matmul: _block_matmul,
    ops.reduce: _reduce,
    ops.scatter: _scatter,
}
