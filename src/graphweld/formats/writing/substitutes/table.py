"""The shared substitutes by operation, among them those that only choose a wider element type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.formats.writing.dialect import Substitute
from graphweld.ir import DType, Node, Op, Value
from graphweld.ir.copying import copy_node
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64
from graphweld.ops.elementwise import ARITHMETIC

_SUBSTITUTES: dict[Op, list[Substitute]] = {}


def substitutes(op: Op) -> list[Substitute]:
    """A wider element type comes first, since it keeps the operation whole."""
    return [*_WIDENINGS.get(op, ()), *_SUBSTITUTES.get(op, ()), *_EXPANSIONS.get(op, ())]


def substitute(*replaced: Op) -> Callable[[Substitute], Substitute]:
    def register(function: Substitute) -> Substitute:
        for op in replaced:
            _SUBSTITUTES.setdefault(op, []).append(function)
        return function

    return register


def _expansion(expand: Callable[..., Value | None]) -> Substitute:
    return lambda node, *operands: expand(*operands)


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


_EXPANSIONS: dict[Op, list[Substitute]] = {op: [_expansion(op.expansion)] for op in ARITHMETIC if op.expansion}
# Each of these holds every value of the narrow type, and casting back wraps or rounds as the operation would.
_WIDER: tuple[dict[DType, DType], ...] = (
    {F16: F32, BF16: F32} | dict.fromkeys((BOOL, I8, I16, U8, U16), I32) | {U32: I64},
    dict.fromkeys((BOOL, I8, I16, U8, U16, I32), I64),
)
# Operations that only pick elements are exact in floats too.
_AS_FLOATS = dict.fromkeys((BOOL, I8, I16, U8, U16), F32) | dict.fromkeys((I32, U32), F64)
# These give the same bits whether or not there is a sign.
_SIGNLESS = (ops.add, ops.sub, ops.mul, ops.bit_and, ops.bit_or, ops.bit_xor, ops.bit_not, ops.equal, ops.not_equal)
_PICKING = (ops.arg_reduce, ops.top_k, ops.pad, ops.select)
_MOVING = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat, ops.pad, ops.gather, ops.select)
_WIDENINGS = {
    op: [
        _widening(wider)
        for wider in (*_WIDER, *[_AS_FLOATS] * (op in _PICKING), *[{U64: I64}] * (op in (*_SIGNLESS, *_MOVING)))
    ]
    for op in (
        *ARITHMETIC,
        *(ops.reduce, ops.arg_reduce, ops.cumulate, ops.pool, ops.matmul, ops.conv, ops.top_k),
        *(*_MOVING, ops.scatter),
    )
}
