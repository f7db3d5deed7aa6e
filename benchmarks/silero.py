"""Silero VAD with a fixed rate and fixed sizes, for graphweld and for its peers alike."""

from __future__ import annotations

from pathlib import Path

import graphweld as gw

RATE = 16_000
SHAPES = {"input": (1, 64 + 512), "state": (2, 1, 128)}  # a frame begins with the last 64 samples of the one before


def package_file(name: str = "silero_vad.onnx") -> Path:
    import importlib.metadata  # slow, and no part of a runner's start

    return Path(str(importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}")))


def load(path: Path) -> gw.Graph:
    return gw.load(path, weights={"sr": RATE}, shapes=SHAPES)


def write_fixed(path: Path) -> None:
    """The package's export for 16 kHz alone, with its sizes fixed.

    ONNX Runtime runs it faster than the general file, which it fails to load once that file's sizes are fixed.
    """
    import onnx
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    model = onnx.load(package_file("silero_vad_16k_op15.onnx"))
    for name, shape in SHAPES.items():
        make_input_shape_fixed(model.graph, name, shape)
    model.graph.input.remove(next(input for input in model.graph.input if input.name == "sr"))
    model.graph.initializer.append(onnx.helper.make_tensor("sr", onnx.TensorProto.INT64, (), [RATE]))
    onnx.save(model, path)


def write_converted(path: Path) -> None:
    """graphweld's conversion, in which the rate and the sizes have decided every branch."""
    gw.save(load(package_file()), path)
