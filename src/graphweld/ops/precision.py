"""Keeping the steps of a formula out of 16-bit floats, where constants lose digits and sums overflow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from graphweld.ir import DType, Value
from graphweld.ir.types import F32, FLOATS, NARROW_FLOATS
from graphweld.ops.elementwise import cast

_F = TypeVar("_F", bound=Callable[..., Any])


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return F32 if dtype in NARROW_FLOATS else dtype


def widened(x: Value) -> Value:
    return cast(x, working_type(x.dtype))


def rounded_once(formula: _F) -> _F:
    """The formula, computed in float32 or its widest operand's type. Its results get the type of its first operand."""

    @functools.wraps(formula)
    def compute(*args: Any, **kwargs: Any) -> Any:
        dtypes = [x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Value)]
        if not dtypes or dtypes[0] not in FLOATS:
            return formula(*args, **kwargs)
        working = max((working_type(dtype) for dtype in dtypes if dtype in FLOATS), key=lambda dtype: dtype.itemsize)
        options = {name: _floats_as(x, working) for name, x in kwargs.items()}
        return _floats_as(formula(*_floats_as(args, working), **options), dtypes[0])

    return compute  # type: ignore[return-value]


def with_any_parameters(layer: Callable[..., Value], x: Value, *parameters: Value | None, **attrs: Any) -> Value:
    """Applies a layer whose parameters may have another type than `x`. It stays in 16 bits if they do not."""
    is_uniform = all(parameter is None or parameter.dtype == x.dtype for parameter in parameters)
    return (layer if is_uniform else rounded_once(layer))(x, *parameters, **attrs)


def _floats_as(x: Any, dtype: DType) -> Any:
    if isinstance(x, tuple):
        return tuple(_floats_as(item, dtype) for item in x)
    return cast(x, dtype) if isinstance(x, Value) and x.dtype in FLOATS else x
