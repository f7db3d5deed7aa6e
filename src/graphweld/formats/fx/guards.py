"""What an exported program assumes of its inputs' sizes. Each guard is Python text, which is parsed, never run."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable
from typing import Any

from graphweld.errors import Error
from graphweld.formats import aten
from graphweld.formats.aten import Program

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Pow: "pow"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Mod: "remainder"},
    **{ast.And: "__and__", ast.Or: "__or__", ast.Not: "__not__", ast.USub: "neg"},
}
_FUNCTIONS = {"min": "min", "max": "max", "abs": "abs", "float": "Float", "sym_float": "Float"}
_FUNCTIONS |= {name: name for name in ("floor", "ceil", "trunc", "sqrt")}


def enforce(guards: Iterable[str], program: Program) -> None:
    """Makes every call check the guards. One that is not about sizes, or cannot be read, becomes a note."""
    for guard in guards:
        try:
            holds = _evaluate(ast.parse(guard, mode="eval").body, program)
        except (SyntaxError, LookupError, MemoryError, Error):
            program.note(f"the model was exported for {guard[:200]}, which is not checked")
        else:
            aten.call("_assert", [holds, f"the model was exported only for {guard}"])


def _evaluate(tree: ast.expr, program: Program) -> Any:
    def apply(name: str, *operands: ast.expr) -> Any:
        values = [_evaluate(operand, program) for operand in operands]
        return aten.call(name, values) if len(values) == 1 else functools.reduce(lambda *x: aten.call(name, x), values)

    match tree:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(source, "size"), []), ast.Constant(int(axis))):
            path = re.findall(r"\w+", ast.unparse(source).lower())[1:]  # L['x'][0] is the input x_0
            return program.inputs["_".join(path)].shape[axis]
        case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]):
            return apply(_OPERATORS[type(operator)], a, b)
        case ast.BoolOp(operator, operands):
            return apply(_OPERATORS[type(operator)], *operands)
        case ast.UnaryOp(operator, operand):
            return apply(_OPERATORS[type(operator)], operand)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *rest]):
            return apply(_FUNCTIONS[name], first, *rest)
    raise SyntaxError
