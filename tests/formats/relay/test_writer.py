import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.formats.writing.outlining import outline
from graphweld.synthetic.sampling import random_inputs
from tests.formats.relay.test_reader import LOOP
from tests.graphs import all_samples, assert_close, normal, sample_graph, shared, trace, writing


def trip(graph):
    return gw.loads(gw.dumps(graph, "relay"))


def assert_survives(graph, *arrays, is_stable=True):
    again = trip(graph)
    for found, wanted in zip(gw.interpret(again, *arrays), gw.interpret(graph, *arrays), strict=True):
        assert_close(found, wanted)
    if is_stable:
        assert gw.dumps(again, "relay") == gw.dumps(graph, "relay")


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_every_operation_survives_and_is_written_the_same_again(op, sample):
    graph, arrays = sample_graph(op, sample)
    assert_survives(graph, *arrays)


def test_the_text():
    graph = trace(lambda x: ops.relu(ops.linear(x, ops.constant(normal(2, 3), name="fc.weight")) * 0.5), normal(4, 3))
    (x,), (y,) = graph.inputs, graph.outputs
    assert gw.dumps(graph, "relay").splitlines() == [
        '#[version = "0.0.5"]',
        f"def @main(%{x}: Tensor[(4, 3), float32], %fc_weight: Tensor[(2, 3), float32], num_input=1, "
        f'output_tensor_names=["{y}"]) -> Tensor[(4, 2), float32] {{',
        f"  %0 = nn.dense(%{x}, %fc_weight, units=None) /* ty=Tensor[(4, 2), float32] */;",
        "  %1 = multiply(%0, 0.5f) /* ty=Tensor[(4, 2), float32] */;",
        "  nn.relu(%1) /* ty=Tensor[(4, 2), float32] */",
        "}",
    ]


def test_weights_of_any_name_are_saved_beside_the_text(tmp_path):
    weight, x = normal(3), normal(2, 3)
    graph = trace(lambda x: x * ops.constant(weight, name='a"\n*/é') + ops.constant(np.float32([1, np.inf, 3])), x)
    assert (list(trip(graph).inputs), len(trip(graph).missing)) == (list(graph.inputs), 1)
    gw.save(graph, tmp_path / "m.relay")
    again = gw.load(tmp_path / "m.relay", weights=tmp_path / "m.relay.safetensors")
    assert_close(gw.interpret(again, x)[0], x * weight + np.float32([1, np.inf, 3]))


def test_a_written_input_becomes_an_output():
    graph = trace(lambda x: [x * 2, x + 1], normal(3))
    (name,) = graph.inputs
    assert list(trip(writing(graph, name)).outputs)[1] == f"{name}_new"


