"""Looking at the schedule of a graph."""

import graphweld as gw
from graphweld.backends.interface import find_backend
from graphweld.compiler.pipeline import to_program
from graphweld.constants import is_view
from tests.graphs import shared


def scheduled(graph, target="x86-64-v4"):
    return to_program(graph, "default", find_backend(target))


def operations(graph):
    """For each kernel in order, the names of the operations that it computes."""
    return [
        {node.op.name for node in launch.nodes if node.inputs and not is_view(node)}
        for launch in scheduled(graph).launches
    ]


def dump(name, **options):
    graph = gw.load(shared(f"dumps/{name}.txt"), **options)
    return graph.bind(gw.stand_ins(graph))
