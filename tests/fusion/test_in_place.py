"""Writes to part of a tensor give PyTorch's answers, and a chain of them moves bytes in proportion to its length."""

import random

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import graphweld as gw
from graphweld import ops
from graphweld.fusion.steps import Launch, Loop
from graphweld.ir.types import I64
from tests.graphs import assert_close, normal, trace
from tests.plans import scheduled

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(x):
    out = torch.zeros_like(x)
    for i in range(x.size(0)):
        out[i] = x[i] * 2
    return out


def recurrence(x):
    out = x.clone()
    for i in range(1, x.size(0)):
        out[i] = torch.tanh(out[i - 1] + x[i])
    return out


def columns(x):
    out, total = x.t().clone(), x[0]
    for i in range(1, x.size(0)):
        old = out[:, i].clone()
        out[:, i] = torch.sin(out[:, i - 1])
        total = total + old
    return out + total.unsqueeze(1)


def accumulated(x):
    out = x.clone()
    for i in range(1, x.size(0)):
        out[i] += out[i - 1] * 0.5
    return out


def indexed(x):
    out = x.clone()
    for i in range(1, x.size(0)):
        out.index_put_((torch.arange(2) * i,), (out[i - 1] - x[i]).expand(2, -1))
    return out


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through_onnx(function, x, folder):
    torch.onnx.export(Module(function), (x,), folder / "model.onnx", dynamo=False)
    return gw.load(folder / "model.onnx")


WAYS = {
    "script": lambda function, x, _: gw.loads(str(torch.jit.script(function).graph), shapes={"x.1": x.shape}),
    "loop": lambda function, x, _: gw.loads(str(torch.jit.script(function).graph), shapes={"x.1": ("n", x.shape[1])}),
    "fx": lambda function, x, _: gw.loads(make_fx(torch.func.functionalize(function))(x).print_readable(False)),
    "export": lambda function, x, _: gw.torch.export(Module(function), (x,)),
    "onnx": through_onnx,
}


def bytes_moved(graph, length):
    program = scheduled(graph)

    def total(steps):
        launches = sum(program.cost(step, {"n": length})[-1] for step in steps if isinstance(step, Launch))
        return launches + sum(length * total(step.body) for step in steps if isinstance(step, Loop))

    return total(program.plan.steps)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [rows, recurrence, columns, accumulated, indexed])
def test_a_chain_of_writes_is_linear(function, way, tmp_path):
    short, long = (torch.from_numpy(normal(length, 16)) for length in (8, 40))
    graphs = [WAYS[way](function, x, tmp_path) for x in (short, long)]
    assert_close(gw.compile(graphs[0], threads=1)(short.numpy())[0], function(short))
    assert bytes_moved(graphs[1], 40) < 7.5 * bytes_moved(graphs[0], 8)


def random_updates(choose, values, index, depth):
    """Updates of square matrices, whose old versions and views may be read at any later time."""
    values, parts = list(values), []
    for _ in range(8):
        x, other = choose([values[-1]] * 4 + values), choose(values[-2:] + values)
        parts.append(choose([ops.gather(other, [index]), ops.reshape(ops.narrow(other, 1, 2, 1), [4])]))
        kind = choose(["set", "set", "set", "sum", "transpose", "whole", "loop"])
        if kind == "transpose":
            values.append(ops.swap_axes(x))
        elif kind == "whole":
            values.append(ops.scatter(x, [ops.constant([3, 2, 1, 0])], choose([other, other @ x * 0.1])))
        elif kind != "loop":
            values.append(ops.scatter(x, [choose([index, ops.scalar(1, I64)])], ops.sin(choose(parts)), kind))
        elif depth:

            def body(step, carried, _, other=other):
                new, part = random_updates(choose, [other, *carried], step, depth - 1)
                return [new[-1]], [part]

            (last,), (stack,) = ops.scan(body, 3, [x])
            values.append(last)
            parts.append(ops.reduce(stack, "sum", 0))
    return values, choose(parts) + choose(parts)


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(25, 400))])
def test_an_old_value_that_is_still_needed_survives(seed):
    choose = random.Random(seed).choice

    def function(x, index):
        values, part = random_updates(choose, [x], index, depth=2)
        return values[-1], choose(values) + part

    x, index = normal(4, 4), np.array(2)
    graph = trace(function, x, index)
    for actual, expected in zip(gw.compile(graph, threads=1)(x, index), gw.interpret(graph, x, index), strict=True):
        assert_close(actual, expected, 1e-4)
    np.testing.assert_array_equal(x, normal(4, 4))
