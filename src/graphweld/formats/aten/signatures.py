"""Matching a call's arguments to a row's parameters. The row's annotations say what each one accepts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphweld import ops
from graphweld.formats.aten.scalars import Number, element_type, item, known
from graphweld.formats.aten.tensors import Complex, Rows, Tensor, reading
from graphweld.ir import Expr
from graphweld.ir.types import I64

# Where a tensor lives and how it is laid out is the compiler's choice.
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad", "generator")
# Python's names for ATen's arguments.
_SYNONYMS = {"input": "self", "axis": "dim", "keepdims": "keepdim", "shape": "size"}


class Mismatch(Exception):
    """The arguments are not for this overload."""


class _WrongType(Mismatch):
    """Its words wait until they are wanted, since another overload usually fits."""

    def __str__(self) -> str:
        name, annotation, argument = self.args
        return f"{name} should be {annotation.replace('Value', 'Tensor')}, not {argument!r}"


def _expect(argument: Any, types: Any) -> Any:
    if not isinstance(argument, types):
        raise Mismatch
    return argument


def _operand(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        number = known(argument.value) if argument.wrapped else None
        return argument.value if number is None else number
    return _expect(argument, int | float | Expr | Number)


def _offset(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.type.size == 1:
        argument = item(argument.value)
    if isinstance(argument, Number) and argument.value.dtype == I64:
        return argument
    return _expect(argument, int | Expr)


def _dim(argument: Any) -> Any:
    number = _offset(argument)
    return ops.define_size(number.value) if isinstance(number, Number) else number


def _list_of(accept: Callable[[Any], Any], *, or_one: bool = False) -> Callable[[Any], list[Any]]:
    def accept_list(argument: Any) -> list[Any]:
        if or_one and not isinstance(argument, list | tuple | bool | Tensor):
            return [accept(argument)]
        return [accept(element) for element in reading(_expect(argument, list | tuple))]

    return accept_list


def _only_rows(argument: Any) -> list[Rows]:
    if len(_expect(argument, list)) != 1:
        raise Mismatch
    return [_expect(argument[0], Rows)]


def _int(argument: Any) -> int:
    if isinstance(argument, bool):
        raise Mismatch
    return _expect(argument, int)


def _dtype(argument: Any) -> Any:
    named = isinstance(argument, np.dtype) or (isinstance(argument, str) and argument.startswith("torch."))
    return element_type(argument if named else _int(argument))


_ACCEPT: dict[str, Callable[[Any], Any]] = {
    "Any": lambda argument: argument,
    "None": lambda argument: _expect(argument, type(None)),
    "Tensor": lambda argument: _expect(argument, Tensor),
    "Value": lambda argument: _expect(argument, Tensor).value,
    "Values": _list_of(lambda argument: _expect(argument, Tensor).value),
    "Operand": _operand,
    "Scalar": lambda argument: _expect(argument, int | float | Expr | Number),
    "Number": lambda argument: _expect(argument, Number),
    "Complex": lambda argument: _expect(argument, Complex),
    "complex": lambda argument: _expect(argument, complex),
    "Offset": _offset,
    "Offsets": _list_of(_offset, or_one=True),
    "Dim": _dim,
    "Dims": _list_of(_dim, or_one=True),
    "int": _int,
    "Ints": _list_of(_int, or_one=True),
    "float": lambda argument: float(_expect(argument, int | float)),
    "list[float]": _list_of(lambda argument: float(_expect(argument, int | float)), or_one=True),
    "bool": lambda argument: bool(_expect(argument, int)),  # TorchScript had no bool until late 2018
    "str": lambda argument: _expect(argument, str),
    "DType": _dtype,
    "list[Any]": lambda argument: _expect(argument, list),
    "Sequence[Any]": lambda argument: reading(_expect(argument, list | tuple)),
    "list[Rows]": _only_rows,
    "dict[Any, Any]": lambda argument: _expect(argument, dict),
}


class _Parameters(NamedTuple):
    """A function's signature, in the form that a large dump can afford to consult for every node."""

    signature: inspect.Signature
    kinds: dict[str, list[str]]
    positional: list[str]
    counts: range  # how many arguments it takes, if none is named


@functools.cache
def _parameters(function: Callable[..., Any]) -> _Parameters:
    signature = inspect.signature(function)
    listed = signature.parameters.values()
    positional = [x.name for x in listed if x.kind <= x.POSITIONAL_OR_KEYWORD]
    required = sum(x.default is x.empty for x in listed)
    is_plain = all(x.name in positional or x.default is not x.empty for x in listed)
    kinds = {x.name: x.annotation.split(" | ") for x in listed}
    return _Parameters(signature, kinds, positional, range(required, len(positional) + 1) if is_plain else range(0))


def positional_names(function: Callable[..., Any]) -> list[str]:
    return _parameters(function).positional


def bind(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> functools.partial[Any]:
    """`function` with the arguments as it wants them. Raises `Mismatch`, with the reason, if they do not fit."""
    signature, kinds, positional, counts = _parameters(function)
    if not kwargs and len(args) in counts:
        return functools.partial(function, *[_accept(name, kinds[name], x) for name, x in zip(positional, args)])
    named = {
        name if name in kinds else _SYNONYMS.get(name, name): argument
        for name, argument in kwargs.items()
        if name in kinds or name not in _PLACEMENT
    }
    try:
        bound = signature.bind(*args, **named)
    except TypeError as error:
        raise Mismatch(str(error)) from None
    for name, argument in bound.arguments.items():
        bound.arguments[name] = _accept(name, kinds[name], argument)
    return functools.partial(function, *bound.args, **bound.kwargs)


def _accept(name: str, kinds: list[str], argument: Any) -> Any:
    for kind in kinds:
        try:
            return _ACCEPT[kind](argument)
        except Mismatch:
            continue
    raise _WrongType(name, " | ".join(kinds), argument)
