"""Calling an operation as a file or dump names it: perhaps without its overload, or by the name of a Python function.

The table comes first. What it lacks goes to PyTorch's decompositions, and only then is PyTorch imported.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphweld.errors import Error, GraphError, ReadError, UnsupportedError
from graphweld.formats.aten import strided, table
from graphweld.formats.aten.tensors import Tensor

Target = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def _pytorch() -> Any:
    """The module that decomposes, or None without PyTorch."""
    return importlib.util.find_spec("torch") and importlib.import_module("graphweld.formats.aten.decompositions")


def _overloads(name: str) -> dict[str, list[str]]:
    return pytorch.overloads(name) if (pytorch := _pytorch()) else {}


def is_known(name: str) -> bool:
    return table.supports(name) or name in strided.OPERATIONS or bool(_overloads(name))


def may_be_read(name: str, overload: str) -> bool:
    """False if `call_or_decompose` would refuse it, whatever its arguments."""
    row = table.row_name("aten", name, overload)
    if table.supports(row) or table.supports(f"complex.{row}"):
        return True
    return bool(pytorch := _pytorch()) and pytorch.has_decomposition(name, overload)


def call(name: str, overload: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an ATen operation."""
    if name in strided.OPERATIONS:
        return strided.call(name, args, kwargs)
    return or_decomposed(functools.partial(table.call, name), name, overload)(args, kwargs)


def call_or_decompose(name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operation that PyTorch itself stored. Its arguments are right, so whatever is refused is decomposed."""
    try:
        return table.call(table.row_name("aten", name, overload), args, kwargs)
    except Error as refusal:
        if not (pytorch := _pytorch()):
            raise advise(refusal) from refusal.__cause__
        try:
            return pytorch.decompose(name, overload, args, kwargs)
        except Error as error:
            raise (refusal if table.supports(name) else error) from None


def or_decomposed(function: Target, name: str, overload: str | None) -> Target:
    """`function`, and for arguments that it does not take, the first overload of `name` that does."""

    def by_schema(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for candidate, parameters in _overloads(name).items():
            if overload not in (None, candidate) or len(args) > len(parameters):
                continue
            with contextlib.suppress(Error):
                if parameters[-1:] != ["out"]:
                    return _pytorch().decompose(name, candidate, args, kwargs)
                if len(args) == len(parameters) and isinstance(args[-1], Tensor):  # TorchScript's `out=`
                    return table.store(args[-1], call(name, None, args[:-1], kwargs))
        raise UnsupportedError(f"unsupported operation: {name}")

    return _either(function, by_schema)


def or_followed(function: Target | None, path: str) -> Target | None:
    """`function`, and for what it does not take, PyTorch's Python function `path`. None if there is neither."""

    def follow(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not (pytorch := _pytorch()):
            raise UnsupportedError(f"unsupported operation: {path}")
        return pytorch.follow(path, args, kwargs)

    if function is not None:
        return _either(function, follow)
    return follow if (pytorch := _pytorch()) and pytorch.has_function(path) else None


def advise(error: Error) -> Error:
    """Says so if an unknown operation might be known with PyTorch."""
    if importlib.util.find_spec("torch") is None:
        error.remedy = f"{error.remedy or ''} With PyTorch installed, more operations are read.".strip()
    return error


def _either(first: Target, second: Target) -> Target:
    def attempt(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return first(args, kwargs)
        except (ReadError, UnsupportedError) as refusal:
            if not isinstance(refusal, GraphError):  # operands that do not fit would fit no better
                with contextlib.suppress(Error):
                    return second(args, kwargs)
            raise

    return attempt
