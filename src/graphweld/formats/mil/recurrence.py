"""Recurrent layers as MIL's own. Their weights must be stored as MIL takes them, since it accepts only constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.formats.mil.builder import FunctionBuilder, Operand
from graphweld.formats.mil.emission import MIL, are_weights, is_real, row
from graphweld.formats.mil.syntax import Variable
from graphweld.formats.writing.recurrence import LAYERS, has_plain_shapes, layer_of
from graphweld.ir import Node, Op, Value
from graphweld.ir.copying import copy_node

_ACTIVATIONS = {"identity": "linear", "sigmoid": "sigmoid", "tanh": "tanh", "relu": "relu"}
_ROLES: dict[Op, Sequence[str]] = {
    ops.lstm: ("recurrent_activation", "cell_activation", "activation"),
    ops.gru: ("recurrent_activation", "activation"),
    ops.rnn: ("activation",),
}


def _is_native(node: Node) -> bool:
    layer = layer_of(node)
    if layer.lengths or layer.projection or layer.coupled or layer.reset_after or layer.clip is not None:
        return False
    fits = layer.order in (None, "ifoc", "rnu") and not (layer.input_bias and layer.hidden_bias)
    fits &= all(name in _ACTIVATIONS for name, *_ in layer.activations)
    return fits and is_real(node) and has_plain_shapes(node) and are_weights(node.inputs[1 + len(layer.states) :])


@MIL.substitute(*LAYERS)
def _flipped(node: Node, x: Value, *rest: Value) -> Sequence[Value] | None:
    """MIL's own "reverse" would leave the outputs in the order in which it made them."""
    if not _is_native(node):
        return None
    outputs, *states = copy_node(node, [ops.flip(x, 0), *rest], reverse=False)
    return [ops.flip(outputs, 0), *states]


@row(*LAYERS, when=lambda node: _is_native(node) and not node.attrs["reverse"])
def _layer(out: FunctionBuilder, node: Node, *operands: Operand) -> list[Operand]:
    layer, found = layer_of(node), dict(zip(node.inputs, operands))
    tensors = {"x": layer.x, "initial_h": layer.h, "initial_c": layer.c, "peephole": layer.peephole}
    tensors |= {"weight_ih": layer.input_weight, "weight_hh": layer.hidden_weight}
    tensors |= {"bias": layer.input_bias or layer.hidden_bias}
    arguments: dict[str, Any] = {key: found.get(x) for key, x in tensors.items()}
    arguments |= {role: _ACTIVATIONS[name] for role, (name, *_) in zip(_ROLES[node.op], layer.activations)}
    clip = None if layer.cell_clip is None else np.array(layer.cell_clip, layer.x.dtype)
    results = out.declare(node, node.outputs)
    out.emit(node.op.name, results, clip=clip, direction="forward", output_sequence=True, **arguments)
    return [Variable(name) for _, name in results]
