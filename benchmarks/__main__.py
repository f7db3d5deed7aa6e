"""Runs graphweld and its peers on the same workloads, and prints how they compare."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

import graphweld as gw
from benchmarks.case import Case
from benchmarks.contest import Result, contest
from benchmarks.runners import RUNNERS
from benchmarks.workloads import DUMPS, WORKLOADS
from graphweld.cli.terminal import table, to_json
from graphweld.explain.timing import format_seconds

Results = Mapping[str, Mapping[str, Result]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each runner (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a turn (default: %(default)s)")
    parser.add_argument("--cold", action="store_true", help="start Inductor with an empty cache, as the others are")
    parser.add_argument("--dumps", type=Path, default=DUMPS, help="the folder of the reference dumps")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.runners = list(dict.fromkeys(options.runners))
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if not options.dumps.is_dir():
        parser.error(f"the reference dumps are not in {options.dumps}; name their folder with --dumps")
    packages = {"torch"}.union(*(RUNNERS[runner].packages for runner in options.runners))
    if absent := [package for package in packages if not importlib.util.find_spec(package)]:
        parser.error(f"not installed: {', '.join(absent)}; `make bench` sets everything up")
    if "openvino" in packages and importlib.util.find_spec("openvino_telemetry"):
        parser.error("OpenVINO would send telemetry; run `pip uninstall openvino-telemetry`, or use `make bench`")
    return options


def speed_table(results: Results, runners: Sequence[str], peak_gflops: float | None) -> str:
    rows = [["time per call", *runners, "best peer / ours", "share of peak", "arena"]]
    for workload, row in results.items():
        ours = row.get("graphweld", Result())
        peers = [result.seconds for runner, result in row.items() if runner != "graphweld" and result.seconds]
        figures = ["-"] * 3
        if ours.seconds and peak_gflops:
            figures = [
                f"{min(peers) / ours.seconds:.2f}x" if peers else "-",
                f"{ours.facts['flops'] / ours.seconds / 1e9 / peak_gflops:.1%}",
                f"{ours.facts['arena_bytes'] / 1e6:.3g} MB",
            ]
        rows.append([workload, *(_cell(row.get(runner), "seconds") for runner in runners), *figures])
    return table(rows)


def start_table(results: Results, runners: Sequence[str], *, cold: bool) -> str:
    titles = [f"{runner} (cached)" if runner == "inductor" and not cold else runner for runner in runners]
    rows = [[name, *(_cell(row.get(runner), "start_seconds") for runner in runners)] for name, row in results.items()]
    return table([["start to first answer", *titles], *rows])


def _cell(result: Result | None, figure: str) -> str:
    return "-" if result is None else "failed" if result.failure else format_seconds(getattr(result, figure))


def main() -> int:
    options = parse_arguments()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cache = platformdirs.user_cache_path("graphweld-benchmarks")
    results = {}
    for name in options.workloads or WORKLOADS:
        case = Case(WORKLOADS[name], options.dumps.resolve(), cache / name)
        runners = [runner for runner in options.runners if RUNNERS[runner].trains or not case.workload.trains]
        print(f"measuring {name}", file=sys.stderr)
        case.prepare(runners)
        results[name] = contest(case, runners, options.threads, options.rounds, options.seconds, cold=options.cold)
    peak = None
    if "graphweld" in options.runners:
        from graphweld.runtime.peak import measure

        peak = measure(options.threads)
    if options.json:
        plain = {name: {runner: dataclasses.asdict(r) for runner, r in row.items()} for name, row in results.items()}
        print(to_json({"threads": options.threads, "peak_gflops": peak and peak.gflops, "results": plain}))
    else:
        print(speed_table(results, options.runners, peak and peak.gflops), end="\n\n")
        print(start_table(results, options.runners, cold=options.cold))
        if peak:
            reading = f"{peak.cache_gbps:.0f} GB/s from cache, {peak.memory_gbps:.0f} GB/s from memory"
            print(f"\npeak on {options.threads} threads: {peak.gflops:.0f} GFLOP/s, {reading}")
    failures = [f"{n} on {runner}: {r.failure}" for n, row in results.items() for runner, r in row.items() if r.failure]
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except gw.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
