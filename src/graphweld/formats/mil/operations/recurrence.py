"""Recurrent layers over [time, batch, features]."""

from __future__ import annotations

from collections.abc import Sequence

from graphweld import ops
from graphweld.formats.mil.operations.layers import like
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Value
from graphweld.ops.recurrent import Activation

_ACTIVATIONS = {"linear": "identity", "sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu"}


def _activations(*names: str) -> list[Activation]:
    return [(choose("activation", name.lower(), _ACTIVATIONS),) for name in names]


def _results(results: Sequence[Value], every_step: bool) -> list[Value]:
    outputs, *final = results
    return [outputs if every_step else ops.unsqueeze(final[0], 0), *final]


def _in_order(x: Value, direction: str) -> Value:
    """A layer that only runs in reverse leaves its outputs in the order in which it made them."""
    only("direction", direction, "forward", "reverse")
    return ops.flip(x, 0) if direction == "reverse" else x


@rule("rnn")
def rnn(
    x: Value,
    initial_h: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> list[Value]:
    weights = like(x, weight_ih, weight_hh, bias)
    results = ops.rnn(_in_order(x, direction), initial_h, *weights, activations=_activations(activation))
    return _results(results, output_sequence)


@rule("gru")
def gru(
    x: Value,
    initial_h: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Value | None = None,
) -> list[Value]:
    """With `reset_after` this is PyTorch's GRU."""
    weights, functions = like(x, weight_ih, weight_hh, input_bias, bias), _activations(recurrent_activation, activation)
    x = _in_order(x, direction)
    results = ops.gru(x, initial_h, *weights, order="rnu", activations=functions, reset_after=reset_after)
    return _results(results, output_sequence)


@rule("lstm")
def lstm(
    x: Value,
    initial_h: Value,
    initial_c: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias: Value | None = None,
    peephole: Value | None = None,
    weight_ih_back: Value | None = None,
    weight_hh_back: Value | None = None,
    bias_back: Value | None = None,
    peephole_back: Value | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> list[Value]:
    """Two directions lie side by side in states and results."""
    functions = _activations(recurrent_activation, cell_activation, activation)
    count = choose("direction", direction, {"forward": 1, "reverse": 1, "bidirectional": 2})
    x = _in_order(x, direction) if count == 1 else x
    states = zip(*(ops.split(state, -1, [weight_hh.shape[1]] * count) for state in (initial_h, initial_c)))
    forward = like(x, weight_ih, weight_hh, bias, None, peephole)
    backward = like(x, weight_ih_back, weight_hh_back, bias_back, None, peephole_back)
    sides = [
        ops.lstm(x, *initial, *weights, order="ifoc", reverse=reverse, activations=functions, cell_clip=clip)
        for initial, weights, reverse in zip(states, (forward, backward), (False, True))
    ]
    return [ops.concat(halves, -1) for halves in zip(*(_results(side, output_sequence) for side in sides))]
