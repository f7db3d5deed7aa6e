"""Gradients of PyTorch's own samples at bounds, ties, zeros and saturation, for every floating-point argument.

Wherever eager's gradient is finite, ours is the same. `python -m tests.torch.test_opinfo_edges [NAME...]` prints the
counts that docs/pytorch.md gives.
"""

import collections
import logging
import math
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import graphweld as gw
from graphweld.formats.aten import Program, live
from graphweld.formats.reading import Request
from graphweld.ir import TensorType
from graphweld.torch.reading import Reader, fake_mode
from tests.torch.test_opinfo import operations

pytestmark = pytest.mark.exhaustive

ROUTES = ("export", "compile")
SAMPLES = 4  # of each operation
# The elements of each floating-point argument are drawn from one of these, or from the numbers among the arguments.
POINTS = {
    "zeros": [0],
    "ones": [1],
    "ties": [-1, 0, 1],
    "probabilities": [0, 0.5, 1],
    "bounds": [-6, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6, 20],
    "saturation": [-100, -17, 1, 17, 100],
    "extremes": [-1e20, -1e4, -1e-25, 1e-25, 1e4, 1e20],
    "masked": [-math.inf, -math.inf, 0, 1],
}
# PyTorch leaves open which of equal elements these return, and the gradient follows that choice.
UNORDERED = {"kthvalue", "msort", "topk"}
GRIDS = {"grid_sample", "grid_sampler_2d", "grid_sampler_3d"}  # eager's backward kernel can crash on such coordinates
# Only their samples count: the other points are poles or singular matrices, where eager's answer is rounding noise.
ILL_CONDITIONED = {"digamma", "logdet", "lu", "cholesky_inverse", "cholesky_solve"}
ILL_CONDITIONED |= {f"linalg.{name}" for name in ("householder_product", "lu", "lu_factor", "lu_factor_ex", "slogdet")}
# Eager also gives a gradient to the triangle that these never read.
TRIANGULAR = {"cholesky_inverse", "cholesky_solve"}
LEFT_OUT = {
    # The forward pass overflows, or the answer is rounding noise.
    "extremes": GRIDS
    | {"addcdiv", "addcmul", "cumprod", "prod", "var.unbiased", "var_mean.unbiased", "_batch_norm_with_update"}
    | {"linalg.solve", "linalg.solve_ex", "logcumsumexp", "special.log_ndtr"}
    | {"linear_cross_entropy.chunked", "linear_cross_entropy.chunked_none", "scaled_dot_product_attention"},
    "saturation": {"scaled_dot_product_attention"},
    # An infinite factor, or a maximum of nothing but minus infinity.
    "masked": GRIDS
    | {"cdist", "cumprod", "linalg.norm", "masked.cumprod", "prelu", "prod", "scaled_dot_product_attention"}
    | {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
    | {"index_reduce.amax", "scatter_reduce.amax", "max_pool1d", "max_pool2d", "max_pool3d"},
}


def read(function, tensors, **options):
    module = make_fx(function, tracing_mode="fake", **options)(*tensors)
    reader = Reader(fake_mode(module.graph))
    with Program(Request()) as program:
        for at, (node, x) in enumerate(zip(module.graph.find_nodes(op="placeholder"), tensors, strict=True)):
            reader.values[node] = program.argument(f"x{at}", TensorType(tuple(x.shape), live.dtype_of(x)))
        for node in module.graph.nodes:
            if node.op == "call_function":
                reader.run(node)
        return program.returning([(None, reader.look_up(x)) for x in tree_leaves(module.graph.output_node().args)])


class Case:
    """One sample, as a function of its tensors."""

    def __init__(self, info, sample):
        self.op, self.name = info.op, info.full_name.removeprefix("nn.functional.")
        self.leaves, self.spec = tree_flatten(([sample.input, *sample.args], sample.kwargs))
        self.tensors = {at: x for at, x in enumerate(self.leaves) if isinstance(x, torch.Tensor)}
        self.varied = [n for n, x in enumerate(self.tensors.values()) if x.requires_grad]
        self.wanted = []  # the results that have a gradient, which the first eager call tells

    def loss(self, *tensors):
        given = dict(zip(self.tensors, tensors))
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(self.leaves)], self.spec)
        results = [y for y in tree_leaves(self.op(*args, **kwargs)) if torch.is_tensor(y)]
        self.wanted = self.wanted or [at for at, y in enumerate(results) if y.requires_grad]
        results = [results[at] for at in self.wanted]
        return sum((y * (torch.arange(y.numel()) % 5 - 1.5).view(y.shape)).sum() for y in results)

    def gradients(self, *tensors):
        tensors = [x.detach().requires_grad_(n in self.varied) for n, x in enumerate(tensors)]
        return torch.autograd.grad(self.loss(*tensors), [tensors[n] for n in self.varied], materialize_grads=True)

    def graph(self, route):
        """Its last outputs are the gradients: by our rules, or by the backward operations that autograd records."""
        tensors = [x.detach().clone() for x in self.tensors.values()]
        if route == "compile":
            return read(self.gradients, tensors)
        return gw.grad(read(self.loss, tensors, pre_dispatch=True), [f"x{n}" for n in self.varied])

    def points(self):
        yield "the sample", [x.detach().clone() for x in self.tensors.values()]
        numbers = [sign * x for x in self.leaves if type(x) in (int, float) for sign in (1, -1)]
        for name, values in {**POINTS, "arguments": [0, *numbers]}.items():
            if self.name in UNORDERED | ILL_CONDITIONED | LEFT_OUT.get(name, set()):
                continue
            pool = torch.tensor(values, dtype=torch.float64)
            yield name, [
                pool[torch.randint(len(pool), x.shape)].to(x.dtype) if x.requires_grad else x.clone()
                for x in self.tensors.values()
            ]  # fmt: skip


