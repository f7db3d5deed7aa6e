"""Comparing graphweld's reading of a model with the framework that the model was made for."""

from __future__ import annotations

import importlib.util
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import Error, InputError, Origin, RunError, UnsupportedError
from graphweld.explain.alignment import distance
from graphweld.explain.comparison import NARROW_TOLERANCE, TOLERANCE, relative_error
from graphweld.explain.diffing import Arrays, Diff, Feed, Side, allowance, measure, noise_between
from graphweld.explain.divergence import Divergence
from graphweld.explain.quantization import differs_by_ties, is_quantized
from graphweld.explain.recording import Reference, Tensor, ancestry, narrow_type, refuse_if_random, sizes_of
from graphweld.formats.aten.attributes import LATER, STARTED
from graphweld.formats.folders import locate
from graphweld.formats.loading import FORMATS
from graphweld.ir import Array, Graph, Node
from graphweld.ir.arguments import as_array
from graphweld.ir.types import FLOATS

# (inputs, whether intermediate tensors are wanted) -> the results in order, and those tensors by the source's names
Peer = Callable[[Arrays, bool], tuple[Sequence[Array], Arrays]]

_READS = {"onnxruntime": ("onnx",), "torch": ("pt2", "jit")}


def diff_against(graph: Graph, peer: Peer, feed: Feed, tolerance: float | None, precision: str = "default") -> Diff:
    """The peer knows the source's names, so nothing needs lining up by value."""
    refuse_if_random(graph)
    side, narrow = Side.of(graph), narrow_type(graph)
    tolerance = (NARROW_TOLERANCE if narrow else TOLERANCE) if tolerance is None else tolerance

    def run(inputs: Arrays) -> Arrays:
        arguments = side.arguments(inputs)
        results = [*peer(arguments, False)[0], *(arguments[name] for name in graph.written)]
        if len(results) != len(side.names.results):
            problem = f"the peer gives {len(results)} results, and graphweld {len(side.names.results)}"
            raise RunError(problem, remedy="Export a model that returns only tensors.")
        return dict(zip(side.names.results, results))

    result, inputs = measure(side.runner(precision), run, feed, tolerance)
    for _ in replace(feed, steps=result.step if graph.written else 0).play(run):  # a peer may keep state of its own
        pass
    outputs, theirs = peer(side.arguments(inputs), True)
    if not result.ok and is_quantized(graph):
        follower = _Follower(graph, side.arguments(inputs), theirs, precision)
        if followed := follower.explain(result, outputs):
            return followed
    exact, results = side.record(inputs, "float64")
    noise = {} if result.ok else noise_between(exact, side.record(inputs, "strict")[0])
    candidates = defaultdict(list)  # a source's operation may be several of ours, of which one gives its result
    for tensor in exact.tensors:
        array = theirs.get(tensor.origin.name or "")
        if tensor.node and array is not None and array.size == tensor.array.size:
            candidates[tensor.origin].append((distance(array, tensor.array), tensor))
    errors = {tensor: error for found in candidates.values() for error, tensor in [min(found, key=lambda x: x[0])]}
    floor = min(tolerance, TOLERANCE) if not result.ok else tolerance
    agreed = {x: error for x, error in errors.items() if error <= max(allowance(noise.get(x, 0.0), floor), floor)}
    by_place = {tensor.origin: error for tensor, error in errors.items()}
    result = replace(result, lined_up=len(agreed), operations=len(errors), errors=by_place)
    if result.ok:
        return result
    differing = [results[name] for name, error in result.drift[result.step].items() if error > tolerance]
    first: Tensor | None = next((tensor for tensor in ancestry(differing, agreed) if tensor in errors), None)
    if first:
        return replace(result, cause="fault", divergence=Divergence([first.origin], [first.origin], errors[first]))
    return replace(result, cause="rounding" if all(tensor in agreed for tensor in differing) else None)


