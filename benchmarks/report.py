"""Writes saved results of `benchmarks` and `benchmarks.scaling` into the performance page, its chart and the README."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import platform
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.chart import ratio_chart, read_ratios
from benchmarks.quantized import QUANTIZED, is_accurate
from benchmarks.runners import RUNNERS, best_peer
from graphweld.atomic import replacing
from graphweld.explain.timing import format_seconds

README = Path(__file__).resolve().parents[1] / "README.md"
PAGE = README.parent / "docs" / "performance.md"

# The workloads in the README.
HEADLINES = {
    "resnet50": "ResNet-50",
    "minilm": "MiniLM",
    "ssd512": "SSD-512",
    "whisper_encoder": "Whisper's encoder",
    "lstm_sequence": "LSTM, 100 steps",
    "silero": "Silero VAD, one frame",
}
QUANTIZED_HEADLINES = {
    "minilm_int8": "MiniLM, int8",
    "minilm_int4": "MiniLM, int4",
    "resnet50_qdq": "ResNet-50, int8",
    "mobilenet_v2_qdq": "MobileNetV2, int8",
    "vit_base_int8": "ViT-base, int8",
    "minilm_bf16": "MiniLM, bf16",
    "resnet50_bf16": "ResNet-50, bf16",
}

Run = Mapping[str, Any]  # as `--json` prints it
Table = list[list[str]]

_RATIO = "best peer / ours"


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    name = fields.get("model name", platform.machine())
    family = f" (family {fields['cpu family']}, model {fields['model']})" if "cpu family" in fields else ""
    return f"{name}{family}, {os.cpu_count()} logical cores, {platform.system()}, Python {platform.python_version()}"


def tables(run: Run) -> list[Table]:
    exact, quantized = _split(run)
    times = [make(part) for make, part in ((speed_table, exact), (quantized_table, quantized)) if part["results"]]
    return [*times, start_table(run), memory_table(run), error_table(run)]


def _only(run: Run, names: Container[str]) -> Run:
    return {**run, "results": {name: row for name, row in run["results"].items() if name in names}}


def _split(run: Run) -> tuple[Run, Run]:
    """The workloads in fp32, and the others."""
    return _only(run, run["results"].keys() - QUANTIZED.keys()), _only(run, QUANTIZED)


def ratios(run: Run) -> dict[str, tuple[float, str]]:
    """For each workload, the best peer's time over graphweld's, and that peer."""
    found = {}
    for name, row in run["results"].items():
        seconds = {runner: result["seconds"] for runner, result in row.items()}
        counts = seconds.get("graphweld") and (name not in QUANTIZED or is_accurate(row))
        if counts and (peer := best_peer(seconds, run["target"])):
            found[name] = seconds[peer] / seconds["graphweld"], peer
    return found


def with_fastest_forms(run: Run) -> Run:
    """The run with one fp32 result for ONNX Runtime on each workload: that of its fastest form."""
    forms = [name for name, runner in RUNNERS.items() if runner.is_peer and name.startswith("onnxruntime")]
    results = {}
    for name, row in run["results"].items():
        results[name] = {runner: result for runner, result in row.items() if runner not in forms}
        if tried := [row[form] for form in forms if form in row]:
            results[name]["onnxruntime"] = min(tried, key=lambda result: result["seconds"] or math.inf)
    return {**run, "results": results}


def headline_table(table: Table, titles: Mapping[str, str]) -> Table:
    """The ratios in a table of times."""
    leads = {cells[0]: cells[table[0].index(_RATIO)] for cells in table[1:]}
    names = [name for name in titles if leads.get(name, "-") != "-"]
    return [[titles[name] for name in names], [leads[name] for name in names]]


def speed_table(run: Run) -> Table:
    header, *rows = _table(run, "time per call", "seconds", format_seconds)
    leads = ratios(run)
    for cells, (name, row) in zip(rows, run["results"].items()):
        ours, share = row.get("graphweld", {}), "-"
        if run.get("peak_gflops") and ours.get("seconds") and ours["facts"].get("flops"):
            peak = 1e9 * run["peak_gflops"] * ours["threads"] / run["threads"]
            share = f"{ours['facts']['flops'] / ours['seconds'] / peak:.0%}"
        cells += [f"{leads[name][0]:.2f}x" if name in leads else "-", share]
    return [[*header, _RATIO, "share of peak"], *rows]


def quantized_table(run: Run) -> Table:
    leads, runners = ratios(run), ("graphweld", "onnxruntime", "openvino")
    rows = [["time per call", *runners, _RATIO, "graphweld in fp32", "errors, in that order"]]
    for name, row in run["results"].items():
        *times, fp32 = (_cell(row.get(r), "seconds", format_seconds) for r in (*runners, "graphweld_fp32"))
        errors = ", ".join(_cell(row.get(runner), "error", "{:.2g}".format) for runner in runners)
        rows.append([name, *times, f"{leads[name][0]:.2f}x" if name in leads else "-", fp32, errors])
    return rows


def start_table(run: Run) -> Table:
    header, *rows = _table(run, "start to first answer", "start_seconds", format_seconds)
    return [[f"{title} (cached)" if title == "inductor" and not run["cold"] else title for title in header], *rows]


def memory_table(run: Run) -> Table:
    return _table(run, "peak resident memory", "peak_bytes", _megabytes)


def error_table(run: Run) -> Table:
    return _table(run, "error", "error", "{:.1e}".format)


def loss_table(runs: Sequence[Run]) -> Table:
    """Every case of another runtime being faster, on equal terms or not."""
    rows = [["workload", "setting", "faster runner", "its time", "graphweld", "its error"]]
    for run in runs:
        for name, row in run["results"].items():
            ours = row.get("graphweld", {}).get("seconds") or 0
            for runner, result in row.items():
                if not runner.startswith("graphweld") and result["seconds"] and result["seconds"] < ours:
                    times = map(format_seconds, (result["seconds"], ours))
                    setting = _setting(result["threads"], run["target"] if RUNNERS[runner].takes_target else None)
                    if run["target"] and not RUNNERS[runner].takes_target:
                        setting += f", only graphweld on {run['target']}"
                    rows.append([name, setting, runner, *times, _cell(result, "error", "{:.1e}".format)])
    return rows


def scaling_tables(run: Run) -> list[Table]:
    stages = ("read", "optimise", "schedule", "generate", "total")
    growth = [
        [f"{row['steps']:,} steps", *(format_seconds(row[stage]) for stage in stages), _megabytes(row["peak_bytes"])]
        for row in run["unrolled"]
    ]
    starts = [[command, format_seconds(seconds)] for command, seconds in run["commands"].items()]
    ratios = [
        [name, *(f"{ratio:.1f}" if ratio else "" for ratio in row.values())] for name, row in run["ratios"].items()
    ]
    return [
        [["unrolled LSTM", *stages, "peak resident memory"], *growth],
        [["times as long, at ten times the graph", *next(iter(run["ratios"].values()))], *ratios],
        [["command", "time"], *starts],
    ]


def _table(run: Run, title: str, figure: str, spell: Callable[[float], str]) -> Table:
    results = run["results"]
    columns = {}
    for runner in (r for r in RUNNERS if r != "graphweld_fp32" and any(r in row for row in results.values())):
        columns[runner] = runner, figure
        if any(row.get(runner, {}).get(f"cached_{figure}") for row in results.values()):
            columns[f"{runner} (cached)"] = runner, f"cached_{figure}"
    rows = [[name, *(_cell(row.get(r), key, spell) for r, key in columns.values())] for name, row in results.items()]
    return [[title, *columns], *rows]


def _cell(result: Mapping[str, Any] | None, figure: str, spell: Callable[[float], str]) -> str:
    if result and result["failure"]:
        return "failed"
    return spell(result[figure]) if result and isinstance(result[figure], int | float) else "-"


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def _setting(threads: int, target: str | None) -> str:
    return f"{threads} thread{'s' * (threads > 1)}" + (f", {target}" if target else "")


def merge(runs: Iterable[Run]) -> list[Run]:
    """One run for each setting. A later row replaces a whole earlier one, so no ratio is made from two runs."""
    merged: dict[str, Run] = {}
    for run in runs:
        key = _setting(run["threads"], run["target"])
        earlier = merged.get(key, {"results": {}})
        merged[key] = {**earlier, **run, "results": earlier["results"] | run["results"]}
    return list(merged.values())


def markdown(table: Table) -> str:
    header, *rows = table
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)) if rows else "None."


def read_table(page: str, marker: str) -> Table:
    """The table that `markdown` wrote at a marker."""
    text = page.partition(f"<!-- {marker} -->")[2].partition(f"<!-- /{marker} -->")[0]
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return rows[:1] + rows[2:]


def updated(old: Table, new: Table, names: Container[str]) -> Table:
    """Replaces the whole rows of the named workloads, each in its place, and keeps the others."""
    if not old:
        return new
    header = list(old[0])
    for before, title in itertools.pairwise(new[0]):
        if title not in header:
            header.insert(header.index(before) + 1, title)
    rows = [dict(zip(old[0], cells)) for cells in old[1:] if cells[0] not in names]
    rows += [dict(zip(new[0], cells)) for cells in new[1:]]
    order = [cells[0] for cells in (*old[1:], *new[1:])]
    rows.sort(key=lambda row: order.index(row[header[0]]))
    return [header, *([row.get(title, "-") for title in header] for row in rows)]


def sections(runs: Sequence[Run], chart: str, kept: str = "") -> Iterator[tuple[str, list[str]]]:
    """The paragraphs for each marker. The first run is the main one. Other workloads keep their rows of `kept`."""
    main, *others = runs
    exact, quantized = _split(main)

    def text(marker: str, table: Table) -> str:
        return markdown(updated(read_table(kept, marker), table, main["results"]))

    machine = f"{main['hardware']}."
    if kept and machine not in kept:
        raise ValueError("the page's figures are from another machine, so they cannot be kept")
    if main.get("peak_gflops"):
        limits = "{peak_gflops:.0f} GFLOP/s, {cache_gbps:.0f} GB/s from cache and {memory_gbps:.0f} GB/s from memory"
        machine += f" Measured limits on {_setting(main['threads'], None)}: {limits.format_map(main)}."
    yield "hardware", [machine]
    yield "speed", [f"![The best peer's time over graphweld's]({chart})", text("speed", speed_table(exact))]
    yield "quantized", [text("quantized", quantized_table(quantized))]
    yield "losses", [text("losses", loss_table(runs))]
    if others or not kept:
        yield "settings", [f"### {_setting(r['threads'], r['target'])}\n\n{markdown(speed_table(r))}" for r in others]


def fill(page: str, marker: str, paragraphs: Sequence[str]) -> str:
    """Replaces what stands between `<!-- marker -->` and `<!-- /marker -->`."""
    opening, closing = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, _, rest = page.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the page lacks {opening} and {closing}")
    return "\n\n".join([before + opening, *paragraphs, closing + after])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json", help="the main setting comes first")
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("--update", action="store_true", help="keep the rows of the workloads that the files lack")
    options = parser.parse_args()
    chart, outputs = options.page.with_suffix(".svg"), {}
    try:
        saved, page = [json.loads(file.read_text()) for file in options.files], options.page.read_text()
        for run in (run for run in saved if "unrolled" in run):
            page = fill(page, "scaling", list(map(markdown, scaling_tables(run))))
        if runs := merge(with_fastest_forms(run) for run in saved if "unrolled" not in run):
            for marker, paragraphs in sections(runs, chart.name, page if options.update else ""):
                page = fill(page, marker, paragraphs)
            title = f"The best peer's time over graphweld's: fp32, {_setting(runs[0]['threads'], runs[0]['target'])}"
            leads = ratios(_split(runs[0])[0])
            outputs[chart] = ratio_chart(title, read_ratios(chart.read_text() if options.update else "") | leads)
            if options.page == PAGE:
                outputs[README] = README.read_text()
                for marker, titles in (("speed", HEADLINES), ("quantized", QUANTIZED_HEADLINES)):
                    if table := read_table(page, marker):
                        outputs[README] = fill(outputs[README], marker, [markdown(headline_table(table, titles))])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (KeyError, TypeError) as error:
        parser.error(f"these are not results as `--json` prints them: {error!r}")
    for path, text in {**outputs, options.page: page}.items():
        with replacing(path) as file:
            file.write(text.encode())


if __name__ == "__main__":
    main()
