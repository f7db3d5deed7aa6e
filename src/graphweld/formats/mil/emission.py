"""Our operations in MIL, as of iOS 18."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.mil.builder import MOST_AXES, FunctionBuilder, Operand, held_as
from graphweld.formats.mil.dtypes import element_named
from graphweld.formats.mil.elementwise import BINARY, NUMBERS, REALS, UNARY
from graphweld.formats.mil.syntax import Variable
from graphweld.formats.writing import Dialect, of_dtypes, unbroadcast, unwrapped
from graphweld.formats.writing.checks import is_check
from graphweld.formats.writing.dialect import Row
from graphweld.formats.writing.substitutes.tensors import gather_rows, scatter_rows
from graphweld.ir import Dim, Node, TensorType, Value, dims
from graphweld.ir.types import BOOL, I8, I16, I32, U8, U16
from graphweld.ops.operands import axes_of

_SMALL = frozenset((I8, I16, U8, U16))  # these can only be moved and cast


def has_too_many_axes(node: Node) -> bool:
    return any(value.rank > MOST_AXES for value in (*node.inputs, *node.outputs))


class _RankedDialect(Dialect):
    """Only a reshape may have too many axes, in the hope that it meets another. See `ranks.py`."""

    def find(self, node: Node) -> Row | None:
        return None if has_too_many_axes(node) and node.op is not ops.reshape else super().find(node)


MIL = _RankedDialect("MIL", NUMBERS | _SMALL | {BOOL})
row = MIL.row

is_real, is_number = of_dtypes(REALS), of_dtypes(NUMBERS)


def are_fixed(*sizes: Dim) -> bool:
    return all(isinstance(size, int) for size in sizes)


def are_weights(values: Sequence[Value]) -> bool:
    return all(value.made_by(ops.constant, ops.missing) for value in values)


def number_in(x: Value) -> Any:
    """The number that `x` is made of, if it is a scalar constant or a broadcast of one."""
    source = x.made_by(ops.broadcast)
    node = (source.inputs[0] if source else x).made_by(ops.constant)
    return node.attrs["value"] if node and not node.output.rank and node.attrs["name"] is None else None


def before_renamings(x: Value, *, any_shape: bool = False) -> Value:
    """`x`, without the casts and reshapes that change nothing in MIL, where two integer types are held alike."""
    while (node := x.made_by(ops.cast, ops.reshape)) and node.inputs:
        (source,) = node.inputs
        if held_as(source.dtype) != held_as(x.dtype) or not (any_shape or source.shape == x.shape):
            break
        x = source
    return x


def _unexpanded(node: Node) -> list[Value]:
    """The operands without their broadcasts, and without the leading axes that `_new_axes_first` gave them."""
    operands = unbroadcast(node)
    for at, x in enumerate(operands):
        source = x.made_by(ops.reshape)
        is_spanned = any(y.rank == node.output.rank for y in (*operands[:at], *operands[at + 1 :]))
        if source and is_spanned and (1,) * (x.rank - source.inputs[0].rank) + source.inputs[0].shape == x.shape:
            operands[at] = source.inputs[0]
    return operands


@row(ops.constant, ops.missing)
def _constant(out: FunctionBuilder, node: Node) -> Operand:
    return out.store(node)


@row(ops.cast)
def _cast(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    dtype = held_as(node.output.dtype)
    return x if held_as(node.inputs[0].dtype) == dtype else out.define(node, "cast", x=x, dtype=element_named(dtype))


def _plain(out: FunctionBuilder, node: Node, *operands: Operand, name: str) -> Operand:
    return out.define(node, name, **dict(zip("xy", operands)))


for _name, (_op, _dtypes) in (UNARY | BINARY).items():
    row(_op, when=of_dtypes(_dtypes), operands=_unexpanded if _name in BINARY else None)(partial(_plain, name=_name))


@row(ops.log)
def _log(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "log", x=x, epsilon=np.zeros((), node.output.dtype))


@row(ops.div, ops.rem, when=is_number, operands=_unexpanded)
def _truncating(out: FunctionBuilder, node: Node, x: Operand, y: Operand) -> Operand:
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


@row(ops.atan2, when=lambda node: number_in(node.inputs[1]) == 1, operands=_unexpanded)
def _atan(out: FunctionBuilder, node: Node, x: Operand, one: Operand) -> Operand:
    return out.define(node, "atan", x=x)


def _choices(node: Node) -> list[Value]:
    """coremltools takes the result's shape from the two choices alone."""
    condition, a, b = _unexpanded(node)
    return [condition, a if node.output.shape in (a.shape, b.shape) else node.inputs[1], b]


@row(ops.select, when=of_dtypes(NUMBERS | {BOOL}, at=1), operands=_choices)
def _select(out: FunctionBuilder, node: Node, condition: Operand, a: Operand, b: Operand) -> Operand:
    return out.define(node, "select", cond=condition, a=a, b=b)


@row(ops.iota)
def _iota(out: FunctionBuilder, node: Node) -> Operand:
    return out.define(node, "range_1d", start=0, end=out.scalar(node.attrs["size"]), step=1)


