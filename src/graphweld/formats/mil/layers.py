"""Products, convolutions, pooling and norms in MIL, each of which has limits of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.mil.builder import MOST_AXES, FunctionBuilder, Operand
from graphweld.formats.mil.dtypes import element_named
from graphweld.formats.mil.emission import MIL, are_fixed, are_weights, is_number, is_real, pads_of, row
from graphweld.formats.writing.dialect import crops, has_fixed_crops, is_plain_attention
from graphweld.formats.writing.quantization import is_per_axis, is_plain, types_of
from graphweld.ir import Dim, Node, Op, TensorType, Value, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import I8, U8
from graphweld.ops.operands import axes_of


@row(ops.matmul, when=is_number)
def _matmul(out: FunctionBuilder, node: Node, x: Operand, y: Operand) -> Operand:
    return out.define(node, "matmul", x=x, y=y, transpose_x=False, transpose_y=False)


def _is_linear(node: Node) -> bool:
    x, weight, *bias = node.inputs
    fits = x.rank <= 3 and weight.rank == 2 and all(b.shape == weight.shape[:1] for b in bias)
    return is_real(node) and fits and are_weights(node.inputs[1:])


@row(ops.linear, when=_is_linear)
def _linear(out: FunctionBuilder, node: Node, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    return out.define(node, "linear", x=x, weight=weight, bias=bias)


def _window(node: Node) -> dict[str, Any]:
    return {"strides": list(node.attrs["strides"]), "pad_type": "custom", "pad": pads_of(node)}


def _is_conv(node: Node) -> bool:
    """Weights that are computed work only without dilation, and not in three dimensions."""
    is_plain = node.output.rank <= 4 and set(node.attrs["dilations"]) == {1}
    fits = are_fixed(*pads_of(node), *node.inputs[1].shape)
    return is_real(node) and fits and (is_plain or are_weights(node.inputs[1:]))


@row(ops.conv, when=_is_conv)
def _conv(out: FunctionBuilder, node: Node, x: Operand, weight: Operand) -> Operand:
    dilations, groups = list(node.attrs["dilations"]), node.attrs["groups"]
    return out.define(node, "conv", x=x, weight=weight, dilations=dilations, groups=groups, **_window(node))


def _is_conv_transpose(node: Node) -> bool:
    return is_real(node) and are_weights(node.inputs[1:]) and has_fixed_crops(node)


@row(ops.conv_transpose, when=lambda node: _is_conv_transpose(node) and not any(_zeros_after(node)))
def _conv_transpose(out: FunctionBuilder, node: Node, x: Operand, weight: Operand) -> Operand:
    window = {key: list(node.attrs[key]) for key in ("strides", "dilations")}
    window |= {"pad": [amount for pair in crops(node) for amount in pair]}
    return out.define(
        node, "conv_transpose", x=x, weight=weight, groups=node.attrs["groups"], pad_type="custom", **window
    )


@MIL.substitute(ops.conv_transpose)
def _spread_then_padded(node: Node, x: Value, weight: Value) -> Value | None:
    if not _is_conv_transpose(node):
        return None
    extents = tuple(extent - count for extent, count in zip(node.attrs["extents"], _zeros_after(node)))
    if any(dims.proves(-extent) for extent in extents):
        return None
    (spread,) = copy_node(node, [x, weight], extents=extents)
    return ops.pad(spread, [(0, count) for count in (0, 0, *_zeros_after(node))])


def _zeros_after(node: Node) -> list[Dim]:
    return [dims.maximum(-after, 0) for _, after in crops(node)]


class AveragePool(Op):
    """A sum over a window, divided by the window's size. It exists only while a graph is being written."""

    def infer(self, x: TensorType, **attrs: Any) -> TensorType:
        return ops.pool.infer(x, **attrs)


average_pool = AveragePool("average_pool")


def is_pool(node: Node) -> bool:
    sizes = node.attrs["sizes"]
    fits = len(sizes) + 2 == node.output.rank <= MOST_AXES and set(node.attrs["dilations"]) == {1}
    return is_real(node) and fits and are_fixed(*sizes, *pads_of(node))


