"""Our operations as ATen calls, for TorchScript and FX alike. Each row gives one call, with all its arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.aten.elementwise import FLOAT_FUNCTIONS
from graphweld.formats.writing import Dialect, of_dtypes, unbroadcast
from graphweld.formats.writing.dialect import (
    crops,
    has_fixed_crops,
    is_flip,
    is_plain_attention,
    normalizes_channels,
    normalizes_last_axes,
    sliced_axis,
    splat_of,
    unwrapped_indices,
)
from graphweld.formats.writing.recurrence import LAYERS, bias_or_zeros, has_plain_shapes, layer_of, native_layer
from graphweld.formats.writing.substitutes.tensors import cropped_afterwards
from graphweld.ir import Array, DType, Node, Op, TensorType, Value
from graphweld.ir.types import BOOL, FLOATS, I64, SIGNED, U8, U64
from graphweld.ops.recurrent import RELU, SIGMOID, TANH

_INTEGERS = SIGNED | {U8}  # PyTorch can store wider unsigned integers, but hardly compute with them
_NUMBERS = FLOATS | _INTEGERS
_ALL = _NUMBERS | {BOOL}
_PLACEMENT: dict[str, Any] = {"layout": None, "device": None, "pin_memory": None}


class Call:
    """`target` is an operation and its overload. `unused` are results after the node's own."""

    def __init__(self, target: str, *args: Any, unused: tuple[TensorType, ...] = (), **kwargs: Any) -> None:
        self.target, self.args, self.kwargs, self.unused = target, args, kwargs, unused


def literal(array: Array) -> Call:
    """The call that makes a constant which `_is_literal`."""
    numbers = array.astype(np.float64 if array.dtype in FLOATS else I64).tolist()
    if array.ndim:
        return Call("tensor", numbers, dtype=array.dtype, device=None, requires_grad=False)
    return Call("scalar_tensor.default", numbers, dtype=array.dtype, **_PLACEMENT)


def aten_dialect(name: str) -> Dialect:
    """A table to which the dialect can add its own rows."""
    dialect = Dialect(name)
    for rule, emitted, options in _ROWS:
        dialect.row(*emitted, **options)(rule)
    dialect.substitute(ops.constant)(_from_literals)
    dialect.substitute(ops.conv_transpose)(cropped_afterwards)
    dialect.substitute(*LAYERS)(_as_stack_of_one)
    return dialect


_ROWS: list[tuple[Callable[..., Any], tuple[Op, ...], dict[str, Any]]] = []


def _row(*emitted: Op, **options: Any) -> Callable[[Callable[..., Any]], None]:
    """These rules need no writer, so they take only the node and its operands."""
    return lambda rule: _ROWS.append((lambda _, *arguments: rule(*arguments), emitted, options))


def _plain(op: Op, target: str, dtypes: Collection[DType], **kwargs: Any) -> None:
    @_row(op, when=of_dtypes(dtypes, -1), operands=unbroadcast if isinstance(op, ops.Elementwise) else None)
    def plain(node: Node, *operands: Value) -> Call:
        return Call(target, *operands, **kwargs)


_op: Op
for _op in (*FLOAT_FUNCTIONS, ops.floor, ops.ceil, ops.trunc, ops.round, ops.atan2, ops.relu):
    _plain(_op, f"{_op}.default", FLOATS)
for _dtypes, _targets in (
    (_NUMBERS, {ops.mul: "mul.Tensor", ops.rem: "fmod.Tensor", ops.pow: "pow.Tensor_Tensor", ops.neg: "neg.default"}),
    (_NUMBERS, {ops.abs: "abs.default", ops.matmul: "matmul.default"}),
    (FLOATS, {ops.div: "div.Tensor", ops.stop_gradient: "detach.default"}),
    (_ALL, {ops.maximum: "maximum.default", ops.minimum: "minimum.default", ops.select: "where.self"}),
    (_ALL, {ops.equal: "eq.Tensor", ops.not_equal: "ne.Tensor", ops.less: "lt.Tensor", ops.less_equal: "le.Tensor"}),
    (_INTEGERS | {BOOL}, {ops.bit_and: "bitwise_and.Tensor", ops.bit_or: "bitwise_or.Tensor"}),
    (_INTEGERS | {BOOL}, {ops.bit_xor: "bitwise_xor.Tensor", ops.bit_not: "bitwise_not.default"}),
    (_INTEGERS, {ops.shift_left: "bitwise_left_shift.Tensor", ops.shift_right: "bitwise_right_shift.Tensor"}),
):
    for _op, _target in _targets.items():
        _plain(_op, _target, _dtypes)
