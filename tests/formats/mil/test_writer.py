"""MIL text and packages: read back by graphweld, and loaded and typed by coremltools."""

import re

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil.frontend.milproto.load import load as load_program

import graphweld as gw
from graphweld import ops
from graphweld.ir import Graph, TensorType, dims, symbol
from graphweld.ir.types import BOOL, F16, F32, FLOATS, I8, I16, I32, I64, U8, U16
from graphweld.passes.mixed_precision import to_half
from tests.graphs import all_samples, assert_close, normal, sample_graph, shared, trace, writing

pytestmark = pytest.mark.filterwarnings("ignore")
X, W = normal(3, 4), normal(4, 4)
HELD = {F16, F32, I8, I16, I32, I64, U8, U16, BOOL}


def run_as(graph, original, arrays):
    """The results of `graph` in the types that `original` gives, since integers cross as int32."""
    inputs = zip(arrays, graph.inputs.values(), strict=True)
    results = gw.interpret(graph, *(np.array(x, type.dtype, ndmin=type.rank) for x, type in inputs))
    return [y.astype(type.dtype) for y, type in zip(results, original.outputs.values(), strict=True)]


def core_ml_program(path):
    """coremltools infers each type again, and fails where the file says otherwise."""
    model = ct.models.MLModel(str(path), skip_model_load=True)
    return load_program(model.get_spec(), model.get_spec().specificationVersion, model.weights_dir).functions["main"]


def check(graph, arrays, folder):
    expected = gw.interpret(graph, *arrays)
    for name in ("m.mil", "m.mlpackage"):
        gw.save(graph, folder / name)
        for found, wanted in zip(run_as(gw.load(folder / name), graph, arrays), expected):
            assert_close(found, wanted)
    program = core_ml_program(folder / "m.mlpackage")
    assert [y.rank for y in program.outputs] == [y.ndim for y in expected]
    assert all(y.rank <= 5 for op in program.operations for y in op.outputs)
    gw.save(gw.load(folder / "m.mil"), folder / "again" / "m.mil")
    assert (folder / "again" / "m.mil").read_text() == (folder / "m.mil").read_text()
    return program


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_every_operation(op, sample, tmp_path):
    graph, arrays = sample_graph(op, sample)
    dtypes = {type.dtype for type in (*graph.inputs.values(), *graph.outputs.values())}
    on_bits = op.name.startswith("bit") and dtypes != {BOOL} and op is not ops.bit_not
    if dtypes - HELD or on_bits or op.name.startswith(("shift", "unpack")):
        with pytest.raises(gw.Error, match=r"MIL (has no|cannot express|computes with 32-bit)"):
            gw.dumps(graph, "mil")
    else:
        check(graph, arrays, tmp_path)


def weight(name, *shape):
    return ops.constant(np.abs(normal(*shape, seed=len(name))), name=name)


def network(x):
    x = ops.conv(x, weight("conv.weight", 4, 3, 3, 3), pads=[(1, 1)] * 2, dilations=(2, 2))
    x = ops.relu(ops.batch_norm(x, weight("gamma", 4), None, weight("mean", 4), weight("variance", 4)))
    x = ops.reshape(ops.pool(x, "sum", (2, 2), (2, 2)) / 4, (x.shape[0], -1))
    x = ops.layer_norm(x, weight("scale", 36), weight("shift_", 36), axes=(-1,))
    return ops.linear(x, weight("fc.weight", 5, 36), weight("fc.bias", 5))


@pytest.mark.parametrize("convert", [lambda graph: graph, to_half])
def test_layers_stay_whole_and_core_ml_finds_their_weights(convert, tmp_path):
    graph = convert(trace(network, x := normal(2, 3, 8, 8)))
    program = check(graph, [x], tmp_path)
    layers = [op.op_type for op in program.operations if op.op_type not in ("const", "cast")]
    assert layers == ["conv", "batch_norm", "relu", "avg_pool", "reshape", "layer_norm", "linear"]
    np.testing.assert_array_equal(program.outputs[0].op.weight.val, graph.weights["fc.weight"])


def test_a_gradient(tmp_path):
    graph = trace(network, x := normal(2, 3, 8, 8))
    check(gw.vjp(graph, wrt=["conv.weight", "x0"]), [x, normal(2, 5)], tmp_path)


def test_the_gradient_of_a_sum(tmp_path):
    check(gw.grad(trace(lambda x, bias: x + bias, X, X[0]), wrt=["x1"]), [X, X[0]], tmp_path)


def test_a_choice_between_two_numbers(tmp_path):
    check(trace(lambda x: ops.select(x > 0, 0.0, -1e9), X), [X], tmp_path)


def recurrent(x, reverse=False):
    w = weight("w", 4, 4)

    def step(at, carried, rows):
        h = ops.tanh(carried[0] @ w + ops.select(rows[1], rows[0], ops.cast(at, F32)))
        return [h], [h, h > 0.5]

    final, stacks = ops.scan(step, x.shape[0], [ops.full([4], 0, F32)], [x, x > 0], reverse)
    return [*final, *stacks]


