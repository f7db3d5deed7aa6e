"""A dialect's table: which of our operations it has, and how it emits them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from graphweld import ops
from graphweld.ir import Dim, DType, Node, Op, Value
from graphweld.ir.types import BOOL, DTYPES, U64
from graphweld.ops.transformer import NO_WINDOW

_R = TypeVar("_R", bound=Callable[..., Any])

Condition = Callable[[Node], bool]
Operands = Callable[[Node], Sequence[Value]]
Substitute = Callable[..., Value | Sequence[Value] | None]


class Row(NamedTuple):
    rule: Callable[..., Any]
    when: Condition | None
    operands: Operands | None


class Dialect:
    """The operations of one dialect, and the element types that it has at all.

    Arithmetic on constants of up to `fold_limit` elements is folded instead of written.
    """

    def __init__(self, name: str, dtypes: Collection[DType] = DTYPES, fold_limit: int = 0) -> None:
        self.name, self.dtypes, self.fold_limit = name, dtypes, fold_limit
        self._rows: dict[Op, list[Row]] = {}
        self.substitutes: dict[Op, list[Substitute]] = {}

    def row(self, *emitted: Op, when: Condition | None = None, operands: Operands | None = None) -> Callable[[_R], _R]:
        """Registers `rule(out, node, *operands)` for the nodes that meet `when`. The first row that fits is taken.

        `operands` replaces a node's inputs by earlier values, where the dialect does the steps between by itself. The
        node that the rule gets has those inputs, and `when` must hold of it too.
        """

        def register(rule: _R) -> _R:
            for op in emitted:
                self._rows.setdefault(op, []).append(Row(rule, when, operands))
            return rule

        return register

    def substitute(self, *replaced: Op) -> Callable[[Substitute], Substitute]:
        """Registers a substitute of this dialect's own, which is tried before the shared ones."""

        def register(function: Substitute) -> Substitute:
            for op in replaced:
                self.substitutes.setdefault(op, []).append(function)
            return function

        return register

    def find(self, node: Node) -> Row | None:
        if all(value.dtype in self.dtypes for value in (*node.inputs, *node.outputs)):
            return next((row for row in self._rows.get(node.op, ()) if row.when is None or row.when(node)), None)
        return None

    def emit(self, out: Any, node: Node, operands: Sequence[Any]) -> Any:
        """Applies the row of a node of a legalized graph. `out` and `operands` are whatever the writer makes them."""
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


def unwrapped_indices(node: Node) -> list[Value]:
    """The operands of a gather or a scatter, for a dialect in which negative indices count from the end."""
    first = 1 if node.op is ops.gather else 2
    return [*node.inputs[:first], *map(unwrapped, node.inputs[first:], node.inputs[0].shape)]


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
    is_wrap = splat_of(negative.inputs[1]) == 0 and splat_of(shifted.inputs[1]) == size
    return plain if is_wrap else index


def splat_of(x: Value) -> Any:
    """The one number or size that `x` is made of, if that is plain to see."""
    while source := x.made_by(ops.broadcast):
        x = source.inputs[0]
    if (source := x.made_by(ops.cast)) and x.dtype == U64:  # how a dialect with no such literal gets one
        return count if isinstance(count := splat_of(source.inputs[0]), int) and count >= 0 else None
    if source := x.made_by(ops.size_value):
        return source.attrs["size"]
    source = x.made_by(ops.constant)
    return source.attrs["value"].item() if source and not x.rank and source.attrs["name"] is None else None


def sliced_axis(node: Node) -> tuple[int, Dim, Dim, int] | None:
    """The axis, start, size and step of a slice that leaves all other axes whole."""
    cuts = zip(range(node.output.rank), node.attrs["starts"], node.attrs["sizes"], node.attrs["steps"])
    partial = [cut for cut, extent in zip(cuts, node.inputs[0].shape) if cut[1:] != (0, extent, 1)]
    return partial[0] if len(partial) == 1 else None


def is_flip(node: Node) -> bool:
    """Whether a slice reverses one whole axis."""
    if (cut := sliced_axis(node)) is None:
        return False
    extent = node.inputs[0].shape[cut[0]]
    return cut[1:] == (extent - 1, extent, -1)


def crops(node: Node) -> list[tuple[Dim, Dim]]:
    """What a transposed convolution cuts from both ends of each axis. A negative amount adds zeros."""
    (x, weight), attrs = node.inputs, node.attrs
    axes = zip(x.shape[2:], weight.shape[2:], attrs["strides"], attrs["dilations"], attrs["starts"], attrs["extents"])
    return [
        (start, (length - 1) * stride + (size - 1) * dilation + 1 - start - extent)
        for length, size, stride, dilation, start, extent in axes
    ]


def has_fixed_crops(node: Node) -> bool:
    """Whether a transposed convolution over one to three axes starts inside its whole result, and is not empty."""
    is_fixed = all(isinstance(before, int) and isinstance(after, int) and before >= 0 for before, after in crops(node))
    return is_fixed and node.output.rank <= 5 and all(x.type.size != 0 for x in (*node.inputs, node.output))


def normalizes_last_axes(node: Node) -> bool:
    """Whether a layer norm or an RMS norm is over the last axes, with a scale and a bias of just their shape."""
    x, *others = node.inputs
    count = len(node.attrs["axes"])
    is_last = count > 0 and sorted(axis % x.rank for axis in node.attrs["axes"]) == list(range(x.rank - count, x.rank))
    return is_last and all(other.shape == x.shape[-count:] for other in others)


def is_plain_attention(node: Node) -> bool:
    """Whether attention has one batch shape and one dtype, and no position, sink, cap or window."""
    query, key, value, *masks = node.inputs
    if not {4, 5} <= set(node.attrs["absent"] or ()) or node.attrs["softcap"] or node.attrs["window"] != NO_WINDOW:
        return False
    batch = -3 if node.attrs["grouped"] else -2
    return (
        query.shape[:batch] == key.shape[:batch]
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[:-1] == node.output.shape[:-1]
        and query.dtype == key.dtype == value.dtype
        and all(
            mask.rank > 1 and mask.shape[-1] == key.shape[-2] and mask.dtype in (BOOL, query.dtype) for mask in masks
        )
    )


def normalizes_channels(node: Node) -> bool:
    """Whether a batch norm is along axis 1, with a vector for each of its other operands."""
    x, *others = node.inputs
    return x.rank > 1 and node.attrs["axis"] % x.rank == 1 and all(other.shape == x.shape[1:2] for other in others)
