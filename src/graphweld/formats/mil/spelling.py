"""Our operations in MIL, as of iOS 18."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.mil.composing import SIZE, Composer, Operand, held_as
from graphweld.formats.mil.dtypes import element_named
from graphweld.formats.mil.syntax import Variable
from graphweld.formats.writing import Spelling, of_dtypes, unbroadcast, unwrapped
from graphweld.ir import Dim, Node, Op, TensorType, Value
from graphweld.ir.types import BOOL, F16, F32, I8, I16, I32, I64, U8, U16
from graphweld.ops.operands import axes_of

REALS = frozenset((F16, F32))
NUMBERS = REALS | {I32, I64}
_SMALL = frozenset((I8, I16, U8, U16))  # these can only be moved and cast

SPELLING = Spelling("MIL", NUMBERS | _SMALL | {BOOL})
row = SPELLING.row

_is_real, _is_number = of_dtypes(REALS), of_dtypes(NUMBERS)


def are_fixed(*sizes: Dim) -> bool:
    return all(isinstance(size, int) for size in sizes)


def are_weights(values: Sequence[Value]) -> bool:
    return all(value.made_by(ops.constant, ops.missing) for value in values)


def filling(x: Value) -> Any:
    """The number that `x` is made of, if it is a scalar constant or a broadcast of one."""
    source = x.made_by(ops.broadcast)
    node = (source.inputs[0] if source else x).made_by(ops.constant)
    return node.attrs["value"] if node and not node.output.rank and node.attrs["name"] is None else None


def before_free_casts(x: Value) -> Value:
    """`x`, without the casts between types that MIL holds alike."""
    while (cast := x.made_by(ops.cast)) and held_as(cast.inputs[0].dtype) == held_as(x.dtype):
        x = cast.inputs[0]
    return x


@row(ops.constant, ops.missing)
def _constant(out: Composer, node: Node) -> Operand:
    return out.store(node)


@row(ops.require)
def _unchecked(out: Composer, node: Node) -> list[Operand]:
    return []


@row(ops.cast)
def _cast(out: Composer, node: Node, x: Operand) -> Operand:
    dtype = held_as(node.output.dtype)
    return x if held_as(node.inputs[0].dtype) == dtype else out.define(node, "cast", x=x, dtype=element_named(dtype))


@row(ops.floor, ops.ceil, ops.round, ops.sqrt, ops.exp, ops.tanh, ops.sigmoid, ops.erf, ops.sin, ops.cos, when=_is_real)
@row(ops.relu, when=_is_real)
@row(ops.abs, when=_is_number)
def _unary(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, node.op.name, x=x)


@row(ops.log)
def _log(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, "log", x=x, epsilon=np.zeros((), node.output.dtype))


@row(ops.bit_not, when=of_dtypes({BOOL}))
def _not(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, "logical_not", x=x)


_RENAMED = {ops.div: "real_div", ops.bit_and: "logical_and", ops.bit_or: "logical_or", ops.bit_xor: "logical_xor"}


@row(ops.add, ops.sub, ops.mul, ops.pow, ops.maximum, ops.minimum, when=_is_number, operands=unbroadcast)
@row(ops.equal, ops.not_equal, ops.less, ops.less_equal, when=_is_number, operands=unbroadcast)
@row(ops.div, when=_is_real, operands=unbroadcast)
@row(ops.bit_and, ops.bit_or, ops.bit_xor, when=of_dtypes({BOOL}), operands=unbroadcast)
def _binary(out: Composer, node: Node, x: Operand, y: Operand) -> Operand:
    return out.define(node, _RENAMED.get(node.op, node.op.name), x=x, y=y)


@row(ops.div, ops.rem, when=_is_number, operands=unbroadcast)
def _truncating(out: Composer, node: Node, x: Operand, y: Operand) -> Operand:
    """MIL rounds a quotient down, which is toward zero only for magnitudes."""
    operation, type = "floor_div" if node.op is ops.div else "mod", node.output.type
    if all(value.made_by(ops.abs) for value in node.inputs):
        return out.define(node, operation, x=x, y=y)
    zero, minus_one = np.zeros((), type.dtype), np.array(-1, type.dtype)
    a, b = (out.step("abs", value.type, x=operand) for value, operand in zip(node.inputs, (x, y)))
    size = out.step(operation, type, x=a, y=b)
    is_negative = out.step("less", TensorType(node.inputs[0].shape, BOOL), x=x, y=zero)
    if node.op is ops.div:
        flips = out.step("less", TensorType(node.inputs[1].shape, BOOL), x=y, y=zero)
        is_negative = out.step("logical_xor", TensorType(type.shape, BOOL), x=is_negative, y=flips)
    return out.define(node, "select", cond=is_negative, a=out.step("mul", type, x=size, y=minus_one), b=size)


@row(ops.atan2, when=lambda node: filling(node.inputs[1]) == 1, operands=unbroadcast)
def _atan(out: Composer, node: Node, x: Operand, one: Operand) -> Operand:
    return out.define(node, "atan", x=x)


@row(ops.select, when=of_dtypes(NUMBERS | {BOOL}, at=1), operands=unbroadcast)
def _select(out: Composer, node: Node, condition: Operand, a: Operand, b: Operand) -> Operand:
    return out.define(node, "select", cond=condition, a=a, b=b)


@row(ops.iota)
def _iota(out: Composer, node: Node) -> Operand:
    return out.define(node, "range_1d", start=0, end=out.scalar(node.attrs["size"]), step=1)


@row(ops.size_value)
def _size_value(out: Composer, node: Node) -> Operand:
    size, dtype = out.scalar(node.attrs["size"]), held_as(node.output.dtype)
    return size if dtype == I32 else out.define(node, "cast", x=size, dtype=element_named(dtype))


@row(ops.define_size)
def _define_size(out: Composer, node: Node, count: Operand) -> list[Operand]:
    out.sizes[node.attrs["symbol"]] = out.step("expand_dims", SIZE, x=count, axes=[0])
    return []


def _is_empty(node: Node) -> bool:
    return 0 in node.output.shape and node.output.dtype not in _SMALL


@row(ops.reshape, ops.slice, ops.broadcast, when=_is_empty, operands=lambda node: [])
def _empty(out: Composer, node: Node) -> Operand:
    """In MIL's own spelling of these, a size of 0 has another meaning or none."""
    return out.define(node, "fill", shape=out.vector(node.output.shape), value=np.zeros((), node.output.dtype))


