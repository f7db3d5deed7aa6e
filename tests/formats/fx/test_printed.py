"""What the installed PyTorch prints for whole modules, against those modules' own results."""

import logging
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import graphweld as gw
from tests.formats.aten.printing import Program, assert_same, of_fx, programs
from tests.graphs import normal


def tensor(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed))


def agree(text, inputs, expected, **options):
    graph = gw.loads(text, **options)
    assert_same(gw.interpret(graph, *(x.detach().numpy().copy() for x in inputs)), expected)
    return graph


def flush_left(text):
    return "\n".join(line.strip() for line in text.split("\n"))


def exported(function, *inputs):
    module = type("Model", (nn.Module,), {"forward": lambda self, *args: function(*args)})()
    return torch.export.export(module, inputs)


def layers(*items):
    torch.manual_seed(0)
    module = nn.Sequential(*items).eval()
    for array in module.state_dict().values():
        if array.is_floating_point():
            array.add_(torch.rand_like(array))
    return module


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (
            layers(
                nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
                nn.MaxPool2d(2, 1, ceil_mode=True),
                nn.Conv2d(6, 2, (3, 1), padding=(1, 0), padding_mode="reflect", bias=False),
                nn.ConvTranspose2d(2, 4, 2, 2),
                nn.InstanceNorm2d(4),
                nn.Upsample(scale_factor=2),
                nn.GroupNorm(2, 4),
                nn.ZeroPad2d(1),
                nn.AvgPool2d(2),
                nn.PReLU(4),
                nn.AdaptiveAvgPool2d((1, 2)),
                nn.Flatten(),
                nn.Dropout(),
                nn.Linear(8, 3),
            ),
            tensor(2, 4, 7, 6),
        ),
        (
            layers(nn.Embedding(5, 4), nn.LayerNorm(4), nn.GELU(), nn.LeakyReLU(0.2), nn.Sigmoid(), nn.Softmax(1)),
            torch.tensor([[4, 0, 2]]),
        ),
    ],
    ids=["convolutional", "embedding"],
)
@pytest.mark.parametrize("show", [str, flush_left])
def test_modules_are_called_as_their_printed_form_says(module, x, show):
    traced = torch.fx.symbolic_trace(module)
    weights = {name: array for name, array in module.state_dict().items() if "tracked" not in name}
    for text, name in ((str(traced), "input"), (f"{module}\n{traced.graph}", "input_1")):
        agree(show(text), [x], module(x), weights=weights, shapes={name: (x.shape, x.dtype)})


def test_a_range_of_equal_modules():
    text = """(blocks): ModuleList(
        (0-11): 12 x Linear(in_features=3, out_features=2, bias=False)
      )
      def forward(self, x):
        y = getattr(self.blocks, "7")(x);  x = None
        return y"""
    assert gw.loads(text, shapes={"x": (1, 3)}).missing["blocks.7.weight"].shape == (2, 3)
    with pytest.raises(gw.UnsupportedError, match="a module that is not printed"):
        gw.loads(text.replace('"7"', '"12"'), shapes={"x": (1, 3)})


@programs("""
    F.relu(x @ square + 1).softmax(dim=-1)[:, 1:], torch.cat([x, y], 1), F.linear(x, w).view(x.shape[0], -1)
    F.max_pool2d(image, 2), F.gelu(image, approximate="tanh"), torch.einsum("ij,j->i", x, v), x.to(torch.float64)
""")
@pytest.mark.parametrize("trace", [lambda f, _: torch.fx.symbolic_trace(f), lambda f, inputs: make_fx(f)(*inputs)])
def test_the_tabular_form(text, trace):
    program = Program(text)
    module = trace(program.function, program.tensors())
    rows = [("opcode", "name", "target", "args", "kwargs"), ["-" * 6] * 5]
    rows += [(node.op, node.name, node.target, node.args, node.kwargs) for node in module.graph.nodes]
    table = "\n".join("  ".join(f"{cell!s:13}" for cell in row) for row in rows)
    arrays = list(program.inputs.values())
    assert_same(gw.interpret(of_fx(module, table).load(arrays), *arrays), program.function(*program.tensors()))


@pytest.mark.parametrize("show", [str, flush_left])
def test_nested_subgraphs(show):
    def inner(x):
        return torch.cond(x.max() > 1, torch.sin, torch.cos, (x,))

    def function(x):
        return torch.cond(x.sum() > 0, inner, lambda x: inner(x * 2) + 1, (x,))

    text = show(str(exported(function, tensor(3))))
    for values in ([2.0, 0, 0], [0.5, 0, 0], [-3.0, 1, 0], [-3.0, 0, 0]):
        assert not agree(text, [torch.tensor(values)], function(torch.tensor(values))).notes


