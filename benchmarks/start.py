"""From launching Python to the first answer: the time and the peak memory of a first start and of a second.

Each runner is the shortest program that its users would write, and gets an empty cache folder for its first start.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import platformdirs

from benchmarks.catalogue import find_case
from benchmarks.workloads import DUMPS
from graphweld.terminal import table

_WORKLOADS = ["minilm", "minilm_int8", "minilm_int4", "resnet50", "resnet50_qdq", "mobilenet_v2"]

_OPENVINO = """
import openvino
options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", %s}
model = openvino.Core().compile_model(path, "CPU", options)
model(inputs)
"""
_PROGRAMS = {
    "graphweld": """
import graphweld as gw
model = gw.compile(gw.load(path), threads)
model(inputs)
""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options)
session.run(None, inputs)
""",
    "openvino": _OPENVINO % "",
    "openvino_cached": _OPENVINO % "'CACHE_DIR': cache",
}
_PROLOGUE = """
import sys, numpy
path, inputs, cache, threads = sys.argv[1], dict(numpy.load(sys.argv[2])), sys.argv[3], int(sys.argv[4])
"""
_EPILOGUE = """
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""


class Start(NamedTuple):
    seconds: float
    megabytes: float


def start(runner: str, model: Path, inputs: Path, cache: str, threads: int) -> Start:
    program = _PROLOGUE + _PROGRAMS[runner] + _EPILOGUE
    command = [sys.executable, "-c", program, str(model), str(inputs), cache, str(threads)]
    environment = os.environ | {"GRAPHWELD_CACHE": cache, "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        if not (line := process.stdout.readline()):
            sys.exit(f"{runner} failed on {model}")
        return Start(time.perf_counter() - began, int(line) * 1024 / 1e6)


def rows(name: str, model: Path, inputs: Path, options: argparse.Namespace) -> list[list[str]]:
    samples: dict[str, list[tuple[float, ...]]] = {runner: [] for runner in options.runners}
    for runner in options.runners * options.rounds:
        with tempfile.TemporaryDirectory() as cache:
            first, second = (start(runner, model, inputs, cache, options.threads) for _ in range(2))
        samples[runner].append((first.seconds, second.seconds, first.megabytes, second.megabytes))
    found = []
    for at, figure in enumerate(("first start, s", "second start, s", "first peak, MB", "second peak, MB")):
        medians = {runner: statistics.median(sample[at] for sample in each) for runner, each in samples.items()}
        peers = [median for runner, median in medians.items() if runner != "graphweld"]
        ratio = f"{min(peers) / medians['graphweld']:.2f}x" if peers and "graphweld" in medians else "-"
        found.append([name, figure, *(f"{median:.{2 * (at < 2)}f}" for median in medians.values()), ratio])
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    meaning = "an ONNX workload's name, or an ONNX file with inputs.npz beside it"
    parser.add_argument("models", nargs="*", default=_WORKLOADS, help=meaning)
    parser.add_argument("--runners", nargs="+", choices=_PROGRAMS, default=list(_PROGRAMS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if importlib.util.find_spec("openvino_telemetry"):
        parser.error("OpenVINO would send telemetry; run `pip uninstall openvino-telemetry`")
    lines = [["model", "figure", *options.runners, "best peer / ours"]]
    for name in options.models:
        model, inputs = Path(name), Path(name).with_name("inputs.npz")
        if not model.is_file():
            case = find_case(name, DUMPS, platformdirs.user_cache_path("graphweld-benchmarks") / name, None)
            case.prepare(())
            model, inputs = case.onnx, getattr(case, "fp32", case).folder / "inputs.npz"
        lines += rows(name, model, inputs, options)
    print(table(lines))


if __name__ == "__main__":
    main()
