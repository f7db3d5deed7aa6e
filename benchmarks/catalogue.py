"""All the workloads by name, and who takes part in each."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.case import Case
from benchmarks.model_case import ModelCase
from benchmarks.models import MODELS
from benchmarks.quantized import QUANTIZED, QuantizedCase
from benchmarks.runners import RUNNERS
from benchmarks.training import TRAININGS, TrainingCase
from benchmarks.workloads import WORKLOADS

_ALL = WORKLOADS | MODELS | TRAININGS | QUANTIZED

GROUPS = {
    "all": list(_ALL),
    "inference": [name for name, workload in _ALL.items() if not workload.trains],
    "training": [name for name, workload in _ALL.items() if workload.trains],
    "dumps": list(WORKLOADS),
    "onnx": list(MODELS),
    "quantized": list(QUANTIZED),
}


def find_case(name: str, dumps: Path, folder: Path, target: str | None) -> Case:
    if name in QUANTIZED:
        return QuantizedCase(QUANTIZED[name], dumps, folder, target)
    kind = ModelCase if name in MODELS else TrainingCase if name in TRAININGS else Case
    return kind(_ALL[name], dumps, folder, target)


def runners_for(case: Case, wanted: Sequence[str]) -> list[str]:
    if isinstance(case, QuantizedCase):
        return case.runners(wanted)
    extras = getattr(case.workload, "extras", ())
    if getattr(case.workload, "transformer", None):
        extras += ("onnxruntime_fused",)
    able = [name for name in wanted if RUNNERS[name].trains or not case.workload.trains]
    return [name for name in able if name in extras or not RUNNERS[name].is_extra]
