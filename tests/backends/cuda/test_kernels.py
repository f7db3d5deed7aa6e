"""Each kind of kernel is right, is fused as it should be, and compiles for real GPUs."""

import re

import numpy as np
import pytest

from graphweld import ops
from graphweld.backends.cuda.architectures import find_architecture
from graphweld.backends.cuda.runtime.gpu import HIDDEN_PARAMETERS
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import BF16, BOOL, DTYPES, F16, F32, F64, I8, U64
from tests.backends.cuda.layers import LAYERS, dense, weight
from tests.backends.cuda.running import assert_agrees, kernels_of, program_of
from tests.backends.cuda.test_agreement import every_arithmetic, every_cast
from tests.graphs import all_samples, normal, sample_graph, trace
from tests.random_graphs import random_graph

EXHAUSTIVE = pytest.mark.exhaustive
TENSOR_CORES = {80: r"mma\.sync", 90: r"wgmma\.mma_async"}


def compiled(graph, number, precision="default"):
    """The PTX of all its kernels, which must have become cubins that the launcher can start."""
    program = program_of(graph, f"cuda+sm{number}", precision)
    results = program.compiled()
    for kernel, result in zip(program.image.kernels, results, strict=True):
        facts, head = result.metadata, re.search(r"\.entry (\w+)\(([^)]*)\)", result.asm["ptx"])
        assert result.asm["cubin"].startswith(b"\x7fELF") and facts.shared <= find_architecture(number).shared_bytes
        assert (facts.num_warps, facts.global_scratch_size, facts.profile_scratch_size) == (kernel.warps, 0, 0)
        assert (head[1], head[2].count(".param")) == (kernel.name, len(kernel.types) + HIDDEN_PARAMETERS)
    return "\n".join(result.asm["ptx"] for result in results)


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_right(name):
    assert_agrees(*LAYERS[name](), tolerance=1e-3 if "rounded" in name else 1e-5)


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if re.search("^dense|attention|norm|softmax|split|vector", name)]
)
def test_it_is_one_kernel(name):
    assert len(kernels_of(LAYERS[name]()[0])) == 1


def test_attention_never_stores_its_scores():
    heads = TensorType((1, 8, symbol("n"), 64), F16)
    program = program_of(trace(lambda *x: ops.attention(*x, causal=True), heads, heads, heads))
    assert program.assembler.arena.nbytes == 0


def test_a_float16_network_keeps_its_activations_in_float16():
    def block(x):
        def layer(x, seed):
            return ops.conv(x, weight(64, 64, 3, 3, dtype=F16, seed=seed), pads=[(1, 1)] * 2)

        x = ops.relu(layer(x, 1))
        return layer(ops.relu(layer(ops.relu(layer(x, 2)), 3) + x), 4)

    launches = program_of(trace(block, normal(1, 64, 8, 8, dtype=F16))).launches
    assert {operand.buffer.dtype for launch in launches[:4] for operand in launch.operands} == {F16}


@pytest.mark.parametrize("number", [80, 90, *(pytest.param(n, marks=EXHAUSTIVE) for n in (86, 100))])
@pytest.mark.parametrize("name", LAYERS)
def test_it_compiles(name, number):
    ptx = compiled(LAYERS[name]()[0], number)
    if re.search("float16|integer|causal", name):
        assert re.search(TENSOR_CORES.get(number, "mma"), ptx)
    else:
        assert "mma" not in ptx and not re.search(r"div\.(full|approx)\.f32|sqrt\.approx", ptx)


@pytest.mark.parametrize(("precision", "operands"), [("tf32", ".tf32"), ("bfloat16", ".bf16")])
def test_coarser_products_come_on_request(precision, operands):
    graph, arrays = dense(F32)
    assert re.search(rf"wgmma\.mma_async\S*{operands}", compiled(graph, 90, precision))
    assert_agrees(graph, arrays, precision=precision, tolerance=1e-3)


@pytest.mark.parametrize("number", [80, 90])
def test_a_large_product_streams_through_shared_memory(number):
    square = TensorType((4096, 4096), F16)
    ptx = compiled(trace(ops.matmul, square, square), number)
    assert re.search(TENSOR_CORES[number], ptx) and "cp.async" in ptx and "st.global.v4" in ptx
    assert "ld.global" not in ptx


def test_elementwise_kernels_move_16_bytes_at_a_time():
    ptx = compiled(trace(lambda x, y: ops.tanh(x + y), TensorType((512, 3, 1024)), TensorType((1024,))), 90)
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}


@pytest.mark.parametrize(
    "dtype",
    [x if x in (F32, I8, BF16, BOOL, U64, F64) else pytest.param(x, marks=EXHAUSTIVE) for x in sorted(DTYPES, key=str)],
)
def test_all_arithmetic_compiles(dtype):
    assert all(".entry" in compiled(make(dtype)[0], 90) for make in (every_arithmetic, every_cast))


@EXHAUSTIVE
@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_samples_compile(op, sample):
    graph = sample_graph(op, sample)[0]
    assert (".entry" in compiled(graph, 90)) == bool(kernels_of(graph))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=EXHAUSTIVE) for n in range(3, 120))])
def test_random_graphs_compile(seed):
    graph, _ = random_graph(seed)
    assert ".entry" in compiled(graph, (80, 90)[seed % 2]) or all(0 in x.shape for x in graph.outputs.values())


def test_indices_have_64_bits_only_where_they_may_need_them():
    def text(size):
        return program_of(trace(ops.neg, TensorType((size,), I8))).text("loops")

    assert "int64" not in text(2**30) and "tl.program_id(0).to(tl.int64)" in text(2**31 + 5)
    assert "tl.program_id(0).to(tl.int64)" in text(symbol("n"))


def test_a_sizes_name_stays_out_of_the_source():
    name = "n):\n    import os  # INDEX"
    graph = trace(lambda x: ops.softmax(x, axis=0), TensorType((symbol(name), 3)))
    assert "import" not in program_of(graph).text("loops")
    assert_agrees(graph, [normal(5, 3)])


def test_an_infinite_pixel_reaches_only_its_own_windows():
    graph, (x,) = LAYERS["convolution"]()
    x[0, 3, 0, 0] = np.inf
    (y,) = assert_agrees(graph)(x)
    assert np.isfinite(y[1]).all() and np.isfinite(y[0, :, 2:]).all() and not np.isfinite(y[0, :, 0, 0]).all()
