"""C libraries against the interpreter, natively, under valgrind, and on the other architecture."""

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from tests.c_programs import every_platform, foreign, outputs_in_c
from tests.graphs import all_samples, assert_close, normal, sample_graph, trace
from tests.random_graphs import random_graph

exhaustive = pytest.mark.exhaustive
SAMPLE_GROUPS, SEEDS_IN_GROUP = 16, 25


def assert_agree(where, folder, cases, tolerance=1e-4, threads=2, precision="default"):
    """`cases` maps names to graphs and their inputs."""
    results = outputs_in_c(where, folder, list(cases.values()), threads, precision=precision, maximum=1000)
    wrong = {}
    for (name, (graph, arrays)), actual in zip(cases.items(), results, strict=True):
        try:
            for ours, expected in zip(actual, gw.interpret(graph, *arrays, precision=precision), strict=True):
                assert_close(ours, expected, tolerance)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong


def case(function, *arrays):
    return trace(function, *arrays), arrays


def convolution(image, outputs, window, stride=1, groups=1):
    weight, pads = normal(outputs, image[1] // groups, window, window), [(window // 2,) * 2] * 2
    return case(
        lambda x: ops.relu(ops.conv(x, ops.constant(weight), [stride] * 2, pads, groups=groups)), normal(*image)
    )


def product(rows, depth, columns, dtype=np.float32):
    weight = normal(depth, columns, dtype=dtype)
    return case(lambda x: ops.tanh(x @ ops.cast(ops.constant(weight), np.float32) * 0.05), normal(rows, depth))


def attention(length):
    arrays = (normal(2, length, 24, seed=seed) for seed in range(3))
    return case(lambda q, k, v: ops.softmax(q @ ops.swap_axes(k) * 0.2) @ v, *arrays)


@every_platform
def test_the_main_kernels(find, tmp_path):
    cases = {
        "winograd": convolution((1, 64, 14, 15), 64, 3),
        "depthwise": convolution((1, 19, 17, 17), 19, 3, groups=19),
        "attention": attention(67),
        "half weights": product(5, 131, 67, np.float16),
    }
    assert_agree(find(), tmp_path, cases)


@exhaustive
@every_platform
def test_products_of_many_tiles(find, tmp_path):
    cases = {
        "stem": convolution((2, 3, 61, 47), 35, 7, stride=2),
        "pointwise": convolution((1, 131, 23, 19), 70, 1),
        "winograd": convolution((2, 64, 29, 31), 80, 3),
        "deep": convolution((1, 515, 9, 7), 67, 3, stride=2),
        "grouped": convolution((2, 36, 17, 17), 30, 3, groups=3),
        "depthwise": convolution((1, 67, 33, 33), 67, 5, stride=2, groups=67),
        "attention": attention(197),
        "one row": product(1, 1031, 263),
        "blocks": product(101, 2113, 131, np.float16),
        "arguments": case(ops.matmul, normal(43, 517), normal(517, 67)),
        "dots": case(lambda a, b: a @ ops.swap_axes(b), normal(3, 517), normal(67, 517)),
        "doubles": case(ops.matmul, normal(43, 117, dtype=float), normal(117, 67, dtype=float)),
    }
    assert_agree(find(), tmp_path, cases, threads=3)


def check_samples(where, folder, samples):
    assert_agree(where, folder, {sample.id: sample_graph(*sample.values) for sample in samples}, 1e-5)


def test_a_spread_of_samples_and_random_graphs_on_the_other_architecture(tmp_path):
    check_samples(foreign(), tmp_path, all_samples()[::61])
    assert_agree(foreign(), tmp_path, {seed: random_graph(seed) for seed in range(4)})


@exhaustive
@every_platform
@pytest.mark.parametrize("group", range(SAMPLE_GROUPS))
def test_samples(find, group, tmp_path):
    check_samples(find(), tmp_path, all_samples()[group::SAMPLE_GROUPS])


@exhaustive
@every_platform
@pytest.mark.parametrize("first", range(0, 350, SEEDS_IN_GROUP))
def test_random_graphs(find, first, tmp_path):
    assert_agree(find(), tmp_path, {seed: random_graph(seed) for seed in range(first, first + SEEDS_IN_GROUP)})


@exhaustive
def test_strict_half_precision_on_the_other_architecture(tmp_path):
    cases = {seed: random_graph(seed, dtype=np.float16) for seed in range(15)}
    assert_agree(foreign(), tmp_path, cases, precision="strict")
