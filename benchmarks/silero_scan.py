"""A minute of audio through Silero VAD on one thread: `scan`, against `step` and ONNX Runtime frame by frame."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import graphweld as gw
from benchmarks import silero
from benchmarks.report import hardware
from benchmarks.runners import bind, open_session
from benchmarks.workloads import largest_error
from graphweld.terminal import to_json

_HOP, _CONTEXT = 512, 64
_WIDTH = 128  # of the recurrent state
_TOLERANCE = 1e-4


def audio_frames(seconds: int) -> np.ndarray:
    """Bursts of a buzz whose pitch wanders, over noise, cut into the model's overlapping frames."""
    at = np.arange(seconds * silero.RATE + _CONTEXT) / silero.RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * at)) / silero.RATE
    buzz = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.maximum(np.sin(9 * at), 0)
    audio = (0.2 * buzz + 0.003 * np.random.default_rng(0).standard_normal(at.size)).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(audio, _CONTEXT + _HOP)[::_HOP, None].copy()


def frame_loop(frames: np.ndarray, rate: int = silero.RATE) -> Callable[[], np.ndarray]:
    """ONNX Runtime, called as Silero's own package calls it."""
    session, sr = open_session(silero.package_file(), 1), np.array(rate)

    def run() -> np.ndarray:
        state, speech = np.zeros((2, frames.shape[1], _WIDTH), np.float32), []
        for frame in frames:
            output, state = session.run(None, {"input": frame, "state": state, "sr": sr})
            speech.append(output)
        return np.array(speech)

    return run


def bound_loop(frames: np.ndarray, write: Callable[[Path], None]) -> Callable[[], np.ndarray]:
    """ONNX Runtime at its fastest: on the file that `write` makes, with the state in two buffers that swap roles."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.onnx"))
        session = open_session(path, 1)
    frame, output = np.empty_like(frames[0]), np.empty((1, 1), np.float32)
    states = np.empty((2, *silero.SHAPES["state"]), np.float32)
    bindings = [
        bind(session, {"input": frame, "state": old}, {"output": output, "stateN": new})
        for old, new in (states, states[::-1])
    ]

    def run() -> np.ndarray:
        states.fill(0)
        speech = np.empty((len(frames), 1, 1), np.float32)
        for at, samples in enumerate(frames):
            frame[:] = samples
            session.run_with_iobinding(bindings[at % 2])
            speech[at] = output
        return speech

    return run


def runners(frames: np.ndarray) -> dict[str, Callable[[], np.ndarray]]:
    stream = gw.compile(silero.load(silero.package_file()), threads=1).stream(state={"state": "stateN"})

    def step() -> np.ndarray:
        stream.reset()
        return np.array([stream.step(frame)[0] for frame in frames])

    def scan() -> np.ndarray:
        stream.reset()
        return stream.scan(frames)[0]

    return {
        "onnxruntime_published": frame_loop(frames),
        "onnxruntime_fixed": bound_loop(frames, silero.write_fixed),
        "onnxruntime_converted": bound_loop(frames, silero.write_converted),
        "step": step,
        "scan": scan,
    }


def measure(rounds: int) -> dict[str, dict[str, float]]:
    """The runners take turns, so that all meet the same disturbances. A speedup is over ONNX Runtime's best form."""
    runs = runners(audio_frames(60))
    answers = {name: run() for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    best = min(seconds for name, seconds in medians.items() if name.startswith("onnxruntime"))
    return {
        name: {
            "seconds": seconds,
            "speedup": best / seconds,
            "error": largest_error([answers[name]], [answers["onnxruntime_published"]]),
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
        f"{name:22} {row['seconds'] * 1e3:7.1f} ms {row['speedup']:5.1f}x  error {row['error']:.1e}"
        for name, row in results.items()
    ]
    print(to_json({"hardware": hardware(), "results": results}) if options.json else "\n".join(lines))
    return 0 if all(row["error"] <= _TOLERANCE for row in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
