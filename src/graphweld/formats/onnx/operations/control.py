"""Branches and loops, and the sequences and optionals that exist only while reading."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import recipes
from graphweld.formats.known import known
from graphweld.formats.onnx.operations.table import Subgraph, rule
from graphweld.formats.onnx.sizes import deciding_sizes, sizes
from graphweld.formats.tables import Raw
from graphweld.ir import Builder, Dim, Value, current, dims
from graphweld.ir.types import BOOL, I64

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
    count, true = len(initial), ops.constant(True)
    limit = None if M is None else _trip_count(M)
    with Builder(current()) as trial:
        probe = [trial.parameter(x.type) if isinstance(x, Value) else x for x in (ops.scalar(0, I64), *initial)]
        again, *results = body(probe[0], true, *probe[1:])
        is_counted = limit is not None and (cond is None or (_holds(cond) and _holds(again)))
    if not all(_keeps_shape(old, new) for old, new in zip(initial, results)):
        return _unrolled(body, limit, cond, initial)

    def counted(step: Value, carried: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(step, true, *carried)[1:]
        return results[:count], results[count:]

    def conditional(step: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        again, *results = body(step, true, *carried)
        return true if cond is None else again, results[:count], results[count:]

    if is_counted and limit is not None:
        finals, stacks = ops.scan(counted, limit, initial)
    else:
        finals, stacks = ops.while_loop(conditional, true if cond is None else cond, initial, limit)
    return *finals, *stacks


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
    carried, rows, again = list(initial), [], cond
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
        f"a Loop that carries a sequence or a changing shape needs a known number of steps, up to {_MOST_UNROLLED}",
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


@rule("SequenceEmpty")
def sequence_empty(dtype: int = 1) -> list[Value]:
    return []


@rule("SequenceConstruct")
def sequence_construct(*inputs: Value) -> list[Value]:
    return list(inputs)


@rule("SequenceLength")
def sequence_length(sequence: list[Value]) -> Value:
    return ops.scalar(len(sequence), I64)


@rule("SequenceAt")
def sequence_at(sequence: list[Value], position: Value) -> Value:
    if (place := known(position)) is not None:
        return sequence[place.item()]
    return ops.take(ops.stack(sequence, 0), ops.wrap_index(ops.reshape(position, ()), len(sequence)), 0)


@rule("SequenceInsert")
def sequence_insert(sequence: list[Value], tensor: Value, position: int | None = None) -> list[Value]:
    place = len(sequence) if position is None else position
    if abs(place) > len(sequence):
        raise GraphError(f"a sequence of {len(sequence)} tensors has no position {place}")
    return [*sequence[:place], tensor, *sequence[place:]]


@rule("SequenceErase")
def sequence_erase(sequence: list[Value], position: int = -1) -> list[Value]:
    rest = list(sequence)
    del rest[position]
    return rest


@rule("SequenceMap")
def sequence_map(first: list[Value], *others: Value, body: Subgraph, outputs: int) -> tuple[list[Value], ...]:
    rows = [body(x, *(it[at] if isinstance(it, list) else it for it in others)) for at, x in enumerate(first)]
    return tuple([row[at] for row in rows] for at in range(outputs))


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: list[Value], axis: int, new_axis: int = 0) -> Value:
    return (ops.stack if new_axis else ops.concat)(sequence, axis)


@rule("SplitToSequence")
def split_to_sequence(input: Value, split: Value | None = None, axis: int = 0, keepdims: int = 1) -> list[Value]:
    if split is not None and split.rank:
        return ops.split(input, axis, sizes(split))
    each = 1 if split is None else recipes.fixed(sizes(split)[0])
    parts = [ops.slice_range(input, axis, at, at + each) for at in range(0, recipes.fixed(input.shape[axis]), each)]
    return parts if keepdims or split is not None else [ops.squeeze(part, axis) for part in parts]


@rule("Optional")
def optional(input: Raw = None, type: Raw = None) -> Any:
    return input


@rule("OptionalHasElement")
def optional_has_element(input: Raw = None) -> Value:
    return ops.constant(input is not None, BOOL)


@rule("OptionalGetElement")
def optional_get_element(input: Raw = None) -> Any:
    if input is None:
        raise GraphError("the optional is empty")
    return input
