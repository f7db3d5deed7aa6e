"""The models that are measured. A new one is a row of `WORKLOADS` and a module in `equivalents/`."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import graphweld as gw
from benchmarks.detection import anchor_grids, detection_error

Arrays = Mapping[str, np.ndarray]

DUMPS = Path(__file__).resolve().parents[2] / "shared" / "dumps"


def largest_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst difference in any output, relative to that output's largest value."""
    if [(a.shape, a.dtype) for a in actual] != [(b.shape, b.dtype) for b in expected]:
        return math.inf
    return float(np.max([np.abs(a.astype(float) - b).max() / np.abs(b).max() for a, b in zip(actual, expected)]))


@dataclass(frozen=True)
class Workload:
    name: str
    equivalent: str  # a module's class, named so that graphweld's process need not import PyTorch
    tolerance: float = 1e-5
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    constants: Callable[[], Arrays] = dict  # those for which a stand-in will not do
    ending: str | None = None  # what the dump does after the module, and the peers are spared
    error: Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], float] = largest_error  # of the dump's outputs
    half_weights: bool = False
    trains: bool = False

    def load(self, dumps: Path = DUMPS, **options: Any) -> gw.Graph:
        return gw.load(dumps / f"{self.name}.txt", shapes=self.shapes, **options)

    def values(self, graph: gw.Graph, seed: int = 0) -> tuple[Arrays, Arrays]:
        """The graph's constants and its inputs."""
        from graphweld.synthetic import random_inputs

        return {**gw.stand_ins(graph, seed), **self.constants()}, random_inputs(graph, seed)

    def module(self, values: Arrays) -> Any:
        import torch

        build = pkgutil.resolve_name(f"benchmarks.equivalents.{self.equivalent}")
        return build({name: torch.from_numpy(array) for name, array in values.items()}).eval()

    def answers(self, constants: Arrays, inputs: Arrays) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """By eager PyTorch: what the module returns, and what the dump should."""
        import torch

        with torch.no_grad():
            own = self.module({**constants, **inputs})(*map(torch.from_numpy, inputs.values()))
            whole = [pkgutil.resolve_name(f"benchmarks.equivalents.{self.ending}")(*own)] if self.ending else own
        return [tensor.numpy() for tensor in own], [tensor.numpy() for tensor in whole]


def _adam_constants() -> Arrays:
    """For each parameter: beta1, beta2, the root of the first step's bias correction, and epsilon."""
    numbers = 2 * [0.9, 0.999, math.sqrt(1 - 0.999), 1e-8]
    return {f"_tensor_constant{at}": np.array(number, np.float32) for at, number in enumerate(numbers)}


def _ssd_anchors() -> Arrays:
    return {f"const_{id}": grid for id, grid in enumerate(anchor_grids(), 190)}


_ADAM_SHAPES = {"params_1": (3,), "params_2": (3, 5), "args_1": (3, 5)}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("lstm_unrolled", "lstm:Unrolled"),
        Workload("lstm_cell_fused", "lstm:Cell"),
        Workload("adam_step", "adam:AdamStep", shapes=_ADAM_SHAPES, constants=_adam_constants, trains=True),
        Workload("rnnt_decoder", "decoder:Decoder", tolerance=1e-3, half_weights=True),  # one step of fp16
        Workload("ssd512", "ssd:SSD", 1e-4, constants=_ssd_anchors, ending="ssd:detections", error=detection_error),
    )
}