def test_groups_are_inner_functions():
    def model(x, y):
        inner = ops.tanh(x @ y + 1)
        return [ops.exp(inner), inner * 2]

    arrays = normal(2, 3), normal(3, 4)
    graph = trace(model, *arrays)
    text = gw.dumps(outline(graph, [graph.body.nodes]), "relay")
    assert text.count("Primitive=1") == 1 and "add(%0, 1.0f)" in text
    inner = np.tanh(arrays[0] @ arrays[1] + 1)
    for found, wanted in zip(gw.interpret(gw.loads(text), *arrays), [np.exp(inner), inner * 2], strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("steps", [0, 4])
def test_a_loop_with_a_branch(steps):
    assert_survives(gw.loads(LOOP), np.float32([1, 2]), steps)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan(reverse):
    def model(rows, h):
        def step(at, carried, row):
            following = ops.tanh(carried[0] + row[0] * h + ops.cast(at, "float32"))
            return [following], [following * 2]

        final, stacks = ops.scan(step, 5, [h], [rows], reverse)
        return [*final, *stacks]

    assert_survives(trace(model, normal(5, 3), normal(3)), normal(5, 3), normal(3))


@pytest.mark.parametrize("start", [1, 30, 500])
def test_a_loop_that_collects_rows(start):
    def model(x):
        final, stacks = ops.while_loop(lambda _, c: (c[0] < 50, [c[0] * 2], [c[0]]), x < 100, [x], limit=4)
        return [*final, *stacks]

    assert_survives(trace(model, np.float32(1)), np.float32(start), is_stable=False)


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize(
    "body",
    [
        "mean(nn.softmax(%x), axis=[0])",
        "reverse(strided_slice(%x, begin=[1], end=[99], axes=[0]), axis=0)",
        "nn.matmul(%x, transpose(%x))",
        "sort(concatenate((%x, %x)), axis=0)",
        "reshape(tile(%x, reps=[1, 2]), newshape=[-1, 2])",
        "argmax(add(%x, 1f), axis=[0])",
    ],
)
def test_variable_sizes(body, rows):
    assert_survives(gw.loads(f"def @main(%x: Tensor[(?, 3), float32]) {{ {body} }}"), normal(rows, 3))


def test_a_size_from_data_is_settled_after_one_trip():
    graph, x = gw.loads("def @main(%x: Tensor[(?, 3), float32]) { argwhere(greater(%x, 0f)) }"), normal(5, 3)
    assert gw.interpret(trip(graph), x)[0].tolist() == np.argwhere(x > 0).tolist()
    assert_survives(trip(graph), x)


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("nn.matmul(%x, transpose(%x))", "units=None"),
        ("cumsum(%x, axis=0)", 'attrs_type_key="relay.attrs.ScanopAttrs"'),
        ("argwhere(%x)", 'attrs_type_key="relay.attrs.ScatterNDAttrs"'),
        ("argwhere(%x)", "start=None, stop=None, step=None"),
        ("argwhere(%x)", "begin=None, end=None, strides=None, axes=None"),
        ("zeros_like(%x)", "shape=None"),
    ],
)
def test_attributes_that_tvm_requires_are_written(body, written):
    assert written in gw.dumps(gw.loads(f"def @main(%x: Tensor[(?, 3), float32]) {{ {body} }}"), "relay")


def test_no_input_is_named_as_a_keyword():
    assert "%type_0:" in gw.dumps(gw.loads("def @main(%type: float32) { exp(%type) }"), "relay")


@pytest.mark.parametrize(
    ("operator", "rest"),
    [
        ("nn.conv2d_transpose", "%w, strides=[2, 3], padding=[1, 0, 2, 0], output_padding=[1, 2], groups=2"),
        ("nn.group_norm", "sum(%w, axis=[1, 2, 3]), max(%w, axis=[1, 2, 3]), num_groups=2"),
    ],
)
def test_a_layer_is_written_whole(operator, rest):
    inputs = "%x: Tensor[(1, 4, 5, 5), float32], %w: Tensor[(4, 3, 3, 3), float32]"
    graph = gw.loads(f"def @main({inputs}) {{ {operator}(%x, {rest}) }}")
    assert operator in gw.dumps(graph, "relay")
    assert_survives(graph, normal(1, 4, 5, 5), normal(4, 3, 3, 3))


def test_a_gradient():
    graph = trace(
        lambda x, w: ops.pool(ops.relu(ops.conv(x, w, (2, 2))), "max", (2, 2)), normal(1, 2, 7, 7), normal(3, 2, 3, 3)
    )
    assert_survives(gw.grad(graph, wrt=list(graph.inputs)), normal(1, 2, 7, 7), normal(3, 2, 3, 3))


def test_random_numbers_are_refused_by_name():
    with pytest.raises(gw.UnsupportedError, match="relay cannot express entropy"):
        gw.dumps(trace(lambda x: x + ops.cast(ops.entropy(), x.dtype), normal(2)), "relay")


@pytest.mark.parametrize(
    "name", ["lstm_unrolled", "lstm_cell_fused", "rnnt_decoder", pytest.param("ssd512", marks=pytest.mark.exhaustive)]
)
def test_a_second_trip_changes_no_reference_dump(name):
    graph = gw.load(shared(f"dumps/{name}.txt"))
    once = trip(graph)
    assert gw.dumps(once, "relay") == gw.dumps(graph, "relay")
    assert list(once.missing.values()) == list(graph.missing.values())
    if not graph.missing:
        assert_survives(graph, *random_inputs(graph).values())


def test_no_weight_takes_the_name_of_the_weight_files_header(tmp_path):
    graph = trace(lambda x: x * ops.constant(normal(2), name="__metadata__"), normal(2))
    gw.save(graph, tmp_path / "model.relay")
    assert_close(*gw.load(tmp_path / "model.relay").weights.values(), normal(2))
