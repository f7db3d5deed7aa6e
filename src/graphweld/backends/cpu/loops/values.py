"""Arithmetic on registers. Python numbers and indices mix in freely, and scalars spread across vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld.backends.cpu.loops.program import Cell, Register
from graphweld.backends.cpu.loops.structure import assign, draft, emit, lane
from graphweld.ir import Dim, DType, Expr, dims
from graphweld.ir.types import BF16, BOOL, F32, FLOATS, I32, I64, U16, U32


def _binary(opcode: str, *, swap: bool = False, result: DType | None = None) -> Callable[[Any, Any], Reg]:
    return lambda a, b: apply(opcode, *((b, a) if swap else (a, b)), result=result)


class Reg(Register):
    """A register with operators. Integer `/` and `%` truncate; a shift must be by less than the width."""

    __slots__ = ()
    __array_ufunc__ = None

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __mod__ = _binary("rem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", result=BOOL), _binary("lt", swap=True, result=BOOL)
    __le__, __ge__ = _binary("le", result=BOOL), _binary("le", swap=True, result=BOOL)

    def __neg__(self) -> Reg:
        return apply("neg", self) if self.dtype in FLOATS else 0 - self

    def __invert__(self) -> Reg:
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> Reg:
        return apply("abs", self) if self.dtype in FLOATS else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while the kernel is being generated: use `when` or `select`")


def literal(value: Any, dtype: DType, lanes: int = 1) -> Reg:
    return Reg(dtype, lanes, value)


def compute(opcode: str, dtype: DType, lanes: int, operands: Sequence[Register] = (), detail: Any = None) -> Reg:
    result = Reg(dtype, lanes)
    emit(opcode, result, operands, detail)
    return result


def index(value: Dim) -> Reg:
    """An index as an int64 register."""
    return literal(value, I64) if isinstance(value, int) else compute("index", I64, draft().lanes_of(value), (), value)


def as_index(value: Reg, *, low: int | None = 0, high: Dim | None = None, name: str = "at") -> Dim:
    """An integer register as an index, with what is known of its range."""
    if value.literal is not None:
        return int(value.literal)
    symbol = draft().new_symbol(name, value.lanes, low, high)
    emit("bind", None, [convert(value, I64)], str(symbol))
    return symbol


def define(name: str, value: Reg) -> None:
    """Gives the symbol called `name` its value."""
    draft().symbols[name] = value.lanes
    emit("bind", None, [value], name)


def as_reg(value: Any, dtype: DType, lanes: int = 1) -> Reg:
    if isinstance(value, Expr):
        value = convert(index(value), dtype)
    if not isinstance(value, Reg):
        return literal(value, dtype, lanes)
    assert value.dtype == dtype, f"expected {dtype}, not {value.dtype}"
    return splat(value, max(lanes, value.lanes))


def splat(value: Reg, lanes: int) -> Reg:
    if value.lanes == lanes:
        return value
    assert value.lanes == 1, f"cannot spread {value.lanes} lanes over {lanes}"
    if value.literal is not None:
        return literal(value.literal, value.dtype, lanes)
    return compute("splat", value.dtype, lanes, [value])


def _alike(values: Sequence[Any], lanes: int = 1) -> list[Reg]:
    dtype = next((value.dtype for value in values if isinstance(value, Reg)), I64)
    registers = [as_reg(value, dtype) for value in values]
    lanes = max(lanes, *(register.lanes for register in registers))
    return [splat(register, lanes) for register in registers]


def apply(opcode: str, *values: Any, result: DType | None = None) -> Reg:
    operands = _alike(values)
    return compute(opcode, result or operands[0].dtype, operands[0].lanes, operands)


def fma(a: Any, b: Any, c: Any) -> Reg:
    """`a * b + c` with one rounding. Nothing else is ever contracted."""
    return apply("fma", a, b, c)


def sqrt(x: Reg) -> Reg:
    return apply("sqrt", x)


def floor(x: Reg) -> Reg:
    return apply("floor", x)


def ceil(x: Reg) -> Reg:
    return apply("ceil", x)


def trunc(x: Reg) -> Reg:
    return apply("trunc", x)


def round(x: Reg) -> Reg:
    """To the nearest integer, ties to even."""
    return apply("roundeven", x)


def copysign(magnitude: Any, sign: Any) -> Reg:
    return apply("copysign", magnitude, sign)


def equal(a: Any, b: Any) -> Reg:
    return apply("eq", a, b, result=BOOL)


def not_equal(a: Any, b: Any) -> Reg:
    return apply("ne", a, b, result=BOOL)


def select(condition: Reg, a: Any, b: Any) -> Reg:
    first, second = _alike([a, b], condition.lanes)
    if condition.literal is not None:
        return first if condition.literal else second
    return compute("select", first.dtype, first.lanes, [condition, first, second])


def maximum(a: Any, b: Any) -> Reg:
    """The larger value, or NaN if either is. One instruction when an operand is a constant."""
    return _pick(a, b, lambda x, y: x < y)


def minimum(a: Any, b: Any) -> Reg:
    return _pick(a, b, lambda x, y: y < x)


def _pick(a: Any, b: Any, loses: Callable[[Reg, Reg], Reg]) -> Reg:
    x, y = _alike([a, b])
    if x.literal is not None:
        x, y = y, x
    best = select(loses(x, y), y, x)  # which is x if that is NaN
    if x.dtype not in FLOATS or (y.literal is not None and y.literal == y.literal):
        return best
    return select(not_equal(y, y), y, best)


def convert(x: Reg, dtype: DType) -> Reg:
    """The machine's own conversion. A float must fit the integer type; 16-bit floats widen only to float32."""
    if x.dtype == dtype:
        return x
    if (x.dtype, dtype) == (BF16, F32):
        return bitcast(convert(bitcast(x, U16), U32) << 16, F32)
    return not_equal(x, 0) if dtype == BOOL else compute("convert", dtype, x.lanes, [x])


