"""How compiling grows with the size of a graph, and how long it takes to start at all."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from threading import get_ident
from typing import Any
from unittest import mock

import graphweld as gw
from benchmarks.growth import CASES, Case
from benchmarks.memory import peak_bytes
from benchmarks.report import hardware, scaling_tables
from graphweld.terminal import table, to_json

_COMMANDS = {"import graphweld": ("-c", "import graphweld"), "graphweld --help": ("-m", "graphweld", "--help")}
_REPEATS = 5
_BRIEF_SECONDS = 0.01
_STAGES = {
    "graphweld.grad": "gradient",
    "graphweld.training.step.step_graph": "gradient",
    "graphweld.compiler.pipeline.lower": "passes",
    "graphweld.compiler.pipeline.expand": "passes",
    "graphweld.compiler.pipeline.fuse": "fusion",
    "graphweld.backends.cpu.program.schedule": "schedule",
    "graphweld.backends.cpu.program.plan_arena": "arena",
    "graphweld.backends.cpu.program.CpuProgram.functions": "generate",
    "graphweld.backends.cpu.llvm.machine_code._emit": "LLVM",
}

_STEP = """\
    x{t} = torch.ops.aten.select.int(sequence, 0, {t})
    a{t} = torch.ops.aten.linear.default(x{t}, w_ih, b_ih)
    b{t} = torch.ops.aten.linear.default(h{t}, w_hh, b_hh)
    gates{t} = torch.ops.aten.add.Tensor(a{t}, b{t})
    parts{t} = torch.ops.aten.chunk.default(gates{t}, 4, 1)
    part_i{t} = parts{t}[0]
    part_f{t} = parts{t}[1]
    part_g{t} = parts{t}[2]
    part_o{t} = parts{t}[3]
    i{t} = torch.ops.aten.sigmoid.default(part_i{t})
    f{t} = torch.ops.aten.sigmoid.default(part_f{t})
    g{t} = torch.ops.aten.tanh.default(part_g{t})
    o{t} = torch.ops.aten.sigmoid.default(part_o{t})
    kept{t} = torch.ops.aten.mul.Tensor(f{t}, c{t})
    added{t} = torch.ops.aten.mul.Tensor(i{t}, g{t})
    c{next} = torch.ops.aten.add.Tensor(kept{t}, added{t})
    squashed{t} = torch.ops.aten.tanh.default(c{next})
    h{next} = torch.ops.aten.mul.Tensor(o{t}, squashed{t})
"""


def unrolled_lstm(steps: int, width: int = 128, batch: int = 4) -> gw.Graph:
    """Read from FX code, with the weights as constants. It returns the hidden state of every step."""
    import numpy as np

    source = "def forward(self, sequence, h0, c0, w_ih, w_hh, b_ih, b_hh):\n"
    source += "".join(_STEP.format(t=t, next=t + 1) for t in range(steps))
    source += f"    states = torch.ops.aten.stack.default([{', '.join(f'h{t + 1}' for t in range(steps))}])\n"
    random = np.random.default_rng(0)
    sizes = dict.fromkeys(("w_ih", "w_hh"), (4 * width, width)) | dict.fromkeys(("b_ih", "b_hh"), (4 * width,))
    weights = {name: random.standard_normal(shape, np.float32) / width**0.5 for name, shape in sizes.items()}
    shapes = {"sequence": (steps, batch, width), "h0": (batch, width), "c0": (batch, width)}
    return gw.loads(source + "    return (states,)\n", weights, shapes)


def measure_compile(steps: int) -> dict[str, float]:
    """The seconds of each stage. A small graph goes first, so that imports are not counted."""
    gw.compile(unrolled_lstm(2))
    start, starts = time.perf_counter(), {}
    gw.compile(unrolled_lstm(steps), progress=lambda stage, *_: starts.setdefault(stage, time.perf_counter()))
    marks = [start, starts["optimising"], starts["scheduling"], starts["generating"], time.perf_counter()]
    stages = {stage: b - a for stage, a, b in zip(("read", "optimise", "schedule", "generate"), marks, marks[1:])}
    return {"steps": steps, **stages, "total": marks[-1] - start, "peak_bytes": peak_bytes()}


def stage_seconds(case: Case, length: int, rows: int | str) -> dict[str, float]:
    """Processor time, which other programs disturb less than they do the clock.

    Python's cycle collector counts only in "all", since a pause for all stages' objects falls on any one of them.
    """
    seconds: defaultdict[str, float] = defaultdict(float)
    paused: defaultdict[int, float] = defaultdict(float)  # for each thread

    def note_pause(phase: str, _: object) -> None:
        paused[get_ident()] += time.thread_time() * (1 if phase == "stop" else -1)

    def clock() -> float:
        return time.thread_time() - paused[get_ident()]

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = clock()
            result = function(*args, **kwargs)
            seconds[stage] += clock() - start
            return result

        return call

    gc.collect()
    with ExitStack() as patches:
        gc.callbacks.append(note_pause)
        patches.callback(gc.callbacks.remove, note_pause)
        for name, stage in _STAGES.items():
            patches.enter_context(mock.patch(name, timed(stage, pkgutil.resolve_name(name))))
        start = time.process_time()
        case.compile(timed("read", case.read)(length, rows))
        seconds["all"] = time.process_time() - start
    return seconds


def measure_ratios(name: str, rows: int | str) -> dict[str, float | None]:
    """How many times as long each stage takes on ten times the graph. None if it is too brief to tell."""
    case = CASES[name]
    _, short, long = (stage_seconds(case, length, rows) for length in (9, case.length, 10 * case.length))
    stages = dict.fromkeys(["read", *_STAGES.values(), "all"])
    return {stage: long[stage] / short[stage] if long[stage] > _BRIEF_SECONDS else None for stage in stages}


def measure_command(arguments: tuple[str, ...]) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    return sorted(once() for _ in range(_REPEATS))[_REPEATS // 2]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--steps", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.steps) < 1:
        parser.error("--steps must be at least 1")
    os.environ["GRAPHWELD_CACHE"] = "off"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        unrolled = list(fresh.map(measure_compile, options.steps))
        ratios = {
            f"{name}, {kind} sizes": fresh.submit(measure_ratios, name, rows).result()
            for name in CASES
            for kind, rows in (("fixed", 4), ("variable", "batch"))
        }
    commands = {command: measure_command(arguments) for command, arguments in _COMMANDS.items()}
    run = {"hardware": hardware(), "unrolled": unrolled, "ratios": ratios, "commands": commands}
    print(to_json(run) if options.json else "\n\n".join(map(table, scaling_tables(run))))


if __name__ == "__main__":
    main()
