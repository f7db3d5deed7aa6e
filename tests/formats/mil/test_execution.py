import numpy as np
import pytest

import graphweld as gw

COLLATZ = """func main<ios18>(tensor<int32, [1]> start, state<tensor<int32, [1]>> odd) {
    int32 one = const()[val = int32(1)];
    tensor<int32, [1]> last, int32 steps = while_loop(loop_vars = (start, int32(0)))[name = string("loop")]
        (tensor<int32, [1]> n, int32 count) {
            tensor<bool, [1]> again = greater(x = n, y = one);
        } -> (again)
        (tensor<int32, [1]> n, int32 count) {
            tensor<int32, [1]> rest = mod(x = n, y = int32(2));
            tensor<bool, [1]> is_odd = equal(x = rest, y = one);
            tensor<int32, [1]> next = cond(pred = is_odd) {
                tensor<int32, [1]> seen = read_state(input = odd);
                tensor<int32, [1]> more = add(x = seen, y = one);
                tensor<int32, [1]> now = coreml_update_state(state = odd, value = more);
                tensor<int32, [1]> triple = mul(x = n, y = int32(3));
                tensor<int32, [1]> up = add(x = triple, y = one);
            } -> (up) {
                tensor<int32, [1]> down = floor_div(x = n, y = int32(2));
            } -> (down);
            int32 counted = add(x = count, y = one);
        } -> (next, counted);
} -> (steps);"""


def test_a_branch_in_a_loop_that_writes_state():
    model = gw.compile(gw.loads(COLLATZ), threads=1)
    for start, steps, odd_steps in ((1, 0, 0), (6, 8, 2), (27, 111, 41)):
        odd = np.int32([100])
        assert model(np.int32([start]), odd)[0] == steps
        assert odd == 100 + odd_steps


@pytest.mark.parametrize(
    ("old", "new", "message", "line"),
    [
        ("floor_div", "halve", "operations: halve", 17),
        ("(x = count,", "(x = triple,", "triple is not defined", 19),
        ("-> (next, counted)", "-> (next)", "1 results or operands, but 2", 3),
        ("-> (again)", "-> ()", "condition gives one result", 3),
        ("-> (down)", "-> (is_odd)", "differ in rank or dtype", 10),
    ],
)
def test_bad_blocks(old, new, message, line):
    with pytest.raises(gw.Error, match=message) as caught:
        gw.loads(COLLATZ.replace(old, new))
    assert caught.value.where.line == line


SPARSE = """func main<ios18>() {
    tensor<fp32, [2, 2]> w = constexpr_sparse_to_dense(
        mask = tensor<uint1, [2, 2]>([[0, 1], [1, 0]]), nonzero_data = tensor<fp32, [2]>([5, 7]));
} -> (w);"""


def test_a_compressed_weight_is_expanded_unless_a_part_is_replaced():
    assert gw.loads(SPARSE).weights["w"].tolist() == [[0, 5], [7, 0]]
    replaced = gw.loads(SPARSE, weights={"w.nonzero_data": np.float32([1, 2])})
    assert gw.interpret(replaced)[0].tolist() == [[0, 1], [2, 0]]


def test_a_mask_that_does_not_match_its_values():
    with pytest.raises(gw.ReadError, match="marks 3 elements, but there are 2"):
        gw.loads(SPARSE.replace("[1, 0]]", "[1, 1]]"))


def test_buffers_and_operations_with_their_own_operation_set():
    buffer = "tensor_buffer<fp32, shape=[1, 2], strides=[32, 1], interleave_factors=[1, 1]>"
    graph = gw.loads(f"""func main<ios18>({buffer} given) {{
        tensor<fp32, [1, 2]> x = tensor_buffer_to_tensor<ios17>(input = given); /* as the Neural Engine has it */
        tensor<fp32,[1,2] > y = mul(x=x, y=fp32(2.5E1));
        {buffer} z = tensor_to_tensor_buffer<ios17>(input = y, strides = tensor<int64, [2]>([32, 1]));
    }} -> (z);""")
    assert gw.interpret(graph, np.float32([[1, 2]]))[0].tolist() == [[25, 50]]


