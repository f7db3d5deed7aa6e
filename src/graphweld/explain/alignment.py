"""Matches the tensors of two runs by their values, whatever their names and layouts."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphweld.explain.recording import Tensor
from graphweld.ir import Array
from graphweld.ir.types import F32, FLOATS

_MASKED = -9e3  # attention masks use anything from -1e4 down, and would hide every other element's error
_PROBES = 64  # elements compared before a whole tensor is
_MOST_AXES = 5  # beyond this, there are too many layouts to try


def distance(actual: Array, expected: Array, *, exact_infinities: bool = True) -> float:
    """Like `relative_error`, for any dtypes and shapes of one size, and blind to how deep a mask is."""
    if actual.size != expected.size:
        return math.inf
    if actual.dtype not in FLOATS and expected.dtype not in FLOATS:
        return 0.0 if np.array_equal(actual.ravel(), expected.ravel()) else math.inf
    with np.errstate(all="ignore"):
        x, y = _numbers(actual).ravel(), _numbers(expected).ravel()
        if not (y.min(initial=0) > _MASKED and y.max(initial=0) < np.inf):
            masked = (x < _MASKED) & (y < _MASKED) & (np.isinf(x) == np.isinf(y) if exact_infinities else True)
            compared = ~(masked | (np.isnan(x) & np.isnan(y)) | (np.isinf(x) & (x == y)))
            x, y = x[compared], y[compared]
        difference = np.abs(x - y).max(initial=0)
        error = float(difference / np.abs(y).max()) if difference else 0.0
    return math.inf if math.isnan(error) else error


def _numbers(array: Array) -> Array:
    return array if array.dtype == np.float64 else array.astype(F32, copy=False)


@dataclass
class Alignment:
    """Which tensors of the two runs are equal."""

    tolerances: Mapping[Tensor, float]  # for each tensor of the first run
    exact_infinities: bool
    groups: dict[Tensor, Tensor] = field(default_factory=dict)  # from either run, to the earliest equal in the first
    errors: dict[Tensor, float] = field(default_factory=dict)  # of the second run's tensors that have an equal

    def error(self, a: Tensor, b: Tensor) -> float:
        """The distance in the layout that suits best."""
        if a.array.size != b.array.size:
            return math.inf
        pairs = list(_layouts(a.array, b.array))
        x, y = min(pairs, key=lambda pair: _probe(*pair)) if len(pairs) > 1 else pairs[0]
        return self.distance(y, x)

    def distance(self, actual: Array, expected: Array) -> float:
        return distance(actual, expected, exact_infinities=self.exact_infinities)

    def agree(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors that play the same part are equal. With one shape, they must have one layout."""
        error = self.distance(b.array, a.array) if a.array.shape == b.array.shape else self.error(a, b)
        return error <= self.tolerances[a]


def align(
    first: Sequence[Tensor], second: Sequence[Tensor], tolerances: Mapping[Tensor, float], *, exact_infinities: bool
) -> Alignment:
    alignment = Alignment(tolerances, exact_infinities)
    by_size: dict[int, list[tuple[Tensor, tuple[float, float, float]]]] = defaultdict(list)
    for a in first:
        if sketch := _sketch(a):
            by_size[a.array.size].append((a, sketch))
    tables = {size: np.array([(*s[:2], s[2] * tolerances[a]) for a, s in rows]) for size, rows in by_size.items()}
    for b in second:
        if b.array.size not in tables or not (sketch := _sketch(b)):
            continue
        table = tables[b.array.size]
        for at in np.flatnonzero(np.abs(table[:, :2] - sketch[:2]).max(axis=1) <= table[:, 2]):
            a = by_size[b.array.size][at][0]
            if a in alignment.groups and b in alignment.groups:
                continue
            if (error := alignment.error(a, b)) <= tolerances[a]:
                group = alignment.groups.setdefault(a, alignment.groups.get(b, a))
                alignment.groups.setdefault(b, group)
                alignment.errors.setdefault(b, error)
    return alignment


def _sketch(tensor: Tensor) -> tuple[float, float, float] | None:
    """Two figures that no layout changes and that move no further than the elements do, and the largest magnitude.

    None for a tensor whose equal would prove nothing: a constant, or a computed one whose elements are all the same.
    """
    if not tensor.varies or not tensor.array.size:
        return None
    x = _numbers(tensor.array)
    low, high = float(x.min()), float(x.max())
    if low == high and tensor.node and (x.size > 1 or not low):
        return None
    if not (low > _MASKED and high < math.inf):
        x = np.nan_to_num(x, nan=0, posinf=0, neginf=_MASKED)
        low, high = max(float(x.min()), _MASKED), float(x.max())
    return max(high, _MASKED), float(np.clip(x, -1, 1).mean(dtype=np.float64)), max(high, -low)


def _layouts(a: Array, b: Array) -> Iterator[tuple[Array, Array]]:
    """The two arrays, with the axes of the one that has more in every order. The given order comes first."""
    a, b = a.squeeze(), b.squeeze()
    rank = max(a.ndim, b.ndim)
    for order in itertools.islice(itertools.permutations(range(rank)), None if rank <= _MOST_AXES else 1):
        x, y = (a.transpose(order), b) if a.ndim == rank else (a, b.transpose(order))
        if x.ndim != y.ndim or x.shape == y.shape or order == tuple(range(rank)):
            yield x, y


def _probe(a: Array, b: Array) -> float:
    positions = np.arange(min(a.size, _PROBES)) * 1_000_003 % max(a.size, 1)  # a prime stride meets every axis
    x, y = (np.clip(np.nan_to_num(array.flat[positions].astype(np.float64)), _MASKED, -_MASKED) for array in (a, b))
    return float(np.abs(x - y).sum())
