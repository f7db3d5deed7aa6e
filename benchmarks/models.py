"""The workloads that are ONNX files. A new one is a row of `MODELS` and a function in `architectures.py`."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import Any

from benchmarks.workloads import Arrays, largest_error


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str  # a function's name, so that graphweld's process need not import PyTorch
    arguments: tuple[Any, ...] = ()
    variable_axes: tuple[str, ...] = ()  # the leading axes of every input that no runner may fix
    published: str | None = None  # a file of the silero-vad package, which stands in for an export
    transformer: tuple[str, int, int] | None = None  # for ONNX Runtime's offline optimiser: family, heads and width
    threads: int | None = None  # whatever the command line says
    extras: tuple[str, ...] = ()  # the runners on request that take it

    tolerance = 1e-4
    error = staticmethod(largest_error)
    half_weights = False
    trains = False

    def example(self) -> tuple[Any, dict[str, Any]]:
        """The module and its inputs, the same in every process."""
        import torch

        build = pkgutil.resolve_name(f"benchmarks.architectures:{self.architecture}")
        torch.manual_seed(0)
        with torch.no_grad():
            module, inputs = build(*self.arguments)
        return module.eval(), inputs

    def module(self, values: Arrays) -> Any:
        return self.example()[0]


_MINILM = "bert", 12, 384
_FOR_STREAMS = ("onnxruntime_fixed", "onnxruntime_converted")

MODELS = {
    model.name: model
    for model in (
        Model("resnet50", "resnet50", (1,), extras=("graphweld_torch",)),
        Model("minilm", "minilm", (1, 128), transformer=_MINILM, extras=("graphweld_torch",)),
        Model("minilm_variable", "minilm", (1, 128), variable_axes=("batch", "length"), transformer=_MINILM),
        Model("lstm_sequence", "recurrent", ("LSTM", 512, 100, 64)),
        Model("silero", "silero", published="silero_vad.onnx", threads=1, extras=_FOR_STREAMS),
        Model("distilgpt2", "distilgpt2", (64,), transformer=("gpt2", 12, 768)),
        Model("mobilenet_v2", "mobilenet_v2"),
        Model("efficientnet_b0", "efficientnet_b0"),
        Model("convnext_tiny", "convnext_tiny"),
        Model("vit_base", "vit_base", transformer=("vit", 12, 768)),
        Model("whisper_encoder", "whisper_encoder", transformer=("bart", 6, 384)),
        Model("bert_base", "bert_base", (128,), transformer=("bert", 12, 768)),
        Model("minilm_77", "minilm", (1, 77), transformer=_MINILM),
        Model("minilm_batch8", "minilm", (8, 128), transformer=_MINILM),
        Model("resnet50_batch8", "resnet50", (8,)),
        Model("lstm_batch1", "recurrent", ("LSTM", 256, 100, 1)),
        Model("gru_batch1", "recurrent", ("GRU", 256, 100, 1)),
    )
}
