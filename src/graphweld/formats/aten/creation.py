"""Making, copying and converting tensors. A trailing `*placement` is ATen's layout, device and memory options."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import common
from graphweld.formats.aten import layout
from graphweld.formats.aten.scalars import (
    Dims,
    Number,
    Offset,
    Operand,
    Scalar,
    convert,
    element_type,
    known,
    python_dtype,
    result_type,
)
from graphweld.formats.aten.table import row
from graphweld.formats.aten.tensors import Tensor
from graphweld.ir import Dim, DType, Expr, Value, dims
from graphweld.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I32, I64

_PRESERVE_FORMAT = (None, 1, "torch.preserve_format")


def _factories(name: str, make: Callable[[Dims, DType], Value]) -> None:
    @row(name)
    def sized(size: Dims, dtype: DType | None = None, *placement: Any) -> Value:
        return make(size, dtype or F32)

    @row(f"{name}_like", result="pointwise")
    def like(self: Tensor, dtype: DType | None = None, *placement: Any) -> Value:
        return make(list(self.shape), dtype or self.dtype)

    @row(f"new_{name}")
    def new(self: Tensor, size: Dims, dtype: DType | None = None, *placement: Any) -> Value:
        return make(size, dtype or self.dtype)


_factories("zeros", lambda size, dtype: ops.full(size, 0, dtype))
_factories("empty", lambda size, dtype: ops.full(size, 0, dtype))
_factories("ones", lambda size, dtype: ops.full(size, 1, dtype))
_factories("rand", common.uniform)
_factories("randn", common.normal)


@row("empty_strided", "empty_permuted")
def empty_in_order(size: Dims, order: Dims, dtype: DType | None = None, *placement: Any) -> Value:
    return ops.full(size, 0, dtype or F32)


@row()
def full(size: Dims, fill_value: Operand, dtype: DType | None = None, *placement: Any) -> Value:
    return ops.broadcast(convert(fill_value, dtype or result_type(fill_value)), size)


@row(result="pointwise")
def full_like(self: Tensor, fill_value: Operand, dtype: DType | None = None, *placement: Any) -> Value:
    return full(list(self.shape), fill_value, dtype or self.dtype)


@row()
def new_full(self: Tensor, size: Dims, fill_value: Operand, dtype: DType | None = None, *placement: Any) -> Value:
    return full(size, fill_value, dtype or self.dtype)


@row(result="pointwise")
def fill(self: Tensor, value: Operand) -> Value:
    return full_like(self, value)


@row(result="pointwise")
def zero(self: Tensor) -> Value:
    return full_like(self, 0)


@row()
def scalar_tensor(s: Scalar, dtype: DType | None = None, *placement: Any) -> Value:
    return convert(s, dtype or F32)


@row("NumToTensor")
def number_to_tensor(a: Scalar) -> Value:
    return convert(a, python_dtype(a))


@row("tensor", "as_tensor")
def tensor(data: Any, dtype: DType | None = None, *placement: Any) -> Value:
    def leaves(item: Any) -> list[Any]:
        if isinstance(item, list | tuple):
            return [leaf for part in item for leaf in leaves(part)]
        return [item.value if isinstance(item, Tensor) else item]

    def build(item: Any, dtype: DType) -> Value:
        if not isinstance(item, list | tuple):
            return convert(leaves(item)[0], dtype)
        if all(isinstance(leaf, int | float) for leaf in leaves(item)):
            return ops.constant(item, dtype)
        return ops.stack([build(part, dtype) for part in item], 0)

    return build(data, dtype or result_type(*leaves(data) or [0.0]))


def _whole(x: Operand) -> Operand:
    if python_dtype(x) != F64:
        return x
    return convert(x, I64) if (number := known(x)) is None else int(number)


def _arange(start: Operand, end: Operand, step: Operand, dtype: DType | None) -> Value:
    dtype = dtype or result_type(start, end, step)
    if dtype == I64:  # PyTorch truncates the bounds first
        start, end, step = map(_whole, (start, end, step))
    first, last, stride = (known(x) for x in (start, end, step))
    count: Dim
    if stride == 0:
        raise GraphError("the step of arange is 0")
    if isinstance(first, int | Expr) and isinstance(last, int | Expr) and isinstance(stride, int):
        count = dims.maximum(dims.ceil_div(last - first if stride > 0 else first - last, abs(stride)), 0)
    elif all(isinstance(x, int | float) for x in (first, last, stride)):
        count = max(math.ceil((last - first) / stride), 0)
    else:
        count = ops.define_size(ops.ceil((convert(end, F64) - convert(start, F64)) / convert(step, F64)))
    exact = F64 if dtype in FLOATS and result_type(start, step) in FLOATS else I64
    values = ops.cast(ops.iota(count), exact)
    return ops.cast(
        values if (first, stride) == (0, 1) else values * convert(step, exact) + convert(start, exact), dtype
    )


@row()
def arange(*arguments: Any, step: Operand = 1, dtype: DType | None = None) -> Value:
    """The overloads differ only in how many bounds come first; in full, four options follow them."""
    bounds = list(arguments[:-4] if len(arguments) > 4 else arguments)
    if len(arguments) > 4 and arguments[-4] is not None:
        dtype = element_type(arguments[-4])
    if not 1 <= len(bounds) <= 3 or not all(isinstance(x, int | float | Expr | Number | Tensor) for x in bounds):
        raise GraphError(f"arange takes one to three numbers, not {bounds}")
    bounds = [x.value if isinstance(x, Tensor) else x for x in bounds]
    start, end, step = [0, bounds[0], step] if len(bounds) == 1 else [*bounds, step][:3]
    return _arange(start, end, step, dtype)


@row()
def linspace(start: float, end: float, steps: Dim, dtype: DType | None = None, *placement: Any) -> Value:
    """Each half is counted from its own end, which is then exact."""
    at, last = ops.cast(ops.iota(steps), F64), dims.maximum(steps - 1, 1)
    step = ops.scalar(end - start, F64) / last
    return ops.cast(ops.select(at * 2 < last, at * step + start, (at - last) * step + end), dtype or F32)


@row()
def eye(n: Dim, *arguments: Any, dtype: DType | None = None) -> Value:
    if len(arguments) >= 4:
        arguments, dtype = arguments[:-4], None if arguments[-4] is None else element_type(arguments[-4])
    shape = (n, *(arguments or [n]))
    return ops.cast(ops.equal(ops.positions(shape, 0), ops.positions(shape, 1)), dtype or F32)


@row()
def tril(self: Value, diagonal: Offset = 0) -> Value:
    return common.triangle(self, convert(diagonal, I64), upper=False)


@row()
def triu(self: Value, diagonal: Offset = 0) -> Value:
    return common.triangle(self, convert(diagonal, I64), upper=True)


@row()
def clone(self: Tensor, memory_format: Any = None) -> Tensor:
    return Tensor(self.value, layout.dense(self.shape, self.strides if memory_format in _PRESERVE_FORMAT else None))


@row(result="pointwise")
def copy(self: Tensor, src: Operand, non_blocking: bool = False) -> Value:
    value = convert(src, self.dtype)
    return ops.broadcast(ops.squeeze(value, range(value.rank - len(self.shape))), self.shape)


@row("_to_copy", "convert_element_type", "to_mkldnn", "to_dense", result="pointwise")
def to_copy(self: Value, dtype: DType | None = None, *placement: Any) -> Value:
    return ops.cast(self, dtype or self.dtype)


@row("to", "type")
def to_dtype(
    self: Tensor, dtype: DType | None = None, non_blocking: bool = False, copy: bool = False, memory_format: Any = None
) -> Tensor:
    if (dtype is None or dtype == self.dtype) and not copy:
        return self
    return Tensor(ops.cast(self.value, dtype or self.dtype), layout.dense(self.shape, self.strides))


@row("to", "type_as")
def to_other(
    self: Tensor, other: Tensor, non_blocking: bool = False, copy: bool = False, memory_format: Any = None
) -> Tensor:
    return to_dtype(self, other.dtype, copy=copy)


@row("to")
def to_device(
    self: Tensor,
    device: str | None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Tensor:
    return to_dtype(self, dtype, copy=copy)


@row("to")
def to_layout(
    self: Tensor,
    dtype: DType | None,
    layout: Any,
    device: Any,
    pin_memory: Any,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Tensor:
    return to_dtype(self, dtype, copy=copy)


@row("cpu", "cuda")
def move(self: Tensor) -> Tensor:
    return self


def _conversion(name: str, dtype: DType) -> None:
    @row(name)
    def converted(self: Tensor) -> Tensor:
        return to_dtype(self, dtype)


for _name, _dtype in {
    **{"float": F32, "double": F64, "half": F16, "bfloat16": BF16},
    **{"int": I32, "long": I64, "bool": BOOL},
}.items():
    _conversion(_name, _dtype)


@row(result="pointwise")
def bernoulli(self: Value, p: float | Value | None = None, generator: None = None) -> Value:
    chance = convert(self if p is None else p, F32)
    return ops.cast(common.uniform(list(self.shape), F32) < chance, self.dtype)


@row(result="pointwise")
def uniform(self: Tensor, low: float = 0, high: float = 1, generator: None = None) -> Value:
    return common.uniform(list(self.shape), self.dtype) * (high - low) + low


@row("normal_functional", result="pointwise")
def normal_like(self: Tensor, mean: float = 0, std: float = 1, generator: None = None) -> Value:
    return common.normal(list(self.shape), self.dtype) * std + mean


@row("normal_")
def fill_normally(self: Tensor, mean: float = 0, std: float = 1, generator: None = None) -> Tensor:
    """It does not derive from `normal`, whose first argument is the mean."""
    self.write(normal_like(self, mean, std))
    return self


@row()
def normal(mean: Operand, std: Operand = 1.0, size: Dims | None = None, dtype: DType | None = None) -> Value:
    centre, spread = (convert(x, dtype or result_type(mean, std, 0.0)) for x in (mean, std))
    return common.normal([*(size or ops.broadcast_shape(centre.shape, spread.shape))], centre.dtype) * spread + centre


@row()
def randint(low: Dim, high: Dim, size: Dims, dtype: DType | None = None, *placement: Any) -> Value:
    return ops.cast(ops.cast(common.uniform(size, F64) * (high - low), I64) + low, dtype or I64)


@row("randint")
def randint_from_zero(high: Dim, size: Dims, dtype: DType | None = None, *placement: Any) -> Value:
    return randint(0, high, size, dtype)


@row()
def native_dropout(input: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return input, ops.full(input.shape, True, BOOL)
    keep = common.uniform(list(input.shape), F32) >= p
    return input * ops.cast(keep, input.dtype) * (1 / (1 - p) if p < 1 else 0), keep


@row()
def dropout(input: Tensor, p: float, train: bool) -> Tensor | Value:
    return native_dropout(input.value, p, train)[0] if train and p else input


@row("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def other_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise UnsupportedError("this dropout is supported only with train=False", remedy="Call the model's eval().")
    return input


@row()
def new_tensor(self: Tensor, data: Any, dtype: DType | None = None) -> Value:
    return tensor(data, dtype or self.dtype)
