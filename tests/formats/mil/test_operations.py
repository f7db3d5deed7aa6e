import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphweld as gw
from tests.graphs import assert_close, normal

IMAGE, ROWS = (2, 4, 7, 6), (3, 5)
INDEX = np.int32([[4, 0], [-1, 1], [2, -5]])


def type_of(array):
    return f"tensor<{array.dtype.name.replace('float', 'fp')}, {list(array.shape)}>"


def literal(value):
    if isinstance(value, str):
        return f'string("{value}")'
    array = np.asarray(value)
    return f"{type_of(array.astype({'f': 'float32', 'i': 'int32', 'b': bool}[array.dtype.kind]))}({str(value).lower()})"


def check(operation, expected, run=gw.interpret, **arguments):
    """Arrays become inputs, tuples of arrays too, and the rest become literals."""
    expected = [y.detach().numpy() for y in (expected if isinstance(expected, tuple) else [expected])]
    inputs = {}

    def spell(key, value):
        if isinstance(value, tuple):
            return f"({', '.join(spell(f'{key}{at}', item) for at, item in enumerate(value))})"
        if not isinstance(value, torch.Tensor):
            return literal(value)
        inputs[key] = value.detach().numpy()
        return key

    call = ", ".join(f"{key} = {spell(key, value)}" for key, value in arguments.items())
    results = ", ".join(f"{type_of(y)} out{at}" for at, y in enumerate(expected))
    graph = gw.loads(
        f"func main<ios18>({', '.join(f'{type_of(x)} {name}' for name, x in inputs.items())}) {{\n"
        f"{results} = {operation}({call});\n}} -> ({', '.join(f'out{at}' for at in range(len(expected)))});"
    )
    for found, wanted in zip(run(graph, inputs), expected, strict=True):
        assert_close(found, wanted)


def tensor(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed))


