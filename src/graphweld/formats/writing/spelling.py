"""A dialect's table: which of our operations it has, and how it spells them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from graphweld import ops
from graphweld.ir import Dim, DType, Node, Op, Value
from graphweld.ir.types import DTYPES

_R = TypeVar("_R", bound=Callable[..., Any])

Condition = Callable[[Node], bool]
Operands = Callable[[Node], Sequence[Value]]


class Row(NamedTuple):
    rule: Callable[..., Any]
    when: Condition | None
    operands: Operands | None


class Spelling:
    """The operations of one dialect, and the element types that it has at all."""

    def __init__(self, dialect: str, dtypes: Collection[DType] = DTYPES) -> None:
        self.dialect, self.dtypes = dialect, dtypes
        self._rows: dict[Op, list[Row]] = {}

    def row(self, *spelled: Op, when: Condition | None = None, operands: Operands | None = None) -> Callable[[_R], _R]:
        """Registers `rule(out, node, *operands)` for the nodes that meet `when`. The first row that fits is taken.

        `operands` replaces a node's inputs by earlier values, where the dialect does the steps between by itself. The
        node that the rule gets has those inputs, and `when` must hold of it too.
        """

        def register(rule: _R) -> _R:
            for op in spelled:
                self._rows.setdefault(op, []).append(Row(rule, when, operands))
            return rule

        return register

    def find(self, node: Node) -> Row | None:
        if all(value.dtype in self.dtypes for value in (*node.inputs, *node.outputs)):
            return next((row for row in self._rows.get(node.op, ()) if row.when is None or row.when(node)), None)
        return None

    def spell(self, out: Any, node: Node, operands: Sequence[Any]) -> Any:
        """Applies the row of a node of a legalised graph. `out` and `operands` are whatever the writer makes them."""
        row = self.find(node)
        assert row is not None, node
        return row.rule(out, node, *operands)


def of_dtypes(dtypes: Collection[DType], at: int = 0) -> Condition:
    """The condition that an operand has one of these element types."""
    return lambda node: node.inputs[at].dtype in dtypes


def unbroadcast(node: Node) -> list[Value]:
    """An elementwise node's operands, without the broadcasts that NumPy's rule would make anyway."""
    operands = list(node.inputs)
    shape = node.output.shape
    # From the last to the first, so that a scalar on the right stays one.
    for at in reversed(range(len(operands))):
        while source := operands[at].made_by(ops.broadcast):
            trial = [*operands[:at], source.inputs[0], *operands[at + 1 :]]
            if not _spans(trial, shape):
                break
            operands = trial
    return operands


def _spans(operands: Sequence[Value], shape: Sequence[Dim]) -> bool:
    return all(
        any(x.rank >= back and x.shape[-back] == size for x in operands) for back, size in enumerate(shape[::-1], 1)
    )


def unwrapped(index: Value, size: Dim) -> Value:
    """The index before `ops.wrap_index`, for a dialect in which negative indices count from the end."""
    if (choice := index.made_by(ops.select)) is None:
        return index
    test, wrapped, plain = choice.inputs
    negative, shifted = test.made_by(ops.less), wrapped.made_by(ops.add)
    if not (negative and shifted and negative.inputs[0] is shifted.inputs[0] is plain):
        return index
    is_wrap = _filling(negative.inputs[1]) == 0 and _filling(shifted.inputs[1]) == size
    return unwrapped(plain, size) if is_wrap else index


def _filling(x: Value) -> Any:
    """The one number or size that `x` is made of, if that is plain to see."""
    while source := x.made_by(ops.broadcast):
        x = source.inputs[0]
    if source := x.made_by(ops.size_value):
        return source.attrs["size"]
    return source.attrs["value"].item() if (source := x.made_by(ops.constant)) and not x.rank else None
