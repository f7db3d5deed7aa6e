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
