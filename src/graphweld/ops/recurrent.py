"""Recurrent layers: one direction of one layer, as a loop over x of [steps, batch, features].

States are [batch, hidden]. The results are the output of every step, and then the last states. A weight or a bias
stacks the rows of its gates in the `order` that the source had, so that reading a model copies no weight. Past an
item's `lengths`, its state stays as it was and its outputs are 0.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from graphweld.errors import GraphError, Origin
from graphweld.ir import Node, Region, Value, current
from graphweld.ir.copying import copy_node, inline, rebuild
from graphweld.ir.types import I64
from graphweld.ops import activations as functions
from graphweld.ops.composite import Composite
from graphweld.ops.control import scan
from graphweld.ops.elementwise import cast, select, sigmoid, tanh
from graphweld.ops.indexing import positions
from graphweld.ops.layers import linear
from graphweld.ops.precision import rounded_once
from graphweld.ops.samples import Sample, floats, ints
from graphweld.ops.views import concat, split, unsqueeze

Activation = tuple[Any, ...]  # a name in `ACTIVATIONS`, then the numbers that its function takes
Cell = Callable[[Value, Sequence[Value]], list[Value]]  # (the projected input, the states) -> the next states

ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "affine": functions.affine,
    "elu": rounded_once(functions.elu),
    "hard_sigmoid": rounded_once(functions.hard_sigmoid),
    "identity": lambda x: x,
    "leaky_relu": rounded_once(functions.leaky_relu),
    "relu": functions.relu,
    "scaled_tanh": functions.scaled_tanh,
    "sigmoid": sigmoid,
    "softplus": functions.softplus,
    "softsign": functions.softsign,
    "tanh": tanh,
    "thresholded_relu": rounded_once(functions.thresholded_relu),
}
SIGMOID, TANH, RELU = ("sigmoid",), ("tanh",), ("relu",)


class Recurrent(Composite):
    """A composite that is a loop. Precision treats it as the operations of its steps, and not as one operation."""


def _recurrent(*samples: Sample) -> Callable[[Callable[..., Any]], Recurrent]:
    return lambda function: Recurrent(function, samples)


def with_explicit_loops(region: Region, among: Collection[Node] | None = None) -> Region:
    """The region with its recurrent layers decomposed, or only those `among` these nodes."""

    def is_chosen(node: Node) -> bool:
        return isinstance(node.op, Recurrent) and (among is None or node in among)

    def visit(node: Node, inputs: Sequence[Value], origin: Origin | None = None) -> Sequence[Value]:
        if isinstance(node.op, Recurrent) and is_chosen(node):
            steps = node.op.decomposition(*(x.type for x in inputs), **node.attrs)
            return inline(steps, inputs, partial(visit, origin=node.origin))
        regions = {key: rebuild(inner, partial(visit, origin=origin)) for key, inner in node.regions.items()}
        with current().at(origin or node.origin):
            return copy_node(node, inputs, **regions)

    return rebuild(region, visit) if any(map(is_chosen, region.walk())) else region


def gates_of(x: Value, order: str, axis: int = -1) -> dict[str, Value]:
    """The equal parts of an axis, by the letters of their gates."""
    return dict(zip(order, split(x, axis, [x.shape[axis] // len(order)] * len(order))))


def reordered(weight: Value, order: str, wanted: str) -> Value:
    """A weight or a bias with its gates in another order."""
    return weight if order == wanted else concat([*map(gates_of(weight, order, 0).__getitem__, wanted)], 0)


def lstm_cell(
    total: Value,
    c: Value,
    order: str = "ifco",
    activations: Sequence[Activation] = (SIGMOID, TANH, TANH),
    peepholes: dict[str, Value] | None = None,
    clip: float | None = None,
    cell_clip: float | None = None,
    coupled: bool = False,
) -> list[Value]:
    """The next h and c, from the sum of the projections of the input and of h."""
    totals, (on_gates, on_cell, on_output) = gates_of(total, order), activations

    def gate(letter: str, c: Value) -> Value:
        return _activate(on_gates, totals[letter] + peepholes[letter] * c if peepholes else totals[letter], clip)

    input_gate = gate("i", c)
    forget_gate = 1 - input_gate if coupled else gate("f", c)
    cell_gate = _activate(on_cell, totals["c"], clip)
    c = _clipped(forget_gate * c + input_gate * cell_gate, cell_clip)
    output_gate = gate("o", c)
    return [output_gate * _activate(on_output, c), c]


def gru_cell(
    projected: Value,
    h: Value,
    weight: Value,
    bias: Value | None,
    order: str = "run",
    activations: Sequence[Activation] = (SIGMOID, TANH),
    clip: float | None = None,
    reset_after: bool = True,
) -> Value:
    """The next h. Without `reset_after`, the new gate must be the last of `weight` and `bias`."""
    from_x, (on_gates, on_new) = gates_of(projected, order), activations
    if reset_after:
        from_h = gates_of(linear(h, weight, bias), order)
    else:
        sizes = [2 * h.shape[-1], h.shape[-1]]
        early, late = zip(split(weight, 0, sizes), split(bias, 0, sizes) if bias else [None, None])
        from_h = gates_of(linear(h, *early), order.replace("n", ""))
    update_gate, reset_gate = (_activate(on_gates, from_x[letter] + from_h[letter], clip) for letter in "ur")
    recalled = reset_gate * from_h["n"] if reset_after else linear(reset_gate * h, *late)
    new_gate = _activate(on_new, from_x["n"] + recalled, clip)
    return new_gate + update_gate * (h - new_gate)


def _operands(gates: int, states: int = 1) -> list[Any]:
    """For the samples: x, the states, two weights and two biases."""
    shapes = (5 * gates, 3), (5 * gates, 5), (5 * gates,), (5 * gates,)
    return [floats(4, 2, 3), *[floats(2, 5)] * states, *(floats(*shape, low=-0.5, high=0.5) for shape in shapes)]


_LENGTHS = ints(2, low=1, high=5)


@_recurrent(
    Sample(*_operands(4, 2)),
    Sample(*_operands(4, 2)[:-1], None, floats(15), None, _LENGTHS, order="iofc", reverse=True, clip=1.5),
    Sample(*_operands(4, 2)[:-2], order="ifoc", activations=[("hard_sigmoid", 0.25, 0.5), TANH, RELU], coupled=True),
    Sample(*_operands(4, 2), None, floats(5, 5), cell_clip=0.75),
)
def lstm(
    x: Value,
    h: Value,
    c: Value,
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
    peephole: Value | None = None,
    projection: Value | None = None,
    lengths: Value | None = None,
    *,
    order: str = "ifco",
    reverse: bool = False,
    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH),
    clip: float | None = None,
    cell_clip: float | None = None,
    coupled: bool = False,
) -> list[Value]:
    """Long short-term memory, whose gates are input, forget, cell and output.

    `activations` are those of the three outer gates, of the cell gate, and of c on its way to h. `clip` bounds what
    the first two are given, and `cell_clip` bounds c. If `coupled`, the forget gate is 1 minus the input gate.
    `peephole` has no part for the cell gate.
    """
    peepholes = gates_of(peephole, order.replace("c", "")) if peephole else None

    def cell(projected: Value, states: Sequence[Value]) -> list[Value]:
        total = projected + linear(states[0], hidden_weight, hidden_bias)
        h, c = lstm_cell(total, states[1], order, activations, peepholes, clip, cell_clip, coupled)
        return [linear(h, projection) if projection else h, c]

    return _loop(cell, linear(x, input_weight, input_bias), [h, c], lengths, reverse)


@_recurrent(
    Sample(*_operands(3)),
    Sample(*_operands(3), _LENGTHS, order="rnu", reverse=True, clip=1.5, reset_after=False),
)
def gru(
    x: Value,
    h: Value,
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
    lengths: Value | None = None,
    *,
    order: str = "run",
    reverse: bool = False,
    activations: tuple[Activation, ...] = (SIGMOID, TANH),
    clip: float | None = None,
    reset_after: bool = True,
) -> list[Value]:
    """The gated recurrent unit, whose gates are reset, update and new.

    `activations` are those of the first two gates and of the last. With `reset_after`, as in PyTorch, the reset gate
    scales the projection of h. Without it, it scales h itself.
    """
    inner = order if reset_after else order.replace("n", "") + "n"
    weight, bias = reordered(hidden_weight, order, inner), hidden_bias and reordered(hidden_bias, order, inner)

    def cell(projected: Value, states: Sequence[Value]) -> list[Value]:
        return [gru_cell(projected, states[0], weight, bias, order, activations, clip, reset_after)]

    return _loop(cell, linear(x, input_weight, input_bias), [h], lengths, reverse)


@_recurrent(Sample(*_operands(1)), Sample(*_operands(1)[:-2], reverse=True, activations=[RELU]))
def rnn(
    x: Value,
    h: Value,
    input_weight: Value,
    hidden_weight: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
    lengths: Value | None = None,
    *,
    reverse: bool = False,
    activations: tuple[Activation, ...] = (TANH,),
    clip: float | None = None,
) -> list[Value]:
    """The plain recurrent layer: one activation of the sum of the two projections."""
    (activation,) = activations

    def cell(projected: Value, states: Sequence[Value]) -> list[Value]:
        return [_activate(activation, projected + linear(states[0], hidden_weight, hidden_bias), clip)]

    return _loop(cell, linear(x, input_weight, input_bias), [h], lengths, reverse)


def _loop(cell: Cell, projected: Value, initial: list[Value], lengths: Value | None, reverse: bool) -> list[Value]:
    """The inputs come projected, since one product of all steps is much faster than one for each."""
    if projected.rank != 3 or any(state.rank != 2 for state in initial):
        raise GraphError("a recurrent layer needs an input of [steps, batch, features] and states of [batch, hidden]")

    def step(_: Value, states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        following = cell(rows[0], states)
        if lengths is None:
            return following, following[:1]
        return [select(rows[1], new, old) for new, old in zip(following, states)], [select(rows[1], following[0], 0)]

    sequences = [projected]
    if lengths is not None:
        ends = unsqueeze(cast(lengths, I64), 1)
        sequences.append(positions(projected.shape, 0) < ends)
    final, outputs = scan(step, projected.shape[0], initial, sequences, reverse=reverse)
    return outputs + (final if lengths is None else [select(ends > 0, state, 0) for state in final])


def _activate(activation: Activation, x: Value, clip: float | None = None) -> Value:
    name, *numbers = activation
    return ACTIVATIONS[name](_clipped(x, clip), *numbers)


def _clipped(x: Value, bound: float | None) -> Value:
    return x if bound is None else functions.clip(x, -bound, bound)
