"""Device arrays, state, streams, training, files, the command line and `torch.compile`."""

import copy
import importlib.metadata
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import graphweld as gw
from graphweld import ops
from graphweld.backends.cuda import assembler
from graphweld.ir import TensorType, symbol
from graphweld.ir.types import BOOL
from graphweld.torch import interop
from graphweld.torch.backend import backend
from tests.backends.cuda.running import DEVICE, on_device
from tests.explain.planted import graphweld
from tests.graphs import assert_close, normal, trace, writing

W, X = normal(8, 8, seed=1), normal(5, 8)
LAYER = trace(lambda x: ops.tanh(x @ ops.constant(W)), TensorType((symbol("n"), 8)))


def host(tensor):
    assert isinstance(tensor, torch.Tensor) and tensor.device.type == DEVICE
    return tensor.detach().cpu().numpy()


def test_results_are_where_the_arguments_were_and_never_change():
    model = gw.compile(LAYER, target="cuda")
    results = [model(on_device(X * n))[0] for n in (1, 2)]
    for result, n in zip(results, (1, 2)):
        assert_close(host(result), np.tanh(n * X @ W))
    assert type(model(X)[0]) is np.ndarray
    assert_close(host(model({"x0": on_device(X)})[0]), np.tanh(X @ W))


def test_device_arrays_may_have_any_strides_and_alignment():
    model, wide = gw.compile(LAYER, target="cuda"), on_device(normal(81))
    for view in (wide[1:].view(10, 8), wide[:80].view(8, 10).T, wide[:8].expand(3, 8), wide[:0].view(0, 8)):
        assert_close(host(model(view)[0]), np.tanh(host(view) @ W))


def test_a_written_device_array_is_updated_and_may_overlap_no_other():
    model = gw.compile(writing(trace(lambda a, b: [b, a + b], X, X), "x0"), target="cuda")
    for a in (on_device(X), on_device(X.T.copy()).T):
        model(a, on_device(2 * X))
        assert_close(host(a), 3 * X)
    for wrong in ((a, a), (a[:1].expand(5, 8), on_device(X))):
        with pytest.raises(gw.InputError, match="overlap"):
            model(*wrong)


def test_bad_arguments_leave_the_model_usable():
    model = gw.compile(LAYER, target="cuda")
    wrong = {"is on meta": torch.empty(5, 8, device="meta"), r"is float32\[5, 7\]": on_device(X[:, :7])}
    wrong |= {"is float64": on_device(X).double(), "complex64": on_device(X).cfloat()}
    for problem, argument in wrong.items():
        with pytest.raises(gw.InputError, match=problem):
            model(argument)
    assert_close(model(X)[0], np.tanh(X @ W))


def test_running_out_of_memory_leaves_the_model_usable():
    graph = trace(lambda x: ops.cumulate(ops.iota(x.shape[0]), "sum", 0), TensorType((symbol("n"), 0), BOOL))
    model = gw.compile(graph, target="cuda")
    with pytest.raises(gw.RunError, match="not enough memory"):
        model(np.empty((2**50, 0), bool))
    assert model(np.empty((4, 0), bool))[0].tolist() == [0, 1, 3, 6]


def test_random_numbers_are_fresh_at_each_call():
    model = gw.compile(trace(ops.entropy), target="cuda")
    assert len({model()[0].item() for _ in range(3)}) == 3


def test_state_stays_on_the_device_between_calls(tmp_path):
    graph = writing(trace(lambda x, total: [total + x] * 2, X, X), "x1").bind({"x1": np.ones_like(X)})
    model = gw.compile(graph, target="cuda")
    assert_close(model(X)[0], 1 + X)
    twin = copy.copy(model)
    assert_close(host(model(on_device(X))[0]), 1 + 2 * X)
    model.save(tmp_path / "m.gwm")
    assert_close(gw.load_model(tmp_path / "m.gwm").state["x1"], 1 + 2 * X)
    model.reset()
    assert_close(model(X)[0], 1 + X)
    assert_close(twin(X)[0], 1 + 2 * X)


