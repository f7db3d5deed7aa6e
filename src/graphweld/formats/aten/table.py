"""The table of ATen operations, and calling into it.

A row is a function with ATen's argument names that builds its result from our operations. A name may have several
rows, its overloads; the first whose annotations accept the arguments runs. Rows are pure: `op_`, `op(out=)`, a view's
`op_copy` and `_foreach_op` all derive from `op`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from graphweld.errors import GraphError, ReadError, UnsupportedError
from graphweld.formats.aten import layout
from graphweld.formats.aten.scalars import PART_TYPES, category
from graphweld.formats.aten.signatures import Mismatch, bind, positional_names
from graphweld.formats.aten.tensors import Complex, Tensor, new_list
from graphweld.ir import Value

F = TypeVar("F", bound=Callable[..., Any])

# What a row's tensors are: new and row-major; new and laid out like an operand; aliases of `self`; or aliases of
# `self` where its strides allow that, and otherwise new.
Result = Literal["new", "pointwise", "view", "view or copy"]


class Row(NamedTuple):
    function: Callable[..., Any]
    result: Result


_ROWS: dict[str, list[Row]] = {}
_KEEPS_FORMAT = re.compile(r"convolution|conv(_transpose)?[23]d|pool[23]d|batch_norm|group_norm|upsample_")


def row(*names: str, result: Result = "new") -> Callable[[F], F]:
    """Enters a function in the table, under these names or else its own."""

    def enter(function: F) -> F:
        for name in names or (function.__name__,):
            _ROWS.setdefault(name, []).append(Row(function, result))
        return function

    return enter


def supported() -> list[str]:
    """ATen's names that have rows, without the variants that derive from them."""
    return sorted(name for name in _ROWS if "." not in name)


def supports(name: str) -> bool:
    return _derivation(name) is not None


def row_name(namespace: str, name: str, overload: str) -> str:
    """The table's name for an operation of PyTorch's dispatcher."""
    if (name, overload) in (("view", "dtype"), ("view_copy", "dtype")):  # their arguments look like a shape
        return name.replace("view", "view_dtype")
    return name if namespace == "aten" else f"{namespace}.{name}"


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
    """Runs the operation called `name`, without its namespace and overload, in the open builder."""
    found = _derivation(f"complex.{name}")
    if found is None or not any(map(_is_complex, (*args, *(kwargs or {}).values()))):
        found = _derivation(name)
    if found is None:
        raise UnsupportedError(f"unsupported operation: {name}", remedy="See docs/operations.md.")
    variant, base = found
    options = dict(kwargs or {})
    out = options.pop("out", None)
    result = variant(base, args, options)
    return result if out is None else store(out, result)


def _is_complex(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(isinstance(item, Complex) for item in argument)
    return argument in PART_TYPES if isinstance(argument, str) else isinstance(argument, Complex | complex)


def _derivation(name: str) -> tuple[Callable[..., Any], str] | None:
    if name in _ROWS:
        return _run, name
    if name.startswith("_foreach_") and supports(base := name.removeprefix("_foreach_")):
        return _for_each, base
    if name.endswith("_") and name[:-1] in _ROWS:
        return _in_place, name[:-1]
    if name.startswith("__i") and f"__{name[3:]}" in _ROWS:
        return _in_place, f"__{name[3:]}"
    if name.endswith("_copy") and _is_view(base := name.removesuffix("_copy")):
        return _copied, base
    return None


def _is_view(name: str) -> bool:
    return any(overload.result == "view" for overload in _ROWS.get(name, ()))


def _run(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    reasons = []
    for function, result in _ROWS[name]:
        try:
            bound = bind(function, args, kwargs)
        except Mismatch as mismatch:
            reasons.append(mismatch.with_traceback(None))
            continue
        try:
            values = bound()
        except (ArithmeticError, LookupError, ValueError) as error:
            raise GraphError(f"{name} cannot take {_describe(args, kwargs)}: {error}") from error
        tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor)]
        handles = _handles(values, result, tensors, bound.args[0] if bound.args else None)
        named = dict(zip(positional_names(function), args), **kwargs)
        return _formatted(handles, name, tensors, named.get("memory_format"))
    raise ReadError(
        f"{name} cannot take {_describe(args, kwargs)}: {'; or '.join(dict.fromkeys(map(str, reasons)))}",
        remedy="Check the arguments. One that must be known while reading needs fixed shapes, and no data.",
    )


def _describe(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return f"({', '.join([*map(repr, args), *(f'{name}={argument!r}' for name, argument in kwargs.items())])})"


def _handles(values: Any, result: Result, tensors: Sequence[Tensor], source: Any) -> Any:
    if isinstance(values, list | tuple) and any(isinstance(value, Value) for value in values):
        handles = [_handles(value, result, tensors, source) for value in values]
        return new_list(handles) if isinstance(values, list) else tuple(handles)
    if not isinstance(values, Value):
        return values
    if result == "pointwise":
        like = next((tensor.strides for tensor in tensors if tensor.shape == values.shape), None)
        return Tensor(values, layout.dense(values.shape, like))
    if result == "new":
        return Tensor(values)
    alias = tensors[0].view(source, values)
    return alias if result == "view" or alias.strides is not None or values is source else Tensor(values)


def _formatted(handles: Any, name: str, operands: Sequence[Tensor], memory_format: Any) -> Any:
    """Lays a result out as `memory_format` says. Layers for images keep the channels last if an operand has them so."""
    if _KEEPS_FORMAT.search(name) and any(layout.is_channels_last(x.shape, x.strides) for x in operands):
        memory_format = "torch.channels_last"
    first = handles[0] if isinstance(handles, tuple) and handles else handles
    if not isinstance(first, Tensor) or not (wanted := layout.in_format(first.shape, memory_format)):
        return handles
    if all(first is not x for x in operands):
        first.strides = wanted
    elif layout.is_channels_last(first.shape, first.strides) != layout.is_channels_last(first.shape, wanted):
        return Tensor(first.value, wanted)
    return handles


def _in_place(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    target = args[0] if args else kwargs.get("self", kwargs.get("input"))
    if name == "add" and isinstance(target, list):
        return _run("extend", args, kwargs)
    result = _run(name, args, kwargs)
    if not isinstance(target, Tensor | Complex):
        return result
    if _is_view(name) and isinstance(target, Tensor):
        target.become(result)
        return target
    return store(target, result)


def store(target: Any, result: Any) -> Tensor | Complex:
    if isinstance(target, Complex) and isinstance(result, Complex):
        for part, value in zip((target.real, target.imag), result.values):
            store(part, Tensor(value))
        return target
    if not isinstance(target, Tensor) or not isinstance(result, Tensor):
        raise UnsupportedError(f"cannot write {result!r} to {target!r}", remedy="Use the operation's result instead.")
    if category(result.dtype) > category(target.dtype) or len(result.shape) != len(target.shape):
        raise GraphError(f"the result {result} does not fit in place in {target}")
    target.write(result.value)
    return target


def _copied(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    views = _run(name, args, kwargs)
    return Tensor(views.value) if isinstance(views, Tensor) else new_list([Tensor(view.value) for view in views])


def _for_each(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    lengths = {len(argument) for argument in args if isinstance(argument, list | tuple)}
    if len(lengths) != 1:
        raise GraphError(f"_foreach_{name} needs lists of one length, not {_describe(args, kwargs)}")
    rows = ([x[at] if isinstance(x, list | tuple) else x for x in args] for at in range(lengths.pop()))
    return new_list([call(name, operands, kwargs) for operands in rows])
