"""ONNX's operators, one family to a file. Those that the standard defines as functions mostly need no rule."""

from graphweld.formats.onnx.operations import (  # noqa: F401
    arithmetic,
    attention,
    control,
    detection,
    fused,
    grouped_attention,
    indexing,
    layers,
    qlinear,
    quantization,
    randomness,
    recurrence,
    reductions,
    resampling,
    sequences,
    shapes,
    signals,
    windows,
)
from graphweld.formats.onnx.operations.table import OPERATIONS

__all__ = ["OPERATIONS"]
