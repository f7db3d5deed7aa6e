"""Finds the Python values that a call could read, by following the names in its bytecode."""

from __future__ import annotations

import dis
import functools
import logging
import random
import site
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from graphweld.torch.places import SOURCES, Attributes, Cell, Class, Dictionary, Globals, Holder, Items

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, torch.dtype, torch.device)

_LIBRARIES = {*sys.stdlib_module_names, "graphweld", "numpy", "sympy", "torch"}  # taken never to change
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_CLOCKS = {"datetime", "perf_counter", "time"}
_VOLATILE = _CLOCKS | {"Random", "RandomState", "SystemRandom", "default_rng", "secrets", "urandom"}
_ALWAYS = {"__call__", "__getattr__", "__getitem__", "__wrapped__", "forward", "training"}
_NEVER = {"__init__", "__repr__", "__setstate__", "_flat_weight_refs", "_flat_weights"}  # the last are an RNN's caches
_REFLECTION = {"__dict__", "asdict", "attrgetter", "getattr", "vars"}
_WRAPPED = ("__func__", "__self__", "args", "fget", "fset", "func", "keywords")  # of methods, properties and partials


class Reachability:
    """An attribute counts if any code within reach mentions its name, so this finds too much rather than too little."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.holders: list[Holder] = []
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        self.sources: list[tuple[str, Any]] = []  # random generators and iterators
        self.is_volatile = False  # whether a value may come from outside Python, as the time does
        self._names, self._is_reflective = set(_ALWAYS), False
        self._seen: dict[int, Any] = {}  # holding them keeps their ids from being reused
        self._namespaces: list[tuple[Holder, Mapping[str, Any]]] = []
        self._pending = deque(roots.items())
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for holder, namespace in self._namespaces:
                if keys := [key for key in namespace if key not in holder.keys and self._follows(holder, key)]:
                    holder.keys = {*holder.keys, *keys}
                    values = holder.contents()
                    self._pending += [(holder.name(key), values.get(key)) for key in keys]

    def _matters(self, key: str) -> bool:
        return key not in _NEVER and (key in self._names or (self._is_reflective and not str(key).startswith("_")))

    def _follows(self, holder: Holder, key: str) -> bool:
        if isinstance(holder, Class):
            is_own, is_code = not _is_library(holder.owner.__module__), callable(vars(holder.owner)[key])
            if is_own and is_code and key.startswith("__"):  # an operator
                return key not in _NEVER
            if is_code or not is_own:
                return key in self._names and key not in _NEVER
        return key in self._names if type(holder) is Globals else self._matters(key)

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, (*PLAIN, torch.Tensor)) or not self._is_new(value) or isinstance(value, logging.Logger):
            return
        match value:
            case np.ndarray():
                self.arrays[label] = value
            case ModuleType():
                self._visit_module(value)
            case FunctionType():
                self._visit_function(value)
            case type():
                self._visit_class(value)
                self._pending += [] if issubclass(value, torch.nn.Module) else [(label, value.__init__)]  # type: ignore[misc]
            case weakref.ref():
                self._pending.append((label, value()))
            case BuiltinMethodType():
                self._pending.append((label, value.__self__))
            case _:
                self._visit_object(label, value)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _hold(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._pending += [(holder.name(key), value) for key, value in holder.contents().items()]

    def _hold_mentioned(self, holder: Holder, namespace: Mapping[str, Any], is_watched: bool = True) -> None:
        self.holders += [holder] if is_watched else []
        self._namespaces.append((holder, namespace))

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, SOURCES):
            self.sources.append((label, value))
        elif isinstance(value, dict | MappingProxyType):
            self._hold(Dictionary(label, value))
        elif isinstance(value, list | set | deque):
            self._hold(Items(label, value))
        elif isinstance(value, tuple | frozenset):
            self._pending += [(f"{label}[{at}]", item) for at, item in enumerate(value)]
        if kind.__module__ in ("builtins", "functools") or kind.__name__ == "cython_function_or_method":
            self._pending += [(label, getattr(value, part)) for part in _WRAPPED if hasattr(kind, part)]
        self._visit_class(kind)
        if kind.__dictoffset__ and kind.__module__ != "collections":
            self._hold_mentioned(Attributes(label, vars(value), matters=self._matters), vars(value))
        if hasattr(kind, "__slots__"):
            members = {key: x for base in kind.__mro__ for key, x in vars(base).items()}
            slots = {key: x for key, x in members.items() if isinstance(x, MemberDescriptorType)}
            self._hold_mentioned(Holder(label, value), slots)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base.__module__ != "builtins" and self._is_new(base.__mro__):
                self._hold_mentioned(Class(base.__name__, base), vars(base), not _is_library(base.__module__))

    def _visit_module(self, module: ModuleType) -> None:
        name = vars(module).get("__name__", "")
        if module is random:
            self._pending.append(("Python's random generator", random.random))
        elif name in ("numpy", "numpy.random"):
            self._pending.append(("NumPy's random generator", np.random.mtrand._rand))
        elif not _is_library(name):
            self._hold_mentioned(Globals(name, vars(module)), vars(module))

    def _visit_function(self, function: FunctionType) -> None:
        names, variables, imports = _mentions(function.__code__)
        self._names |= names
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name != "__class__" and self._is_new(cell):
                self._hold(Cell(name, cell))
        if _is_library(function.__globals__.get("__name__")):
            return
        self._is_reflective |= not _REFLECTION.isdisjoint(names | variables)
        used = {name: function.__globals__[name] for name in variables & function.__globals__.keys()}
        if function.__code__.co_filename.startswith(_INSTALLED):
            # A large package's classes and registries lead to all of it, so only its functions and settings count.
            self._hold(Globals("", function.__globals__, [name for name, x in used.items() if _is_setting(x)]))
            self._pending += [(name, x) for name, x in used.items() if isinstance(x, FunctionType) or _is_random(x)]
        else:
            self.is_volatile |= not _VOLATILE.isdisjoint(names | variables)
            self._hold(Globals("", function.__globals__, used.keys()))
            self._hold(Holder(function.__name__, function, ["__code__", "__defaults__", "__kwdefaults__"]))
            self._hold_mentioned(Attributes(function.__name__, vars(function), matters=self._matters), vars(function))
            self._pending += [(name, sys.modules.get(name)) for name in imports]


def _is_setting(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(isinstance(x, PLAIN) for x in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*PLAIN, torch.Tensor))


def _is_random(value: Any) -> bool:
    return value is random or value is np or isinstance(value, SOURCES)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The attributes, the global variables and the modules that some code names. A string may name an attribute."""
    names, variables, imports = set[str](), set[str](), set[str]()
    for instruction in _instructions(code):
        if isinstance(name := instruction.argval, str) and "FAST" not in instruction.opname:
            is_global, is_import = instruction.opname.endswith("_GLOBAL"), instruction.opname == "IMPORT_NAME"
            (variables if is_global else imports if is_import else names).add(name)
    return names, variables, imports


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
