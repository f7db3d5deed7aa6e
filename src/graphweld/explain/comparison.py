"""How far one array is from another."""

from __future__ import annotations

import math

import numpy as np

from graphweld.ir import Array
from graphweld.ir.types import FLOATS

TOLERANCE = 1e-4
NARROW_TOLERANCE = 1e-2  # for what has been rounded to 16 bits


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, over the largest finite magnitude in `expected`.

    It is infinite unless the shapes, all integers, and all NaNs and infinities are the same.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype not in FLOATS:
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    with np.errstate(all="ignore"):
        difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
        return float(difference / np.abs(expected[finite]).max()) if difference else 0.0


def weakness(expected: Array) -> str | None:
    """Why agreeing with this array would prove little, if it would."""
    if not expected.size:
        return "is empty"
    if not np.isfinite(expected).all():
        return "is not finite"
    return "is constant" if expected.size > 1 and (expected == expected.flat[0]).all() else None