class _Follower(Reference):
    """Goes on from each of the peer's tensors that is right, so that a tie rounded the other way cannot spread."""

    def __init__(self, graph: Graph, inputs: Arrays, theirs: Arrays, precision: str) -> None:
        super().__init__(precision, sizes_of(graph, inputs))
        self.graph, self.inputs, self.theirs = graph, inputs, theirs
        last = {(node.origin, v.dtype, v.rank): node for node in graph.body.nodes for v in node.outputs[:1]}
        self.ends = {node for node in last.values() if node.inputs and len(node.outputs) == 1}
        self.hidden = {
            node.origin for node in graph.body.nodes if node.op is ops.round_blocks
        }  # the peer shows no codes
        self.tolerance = NARROW_TOLERANCE if narrow_type(graph) else TOLERANCE
        self.errors: dict[Origin, float] = {}
        self.wrong: list[Origin] = []

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        results, theirs = super().run_node(node, operands), self.theirs.get(node.origin.name or "")
        if (
            node not in self.ends
            or theirs is None
            or (theirs.shape, theirs.dtype) != (results[0].shape, node.output.dtype)
        ):
            return results
        self.errors[node.origin] = error = distance(theirs.astype(np.float64), results[0])
        if node.op is ops.quantize:
            x, *rest = operands
            is_right = differs_by_ties(
                theirs, lambda x: Reference.run_node(self, node, [x, *rest])[0], x, self.tolerance
            )
        else:
            limit = NARROW_TOLERANCE if node.origin in self.hidden else self.tolerance
            is_right = error <= (limit if node.output.dtype in FLOATS else 0)
        self.wrong += [] if is_right else [node.origin]
        return [theirs] if is_right else results

    def explain(self, result: Diff, outputs: Sequence[Array]) -> Diff | None:
        ours = self.run(self.graph.body, list(self.inputs.values()))
        errors = dict(zip(result.drift[result.step], map(relative_error, outputs, ours)))
        count = len(self.errors)
        result = replace(result, lined_up=count - len(self.wrong), operations=count, errors=self.errors)
        if any(error > result.tolerance for error in errors.values()) or len(errors) < len(ours):
            first = self.wrong[:1]
            return (
                replace(result, cause="fault", divergence=Divergence(first, first, self.errors[first[0]]))
                if first
                else None
            )
        if len(result.drift) > 1 or result.tolerance < self.tolerance:  # other steps may hold a fault
            return replace(result, cause="quantization")
        warning = f"ties in quantisation move the results by {max(result.drift[0].values()):.1e}, which is allowed for"
        return replace(result, cause="quantization", drift=[errors], warnings=[*result.warnings, warning])


def open_framework(name: str, path: Path, graph: Graph, *, trust: bool, threads: int | None) -> Peer:
    """Runs the file at `path`, which was read as `graph`."""
    head = b""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(4096)
    found = (f.name for f in FORMATS if isinstance(f.signature, bytes) and re.match(f.signature, head, re.DOTALL))
    format, where = next(found, None), Origin(str(path))
    if format not in _READS[name]:
        if name == "onnxruntime":
            remedy = "Convert the model to .onnx first, or compare two files: graphweld diff A B."
            raise UnsupportedError("ONNX Runtime runs only ONNX files", where=where, remedy=remedy)
        problem = "PyTorch runs only .pt2 archives and TorchScript files: a printed graph is never executed as code"
        raise UnsupportedError(problem, where=where, remedy="Save the model with torch.export.save.")
    if name == "torch" and not trust:
        remedy = "If you trust where it came from, pass --trust."
        raise InputError("PyTorch's loader can run code from the file", where=where, remedy=remedy)
    if importlib.util.find_spec(name) is None:
        raise UnsupportedError(f"{name} is not installed", remedy=f"Run pip install {name}.")
    with _blaming(name, where):
        peer = {"onnx": _onnxruntime, "pt2": _exported, "jit": _scripted}[format](path, graph, threads)

    def run(inputs: Arrays, is_thorough: bool) -> tuple[Sequence[Array], Arrays]:
        with _blaming(name, where):
            return peer(inputs, is_thorough)

    return run


@contextmanager
def _blaming(name: str, where: Origin) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Error:
        raise
    except Exception as error:  # neither peer has a base class for its own
        problem = f"{name} cannot run the model: {str(error).strip()[:500]}"
        raise RunError(problem, where=where, remedy="Check the inputs, or try another version of it.") from None


