"""Generated elementwise code against the NumPy evaluation that defines each operation."""

import json

import numpy as np
import pytest

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.kernels.arithmetic import apply, cast
from graphweld.backends.cpu.llvm.machine_code import linked_code
from graphweld.backends.cpu.targets import TARGETS
from graphweld.ir.types import BF16, BOOL, DTYPES, F16, F32, F64, FLOATS, I8, I32, I64, NARROW_FLOATS, U8, U16, U64
from graphweld.ops import elementwise
from tests.native import every_target, link, vectorize

ALL = sorted(DTYPES, key=str)
COMPUTED = [dtype for dtype in ALL if dtype not in NARROW_FLOATS]
OPERATIONS = [op for op in vars(elementwise).values() if isinstance(op, elementwise.Arithmetic)]
APPROXIMATED = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc", "sin", "cos", "atan2", "pow"}


def awkward(dtype, count=24):
    """The values at which things go wrong, then random bits."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [0, 1e-40, 0.5, 1, 1.5, 2.5, 127.9, 256, 65519.9, 65520, 2**31, 2**32, 2**63, 2**64, np.inf, np.nan]
        with np.errstate(over="ignore"):
            edges = np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)
    else:
        width = 8 * dtype.itemsize
        sizes = [0, 1, 2, 3, 7, width - 1, width, width + 1, 2 ** (width - 1) - 1, 2 ** (width - 1), 2**24 + 2**16 + 1]
        edges = np.array([sign * size % 2**64 for size in sizes for sign in (1, -1)], U64).astype(dtype)
    return np.concatenate([edges, np.frombuffer(np.random.default_rng(0).bytes(count * dtype.itemsize), dtype)])


def assert_same(actual, expected, label=""):
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = (x.astype(F64) if x.dtype in FLOATS else x for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected, label)
    if actual.dtype == F64 and label not in ("maximum", "minimum"):  # NumPy returns either of two zeros
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]), label)


def check(op, actual, *operands):
    if op.name in ("div", "rem") and operands[1].dtype not in FLOATS:  # any result will do for a divisor of 0
        actual, *operands = (x[operands[1] != 0] for x in (actual, *operands))
    with np.errstate(all="ignore"):
        if op.name in APPROXIMATED and actual.dtype in FLOATS:
            info = np.finfo(actual.dtype)
            expected = op.evaluate(*(x * 1 for x in operands))  # the product quiets a NaN
            np.testing.assert_allclose(actual, expected, 10 * info.eps, 4 * info.smallest_subnormal, err_msg=op.name)
        else:
            assert_same(actual, op.evaluate(*operands), op.name)


def operations_on(dtype):
    return [op for op in OPERATIONS if dtype in op.dtypes]


def many_results(generate, dtypes, results, lanes):
    """One function that stores all that `generate` returns, since each compilation has a fixed cost."""

    @k.function("map", k.INDEX, *([dtype] for dtype in (*dtypes, *results)))
    def function(count, *arrays):
        for i in k.loop(count // lanes):
            at = i * lanes + k.lane(lanes)
            for out, value in zip(arrays[len(dtypes) :], generate(*(x[at] for x in arrays[: len(dtypes)]))):
                out[at] = value

    return function


def every_operation(dtype, lanes):
    ops = operations_on(dtype)
    results = [BOOL if op.compares else dtype for op in ops]
    return many_results(lambda *x: [apply(op.name, *x[: op.arity]) for op in ops], [dtype] * 2, results, lanes)


def every_cast(source, lanes):
    return many_results(lambda x: [cast(x, dtype) for dtype in ALL], [source], ALL, lanes)


def padded(x):
    return np.resize(x, x.size + -x.size % 16)


@every_target
@pytest.mark.parametrize("lanes", [1, 4, 16])
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_operations_match_their_definitions(dtype, lanes, target):
    operands = [padded(x) for x in np.meshgrid(awkward(dtype), awkward(dtype))]
    outs = {op: np.empty(operands[0].size, BOOL if op.compares else dtype) for op in operations_on(dtype)}
    link(every_operation(dtype, lanes), target)(operands[0].size, *operands, *outs.values())
    for op, actual in outs.items():
        check(op, actual, *operands[: op.arity])


@pytest.mark.parametrize("kind", ["literal", "scalar"])
@pytest.mark.parametrize("dtype", [BOOL, I8, U8, I32, I64, F32], ids=str)
def test_either_operand_may_be_a_literal_or_a_scalar(dtype, kind):
    ops, x = [op for op in operations_on(dtype) if op.arity == 2], padded(awkward(dtype))
    for value in np.unique(np.array([0, -1, 3, 70]).astype(dtype)):
        cases = [(op, order) for op in ops for order in (1, -1)]
        outs = [np.empty(x.size, BOOL if op.compares else dtype) for op, _ in cases]

        def generate(x, y, value=value, cases=cases):
            y = k.literal(value.item(), dtype) if kind == "literal" else k.extract(y, 0)
            return [apply(op.name, *(x, y)[::order]) for op, order in cases]

        y = np.full_like(x, value)
        link(many_results(generate, [dtype] * 2, [out.dtype for out in outs], 4))(x.size, x, y, *outs)
        for (op, order), actual in zip(cases, outs):
            check(op, actual, *(x, y)[::order])


def test_select_spreads_a_scalar_condition_or_scalar_choices():
    def generate(condition, x):
        by_lane = apply("select", condition, k.literal(100, I32), k.literal(200, I32))
        return by_lane + apply("select", k.extract(condition, 0), x, k.literal(0, I32))

    choose = vectorize(generate, BOOL, I32, result=I32, lanes=2)
    assert choose([True, False, False, True], [1, 2, 3, 4]).tolist() == [101, 202, 200, 100]


@every_target
@pytest.mark.parametrize("lanes", [1, 4, 16])
@pytest.mark.parametrize("source", ALL, ids=str)
def test_casts_match_their_definition(source, lanes, target):
    x = padded(np.arange(2**16, dtype=U16).view(source) if source.itemsize == 2 else awkward(source, 4000))
    outs = [np.empty(x.size, dtype) for dtype in ALL]
    link(every_cast(source, lanes), target)(x.size, x, *outs)
    for actual in outs:
        with np.errstate(all="ignore"):
            assert_same(actual, elementwise.cast.evaluate(x, dtype=actual.dtype), f"to {actual.dtype}")


@every_target
@pytest.mark.parametrize(("source", "dtype"), [(F64, F16), (F32, F16), (F32, BF16)], ids=str)
def test_narrowing_rounds_once_with_ties_to_even(source, dtype, target):
    below = np.arange(np.array(np.inf, dtype).view(U16) - 1, dtype=U16)
    low, high = (patterns.view(dtype).astype(source) for patterns in (below, below + 1))
    ties = low + (high - low) / 2
    narrow = vectorize(lambda x: cast(x, dtype), source, result=dtype, target=target)
    np.testing.assert_array_equal(narrow(np.nextafter(ties, low)).view(U16), below)
    np.testing.assert_array_equal(narrow(ties).view(U16), below + below % 2)
    np.testing.assert_array_equal(narrow(np.nextafter(ties, high)).view(U16), below + 1)


def test_a_nan_with_only_low_payload_bits_stays_nan_in_bfloat16():
    x = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(F32)
    assert np.isnan(vectorize(lambda x: cast(x, BF16), F32, result=BF16)(x).astype(F32)).all()


def undefined_symbols(image):
    return list(json.loads(image.partition(b"\n")[0])[1])


@pytest.mark.parametrize("target", TARGETS)
def test_undefined_symbols_can_be_seen(target):
    function = k.function("caller")(lambda: k.call(k.External("elsewhere", None)))
    assert undefined_symbols(linked_code([function], TARGETS[target])) == ["elsewhere"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lanes", [1, 8, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 4, 16, 32))])
def test_no_code_calls_a_library(lanes, target):
    for function in [every_operation(dtype, lanes) for dtype in COMPUTED] + [every_cast(dtype, lanes) for dtype in ALL]:
        assert undefined_symbols(linked_code([function], TARGETS[target])) == []
