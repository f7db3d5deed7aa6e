"""The terms of a formula that is being built, each kept once, and exact shortcuts for those that quantise."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphweld.fusion.formula import Term
from graphweld.ir import DType
from graphweld.ir.types import F32, I32, INTEGERS, extremes

# Floats this large are whole, so adding it rounds. The low 16 bits of the sum are then that integer.
_ROUNDER = 1.5 * 2**23


class Terms:
    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._numbers: dict[Term, int] = {}
        self._wholes: dict[int, tuple[int, float]] = {}  # those that equal a float term minus a number, exactly

    def add(self, op: str, dtype: DType, *args: int, **fields: Any) -> int:
        return self.put(Term(op, dtype, args, **fields))

    def put(self, term: Term) -> int:
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return self._numbers[term]

    def literal(self, value: Any, dtype: DType) -> int:
        return self.add("literal", dtype, detail=np.asarray(value, dtype).tobytes())

    def arithmetic(self, op: str, dtype: DType, *args: int) -> int:
        """An elementwise operation. A code that is dequantised where it was made never leaves the floats."""
        if dtype == F32 and args[0] in self._wholes:
            biased, bias = self._wholes[args[0]]
            shift = 0 if op == "cast" else self._small_whole(args[1]) if op == "sub" else None
            if shift is not None and abs(bias + shift - _ROUNDER) < 2**22:
                number = self.add("sub", F32, biased, self.literal(bias + shift, F32))
                self._wholes[number] = biased, bias + shift
                return number
        if op == "cast" and (code := self._code(self.terms[args[0]], dtype)) is not None:
            return code
        return self.add(op, dtype, *args)

    def _code(self, term: Term, dtype: DType) -> int | None:
        """The cast of a float that was clamped to fit, which needs no further checks."""
        if term.op != "minimum" or term.dtype != F32 or dtype not in INTEGERS or dtype.itemsize > 2:
            return None
        inner, (least, most) = self.terms[term.args[0]], extremes(dtype)
        if inner.op != "maximum":
            return None
        x, low, high = inner.args[0], self._small_whole(inner.args[1]), self._small_whole(term.args[1])
        if low is None or high is None or not least <= low <= 0 <= high <= most:
            return None
        steps, zero_point = self.terms[x], 0
        if steps.op == "add" and (shift := self._small_whole(steps.args[1])) is not None:
            steps, zero_point = self.terms[steps.args[0]], shift
        if steps.op != "round":
            return self.add("convert", dtype, self._saturate(x, low, high, 0))
        odd = zero_point % 2  # added afterwards, since it would change which way a tie rounds
        inside = self._saturate(steps.args[0], low - zero_point, high - zero_point, -zero_point)
        biased = self.add("add", F32, inside, self.literal(_ROUNDER + zero_point - odd, F32))
        bits = self.add("bitcast", I32, biased)
        code = self.add("cast", dtype, self.add("add", I32, bits, self.literal(1, I32)) if odd else bits)
        self._wholes[code] = biased, _ROUNDER - odd
        return code

    def _saturate(self, x: int, *numbers: int) -> int:
        return self.add("saturate", F32, x, *(self.literal(number, F32) for number in numbers))

    def _small_whole(self, number: int) -> int | None:
        term = self.terms[number]
        value = float(np.frombuffer(term.detail, term.dtype)[0]) if term.op == "literal" else 0.5
        return int(value) if value.is_integer() and abs(value) <= 2**16 else None
