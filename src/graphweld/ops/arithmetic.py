"""The form of an elementwise primitive's definition. The definitions are in `elementwise.py`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

from graphweld.errors import GraphError
from graphweld.ir import Array, DType, Op, TensorType, Value, current
from graphweld.ir.types import BOOL, F16, F32, F64, I8, I64, U8
from graphweld.ops.operands import common_dtype
from graphweld.ops.samples import Sample, bools, floats, ints
from graphweld.ops.sources import scalar
from graphweld.ops.views import broadcast, broadcast_shape

# A vector-Jacobian product: `vjp(g, y, *operands)` is one operand's cotangent, where `g` is that of the result `y`.
Vjp: TypeAlias = Callable[..., Value]


class Elementwise(Op):
    """An operation whose operands and result have one shape."""

    vjps: Sequence[Vjp | None] = ()  # one for each operand. With none, the derivative is zero

    def result_type(self, types: Sequence[TensorType], dtype: DType) -> TensorType:
        if any(type.shape != types[0].shape for type in types):
            raise GraphError(f"{self} needs operands of one shape, not {list(types)}")
        return types[0] if types[0].dtype == dtype else TensorType(types[0].shape, dtype)


def as_values(operands: Sequence[Any]) -> list[Value]:
    """Turns numbers and sizes into tensors of the dtype that the tensors among `operands` have."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), F32)
    return [operand if isinstance(operand, Value) else scalar(operand, dtype) for operand in operands]


def broadcast_together(values: Sequence[Value]) -> list[Value]:
    if len({value.shape for value in values}) == 1:
        return list(values)
    shape = broadcast_shape(*(value.shape for value in values))
    return [broadcast(value, shape) for value in values]


class Arithmetic(Elementwise):
    """Operands of one dtype; a result of that dtype, or bool for a comparison.

    `function` is the meaning, in NumPy. Test and stand-in operands are drawn from `domain`. `cost` is roughly the
    cycles for one vector. `expansion` states the operation in terms of others, for a format that lacks it, or gives
    None for operands that it does not suit.
    """

    def __init__(
        self,
        name: str,
        arity: int,
        function: Callable[..., Any],
        dtypes: Collection[DType],
        *vjps: Vjp,
        compares: bool = False,
        domain: tuple[int, int] = (-4, 4),
        cost: int = 1,
        expansion: Callable[..., Value | None] | None = None,
    ) -> None:
        super().__init__(name)
        self.vjps, self.cost, self.expansion = vjps, cost, expansion
        self.arity, self.function, self.dtypes, self.compares, self.domain = arity, function, dtypes, compares, domain

    def __call__(self, *operands: Any) -> Value:
        return current().emit(self, broadcast_together(as_values(operands)))[0]

    def infer(self, *types: TensorType) -> TensorType:
        if len(types) != self.arity:
            raise GraphError(f"{self} takes {self.arity} operands, not {len(types)}")
        dtype = common_dtype(self, types, self.dtypes)
        return self.result_type(types, BOOL if self.compares else dtype)

    def evaluate(self, *arrays: Array) -> Array:
        return self.function(*arrays)

    def samples(self) -> Iterable[Sample]:
        low, high = self.domain
        shapes = [(3, 37), (37,)][: self.arity]
        for dtype in (F32, F64, F16):
            if dtype in self.dtypes:
                yield Sample(*(floats(*shape, low=low, high=high, dtype=dtype) for shape in shapes))
        for dtype, least in ((I64, low), (I8, low), (U8, max(low, 0))):
            if dtype in self.dtypes:
                yield Sample(*(ints(*shape, low=least, high=high * 2, dtype=dtype) for shape in shapes))
        if BOOL in self.dtypes:
            yield Sample(*(bools(*shape) for shape in shapes))


def arithmetic(*facts: Any, **options: Any) -> Callable[[Callable[..., Any]], Arithmetic]:
    """Defines an `Arithmetic`. The decorated function gives its name, its arity and its expansion."""
    return lambda plain: Arithmetic(plain.__name__, plain.__code__.co_argcount, *facts, expansion=plain, **options)
