"""The functions of PyTorch's size expressions, by their names in SymPy."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from graphweld.errors import UnsupportedError
from graphweld.formats.aten.table import call

_UNARY = {"ToFloat": "Float", "TruncToInt": "Int", "FloorToInt": "floor", "CeilToInt": "ceil", "Not": "__not__"}
_UNARY |= {"Abs": "abs", "OpaqueUnaryFn_sqrt": "sqrt", "floor": "floor", "ceiling": "ceil", "RoundToInt": "round"}
_VARIADIC = {
    **{"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "__and__", "Or": "__or__"},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "remainder", "PythonMod": "remainder"},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt"},
    **{"GreaterThan": "ge", "StrictGreaterThan": "gt"},
}


def apply(function: str, operands: Sequence[Any]) -> Any:
    if function in _UNARY:
        return call(_UNARY[function], operands)
    if function not in _VARIADIC or not operands:
        raise UnsupportedError(f"a size depends on {function}, which is not supported", remedy="Use fixed shapes.")
    return functools.reduce(lambda a, b: call(_VARIADIC[function], [a, b]), operands)
