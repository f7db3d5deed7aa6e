"""Checking a call's arguments against a graph's inputs, the same way for the interpreter and for compiled code."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.errors import InputError
from graphweld.ir import dims
from graphweld.ir.nodes import with_sizes
from graphweld.ir.types import BF16, DTYPES, FLOATS, Array, TensorType

Adopter = Callable[[Any, str], Array]

_HOST_REMEDY = "Pass a CPU array, or compile with target='cuda' for arrays on a GPU."


def as_array(value: Any, name: str) -> Array:
    """A NumPy view of anything that has the buffer protocol or DLPack; a copy of numbers and lists."""
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            array = np.asarray(value)
        else:
            array = _from_dlpack(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"{name!r} cannot be read as an array: {error}", remedy=_HOST_REMEDY) from None
    if array.dtype.newbyteorder("=") not in DTYPES and array.dtype not in DTYPES:
        raise InputError(f"{name!r} is a {type(value).__name__} of {array.dtype}", remedy="Pass an array of numbers.")
    return array


def _from_dlpack(tensor: Any) -> Array:
    if hasattr(tensor, "resolve_neg"):  # PyTorch exports neither a tracked tensor nor a lazy negation
        tensor = tensor.detach().resolve_neg()
        if str(tensor.dtype) == "torch.bfloat16":  # NumPy takes no bfloat16 through DLPack
            return np.from_dlpack(tensor.view(tensor.new_empty(0).short().dtype)).view(BF16)
    return np.from_dlpack(tensor)


def match_arguments(
    inputs: Mapping[str, TensorType], written: Collection[str], arguments: Sequence[Any], adopt: Adopter = as_array
) -> tuple[list[Array], dict[str, int]]:
    """The arguments as arrays, in order and in the caller's memory, and the values of the inputs' symbols."""
    given = in_order(inputs, arguments)
    arrays = [_typed(name, type, value, adopt(value, name)) for (name, type), value in zip(inputs.items(), given)]
    sizes = dims.solve([size for type in inputs.values() for size in type.shape], [n for a in arrays for n in a.shape])
    for (name, type), array in zip(inputs.items(), arrays):
        if with_sizes(type.shape, sizes) != array.shape or not all(_in_bounds(size, sizes) for size in type.shape):
            raise _wrong(name, type, array, sizes)
    on_host = {name: array for name, array in zip(inputs, arrays) if isinstance(array, np.ndarray)} if written else {}
    for at, name in enumerate(inputs):
        if name in written and name in on_host:
            _check_writable(name, given[at], arrays[at], on_host)
    return arrays, sizes


def in_order(inputs: Mapping[str, TensorType], arguments: Sequence[Any]) -> Sequence[Any]:
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        named = arguments[0]
        problems = [f"{name!r} is not given" for name in inputs if name not in named]
        problems += [f"{name!r} is not an input" for name in named if name not in inputs]
        if not problems:
            return [named[name] for name in inputs]
    elif len(arguments) == len(inputs):
        return arguments
    else:
        problems = [f"the model takes {len(inputs)} inputs, but {len(arguments)} were given"]
    signature = ", ".join(f"{name}: {type}" for name, type in inputs.items())
    raise InputError("; ".join(problems), remedy=f"Pass ({signature}), in order or as one mapping.")


def _typed(name: str, type: TensorType, value: Any, array: Array) -> Array:
    if isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic):
        converted = array.astype(type.dtype)  # Python's numbers have no dtype to disagree with
        if type.dtype in FLOATS or np.array_equal(converted, array):
            array = converted
    if array.ndim != type.rank or type.dtype not in (array.dtype, array.dtype.newbyteorder("=")):
        raise _wrong(name, type, array, {})
    return array


def _in_bounds(size: dims.Dim, sizes: Mapping[str, int]) -> bool:
    return all(dims.substitute(margin, sizes) in range(2**63) for margin in bound_margins(size))


def bound_margins(size: dims.Dim) -> list[dims.Dim]:
    """For each symbol in an input's dimension, how far it is inside each of its declared bounds."""
    margins: list[dims.Dim] = []
    for atoms in dims.terms(size):
        for atom in atoms:
            if isinstance(atom, dims.Symbol):
                unbounded = dims.symbol(atom.name, None)
                margins += [unbounded - atom.low] if atom.low is not None else []
                margins += [atom.high - unbounded] if atom.high is not None else []
    return margins


def _wrong(name: str, type: TensorType, array: Array, sizes: Mapping[str, int]) -> InputError:
    facts = [f"{s} = {sizes[s]}" for size in type.shape for s in sorted(dims.symbols(size)) if s in sizes]
    for size in type.shape:
        if (atom := dims.as_symbol(size)) and (atom.low or atom.high is not None):
            facts.append(f"{atom.low or 0} <= {atom.name}" + ("" if atom.high is None else f" <= {atom.high}"))
    detail = f" with {', '.join(facts)}" if facts else ""
    if array.dtype != type.dtype and array.ndim == type.rank:
        remedy = f"Convert it with .astype('{type.dtype}')."
    else:
        remedy = "Pass an array of that shape, or load the model with another (shapes=, --shape)."
    return InputError(f"input {name!r} must be {type}{detail}, but is {array.dtype}{list(array.shape)}", remedy=remedy)


def _check_writable(name: str, given: Any, array: Array, arrays: Mapping[str, Array]) -> None:
    remedy = "Pass a writable array of its own, such as a copy."
    if not array.flags.writeable or isinstance(given, int | float | list | tuple | np.generic):
        raise InputError(f"the model writes to input {name!r}, which is read-only", remedy=remedy)
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1):
        if stride < reach and array.size:
            raise InputError(f"the model writes to input {name!r}, whose elements overlap", remedy=remedy)
        reach += stride * (size - 1)
    for other, values in arrays.items():
        if other != name and np.shares_memory(array, values):
            raise InputError(f"the model writes to input {name!r}, which overlaps input {other!r}", remedy=remedy)
