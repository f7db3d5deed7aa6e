"""Recurrent layers over [time, batch, features]. Inputs are projected all at once, outside the loop."""

from __future__ import annotations

from collections.abc import Callable

from graphweld import ops
from graphweld.formats import recipes
from graphweld.formats.mil.operations.layers import like
from graphweld.formats.mil.operations.table import rule
from graphweld.formats.tables import choose, only
from graphweld.ir import Value

# (the input's projection, the state) -> the next state, whose first item is the output
Cell = Callable[[Value, list[Value]], list[Value]]

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {"linear": lambda x: x}
_ACTIVATIONS |= {op.name: op for op in (ops.sigmoid, ops.tanh, ops.relu)}


def _activation(name: str) -> Callable[[Value], Value]:
    return choose("activation", name.lower(), _ACTIVATIONS)


def _sweep(cell: Cell, inputs: Value, initial: list[Value], every_step: bool, backwards: bool = False) -> list[Value]:
    """The outputs, then the final state."""

    def step(_: Value, state: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        state = cell(rows[0], state)
        return state, state[:1] if every_step else []

    final, steps = ops.scan(step, inputs.shape[0], initial, [inputs], reverse=backwards)
    return [steps[0] if every_step else ops.unsqueeze(final[0], 0), *final]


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
    def cell(fresh: Value, state: list[Value]) -> list[Value]:
        return [_activation(activation)(fresh + ops.linear(state[0], recurrent))]

    inward, recurrent, bias = like(x, weight_ih, weight_hh, bias)
    return _sweep(cell, ops.linear(_in_order(x, direction), inward, bias), [initial_h], output_sequence)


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
    """The gates are stacked as reset, output, update. With `reset_after` this is PyTorch's GRU."""
    gate, squash, thirds = _activation(recurrent_activation), _activation(activation), [weight_hh.shape[1]] * 3
    weights = ops.split(ops.cast(weight_hh, x.dtype), 0, thirds)
    biases = [None] * 3 if bias is None else ops.split(ops.cast(bias, x.dtype), 0, thirds)
    from_reset, from_output, from_update = zip(weights, biases)

    def cell(fresh: Value, state: list[Value]) -> list[Value]:
        (h,), (r, o, z) = state, ops.split(fresh, -1, thirds)
        reset, keep = gate(r + ops.linear(h, *from_reset)), gate(z + ops.linear(h, *from_update))
        old = reset * ops.linear(h, *from_output) if reset_after else ops.linear(reset * h, *from_output)
        return [(1 - keep) * squash(o + old) + keep * h]

    inputs = ops.linear(_in_order(x, direction), *like(x, weight_ih, input_bias))
    return _sweep(cell, inputs, [initial_h], output_sequence)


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
    """The gates are stacked as input, forget, output, cell. Two directions lie side by side in states and results."""
    gate, candidate, squash = map(_activation, (recurrent_activation, cell_activation, activation))
    count = choose("direction", direction, {"forward": 1, "reverse": 1, "bidirectional": 2})
    x, hidden = _in_order(x, direction) if count == 1 else x, weight_hh.shape[1]

    def run(side: int, *weights: Value | None) -> list[Value]:
        inward, recurrent, offset, peek = like(x, *weights)
        peeks = ops.split(peek, 0, [hidden] * 3) if peek else None

        def opened(at: int, total: Value, c: Value) -> Value:
            return gate(total + peeks[at] * c if peeks else total)

        def cell(fresh: Value, state: list[Value]) -> list[Value]:
            h, c = state
            i, f, o, z = ops.split(fresh + ops.linear(h, recurrent), -1, [hidden] * 4)
            c = opened(1, f, c) * c + opened(0, i, c) * candidate(z)
            c = c if clip is None else recipes.clamp(c, -clip, clip)
            return [opened(2, o, c) * squash(c), c]

        initial = [ops.split(state, -1, [hidden] * count)[side] for state in (initial_h, initial_c)]
        return _sweep(cell, ops.linear(x, inward, offset), initial, output_sequence, backwards=side == 1)

    sides = (weight_ih, weight_hh, bias, peephole), (weight_ih_back, weight_hh_back, bias_back, peephole_back)
    return [ops.concat(halves, -1) for halves in zip(*(run(side, *sides[side]) for side in range(count)))]
