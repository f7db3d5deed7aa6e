"""Outlining: a fusion group becomes one node with a region. A dialect with no row for `group` inlines it again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from graphweld.ir import Builder, Graph, Node, Op, Region, TensorType, Value, current
from graphweld.ir.copying import copy_node, inline


class Group(Op):
    """Runs `body` on the operands. It exists only while a graph is being written."""

    has_regions = True

    def infer(self, *operands: TensorType, body: Region) -> Sequence[TensorType]:
        return [value.type for value in body.results]


group = Group("group")


def outline(graph: Graph, groups: Iterable[Collection[Node]]) -> Graph:
    """The graph with each group of its nodes made into one node, in the place of the group's last member.

    A node belongs to the first group that names it. One that is needed outside the group before that place stays out.
    """
    owners: dict[Node, int] = {}
    for number, members in enumerate(groups):
        for node in members:
            owners.setdefault(node, number)
    return graph.with_body(_outline(graph.body, owners))


def _outline(region: Region, owners: dict[Node, int]) -> Region:
    members, leaving = _settle(region, owners)
    held = {node for nodes in members.values() for node in nodes}
    with Builder() as builder:
        builder.reserve_symbols(region)
        values = {param: builder.parameter(param.type) for param in region.params}
        for node in region.nodes:
            with builder.at(node.origin):
                if node in members:
                    values |= _emit_group(members[node], values, leaving)
                elif node not in held:
                    inner = {key: _outline(nested, owners) for key, nested in node.regions.items()}
                    values.update(zip(node.outputs, copy_node(node, [values[x] for x in node.inputs], **inner)))
        return builder.finish([values[value] for value in region.results])


def _settle(region: Region, owners: dict[Node, int]) -> tuple[dict[Node, list[Node]], set[Value]]:
    """The members of each group by its last one, and the values that are used outside the group that makes them."""
    last: dict[int, int] = {}  # each group's place
    members: dict[Node, list[Node]] = {}
    needed: dict[Value, set[int]] = {value: {len(region.nodes)} for value in region.results}  # the places of its uses
    leaving: set[Value] = set()
    for at, node in reversed(list(enumerate(region.nodes))):
        place = at
        if node in owners and node.inputs and not node.regions and not node.has_effect:
            end = last.setdefault(owners[node], at)
            if all(use >= end for value in node.outputs for use in needed.get(value, ())):
                place = end
                members.setdefault(region.nodes[end], []).append(node)
        leaving.update(value for value in node.outputs if needed.get(value, set()) - {place})
        for value in node.inputs:
            needed.setdefault(value, set()).add(place)
    return {end: nodes[::-1] for end, nodes in members.items() if len(nodes) > 1}, leaving


def _emit_group(nodes: Sequence[Node], values: dict[Value, Value], leaving: Collection[Value]) -> dict[Value, Value]:
    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    taken = tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
    given = tuple(value for value in made if value in leaving)
    with Builder() as inner:
        body = inner.finish(inline(Region(taken, tuple(nodes), given), [inner.parameter(x.type) for x in taken]))
    return dict(zip(given, current().emit(group, [values[value] for value in taken], body=body)))
