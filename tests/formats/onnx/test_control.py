import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from tests.formats.onnx.peer import assert_agrees, model_of, read
from tests.graphs import normal


def test_branches_may_differ_in_size():
    model = model_of("""g (float[n] x, bool flag) => (float[] y) {
        y = If(flag) <then_branch = a () => (float[] p) { p = Concat<axis = 0>(x, x) },
                      else_branch = b () => (float[] q) { q = Neg(x) }>
    }""")
    assert_agrees(model, [normal(3), np.array(True)], [normal(5), np.array(False)])


def test_a_rank_that_depends_on_a_size_names_the_size():
    model = model_of(
        """g (float[rows, 3] x) => (float[] y) {
        count = Shape<end = 1>(x)
        one = Constant<value_ints = [1]>()
        is_single = Equal(count, one)
        y = If(is_single) <then_branch = a () => (float[] p) { p = Squeeze(x, zero) },
                           else_branch = b () => (float[] q) { q = Identity(x) }>
    }""",
        zero=[0],
    )
    graph = assert_agrees(model, [normal(1, 3)])
    with pytest.raises(gw.InputError, match=r"fix that size.*rows = 2"):
        gw.interpret(graph.with_body(graph.body), normal(2, 3))
    assert read(model, shapes={"x": (2, 3)}).outputs["y"].shape == (2, 3)


def test_a_branch_that_the_shapes_do_not_fit_fails_only_when_taken():
    model = model_of(
        """g (float[n] x, bool flag) => (float[] y) {
        y = If(flag) <then_branch = a () => (float[] p) { p = Add(x, w) },
                      else_branch = b () => (float[] q) { q = Neg(x) }>
    }""",
        w=normal(4),
    )
    graph = assert_agrees(model, [normal(3), np.array(False)], shapes={"x": (3,)})
    with pytest.raises(gw.RunError, match="shapes do not fit"):
        gw.interpret(graph, normal(3), np.array(True))


def test_a_counted_loop_stays_a_loop():
    model = model_of(
        """g (float[n, 3] x, float[3] start) => (float[3] last, float[n, 3] all) {
        shape = Shape(x)
        count = Gather(shape, zero)
        last, all = Loop(count, yes, start) <body = b (int64 i, bool on, float[3] s)
                => (bool go, float[3] t, float[3] u) {
            go = Identity(on)
            row = Gather(x, i)
            t = Add(s, row)
            u = Tanh(t)
        }>
    }""",
        zero=0,
        yes=True,
    )
    graph = assert_agrees(model, [normal(4, 3), normal(3)], [normal(100, 3), normal(3)])
    assert [node.op for node in graph.body.nodes if node.regions] == [ops.scan]


def test_a_loop_slices_by_its_counter():
    model = model_of(
        """g (float[8] x, int64 count) => (float[] all) {
        all = Loop(count, "") <body = b (int64 i, bool on) => (bool go, float[2] pair) {
            go = Identity(on)
            start = Unsqueeze(i, zero)
            end = Add(start, two)
            pair = Slice(x, start, end)
        }>
    }""",
        zero=[0],
        two=[2],
    )
    assert_agrees(model, [normal(8), np.array(3)], [normal(8), np.array(7)])


def test_a_while_loop_stops_on_data():
    model = model_of(
        """g (float x) => (float last, float[] all) {
        first = Less(x, top)
        last, all = Loop(most, first, x) <body = b (int64 i, bool on, float s) => (bool go, float t, float u) {
            t = Add(s, s)
            u = Identity(s)
            go = Less(t, top)
        }>
    }""",
        most=2**63 - 1,
        top=np.float32(100),
    )
    assert_agrees(model, *([np.array(x, np.float32)] for x in (1e-9, 30, 200)))


GROWING = """g (float[2] x, int64 count) => (float[] y) {
    y = Loop(count, "", x) <body = b (int64 i, bool on, float[] s) => (bool go, float[] t) {
        go = Identity(on)
        t = Concat<axis = 0>(s, x)
    }>
}"""


def test_a_loop_that_changes_a_shape_is_unrolled_if_its_steps_are_known():
    graph = read(model_of(GROWING), weights={"count": 2})
    assert graph.outputs["y"].shape == (6,)
    assert gw.interpret(graph, np.float32([1, 2]))[0].tolist() == [1, 2] * 3
    assert gw.interpret(read(model_of(GROWING)), np.float32([1, 2]), 4)[0].tolist() == [1, 2] * 5


def test_a_loop_appends_to_a_sequence():
    model = model_of("""g (float[2] x, int64 count) => (float[] stacked, float[] joined) {
        empty = SequenceEmpty()
        last, items = Loop(count, "", x, empty) <body = b (int64 i, bool on, float[2] s, seq(float[]) old)
                => (bool go, float[2] t, seq(float[]) new) {
            go = Identity(on)
            t = Add(s, x)
            new = SequenceInsert(old, t)
        }>
        stacked = ConcatFromSequence<axis = 1, new_axis = 1>(items)
        joined = ConcatFromSequence<axis = 0>(items)
    }""")
    assert_agrees(model, [normal(2), np.array(1)], [normal(2), np.array(2000)], tolerance=1e-4)


def test_an_empty_start_of_another_batch_is_joined():
    model = model_of("g (float[n, 3] x) => (float[] y) { y = Concat<axis = 1>(start, x) }", start=normal(1, 0))
    assert_agrees(model, [normal(2, 3)])
