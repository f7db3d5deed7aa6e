"""Each runtime in its best form. A runner returns a call without arguments, which gives fresh outputs each time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from benchmarks.case import Case


class Ready(NamedTuple):
    call: Callable[[], Any]
    facts: Mapping[str, int] = {}


def graphweld(case: Case, threads: int) -> Ready:
    import graphweld as gw

    model = gw.compile(case.workload.load(case.dumps, weights=case.folder / "constants.npz"), threads)
    facts = {name: int(getattr(model.stats, name)) for name in ("flops", "arena_bytes", "kernels")}
    return Ready(partial(model, *case.arrays("inputs").values()), facts)


def pytorch(case: Case, threads: int, finish: Callable[[Any], Any] = lambda module: module.forward) -> Ready:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    inputs = case.arrays("inputs")
    module = case.workload.module(case.arrays("constants") | inputs).to(memory_format=torch.channels_last)
    return Ready(partial(finish(module), *map(torch.from_numpy, inputs.values())))


def inductor(case: Case, threads: int) -> Ready:
    import torch
    import torch._inductor.config

    torch._inductor.config.freezing = not case.workload.trains
    return pytorch(case, threads, torch.compile)


def onnxruntime(case: Case, threads: int) -> Ready:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(case.onnx, options, providers=["CPUExecutionProvider"])
    feeds = dict(zip((input.name for input in session.get_inputs()), case.arrays("inputs").values(), strict=True))
    return Ready(partial(session.run, [output.name for output in session.get_outputs()], feeds))


def openvino(case: Case, threads: int) -> Ready:
    import openvino

    # Without the precision hint it computes in bf16 where the processor can.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(case.openvino, "CPU", options).create_infer_request()
    inputs = list(case.arrays("inputs").values())
    return Ready(lambda: request.infer(inputs, share_inputs=True).to_tuple())


@dataclasses.dataclass(frozen=True)
class Runner:
    start: Callable[[Case, int], Ready]
    packages: tuple[str, ...] = ()
    trains: bool = True


RUNNERS = {
    "graphweld": Runner(graphweld),
    "pytorch": Runner(pytorch),
    "inductor": Runner(inductor),
    "onnxruntime": Runner(onnxruntime, ("onnxruntime", "onnxscript"), trains=False),
    "openvino": Runner(openvino, ("openvino", "onnxscript"), trains=False),
}
