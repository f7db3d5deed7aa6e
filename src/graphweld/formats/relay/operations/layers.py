"""The `nn` operators: convolutions, products, pooling, norms and activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import common
from graphweld.formats.reading import note
from graphweld.formats.relay.operations.shapes import layout_transform
from graphweld.formats.relay.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Dim, DType, Value, dims
from graphweld.ir.types import F64, FLOATS, as_dtype, extremes
from graphweld.ops import activations
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import rounded_once, with_any_parameters
from graphweld.ops.windows import Window

Sizes = list[int] | None

_BLOCKED = ("nn.contrib_conv2d_NCHWc", "nn.contrib_depthwise_conv2d_NCHWc", "nn.contrib_conv2d_NCHWc_int8")


def _window(sizes: Sequence[Dim], strides: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    """Padding is one amount for every side, one for each axis, or all the near sides and then all the far ones."""
    count, amounts = len(sizes), padding or [0]
    if len(amounts) not in (1, count, 2 * count):
        raise GraphError(f"the padding {padding} does not fit a window over {count} axes")
    sides = amounts * (2 * count // len(amounts))
    strides, dilation = (steps and steps * (count if len(steps) == 1 else 1) for steps in (strides, dilation))
    return Window.of(sizes, strides, list(zip(sides[:count], sides[count:])), dilation)


def _accumulator(out_dtype: str, data: Value) -> DType:
    return as_dtype(out_dtype or data.dtype)


def _agree(attribute: str, stated: Any, found: Any) -> None:
    if stated is not None and stated != found:
        raise GraphError(f"{attribute} is {stated}, but the weights have {found}")


def _conv(data: Value, weight: Value, window: Window, groups: int, dtype: DType, _: str, extra: Sizes) -> Value:
    only("output_padding", extra and tuple(extra), None)
    if data.rank == weight.rank > 2 and 1 < groups == data.shape[1] == weight.shape[0]:  # depthwise, as [C, multiplier]
        weight = ops.reshape(weight, (groups * weight.shape[1], 1, *weight.shape[2:]))
    return ops.conv(data, weight, groups=groups, accumulator=dtype, **window.attrs)


def _conv_transpose(
    data: Value, weight: Value, window: Window, groups: int, dtype: DType, kernel_layout: str, extra: Sizes
) -> Value:
    if weight.shape[0] != data.shape[1] == weight.shape[1]:  # before TVM 0.9, I and O stood for each other here
        weight = ops.swap_axes(weight, 0, 1)
    elif weight.shape[0] == weight.shape[1] and kernel_layout[0] not in "IO":
        note(f"the I of a transposed convolution's {kernel_layout} is taken for its input, as since TVM 0.9")
    extra = extra or [0] * len(window.sizes)
    return common.conv_transpose(ops.cast(data, dtype), ops.cast(weight, dtype), window, groups, extra)


def _add_convolution(names: Sequence[str], build: Callable[..., Value], plain: str, plain_kernel: str) -> None:
    @rule(*names)
    def convolution(
        data: Value,
        weight: Value,
        strides: Sizes = None,
        padding: Sizes = None,
        dilation: Sizes = None,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Sizes = None,
        data_layout: str = plain,
        kernel_layout: str = plain_kernel,
        out_layout: str = "",
        out_dtype: str = "",
        output_padding: Sizes = None,
    ) -> Value:
        data, weight = layout_transform(data, data_layout, plain), layout_transform(weight, kernel_layout, plain_kernel)
        window = _window(weight.shape[2:], strides, padding, dilation)
        result = build(data, weight, window, groups, _accumulator(out_dtype, data), kernel_layout, output_padding)
        _agree("kernel_size", kernel_size, list(weight.shape[2:]))
        _agree("channels", channels, result.shape[1])
        return layout_transform(result, plain, out_layout or data_layout)


def _add_pools(space: str, name: str, kind: str) -> None:
    plain = f"NC{space}"

    @rule(f"nn.{name}_pool{len(space)}d")
    def pool(
        data: Value,
        pool_size: list[int],
        strides: Sizes = None,
        dilation: Sizes = None,
        padding: Sizes = None,
        layout: str = plain,
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Value:
        window = _window(pool_size * (len(space) // len(pool_size)), strides, padding, dilation)
        data = layout_transform(data, layout, plain)
        result = common.pool(data, kind, window, ceil_mode, count_include_pad)
        if ceil_mode:  # unlike PyTorch, Relay keeps a last window that holds only padding
            counts = [
                dims.ceil_div(extent + sum(pads) - (size - 1) * gap - 1, stride) + 1
                for extent, size, stride, pads, gap in zip(data.shape[2:], *window)
            ]
            extra = [(0, count - have) for count, have in zip(counts, result.shape[2:])]
            result = ops.pad(result, [(0, 0), (0, 0), *extra], extremes(data.dtype)[0] if kind == "max" else 0)
        return layout_transform(result, plain, out_layout or layout)

    @rule(f"nn.adaptive_{name}_pool{len(space)}d")
    def adaptive_pool(data: Value, output_size: Sizes = None, layout: str = plain, out_layout: str = "") -> Value:
        data = layout_transform(data, layout, plain)
        sizes = output_size * (len(space) // len(output_size)) if output_size else data.shape[2:]
        if kind == "mean" and data.dtype not in FLOATS and set(sizes) != {1}:
            # A mean of means would round once for each axis. The nudge keeps a whole mean from falling just short.
            result = ops.cast(common.adaptive_pool(ops.cast(data, F64), kind, sizes) * (1 + 2**-45), data.dtype)
        else:
            result = common.adaptive_pool(data, kind, sizes)
        return layout_transform(result, plain, out_layout or layout)

    @rule(f"nn.global_{name}_pool{len(space)}d")
    def global_pool(data: Value, layout: str = plain, out_layout: str = "") -> Value:
        return adaptive_pool(data, [1], layout, out_layout)


for _space in ("W", "HW", "DHW"):
    _name = f"nn.conv{len(_space)}d"
    _add_convolution([_name, *(_BLOCKED if _space == "HW" else ())], _conv, f"NC{_space}", f"OI{_space}")
    _add_convolution([f"{_name}_transpose"], _conv_transpose, f"NC{_space}", f"IO{_space}")
    _add_pools(_space, "max", "max")
    _add_pools(_space, "avg", "mean")


@rule("nn.dense")
def dense(data: Value, weight: Value, units: int | None = None, out_dtype: str = "") -> Value:
    dtype = _accumulator(out_dtype, data)
    is_plain = data.dtype == weight.dtype == dtype
    result = ops.linear(data, weight) if is_plain else ops.matmul(data, ops.swap_axes(weight), dtype)
    _agree("units", units, weight.shape[0])
    return result


@rule("nn.contrib_dense_pack")
def dense_pack(
    data: Value, weight: Value, units: int | None = None, out_dtype: str = "", weight_layout: str = ""
) -> Value:
    layout = weight_layout if "n" in weight_layout else f"NC{weight.shape[-1]}n"
    return dense(data, layout_transform(weight, layout.replace("K", "C"), "NC"), units, out_dtype)


@rule("nn.matmul")
def matmul(
    a: Value,
    b: Value,
    units: int | None = None,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Value:
    a, b = ops.swap_axes(a) if transpose_a else a, ops.swap_axes(b) if transpose_b else b
    result = ops.matmul(a, b, _accumulator(out_dtype, a))
    _agree("units", units, result.shape[-1])
    return result


@rule("nn.batch_matmul")
def batch_matmul(
    a: Value,
    b: Value,
    out_dtype: str = "",
    transpose_a: bool = False,
    transpose_b: bool | None = None,
    is_late: bool = False,
) -> Value:
    """Early Relay always transposes `b`; late Relay prints `transpose_b` only if it does. The shapes usually tell."""
    if transpose_b is None:
        transpose_b = not (is_late or out_dtype or transpose_a) and a.shape[-1] == b.shape[-1]
        if transpose_b and b.shape[-1] == b.shape[-2]:
            note("nn.batch_matmul of square matrices does not print transpose_b; assumed True, as before TVM 0.8")
    return matmul(a, b, None, out_dtype, transpose_a, transpose_b)


@rule("nn.bias_add")
def bias_add(data: Value, bias: Value, axis: int = 1) -> Value:
    return data + ops.per_channel(bias, data.rank, axis)


@rule("nn.batch_norm")
def batch_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    moving_mean: Value,
    moving_var: Value,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> tuple[Value, ...]:
    affine = gamma if scale else None, beta if center else None
    result = with_any_parameters(ops.batch_norm, data, *affine, moving_mean, moving_var, axis=axis, epsilon=epsilon)
    return result, moving_mean, moving_var


def _affine(rank: int, axis: int, gamma: Value | None, beta: Value | None) -> list[Value | None]:
    return [vector and ops.per_channel(vector, rank, axis) for vector in (gamma, beta)]


@rule("nn.layer_norm")
def layer_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    axis: int = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Value:
    affine = _affine(data.rank, axis, gamma if scale else None, beta if center else None)
    return with_any_parameters(ops.layer_norm, data, *affine, axes=(axis,), epsilon=epsilon)


@rule("nn.instance_norm")
def instance_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Value:
    affine = _affine(data.rank, axis, gamma if scale else None, beta if center else None)
    axes = [at for at in range(1, data.rank) if at != axis_of(axis, data.rank)]
    return with_any_parameters(ops.layer_norm, data, *affine, axes=axes, epsilon=epsilon)


@rule("nn.group_norm")
@rounded_once
def group_norm(
    data: Value,
    gamma: Value,
    beta: Value,
    num_groups: int,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Value:
    result = ops.move_axis(ops.group_norm(ops.move_axis(data, axis, 1), groups=num_groups, epsilon=epsilon), 1, axis)
    result = result * ops.per_channel(gamma, data.rank, axis) if scale else result
    return result + ops.per_channel(beta, data.rank, axis) if center else result


@rule("nn.lrn")
@rounded_once
def lrn(data: Value, size: int = 5, axis: int = 1, bias: float = 2, alpha: float = 1e-4, beta: float = 0.75) -> Value:
    return common.local_response_norm(data, axis, (size // 2, (size - 1) // 2), alpha, beta, bias)


@rule("nn.cross_entropy")
def cross_entropy(predictions: Value, targets: Value) -> Value:
    return cross_entropy_with_logits(ops.log(predictions), targets)


@rule("nn.cross_entropy_with_logits")
def cross_entropy_with_logits(predictions: Value, targets: Value) -> Value:
    return -ops.reduce(predictions * targets, "sum") / predictions.shape[0]


@rule("nn.nll_loss")
def nll_loss(
    predictions: Value, targets: Value, weights: Value, reduction: str = "mean", ignore_index: int = -100
) -> Value:
    is_counted = ops.not_equal(targets, ignore_index)
    classes, axis = ops.select(is_counted, targets, 0), min(1, predictions.rank - 1)
    shares = ops.select(is_counted, ops.take(weights, classes, 0), 0)
    picked = ops.squeeze(ops.take_along(predictions, ops.unsqueeze(classes, axis), axis), axis)
    losses = ops.select(is_counted, -picked * shares, 0)
    total = ops.reduce(losses, "sum")
    return choose("reduction", reduction, {"none": losses, "sum": total, "mean": total / ops.reduce(shares, "sum")})


@rule("nn.l2_normalize")
@rounded_once
def l2_normalize(data: Value, eps: float, axis: Sizes = None) -> Value:
    return data / ops.sqrt(ops.maximum(ops.reduce(data * data, "sum", axis, keepdims=True), eps))


@rule("nn.softmax", "nn.fast_softmax")
def softmax(data: Value, axis: int = -1) -> Value:
    return ops.softmax(data, axis=axis)


@rule("nn.log_softmax")
def log_softmax(data: Value, axis: int = -1) -> Value:
    return ops.log_softmax(data, axis=axis)


@rule("nn.leaky_relu")
def leaky_relu(data: Value, alpha: float = 0.25) -> Value:
    return activations.leaky_relu(data, alpha)


@rule("nn.prelu")
def prelu(data: Value, alpha: Value, axis: int = 1) -> Value:
    return activations.leaky_relu(data, ops.per_channel(alpha, data.rank, axis))


@rule("nn.dropout", "nn.dropout_raw")
def dropout(data: Value, rate: float = 0.5) -> tuple[Value, Value]:
    """As at inference: the data, and a mask that keeps all of it."""
    return data, ops.full(data.shape, 1, data.dtype)
