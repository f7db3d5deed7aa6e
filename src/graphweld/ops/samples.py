"""The vocabulary in which an operation lists the calls that test it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.ir import Array, DType
from graphweld.ir.types import BOOL, F32, FLOATS, I64


@dataclass(frozen=True)
class Operand:
    """A tensor to be drawn uniformly from [low, high)."""

    shape: tuple[int, ...]
    dtype: DType
    low: float
    high: float

    def draw(self, rng: np.random.Generator) -> Array:
        values = np.asarray(rng.uniform(self.low, self.high, self.shape))
        return np.asarray(values if self.dtype in FLOATS else np.floor(values)).astype(self.dtype)


def floats(*shape: int, low: float = -2.0, high: float = 2.0, dtype: DType = F32) -> Operand:
    return Operand(shape, dtype, low, high)


def ints(*shape: int, low: int = -9, high: int = 10, dtype: DType = I64) -> Operand:
    return Operand(shape, dtype, low, high)


def bools(*shape: int) -> Operand:
    return Operand(shape, BOOL, 0, 2)


class Sample:
    """The arguments of one call. Each `Operand` among them, even inside a list, becomes a graph input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def apply(self, function: Callable[..., Any], realize: Callable[[Operand], Any]) -> Any:
        def resolve(arg: Any) -> Any:
            if isinstance(arg, list):
                return [resolve(item) for item in arg]
            return realize(arg) if isinstance(arg, Operand) else arg

        return function(*map(resolve, self.args), **{key: resolve(arg) for key, arg in self.kwargs.items()})
