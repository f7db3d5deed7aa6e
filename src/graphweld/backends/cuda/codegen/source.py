"""A Triton function under construction: its lines, its parameters, and its index arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from graphweld.backends.cuda.codegen import arithmetic
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import BOOL, I64

Shape = tuple[int, ...]  # () or a matrix's

STATUS, ENTROPY = "·status", "·entropy"
INDEX = "INDEX"  # stands for the type of indices, until it is known whether 32 bits are enough


class Var(NamedTuple):
    name: str
    dtype: DType
    shape: Shape = ()

    def __str__(self) -> str:
        return self.name


class Source(NamedTuple):
    """The function takes the launch's operands, and then `extras`: sizes by their names, `STATUS` and `ENTROPY`."""

    name: str
    text: str
    extras: tuple[str, ...]
    programs: Dim
    warps: int
    stages: int


class Function:
    """No name from a model gets into the text: operands are p0, p1..., sizes s0, s1... and values t0, t1..."""

    def __init__(self, operands: int) -> None:
        self.symbols: dict[str, Var] = {}  # the counters and picks in scope
        self._operands, self._lines, self._margin = operands, list[str](), "    "
        self._extras: dict[str, str] = {}
        self._known: dict[str, Var] = {}
        self._numbers, self._is_wide = itertools.count(), False

    def finish(self, name: str, programs: Dim, warps: int = 4, stages: int = 1) -> Source:
        parameters = ", ".join([*(f"p{at}" for at in range(self._operands)), *self._extras.values()])
        text = "\n".join([f"def {name}({parameters}):", *self._lines, ""])
        text = text.replace(INDEX, "tl.int64" if self._is_wide else "tl.int32")
        return Source(name, text, tuple(self._extras), programs, warps, stages)

    def put(self, *lines: str) -> None:
        self._lines += (self._margin + line for line in lines)

    def variable(self, text: str, dtype: DType, shape: Shape = ()) -> Var:
        """A new one, which may be assigned again."""
        var = Var(f"t{next(self._numbers)}", dtype, shape)
        self.put(f"{var} = {text}")
        return var

    def let(self, text: str, dtype: DType, *like: Var | Shape) -> Var:
        """The value of an expression, which is computed once. Its shape is that of `like`, broadcast together."""
        if text not in self._known:
            shape = np.broadcast_shapes(*(x.shape if isinstance(x, Var) else x for x in like))
            self._known[text] = self.variable(text, dtype, shape)
        return self._known[text]

    def broadcast(self, x: Var, *like: Var | Shape) -> Var:
        shape = np.broadcast_shapes(x.shape, *(other.shape if isinstance(other, Var) else other for other in like))
        return x if shape == x.shape else self.let(f"tl.broadcast_to({x}, {shape})", x.dtype, shape)

    def extra(self, name: str) -> str:
        return self._extras.setdefault(name, name[1:] if name in (STATUS, ENTROPY) else f"s{len(self._extras)}")

    @contextmanager
    def scope(self, head: str | None = None) -> Iterator[None]:
        """What is computed inside is forgotten afterwards. With a `head`, it is that statement's body."""
        outer = dict(self.symbols), dict(self._known), self._margin
        if head:
            self.put(head)
            self._margin += "    "
        yield
        self.symbols, self._known, self._margin = outer

    # Indices

    def lanes(self, name: str, shape: Shape) -> Dim:
        """A symbol that counts the lanes of a row or a column."""
        count = math.prod(shape)
        spread = "[:, None]" if shape[1] == 1 else "[None, :]"
        self.symbols[name] = self.let(f"tl.arange(0, {count}).to({INDEX}){spread}", I64, shape)
        return dims.symbol(name, 0, count - 1)

    def program(self, count: Dim) -> Dim:
        self.symbols["·program"] = self.let(f"tl.program_id(0).to({INDEX})", I64)
        return 0 if count == 1 else dims.symbol("·program", 0, count - 1)

    @contextmanager
    def loop(self, name: str, count: Dim) -> Iterator[Dim]:
        step = f"t{next(self._numbers)}"
        with self.scope(f"for {step} in range({self.operand(count)}):"):
            self.symbols[name] = self.let(f"{step}.to({INDEX})", I64)
            yield dims.symbol(name, 0, count - 1)

    def operand(self, index: Dim) -> str:
        """For an expression that has a variable of the index type in it."""
        self._is_wide |= _magnitude(index) >= 2**31
        return str(index) if isinstance(index, int) else self.index(index).name

    def index(self, index: Dim) -> Var:
        self._is_wide |= _magnitude(index) >= 2**31
        if isinstance(index, int):
            return self.let(f"tl.full((), {index}, {INDEX})", I64)
        products = [(factor, [self._atom(atom) for atom in atoms]) for atoms, factor in dims.terms(index).items()]
        if len(products) == 1 and products[0][0] == 1 == len(products[0][1]):
            return products[0][1][0]
        # Scalars first, so that each is added once and not in every lane.
        products.sort(key=lambda pair: (max((x.shape for x in pair[1]), default=()), not pair[1]))
        texts = (" * ".join([*map(str, atoms), *[str(n)] * (n != 1 or not atoms)]) for n, atoms in products)
        return self.let(" + ".join(texts), I64, *(x for _, atoms in products for x in atoms))

    def _atom(self, atom: dims.Atom) -> Var:
        if isinstance(atom, dims.Symbol):
            return self.symbols.get(atom.name) or self.let(f"{self.extra(atom.name)}.to({INDEX})", I64)
        assert isinstance(atom, dims.Call)
        a, b = self.index(atom.a), self.index(atom.b)
        if atom.function != "//":
            return self.let(f"tl.{atom.function}imum({a}, {b})", I64, a, b)
        # Triton's division truncates.
        dividend = a if dims.proves(atom.a) else f"tl.where({a} < 0, {a} - {b} + 1, {a})"
        return self.let(f"{dividend} // {b}", I64, a, b)

    def holds(self, guards: Sequence[Dim]) -> Var | None:
        """Whether no guard is negative, or None if that is certain."""
        mask = None
        for guard in (guard for guard in dict.fromkeys(guards) if not dims.proves(guard)):
            # Triton vectorises a masked access only if it can see lanes that rise, compared with a scalar.
            moving = dims.from_terms({atoms: n for atoms, n in dims.terms(guard).items() if self._has_lanes(atoms)})
            falls = all(factor < 0 for factor in dims.terms(moving).values())
            a, b = map(self.index, (-moving, guard - moving + 1) if falls else (moving, moving - guard))
            mask = self.both(mask, self.let(f"{a} {'<' if falls else '>='} {b}", BOOL, a, b))
        return mask

    def _has_lanes(self, atoms: dims.Monomial) -> bool:
        return any(name in self.symbols and self.symbols[name].shape for atom in atoms for name in atom.symbols)

    def both(self, a: Var | None, b: Var | None) -> Var | None:
        return self.let(f"{a} & {b}", BOOL, a, b) if a and b else a or b

    def literal(self, value: object, dtype: DType) -> Var:
        return self.let(arithmetic.literal(value, dtype), dtype)

    def cast(self, x: Var, dtype: DType) -> Var:
        return x if x.dtype == dtype else self.let(arithmetic.cast(x.name, x.dtype, dtype), dtype, x)


def _magnitude(index: Dim) -> float:
    """A bound on an index and on all that computing it passes through."""
    return sum(abs(n) * math.prod(map(_atom_magnitude, atoms)) for atoms, n in dims.terms(index).items())


def _atom_magnitude(atom: dims.Atom) -> float:
    if isinstance(atom, dims.Symbol):
        return math.inf if atom.low is None or atom.high is None else max(-atom.low, _magnitude(atom.high), 1)
    assert isinstance(atom, dims.Call)
    a, b = _magnitude(atom.a), _magnitude(atom.b)
    return a / b + 1 if atom.function == "//" and isinstance(atom.b, int) else max(a, b)
