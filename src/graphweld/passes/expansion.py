"""The last rewrites before scheduling, which restate a few primitives in forms that the kernels run well."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphweld import ops
from graphweld.fusion.kinds import is_product, known_array
from graphweld.ir import Node, Region, Value, dims
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import F32, F64, FLOATS, I64

# Below this many channels, one tap is too short a run for the matrix kernel.
_FEW_CHANNELS = 16
# A scatter with no more indices than this adds them up in float32 to about 1e-5.
_FEW_INDICES = 1 << 14


def expand(region: Region) -> Region:
    return rebuild(region, _visit).pruned()


def _visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if node.op is ops.arg_reduce:
        return [_first_best(inputs[0], **node.attrs)]
    if node.op is ops.check:
        return copy_node(node, [ops.reduce(inputs[0], "min")])
    if node.op is ops.scatter and _makes_long_sums(node):
        return [ops.cast(copy_node(node, [*(ops.cast(x, F64) for x in inputs[:2]), *inputs[2:]])[0], F32)]
    if node.op is ops.matmul and (scaled := _scaled_rows(inputs[0])):
        return [copy_node(node, [scaled[0], inputs[1]])[0] * scaled[1]]
    if node.op is ops.erf and (scaled_input := _by_reciprocal(inputs[0])):
        return copy_node(node, [scaled_input])
    if node.op is ops.conv:
        return (
            _padded_stem(node, *inputs) if is_product(node) else copy_node(node, [inputs[0], _outputs_last(inputs[1])])
        )
    return copy_node(node, inputs, **{key: expand(region) for key, region in node.regions.items()})


def _makes_long_sums(scatter: Node) -> bool:
    """Whether many updates may meet in few places. A large table with few of them is not worth widening."""
    x, _, *indices = scatter.inputs
    count, places = indices[0].type.size, dims.product(x.shape[: len(indices)])
    if scatter.attrs["kind"] != "sum" or x.dtype != F32 or dims.proves(_FEW_INDICES - count):
        return False
    return dims.proves(count - places) or not dims.proves(places - _FEW_INDICES)


def _scaled_rows(x: Value) -> tuple[Value, Value] | None:
    """A softmax's weights and each row's factor, which can wait until after a product has made the rows shorter."""
    weights, factors = x.node.inputs if x.node and x.node.op is ops.mul else (x, x)
    spread = factors.made_by(ops.broadcast)
    is_softmax = weights.made_by(ops.exp) and spread and spread.inputs[0].shape == (*x.shape[:-1], 1)
    if not (spread and is_softmax):
        return None
    factor, length = spread.inputs[0], x.shape[-1]
    # An empty row's factor is infinite, and its product is 0 all the same.
    return weights, factor if dims.proves(length - 1) else ops.select(ops.scalar(length, I64) > 0, factor, 0)


def _by_reciprocal(x: Value) -> Value | None:
    """Exporters write gelu with a division. erf never magnifies an error, so the faster product does as well."""
    quotient = x.made_by(ops.div)
    spread = quotient and quotient.inputs[1].made_by(ops.broadcast)
    divisor = known_array(spread.inputs[0], {}) if spread else None
    if quotient is None or divisor is None or divisor.size != 1 or not 1 <= abs(divisor.item()) <= 2:
        return None
    return quotient.inputs[0] * (1 / divisor.item())


def _first_best(x: Value, kind: str, axis: int) -> Value:
    is_best = ops.equal(x, ops.reduce(x, kind, axis, keepdims=True))
    if x.dtype in FLOATS:
        is_best |= ops.not_equal(x, x)
    return ops.reduce(ops.select(is_best, ops.positions(x.shape, axis), x.shape[axis]), "min", axis, keepdims=True)


def _padded_stem(node: Node, x: Value, weight: Value) -> Sequence[Value]:
    """With its padding in memory, a whole row of a window is one run."""
    *others, last = node.attrs["pads"]
    if node.attrs["groups"] > 1 or not isinstance(x.shape[1], int) or x.shape[1] >= _FEW_CHANNELS:
        return copy_node(node, [x, weight])
    return copy_node(node, [ops.pad(x, [(0, 0)] * (x.rank - 1) + [last]), weight], pads=(*others, (0, 0)))


def _outputs_last(weight: Value) -> Value:
    """A depthwise convolution reads one tap of many channels at once."""
    array = known_array(weight, {})
    if array is None:
        return weight
    return ops.move_axis(ops.cast(ops.constant(np.moveaxis(array, 0, -1)), weight.dtype), -1, 0)
