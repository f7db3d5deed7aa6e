"""The backward operations of convolution, pooling, padding and resampling. PyTorch decomposes most others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.autodiff import record
from graphweld.formats.aten.contractions import convolution
from graphweld.formats.aten.pooling import grid_sampler
from graphweld.formats.aten.scalars import Dims, Ints
from graphweld.formats.aten.table import call, row
from graphweld.formats.aten.tensors import Tensor
from graphweld.formats.aten.views import flatten
from graphweld.ir import Builder, Value
from graphweld.ops.precision import widened


def pull_back(
    function: Callable[..., Sequence[Value]], inputs: Sequence[Value], slopes: Sequence[Value]
) -> list[Value]:
    """The gradients with respect to `inputs`, given those with respect to the function's results."""
    with Builder() as builder:
        region = builder.finish(function(*(builder.parameter(x.type) for x in inputs)))
    results, pullback = record(region, inputs, range(len(inputs)), range(len(slopes)))
    found = pullback({at: ops.relabel(slope, y.shape) for at, (slope, y) in enumerate(zip(slopes, results))})
    return [found[at] if at in found else ops.full(x.shape, 0, x.dtype) for at, x in enumerate(inputs)]


@row()
def convolution_backward(
    grad_output: Value,
    input: Value,
    weight: Value,
    bias_sizes: Dims | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[Any],
) -> tuple[Value, ...]:
    """All three gradients. Those that the mask leaves out have no users, and are dropped later."""

    def forward(x: Value, w: Value) -> list[Value]:
        return [convolution(x, w, None, stride, padding, dilation, transposed, output_padding, groups)]

    of_bias = ops.reduce(grad_output, "sum", (0, *range(2, grad_output.rank)))
    return *pull_back(forward, [input, weight], [grad_output]), of_bias


@row("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler_backward(grad_output: Value, input: Value, grid: Value, *options: Any) -> tuple[Value, ...]:
    return tuple(pull_back(lambda *operands: [grid_sampler(*operands, *options[:3])], [input, grid], [grad_output]))


def _through(name: str, grad_output: Value, x: Value, *options: Any) -> Value:
    return pull_back(lambda x: [call(name, [Tensor(x), *options]).value], [x], [grad_output])[0]


def _mirrored(name: str) -> None:
    """Its backward form takes the gradient and then the same arguments."""

    @row(f"{name}_backward")
    def backward(grad_output: Value, self: Value, *options: Any) -> Value:
        return _through(name, grad_output, self, *options)


def _resampling(name: str) -> None:
    @row(f"{name}_backward")
    def backward(grad_output: Value, output_size: Dims, input_size: Dims, *options: Any) -> Value:
        return _through(name, grad_output, ops.full(input_size, 0, grad_output.dtype), output_size, *options)


def _pools(count: int) -> None:
    @row(f"_adaptive_avg_pool{count}d_backward")
    def of_average(grad_output: Value, self: Value) -> Value:
        return _through(f"adaptive_avg_pool{count}d", grad_output, self, list(grad_output.shape[-count:]))

    @row(f"max_pool{count}d_with_indices_backward", f"adaptive_max_pool{count}d_backward")
    def of_maximum(grad_output: Value, self: Value, *options: Any) -> Value:
        """The last argument says where in its plane each maximum came from."""
        zeros = flatten(ops.full(self.shape, 0, self.dtype), -count)
        places = ops.indices_along(flatten(options[-1].value, -count), -1)
        return ops.reshape(ops.scatter(zeros, places, flatten(grad_output, -count), "sum"), self.shape)


@row("_weight_norm_interface_backward")
def weight_norm_backward(
    grad_w: Value, saved_v: Value, saved_g: Value, saved_norms: Value, dim: int
) -> tuple[Value, Value]:
    axes = [axis for axis in range(saved_v.rank) if axis != dim % saved_v.rank]
    length, norms = (ops.per_channel(widened(flatten(x)), saved_v.rank, dim) for x in (saved_g, saved_norms))
    slope, direction = widened(grad_w), widened(saved_v) / norms
    along = ops.reduce(slope * direction, "sum", axes, keepdims=True)
    of_v = length / norms * (slope - direction * along)
    return ops.cast(of_v, saved_v.dtype), ops.cast(ops.reshape(along, saved_g.shape), saved_g.dtype)


@row("softshrink_backward", "hardshrink_backward", result="pointwise")
def shrink_backward(grad_output: Value, self: Value, lambd: float) -> Value:
    return ops.select(ops.abs(self) <= lambd, 0, grad_output)


for _count, _kind in enumerate(("linear", "bilinear", "trilinear"), 1):
    _mirrored(f"replication_pad{_count}d")
    _resampling(f"upsample_nearest{_count}d")
    _resampling(f"upsample_{_kind}{_count}d")
for _count in (2, 3):
    _mirrored(f"avg_pool{_count}d")
    _pools(_count)
for _kind in ("bilinear", "bicubic"):
    _resampling(f"_upsample_{_kind}2d_aa")
