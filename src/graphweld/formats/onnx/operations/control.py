"""Branches and loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import Error, GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.common.loops import changes_size
from graphweld.formats.common.sizes import defined_sizes
from graphweld.formats.known import known
from graphweld.formats.onnx.operations.batched_scan import batched_scan
from graphweld.formats.onnx.operations.sequences import Appended, Rows
from graphweld.formats.onnx.operations.shapes import short_slices
from graphweld.formats.onnx.operations.table import Subgraph, rule
from graphweld.formats.onnx.sizes import deciding_sizes, margin
from graphweld.formats.tables import Raw
from graphweld.ir import Builder, Dim, TensorType, Value, current, dims
from graphweld.ir.builder import holds
from graphweld.ir.types import I64

_MOST_UNROLLED = 1024  # steps of a loop that only unrolling can follow
_SHORT = 64  # steps of a loop whose values change size, up to which unrolling is worth the fixed shapes that it gives
_ENDLESS = 2**31 - 1  # exporters write a while loop as a trip count of at least this


@rule("If")
def if_else(cond: Value, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if (decided := known(cond)) is not None:
        return tuple((then_branch if decided.item() else else_branch)())
    if (condition := margin(cond)) is not None and (holds(condition) or holds(-1 - condition)):
        return tuple((then_branch if holds(condition) else else_branch)())
    failures: dict[Subgraph, GraphError] = {}
    ranks: dict[Subgraph, int] = {}

    def tensors(branch: Subgraph) -> list[Value]:
        try:
            results = branch()
        except GraphError as error:
            failures[branch] = error
            raise
        if not all(isinstance(result, Value) for result in results):
            problem = "an If that depends on data cannot give a sequence or an empty optional"
            raise UnsupportedError(problem, remedy="Fix the inputs that its condition comes from, with weights=.")
        ranks[branch] = sum(result.rank for result in results)
        return results

    try:
        return tuple(ops.branch(cond, lambda: tensors(then_branch), lambda: tensors(else_branch)))
    except GraphError as error:
        if failures:  # these shapes do not fit one branch, so only a run that takes it has to fail
            is_then = else_branch in failures
            problem = f"the inputs choose a branch that their shapes do not fit ({error.problem})"
        elif condition is not None and len(set(ranks.values())) == 2:
            # PyTorch writes `squeeze` of a variable axis so, and its author expected that axis to go.
            is_then = ranks[then_branch] < ranks[else_branch]
            problem = "a rank depends on a size; for the other branch of this If, fix that size with sizes= or --size"
        else:
            names = " and ".join(deciding_sizes(cond))
            fix = f"the size {names} with sizes= or --size" if names else "what it comes from with weights="
            raise UnsupportedError(error.problem, remedy=f"To decide the condition while reading, fix {fix}.") from None
    if condition is None:
        ops.check(cond if is_then else ~cond, problem)
    else:
        ops.require(condition if is_then else -1 - condition, problem)
    return tuple((then_branch if is_then else else_branch)())


@rule("Loop")
def loop(M: Value | None = None, cond: Value | None = None, *initial: Raw, body: Subgraph) -> tuple[Any, ...]:
    """Tensors are carried, and what is appended to an empty sequence is stacked.

    A loop that does more with a sequence is unrolled. So is a short one that changes a shape, if its steps are known.
    """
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
            local = defined_sizes(trial)
            is_regular = all(isinstance(new, Value) and new.rank == old.rank for old, new in zip(tensors, following))
            is_regular = is_regular and not any(dims.symbols(size) & local for row in rows for size in row.shape)
        except (Error, AttributeError):  # it reads a sequence, which unrolling allows; any other fault will recur
            if len(tensors) == len(initial):
                raise
            is_regular = False
        is_regular = is_regular and all(isinstance(x, Value) or x == [] for x in initial)
        is_counted = is_regular and (cond is None or (_holds(cond) and _holds(again)))
        is_decided = is_regular and isinstance(limit, int | None) and (cond is None or known(again) is not None)
    if not is_regular:
        return _unrolled(body, limit, cond, initial)
    if any(changes_size(a, b, local) for old, new in zip(tensors, following) for a, b in zip(old.shape, new.shape)):
        is_short = is_counted and isinstance(limit, int) and 0 < limit <= _SHORT
        if is_short or (is_decided and len(tensors) < len(initial)):  # a sequence's items may then differ in size
            return _unrolled(body, limit, cond, initial)
        try:
            finals, stacks = _growing(lambda: common.while_loop(advance, cond or true, tensors, limit))
        except UnsupportedError:  # the body needs fixed sizes
            if not is_decided:
                raise
            return _unrolled(body, limit, cond, initial)
    elif is_counted and limit is not None:
        finals, stacks = ops.scan(lambda step, carried, _: advance(step, carried)[1:], limit, tensors)
    else:
        finals, stacks = ops.while_loop(advance, cond or true, tensors, limit)
    carried = [finals.pop(0) if isinstance(x, Value) else _as_sequence(stacks.pop(0)) for x in initial]
    return *carried, *stacks


def _growing(trace: Callable[[], tuple[list[Value], list[Value]]]) -> tuple[list[Value], list[Value]]:
    with contextlib.suppress(GraphError, UnsupportedError), short_slices():  # the body may need their widths fixed
        return trace()
    return trace()


def _as_sequence(stack: Value) -> Rows:
    steps, each, *shape = stack.shape
    return Rows(ops.reshape(stack, (steps * each, *shape)))


def _trip_count(M: Value) -> Dim | None:
    if (array := known(M)) is None:
        return ops.define_size(ops.maximum(M, 0))
    return None if dims.proves(array.item() - _ENDLESS) else dims.maximum(array.item(), 0)


def _holds(flag: Value) -> bool:
    return (array := known(flag)) is not None and bool(array.item())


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
        f"a Loop that reads a sequence or changes a rank needs a known number of steps, up to {_MOST_UNROLLED}",
        remedy="Fix the sizes and inputs that decide it, with sizes= and weights=.",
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
    directions: list[int] | None = None,
    opset: int,
) -> tuple[Value, ...]:
    if opset < 9:
        return batched_scan(inputs, body, num_scan_inputs, directions)
    if directions is not None:
        raise UnsupportedError("since opset 9, Scan has no directions", remedy="Use scan_input_directions.")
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
