"""Operations, the nodes that apply them, the values that nodes produce, and regions of nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from graphweld.errors import Origin
from graphweld.ir.dims import Dim, Expr, substitute
from graphweld.ir.types import DType, Shape, TensorType


class Op:
    """All that is known about one operation. Calling an instance adds it to the graph being built."""

    by_name: ClassVar[dict[str, Op]] = {}

    has_regions = False  # among its attributes
    has_effect = False  # it must run even if nothing uses its results
    is_repeatable = True  # the same operands always give the same results

    def __init__(self, name: str) -> None:
        assert name not in Op.by_name, name
        self.name = name
        Op.by_name[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def infer(self, *types: Any, **attrs: Any) -> TensorType | Sequence[TensorType]:
        """The result types for these operand types. Raises `GraphError` if they do not fit."""
        raise NotImplementedError

    def conditions(self, *types: Any, **attrs: Any) -> Iterable[Dim]:
        """Expressions that must not be negative. Those that cannot be decided now are checked at run time."""
        return ()

    def evaluate(self, *arrays: Any, **attrs: Any) -> Any:
        """The results in NumPy, which define the operation. Symbols in `attrs` have been replaced by their values."""
        raise NotImplementedError

    def decomposition(self, *types: TensorType, **attrs: Any) -> Region | None:
        """The other operations that define a composite. A primitive has none."""
        return None

    def samples(self) -> Iterable[Any]:
        """Calls that exercise the operation."""
        return ()

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Op:
    return Op.by_name[name]


def _operator(name: str, *, swap: bool = False) -> Any:
    return lambda self, other: Op.by_name[name](other, self) if swap else Op.by_name[name](self, other)


class Value:
    """One tensor: a node's result or a region's parameter. `==` is identity; other operators build nodes."""

    __slots__ = ("node", "type")
    __array_ufunc__ = None  # makes `array * value` come here

    def __init__(self, type: TensorType, node: Node | None = None) -> None:
        self.type = type
        self.node = node

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def made_by(self, *ops: Op) -> Node | None:
        """The producing node, if it applies one of `ops`."""
        return self.node if self.node is not None and self.node.op in ops else None

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    __matmul__ = _operator("matmul")

    def __neg__(self) -> Value:
        return Op.by_name["neg"](self)

    def __invert__(self) -> Value:
        return Op.by_name["bit_not"](self)

    def __repr__(self) -> str:
        return f"<{self.node.op if self.node else 'parameter'}: {self.type}>"


class Node:
    """One application of an operation. Nothing changes it once it is built."""

    __slots__ = ("__weakref__", "attrs", "inputs", "op", "origin", "outputs")

    def __init__(
        self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], types: Sequence[TensorType], origin: Origin
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.origin = origin
        self.outputs = tuple([Value(type, self) for type in types])

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def regions(self) -> dict[str, Region]:
        return (
            {key: attr for key, attr in self.attrs.items() if isinstance(attr, Region)} if self.op.has_regions else {}
        )

    @property
    def has_effect(self) -> bool:
        return self.op.has_effect or any(inner.op.has_effect for r in self.regions.values() for inner in r.walk())

    @property
    def is_repeatable(self) -> bool:
        return self.op.is_repeatable and all(n.op.is_repeatable for r in self.regions.values() for n in r.walk())

    def __repr__(self) -> str:
        return f"<{self.op} node>"


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Nodes in an order in which they can run. A region is closed: it sees only its parameters, and symbols."""

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested regions included."""
        for node in self.nodes:
            yield node
            if node.op.has_regions:
                for region in node.regions.values():
                    yield from region.walk()

    def use_counts(self) -> Counter[Value]:
        counts = Counter(value for node in self.nodes for value in node.inputs)
        counts.update(self.results)
        return counts

    def pruned(self) -> Region:
        """The region without its dead nodes."""
        live = set(self.results)
        kept = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or node.has_effect:
                kept.append(node)
                live.update(node.inputs)
        return Region(self.params, tuple(reversed(kept)), self.results)


def with_sizes(attr: Any, sizes: Mapping[str, Dim]) -> Any:
    """An attribute or type with the named symbols replaced."""
    if isinstance(attr, Expr):
        return substitute(attr, sizes)
    if isinstance(attr, tuple):
        return tuple(with_sizes(item, sizes) for item in attr)
    if isinstance(attr, TensorType):
        return TensorType(with_sizes(attr.shape, sizes), attr.dtype)
    return attr
