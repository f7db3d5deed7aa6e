"""Turning a model into an objective: a graph whose only output is the loss."""

from __future__ import annotations

from dataclasses import replace

from graphweld import ops
from graphweld.autodiff.gradients import constant_types, float_output, input_like, unused_name
from graphweld.errors import InputError, Origin
from graphweld.ir import Builder, Graph, TensorType, Value
from graphweld.ir.copying import inline
from graphweld.ir.types import I64
from graphweld.ops.operands import axis_of
from graphweld.ops.precision import widened, working_type

LOSSES = ("cross_entropy", "mse")


def objective(graph: Graph, loss: str | None, output: int | str, axis: int) -> Graph:
    """One of `LOSSES` compares `output` with a new last input. Another `loss` names an output; None is `output`."""
    if loss is not None and loss not in (*LOSSES, *graph.output_names):
        remedy = f"Choose one of {list(LOSSES)}, or an output that is a loss already: {list(graph.output_names)}."
        raise InputError(f"there is no loss {loss!r}", remedy=remedy)
    at = float_output(graph, output if loss is None or loss in LOSSES else loss)
    with Builder() as builder:
        results = inline(graph.body, [builder.parameter(param.type) for param in graph.body.params])
        y, names = results[at], graph.input_names
        if loss in LOSSES:
            names += (unused_name("target", [*names, *constant_types(graph)]),)
            with builder.at(Origin(operation=loss)):
                builder.require(y.type.size - 1, "the batch is empty")
                y = _squared_error(builder, graph, y) if loss == "mse" else _cross_entropy(builder, graph, y, axis)
        elif y.type.size != 1:
            remedy = f"Choose an output with one element, or one of the losses {list(LOSSES)}."
            raise InputError(f"output {graph.output_names[at]!r} is {y.type}, which is no loss", remedy=remedy)
        body = builder.finish([ops.reshape(y, ()), *results[len(graph.output_names) :]])
    return replace(graph, body=body.pruned(), input_names=names, output_names=("loss",))


def _squared_error(builder: Builder, graph: Graph, y: Value) -> Value:
    y = widened(y)
    error = y - input_like(builder, graph, y.type)
    return ops.mean(error * error)


def _cross_entropy(builder: Builder, graph: Graph, y: Value, axis: int) -> Value:
    axis = axis_of(axis, y.rank)
    logits, classes = ops.cast(_logits(y, axis), working_type(y.dtype)), y.shape[axis]
    labels = input_like(builder, graph, TensorType((*y.shape[:axis], *y.shape[axis + 1 :]), I64))
    ops.check((labels >= 0) & (labels < classes), f"a label is out of range: labels go from 0 to {classes - 1}")
    # A mask, where a gather would need a serial scatter for its derivative.
    is_label = ops.equal(ops.unsqueeze(labels, axis), ops.positions(y.shape, axis))
    return ops.reduce(ops.select(is_label, -ops.log_softmax(logits, axis=axis), 0), "sum") / labels.type.size


def _logits(y: Value, axis: int) -> Value:
    """A deployed classifier often ends in a softmax, and a second one would flatten its gradients."""
    source = y
    while node := source.made_by(ops.cast):
        source = node.inputs[0]
    node = source.made_by(ops.softmax, ops.safe_softmax)
    return node.inputs[0] if node and axis_of(node.attrs["axis"], y.rank) == axis else y
