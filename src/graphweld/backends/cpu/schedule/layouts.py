"""The order in which each tensor's axes lie in memory, should it be stored.

Convolutions put channels last and matrix products are row-major. Everything else follows its operands, so that a
transpose moves nothing. A layout decides speed alone: any kernel can read any order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from graphweld import ops
from graphweld.fusion.buffers import Order, row_major
from graphweld.fusion.indices import matching_runs
from graphweld.ir import Node, Region, Shape, Value

# Where operands disagree, the firmer layout wins.
_ANY, _GIVEN, _COMPUTED = range(3)


class Layout(NamedTuple):
    order: Order
    firmness: int


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def choose_layouts(region: Region, captured: Mapping[Value, Layout]) -> dict[Value, Layout]:
    layouts = {param: captured.get(param, Layout(row_major(param.rank), _GIVEN)) for param in region.params}
    for node in region.nodes:
        for value in node.outputs:
            layouts[value] = _layout(node, value, [layouts[operand] for operand in node.inputs])
    return layouts


def _layout(node: Node, result: Value, operands: list[Layout]) -> Layout:
    op, plain = node.op, row_major(result.rank)
    if op is ops.conv:
        return Layout(channels_last(result.rank), _COMPUTED)
    if op is ops.matmul:
        return Layout(plain, _COMPUTED)
    if op is ops.transpose:
        return operands[0]._replace(order=tuple(map(node.attrs["axes"].index, operands[0].order)))
    if op is ops.reshape:
        return operands[0]._replace(order=_reshaped(operands[0].order, node.inputs[0].shape, result.shape))
    if op is ops.gather and operands[0].firmness == _COMPUTED:
        return operands[0]._replace(order=_gathered(operands[0].order, len(operands) - 1, node.inputs[1].rank))
    if op in (ops.slice, ops.pad, ops.reduce, ops.pool):
        return operands[0]
    if op is ops.concat or isinstance(op, ops.Elementwise):
        return max(reversed(operands), key=lambda layout: layout.firmness)
    return Layout(plain, _GIVEN if node.inputs and op is not ops.broadcast else _ANY)


def _gathered(order: Order, indexed: int, added: int) -> Order:
    """The indices' axes take the place of the outermost axis that they index."""
    moved = (range(added) if axis < indexed else [axis - indexed + added] for axis in order)
    return tuple(dict.fromkeys(axis for axes in moved for axis in axes))


def _reshaped(order: Order, source: Shape, target: Shape) -> Order:
    def depth(run: tuple[slice, slice]) -> int:
        return max((order.index(axis) for axis in range(len(source))[run[0]] if source[axis] != 1), default=-1)

    return tuple(
        axis for _, new in sorted(matching_runs(source, target), key=depth) for axis in range(len(target))[new]
    )