def test_an_exported_module_with_its_guards():
    module, x = layers(nn.Linear(4, 3), nn.Tanh()), tensor(2, 4)
    text = torch.export.export(module, (x,)).module().print_readable(print_output=False)
    assert "_guards_fn" in text
    agree(text, [x], module(x), weights=module.state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_tilted", [True, False])
def test_flex_attention(is_tilted):
    def function(q, k, v, slopes):
        def tilted(score, batch, head, row, column):
            return torch.tanh(score) + slopes[head] * (row - column)

        return flex_attention(q, k, v, tilted if is_tilted else None, mask, enable_gqa=True, return_lse=True)

    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 8, 8, "cpu")
    inputs = tensor(2, 4, 8, 16), tensor(2, 2, 8, 16), tensor(2, 2, 8, 16, seed=1), tensor(4)
    for text, arguments in captured(function, inputs):
        graph = agree(text, arguments, function(*inputs))
        assert any(node.op.name == "attention" for node in graph.body.nodes) != is_tilted


def captured(function, inputs):
    from torch._dynamo.backends.common import aot_autograd

    found = []

    def compiler(module, _):
        def run(*arguments):
            found.append((module.print_readable(print_output=False, include_stride=True), arguments))
            return module(*arguments)

        return run

    with warnings.catch_warnings(action="ignore"):
        torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(*inputs)
    assert found
    return found


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("module", "x"),
    [
        (
            layers(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).train(),
            tensor(2, 3, 9, 9),
        ),
        (layers(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)).train(), tensor(2, 5, 8)),
        (layers(nn.Embedding(9, 4), nn.RMSNorm(4), nn.SiLU(), nn.LogSoftmax(-1)), torch.tensor([[1, 8, 1]])),
        (
            layers(
                nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2, mode="bicubic"), nn.AvgPool2d(2)
            ),
            tensor(1, 2, 4, 4),
        ),
    ],
    ids=["convolutional", "transformer", "embedding", "resampling"],
)
def test_the_forward_and_backward_graphs_that_inductor_logs(module, x):
    from functorch.compile import aot_module, min_cut_rematerialization_partition
    from torch._inductor import lowering  # noqa: F401  # its decompositions need it loaded
    from torch._inductor.decomposition import select_decomp_table

    formatter, runs = torch._logging._internal.TorchLogsFormatter(), []

    def compiler(graph, _):
        def run(*arguments):
            text = graph.print_readable(print_output=False, include_stride=True, include_device=True)
            record = logging.LogRecord("torch._inductor.__post_grad_graphs", logging.INFO, __file__, 1, text, (), None)
            results = [result for result in graph(*(argument.clone() for argument in arguments)) if result is not None]
            agree(formatter.format(record), arguments, results)
            runs.append(graph)
            return graph(*arguments)

        return run

    with warnings.catch_warnings(action="ignore"):
        compiled = aot_module(module, compiler, compiler, min_cut_rematerialization_partition, select_decomp_table())
        result = compiled(x)
        result.backward(tensor(*result.shape))
    assert len(runs) == 2


def test_a_minifier_script_gives_its_inputs_their_types():
    text = """
    def forward(self, arg0_1, arg1_1, arg2_1):
        index = torch.ops.aten.index.Tensor(arg1_1, [arg2_1]);  arg1_1 = arg2_1 = None
        mul = torch.ops.aten.mul.Tensor(index, arg0_1);  index = arg0_1 = None
        return (mul,)

    def load_args(reader):
        reader.symint(3)  # arg0_1
        buf0 = reader.storage(None, 24)
        reader.tensor(buf0, (3, 2), is_leaf=True)  # arg1_1
        reader.tensor(buf1, (1,), dtype=torch.int64, is_leaf=True)  # arg2_1
    """
    x = tensor(3, 2)
    agree(text, [x, torch.tensor([2])], x[2:] * 3)


def test_one_seed_gives_one_mask():
    text = """def forward(self):
        seeds: "i64[2]" = torch.ops.prims.inductor_seeds.default(2, device(type='cuda', index=0))
        first: "i64[]" = torch.ops.prims.inductor_lookup_seed.default(seeds, 0)
        second: "i64[]" = torch.ops.prims.inductor_lookup_seed.default(seeds, 1)
        a: "f32[4000]" = torch.ops.prims.inductor_random.default([4000], first, 'rand')
        b: "f32[4000]" = torch.ops.prims.inductor_random.default([4000], first, 'rand')
        c: "f32[4000]" = torch.ops.prims.inductor_random.default([4000], second, 'randn')
        return (a, b, c)"""
    a, b, c = gw.interpret(gw.loads(text))
    np.testing.assert_array_equal(a, b)
    np.testing.assert_allclose([a.mean(), c.mean(), c.std(), np.corrcoef(a, c)[0, 1]], [0.5, 0, 1, 0], atol=0.12)