_plain(ops.add, "add.Tensor", _NUMBERS, alpha=1)
_plain(ops.sub, "sub.Tensor", _NUMBERS, alpha=1)
_plain(ops.div, "div.Tensor_mode", _INTEGERS, rounding_mode="trunc")


def _is_literal(node: Node) -> bool:
    """TorchScript has no way to write an infinity, a list of lists or an empty list's type."""
    if node.attrs["name"] is not None:
        return True
    array = node.attrs["value"]
    return array.ndim <= 1 and array.size > 0 and array.dtype in _ALL and bool(np.isfinite(array).all())


@_row(ops.constant, when=_is_literal)
def _constant(node: Node) -> None:
    """Written where it is used."""


@_row(ops.missing)
def _missing(node: Node) -> None:
    """Written with the weights."""


def _from_literals(node: Node) -> Value:
    array = node.attrs["value"]
    if not array.size:
        return ops.cast(ops.full(array.shape, 0, I64), array.dtype)
    flat = array.ravel() if array.ndim else array
    if array.dtype not in _ALL:
        whole = ops.cast(ops.constant(flat.astype(I64)), array.dtype)
    elif (is_finite := np.isfinite(flat)).all():
        whole = ops.constant(flat)
    else:
        signs = np.nan_to_num(flat.astype(np.float64), nan=0, posinf=1, neginf=-1)
        whole = ops.constant(signs, array.dtype) / ops.constant(is_finite, array.dtype)
    return ops.reshape(whole, array.shape)


@_row(ops.entropy)
def _entropy(node: Node) -> Call:
    return Call("randint.default", 2**62, [], dtype=U64, **_PLACEMENT)


@_row(ops.cast)
def _cast(node: Node, x: Value) -> Call:
    return Call("to.dtype", x, node.output.dtype, False, False, None)


@_row(ops.iota)
def _iota(node: Node) -> Call:
    return Call("arange.default", node.attrs["size"], dtype=I64, **_PLACEMENT)


@_row(ops.size_value, when=lambda node: not isinstance(node.attrs["size"], int))
def _size_value(node: Node) -> Call:
    return Call("scalar_tensor.default", node.attrs["size"], dtype=node.output.dtype, **_PLACEMENT)


@_row(ops.reshape, ops.broadcast)
def _to_shape(node: Node, x: Value) -> Call:
    if node.op is ops.reshape:
        return Call("reshape.default", x, list(node.output.shape))
    return Call("expand.default", x, list(node.output.shape), implicit=False)


@_row(ops.transpose)
def _transpose(node: Node, x: Value) -> Call:
    return Call("permute.default", x, list(node.attrs["axes"]))


@_row(ops.slice, when=lambda node: _can_flip(node) or ((cut := sliced_axis(node)) is not None and cut[3] > 0))
def _slice(node: Node, x: Value) -> Call:
    axis, start, size, step = sliced_axis(node) or (0, 0, 0, 0)
    if step < 0:
        return Call("flip.default", x, [axis])
    return Call("slice.Tensor", x, axis, start, start + size * step, step)


def _can_flip(node: Node) -> bool:
    return is_flip(node) and node.output.dtype in _ALL


@_row(ops.concat)
def _concat(node: Node, *xs: Value) -> Call:
    return Call("cat.default", list(xs), node.attrs["axis"])


@_row(ops.pad, when=lambda node: node.output.dtype in _NUMBERS and splat_of(node.inputs[1]) is not None)
def _pad(node: Node, x: Value, fill: Value) -> Call:
    return Call("constant_pad_nd.default", x, [n for pair in node.attrs["pads"][::-1] for n in pair], splat_of(fill))


class Indices(list[Value]):
    """A list of tensors, of which ATen would allow any to be None."""


@_row(ops.gather, when=of_dtypes(_ALL), operands=unwrapped_indices)
def _gather(node: Node, x: Value, *indices: Value) -> Call:
    return Call("index.Tensor", x, Indices(indices))


@_row(
    ops.scatter,
    when=lambda node: node.attrs["kind"] in ("set", "sum") and node.output.dtype in _ALL,
    operands=unwrapped_indices,
)
def _put(node: Node, x: Value, updates: Value, *indices: Value) -> Call:
    return Call("index_put.default", x, Indices(indices), updates, node.attrs["kind"] == "sum")


@_row(ops.scatter, when=lambda node: node.output.dtype in _NUMBERS and all(x.rank == 1 for x in node.inputs))
def _scatter(node: Node, x: Value, updates: Value, index: Value) -> Call:
    kind = {"max": "amax", "min": "amin", "prod": "prod"}[node.attrs["kind"]]
    return Call("scatter_reduce.two", x, 0, index, updates, kind, include_self=True)


