"""The usual layers of a network."""

from __future__ import annotations

from graphweld.errors import GraphError
from graphweld.ir import Value, dims
from graphweld.ops.composite import composite
from graphweld.ops.elementwise import sqrt
from graphweld.ops.operands import axes_of, axis_of
from graphweld.ops.precision import rounded_once
from graphweld.ops.reductions import reduce
from graphweld.ops.samples import Sample, floats
from graphweld.ops.views import broadcast, reshape, swap_axes


def per_channel(x: Value, rank: int, axis: int = 1) -> Value:
    """A vector shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(x, [x.type.size] + [1] * (rank - 1 - axis_of(axis, rank)))


@composite(Sample(floats(3, 19), floats(21, 19), floats(21)), Sample(floats(2, 3, 19), floats(5, 19)))
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """`x @ weight.T + bias`."""
    product = x @ swap_axes(weight)
    return product if bias is None else product + bias


@composite(Sample(floats(3, 5, 19), axes=(0, 2)), Sample(floats(3, 19), axes=(1,), keepdims=True))
@rounded_once
def mean(x: Value, *, axes: tuple[int, ...] | None = None, keepdims: bool = False) -> Value:
    over = axes_of(axes, x.rank)
    return reduce(x, "sum", over, keepdims) / dims.product(x.shape[axis] for axis in over)


@composite(Sample(floats(3, 37), floats(37), floats(37), axes=(-1,)), Sample(floats(2, 5, 7), axes=(1, 2)))
@rounded_once
def layer_norm(
    x: Value, scale: Value | None = None, bias: Value | None = None, *, axes: tuple[int, ...], epsilon: float = 1e-5
) -> Value:
    """Zero mean and unit variance over `axes`. The scale and the bias broadcast against `x`."""
    centred = x - mean(x, axes=axes, keepdims=True)  # centring first keeps the variance of large values exact
    result = centred * (1 / sqrt(mean(centred * centred, axes=axes, keepdims=True) + epsilon))
    result = result if scale is None else result * scale
    return result if bias is None else result + bias


@composite(Sample(floats(3, 37), floats(37), axes=(-1,)), Sample(floats(2, 5, 7), axes=(1, 2), epsilon=0.1))
@rounded_once
def rms_norm(x: Value, scale: Value | None = None, *, axes: tuple[int, ...], epsilon: float = 1e-5) -> Value:
    """Unit root mean square over `axes`. The scale broadcasts against `x`."""
    result = x * (1 / sqrt(mean(x * x, axes=axes, keepdims=True) + epsilon))
    return result if scale is None else result * scale


@composite(Sample(floats(2, 12, 5, 3), groups=3), Sample(floats(3, 10), groups=2))
@rounded_once
def group_norm(x: Value, *, groups: int, epsilon: float = 1e-5) -> Value:
    """Zero mean and unit variance over each group of [N, C, *space]'s channels."""
    if x.rank < 2 or groups < 1 or dims.proves(x.shape[1] % groups - 1):
        raise GraphError(f"cannot divide the channels of {x.type} into {groups} group(s)")

    def group_mean(y: Value) -> Value:
        """Channel by channel first, so that the large tensor is never regrouped, which would fix its layout."""
        means = mean(y, axes=tuple(range(2, y.rank)), keepdims=True) if y.rank > 2 else y
        grouped = reshape(means, (y.shape[0], groups, y.shape[1] // groups))
        return reshape(broadcast(mean(grouped, axes=(2,), keepdims=True), grouped.shape), means.shape)

    centred = x - group_mean(x)
    return centred * (1 / sqrt(group_mean(centred * centred) + epsilon))


@composite(Sample(floats(2, 5, 3, 4), floats(5), floats(5), floats(5), floats(5, low=0.5)))
@rounded_once
def batch_norm(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """Normalises with stored statistics, as at inference."""
    factor = (1 if scale is None else scale) / sqrt(running_variance + epsilon)
    result = (x - per_channel(running_mean, x.rank, axis)) * per_channel(factor, x.rank, axis)
    return result if bias is None else result + per_channel(bias, x.rank, axis)


@composite(Sample(floats(3, 19)))
def stop_gradient(x: Value) -> Value:
    """`x`, as a constant to differentiation."""
    return x
