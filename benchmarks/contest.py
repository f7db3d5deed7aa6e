"""Measuring several runners on one workload, in turns."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.case import Case
from benchmarks.runners import PEER_TARGETS, RUNNERS

_SLOWING = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")  # variables that a runner does not inherit


@dataclass
class Result:
    seconds: float | None = None  # the median call
    start_seconds: float | None = None  # from starting the process to its first answer
    cached_start_seconds: float | None = None  # the same for a second process, which finds the first one's cache
    peak_bytes: int | None = None  # resident in the process, up to its first answer
    cached_peak_bytes: int | None = None
    error: float | None = None  # relative to the reference's largest value
    facts: Mapping[str, int] = field(default_factory=dict)
    failure: str | None = None


class WorkerError(Exception):
    """A runner died, or gave a wrong answer."""


class Worker:
    """A runner's process. Runtimes spin for a while after a call, so it is suspended whenever it is not its turn."""

    def __init__(self, runner: str, case: Case, threads: int, environment: Mapping[str, str]) -> None:
        self.case, self.log = case, case.folder / f"{runner}.log"
        self.tolerance = case.workload.tolerance if RUNNERS[runner].is_exact else math.inf
        self.started = time.perf_counter()
        arguments = map(str, (runner, case.workload.name, threads, case.dumps, case.folder, case.target or ""))
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=Path(__file__).resolve().parents[1],
                env=environment,
            )

    def first_answer(self) -> Result:
        with self._turn():
            facts, peak = self._reply()
            result = Result(start_seconds=time.perf_counter() - self.started, peak_bytes=peak, facts=facts)
            result.error = self._reply()
            if not result.error <= self.tolerance:
                raise WorkerError(f"its answer is off by {result.error:.1e} of the largest value")
        return result

    def measure(self, seconds: float) -> list[float]:
        with self._turn():
            with contextlib.suppress(BrokenPipeError):  # the missing reply will say so
                print(seconds, file=self.process.stdin, flush=True)
            return self._reply()

    def finish(self) -> None:
        """Lets it end as a program would, and so complete what it is writing to its cache."""
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGSTOP)

    def _reply(self) -> Any:
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise WorkerError(f"it ended with status {self.process.wait()}; see {self.log}")


def contest(
    case: Case, runners: Sequence[str], threads: int, rounds: int, seconds: float, *, cold: bool
) -> dict[str, Result]:
    results: dict[str, Result] = {}
    workers: dict[str, Worker] = {}
    samples: dict[str, list[float]] = {runner: [] for runner in runners}
    with contextlib.ExitStack() as stack:
        empty = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_SLOWING)} | {
            **PEER_TARGETS.get(case.target, {}),
            "OMP_NUM_THREADS": str(threads),
            "GRAPHWELD_CACHE": str(empty / "graphweld"),
            "TORCHINDUCTOR_CACHE_DIR": str((empty if cold else case.folder) / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would outlive the first answer
        }
        for runner in runners:
            workers[runner] = Worker(runner, case, threads, environment)
            stack.callback(workers[runner].close)
            try:
                results[runner] = workers[runner].first_answer()
            except WorkerError as error:
                results[runner] = Result(failure=str(error))
        for runner in list(runners) * rounds:
            try:
                samples[runner] += [] if results[runner].failure else workers[runner].measure(seconds)
            except WorkerError as error:
                results[runner].failure = str(error)
        for runner in (runner for runner in runners if RUNNERS[runner].has_cache and not results[runner].failure):
            workers[runner].finish()
            with contextlib.closing(Worker(runner, case, threads, environment)) as second:
                again, first = second.first_answer(), results[runner]
            first.cached_start_seconds, first.cached_peak_bytes = again.start_seconds, again.peak_bytes
    for runner, result in results.items():
        result.seconds = None if result.failure else statistics.median(samples[runner])
    return results
