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


def check(operation, expected, **arguments):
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
    for found, wanted in zip(gw.interpret(graph, inputs), expected, strict=True):
        assert_close(found, wanted)


def tensor(*shape, seed=0):
    return torch.tensor(normal(*shape, seed=seed))


x, y, image, index = tensor(*ROWS) * 4, tensor(*ROWS, seed=1), tensor(*IMAGE), torch.tensor(INDEX)
kernel, gamma, beta = tensor(4, 2, 3, 2), tensor(4), tensor(4, seed=1)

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
    (
        "constexpr_blockwise_shift_scale",
        torch.tensor([[0.0, 2, 0.5, 1]]),
        {"data": [[1, 2, 3, 4]], "scale": [[2.0, 0.5]], "offset": [[1, 2]]},
    ),
]


@pytest.mark.parametrize(("operation", "expected", "arguments"), CASES, ids=[case[0] for case in CASES])
def test_against_pytorch(operation, expected, arguments):
    check(operation, expected, **arguments)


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
