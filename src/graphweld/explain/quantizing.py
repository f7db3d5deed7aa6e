"""`gw.quantize`: calibrates a model on samples, and finds the layers that must stay in floats."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld import ops
from graphweld.constants import is_large
from graphweld.errors import InputError
from graphweld.explain.comparison import relative_error
from graphweld.explain.precision import TRIALS, key_of, search
from graphweld.explain.recording import refuse_if_random
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, Graph, Node
from graphweld.ir.arguments import match_arguments
from graphweld.ir.types import F64, I32
from graphweld.passes.pipeline import optimize
from graphweld.passes.quantization import Layer, find_layers, quantized

if TYPE_CHECKING:
    from graphweld.backends.interface import Progress

Sample = tuple[list[Array], dict[str, int]]  # the arguments, and the values of their symbols

_REMEDY = "Give a list of typical inputs, each a tuple or a mapping of finite arrays."


def quantize(
    graph: Graph, dtype: str = "int8", samples: Iterable[Any] | None = None, tolerance: float | None = None
) -> Graph:
    """The graph with "int8" or "int4" weights. Its last notes say what was done.

    `samples` are typical inputs, on which activations are calibrated. With `tolerance`, the layers that hurt most stay
    in floats, until no output of a sample is further off than that, relative to its largest magnitude.
    """
    return quantize_and_report(graph, dtype, samples, tolerance)[0]


def quantize_and_report(
    graph: Graph,
    dtype: str,
    samples: Iterable[Any] | None,
    tolerance: float | None,
    progress: Progress | None = None,
) -> tuple[Graph, dict[str, Any]]:
    if dtype not in ("int8", "int4"):
        raise InputError(f"cannot quantize to {dtype!r}", remedy="Choose int8 or int4.")
    if tolerance is not None and samples is None:
        raise InputError("a tolerance needs samples to measure the error on", remedy="Give samples= or --samples.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < math.inf):
        raise InputError(f"the tolerance is {tolerance!r}", remedy="Give a positive number, such as 0.01.")
    graph.require_complete()
    given, progress = [] if samples is None else _checked(graph, samples), progress or (lambda *_: None)
    graph = optimize(graph)  # which folds batch norms, and joins the products that share an input
    found = list(find_layers(graph.body))
    exact = list(_Calibration(found).outputs(graph, given))
    layers: dict[str, Layer] = {}
    for layer in found:
        if is_large(layer.weight) or layer.grid:
            name = key_of(layer.node)
            layers[f"{name}#{len(layers)}" if name in layers else name] = layer

    def keeping(names: Collection[str]) -> Graph:
        chosen = [layer for name, layer in layers.items() if name not in names]
        return graph.with_body(quantized(graph.body, chosen, int4=dtype == "int4"))

    def errors(names: Collection[str]) -> Iterator[float]:
        for actual, expected in zip(_Runner().outputs(keeping(names), given), exact):
            yield max(map(relative_error, actual, expected), default=0.0)

    def is_enough(names: Collection[str]) -> bool:
        return tolerance is None or all(error <= tolerance for error in errors(names))

    keep: list[str] = []
    if not is_enough(keep):
        refuse_if_random(graph)
        harm: dict[str, float] = {}
        for name in layers:
            progress("quantising each layer alone", len(harm), len(layers))
            harm[name] = next(errors(layers.keys() - {name}))
        ranked = sorted(harm, key=lambda name: -harm[name])
        keep = search(ranked, list(layers), is_enough, TRIALS, progress) or list(layers)
    error = max(errors(keep)) if given else None
    notes = [f"quantised {len(layers) - len(keep)} of {len(layers)} layers with large float weights, for {dtype}"]
    if error == math.inf:
        notes.append(f"on {len(given)} sample(s), an integer output changes, or a finite number does not stay so")
    elif given:
        notes.append(f"the largest error on {len(given)} sample(s) is {error:.2g}")
    notes += [f"to meet the tolerance, these stay in floats: {', '.join(keep)}"] if keep else []
    report = {"dtype": dtype, "layers": len(layers), "kept": keep, "error": error}
    return replace(optimize(keeping(keep)), notes=(*graph.notes, *notes)), report


def _checked(graph: Graph, samples: Iterable[Any]) -> list[Sample]:
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        raise InputError(f"the samples are a {type(samples).__name__}", remedy=_REMEDY)
    checked = []
    for at, sample in enumerate([samples] if isinstance(samples, Mapping) else samples):
        is_several = isinstance(sample, list) and all(getattr(x, "ndim", 0) for x in sample)  # as a DataLoader gives
        try:
            given: Any = sample if is_several or isinstance(sample, tuple) else [sample]
            arrays, sizes = match_arguments(graph.inputs, (), given)
        except InputError as error:
            raise InputError(f"in sample {at}, {error.problem}", remedy=error.remedy) from None
        for name, array in zip(graph.inputs, arrays):
            if not np.isfinite(array).all():
                raise InputError(f"{name!r} of sample {at} is not finite", remedy=_REMEDY)
        if not any(array.size for array in arrays):  # some may be, such as a decoder's first cache
            raise InputError(f"sample {at} is empty", remedy=_REMEDY)
        checked.append(([array.astype(type.dtype) for array, type in zip(arrays, graph.inputs.values())], sizes))
    if not checked:
        raise InputError("there are no samples", remedy=_REMEDY)
    return checked


class _Runner(Interpreter):
    def __init__(self) -> None:
        super().__init__("default")

    def outputs(self, graph: Graph, samples: Sequence[Sample]) -> Iterator[list[Array]]:
        """The results of each sample, as calls in a row that carry the model's state."""
        state = graph.initial_state
        for arrays, sizes in samples:
            self.sizes, named = dict(sizes), dict(zip(graph.inputs, arrays)) | state
            results = self.run(graph.body, [named[name] for name in graph.input_names])
            state |= {name: x for name, x in zip(graph.written, results[len(graph.output_names) :]) if name in state}
            yield results

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        if node.op is ops.matmul and node.attrs.get("accumulator") == I32:  # exact, and NumPy's integers are slow
            return [(operands[0].astype(F64) @ operands[1].astype(F64)).astype(I32)]
        return super().run_node(node, operands)


class _Calibration(_Runner):
    """Shows each layer its inputs."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self._layers = {layer.node: layer for layer in layers if layer.node.op is not ops.gather}
        self._saw: set[bool] = set()  # for the layers that the sample at hand has reached: whether it had any rows

    def outputs(self, graph: Graph, samples: Sequence[Sample]) -> Iterator[list[Array]]:
        for at, results in enumerate(super().outputs(graph, samples)):
            if self._saw == {False}:
                raise InputError(f"sample {at} is empty where it reaches the layers", remedy=_REMEDY)
            self._saw = set()
            yield results

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        self._saw |= {bool(operands[0].size)} if node in self._layers else set()
        if node in self._layers and operands[0].size:
            if not np.isfinite(operands[0]).all():
                raise InputError("a sample makes this layer's input not finite", where=node.origin, remedy=_REMEDY)
            self._layers[node].observe(operands[0])
        return super().run_node(node, operands)
