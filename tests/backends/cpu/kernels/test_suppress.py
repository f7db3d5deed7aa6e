import numpy as np
import pytest

from graphweld import ops
from graphweld.backends.cpu.kernels.suppress import suppress
from graphweld.ir import TensorType, dims
from tests.native import every_target
from tests.routines import Harness, awkward, outside_calls

ANY = dims.symbol("batch"), dims.symbol("size")


def harness(shape, dtype, inclusive, target=None):
    types = TensorType((*shape, 4), dtype), TensorType(shape, "int64"), TensorType(shape, "bool"), TensorType((), dtype)
    return Harness(suppress, ops.suppress, types, target, inclusive=inclusive)


def detections(shape, dtype):
    """Boxes on a coarse grid, so that many ratios land on a threshold or within rounding of it."""
    random = np.random.default_rng(0)
    starts = random.integers(0, 12, (*shape, 2))
    boxes = np.concatenate([starts, starts + random.integers(0, 7, (*shape, 2))], -1).astype(dtype) / 10
    return boxes, random.integers(-1, 2, shape) << 32, random.random(shape) < 0.9


@every_target
@pytest.mark.parametrize("inclusive", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_size_and_threshold(target, dtype, inclusive):
    kernel = harness(ANY, dtype, inclusive, target)
    for shape in [(0, 5), (2, 0), (1, 1), (3, 16), (3, 17), (2, 300)]:
        boxes, classes, valid = detections(shape, dtype)
        for threshold in (-1, 0, 0.25, 1 / 3, 0.5, 1, np.nan):
            kernel.check(boxes, classes, valid, np.array(threshold, dtype))
            kernel.check(awkward(boxes.shape, dtype), classes, valid, np.array(threshold, dtype))


@every_target
@pytest.mark.parametrize("shape", [(1, 400), (9, 131), (1, 1), (1, 0)])
def test_fixed_sizes(target, shape):
    harness(shape, "float32", True, target).check(*detections(shape, "float32"), np.array(0.45, np.float32))


@pytest.mark.parametrize(("inclusive", "expected"), [(True, [1, 0, 1, 1]), (False, [1, 1, 1, 1])])
def test_only_survivors_of_the_same_class_suppress(inclusive, expected):
    boxes = np.array([[[0, 0, 3, 1], [1, 0, 4, 1], [2, 0, 5, 1], [0, 0, 3, 1]]], np.float32)  # neighbours share half
    arrays = boxes, np.array([[0, 0, 0, 1]]), np.ones((1, 4), bool), np.array(0.5, np.float32)
    (kept,) = harness((1, 4), "float32", inclusive).check(*arrays)
    assert kept[0].tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_neon_code_stands_alone(dtype):
    assert not outside_calls(harness(ANY, dtype, True, "aarch64").assembly())
