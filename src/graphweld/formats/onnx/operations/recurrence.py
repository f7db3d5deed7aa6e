"""RNN, GRU and LSTM, as loops over time. The inputs are projected all at once, outside the loop."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats import recipes
from graphweld.formats.onnx.operations import arithmetic
from graphweld.formats.onnx.operations.table import rule
from graphweld.formats.tables import choose
from graphweld.ir import Value

Values = list[Value]
Activation = Callable[[Value], Value]
Cell = Callable[[Value, Values], Values]  # (the input's projection, the state) -> the next state, its output first
# (one direction's number, its activations) -> the bias to add to the input's projection, and the cell
CellMaker = Callable[[int, Sequence[Activation]], tuple[Value | None, Cell]]

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "elu": arithmetic.elu,
    "hardsigmoid": arithmetic.hard_sigmoid,
    "leakyrelu": arithmetic.leaky_relu,
    "relu": ops.relu,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha,
    "sigmoid": ops.sigmoid,
    "softplus": recipes.softplus,
    "softsign": lambda x: x / (1 + ops.abs(x)),
    "tanh": ops.tanh,
    "thresholdedrelu": arithmetic.thresholded_relu,
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    """The alphas and betas go, in order, to the activations that take one."""
    unused = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function = choose("activations", name.lower(), _ACTIVATIONS)
        taken = inspect.signature(function).parameters
        yield functools.partial(function, **{key: rest.pop(0) for key, rest in unused.items() if key in taken and rest})


def _row(x: Value, at: int) -> Value:
    return ops.squeeze(ops.narrow(x, 0, at, 1), 0)


def _parts(x: Value, count: int) -> Values:
    return ops.split(x, -1, [x.shape[-1] // count] * count)


def _clipped(x: Value, clip: float | None) -> Value:
    return x if clip is None else recipes.clamp(x, -clip, clip)


def _layer(
    make_cell: CellMaker,
    X: Value,
    W: Value,
    R: Value,
    lengths: Value | None,
    initial: Sequence[Value | None],
    activations: Sequence[Activation],
    direction: str,
    layout: int,
    hidden_size: int | None,
) -> tuple[Value, ...]:
    def time_major(x: Value) -> Value:
        return ops.swap_axes(x, 0, 1) if layout else x

    if any(x.rank != 3 for x in (X, W, R, *filter(None, initial))):
        raise GraphError(f"a recurrent layer needs its input, weights and state in rank 3, and its input is {X.type}")
    if isinstance(R.shape[2], int) and hidden_size not in (None, R.shape[2]):
        raise GraphError(f"hidden_size={hidden_size} does not match the weights {R.type}")
    X = time_major(X)
    sides = choose("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    zeros, each = ops.full((X.shape[1], R.shape[2]), 0, X.dtype), len(activations) // len(sides)
    finals, outputs = [], []
    for at, reverse in enumerate(sides):
        bias, cell = make_cell(at, activations[at * each : (at + 1) * each])
        state = [zeros if x is None else ops.relabel(_row(time_major(x), at), zeros.shape) for x in initial]
        final, output = _sweep(cell, ops.linear(X, _row(W, at), bias), state, lengths, reverse)
        finals.append(final)
        outputs.append(output)
    Y = ops.stack(outputs, 1)
    return ops.move_axis(Y, 2, 0) if layout else Y, *(time_major(ops.stack(states, 0)) for states in zip(*finals))


def _sweep(cell: Cell, x: Value, initial: Values, lengths: Value | None, reverse: bool) -> tuple[Values, Value]:
    def step(_: Value, state: Values, rows: Values) -> tuple[Values, Values]:
        following = cell(rows[0], state)
        if lengths is None:
            return following, following[:1]
        return [ops.select(rows[1], new, old) for new, old in zip(following, state)], [
            ops.select(rows[1], following[0], 0)
        ]

    sequences = [x]
    if lengths is not None:
        ends = ops.unsqueeze(ops.cast(lengths, "int64"), 1)
        sequences.append(ops.positions(x.shape, 0) < ends)
    final, (output,) = ops.scan(step, x.shape[0], initial, sequences, reverse=reverse)
    return final if lengths is None else [ops.select(ends > 0, state, 0) for state in final], output


def _summed_bias(B: Value | None, at: int) -> Value | None:
    return B and ops.add(*_parts(_row(B, at), 2))


def _chosen(names: Any, defaults: list[str], W: Value, alphas: Any, betas: Any) -> list[Activation]:
    count = len(defaults) * recipes.fixed(W.shape[0])
    return list(_activations((names or defaults * 2)[:count], alphas, betas))


@rule("RNN")
def rnn(
    X: Value,
    W: Value,
    R: Value,
    B: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    def make_cell(at: int, functions: Sequence[Activation]) -> tuple[Value | None, Cell]:
        (f,), weight = functions, _row(R, at)
        return _summed_bias(B, at), lambda x, state: [f(_clipped(x + ops.linear(state[0], weight), clip))]

    chosen = _chosen(activations, ["Tanh"], W, activation_alpha, activation_beta)
    return _layer(make_cell, X, W, R, sequence_lens, [initial_h], chosen, direction, layout, hidden_size)


@rule("GRU")
def gru(
    X: Value,
    W: Value,
    R: Value,
    B: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    def make_cell(at: int, functions: Sequence[Activation]) -> tuple[Value | None, Cell]:
        (f, g), weight, size = functions, _row(R, at), R.shape[2]
        gates, last = ops.split(weight, 0, [2 * size, size])
        if B is not None and linear_before_reset:
            outer_bias, inner_bias = _parts(_row(B, at), 2)

        def cell(x: Value, state: Values) -> Values:
            (h,), (x_keep, x_reset, x_new) = state, _parts(x, 3)
            old = (
                _parts(ops.linear(h, weight, B and inner_bias), 3)
                if linear_before_reset
                else _parts(ops.linear(h, gates), 2)
            )
            keep, reset = f(_clipped(x_keep + old[0], clip)), f(_clipped(x_reset + old[1], clip))
            candidate = g(
                _clipped(x_new + (reset * old[2] if linear_before_reset else ops.linear(reset * h, last)), clip)
            )
            return [(1 - keep) * candidate + keep * h]

        return (B and outer_bias) if linear_before_reset else _summed_bias(B, at), cell

    chosen = _chosen(activations, ["Sigmoid", "Tanh"], W, activation_alpha, activation_beta)
    return _layer(make_cell, X, W, R, sequence_lens, [initial_h], chosen, direction, layout, hidden_size)


@rule("LSTM")
def lstm(
    X: Value,
    W: Value,
    R: Value,
    B: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    P: Value | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    def make_cell(at: int, functions: Sequence[Activation]) -> tuple[Value | None, Cell]:
        (f, g, h), weight, peepholes = functions, _row(R, at), P and _parts(_row(P, at), 3)

        def cell(x: Value, state: Values) -> Values:
            *gates, candidate = _parts(x + ops.linear(state[0], weight), 4)  # input, output, forget, cell

            def gate(which: int, memory: Value) -> Value:
                return f(_clipped(gates[which] + peepholes[which] * memory if peepholes else gates[which], clip))

            admit = gate(0, state[1])
            keep = 1 - admit if input_forget else gate(2, state[1])
            memory = keep * state[1] + admit * g(_clipped(candidate, clip))
            return [gate(1, memory) * h(memory), memory]

        return _summed_bias(B, at), cell

    chosen = _chosen(activations, ["Sigmoid", "Tanh", "Tanh"], W, activation_alpha, activation_beta)
    return _layer(make_cell, X, W, R, sequence_lens, [initial_h, initial_c], chosen, direction, layout, hidden_size)
