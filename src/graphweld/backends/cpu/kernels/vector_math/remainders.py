"""The exact remainder of floats."""

from __future__ import annotations

import math

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.vector_math.floats import FRACTION_BITS, out_of_line
from graphweld.backends.cpu.loops import Reg


@out_of_line
def fmod(x: Reg, y: Reg) -> Reg:
    """Long division, in digits small enough to be exact in a float. Most quotients have only one."""
    radix = 2.0 ** (FRACTION_BITS[x.dtype] - 1)
    defined = (abs(x) < math.inf) & (abs(y) > 0)
    dividend, divisor = k.select(defined, abs(x), 0), k.select(defined, abs(y), 1)
    rest, place = k.Var(dividend), k.Var(divisor)
    with k.repeat():
        higher = place.value * radix
        fits = higher <= dividend
        k.leave_if(~k.any_lane(fits))
        place.value = k.select(fits, higher, place.value)
    with k.repeat():
        before, unit = rest.value, place.value
        after = k.fma(-k.trunc(before / unit), unit, before)
        after = k.select(after < 0, after + unit, after)  # the quotient was rounded up to an integer
        rest.value = k.select(before < unit, before, after)
        unfinished = unit > divisor
        k.leave_if(~k.any_lane(unfinished))
        place.value = k.select(unfinished, unit * (1 / radix), unit)
    return k.select(defined, k.copysign(rest.value, x), math.nan)
