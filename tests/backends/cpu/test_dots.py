"""Every dot instruction: in its real target's code, by its meaning on any machine, and run where that is possible."""

import re

import numpy as np
import pytest
import torch

import graphweld as gw
from graphweld import ops
from graphweld.backends.cpu.targets import find_target
from graphweld.compiler.pipeline import show
from graphweld.ir import TensorType, dims
from graphweld.ir.types import BF16, F32, I8, I16, I32, U8
from tests.c_programs import emulated, outputs_in_c
from tests.disguises import disguise
from tests.graphs import assert_close, normal, trace

INSTRUCTIONS = {
    "x86-64-v3": "vpmaddwd",
    "x86-64-v3+vnni": r"\{vex\}\s+vpdpbusd",
    "x86-64-v4": "vpmaddwd.*zmm",
    "x86-64-v4+vnni": "vpdpbusd.*zmm",
    "x86-64-v4+vnni+amx": "tdpbusd|vpdpbusd.*zmm",
    "aarch64": "smlal",
    "aarch64+dotprod": r"\bsdot",
    "aarch64+dotprod+i8mm": "usmmla|usdot|sudot",
}


def extreme(dtype, *shape):
    """The first rows and columns meet at the ends of the type's range."""
    limits = np.iinfo(dtype)
    array = np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    array[:1], array[1:2] = limits.max, limits.min
    return array


def matmul(dtype, rows, depth, columns, zero_point=0, bits=8):
    x, w = extreme(dtype, rows, depth), extreme(I8, columns, depth).T >> 8 - bits

    def function(x):
        return ops.matmul(ops.cast(x, I16) - zero_point if zero_point else x, ops.constant(w), I32)

    return trace(function, x), [x], (x.astype(np.int64) - zero_point) @ w


def conv(dtype, channels, zero_point):
    x, w = extreme(dtype, 2, channels, 7, 6), extreme(I8, 19, channels, 3, 3)
    pads = [(1, 1)] * 2
    graph = trace(lambda x: ops.conv(ops.cast(x, I16) - zero_point, ops.constant(w), pads=pads, accumulator=I32), x)
    return graph, [x], torch.conv2d(torch.tensor(x - float(zero_point)), torch.tensor(w * 1.0), padding=1).numpy()


def blocks():
    """Each block of the row reaches 127, so rounding it to int8 changes nothing."""
    x = extreme(I8, 5, 256).clip(-127).astype(F32)
    x[:, ::32] = -127
    codes = extreme(U8, 72, 256).T >> 4
    constants = codes, np.ones((8, 72), F32), np.array(8, U8)
    graph = trace(lambda x: ops.block_matmul(x, *map(ops.constant, constants), bits=4, rounds=True), x)
    return graph, [x], x @ (codes - 8.0)


def cases():
    products = matmul(U8, 10, 301, 40), matmul(I8, 1, 1030, 33), matmul(U8, 3, 64, 17, 131), matmul(I16, 3, 65, 20)
    narrow = (matmul(U8, 3, 64, 16, bits=bits) for bits in (5, 6, 7))  # for the rows that sum in 16 bits
    # For the matrix instructions: whole tiles, part of one, and depths that only some sizes of step divide.
    tiles = matmul(U8, 64, 128, 64), matmul(I8, 51, 72, 75, -5), matmul(U8, 7, 2048, 9), matmul(U8, 230, 40, 33)
    return *products, *narrow, *tiles, conv(U8, 72, 0), conv(U8, 3, 7), conv(I8, 16, -3), blocks()


def inner_loops(text, instruction):
    blocks = re.findall(r"^(\.LBB\w+):$((?:\n\t.*)+)", text, re.M)
    loops = [body.split(f"{label}\n")[0] for label, body in blocks if f"{label}\n" in f"{body}\n"]
    return [body for body in loops if re.search(instruction, body)]


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_the_plain_expansion_is_exact(target, monkeypatch):
    disguise(target, monkeypatch)
    for graph, arrays, expected in cases():
        np.testing.assert_array_equal(gw.compile(graph)(*arrays)[0], expected)


@pytest.mark.parametrize("target", [name for name in INSTRUCTIONS if find_target(name).runs_here])
def test_the_instruction_is_exact(target):
    for graph, arrays, expected in cases():
        np.testing.assert_array_equal(gw.compile(graph, target=target)(*arrays)[0], expected)


@pytest.mark.parametrize("target", [name for name in INSTRUCTIONS if name.startswith("aarch64")])
def test_neon_is_exact_under_emulation(target, tmp_path):
    results = outputs_in_c(emulated(target), tmp_path, [case[:2] for case in cases()])
    for (result,), (*_, expected) in zip(results, cases(), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("target", "instruction"), INSTRUCTIONS.items())
