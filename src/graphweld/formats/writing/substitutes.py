"""Primitives in terms of other primitives, for dialects that lack them.

A substitute takes the node and its operands, and gives the results, or None if it does not apply. An operation's
substitutes are tried in order, until one leads to operations that the dialect has.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from graphweld import ops
from graphweld.ir import DType, Node, Op, Value, dims
from graphweld.ir.copying import copy_node, inline
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I8, I16, I32, I64, U8, U16, U32, UNSIGNED
from graphweld.ops.reductions import identity
from graphweld.ops.windows import Window

Substitute = Callable[..., Value | Sequence[Value] | None]

_SUBSTITUTES: dict[Op, list[Substitute]] = {}
_COMBINE = {"sum": ops.add, "prod": ops.mul, "max": ops.maximum, "min": ops.minimum}


def substitutes(op: Op) -> list[Substitute]:
    """A wider element type comes first, since it keeps the operation whole."""
    return [*_WIDENINGS.get(op, ()), *_SUBSTITUTES.get(op, ())]


def substitute(*replaced: Op) -> Callable[[Substitute], Substitute]:
    def register(function: Substitute) -> Substitute:
        for op in replaced:
            _SUBSTITUTES.setdefault(op, []).append(function)
        return function

    return register


def _widening(wider: dict[DType, DType]) -> Substitute:
    def widened(node: Node, *operands: Value) -> Sequence[Value] | None:
        narrow = operands[node.op is ops.select].dtype
        if narrow not in wider or (narrow == BOOL and node.op is ops.bit_not):
            return None
        is_flag = [node.op is ops.select and at == 0 for at in range(len(operands))]
        wide = [
            ops.cast(x, wider[narrow]) if x.dtype == narrow and not flag else x for x, flag in zip(operands, is_flag)
        ]
        return [ops.cast(new, old.dtype) for new, old in zip(copy_node(node, wide), node.outputs)]

    return widened


# Each of these holds every value of the narrow type, and casting back wraps or rounds as the operation would.
_WIDER: tuple[dict[DType, DType], ...] = (
    {F16: F32, BF16: F32} | dict.fromkeys((BOOL, I8, I16, U8, U16), I32) | {U32: I64},
    dict.fromkeys((BOOL, I8, I16, U8, U16, I32), I64),
)
# Operations that only pick elements are exact in floats too.
_AS_FLOATS = dict.fromkeys((BOOL, I8, I16, U8, U16), F32) | dict.fromkeys((I32, U32), F64)
_PICKING = (ops.arg_reduce, ops.top_k, ops.pad, ops.select)
_WIDENINGS = {
    op: [_widening(wider) for wider in (*_WIDER, *[_AS_FLOATS] * (op in _PICKING))]
    for op in (
        *(op for op in Op.by_name.values() if isinstance(op, ops.Elementwise) and op not in (ops.cast, ops.bitcast)),
        *(ops.reduce, ops.arg_reduce, ops.cumulate, ops.pool, ops.matmul, ops.conv, ops.top_k),
        *(ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat, ops.pad, ops.gather, ops.scatter),
    )
}


@substitute(ops.require, ops.check)
def _unchecked(node: Node, *operands: Value) -> Sequence[Value]:
    """A check changes no result, so a dialect that cannot fail goes without."""
    return ()


@substitute(ops.neg)
def _neg(node: Node, x: Value) -> Value:
    return x * -1


@substitute(ops.abs)
def _abs(node: Node, x: Value) -> Value:
    return x if x.dtype in UNSIGNED else ops.maximum(x, -x)


@substitute(ops.ceil)
def _ceil(node: Node, x: Value) -> Value:
    return -ops.floor(-x)


@substitute(ops.trunc)
def _trunc(node: Node, x: Value) -> Value:
    return ops.select(x < 0, ops.ceil(x), ops.floor(x))


@substitute(ops.round)
def _round(node: Node, x: Value) -> Value:
    below = ops.floor(x)
    is_odd = ops.floor(below * 0.5) * 2 < below
    return ops.select(ops.select(is_odd, x - below >= 0.5, x - below > 0.5), below + 1, below)


@substitute(ops.expm1)
def _expm1(node: Node, x: Value) -> Value:
    """tanh keeps the digits of a small result, which `exp(x) - 1` would lose."""
    grown = ops.exp(x)
    return ops.select(ops.abs(x) < 1, ops.tanh(x * 0.5) * (grown + 1), grown - 1)


@substitute(ops.log1p)
def _log1p(node: Node, x: Value) -> Value:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    corrected = ops.select(ops.equal(rounded, 1), x, ops.log(rounded) * (x / (rounded - 1)))
    return ops.select(x < 1, corrected, ops.log(rounded))


@substitute(ops.erfc)
def _erfc(node: Node, x: Value) -> Value:
    """Far out, where `1 - erf(x)` has no digits left, Laplace's continued fraction converges fast."""
    far = ops.maximum(x, 2)
    fraction = far
    for term in range(48 if x.dtype == F64 else 14, 0, -1):
        fraction = far + term / 2 / fraction
    return ops.select(x > 2, ops.exp(-(far * far)) / (fraction * math.sqrt(math.pi)), 1 - ops.erf(x))


