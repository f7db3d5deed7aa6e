"""Derivatives of reductions, running totals and sorts."""

from __future__ import annotations

from graphweld import ops
from graphweld.autodiff.rules.table import derivative, zeros_like
from graphweld.autodiff.rules.views import pad_axis
from graphweld.ir import Node, Value, dims


def attains(x: Value, extreme: Value) -> Value:
    """Where `x` is the maximum or minimum that was found. A NaN always is."""
    return ops.equal(x, extreme) | ops.not_equal(x, x)


@derivative(ops.reduce)
def _reduce(node: Node, at: int, g: Value) -> Value:
    (x,), kind, axes = node.inputs, node.attrs["kind"], node.attrs["axes"]
    if kind == "sum":
        return ops.broadcast(g, x.shape)
    if kind == "prod":
        return g * _product_of_others(x, axes)
    winners = attains(x, node.output)
    return ops.select(winners, g / ops.reduce(ops.cast(winners, g.dtype), "sum", axes, keepdims=True), 0)


def _product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """What precedes each element times what follows it. Dividing the whole product would fail on a zero."""
    order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    moved = ops.transpose(x, order)
    flat = ops.reshape(moved, (dims.product(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    before, after = (_delayed(ops.cumulate(side, "prod", 0), 0) for side in (flat, ops.flip(flat, 0)))
    return ops.transpose(ops.reshape(before * ops.flip(after, 0), moved.shape), map(order.index, range(x.rank)))


def _delayed(products: Value, axis: int) -> Value:
    return ops.narrow(pad_axis(products, axis, 1, 0, fill=1), axis, 0, products.shape[axis])


@derivative(ops.cumulate)
def _cumulate(node: Node, at: int, g: Value) -> Value:
    (x,), kind, axis = node.inputs, node.attrs["kind"], node.attrs["axis"]
    if kind == "sum":
        return ops.flip(ops.cumulate(ops.flip(g, axis), "sum", axis), axis)
    if kind == "prod":
        return _delayed(node.output, axis) * _discounted_sums(g, x, axis)
    leaders = ops.cumulate(ops.select(attains(x, node.output), ops.positions(x.shape, axis), 0), "max", axis)
    return ops.scatter(zeros_like(x), ops.indices_along(leaders, axis), g, "sum")


def _discounted_sums(g: Value, x: Value, axis: int) -> Value:
    """r[i] = g[i] + x[i + 1] * r[i + 1]."""

    def step(_: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        total = rows[0] + carried[0]
        return [total * rows[1]], [total]

    g, x = ops.move_axis(g, axis, 0), ops.move_axis(x, axis, 0)
    _, (sums,) = ops.scan(step, x.shape[0], [ops.full(x.shape[1:], 0, x.dtype)], [g, x], reverse=True)
    return ops.move_axis(sums, 0, axis)


@derivative(ops.top_k)
def _top_k(node: Node, at: int, g: Value) -> Value:
    return ops.scatter(zeros_like(node.inputs[0]), ops.indices_along(node.outputs[1], -1), g, "sum")
