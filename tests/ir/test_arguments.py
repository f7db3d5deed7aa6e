import array

import numpy as np
import pytest

from graphweld.errors import InputError
from graphweld.ir import TensorType, symbol
from graphweld.ir.arguments import as_array, match_arguments
from graphweld.ir.types import BF16
from tests.graphs import normal

n = symbol("n", low=1, high=8)
INPUTS = {"a": TensorType((n, 2)), "b": TensorType((2 * n,))}


def test_arguments_come_in_order_or_by_name_and_are_not_copied():
    a, b = normal(2, 3).T, array.array("f", range(6))
    for arguments in ((a, b), ({"b": b, "a": a},)):
        arrays, sizes = match_arguments(INPUTS, (), arguments)
        assert sizes == {"n": 3} and arrays[0] is a and np.shares_memory(arrays[1], np.frombuffer(b, np.float32))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((normal(3, 2),), "takes 2 inputs, but 1"),
        (({"a": normal(3, 2), "c": normal(6)},), "'b' is not given; 'c' is not an input"),
        ((normal(3, 2), normal(5)), r"'b' must be float32\[2\*n\] with n = 3"),
        ((normal(3, 3), normal(6)), "'a' must be"),
        ((normal(6), normal(6)), "'a' must be"),
        ((normal(9, 2), normal(18)), "1 <= n <= 8"),
        ((normal(0, 2), normal(0)), "1 <= n <= 8"),
        ((normal(3, 2, dtype=np.float64), normal(6)), r"astype\('float32'\)"),
        (("text", normal(6)), "array of numbers"),
        (([[1], [2, 3]], normal(6)), "cannot be read"),
    ],
)
def test_a_wrong_argument_is_named(arguments, problem):
    with pytest.raises(InputError, match=problem):
        match_arguments(INPUTS, (), arguments)


def test_a_fraction_is_not_taken_for_an_integer():
    with pytest.raises(InputError, match="must be int64"):
        match_arguments({"k": TensorType((), "int64")}, (), [1.5])


def test_a_written_input_must_be_writable_and_alone():
    inputs, base = dict.fromkeys("ab", TensorType((3,))), normal(6)
    cases = {
        "read-only": np.broadcast_to(normal(3), 3),
        "elements overlap": np.lib.stride_tricks.as_strided(normal(3), (3,), (0,)),
        "overlaps input 'b'": base[:3],
    }
    for problem, a in cases.items():
        with pytest.raises(InputError, match=problem):
            match_arguments(inputs, ["a"], [a, base[1::2]])
    assert match_arguments(inputs, ["a"], [base[::2], base[1::2]])[0][0].base is base


def test_pytorch_tensors_are_viewed_in_place():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True)
    view = as_array(tensor, "x")
    assert (view.dtype, view.tolist(), view.ctypes.data) == (BF16, [1.5, -2], tensor.data_ptr())
