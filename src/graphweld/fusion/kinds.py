"""How fusion sees each primitive."""

from __future__ import annotations

from collections.abc import Iterator

from graphweld import ops
from graphweld.ir import Node, Value
from graphweld.ir.types import F32, F64

REDUCTIONS = (ops.reduce, ops.pool, ops.conv, ops.matmul, ops.block_matmul)  # unless `is_contraction` says so
OPAQUE = (ops.top_k, ops.suppress, ops.cumulate)  # these have kernels of their own, on dense operands

# With fewer outputs to a group, a convolution's vectors run across the groups instead.
_LEAST_GROUP_OUTPUTS = 4
_SMALL_GROUPS = (1, 2, 4, 8, 16)
_MOST_UNROLLED_TAPS = 32


def is_contraction(node: Node) -> bool:
    """Whether the node becomes a `Contraction`. Other products are reductions in a formula."""
    if node.op is ops.block_matmul:
        return True
    if node.op not in (ops.matmul, ops.conv) or not (node.output.dtype in (F32, F64) or "accumulator" in node.attrs):
        return False
    if any(value.type.size == 0 for value in node.inputs):
        return False
    if node.op is ops.matmul:
        return True
    weight, groups = node.inputs[1], node.attrs["groups"]
    return weight.type.is_static and (
        groups == 1 or is_depthwise(node) or weight.shape[0] // groups >= _LEAST_GROUP_OUTPUTS
    )


def is_depthwise(conv: Node) -> bool:
    """Whether each output channel reads only its own, or a small group of its neighbours."""
    (outputs, inputs, *taps), groups = conv.inputs[1].shape, conv.attrs["groups"]
    is_short = taps[-1] in range(_MOST_UNROLLED_TAPS + 1)
    return groups > 1 and outputs == groups * inputs and inputs in _SMALL_GROUPS and is_short


def captures(node: Node) -> Iterator[tuple[Value, Value]]:
    """The parameters of a node's regions that are outer values unchanged, each with that value."""
    if node.op is ops.branch:
        outer = node.inputs[1:]
    else:
        outer = node.inputs[node.attrs["carried"] + node.attrs.get("scanned", 1) :] if node.regions else ()
    for region in node.regions.values():
        yield from zip(reversed(region.params), reversed(outer))
