"""Packages that coremltools makes from PyTorch modules and from its own builder."""

import coremltools as ct
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from coremltools.optimize import coreml as compression
from torch import nn

import graphweld as gw
from tests.graphs import assert_close, normal
from tests.passes.checking import assert_narrow

pytestmark = pytest.mark.filterwarnings("ignore")
exhaustive = pytest.mark.exhaustive
IOS15, IOS16, IOS17, IOS18 = ct.target.iOS15, ct.target.iOS16, ct.target.iOS17, ct.target.iOS18


def convert(source, target=IOS18, half=False, **options):
    precision = ct.precision.FLOAT16 if half else ct.precision.FLOAT32
    return ct.convert(
        source, minimum_deployment_target=target, compute_precision=precision, skip_model_load=True, **options
    )


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(model, **options):
        model.save(str(tmp_path / "m.mlpackage"))
        return gw.load(tmp_path / "m.mlpackage", **options)

    torch.manual_seed(0)
    return saved_and_loaded


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish(), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(8, 4, 2, 2), nn.PReLU(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)),
    )


def recurrent(kind, **options):
    return lambda: Function(lambda x, layer: layer(x)[0], kind(6, 5, batch_first=True, **options))


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)


def decoder():
    def forward(x, norm, project, out):
        batch, length, _ = x.shape
        q, k, v = project(norm(x)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        q = q * torch.arange(length)[:, None].float().cos()
        y = F.scaled_dot_product_attention(q, k, v, torch.ones(length, length).tril() > 0)
        return (x + out(y.transpose(1, 2).reshape(batch, length, 16)))[:, -1]

    return Function(forward, nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16))


# name: (the module, its input's shape, the axes that vary)
MODULES = {
    "convolutional": (convolutional, (2, 3, 20, 24), (0, 2, 3)),
    "lstm": (recurrent(nn.LSTM, num_layers=2, bidirectional=True), (2, 7, 6), (0, 1)),
    "gru": (recurrent(nn.GRU), (2, 7, 6), (1,)),
    "rnn": (recurrent(nn.RNN), (2, 7, 6), (1,)),
    "encoder": (encoder, (2, 7, 16), (1,)),
    "decoder": (decoder, (2, 7, 16), (0, 1)),
}
QUICK = {(name, IOS18, True, True) for name in ("convolutional", "gru", "decoder")}
SETTINGS = [(IOS15, False, False), (IOS16, False, True), (IOS17, True, False), (IOS18, True, True)]
# With NumPy 2.4, coremltools fails on a trace that reads a fixed size, as attention does. Those models are exported.
CASES = [
    (name, target, half, flexible)
    for name in MODULES
    for target, half, flexible in SETTINGS
    if name != "encoder" and (flexible or name != "decoder")
]


@pytest.mark.parametrize(
    ("name", "target", "half", "flexible"), [pytest.param(*c, marks=() if c in QUICK else exhaustive) for c in CASES]
)
def test_against_pytorch(load, name, target, half, flexible):
    make, shape, axes = MODULES[name]
    module, axes = make().eval(), axes if flexible else ()
    sizes = [ct.RangeDim(1, 64, size) if axis in axes else size for axis, size in enumerate(shape)]
    traced = torch.jit.trace(module, torch.zeros(shape), check_trace=False)
    model = gw.compile(load(convert(traced, target, half, inputs=[ct.TensorType("x", sizes, np.float32)])), threads=1)
    for more in (0, 5):
        x = normal(*(size + more * (axis in axes) for axis, size in enumerate(shape)))
        assert_close(np.float32(model(x)[0]), module(torch.tensor(x)).detach().numpy(), 1e-2 if half else 1e-4)


@exhaustive
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", ["convolutional", "encoder", "decoder"])
def test_exported_against_pytorch(load, name, half):
    make, shape, _ = MODULES[name]
    module, x = make().eval(), torch.randn(shape)
    program = torch.export.export(module, (x,)).run_decompositions({})
    graph = load(convert(program, half=half))
    found = gw.compile(graph, threads=1)(x)[0]
    assert_close(np.float32(found), module(x).detach().numpy(), 1e-2 if half else 1e-4)


