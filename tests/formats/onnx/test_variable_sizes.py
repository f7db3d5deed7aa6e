"""A variable size is whatever arrives at run time."""

import numpy as np
import pytest

import graphweld as gw
from graphweld.ir import symbol
from tests.formats.onnx.peer import assert_one_program_agrees, model_of, read
from tests.graphs import normal

SLOW = pytest.mark.exhaustive


def test_either_operand_may_be_one_on_any_axis():
    model = model_of("g (float[a, b] x, float[?, ?] y) => (float[] z) { z = Sub(x, y) }")
    shapes = [(3, 19), (1, 19), (3, 1), (1, 1)]
    calls = [(a, b) for a in shapes for b in shapes] + [((0, 1), (1, 5)), ((1, 0), (2, 1))]
    compiled = assert_one_program_agrees(model, *calls)
    for a, b in [((2, 3), (3, 3)), ((2, 0), (2, 3))]:
        with pytest.raises(gw.InputError, match="do not broadcast"):
            compiled(normal(*a), normal(*b))


def test_where_expand_and_batched_products_broadcast():
    model = model_of(
        """g (float[n] x, float[m] y, float[p, 2, 3] a, float[q, 3, 2] b) => (float[] s, float[] e, float[] c) {
        positive = Greater(x, w)
        s = Where(positive, y, x)
        shape = Shape(b)
        column = Unsqueeze(x, last)
        e = Expand(column, shape)
        c = MatMul(a, b)
    }""",
        w=normal(3),
        last=[1],
    )
    calls = [((1,), (3,), (1, 2, 3), (4, 3, 2)), ((3,), (1,), (4, 2, 3), (1, 3, 2))]
    assert_one_program_agrees(model, *calls)


def test_a_row_is_divided_by_its_last_element():
    model = model_of(
        "g (float[n, w] x) => (float[] y) { last = Slice(x, start, end, axis) y = Div(x, last) }",
        start=[-1],
        end=[2**63 - 1],
        axis=[1],
    )
    compiled = assert_one_program_agrees(model, [(2, 19)], [(3, 1)], [(2, 0)])
    assert compiled.outputs["y"].shape == (symbol("n"), symbol("w"))


def test_a_mask_stretches_to_the_scores():
    model = model_of("""g (float[b, n, 4] x, float[?, ?, ?] mask) => (float[] y) {
        keys = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, keys)
        masked = Add(scores, mask)
        shares = Softmax(masked)
        y = MatMul(shares, x)
    }""")
    masks = [(2, 5, 5), (1, 1, 5), (2, 5, 1), (1, 1, 1)]
    compiled = assert_one_program_agrees(model, *([(2, 5, 4), mask] for mask in masks))
    assert compiled.outputs["y"].shape == (symbol("b"), symbol("n"), 4)


def test_meeting_the_same_sizes_again_adds_nothing_to_a_shape():
    def shape_after(count):
        steps = " ".join(f"s{at + 1} = Add(s{at}, {'xyz'[at % 3]})" for at in range(count))
        text = f"g (float[n] s0, float[m] x, float[k] y, float[n] z) => (float[] s{count}) {{ {steps} }}"
        return read(model_of(text)).outputs[f"s{count}"].shape

    assert shape_after(40) == shape_after(2)


DECODING = """g (int64[1, n] prompt, int64 most, int64 end) => (int64[] tokens, float[] scores) {
    tokens, scores = Loop(%s, yes, prompt) <body = b (int64 i, bool on, int64[] old)
            => (bool go, int64[] new, float[] best) {
        embedded = Gather(table, old)
        hidden = ReduceMean(embedded, one)
        best = ReduceMax(hidden)
        next = ArgMax<axis = 2, keepdims = 0>(hidden)
        new = Concat<axis = 1>(old, next)
        length = Size(new)
        go = Less(length, end)
    }>
}"""


