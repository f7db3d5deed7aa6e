"""A graph that shows which of its operations the compiler puts into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphweld import ops
from graphweld.backends.cpu.targets import find_target
from graphweld.errors import Origin
from graphweld.formats import recipes
from graphweld.formats.writing.grouping import outline
from graphweld.ir import Graph, Node, Region, Value, current
from graphweld.ir.copying import copy_node, rebuild
from graphweld.passes.pipeline import lower
from graphweld.schedule.planner import schedule
from graphweld.schedule.steps import Launch, walk


def with_fusion_groups(graph: Graph, target: str | None = None) -> Graph:
    """The graph as it is compiled, with a group for each kernel. Only a writer can take it."""
    lowered = lower(graph)
    # The schedule restates nodes before it groups them, but keeps their origins.
    marks = {node: Origin(line=number) for number, node in enumerate(lowered.body.walk(), 1)}
    nodes = {mark: node for node, mark in marks.items()}
    plan = schedule(lowered.with_body(_marked(lowered.body, marks)), find_target(target).machine)
    launches = (step for step in walk(plan.steps) if isinstance(step, Launch))
    return outline(lowered, ([nodes[n.origin] for n in launch.nodes if n.origin in nodes] for launch in launches))


def _marked(region: Region, marks: dict[Node, Origin]) -> Region:
    """A copy with these origins. Zeros stand in for missing constants, whose values change no grouping."""

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        with current().at(marks[node]):
            if node.op is ops.missing:
                shape = [recipes.fixed(size) for size in node.output.shape]
                return [ops.constant(np.zeros(shape, node.output.dtype))]
            return copy_node(node, inputs, **{key: _marked(inner, marks) for key, inner in node.regions.items()})

    return rebuild(region, visit)