@row(ops.reshape, when=lambda node: 0 not in node.output.shape)
def _reshape(out: Composer, node: Node, x: Operand) -> Operand:
    if not node.output.rank:
        return out.define(node, "squeeze", x=x, axes=list(range(node.inputs[0].rank)))
    if not node.inputs[0].rank:
        return out.define(node, "expand_dims", x=x, axes=list(range(node.output.rank)))
    return out.define(node, "reshape", x=x, shape=out.vector(node.output.shape))


@row(ops.transpose)
def _transpose(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, "transpose", x=x, perm=list(node.attrs["axes"]))


@row(ops.broadcast, when=of_dtypes(NUMBERS | {BOOL}))
def _broadcast(out: Composer, node: Node, x: Operand) -> Operand:
    (source,), shape = node.inputs, node.output.shape
    if filling(node.output) is not None:
        return out.define(node, "fill", shape=out.vector(shape), value=x)
    aligned = TensorType((1,) * (len(shape) - source.rank) + source.shape, source.dtype)
    if source.rank < len(shape):
        axes = list(range(len(shape) - source.rank))
        write = {"shape": out.vector(aligned.shape)} if source.rank else {"axes": axes}
        operation = "reshape" if source.rank else "expand_dims"
        if aligned.shape == shape:
            return out.define(node, operation, x=x, **write)
        x = out.step(operation, aligned, x=x, **write)
    repeats = [1 if have == want else want for have, want in zip(aligned.shape, shape)]
    return out.define(node, "tile", x=x, reps=out.vector(repeats))


@row(ops.slice, when=lambda node: set(node.attrs["steps"]) == {1})
def _slice(out: Composer, node: Node, x: Operand) -> Operand:
    sizes = [-1 if not are_fixed(n) and n == whole else n for n, whole in zip(node.output.shape, node.inputs[0].shape)]
    return out.define(node, "slice_by_size", x=x, begin=out.vector(node.attrs["starts"]), size=out.vector(sizes))