@pytest.mark.parametrize("limit", ["most", pytest.param("fixed", marks=SLOW), pytest.param('""', marks=SLOW)])
def test_greedy_decoding_concatenates_until_the_data_says_stop(limit):
    model = model_of(DECODING % limit, table=normal(7, 7), yes=True, one=[1], fixed=100)
    calls = [([[1, 2]], 5, 99), ([[3]], 2**63 - 1, 9), ([[3, 0, 5]], 1000, 300), ([[4]], 1, 0)]
    assert_one_program_agrees(model, *calls)


@SLOW
def test_carried_values_may_double_shrink_and_grow_on_two_axes():
    model = model_of(
        """g (float[n] x, float[2, 1] y, int64 count) => (float[] a, float[] b, float[] c) {
        a, b, c = Loop(count, "", x, x, y) <body = b (int64 i, bool on, float[] p, float[] q, float[] r)
                => (bool go, float[] s, float[] t, float[] u) {
            go = Identity(on)
            minus = Neg(p)
            s = Concat<axis = 0>(minus, p)
            t = Slice(q, one, end)
            u = Pad(r, pads)
        }>
    }""",
        one=[1],
        end=[2**63 - 1],
        pads=[1, 0, 0, 2],
    )
    assert_one_program_agrees(model, *([(5,), (2, 1), count] for count in (0, 3, 12)))


PADDED = """g (float[n] x) => (float[] y) {
    n = Shape(x)
    %s
    pads = Concat<axis = 0>(one, amount)
    y = Pad<mode = "%s">(x, pads)
}"""
AMOUNTS = {
    "remainder": "rest = Mod(n, four) lack = Sub(four, rest) amount = Mod(lack, four)",
    "choice": "rest = Mod(n, four) is_whole = Less(rest, one) amount = Where(is_whole, four, rest)",
    "half": "r = Cast<to = 1>(n) part = Div(r, two) up = Ceil(part) half = Cast<to = 7>(up) amount = Sub(half, four)",
}


@pytest.mark.parametrize("mode", ["constant", pytest.param("edge", marks=SLOW)])
@pytest.mark.parametrize("amount", AMOUNTS)
def test_pads_come_from_any_arithmetic(amount, mode):
    model = model_of(PADDED % (AMOUNTS[amount], mode), one=[1], four=[4], two=np.float32(2))
    assert_one_program_agrees(model, *([(n,)] for n in (3, 4, 5, 8, 9, 30)))


@SLOW
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_and_splits_come_from_data(mode):
    model = model_of(
        """g (float[m, n] x, int64[4] pads, int64[2] parts) => (float[] y, float[] a, float[] b) {
        y = Pad<mode = "%s">(x, pads)
        a, b = Split<axis = 1>(x, parts)
    }"""  # noqa: UP031
        % mode,
        opset=19,
    )
    assert_one_program_agrees(model, [(3, 5), [1, 2, 0, 3], [2, 3]], [(4, 6), [0, -1, 2, 1], [6, 0]])


@pytest.mark.parametrize("mode", ["nearest", pytest.param("linear", marks=SLOW)])
def test_a_resize_computes_its_scales(mode):
    model = model_of(
        f"""g (float[1, 2, h, w] x, float[1, 2, p, q] like) => (float[] y) {{
        have = Shape(x)
        want = Shape(like)
        old = Cast<to = 1>(have)
        new = Cast<to = 1>(want)
        scales = Div(new, old)
        y = Resize<mode = "{mode}">(x, "", scales)
    }}"""
    )
    sizes = [((3, 5), (7, 11)), ((9, 4), (2, 4)), ((2, 2), (2, 2))]
    compiled = assert_one_program_agrees(model, *([(1, 2, *old), (1, 2, *new)] for old, new in sizes))
    assert compiled.outputs["y"].shape[:2] == (1, 2)


