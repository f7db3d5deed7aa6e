"""The code that only a GPU uses, against a fake driver that is compiled with NVIDIA's header."""

import ctypes
import pickle
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

import graphweld as gw
from graphweld import ops
from graphweld.backends.cuda.runtime import discovery, gpu, interpreter, libcuda
from graphweld.backends.cuda.runtime.arrays import DeviceMemory
from graphweld.ir import TensorType, symbol
from tests.graphs import assert_close, normal, trace

pytestmark = pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="needs cc, and no GPU")

W, X = normal(8, 8, seed=1), normal(5, 8)
GRAPH = trace(lambda x: ops.softmax(ops.tanh(x @ ops.constant(W)) @ ops.constant(W)), X)
LOAD, COUNT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
RUN = ctypes.CFUNCTYPE(None, ctypes.c_int, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p)


class Stream:
    def __init__(self, handle):
        self.cuda_stream, self.awaited = handle, []

    def synchronize(self):
        self.awaited.append(self)

    def wait_stream(self, other):
        self.awaited.append(other)


class Driver:
    def __init__(self, file):
        self.library, self.kernels, self.streams, self.is_full = ctypes.CDLL(file), [], [], False
        self.stream = Stream(2**40 + 1)
        self.hooks = {"load": LOAD(self.load), "parameters": COUNT(self.count), "run": RUN(self.run)}
        for name, hook in self.hooks.items():
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(hook, ctypes.c_void_p).value

    def number(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def compile(self, graph):
        model = gw.compile(graph, target="cuda")
        self.kernels += pickle.loads(model._executable.code).kernels
        return model

    def load(self, address):
        same = (at for at, x in enumerate(self.kernels) if all(map(same_byte(address), enumerate(x.cubin))))
        return -1 if self.is_full else next(same)

    def count(self, number):
        return len(self.kernels[number].types) + gpu.HIDDEN_PARAMETERS

    def run(self, number, programs, threads, shared, values, stream):
        kernel = self.kernels[number]
        self.streams.append(stream)
        if (threads, shared) == (32 * kernel.warps, kernel.shared_bytes):
            interpreter.launch(kernel, programs, values[: len(kernel.types)])


def same_byte(address):
    return lambda item: ctypes.c_uint8.from_address(address + item[0]).value == item[1]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    file, source = str(tmp_path / "libcuda.so"), Path(__file__).with_name("fake_driver.c")
    subprocess.check_call(["cc", "-shared", "-fPIC", "-I", include, "-o", file, source])
    fake = Driver(file)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(libcuda, "LIBRARY", file)
    monkeypatch.setattr(gpu, "DeviceMemory", lambda _: DeviceMemory(torch.device("cpu")))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    for name, value in {"device_count": 1, "current_device": 0, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: fake.stream)
    yield fake
    for function in (libcuda.library, libcuda.function, libcuda._context):
        function.cache_clear()


def expected(x):
    return torch.softmax(torch.tanh(x @ torch.tensor(W)) @ torch.tensor(W), -1).numpy()


def test_a_call_is_one_launch_that_points_its_ends_at_the_callers_tensors(driver):
    model, inputs = driver.compile(GRAPH), [torch.tensor(X * n) for n in (1, 2, 3)]
    results = [model(x)[0] for x in inputs]
    for result, x in zip(results, inputs):
        assert_close(result.numpy(), expected(x))
    assert (model.stats.kernels, driver.number("graph_launches").value, driver.number("updates").value) == (3, 3, 4)
    assert set(driver.streams) == {2**40 + 1}


def test_a_call_on_another_stream_waits_for_the_last(driver):
    model, first = driver.compile(GRAPH), driver.stream
    model(X)
    driver.stream = Stream(0)
    model(X)
    model(X)
    assert driver.stream.awaited == [first] and driver.streams[-1] is None


def test_another_frameworks_array_is_held_until_the_gpu_has_read_it(driver, monkeypatch):
    class Foreign:
        def __dlpack_device__(self):
            return 2, 0

    monkeypatch.setattr(torch, "from_dlpack", lambda _: torch.tensor(X))
    assert_close(driver.compile(GRAPH)(Foreign())[0].numpy(), expected(torch.tensor(X)))
    assert driver.stream.awaited == [driver.stream]


def test_the_graphs_of_many_sizes_are_all_kept(driver, monkeypatch):
    model, made, record = driver.compile(trace(ops.neg, TensorType((symbol("n"),)))), [], gpu.Gpu.record
    monkeypatch.setattr(gpu.Gpu, "record", lambda *arguments: made.append(1) or record(*arguments))
    for size in [*range(1, 101)] * 2:
        model(normal(size))
    assert len(made) == 100


def test_a_drivers_error_leaves_the_model_usable(driver):
    model, driver.is_full = driver.compile(GRAPH), True
    with pytest.raises(gw.RunError, match=r"(?s)out of memory.*Free some"):
        model(X)
    driver.is_full = False
    assert_close(model(X)[0], expected(torch.tensor(X)))


def test_what_is_missing_is_named(driver, monkeypatch):
    def refused(problem, target="cuda"):
        with pytest.raises(gw.InputError, match=problem) as caught:
            gw.compile(trace(ops.neg, np.float32(1)), target=target)
        assert caught.value.remedy

    refused("there is no cuda:1", "cuda:1")
    refused("this GPU is sm90", "cuda+sm80")
    monkeypatch.setattr(discovery, "get_ptxas", lambda _: SimpleNamespace(version="99.1"))
    refused("CUDA 99 is needed")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    refused("compute capability 7.5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    refused("no NVIDIA GPU is visible")
    driver.number("version").value = 12040
    refused("supports CUDA 12, and CUDA 13 is needed")
    monkeypatch.setattr(torch.version, "cuda", None)
    refused("without CUDA")
    monkeypatch.setattr(libcuda, "LIBRARY", "no such library")
    libcuda.library.cache_clear()
    refused("no NVIDIA GPU, or no driver")
