"""ONNX's operators, one family to a file. Those that the standard defines as functions mostly need no rule."""

from graphweld.formats.onnx.operations import (  # noqa: F401
    alignment,
    arithmetic,
    attention,
    control,
    detection,
    epilogues,
    experts,
    fused,
    gguf,
    grouped_attention,
    indexing,
    layers,
    linear_attention,
    nchwc,
    ngrams,
    qlinear,
    quantization,
    randomness,
    recurrence,
    reductions,
    resampling,
    rotary,
    sequences,
    shapes,
    signals,
    windows,
)
from graphweld.formats.onnx.operations.table import OPERATIONS

__all__ = ["OPERATIONS"]