x, y, image, index = tensor(*ROWS) * 4, tensor(*ROWS, seed=1), tensor(*IMAGE), torch.tensor(INDEX)
kernel, gamma, beta = tensor(4, 2, 3, 2), tensor(4), tensor(4, seed=1)
square = tensor(2, 3, 4, 4)
tiles = torch.cat([square[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)


def sizes(*values):
    return torch.tensor(values).int()


CASES = [
    *((name, getattr(F, name)(x), {"x": x}) for name in ("relu6", "silu", "softplus", "softsign", "gelu", "elu")),
    *((name, getattr(torch, name)(x), {"x": x}) for name in ("exp2", "square", "sign", "atan", "round")),
    ("gelu", F.gelu(x, approximate="tanh"), {"x": x, "mode": "TANH_APPROXIMATION"}),
    ("sigmoid_hard", F.hardsigmoid(x), {"x": x, "alpha": 1 / 6}),
    ("leaky_relu", F.leaky_relu(x), {"x": x}),
    ("prelu", F.prelu(image, gamma), {"x": image, "alpha": gamma}),
    ("rsqrt", (x.abs() + 0.5).rsqrt(), {"x": x.abs(), "epsilon": 0.5}),
    ("floor_div", index // 3, {"x": index, "y": 3}),
    ("mod", x % y, {"x": x, "y": y}),
    ("clip", x.clamp(-1, 2), {"x": x, "alpha": -1.0, "beta": 2.0}),
    ("select", x.where(x > y, y), {"cond": x > y, "a": x, "b": y}),
    ("reduce_log_sum_exp", (x * 99).logsumexp(1), {"x": x * 99, "axes": [1]}),
    ("reduce_l2_norm", x.norm(dim=0, keepdim=True), {"x": x, "axes": [0], "keep_dims": True}),
    ("reduce_mean", x.mean(), {"x": x}),
    ("reduce_argmin", x.argmin(1).int(), {"x": x}),
    ("cumsum", x.sum(1, True) - x.cumsum(1), {"x": x, "axis": 1, "exclusive": True, "reverse": True}),
    ("topk", (x.topk(2).values, x.topk(2).indices.int()), {"x": x, "k": 2}),
    ("argsort", x.argsort(descending=True).int(), {"x": x}),
    ("reshape", image.reshape(8, 7, 6), {"x": image, "shape": [-1, 0, 0]}),
    ("concat", torch.stack([x, y], 2).flatten(1), {"values": (x, y), "axis": -1, "interleave": True}),
    ("split", image.chunk(2, 1), {"x": image, "axis": 1, "num_splits": 2}),
    (
        "slice_by_index",
        x[-1, 1::2],
        {
            "x": x,
            "begin": [-1, 1],
            "end": [0, 0],
            "stride": [1, 2],
            "end_mask": [False, True],
            "squeeze_mask": [True, False],
        },
    ),
    ("slice_by_size", x[1:, 2:4], {"x": x, "begin": [1, 2], "size": [-1, 2]}),
    ("pad", F.pad(x, (2, 1), "reflect"), {"x": x, "pad": [2, 1], "mode": "reflect"}),
    ("pad", F.pad(x, (0, 2, 1, 0), value=3), {"x": x, "pad": [1, 0, 0, 2], "constant_val": 3.0}),
    ("pixel_shuffle", F.pixel_shuffle(image, 2), {"x": image, "upscale_factor": 2}),
    ("gather", x[:, index], {"x": x, "indices": index, "axis": 1}),
    ("gather", x.gather(1, index.long() % 5), {"x": x, "indices": index, "axis": 1, "batch_dims": 1}),
    ("gather_along_axis", x.gather(1, index.long() % 5), {"x": x, "indices": index, "axis": 1}),
    ("gather_nd", image[0, 0][index[:, 0], index[:, 1]], {"x": image[0, 0], "indices": index}),
    ("range_1d", torch.arange(7, 0, -3).int(), {"start": 7, "end": 0, "step": -3}),
    ("fill", torch.full((2, 3), 1.5), {"shape": [2, 3], "value": 1.5}),
    ("matmul", x.T @ y, {"x": x, "y": y, "transpose_x": True}),
    (
        "scaled_dot_product_attention",
        F.scaled_dot_product_attention(x, y, x, is_causal=True),
        {"query": x, "key": y, "value": x, "attn_mask": torch.ones(3, 3).tril().bool()},
    ),
    (
        "conv",
        F.conv2d(F.pad(image, (0, 1, 1, 1)), kernel, beta, groups=2),
        {"x": image, "weight": kernel, "bias": beta, "groups": 2, "pad_type": "same"},
    ),
    (
        "conv",
        F.conv2d(F.pad(image, (3, 0, 1, 2)), kernel, stride=2, groups=2),
        {"x": image, "weight": kernel, "groups": 2, "strides": [2, 2], "pad_type": "custom", "pad": [1, 2, 3, 0]},
    ),
    (
        "conv_transpose",
        F.conv_transpose2d(image, kernel, stride=2, output_padding=(1, 0)),
        {"x": image, "weight": kernel, "strides": [2, 2], "output_shape": [2, 2, 16, 12]},
    ),
    (
        "avg_pool",
        F.avg_pool2d(image, 3, 1, 1),
        {"x": image, "kernel_sizes": [3, 3], "pad_type": "custom", "pad": [1, 1, 1, 1]},
    ),
    (
        "max_pool",
        F.max_pool2d(image, 2, ceil_mode=True),
        {"x": image, "kernel_sizes": [2, 2], "strides": [2, 2], "pad_type": "valid", "ceil_mode": True},
    ),
    ("layer_norm", F.layer_norm(x, (5,), y[0], y[1]), {"x": x, "axes": [-1], "gamma": y[0], "beta": y[1]}),
    ("instance_norm", F.instance_norm(image, weight=gamma, bias=beta), {"x": image, "gamma": gamma, "beta": beta}),
    ("batch_norm", F.batch_norm(image, beta, gamma.exp()), {"x": image, "mean": beta, "variance": gamma.exp()}),
    ("upsample_nearest_neighbor", F.interpolate(image, (14, 6)), {"x": image, "scale_factor_height": 2}),
    (
        "upsample_bilinear",
        F.interpolate(image, (7, 18), mode="bilinear"),
        {"x": image, "scale_factor_width": 3, "align_corners": False},
    ),
    *((name, getattr(torch, name)(y.tanh()), {"x": y.tanh()}) for name in ("asin", "acos", "sinh", "cosh", "atanh")),
    ("clamped_relu", F.leaky_relu(x, 0.5).clamp(max=2), {"x": x, "alpha": 0.5, "beta": 2.0}),
    ("thresholded_relu", F.threshold(x, 1, 0), {"x": x}),
    ("scaled_tanh", 2 * (x / 4).tanh(), {"x": x, "alpha": 2.0, "beta": 0.25}),
    ("softplus_parametric", y[0] * F.softplus(y[1] * x), {"x": x, "alpha": y[0], "beta": y[1]}),
    ("l2_norm", F.normalize(image.flatten(1)).view_as(image), {"x": image}),
    ("l2_pool", F.lp_pool2d(image, 2, 2, 1), {"x": image, "kernel_sizes": [2, 2], "pad_type": "valid"}),
    ("local_response_norm", F.local_response_norm(image, 2, 0.5), {"x": image, "size": 2, "alpha": 0.5}),
    ("band_part", x.triu(-1).tril(2), {"x": x, "lower": 1, "upper": 2}),
    ("crop", image[..., 1:-2, 3:], {"x": image, "crop_height": [1, 2], "crop_width": [3, 0]}),
    ("pixel_unshuffle", F.pixel_unshuffle(square, 2), {"x": square, "downscale_factor": 2}),
    ("space_to_depth", tiles, {"x": square, "block_size": 2}),
    ("depth_to_space", square, {"x": tiles, "block_size": 2}),
    (
        "reshape_like",
        x.view(5, 3),
        {"x": x, "ref_tensors": (y, y), "begins": (1, 0), "ends": (0, 1), "end_masks": (True, False)},
    ),
    ("sliding_windows", x.unfold(1, 3, 2), {"x": x, "axis": -1, "size": 3, "stride": 2}),
    (
        "reverse_sequence",
        torch.stack([x[0, [1, 0, 2, 3, 4]], x[1].flip(0), x[2]]),
        {"x": x, "lengths": [2, 5, 0], "seq_axis": 1},
    ),
    (
        "one_hot",
        F.one_hot(index.long() % 5).movedim(2, 1).int(),
        {"indices": index % 5, "one_hot_vector_size": 5, "axis": 1},
    ),
    ("non_zero", image.relu().nonzero().int(), {"x": image.relu()}),
    (
        "scatter",
        x.index_add(1, torch.tensor([4, 0, 4]), y[:, :3]),
        {"data": x, "indices": [4, 0, -1], "updates": y[:, :3], "axis": 1},
    ),
    (
        "scatter_along_axis",
        x.scatter_reduce(1, index.long() % 5, y[:, :2], "amax"),
        {"data": x, "indices": index, "updates": y[:, :2], "axis": 1, "mode": "max"},
    ),
    (
        "scatter_nd",
        torch.stack([x[0] / y[1], x[1], x[2] / y[0]]),
        {"data": x, "indices": [[2], [0]], "updates": y[:2], "mode": "div"},
    ),
    (
        "slice_update",
        x.slice_scatter(y[:, :2], 1, 1, 5, 2),
        {"x": x, "update": y[:, :2], "begin": [0, 1], "end": [3, 5], "stride": [1, 2]},
    ),
    (
        "slice_update",
        x.select_scatter(y[0], 0, 2),
        {"x": x, "update": y[0], "begin": [-1, 0], "end": [0, 5], "squeeze_mask": [True, False]},
    ),
    (
        "slice_update",
        x.slice_scatter(y[:1], 0, 1, 2),
        {"x": x, "update": y[:1], "begin": sizes(1, 0), "end": sizes(-1, 9)},
    ),
    ("slice_by_index", x[-2:9, 1:-1], {"x": x, "begin": sizes(-2, 1), "end": sizes(9, -1)}),
    ("slice_by_size", x[1:3, 2:], {"x": x, "begin": sizes(1, -3), "size": [2, -1]}),
    ("range_1d", torch.arange(7, 0, -3).int(), {"start": 7, "end": sizes(0)[0], "step": -3}),
    ("fill", torch.full((2, 3), 1.5), {"shape": sizes(2, 3), "value": 1.5}),
    (
        "einsum",
        torch.einsum("nchw,nwhu->nchu", image, image.movedim(3, 1).mT),
        {"values": (image, image.movedim(3, 1).mT), "equation": "abcd,adce->abce"},
    ),
    (
        "conv_transpose",
        F.conv_transpose2d(image, kernel, stride=2)[..., :14, :],
        {"x": image, "weight": kernel, "strides": [2, 2], "pad_type": "same"},
    ),
    (
        "resize_nearest_neighbor",
        F.interpolate(image, (10, 4)),
        {"x": image, "target_size_height": 10, "target_size_width": 4},
    ),
    (
        "resize",
        F.interpolate(image, (7, 9), mode="bilinear", align_corners=True),
        {"x": image, "shape": [1, 0, 9], "resized_dims": 2, "sampling_mode": "STRICT_ALIGN_CORNERS"},
    ),
    (
        "resize_bilinear",
        torch.tensor([[[0.125, 0.375, 0.625, 0.875]]]),
        {"x": [[[0.0, 1.0]]], "target_size_width": 4, "sampling_mode": "OFFSET_CORNERS"},
    ),
    ("resize_bilinear", torch.tensor([[[0.5]]]), {"x": [[[0.0, 1.0]]], "sampling_mode": "ALIGN_CORNERS"}),
    (
        "quantize",
        torch.quantize_per_tensor(x, 0.03, 9, torch.qint8).int_repr(),
        {"input": x, "scale": 0.03, "zero_point": 9, "output_dtype": "int8"},
    ),
    (
        "dequantize",
        (index - 1) * y[:, :1],
        {"input": index.char(), "scale": y[:, 0], "zero_point": [1, 1, 1], "axis": 0},
    ),
    (
        "constexpr_blockwise_shift_scale",
        torch.tensor([[0.0, 2, 0.5, 1]]),
        {"data": [[1, 2, 3, 4]], "scale": [[2.0, 0.5]], "offset": [[1, 2]]},
    ),
]


@pytest.mark.parametrize(("operation", "expected", "arguments"), CASES, ids=[case[0] for case in CASES])
def test_against_pytorch(operation, expected, arguments):
    check(operation, expected, **arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("operation", "expected", "arguments"), CASES, ids=[case[0] for case in CASES])
def test_compiled_against_pytorch(operation, expected, arguments):
    check(operation, expected, lambda graph, inputs: gw.compile(graph, threads=1)(inputs), **arguments)


@pytest.mark.parametrize(
    ("mode", "theirs", "ours", "corners"),
    [
        ("bilinear", "zeros", "constant", False),
        ("nearest", "border", "border", True),
        ("bilinear", "reflection", "reflection", True),
        ("bilinear", "reflection", "symmetric", False),
    ],
)
def test_resample(mode, theirs, ours, corners):
    grid = tensor(2, 3, 5, 2) * 2
    options = {"padding_value": 0.0, "coordinates_mode": "normalized_minus_one_to_one", "align_corners": corners}
    expected = F.grid_sample(image, grid, mode, theirs, corners)
    check("resample", expected, x=image, coordinates=grid, sampling_mode=mode, padding_mode=ours, **options)


def test_space_and_batch():
    padded = F.pad(image, (0, 3, 1, 0))
    batches = torch.cat([padded[..., row::2, column::3] for row in range(2) for column in range(3)])
    check("space_to_batch", batches, x=image, block_shape=[2, 3], paddings=[[1, 0], [0, 3]])
    check("batch_to_space", image, x=batches, block_shape=[2, 3], crops=[[1, 0], [0, 3]])


@pytest.mark.parametrize(("per_class", "kept"), [(False, [1, 2, -1, -1, -1]), (True, [1, 0, 2, -1, -1])])
def test_non_maximum_suppression(per_class, kept):
    boxes = torch.tensor([[[0, 0, 4, 4], [0.5, 0, 4, 4], [3, 0, 4, 4], [9, 9, 1, 1]]])  # the first two overlap by 7/9
    scores, places = torch.tensor([[[0.8, 0], [0, 0.9], [0.7, 0], [0.1, 0]]]), sizes(kept)
    rows = [F.pad(table, (0, 0, 0, 1))[:, kept] for table in (boxes, scores)]
    options = {"iou_threshold": 0.5, "per_class_suppression": per_class}
    expected = *rows, places, (places >= 0).sum(1).int()
    check("non_maximum_suppression", expected, boxes=boxes, scores=scores, max_boxes=5, score_threshold=0.2, **options)
    expected = *(table[:, :2].mT for table in rows), places[:, :2]
    check("non_maximum_suppression", expected, boxes=boxes.mT, scores=scores.mT, max_boxes=2, **options)


def test_rnn_in_reverse():
    module, steps, h = torch.nn.RNN(5, 3), tensor(4, 2, 5), tensor(2, 3)
    output, final = module(steps.flip(0), h[None])
    weights = {"weight_ih": module.weight_ih_l0, "weight_hh": module.weight_hh_l0}
    bias = module.bias_ih_l0 + module.bias_hh_l0
    check(
        "rnn", (output, final[0]), x=steps, initial_h=h, bias=bias, direction="reverse", output_sequence=True, **weights
    )


@pytest.mark.parametrize("reset_after", [False, True])
def test_gru(reset_after):
    module, steps, h = torch.nn.GRU(5, 3), tensor(1, 2, 5), tensor(2, 3)
    final = module(steps, h[None])[1]
    w, u, b, c = (parameter.chunk(3) for parameter in module.parameters())
    if not reset_after:
        r, z = (torch.sigmoid(steps @ w[at].T + h @ u[at].T + b[at] + c[at]) for at in (0, 1))
        final = (1 - z) * torch.tanh(steps @ w[2].T + (r * h) @ u[2].T + b[2] + c[2]) + z * h
    names = "weight_ih", "weight_hh", "input_bias", "bias"
    weights = {name: torch.cat([r, o, z]) for name, (r, z, o) in zip(names, (w, u, b, c))}
    check("gru", (final, final[0]), x=steps, initial_h=h, reset_after=reset_after, **weights)


def test_lstm_with_peepholes_and_a_clip():
    steps, h, c, w, u, peek = (
        tensor(1, 2, 5),
        tensor(2, 3),
        tensor(2, 3, seed=1),
        tensor(12, 5),
        tensor(12, 3),
        tensor(3, 3),
    )
    i, f, o, z = (steps[0] @ w.T + h @ u.T).chunk(4, 1)
    cell = ((f + peek[1] * c).sigmoid() * c + (i + peek[0] * c).sigmoid() * z.tanh()).clamp(-0.5, 0.5)
    output = (o + peek[2] * cell).sigmoid() * cell.tanh()
    weights = {"weight_ih": w, "weight_hh": u, "peephole": peek.flatten()}
    check("lstm", (output[None], output, cell), x=steps, initial_h=h, initial_c=c, clip=0.5, **weights)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_lstm(direction):
    torch.manual_seed(0)
    sides = {"": "", "_back": "_reverse"} if direction == "bidirectional" else {"": ""}
    module = torch.nn.LSTM(5, 3, bidirectional=len(sides) == 2)
    steps, h, c = tensor(4, 2, 5), tensor(len(sides), 2, 3), tensor(len(sides), 2, 3, seed=1)
    output, finals = module(steps, (h, c))

    def reordered(name):
        i, f, z, o = getattr(module, name).chunk(4)
        return torch.cat([i, f, o, z])

    weights = {}
    for ours, theirs in sides.items():
        weights |= {f"weight_{part}{ours}": reordered(f"weight_{part}_l0{theirs}") for part in ("ih", "hh")}
        weights[f"bias{ours}"] = reordered(f"bias_ih_l0{theirs}") + reordered(f"bias_hh_l0{theirs}")
    states = {"initial_h": torch.cat(list(h), 1), "initial_c": torch.cat(list(c), 1)}
    expected = output, *(torch.cat(list(final), 1) for final in finals)
    check("lstm", expected, x=steps, direction=direction, output_sequence=True, **states, **weights)


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(gw.RunError, match="out of range"):
        check("gather", x[0], x=x, indices=torch.tensor(-4).int())


def test_the_slope_of_elu_is_finite_far_from_zero():
    signature = "tensor<fp32, [3]>"
    graph = gw.loads(f"func main<ios18>({signature} x) {{\n{signature} y = elu(x = x);\n}} -> (y);")
    _, slope = gw.interpret(gw.grad(graph, wrt=["x"]), np.float32([-1, 0, 200]))
    assert_close(slope, np.float32([np.exp(-1), 1, 1]))


def test_affine():
    matrices = tensor(2, 2, 3)
    expected = F.grid_sample(image, F.affine_grid(matrices, (2, 4, 5, 3), align_corners=True), align_corners=True)
    sampling = {"sampling_mode": "bilinear", "padding_mode": "constant", "padding_value": 0.0, "align_corners": True}
    grid = {"output_height": 5, "output_width": 3, "coordinates_mode": "normalized_minus_one_to_one"}
    check("affine", expected, x=image, transform_matrix=matrices.flatten(1), **sampling, **grid)