@row(ops.slice, when=lambda node: len(_cut_axes(node)) == 1)
def _strided_slice(out: Composer, node: Node, x: Operand) -> Operand:
    (axis,), axes = _cut_axes(node), range(node.output.rank)
    start, size, step = (node.attrs[key][axis] for key in ("starts", "sizes", "steps"))
    end = start + (size - 1) * step + (1 if step > 0 else -1)
    if step < 0 and end != -1 and not are_fixed(end):  # it may be -1, so count from the other end
        end -= node.inputs[0].shape[axis]
    return out.define(
        node,
        "slice_by_index",
        x=x,
        begin=out.vector(node.attrs["starts"]),
        end=out.vector([end if at == axis else 0 for at in axes]),
        stride=list(node.attrs["steps"]),
        begin_mask=[at != axis for at in axes],
        end_mask=[at != axis or end == -1 for at in axes],
        squeeze_mask=[False for _ in axes],
    )


def _cut_axes(node: Node) -> list[int]:
    cuts = zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"], node.inputs[0].shape)
    return [axis for axis, (*cut, extent) in enumerate(cuts) if cut != [0, extent, 1]]


@row(ops.concat, when=of_dtypes(NUMBERS | {BOOL}))
def _concat(out: Composer, node: Node, *parts: Operand) -> Operand:
    return out.define(node, "concat", values=parts, axis=node.attrs["axis"], interleave=False)


def _pads(node: Node) -> list[Dim]:
    return [amount for pair in node.attrs["pads"] for amount in pair]


@row(ops.pad, when=lambda node: _is_real(node) and are_fixed(*_pads(node)) and filling(node.inputs[1]) is not None)
def _pad(out: Composer, node: Node, x: Operand, fill: Operand) -> Operand:
    return out.define(node, "pad", x=x, pad=_pads(node), mode="constant", constant_val=fill)


def _with_plain_index(node: Node) -> list[Value]:
    return [*node.inputs[:-1], unwrapped(node.inputs[-1], node.inputs[0].shape[0])]


@row(ops.gather, when=lambda node: len(node.inputs) == 2 and node.output.dtype != BOOL, operands=_with_plain_index)
def _gather(out: Composer, node: Node, x: Operand, index: Operand) -> Operand:
    return out.define(node, "gather", x=x, indices=index, axis=0, batch_dims=0, validate_indices=False)


