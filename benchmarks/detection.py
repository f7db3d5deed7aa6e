"""Real anchors for the SSD, and a comparison of detections that lets near ties swap."""

import math
from collections.abc import Sequence

import numpy as np

_SIDES = (51.2, 102.4, 189.4, 276.4, 363.52, 450.6, 492)  # in pixels, from one feature map to the next
_RATIOS = (2, 1 / 2, 3, 1 / 3)
_GRIDS = ((128, 4), (64, 6), (32, 6), (16, 6), (16, 4), (16, 4))  # cells a side, and anchors a cell


def anchor_grids() -> list[np.ndarray]:
    """For each feature map, the centre and size of every cell's anchors, as [1, 1, cells, cells, 4 * anchors]."""
    grids = []
    for level, (cells, count) in enumerate(_GRIDS):
        side, larger = _SIDES[level], math.sqrt(_SIDES[level] * _SIDES[level + 1])
        sizes = [(side, side), (larger, larger), *((side * r**0.5, side / r**0.5) for r in _RATIOS)]
        centres = (np.arange(cells) + 0.5) * 16 * 2**level
        grid = np.empty((cells, cells, count, 4), np.float32)
        grid[..., 0], grid[..., 1], grid[..., 2:] = centres[:, None], centres[:, None, None], sizes[:count]
        grids.append(grid.reshape(1, 1, cells, cells, -1))
    return grids


def detection_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """How far (classes, scores, boxes) are from the first of the expected rows, relative to each column's largest.

    The scores must agree place by place, and each row must be a different one of the expected rows.
    """
    rows, (wanted,) = np.concatenate(actual, -1)[0], expected
    scale = np.abs(wanted).max(axis=0, where=wanted[:, :1] >= 0, initial=1e-30)
    distances = (np.abs(rows[:, None] - wanted) / scale).max(-1)
    matches = distances.argmin(1)[rows[:, 0] >= 0]
    if len(set(matches)) < len(matches):
        return math.inf
    return float(np.max([distances.min(1).max(), np.abs(rows[:, 1] - wanted[: len(rows), 1]).max() / scale[1]]))
