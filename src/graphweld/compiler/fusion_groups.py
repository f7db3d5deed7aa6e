"""A graph that shows which of its operations the compiler puts into one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphweld import ops
from graphweld.backends.interface import find_backend
from graphweld.compiler.pipeline import schedule
from graphweld.constants import broadcast_literal
from graphweld.errors import Origin
from graphweld.formats import common
from graphweld.formats.writing.outlining import outline
from graphweld.fusion.steps import Launch
from graphweld.ir import Graph, Node, Region, Value, current
from graphweld.ir.copying import copy_node, rebuild
from graphweld.passes.pipeline import lower


def with_fusion_groups(graph: Graph, *, lowered: bool = True) -> Graph:
    """The graph as it is compiled, with a group for each kernel. Only a writer can take it.

    Lowering leaves no 16-bit arithmetic. Without `lowered`, the graph keeps its own operations, and one that takes
    several kernels is grouped with the last.
    """
    shown = lower(graph) if lowered else graph
    # Lowering and the schedule restate nodes, but keep their origins.
    nodes = dict(enumerate(shown.body.walk(), 1))
    marked = shown.with_body(_marked(shown.body, {node: Origin(line=number) for number, node in nodes.items()}))
    program = schedule(marked if lowered else lower(marked), marked, find_backend(None))
    groups = [list(_sources(launch, nodes)) for launch in program.launches]
    return outline(shown, groups if lowered else groups[::-1])


def _sources(launch: Launch, nodes: Mapping[int, Node]) -> Iterator[Node]:
    """The nodes that a kernel stands for. Unrelated ones share constants, so the origin of those tells nothing."""
    for node in launch.nodes:
        if (source := nodes.get(node.origin.line or 0)) and (
            source.op is node.op or broadcast_literal(node.outputs[0]) is None
        ):
            yield source


def _marked(region: Region, marks: dict[Node, Origin]) -> Region:
    """A copy with these origins. Zeros stand in for missing constants, whose values change no grouping."""

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        with current().at(marks[node]):
            if node.op is ops.missing:
                shape = [common.fixed(size) for size in node.output.shape]
                return [ops.constant(np.zeros(shape, node.output.dtype))]
            return copy_node(node, inputs, **{key: _marked(inner, marks) for key, inner in node.regions.items()})

    return rebuild(region, visit)
