"""Which values lie on a differentiable path from the chosen parameters to the chosen results.

Only those get a cotangent. A zero in place of an absent one would cost time, and make NaN of an unrelated infinity.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from graphweld import ops
from graphweld.ir import Node, Region, Value
from graphweld.ir.types import FLOATS

# For each result, the positions of the operands or parameters that it varies with.
Dependence: TypeAlias = Sequence[Collection[int]]


def active_values(region: Region, sources: Iterable[int], targets: Iterable[int]) -> set[Value]:
    """The values between the parameters at `sources` and the results at `targets`."""
    links = [link for node in region.nodes for link in _links(node)]
    varied, useful = {region.params[at] for at in sources}, {region.results[at] for at in targets}
    for result, operands in links:
        if not varied.isdisjoint(operands):
            varied.add(result)
    for result, operands in reversed(links):
        if result in useful:
            useful.update(operands)
    return varied & useful


def region_dependence(region: Region) -> Dependence:
    found = {param: {at} if param.dtype in FLOATS else set() for at, param in enumerate(region.params)}
    for node in region.nodes:
        for result, operands in _links(node):
            found[result] = set().union(*(found[operand] for operand in operands))
    return [found[result] for result in region.results]


def loop_dependence(node: Node) -> Dependence:
    """As that of the loop's body, but over any number of steps. Parameter 1 + k and result `first` + k are carried."""
    carried, first = node.attrs["carried"], int(node.op is ops.while_loop)
    found = [set(params) for params in region_dependence(node.attrs["body"])]
    for k in range(carried):
        found[first + k].add(1 + k)
    for k in range(carried):  # Warshall's closure
        for params in found:
            if 1 + k in params:
                params |= found[first + k]
    return found


def _links(node: Node) -> list[tuple[Value, list[Value]]]:
    return [(result, [node.inputs[at] for at in among]) for result, among in zip(node.outputs, _dependence(node))]


def _dependence(node: Node) -> Dependence:
    if node.op is ops.branch:
        arms = zip(*map(region_dependence, node.regions.values()))
        return [{1 + at for at in (*then, *otherwise)} for then, otherwise in arms]
    if node.op is ops.scan:
        return [{at - 1 for at in params} for params in loop_dependence(node)]
    if node.op is ops.while_loop:
        return loop_dependence(node)[1:]
    floats = [at for at, operand in enumerate(node.inputs) if operand.dtype in FLOATS]
    if node.op is ops.with_slopes:
        return [[at for at in floats if at % 2]]
    return [floats if result.dtype in FLOATS and node.op is not ops.stop_gradient else () for result in node.outputs]
