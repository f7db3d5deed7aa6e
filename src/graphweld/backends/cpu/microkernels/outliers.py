"""Exact sums in 16 bits, for processors whose fastest multiplication of bytes gives no more.

A lane adds bytes of up to 255 times a few weights. That fits int16 if the positive weights come to at most 128, and the
negative ones too. Nearly all lanes of a trained layer do. From the others the largest weights are taken out, and the
kernel adds their products one by one.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import ADDRESS, INDEX, Function, Pointer
from graphweld.ir import Array, Dim
from graphweld.ir.types import I16, I32, U8
from graphweld.rearranging import edited

_MOST = 128
_SAMPLED_COLUMNS = 32


def _lanes(matrices: Array, steps: int) -> Array:
    """[..., depth, columns] as [runs, step, half, 2, columns]. A lane is one half of each step of a run."""
    return matrices.reshape(-1, steps, 2, 2, matrices.shape[-1])


def _overflows(lanes: Array) -> Array:
    """The greater of the positive and the negative weights' sums is half of sum(|w|) + |sum(w)|."""
    totals = []
    for terms in (lanes, np.abs(lanes).view(U8)):
        totals.append(total := np.zeros(lanes[:, 0, :, 0].shape, I16))
        for step, member in itertools.product(range(lanes.shape[1]), range(2)):
            total += terms[:, step, :, member]
    return np.abs(totals[0]) + totals[1] > 2 * _MOST


def outlier_rate(matrices: Array, steps: int) -> float:
    """Roughly the share of the weights that must be taken out."""
    sample = matrices[..., :: -(-matrices.shape[-1] // _SAMPLED_COLUMNS)].copy()
    return np.count_nonzero(_overflows(_lanes(sample, steps))) / sample.size


def split_outliers(matrices: Array, steps: int, width: int) -> tuple[Array, Array | None]:
    """[batches, ..., depth, columns] without its outliers, and a table of those.

    The table starts with the place of each panel's first entry, and of the end. An entry is an index into the flattened
    depth, a column of the panel and a weight.
    """
    rest = np.array(matrices, order="C")
    lanes = _lanes(rest, steps)
    overflows = _overflows(lanes)
    run, half, column = np.unravel_index(np.flatnonzero(overflows), overflows.shape)
    if not run.size:
        return matrices, None
    members = lanes[run, :, half, :, column].reshape(len(run), -1).astype(I16)
    is_out = np.zeros(members.shape, bool)
    order, lane = np.argsort(abs(members), 1), np.arange(len(run))[:, None]
    for side in (np.maximum(members, 0), np.maximum(-members, 0)):  # each keeps its smallest, while they fit
        is_out[lane, order] |= (side[lane, order].cumsum(1) > _MOST) & (side[lane, order] > 0)
    at, member = np.nonzero(is_out)
    flat, column = (run[at] * steps + member // 2) * 4 + half[at] * 2 + member % 2, column[at]
    rest.reshape(-1, rest.shape[-1])[flat, column] = 0
    batch, depth = np.divmod(flat, rest[0].size // rest.shape[-1])
    panels = -(-rest.shape[-1] // width)
    owner = batch * panels + column // width
    starts = np.cumsum([len(rest) * panels + 1, *3 * np.bincount(owner, minlength=len(rest) * panels)])
    entries = np.stack([depth, column % width, members[at, member]], 1)[np.argsort(owner, kind="stable")]
    return edited(rest, matrices), np.concatenate([starts, entries.ravel()]).astype(I32)


@functools.lru_cache(maxsize=256)
def add_outliers(rows: int, width: int, run: int) -> Function:
    """Adds some entries' products to a tile of sums. `runs` has the address of each row's `run` bytes for each tap."""

    @k.function(f"outliers_{rows}", [ADDRESS], INDEX, [I32], INDEX, [I32])
    def function(runs: Pointer, taps_apart: Dim, entries: Pointer, count: Dim, sums: Pointer) -> None:
        for entry in k.loop(count):
            depth, column = (k.as_index(entries[3 * entry + at]) for at in range(2))
            weight = entries[3 * entry + 2]
            for row in range(rows):
                byte = Pointer(runs[depth // run * taps_apart + row], U8)[depth % run]
                sums[row * width + column] += k.convert(byte, I32) * weight

    return function
