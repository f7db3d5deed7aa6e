"""Products, convolutions, pooling, norms, resizing and the LSTM. Weights may be stored narrower than the data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, Value
from graphweld.ir.types import BOOL
from graphweld.ops.operands import axes_of
from graphweld.ops.windows import Window, same_pads

Sizes = list[int] | None


def _like(x: Value, *weights: Value | None) -> list[Value | None]:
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
    return ops.linear(x, *_like(x, weight, bias))


@rule("matmul")
def matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    x, y = (
        ops.swap_axes(side) if swap and side.rank > 1 else side for side, swap in ((x, transpose_x), (y, transpose_y))
    )
    return x @ y


@rule("scaled_dot_product_attention")
def attention(query: Value, key: Value, value: Value, attn_mask: Value | None = None) -> Value:
    scores = query @ ops.swap_axes(key) * (1 / math.sqrt(recipes.fixed(query.shape[-1])))
    if attn_mask is not None:
        scores = ops.select(attn_mask, scores, -math.inf) if attn_mask.dtype == BOOL else scores + attn_mask
    return ops.softmax(scores) @ value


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
    output_shape: Sizes = None,
) -> Value:
    only("pad_type", pad_type, "valid", "custom")
    window = _window(x, weight.shape[2:], strides, pad_type, pad, dilations)
    natural = [
        (n - 1) * stride + (size - 1) * gap + 1 - sum(pair) for n, size, stride, pair, gap in zip(x.shape[2:], *window)
    ]
    extra = [want - have for want, have in zip(output_shape[2:] if output_shape else natural, natural)]
    return _biased(recipes.conv_transpose(x, ops.cast(weight, x.dtype), window, groups, extra), bias)


@rule("max_pool")
def max_pool(
    x: Value, kernel_sizes: list[int], pad_type: str, strides: Sizes = None, pad: Sizes = None, ceil_mode: bool = False
) -> Value:
    return recipes.pool(x, "max", _window(x, kernel_sizes, strides, pad_type, pad, None), ceil_mode)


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
    return recipes.pool(x, "mean", window, ceil_mode, count_pads=not exclude_padding_from_average)


@rule("batch_norm")
def batch_norm(
    x: Value, mean: Value, variance: Value, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5
) -> Value:
    return ops.batch_norm(x, *_like(x, gamma, beta, mean, variance), epsilon=epsilon)


@rule("instance_norm")
def instance_norm(x: Value, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5) -> Value:
    affine = [vector and ops.per_channel(vector, x.rank) for vector in _like(x, gamma, beta)]
    return ops.layer_norm(x, *affine, axes=range(2, x.rank), epsilon=epsilon)


@rule("layer_norm")
def layer_norm(
    x: Value, axes: Sizes = None, gamma: Value | None = None, beta: Value | None = None, epsilon: float = 1e-5
) -> Value:
    over = axes_of(axes, x.rank)
    shape = [size if axis in over else 1 for axis, size in enumerate(x.shape)][over[0] :]
    affine = [weight and ops.reshape(weight, shape) for weight in _like(x, gamma, beta)]
    return ops.layer_norm(x, *affine, axes=over, epsilon=epsilon)


def _resized(x: Value, factors: tuple[float, float], mode: str, nearest: bool = False) -> Value:
    for axis, factor in zip((x.rank - 2, x.rank - 1), factors):
        places = recipes.sample_places(x.shape[axis], math.floor(recipes.fixed(x.shape[axis]) * factor), mode)
        x = recipes.interpolate(x, axis, np.floor(places) if nearest else places)
    return x


@rule("upsample_nearest_neighbor")
def upsample_nearest_neighbor(x: Value, scale_factor_height: float = 1, scale_factor_width: float = 1) -> Value:
    return _resized(x, (scale_factor_height, scale_factor_width), "asymmetric", nearest=True)


@rule("upsample_bilinear")
def upsample_bilinear(
    x: Value,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Value:
    mode = "align_corners" if align_corners else "asymmetric" if half_pixel_centers is False else "half_pixel"
    return _resized(x, (scale_factor_height, scale_factor_width), mode)


_ACTIVATIONS = {"sigmoid": ops.sigmoid, "tanh": ops.tanh, "relu": ops.relu}


@rule("lstm")
def lstm(
    x: Value,
    initial_h: Value,
    initial_c: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    weight_ih_back: Value | None = None,
    weight_hh_back: Value | None = None,
    bias_back: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
) -> list[Value]:
    """The gates are stacked as input, forget, output, cell. Two directions lie side by side in states and results."""
    gate, candidate, squash = (
        choose("activation", name, _ACTIVATIONS) for name in (recurrent_activation, cell_activation, activation)
    )
    count, hidden = choose("direction", direction, {"forward": 1, "bidirectional": 2}), weight_hh.shape[1]

    def run(side: int, inward: Value | None, recurrent: Value | None, offset: Value | None) -> list[Value]:
        def step(_: Value, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            i, f, o, z = ops.split(rows[0] + ops.linear(state[0], recurrent), -1, [hidden] * 4)
            c = gate(f) * state[1] + gate(i) * candidate(z)
            h = gate(o) * squash(c)
            return [h, c], [h]

        initial = [ops.split(state, -1, [hidden] * count)[side] for state in (initial_h, initial_c)]
        (h, c), (steps,) = ops.scan(step, x.shape[0], initial, [ops.linear(x, inward, offset)], reverse=side == 1)
        return [steps if output_sequence else ops.unsqueeze(h, 0), h, c]

    weights = _like(x, weight_ih, weight_hh, bias), _like(x, weight_ih_back, weight_hh_back, bias_back)
    return [ops.concat(sides, -1) for sides in zip(*(run(side, *weights[side]) for side in range(count)))]
