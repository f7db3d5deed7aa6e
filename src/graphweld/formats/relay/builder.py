"""What the rows of the writer's table build with: calls, literals, blocks, and sizes as tensors."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphweld.errors import UnsupportedError
from graphweld.formats.relay.terms import Block, Term, attribute_text, listed, tuple_of
from graphweld.formats.writing import Dialect, Names
from graphweld.ir import Dim, DType, Region, TensorType, dims
from graphweld.ir.types import BOOL, F16, F32, F64, I32, I64

RELAY = Dialect("relay")

SIZE = TensorType((), I64)
_SUFFIXES = {F32: "f", F16: "f16", F64: "f64", I32: "", I64: "i64", BOOL: ""}  # all that TVM's parser reads
_SIZE_OPERATORS = {"//": "floor_divide", "min": "minimum", "max": "maximum"}
# TVM does not declare which record holds these operators' attributes, so a call has to say.
_RECORDS = {"cumsum": "ScanopAttrs", "cumprod": "ScanopAttrs", "scatter_nd": "ScatterNDAttrs"}


def literal(value: Any, dtype: DType | None = None) -> Term:
    """A constant: a number in the text, or else an entry of the metadata."""
    array = np.asarray(value, dtype)
    is_number = not array.ndim and array.dtype in _SUFFIXES and np.isfinite(array)
    return Term(
        (f"{array[()]!s}{_SUFFIXES[array.dtype]}" if is_number else array,), TensorType(array.shape, array.dtype)
    )


def is_number(term: Term, value: float) -> bool:
    return (
        isinstance(text := term.parts[0], str)
        and (text,) == literal(value, term.type.dtype).parts[:1]
        and not term.type.rank
    )


class TermBuilder:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.weights: dict[str, Term] = {}
        self._block = Block()
        self._measured: ChainMap[Dim, tuple[Term, int]] = ChainMap()  # a tensor and an axis that have this size
        self.counts: ChainMap[Dim, Term] = ChainMap()  # the scalars that define sizes

    @contextmanager
    def block(self) -> Iterator[Block]:
        outer = self._block, self._measured, self.counts
        self._block, self._measured, self.counts = Block(), self._measured.new_child(), self.counts.new_child()
        yield self._block
        self._block, self._measured, self.counts = outer

    def run(self, region: Region, arguments: Sequence[Term]) -> list[Term]:
        terms = dict(zip(region.params, arguments))
        for node in region.nodes:
            try:
                results = RELAY.emit(self, node, [terms[value] for value in node.inputs])
            except UnsupportedError as error:
                error.where = error.where or node.origin
                raise
            terms.update(zip(node.outputs, [results] if isinstance(results, Term) else results, strict=True))
        return [terms[value] for value in region.results]

    def parameter(self, type: TensorType, name: str | None = None) -> Term:
        return self._noted(Term((f"%{name or self.names.fresh('p')}",), type))

    def bound(self, term: Term) -> Term:
        """`term`, on a line of its own."""
        self._block.terms.append(term)
        return self._noted(term)

    def _noted(self, term: Term) -> Term:
        for axis, size in enumerate(term.type.shape if isinstance(term.type, TensorType) else ()):
            if not isinstance(size, int):
                self._measured.setdefault(size, (term, axis))
        return term

    def call(self, operator: str, type: Any, *operands: Term, **attributes: Any) -> Term:
        """TVM's parser wants every attribute that has no default, if only as None."""
        if operator in _RECORDS:
            attributes["attrs_type_key"] = f"relay.attrs.{_RECORDS[operator]}"
        named = [f"{key}={attribute_text(value)}" for key, value in attributes.items()]
        return self.bound(Term((f"{operator}(", *listed([*operands, *named]), ")"), type, operator, operands))

    def tuple(self, terms: Sequence[Term]) -> Term:
        return self.bound(tuple_of(terms))

    def fields(self, term: Term) -> list[Term]:
        return [self.bound(Term((term, f".{at}"), type)) for at, type in enumerate(term.type)]

    def cast(self, x: Term, dtype: DType) -> Term:
        if x.operator == "cast" and (x.operands[0].type.dtype, x.type.dtype, dtype) == (I32, I64, I32):
            return x.operands[0]  # Relay's positions are int32, and ours int64
        return self.call("cast", TensorType(x.type.shape, dtype), x, dtype=dtype.name)

    def reshape(self, x: Term, shape: Sequence[Dim]) -> Term:
        x = x.operands[0] if x.operator == "reshape" else x
        type = TensorType(shape, x.type.dtype)
        if type == x.type:
            return x
        codes = [size if isinstance(size, int) else -1 for size in shape]
        zeros = {"allowzero": True} if 0 in codes else {}
        if codes.count(-1) <= (0 if zeros else 1):
            return self.call("reshape", type, x, newshape=codes, **zeros)
        return self.call("dyn.reshape", type, x, self.shape(shape), newshape=[], allowzero=True)

    def broadcast(self, x: Term, shape: Sequence[Dim]) -> Term:
        type = TensorType(shape, x.type.dtype)
        if type.is_static:
            return self.call("broadcast_to", type, x, shape=type.shape)
        return self.call("dyn.broadcast_to", type, x, self.shape(shape), shape=None)

    def stack(self, rows: Sequence[Term]) -> Term:
        type = TensorType((len(rows), *rows[0].type.shape), rows[0].type.dtype)
        return self.call("stack", type, self.tuple(rows), axis=0)

    def head(self, x: Term, start: Dim, size: Dim, step: int = 1) -> Term:
        """A slice of the first axis, wherever it lies."""
        end: Dim = start + size * step
        if step < 0:  # an end below 0 would count from the far side
            end = dims.maximum(end, -1) - x.type.shape[0]
        bounds = self.shape([start]), self.shape([end]), literal([step], I64)
        type, unused = TensorType((size, *x.type.shape[1:]), x.type.dtype), ("begin", "end", "strides", "axes")
        return self.call("dyn.strided_slice", type, x, *bounds, **dict.fromkeys(unused))

    def shape(self, sizes: Sequence[Dim]) -> Term:
        is_fixed = all(isinstance(size, int) for size in sizes)
        return literal(sizes, I64) if is_fixed else self.stack([self.size(size) for size in sizes])

    def size(self, size: Dim) -> Term:
        if isinstance(size, int):
            return literal(size, I64)
        if size in self._measured:
            x, axis = self._measured[size]
            shape = self.call("shape_of", TensorType((x.type.rank,), I64), x, dtype="int64")
            return self.call("take", SIZE, shape, literal(axis, I64), axis=0, mode="fast")
        if size in self.counts:
            return self.counts[size]
        match list(size.terms.items()):
            case [((dims.Call() as call,), 1)]:
                return self.call(_SIZE_OPERATORS[call.function], SIZE, self.size(call.a), self.size(call.b))
            case [((dims.Symbol(),), 1)]:
                remedy = "Fix it with shapes= or --shape."
                raise UnsupportedError(f"relay cannot express the size {size}, which no tensor has", remedy=remedy)
            case [(atoms, factor)]:
                factors = [*(dims.from_terms({(atom,): 1}) for atom in atoms), *[factor] * (factor != 1)]
                return self._combined("multiply", factors)
        return self._combined("add", [dims.from_terms({atoms: factor}) for atoms, factor in size.terms.items()])

    def _combined(self, operator: str, sizes: Sequence[Dim]) -> Term:
        return functools.reduce(lambda a, b: self.call(operator, SIZE, a, b), map(self.size, sizes))
