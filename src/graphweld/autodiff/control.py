"""Derivatives of branches and loops. A loop stacks what it saves, and a scan in the other direction reads it back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphweld import ops
from graphweld.autodiff.accumulators import Accumulators
from graphweld.autodiff.activity import loop_dependence
from graphweld.autodiff.partitioning import Partition, split
from graphweld.autodiff.rules.table import zeros_like
from graphweld.autodiff.tape import RECORDERS, Pullback
from graphweld.ir import Builder, Dim, Node, Region, Value, current
from graphweld.ir.copying import copy_node, inline


def _record_branch(
    node: Node, operands: Sequence[Value], sources: Sequence[int], targets: Sequence[int]
) -> tuple[Sequence[Value], Pullback]:
    arms = {key: split(region, [at - 1 for at in sources], targets) for key, region in node.regions.items()}
    count = len(node.outputs)

    def forward(arm: Partition) -> Region:
        """Both arms return what either saves, with zeros for the other's."""
        with Builder() as builder:
            results = inline(arm.forward, [builder.parameter(param.type) for param in arm.forward.params])
            saved = [results[count:] if each is arm else map(zeros_like, each.saved) for each in arms.values()]
            return builder.finish([*results[:count], *saved[0], *saved[1]])

    outputs = copy_node(node, operands, **{key: forward(arm) for key, arm in arms.items()})
    middle = count + len(arms["then"].saved)

    def pull_back(seeds: Mapping[int, Value]) -> dict[int, Value]:
        cotangents = [_seed(seeds, at, outputs[at]) for at in targets]
        gradients = ops.branch(
            operands[0],
            lambda: inline(arms["then"].backward, [*operands[1:], *outputs[count:middle], *cotangents]),
            lambda: inline(arms["otherwise"].backward, [*operands[1:], *outputs[middle:], *cotangents]),
        )
        return dict(zip(sources, gradients))

    return outputs[:count], pull_back


class _Loop:
    """A scan or a while loop. Positions are those of the body's parameters and results unless they say otherwise."""

    def __init__(self, node: Node, operands: Sequence[Value], sources: Sequence[int], targets: Sequence[int]) -> None:
        body, carried = node.attrs["body"], node.attrs["carried"]
        # A while loop's flag is its first operand, and its body's first result.
        self.flags = flags = int(node.op is ops.while_loop)
        self.length: Dim = node.attrs["symbol" if flags else "length"]
        self.reverse = node.attrs.get("reverse", False)
        self.arguments = dict(enumerate(operands[flags:], 1))
        self.scanned = range(1 + carried, 1 + carried + node.attrs.get("scanned", 0))
        self.invariant = range(self.scanned.stop, len(body.params))

        self.wanted = [at + 1 - flags for at in sources]
        dependence = loop_dependence(node)
        useful = set().union(*(dependence[at + flags] for at in targets))
        self.states = [
            k for k in range(carried) if 1 + k in useful and set(self.wanted).intersection(dependence[k + flags])
        ]
        self.rows = [at for at in targets if at >= carried]  # positions among the node's results
        self.sources = [1 + k for k in self.states] + [at for at in self.wanted if at > carried]
        parts = split(body, self.sources, [at + flags for at in (*self.states, *self.rows)], self.invariant)
        self.backward = parts.backward

        read, params = parts.backward.use_counts(), parts.forward.params
        history = [param for param in params[1 : 1 + carried] if read[param]]
        outputs = copy_node(node, operands, body=replace(parts.forward, results=(*parts.forward.results, *history)))
        self.results = outputs[: len(node.outputs)]
        self.tape = dict(zip([*parts.saved, *history], outputs[len(node.outputs) :]))
        self.tape |= {params[at]: self.arguments[at] for at in self.scanned if read[params[at]]}

    def pull_back(self, seeds: Mapping[int, Value]) -> dict[int, Value]:
        body, count = self.backward, len(self.states)
        seeded = body.params[len(body.params) - count - len(self.rows) :]
        sequences = self.tape | {
            param: _seed(seeds, at, self.results[at]) for param, at in zip(seeded[count:], self.rows)
        }
        gradients = dict(zip(self.sources, body.results))
        totals = Accumulators(body, sequences)
        sums = {at: totals.total(gradients[at], self.arguments[at]) for at in self.sources if at in self.invariant}
        rows = [at for at in self.sources if at in self.scanned]
        stacked = list({**dict.fromkeys(gradients[at] for at in rows), **totals.stacked})
        body = replace(body, results=(*body.results[:count], *totals.carried, *stacked)).pruned()

        def step(number: Value, carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            known = {body.params[0]: number, **dict(zip(sequences, slices)), **dict(zip(seeded[:count], carried))}
            known |= {body.params[at]: self.arguments[at] for at in self.invariant}
            results = inline(body, [known.get(param, param) for param in body.params])  # the rest are never read
            running = [total + term for total, term in zip(carried[count:], results[count:])]
            return [*results[:count], *running], results[len(carried) :]

        initial = [*(_seed(seeds, k, self.results[k]) for k in self.states), *map(zeros_like, totals.carried)]
        current().reserve_symbols(body)
        final, stacks = ops.scan(step, self.length, initial, list(sequences.values()), reverse=not self.reverse)
        totals.sums.update(zip(totals.carried, final[count:]))
        totals.stacks.update(zip(stacked, stacks))
        found = dict(zip(self.sources, final[:count])) | {at: totals.stacks[gradients[at]] for at in rows}
        found |= {at: build() for at, build in sums.items()}
        return {at - 1 + self.flags: found[at] for at in self.wanted if at in found}


def _record_loop(
    node: Node, operands: Sequence[Value], sources: Sequence[int], targets: Sequence[int]
) -> tuple[Sequence[Value], Pullback]:
    loop = _Loop(node, operands, sources, targets)
    return loop.results, loop.pull_back


def _seed(seeds: Mapping[int, Value], at: int, result: Value) -> Value:
    return seeds[at] if at in seeds else zeros_like(result)


RECORDERS.update({ops.branch: _record_branch, ops.scan: _record_loop, ops.while_loop: _record_loop})