def bitcast(x: Reg, dtype: DType) -> Reg:
    """The same bits. If the type has another width, so many more or fewer lanes."""
    return x if x.dtype == dtype else compute("bitcast", dtype, x.lanes * x.dtype.itemsize // dtype.itemsize, [x])


def intrinsic(name: str, dtype: DType, lanes: int, *operands: Reg) -> Reg:
    """One of a processor's own instructions, by LLVM's name for it."""
    return compute("intrinsic", dtype, lanes, operands, name)


def holds(*margins: Dim) -> Reg:
    """Whether every one of these indices is at least 0."""
    result = literal(True, BOOL)
    for margin in margins:
        if dims.proves(-margin - 1):
            return literal(False, BOOL)
        if not dims.proves(margin):
            result = both(result, index(margin) >= 0)
    return result


def both(a: Reg | None, b: Reg | None) -> Reg:
    """`a & b`, where None is true."""
    if a is None or a.literal is not None:
        a, b = b, a
    if a is None or b is None:
        return literal(True, BOOL) if a is None else a
    return a & b if b.literal is None else a if b.literal else b


def first_lanes(count: Dim, lanes: int) -> Reg | None:
    """The mask of a vector's first `count` lanes, or None if that is all of them."""
    if dims.proves(count - lanes):
        return None
    return convert(index(lane(lanes)), I32) < as_reg(dims.minimum(count, lanes), I32)


def shuffle(a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
    """The chosen lanes of `a` followed by `b`."""
    return compute("shuffle", a.dtype, len(picks), [a, b], tuple(picks))


def vector(scalars: Sequence[Reg]) -> Reg:
    return compute("vector", scalars[0].dtype, len(scalars), scalars)


class Var(Cell):
    """A variable, read and assigned through `.value`."""

    __slots__ = ()

    def __init__(self, initial: Reg | Dim) -> None:
        first = initial if isinstance(initial, Reg) else index(initial)
        super().__init__(first.dtype, first.lanes)
        assign(self, first)

    @property
    def value(self) -> Reg:
        return compute("read", self.dtype, self.lanes, (), self)

    @value.setter
    def value(self, value: Any) -> None:
        assign(self, as_reg(value, self.dtype, self.lanes))
