import gc
import weakref

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import F16, F32, I64
from graphweld.passes import scanning
from tests.graphs import assert_close, normal, trace, writing

W, U, V = normal(5, 8) / 2, normal(8, 8) / 3, normal(8, 3)
BATCH, PAST, NEW = symbol("batch"), symbol("past"), symbol("new")


def recurrent(x, h):
    h = ops.tanh(x @ ops.constant(W) + ops.cast(h, F32) @ ops.constant(U))
    return h @ ops.constant(V), h


def recurrent_by_hand(frames, dtype=F32):
    h, outputs = np.zeros((frames.shape[1], 8), dtype), []
    for x in frames:
        new = np.tanh(x @ W + h.astype(F32) @ U)
        outputs.append(new @ V)
        h = new.astype(dtype)
    return np.stack(outputs)


def compiled(function, *types, **options):
    return gw.compile(
        trace(function, *(t if isinstance(t, TensorType) else TensorType(t) for t in types)), 1, **options
    )


def stepped(stream, *sequences):
    return [np.stack(rows) for rows in zip(*(stream.step(*frame) for frame in zip(*sequences)))]


@pytest.fixture(scope="module")
def model():
    return compiled(recurrent, [BATCH, 5], [symbol("rows"), 8])


def test_steps_and_scans_continue_each_other(model):
    stream, frames = model.stream(state={"x1": "y1"}), normal(700, 2, 5)
    parts = [
        stream.scan(frames[:300])[0],
        stepped(stream, frames[300:303])[0],
        stream.scan(frames[303:303])[0],
        stream.scan({"x0": frames[303:304]})[0],
        stream.step({"x0": frames[304]})[0][None],
        stream.scan(np.asfortranarray(frames[305:]))[0],
    ]
    assert_close(np.concatenate(parts), recurrent_by_hand(frames))


def test_reset_starts_from_zeros_and_frees_the_batch(model):
    stream = model.stream({"x1": "y1"})
    stream.scan(normal(3, 2, 5))
    for call, frames in ((stream.step, normal(1, 5)), (stream.scan, normal(4, 1, 5))):
        with pytest.raises(gw.InputError, match=r"the state was made for {'batch': 2}"):
            call(frames)
    stream.reset()
    assert_close(stepped(stream, normal(4, 1, 5))[0], recurrent_by_hand(normal(4, 1, 5)))


def test_streams_share_code_but_not_state(model, monkeypatch):
    first, frames = model.stream({"x1": "y1"}), normal(2, 2, 5)
    first.step(frames[1])
    monkeypatch.delattr("graphweld.compiler.driver.build")
    assert_close(stepped(model.stream({"x1": "y1"}), frames)[0], recurrent_by_hand(frames))


def test_state_is_rounded_to_its_inputs_type():
    stream, frames = compiled(recurrent, [1, 5], TensorType([1, 8], F16)).stream({"x1": "y1"}), normal(3, 1, 5)
    assert_close(stream.scan(frames)[0], recurrent_by_hand(frames, F16))
    stream.reset()
    assert_close(stepped(stream, frames)[0], recurrent_by_hand(frames, F16))


def test_strict_precision_holds_in_a_scan():
    half = TensorType([1], F16)
    stream = compiled(lambda x, s: [x + 1 - x + s, s], half, half, precision="strict").stream({"x1": "y1"})
    assert stream.scan(np.array([[4096], [2]], F16))[0].tolist() == [[0], [1]]


def test_inputs_without_time_hold_for_every_frame_and_written_ones_carry_on():
    def frame(x, mode, total, count):
        (total,) = ops.branch(ops.equal(mode, 1), lambda: [total + x], lambda: [total - x])
        return total, total, count + 1

    graph = writing(trace(frame, *[TensorType([], I64)] * 4), "x3")
    stream, count = gw.compile(graph, 1).stream({"x2": "y1"}), np.array(0)
    assert stream.scan([1, 2, 3], 1, count)[0].tolist() == [1, 3, 6]
    assert stream.scan([1, 2], 0, count)[0].tolist() == [5, 3]
    assert stream.scan([1, 2], [0, 1], count)[0].tolist() == [2, 4]
    assert count == 7


def test_a_failed_scan_leaves_the_state():
    def frame(at, total):
        return [total + ops.gather(ops.constant([10, 20]), [at])] * 2

    stream = compiled(frame, TensorType([], I64), TensorType([], I64)).stream({"x1": "y1"})
    stream.scan([0, 1])
    with pytest.raises(gw.RunError, match="out of range"):
        stream.scan([0] * 1000 + [2])
    assert stream.scan([0])[0].tolist() == [40]


def attend(x, keys, values):
    keys, values = (ops.concat([old, ops.cast(new, old.dtype)], 1) for old, new in ((keys, x), (values, x * 2)))
    return ops.softmax(x @ ops.swap_axes(ops.cast(keys, F32)), axis=-1) @ ops.cast(values, F32), keys, values


def attend_by_hand(x, seen):
    weights = np.exp(x @ seen.swapaxes(1, 2))
    return weights / weights.sum(-1, keepdims=True) @ (2 * seen)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_a_cache_grows_to_its_maximum(dtype):
    cache, tokens = TensorType([2, PAST, 4], dtype), normal(2, 12, 4)
    stream = compiled(attend, [2, NEW, 4], cache, cache).stream({"x1": "y1", "x2": "y2"}, maximum=12)
    seen = tokens.astype(dtype).astype(F32)
    assert_close(stream.step(tokens[:, :3])[0], attend_by_hand(tokens[:, :3], seen[:, :3]))
    frames = tokens.swapaxes(0, 1)[:, :, None]
    with pytest.raises(gw.RunError, match="'x1' would outgrow its maximum of 12"):
        stream.scan(frames)
    outputs = [*stream.scan(frames[3:10])[0], *stepped(stream, frames[10:])[0]]
    assert_close(np.stack(outputs), np.stack([attend_by_hand(frames[at], seen[:, : at + 1]) for at in range(3, 12)]))
    with pytest.raises(gw.RunError, match="would outgrow"):
        stream.step(frames[0])
    stream.reset()
    assert_close(stream.step(frames[0])[0], 2 * seen[:, :1])


