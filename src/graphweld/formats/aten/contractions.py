"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.aten.elementwise import scaled
from graphweld.formats.aten.scalars import Ints, Operand, Values, known, promote
from graphweld.formats.aten.table import row
from graphweld.formats.einsum import einsum as contract
from graphweld.ir import Dim, Value
from graphweld.ops.windows import Window, same_pads


@row()
def matmul(self: Value, other: Value) -> Value:
    return self @ other


def _product(name: str, a: Value, b: Value, ranks: tuple[int, int]) -> Value:
    if (a.rank, b.rank) != ranks:
        raise GraphError(f"{name} needs operands of ranks {ranks[0]} and {ranks[1]}, not {a.type} and {b.type}")
    return a @ b


def _accumulate(x: Value, product: Value, beta: Operand, alpha: Operand) -> Value:
    """With beta at 0, `x` is ignored even where it is NaN."""
    result = scaled(product, alpha)
    return result if known(beta) == 0 else result + ops.broadcast(scaled(x, beta), product.shape)


@row()
def mm(self: Value, mat2: Value) -> Value:
    return _product("mm", self, mat2, (2, 2))


@row()
def bmm(self: Value, mat2: Value) -> Value:
    return _product("bmm", self, mat2, (3, 3))


@row()
def mv(self: Value, vec: Value) -> Value:
    return _product("mv", self, vec, (2, 1))


@row()
def dot(self: Value, tensor: Value) -> Value:
    return _product("dot", self, tensor, (1, 1))


@row("outer", "ger")
def outer(self: Value, vec2: Value) -> Value:
    return ops.mul(*promote(ops.unsqueeze(self, 1), vec2))


@row()
def addmm(self: Value, mat1: Value, mat2: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _accumulate(self, mm(mat1, mat2), beta, alpha)


@row()
def addmv(self: Value, mat: Value, vec: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _accumulate(self, mv(mat, vec), beta, alpha)


@row()
def baddbmm(self: Value, batch1: Value, batch2: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _accumulate(self, bmm(batch1, batch2), beta, alpha)


@row()
def addbmm(self: Value, batch1: Value, batch2: Value, beta: Operand = 1, alpha: Operand = 1) -> Value:
    return _accumulate(self, ops.reduce(bmm(batch1, batch2), "sum", 0), beta, alpha)


@row()
def einsum(equation: str, tensors: Values, path: Any = None) -> Value:
    return contract(equation, promote(*tensors))


@row("_trilinear")
def trilinear(
    i1: Value, i2: Value, i3: Value, expand1: Ints, expand2: Ints, expand3: Ints, sumdim: Ints, unroll_dim: int = 1
) -> Value:
    product = ops.unsqueeze(i1, expand1) * ops.unsqueeze(i2, expand2) * ops.unsqueeze(i3, expand3)
    return ops.reduce(product, "sum", sumdim)


@row()
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    return ops.linear(input, weight, bias)


def per_axis(values: Sequence[Any] | None, count: int, default: Any = None) -> list[Any]:
    """One value stands for every axis."""
    listed = list(values or [default])
    if len(listed) not in (1, count):
        raise GraphError(f"{listed} should have one value, or one for each of {count} axes")
    return listed * count if len(listed) == 1 else listed


@row("convolution", "_convolution")
def convolution(
    input: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints | None,
    padding: Ints | str | None,
    dilation: Ints | None,
    transposed: bool,
    output_padding: Ints | None,
    groups: int,
    *cudnn_options: Any,
) -> Value:
    count = weight.rank - 2
    if count < 1 or input.rank not in (count + 1, count + 2):
        raise GraphError(f"cannot convolve {input.type} with weights {weight.type}")
    x = input if input.rank == weight.rank else ops.unsqueeze(input, 0)
    strides, dilations = per_axis(stride, count, 1), per_axis(dilation, count, 1)
    pads: list[tuple[Dim, Dim]]
    if padding == "same":
        pads = same_pads(x.shape[2:], weight.shape[2:], strides, dilations)
    elif isinstance(padding, str) and padding != "valid":
        raise UnsupportedError(f"padding={padding!r} is not supported", remedy="Use numbers, 'same' or 'valid'.")
    else:
        pads = [(pad, pad) for pad in per_axis(None if padding == "valid" else padding, count, 0)]
    if transposed:
        window = Window.of(weight.shape[2:], strides, pads, dilations)
        y = common.conv_transpose(x, weight, window, groups, per_axis(output_padding, count, 0))
    else:
        y = ops.conv(x, weight, strides, pads, dilations, groups)
    y = y if bias is None else y + ops.per_channel(bias, y.rank)
    return y if input.rank == weight.rank else ops.squeeze(y, 0)


@row("conv1d", "conv2d", "conv3d", "_convolution_mode")
def conv(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints | None = None,
    padding: Ints | str | None = None,
    dilation: Ints | None = None,
    groups: int = 1,
) -> Value:
    return convolution(input, weight, bias, stride, padding, dilation, False, None, groups)


@row("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Ints | None = None,
    padding: Ints | None = None,
    output_padding: Ints | None = None,
    groups: int = 1,
    dilation: Ints | None = None,
) -> Value:
    return convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)
