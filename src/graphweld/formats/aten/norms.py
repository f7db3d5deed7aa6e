"""Normalisation layers and losses."""

from __future__ import annotations

import ml_dtypes

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.aten.scalars import Dims, promote
from graphweld.formats.aten.table import row
from graphweld.formats.aten.tensors import Tensor
from graphweld.ir import Dim, Value, dims
from graphweld.ir.types import F64, FLOATS
from graphweld.ops import activations
from graphweld.ops.precision import rounded_once, widened, with_any_parameters, working_type

_NONE, _MEAN, _SUM = range(3)  # ATen's codes for a loss's reduction
_LOWEST_LOG = -100  # binary_cross_entropy stays finite at 0 and 1
_LEAST_VARIANCE = 1e-12  # and so does its gradient


def _moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    x = widened(x)
    mean = ops.mean(x, axes=axes, keepdims=True)
    centred = x - mean
    return mean, ops.mean(centred * centred, axes=axes, keepdims=True)


def _saved(mean: Value, variance: Value, eps: float, *operands: Value | Tensor | None) -> tuple[Value, Value]:
    """The statistics for the backward pass have the type of the parameters, which may be wider than the input."""
    dtype = [x.dtype for x in operands if x is not None][-1]
    return ops.cast(mean, dtype), ops.cast(1 / ops.sqrt(variance + eps), dtype)


def _trailing(x: Value, shape: Dims) -> tuple[int, ...]:
    ops.relabel(x, (*x.shape[: x.rank - len(shape)], *shape))
    return tuple(range(x.rank - len(shape), x.rank))


@row()
def layer_norm(
    input: Value,
    normalized_shape: Dims,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return with_any_parameters(
        ops.layer_norm, input, weight, bias, axes=_trailing(input, normalized_shape), epsilon=eps
    )


@row()
def native_layer_norm(
    input: Value, normalized_shape: Dims, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    mean, variance = _moments(input, _trailing(input, normalized_shape))
    return layer_norm(input, normalized_shape, weight, bias, eps), *_saved(mean, variance, eps, input, weight, bias)


@row()
def rms_norm(input: Value, normalized_shape: Dims, weight: Value | None = None, eps: float | None = None) -> Value:
    epsilon = float(ml_dtypes.finfo(working_type(input.dtype)).eps) if eps is None else eps
    return with_any_parameters(ops.rms_norm, input, weight, axes=_trailing(input, normalized_shape), epsilon=epsilon)


@row()
def group_norm(
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    def layer(x: Value, weight: Value | None, bias: Value | None) -> Value:
        x = ops.group_norm(x, groups=num_groups, epsilon=eps)
        x = x if weight is None else x * ops.per_channel(weight, x.rank)
        return x if bias is None else x + ops.per_channel(bias, x.rank)

    return with_any_parameters(layer, input, weight, bias)


def _grouped(x: Value, groups: Dim) -> Value:
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups * dims.product(x.shape[2:])))


@row()
def native_group_norm(
    input: Value, weight: Value | None, bias: Value | None, N: Dim, C: Dim, HxW: Dim, group: int, eps: float
) -> tuple[Value, Value, Value]:
    mean, variance = (ops.squeeze(moment, 2) for moment in _moments(_grouped(input, group), (2,)))
    return group_norm(input, group, weight, bias, eps), *_saved(mean, variance, eps, input, weight, bias)


@row("native_batch_norm", "_native_batch_norm_legit")
def native_batch_norm(
    input: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, Value, Value]:
    """In training, this updates the running statistics in place."""
    if not training and running_mean is not None and running_var is not None:
        parameters = weight, bias, running_mean.value, running_var.value
        nothing = ops.full([0], 0, input.dtype)
        return with_any_parameters(ops.batch_norm, input, *parameters, epsilon=eps), nothing, nothing
    axes = (0, *range(2, input.rank))
    mean, variance = (ops.squeeze(moment, axes) for moment in _moments(input, axes))
    count = ops.scalar(dims.product(input.shape[axis] for axis in axes), F64)
    unbiased = variance * ops.cast(count / (count - 1), variance.dtype)
    for running, seen in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            running.write(ops.cast(running.value, seen.dtype) * (1 - momentum) + seen * momentum)
    normal = with_any_parameters(ops.batch_norm, input, weight, bias, mean, variance, epsilon=eps)
    return normal, *_saved(mean, variance, eps, input, weight, bias, running_mean)


@row("_native_batch_norm_legit_no_training")
def batch_norm_for_inference(
    input: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Value, Value, Value]:
    return native_batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)