@substitute(ops.sigmoid)
def _sigmoid(node: Node, x: Value) -> Value:
    return 1 / (1 + ops.exp(-x))


@substitute(ops.rem)
def _rem(node: Node, a: Value, b: Value) -> Value | None:
    return None if a.dtype in FLOATS else a - a / b * b


@substitute(ops.maximum, ops.minimum)
def _extreme(node: Node, a: Value, b: Value) -> Value:
    is_first = a > b if node.op is ops.maximum else a < b
    return ops.select(is_first | ops.not_equal(a, a) if a.dtype in FLOATS else is_first, a, b)


@substitute(ops.not_equal)
def _not_equal(node: Node, a: Value, b: Value) -> Value:
    return ~ops.equal(a, b)


@substitute(ops.less_equal)
def _less_equal(node: Node, a: Value, b: Value) -> Value:
    return (a < b) | ops.equal(a, b)


@substitute(ops.bit_xor)
def _xor(node: Node, a: Value, b: Value) -> Value:
    return (a | b) & ~(a & b)


@substitute(ops.bit_not)
def _not(node: Node, x: Value) -> Value:
    return ops.equal(x, False) if x.dtype == BOOL else -1 - x


@substitute(ops.shift_left, ops.shift_right)
def _shift(node: Node, x: Value, amount: Value) -> Value:
    """By a table of powers of two. The largest is not positive in a signed type, and is never divided by."""
    bits = x.dtype.itemsize * 8
    is_signed = x.dtype not in UNSIGNED
    last = bits - 1 - (is_signed and node.op is ops.shift_right)
    is_inside = (amount >= 0) & (amount <= last)
    powers = ops.constant((np.uint64(1) << np.arange(bits, dtype=np.uint64)).astype(x.dtype))
    power = ops.gather(powers, [ops.select(is_inside, amount, 0)])
    if node.op is ops.shift_left:
        return ops.select(is_inside, x * power, 0)
    if not is_signed:
        return ops.select(is_inside, x / power, 0)
    sign = ops.cast(x < 0, x.dtype)
    return ops.select(is_inside, (x + sign) / power, 0) - sign


@substitute(ops.iota)
def _iota(node: Node) -> Value | None:
    return ops.constant(np.arange(size), I64) if isinstance(size := node.attrs["size"], int) else None


@substitute(ops.size_value)
def _size_value(node: Node) -> Value | None:
    return ops.scalar(size, node.output.dtype) if isinstance(size := node.attrs["size"], int) else None


@substitute(ops.slice)
def _slice_by_index(node: Node, x: Value) -> Value:
    for axis, (start, size, step) in enumerate(zip(node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])):
        x = ops.narrow(x, axis, start, size, step) if step > 0 else ops.take(x, ops.iota(size) * step + start, axis)
    return x


@substitute(ops.pad)
def _pad(node: Node, x: Value, fill: Value) -> Value:
    for axis, amounts in enumerate(node.attrs["pads"]):
        before, after = (ops.broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in amounts)
        x = ops.concat([*[before] * (amounts[0] != 0), x, *[after] * (amounts[1] != 0)], axis)
    return x