def test_a_stream_steps_and_scans():
    graph = trace(lambda x, h: [ops.tanh(x + h @ ops.constant(W))] * 2, X, X)
    frames, state, expected = normal(6, 5, 8), np.zeros_like(X), []
    for frame in frames:
        expected.append(state := np.tanh(frame + state @ W))
    stream = gw.compile(graph, target="cuda").stream({"x1": "y1"})
    assert_close(stream.step(frames[0])[0], expected[0])
    assert_close(host(stream.step(on_device(frames[1]))[0]), expected[1])
    assert_close(host(stream.scan(on_device(frames[2:]))[0]), np.stack(expected[2:]), 1e-4)


def test_a_streams_state_grows():
    def step(x, past):
        return ops.reduce(present := ops.concat([past, x], 0), "sum", 0), present

    graph = trace(step, X[:1], TensorType((symbol("past"), 8)))
    stream = gw.compile(graph, target="cuda").stream({"x1": "y1"}, maximum=3)
    for count in (1, 2, 3):
        assert_close(stream.step(X[count - 1 : count])[0], X[:count].sum(0))
    with pytest.raises(gw.Error):
        stream.step(X[:1])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))


def torch_losses(module, tokens, labels, steps=3):
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss := nn.functional.cross_entropy(module(tokens), labels))
        loss.backward()
        optimizer.step()
    return [loss.item() for loss in losses]


TOKENS, LABELS = torch.tensor([1, 5, 5, 0, 8, 2]), torch.tensor([0, 1, 1, 3, 2, 0])


def test_training_follows_pytorch_and_a_failed_step_changes_nothing(tmp_path):
    def make():
        return gw.train_step(gw.torch.export(network(), (TOKENS,)), optimizer=gw.Adam(0.01), target="cuda")

    step = make()
    losses = [float(step(TOKENS.numpy(), LABELS.numpy()))]
    with pytest.raises(gw.RunError, match="out of range"):
        step(TOKENS.numpy() + 9, LABELS.numpy())
    losses.append(float(step(on_device(TOKENS), on_device(LABELS))))
    step.save(tmp_path / "step.safetensors")
    (resumed := make()).restore(tmp_path / "step.safetensors")
    losses.append(float(resumed(TOKENS.numpy(), LABELS.numpy())))
    assert losses == pytest.approx(torch_losses(network(), TOKENS, LABELS), rel=1e-4) and resumed.steps == 3
    assert resumed.graph().weights["1.weight"].shape == (16, 8)


def test_gradients():
    graph = gw.grad(trace(lambda x: ops.reduce(ops.tanh(x @ ops.constant(W)), "sum"), X), wrt=["x0"])
    assert_close(gw.compile(graph, target="cuda")(X)[-1], (1 - np.tanh(X @ W) ** 2) @ W.T)


