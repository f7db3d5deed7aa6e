"""SSD's anchors, and decoding boxes from them. A box is (x1, y1, x2, y2), as fractions of the image."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphweld import ops
from graphweld.formats import common
from graphweld.formats.relay.operations.table import rule
from graphweld.formats.relay.operations.vision import blanked, leading, pick
from graphweld.ir import Value


@rule("vision.multibox_prior")
def multibox_prior(
    data: Value,
    sizes: Sequence[float] = (1,),
    ratios: Sequence[float] = (1,),
    steps: Sequence[float] = (-1, -1),
    offsets: Sequence[float] = (0.5, 0.5),
    clip: bool = False,
) -> Value:
    """Around each pixel: a square of each size, then the first size in each further ratio."""
    height, width = map(common.fixed, data.shape[2:])
    rows, columns = (
        (np.arange(count) + offset) * (step if step > 0 else 1 / count)
        for count, step, offset in zip((height, width), steps, offsets, strict=True)
    )
    shapes = [(size, size) for size in sizes] + [(sizes[0] * math.sqrt(r), sizes[0] / math.sqrt(r)) for r in ratios[1:]]
    halves = np.array(shapes) * (height / width, 1) / 2
    centres = np.stack(np.meshgrid(columns, rows), -1)[:, :, None]
    boxes = np.concatenate([centres - halves, centres + halves], -1).reshape(1, -1, 4)
    return ops.constant(boxes.clip(0, 1) if clip else boxes, "float32")


@rule("vision.multibox_transform_loc")
def multibox_transform_loc(
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    keep_background: bool = False,
) -> tuple[Value, Value]:
    """Detections for the anchors whose best class reaches the threshold, and their number. Class 0 is background."""
    batch, _, count = cls_prob.shape
    scores = ops.slice_range(cls_prob, 1, 0 if keep_background else 1, None)
    best, kinds = ops.reduce(scores, "max", 1), ops.cast(ops.arg_reduce(scores, "max", 1), scores.dtype)
    near, far = ops.split(anchor, 2, [2, 2])
    shift, growth = ops.split(
        ops.reshape(loc_pred, (batch, count, 4)) * ops.constant(variances, anchor.dtype), 2, [2, 2]
    )
    centres, halves = shift * (far - near) + (near + far) / 2, ops.exp(growth) * (far - near) / 2
    boxes = ops.concat([centres - halves, centres + halves], 2)
    rows = ops.concat([ops.stack([kinds, best], 2), ops.clip(boxes, 0, 1) if clip else boxes], 2)
    places, found = ops.compact(best >= threshold)
    return blanked(pick(rows, places), leading(found, count)), ops.cast(found, "int32")
