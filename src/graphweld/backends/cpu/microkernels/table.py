"""The table of microkernels, and the choice of a row for a product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from graphweld.backends.cpu.loops import Reg
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.microkernels import amx, dots
from graphweld.backends.cpu.microkernels.dot_products import dot_product_tile, dot_products
from graphweld.backends.cpu.microkernels.interface import (
    Microkernel,
    Packing,
)
from graphweld.backends.cpu.microkernels.narrow_sums import narrow_outer_products, narrow_tile
from graphweld.backends.cpu.microkernels.outer_products import outer_product_tile, outer_products
from graphweld.backends.cpu.microkernels.outliers import outlier_rate
from graphweld.backends.cpu.microkernels.pairs import pair_products, pair_tile
from graphweld.ir import Array, DType
from graphweld.ir.types import BF16, F16, F32, F64, I8, I16, I32, U8


class Problem(NamedTuple):
    """What is known of a product."""

    rows: int = 1
    taps: int = 1
    depth: int = 4  # of one tap
    weights: Array | None = None  # a constant rhs, as [..., depth, columns]

    def fits(self, row: Microkernel) -> bool:
        if self.depth % (row.depth_group * (row.narrow_steps or 1)):
            return False
        if not row.narrow_steps:
            return True
        return self.weights is not None and outlier_rate(self.weights, row.narrow_steps) <= row.most_outliers

    def fills(self, row: Microkernel) -> bool:
        """Whether it is large enough for the row's instruction to be worth using."""
        is_shallow = row.is_amx and amx.steps_at_once(self.taps * self.depth // row.depth_group) < amx.LEAST_STEPS
        return self.rows >= row.least_rows and not is_shallow


_UNKNOWN = Problem()


def find_microkernel(
    machine: Machine, lhs: DType, rhs: DType, packing: Packing, problem: Problem = _UNKNOWN
) -> Microkernel | None:
    """The first row that can do the product. Rows that it does not fill come last."""
    rows = (row for row in MICROKERNELS if (row.lhs, row.rhs) == (lhs, rhs) and packing in row.packings)
    ordered = sorted((row for row in rows if row.features <= machine.features), key=problem.fills, reverse=True)
    return next(filter(problem.fits, ordered), None)


def _integers(lhs: DType, dot: Callable[[Reg, Reg, Reg], Reg], *features: str, **facts: Any) -> Microkernel:
    group = I32.itemsize // lhs.itemsize
    return Microkernel(
        lhs, I8, I32, ("panels",), outer_product_tile, outer_products, dot, group, frozenset(features), **facts
    )


def _narrow(steps: int, most_outliers: float) -> Microkernel:
    row = _integers(
        U8, dots.pmaddubsw, "avx2", multiplies=1 + 1 / steps, narrow_steps=steps, most_outliers=most_outliers
    )
    return row._replace(choose_tile=narrow_tile, generate=narrow_outer_products)


def _amx(lhs: DType, rhs: DType, accumulator: DType, feature: str) -> Microkernel:
    row = Microkernel(lhs, rhs, accumulator, ("panels",), amx.amx_tile, amx.tile_products, dots.plain)
    features = frozenset({"amx-tile", feature})
    return row._replace(depth_group=4 // lhs.itemsize, features=features, multiplies=1 / 8, least_rows=5, is_amx=True)


def _pairs(
    lhs: DType, rhs: DType, accumulator: DType, dot: Callable[[Reg, Reg, Reg], Reg], feature: str
) -> Microkernel:
    row = Microkernel(lhs, rhs, accumulator, ("panels",), pair_tile, pair_products, dot)
    return row._replace(depth_group=8 // lhs.itemsize, features=frozenset({feature}), least_rows=2)


_OUTER_PRODUCTS = outer_product_tile, outer_products
_FLOAT_PAIRS = (F32, F32), (F32, F16), (F32, BF16), (F32, I8), (F64, F64)  # a narrow rhs is widened as it is loaded

# The first row that fits is used.
MICROKERNELS = (
    *(Microkernel(a, b, a, ("panels", "rows"), *_OUTER_PRODUCTS) for a, b in _FLOAT_PAIRS),
    *(Microkernel(a, b, a, ("columns",), dot_product_tile, dot_products) for a, b in _FLOAT_PAIRS),
    _amx(U8, I8, I32, "amx-int8"),
    _integers(U8, dots.vpdpbusd, "avx512vnni"),
    _integers(U8, dots.vpdpbusd, "avxvnni"),
    _narrow(steps=4, most_outliers=0.001),
    _narrow(steps=2, most_outliers=0.004),
    _narrow(steps=1, most_outliers=0.005),
    _integers(I16, dots.pmaddwd, "avx2", temporaries=1),
    _pairs(U8, I8, I32, dots.usmmla, "i8mm"),
    _integers(U8, dots.usdot, "i8mm"),
    _integers(I8, dots.sdot, "dotprod"),
    _integers(I16, dots.plain)._replace(depth_group=1),  # which LLVM makes NEON's smlal
    _amx(BF16, BF16, F32, "amx-bf16"),
    Microkernel(BF16, BF16, F32, ("panels",), *_OUTER_PRODUCTS, dots.vdpbf16ps, 2, frozenset({"avx512bf16"})),
    _pairs(BF16, BF16, F32, dots.bfmmla, "bf16"),
    Microkernel(BF16, BF16, F32, ("panels",), *_OUTER_PRODUCTS, dots.bfdot, 2, frozenset({"bf16"})),
)