@substitute(ops.reduce)
def _axis_by_axis(node: Node, x: Value) -> Value | None:
    if len(node.attrs["axes"]) == 1:
        return None
    for axis in node.attrs["axes"]:
        x = ops.reduce(x, node.attrs["kind"], axis, keepdims=True)
    return x


@substitute(ops.reduce)
def _reduce_by_cumulating(node: Node, x: Value) -> Value | None:
    kind, (axis, *others) = node.attrs["kind"], node.attrs["axes"]
    if others:
        return None
    padded = ops.pad(x, [(int(at == axis), 0) for at in range(x.rank)], identity(kind, x.dtype))
    return ops.narrow(ops.cumulate(padded, kind, axis), axis, x.shape[axis], 1)


@substitute(ops.cumulate)
def _cumulate(node: Node, x: Value) -> Value | None:
    """Each round doubles the number of elements that every place has taken in."""
    kind, axis = node.attrs["kind"], node.attrs["axis"]
    if not isinstance(extent := x.shape[axis], int):
        return None
    for reach in (1 << n for n in range(max(extent - 1, 0).bit_length())):
        pads = [(reach, -reach) if at == axis else (0, 0) for at in range(x.rank)]
        x = _COMBINE[kind](ops.pad(x, pads, identity(kind, x.dtype)), x)
    return x


