"""The text of a function under construction, and index arithmetic placed in the outermost loop that can know it.

LLVM's middle end is never run, so hoisting and sharing these expressions happens here.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from graphweld.backends.cpu.llvm.emission import integers, vector_of
from graphweld.backends.cpu.loops.structure import lane_count
from graphweld.ir import Dim, dims


class Index(NamedTuple):
    depth: int  # of the scope that defines it
    lanes: int
    text: str


class Scopes:
    """A scope's lines join its parent's when it closes, so whatever the parent gains meanwhile runs before it."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self._declarations = declarations
        self._lines: list[list[str]] = [[]]
        self._known: list[dict[str, str]] = [{}]
        self._symbols: dict[str, Index] = {}
        self._atoms: list[dict[dims.Atom, Index]] = [{}]  # those that each scope has computed
        self._numbers = itertools.count()

    def fresh(self, stem: str = "%r") -> str:
        return f"{stem}{next(self._numbers)}"

    def open(self) -> list[str]:
        self._lines.append([])
        self._known.append({})
        self._atoms.append({})
        return self._lines[-1]

    def close(self) -> None:
        self._known.pop()
        self._atoms.pop()
        inner = self._lines.pop()
        self._lines[-1] += inner

    @property
    def lines(self) -> list[str]:
        return self._lines[-1]

    @property
    def first_lines(self) -> list[str]:
        return self._lines[0]

    def put(self, line: str) -> None:
        self._lines[-1].append(line)

    def value(self, expression: str, depth: int = -1) -> str:
        name = self.fresh()
        self._lines[depth].append(f"  {name} = {expression}")
        return name

    def bind(self, name: str, text: str, lanes: int = 1) -> None:
        if name in self._symbols:
            self._atoms = [{} for _ in self._atoms]
        self._symbols[name] = Index(len(self._lines) - 1, lanes, text)

    def index(self, dim: Dim) -> Index:
        if isinstance(dim, int):
            return Index(0, 1, str((dim + 2**63) % 2**64 - 2**63))  # as in the stride of an axis that has one element
        terms = []
        for atoms, factor in sorted(dim.terms.items()):
            if atoms:
                factors = sorted([*map(self._atom, atoms), *([self.index(factor)] if factor != 1 else [])])
                terms.append(self._chain("mul", factors))
        # The constant goes last, where it can become a displacement.
        constant = dim.terms.get((), 0)
        return self._chain("add", sorted(terms) + ([self.index(constant)] if constant else []))

    def _chain(self, opcode: str, operands: list[Index]) -> Index:
        result = operands[0]
        for operand in operands[1:]:
            result = self._apply(opcode, result, operand)
        return result

    def _atom(self, atom: dims.Atom) -> Index:
        if isinstance(atom, dims.Symbol):
            lanes = lane_count(atom.name)
            return Index(0, lanes, integers("i64", range(lanes))) if lanes else self._symbols[atom.name]
        assert isinstance(atom, dims.Call)
        for computed in self._atoms:
            if atom in computed:
                return computed[atom]
        index = self._call(atom)
        self._atoms[index.depth][atom] = index
        return index

    def _call(self, atom: dims.Call) -> Index:
        a, b = self.index(atom.a), self.index(atom.b)
        if atom.function != "//":
            return self._apply(f"s{atom.function}", a, b)
        if not isinstance(atom.b, int):  # it may be hoisted out of an empty loop, where the divisor is 0
            b = self._apply("smax", b, self.index(1))
        elif atom.b & (atom.b - 1) == 0:
            return self._apply("ashr", a, self.index(atom.b.bit_length() - 1))
        if dims.proves(atom.a):
            return self._apply("udiv", a, b)
        sign = self._apply("ashr", a, self.index(63))  # floor(a / b) is ~(~a / b) for negative a
        return self._apply("xor", self._apply("udiv", self._apply("xor", a, sign), b), sign)

    def _apply(self, opcode: str, a: Index, b: Index) -> Index:
        lanes = max(a.lanes, b.lanes)
        type = vector_of("i64", lanes)
        x, y = self._spread(a, lanes), self._spread(b, lanes)
        if opcode in ("smin", "smax"):
            callee = f"{type} @llvm.{opcode}.{'' if lanes == 1 else f'v{lanes}'}i64"
            self._declarations[f"declare {callee}({type}, {type})"] = None
            expression = f"call {callee}({type} {x}, {type} {y})"
        else:
            expression = f"{opcode} {type} {x}, {y}"
        return self._shared(expression, max(a.depth, b.depth), lanes)

    def _spread(self, index: Index, lanes: int) -> str:
        if index.lanes == lanes:
            return index.text
        type = vector_of("i64", lanes)
        one = self._shared(f"insertelement {type} poison, i64 {index.text}, i64 0", index.depth, lanes)
        everywhere = f"shufflevector {type} {one.text}, {type} poison, <{lanes} x i32> zeroinitializer"
        return self._shared(everywhere, index.depth, lanes).text

    def _shared(self, expression: str, depth: int, lanes: int) -> Index:
        if expression not in self._known[depth]:
            self._known[depth][expression] = self.value(expression, depth)
        return Index(depth, lanes, self._known[depth][expression])
