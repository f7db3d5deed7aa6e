"""Defining functions, calling them and returning from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphweld.backends.cpu.loops.memory import Pointer
from graphweld.backends.cpu.loops.program import ADDRESS, External, Function
from graphweld.backends.cpu.loops.structure import defining, draft, emit
from graphweld.backends.cpu.loops.values import Reg, as_index, as_reg, compute, literal
from graphweld.ir import DType
from graphweld.ir.types import I64

NULL = literal(0, ADDRESS)
INDEX = "index"


def function(name: str, *params: Any, returns: DType | None = None) -> Callable[[Callable[..., Any]], Function]:
    """Turns a Python function into a loop IR function by running it once.

    Each of `params` is a dtype for a register, `[dtype]` for a pointer, or `INDEX` for an index that is not negative.
    """

    def build(body: Callable[..., Any]) -> Function:
        kinds = [ADDRESS if isinstance(p, list) else I64 if isinstance(p, str) else p for p in params]
        registers = [Reg(kind) for kind in kinds]
        with defining(name, registers, returns) as result:
            arguments = [
                Pointer(register, p[0])
                if isinstance(p, list)
                else as_index(register)
                if isinstance(p, str)
                else register
                for register, p in zip(registers, params)
            ]
            finish(body(*arguments))
        return result

    return build


def finish(value: Any = None) -> None:
    """Returns from the function."""
    returns = draft().function.returns
    emit("return", None, [] if returns is None else [_argument(value, returns)])


def call(callee: Function | External | Reg, *arguments: Any, returns: DType | None = None) -> Any:
    """Calls a function, or an address, whose result type must then be given. Numbers and indices pass as int64."""
    if isinstance(callee, Function):
        draft().function.callees[callee] = None
        operands = [_argument(value, param.dtype) for value, param in zip(arguments, callee.params, strict=True)]
    else:
        operands = [_argument(value, value.dtype if isinstance(value, Reg) else I64) for value in arguments]
    if isinstance(callee, Reg):
        operands.append(callee)
    else:
        returns = callee.returns
    result = None if returns is None else Reg(returns)
    emit("call", result, operands, None if isinstance(callee, Reg) else callee)
    return result


def address_of(callee: Function) -> Reg:
    draft().function.callees[callee] = None
    return compute("function", ADDRESS, 1, (), callee)


def pause() -> None:
    """Tells the processor that this is a spin loop."""
    emit("pause", None)


def _argument(value: Any, dtype: DType) -> Reg:
    return value.address if isinstance(value, Pointer) else as_reg(value, dtype)
