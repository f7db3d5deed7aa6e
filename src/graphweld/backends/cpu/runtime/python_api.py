"""The parts of CPython's and NumPy's C interfaces that are reached from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_FASTCALL_WITH_KEYWORDS = 0x0082
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182}  # places in the table of its C interface


def immortal(value: T) -> T:
    """Keeps an object even through the interpreter's shutdown, when other threads may still be using its memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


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
