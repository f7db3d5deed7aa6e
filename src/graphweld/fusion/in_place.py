"""In-place updates: which scatters and loops may overwrite an operand, because nothing reads its old value later."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from graphweld import ops
from graphweld.constants import is_view
from graphweld.ir import Node, Region, Value


class Transposed(NamedTuple):
    base: Value
    axes: tuple[int, ...]


@dataclass
class InPlace:
    """For a region and those nested in it."""

    # The results that take over an operand's buffer, each as a transpose of the first value that the buffer held.
    results: dict[Value, Transposed] = field(default_factory=dict)
    carried: set[Value] = field(default_factory=set)  # the results of loops that need one buffer, not two
    # What is read from a buffer before it is overwritten. These must be materialized, or they would be read too late.
    early_reads: dict[Region, list[Value]] = field(default_factory=lambda: defaultdict(list))

    def analyse(self, region: Region, carried: Collection[Value] = ()) -> None:
        users: dict[Value, list[Node]] = defaultdict(list)
        for node in region.nodes:
            for value in node.inputs:
                users[value].append(node)
        times, kept = {node: at for at, node in enumerate(region.nodes)}, set(region.results)

        def readers_before(update: Node, operand: Value) -> list[Node] | None:
            """The other nodes that read the operand or a whole view of it. None unless all come before the update."""
            readers, pending = [], [untransposed(operand).base]
            while pending:
                if (value := pending.pop()) in kept or update.inputs.count(value) != (value is operand):
                    return None
                for user in reversed(users[value]):
                    if is_view(user) and user.op is not ops.slice:
                        pending.append(user.output)
                    elif times[user] > times[update] or _is_append(user):
                        return None
                    elif user is not update:
                        readers.append(user)
            return readers

        writable = set(carried)  # the values whose buffers belong to this region
        for node in region.nodes:
            for operand, result in self._updates(node):
                if untransposed(operand).base in writable and (readers := readers_before(node, operand)) is not None:
                    self.results[result] = self._first_in_buffer(operand)
                    self.early_reads[region] += [value for reader in readers for value in reader.outputs]
                writable.add(result)

    def _updates(self, node: Node) -> Iterator[tuple[Value, Value]]:
        """Each operand that the node could update in place, with its new value."""
        if node.op is ops.scatter and not _is_append(node):
            yield node.inputs[0], node.output
        elif node.op in (ops.scan, ops.while_loop):
            body, count, flags = node.attrs["body"], node.attrs["carried"], int(node.op is ops.while_loop)
            params = body.params[1 : 1 + count]
            self.analyse(body, params)
            for operand, result, old, new in zip(node.inputs[flags:], node.outputs, params, body.results[flags:]):
                if new is not old and self._first_in_buffer(new) == untransposed(old):
                    self.carried.add(result)
                    yield operand, result
        else:
            for region in node.regions.values():
                self.analyse(region)

    def _first_in_buffer(self, value: Value) -> Transposed:
        base, axes = untransposed(value)
        first, inner = self.results.get(base) or untransposed(base)
        return Transposed(first, tuple(inner[axis] for axis in axes))


def untransposed(value: Value) -> Transposed:
    """A scatter indexes the leading axes, so an update along another axis stands between transposes."""
    if transpose := value.made_by(ops.transpose):
        return Transposed(transpose.inputs[0], tuple(transpose.attrs["axes"]))
    return Transposed(value, tuple(range(value.rank)))


def _is_append(node: Node) -> bool:
    return node.op is ops.scatter and node.attrs["kind"] == "append"
