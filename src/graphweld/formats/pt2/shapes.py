"""The shapes of a program's inputs. A variable size is the text of a SymPy expression, which is parsed, never run."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from graphweld.errors import InputError, ReadError
from graphweld.formats.aten import sizes
from graphweld.formats.pt2.archive import REMEDY
from graphweld.formats.reading import Request
from graphweld.ir import Dim, Expr, dims, symbol
from graphweld.ir.builder import require

_LARGEST_BOUND = 2**31  # an open range is written as one that ends near the largest int64


def input_shapes(metas: Mapping[str, Any], ranges: Mapping[str, Any], request: Request) -> dict[str, Sequence[Dim]]:
    """A shape given for one input settles its symbols in all of them."""
    shapes = {name: [_size(size, ranges) for size in meta["sizes"]] for name, meta in metas.items()}
    given = {name: array.shape for name, array in request.weights.items()}
    given |= {name: shape for name, (shape, _) in request.shapes.items()}
    pairs = [
        (name, size, chosen)
        for name, shape in shapes.items()
        if len(given.get(name, ())) == len(shape)
        for size, chosen in zip(shape, given.get(name, ()))
        if isinstance(size, Expr)
    ]
    settled = dims.solve([size for _, size, _ in pairs], [chosen for _, _, chosen in pairs])
    for name, size, chosen in pairs:
        if dims.substitute(size, settled) != chosen:
            problem = (
                f"{name!r} is given as {list(given[name])}, which does not fit {shapes[name]} and the other inputs"
            )
            raise InputError(problem, remedy="Give the same size, or name, wherever the source has the same.")
    for name, chosen in settled.items():
        low, high = _bounds(ranges.get(name, {}))
        for margin in (chosen - low, *(() if high is None else [high - chosen])):
            require(
                margin, f"the model was exported for sizes from {low} to {high or 'any'}, which {chosen} must be in"
            )
    return {name: [dims.substitute(size, settled) for size in shape] for name, shape in shapes.items()}


def _bounds(limits: Mapping[str, Any]) -> tuple[int, int | None]:
    """PyTorch traces as if no size were 1, and writes 2 as the least; the program is meant to hold for 1 as well."""
    low, high = max(int(limits.get("min_val") or 0), 0), limits.get("max_val")
    return 1 if low == 2 else low, None if high is None or high >= _LARGEST_BOUND else int(high)


def _size(size: Mapping[str, Any], ranges: Mapping[str, Any]) -> Dim:
    def evaluate(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.Call(ast.Name("Integer"), [number]):
                return evaluate(number)
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return symbol(name, *_bounds(ranges.get(name, {})))
            case ast.Call(ast.Name("Add" | "Mul" | "FloorDiv" | "Min" | "Max" as function), operands):
                return sizes.apply(function, [evaluate(operand) for operand in operands])
        raise SyntaxError

    if "as_int" in size:
        return int(size["as_int"])
    text = size["as_expr"]["expr_str"]
    try:
        return evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, MemoryError):
        raise ReadError(f"{text[:80]!r} is not a size", remedy=REMEDY) from None