_SCATTER_MODES = {"set": "update", "sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _scatters_rows(node: Node) -> bool:
    return _is_number(node) and [index.rank for index in node.inputs[2:]] == [1]


@row(ops.scatter, when=_scatters_rows, operands=_with_plain_index)
def _scatter(out: Composer, node: Node, x: Operand, updates: Operand, index: Operand) -> Operand:
    mode = _SCATTER_MODES[node.attrs["kind"]]
    return out.define(
        node, "scatter", data=x, indices=index, updates=updates, axis=0, mode=mode, validate_indices=False
    )


@row(ops.reduce, when=_is_number)
def _reduce(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, f"reduce_{node.attrs['kind']}", x=x, axes=list(node.attrs["axes"]), keep_dims=True)


@row(ops.mean, when=lambda node: _is_real(node) and bool(axes_of(node.attrs["axes"], node.inputs[0].rank)))
def _mean(out: Composer, node: Node, x: Operand) -> Operand:
    axes = list(axes_of(node.attrs["axes"], node.inputs[0].rank))
    return out.define(node, "reduce_mean", x=x, axes=axes, keep_dims=bool(node.attrs["keepdims"]))


@row(ops.arg_reduce, when=_is_number)
def _arg_reduce(out: Composer, node: Node, x: Operand) -> Operand:
    operation = f"reduce_arg{node.attrs['kind']}"
    return out.define(node, operation, x=x, axis=node.attrs["axis"], keep_dims=True, output_dtype="int32")


@row(ops.cumulate, when=lambda node: _is_number(node) and node.attrs["kind"] == "sum")
def _cumsum(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, "cumsum", x=x, axis=node.attrs["axis"], exclusive=False, reverse=False)


@row(ops.top_k, when=lambda node: _is_number(node) and are_fixed(node.attrs["k"]))
def _top_k(out: Composer, node: Node, x: Operand) -> list[Operand]:
    results = out.declare(node, node.outputs)
    options = {"sort": True, "return_indices": True, "output_indices_dtype": "int32"}
    out.emit("topk", results, x=x, k=node.attrs["k"], axis=-1, ascending=not node.attrs["largest"], **options)
    return [Variable(name) for _, name in results]


@row(ops.matmul, when=_is_number)
def _matmul(out: Composer, node: Node, x: Operand, y: Operand) -> Operand:
    return out.define(node, "matmul", x=x, y=y, transpose_x=False, transpose_y=False)


def _is_linear(node: Node) -> bool:
    x, weight, *bias = node.inputs
    fits = x.rank <= 3 and weight.rank == 2 and all(b.shape == weight.shape[:1] for b in bias)
    return _is_real(node) and fits and are_weights(node.inputs[1:])


@row(ops.linear, when=_is_linear)
def _linear(out: Composer, node: Node, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    return out.define(node, "linear", x=x, weight=weight, bias=bias)


def _window(node: Node) -> dict[str, Any]:
    return {"strides": list(node.attrs["strides"]), "pad_type": "custom", "pad": _pads(node)}


def _is_conv(node: Node) -> bool:
    """Weights that are computed work only without dilation, and not in three dimensions."""
    is_plain = node.output.rank <= 4 and set(node.attrs["dilations"]) == {1}
    fits = node.output.rank <= 5 and are_fixed(*_pads(node), *node.inputs[1].shape)
    return _is_real(node) and fits and (is_plain or are_weights(node.inputs[1:]))


@row(ops.conv, when=_is_conv)
def _conv(out: Composer, node: Node, x: Operand, weight: Operand) -> Operand:
    dilations, groups = list(node.attrs["dilations"]), node.attrs["groups"]
    return out.define(node, "conv", x=x, weight=weight, dilations=dilations, groups=groups, **_window(node))


class AveragePool(Op):
    """A sum over a window, divided by the window's size. It exists only while a graph is being written."""

    def infer(self, x: TensorType, **attrs: Any) -> TensorType:
        return ops.pool.infer(x, **attrs)


average_pool = AveragePool("average_pool")


def is_pool(node: Node) -> bool:
    sizes = node.attrs["sizes"]
    fits = len(sizes) + 2 == node.output.rank <= 5 and set(node.attrs["dilations"]) == {1}
    return _is_real(node) and fits and are_fixed(*sizes, *_pads(node))


@row(ops.pool, average_pool, when=is_pool)
def _pool(out: Composer, node: Node, x: Operand) -> Operand:
    window = {"x": x, "kernel_sizes": list(node.attrs["sizes"]), "ceil_mode": False, **_window(node)}
    if node.attrs["kind"] == "max":
        return out.define(node, "max_pool", **window)
    if node.op is average_pool:
        return out.define(node, "avg_pool", exclude_padding_from_average=False, **window)
    mean = out.step("avg_pool", node.output.type, exclude_padding_from_average=False, **window)
    return out.define(node, "mul", x=mean, y=np.array(math.prod(node.attrs["sizes"]), node.output.dtype))


@row(ops.softmax, when=lambda node: _is_real(node) and node.output.rank > 0)
def _softmax(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, "softmax", x=x, axis=node.attrs["axis"])


@row(ops.gelu)
def _gelu(out: Composer, node: Node, x: Operand) -> Operand:
    return out.define(node, "gelu", x=x, mode="TANH_APPROXIMATION" if node.attrs["approximate"] else "EXACT")


def _norm(node: Node, keys: Sequence[str], operands: Sequence[Operand]) -> dict[str, Any]:
    present = [key for at, key in enumerate(keys) if at not in (node.attrs["absent"] or ())]
    return dict(zip(present, operands), epsilon=np.array(node.attrs["epsilon"], node.output.dtype))


def _is_layer_norm(node: Node) -> bool:
    x, *weights = node.inputs
    axes = axes_of(node.attrs["axes"], x.rank)
    fits = all(axes == tuple(range(x.rank - w.rank, x.rank)) and w.shape == x.shape[axes[0] :] for w in weights)
    return bool(axes) and fits and are_weights(weights)


@row(ops.layer_norm, when=_is_layer_norm)
def _layer_norm(out: Composer, node: Node, *operands: Operand) -> Operand:
    axes = list(axes_of(node.attrs["axes"], node.output.rank))
    return out.define(node, "layer_norm", axes=axes, **_norm(node, ("x", "gamma", "beta"), operands))


def _is_batch_norm(node: Node) -> bool:
    x, *weights = node.inputs
    fits = 3 <= x.rank <= 5 and node.attrs["axis"] == 1 and all(w.shape == x.shape[1:2] for w in weights)
    return fits and are_weights(weights)


@row(ops.batch_norm, when=_is_batch_norm)
def _batch_norm(out: Composer, node: Node, *operands: Operand) -> Operand:
    return out.define(node, "batch_norm", **_norm(node, ("x", "gamma", "beta", "mean", "variance"), operands))
