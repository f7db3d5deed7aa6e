"""The forward and the backward pass of a nested region, as two regions. The first saves what the second needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphweld import ops
from graphweld.autodiff.rules.table import zeros_like
from graphweld.autodiff.tape import record
from graphweld.errors import UnsupportedError
from graphweld.ir import Builder, Node, Region, Value, dims

_VIEWS = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat, ops.pad, ops.stop_gradient)
_LOGIC = (ops.select, ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.bit_and, ops.bit_or, ops.bit_not)
# Doing one of these again costs less than storing and loading its result.
_BOUNDS = (ops.maximum, ops.minimum, ops.relu, ops.clamp)
_CHEAP = {*_VIEWS, *_LOGIC, *_BOUNDS, ops.add, ops.sub, ops.mul, ops.neg, ops.abs, ops.cast}


@dataclass(frozen=True)
class Partition:
    forward: Region  # the original parameters -> the original results, then the saved values
    backward: Region  # the original parameters, the saved values, a cotangent for each target -> one for each source
    saved: Sequence[Value]


def split(region: Region, sources: Sequence[int], targets: Sequence[int], invariant: Collection[int] = ()) -> Partition:
    """`invariant` parameters are the same at every step of a loop. What follows from them alone is never saved."""
    with Builder() as builder:
        params = [builder.parameter(param.type) for param in region.params]
        results, pull_back = record(region, params, sources, targets)
        count = len(builder.nodes)
        seeds = [builder.parameter(results[at].type) for at in targets]
        found = pull_back(dict(zip(targets, seeds)))
        gradients = tuple(found[at] if at in found else zeros_like(params[at]) for at in sources)
    early, late = builder.nodes[:count], Region((), tuple(builder.nodes[count:]), gradients).pruned()
    saved, repeated = _choose(early, set(late.use_counts()), params, {params[at] for at in invariant})
    forward = Region(tuple(params), tuple(early), (*results, *saved)).pruned()
    return Partition(forward, Region((*params, *saved, *seeds), (*repeated, *late.nodes), gradients), saved)


def _choose(
    nodes: Sequence[Node], needed: set[Value], params: Sequence[Value], fixed: set[Value]
) -> tuple[list[Value], list[Node]]:
    """The values to save and the nodes to run again, which between them give all that is needed."""
    local = {str(node.attrs["symbol"]) for node in nodes if node.op in (ops.define_size, ops.while_loop)}
    at_hand, repeatable = set(params), set()
    for node in nodes:
        is_fixed = node.is_repeatable and fixed.issuperset(node.inputs)
        if is_fixed:
            fixed.update(node.outputs)
        # A size that is defined inside has no meaning outside, so such a region is run again from its start.
        if is_fixed or (node.is_repeatable and local) or (node.op in _CHEAP and at_hand.issuperset(node.inputs)):
            repeatable.add(node)
        at_hand.update(value for value in node.outputs if node in repeatable or value in needed)
    saved, repeated = [], []
    for node in reversed(nodes):
        defines_size = node.op in (ops.define_size, ops.while_loop)
        wanted = [value for value in node.outputs if value in needed]
        if node in repeatable and (wanted or defines_size):
            repeated.append(node)
            needed.update(node.inputs)
            continue
        if defines_size or any(local & dims.symbols(size) for value in wanted for size in value.shape):
            raise UnsupportedError(
                "cannot differentiate random values whose size depends on the data, inside a branch or a loop",
                where=node.origin,
                remedy="Draw them outside it.",
            )
        saved += wanted
    return saved[::-1], repeated[::-1]
