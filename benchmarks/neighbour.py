"""How much slower a model on every core runs while another process keeps one core busy."""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import graphweld as gw
from benchmarks.workloads import DUMPS, WORKLOADS


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(marks))


def measure(name: str, dumps: Path, seconds: float) -> tuple[float, float]:
    """The time of a call alone, and beside the neighbour."""
    graph = WORKLOADS[name].load(dumps)
    constants, inputs = WORKLOADS[name].values(graph)
    model = gw.compile(graph.bind(constants))
    alone = median_seconds(lambda: model(*inputs.values()), seconds)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return alone, median_seconds(lambda: model(*inputs.values()), seconds)
        finally:
            neighbour.kill()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.neighbour", description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["lstm_unrolled", "rnnt_decoder", "ssd512"]
    )
    parser.add_argument("--seconds", type=float, default=2, help="the length of each turn (default: %(default)s)")
    parser.add_argument("--dumps", type=Path, default=DUMPS, help="the folder of the reference dumps")
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error("--seconds must be positive")
    os.environ["GRAPHWELD_CACHE"] = "off"  # writing an entry would itself take a core
    for name in options.workloads:
        alone, beside = measure(name, options.dumps, options.seconds)
        print(f"{name:16} {alone * 1e3:9.3f} ms alone {beside * 1e3:9.3f} ms beside {beside / alone:5.2f}x")


if __name__ == "__main__":
    main()
