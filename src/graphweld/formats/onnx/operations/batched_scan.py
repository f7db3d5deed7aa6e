"""The Scan of opset 8, whose operands all have a batch as their first axis."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.onnx.operations.table import Subgraph
from graphweld.ir import Value
from graphweld.ir.types import I64


def batched_scan(
    inputs: Sequence[Value | None], body: Subgraph, scanned: int, directions: Sequence[int] | None
) -> tuple[Value, ...]:
    """The first input may hold each item's length. After that many steps its state stays, and its rows are zeros."""
    tensors = [x for x in inputs[1:] if x is not None]
    count, (batch, steps, *_) = len(tensors) - scanned, tensors[-1].shape
    lengths = ops.cast(inputs[0], I64) if inputs[0] else ops.broadcast(ops.scalar(steps, I64), [batch])
    ops.check((lengths >= 0) & (lengths <= steps), "sequence_lens must be from 0 to the length of the sequences")

    def item(_: Value, __: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        length, *own = rows

        def step(at: Value, states: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            forward = ops.maximum(ops.minimum(at, length - 1), 0)  # so that the body never sees the padding
            places = [ops.maximum(length - 1 - at, 0) if back else forward for back in directions or [0] * scanned]
            results = body(*states, *(ops.take(x, place, 0) for x, place in zip(own[count:], places, strict=True)))
            following = [ops.select(at < length, new, old) for new, old in zip(results, states)]
            return following, [ops.select(at < length, row, 0) for row in results[count:]]

        finals, stacks = ops.scan(step, steps, own[:count])
        return [], [*finals, *stacks]

    return tuple(ops.scan(item, batch, [], [lengths, *tensors])[1])