@row()
def batch_norm(
    input: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    return native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@row()
def instance_norm(
    input: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    if not use_input_stats:
        return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)
    if running_mean is not None:
        raise UnsupportedError("instance_norm cannot update running_mean", remedy="Call the model's eval().")
    affine = (vector and ops.per_channel(vector, input.rank) for vector in (weight, bias))
    return with_any_parameters(ops.layer_norm, input, *affine, axes=range(2, input.rank), epsilon=eps)


def _reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == _NONE else ops.mean(losses) if reduction == _MEAN else ops.reduce(losses, "sum")


@row()
def mse_loss(self: Value, target: Value, reduction: int = _MEAN) -> Value:
    error = ops.sub(*promote(self, target))
    return _reduced(error * error, reduction)


@row()
def l1_loss(self: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced(ops.abs(ops.sub(*promote(self, target))), reduction)


@row("nll_loss_forward", "nll_loss2d_forward")
def nll_loss_forward(
    self: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    counted = ops.not_equal(target, ignore_index)
    classes, axis = ops.select(counted, target, 0), min(1, self.rank - 1)
    picked = ops.squeeze(ops.take_along(self, ops.unsqueeze(classes, axis), axis), axis)
    weights = ops.cast(counted, self.dtype) if weight is None else ops.select(counted, ops.gather(weight, [classes]), 0)
    losses, total = ops.select(counted, -picked * weights, 0), ops.reduce(weights, "sum")
    return ops.reduce(losses, "sum") / total if reduction == _MEAN else _reduced(losses, reduction), total


@row("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    self: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN, ignore_index: int = -100
) -> Value:
    return nll_loss_forward(self, target, weight, reduction, ignore_index)[0]


@row()
def cross_entropy_loss(
    self: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Value:
    axis = min(1, self.rank - 1)
    logs, classes = ops.log_softmax(self, axis=axis), self.shape[axis]
    weighted = logs if weight is None else logs * ops.per_channel(weight, self.rank, axis)
    if target.dtype in FLOATS:
        smoothed = target * (1 - label_smoothing) + ops.scalar(label_smoothing, target.dtype) / classes
        return _reduced(-ops.reduce(ops.mul(*promote(weighted, smoothed)), "sum", axis), reduction)
    loss, total = nll_loss_forward(logs, target, weight, reduction, ignore_index)
    if not label_smoothing:
        return loss
    spread = ops.select(ops.not_equal(target, ignore_index), -ops.reduce(weighted, "sum", axis), 0)
    spread = ops.reduce(spread, "sum") / total if reduction == _MEAN else _reduced(spread, reduction)
    return loss * (1 - label_smoothing) + spread * label_smoothing / classes


def _weighted(losses: Value, weight: Value | None, reduction: int) -> Value:
    return _reduced(losses if weight is None else losses * ops.cast(weight, losses.dtype), reduction)


@row()
@rounded_once
def binary_cross_entropy(self: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN) -> Value:
    of_true, of_false = (ops.maximum(log, _LOWEST_LOG) for log in (ops.log(self), ops.log1p(-self)))
    losses = (target - 1) * of_false - target * of_true
    slope = (self - target) / ops.maximum((1 - self) * self, _LEAST_VARIANCE)
    return _weighted(ops.with_slopes(losses, self, slope, target, of_false - of_true), weight, reduction)


@row()
def binary_cross_entropy_with_logits(
    self: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    x, y = promote(self, target)
    surprise = activations.softplus(-x)
    surprise = surprise if pos_weight is None else surprise * ((ops.cast(pos_weight, y.dtype) - 1) * y + 1)
    return _weighted((1 - y) * x + surprise, weight, reduction)


@row()
def huber_loss(self: Value, target: Value, reduction: int = _MEAN, delta: float = 1.0) -> Value:
    error = ops.sub(*promote(self, target))
    size = ops.abs(error)
    losses = ops.select(size < delta, size * size * 0.5, (size - delta / 2) * delta)
    return _reduced(ops.with_slopes(losses, error, ops.clip(error, -delta, delta)), reduction)


@row()
def smooth_l1_loss(self: Value, target: Value, reduction: int = _MEAN, beta: float = 1.0) -> Value:
    return huber_loss(self, target, reduction, beta) / beta if beta else l1_loss(self, target, reduction)
