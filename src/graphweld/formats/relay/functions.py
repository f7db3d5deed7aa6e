"""Writing the nodes that hold regions: fusion groups as inner functions, branches, and loops as recursion."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphweld import ops
from graphweld.formats.relay.builder import RELAY, SIZE, TermBuilder, literal
from graphweld.formats.relay.terms import Block, Term, listed, parameters_text, tuple_of, type_text
from graphweld.formats.writing import group
from graphweld.ir import Dim, Node, TensorType
from graphweld.ir.types import BOOL, I64

_FLAG = TensorType((), BOOL)


def result_of(terms: Sequence[Term]) -> Term:
    return terms[0] if len(terms) == 1 else tuple_of(terms)


def _results(out: TermBuilder, node: Node, *parts: object) -> list[Term]:
    types = tuple(value.type for value in node.outputs)
    term = out.bound(Term(parts, types[0] if len(types) == 1 else types))
    return [term] if len(types) == 1 else out.fields(term)


def _is_inline(term: Term) -> bool:
    return len(term.parts) == 1 and isinstance(text := term.parts[0], str) and not text.startswith("%")


@RELAY.row(group)
def primitive(out: TermBuilder, node: Node, *operands: Term) -> list[Term]:
    with out.block() as body:
        parameters = {x: out.parameter(x.type) for x in operands if not _is_inline(x)}
        body.result = result_of(out.run(node.attrs["body"], [parameters.get(x, x) for x in operands]))
    header = f"fn ({parameters_text(parameters.values(), 'Primitive=1')}) -> {type_text(body.result.type)} "
    return _results(out, node, out.bound(Term((header, body))), "(", *listed(parameters), ")")


@RELAY.row(ops.branch)
def branch(out: TermBuilder, node: Node, flag: Term, *shared: Term) -> list[Term]:
    arms = []
    for key in ("then", "otherwise"):
        with out.block() as arm:
            arm.result = result_of(out.run(node.attrs[key], shared))
        arms.append(arm)
    return _results(out, node, "if (", flag, ") ", arms[0], " else ", arms[1])


def _recursion(
    out: TermBuilder, initial: Sequence[Term], flag: int, step: Callable[[list[Term]], list[Term]]
) -> list[Term]:
    """Applies `step` to the state for as long as the state's item `flag` holds."""
    name = f"%{out.names.fresh('loop')}"
    with out.block() as again:
        state = [out.parameter(x.type) for x in initial]
        again.result = Term((f"{name}(", *listed(step(state)), ")"))
    done = Block(result=tuple_of(state))
    body = Block(result=Term(("if (", state[flag], ") ", again, " else ", done)))
    header = f"(let {name} = fn ({parameters_text(state)}) -> {type_text(done.result.type)} "
    function = out.bound(Term((header, body, f"; {name})")))
    return out.fields(out.bound(Term((function, "(", *listed(initial), ")"), done.result.type)))


def _blank(out: TermBuilder, length: Dim, stack: TensorType) -> Term:
    return out.broadcast(literal(0, stack.dtype), (length, *stack.shape[1:]))


def _stored(out: TermBuilder, stacks: Sequence[Term], at: Term, rows: Sequence[Term]) -> list[Term]:
    return [out.call("scatter_nd", x.type, x, out.stack([at]), row, mode="update") for x, row in zip(stacks, rows)]


def _is_below(out: TermBuilder, count: Term, limit: Dim) -> Term:
    return out.call("less", _FLAG, count, out.size(limit))


@RELAY.row(ops.scan)
def scan(out: TermBuilder, node: Node, *operands: Term) -> list[Term]:
    length, carried = node.attrs["length"], node.attrs["carried"]
    sequences, fixed = operands[carried:][: node.attrs["scanned"]], operands[carried + node.attrs["scanned"] :]

    def step(state: list[Term]) -> list[Term]:
        _, count, *values = state
        at = out.call("subtract", SIZE, out.size(length - 1), count) if node.attrs["reverse"] else count
        rows = [
            out.call("take", TensorType(x.type.shape[1:], x.type.dtype), x, at, axis=0, mode="fast") for x in sequences
        ]
        results = out.run(node.attrs["body"], [at, *values[:carried], *rows, *fixed])
        stacks = _stored(out, values[carried:], at, results[carried:])
        count = out.call("add", SIZE, count, literal(1, I64))
        return [_is_below(out, count, length), count, *results[:carried], *stacks]

    zero = literal(0, I64)
    flag = literal(length > 0) if isinstance(length, int) else _is_below(out, zero, length)
    blanks = [_blank(out, length, stack.type) for stack in node.outputs[carried:]]
    return _recursion(out, [flag, zero, *operands[:carried], *blanks], 0, step)[2:]


def _carried_flag(node: Node) -> int | None:
    """Which carried value is the flag, in a loop that needs no count. Reading Relay gives such loops."""
    body, carried = node.attrs["body"], node.attrs["carried"]
    if node.attrs["limit"] is not None or len(node.outputs) > carried or body.use_counts()[body.params[0]]:
        return None
    pairs = list(zip(node.inputs, body.results))
    return pairs[1:].index(pairs[0]) if pairs[0] in pairs[1:] else None


@RELAY.row(ops.while_loop, when=lambda node: _carried_flag(node) is not None)
def plain_loop(out: TermBuilder, node: Node, _: Term, *operands: Term) -> list[Term]:
    carried = node.attrs["carried"]

    def step(state: list[Term]) -> list[Term]:
        return out.run(node.attrs["body"], [literal(0, I64), *state, *operands[carried:]])[1:]

    return _recursion(out, operands[:carried], _carried_flag(node) or 0, step)


@RELAY.row(
    ops.while_loop, when=lambda node: node.attrs["limit"] is not None or len(node.outputs) == node.attrs["carried"]
)
def counted_loop(out: TermBuilder, node: Node, flag: Term, *operands: Term) -> list[Term]:
    carried, limit, steps = node.attrs["carried"], node.attrs["limit"], node.attrs["symbol"]

    def limited(flag: Term, count: Term) -> Term:
        return flag if limit is None else out.call("logical_and", _FLAG, flag, _is_below(out, count, limit))

    def step(state: list[Term]) -> list[Term]:
        _, count, *values = state
        again, *results = out.run(node.attrs["body"], [count, *values[:carried], *operands[carried:]])
        stacks = _stored(out, values[carried:], count, results[carried:])
        count = out.call("add", SIZE, count, literal(1, I64))
        return [limited(again, count), count, *results[:carried], *stacks]

    zero, blanks = literal(0, I64), [_blank(out, limit, stack.type) for stack in node.outputs[carried:]]
    _, out.counts[steps], *values = _recursion(out, [limited(flag, zero), zero, *operands[:carried], *blanks], 0, step)
    return [*values[:carried], *(out.head(stack, 0, steps) for stack in values[carried:])]
