"""Recurrent cells, and the layers that loop over them."""

from __future__ import annotations

from collections.abc import Callable

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.aten.creation import native_dropout
from graphweld.formats.aten.scalars import Values
from graphweld.formats.aten.table import row
from graphweld.formats.aten.views import chunk, select
from graphweld.ir import Value

# (the input's projection, the hidden state's projection, the state) -> the next state, whose first item is the output
Cell = Callable[[Value, Value, Values], Values]


def _lstm(fresh: Value, old: Value, state: Values) -> Values:
    admit, keep, candidate, emit = chunk(fresh + old, 4, -1)
    cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    return [ops.sigmoid(emit) * ops.tanh(cell), cell]


def _gru(fresh: Value, old: Value, state: Values) -> Values:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = chunk(fresh, 3, -1), chunk(old, 3, -1)
    candidate = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
    return [candidate + ops.sigmoid(x_keep + h_keep) * (state[0] - candidate)]


def _sweep(cell: Cell, x: Value, initial: Values, weights: Values, reverse: bool) -> tuple[Values, Values]:
    """The final state and the outputs of one direction. The inputs are projected all at once, outside the loop."""
    w_ih, w_hh, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    b_ih, b_hh = rest or (None, None)

    def step(_: Value, state: Values, rows: Values) -> tuple[Values, Values]:
        state = cell(rows[0], ops.linear(state[0], w_hh, b_hh), state)
        if projection is not None:
            state[0] = ops.linear(state[0], projection)
        return state, state[:1]

    return ops.scan(step, x.shape[0], initial, [ops.linear(x, w_ih, b_ih)], reverse=reverse)


def _recurrent(name: str, cell: Cell) -> None:
    @row(f"{name}_cell")
    def one_step(
        input: Value, hx: Value | Values, w_ih: Value, w_hh: Value, b_ih: Value | None = None, b_hh: Value | None = None
    ) -> Value | tuple[Value, ...]:
        state = hx if isinstance(hx, list) else [hx]
        state = cell(ops.linear(input, w_ih, b_ih), ops.linear(state[0], w_hh, b_hh), state)
        return tuple(state) if isinstance(hx, list) else state[0]

    @row(name)
    def layers(
        input: Value,
        hx: Value | Values,
        params: Values,
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Value, ...]:
        sides, each = 1 + bidirectional, 4 if has_biases else 2
        each += isinstance(hx, list) and hx[0].shape[-1] != hx[1].shape[-1]  # an LSTM that projects its output
        if len(params) != num_layers * sides * each:
            raise GraphError(f"{name} has {len(params)} weights where {num_layers * sides * each} were expected")
        x = ops.swap_axes(input, 0, 1) if batch_first else input
        finals, outputs = [], []
        for at in range(num_layers * sides):
            initial = [select(state, 0, at) for state in (hx if isinstance(hx, list) else [hx])]
            final, (output,) = _sweep(cell, x, initial, params[at * each : (at + 1) * each], reverse=at % sides == 1)
            finals.append(final)
            outputs.append(output)
            if len(outputs) == sides:
                x, outputs = ops.concat(outputs, -1), []
                if train and dropout and at + 1 < num_layers * sides:
                    x = native_dropout(x, dropout, train)[0]
        return ops.swap_axes(x, 0, 1) if batch_first else x, *(ops.stack(states, 0) for states in zip(*finals))


_recurrent("lstm", _lstm)
_recurrent("gru", _gru)
_recurrent("rnn_tanh", lambda fresh, old, state: [ops.tanh(fresh + old)])
_recurrent("rnn_relu", lambda fresh, old, state: [ops.relu(fresh + old)])
