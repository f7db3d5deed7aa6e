"""Streams of real models, against other frameworks."""

import numpy as np
import pytest

import graphweld as gw
from benchmarks import silero_scan
from benchmarks.silero import package_file
from benchmarks.workloads import WORKLOADS
from tests.graphs import assert_close, shared


@pytest.fixture(scope="module")
def silero():
    try:
        return package_file()
    except ModuleNotFoundError:
        pytest.skip("silero-vad is not installed")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rate", "samples", "batch"), [(16000, 576, 1), (8000, 288, 3)])
def test_silero_with_its_rate_and_batch_left_open(silero, rate, samples, batch):
    pytest.importorskip("onnxruntime")
    frames = silero_scan.audio_frames(6)[: 50 * batch, 0, :samples].reshape(50, batch, samples)
    stream = gw.compile(gw.load(silero, shapes={"input": ("batch", samples)}), 1).stream({"state": "stateN"})
    parts = [
        stream.scan(frames[:30], rate)[0],
        [stream.step(frame, rate)[0] for frame in frames[30:40]],
        stream.scan(frames[40:], [rate] * 10)[0],
    ]
    assert_close(np.concatenate(parts), silero_scan.frame_loop(frames, rate)(), 1e-4)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_an_exported_transformer_decodes_as_it_reads_the_whole(tmp_path):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=50, attn_implementation="eager")
    names = [f"{kind}{layer}" for layer in range(2) for kind in "kv"]

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt = hf.GPT2LMHeadModel(config)

        def forward(self, tokens, *past):
            cache = hf.DynamicCache()
            for layer in range(2):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            logits = self.gpt(tokens, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    decoder, tokens, state = Decoder().eval(), torch.randint(50, (1, 20)), {name: f"new_{name}" for name in names}
    torch.onnx.export(
        decoder,
        (tokens[:, :3], *(torch.zeros(1, 2, 5, 16) for _ in names)),
        tmp_path / "decoder.onnx",
        input_names=["tokens", *names],
        output_names=["logits", *state.values()],
        dynamic_axes={"tokens": {1: "new"}} | {name: {2: "past"} for name in names},
        dynamo=False,
    )
    stream = gw.compile(gw.load(tmp_path / "decoder.onnx"), 1).stream(state, maximum=20)
    (prompt,), (rest,) = stream.step(tokens[:, :4]), stream.scan(tokens[0, 4:, None, None])
    assert_close(np.concatenate([prompt[0], rest[:, 0, 0]]), decoder.gpt(tokens).logits[0].detach(), 1e-4)


@pytest.mark.exhaustive
def test_the_reference_decoder_whose_state_changes_type():
    torch, workload = pytest.importorskip("torch"), WORKLOADS["rnnt_decoder"]
    graph = workload.load(shared("dumps"))
    constants, _ = workload.values(graph)
    module, tokens = workload.module(constants), np.arange(1, 80, 4, dtype=np.int32).reshape(-1, 1, 1)
    h = c = torch.zeros(2, 1, 640)
    expected = []
    for token in tokens:
        prediction, h, c = module(c.float(), h.float(), torch.from_numpy(token))
        expected.append(prediction.detach().numpy())
    stream = gw.compile(graph.bind(constants), 1).stream({"h_in": "h_out", "c_in": "c_out"})
    found = [*stream.scan(tokens[:15])[0], *(stream.step(token)[0] for token in tokens[15:])]
    assert_close(np.stack(found), np.stack(expected))