@substitute(ops.cumulate)
def _cumulate_in_a_loop(node: Node, x: Value) -> Value:
    kind, axis = node.attrs["kind"], node.attrs["axis"]
    rows = ops.move_axis(x, axis, 0)

    def step(_: Value, carried: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        total = _COMBINE[kind](carried[0], row[0])
        return [total], [total]

    start = ops.full(rows.shape[1:], identity(kind, x.dtype), x.dtype)
    return ops.move_axis(ops.scan(step, rows.shape[0], [start], [rows])[1][0], 0, axis)


def _window(node: Node) -> Window:
    sizes = node.attrs["sizes"] if node.op is ops.pool else node.inputs[1].shape[2:]
    return Window(sizes, node.attrs["strides"], node.attrs["pads"], node.attrs["dilations"])


def _padded(node: Node, x: Value) -> Value:
    pads = node.attrs["pads"]
    return ops.pad(x, [(0, 0)] * (x.rank - len(pads)) + list(pads), identity(node.attrs.get("kind", "sum"), x.dtype))


@substitute(ops.pool)
def _pool_of_images(node: Node, x: Value) -> Value | None:
    """Dialects pool over a batch of channels, so exactly two axes come before the window's."""
    kept = x.rank - len(node.attrs["sizes"])
    if kept == 2:
        return None
    images = ops.reshape(x, (1, dims.product(x.shape[:kept]), *x.shape[kept:]))
    return ops.reshape(copy_node(node, [images])[0], node.output.shape)


@substitute(ops.pool, ops.conv)
def _padded_first(node: Node, x: Value, *weight: Value) -> Sequence[Value]:
    return copy_node(node, [_padded(node, x), *weight], pads=((0, 0),) * len(node.attrs["pads"]))


def _taps(node: Node, x: Value) -> list[Value] | None:
    """What each tap of the window reads at every position."""
    window = _window(node)
    if not all(isinstance(size, int) for size in window.sizes):
        return None
    padded, kept = _padded(node, x), x.rank - len(window.sizes)
    sizes, steps = (*x.shape[:kept], *node.output.shape[kept:]), (*[1] * kept, *window.strides)
    reaches = [range(0, size * dilation, dilation) for size, dilation in zip(window.sizes, window.dilations)]
    return [ops.slice(padded, (*[0] * kept, *tap), sizes, steps) for tap in itertools.product(*reaches)]


@substitute(ops.pool)
def _pool_by_taps(node: Node, x: Value) -> Value | None:
    return reduce(_COMBINE[node.attrs["kind"]], taps) if (taps := _taps(node, x)) else None


@substitute(ops.conv)
def _conv_as_product(node: Node, x: Value, weight: Value) -> Value | None:
    if not (taps := _taps(node, x)):
        return None
    groups, (batch, outputs, *places) = node.attrs["groups"], node.output.shape
    depth = dims.product(weight.shape[1:])
    columns = ops.reshape(ops.stack(taps, 2), (batch, groups, depth, dims.product(places)))
    return ops.reshape(ops.reshape(weight, (groups, outputs // groups, depth)) @ columns, node.output.shape)


def _flat_index(x: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with its indexed axes merged, and the one index into that."""
    flat = indices[0]
    for size, index in zip(x.shape[1:], indices[1:]):
        flat = flat * size + index
    return ops.reshape(x, (dims.product(x.shape[: len(indices)]), *x.shape[len(indices) :])), flat


@substitute(ops.gather)
def _gather_rows(node: Node, x: Value, *indices: Value) -> Value:
    rows, flat = _flat_index(x, indices)
    return ops.gather(rows, [flat])


@substitute(ops.scatter)
def _scatter_rows(node: Node, x: Value, updates: Value, *indices: Value) -> Value:
    rows, flat = _flat_index(x, indices)
    listed = ops.reshape(updates, (flat.type.size, *rows.shape[1:]))
    return ops.reshape(ops.scatter(rows, [ops.reshape(flat, [flat.type.size])], listed, node.attrs["kind"]), x.shape)


@substitute(ops.suppress)
def _suppress(node: Node, boxes: Value, classes: Value, valid: Value, threshold: Value) -> Value:
    """One step for each box, in which it strikes out the later ones if it is still there itself."""
    count = boxes.shape[1]
    corners = [ops.squeeze(ops.narrow(boxes, 2, at, 1), 2) for at in range(4)]
    areas = (corners[2] - corners[0]) * (corners[3] - corners[1])
    order = ops.iota(count)

    def step(at: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        *best, area, kind = (ops.unsqueeze(row, 1) for row in rows)
        width, height = (
            ops.maximum(ops.minimum(corners[n + 2], best[n + 2]) - ops.maximum(corners[n], best[n]), 0) for n in (0, 1)
        )
        overlap = width * height
        union = area + areas - overlap
        ratio = ops.select(union > 0, overlap / union, 0)
        is_close = ratio >= threshold if node.attrs["inclusive"] else ratio > threshold
        is_there = ops.unsqueeze(ops.take(carried[0], at, 1), 1)
        return [carried[0] & ~(is_there & (order > at) & is_close & ops.equal(classes, kind))], []

    return ops.scan(step, count, [valid], [ops.swap_axes(x) for x in (*corners, areas, classes)])[0][0]


@substitute(ops.branch)
def _both_branches(node: Node, flag: Value, *shared: Value) -> Sequence[Value] | None:
    """Computes both and picks one, unless the branch may be there to keep one of them from failing."""
    inner = [inner for region in node.regions.values() for inner in region.walk()]
    if any(n.op in (ops.gather, ops.scatter, ops.define_size, ops.while_loop) or _divides_integers(n) for n in inner):
        return None
    first, second = (inline(node.attrs[key], shared) for key in ("then", "otherwise"))
    return [ops.select(flag, a, b) for a, b in zip(first, second)]


def _divides_integers(node: Node) -> bool:
    return node.op in (ops.div, ops.rem) and node.output.dtype not in FLOATS


# Past this many nodes, an unrolled loop is too large to be of use to anyone.
_MOST_UNROLLED = 100_000


@substitute(ops.scan)
def _unrolled(node: Node, *operands: Value) -> Sequence[Value] | None:
    body, length, carried = node.attrs["body"], node.attrs["length"], node.attrs["carried"]
    inner = list(body.walk())
    if not isinstance(length, int) or length * len(inner) > _MOST_UNROLLED or any("symbol" in n.attrs for n in inner):
        return None
    end = carried + node.attrs["scanned"]
    state, stacks = list(operands[:carried]), {}
    for at in range(length)[:: -1 if node.attrs["reverse"] else 1]:
        rows = [ops.squeeze(ops.narrow(x, 0, at, 1), 0) for x in operands[carried:end]]
        results = inline(body, [ops.scalar(at, I64), *state, *rows, *operands[end:]])
        state, stacks[at] = results[:carried], results[carried:]
    if not length:
        return [*state, *(ops.full(x.shape, 0, x.dtype) for x in node.outputs[carried:])]
    return [*state, *(ops.stack(rows, 0) for rows in zip(*(stacks[at] for at in range(length))))]
