"""Real clients of ONNX Runtime, as they come from PyPI, on it and under `python -m graphweld.ort`.

This file is also the program that both run, so it imports nothing of graphweld.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_SENTENCES = [
    "Knead the dough and put it in a hot oven.",
    "The train to Paris leaves at noon, unless the snow has closed the line again.",
    "How do I bake bread?",
    "A compiler turns a network into one function, and then gets out of the way.",
]

Call = Callable[[], np.ndarray]


def silero_vad(folder: Path) -> Call:
    """Five seconds of a warbling tone, frame by frame."""
    # Silero imports torchaudio only to read sound files, and PyPI's does not load beside PyTorch's CPU build.
    sys.modules["torchaudio"] = types.ModuleType("torchaudio")
    import torch
    from silero_vad import load_silero_vad

    model, times = load_silero_vad(onnx=True), torch.arange(80_000) / 16_000
    sound = torch.sin(900 * times + 40 * torch.sin(9 * times)) * torch.sin(5 * times)
    return lambda: model.audio_forward(sound, 16_000).numpy()


def piper_tts(folder: Path) -> Call:
    """One sentence, without the voice's random noise."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    settings = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate([part.audio_float_array for part in voice.synthesize(_SENTENCES[1], settings)])


def fastembed(folder: Path) -> Call:
    """Four sentences through all-MiniLM-L6-v2."""
    from fastembed import TextEmbedding
    from huggingface_hub import hf_hub_download

    for name in (
        "onnx/model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / Path(name).name)
    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder), cache_dir=str(folder)
    )
    return lambda: np.stack(list(model.embed(_SENTENCES)))


CLIENTS = {client.__name__: client for client in (silero_vad, piper_tts, fastembed)}


def run(client: str, seconds: float, *, on_graphweld: bool) -> dict[str, Any]:
    """Its answer, the module of its session, and its median time."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "graphweld.ort"] * on_graphweld
        command = [sys.executable, *launcher, __file__, client, "--seconds", str(seconds), "--inside", folder]
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        with np.load(Path(folder, "result.npz")) as result:
            return dict(result)


def _serve(client: str, seconds: float, folder: Path) -> None:
    import onnxruntime

    call, times = CLIENTS[client](folder), [0.0]
    answer = call()
    while sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    module = onnxruntime.InferenceSession.__module__
    np.savez(folder / "result.npz", answer=answer, module=module, seconds=statistics.median(times[1:] or times))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.clients", description=__doc__)
    parser.add_argument("clients", nargs="*", default=list(CLIENTS))
    parser.add_argument("--seconds", type=float, default=2, help="the length of a turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for client in options.clients:
        if options.inside:
            return _serve(client, options.seconds, options.inside)
        turns = [run(client, options.seconds, on_graphweld=side) for side in (True, False) * options.rounds]
        ours, theirs = (statistics.median(float(turn["seconds"]) for turn in turns[at::2]) for at in range(2))
        error = np.abs(turns[0]["answer"] - turns[1]["answer"]).max() / np.abs(turns[1]["answer"]).max()
        print(f"{client}: {ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms, {theirs / ours:.2f}x, error {error:.0e}")


if __name__ == "__main__":
    main()
