"""Constants, quantised weights and state."""

from __future__ import annotations

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import Raw
from graphweld.ir import Value


@rule("const")
def const(val: Raw) -> Raw:
    return val


def _dequantised(data: Value, offset: Value | None, scale: Value) -> Value:
    wide = ops.cast(data, "float32")
    shifted = wide if offset is None else wide - ops.cast(offset, "float32")
    return ops.cast(shifted * ops.cast(scale, "float32"), scale.dtype)


@rule("constexpr_affine_dequantize")
def affine_dequantize(quantized_data: Value, zero_point: Value, scale: Value, axis: int) -> Value:
    zero_point, scale = (ops.per_channel(x, quantized_data.rank, axis) for x in (zero_point, scale))
    return _dequantised(quantized_data, zero_point, scale)


@rule("constexpr_blockwise_shift_scale")
def blockwise_shift_scale(data: Value, scale: Value, offset: Value | None = None) -> Value:
    blocks = [size for extent, count in zip(data.shape, scale.shape, strict=True) for size in (count, extent // count)]
    inner = range(1, 2 * data.rank, 2)
    result = _dequantised(
        ops.reshape(data, blocks), offset and ops.unsqueeze(offset, inner), ops.unsqueeze(scale, inner)
    )
    return ops.reshape(result, data.shape)


@rule("read_state")
def read_state(input: Value, states: dict[Value, Value]) -> Value:
    if input not in states:
        raise GraphError("the operand is not a state")
    return states[input]


@rule("write_state")
def write_state(input: Value, data: Value, states: dict[Value, Value]) -> tuple[()]:
    if read_state(input, states).type != data.type:
        raise GraphError(f"cannot write {data.type} to a state of {input.type}")
    states[input] = data
    return ()
