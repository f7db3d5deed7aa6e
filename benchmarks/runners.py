"""Each runtime in its best form. A runner returns a call without arguments, which gives its outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import Case
from benchmarks.workloads import Arrays


class Ready(NamedTuple):
    call: Callable[[], Any]
    facts: Mapping[str, int] = {}


def graphweld(case: Case, threads: int) -> Ready:
    import graphweld as gw

    model = gw.compile(case.graph(), threads, target=case.target, precision=case.precision)
    inputs = case.arrays("inputs").values()
    sizes = {str(dim): n for type, x in zip(model.inputs.values(), inputs) for dim, n in zip(type.shape, x.shape)}
    facts = {name: int(getattr(model.stats.at(sizes), name)) for name in ("flops", "arena_bytes", "kernels")}
    return Ready(partial(model, *inputs), facts)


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


def graphweld_torch(case: Case, threads: int) -> Ready:
    import torch

    return pytorch(case, threads, partial(torch.compile, backend="graphweld", options={"freeze": True}))


def open_session(path: Path, threads: int) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def bind(session: Any, inputs: Arrays, outputs: Arrays) -> Any:
    """An IOBinding, with which ONNX Runtime reads and writes these arrays in place. The caller keeps them alive."""
    binding = session.io_binding()
    for attach, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            attach(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return binding


def onnxruntime(case: Case, threads: int, file: str = "onnx") -> Ready:
    session = open_session(getattr(case, file), threads)
    values = case.arrays("inputs") | case.settings()
    feeds = dict(zip((input.name for input in session.get_inputs()), values.values(), strict=True))
    return Ready(partial(session.run, [output.name for output in session.get_outputs()], feeds))


def onnxruntime_bound(case: Case, threads: int, file: str) -> Ready:
    """As a stream would call it, with its inputs and outputs kept in place."""
    session, inputs = open_session(getattr(case, file), threads), case.arrays("inputs")
    outputs = tuple(map(np.zeros_like, case.arrays("module_answer").values()))
    binding = bind(session, inputs, dict(zip((output.name for output in session.get_outputs()), outputs)))

    def call(kept_alive: Arrays = inputs) -> tuple[np.ndarray, ...]:
        session.run_with_iobinding(binding)
        return outputs

    return Ready(call)


def openvino(case: Case, threads: int, *, exact: bool = True) -> Ready:
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    if exact and case.is_exact:  # or it computes in bf16 where the processor can
        options["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(case.openvino, "CPU", options).create_infer_request()
    inputs = list(case.arrays("inputs").values())
    return Ready(lambda: request.infer(inputs, share_inputs=True).to_tuple())


@dataclasses.dataclass(frozen=True)
class Runner:
    start: Callable[[Case, int], Ready]
    packages: tuple[str, ...] = ()
    trains: bool = True
    is_peer: bool = True  # whether it counts towards the best peer
    is_exact: bool = True  # whether it computes in fp32, and so must give the right answer
    is_extra: bool = False  # whether it takes only the workloads that name it
    has_cache: bool = False  # whether a second start is measured
    takes_target: bool = True  # whether it can be held to an older instruction set


RUNNERS = {
    "graphweld": Runner(graphweld, is_peer=False, has_cache=True),
    "graphweld_fp32": Runner(lambda case, threads: graphweld(case.fp32, threads), is_peer=False, is_extra=True),
    "graphweld_torch": Runner(graphweld_torch, is_peer=False, is_extra=True, takes_target=False),
    "pytorch": Runner(pytorch),
    "inductor": Runner(inductor),
    "onnxruntime": Runner(onnxruntime, ("onnxruntime", "onnxscript"), trains=False, takes_target=False),
    "openvino": Runner(openvino, ("openvino", "onnxscript"), trains=False),
}
_EXTRA = partial(dataclasses.replace, RUNNERS["onnxruntime"], is_extra=True)
RUNNERS |= {
    "onnxruntime_fused": _EXTRA(start=partial(onnxruntime, file="fused")),
    "onnxruntime_fixed": _EXTRA(start=partial(onnxruntime_bound, file="fixed")),
    "onnxruntime_converted": _EXTRA(start=partial(onnxruntime_bound, file="converted")),
    "openvino_default": dataclasses.replace(
        RUNNERS["openvino"], start=partial(openvino, exact=False), is_peer=False, is_exact=False
    ),
}

# What holds oneDNN (in OpenVINO and PyTorch), ATen, Inductor and MKL to a target. ONNX Runtime has no such switch.
PEER_TARGETS = {
    "x86-64-v3": {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
}


def best_peer(seconds: Mapping[str, float | None], target: str | None) -> str | None:
    """The fastest of the runners that compete on equal terms."""
    rivals = [name for name, runner in RUNNERS.items() if runner.is_peer and (runner.takes_target or not target)]
    return min(filter(seconds.get, rivals), key=seconds.get, default=None)
