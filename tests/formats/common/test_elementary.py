"""The elementary functions are exact and finite where a math library's are, in every reader."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphweld as gw
from graphweld import ops
from graphweld.formats.common.elementary import FUNCTIONS
from tests.graphs import trace


def run(function, *arrays):
    return gw.compile(trace(function, *arrays))(*arrays)[0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_powers_of_two_and_their_logarithms_are_exact(dtype):
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    powers = np.ldexp(1.0, exponents).astype(dtype)
    np.testing.assert_array_equal(run(FUNCTIONS["log2"], powers), exponents)
    np.testing.assert_array_equal(run(FUNCTIONS["exp2"], exponents.astype(dtype)), powers)


@pytest.mark.parametrize(("dtype", "most"), [("float32", 37), ("float64", 307)])
def test_log10_of_a_power_of_ten_is_whole(dtype, most):
    exponents = np.arange(-most, most + 2)
    np.testing.assert_array_equal(run(FUNCTIONS["log10"], np.array([f"1e{n}" for n in exponents], dtype)), exponents)


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 24), ("float64", 53)])
def test_a_whole_power_is_exact(dtype, bits):
    table = np.array([(b, n, b**n) for b in range(2, 200) for n in range(bits) if b**n < 2**bits], dtype)
    np.testing.assert_array_equal(run(ops.pow, table[:, 0], table[:, 1]), table[:, 2])


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_the_edges_agree_with_numpy(name):
    sizes = [0, 1e-30, 1e-4, 0.5, 0.999, 1, 1.0001, 3, 20, 88.9, 89.4, 90, 1e9, 1e20, 3e38, math.inf, math.nan]
    x = np.float32([*sizes, *(-size for size in sizes)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(FUNCTIONS[name], x), expected, rtol=1e-6, atol=1e-44)


def onnx_cosh():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Cosh", ["x"], ["y"])], "g", [x], [y])
    return helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    "source",
    [
        "graph(%x : Float(1)):\n  %y : Float(1) = aten::cosh(%x)\n  return (%y)\n",
        "def @main(%x: Tensor[(1), float32]) { cosh(%x) }",
        "program(1.3) { func main<ios18>(tensor<fp32, [1]> x) { tensor<fp32, [1]> y = cosh(x = x); } -> (y); }",
        onnx_cosh(),
    ],
    ids=["aten", "relay", "mil", "onnx"],
)
def test_cosh_is_finite_just_below_its_overflow(source):
    np.testing.assert_allclose(gw.compile(gw.loads(source))(np.float32([89.25]))[0], math.cosh(89.25), rtol=1e-6)
