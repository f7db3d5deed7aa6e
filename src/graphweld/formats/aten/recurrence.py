"""Recurrent cells, and stacks of recurrent layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.formats.aten.creation import native_dropout
from graphweld.formats.aten.scalars import Ints, Values
from graphweld.formats.aten.table import row
from graphweld.formats.aten.views import select
from graphweld.formats.tables import only
from graphweld.ir import Value
from graphweld.ir.types import U8
from graphweld.ops import recurrent

# (the input's projection, the state, w_hh, b_hh) -> the next state
Cell = Callable[..., Value | tuple[Value, ...]]


def _recurrent(name: str, layer: Callable[..., Values], cell: Cell) -> None:
    @row(f"{name}_cell")
    def one_step(
        input: Value, hx: Value | Values, w_ih: Value, w_hh: Value, b_ih: Value | None = None, b_hh: Value | None = None
    ) -> Value | tuple[Value, ...]:
        return cell(ops.linear(input, w_ih, b_ih), hx, w_hh, b_hh)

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
        projects = isinstance(hx, list) and hx[0].shape[-1] != hx[1].shape[-1]
        sides, each = 1 + bidirectional, (4 if has_biases else 2) + projects
        if len(params) != num_layers * sides * each:
            raise GraphError(f"{name} has {len(params)} weights where {num_layers * sides * each} were expected")
        x = ops.swap_axes(input, 0, 1) if batch_first else input
        finals, outputs = [], []
        for at in range(num_layers * sides):
            initial = [select(state, 0, at) for state in (hx if isinstance(hx, list) else [hx])]
            weights = params[at * each : (at + 1) * each]
            projection = {"projection": weights.pop()} if projects else {}
            output, *final = layer(x, *initial, *weights, **projection, reverse=at % sides == 1)
            finals.append(final)
            outputs.append(output)
            if len(outputs) == sides:
                x, outputs = ops.concat(outputs, -1), []
                if train and dropout and at + 1 < num_layers * sides:
                    x = native_dropout(x, dropout, train)[0]
        return ops.swap_axes(x, 0, 1) if batch_first else x, *(ops.stack(states, 0) for states in zip(*finals))


_recurrent("lstm", ops.lstm, lambda x, hx, *hh: tuple(recurrent.lstm_cell(x + ops.linear(hx[0], *hh), hx[1])))
_recurrent("gru", ops.gru, recurrent.gru_cell)
_recurrent("rnn_tanh", ops.rnn, lambda x, h, *hh: ops.tanh(x + ops.linear(h, *hh)))
_recurrent(
    "rnn_relu", partial(ops.rnn, activations=[recurrent.RELU]), lambda x, h, *hh: ops.relu(x + ops.linear(h, *hh))
)


@row()
def mkldnn_rnn_layer(
    input: Value,
    weight0: Value,
    weight1: Value,
    weight2: Value,
    weight3: Value,
    hx_: Value,
    cx_: Value,
    reverse: bool,
    batch_sizes: Ints,
    mode: int,
    hidden_size: int,
    num_layers: int,
    has_biases: bool,
    bidirectional: bool,
    batch_first: bool,
    train: bool,
) -> tuple[Value, ...]:
    """One direction of one LSTM layer, steps first whatever `batch_first` says. The last result is for oneDNN."""
    only("mode", mode, 2)
    only("batch_sizes", tuple(batch_sizes), ())
    states = [ops.reshape(state, state.shape[-2:]) for state in (hx_, cx_)]
    output, h, c = ops.lstm(input, *states, weight0, weight1, *[weight2, weight3] * has_biases, reverse=reverse)
    return output, ops.reshape(h, hx_.shape), ops.reshape(c, cx_.shape), ops.full((0,), 0, U8)
