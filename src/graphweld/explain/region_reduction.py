"""Simpler things to put in the place of a branch or a loop: one arm, some of the steps, or part of a body."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from graphweld import ops
from graphweld.errors import Error
from graphweld.explain.subgraphs import Case, SubgraphExtractor, computes
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Builder, Graph, Node, Region, TensorType, Value, verify
from graphweld.ir.copying import inline, sized
from graphweld.ir.nodes import with_sizes
from graphweld.ir.types import I64


class _Edit:
    """A copy of a case with one node replaced. The replacement may add inputs and outputs."""

    def __init__(self, case: Case, node: Node, sizes: dict[str, int] | None = None) -> None:
        self.case, self.node, self.sizes = case, node, sizes or {}
        self.builder = Builder()
        self.inputs = dict(case.inputs)
        self.outputs: dict[str, Value] = {}

    def give(self, like: Value, array: Array) -> Value:
        self.inputs[self._name(like)] = np.array(array, like.dtype, order="C")
        return self.builder.parameter(TensorType(array.shape, like.dtype))

    def expose(self, likes: Sequence[Value], values: Sequence[Value]) -> None:
        for like, value in zip(likes, values, strict=True):
            self.outputs[self._name(like)] = value

    def _name(self, like: Value) -> str:
        name = (like.node and like.node.origin.name) or "state"
        while name in self.inputs or name in self.outputs or name in self.case.graph.output_names:
            name += f"_{len(self.inputs) + len(self.outputs)}"
        return name

    def finish(self, replacement: Callable[[Sequence[Value]], Sequence[Value]]) -> Case | None:
        """None if the result is no graph, or does not run."""
        old, copy = self.case.graph, sized(self.sizes)
        try:
            with self.builder as builder:
                params = [builder.parameter(with_sizes(type, self.sizes)) for type in old.inputs.values()]
                results = inline(old.body, params, lambda x, ins: replacement(ins) if x is self.node else copy(x, ins))
                body = builder.finish([*results, *self.outputs.values()]).pruned()
            names = (*old.input_names, *(name for name in self.inputs if name not in old.input_names))
            case = Case(Graph(body, names, (*old.output_names, *self.outputs)), self.inputs)
            verify(case.graph)
            return SubgraphExtractor(case).cut(case.nodes)
        except Error:
            return None


class _Recorder(Interpreter):
    """Keeps some of a body's values from each time that it runs."""

    def __init__(self, sizes: dict[str, int], body: Region, wanted: Collection[Value]) -> None:
        super().__init__("default", dict(sizes), self._keep)
        self.body, self.wanted = body, set(wanted)
        self.history: list[dict[Value, Array]] = []

    def run(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        if region is self.body:
            self.history.append(dict(zip(region.params, arguments)))
        return super().run(region, arguments)

    def _keep(self, value: Value, array: Array) -> None:
        if value in self.wanted:
            self.history[-1][value] = array


class Branch:
    """A branch as it ran. The arm that was not taken can still be what a tool fails to read or compile."""

    def __init__(self, case: Case, node: Node) -> None:
        self.case, self.node, self.extractor = case, node, SubgraphExtractor(case)
        self.bodies: list[Region] = [node.attrs["then"], node.attrs["otherwise"]]
        self.arms = self.bodies if self.extractor.arrays[node.inputs[0]] else self.bodies[::-1]  # the taken one first

    def inlined(self, arm: Region) -> Case | None:
        return _Edit(self.case, self.node).finish(lambda operands: inline(arm, operands[1:]))

    def thinned(self, arm: Region, kept: Sequence[Node]) -> Case | None:
        """Still a branch. What `kept` reads from the rest of its arm comes from inputs."""
        edit, part, count = _Edit(self.case, self.node), _part(arm, kept), len(arm.results)
        fed, extra = part.params[len(arm.params) :], part.results[count:]

        def replacement(operands: Sequence[Value]) -> Sequence[Value]:
            recorder = _Recorder(self.extractor.sizes, arm, fed)
            recorder.run(arm, [self.extractor.arrays[value] for value in self.node.inputs[1:]])
            given = [edit.give(x, recorder.history[0][x]) for x in fed]

            def run(body: Region) -> Sequence[Value]:
                if body is arm:
                    return inline(part, [*operands[1:], *given])
                return [*inline(body, operands[1:]), *(ops.constant(np.zeros(x.shape, x.dtype)) for x in extra)]

            results = ops.branch(operands[0], lambda: run(self.bodies[0]), lambda: run(self.bodies[1]))
            edit.expose(extra, results[count:])
            return results[:count]

        return edit.finish(replacement) if all(x.type.is_static for x in (*fed, *extra)) else None


class Loop:
    """A loop as it ran. Any run of its `steps` can start from the values that were carried into it."""

    def __init__(self, case: Case, node: Node) -> None:
        self.case, self.node, self.extractor = case, node, SubgraphExtractor(case)
        self.body: Region = node.attrs["body"]
        self.flags = int(node.op is ops.while_loop)  # before the carried values, among operands and the body's results
        self.carried, self.scanned = node.attrs["carried"], node.attrs.get("scanned", 0)
        self.history = self._record(())
        self.steps = range(len(self.history))

    def unrolled(self, steps: range) -> Case | None:
        edit = self._edit()

        def replacement(operands: Sequence[Value]) -> Sequence[Value]:
            state, sequences, rest = self._operands(edit, operands, steps)
            rows = {}
            for at in map(self._number, steps):
                current = [ops.reshape(_rows(x, at, 1), x.shape[1:]) for x in sequences]
                state, rows[at] = self._results(inline(self.body, [ops.constant(at, I64), *state, *current, *rest]))
            columns = zip(*(rows[at] for at in sorted(rows)))
            stacks = [ops.concat([ops.reshape(x, (1, *x.shape)) for x in column], 0) for column in columns]
            return self._outputs(edit, steps, state, stacks, self._results(self.body.results)[1])

        return edit.finish(replacement)

    def shortened(self, steps: range, kept: Sequence[Node] | None = None) -> Case | None:
        """Still a loop. What `kept` reads from the rest of the body comes from sequences of the values that it had."""
        edit, body = self._edit(), self.body if kept is None else _part(self.body, kept)
        fed = body.params[len(self.body.params) :]
        history = self._record(fed) if fed else self.history
        rows = sorted(steps, key=self._number)
        first = self._number(rows[0])

        def replacement(operands: Sequence[Value]) -> Sequence[Value]:
            state, sequences, rest = self._operands(edit, operands, steps)
            sequences = [_rows(x, first, len(steps)) for x in sequences]
            sequences += [edit.give(x, np.stack([history[at][x] for at in rows])) for x in fed]

            def step(at: Value, state: list[Value], current: list[Value]) -> tuple[list[Value], list[Value]]:
                own, recorded = current[: self.scanned], current[self.scanned :]
                return self._results(inline(body, [at + first if first else at, *state, *own, *rest, *recorded]))

            state, stacks = ops.scan(step, len(steps), state, sequences, self.node.attrs.get("reverse", False))
            return self._outputs(edit, steps, state, stacks, self._results(body.results)[1])

        return edit.finish(replacement) if all(x.type.is_static for x in body.params + body.results) else None

    def _record(self, wanted: Collection[Value]) -> list[dict[Value, Array]]:
        recorder = _Recorder(self.extractor.sizes, self.body, wanted)
        recorder.run_node(self.node, [self.extractor.arrays[value] for value in self.node.inputs])
        return recorder.history

    def _number(self, step: int) -> int:
        return int(self.history[step][self.body.params[0]])

    def _edit(self) -> _Edit:
        return _Edit(self.case, self.node, {str(self.node.attrs["symbol"]): len(self.steps)} if self.flags else {})

    def _operands(self, edit: _Edit, operands: Sequence[Value], steps: range) -> tuple[list[Value], ...]:
        """The carried values, the sequences and the rest."""
        own, end = list(operands[self.flags :]), self.carried + self.scanned
        state = own[: self.carried]
        if steps.start:
            state = [edit.give(x, self.history[steps.start][x]) for x in self.body.params[1 : 1 + self.carried]]
        return state, own[self.carried : end], own[end:]

    def _results(self, results: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The carried values and the rows. A flag counts as a last row, so that what computes it stays."""
        end = self.flags + self.carried
        return list(results[self.flags : end]), [*results[end:], *results[: self.flags]]

    def _outputs(
        self, edit: _Edit, steps: range, state: list[Value], stacks: list[Value], rows: list[Value]
    ) -> list[Value]:
        """What later nodes see, with whole stacks as inputs. All results are outputs too, since readers may be gone."""
        old = self.node.outputs
        edit.expose([*old[: self.carried], *rows], [*state, *stacks])
        if steps != self.steps:
            stacks = [edit.give(x, self.extractor.arrays[x]) for x in old[self.carried :]]
        return [*state, *stacks][: len(old)]


def _part(body: Region, kept: Sequence[Node]) -> Region:
    """The body, with a parameter for each value that it now lacks and a result for each that has lost a reader."""
    dropped = {node for node in body.nodes if computes(node)}.difference(kept)
    nodes = tuple(node for node in body.nodes if node not in dropped)
    unread = {value for node in dropped for value in node.inputs}.difference(body.results)
    results = (*body.results, *(value for node in kept for value in node.outputs if value in unread))
    part = Region(body.params, nodes, results).pruned()
    fed = [value for value in part.use_counts() if value.node in dropped]
    return Region((*part.params, *fed), part.nodes, results)


def _rows(sequence: Value, first: int, count: int) -> Value:
    return ops.slice(sequence, [first] + [0] * (sequence.rank - 1), (count, *sequence.shape[1:]))
