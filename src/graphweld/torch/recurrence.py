"""Keeps recurrent layers whole while PyTorch traces for us.

PyTorch unrolls them, which fixes the sequence's length and makes the graph as long as the sequence. Here each layer
becomes one operation of our own instead, and its gradient another. Tracing for anyone else is left as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables.builder import VariableBuilder

from graphweld.formats import aten
from graphweld.formats.aten import Tensor
from graphweld.formats.aten.backward import pull_back
from graphweld.formats.aten.scalars import Values
from graphweld.formats.aten.table import row
from graphweld.ir import Value

BACKEND = "graphweld"

_exporting = ContextVar("exporting", default=False)


@contextmanager
def as_loops() -> Iterator[None]:
    token = _exporting.set(True)
    try:
        yield
    finally:
        _exporting.reset(token)


def _is_for_us() -> bool:
    output = getattr(getattr(tls, "current_tx", None), "output", None)
    return _exporting.get() or getattr(getattr(output, "compiler_fn", None), "_compiler_name", None) == BACKEND


def _arguments(kind: str, tensors: Sequence[Any], has_biases: bool, bidirectional: bool) -> list[Any]:
    """ATen's arguments for one layer. `tensors` is the sequence, the initial state, and then the weights."""
    x, *rest = tensors
    state, weights = (rest[:2], rest[2:]) if kind == "lstm" else (rest[0], rest[1:])
    return [x, state, weights, has_biases, 1, 0.0, False, bidirectional, False]


def _in_eager(kind: str, tensors: Sequence[torch.Tensor], *options: bool) -> list[torch.Tensor]:
    return [x.contiguous() for x in getattr(torch, kind)(*_arguments(kind, tensors, *options))]


@torch.library.custom_op("graphweld::recurrent", mutates_args=())
def _layer(kind: str, tensors: list[torch.Tensor], has_biases: bool, bidirectional: bool) -> list[torch.Tensor]:
    return _in_eager(kind, tensors, has_biases, bidirectional)


@torch.library.custom_op("graphweld::recurrent_backward", mutates_args=())
def _layer_backward(
    gradients: list[torch.Tensor], kind: str, tensors: list[torch.Tensor], has_biases: bool, bidirectional: bool
) -> list[torch.Tensor]:
    pullback = torch.func.vjp(lambda given: _in_eager(kind, given, has_biases, bidirectional), tensors)[1]
    return [x.contiguous() for x in pullback(gradients)[0]]


@_layer.register_fake
def _layer_types(kind: str, tensors: list[torch.Tensor], has_biases: bool, bidirectional: bool) -> list[torch.Tensor]:
    x, *state = tensors[: 3 if kind == "lstm" else 2]
    sides, batch, width = state[0].shape
    return [x.new_empty((x.shape[0], batch, sides * width)), *(x.new_empty(part.shape) for part in state)]


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.kind, tensors, *ctx.options = inputs
    ctx.save_for_backward(*tensors)


_layer_backward.register_fake(lambda gradients, kind, tensors, *options: [x.new_empty(x.shape) for x in tensors])
_layer.register_autograd(
    lambda ctx, gradients: (None, _layer_backward(gradients, ctx.kind, [*ctx.saved_tensors], *ctx.options), None, None),
    setup_context=_save,
)


@row("graphweld.recurrent")
def layer(kind: str, tensors: Values, has_biases: bool, bidirectional: bool) -> list[Value]:
    return [x.value for x in aten.call(kind, _arguments(kind, [*map(Tensor, tensors)], has_biases, bidirectional))]


@row("graphweld.recurrent_backward")
def layer_backward(gradients: Values, kind: str, tensors: Values, has_biases: bool, bidirectional: bool) -> list[Value]:
    return pull_back(lambda *given: layer(kind, [*given], has_biases, bidirectional), tensors, gradients)


def _by_layers(kind: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        x, hx, weights, has_biases, count, dropout, train, bidirectional, batch_first = arguments
        if not _is_for_us() or x.device.type not in ("cpu", "cuda"):
            return otherwise(*arguments)
        if torch.is_autocast_enabled(x.device.type):
            if kind != "lstm" or hx[0].shape != hx[1].shape or x.dtype == torch.float64:
                return otherwise(*arguments)  # eager casts only the products of these
            dtype = torch.get_autocast_dtype("cpu") if x.is_cpu else torch.float16  # as oneDNN and cuDNN get them
            x, hx, weights = x.to(dtype), [part.to(dtype) for part in hx], [weight.to(dtype) for weight in weights]
        x, sides, each, finals = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, len(weights) // count, []
        for at in range(count):
            state = [part.narrow(0, at * sides, sides) for part in (hx if kind == "lstm" else [hx])]
            x = torch.dropout(x, dropout, True) if at and train and dropout else x
            x, *final = _layer(kind, [x, *state, *weights[at * each : (at + 1) * each]], has_biases, bidirectional)
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*finals))

    return kernel


def _wrap_module(builder: VariableBuilder, module: torch.nn.Module) -> Any:
    """Dynamo hides recurrent layers unless `allow_rnn` is set, and a back end is not asked until it has traced."""
    if not isinstance(module, torch.nn.RNNBase) or not _is_for_us():
        return _dynamos_wrap_module(builder, module)
    with torch._dynamo.config.patch(allow_rnn=True):
        return _dynamos_wrap_module(builder, module)


_dynamos_wrap_module = VariableBuilder.wrap_module
VariableBuilder.wrap_module = _wrap_module

# These kernels serve only the Python dispatcher, which tracing uses and eager PyTorch does not.
for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _operation = getattr(torch.ops.aten, _kind).input
    for _key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
        _operation.py_kernels[_key] = _by_layers(_kind, _operation.py_kernels[_key])
    _operation._dispatch_cache.clear()
