"""`quantize` and `dequantize` as QuantizeLinear and DequantizeLinear, where ONNX Runtime computes the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes

from graphweld import ops
from graphweld.constants import evaluate, is_large, literal
from graphweld.formats.onnx.elementwise import SINGLE
from graphweld.formats.onnx.emission import ONNX, row
from graphweld.formats.onnx.tensors import CODES
from graphweld.formats.writing import weight_name
from graphweld.formats.writing.quantization import is_per_axis, is_plain, types_of
from graphweld.ir import Node, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import I8, I16, I32, U8, U16

if TYPE_CHECKING:
    from graphweld.formats.onnx.writer import Writer

_EXTENDED_OPSET = 21  # it brought blocks, 4- and 16-bit integers and `output_dtype`
_NIBBLES = {I8: ml_dtypes.int4, U8: ml_dtypes.uint4}


def _granularity(node: Node) -> dict[str, Any] | None:
    """The attributes that say which elements share a scale, if ONNX has such."""
    scale = node.inputs[1]
    if is_per_axis(node):
        return {"axis": node.attrs["axis"] % node.output.rank} if scale.rank else {}
    blocked = [{"axis": at, "block_size": size} for at, size in enumerate(node.attrs["blocks"] or ()) if size > 1]
    return blocked[0] if len(blocked) == 1 and scale.type.size != 1 else None


def _is_linear(node: Node) -> bool:
    real, integer = types_of(node)
    zero_points = node.inputs[2:]
    if integer == I32 and node.op is ops.dequantize:  # a bias, whose zero point must be 0
        has_kernel = all((array := evaluate(zero)) is not None and not array.any() for zero in zero_points)
    else:
        has_kernel = integer in (I8, U8, I16, U16)
    return has_kernel and real in SINGLE and is_plain(node) and _granularity(node) is not None


@row(ops.quantize, ops.dequantize, when=_is_linear)
def _linear(out: Writer, node: Node, *operands: Value) -> None:
    attributes, integer = _granularity(node) or {}, types_of(node)[1]
    if node.op is ops.quantize and len(operands) == 2 and integer != U8:
        attributes["output_dtype"] = CODES[integer]
    nibbles = _as_nibbles(out, operands[::2]) if node.op is ops.dequantize else {}
    if attributes.keys() - {"axis"} or integer in (I16, U16) or nibbles:
        out.opset = max(out.opset, _EXTENDED_OPSET)
    out.node(f"{node.op.name.title()}Linear", [nibbles.get(x, x) for x in operands], node, **attributes)


def _as_nibbles(out: Writer, integers: Sequence[Value]) -> dict[Value, str]:
    """Stores a weight and its zero point in 4 bits if they fit, unless another node reads one by name."""
    arrays = {x: array for x in integers if (array := literal(x)) is not None and array.dtype in _NIBBLES}
    if not all(x in arrays for x in integers) or not is_large(arrays[integers[0]]):
        return {}
    named = {x for x in integers if x.node and weight_name(x.node) is not None}
    limits = ml_dtypes.iinfo(narrow := _NIBBLES[integers[0].dtype])
    if any(out.uses[x] > 1 for x in named) or any(
        a.min() < limits.min or a.max() > limits.max for a in arrays.values()
    ):
        return {}
    out.weights |= {out.use(x): arrays[x].astype(narrow) for x in named}
    return {x: out.use(x) if x in named else out.constant(array.astype(narrow)) for x, array in arrays.items()}


@ONNX.substitute(ops.quantize, ops.dequantize)
def _with_plain_parameters(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Sequence[Value] | None:
    """Blocks that are whole channels become an axis, and a zero point gets the scale's shape and the integers' type."""
    axis, blocks, integer = node.attrs["axis"], node.attrs["blocks"], types_of(node)[1]
    if zero is not None and zero.dtype != integer:
        if (array := evaluate(zero)) is None or (array.astype(integer) != array).any():
            return None
        zero = ops.cast(zero, integer)
    if zero is not None and zero.type.size == 1:
        zero = ops.broadcast(ops.reshape(zero, ()), scale.shape)
    parameters = [scale] if zero is None else [scale, zero]
    if parameters[-1].shape != scale.shape:
        return None
    varying = [at for at, count in enumerate(scale.shape) if count != 1]
    if not varying:
        parameters, axis, blocks = [ops.reshape(p, ()) for p in parameters], None, None
    elif blocks is not None and len(varying) == 1 and blocks[varying[0]] == 1:
        parameters, axis, blocks = [ops.reshape(p, [-1]) for p in parameters], varying[0], None
    return copy_node(node, [x, *parameters], axis=axis, blocks=blocks)
