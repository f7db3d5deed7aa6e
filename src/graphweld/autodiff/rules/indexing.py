"""Derivatives of reading and writing at positions that are data."""

from __future__ import annotations

from graphweld import ops
from graphweld.autodiff.rules.reductions import attains
from graphweld.autodiff.rules.table import derivative, zeros_like
from graphweld.ir import Node, Value


@derivative(ops.gather)
def _gather(node: Node, at: int, g: Value) -> Value:
    x, *indices = node.inputs
    return ops.scatter(zeros_like(x), indices, g, "sum")


@derivative(ops.scatter)
def _scatter(node: Node, at: int, g: Value) -> Value:
    kind = node.attrs["kind"]
    if kind == "sum":
        return ops.gather(g, node.inputs[2:]) if at else g
    return {"set": _overwritten, "prod": _multiplied}.get(kind, _contested)(node, at, g)


def _overwritten(node: Node, at: int, g: Value) -> Value:
    """Each of several writes to one place gets its gradient, as in PyTorch."""
    _, updates, *indices = node.inputs
    return ops.gather(g, indices) if at else ops.scatter(g, indices, zeros_like(updates))


def _contested(node: Node, at: int, g: Value) -> Value:
    """The values that tie for a maximum or minimum share equally."""
    x, updates, *indices = node.inputs
    stays, enters = attains(x, node.output), attains(updates, ops.gather(node.output, indices))
    share = g / ops.scatter(ops.cast(stays, g.dtype), indices, ops.cast(enters, g.dtype), "sum")
    return ops.select(enters, ops.gather(share, indices), 0) if at else ops.select(stays, share, 0)


def _multiplied(node: Node, at: int, g: Value) -> Value:
    """Each factor gets the product of the others. Zeros are multiplied apart, since they cannot be divided out."""
    x, updates, *indices = node.inputs
    if at == 0:
        return ops.scatter(g, indices, updates, "prod")
    is_zero = ops.equal(updates, 0)
    safe = ops.select(is_zero, 1, updates)
    others = ops.gather(ops.scatter(g * x, indices, safe, "prod"), indices) / safe

    def among_others(each: Value) -> Value:
        return ops.gather(ops.scatter(zeros_like(x), indices, each, "sum"), indices) - each

    # A lone zero stays in the product as itself, so that second derivatives see it.
    zeros, lone = among_others(ops.cast(is_zero, g.dtype)), among_others(ops.select(is_zero, updates, 0))
    return others * ops.select(ops.equal(zeros, 0), 1, ops.select(ops.equal(zeros, 1), lone, 0))