@pytest.fixture
def tensors_count_as_cuda(monkeypatch):
    """Under the interpreter, CPU tensors then take the path of CUDA tensors."""
    monkeypatch.setattr(interop, "is_on_gpu", lambda device: device.type == DEVICE)
    monkeypatch.setattr(interop, "compiler_options", lambda device: {"target": "cuda"})
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:graphweld leaves")
def test_torch_compile_trains(tensors_count_as_cuda):
    arguments = TOKENS.to(DEVICE), LABELS.to(DEVICE)
    losses = torch_losses(torch.compile(network().to(DEVICE), backend=backend), *arguments)
    assert losses == pytest.approx(torch_losses(network(), TOKENS, LABELS), rel=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
def test_torch_compile_keeps_strides(freeze, tensors_count_as_cuda):
    module = nn.Conv2d(4, 6, 3).to(DEVICE, memory_format=torch.channels_last)
    x = on_device(normal(2, 4, 7, 7)).contiguous(memory_format=torch.channels_last)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        actual = torch.compile(module, backend=backend, options={"freeze": freeze})(x)
        torch.testing.assert_close(actual, module(x), check_stride=True)


def test_cpu_tensors_can_be_sent_to_the_gpu():
    torch.compiler.reset()
    x, function = torch.from_numpy(X), lambda x: (x.T @ x).T.tanh()
    torch.testing.assert_close(torch.compile(function, backend=backend, options={"target": "cuda"})(x), function(x))


def test_a_torch_train_step(tensors_count_as_cuda):
    module = network().to(DEVICE)
    step = gw.torch.train_step(module, nn.functional.cross_entropy, torch.optim.Adam(module.parameters(), 0.01))
    losses = [step(TOKENS.to(DEVICE), LABELS.to(DEVICE)).item() for _ in range(3)]
    assert losses == pytest.approx(torch_losses(network(), TOKENS, LABELS), rel=1e-4)


def test_saved_and_cached_code_is_not_generated_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path))
    gw.save(LAYER, tmp_path / "m.onnx")
    model = gw.compile(gw.load(tmp_path / "m.onnx"), target="cuda")
    model.save(tmp_path / "m.gwm")
    monkeypatch.setattr(assembler.Assembler, "assemble", None)
    again = gw.compile(gw.load(tmp_path / "m.onnx"), target="cuda")
    for each in (again, gw.load_model(tmp_path / "m.gwm"), pickle.loads(pickle.dumps(model))):
        assert_close(host(each(on_device(X))[0]), np.tanh(X @ W))


def test_a_file_stays_on_the_gpu_unless_asked(tmp_path):
    gw.save(LAYER, tmp_path / "m.onnx")
    graphweld("build", tmp_path / "m.onnx", "--target", "cuda+sm80", "-o", tmp_path / "m.gwm")
    assert_close(host(gw.load_model(tmp_path / "m.gwm")(on_device(X))[0]), np.tanh(X @ W))
    assert type(gw.load_model(tmp_path / "m.gwm", target="cpu")(torch.from_numpy(X))[0]) is np.ndarray


def test_commands(tmp_path):
    gw.save(LAYER, file := tmp_path / "m.onnx")

    def run(*words):
        return graphweld(words[0], file, "--random", "--target", "cuda", *words[1:]).stdout

    assert json.loads(run("run", "--check", "--json"))["check"]["ok"]
    assert json.loads(run("run", "--check", "--json", "--precision", "tf32"))["check"]["ok"]
    assert json.loads(run("bench", "--seconds", "0", "--json"))["peak_gflops"] > 0
    (kernel,) = json.loads(run("profile", "--seconds", "0", "--json"))["kernels"]
    assert kernel["seconds"] > 0 and (kernel["flops"], kernel["bytes"]) == (2 * 8**3 + 8**2, 3 * 4 * 8**2)
    assert "product of float32" in run("show", "--stage", "fused") and "tl.load" in run("show", "--stage", "loops")
    assert ".target sm_" in run("show", "--stage", "asm")


def test_a_missing_extra_is_named(monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(gw.InputError, match=r"(?s)needs torch.*graphweld\[cuda\]"):
        gw.compile(LAYER, target="cuda")


@pytest.mark.parametrize("target", ["cuda:", "cuda:-1", "cuda+sm75", "cuda+vnni"])
def test_a_wrong_target_is_refused(target):
    with pytest.raises(gw.InputError, match="there is no target"):
        gw.compile(LAYER, target=target)


def test_a_fault_is_reported_after_a_first_call_in_inference_mode():
    model = gw.compile(trace(lambda index: ops.gather(ops.constant(W), [index]), np.int64([1, 2])), target="cuda")
    with torch.inference_mode():
        model(np.int64([1, 2]))
    with pytest.raises(gw.RunError, match="out of range"):
        model(np.int64([1, 99]))
