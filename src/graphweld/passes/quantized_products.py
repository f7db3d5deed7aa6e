"""Products of quantised operands are computed on the integers, and scaled afterwards.

>>> q = lambda x: ops.dequantize(ops.quantize(x, ops.scalar(0.5, F32), dtype=I8), ops.scalar(0.5, F32), dtype=F32)
>>> show(lambda x: q(x) @ ops.dequantize(ops.constant([[1], [2], [3]], I8), ops.scalar(4, F32), dtype=F32))
before: matmul(dequantize(quantize(x, 0.5), 0.5), dequantize([3x1], 4))
after:  mul(cast(matmul(quantize(x, 0.5), [3x1])), 2)

Afterwards a constant weight with a scale for each output channel is an int8 constant, and its product names an
accumulator. The other operand is a float, or integers from which any zero point has been subtracted in int16.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from graphweld import ops
from graphweld.constants import broadcast_literal, evaluate, is_large, literal, unbroadcast, viewed
from graphweld.ir import Array, DType, Node, Region, Value, current
from graphweld.ir.copying import copy_node
from graphweld.ir.types import F32, I8, I16, I32, INTEGERS, U8
from graphweld.ops.quantization import aligned
from graphweld.passes import constant_folding
from graphweld.passes.rewriter import Rules, rewrite

RULES = Rules()
_NARROW_RULES = Rules()  # these skip the rounding of a dequantized 16-bit float

_LEAST_BLOCK = 16
_DEEPEST = 2**31 // 255**2  # terms that int32 can always sum


def apply(region: Region, *, strict: bool) -> Region:
    if not any(node.op is ops.dequantize or "accumulator" in node.attrs for node in region.walk()):
        return region
    return rewrite(region, Rules(constant_folding.RULES, RULES, *[_NARROW_RULES] * (not strict)))


def _constants(*values: Value) -> list[Array] | None:
    arrays = [array for array in map(evaluate, values) if array is not None]
    return arrays if len(arrays) == len(values) else None


class _Dequantized:
    """`(codes - zero_point) * scale`, with the last two shaped to broadcast."""

    def __init__(self, node: Node) -> None:
        self.codes, scale, *zero_point = node.inputs
        spread = partial(aligned, x=self.codes, axis=node.attrs["axis"], blocks=node.attrs["blocks"])
        self.scale, self.zero_point = spread(scale), spread(*zero_point) if zero_point else None

    @classmethod
    def of(cls, value: Value) -> _Dequantized | None:
        """Only for bytes, with one scale for the tensor or for each slice of it."""
        node = value.made_by(ops.dequantize)
        if not node or node.inputs[0].dtype.itemsize != 1 or node.inputs[0].dtype not in INTEGERS:
            return None
        if any(x.dtype not in INTEGERS or x.dtype.itemsize > 1 for x in node.inputs[2:]):
            return None
        blocks = zip(node.attrs["blocks"] or (), value.shape)
        return cls(node) if all(size == 1 or size == extent for size, extent in blocks) else None

    def varies_only_along(self, *axes: int) -> bool:
        rank = self.codes.rank
        parameters = [self.scale, *filter(None, [self.zero_point])]
        return all(size == 1 or at in axes for x in parameters for at, size in enumerate(x.shape, rank - x.rank))

    def centered(self) -> Value:
        if self.zero_point is None or ((zeros := broadcast_literal(self.zero_point)) is not None and not zeros.any()):
            return self.codes
        return ops.cast(self.codes, I16) - ops.cast(self.zero_point, I16)


@RULES.on(ops.compressed_weight)
def drop_name(node: Node) -> Value:
    return node.inputs[0]


@RULES.on(ops.dequantize)
def fold_bias(node: Node) -> Value | None:
    is_bias = node.inputs[0].dtype == I32 and all(literal(x) is not None for x in node.inputs)
    return ops.constant(evaluate(node.output)) if is_bias else None


@RULES.on(ops.reshape, ops.transpose, ops.slice, ops.broadcast, ops.gather, ops.pool)
def move_integers(node: Node) -> Value | None:
    """A view or a max pool works on the bytes, which are then dequantized."""
    if node.op is ops.transpose and (inner := node.inputs[0].made_by(ops.dequantize)) and inner.attrs["blocks"]:
        axes = node.attrs["axes"]
        operands = [x if x.type.size == 1 and at else ops.transpose(x, axes) for at, x in enumerate(inner.inputs)]
        return copy_node(inner, operands, blocks=tuple(inner.attrs["blocks"][axis] for axis in axes))[0]
    x = _Dequantized.of(node.inputs[0])
    if x is None or (node.op is ops.pool and not _is_order_kept(node, x)):
        return None
    parameters = [x.scale, *filter(None, [x.zero_point])]
    if node.op is ops.transpose:
        shaped = (ops.reshape(p, (*[1] * (x.codes.rank - p.rank), *p.shape)) for p in parameters)
        parameters = [ops.transpose(p, node.attrs["axes"]) for p in shaped]
    elif not x.varies_only_along():
        return None
    else:
        parameters = [ops.reshape(p, ()) for p in parameters]
    return ops.dequantize(copy_node(node, [x.codes, *node.inputs[1:]])[0], *parameters, dtype=node.output.dtype)


def _is_order_kept(pool: Node, x: _Dequantized) -> bool:
    """Whether the largest byte is the largest value. A window of nothing but padding has neither."""
    scale, sides = literal(x.scale), zip(pool.attrs["pads"], pool.attrs["sizes"], pool.attrs["dilations"])
    meets_data = all(step == 1 and all(pad in range(size) for pad in pads) for pads, size, step in sides)
    return pool.attrs["kind"] == "max" and scale is not None and bool((scale > 0).all()) and meets_data


@RULES.on(ops.quantize)
def skip_round_trip(node: Node) -> Value | None:
    """Bytes that are dequantized and quantized alike stay as they are."""
    inner = node.inputs[0].made_by(ops.dequantize)
    if not inner or inner.inputs[0].dtype != node.output.dtype or node.output.dtype.itemsize > 1:
        return None
    scale = literal(node.inputs[1])
    is_plain = not (node.attrs["limits"] or node.attrs["reciprocal"]) and inner.output.dtype == F32
    is_alike = len(inner.inputs) == len(node.inputs) and all(
        literal(a) is not None and a.type.size == b.type.size == 1 and literal(a) == literal(b)
        for a, b in zip(inner.inputs[1:], node.inputs[1:])
    )
    return inner.inputs[0] if is_plain and is_alike and scale is not None and 1e-30 < abs(scale.item()) < 1e30 else None


@RULES.on(ops.quantize)
def fuse_requantization(node: Node) -> Value | None:
    """`(sums * scale + bias) / step` needs no division. A tie may round the other way, as in any integer runtime."""
    x, step, *zero_point = node.inputs
    total = x.made_by(ops.add)
    product = (total.inputs[0] if total else x).made_by(ops.mul)
    sums = product and product.inputs[0].made_by(ops.cast)
    if not (product and sums and sums.inputs[0].dtype == I32 and x.dtype == F32) or node.attrs["reciprocal"]:
        return None
    arrays = _constants(step, *(unbroadcast(n.inputs[1]) for n in (product, total) if n))
    if not arrays or step.type.size != 1 or step.dtype != F32:
        return None
    with np.errstate(all="ignore"):
        scale, *bias = (array / arrays[0].item() for array in arrays[1:])
    if not all(np.isfinite(array).all() for array in (scale, *bias)):
        return None
    steps = sum(map(ops.constant, bias), sums.output * ops.constant(scale))
    return copy_node(node, [steps, ops.scalar(1, F32), *zero_point], reciprocal=True)[0]


@RULES.on(ops.linear)
def expose_product(node: Node) -> Value | None:
    x, weight, *bias = node.inputs
    if x.dtype != F32 or not weight.made_by(ops.dequantize):
        return None
    return sum(bias, x @ ops.swap_axes(weight))


@_NARROW_RULES.on(ops.linear)
def expose_narrow_product(node: Node) -> Value | None:
    x, weight, *bias = node.inputs
    return sum(bias, x @ ops.swap_axes(weight)) if weight.made_by(ops.dequantize) else None


@RULES.on(ops.matmul, ops.conv)
def narrow_weights(node: Node) -> Value | None:
    """The readers' integer products subtract the weight's zero point in a wider type."""
    if node.attrs.get("accumulator") != I32:
        return (
            _by_blocks(node) or _on_integers(node)
            if node.output.dtype == F32 and "accumulator" not in node.attrs
            else None
        )
    weight = node.inputs[1]
    if (weight.dtype == I8 and literal(weight) is not None) or (weights := evaluate(weight)) is None:
        return None
    return _with_int8_weights(node, node.inputs[0], weights, I32)


@_NARROW_RULES.on(ops.matmul, ops.conv)
def narrow_weights_of_16_bits(node: Node) -> Value | None:
    return (
        _by_blocks(node) or _on_integers(node)
        if node.output.dtype.itemsize == 2 and "accumulator" not in node.attrs
        else None
    )


def _by_blocks(node: Node) -> Value | None:
    """For a constant matrix with a scale for each block of a column, or of integers narrower than a byte."""
    x, weight = node.inputs
    inner = weight.made_by(ops.dequantize)
    if node.op is not ops.matmul or not inner or weight.rank != 2 or inner.inputs[0].dtype not in (I8, U8):
        return None
    if not (arrays := _constants(*inner.inputs)) or not is_large(arrays[0]):
        return None
    codes, scale, *zero_point = arrays
    (depth, columns), packed = codes.shape, viewed(inner.inputs[0]).made_by(ops.unpack)
    size, across = inner.attrs["blocks"] or (depth, 1)
    if inner.attrs["blocks"] is None:
        w = _Dequantized.of(weight)
        if not w or not w.varies_only_along(1) or not packed or _Dequantized.of(x):
            return None
    elif size >= depth and not packed:
        return None
    size = size if size < depth else depth + -depth % _LEAST_BLOCK
    if size % _LEAST_BLOCK or across != 1:
        return None
    bits = next(bits for bits in (2, 4, 8) if bits >= (packed.attrs["bits"] if packed else 8))
    shift = 2 ** (bits - 1) if codes.dtype == I8 else 0
    count, spare = -(-depth // size), -depth % size

    def each(parameter: Array) -> Array:
        return np.broadcast_to(parameter.reshape(count if parameter.size > columns else 1, -1), (count, columns))

    zeros = zero_point[0] if zero_point else np.zeros((), U8)
    zeros = zeros.astype(F32) + F32.type(shift)
    zeros = zeros.astype(U8) if ((zeros >= 0) & (zeros <= 255) & (zeros % 1 == 0)).all() else zeros
    zeros = zeros.reshape(-1)[0] if (zeros == zeros.flat[0]).all() else each(zeros)
    codes = codes.view(U8) + U8.type(shift) if shift else codes
    rounding = x.made_by(ops.round_blocks)
    rounds = bool(rounding and rounding.attrs["size"] == size and bits <= 4)
    x = ops.pad(ops.cast(rounding.inputs[0] if rounding and rounds else x, F32), [(0, 0)] * (x.rank - 1) + [(0, spare)])
    constants = map(ops.constant, (np.pad(codes, [(0, spare), (0, 0)]) if spare else codes, each(scale), zeros))
    return ops.cast(ops.block_matmul(x, *constants, bits=bits, rounds=rounds), node.output.dtype)


def _on_integers(node: Node) -> Value | None:
    is_conv, result = node.op is ops.conv, node.output
    x, w = (_Dequantized.of(operand) for operand in node.inputs)
    channel = 0 if is_conv else node.inputs[1].rank - 1
    if w is None or not w.varies_only_along(channel) or (weights := evaluate(w.centered())) is None:
        return None
    scale = ops.reshape(ops.cast(w.scale, F32), (-1, *[1] * (result.rank - 2) * is_conv))
    rows = range(0 if is_conv else node.inputs[0].rank - 1)
    if x and x.varies_only_along(*rows) and weights.size <= _DEEPEST * weights.shape[channel]:
        sums, scale = _with_int8_weights(node, x.centered(), weights, I32), scale * ops.cast(x.scale, F32)
    elif is_large(weights):
        sums = _with_int8_weights(node, ops.cast(node.inputs[0], F32), weights, F32)
    else:
        return None
    return sums and ops.cast(ops.cast(sums, F32) * scale, result.dtype)


def _with_int8_weights(node: Node, x: Value, weights: Array, accumulator: DType) -> Value | None:
    """The node's product. Weights that straddle no zero are shifted, and the shift multiplies the sums of `x`."""
    is_conv, groups = node.op is ops.conv, node.attrs.get("groups", 1)

    def product(array: Array) -> Value:
        attrs = {**node.attrs, "accumulator": accumulator}
        return current().emit(node.op, [x, ops.constant(array.astype(I8, copy=False))], **attrs)[0]

    if not weights.size or (weights.min() >= -128 and weights.max() <= 127):
        return product(weights)
    depth = tuple(range(1, weights.ndim)) if is_conv else (weights.ndim - 2,)
    low, high = (extreme(weights, depth, keepdims=True).astype(I32) for extreme in (np.min, np.max))
    if (high - low).max() > 255:
        return None
    shift = (low + high + 1) // 2
    if not is_conv:
        totals = ops.reduce(ops.cast(x, accumulator), "sum", -1, keepdims=True)
        return product(weights - shift) + totals * ops.constant(shift, accumulator)
    totals = ops.unsqueeze(product(np.ones((groups, *weights.shape[1:]))), 2)
    shifts = ops.constant(shift.reshape(groups, -1, *[1] * (weights.ndim - 2)), accumulator)
    return product(weights - shift) + ops.merge_axes(totals * shifts, 1)
