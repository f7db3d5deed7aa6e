"""Python's own operations, on numbers, sizes, strings and lists. They are done while reading wherever they can be."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import limits
from graphweld.formats.aten import layout
from graphweld.formats.aten.scalars import DTYPE_CODES, Dims, Number, Scalar, convert, item, python_dtype
from graphweld.formats.aten.table import call, row
from graphweld.formats.aten.tensors import Tensor, changing, editing, is_tentative, new_list
from graphweld.ir import Dim, Expr, Value, dims
from graphweld.ir.types import BOOL, F64, FLOATS, I64


def _is_size(x: Scalar) -> bool:
    return isinstance(x, int | Expr)


def _at_run_time(name: str, *operands: Scalar, as_float: bool = False) -> Scalar:
    tensors = [Tensor(convert(x, F64 if as_float else python_dtype(x))) for x in operands]
    return item(call(name, tensors).value)


def _binary(name: str, on_numbers: Callable[..., Any], on_sizes: Callable[..., Any] | None = None) -> None:
    """`on_sizes` may answer None, for "it depends"."""

    @row(name, *([f"sym_{name}"] if name in ("min", "max") else []))
    def binary(a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int | float) and isinstance(b, int | float):
            return on_numbers(a, b)
        if on_sizes and _is_size(a) and _is_size(b) and (result := on_sizes(a, b)) is not None:
            return result
        return _at_run_time(name, a, b, as_float=name == "div")


def _unary(name: str, on_number: Callable[..., Any], *, as_float: bool = False, as_int: bool = False) -> None:
    @row(name)
    def unary(a: Scalar) -> Scalar:
        if isinstance(a, int | float):
            return on_number(a)
        result = _at_run_time(name, a, as_float=as_float)
        return to_int(result) if as_int else result


def _at_least(a: Dim, b: Dim) -> bool | None:
    return True if dims.proves(a - b) else False if dims.proves(b - a - 1) else None


def _same(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if dims.proves(a - b - 1) or dims.proves(b - a - 1) else None


def _divisor(size: Dim) -> Dim:
    ops.require(size - 1, "a size is divided by zero")
    return size


_LARGEST_EXACT_POWER = 64  # beyond it an integer power overflows int64, and Python's would only take long

for _name in ("add", "sub", "mul"):
    _binary(_name, getattr(operator, _name), getattr(operator, _name))
_binary("floordiv", operator.floordiv, lambda a, b: a // _divisor(b) if dims.proves(b) else None)
_binary("remainder", operator.mod, lambda a, b: a % _divisor(b) if dims.proves(b) else None)
_binary("div", operator.truediv)
_binary("pow", lambda a, b: a**b if isinstance(b, int) and b < _LARGEST_EXACT_POWER else math.pow(a, b))
_binary("min", min, dims.minimum)
_binary("max", max, dims.maximum)
_binary("ge", operator.ge, _at_least)
_binary("le", operator.le, lambda a, b: _at_least(b, a))
_binary("gt", operator.gt, lambda a, b: _at_least(a, b + 1))
_binary("lt", operator.lt, lambda a, b: _at_least(b, a + 1))
_binary("eq", operator.eq, _same)
_binary("ne", operator.ne, lambda a, b: None if _same(a, b) is None else not _same(a, b))
for _name in ("__and__", "__or__", "__xor__"):
    _binary(_name, lambda a, b, name=_name: getattr(operator, name)(*(x if _is_size(x) else int(x) for x in (a, b))))
for _name in ("sqrt", "exp", "log"):
    _unary(_name, getattr(math, _name), as_float=True)
for _name in ("floor", "ceil", "trunc"):
    _unary(_name, getattr(math, _name), as_int=True)
_unary("round", round, as_int=True)
_unary("abs", abs)


@row()
def neg(a: Scalar) -> Scalar:
    return Number(-a.value) if isinstance(a, Number) else -a


@row()
def sym_sum(terms: Sequence[Any]) -> Scalar:
    return functools.reduce(lambda a, b: call("add", [a, b]), terms, 0)


@row("item", "_local_scalar_dense", "ScalarImplicit", "TensorToNum", "ImplicitTensorToNum")
def to_scalar(a: Value | Scalar) -> Scalar:
    return item(a) if isinstance(a, Value) else a


@row("Int", "IntImplicit", "sym_int")
def to_int(a: Value | Scalar) -> Scalar:
    a = to_scalar(a)
    return Number(convert(a, I64)) if isinstance(a, Number) else a if isinstance(a, Expr) else int(a)


@row("Float", "FloatImplicit", "sym_float")
def to_float(a: Value | Scalar) -> Scalar:
    a = to_scalar(a)
    return Number(convert(a, F64)) if isinstance(a, Number | Expr) else float(a)


@row("Bool", "is_nonzero")
def to_bool(a: Value | Scalar) -> bool | Number:
    a = to_scalar(a)
    return Number(convert(a, BOOL)) if isinstance(a, Number | Expr) else bool(a)


@row("__not__", "sym_not")
def negate(a: Value | Scalar) -> bool | Number:
    truth = to_bool(a)
    return Number(~truth.value) if isinstance(truth, Number) else not truth


@row("__is__")
def is_same(a: Any, b: Any) -> bool:
    return a is b


@row("__isnot__")
def is_other(a: Any, b: Any) -> bool:
    return a is not b


@row("eq")
def equal_text(a: str | None, b: str | None) -> bool:
    return a == b


@row("eq")
def equal_lists(a: Sequence[Any], b: Sequence[Any]) -> Any:
    result: Any = len(a) == len(b)
    for left, right in zip(a, b) if result else ():
        result = call("__and__", [result, to_bool(call("eq", [left, right]))])
    return result


@row("ne")
def unequal(a: str | Sequence[Any], b: str | Sequence[Any]) -> bool | Number:
    return negate(call("eq", [a, b]))


@row("format")
def format_text(self: str, *fields: Any) -> str:
    for field in fields:
        self = self.replace("{}", str(field), 1)
    return self


@row("__range_length")
def range_length(lo: Dim, hi: Dim, step: int) -> Dim:
    return dims.maximum(dims.ceil_div(hi - lo if step > 0 else lo - hi, abs(step)), 0)


@row("__derive_index")
def derive_index(index: Scalar, start: Scalar, step: Scalar) -> Scalar:
    return call("add", [start, call("mul", [index, step])])


@row("size", "sym_size", "shape")
def size(self: Tensor, dim: int | None = None) -> Dim | Dims:
    return new_list(list(self.shape)) if dim is None else self.shape[dim]


@row("dim", "ndim", "ndimension")
def rank(self: Tensor) -> int:
    return len(self.shape)


@row("numel", "sym_numel", "nelement")
def numel(self: Tensor) -> Dim:
    return self.type.size


@row()
def dtype(self: Tensor) -> int:
    return DTYPE_CODES[self.dtype]


@row()
def device(self: Tensor | str) -> str:
    return "cpu"


@row("layout")
def strided(self: Tensor) -> int:
    return 0


@row()
def is_cpu(self: Tensor) -> bool:
    return True


@row("type")
def device_type(self: str) -> str:
    return "cpu"


@row("is_cuda", "is_nested", "is_sparse", "is_quantized", "requires_grad")
def is_special(self: Tensor) -> bool:
    return False


@row("is_autocast_enabled", "is_autocast_cpu_enabled", "is_grad_enabled")
def is_in_mode(device_type: str = "cpu") -> bool:
    return False


@row()
def is_floating_point(self: Tensor) -> bool:
    return self.dtype in FLOATS


@row()
def is_contiguous(self: Tensor) -> bool:
    return layout.is_contiguous(self.shape, self.strides)


@row()
def _size_if_not_equal(self_size: Dims, other_size: Dims) -> Dims | None:
    return None if self_size == other_size else new_list(self_size)


@row("BroadcastSizes", "broadcast_shapes")
def broadcast_sizes(a: Dims, b: Dims) -> Dims:
    return new_list(list(ops.broadcast_shape(a, b)))


@row("len")
def length(a: Tensor | Sequence[Any] | dict[Any, Any] | str) -> Dim:
    return a.shape[0] if isinstance(a, Tensor) else len(a)


@row("list", "copy")
def copy_list(items: Sequence[Any]) -> list[Any]:
    return new_list(list(items))


@row("add")
def join(a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
    return (*a, *b) if isinstance(a, tuple) else new_list([*a, *b])


@row("mul")
def repeat_list(items: Sequence[Any], n: int) -> list[Any]:
    limits.NODES.check(len(items) * n, "items of a list")
    return new_list(list(items) * n)


@row("__getitem__", "select")
def get_item(items: Sequence[Any], idx: int | Scalar) -> Any:
    if isinstance(idx, int):
        return items[idx]
    index = ops.wrap_index(convert(idx, I64), len(items))
    if not all(isinstance(x, Tensor) for x in items):
        return item(ops.gather(ops.stack([convert(x, python_dtype(x)) for x in items], 0), [index]))
    chosen = Tensor(ops.gather(ops.stack([x.value for x in items], 0), [index]))
    for storage in dict.fromkeys(x.storage for x in items):
        chosen.storage.may_alias(storage)
    return chosen


@row("__getitem__")
def look_up(self: dict[Any, Any], key: Any) -> Any:
    return self[key]


@row()
def keys(self: dict[Any, Any]) -> list[Any]:
    return new_list([*self])


@row()
def values(self: dict[Any, Any]) -> list[Any]:
    return new_list([*self.values()])


@row("items")
def entries(self: dict[Any, Any]) -> list[Any]:
    return new_list([*self.items()])


@row("slice")
def slice_list(items: Sequence[Any], start: int | None = None, end: int | None = None, step: int = 1) -> list[Any]:
    return new_list(list(items[start:end:step]))


@row("any")
def any_item(self: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: call("__or__", [a, call("Bool", [b])]), self, False)


@row("all")
def every_item(self: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: call("__and__", [a, call("Bool", [b])]), self, True)


@row("__contains__")
def contains(items: Sequence[Any] | dict[Any, Any], item: int | str) -> bool:
    if any(isinstance(x, Expr | Number) for x in items):
        raise GraphError(f"whether {items} holds {item} is not known while reading", remedy="Give fixed shapes.")
    return item in items


@row()
def append(self: list[Any], el: Any) -> list[Any]:
    return extend(self, [el])


@row("extend")
def extend(self: list[Any], other: Sequence[Any]) -> list[Any]:
    changing(self).extend(other)
    return self


@row()
def insert(self: list[Any], idx: int, el: Any) -> None:
    editing(self).insert(idx, el)


@row()
def pop(self: list[Any], idx: int = -1) -> Any:
    return editing(self).pop(idx)


@row()
def reverse(self: list[Any]) -> None:
    editing(self).reverse()


@row("_set_item")
def set_item(self: list[Any], idx: int, el: Any) -> list[Any]:
    editing(self)[idx] = el
    return self


@row("_set_item")
def set_entry(self: dict[Any, Any], idx: Any, v: Any) -> None:
    if is_tentative() or not isinstance(idx, int | float | str):
        raise UnsupportedError("a dictionary's entries cannot depend on data", remedy="Use a list or a tensor.")
    self[idx] = v


@row("warn", "_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def ignore(*args: Any, **kwargs: Any) -> None:
    """These tell PyTorch's own tools something, and compute nothing."""


@row("_assert", "_assert_scalar", "_assert_async")
def insist(self: Value | Scalar, assert_msg: str = "an assertion failed") -> None:
    truth = to_bool(self)
    if isinstance(truth, Number):
        ops.check(truth.value, assert_msg)
    elif not truth:
        raise GraphError(assert_msg)


def _extremum(name: str) -> None:
    @row(name)
    def of_list(self: Sequence[Any]) -> Any:
        first, *rest = self
        return functools.reduce(lambda *pair: call(name, pair), rest, first)


_extremum("min")
_extremum("max")
