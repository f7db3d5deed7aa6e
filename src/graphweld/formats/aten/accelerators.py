"""The kernels that PyTorch picks on a GPU. What only such a kernel's backward form reads is None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.aten.attention import flash_attention, flash_attention_backward
from graphweld.formats.aten.norms import native_batch_norm
from graphweld.formats.aten.table import row
from graphweld.formats.aten.tensors import Tensor
from graphweld.ir import Value, dims
from graphweld.ir.types import U8

_WARP = 32  # the memory-efficient kernel pads its logarithms to a multiple of this


def _causal(is_causal: bool, query: Value, key: Value) -> bool:
    """FlashAttention aligns its mask with the last key, and the other kernels with the first."""
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise UnsupportedError("a causal mask needs as many queries as keys here", remedy="Pass the mask itself.")
    return is_causal


@row("_scaled_dot_product_flash_attention")
def flash(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    results = flash_attention(query, key, value, dropout_p, _causal(is_causal, query, key), None, scale)
    return *results, None, None, query.shape[-2], key.shape[-2], None, None, None


@row("_scaled_dot_product_efficient_attention")
def efficient(
    query: Value,
    key: Value,
    value: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    result, totals = flash_attention(query, key, value, dropout_p, is_causal, attn_bias, scale)
    padding = dims.ceil_div(query.shape[-2], _WARP) * _WARP - query.shape[-2]
    return result, ops.pad(totals, [(0, 0), (0, 0), (0, padding)]) if compute_log_sumexp else None, None, None


@row("_scaled_dot_product_cudnn_attention")
def cudnn(
    query: Value,
    key: Value,
    value: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    result, _ = flash_attention(query, key, value, dropout_p, is_causal, attn_bias, scale)
    return result, None, None, None, query.shape[-2], key.shape[-2], None, None, None


@row("_scaled_dot_product_flash_attention_backward")
def flash_backward(
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Any,
    cum_seq_q: None,
    cum_seq_k: None,
    max_q: Any,
    max_k: Any,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Any,
    philox_offset: Any,
    scale: float | None = None,
) -> tuple[Value, ...]:
    is_causal = _causal(is_causal, query, key)
    return flash_attention_backward(grad_out, query, key, value, out, out, dropout_p, is_causal, None, scale)


@row("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    attn_bias: Value | None,
    out: Value,
    logsumexp: Any,
    philox_seed: Any,
    philox_offset: Any,
    dropout_p: float,
    grad_input_mask: Sequence[Any],
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if grad_input_mask[3]:
        raise UnsupportedError("the gradient of attn_bias is not supported", remedy="Use gw.grad on the forward graph.")
    return *flash_attention_backward(
        grad_out, query, key, value, out, out, dropout_p, is_causal, attn_bias, scale
    ), None


@row("cudnn_batch_norm")
def cudnn_batch_norm(
    input: Value,
    weight: Value,
    bias: Value | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: float,
    epsilon: float,
) -> tuple[Value, ...]:
    options = training, exponential_average_factor, epsilon
    return *native_batch_norm(input, weight, bias, running_mean, running_var, *options), ops.full([0], 0, U8)
