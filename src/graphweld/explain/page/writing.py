"""What the page knows, as JSON inside it. Its script shows every string as text."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from graphweld.atomic import replacing
from graphweld.backends.interface import Peak, Program, find_backend
from graphweld.compiler.pipeline import to_program
from graphweld.errors import Error, Origin
from graphweld.explain.page.layout import WIDTH, Repeat, find_repeats, lay_out
from graphweld.explain.profiling import Profile, short_name, sources
from graphweld.formats import pasted
from graphweld.fusion.buffers import Buffer
from graphweld.fusion.steps import Launch, buffers_of
from graphweld.ir import Graph, Node

_LISTED = 4  # operations in a box
_HEAD_PIXELS, _LINE_PIXELS = 44, 15
_BOX_CHARACTERS, _LEAST_NAME = 38, 12
_LONGEST_LINE = 400  # characters of a source line


def write_page(path: Path, graph: Graph, title: str, errors: Mapping[Origin, float]) -> None:
    """Colours each kernel by the largest relative error among its operations."""
    program = to_program(graph, "default", find_backend(None))

    def worst(nodes: Iterable[Node]) -> float | str | None:
        found = [errors[node.origin] for node in nodes if node.origin in errors]
        return max(found, default=None) if all(map(math.isfinite, found)) else "infinite"

    figures = [
        {"value": worst(launch.nodes), "errors": [worst([node]) for node in sources(launch).values()]}
        for launch in program.launches
    ]
    _write(path, program, {"title": title, "measure": "error"}, figures)


def write_profile_page(path: Path, program: Program, title: str, profile: Profile, peak: Peak) -> None:
    narrow = {"integers": peak.integer_gops} if any(kernel.integer_ops for kernel in profile.kernels) else {}
    narrow |= {"bfloat16": peak.bfloat16_gflops} if any(kernel.bfloat16_ops for kernel in profile.kernels) else {}
    limits = {"gflops": peak.gflops, "cache": peak.cache_gbps, "memory": peak.memory_gbps, "narrow": narrow}
    page = {
        "title": title,
        "measure": "time",
        "limits": limits,
        "threads": profile.threads,
        "arena": profile.arena_bytes,
    }
    figures = [
        {"value": x.seconds, "flops": x.flops, "bytes": x.bytes, "launches": x.launches} for x in profile.kernels
    ]
    _write(path, program, page, figures)


def _write(path: Path, program: Program, page: dict[str, Any], figures: Sequence[dict[str, Any]]) -> None:
    functions: dict[str, int] = {}
    lines = functools.cache(_source_lines)

    def operation(origin: Origin, node: Node) -> dict[str, Any]:
        text = lines(origin.file)[origin.line - 1 : origin.line] if origin.file and origin.line else []
        source = "".join(text).strip()[:_LONGEST_LINE]
        short = short_name(origin, max(_BOX_CHARACTERS - len(origin.operation or ""), _LEAST_NAME))
        facts = {"short": short, "type": ", ".join(str(value.type) for value in node.outputs), "source": source}
        return {"operation": origin.operation, "name": origin.name, "line": origin.line, **facts}

    kernels: list[dict[str, Any]] = [
        {
            "kernel": program.describe(launch),
            "operations": [operation(*item) for item in sources(launch).items()],
            "functions": [functions.setdefault(text, len(functions)) for text in program.listing(launch)],
            **figure,
        }
        for launch, figure in zip(program.launches, figures)
    ]
    heights = [_HEAD_PIXELS + _LINE_PIXELS * min(len(kernel["operations"]), _LISTED) for kernel in kernels]
    repeats = find_repeats([(x["kernel"], *(item["operation"] for item in x["operations"])) for x in kernels])
    inputs = _inputs(program.launches)
    views = {"all": lay_out([Repeat(at, 1, 1) for at in range(len(kernels))], heights, inputs)}
    if any(repeat.times > 1 for repeat in repeats):
        views["collapsed"] = lay_out(repeats, heights, inputs)
    page |= {"kernels": kernels, "views": views, "functions": list(functions)}
    with replacing(path) as file:
        file.write(_html(page | {"boxWidth": WIDTH, "listed": _LISTED}).encode())


def _html(page: Mapping[str, Any]) -> str:
    here = Path(__file__).parent
    style, script = ((here / name).read_text("utf-8") for name in ("page.css", "page.js"))
    parts = {
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "data": json.dumps(page, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    }
    return (here / "page.html").read_text("utf-8").format(style=style, script=script, **parts)


def _source_lines(file: str) -> list[str]:
    try:
        return pasted.decode(Path(file).read_bytes()).split("\n") if Path(file).is_file() else []
    except (OSError, Error):
        return []


def _inputs(launches: Sequence[Launch]) -> list[list[int]]:
    """For each kernel, the earlier ones whose results it reads."""
    makers: dict[Node | Buffer, int] = {}
    inputs = []
    for at, launch in enumerate(launches):
        found = {makers.setdefault(buffer, at) for buffer in buffers_of(launch) if buffer.is_temporary}
        seen, pending = set(launch.nodes), list(launch.nodes)
        while pending:
            for node in (value.node for value in pending.pop().inputs):
                if node and node.inputs and node not in seen:
                    seen.add(node)
                    found.add(makers[node]) if node in makers else pending.append(node)
        makers |= dict.fromkeys(launch.nodes, at)
        inputs.append(sorted(found - {at}))
    return inputs