@row(ops.size_value)
def _size_value(out: FunctionBuilder, node: Node) -> Operand:
    size, dtype = out.scalar(node.attrs["size"]), held_as(node.output.dtype)
    return size if dtype == I32 else out.define(node, "cast", x=size, dtype=element_named(dtype))


@row(ops.define_size)
def _define_size(out: FunctionBuilder, node: Node, count: Operand) -> list[Operand]:
    out.counts[node.attrs["symbol"]] = count
    return []


def _is_empty(node: Node) -> bool:
    return 0 in node.output.shape and node.output.dtype not in _SMALL


@row(ops.reshape, ops.slice, ops.broadcast, when=_is_empty, operands=lambda node: [])
def _empty(out: FunctionBuilder, node: Node) -> Operand:
    """In MIL's own form of these, a size of 0 has another meaning or none."""
    return out.define(node, "fill", shape=out.vector(node.output.shape), value=np.zeros((), node.output.dtype))


def _unshaped(node: Node) -> list[Value]:
    return [before_renamings(node.inputs[0], any_shape=True)]


@row(ops.reshape, when=lambda node: 0 not in node.output.shape, operands=_unshaped)
def _reshape(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    if node.inputs[0].shape == node.output.shape:
        return x
    if not node.output.rank:
        return out.define(node, "squeeze", x=x, axes=list(range(node.inputs[0].rank)))
    if not node.inputs[0].rank:
        return out.define(node, "expand_dims", x=x, axes=list(range(node.output.rank)))
    return out.define(node, "reshape", x=x, shape=out.vector(node.output.shape))


@row(ops.transpose)
def _transpose(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "transpose", x=x, perm=list(node.attrs["axes"]))


@row(ops.broadcast, when=lambda node: number_in(node.output) is not None and node.output.dtype not in _SMALL)
def _fill(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "fill", shape=out.vector(node.output.shape), value=x)


@row(ops.broadcast, when=lambda node: node.inputs[0].rank == node.output.rank and node.output.dtype not in _SMALL)
def _tile(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    repeats = [1 if have == want else want for have, want in zip(node.inputs[0].shape, node.output.shape)]
    return out.define(node, "tile", x=x, reps=out.vector(repeats))


@row(ops.broadcast, when=lambda node: not node.inputs[0].rank and set(node.output.shape) == {1})
def _expand(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "expand_dims", x=x, axes=list(range(node.output.rank)))


@row(ops.broadcast, when=lambda node: not node.inputs[0].rank and node.output.dtype not in _SMALL)
def _repeat(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    axes = list(range(node.output.rank))
    one = out.step("expand_dims", TensorType([1 for _ in axes], node.output.dtype), x=x, axes=axes)
    return out.define(node, "tile", x=one, reps=out.vector(node.output.shape))


@MIL.substitute(ops.broadcast)
def _new_axes_first(node: Node, x: Value) -> Value | None:
    added = node.output.rank - x.rank
    return ops.broadcast(ops.unsqueeze(x, range(added)), node.output.shape) if added else None


@row(ops.slice, when=lambda node: set(node.attrs["steps"]) == {1})
def _slice(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    sizes = [-1 if not are_fixed(n) and n == whole else n for n, whole in zip(node.output.shape, node.inputs[0].shape)]
    return out.define(node, "slice_by_size", x=x, begin=out.vector(node.attrs["starts"]), size=out.vector(sizes))


def _needs_no_clamping(node: Node) -> bool:
    """`slice_by_index` clamps its bounds, which would hide a variable size from whoever reads it."""
    if len(axes := _cut_axes(node)) != 1:
        return False
    cut, extent = _cut(node, *axes), node.inputs[0].shape[axes[0]]
    return are_fixed(*cut, extent) or cut == _throughout(extent, cut[2])


@row(ops.slice, when=_needs_no_clamping)
def _strided_slice(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    (axis,), axes = _cut_axes(node), range(node.output.rank)
    start, size, step = _cut(node, axis)
    is_open = not are_fixed(node.inputs[0].shape[axis])
    start, end = (0, 0) if is_open else (start, start + (size - 1) * step + (1 if step > 0 else -1))
    return out.define(
        node,
        "slice_by_index",
        x=x,
        begin=[start if at == axis else 0 for at in axes],
        end=[end if at == axis else 0 for at in axes],
        stride=list(node.attrs["steps"]),
        begin_mask=[at != axis or is_open for at in axes],
        end_mask=[at != axis or is_open or end == -1 for at in axes],
        squeeze_mask=[False for _ in axes],
    )


@MIL.substitute(ops.slice)
def _cut_then_stride(node: Node, x: Value) -> Value | None:
    if node.output.type.is_static and x.type.is_static and are_fixed(*node.attrs["starts"]):
        return None
    for axis in _cut_axes(node):
        start, size, step = _cut(node, axis)
        span = dims.maximum((size - 1) * abs(step) + 1, 0)
        x = ops.narrow(x, axis, start if step > 0 else start - span + 1, span)
        x = ops.narrow(ops.narrow(x, axis, *_throughout(span, step)), axis, 0, size)
    return x


def _throughout(extent: Dim, step: int) -> tuple[Dim, Dim, int]:
    """The start, size and step of Python's `::step`."""
    return 0 if step > 0 else extent - 1, dims.maximum(dims.ceil_div(extent, abs(step)), 0), step


def _cut(node: Node, axis: int) -> tuple[Dim, Dim, int]:
    return node.attrs["starts"][axis], node.attrs["sizes"][axis], node.attrs["steps"][axis]


def _cut_axes(node: Node) -> list[int]:
    return [axis for axis, extent in enumerate(node.inputs[0].shape) if _cut(node, axis) != (0, extent, 1)]


@row(ops.concat, when=of_dtypes(NUMBERS | {BOOL}))
def _concat(out: FunctionBuilder, node: Node, *parts: Operand) -> Operand:
    return out.define(node, "concat", values=parts, axis=node.attrs["axis"], interleave=False)


def pads_of(node: Node) -> list[Dim]:
    return [amount for pair in node.attrs["pads"] for amount in pair]


@row(ops.pad, when=lambda node: is_real(node) and are_fixed(*pads_of(node)) and number_in(node.inputs[1]) is not None)
def _pad(out: FunctionBuilder, node: Node, x: Operand, fill: Operand) -> Operand:
    return out.define(node, "pad", x=x, pad=pads_of(node), mode="constant", constant_val=fill)


def _with_plain_index(node: Node) -> list[Value]:
    return [*node.inputs[:-1], unwrapped(node.inputs[-1], node.inputs[0].shape[0])]


@row(ops.gather, when=lambda node: len(node.inputs) == 2 and node.output.dtype != BOOL, operands=_with_plain_index)
def _gather(out: FunctionBuilder, node: Node, x: Operand, index: Operand) -> Operand:
    return out.define(node, "gather", x=x, indices=index, axis=0, batch_dims=0, validate_indices=is_check(node))


# These come before the shared widening, which would cast a whole table to no purpose.
MIL.substitute(ops.gather)(gather_rows)
MIL.substitute(ops.scatter)(scatter_rows)

_SCATTER_MODES = {"set": "update", "sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _scatters_rows(node: Node) -> bool:
    return is_number(node) and [index.rank for index in node.inputs[2:]] == [1]


@row(ops.scatter, when=_scatters_rows, operands=_with_plain_index)
def _scatter(out: FunctionBuilder, node: Node, x: Operand, updates: Operand, index: Operand) -> Operand:
    mode = _SCATTER_MODES[node.attrs["kind"]]
    return out.define(
        node, "scatter", data=x, indices=index, updates=updates, axis=0, mode=mode, validate_indices=False
    )


def _sums_one_number(node: Node) -> bool:
    return node.attrs["kind"] == "sum" and number_in(node.inputs[0]) is not None and node.inputs[0].type.is_static


@MIL.substitute(ops.reduce)
def _multiple(node: Node, x: Value) -> Value | None:
    """The gradient of a sum starts so, and coremltools' loader fails when it works out a reduction by itself."""
    if not _sums_one_number(node):
        return None
    count = dims.product(x.shape[axis] for axis in node.attrs["axes"])
    return ops.full(node.output.shape, number_in(x).item() * count, x.dtype)


@row(ops.reduce, when=lambda node: is_number(node) and not _sums_one_number(node))
def _reduce(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, f"reduce_{node.attrs['kind']}", x=x, axes=list(node.attrs["axes"]), keep_dims=True)


@row(ops.mean, when=lambda node: is_real(node) and bool(axes_of(node.attrs["axes"], node.inputs[0].rank)))
def _mean(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    axes = list(axes_of(node.attrs["axes"], node.inputs[0].rank))
    return out.define(node, "reduce_mean", x=x, axes=axes, keep_dims=bool(node.attrs["keepdims"]))


@row(ops.arg_reduce, when=is_number)
def _arg_reduce(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    operation = f"reduce_arg{node.attrs['kind']}"
    return out.define(node, operation, x=x, axis=node.attrs["axis"], keep_dims=True, output_dtype="int32")


@row(ops.cumulate, when=lambda node: is_number(node) and node.attrs["kind"] == "sum")
def _cumsum(out: FunctionBuilder, node: Node, x: Operand) -> Operand:
    return out.define(node, "cumsum", x=x, axis=node.attrs["axis"], exclusive=False, reverse=False)


@row(ops.top_k, when=lambda node: is_number(node) and are_fixed(node.attrs["k"]))
def _top_k(out: FunctionBuilder, node: Node, x: Operand) -> list[Operand]:
    results = out.declare(node, node.outputs)
    options = {"sort": True, "return_indices": True, "output_indices_dtype": "int32"}
    out.emit("topk", results, x=x, k=node.attrs["k"], axis=-1, ascending=not node.attrs["largest"], **options)
    return [Variable(name) for _, name in results]
