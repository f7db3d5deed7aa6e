"""A weight keeps its name only while binding that name still changes every use of it."""

from __future__ import annotations

from collections import Counter

from graphweld import ops
from graphweld.ir import Region, Value
from graphweld.passes.rewriter import Rewrites


def stale_names(before: Region, after: Region) -> Rewrites:
    """Takes the name from each constant of `after` of which some use has been folded into something else."""
    old, new = _uses_by_name(before), _uses_by_name(after)
    return {
        node: lambda node: ops.constant(node.attrs["value"])
        for node in after.nodes
        if node.op is ops.constant and old[node.attrs["name"]] != new[node.attrs["name"]]
    }


def _uses_by_name(region: Region) -> Counter[str | None]:
    """For each name, the number of ways in which its constant reaches a result or meets a value that is not known."""
    fixed: set[Value] = set()
    for node in region.nodes:
        if node.op is not ops.missing and fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
    ways = Counter(region.results)
    for node in reversed(region.nodes):
        onward = sum(ways[value] for value in node.outputs) if fixed.issuperset(node.inputs) and node.outputs else 1
        for value in node.inputs:
            ways[value] += onward
    named = (node for node in region.nodes if node.op is ops.constant and node.attrs["name"] is not None)
    return Counter({node.attrs["name"]: ways[node.output] for node in named})