def doubling(x, limit=None):
    def step(at, carried):
        (y,) = ops.branch(at < 2, lambda: [carried[0] * 2], lambda: [carried[0] * 3])
        return ops.reduce(y, "max") < 100, [y], [y] if limit else []

    final, stacks = ops.while_loop(step, ops.constant(True), [x], limit)
    return [*final, *stacks]


@pytest.mark.parametrize("model", [recurrent, lambda x: recurrent(x, True), doubling, lambda x: doubling(x, 3)])
def test_loops_and_branches(model, tmp_path):
    assert check(trace(model, X), [X], tmp_path).find_ops(op_type="while_loop")


@pytest.mark.parametrize(
    "model",
    [
        recurrent,
        lambda x: ops.reshape(x, (2 * x.shape[0], 2)) * x.shape[0],
        lambda x: ops.narrow(ops.flip(x, 0), 0, 1, x.shape[0] // 2, 2),
        lambda x: ops.narrow(x, 0, x.shape[0] - 1, 2, -1),
        lambda x: ops.slice_range(x, 0, -2, None, -3),
        lambda x: ops.take(x, ops.constant([-1, 0]) + ops.constant([1, 1]), 0) * ops.scalar(x.shape[0], F32),
        lambda x: ops.pad(x, [(1, x.shape[0]), (0, 0)], 2),
        lambda x: ops.iota(x.shape[0]) + ops.broadcast(ops.iota(x.shape[0]), (2, x.shape[0])),
        lambda x: ops.narrow(x, 0, 0, ops.define_size(ops.arg_reduce(ops.reduce(x, "max", 1), "max", 0), x.shape[0])),
    ],
)
def test_variable_sizes(model, tmp_path):
    graph = trace(model, TensorType((symbol("n"), 4)))
    for rows in (2, 6):
        check(graph, [normal(rows, 4)], tmp_path)


def test_two_variable_sizes_whose_names_are_out_of_order(tmp_path):
    rows, columns = symbol("z"), symbol("a")
    size = rows * columns + dims.minimum(rows, columns) + rows + columns
    graph = trace(lambda x: ops.pad(ops.reshape(x, [rows * columns]), [(size, 0)]), TensorType((rows, columns)))
    check(graph, [X], tmp_path)


@pytest.mark.parametrize("extents", [(8, 7), (11, 7)])
def test_a_transposed_convolution_stays_whole(extents, tmp_path):
    def model(x):
        geometry = {"strides": (2, 2), "starts": (1, 0), "extents": extents, "dilations": (1, 2)}
        return ops.conv_transpose(x, weight("w", 4, 3, 4, 2), groups=2, **geometry)

    program = check(trace(model, x := normal(2, 4, 4, 3)), [x], tmp_path)
    assert [op.op_type for op in program.operations if "conv" in op.op_type] == ["conv_transpose"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: ops.transpose(x, (0, 1, 4, 2, 5, 3)),
        lambda x: ops.transpose(x, (5, 4, 3, 2, 1, 0)),
        lambda x: ops.transpose(x, (0, 2, 4, 1, 5, 3)),
        lambda x: ops.softmax(x * 2, axis=2),
        lambda x: ops.pad(ops.flip(x, (1, 5)), [(0, 1)] * 6, 3),
        lambda x: ops.select(x > ops.mean(x, axes=(0, 3), keepdims=True), x, ops.cumulate(x, "sum", 4)),
        lambda x: x @ ops.swap_axes(x) + weight("w", 1, 3, 2, 2, 2, 2),
        lambda x: ops.take(x, ops.arg_reduce(ops.reshape(x, (-1, 2)), "max", 1), 2),
        lambda x: ops.scatter(x, [ops.constant([1])], ops.narrow(x, 0, 0, 1), "sum"),
        lambda x: ops.top_k(x, 2, 1)[0],
    ],
)
@pytest.mark.parametrize("rows", [2, pytest.param(symbol("n"), marks=pytest.mark.exhaustive)])
def test_more_than_five_axes_are_merged(model, rows, tmp_path):
    def flat(x):
        y = model(ops.reshape(x, (rows, 3, 2, 2, 2, 3)))
        return ops.reshape(y, (y.shape[0], dims.product(y.shape[1:])))

    check(trace(flat, TensorType((rows, 72))), [normal(2, 72)], tmp_path)


def test_more_than_five_axes_that_cannot_be_merged_are_refused():
    with pytest.raises(gw.UnsupportedError, match=r"more than 5 axes, but 'x0' is float32\[1, 1, 1, 1, 3, 4\]"):
        gw.dumps(trace(ops.tanh, X.reshape(1, 1, 1, 1, 3, 4)), "mil")


def test_a_written_input_is_a_state(tmp_path):
    graph = writing(trace(lambda h, x: [h, h + x], *[X.astype(F16)] * 2), "x0")
    for name in ("m.mlmodelc", "m.mlpackage"):
        gw.save(graph, tmp_path / name)
        state = np.ones((3, 4), F16)
        (before,) = gw.interpret(gw.load(tmp_path / name), state, state * 2)
        assert (before == 1).all() and (state == 3).all()
    assert core_ml_program(tmp_path / "m.mlpackage").find_ops(op_type="coreml_update_state")


