"""Einstein summation, as matrix products taken from left to right."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphweld import ops
from graphweld.errors import GraphError
from graphweld.ir import Dim, Value, dims


class _Term(NamedTuple):
    value: Value
    labels: Sequence[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Value:
        return ops.transpose(self.value, map(self.labels.index, labels))

    def summed(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        value = ops.reduce(self.value, "sum", axes) if axes else self.value
        return _Term(value, [label for label in self.labels if label in kept])


def _labels(subscripts: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as broadcasting aligns them."""
    before, dots, after = subscripts.partition("...")
    labels = [*before, *map(str, range(len(before + after) - rank if dots else 0, 0)), *after]
    if len(labels) != rank:
        raise GraphError(f"the subscripts {subscripts!r} do not fit a tensor of rank {rank}")
    if len(set(labels)) != rank:
        raise GraphError(f"the result {subscripts!r} repeats a subscript")
    return labels


def _product(a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    depth = ops.broadcast_shape(a.sizes(inner), b.sizes(inner))

    def matrices(term: _Term, outer: Sequence[str]) -> Value:
        whole = ops.broadcast(term.ordered([*batch, *outer, *inner]), (*term.sizes([*batch, *outer]), *depth))
        return ops.reshape(whole, (*term.sizes(batch), dims.product(term.sizes(outer)), dims.product(depth)))

    product = matrices(a, rows) @ ops.swap_axes(matrices(b, columns))
    shape = (*product.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(ops.reshape(product, shape), [*batch, *rows, *columns])


def _diagonals(x: Value, subscripts: str) -> tuple[Value, str]:
    """An operand and its subscripts, with none of them repeated."""
    for label in filter(str.isalpha, dict.fromkeys(subscripts)):
        while subscripts.count(label) > 1:
            places = subscripts.index(label), subscripts.rindex(label)
            first, last = (at + x.rank - len(subscripts) if "." in subscripts[:at] else at for at in places)
            on_diagonal = ops.equal(ops.positions(x.shape, first), ops.positions(x.shape, last))
            x = ops.reduce(ops.select(on_diagonal, x, 0), "sum", last)
            subscripts = subscripts[: places[1]] + subscripts[places[1] + 1 :]
    return x, subscripts


def einsum(equation: str, tensors: Sequence[Value]) -> Value:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    operands = (_diagonals(x, subscripts) for x, subscripts in zip(tensors, inputs.split(","), strict=True))
    result, *rest = terms = [_Term(x, _labels(subscripts, x.rank)) for x, subscripts in operands]
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    unnamed = {label for term in terms for label in term.labels if not label.isalpha()}
    wanted = _labels(output, len(output) + (len(unnamed) - len("...") if "..." in output else 0))
    for at, term in enumerate(rest, 1):
        result = _product(result, term, {*wanted, *(label for later in rest[at:] for label in later.labels)})
    return result.summed(wanted).ordered(wanted)