def _can_reduce(node: Node) -> bool:
    (x,), kind, axes = node.inputs, node.attrs["kind"], node.attrs["axes"]
    if x.dtype not in _ALL or kind == "sum":
        return x.dtype in _ALL
    return len(axes) == 1 if kind == "prod" else all(x.shape[axis] != 0 for axis in axes)


@_row(ops.reduce, when=_can_reduce)
def _reduce(node: Node, x: Value) -> Call:
    kind, axes = node.attrs["kind"], list(node.attrs["axes"])
    if kind == "sum":
        return Call("sum.dim_IntList", x, axes, True, dtype=x.dtype)
    if kind == "prod":
        return Call("prod.dim_int", x, axes[0], True, dtype=x.dtype)
    return Call(f"a{kind}.default", x, axes, True)


@_row(ops.mean, when=lambda node: node.output.dtype in FLOATS and node.inputs[0].rank > 0 and node.attrs["axes"] != ())
def _mean(node: Node, x: Value) -> Call:
    axes = sorted(axis % x.rank for axis in node.attrs["axes"] or range(x.rank))
    return Call("mean.dim", x, axes, bool(node.attrs["keepdims"]), dtype=None)


@_row(ops.arg_reduce, when=of_dtypes(_NUMBERS))
def _arg_reduce(node: Node, x: Value) -> Call:
    return Call(f"arg{node.attrs['kind']}.default", x, node.attrs["axis"], True)


@_row(ops.cumulate, when=of_dtypes(_ALL))
def _cumulate(node: Node, x: Value) -> Call:
    target, axis = f"cum{node.attrs['kind']}.default", node.attrs["axis"]
    if node.attrs["kind"] in ("sum", "prod"):
        return Call(target, x, axis, dtype=x.dtype)
    return Call(target, x, axis, unused=(TensorType(x.shape, I64),))


@_row(ops.top_k, when=lambda node: node.inputs[0].dtype in _ALL and node.attrs["k"] == node.inputs[0].shape[-1])
def _sort(node: Node, x: Value) -> Call:
    """`topk` would not keep equal values in order."""
    return Call("sort.stable", x, stable=True, dim=-1, descending=node.attrs["largest"])


def _is_even(node: Node) -> bool:
    """Whether a window over one to three axes of floats has the same padding on both sides."""
    pads = node.attrs["pads"]
    is_even = all(before == after and isinstance(before, int) for before, after in pads)
    return is_even and node.output.dtype in FLOATS and node.output.rank - 2 == len(pads) <= 3


def _window(node: Node) -> tuple[list[int], ...]:
    return list(node.attrs["strides"]), [before for before, _ in node.attrs["pads"]], list(node.attrs["dilations"])


@_row(ops.conv, when=_is_even)
def _conv(node: Node, x: Value, weight: Value) -> Call:
    return Call("convolution.default", x, weight, None, *_window(node), False, [0] * (x.rank - 2), node.attrs["groups"])


def _can_spread(node: Node) -> bool:
    """Both ends lose the same, and the far one gets back less than a stride."""
    if node.output.dtype not in FLOATS or not has_fixed_crops(node):
        return False
    return all(before - after in range(stride) for (before, after), stride in zip(crops(node), node.attrs["strides"]))


@_row(ops.conv_transpose, when=_can_spread)
def _conv_transpose(node: Node, x: Value, weight: Value) -> Call:
    window = (list(node.attrs[key]) for key in ("strides", "starts", "dilations"))
    extra = [before - after for before, after in crops(node)]
    return Call("convolution.default", x, weight, None, *window, True, extra, node.attrs["groups"])


