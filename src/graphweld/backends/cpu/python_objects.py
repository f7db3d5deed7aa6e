"""CPython's and NumPy's objects, as generated code sees them. Only their C interfaces' fixed layouts are relied on."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.host import c_call, immortal, pointer
from graphweld.ir.types import I32, I64

# An array's flags.
DENSE = 0x0101  # C-contiguous and aligned
WRITABLE = 0x0400

_HEAD = object.__basicsize__ // 8  # words, of which the last is the type
_FASTCALL_WITH_KEYWORDS = 0x0082
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182}  # places in the table of its C interface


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


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def numpy_function(name: str) -> int:
    """The address of a function of NumPy's C interface."""
    unwrap = _python_function("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return unwrap(capsule, None)[_NUMPY_FUNCTIONS[name]]


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


def builtin_maker(name: str, address: int) -> Callable[[Any], Callable[..., Any]]:
    """What binds the native `(self, arguments, count, keywords)` to a `self`, as a built-in function that owns it."""
    definition = immortal(_MethodDef(name.encode(), address, _FASTCALL_WITH_KEYWORDS, None))
    new = _python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda owner: new(ctypes.addressof(definition), owner, None)
