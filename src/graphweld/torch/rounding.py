"""Replaces the calls in Dynamo's graph that AOT Autograd would trace with another rounding than eager PyTorch's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from graphweld import ops
from graphweld.formats.aten import pooling
from graphweld.formats.aten.backward import pull_back
from graphweld.formats.aten.scalars import Dims
from graphweld.formats.aten.table import row
from graphweld.ir import Value

_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear")


def round_as_eager(module: fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and (replacement := _replacement(node)):
                    node.target = replacement
                    part.recompile()


def _replacement(node: fx.Node) -> Callable[..., Any] | None:
    if node.target is functional.interpolate:
        return _interpolate
    if node.target in (operator.floordiv, operator.mod) and isinstance(node.meta.get("example_value"), torch.SymFloat):
        return _floor_divide if node.target is operator.floordiv else _modulo
    return None


def _floor_divide(a: Any, b: Any) -> Any:
    """PyTorch's symbols take `floor(a / b)`, which makes `1 // 0.1` 10 instead of 9."""
    return a // b if isinstance(b, int | float) and b % 1 == 0 else _fixed(a) // _fixed(b)


def _modulo(a: Any, b: Any) -> Any:
    return _fixed(a) % _fixed(b)


def _fixed(number: Any) -> Any:
    """Its present value, under a guard."""
    is_unknown = isinstance(number, torch.SymInt | torch.SymFloat) and has_free_unbacked_symbols(number)
    return number if is_unknown else guard_scalar(number)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """PyTorch's decomposition picks other pixels than its kernels do, so only its result's shape is kept."""
    like = functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    if mode not in _MODES or antialias or is_transformed or not input.is_cpu or is_traceable_wrapper_subclass(input):
        return like
    scales = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.ndim - 2)
    scales = [] if scale_factor is None or recompute_scale_factor else [*map(float, scales)]
    if (mode == "nearest" and set(scales) == {2}) or ("linear" in mode and not input.is_floating_point()):
        return like  # the first is exact as it is, and the second has a fixed-point decomposition
    resized = _resize(input.to(like.dtype), like.shape[2:], scales, mode, align_corners)
    return resized.contiguous(memory_format=torch._prims_common.suggest_memory_format(like))


def _in_eager(x: torch.Tensor, size: Sequence[int], scales: Sequence[float], *options: Any) -> torch.Tensor:
    return functional.interpolate(x, None if scales else size, scales or None, *options).contiguous()


@torch.library.custom_op("graphweld::resize", mutates_args=())
def _resize(
    x: torch.Tensor, size: Sequence[int], scales: Sequence[float], mode: str, align_corners: bool | None
) -> torch.Tensor:
    return _in_eager(x, size, scales, mode, align_corners)


@torch.library.custom_op("graphweld::resize_backward", mutates_args=())
def _resize_backward(
    gradient: torch.Tensor, shape: Sequence[int], scales: Sequence[float], mode: str, align_corners: bool | None
) -> torch.Tensor:
    options = gradient.shape[2:], scales, mode, align_corners
    return torch.func.vjp(lambda x: _in_eager(x, *options), gradient.new_zeros(shape))[1](gradient)[0].contiguous()


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, _, *ctx.options = inputs
    ctx.shape = x.shape


_resize.register_fake(lambda x, size, *options: x.new_empty((*x.shape[:2], *size)))
_resize_backward.register_fake(lambda gradient, shape, *options: gradient.new_empty(shape))
_resize.register_autograd(
    lambda ctx, gradient: (_resize_backward(gradient, ctx.shape, *ctx.options), None, None, None, None),
    setup_context=_save,
)


@row("graphweld.resize")
def resize(x: Value, size: Dims, scales: list[float], mode: str, align_corners: bool | None = None) -> Value:
    return pooling.interpolate(x, size, scales or None, mode, align_corners)


@row("graphweld.resize_backward")
def resize_backward(
    gradient: Value, shape: Dims, scales: list[float], mode: str, align_corners: bool | None = None
) -> Value:
    """Resizing is linear, so any input will do."""
    options = [*gradient.shape[2:]], scales, mode, align_corners
    return pull_back(lambda x: [resize(x, *options)], [ops.full(shape, 0, gradient.dtype)], [gradient])[0]