def _onnxruntime(path: Path, graph: Graph, threads: int | None) -> Peer:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnx
    import onnxruntime

    from graphweld.formats.onnx.tensors import external_files

    model = onnx.load(path, load_external_data=False)
    wanted = {node.origin.name for node in graph.body.nodes}
    inner = [name for node in model.graph.node if (name := next(filter(None, node.output), "")) in wanted]
    outputs = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner if name not in outputs)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = threads or 0, 4, False
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent.resolve()))
    # It refuses links that leave that folder, as a download cache's do, so it is handed those files' bytes.
    links = [name for name in external_files(path) if (file := locate(name, path)) and file.is_symlink()]
    if buffers := [np.fromfile(path.parent / name, np.uint8) for name in links]:
        options.add_external_initializers_from_files_in_memory(links, buffers, [x.size for x in buffers])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    declared = [output.name for output in model.graph.output][: len(outputs)]

    def run(inputs: Arrays, is_thorough: bool) -> tuple[Sequence[Array], Arrays]:
        names = list(dict.fromkeys([*declared, *(inner if is_thorough else ())]))
        found = dict(zip(names, session.run(names, dict(inputs))))
        results = [x for name in declared for x in (found[name] if isinstance(found[name], list) else [found[name]])]
        return results, {name: array for name, array in found.items() if isinstance(array, np.ndarray)}

    return run


def _exported(path: Path, graph: Graph, threads: int | None) -> Peer:
    import torch

    torch.set_num_threads(threads or torch.get_num_threads())
    with path.open("rb") as file:
        program = torch.export.load(file)
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}

    def run(inputs: Arrays, is_thorough: bool) -> tuple[Sequence[Array], Arrays]:
        seen: dict[str, Array] = {}

        class Watching(torch.fx.Interpreter):
            def run_node(self, n: Any) -> Any:
                result = super().run_node(n)
                if is_thorough and n.op == "call_function" and isinstance(result, torch.Tensor):
                    seen[n.name] = _from_torch(result)
                return result

        def argument(spec: Any) -> Any:
            if (name := spec.target or spec.arg.name) in inputs:
                return _to_torch(inputs[name])
            return stored[name].detach().clone() if name in stored else spec.arg.value

        with torch.no_grad():
            results = Watching(program.graph_module).run(
                *map(argument, signature.input_specs), enable_io_processing=False
            )
        outputs = []
        for spec, result in zip(signature.output_specs, results):
            if spec.kind.name == "USER_OUTPUT":
                outputs += [] if result is None else [_from_torch(result)]
            elif spec.target in inputs:  # a functional program returns what it would have written
                inputs[spec.target][...] = _from_torch(result)
        return outputs, seen

    return run


def _scripted(path: Path, graph: Graph, threads: int | None) -> Peer:
    import torch
    from torch.utils._pytree import tree_leaves

    torch.set_num_threads(threads or torch.get_num_threads())
    module: Any = None
    initial = graph.initial_state

    def run(inputs: Arrays, is_thorough: bool) -> tuple[Sequence[Array], Arrays]:
        nonlocal module
        if module is None or all(np.array_equal(inputs[name], initial[name]) for name in graph.state):
            module = torch.jit.load(path, map_location="cpu")  # afresh, since a call may change its attributes
        body = module.forward.inlined_graph  # a copy
        values = [value for node in body.nodes() for value in node.outputs() if value.type().kind() == "TensorType"]
        names = [value.debugName() for value in values] if is_thorough else []
        results = [*body.outputs(), *(_copy(body, value) for value in values[: len(names)])]
        packed = body.appendNode(body.create("prim::TupleConstruct", results))
        packed.output().setType(torch._C.TupleType([value.type() for value in results]))
        body.eraseOutput(0)
        body.registerOutput(packed.output())
        with torch.no_grad(), torch.jit.optimized_execution(False):
            function = torch._C._create_function_from_graph("forward", body)
            outputs, *inner = function(module._c, *(_to_torch(inputs[name]) for name in graph.inputs))
        for name in graph.state:
            inputs[name][...] = name == STARTED or _from_torch(_attribute(module, name.removeprefix(LATER)))
        arrays = [_from_torch(x) for x in tree_leaves(outputs) if x is not None]
        return arrays, {name: _from_torch(x) for name, x in zip(names, inner) if x is not None}

    return run


def _attribute(owner: Any, path: str) -> Any:
    for part in path.split("."):
        items = dict(enumerate(owner)) if isinstance(owner, list | tuple) else owner
        owner = {str(key): x for key, x in items.items()}[part] if isinstance(items, dict) else getattr(owner, part)
    return owner


def _copy(body: Any, value: Any) -> Any:
    """A copy of a value as soon as it is made, which no later write in place can change."""
    copy = body.create("aten::clone", [value, body.insertConstant(None)]).insertAfter(value.node())
    copy.inputsAt(1).node().moveBefore(copy)
    return copy.output()


def _to_torch(array: Array) -> Any:
    """A tensor in the array's memory, so that writes reach it."""
    import torch

    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_torch(value: Any) -> Array:
    return np.array(as_array(value, "a result"))