@SLOW
def test_a_resize_takes_scales_from_data_and_keeps_a_variable_aspect_ratio():
    model = model_of(
        """g (float[n, 2, h, w] x, float[4] scales) => (float[] y, float[] z) {
        y = Resize<mode = "linear">(x, "", scales)
        z = Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, "", "", box)
    }""",
        box=[8, 8],
    )
    calls = [((2, 2, 5, 7), [1, 1, 2, 1.3]), ((1, 2, 30, 4), [1, 1, 0.2, 1]), ((1, 2, 3, 3), [1, 1, 1.1, 1.1])]
    assert_one_program_agrees(model, *([shape, np.float32(scales)] for shape, scales in calls))


@SLOW
def test_a_size_computed_in_floats_leaves_a_branch():
    model = model_of(
        """g (float[n] x, bool flag) => (float[] y) {
        y = If(flag) <then_branch = a () => (float[] p) {
            n = Shape(x) real = Cast<to = 1>(n) root = Sqrt(real) count = Cast<to = 7>(root) p = Tile(x, count)
        }, else_branch = b () => (float[] q) { q = Neg(x) }>
    }"""
    )
    assert_one_program_agrees(model, [(5,), True], [(9,), True], [(9,), False], [(0,), True])


def test_an_empty_batch_is_reshaped():
    model = model_of(
        "g (float[n, 6] x) => (float[] y, float[] z) { y = Reshape(x, kept) z = Reshape(x, rest) }",
        kept=[0, 2, 3],
        rest=[-1, 3],
    )
    assert_one_program_agrees(model, [(0, 6)], [(2, 6)])


def test_a_slice_takes_its_start_and_step_from_sizes():
    model = model_of(
        """g (float[m, n] x) => (float[] y, float[] z) {
        rows = Shape<end = 1>(x)
        start = Sub(rows, three)
        y = Slice(x, start, end, axis, back)
        step = Sub(back, rows)
        z = Slice(x, start, end, axis, step)
    }""",
        three=[3],
        end=[-(2**63)],
        axis=[1],
        back=[-1],
    )
    assert_one_program_agrees(model, [(1, 1)], [(1, 9)], [(7, 9)], [(2, 0)])


def test_the_mean_of_nothing_is_zero():
    model = model_of("g (float[m, n] x) => (float[] y) { y = ReduceMean(x, axis) }", axis=[0])
    assert_one_program_agrees(model, [(0, 2)], [(3, 2)])


def test_a_stream_ties_the_unnamed_batch_of_its_state_to_the_inputs():
    model = model_of("g (float[?, 4] x, float[?, 4] h) => (float[] y, float[] next) { next = Add(x, h) y = Neg(next) }")
    stream, x = gw.compile(read(model), threads=1).stream({"h": "next"}), normal(2, 4)
    stream.step(x)
    np.testing.assert_array_equal(stream.step(x)[0], -2 * x)


def test_padding_to_a_window_is_worked_out_while_reading():
    amount = "part = Div(n, four) rest = Mod(part, five) lack = Sub(five, rest) amount = Mod(lack, five)"
    model = model_of(PADDED % (amount, "constant"), one=[1], four=[4], five=[5])
    assert read(model).outputs["y"].shape[0].symbols == {"n"}
    assert_one_program_agrees(model, [(3,)], [(9,)], [(21,)])


def test_an_exclusive_running_total_may_be_empty():
    model = model_of("g (float[n, m] x) => (float[] y) { y = CumSum<exclusive = 1>(x, axis) }", axis=1)
    compiled = assert_one_program_agrees(model, [(2, 0)], [(2, 1)], [(2, 5)])
    assert compiled.outputs["y"].shape == (symbol("n"), symbol("m"))


def test_a_growing_loop_takes_a_short_last_chunk():
    model = model_of(
        """g (float[n] x, int64 steps) => (float[] y) {
        y = Loop(steps, , x) <body = b (int64 i, bool go, float[?] old) => (bool again, float[?] new) {
            again = Identity(go)
            start = Mul(i, width)
            end = Add(start, width)
            chunk = Slice(x, start, end)
            new = Concat<axis = 0>(old, chunk)
        }>
    }""",
        width=[3],
    )
    assert_one_program_agrees(model, [(6,), 2], [(7,), 3], [(2,), 2])