def test_appending_does_not_copy_the_cache():
    def frame(x, rows):
        rows = ops.concat([rows, x], 0)
        return ops.reduce(rows, "sum", 0), rows

    stream = compiled(frame, [1, 64], [PAST, 64]).stream({"x1": "y1"}, maximum=100_000)
    programs = stream._programs
    for program in (programs.step(()), programs.scan((), (), ("x0",))):
        assert program.stats.at({"frames": 10}).arena_bytes < 100_000 * 64
    assert_close(stream.scan(normal(9, 1, 64))[0], normal(9, 1, 64)[:, 0].cumsum(0))


def test_a_window_slides_and_an_input_may_name_its_size():
    def frame(x, weights, window):
        total = ops.reduce(window * weights, "sum")
        return total, ops.slice_range(ops.concat([window, x], 0), 0, -2, None)

    stream = compiled(frame, [1], [PAST], [PAST]).stream({"x2": "y1"}, maximum=2)
    calls = ([1], []), ([2], [1]), ([3], [10, 1]), ([4], [10, 1])
    assert [stream.step(*call)[0] for call in calls] == [0, 1, 12, 23]
    with pytest.raises(gw.Error, match="does not match"):
        stream.step([5], [1])


def test_an_output_that_grows_is_for_step_alone():
    stream = compiled(lambda x, s: [ops.concat([s, x], 0)] * 2, [1], [PAST]).stream({"x1": "y1"}, maximum=4)
    assert [stream.step([n])[0].tolist() for n in (1, 2)] == [[1], [1, 2]]
    with pytest.raises(gw.UnsupportedError, match=r"output 'y0' .* may differ from frame to frame"):
        stream.scan(normal(2, 1))


def test_a_long_scan_needs_no_more_room_than_its_outputs(model, monkeypatch):
    monkeypatch.setattr(scanning, "_MOST_FRAMES", 32)
    stats = model.stream({"x1": "y1"})._programs.scan((("batch", 7),), (), ("x0",)).stats
    short, long = (stats.at({"frames": n}).arena_bytes for n in (3200, 6400))
    assert long - short <= 3200 * 7 * 3 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": ["x1"]}, "state cannot be"),
        ({"state": {"x11": "y1"}}, r"no input 'x11'\nIts inputs include \['x1'\]"),
        ({"state": {"x1": "h"}}, "no output 'h'"),
        ({"state": {"x1": "y0"}}, r"is float32\[rows, 8\], but its next value is float32\[rows, 3\]"),
        ({"state": {"x1": "y1"}, "maximum": 0}, "maximum cannot be 0"),
    ],
)
def test_bad_state_is_refused(model, options, message):
    with pytest.raises(gw.InputError, match=message):
        model.stream(**options)


def test_sizes_that_nothing_gives_are_asked_for():
    with pytest.raises(gw.InputError, match=r"grows along axis 0.*\n.*maximum=N"):
        compiled(lambda x, s: ops.concat([s, x], 0), [1], [PAST]).stream({"x1": "y0"})
    with pytest.raises(gw.InputError, match="no other input gives the size batch"):
        compiled(lambda x, s: s + x, [1], [BATCH]).stream({"x1": "y0"})


def test_bad_frames_are_refused(model):
    stream = model.stream({"x1": "y1"})
    for _ in range(2):
        with pytest.raises(gw.InputError, match="takes 1 inputs, but 2"):
            stream.step(normal(2, 5), normal(2, 8))
        with pytest.raises(gw.InputError, match="'x0' must be"):
            stream.step(normal(2, 6))
        with pytest.raises(gw.InputError, match="'x0' must be"):
            stream.scan(normal(3, 2, 6))
        with pytest.raises(gw.InputError, match="time as an extra first axis"):
            stream.scan(normal(2, 5))
        stream.step(normal(2, 5))


def test_a_stream_outlives_its_model_and_then_frees_its_code():
    stream = compiled(lambda x, s: [x + s] * 2, [1], [1]).stream({"x1": "y1"})
    assert [stream.step([2])[0] for _ in range(2)] == [2, 4]
    program = weakref.ref(stream._programs.step(()))
    del stream
    gc.collect()
    assert program() is None


def test_frames_may_change_size():
    stream = compiled(lambda x, s: [ops.reduce(x, "sum") + s] * 2, [NEW], []).stream({"x1": "y1"})
    assert [stream.step(np.ones(n, F32))[0] for n in (2, 2, 3, 0, 2)] == [2, 4, 7, 7, 9]
    assert stream.scan(np.ones((2, 5), F32))[0].tolist() == [14, 19]


def test_growth_keeps_to_the_sizes_that_the_model_was_made_for():
    def frame(x, rows):
        return ops.reduce(rows, "sum"), ops.concat([rows, x], 0)

    stream = compiled(frame, [1], [symbol("past", 2)]).stream({"x1": "y1"}, maximum=9)
    with pytest.raises(gw.Error, match="starts empty and grows"):
        stream.step([1])
