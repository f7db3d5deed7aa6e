"""A whole sequence in one call: the graph of one frame, in a loop that holds only what must be there.

steady nodes
for each block of frames:
    head, batched        all that does not depend on the state
    for each frame:
        recurrence
    tail, batched        all that the state does not depend on
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.ir import Builder, Dim, Expr, Graph, Node, Region, TensorType, Value, current, dims
from graphweld.ir.copying import copy_node
from graphweld.ir.types import I64
from graphweld.passes.batching import batched, can_batch

_BLOCK_BYTES = 256 << 10  # of a block's largest tensor, so that a few of them stay in the second-level cache
_FEWEST_FRAMES, _MOST_FRAMES = 16, 256  # fewer would not repay reading the weights, and more gain nothing
_MOST_BLOCK_BYTES = 16 << 20  # a frame this large repays its weights alone
_SMALL = 4096  # elements, which cost next to nothing to keep for the tail
_ASSUMED_SIZE = 64  # of a variable dimension


def over_frames(graph: Graph, sequences: Collection[str]) -> Graph:
    """The graph, which is made of primitives, run once for each row of the inputs in `sequences`.

    Those and the outputs gain a leading axis. Written inputs pass from each frame to the next.
    """
    params = dict(zip(graph.input_names, graph.body.params))
    count = len(graph.output_names)
    frame = _Frame(
        rows=[params[name] for name in sequences],
        state=[params[name] for name in graph.written],
        outputs=graph.body.results[:count],
        updates=graph.body.results[count:],
    )
    frame.divide(graph.body)
    for name, value in zip(graph.output_names, frame.outputs):
        if not frame.local_sizes.isdisjoint(_symbols(value.shape)):
            problem = f"output {name!r} is {value.type}, whose size may differ from frame to frame"
            raise UnsupportedError(problem, remedy="Use `step`, or load the model without that output (outputs=).")
    taken = set(_symbols([value.shape for value in graph.body.params]))
    length = dims.symbol(next(name for n in range(len(taken) + 1) if (name := "frames" + "_" * n) not in taken))
    with Builder() as builder:
        builder.reserve_symbols(graph.body)
        values = {
            old: builder.parameter(TensorType((length, *old.shape), old.dtype) if name in sequences else old.type)
            for name, old in params.items()
        }
        return graph.with_body(builder.finish(frame.emit(values, length)))


@dataclass
class _Frame:
    rows: Sequence[Value]
    state: Sequence[Value]
    outputs: Sequence[Value]
    updates: Sequence[Value]
    steady: list[Node] = field(default_factory=list)
    head: list[Node] = field(default_factory=list)
    recurrence: list[Node] = field(default_factory=list)
    tail: list[Node] = field(default_factory=list)
    local_sizes: set[str] = field(default_factory=set)  # the symbols that each frame defines anew

    def divide(self, body: Region) -> None:
        steady, stateless = set(body.params) - {*self.rows, *self.state}, set(self.rows)
        batchable, rest = set(), []
        for node in body.nodes:
            is_regular = node.is_repeatable and self.local_sizes.isdisjoint(_sizes_in(node))
            if is_regular and steady.issuperset(node.inputs):
                self.steady.append(node)
                steady.update(node.outputs)
                continue
            if is_regular and can_batch(node, steady):
                batchable.add(node)
            if node in batchable and all(value in steady or value in stateless for value in node.inputs):
                self.head.append(node)
                stateless.update(node.outputs)
            else:
                rest.append(node)
                self.local_sizes.update(_symbols(node.attrs.get("symbol")))
        needed = set(self.updates)
        for node in reversed(rest):
            if node in batchable and needed.isdisjoint(node.outputs):
                self.tail.append(node)
            else:
                self.recurrence.append(node)
                needed.update(node.inputs)
        self.recurrence, self.tail = self.recurrence[::-1], self.tail[::-1]
        # Keeping a large state for the tail costs more than batching saves, unless larger weights are read there.
        weights = [x for node in self.tail if node.op in (ops.matmul, ops.conv) for x in node.inputs if x in steady]
        if sum(map(_elements, self._kept())) > max(_SMALL, sum(map(_elements, weights))):
            self.recurrence, self.tail = rest, []

    def _kept(self) -> list[Value]:
        """What the inner loop stacks."""
        inside = {*self.state, *_made_by(self.recurrence)}
        return [value for value in dict.fromkeys([*_read_by(self.tail), *self.outputs]) if value in inside]

    def _block(self) -> int:
        values = [*self.rows, *_made_by(self.head), *self._kept(), *_made_by(self.tail)]
        largest = max([1, *(_elements(value) * value.dtype.itemsize for value in values)])
        frames = min(max(_BLOCK_BYTES // largest, _FEWEST_FRAMES), _MOST_FRAMES, _MOST_BLOCK_BYTES // largest)
        return max(frames, 1)

    def emit(self, values: dict[Value, Value], length: Dim) -> list[Value]:
        """The stacked outputs, then the last state."""
        _run(self.steady, values)
        block = self._block()

        def run_block(number: Value, state: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
            first = number * block
            start = ops.define_size(first, length)
            frames = ops.define_size(ops.minimum(ops.scalar(length, I64) - first, block), block)
            many = values | {row: ops.narrow(values[row], 0, start, frames) for row in self.rows}
            _run(self.head, many, frames)
            state = self._recur(state, many, frames)
            _run(self.tail, many, frames)
            outputs = [ops.broadcast(many[value], (frames, *value.shape)) for value in self.outputs]
            return state, [ops.pad(x, [(0, block - frames), *[(0, 0)] * (x.rank - 1)]) for x in outputs]

        blocks = dims.ceil_div(length, block)
        state, stacks = ops.scan(run_block, blocks, [values[value] for value in self.state])
        return [*(ops.narrow(ops.reshape(x, (blocks * block, *x.shape[2:])), 0, 0, length) for x in stacks), *state]

    def _recur(self, state: list[Value], many: dict[Value, Value], frames: Dim) -> list[Value]:
        """Runs one block's inner loop, and adds what it stacks to `many`."""
        stateless, kept = {*self.rows, *_made_by(self.head)}, self._kept()
        fed = [value for value in dict.fromkeys([*_read_by(self.recurrence), *self.updates]) if value in stateless]

        def run_frame(_: Value, carried: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            one = many | dict(zip([*self.state, *fed], [*carried, *rows]))
            _run(self.recurrence, one)
            return [one[value] for value in self.updates], [one[value] for value in kept]

        state, stacks = ops.scan(run_frame, frames, state, [many[value] for value in fed])
        many |= zip(kept, stacks)
        return state


def _run(nodes: Iterable[Node], values: dict[Value, Value], frames: Dim | None = None) -> None:
    """Copies nodes, for one frame or for many."""
    for node in nodes:
        operands = [values[value] for value in node.inputs]
        with current().at(node.origin):
            values |= zip(
                node.outputs, copy_node(node, operands) if frames is None else batched(node, operands, frames)
            )


def _made_by(nodes: Iterable[Node]) -> Iterator[Value]:
    return (value for node in nodes for value in node.outputs)


def _read_by(nodes: Iterable[Node]) -> Iterator[Value]:
    return (value for node in nodes for value in node.inputs)


def _elements(value: Value) -> Any:
    return dims.substitute(value.type.size, dict.fromkeys(_symbols(value.shape), _ASSUMED_SIZE))


def _sizes_in(node: Node) -> Iterator[str]:
    for inner in (node, *(inner for region in node.regions.values() for inner in region.walk())):
        yield from _symbols([*inner.attrs.values(), *(value.shape for value in inner.inputs)])


def _symbols(item: Any) -> Iterator[str]:
    if isinstance(item, Expr):
        yield from item.symbols
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _symbols(part)
