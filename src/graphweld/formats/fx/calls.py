"""What a printed node calls: one of `targets`, or else what only dumps hold, or else PyTorch's long tail."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes

from graphweld import ops
from graphweld.errors import GraphError, ReadError, UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Tensor, dumped, strided
from graphweld.formats.fx import higher_order, targets
from graphweld.formats.reading import note
from graphweld.ir import DType
from graphweld.ir.types import F32, F64, FLOATS, I32
from graphweld.ops.transformer import attention_scores, head_matmul, masked_scores

_HIGHER_ORDER = re.compile(r"(?:torch\.ops\.higher_order\.)?(\w+)")
# These matter to autograd, to profilers or to the tracer, but not to any value.
_BOOKKEEPING = re.compile(
    r"torch\.(_C\._(set_grad_enabled|log_api_usage_once)|_check_is_size|ops\.profiler\._record_function_[\w.]+"
    r"|_C\._autograd\._saved_tensors_hooks_\w+|autograd\.function\.FunctionCtx|amp\.autocast_mode\._exit_autocast)"
)


def nothing(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The target of a node that has no bearing on the results."""


def resolve(opcode: str, target: str) -> targets.Target | None:
    """The function for a `call_function` or `call_method` node, or None if there is none."""
    name = target.rpartition(".")[2]
    if name in strided.OPERATIONS:
        return functools.partial(strided.call, name)
    if opcode == "call_method":
        return dumped.or_followed(targets.resolve(opcode, target), f"Tensor.{target}")
    if opcode != "call_function":
        return None
    if (match := _HIGHER_ORDER.fullmatch(target)) and match[1] in _TAKING_GRAPHS:
        return functools.partial(_with_graphs, _TAKING_GRAPHS[match[1]])
    if _BOOKKEEPING.fullmatch(target):
        return nothing
    if target in _SPECIAL:
        return _SPECIAL[target]
    path = re.sub(r"_C\._(linalg|special)\.\1_", r"\1.", target.replace("_C._nn", "nn.functional"))
    return dumped.or_followed(targets.resolve(opcode, target), path)


def _with_graphs(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        remedy = "Copy the subgraphs too. module.print_readable() prints them, and print(module.graph) does not."
        raise ReadError(f"its arguments do not fit: {error}", remedy=remedy) from error


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    """Both subgraphs are written for one score. The logarithms among the results are to base 2."""
    note("flex_attention is masked by its mask function; its tables of blocks, which only save work, are not read")
    q, k, v = (ops.cast(x.value, F64 if x.dtype == F64 else F32) for x in (query, key, value))
    scores = attention_scores(q, k, scale, grouped=True)
    places = [Tensor(ops.cast(ops.positions(scores.shape, axis), I32)) for axis in range(scores.rank)]
    plain = ops.cast(scores, query.dtype)
    changed = score_mod(Tensor(plain), *places, *score_operands, is_mapped=True).value
    kept = block_mask[-1](*places, *mask_operands, is_mapped=True).value
    scores = ops.broadcast(masked_scores(ops.cast(changed, q.dtype), kept), scores.shape)
    if changed is plain:  # the score function does nothing
        mixed = ops.attention(q, k, v, kept, scale=scale, grouped=True, safe=True)
    else:
        mixed = head_matmul(ops.safe_softmax(scores), v, grouped=True)
    logarithms = (aten.call(name, [Tensor(scores), [-1]]).value / math.log(2) for name in ("logsumexp", "amax"))
    return Tensor(ops.cast(mixed, query.dtype)), *map(Tensor, logarithms)


def _inlined(body: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    return body(*operands)


def _custom_function(forward: Callable[..., Any], backward: Any, *operands: Any, **options: Any) -> Any:
    """`forward` also returns what it saves. While there was a mask of the arguments, it took a context first."""
    return forward(*[None] * ("args_tensor_mask" in options), *operands)[0]


def _enter_autocast(device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
    if enabled:
        raise UnsupportedError("autocast is not supported here", remedy="Print the ATen graph, which has the casts.")


def _size(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sizes)


def _limits(type: DType) -> targets.Limits:
    if type not in FLOATS:
        raise GraphError(f"finfo needs a floating-point type, not {type}")
    limits = ml_dtypes.finfo(type)
    return targets.Limits(*(float(getattr(limits, name)) for name in targets.Limits._fields))


_SPECIAL: dict[str, targets.Target] = {
    "torch.amp.autocast_mode._enter_autocast": functools.partial(targets.checked, _enter_autocast),
    "torch.Size": functools.partial(targets.checked, _size),
    "torch.finfo": functools.partial(targets.checked, _limits),
    "torch._check": lambda args, kwargs: aten.call("_assert", [*args[:1], "a torch._check of the model does not hold"]),
    "executorch.exir.memory.view": functools.partial(aten.call, "view"),
    "executorch.exir.memory.alloc": nothing,  # only ever an `out=`, whose operation also returns its result
}
_TAKING_GRAPHS: dict[str, Callable[..., Any]] = {
    **higher_order.OPERATIONS,
    **dict.fromkeys(("wrap", "tag_activation_checkpoint", "executorch_call_delegate"), _inlined),
    "autograd_function_apply": _custom_function,
    "flex_attention": _flex_attention,
}