@pytest.mark.parametrize(
    "call",
    [
        "_scaled_dot_product_flash_attention.default(q, k, k, 0.0, True, scale = 0.3)",
        "_scaled_dot_product_efficient_attention.default(q, k, k, None, True, 0.0, True, scale = 0.3)",
        "_scaled_dot_product_cudnn_attention.default(q, k, k, None, False, 0.0, True, scale = 0.3)",
    ],
)
def test_the_attention_kernels_of_a_gpu(call):
    text = f"""def forward(self, q: "f32[1, 2, 5, 4]cuda:0", k: "f32[1, 2, 5, 4]cuda:0"):
        results = torch.ops.aten.{call}
        first = results[0]
        return (first,)"""
    q, k = tensor(1, 2, 5, 4), tensor(1, 2, 5, 4, seed=1)
    graph = agree(text, [q, k], F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.3))
    assert "cuda; device marks are ignored" in graph.notes[0]


def test_quantisation_around_floating_point():
    import torch.ao.quantization.fx._decomposed

    def function(x, scales, zeros):
        library, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        whole, each = (0.011, 3, *limits), (scales, zeros, 0, *limits)
        a, b = library.quantize_per_tensor(x, *whole), library.quantize_per_channel(x, *each)
        return a, b, library.dequantize_per_tensor(a, *whole), library.dequantize_per_channel(b, *each)

    inputs = tensor(3, 9), torch.tensor([0.01, 0.1, 0.5]), torch.tensor([0, -7, 20])
    agree(make_fx(function)(*inputs).print_readable(print_output=False), inputs, function(*inputs))


@pytest.mark.parametrize("call", ["torch.load(x)", "torch.save(x, 'file')", "torch.hub.load(x)", "x.stride()"])
def test_only_functions_of_tensors_are_followed(call):
    with pytest.raises(gw.UnsupportedError, match="unsupported operation"):
        gw.loads(f"def forward(self, x: f32[4]):\n  y = {call}\n  return y")


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), {"count_include_pad": False}),
        (nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), {"ceil_mode": True, "divisor_override": 3}),
        (nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), {"align_corners": True}),
        (nn.Upsample(scale_factor=1.5, recompute_scale_factor=True), {"recompute_scale_factor": True}),
        (nn.MaxPool2d(2, return_indices=True), {"return_indices": True}),
    ],
)
def test_options_that_a_module_does_not_print_are_noted_and_can_be_given(layer, options):
    x, module = tensor(1, 2, 7, 5), nn.Sequential(layer)
    text, shapes = str(torch.fx.symbolic_trace(module)), {"input": x.shape}
    assumed = " ".join(gw.loads(text, shapes=shapes).notes)
    remaining = " ".join(agree(text, [x], module(x), shapes=shapes, attributes={"0": options}).notes)
    assert all(name in assumed and name not in remaining for name in options)
    with pytest.raises(gw.Error, match="calls no module"):
        gw.loads(text, shapes=shapes, attributes={"1": options})


def test_a_joint_graph_of_pytorch_2_0():
    leaves = "n: Sym(s0), a: f32[s0, 3], b: f32[], unused, g: f32[s0, 3],"
    text = f"""class joint_helper(torch.nn.Module):
        def forward(self, primals, tangents):
            {leaves} = fx_pytree.tree_flatten_spec([primals, tangents], self._in_spec)
            mul: f32[s0, 3] = torch.ops.aten.mul.Tensor(a, b);  a = None
            mul_1: f32[s0, 3] = torch.ops.aten.mul.Tensor(g, b);  g = b = None
            return pytree.tree_unflatten([mul, None, mul_1, None], self._out_spec)"""
    a, b, g = tensor(2, 3), torch.tensor(3.0), tensor(2, 3, seed=1)
    agree(text, [a, b, g], [a * b, g * b])


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"padding_idx": -1, "scale_grad_by_freq": True}])
def test_an_embedding_keeps_the_options_that_change_its_gradient(options):
    layer, ids = nn.Embedding(4, 3, **options), torch.tensor([1, 3, 0, 0, 2])
    layer(ids).sum().backward()
    weight = layer.weight.detach().numpy()
    for module, name in ((layer, "weight"), (nn.Sequential(layer), "0.weight")):
        text = str(torch.fx.symbolic_trace(module))
        graph = gw.loads(text, shapes={"input": ((5,), "int64")}, weights={name: weight})
        np.testing.assert_allclose(gw.interpret(gw.grad(graph, name), ids.numpy())[-1], layer.weight.grad)
