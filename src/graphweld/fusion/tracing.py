"""From a value and an index to the terms that compute that element. Views dissolve into index arithmetic here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.backends.cpu.schedule.layouts import Layout
from graphweld.backends.cpu.schedule.packing import Weights
from graphweld.fusion.buffers import Placement
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Fold, Term
from graphweld.fusion.indices import Axis, inside, open_guards, reshaped
from graphweld.ir import Dim, DType, Node, Shape, Value, dims
from graphweld.ir.types import BOOL, F32, I64, INTEGERS, U64
from graphweld.ops.elementwise import DIVISION_PROBLEM, DIVISION_REMEDY
from graphweld.ops.indexing import INDEX_PROBLEM, INDEX_REMEDY
from graphweld.ops.windows import Window

Guards = tuple[Dim, ...]


@dataclass
class Scene:
    """What is known of the values scheduled so far."""

    homes: dict[Value, Placement] = field(default_factory=dict)
    layouts: dict[Value, Layout] = field(default_factory=dict)
    captured: dict[Value, Value] = field(default_factory=dict)  # a region's parameter -> the outer value that it is
    rows: dict[Value, tuple[Value, Dim]] = field(default_factory=dict)  # or the row of one that it is
    counters: dict[Value, Dim] = field(default_factory=dict)
    draws: dict[Node, Shape] = field(default_factory=dict)  # for each `entropy`, numbers that no other draw has
    weights: Weights = field(default_factory=Weights)


class Tracer:
    """Collects the terms of one loop nest, each once.

    `is_local(value, index, guards)` says whether this kernel computes a sink itself, and so cannot load it.
    """

    def __init__(self, scene: Scene, is_local: Callable[[Value, Shape, Guards], bool] = lambda *_: False) -> None:
        self.scene, self.is_local = scene, is_local
        self.terms: list[Term] = []
        self.product: Value | None = None
        self._numbers: dict[Term, int] = {}
        self._traced: dict[tuple[Value, Shape, Guards], int] = {}

    def add(self, op: str, dtype: DType, *args: int, **fields: Any) -> int:
        term = Term(op, dtype, args, **fields)
        if term not in self._numbers:
            self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return self._numbers[term]

    def read(self, value: Value, index: Sequence[Dim], guards: Guards = ()) -> int:
        """The term for one element. Where a guard fails, the index may be out of range and the term means nothing."""
        key = value, tuple(0 if size == 1 else at for at, size in zip(index, value.shape, strict=True)), guards
        if key not in self._traced:
            self._traced[key] = self._read(*key)
        return self._traced[key]

    def _read(self, value: Value, index: Shape, guards: Guards) -> int:
        scene = self.scene
        if value.type.size == 0 or any(dims.proves(-guard - 1) for guard in guards):
            return self._literal(np.zeros((), value.dtype))
        if value in scene.homes and not self.is_local(value, index, guards):
            return self._load(scene.homes[value], index, guards)
        if value is self.product:
            return self.add("product", value.dtype)
        if value in scene.captured:
            return self.read(scene.captured[value], index, guards)
        if value in scene.rows:
            return self.read(scene.rows[value][0], (scene.rows[value][1], *index), guards)
        if value in scene.counters:
            return self.add("index", I64, offset=scene.counters[value])
        assert value.node
        rule = self._elementwise if isinstance(value.node.op, ops.Elementwise) else getattr(self, f"_{value.node.op}")
        return rule(value.node, index, guards)

    def _literal(self, array: Any) -> int:
        return self.add("literal", array.dtype, detail=array.tobytes())

    def _load(self, home: Placement, index: Shape, guards: Guards) -> int:
        return self.add("load", home.buffer.dtype, operand=home.buffer, offset=home.at(index), guards=guards)

    def _choose(self, guards: Guards, a: int, b: int) -> int:
        return self.add("select", self.terms[a].dtype, self.add("holds", BOOL, guards=guards), a, b) if guards else a

    # Sources

    def _constant(self, node: Node, index: Shape, guards: Guards) -> int:
        array = node.attrs["value"]
        if all(size == 1 or not stride for size, stride in zip(array.shape, array.strides)):
            return self._literal(array[(*[0] * array.ndim, ...)])
        buffer, offset = self.scene.weights.element(array, index)
        return self.add("load", array.dtype, operand=buffer, offset=offset, guards=guards)

    def _iota(self, node: Node, index: Shape, guards: Guards) -> int:
        return self.add("index", I64, offset=index[0])

    def _size_value(self, node: Node, index: Shape, guards: Guards) -> int:
        return self.add("cast", node.output.dtype, self.add("index", I64, offset=node.attrs["size"]))

    def _entropy(self, node: Node, index: Shape, guards: Guards) -> int:
        bits: list[int] = []
        for number in self.scene.draws[node]:
            bits = [self.add("entropy", U64, *bits, offset=number)]
        return bits[0]

    # Views

    def _reshape(self, node: Node, index: Shape, guards: Guards) -> int:
        return self.read(node.inputs[0], reshaped(index, node.output.shape, node.inputs[0].shape), guards)

    def _transpose(self, node: Node, index: Shape, guards: Guards) -> int:
        return self.read(node.inputs[0], [at for _, at in sorted(zip(node.attrs["axes"], index))], guards)

    def _broadcast(self, node: Node, index: Shape, guards: Guards) -> int:
        return self.read(node.inputs[0], index[len(index) - node.inputs[0].rank :], guards)

    def _slice(self, node: Node, index: Shape, guards: Guards) -> int:
        steps = zip(node.attrs["starts"], node.attrs["steps"], index)
        return self.read(node.inputs[0], [start + step * at for start, step, at in steps], guards)

    def _pad(self, node: Node, index: Shape, guards: Guards) -> int:
        x, fill = node.inputs
        source = [at - before for at, (before, _) in zip(index, node.attrs["pads"])]
        padded = [axis for axis, pair in enumerate(node.attrs["pads"]) if pair != (0, 0)]
        within = inside([source[axis] for axis in padded], [x.shape[axis] for axis in padded])
        return self._choose(within, self.read(x, source, guards + within), self.read(fill, ()))

    def _concat(self, node: Node, index: Shape, guards: Guards) -> int:
        axis, result = node.attrs["axis"], None
        at = index[axis]
        for x in node.inputs:
            within = inside([at], [x.shape[axis]])
            piece = self.read(x, (*index[:axis], at, *index[axis + 1 :]), guards + within)
            result = piece if result is None else self._choose(open_guards(at), piece, result)
            at -= x.shape[axis]
        assert result is not None
        return result

    # Arithmetic

    def _elementwise(self, node: Node, index: Shape, guards: Guards) -> int:
        args = [self.read(operand, index, guards) for operand in node.inputs]
        dtype = node.output.dtype
        if node.op in (ops.div, ops.rem) and dtype in INTEGERS:
            divisor = self.terms[args[1]]
            if divisor.op != "literal" or not any(divisor.detail):
                fault = Fault(DIVISION_PROBLEM, node.origin, DIVISION_REMEDY)
                args[1] = self.add("nonzero", dtype, args[1], guards=guards, operand=fault)
        if node.op is ops.exp and dtype == F32 and _is_below_maximum(node.inputs[0]):
            return self.add("exp_nonpositive", dtype, *args)
        return self.add(node.op.name, dtype, *args)

    def pick(self, node: Node, indices: Sequence[Value], index: Shape, guards: Guards) -> tuple[Shape, list[int]]:
        """The index that a gather or scatter takes from its data, and the terms that check it."""
        fault, rank = Fault(INDEX_PROBLEM, node.origin, INDEX_REMEDY), indices[0].rank
        chosen, checks = [], []
        for value, size in zip(indices, node.inputs[0].shape):
            term = self.read(value, index[:rank], guards)
            given = self.terms[term]
            if given.op == "index" and not inside([given.offset], [size]):
                chosen.append(given.offset)
                continue
            name = f"·pick{len(self.terms)}"
            checks.append(self.add("pick", I64, term, offset=size, guards=guards, operand=fault, detail=name))
            chosen.append(Axis(name, size).counter)
        return (*chosen, *index[rank:]), checks

    def _gather(self, node: Node, index: Shape, guards: Guards) -> int:
        x, *indices = node.inputs
        source, checks = self.pick(node, indices, index, guards)
        # A bad index is replaced by 0, which exists unless the axis is empty.
        exists = open_guards(*(size - 1 for size in x.shape[: len(indices)]))
        return self.add("after", x.dtype, self.read(x, source, guards + exists), *checks)

    # Folds

    def _fold_axes(self, extents: Sequence[Dim]) -> tuple[list[Axis], Shape]:
        axes = [Axis(f"·fold{len(self._traced)}.{len(self.terms)}.{at}", size) for at, size in enumerate(extents)]
        return axes, tuple(axis.counter for axis in axes)

    def _fold(self, kind: str, axes: Sequence[Axis], term: int, guards: Guards = ()) -> int:
        fold = Fold(kind, tuple(axis for axis in axes if axis.extent != 1))
        return self.add("fold", self.terms[term].dtype, term, guards=guards, detail=fold)

    def _reduce(self, node: Node, index: Shape, guards: Guards) -> int:
        (x,) = node.inputs
        over = [axis for axis in self.scene.layouts[x].order if axis in node.attrs["axes"]]
        axes, counters = self._fold_axes([x.shape[axis] for axis in over])
        source = dict(enumerate(index)) | dict(zip(over, counters))
        return self._fold(node.attrs["kind"], axes, self.read(x, list(source.values()), guards))

    def _pool(self, node: Node, index: Shape, guards: Guards) -> int:
        (x,), window = node.inputs, Window(*(node.attrs[name] for name in Window._fields))
        kept = x.rank - len(window.sizes)
        axes, tap = self._fold_axes(window.sizes)
        source = window.source(index[kept:], tap)
        within = window_guards(window, source, x.shape[kept:])
        return self._fold(node.attrs["kind"], axes, self.read(x, (*index[:kept], *source), guards + within), within)

    def _conv(self, node: Node, index: Shape, guards: Guards) -> int:
        (x, weight), (batch, output, *position) = node.inputs, index
        window = window_of(node)
        axes, (*tap, channel) = self._fold_axes([*weight.shape[2:], weight.shape[1]])
        source = window.source(position, tap)
        within = window_guards(window, source, x.shape[2:])
        first = output // (weight.shape[0] // node.attrs["groups"]) * weight.shape[1]
        pixel = self.read(x, (batch, first + channel, *source), guards + within)
        pixel = self._choose(within, pixel, self._literal(np.zeros((), x.dtype)))
        return self._fold(
            "sum", axes, self.add("mul", x.dtype, pixel, self.read(weight, (output, channel, *tap), guards))
        )

    def _matmul(self, node: Node, index: Shape, guards: Guards) -> int:
        a, b = node.inputs
        axes, (depth,) = self._fold_axes(a.shape[-1:])
        left = self.read(a, (*index[:-1], depth), guards)
        right = self.read(b, (*index[: b.rank - 2], depth, index[-1]), guards)
        return self._fold("sum", axes, self.add("mul", a.dtype, left, right))


def _is_below_maximum(value: Value) -> bool:
    """Whether it is `x - max(x)`."""
    difference = value.made_by(ops.sub)
    spread = difference and difference.inputs[1].made_by(ops.broadcast)
    peak = spread and spread.inputs[0].made_by(ops.reduce)
    return bool(difference and peak and peak.attrs["kind"] == "max" and peak.inputs[0] is difference.inputs[0])


def window_of(conv: Node) -> Window:
    return Window(conv.inputs[1].shape[2:], conv.attrs["strides"], conv.attrs["pads"], conv.attrs["dilations"])


def window_guards(window: Window, source: Shape, extents: Shape) -> Guards:
    """A window can leave the tensor only on a side that is padded."""
    sides = zip(source, extents, window.pads)
    return open_guards(
        *(margin for at, size, pads in sides for margin, pad in zip((at, size - 1 - at), pads) if pad != 0)
    )
