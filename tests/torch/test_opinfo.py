"""PyTorch's own samples of its operations. Each is right, or else refused by name.

`python -m tests.torch.test_opinfo [NAME...]` prints the counts that docs/pytorch.md gives.
"""

import collections
import functools
import logging
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import graphweld as gw
from graphweld.torch.partition import assemble, partition

WAYS = ("compile", "export", "gradient")
SAMPLES = 4  # of each operation, evenly spread over those that PyTorch has
# Their results are random or undefined, so that there is nothing to compare.
UNREPEATABLE = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "exponential", "cauchy")
UNREPEATABLE += ("geometric", "rrelu", "lowrank", "resize", "fractional", "multi_head_attention")
# The fixed sample that `make test` runs: a few of each family.
_LAYERS = """avg_pool2d batch_norm conv2d conv_transpose1d cross_entropy gelu group_norm hardswish interpolate.bilinear
    layer_norm linear max_pool2d pad.reflect silu"""
_OTHERS = """add amax argmax baddbmm cat clamp cumsum div.floor_rounding einsum flip gather index_put index_select
    log_softmax masked_fill matmul mean permute pow remainder repeat roll scatter_add sigmoid slice_scatter softmax sort
    split topk tril var where"""
COMMON = [*(f"nn.functional.{name}" for name in _LAYERS.split()), *_OTHERS.split()]


def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        dtypes = [dtype for dtype in (torch.float32, torch.int64) if dtype in info.supported_dtypes("cpu")]
        if dtypes and not any(word in info.name for word in UNREPEATABLE):
            yield info, dtypes[0]


def allocated(allocate, array):
    """The array in the memory of a new tensor, whose axes may lie in another order."""
    tensor, _ = allocate(array.shape)
    tensor.as_strided([array.size], [1]).copy_(torch.from_numpy(np.array(array).ravel()))
    return tensor


def interpreted(graph):
    class Interpreted:
        inputs, outputs = graph.inputs, graph.outputs

        def _function(self, allocators):
            def run(*arguments):
                return [*map(allocated, allocators, gw.interpret(graph, *arguments))]

            return run

    return Interpreted()


def verdict(info, sample, way):
    """The graph of `torch.compile` runs as generated code, and the higher one of `torch.export` in the interpreter."""
    leaves, spec = tree_flatten(([sample.input, *sample.args], sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def forward(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], spec)
        return [x for x in tree_leaves(info.op(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    def backward(*tensors):
        results, pullback = torch.func.vjp(
            lambda x: [y for y in forward(x, *tensors[1:]) if y.requires_grad], tensors[0]
        )
        return [*pullback([torch.arange(1, y.numel() + 1).sin().view(y.shape).to(y.dtype) for y in results])]

    function = backward if way == "gradient" else forward

    def tensors():
        return [leaves[at].clone() for at in places]

    try:
        expected = function(*tensors())
        traced = function if way == "export" else torch.func.functionalize(function)
        module = make_fx(traced, tracing_mode="fake", pre_dispatch=way == "export")(*tensors())
        torch.testing.assert_close(module(*tensors()), expected, equal_nan=True)
    except Exception:
        return "untraceable", ""
    refusals = []
    parts = list(partition(module, torch.device("cpu"), refusals.append))
    if refusals:
        return "refused", f"{refusals[0].node.target}: {refusals[0].error.problem} <- {refusals[0].error.__cause__}"
    compile = interpreted if way == "export" else functools.partial(gw.compile, threads=1)
    actual = assemble(module, parts, lambda segment: segment.function(compile, ()))(*tensors())
    try:
        for ours, theirs in zip(actual, expected, strict=True):
            scale = theirs.nan_to_num(0, 0, 0).abs().mean() if theirs.is_floating_point() and theirs.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6 + 1e-4 * float(scale), equal_nan=True)
    except AssertionError as error:
        return "wrong", f"{error} for {sample}"
    return "right", ""


def survey(way, names=()):
    """For each operation, the verdict on each of its samples."""
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    logging.getLogger("torch._subclasses").setLevel(logging.CRITICAL)
    torch.set_num_threads(1)
    for info, dtype in operations():
        if (not names or info.full_name in names) and (way != "gradient" or info.supports_autograd):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                samples = list(info.sample_inputs("cpu", dtype))
                verdicts = []
                for sample in samples[:: -max(-(-len(samples) // SAMPLES), 1)]:
                    try:
                        verdicts.append(verdict(info, sample, way))
                    except Exception as error:
                        verdicts.append(("wrong", f"raises {error!r} for {sample}"))
            yield info.full_name, verdicts


@pytest.mark.parametrize("way", WAYS)
def test_the_operations_that_models_use_most_are_right(way):
    verdicts = dict(survey(way, COMMON))
    assert way == "gradient" or verdicts.keys() == set(COMMON)
    assert {name: found for name, found in verdicts.items() if {kind for kind, _ in found} != {"right"}} == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS)
def test_none_is_wrong(way):
    verdicts = [(name, *verdict) for name, found in survey(way) for verdict in found]
    assert [verdict for verdict in verdicts if verdict[1] == "wrong"] == []
    counts = collections.Counter(kind for _, kind, _ in verdicts)
    assert counts["right"] > 6 * counts["refused"]


if __name__ == "__main__":
    for way in WAYS:
        samples, whole = collections.Counter(), collections.Counter()
        for name, found in survey(way, sys.argv[1:]):
            samples.update(kind for kind, _ in found)
            kinds = dict(found)
            worst = next(kind for kind in ("wrong", "refused", "right", "untraceable") if kind in kinds or "un" in kind)
            whole[worst] += 1
            if worst in ("wrong", "refused"):
                print(worst, name, " ".join(kinds[worst].split())[: 600 if worst == "wrong" else 220], flush=True)
        print(way, "samples:", dict(samples), "operations:", dict(whole), flush=True)