def verdicts(case, route):
    if route == "export" and case.name in TRIANGULAR:
        return
    try:
        case.gradients(*(x.detach().clone() for x in case.tensors.values()))
        graph = case.graph(route)
    except gw.Error:
        yield "refused", ""
        return
    except Exception:
        return  # PyTorch cannot trace or differentiate it
    for name, tensors in case.points():
        try:
            expected = case.gradients(*(x.clone() for x in tensors))
        except Exception:
            continue  # outside the operation's domain
        results = gw.interpret(graph, *(x.numpy() for x in tensors))
        found = list(results)[len(graph.outputs) - len(expected) :][: len(expected)]
        for n, ours, theirs in zip(case.varied, found, (x.numpy(force=True) for x in expected), strict=True):
            finite = np.isfinite(theirs)
            scale = np.median(abs(theirs[finite])) if finite.any() else 0
            if (wrong := finite & ~np.isclose(ours, theirs, rtol=2e-3, atol=1e-4 + 1e-3 * scale)).any():
                given = [x.numpy()[wrong][:3] for x in tensors if x.shape == wrong.shape]
                yield "wrong", f"{name}: argument {n} gets {ours[wrong][:3]} for {theirs[wrong][:3]} at {given}"
                break
        else:
            yield "right", ""


def survey(names=()):
    """For each operation and route, the verdicts on its samples at each kind of point."""
    for logger in ("torch", "torch._subclasses"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    torch.set_num_threads(1)
    for info, dtype in operations():
        if info.supports_autograd and dtype.is_floating_point and (not names or info.full_name in names):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                samples = [
                    x for x in info.sample_inputs("cpu", dtype, requires_grad=True) if not x.kwargs.get("dropout_p")
                ]
                cases = [Case(info, x) for x in samples[:: -max(-(-len(samples) // SAMPLES), 1)]]
                for route in ROUTES:
                    yield info.full_name, route, [verdict for case in cases for verdict in verdicts(case, route)]


def test_none_is_wrong():
    found = [(kind, name, route, detail) for name, route, each in survey() for kind, detail in each]
    assert [verdict for verdict in found if verdict[0] == "wrong"] == []
    assert sum(kind == "right" for kind, *_ in found) > 10_000


if __name__ == "__main__":
    counts = {route: collections.Counter() for route in ROUTES}
    for name, route, found in survey(sys.argv[1:]):
        counts[route].update(kind for kind, _ in found)
        for detail in {detail.split(":")[0]: detail for kind, detail in found if kind == "wrong"}.values():
            print(name, route, detail, flush=True)
    print(counts)