@row(ops.pool, average_pool, when=is_pool)
def _pool(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    window = {"x": x, "kernel_sizes": list(node.attrs["sizes"]), "ceil_mode": False, **_window(node)}
    if node.attrs["kind"] == "max":
        return out.define(node, "max_pool", **window)
    if node.op is average_pool:
        return out.define(node, "avg_pool", exclude_padding_from_average=False, **window)
    mean = out.step("avg_pool", node.output.type, exclude_padding_from_average=False, **window)
    return out.define(node, "mul", x=mean, y=np.array(math.prod(node.attrs["sizes"]), node.output.dtype))


@row(ops.softmax, when=lambda node: is_real(node) and node.output.rank > 0)
def _softmax(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "softmax", x=x, axis=node.attrs["axis"])


def _is_sdpa(node: Node) -> bool:
    """MIL's has the default scale, no other option, and no care for a row that is masked throughout."""
    query, scale = node.inputs[0], node.attrs["scale"]
    features = query.shape[-1]
    is_default = scale is None or (isinstance(features, int) and math.isclose(scale * features**0.5, 1, rel_tol=1e-7))
    has_options = any(node.attrs[option] for option in ("causal", "grouped", "safe"))
    return is_real(node) and query.rank > 2 and is_plain_attention(node) and is_default and not has_options


@row(ops.attention, when=_is_sdpa)
def _attention(out: FunctionBuilder, node: Node, *operands: Operand) -> Operand:
    return out.define(
        node, "scaled_dot_product_attention", **dict(zip(("query", "key", "value", "attn_mask"), operands))
    )


@row(ops.gelu)
def _gelu(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "gelu", x=x, mode="TANH_APPROXIMATION" if node.attrs["approximate"] else "EXACT")


def _norm(node: Node, keys: Sequence[str], operands: Sequence[Operand]) -> dict[str, Any]:
    present = [key for at, key in enumerate(keys) if at not in (node.attrs["absent"] or ())]
    return dict(zip(present, operands), epsilon=np.array(node.attrs["epsilon"], node.output.dtype))


def _holds_epsilon(node: Node) -> bool:
    """An epsilon has the type of the data, and in float16 one of 1e-12 would be 0."""
    return math.isclose(node.output.dtype.type(node.attrs["epsilon"]), node.attrs["epsilon"], rel_tol=0.02)


def _is_layer_norm(node: Node) -> bool:
    x, *weights = node.inputs
    axes = axes_of(node.attrs["axes"], x.rank)
    fits = all(axes == tuple(range(x.rank - w.rank, x.rank)) and w.shape == x.shape[axes[0] :] for w in weights)
    return bool(axes) and fits and are_weights(weights) and _holds_epsilon(node)


@row(ops.layer_norm, when=_is_layer_norm)
def _layer_norm(out: FunctionBuilder, node: Node, *operands: Operand) -> Operand:
    axes = list(axes_of(node.attrs["axes"], node.output.rank))
    return out.define(node, "layer_norm", axes=axes, **_norm(node, ("x", "gamma", "beta"), operands))


def _is_batch_norm(node: Node) -> bool:
    x, *weights = node.inputs
    fits = x.rank >= 3 and node.attrs["axis"] == 1 and all(w.shape == x.shape[1:2] for w in weights)
    return fits and are_weights(weights) and _holds_epsilon(node)


@row(ops.batch_norm, when=_is_batch_norm)
def _batch_norm(out: FunctionBuilder, node: Node, *operands: Operand) -> Operand:
    return out.define(node, "batch_norm", **_norm(node, ("x", "gamma", "beta", "mean", "variance"), operands))


def _is_affine(node: Node) -> bool:
    integer = types_of(node)[1]
    return integer in (I8, U8) and node.output.rank > 0 and is_plain(node) and are_weights(node.inputs[1:])


@row(ops.quantize, ops.dequantize, when=lambda node: _is_affine(node) and is_per_axis(node))
def _affine(out: FunctionBuilder, node: Node, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    axis = node.attrs["axis"] if node.inputs[1].rank else None
    dtype = element_named(node.output.dtype) if node.op is ops.quantize else None
    return out.define(node, node.op.name, input=x, scale=scale, zero_point=zero, axis=axis, output_dtype=dtype)


def _is_blockwise(node: Node) -> bool:
    data, scale = node.inputs[:2]
    covered = tuple(count * size for count, size in zip(scale.shape, node.attrs["blocks"] or ()))
    return _is_affine(node) and are_weights([data]) and covered == data.shape


@row(ops.dequantize, when=_is_blockwise)
def _blockwise(out: FunctionBuilder, node: Node, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    return out.define(node, "constexpr_blockwise_shift_scale", data=x, scale=scale, offset=zero)
