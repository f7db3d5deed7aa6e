"""What a dialect's own quantisation operators ask of a `quantize` or a `dequantize` node."""

from __future__ import annotations

from graphweld import ops
from graphweld.ir import DType, Node
from graphweld.ir.types import extremes


def types_of(node: Node) -> tuple[DType, DType]:
    """The type of the real numbers, and that of the integers."""
    given, made = node.inputs[0].dtype, node.output.dtype
    return (given, made) if node.op is ops.quantize else (made, given)


def is_per_axis(node: Node) -> bool:
    """Whether the scale and the zero point are each a scalar, or a vector along the node's axis."""
    axis, blocks = node.attrs["axis"], node.attrs["blocks"]
    vector = (node.output.shape[axis],) if axis is not None and blocks is None and node.output.rank else ()
    return all(parameter.shape in ((), vector) for parameter in node.inputs[1:])


def divides_and_saturates(node: Node, *, ties_away: bool) -> bool:
    """Whether a `quantize` divides by its scale, rounds ties in this way and uses its type's whole range."""
    is_whole = node.attrs["limits"] in (None, extremes(node.output.dtype))
    return is_whole and not node.attrs["reciprocal"] and node.attrs["ties_away"] == ties_away


def is_plain(node: Node) -> bool:
    """As ONNX and MIL define it: ties to even, a scale of the reals' type, and a zero point of the integers'."""
    (real, integer), (_, scale, *zero_points) = types_of(node), node.inputs
    fits = scale.dtype == real and all((zero.dtype, zero.shape) == (integer, scale.shape) for zero in zero_points)
    return fits and (node.op is ops.dequantize or divides_and_saturates(node, ties_away=False))
