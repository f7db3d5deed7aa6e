"""A workload's files in the user's cache: its values, the right answers, and the exported models."""

from __future__ import annotations

import hashlib
import logging
import shutil
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import graphweld as gw
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    dumps: Path
    folder: Path
    target: str | None = None  # graphweld's

    precision = "default"  # graphweld's
    is_exact = True  # whether the peers are held to fp32

    def graph(self) -> gw.Graph:
        return self.workload.load(self.dumps, weights=self.folder / "constants.npz")

    def settings(self) -> dict[str, np.ndarray]:
        """Further inputs of the ONNX file, which never change."""
        return {}

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """One of constants, inputs, module_answer and dump_answer."""
        with np.load(self.folder / f"{name}.npz") as archive:
            return dict(archive)

    @property
    def onnx(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def openvino(self) -> Path:
        return self.folder / "model.xml"

    def prepare(self, runners: Collection[str]) -> None:
        """Makes whatever these runners need and the cache lacks."""
        import importlib.metadata  # slow, and no part of a runner's start

        constants, inputs = self.workload.values(self.workload.load(self.dumps))
        digest = hashlib.sha256(importlib.metadata.version("torch").encode())
        for part in (*constants.values(), *inputs.values()):
            digest.update(part.tobytes())
        source = Path(__file__).with_name("equivalents") / f"{self.workload.equivalent.partition(':')[0]}.py"
        digest.update(source.read_bytes())
        stamp = self.folder / digest.hexdigest()
        if not stamp.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            np.savez(self.folder / "constants.npz", **constants)
            np.savez(self.folder / "inputs.npz", **inputs)
            for name, answer in zip(("module_answer", "dump_answer"), self.workload.answers(constants, inputs)):
                np.savez(self.folder / f"{name}.npz", *answer)
            stamp.touch()
        for users, export in ((("onnxruntime", "openvino"), self._export_onnx), ("openvino", self._export_openvino)):
            done = self.folder / f"{export.__name__}.done"
            if any(runner.startswith(users) for runner in runners) and not done.exists():
                export()
                done.touch()

    def _export_onnx(self) -> None:
        import torch.onnx

        inputs = self.arrays("inputs")
        module = self.workload.module(self.arrays("constants") | inputs)
        arguments = tuple(map(torch.from_numpy, inputs.values()))
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, arguments, self.onnx, external_data=False, verbose=False)

    def _export_openvino(self) -> None:
        import openvino

        model = openvino.Core().read_model(self.onnx)
        openvino.save_model(model, self.openvino, compress_to_fp16=self.workload.half_weights)
