"""Runs graphweld and its peers on the same workloads, and prints how they compare."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import sys
from pathlib import Path

import platformdirs

import graphweld as gw
from benchmarks.catalogue import GROUPS, find_case, runners_for
from benchmarks.contest import contest
from benchmarks.quantized import QUANTIZED, is_accurate
from benchmarks.report import hardware, tables
from benchmarks.runners import PEER_TARGETS, RUNNERS
from benchmarks.workloads import DUMPS
from graphweld.atomic import replacing
from graphweld.terminal import table, to_json


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*GROUPS["all"], *GROUPS]
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=["all"], help=f"any of: {' '.join(names)}")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", choices=PEER_TARGETS, help="hold every runner that allows it to these instructions")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each runner (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a turn (default: %(default)s)")
    parser.add_argument("--cold", action="store_true", help="start Inductor with an empty cache, as the others are")
    parser.add_argument("--dumps", type=Path, default=DUMPS, help="the folder of the reference dumps")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the JSON here, after each workload")
    parser.add_argument("--prepare", action="store_true", help="make the exports and answers, and measure nothing")
    options = parser.parse_args()
    options.runners = list(dict.fromkeys(options.runners))
    if unknown := set(options.workloads) - set(names):
        parser.error(f"there is no workload {', '.join(unknown)}; choose from {', '.join(names)}")
    options.workloads = list(dict.fromkeys(name for item in options.workloads for name in GROUPS.get(item, [item])))
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if not options.dumps.is_dir() and set(options.workloads) & set(GROUPS["dumps"]):
        parser.error(f"the reference dumps are not in {options.dumps}; name their folder with --dumps")
    packages = {"torch"}.union(*(RUNNERS[runner].packages for runner in options.runners))
    if set(options.workloads) & {*GROUPS["onnx"], *GROUPS["quantized"]}:
        packages |= {"transformers", "silero_vad"}
    if absent := [package for package in packages if not importlib.util.find_spec(package)]:
        parser.error(f"not installed: {', '.join(absent)}; `make bench` sets everything up")
    if "openvino" in packages and importlib.util.find_spec("openvino_telemetry"):
        parser.error("OpenVINO would send telemetry; run `pip uninstall openvino-telemetry`, or use `make bench`")
    return options


def measure_peak(threads: int) -> dict[str, float]:
    from graphweld.backends.cpu.peak import measure

    peak = measure(threads)
    return {"peak_gflops": peak.gflops, "cache_gbps": peak.cache_gbps, "memory_gbps": peak.memory_gbps}


def main() -> int:
    options = parse_arguments()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cache = platformdirs.user_cache_path("graphweld-benchmarks")
    run = {"threads": options.threads, "target": options.target, "cold": options.cold, "hardware": hardware()}
    if "graphweld" in options.runners and not (options.target or options.prepare):  # the peak is the widest target's
        run |= measure_peak(options.threads)
    results = run["results"] = {}
    for name in options.workloads:
        case = find_case(name, options.dumps.resolve(), cache / name, options.target)
        if not (runners := runners_for(case, options.runners)):
            print(f"skipping {name}, which none of these runners can run on this processor", file=sys.stderr)
            continue
        print(f"{'preparing' if options.prepare else 'measuring'} {name}", file=sys.stderr)
        case.prepare(runners)
        if options.prepare:
            continue
        threads = getattr(case.workload, "threads", None) or options.threads
        row = contest(case, runners, threads, options.rounds, options.seconds, cold=options.cold)
        results[name] = {runner: dataclasses.asdict(result) | {"threads": threads} for runner, result in row.items()}
        if options.save:
            with replacing(options.save) as file:
                file.write(to_json(run).encode())
    if results:
        print(to_json(run) if options.json else "\n\n".join(map(table, tables(run))))
    failures = [
        f"{name} on {runner}: {result['failure']}"
        for name, row in results.items()
        for runner, result in row.items()
        if result["failure"]
    ]
    inexact = [name for name, row in results.items() if name in QUANTIZED and not is_accurate(row)]
    failures += [f"{name} on graphweld: its error is too far above the peers'" for name in inexact]
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except gw.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
