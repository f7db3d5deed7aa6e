"""Which of a graph's weights to train."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from graphweld import ops
from graphweld.autodiff.gradients import similar_names
from graphweld.errors import InputError
from graphweld.ir import Graph
from graphweld.ir.types import FLOATS


def choose_weights(graph: Graph, train: str | Iterable[str] | None) -> list[str]:
    """A pattern passes over what is no parameter: integers, scalars and running statistics. A full name does not."""
    weights, statistics = graph.weights, _statistics(graph).union(graph.state)
    parameters = [name for name, x in weights.items() if x.dtype in FLOATS and x.ndim and name not in statistics]
    if train is None:
        return parameters
    chosen = set()
    for pattern in train if isinstance(train, Iterable) and not isinstance(train, str) else [train]:
        found = [str(pattern)] if str(pattern) in weights else [n for n in parameters if fnmatchcase(n, str(pattern))]
        if not found:
            remedy = f"The names in graph.weights include {similar_names(pattern, parameters)}."
            raise InputError(f"no weight that can be trained matches {pattern!r}", remedy=remedy)
        if (dtype := weights[found[0]].dtype) not in FLOATS:
            raise InputError(f"weight {pattern!r} is {dtype}, so it has no gradient", remedy="Leave it out of `train`.")
        chosen.update(found)
    return [name for name in weights if name in chosen]


def _statistics(graph: Graph) -> set[str]:
    names = set()
    for value in (x for node in graph.body.nodes if node.op is ops.batch_norm for x in node.inputs[-2:]):
        while node := value.made_by(ops.cast, ops.reshape):
            value = node.inputs[0]
        if node := value.made_by(ops.constant):
            names.add(node.attrs["name"])
    return names
