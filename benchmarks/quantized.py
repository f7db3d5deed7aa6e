"""The ONNX workloads in less precision. Every runner gets the same file, and each peer keeps its defaults."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import graphweld as gw
from benchmarks.case import Case
from benchmarks.model_case import ModelCase
from benchmarks.models import MODELS
from benchmarks.runners import RUNNERS
from benchmarks.workloads import Arrays, largest_error

_LEEWAY = 1.5  # how many times the worse peer's error graphweld's may be
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


@dataclass(frozen=True)
class Quantized:
    model: str  # the fp32 workload
    form: str

    tolerance = float("inf")  # the peers set it, in `is_accurate`
    error = staticmethod(largest_error)
    half_weights = False
    trains = False

    @property
    def name(self) -> str:
        return f"{self.model}_{self.form}"


QUANTIZED = {
    workload.name: workload
    for workload in (
        Quantized("minilm", "int8"),
        Quantized("minilm_variable", "int8"),
        Quantized("minilm", "int4"),
        Quantized("resnet50", "qdq"),
        Quantized("mobilenet_v2", "qdq"),
        Quantized("vit_base", "int8"),
        Quantized("bert_base", "int8"),
        Quantized("bert_base", "int4"),
        Quantized("minilm", "bf16"),
        Quantized("resnet50", "bf16"),
    )
}


def is_accurate(row: Mapping[str, Mapping[str, Any]]) -> bool:
    """Whether graphweld's error against the fp32 model lets its time count."""
    errors = {runner: result["error"] for runner, result in row.items() if result["error"] is not None}
    peers = [error for runner, error in errors.items() if RUNNERS[runner].is_peer]
    return not peers or errors.get("graphweld", 0) <= _LEEWAY * max(peers)


@dataclass(frozen=True)
class QuantizedCase(Case):
    workload: Quantized

    is_exact = False

    @property
    def fp32(self) -> ModelCase:
        name = self.workload.model
        return ModelCase(MODELS[name], self.dumps, self.folder.with_name(name), self.target)

    @property
    def precision(self) -> str:
        return "bfloat16" if self.workload.form == "bf16" else "default"

    @property
    def onnx(self) -> Path:
        return self.fp32.onnx if self.workload.form == "bf16" else super().onnx

    def graph(self) -> gw.Graph:
        return gw.load(self.onnx)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        return self.fp32.arrays(name)

    def runners(self, wanted: Collection[str]) -> list[str]:
        able = ["graphweld", "onnxruntime", "openvino"]
        if self.workload.form == "bf16":
            info = Path("/proc/cpuinfo").read_text()
            able = [] if self.target or _BF16_FLAGS.isdisjoint(info.split()) else ["graphweld", "openvino"]
        chosen = [name for name in wanted if name in able]
        return chosen + ["graphweld_fp32"] * ("graphweld" in chosen)

    def prepare(self, runners: Collection[str]) -> None:
        import importlib.metadata  # slow, and no part of a runner's start

        self.fp32.prepare(())
        stamp = self.folder / f"{self.fp32.onnx.stat().st_mtime_ns}-{importlib.metadata.version('onnxruntime')}"
        if not stamp.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            if self.workload.form != "bf16":
                _quantize(self.workload.form, self.fp32.onnx, self.onnx, self.arrays("inputs"))
            stamp.touch()
        if "openvino" in runners and not (done := self.folder / "_export_openvino.done").exists():
            self._export_openvino()
            done.touch()


def _quantize(form: str, source: Path, file: Path, inputs: Arrays) -> None:
    """With ONNX Runtime's tools. Weights have 7 bits, since its AVX2 kernels saturate on 8."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    samples = iter([dict(inputs)])

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(samples, None)

    logging.disable(logging.WARNING)  # it logs every node
    weights = {"per_channel": True, "reduce_range": True}
    if form == "int8":
        quantization.quantize_dynamic(source, file, op_types_to_quantize=["MatMul"], **weights)
    elif form == "qdq":
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, file, Calibration(), activation_type=unsigned, **weights)
    else:
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(file))