def _can_pool(node: Node) -> bool:
    sizes, kind = node.attrs["sizes"], node.attrs["kind"]
    if not _is_even(node) or not all(isinstance(n, int) and pad <= n // 2 for n, pad in zip(sizes, _window(node)[1])):
        return False
    return kind == "max" or (kind == "sum" and node.attrs["dilations"] == (1, 1))


@_row(ops.pool, when=_can_pool)
def _pool(node: Node, x: Value) -> Call:
    sizes, (strides, pads, dilations) = list(node.attrs["sizes"]), _window(node)
    if node.attrs["kind"] == "max":
        return Call(f"max_pool{len(sizes)}d.default", x, sizes, strides, pads, dilations, False)
    return Call("avg_pool2d.default", x, sizes, strides, pads, False, True, 1)


@_row(ops.softmax, ops.log_softmax, when=of_dtypes(FLOATS))
def _softmax(node: Node, x: Value) -> Call:
    return Call(f"{node.op}.int", x, node.attrs["axis"], None)


@_row(ops.gelu, when=of_dtypes(FLOATS))
def _gelu(node: Node, x: Value) -> Call:
    return Call("gelu.default", x, approximate="tanh" if node.attrs["approximate"] else "none")


def _is_dense_layer(node: Node) -> bool:
    x, weight, *bias = node.inputs
    return x.dtype in FLOATS and weight.rank == 2 and all(vector.shape == weight.shape[:1] for vector in bias)


@_row(ops.linear, when=_is_dense_layer)
def _linear(node: Node, *_: Value) -> Call:
    return Call("linear.default", *ops.with_gaps(node))


@_row(ops.layer_norm, when=normalizes_last_axes)
def _layer_norm(node: Node, x: Value, *_: Value) -> Call:
    shape = list(x.shape[-len(node.attrs["axes"]) :])
    return Call("layer_norm.default", x, shape, *ops.with_gaps(node)[1:], float(node.attrs["epsilon"]), False)


@_row(ops.rms_norm, when=lambda node: normalizes_last_axes(node) and len({x.dtype for x in node.inputs}) == 1)
def _rms_norm(node: Node, x: Value, scale: Value | None = None) -> Call:
    shape = list(x.shape[-len(node.attrs["axes"]) :])
    return Call("rms_norm.default", x, shape, scale, float(node.attrs["epsilon"]))


def _is_sdpa(node: Node) -> bool:
    """PyTorch takes no mask together with `is_causal`, and gives zeros for a row that is masked throughout."""
    has_mask = len(node.inputs) > 3
    return is_plain_attention(node) and (not has_mask or (node.attrs["safe"] and not node.attrs["causal"]))


@_row(ops.attention, when=_is_sdpa)
def _attention(node: Node, *_: Value) -> Call:
    scale = None if node.attrs["scale"] is None else float(node.attrs["scale"])
    arguments = *ops.with_gaps(node)[:4], 0.0, bool(node.attrs["causal"])
    return Call("scaled_dot_product_attention.default", *arguments, scale=scale, enable_gqa=bool(node.attrs["grouped"]))


@_row(ops.group_norm, when=of_dtypes(FLOATS))
def _group_norm(node: Node, x: Value) -> Call:
    return Call("group_norm.default", x, node.attrs["groups"], None, None, float(node.attrs["epsilon"]), False)


@_row(ops.batch_norm, when=normalizes_channels)
def _batch_norm(node: Node, *_: Value) -> Call:
    return Call("batch_norm.default", *ops.with_gaps(node), False, 0.0, float(node.attrs["epsilon"]), False)


_RECURRENT: dict[tuple[Op, Any], str] = {
    (ops.lstm, (SIGMOID, TANH, TANH)): "lstm",
    (ops.gru, (SIGMOID, TANH)): "gru",
    (ops.rnn, (TANH,)): "rnn_tanh",
    (ops.rnn, (RELU,)): "rnn_relu",
}


def _as_stack_of_one(node: Node, x: Value, *rest: Value) -> Sequence[Value] | None:
    """ATen's recurrent operations run a stack of layers, so their states have one more axis."""
    layer = layer_of(node, "ifco" if node.op is ops.lstm else "run")
    target = _RECURRENT.get((node.op, layer.activations))
    extras = layer.lengths, layer.peephole, layer.clip, layer.cell_clip
    if not target or any(extra is not None for extra in extras) or layer.coupled or layer.reset_after is False:
        return None
    if not has_plain_shapes(node) or (layer.projection and layer.h.shape == layer.c.shape):  # sizes show a projection
        return None
    biases = [layer.input_bias, layer.hidden_bias]
    biases = [bias_or_zeros(bias, layer.hidden_weight) for bias in biases] if any(biases) else []
    x = ops.flip(x, 0) if layer.reverse else x
    states = [ops.unsqueeze(state, 0) for state in layer.states]
    weights = layer.input_weight, layer.hidden_weight, *biases, layer.projection
    types = [y.type for y in (node.outputs[0], *states)]
    outputs, *final = native_layer([x, *states, *weights], types, target=target, has_biases=bool(biases))
    final = [ops.squeeze(state, 0) for state in final]
    return [ops.flip(outputs, 0) if layer.reverse else outputs, *final]


@_row(native_layer)
def _recurrent(node: Node, x: Value, *rest: Value) -> Call:
    count = len(node.outputs) - 1
    state, weights = list(rest[:count]) if count > 1 else rest[0], list(rest[count:])
    options = node.attrs["has_biases"], 1, 0.0, False, False, False
    return Call(f"{node.attrs['target']}.input", x, state, weights, *options)
