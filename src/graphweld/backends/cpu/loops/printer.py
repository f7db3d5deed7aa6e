"""Loop IR as text, for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from graphweld.backends.cpu.loops.program import (
    ADDRESS,
    Block,
    Cell,
    External,
    Function,
    Instruction,
    Loop,
    Register,
    reachable,
)
from graphweld.ir import DType

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def format_functions(*roots: Function) -> str:
    return "\n\n".join(map(format_function, reachable(*roots)))


def format_function(function: Function) -> str:
    return "\n".join(_Printer().function(function))


def _type(dtype: DType, lanes: int = 1) -> str:
    name = "address" if dtype == ADDRESS else str(dtype)
    return name if lanes == 1 else f"{name}x{lanes}"


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Register | Cell, str] = {}
        self._count = 0

    def name(self, value: Register | Cell) -> str:
        if isinstance(value, Register) and value.literal is not None:
            return str(value.literal)
        if value not in self._names:
            self._names[value] = f"{'var' if isinstance(value, Cell) else 'r'}{self._count}"
            self._count += 1
        return self._names[value]

    def function(self, function: Function) -> Iterator[str]:
        yield f"def {function.name}({', '.join(f'{self.name(p)}: {_type(p.dtype)}' for p in function.params)}):"
        yield from self.block(function.body)

    def block(self, block: Block) -> Iterator[str]:
        yield from (f"  {line}" for line in self.statements(block))

    def statements(self, block: Block) -> Iterator[str]:
        for statement in block.statements:
            if isinstance(statement, Instruction):
                yield from self.instruction(statement)
            elif isinstance(statement, Loop):
                counted = f"for {statement.counter} in range({statement.start}, {statement.stop}):"
                yield counted if statement.counter else "repeat:"
                yield from self.block(statement.body)
            else:
                yield f"if {self.name(statement.condition)}:"
                yield from self.block(statement.then)
                if statement.otherwise.statements:
                    yield "else:"
                    yield from self.block(statement.otherwise)

    def instruction(self, instruction: Instruction) -> Iterator[str]:
        opcode, result, detail = instruction.opcode, instruction.result, instruction.detail
        operands = [self.name(operand) for operand in instruction.operands]
        if isinstance(detail, Function | External):
            detail = detail.name
        if opcode in ("assign", "bind"):
            yield f"{self.name(detail) if opcode == 'assign' else detail} = {operands[0]}"
        elif result is not None and opcode == "index":  # these two read best where they are used
            self._names[result] = f"({detail})"
        elif result is not None and opcode == "address":
            self._names[result] = f"&{operands[0]}[{operands[1]}]"
        else:
            if opcode in _INFIX:
                text = f" {_INFIX[opcode]} ".join(operands)
            elif opcode == "read":
                text = self.name(detail)
            else:
                shown = [] if detail is None else [f"{len(detail)} bytes" if opcode == "table" else str(detail)]
                text = f"{opcode}({', '.join(shown + operands)})"
            yield text if result is None else f"{self.name(result)}: {_type(result.dtype, result.lanes)} = {text}"
