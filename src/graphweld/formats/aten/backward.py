"""The backward operations of convolution and pooling. PyTorch decomposes most of the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.autodiff import record
from graphweld.formats import recipes
from graphweld.formats.aten.products import convolution
from graphweld.formats.aten.scalars import Dims, Ints
from graphweld.formats.aten.table import call, row
from graphweld.formats.aten.tensors import Tensor
from graphweld.formats.aten.views import flatten
from graphweld.ir import Builder, Value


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


def _pools(count: int) -> None:
    @row(f"avg_pool{count}d_backward")
    def of_average(grad_output: Value, self: Value, *options: Any) -> Value:
        return pull_back(lambda x: [call(f"avg_pool{count}d", [Tensor(x), *options]).value], [self], [grad_output])[0]

    @row(f"_adaptive_avg_pool{count}d_backward")
    def of_adaptive_average(grad_output: Value, self: Value) -> Value:
        sizes = grad_output.shape[-count:]
        return pull_back(lambda x: [recipes.adaptive_pool(x, "mean", sizes)], [self], [grad_output])[0]

    @row(f"max_pool{count}d_with_indices_backward", f"adaptive_max_pool{count}d_backward")
    def of_maximum(grad_output: Value, self: Value, *options: Any) -> Value:
        """The last argument says where in its plane each maximum came from."""
        zeros = flatten(ops.full(self.shape, 0, self.dtype), -count)
        places = ops.indices_along(flatten(options[-1].value, -count), -1)
        return ops.reshape(ops.scatter(zeros, places, flatten(grad_output, -count), "sum"), self.shape)


_pools(2)
_pools(3)
