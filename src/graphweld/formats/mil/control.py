"""Branches and loops in MIL, which has one kind of loop and stacks nothing by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphweld import ops
from graphweld.formats.mil.builder import SIZE, FunctionBuilder, Operand, held_as, literal
from graphweld.formats.mil.dtypes import element_named
from graphweld.formats.mil.elementwise import NUMBERS
from graphweld.formats.mil.emission import row
from graphweld.formats.mil.syntax import Block, Variable
from graphweld.ir import Dim, DType, Node, Region, TensorType, Value
from graphweld.ir.types import BOOL, I32

_FLAG, _COUNTER = TensorType((), BOOL), TensorType((), I32)


@row(ops.branch)
def _branch(out: FunctionBuilder, node: Node, flag: Operand, *shared: Operand) -> list[Operand]:
    def arm(region: Region) -> Block:
        return out.block([], lambda: list(zip(out.run(region, shared), (x.type for x in node.outputs))))

    if not node.outputs:
        return []
    blocks = [arm(node.attrs[key]) for key in ("then", "otherwise")]
    results = out.declare(node, node.outputs)
    out.emit("cond", results, blocks, pred=flag)
    return [Variable(name) for _, name in results]


@row(ops.scan)
def _scan(out: FunctionBuilder, node: Node, *operands: Operand) -> list[Operand]:
    carried, end, length = node.attrs["carried"], node.attrs["carried"] + node.attrs["scanned"], node.attrs["length"]
    count, stacks = out.scalar(length), node.outputs[carried:]
    last = out.scalar(length - 1) if node.attrs["reverse"] else None

    def step(_: Operand, done: Operand, *variables: Operand) -> list[Operand]:
        at = out.step("sub", _COUNTER, x=last, y=done) if last else done
        rows = [_row(out, x, value.type, at) for x, value in zip(operands[carried:end], node.inputs[carried:end])]
        results = out.run(node.attrs["body"], [at, *variables[:carried], *rows, *operands[end:]])
        filled = [_put(out, *parts, length, at) for parts in zip(variables[carried:], results[carried:], stacks)]
        done = out.step("add", _COUNTER, x=done, y=1)
        return [out.step("less", _FLAG, x=done, y=count), done, *results[:carried], *filled]

    initial = [out.step("less", _FLAG, x=0, y=count), literal(0), *operands[:carried]]
    initial += [_blank(out, stack, length) for stack in stacks]
    types = [stack if stack.dtype in NUMBERS else _room(stack, length) for stack in stacks]
    final = _loop(out, node, initial, [_FLAG, _COUNTER, *node.outputs[:carried], *types], step)[2:]
    return [*final[:carried], *(_cast(out, x, y, _stacked_as(y)) for x, y in zip(final[carried:], stacks))]


def _carries_its_flag(node: Node) -> bool:
    """Whether a loop is already as MIL has it: it tests the first value that it carries, and counts nothing."""
    body, carried = node.attrs["body"], node.attrs["carried"]
    counts = node.attrs["limit"] is not None or body.params[0] in body.use_counts()
    is_plain = 0 < carried == len(node.outputs) and not counts
    return is_plain and node.inputs[0] is node.inputs[1] and body.results[0] is body.results[1]


@row(ops.while_loop, when=_carries_its_flag)
def _plain_loop(out: FunctionBuilder, node: Node, flag: Operand, *operands: Operand) -> list[Operand]:
    def step(*variables: Operand) -> list[Operand]:
        return out.run(node.attrs["body"], [literal(0), *variables, *operands[len(variables) :]])[1:]

    return _loop(out, node, operands[: len(node.outputs)], node.outputs, step)


@row(ops.while_loop, when=lambda node: node.attrs["limit"] is not None or len(node.outputs) == node.attrs["carried"])
def _counted_loop(out: FunctionBuilder, node: Node, flag: Operand, *operands: Operand) -> list[Operand]:
    carried, limit = node.attrs["carried"], node.attrs["limit"]
    most, stacks = None if limit is None else out.scalar(limit), node.outputs[carried:]

    def within_limit(again: Operand, done: Operand) -> Operand:
        return out.step("logical_and", _FLAG, x=again, y=out.step("less", _FLAG, x=done, y=most)) if most else again

    def step(_: Operand, done: Operand, *variables: Operand) -> list[Operand]:
        again, *results = out.run(node.attrs["body"], [done, *variables[:carried], *operands[carried:]])
        filled = [_put(out, *parts, limit, done) for parts in zip(variables[carried:], results[carried:], stacks)]
        done = out.step("add", _COUNTER, x=done, y=1)
        return [within_limit(again, done), done, *results[:carried], *filled]

    initial = [within_limit(flag, literal(0)), literal(0), *operands[:carried]]
    initial += [_blank(out, stack, limit) for stack in stacks]
    rooms = [_room(stack, limit) for stack in stacks]
    _, done, *final = _loop(out, node, initial, [_FLAG, _COUNTER, *node.outputs[:carried], *rooms], step)
    out.counts[node.attrs["symbol"]] = done
    for at, stack in enumerate(stacks, carried):
        type = stack if stack.dtype in NUMBERS else TensorType(stack.shape, I32)
        used = out.step("slice_by_size", type, x=final[at], begin=[0] * stack.rank, size=out.vector(stack.shape))
        final[at] = _cast(out, used, stack, type.dtype)
    return final


def _loop(
    out: FunctionBuilder,
    node: Node,
    initial: Sequence[Operand],
    results: Sequence[Value | TensorType],
    step: Callable[..., list[Operand]],
) -> list[Operand]:
    """Repeats `step` while the first variable holds."""
    types = [result.type if isinstance(result, Value) else result for result in results]
    test = out.block(types, lambda flag, *_: [(flag, _FLAG)])
    body = out.block(types, lambda *variables: list(zip(step(*variables), types, strict=True)))
    declared = out.declare(node, results)
    out.emit("while_loop", declared, [test, body], loop_vars=tuple(initial))
    return [Variable(name) for _, name in declared]


def _stacked_as(stack: Value | TensorType) -> DType:
    """A type that MIL can gather and scatter."""
    return stack.dtype if stack.dtype in NUMBERS else I32


def _room(stack: Value, length: Dim) -> TensorType:
    return TensorType((length, *stack.shape[1:]), _stacked_as(stack))


def _cast(out: FunctionBuilder, x: Operand, type: Value | TensorType, source: DType) -> Operand:
    return x if source == type.dtype else out.step("cast", type, x=x, dtype=element_named(held_as(type.dtype)))


def _blank(out: FunctionBuilder, stack: Value, length: Dim) -> Operand:
    room = _room(stack, length)
    return out.step("fill", room, shape=out.vector(room.shape), value=np.zeros((), room.dtype))


def _row(out: FunctionBuilder, x: Operand, type: TensorType, at: Operand) -> Operand:
    dtype = _stacked_as(type)
    x = _cast(out, x, TensorType(type.shape, dtype), type.dtype)
    options = {"axis": 0, "batch_dims": 0, "validate_indices": False}
    found = out.step("gather", TensorType(type.shape[1:], dtype), x=x, indices=at, **options)
    return _cast(out, found, TensorType(type.shape[1:], type.dtype), dtype)


def _put(out: FunctionBuilder, rows: Operand, new: Operand, stack: Value, length: Dim, at: Operand) -> Operand:
    one, index = _room(stack, 1), out.step("expand_dims", SIZE, x=at, axes=[0])
    new = _cast(out, new, TensorType(one.shape[1:], one.dtype), stack.dtype)
    shaped = {"shape": out.vector(one.shape)} if one.rank > 1 else {"axes": [0]}
    new = out.step("reshape" if one.rank > 1 else "expand_dims", one, x=new, **shaped)
    options = {"axis": 0, "mode": "update", "validate_indices": False}
    return out.step("scatter", _room(stack, length), data=rows, indices=index, updates=new, **options)
