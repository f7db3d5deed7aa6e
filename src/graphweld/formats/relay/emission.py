"""Our operations as Relay's operators. Reading a row's text gives nodes that are written as the same text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.formats.common import fixed
from graphweld.formats.relay.builder import RELAY, TermBuilder, is_number, literal
from graphweld.formats.relay.elementwise import BINARY, UNARY
from graphweld.formats.relay.terms import Term
from graphweld.formats.writing import unbroadcast
from graphweld.formats.writing.dialect import crops
from graphweld.formats.writing.quantization import divides_and_saturates, is_per_axis, types_of
from graphweld.ir import Node, Op, TensorType, dims
from graphweld.ir.types import BOOL, F32, FLOATS, I8, I16, I32, I64, U8
from graphweld.ops.operands import axes_of, axis_of

row = RELAY.row

_ELEMENTWISE: dict[Op, str] = {op: name for name, op in (UNARY | BINARY | {"where": ops.select}).items()}
_SCATTERS = {"set": "update", "sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _is_fixed(sizes: Any) -> bool:
    return all(map(_is_fixed, sizes)) if isinstance(sizes, tuple) else isinstance(sizes, int)


@row(ops.constant, ops.missing)
def constant(out: TermBuilder, node: Node) -> Term:
    return literal(node.attrs["value"]) if node.attrs["name"] is None else out.weights[node.attrs["name"]]


@row(*_ELEMENTWISE, operands=unbroadcast)
def elementwise(out: TermBuilder, node: Node, *operands: Term) -> Term:
    return out.call(_ELEMENTWISE[node.op], node.output.type, *operands)


@row(ops.bit_and, ops.bit_or, ops.bit_xor, ops.bit_not, operands=unbroadcast)
def bits(out: TermBuilder, node: Node, *operands: Term) -> Term:
    family = "logical" if node.output.dtype == BOOL else "bitwise"
    return out.call(node.op.name.replace("bit", family), node.output.type, *operands)


@row(ops.div, operands=unbroadcast)
def divide(out: TermBuilder, node: Node, a: Term, b: Term) -> Term:
    if a.operator == "multiply" and "avg_pool" in (a.operands[0].operator or "") and a.type == node.output.type:
        mean, count = a.operands
        if isinstance(b.parts[0], str) and count.parts[:1] == b.parts[:1] and not b.operator:
            return mean  # which `pool` made into a sum
    return out.call("divide", node.output.type, a, b)


@row(ops.atan2, operands=unbroadcast)
def atan2(out: TermBuilder, node: Node, y: Term, x: Term) -> Term:
    type = node.output.type
    if is_number(x, 1):
        return out.call("atan", type, y)
    zero = literal(0, type.dtype)

    def test(operator: str, a: Term) -> Term:
        return out.call(operator, TensorType(a.type.shape, BOOL), a, zero)

    def is_negative(a: Term) -> Term:
        """Minus zero too."""
        return test("less", out.call("add", a.type, a, out.call("divide", a.type, literal(1, type.dtype), a)))

    slope = out.call("where", type, test("equal", y), zero, out.call("divide", type, y, x))
    angle = out.call("atan", type, slope)
    turn = out.call("where", y.type, is_negative(y), literal(-math.pi, type.dtype), literal(math.pi, type.dtype))
    return out.call("where", type, is_negative(x), out.call("add", type, angle, turn), angle)


@row(ops.cast)
def cast(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.cast(x, node.output.dtype)


@row(ops.bitcast)
def bitcast(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.call("reinterpret", node.output.type, x, dtype=node.output.dtype.name)


@row(ops.size_value)
def size_value(out: TermBuilder, node: Node) -> Term:
    size = out.size(node.attrs["size"])
    return size if node.output.dtype == I64 else out.cast(size, node.output.dtype)


@row(ops.define_size)
def define_size(out: TermBuilder, node: Node, count: Term) -> Sequence[Term]:
    out.counts[node.attrs["symbol"]] = count
    return ()


@row(ops.iota, when=lambda node: not node.output.type.is_static)
def iota(out: TermBuilder, node: Node) -> Term:
    bounds = map(out.size, (0, node.attrs["size"], 1))
    return out.call("arange", node.output.type, *bounds, start=None, stop=None, step=None, dtype="int64")


@row(ops.reshape)
def reshape(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.reshape(x, node.output.shape)


@row(ops.broadcast)
def broadcast(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.broadcast(x, node.output.shape)


def _transposed(out: TermBuilder, x: Term, axes: Sequence[int]) -> Term:
    type = TensorType([x.type.shape[axis] for axis in axes], x.type.dtype)
    return x if list(axes) == sorted(axes) else out.call("transpose", type, x, axes=axes)


@row(ops.transpose)
def transpose(out: TermBuilder, node: Node, x: Term) -> Term:
    return _transposed(out, x, node.attrs["axes"])


@row(ops.slice)
def slice_(out: TermBuilder, node: Node, x: Term) -> Term:
    for axis, (start, size, step) in enumerate(zip(*(node.attrs[key] for key in ("starts", "sizes", "steps")))):
        shape = list(x.type.shape)
        extent, shape[axis] = shape[axis], size
        if (start, size, step) == (0, extent, 1):
            continue
        if _is_fixed((start, size)):
            end = start + (size - 1) * step + (1 if step > 0 else -1)
            begin, end = (0, 0) if not size else (start, end if end >= 0 else -(2**31 - 1))
            type = TensorType(shape, x.type.dtype)
            x = out.call("strided_slice", type, x, begin=[begin], end=[end], strides=[step if size else 1], axes=[axis])
        else:
            swap = [axis if at == 0 else 0 if at == axis else at for at in range(len(shape))]
            x = _transposed(out, out.head(_transposed(out, x, swap), start, size, step), swap)
    return x


@row(ops.concat)
def concat(out: TermBuilder, node: Node, *parts: Term) -> Term:
    return out.call("concatenate", node.output.type, out.tuple(parts), axis=node.attrs["axis"])


@row(ops.pad, when=lambda node: _is_fixed(node.attrs["pads"]))
def pad(out: TermBuilder, node: Node, x: Term, fill: Term) -> Term:
    return out.call("nn.pad", node.output.type, x, fill, pad_width=node.attrs["pads"])


@row(ops.gather)
def gather(out: TermBuilder, node: Node, x: Term, *indices: Term) -> Term:
    if len(indices) == 1:
        return out.call("take", node.output.type, x, *indices, axis=0, mode="fast")
    return out.call("gather_nd", node.output.type, x, out.stack(indices))


@row(ops.scatter)
def scatter(out: TermBuilder, node: Node, x: Term, updates: Term, *indices: Term) -> Term:
    return out.call("scatter_nd", x.type, x, out.stack(indices), updates, mode=_SCATTERS[node.attrs["kind"]])


@row(ops.reduce)
def reduce(out: TermBuilder, node: Node, x: Term) -> Term:
    kind = node.attrs["kind"]
    operator = {"max": "any", "min": "all"}[kind] if x.type.dtype == BOOL else kind
    return out.call(operator, node.output.type, x, axis=node.attrs["axes"], keepdims=True)


@row(ops.mean, when=lambda node: bool(axes_of(node.attrs["axes"], node.inputs[0].rank)))
def mean(out: TermBuilder, node: Node, x: Term) -> Term:
    axes = axes_of(node.attrs["axes"], x.type.rank)
    return out.call("mean", node.output.type, x, axis=axes, keepdims=bool(node.attrs["keepdims"]))


@row(ops.arg_reduce)
def arg_reduce(out: TermBuilder, node: Node, x: Term) -> Term:
    type = TensorType(node.output.shape, I32)
    return out.cast(out.call(f"arg{node.attrs['kind']}", type, x, axis=[node.attrs["axis"]], keepdims=True), I64)


@row(ops.cumulate, when=lambda node: node.attrs["kind"] in ("sum", "prod"))
def cumulate(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.call(f"cum{node.attrs['kind']}", x.type, x, axis=node.attrs["axis"])


@row(ops.top_k)
def top_k(out: TermBuilder, node: Node, x: Term) -> list[Term]:
    """In Relay, a `k` of 0 sorts the whole axis."""
    k = node.attrs["k"]
    if k == 0:
        return [out.broadcast(literal(0, y.dtype), y.shape) for y in node.outputs]
    is_direct = isinstance(k, int)
    types = tuple(TensorType(y.shape if is_direct else x.type.shape, y.dtype) for y in node.outputs)
    ranked = out.call("topk", types, x, k=k if is_direct else 0, is_ascend=not node.attrs["largest"], dtype="int64")
    if is_direct or k == x.type.shape[-1]:
        return out.fields(ranked)
    mirror = list(reversed(range(x.type.rank)))
    return [_transposed(out, out.head(_transposed(out, y, mirror), 0, k), mirror) for y in out.fields(ranked)]


@row(ops.matmul)
def matmul(out: TermBuilder, node: Node, a: Term, b: Term) -> Term:
    *batch, rows, depth = a.type.shape
    columns, count = b.type.shape[-1], dims.product(batch)
    if b.type.rank == 2:
        type = TensorType((count * rows, columns), a.type.dtype)
        product = out.call("nn.matmul", type, out.reshape(a, (count * rows, depth)), b, units=None)
    else:
        operands = out.reshape(a, (count, rows, depth)), out.reshape(b, (count, depth, columns))
        type = TensorType((count, rows, columns), a.type.dtype)
        product = out.call("nn.batch_matmul", type, *operands, transpose_b=False)
    return out.reshape(product, node.output.shape)


@row(ops.linear, when=lambda node: node.inputs[1].rank == 2 <= node.inputs[0].rank)
def linear(out: TermBuilder, node: Node, x: Term, weight: Term, bias: Term | None = None) -> Term:
    type = TensorType((*x.type.shape[:-1], weight.type.shape[0]), x.type.dtype)
    product = out.call("nn.dense", type, x, weight, units=None)
    return out.call("add", node.output.type, product, bias) if bias else product


def _is_qnn(node: Node) -> bool:
    (real, integer), (_, scale, *zero_points) = types_of(node), node.inputs
    fits = (
        real == scale.dtype == F32 and integer in (I8, U8, I16, I32) and all(z.dtype not in FLOATS for z in zero_points)
    )
    return fits and is_per_axis(node) and (node.op is ops.dequantize or divides_and_saturates(node, ties_away=True))


@row(ops.quantize, ops.dequantize, when=_is_qnn)
def qnn(out: TermBuilder, node: Node, x: Term, scale: Term, zero: Term | None = None) -> Term:
    zero = literal(0, I32) if zero is None else zero if zero.type.dtype == I32 else out.cast(zero, I32)
    axis = -1 if node.attrs["axis"] is None else node.attrs["axis"]
    dtype = {"out_dtype": node.output.dtype.name} if node.op is ops.quantize else {}
    return out.call(f"qnn.{node.op}", node.output.type, x, scale, zero, **dtype, axis=axis)


def _window(node: Node) -> dict[str, Any]:
    near, far = zip(*node.attrs["pads"])
    return {"strides": node.attrs["strides"], "padding": near + far, "dilation": node.attrs["dilations"]}


def _is_image_window(node: Node) -> bool:
    return 1 <= len(node.attrs["pads"]) == node.inputs[0].rank - 2 <= 3 and _is_fixed(node.attrs["pads"])


@row(ops.conv, when=lambda node: _is_image_window(node) and node.inputs[1].type.is_static)
def conv(out: TermBuilder, node: Node, x: Term, weight: Term) -> Term:
    channels, _, *taps = weight.type.shape
    sizes = {"groups": node.attrs["groups"], "channels": channels, "kernel_size": taps}
    return out.call(f"nn.conv{len(taps)}d", node.output.type, x, weight, **_window(node), **sizes)


def _is_plain_transpose(node: Node) -> bool:
    """TVM computes no dilated one, has groups for images only, and lengthens by less than a stride."""
    weight, (near, far) = node.inputs[1], zip(*crops(node))
    if not (weight.type.is_static and len(near) <= 3 and _is_fixed((near, far))):
        return False
    fits = all(a >= 0 < b + stride for a, b, stride in zip(near, far, node.attrs["strides"]))
    return fits and set(node.attrs["dilations"]) == {1} and (node.attrs["groups"] == 1 or len(near) == 2)


@row(ops.conv_transpose, when=_is_plain_transpose)
def conv_transpose(out: TermBuilder, node: Node, x: Term, weight: Term) -> Term:
    (near, far), taps = zip(*crops(node)), weight.type.shape[2:]
    sides = {"padding": [*near, *(max(crop, 0) for crop in far)], "output_padding": [max(-crop, 0) for crop in far]}
    sizes = {"groups": node.attrs["groups"], "channels": node.output.shape[1], "kernel_size": taps}
    operator = f"nn.conv{len(taps)}d_transpose"
    return out.call(operator, node.output.type, x, weight, strides=node.attrs["strides"], **sides, **sizes)


def _is_pool(node: Node) -> bool:
    is_exact = node.attrs["kind"] == "max" or (node.attrs["kind"] == "sum" and node.output.dtype in FLOATS)
    return is_exact and _is_image_window(node) and _is_fixed(node.attrs["sizes"])


@row(ops.pool, when=_is_pool)
def pool(out: TermBuilder, node: Node, x: Term) -> Term:
    sizes, type = node.attrs["sizes"], node.output.type
    if node.attrs["kind"] == "max":
        return out.call(f"nn.max_pool{len(sizes)}d", type, x, pool_size=sizes, **_window(node))
    mean = out.call(f"nn.avg_pool{len(sizes)}d", type, x, pool_size=sizes, **_window(node), count_include_pad=True)
    return out.call("multiply", type, mean, literal(math.prod(sizes), type.dtype))


@row(ops.relu)
def relu(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.call("nn.relu", x.type, x)


@row(ops.softmax, ops.log_softmax)
def softmax(out: TermBuilder, node: Node, x: Term) -> Term:
    return out.call(f"nn.{node.op}", x.type, x, axis=node.attrs["axis"])


def _has_vectors(node: Node, count: int, axis: int) -> bool:
    x, *vectors = node.inputs
    return len(vectors) == count and all(vector.shape == (x.shape[axis],) for vector in vectors)


@row(ops.batch_norm, when=lambda node: _has_vectors(node, 4, node.attrs["axis"]))
def batch_norm(out: TermBuilder, node: Node, x: Term, *vectors: Term) -> Term:
    types = x.type, *(vector.type for vector in vectors[2:])
    axis, epsilon = axis_of(node.attrs["axis"], x.type.rank), float(node.attrs["epsilon"])
    return out.fields(out.call("nn.batch_norm", types, x, *vectors, axis=axis, epsilon=epsilon))[0]


def _normalizes_rows(node: Node) -> bool:
    rank = node.inputs[0].rank
    return axes_of(node.attrs["axes"], rank) == (rank - 1,) and _has_vectors(node, 2, -1)


@row(ops.layer_norm, when=_normalizes_rows)
def layer_norm(out: TermBuilder, node: Node, x: Term, *vectors: Term) -> Term:
    return out.call("nn.layer_norm", x.type, x, *vectors, epsilon=float(node.attrs["epsilon"]))


@row(ops.group_norm, when=lambda node: node.inputs[0].rank > 2 and node.inputs[0].type.is_static)
def group_norm(out: TermBuilder, node: Node, x: Term) -> Term:
    unused = [literal([fill] * fixed(node.output.shape[1]), x.type.dtype) for fill in (1, 0)]
    sizes = {"num_groups": node.attrs["groups"], "epsilon": float(node.attrs["epsilon"])}
    return out.call("nn.group_norm", x.type, x, *unused, **sizes, center=False, scale=False)
