"""Models that Apple's own tools compiled."""

import importlib.metadata

import numpy as np
import pytest

import graphweld as gw
from tests.graphs import assert_close, normal, shared

RATE, CHUNK, CONTEXT = 16000, 512, 64
exhaustive = pytest.mark.exhaustive


def compiled(name):
    return gw.compile(gw.load(shared(f"corpus/mil/{name}")), threads=1)


@pytest.fixture(scope="module")
def sound():
    """A minute of sung vowels and pauses: harmonics of a wavering pitch, shaped by moving formants."""
    time = np.arange(60 * RATE) / RATE
    pitch = 130 + 25 * np.sin(4.4 * time) + 10 * np.sin(19 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    formants = 550 + 220 * np.sin(17 * time), 1500 + 550 * np.sin(11 * time), 2600
    voice = sum(
        np.sin(k * phase) / k * sum(1 / (1 + ((k * pitch - f) / 90) ** 2) for f in formants) for k in range(1, 25)
    )
    loudness = (np.sin(1.3 * time) > -0.2) * np.abs(np.sin(11 * time))
    return np.float32(np.pad(0.5 * voice * loudness + 0.002 * normal(len(time)), (CONTEXT, 0)))


def chunks(sound, size=CHUNK):
    return [sound[None, at : at + CONTEXT + size] for at in range(0, len(sound) - CONTEXT - size + 1, size)]


@pytest.fixture(scope="module")
def stock_speech(sound):
    """What ONNX Runtime makes of the sound with the original model."""
    runtime = pytest.importorskip("onnxruntime")
    package = importlib.metadata.distribution("silero-vad")
    if package.version != "6.0.0":
        pytest.skip("the Core ML model was converted from silero-vad 6.0.0, and other releases have other weights")
    file = package.locate_file("silero_vad/data/silero_vad.onnx")
    session, state, found = runtime.InferenceSession(str(file)), np.zeros((2, 1, 128), np.float32), []
    for chunk in chunks(sound):
        probability, state = session.run(None, {"input": chunk, "state": state, "sr": np.array(RATE)})
        found.append(probability.item())
    assert 0.2 < np.mean(np.array(found) > 0.5) < 0.8
    return np.array(found)


def speech(name, sound, size=CHUNK):
    model, found = compiled(name), []
    state = dict.fromkeys(("hidden_state", "cell_state"), np.zeros((1, 128), np.float32))
    for chunk in chunks(sound, size):
        outputs = dict(zip(model.outputs, model({"audio_input": chunk, **state})))
        state = {name: outputs[f"new_{name}"] for name in state}
        found.append(outputs["vad_output"].item())
    return np.array(found)


@pytest.mark.parametrize("form", ["mlmodelc", pytest.param("mlpackage", marks=exhaustive)])
def test_silero_agrees_with_its_original_over_a_minute(form, sound, stock_speech):
    errors = np.abs(speech(f"silero_vad_v6.{form}", sound) - stock_speech)
    assert errors.max() < 0.01 and errors.mean() < 1e-3


@exhaustive
def test_silero_over_eight_chunks_gives_the_chance_of_speech_in_any(sound, stock_speech):
    found = speech("silero_vad_256ms.mlmodelc", sound, 8 * CHUNK)
    assert_close(found, 1 - (1 - stock_speech[: 8 * len(found)].reshape(-1, 8)).prod(1), 0.02)


@pytest.mark.parametrize(("name", "error"), [("int8", 0.02), ("palette4", 0.3), ("pruned_int8", 0.3)])
def test_compressed_weights_are_close_to_the_originals(name, error):
    originals = gw.load(shared("corpus/mil/silero_vad_v6.mlmodelc")).weights
    weights = gw.load(shared(f"corpus/mil/silero_vad_{name}.mlmodelc")).weights
    pairs = [(originals[key.rpartition("_")[0]], w) for key, w in weights.items() if key.endswith(("ized", "ified"))]
    assert len(pairs) >= 7
    for original, weight in pairs:
        assert np.linalg.norm(np.float32(weight) - original) < error * np.linalg.norm(np.float32(original))


@exhaustive
@pytest.mark.parametrize(
    "name",
    [
        *(f"silero_vad_{name}.mlmodelc" for name in ("int8", "palette4", "pruned_int8")),
        *(f"parakeet_eou_{name}.mil" for name in ("decoder", "joint", "preprocessor")),
        *("blockwise_uint8_inline_args.mil", "fluid_argmax.mil", "fluid_token_duration.mil"),
    ],
)
def test_compiled_as_interpreted(name):
    graph = gw.load(shared(f"corpus/mil/{name}"))
    graph = graph.bind(gw.stand_ins(graph))
    inputs = []
    for type in graph.inputs.values():
        shape = [size if isinstance(size, int) else 4000 for size in type.shape]
        inputs.append(normal(*shape, dtype=type.dtype) if type.dtype.kind == "f" else np.ones(shape, type.dtype))
    for found, expected in zip(gw.compile(graph, threads=1)(*inputs), gw.interpret(graph, *inputs), strict=True):
        assert_close(found, expected, 1e-2)


def test_enumerated_shapes_share_one_compilation():
    model = compiled("enumerated_shapes_relu.mil")
    for size in (1, 2, 4):
        assert_close(model(normal(size))[0], np.maximum(normal(size), 0))


def test_state_lasts_between_calls():
    model, state, x = compiled("stateful_fp16.mil"), np.zeros((1, 4), np.float16), np.float16([[1, 2, 3, 4]])
    for calls in (1, 2, 3):
        assert_close(model(state, x)[0], (calls + 1) * x)
        assert_close(state, calls * x)
