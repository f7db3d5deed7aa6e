"""Substitutes for checks, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.writing.substitutes.table import substitute
from graphweld.ir import Node, Value
from graphweld.ir.copying import inline
from graphweld.ir.types import FLOATS, I64


@substitute(ops.require)
def _unchecked(node: Node, *operands: Value) -> Sequence[Value]:
    """Sizes that do not fit are left to the operations that meet them."""
    return ()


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


def is_counting(node: Node) -> bool:
    """Whether a scan only counts up, with no sequences to take rows from."""
    return not node.attrs["scanned"] and not node.attrs["reverse"]


def by_counting(node: Node, *operands: Value) -> Sequence[Value] | None:
    """For a dialect whose loops only count up: the body looks up its rows by itself."""
    if is_counting(node):
        return None
    length, count, reverse = node.attrs["length"], node.attrs["carried"], node.attrs["reverse"]
    end = count + node.attrs["scanned"]

    def step(number: Value, carried: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        at = ops.sub(length - 1, number) if reverse else number
        rows = [ops.gather(x, [at]) for x in operands[count:end]]
        results = inline(node.attrs["body"], [at, *carried, *rows, *operands[end:]])
        return results[:count], results[count:]

    final, stacks = ops.scan(step, length, operands[:count])
    return [*final, *(ops.flip(x, 0) if reverse else x for x in stacks)]
