"""Recurrent layers, rearranged for the dialects that have operations for them."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from graphweld import ops
from graphweld.ir import Node, Op, TensorType, Value, current
from graphweld.ops.recurrent import reordered

LAYERS = (ops.lstm, ops.gru, ops.rnn)


class NativeLayer(Op):
    """A recurrent layer with the operands and results that one dialect wants. It exists only while writing.

    The steps around it are then ordinary nodes, which cancel those that reading it back adds.
    """

    def __call__(
        self, operands: Sequence[Value | None], results: Sequence[TensorType], **attrs: Any
    ) -> Sequence[Value]:
        absent = [at for at, x in enumerate(operands) if x is None]
        return current().emit(self, [x for x in operands if x], results=list(results), absent=absent, **attrs)

    def infer(self, *operands: TensorType, results: Sequence[TensorType], **attrs: Any) -> Sequence[TensorType]:
        return results


native_layer = NativeLayer("native_layer")


def layer_of(node: Node, order: str | None = None) -> Any:
    """A layer's operands and attributes by name, with the gates in `order`. What its kind of layer lacks is None."""
    assert isinstance(node.op, ops.Composite)
    parts: dict[str, Any] = dict.fromkeys(
        ("c", "peephole", "projection", "order", "cell_clip", "coupled", "reset_after")
    )
    parts.update(zip(node.op.signature.parameters, ops.with_gaps(node)), **node.attrs)
    if (given := parts["order"]) and order:
        for name in ("input_weight", "hidden_weight", "input_bias", "hidden_bias"):
            parts[name] = parts[name] and reordered(parts[name], given, order)
        if parts["peephole"]:
            parts["peephole"] = reordered(parts["peephole"], given.replace("c", ""), order.replace("c", ""))
    return SimpleNamespace(**parts, states=[x for x in (parts["h"], parts["c"]) if x])


def has_plain_shapes(node: Node) -> bool:
    """Whether no operand is empty or counts on being broadcast, and only the steps and the batch vary in size."""
    layer = layer_of(node)
    weights = layer.input_weight, layer.hidden_weight
    fits = layer.x.rank == 3 and all(x.rank == 2 and x.type.is_static for x in weights)
    fits &= all(x is None or x.shape == weights[1].shape[:1] for x in (layer.input_bias, layer.hidden_bias))
    fits &= all(x.shape[0] == layer.x.shape[1] for x in layer.states)
    return fits and all(x.type.size != 0 for x in node.inputs)


def bias_or_zeros(bias: Value | None, weight: Value) -> Value:
    return bias or ops.full(weight.shape[:1], -0.0, weight.dtype)  # which `canonicalize` knows to add nothing
