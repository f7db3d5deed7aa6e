"""Dividing a graph into compiled segments and the operations between them that stay in eager."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from graphweld.torch import interop, wrappers
from graphweld.torch.reading import fake, fake_mode, is_view
from graphweld.torch.segments import Refusal, Segment


def partition(
    module: fx.GraphModule, device: torch.device, report: Callable[[Refusal], None]
) -> Iterator[Segment | fx.Node]:
    """The graph's calls, in order. Each segment is as long as it can be."""
    for node in module.graph.find_nodes(op="call_function", target=operator.getitem):
        if node.args[0].op == "call_function":
            node.args[0].append(node)  # so that no segment ends between a tuple and its items
    mode = fake_mode(module.graph)
    wrappers.add_types(module.graph, mode)
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    start, end = 0, len(nodes)
    while start < len(nodes):
        if start and _is_bookkeeping(nodes[start]):
            end = start + 1
        if all(map(_is_bookkeeping, nodes[start:end])) and (start or not any(map(_is_write, nodes[:end]))):
            yield from nodes[start:end]
        else:
            # After an eager step, a view of an input might come in beside the input, which then cannot be written.
            end = next((at for at in range(start, end) if start and _is_write(nodes[at])), end)
            try:
                yield Segment(nodes[start:end], mode, device)
            except Refusal as refusal:
                culprit = refusal.node.args[0] if refusal.node.target is operator.getitem else refusal.node
                if (end := nodes.index(culprit)) > start:
                    continue
                report(Refusal(culprit, refusal.error))
                yield culprit
                end = start + 1
        start, end = end, len(nodes)


def _is_write(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def _is_bookkeeping(node: fx.Node) -> bool:
    """Whether a node does no arithmetic on tensors, so that nothing is lost by leaving it to PyTorch."""
    is_free = node.target is operator.getitem or is_view(node) or _is_write(node)
    return is_free or not any(isinstance(fake(x), torch.Tensor | list | tuple) for x in (node, *node.all_input_nodes))


def assemble(
    module: fx.GraphModule, parts: Sequence[Segment | fx.Node], compile: Callable[[Segment], Callable[..., Any]]
) -> fx.GraphModule:
    """A module that runs the parts in order."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def copy(node: fx.Node) -> fx.Node:
        copies[node] = graph.node_copy(node, lambda x: copies[x] if x in copies else copy(x))
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        copy(node)
    for part in parts:
        if isinstance(part, Segment):
            call = graph.call_function(compile(part), tuple(copies[node] for node in part.inputs))
            for at, node in enumerate(part.outputs):
                tensor = graph.call_function(operator.getitem, (call, at))
                if isinstance(fake(node), torch.Tensor) and fake(node).is_complex():
                    tensor = graph.call_function(interop.from_pairs, (tensor,))
                copies[node] = graph.call_method("item", (tensor,)) if node in part.numbers else tensor
        for node in part.views if isinstance(part, Segment) else [part]:
            copy(node)
    copy(module.graph.output_node())
    return fx.GraphModule(module, graph)