@pytest.mark.parametrize("rows", [1, 96])
def test_the_inner_loop_has_the_instruction_and_stays_in_registers(target, instruction, rows):
    loops = inner_loops(show(matmul(U8, rows, 512, 384)[0], "asm", target=target), instruction)
    assert loops and not [body for body in loops if re.search(r"\(%rsp|\[sp\b", body)]


@pytest.mark.parametrize(
    ("target", "rows", "depth", "instruction"),
    [
        ("x86-64-v4+vnni+amx", 96, 512, "tdpbusd"),
        ("x86-64-v4+vnni+amx", 1, 512, "vpdpbusd"),
        ("x86-64-v4+vnni+amx", 96, 4 * 37, "vpdpbusd"),
        ("aarch64+i8mm", 96, 512, "usmmla"),
        ("aarch64+i8mm", 1, 512, "usdot"),
        ("aarch64+i8mm", 96, 4 * 37, "usdot"),
    ],
)
def test_matrix_instructions_take_the_products_that_fill_them(target, rows, depth, instruction):
    text = show(matmul(U8, rows, depth, 384)[0], "asm", target=target).replace("sudot", "usdot")
    assert set(re.findall(r"\b(tdpbusd|vpdpbusd|usmmla|usdot)", text)) == {instruction}


@pytest.mark.parametrize("target", ["x86-64-v4+vnni+amx", "aarch64+dotprod+i8mm"])
def test_matrix_instructions_take_any_number_of_rows(target, monkeypatch):
    disguise(target, monkeypatch)
    weights = extreme(I8, 96, 40)
    graph = trace(lambda x: ops.matmul(x, ops.constant(weights), I32), TensorType((dims.symbol("n"), 96), U8))
    model = gw.compile(graph)
    for rows in (0, 1, 15, 16, 17, 32, 47, 193, 400):
        x = extreme(U8, rows, 96)
        np.testing.assert_array_equal(model(x)[0], x.astype(np.int64) @ weights)


@pytest.mark.parametrize("target", [name for name in INSTRUCTIONS if "+" in name])
def test_blockwise_weights_use_the_instruction(target):
    assert re.search(INSTRUCTIONS[target], show(blocks()[0], "asm", target=target))


BFLOAT16 = {"x86-64-v4+bf16": "vdpbf16ps", "x86-64-v4+amx": "tdpbf16ps", "aarch64+bf16": "bfmmla"}


def bfloat16_cases():
    """The inputs are whole bfloat16s, since a target may or may not round them."""

    def rounded(array):
        return torch.tensor(array).bfloat16().double()

    for rows, depth in ((13, 302), (1, 1030), (45, 256)):
        x, w = rounded(normal(rows, depth)).float().numpy(), normal(depth, 70, seed=1)
        yield trace(lambda x, w=w: x @ ops.constant(w), x), [x], rounded(x) @ rounded(w)
    x, w = rounded(normal(2, 18, 7, 6)).float().numpy(), normal(35, 18, 3, 3, seed=1)
    graph = trace(lambda x: ops.conv(x, ops.constant(w), pads=[(1, 1)] * 2), x)
    yield graph, [x], torch.conv2d(rounded(x), rounded(w), padding=1)


@pytest.mark.parametrize("target", BFLOAT16)
def test_bfloat16_pairs_are_summed_in_float32(target, monkeypatch):
    if not find_target(target).runs_here:
        disguise(target, monkeypatch)
    for graph, arrays, expected in bfloat16_cases():
        assert_close(gw.compile(graph, precision="bfloat16", target=target)(*arrays)[0], expected.float().numpy())


def test_neons_bfloat16_under_emulation(tmp_path):
    products = list(bfloat16_cases())
    results = outputs_in_c(emulated("aarch64+bf16"), tmp_path, [case[:2] for case in products], precision="bfloat16")
    for (result,), (*_, expected) in zip(results, products, strict=True):
        assert_close(result, expected.float().numpy())


@pytest.mark.parametrize(("target", "instruction"), BFLOAT16.items())
def test_bfloat16_instructions_are_used_only_when_asked_for(target, instruction):
    graph = trace(lambda x: x @ ops.cast(ops.constant(normal(512, 384), BF16), F32), normal(96, 512))
    loops = inner_loops(show(graph, "asm", "bfloat16", target), instruction)
    assert loops and not [body for body in loops if re.search(r"\(%rsp|\[sp\b", body)]
    assert instruction not in show(graph, "asm", target=target)
