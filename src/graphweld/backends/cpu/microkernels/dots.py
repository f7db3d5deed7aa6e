"""Dot instructions. Each lane of the result adds up the products of a group of neighbouring lanes of two operands."""

from __future__ import annotations

import functools
import operator

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.loops import Reg
from graphweld.ir.types import F32, I8, I16, I32


def fma(total: Reg, a: Reg, b: Reg) -> Reg:
    return k.fma(a, b, total)


def plain(total: Reg, a: Reg, b: Reg) -> Reg:
    """What every dot instruction means, in arithmetic that any processor has."""
    products, group = k.convert(a, total.dtype) * k.convert(b, total.dtype), a.lanes // total.lanes
    members = (k.shuffle(products, products, range(member, a.lanes, group)) for member in range(group))
    return functools.reduce(operator.add, members, total)


def _word_pairs(a: Reg, b: Reg) -> Reg:
    return k.intrinsic({16: "x86.avx2.pmadd.wd", 32: "x86.avx512.pmaddw.d.512"}[a.lanes], I32, a.lanes // 2, a, b)


def pmaddwd(total: Reg, a: Reg, b: Reg) -> Reg:
    return total + _word_pairs(a, b)


def widened_pairs(words: Reg) -> Reg:
    """The sum of each pair of int16s, as an int32."""
    return _word_pairs(words, k.literal(1, I16, words.lanes))


def byte_pairs(unsigned: Reg, signed: Reg) -> Reg:
    """pmaddubsw, which saturates at 16 bits. The caller must know that no pair reaches them."""
    name = {32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}[signed.lanes]
    return k.intrinsic(name, I16, signed.lanes // 2, unsigned, signed)


def pmaddubsw(total: Reg, a: Reg, b: Reg) -> Reg:
    return total + widened_pairs(byte_pairs(a, b))


def vpdpbusd(total: Reg, a: Reg, b: Reg) -> Reg:
    return k.intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", I32, total.lanes, total, a, b)


def sdot(total: Reg, a: Reg, b: Reg) -> Reg:
    return k.intrinsic("aarch64.neon.sdot.v4i32.v16i8", I32, 4, total, a, b)


def usdot(total: Reg, unsigned: Reg, signed: Reg) -> Reg:
    return k.intrinsic("aarch64.neon.usdot.v4i32.v16i8", I32, 4, total, unsigned, signed)


def usmmla(total: Reg, unsigned: Reg, signed: Reg) -> Reg:
    """Each half of one operand by each half of the other."""
    return k.intrinsic("aarch64.neon.usmmla.v4i32.v16i8", I32, 4, total, unsigned, signed)


# The loop IR holds bfloat16s as integers. LLVM takes those in the older forms of these.


def vdpbf16ps(total: Reg, a: Reg, b: Reg) -> Reg:
    return k.intrinsic("x86.avx512bf16.dpbf16ps.512", F32, 16, total, k.bitcast(a, I32), k.bitcast(b, I32))


def bfdot(total: Reg, a: Reg, b: Reg) -> Reg:
    return k.intrinsic("aarch64.neon.bfdot.v4f32.v16i8", F32, 4, total, k.bitcast(a, I8), k.bitcast(b, I8))


def bfmmla(total: Reg, a: Reg, b: Reg) -> Reg:
    return k.intrinsic("aarch64.neon.bfmmla.v4f32.v16i8", F32, 4, total, k.bitcast(a, I8), k.bitcast(b, I8))
