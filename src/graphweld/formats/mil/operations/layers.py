"""Products, convolutions, pooling, and norms. Weights may be stored narrower than the data."""

from __future__ import annotations

import re
from collections.abc import Sequence

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats import common
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import only
from graphweld.ir import Dim, Value
from graphweld.ops.operands import axes_of
from graphweld.ops.precision import rounded_once, with_any_parameters
from graphweld.ops.windows import Window, same_pads

Sizes = list[int] | None


def like(x: Value, *weights: Value | None) -> list[Value | None]:
    """The weights that are given, in the type of `x`."""
    return [weight and ops.cast(weight, x.dtype) for weight in weights]


def _biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + ops.per_channel(ops.cast(bias, x.dtype), x.rank)


def _window(x: Value, sizes: Sequence[Dim], strides: Sizes, pad_type: str, pad: Sizes, dilations: Sizes) -> Window:
    only("pad_type", pad_type, "valid", "custom", "same", "same_lower")
    window = Window.of(sizes, strides, None, dilations)
    if pad_type == "custom" and pad:
        return Window.of(sizes, strides, list(zip(pad[::2], pad[1::2])), dilations)
    if pad_type.startswith("same"):
        pads = same_pads(x.shape[2:], sizes, window.strides, window.dilations, lower=pad_type == "same_lower")
        return window._replace(pads=tuple(pads))
    return window


@rule("linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return ops.linear(x, *like(x, weight, bias))


@rule("matmul")
def matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    x, y = (
        ops.swap_axes(side) if swap and side.rank > 1 else side for side, swap in ((x, transpose_x), (y, transpose_y))
    )
    wider = max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
    return ops.cast(x, wider) @ ops.cast(y, wider)


@rule("einsum")
def einsum(values: tuple[Value, Value], equation: str) -> Value:
    """MIL has one equation, with or without a batch axis, in any letters."""
    if not re.fullmatch(r"(\w?)(\w)(\w)(\w),\1\4\3(\w)->\1\2\3\5", equation.replace(" ", "")):
        raise UnsupportedError(f"equation={equation!r} is not supported", remedy="MIL has only 'nchw,nwhu->nchu'.")
    x, y = (ops.swap_axes(side, -3, -2) for side in values)
    return ops.swap_axes(x @ y, -3, -2)


@rule("scaled_dot_product_attention")
def attention(query: Value, key: Value, value: Value, attn_mask: Value | None = None) -> Value:
    return ops.attention(query, key, value, attn_mask)


@rule("conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    strides: Sizes = None,
    pad_type: str = "valid",
    pad: Sizes = None,
    dilations: Sizes = None,
    groups: int = 1,
) -> Value:
    window = _window(x, weight.shape[2:], strides, pad_type, pad, dilations)
    return _biased(ops.conv(x, ops.cast(weight, x.dtype), groups=groups, **window.attrs), bias)


@rule("conv_transpose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    strides: Sizes = None,
    pad_type: str = "valid",
    pad: Sizes = None,
    dilations: Sizes = None,
    groups: int = 1,
    output_shape: list[Dim] | None = None,
) -> Value:
    only("pad_type", pad_type, "valid", "custom", "same")
    window = _window(x, weight.shape[2:], strides, "valid" if pad_type == "same" else pad_type, pad, dilations)
    if pad_type == "same":  # it crops what the convolution that it transposes would pad
        extents = output_shape[2:] if output_shape else [n * stride for n, stride in zip(x.shape[2:], window.strides)]
        window = window._replace(pads=tuple(same_pads(extents, window.sizes, window.strides, window.dilations)))
        output_shape = [*x.shape[:2], *extents]
    natural = [
        (n - 1) * stride + (size - 1) * gap + 1 - sum(pair) for n, size, stride, pair, gap in zip(x.shape[2:], *window)
    ]
    extra = [want - have for want, have in zip(output_shape[2:] if output_shape else natural, natural)]
    return _biased(common.conv_transpose(x, ops.cast(weight, x.dtype), window, groups, extra), bias)


@rule("max_pool")
def max_pool(
    x: Value, kernel_sizes: list[int], pad_type: str, strides: Sizes = None, pad: Sizes = None, ceil_mode: bool = False
) -> Value:
    return common.pool(x, "max", _window(x, kernel_sizes, strides, pad_type, pad, None), ceil_mode)


@rule("avg_pool")
def avg_pool(
    x: Value,
    kernel_sizes: list[int],
    pad_type: str,
    strides: Sizes = None,
    pad: Sizes = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Value:
    window = _window(x, kernel_sizes, strides, pad_type, pad, None)
    return common.pool(x, "mean", window, ceil_mode, count_pads=not exclude_padding_from_average)


@rule("l2_pool")
@rounded_once
def l2_pool(
    x: Value, kernel_sizes: list[int], pad_type: str, strides: Sizes = None, pad: Sizes = None, ceil_mode: bool = False
) -> Value:
    window = _window(x, kernel_sizes, strides, pad_type, pad, None)
    return common.root(common.pool(x * x, "sum", window, ceil_mode))


@rule("batch_norm")
def batch_norm(
    x: Value, mean: Value, variance: Value, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5
) -> Value:
    return with_any_parameters(ops.batch_norm, x, gamma, beta, mean, variance, epsilon=epsilon)


@rule("instance_norm")
def instance_norm(x: Value, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5) -> Value:
    affine = [vector and ops.per_channel(vector, x.rank) for vector in (gamma, beta)]
    return with_any_parameters(ops.layer_norm, x, *affine, axes=range(2, x.rank), epsilon=epsilon)


@rule("layer_norm")
def layer_norm(
    x: Value, axes: Sizes = None, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5
) -> Value:
    over = axes_of(axes, x.rank)
    shape = [size if axis in over else 1 for axis, size in enumerate(x.shape)][over[0] :]
    affine = [weight and ops.reshape(weight, shape) for weight in (gamma, beta)]
    return with_any_parameters(ops.layer_norm, x, *affine, axes=over, epsilon=epsilon)


@rule("l2_norm")
@rounded_once
def l2_norm(x: Value, epsilon: float = 1e-6) -> Value:
    return x / ops.sqrt(ops.reduce(x * x, "sum", range(x.rank - 3, x.rank), keepdims=True) + epsilon)


@rule("local_response_norm")
@rounded_once
def local_response_norm(x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Value:
    return common.local_response_norm(x, 1, (size // 2, (size - 1) // 2), alpha, beta, k)
