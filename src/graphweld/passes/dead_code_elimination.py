"""Dead code elimination for the results and operands of branches and loops. The rewriter drops dead nodes itself.

>>> show(lambda x: ops.scan(lambda _, h, rows: ([-h[0], h[1] + h[0]], [h[1]]), 5, [x, ops.exp(x)])[0][0])
before: scan(x, exp(x), {neg(p1), add(p2, p1), p2})
after:  scan(x, {neg(p1)})
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from graphweld import ops
from graphweld.ir import Node, Region, Value
from graphweld.ir.copying import copy_node
from graphweld.passes.rewriter import Rewrites


def find_rewrites(region: Region) -> Rewrites:
    found: Rewrites = {}
    uses = region.use_counts()
    for node in region.nodes:
        for inner in node.regions.values():
            found |= find_rewrites(inner)
        if node.regions:
            wanted = {at for at, value in enumerate(node.outputs) if uses[value]}
            operands, outputs = _needed(node, wanted)
            if (len(operands), len(outputs)) != (len(node.inputs), len(node.outputs)):
                found[node] = partial(_trim, wanted=wanted)
    return found


def _offsets(node: Node) -> tuple[int, int, int]:
    """How many operands are flags, how many parameters count steps, and how many of a region's results are flags."""
    return int(node.op is not ops.scan), int(node.op is not ops.branch), int(node.op is ops.while_loop)


def _needed(node: Node, wanted: Collection[int]) -> tuple[list[int], list[int]]:
    """The positions of the operands and the outputs that must stay if the `wanted` outputs do."""
    flags, counters, _ = _offsets(node)
    carried, outputs = node.attrs.get("carried", 0), set(wanted)
    while True:
        read = {at for at in outputs if at < carried}
        for region in node.regions.values():
            uses = _keeping(node, region, sorted(outputs)).use_counts()
            read.update(at for at, param in enumerate(region.params[counters:]) if uses[param])
        fed_back = {at for at in read if at < carried}
        if fed_back <= outputs:
            return [*range(flags), *(flags + at for at in sorted(read))], sorted(outputs)
        outputs |= fed_back


def _keeping(node: Node, region: Region, outputs: Sequence[int]) -> Region:
    again = _offsets(node)[2]
    results = (*region.results[:again], *(region.results[again + at] for at in outputs))
    return Region(region.params, region.nodes, results).pruned()


def _trim(node: Node, wanted: Collection[int]) -> Sequence[Value]:
    flags, counters, _ = _offsets(node)
    operands, outputs = _needed(node, wanted)
    read = [at - flags for at in operands[flags:]]
    changed: dict[str, Region | int] = {}
    for key, region in node.regions.items():
        kept = _keeping(node, region, outputs)
        params = (*region.params[:counters], *(region.params[counters + at] for at in read))
        changed[key] = Region(params, kept.nodes, kept.results)
    carried = node.attrs.get("carried", 0)
    if node.op is not ops.branch:
        changed["carried"] = sum(at < carried for at in read)
    if node.op is ops.scan:
        changed["scanned"] = sum(carried <= at < carried + node.attrs["scanned"] for at in read)
    results = dict(zip(outputs, copy_node(node, [node.inputs[at] for at in operands], **changed)))
    return [results.get(at, unused) for at, unused in enumerate(node.outputs)]
