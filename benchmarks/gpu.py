"""Times graphweld on a GPU beside eager PyTorch and Inductor with CUDA graphs, at equal precision."""

from __future__ import annotations

import argparse
import copy
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils._pytree import tree_leaves

import graphweld as gw
from benchmarks.gpu_models import TRAINING, WORKLOADS
from graphweld.explain.timing import format_seconds
from graphweld.terminal import table

RUNNERS = "graphweld", "eager", "inductor"
_ROUNDS, _TURN_SECONDS = 5, 0.1
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2}

Call = Callable[[], Any]


def start(name: str, runner: str, device: str) -> Call:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    module, inputs = WORKLOADS[name]()
    on_device = [x.to(device) for x in inputs]
    if runner == "graphweld":
        graph = gw.torch.export(module.eval(), inputs[:1] if name == TRAINING else inputs)
        model = gw.train_step(graph, target="cuda") if name == TRAINING else gw.compile(graph, target="cuda")
        return partial(model, *on_device)
    module = copy.deepcopy(module).eval().to(device, memory_format=torch.channels_last)
    if name == TRAINING:
        return _torch_step(module, runner, *on_device)
    module.requires_grad_(False)
    forward = (
        module if runner == "eager" else torch.compile(module, options={"triton.cudagraphs": True, "freezing": True})
    )
    return torch.no_grad()(partial(forward, *on_device))


def _torch_step(module: Any, runner: str, x: torch.Tensor, labels: torch.Tensor) -> Call:
    optimizer = torch.optim.Adam(module.parameters(), fused=True, capturable=x.is_cuda)

    def objective() -> torch.Tensor:
        return cross_entropy(module(x), labels)

    forward = objective if runner == "eager" else torch.compile(objective, mode="reduce-overhead")

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step()
        return loss.detach()

    return step


def _fill_caches(job: tuple[str, str]) -> None:
    start(*job, "cuda")()


def _turn(call: Call, wait: Callable[[], None]) -> float:
    """The median time of a call, from Python and until its results are ready."""
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        begun = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - begun)
    return statistics.median(times)


def measure(name: str, runners: tuple[str, ...], device: str) -> list[str]:
    """A row of the table. graphweld's ratio counts only if its answer is eager's."""
    torch.compiler.reset()
    calls = {runner: start(name, runner, device) for runner in runners}
    ours, theirs = (tree_leaves(calls[runner]()) for runner in runners[:2])
    error = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(ours, theirs, strict=True))
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    rounds = [[_turn(call, wait) for call in calls.values()] for _ in range(1 + _ROUNDS)]
    own, *peers = seconds = [statistics.median(column) for column in zip(*rounds[1:])]
    ratio = min(peers) / own if error <= _TOLERANCES[theirs[0].dtype] else math.nan
    return [name, *map(format_seconds, seconds), f"{ratio:.2f}x", f"{error:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of: {' '.join(WORKLOADS)}")
    parser.add_argument("--minutes", type=float, default=6.5, help="start no workload after this long")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    names, end = options.workloads or list(WORKLOADS), time.monotonic() + 60 * options.minutes
    # Compiling takes most of the time, so it is done on all cores first. Nothing is timed until that has ended.
    with multiprocessing.get_context("spawn").Pool(min(torch.get_num_threads(), 8), maxtasksperchild=1) as pool:
        jobs = [(name, runner) for name in reversed(names) for runner in ("inductor", "graphweld")]
        pool.map_async(_fill_caches, jobs, chunksize=1).wait(30 * options.minutes)
    rows = [[torch.cuda.get_device_name(), *RUNNERS, "best peer / ours", "error"]]
    for name in names:
        rows.append(measure(name, RUNNERS, "cuda") if time.monotonic() < end else [name, *["out of time"] * 5])
        print(*rows[-1], flush=True)
    print(table(rows))


if __name__ == "__main__":
    main()
