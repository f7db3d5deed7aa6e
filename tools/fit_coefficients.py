"""Fits the approximations of the vector math, and rewrites vector_math/coefficients.py. Needs mpmath.

Each fit is a near-minimax polynomial or rational: least squares on Chebyshev points, reweighted by Lawson's rule. The
coefficients are then rounded one at a time, and those that remain are fitted again to absorb the rounding.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "src/graphweld/backends/cpu/kernels/vector_math/coefficients.py"
TYPES = {"F32": np.float32, "F64": np.float64}
POINTS_PER_UNKNOWN, ROUNDS = 8, 12
TWO_OVER_PI_BITS = 1280  # enough for the largest float64, with four doubles of fraction left over

mp.mp.dps = 120


class Form(NamedTuple):
    """What to fit on [low, high]. Rationals have a denominator that starts with 1."""

    low: float
    high: float
    degree: int
    denominator_degree: int = 0


class Approximation(NamedTuple):
    name: str
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    forms: dict[str, Form]


def of_square(function: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    return lambda z: function(mp.sqrt(z))


HALF_LN2 = 0.3467
LOG_REACH = 0.1716**2  # s = (m - 1) / (m + 1), for m within a factor of sqrt(2) of 1
QUARTER_TURN = 0.79**2  # a little over pi / 4, since the quadrant comes from a rounded product

SATURATING = ("TANH", "ERF")
APPROXIMATIONS = [
    Approximation("EXP", "exp(r)", mp.exp, {"F32": Form(-HALF_LN2, HALF_LN2, 5), "F64": Form(-HALF_LN2, HALF_LN2, 11)}),
    Approximation(
        "EXPM1",
        "(exp(r) - 1 - r) / r²",
        lambda r: (mp.expm1(r) - r) / r**2,
        {"F32": Form(-HALF_LN2, HALF_LN2, 5), "F64": Form(-HALF_LN2, HALF_LN2, 10)},
    ),
    Approximation("TANH", "tanh(x) / x, in x²", of_square(lambda x: mp.tanh(x) / x), {"F32": Form(0, 8.4**2, 4, 4)}),
    Approximation(
        "LOG",
        "(2 atanh(s) - 2s) / s³, in s²",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        {"F32": Form(0, LOG_REACH, 2), "F64": Form(0, LOG_REACH, 6)},
    ),
    Approximation(
        "LOG_TAIL",
        "(2 atanh(s) - 2s - 2s³/3) / s⁵, in s²",
        of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        {"F64": Form(0, LOG_REACH, 7)},
    ),
    Approximation("ERF", "erf(x) / x, in x²", of_square(lambda x: mp.erf(x) / x), {"F32": Form(0, 3.85**2, 5, 5)}),
    Approximation(
        "ERF_NEAR_ZERO", "erf(x) / x - 1, in x²", of_square(lambda x: mp.erf(x) / x - 1), {"F64": Form(0, 0.75**2, 10)}
    ),
    Approximation(
        "ERFC",
        "erfc(x) exp(x²)",
        lambda x: mp.erfc(x) * mp.exp(x * x),
        {"F32": Form(0, 10.1, 4, 5), "F64": Form(0, 27.3, 9, 10)},
    ),
    Approximation(
        "SIN",
        "(sin(r) - r) / r³, in r²",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        {"F32": Form(0, QUARTER_TURN, 2), "F64": Form(0, QUARTER_TURN, 6)},
    ),
    Approximation(
        "COS",
        "(cos(r) - 1) / r², in r²",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        {"F32": Form(0, QUARTER_TURN, 3), "F64": Form(0, QUARTER_TURN, 6)},
    ),
    Approximation(
        "ATAN",
        "(atan(t) - t) / t³, in t²",
        of_square(lambda t: (mp.atan(t) - t) / t**3),
        {"F32": Form(0, 1, 8), "F64": Form(0, 1, 20)},
    ),
]


def least_squares(rows: list[list[mp.mpf]], wanted: list[mp.mpf], weights: list[mp.mpf], known: list) -> list[mp.mpf]:
    """The coefficients that start with `known`. There are digits to spare for the normal equations."""
    rest = [y - mp.fdot(row, known) for row, y in zip(rows, wanted)]
    columns = list(zip(*rows))[len(known) :]
    weighted = [[w * x for w, x in zip(weights, column)] for column in columns]
    normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
    return [*known, *mp.lu_solve(normal, [mp.fdot(a, rest) for a in weighted])]


def fit(function: Callable[[mp.mpf], mp.mpf], form: Form, type: type) -> tuple[list[float], list[float], float]:
    """The numerator and the denominator, lowest power first, and the largest relative error."""
    split, unknowns = form.degree + 1, form.degree + 1 + form.denominator_degree
    count = POINTS_PER_UNKNOWN * unknowns
    xs = [form.low + (form.high - form.low) * mp.sinpi(mp.mpf(2 * i + 1) / (4 * count)) ** 2 for i in range(count)]
    ys = [function(x) for x in xs]
    # P / Q = y, made linear: P - y (Q - 1) = y.
    rows = [
        [x**power for power in range(split)] + [-y * x ** (power + 1) for power in range(form.denominator_degree)]
        for x, y in zip(xs, ys)
    ]
    known = [mp.mpf(1)] if mp.almosteq(function(mp.mpf("1e-20")), 1, 1e-15) else []  # to be exact at 0

    def errors(solution: list[mp.mpf]) -> tuple[list[mp.mpf], list[mp.mpf]]:
        """The relative errors, and what the linear residuals were divided by to give them."""
        scales = [y * mp.polyval([*solution[split:][::-1], 1], x) for x, y in zip(xs, ys)]
        return [abs((mp.fdot(row, solution) - y) / scale) for row, y, scale in zip(rows, ys, scales)], scales

    emphasis, weights = [mp.mpf(1)] * count, [y**-2 for y in ys]
    for round in range(ROUNDS):
        misses, scales = errors(least_squares(rows, ys, weights, known))
        if round >= 2:  # once the denominator has settled
            emphasis = [old * miss / max(misses) for old, miss in zip(emphasis, misses)]
        weights = [weight / scale**2 for weight, scale in zip(emphasis, scales)]
    while len(known) < unknowns:
        known.append(mp.mpf(float(type(float(least_squares(rows, ys, weights, known)[len(known)])))))
    return [*map(float, known[:split])], [1.0, *map(float, known[split:])], float(max(errors(known)[0]))


def first_to_reach_one(numerator: list[float], denominator: list[float]) -> float:
    """The least float32 at which x P(x²) / Q(x²), rounded as in the generated code, is 1."""
    x = np.arange(*np.float32([3, 10]).view(np.int32), dtype=np.int32).view(np.float32)
    square = (x * x).astype(np.float64)

    def horner(coefficients: list[float]) -> np.ndarray:
        result = np.float32(0)
        for coefficient in reversed(coefficients):
            result = (result * square + coefficient).astype(np.float32)
        return result

    values = x * horner(numerator) / horner(denominator)
    first = np.argmax(values >= 1)
    assert values[first] == 1, "this fit steps over 1: change its interval a little"
    return float(x[first])


def pieces(value: mp.mpf, type: type, count: int) -> list[float]:
    result: list[float] = []
    for _ in range(count):
        result.append(float(type(float(value - mp.fsum(result)))))
    return result


def spell(values: list[float], type: type) -> str:
    return f"({', '.join(str(type(value)) for value in values)})"


def table(name: str, entries: dict[str, list[float]]) -> str:
    return f"{name} = {{{', '.join(f'{dtype}: {spell(values, TYPES[dtype])}' for dtype, values in entries.items())}}}"


def lines() -> Iterator[str]:
    yield '"""Written by tools/fit_coefficients.py. Polynomials list their lowest power first."""\n'
    yield "from graphweld.ir.types import F32, F64\n"
    yield "# Constants as sums of floats."
    for name, value, count in (("LN2", mp.ln2, 2), ("HALF_PI", mp.pi / 2, 3)):
        yield table(name, {dtype: pieces(value, type, count) for dtype, type in TYPES.items()})
    for name, meaning, function, forms in APPROXIMATIONS:
        fits = {dtype: fit(function, form, TYPES[dtype]) for dtype, form in forms.items()}
        yield f"\n# {meaning}. Relative error: {', '.join(f'{error:.1e}' for _, _, error in fits.values())}."
        yield table(name, {dtype: numerator for dtype, (numerator, _, _) in fits.items()})
        if any(form.denominator_degree for form in forms.values()):
            yield table(f"{name}_DENOMINATOR", {dtype: denominator for dtype, (_, denominator, _) in fits.items()})
        if name in SATURATING:
            yield f"{name}_REACHES_ONE = {first_to_reach_one(*fits['F32'][:2])}"
    with mp.workprec(2 * TWO_OVER_PI_BITS):
        digits = f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}"
    yield "\n# The hexadecimal digits of 2 / pi, after the point."
    yield "TWO_OVER_PI = (" + "\n".join(f'"{digits[at : at + 80]}"' for at in range(0, len(digits), 80)) + ")"


if __name__ == "__main__":
    OUTPUT.write_text("\n".join(lines()) + "\n", encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", OUTPUT], check=True)