def test_any_name_is_written_safely(tmp_path):
    body = trace(lambda a, b: [a @ ops.constant(W, name='w"\n'), b, b], X, X).body
    program = check(Graph(body, ("tensor", "größe 1"), ("tensor", "0", "é")), [X, X + 1], tmp_path)
    assert all(re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) for name in program.inputs)


def test_weights_of_every_type_and_constants_without_names(tmp_path):
    arrays = [(normal(20, 20) * 9).astype(dtype) for dtype in sorted(HELD, key=str)] + [np.float32(2), np.zeros(0, F32)]
    special = np.float32([np.inf, -np.inf, np.nan, -0.0, 1e-45, 0.1])
    named = trace(lambda x: [ops.constant(a, name=f"w{at}") for at, a in enumerate(arrays)], X)
    check(named, [X], tmp_path)
    plain = trace(lambda x: [ops.constant(a) for a in (*arrays, special)], X)
    check(plain, [X], tmp_path / "plain")
    assert gw.interpret(gw.loads(gw.dumps(plain, "mil")), X)[-1].tobytes() == special.tobytes()


def test_texts_in_one_folder_keep_their_own_weights(tmp_path):
    for factor in (1, 2):
        gw.save(trace(lambda x, w=W * factor: x @ ops.constant(w, name="w"), X), tmp_path / f'{factor}".mil')
    assert (tmp_path / "weights/weight.bin").exists()
    for factor in (1, 2):
        assert_close(gw.interpret(gw.load(tmp_path / f'{factor}".mil'), X)[0], X @ W * factor)


def test_the_decoder_keeps_its_offsets_and_its_missing_weights(tmp_path):
    source = shared("dumps/rnnt_decoder.txt")
    graph, offsets = gw.load(source), re.compile(r"offset = uint64\((\d+)\)")
    assert offsets.findall(gw.dumps(graph, "mil")) == offsets.findall(source.read_text())
    partly = graph.bind({"p_projector_bias_to_fp16": np.ones(640)})
    gw.save(partly, tmp_path / "m.mil")
    assert gw.load(tmp_path / "m.mil").missing == partly.missing
    with pytest.raises(gw.Error, match="does not contain the values"):
        gw.save(graph, tmp_path / "m.mlpackage")


def test_an_integer_beyond_32_bits_is_refused():
    with pytest.raises(gw.Error, match="cannot hold 4294967296"):
        gw.dumps(trace(lambda n: n + 2**32, np.int64([1])), "mil")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        *("dumps/rnnt_decoder.txt", "dumps/lstm_unrolled.txt", "dumps/lstm_cell_fused.txt"),
        *(f"corpus/mil/silero_vad_{name}.mlmodelc" for name in ("v6", "int8")),
        *(f"corpus/mil/{name}.mil" for name in ("parakeet_eou_decoder", "parakeet_eou_joint", "fluid_token_duration")),
    ],
)
def test_real_models(name, tmp_path):
    graph = gw.load(shared(name))
    graph = graph.bind(gw.stand_ins(graph))
    types = graph.inputs.values()
    check(
        graph,
        [normal(*x.shape, dtype=x.dtype) if x.dtype in FLOATS else np.ones(x.shape, x.dtype) for x in types],
        tmp_path,
    )


def test_a_second_trip_changes_nothing_in_a_real_model_with_variable_sizes():
    text = gw.dumps(gw.load(shared("corpus/mil/parakeet_eou_preprocessor.mil")), "mil")
    assert gw.dumps(gw.loads(text), "mil") == text


def test_the_printout_of_coremltools_is_refused_by_name(tmp_path):
    gw.save(trace(ops.tanh, X), tmp_path / "m.mlpackage")
    with pytest.raises(gw.Error, match="printout of a program omits the weights"):
        gw.loads(core_ml_program(tmp_path / "m.mlpackage").to_str("main"))


def test_indices_that_were_worked_out_in_float64_are_written_as_numbers(tmp_path):
    def resized(x):
        places = ops.floor(ops.cast(ops.iota(200), np.float64) / 50)
        return ops.take(x, ops.cast(places, I64), 1)

    gw.save(trace(resized, X), tmp_path / "m.mil")
    np.testing.assert_array_equal(*gw.interpret(gw.load(tmp_path / "m.mil"), X), X.repeat(50, 1))


def test_a_group_norm_in_float16_does_not_overflow(tmp_path):
    x = np.float16([[[1000, -1000], [1000, -1000]]])
    gw.save(trace(lambda x: ops.group_norm(x, groups=1), x), tmp_path / "m.mil")
    (y,) = gw.interpret(gw.load(tmp_path / "m.mil"), x, precision="strict")
    np.testing.assert_allclose(y, np.sign(x), atol=1e-3)