def test_enumerated_shapes(load):
    module, shapes = nn.Conv1d(2, 3, 3).eval(), [(1, 2, 5), (1, 2, 9)]
    inputs = [ct.TensorType("x", ct.EnumeratedShapes(shapes))]
    model = gw.compile(load(convert(torch.jit.trace(module, torch.zeros(shapes[0])), inputs=inputs)), threads=1)
    for x in map(torch.randn, shapes):
        assert_close(model(x)[0], module(x).detach().numpy())


class Cached(nn.Module):
    """Attention over a cache. As in converted language models, the mask's width says how much of it is filled."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(1, 2, 16, 8))

    def forward(self, x, mask):
        end = mask.shape[-1]
        self.cache[:, :, end - x.shape[2] : end] = self.project(x)
        past = self.cache[:, :, :end]
        return F.scaled_dot_product_attention(x, past, past, mask)


def test_a_cache_in_state(load):
    module, fresh, filled = Cached().eval().requires_grad_(False), ct.RangeDim(1, 16), ct.RangeDim(1, 16)
    traced = torch.jit.trace(module, (torch.zeros(1, 2, 2, 8), torch.zeros(2, 5)), check_trace=False)
    inputs = [ct.TensorType("x", (1, 2, fresh, 8), np.float32), ct.TensorType("mask", (fresh, filled), np.float32)]
    states = [ct.StateType(ct.TensorType(shape=(1, 2, 16, 8)), name="cache")]
    model = gw.compile(load(convert(traced, half=True, inputs=inputs, states=states)), threads=1)
    cache = np.float16(module.cache.zero_().numpy())
    for count, end in ((4, 4), (1, 5), (2, 7)):
        x, mask = torch.randn(1, 2, count, 8), torch.randn(count, end)
        assert_close(np.float32(model({"x": x, "mask": mask, "cache": cache})[0]), module(x, mask).numpy(), 1e-2)
        assert_close(np.float32(cache), module.cache.numpy(), 1e-2)


def test_a_loop_around_a_branch(load):
    @mb.program([mb.TensorSpec((3,))], opset_version=IOS17)
    def program(x):
        def grow(y):
            is_small = mb.less(x=mb.reduce_sum(x=y), y=20.0)
            return (mb.cond(pred=is_small, _true_fn=lambda: mb.mul(x=y, y=2.0), _false_fn=lambda: mb.add(x=y, y=x)),)

        return mb.while_loop(_cond=lambda y: mb.less(x=mb.reduce_sum(x=y), y=40.0), _body=grow, loop_vars=(x,))

    model = gw.compile(load(convert(program)), threads=1)
    assert model(np.float32([1, 2, 3]))[0].tolist() == [7, 14, 21]
    assert model(np.float32([0, 0, 50]))[0].tolist() == [0, 0, 50]


def test_several_functions(tmp_path):
    modules, x, functions = (
        {"narrow": nn.Linear(8, 3), "wide": nn.Linear(8, 30)},
        torch.randn(2, 8),
        ct.utils.MultiFunctionDescriptor(),
    )
    for name, module in modules.items():
        path = str(tmp_path / f"{name}.mlpackage")
        convert(torch.jit.trace(module.eval(), x), inputs=[ct.TensorType("x", x.shape)]).save(path)
        functions.add_function(path, "main", name)
    functions.default_function_name = "wide"
    ct.utils.save_multifunction(functions, path := str(tmp_path / "both.mlpackage"))
    for chosen in (None, "narrow"):
        assert_close(gw.interpret(gw.load(path, function=chosen), x)[0], modules[chosen or "wide"](x).detach().numpy())
    with pytest.raises(gw.InputError, match="narrow, wide"):
        gw.load(path, function="main")


def test_an_image_classifier_gives_its_probabilities(load):
    module, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 2), nn.Softmax(1)).eval(), torch.rand(1, 3, 4, 4)
    image = ct.ImageType("x", x.shape, 1 / 255, color_layout=ct.colorlayout.BGR)
    options = {"inputs": [image], "classifier_config": ct.ClassifierConfig(["a", "b"])}
    graph = load(convert(torch.jit.trace(module, x), **options))
    assert list(graph.outputs) == ["classLabel_probs"] and "classLabel is left out" in graph.notes[1]
    assert "x is an image" in graph.notes[0] and "BGR" in graph.notes[0]
    assert_close(gw.interpret(graph, x * 255)[0], module(x).detach().numpy())


def prune(model):
    config = compression.OpMagnitudePrunerConfig(target_sparsity=0.6, weight_threshold=0)
    return compression.prune_weights(model, compression.OptimizationConfig(config))


def palettise(bits, joint=False, **options):
    config = compression.OpPalettizerConfig(mode="uniform", nbits=bits, weight_threshold=0, **options)
    return lambda model: compression.palettize_weights(model, compression.OptimizationConfig(config), joint)


def quantise(dtype, joint=False, **options):
    config = compression.OpLinearQuantizerConfig(mode="linear", dtype=dtype, weight_threshold=0, **options)
    return lambda model: compression.linear_quantize_weights(model, compression.OptimizationConfig(config), joint)


GROUPS, BLOCKS = {"granularity": "per_grouped_channel", "group_size": 4}, {"granularity": "per_block", "block_size": 5}
COMPRESSIONS = {
    **{f"old palette {bits}": (IOS16, palettise(bits)) for bits in (1, 2, 4, 6, 8)},
    **{f"palette {bits}": (IOS18, palettise(bits, **GROUPS)) for bits in (1, 2, 3, 4, 6, 8)},
    **{f"old {dtype}": (IOS16, quantise(dtype)) for dtype in ("int8", "uint8")},
    **{dtype: (IOS18, quantise(dtype, **BLOCKS)) for dtype in ("int4", "uint4", "int8")},
    "old sparse": (IOS16, prune),
    "sparse": (IOS18, prune),
    "sparse palette": (IOS18, prune, palettise(3, joint=True)),
    "sparse int4": (IOS18, prune, quantise("int4", joint=True)),
    "quantised palette": (IOS18, palettise(4), quantise("int8", joint=True, granularity="per_tensor")),
}


@pytest.mark.parametrize("name", COMPRESSIONS)
def test_compressed_weights_are_what_coremltools_expands_them_to(load, name, tmp_path, monkeypatch):
    monkeypatch.setattr("graphweld.formats.mil.operations.compression._BAND", 80)
    target, *steps = COMPRESSIONS[name]
    program = mb.program([mb.TensorSpec((15, 15))], opset_version=target)
    model = convert(program(lambda x: mb.matmul(x=x, y=normal(12, 15), transpose_y=True)), target)
    for step in steps:
        model = step(model)
    (dense,) = compression.get_weights_metadata(compression.decompress_weights(model), 100).values()
    assert not np.array_equal(dense.val, normal(12, 15))
    graph, identity = load(model), np.eye(15, dtype=np.float32)
    assert_close(gw.interpret(graph, identity)[0], dense.val.T)
    for suffix in (".onnx", ".mlpackage"):
        gw.save(graph, tmp_path / f"copy{suffix}")
        assert_close(gw.interpret(gw.load(tmp_path / f"copy{suffix}"), identity)[0], dense.val.T)


@pytest.mark.parametrize(
    ("layer", "target", "step", "products"),
    [
        ("linear", IOS16, quantise("int8"), "bytes"),
        ("conv", IOS18, quantise("uint8"), "bytes"),
        ("linear", IOS18, quantise("int4"), "blocks"),
        ("linear", IOS18, quantise("int8", granularity="per_block", block_size=32), "blocks"),
        ("conv", IOS18, quantise("int4", granularity="per_block", block_size=32), "blocks"),
        ("linear", IOS18, quantise("uint4", granularity="per_block", block_size=(2, 64)), "blocks"),
        ("embedding", IOS18, quantise("int4", granularity="per_block", block_size=32), ""),
        ("linear", IOS16, palettise(4), "blocks"),
        ("linear", IOS18, palettise(8), "blocks"),
        ("linear", IOS18, palettise(2, **GROUPS), "blocks"),
        ("conv", IOS18, palettise(4, granularity="per_grouped_channel", group_size=16), "blocks"),
        ("linear", IOS18, palettise(4, granularity="per_grouped_channel", group_size=64, channel_axis=1), "blocks"),
        ("embedding", IOS18, palettise(4, **GROUPS), ""),
    ],
)
@pytest.mark.parametrize("half", [pytest.param(False, marks=exhaustive), True])
def test_compressed_weights_stay_narrow(load, tmp_path, layer, target, step, products, half):
    weight, x = normal(192, 512), np.int32([5, 191, 0]) if layer == "embedding" else normal(3, 512)
    build = {
        "linear": lambda x: mb.linear(x=x, weight=weight),
        "conv": lambda x: mb.conv(x=x, weight=weight[..., None, None]),
        "embedding": lambda x: mb.gather(x=weight, indices=x),
    }[layer]
    shaped = (lambda rows: rows.T[None, :, None].copy()) if layer == "conv" else (lambda rows: rows)
    spec = mb.TensorSpec(shaped(x).shape, types.int32 if layer == "embedding" else types.fp32)
    model = step(convert(mb.program([spec], opset_version=target)(build), target, half))
    (dense,) = compression.get_weights_metadata(compression.decompress_weights(model), 1000).values()
    dense = dense.val.reshape(weight.shape).astype(np.float32)
    graph, expected = load(model), dense[x] if layer == "embedding" else x @ dense.T
    stored = next(tmp_path.rglob("weight.bin")).stat().st_size
    assert_narrow(graph, stored, products, [shaped(x)], [shaped(expected)], 3e-3 if half else 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_palette_of_vectors_with_indices_inside_the_program(load, axis):
    indices, lut = np.array([[0, 3, 1], [2, 2, 0]], types.np_uint2_dtype), normal(1, 1, 4, 2)
    expected = np.block([[np.expand_dims(lut[0, 0, at], 1 - axis) for at in row] for row in indices])

    @mb.program([mb.TensorSpec(expected.shape)], opset_version=IOS18)
    def program(x):
        return mb.mul(x=x, y=mb.constexpr_lut_to_dense(indices=indices, lut=lut, vector_axis=axis))

    assert_close(gw.interpret(load(convert(program)), np.ones_like(expected))[0], expected)


def test_a_loop_over_lists(load):
    @mb.program(input_specs=[mb.TensorSpec((3, 2))], opset_version=IOS18)
    def program(x):
        places = np.int32([0, 1, 2])
        rows = mb.list_scatter(ls=mb.make_list(init_length=3, elem_shape=(2,)), indices=places, value=x)

        def step(at, sums):
            total = mb.add(x=mb.list_read(ls=sums, index=mb.sub(x=at, y=1)), y=mb.list_read(ls=sums, index=at))
            return mb.add(x=at, y=1), mb.list_write(ls=sums, index=at, value=total)

        def goes_on(at, sums):
            return mb.less(x=at, y=mb.list_length(ls=sums))

        return mb.list_gather(ls=mb.while_loop(_cond=goes_on, _body=step, loop_vars=(1, rows))[1], indices=places)

    x = normal(3, 2)
    assert_close(gw.compile(load(convert(program)), threads=1)(x)[0], x.cumsum(0))


@pytest.mark.parametrize("shape", [(ct.RangeDim(1, 4), 2), ct.EnumeratedShapes([(1, 2), (4, 2)])])
def test_declared_sizes_are_noted(load, shape):
    graph = load(convert(torch.jit.trace(nn.Tanh(), torch.ones(1, 2)), inputs=[ct.TensorType("x", shape)]))
    assert "allows x only some shapes, by default 1x2" in graph.notes[0]
