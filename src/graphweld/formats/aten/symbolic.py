"""PyTorch's symbolic numbers as ours. Importing this imports PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from graphweld.errors import UnsupportedError
from graphweld.formats.aten import live, sizes
from graphweld.ir import Dim, Expr, symbol


class Sizes:
    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}  # by SymPy expression

    def declare(self, given: Iterable[Any], ranges: Mapping[Any, Any] | None = None) -> list[Any]:
        """Makes symbols for the sizes among `given` that do not follow from the others, and returns those sizes.

        PyTorch traces as if no size were 1. Dynamo guards that; an exported program, which has `ranges`, is
        meant to hold for 1 as well, and for 0 if its range says so.
        """
        fresh = []
        symbolic = [size for size in given if isinstance(size, torch.SymInt)]
        for size in sorted(symbolic, key=lambda size: not size.node.expr.is_Symbol):
            if not self.knows(size) or not isinstance(self.of(size), int | Expr):  # as for `int(n * 1.1)`
                low, high = bounds(size)
                expression, low = size.node.expr, max(low or 0, 0)
                if ranges is not None and low == 2:
                    low = 0 if expression in ranges and ranges[expression].lower == 0 else 1
                name = expression.name if expression.is_Symbol else f"size{len(self._known)}"
                self._known[expression] = symbol(name, low, high)
                fresh.append(size)
        return fresh

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt inside a branch or a loop ends with it."""
        outer, self._known = self._known, dict(self._known)
        try:
            yield
        finally:
            self._known = outer

    def learn(self, number: Any, ours: Any) -> None:
        if isinstance(number, live.SYMBOLIC) and not self.knows(number):
            self._known[number.node.expr] = ours

    def knows(self, number: Any) -> bool:
        return number.node.expr in self._known or number.node.expr.free_symbols <= self._known.keys()

    def of(self, number: Any) -> Any:
        return self.evaluate(number.node.expr) if isinstance(number, live.SYMBOLIC) else number

    def shape(self, tensor: torch.Tensor) -> list[Dim]:
        return [self.of(size) for size in tensor.shape]

    def evaluate(self, expression: Any) -> Any:
        if expression in self._known:
            return self._known[expression]
        if expression.is_Symbol:
            raise UnsupportedError(f"the size {expression} does not follow from the inputs", remedy="Use fixed shapes.")
        if expression.is_Atom:
            return (int if expression.is_Integer else float if expression.is_Number else bool)(expression)
        return sizes.apply(type(expression).__name__, [self.evaluate(operand) for operand in expression.args])


def bounds(size: torch.SymInt) -> tuple[int | None, int | None]:
    found = size.node.shape_env.bound_sympy(size.node.expr)
    low, high = (int(x) if x.is_Integer and abs(x) < 2**31 else None for x in (found.lower, found.upper))
    return low, high