LISTS = """func main<ios18>(tensor<fp32, [?, 2]> x, int32 at) {
    tensor<int32, [2]> sizes = shape(x = x);
    int32 count = gather(x = sizes, indices = int32(0));
    list<tensor<fp32, [2]>, ?> blank = make_list(dtype = string("fp32"), elem_shape = int32(2), init_length = count);
    list<tensor<fp32, [2]>, ?> some = list_write(index = at, ls = blank, value = tensor<fp32, [2]>([7, 8]));
    tensor<int32, [?]> places = range_1d(start = int32(0), end = count, step = int32(1));
    tensor<fp32, [?, 2]> y = list_gather(indices = places, ls = some);
} -> (y);"""


def test_a_list_does_not_grow():
    graph, x = gw.loads(LISTS), np.zeros((2, 2), np.float32)
    assert gw.interpret(graph, x, np.int32(1))[0].tolist() == [[0, 0], [7, 8]]
    with pytest.raises(gw.Error, match="index"):
        gw.interpret(graph, x, np.int32(2))
    with pytest.raises(gw.UnsupportedError, match="items have the variable shape"):
        gw.loads(LISTS.replace("elem_shape = int32(2)", 'elem_shape = string("is0")'))


@pytest.mark.parametrize("classes", ["labels", 'list<string, 2>(["cat", "dog"])'])
def test_a_classifier(classes):
    graph = gw.loads(f"""func main<ios18>(tensor<fp32, [2]> p) {{
        list<string, 2> labels = const()[val = list<string, 2>(["cat", "dog"])];
        string label, dict<string, fp64> table = classify(classes = {classes}, probabilities = p);
    }} -> (label, table);""")
    assert list(graph.outputs) == ["table"]


@pytest.mark.parametrize(
    ("allowed", "is_noted"),
    [
        ('("RangeDims", {{"x", [[2, 2], [1, 9]]}})', True),
        ('("RangeDims", {{"x", [[2, 2], [1, -1]]}})', False),
        ('("EnumeratedShapes", {{"a", {{"x", [2, 1]}}}, {"b", {{"x", [2, 9]}}}})', True),
    ],
)
def test_declared_sizes_are_noted_and_not_enforced(allowed, is_noted):
    information = (
        f'FlexibleShapeInformation = tuple<string, string>((("DefaultShapes", {{{{"x", [2, 1]}}}}), {allowed}))'
    )
    graph = gw.loads(f"func main<ios18>(tensor<fp32, [2, ?]> x) [{information}] {{ }} -> (x);")
    assert any("allows x only some shapes, by default 2x1" in note for note in graph.notes) == is_noted
    assert gw.interpret(graph, np.ones((2, 20), np.float32))[0].shape == (2, 20)


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("random_uniform(shape = count, low = fp16(2), high = fp16(4))", 3, 3**-0.5),
        ("random_normal(shape = count, mean = fp16(-1), stddev = fp16(2), seed = int32(7))", -1, 2),
        ("random_bernoulli(shape = count, prob = fp16(0.2))", 0.2, 0.4),
        ('random_categorical(x = tensor<fp16, [3]>([4, 0, 1]), mode = string("probs"), size = int32(40000))', 0.4, 0.8),
    ],
)
def test_random_numbers_follow_their_distribution(call, mean, deviation):
    count = "tensor<int32, [1]> count = const()[val = tensor<int32, [1]>([40000])];"
    graph = gw.loads(f"func main<ios18>() {{ {count} tensor<fp16, [40000]> y = {call}; }} -> (y);")
    y = gw.interpret(graph)[0].astype(float)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)
    assert any("seeds" in note for note in graph.notes) == ("seed" in call)


def test_a_split_whose_sizes_are_in_an_absent_weight_file():
    text = """func main<ios18>(tensor<int32, [1, 3]> x) {
        tensor<int32, [2]> sizes = const()[val = tensor<int32, [2]>(BLOBFILE(path = string("w"), offset = uint64(64)))];
        tensor<int32, [1, 1]> a, tensor<int32, [1, 2]> b = split(axis = int32(-1), split_sizes = sizes, x = x);
    } -> (b);"""
    graph = gw.loads(text)
    assert gw.interpret(graph.bind(gw.stand_ins(graph)), np.int32([[4, 5, 6]]))[0].tolist() == [[5, 6]]
    with pytest.raises(gw.Error, match="split_sizes must be known"):
        gw.loads(text.replace("[1, 2]> b", "[1, ?]> b"))
