"""A minute of audio through Silero VAD on one thread: `scan`, against `step` and ONNX Runtime frame by frame."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import graphweld as gw
from benchmarks.report import hardware
from benchmarks.workloads import largest_error
from graphweld.cli.terminal import to_json

_RATE, _HOP, _CONTEXT = 16_000, 512, 64
_WIDTH = 128  # of the recurrent state
_TOLERANCE = 1e-4


def model_file() -> str:
    return str(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))


def audio_frames(seconds: int) -> np.ndarray:
    """Bursts of a buzz whose pitch wanders, over noise, cut into the model's overlapping frames."""
    at = np.arange(seconds * _RATE + _CONTEXT) / _RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * at)) / _RATE
    buzz = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.maximum(np.sin(9 * at), 0)
    audio = (0.2 * buzz + 0.003 * np.random.default_rng(0).standard_normal(at.size)).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(audio, _CONTEXT + _HOP)[::_HOP, None].copy()


def frame_loop(frames: np.ndarray, rate: int = _RATE) -> Callable[[], np.ndarray]:
    """ONNX Runtime, called as Silero's own package calls it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session, sr = onnxruntime.InferenceSession(model_file(), options), np.array(rate)

    def run() -> np.ndarray:
        state, speech = np.zeros((2, frames.shape[1], _WIDTH), np.float32), []
        for frame in frames:
            output, state = session.run(None, {"input": frame, "state": state, "sr": sr})
            speech.append(output)
        return np.array(speech)

    return run


def runners(frames: np.ndarray) -> dict[str, Callable[[], np.ndarray]]:
    graph = gw.load(model_file(), weights={"sr": _RATE}, shapes={"input": frames.shape[1:], "state": (2, 1, _WIDTH)})
    stream = gw.compile(graph, threads=1).stream(state={"state": "stateN"})

    def step() -> np.ndarray:
        stream.reset()
        return np.array([stream.step(frame)[0] for frame in frames])

    def scan() -> np.ndarray:
        stream.reset()
        return stream.scan(frames)[0]

    return {"onnxruntime": frame_loop(frames), "step": step, "scan": scan}


def measure(rounds: int) -> dict[str, dict[str, float]]:
    """The runners take turns, so that all meet the same disturbances."""
    runs = runners(audio_frames(60))
    answers = {name: run() for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    return {
        name: {
            "seconds": seconds,
            "speedup": medians["onnxruntime"] / seconds,
            "error": largest_error([answers[name]], [answers["onnxruntime"]]),
        }
        for name, seconds in medians.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.silero_scan", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    results = measure(options.rounds)
    lines = [
        f"{name:12} {row['seconds'] * 1e3:7.1f} ms {row['speedup']:5.1f}x  error {row['error']:.1e}"
        for name, row in results.items()
    ]
    print(to_json({"hardware": hardware(), "results": results}) if options.json else "\n".join(lines))
    return 0 if all(row["error"] <= _TOLERANCE for row in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
