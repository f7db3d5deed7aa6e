"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import Error, GraphError, UnsupportedError
from graphweld.formats.known import known
from graphweld.formats.onnx.operations.sequences import Appended, Rows
from graphweld.formats.onnx.operations.table import Subgraph, rule
from graphweld.formats.onnx.sizes import deciding_sizes
from graphweld.formats.tables import Raw
from graphweld.ir import Builder, Dim, TensorType, Value, current, dims
from graphweld.ir.types import I64

_MOST_UNROLLED = 1024  # steps of a loop whose values change shape, which only unrolling can follow
_ENDLESS = 2**31 - 1  # exporters write a while loop as a trip count of at least this


@rule("If")
def if_else(cond: Value, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if (decided := known(cond)) is not None:
        return tuple((then_branch if decided.item() else else_branch)())
    failures: dict[Subgraph, GraphError] = {}

    def tensors(branch: Subgraph) -> list[Value]:
        try:
            results = branch()
        except GraphError as error:
            failures[branch] = error
            raise
        if not all(isinstance(result, Value) for result in results):
            problem = "an If that depends on data cannot give a sequence or an empty optional"
            raise UnsupportedError(problem, remedy="Fix the inputs that its condition comes from, with weights=.")
        return results

    try:
        return tuple(ops.branch(cond, lambda: tensors(then_branch), lambda: tensors(else_branch)))
    except GraphError as error:
        if not failures:
            names = " and ".join(deciding_sizes(cond))
            fix = f"the size {names} with shapes= or --shape" if names else "what it comes from with weights="
            raise UnsupportedError(error.problem, remedy=f"To decide the condition while reading, fix {fix}.") from None
        # These shapes do not fit one branch, so only a run that takes it has to fail.
        other, holds = (else_branch, ~cond) if then_branch in failures else (then_branch, cond)
        ops.check(holds, f"the inputs choose a branch that their shapes do not fit ({error.problem})")
        return tuple(other())


@rule("Loop")
def loop(M: Value | None = None, cond: Value | None = None, *initial: Raw, body: Subgraph) -> tuple[Any, ...]:
    """Tensors are carried, and what is appended to an empty sequence is stacked. Any other loop is unrolled."""
    limit, true = None if M is None else _trip_count(M), ops.constant(True)
    tensors = [x for x in initial if isinstance(x, Value)]

    def advance(step: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        values = iter(carried)
        again, *results = body(step, true, *(next(values) if isinstance(x, Value) else Appended() for x in initial))
        following = [new for old, new in zip(initial, results) if isinstance(old, Value)]
        appended = [ops.stack(new.items, 0) for old, new in zip(initial, results) if not isinstance(old, Value)]
        return true if cond is None else again, following, [*appended, *results[len(initial) :]]

    with Builder(current()) as trial:
        try:
            again, following, rows = advance(
                trial.parameter(TensorType((), I64)), [trial.parameter(x.type) for x in tensors]
            )
            is_regular = all(map(_keeps_shape, tensors, following)) and not _sized_inside(trial, rows)
        except (Error, AttributeError):  # it reads a sequence, which unrolling allows; any other fault will recur
            if len(tensors) == len(initial):
                raise
            is_regular = False
        is_regular = is_regular and all(isinstance(x, Value) or x == [] for x in initial)
        is_counted = is_regular and (cond is None or (_holds(cond) and _holds(again)))
    if not is_regular:
        return _unrolled(body, limit, cond, initial)
    if is_counted and limit is not None:
        finals, stacks = ops.scan(lambda step, carried, _: advance(step, carried)[1:], limit, tensors)
    else:
        finals, stacks = ops.while_loop(advance, cond or true, tensors, limit)
    carried = [finals.pop(0) if isinstance(x, Value) else _as_sequence(stacks.pop(0)) for x in initial]
    return *carried, *stacks


def _as_sequence(stack: Value) -> Rows:
    steps, each, *shape = stack.shape
    return Rows(ops.reshape(stack, (steps * each, *shape)))


def _sized_inside(builder: Builder, rows: Sequence[Value]) -> bool:
    """Whether the rows may differ in shape from step to step."""
    inner = {str(node.attrs["symbol"]) for node in builder.nodes if "symbol" in node.attrs}
    return any(dims.symbols(size) & inner for row in rows for size in row.shape)


def _trip_count(M: Value) -> Dim | None:
    if (array := known(M)) is None:
        return ops.define_size(ops.maximum(M, 0))
    return None if dims.proves(array.item() - _ENDLESS) else dims.maximum(array.item(), 0)


def _holds(flag: Value) -> bool:
    return (array := known(flag)) is not None and bool(array.item())


def _keeps_shape(old: Any, new: Any) -> bool:
    if not isinstance(old, Value) or not isinstance(new, Value) or old.rank != new.rank:
        return False
    return not any(dims.proves(a - b - 1) or dims.proves(b - a - 1) for a, b in zip(old.shape, new.shape))


def _unrolled(body: Subgraph, limit: Dim | None, cond: Value | None, initial: Sequence[Any]) -> tuple[Any, ...]:
    carried, again = list(initial), cond
    rows: list[list[Value]] = []
    for step in range(_MOST_UNROLLED + 1):
        flag = True if cond is None or again is None else known(again)
        if flag is None or not isinstance(limit, int | None):
            break
        if step == limit or not flag:
            return *carried, *(ops.stack(column, 0) for column in zip(*rows))
        again, *results = body(ops.scalar(step, I64), ops.constant(True), *carried)
        carried = results[: len(initial)]
        rows.append(results[len(initial) :])
    raise UnsupportedError(
        f"a Loop that reads a sequence or changes a shape needs a known number of steps, up to {_MOST_UNROLLED}",
        remedy="Fix the sizes and inputs that decide it, or collect what grows as a scan output.",
    )


@rule("Scan")
def scan(
    *inputs: Value | None,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    opset: int,
) -> tuple[Value, ...]:
    if opset < 9:
        raise UnsupportedError("the batched Scan of opset 8 is not supported", remedy="Export with a later opset.")
    tensors = [x for x in inputs if x is not None]
    count = len(tensors) - num_scan_inputs

    def step(_: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*carried, *rows)
        return results[:count], results[count:]

    def directed(xs: Sequence[Value], backward: list[int] | None) -> list[Value]:
        return [ops.flip(x, 0) if flag else x for x, flag in zip(xs, backward or [0] * len(xs), strict=True)]

    axes = scan_input_axes or [0] * num_scan_inputs
    sequences = directed([ops.move_axis(x, axis, 0) for x, axis in zip(tensors[count:], axes)], scan_input_directions)
    finals, stacks = ops.scan(step, sequences[0].shape[0], tensors[:count], sequences)
    stacks, axes = directed(stacks, scan_output_directions), scan_output_axes or [0] * len(stacks)
    return *finals, *(ops.move_axis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True))
