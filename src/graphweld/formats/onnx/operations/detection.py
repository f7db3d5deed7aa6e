"""Choosing among detected boxes."""

from __future__ import annotations

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.onnx.operations.table import rule
from graphweld.ir import Value
from graphweld.ir.types import I64


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    center_point_box: int = 0,
) -> Value:
    batch, classes, count = scores.shape
    a, b = ops.split(boxes, 2, [2, 2])
    corners = ops.concat([a - b / 2, a + b / 2] if center_point_box else [ops.minimum(a, b), ops.maximum(a, b)], 2)
    ranked, order = ops.top_k(scores, count)
    rows = (batch * classes, count)
    candidates = ops.reshape(ops.gather(corners, [ops.positions(order.shape, 0), order]), (*rows, 4))
    valid = ops.full(rows, True, bool) if score_threshold is None else ops.reshape(ranked > score_threshold, rows)
    threshold = 0.0 if iou_threshold is None else ops.reshape(iou_threshold, ())
    kept = ops.suppress(candidates, ops.full(rows, 0, I64), valid, threshold, inclusive=False)
    kept &= ops.cumulate(ops.cast(kept, I64), "sum", 1) <= (max_output_boxes_per_class or 0)
    image, kind, rank = common.nonzero(ops.reshape(kept, scores.shape))
    return ops.stack([image, kind, ops.gather(order, [image, kind, rank])], 1)
