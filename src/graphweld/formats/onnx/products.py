"""Quantised products as MatMulInteger, ConvInteger and MatMulNBits, found before legalization takes them apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld import ops
from graphweld.constants import evaluate, literal, unbroadcast, viewed
from graphweld.formats.onnx.elementwise import SINGLE
from graphweld.formats.onnx.emission import row
from graphweld.ir import Array, Node, Op, Region, TensorType, Value, current
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import F32, I8, I16, I32, U8

if TYPE_CHECKING:
    from graphweld.formats.onnx.writer import Writer

_UNSATURATED = 64  # on AVX2, ONNX Runtime's sums saturate with larger int8 weights. With uint8 ones they do not.
_BLOCKS = (16, 32, 64, 128, 256)  # those that ONNX Runtime takes


class Operator(Op):
    """An ONNX operator that is already chosen. It exists only while a graph is being written."""

    is_repeatable = False  # so that nothing folds it

    def __call__(self, operator: str, like: Node, operands: Sequence[Value], **options: Any) -> Value:
        attrs = {"operator": operator, "type": like.output.type, "options": tuple(options.items())}
        return current().emit(self, operands, **attrs)[0]

    def infer(self, *operands: TensorType, type: TensorType, **_: Any) -> TensorType:
        return type


_operator = Operator("onnx_operator")


@row(_operator)
def _write(out: Writer, node: Node, *operands: Value) -> None:
    out.node(node.attrs["operator"], operands, node, **dict(node.attrs["options"]))


def with_quantized_products(region: Region) -> Region:
    uses = region.use_counts()

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.attrs.get("accumulator") == I32 and (product := _of_bytes(node, *inputs)):
            return [product]
        if node.op in (ops.linear, ops.matmul) and (product := _of_blocks(node, *inputs)):
            return [product]
        if node.op is ops.add and uses[node.inputs[0]] == 1 and (product := _with_bias(*inputs)):
            return [product]
        return copy_node(node, inputs, **{key: with_quantized_products(inner) for key, inner in node.regions.items()})

    has_some = any(node.op is ops.dequantize or "accumulator" in node.attrs for node in region.walk())
    return rebuild(region, visit).pruned() if has_some else region


def _window(conv: Node) -> dict[str, Any] | None:
    pads = tuple(pair[side] for side in (0, 1) for pair in conv.attrs["pads"])
    window = {"group": conv.attrs["groups"], "pads": pads} | {key: conv.attrs[key] for key in ("strides", "dilations")}
    return window if all(isinstance(amount, int) for amount in pads) else None


def _with_bias(y: Value, bias: Value) -> Value | None:
    """ONNX Runtime keeps a convolution of bytes in integers only if the bias is its own operand."""
    conv, bias = y.made_by(ops.conv), unbroadcast(bias)
    if not conv or y.dtype != F32 or bias.shape != (y.shape[1], *[1] * (y.rank - 2)) or not (window := _window(conv)):
        return None
    x, weight = (operand.made_by(ops.dequantize) for operand in conv.inputs)
    if not (x and weight) or (codes := literal(weight.inputs[0])) is None or (biases := literal(bias)) is None:
        return None
    if codes.min(initial=0) < -_UNSATURATED or codes.max(initial=0) > _UNSATURATED:
        return None
    return _operator("Conv", conv, [*conv.inputs, ops.constant(biases.ravel())], **window)


def _uncentered(x: Value) -> list[Value]:
    """The bytes and the one zero point of which `x` is the difference, or else `x` alone."""
    if (difference := x.made_by(ops.sub)) is None or x.dtype != I16:
        return [x]
    casts = [difference.inputs[0].made_by(ops.cast), unbroadcast(difference.inputs[1]).made_by(ops.cast)]
    parts = [cast.inputs[0] for cast in casts if cast]
    return parts if len(parts) == 2 and parts[0].dtype == parts[1].dtype and parts[1].rank == 0 else [x]


def _of_bytes(node: Node, x: Value, weight: Value) -> Value | None:
    is_conv, (x, *zero_point) = node.op is ops.conv, _uncentered(x)
    weights, window = evaluate(weight), _window(node) if is_conv else {}
    if x.dtype not in (I8, U8) or weights is None or not weights.size or window is None:
        return None
    # One zero point if it will do, since ConvInteger takes no more.
    low = weights.min(None if is_conv or weights.ndim > 2 or np.ptp(weights.astype(I32)) < 256 else 0).astype(I32)
    if not is_conv and low.min() >= -_UNSATURATED and weights.max() <= _UNSATURATED:
        codes, offset = weights.astype(I8), np.zeros((), I8)
    elif low.min() >= -255 and (shifted := weights + (offset := np.maximum(-low, 0))).max() <= 255:
        codes, offset = shifted.astype(U8), offset.astype(U8)
    else:
        return None
    stored = _uncentered(weight)[0]  # it may have a name
    is_stored = stored.dtype == codes.dtype and np.array_equal(evaluate(stored), codes)  # type: ignore[arg-type]
    parts = [x, zero_point[0] if zero_point else ops.scalar(0, x.dtype)]
    x, zero = (ops.cast(ops.cast(part, I32) + 128, U8) for part in parts) if x.dtype == I8 else parts
    operands = [x, stored if is_stored else ops.constant(codes), zero, ops.constant(np.asarray(offset))]
    return _operator("ConvInteger" if is_conv else "MatMulInteger", node, operands, **window)


def _of_blocks(node: Node, x: Value, weight: Value, *bias: Value) -> Value | None:
    """For weights in the form that reading MatMulNBits gives."""
    if node.op is ops.matmul:
        if (swap := weight.made_by(ops.transpose)) is None or swap.attrs["axes"] != (1, 0):
            return None
        weight = swap.inputs[0]
    if (inner := weight.made_by(ops.dequantize)) is None or inner.attrs["blocks"] not in [(1, n) for n in _BLOCKS]:
        return None
    size, packed = inner.attrs["blocks"][1], viewed(inner.inputs[0]).made_by(ops.unpack)
    rounding = x.made_by(ops.round_blocks)
    rounds, bits = bool(rounding and rounding.attrs["size"] == size), packed.attrs["bits"] if packed else 8
    if not (packed or rounds) or bits not in (2, 4, 8) or x.dtype not in SINGLE or len(inner.inputs) < 3:
        return None
    codes, scale, zeros = map(evaluate, inner.inputs)
    if codes is None or scale is None or zeros is None or (codes.dtype, zeros.dtype, scale.dtype) != (U8, U8, x.dtype):
        return None
    columns, depth = codes.shape
    blocks = columns, -(-depth // size)
    if zeros.max() >> bits:
        return None
    codes = np.pad(codes, [(0, 0), (0, -depth % size)]).reshape(*blocks, size)
    arrays = [_packed(codes, bits), np.broadcast_to(scale, blocks)]
    if (zeros != 2 ** (bits - 1)).any():
        arrays.append(_packed(np.broadcast_to(zeros, blocks), bits))
    operands = [rounding.inputs[0] if rounding and rounds else x, *map(ops.constant, arrays)]
    options = {"K": depth, "N": columns, "bits": bits, "block_size": size, "accuracy_level": 4 * rounds}
    return sum(bias, _operator("MatMulNBits", node, operands, domain="com.microsoft", **options))


def _packed(fields: Array, bits: int) -> Array:
    """Each row as whole bytes, which are filled from the lowest bit."""
    each = 8 // bits
    fields = np.pad(fields, [*[(0, 0)] * (fields.ndim - 1), (0, -fields.shape[-1] % each)])
    return np.bitwise_or.reduce([fields[..., at::each] << at * bits for at in range(each)])
