"""The files of a workload that every runner but PyTorch reads from ONNX."""

from __future__ import annotations

import hashlib
import shutil
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import graphweld as gw
from benchmarks import silero
from benchmarks.case import Case
from benchmarks.models import Model

_OPSET = 17  # the first with LayerNormalization


@dataclass(frozen=True)
class ModelCase(Case):
    workload: Model

    @property
    def fused(self) -> Path:
        return self.folder / "fused.onnx"

    @property
    def fixed(self) -> Path:
        return self.folder / "fixed.onnx"

    @property
    def converted(self) -> Path:
        return self.folder / "converted.onnx"

    def settings(self) -> dict[str, np.ndarray]:
        return {"sr": np.array(silero.RATE)} if self.workload.published else {}

    def graph(self) -> gw.Graph:
        return silero.load(self.onnx) if self.workload.published else gw.load(self.onnx)

    def prepare(self, runners: Collection[str]) -> None:
        import importlib.metadata  # slow, and no part of a runner's start

        model = self.workload
        versions = [importlib.metadata.version(package) for package in ("torch", "transformers")]
        recipe = model.architecture, model.arguments, model.variable_axes, model.published, versions
        stamp = self.folder / hashlib.sha256(repr(recipe).encode()).hexdigest()
        if not stamp.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            with warnings.catch_warnings(action="ignore"):
                self._export_with_answers()
            stamp.touch()
        if model.published:  # at every run, since the conversion changes with graphweld
            silero.write_converted(self.converted)
        if "onnxruntime_fixed" in runners:
            silero.write_fixed(self.fixed)
        exports = {"openvino": self._export_openvino, "onnxruntime_fused": self._export_fused}
        for user, export in exports.items():
            done = self.folder / f"{export.__name__}.done"
            if any(runner.startswith(user) for runner in runners) and not done.exists():
                export()
                done.touch()

    def _export_with_answers(self) -> None:
        """The right answer is PyTorch's in float64, except for a published model, which casts to float32 inside."""
        import torch

        module, inputs = self.workload.example()
        np.savez(self.folder / "constants.npz")
        np.savez(self.folder / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
        if hasattr(inner := getattr(module, "model", None), "set_attn_implementation"):
            inner.set_attn_implementation("eager")  # the default exports guards against NaN, which the peers run
        with torch.no_grad():
            if self.workload.published:
                shutil.copyfile(silero.package_file(self.workload.published), self.onnx)
            else:
                axes = {name: dict(enumerate(self.workload.variable_axes)) for name in inputs}
                options = {"input_names": list(inputs), "dynamic_axes": axes, "opset_version": _OPSET}
                torch.onnx.export(module, tuple(inputs.values()), self.onnx, dynamo=False, **options)
            dtype = torch.float32 if self.workload.published else torch.float64
            answer = module.to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in inputs.values()))
        for name in ("module_answer", "dump_answer"):
            np.savez(self.folder / f"{name}.npz", *(output.float().numpy() for output in answer))

    def _export_openvino(self) -> None:
        import openvino

        source = self.converted if self.workload.published else self.onnx  # OpenVINO cannot read Silero's branches
        openvino.save_model(openvino.Core().read_model(source), self.openvino, compress_to_fp16=False)

    def _export_fused(self) -> None:
        """Only the fusions that are done offline. The session applies the rest."""
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(self.onnx), *self.workload.transformer, opt_level=0).save_model_to_file(str(self.fused))
