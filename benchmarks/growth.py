"""Graphs of any length, in the shapes that are hard on a compiler. All are read from FX code."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import graphweld as gw

_WIDTH = 16


def _read(lines: Sequence[str], rows: int | str, weights: int = 1) -> gw.Graph:
    """The lines compute y1, y2... from the input y0 and the matrices w0, w1..."""
    draw = np.random.default_rng(0).standard_normal
    arrays = {f"w{at}": draw((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5 for at in range(weights)}
    source = f"def forward(self, y0, {', '.join(arrays)}):\n" + "".join(f"    {line}\n" for line in lines)
    return gw.loads(source + f"    return ({lines[-1].split()[0]},)\n", arrays, {"y0": (rows, _WIDTH)})


def layers(count: int, rows: int | str) -> gw.Graph:
    lines = []
    for at in range(count):
        lines.append(f"a{at} = torch.ops.aten.mm.default(y{at}, w{at})")
        lines.append(f"y{at + 1} = torch.ops.aten.tanh.default(a{at})")
    return _read(lines, rows, count)


def long_skips(operations: int, rows: int | str) -> gw.Graph:
    """Each layer also adds the result of any earlier one."""
    lines, choose = [], random.Random(0).randint
    for at in range(operations // 3):
        lines.append(f"a{at} = torch.ops.aten.mm.default(y{at}, w0)")
        lines.append(f"b{at} = torch.ops.aten.add.Tensor(a{at}, y{choose(0, at)})")
        lines.append(f"y{at + 1} = torch.ops.aten.tanh.default(b{at})")
    return _read(lines, rows)


def elementwise(operations: int, rows: int | str) -> gw.Graph:
    calls = ["tanh.default(y{0})", "mul.Tensor(y{0}, y0)", "add.Tensor(y{0}, 0.5)"]
    return _read([f"y{at + 1} = torch.ops.aten.{calls[at % 3].format(at)}" for at in range(operations)], rows)


def row_writes(count: int, rows: int | str) -> gw.Graph:
    """`out[i] = tanh(out[i - 1])`, for each i."""
    lines = [f"out0 = torch.ops.aten.repeat.default(y0, [{count + 1}, 1, 1])"]
    for at in range(count):
        lines.append(f"a{at} = torch.ops.aten.select.int(out{at}, 0, {at})")
        lines.append(f"b{at} = torch.ops.aten.tanh.default(a{at})")
        lines.append(f"out{at + 1} = torch.ops.aten.select_scatter.default(out{at}, b{at}, 0, {at + 1})")
    return _read(lines, rows)


def stacked(count: int, rows: int | str) -> gw.Graph:
    """The steps of a chain are stacked, and then taken out again one by one."""
    lines = [f"y{at + 1} = torch.ops.aten.tanh.default(y{at})" for at in range(count)]
    lines.append(f"steps = torch.ops.aten.stack.default([{', '.join(f'y{at + 1}' for at in range(count))}])")
    for at in range(count):
        lines.append(f"a{at} = torch.ops.aten.select.int(steps, 0, {at})")
        lines.append(f"y{count + at + 1} = torch.ops.aten.mul.Tensor(y{count + at}, a{at})")
    return _read(lines, rows)


def _gradient(graph: gw.Graph) -> gw.Model:
    return gw.compile(gw.grad(graph, [*graph.inputs, *graph.weights]))


class Case(NamedTuple):
    read: Callable[[int, int | str], gw.Graph]
    length: int  # of the shorter graph
    compile: Callable[[gw.Graph], object] = gw.compile


CASES = {
    "elementwise chain": Case(elementwise, 300),
    "layers": Case(layers, 200),
    "gradient of layers": Case(layers, 200, _gradient),
    "long skips": Case(long_skips, 300),
    "gradient of long skips": Case(long_skips, 300, _gradient),
    "training step": Case(layers, 50, lambda graph: gw.train_step(graph, "mse", clip_norm=1.0)),
    "row writes": Case(row_writes, 100),
}
