"""CPython's and NumPy's objects, as generated code sees them. Only their C interfaces' fixed layouts are relied on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.host import c_call, pointer
from graphweld.ir.types import I32, I64

_HEAD = object.__basicsize__ // 8  # words, of which the last is the type


def type_of(value: k.Reg) -> k.Reg:
    return pointer(value)[_HEAD - 1]


def items_of(a_tuple: k.Reg) -> k.Pointer:
    return pointer(a_tuple) + tuple.__basicsize__ // 8


def python_call(name: str, *arguments: Any) -> k.Reg:
    """Calls a function of CPython whose arguments and result are all words. A null result means an exception."""
    return c_call(name, *arguments, returns=I64)


@dataclass(frozen=True)
class NumpyArray:
    address: k.Reg

    def _field(self, at: int) -> k.Pointer:
        return pointer(self.address) + _HEAD + at

    @property
    def data(self) -> k.Reg:
        return self._field(0)[0]

    @property
    def rank(self) -> k.Reg:
        return k.convert(self._field(1).view(I32)[0], I64)

    @property
    def shape(self) -> k.Pointer:
        return pointer(self._field(2)[0])

    @property
    def dtype(self) -> k.Reg:
        return self._field(5)[0]

    @property
    def flags(self) -> k.Reg:
        return k.convert(self._field(6).view(I32)[0], I64)
