"""Where float16 breaks a model, and the few operations to keep in float32 so that it does not.

Most overflows and underflows do no harm, so a hazard is named only if the results are wrong without mending it. The
operations are ranked by what float16 does to each alone. The shortest head of that ranking that is enough is then
thinned, by running the model without parts of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphweld import ops
from graphweld.errors import Origin, RunError
from graphweld.explain.alignment import distance
from graphweld.explain.comparison import NARROW_TOLERANCE, relative_error, weakness
from graphweld.explain.hazards import Hazard, halved, survey
from graphweld.explain.recording import MOVES, record, refuse_if_random, sizes_of
from graphweld.explain.signatures import result_types
from graphweld.interpreter import Interpreter
from graphweld.ir import Array, DType, Graph, Node, Value
from graphweld.ir.types import F16, F32, FLOATS
from graphweld.passes.mixed_precision import to_half

if TYPE_CHECKING:
    from graphweld.backends.interface import Progress

TRIALS = 64  # runs of the model that thinning the list may take
_INHERITED = 0.25  # of a consumer's rank: digits that cancel there were lost by whatever made its operands


@dataclass(frozen=True)
class Assessment:
    tolerance: float
    outputs: Mapping[str, float]  # the error of each result with everything in float16
    hazards: Sequence[Hazard]  # those that matter, the first one first
    keep: Sequence[str] | None  # None if no list brings the error under the tolerance
    kept_error: float | None  # with `keep` in float32
    operations: int
    warnings: Sequence[str]

    @property
    def ok(self) -> bool:
        return all(error <= self.tolerance for error in self.outputs.values())


def assess(
    graph: Graph,
    inputs: Mapping[str, Array],
    tolerance: float = NARROW_TOLERANCE,
    trials: int = TRIALS,
    progress: Progress | None = None,
) -> Assessment:
    """`progress(stage, done, total)` hears how far the work has come."""
    refuse_if_random(graph)
    graph = graph.with_body(ops.with_explicit_loops(ops.without_slopes(graph.body)))
    progress = progress or (lambda *_: None)
    waiting = set(filter(_computes, graph.body.walk()))
    total = len(waiting)

    def is_judged(node: Node) -> bool:
        waiting.discard(node)
        progress("rounding each operation", total - len(waiting), total)
        return _computes(node)

    exact, hazards = survey(graph, inputs, is_judged)
    arguments, results = [inputs[name] for name in graph.input_names], list(result_types(graph))
    warnings = [f"{name} {why}, which proves little" for name, array in zip(results, exact) if (why := weakness(array))]
    is_half = any(value.dtype == F16 for node in hazards for value in node.outputs)

    def errors(interpreter: Interpreter, model: Graph = graph) -> list[float]:
        try:
            return list(map(relative_error, interpreter.run(model.body, arguments), exact))
        except RunError:  # an index or a size that rounding put out of range
            return [math.inf] * len(exact)

    def error_keeping(names: Collection[str]) -> float:
        """A plain cast and our converter differ, since it saturates masks. A list must be enough for both."""
        error = max(errors(_Half(sizes_of(graph, inputs), set(names))), default=0.0)
        if error > tolerance or is_half:
            return error
        return max([error, *errors(Interpreter("strict", sizes_of(graph, inputs)), to_half(graph, names))])

    outputs = dict(zip(results, errors(_Half(sizes_of(graph, inputs), set()))))
    ranked = _ranked(graph, hazards)
    if (worst := max(outputs.values(), default=0.0)) <= tolerance:
        return Assessment(tolerance, outputs, (), (), worst, len(ranked), warnings)
    order = list(dict.fromkeys(map(key_of, hazards)))
    keep = search(ranked, order, lambda names: error_keeping(names) <= tolerance, trials, progress)
    blamed = [hazard for node, hazard in hazards.items() if keep is None or key_of(node) in keep]
    notable = list({h.where: h for h in reversed(blamed) if h.kind != "rounding"}.values())
    notable = [h for h in blamed if h in notable] or sorted(blamed, key=lambda hazard: -hazard.error)[:1]
    if is_half:
        warnings.append("the model already computes in float16, so apply the list to the source it was converted from")
    kept_error = None if keep is None else error_keeping(keep)
    return Assessment(tolerance, outputs, notable, keep, kept_error, len(ranked), warnings)


def errors_by_place(graph: Graph, inputs: Mapping[str, Array]) -> dict[Origin, float]:
    """How far each operation's result is from float64's, with everything in float16."""
    graph = graph.with_body(ops.with_explicit_loops(ops.without_slopes(graph.body)))
    exact: dict[Node, list[Array]] = defaultdict(list)
    for tensor in reversed(record(graph, inputs, "float64").tensors):
        if tensor.node and _computes(tensor.node):
            exact[tensor.node].append(tensor.array)
    errors: dict[Origin, float] = {}

    def observe(value: Value, array: Array) -> None:
        if value.node and exact.get(value.node):
            error = distance(array, exact[value.node].pop())
            errors[value.node.origin] = max(error, errors.get(value.node.origin, 0.0))

    half = _Half(sizes_of(graph, inputs), set())
    half.observe = observe
    try:
        half.run(graph.body, [inputs[name] for name in graph.input_names])
    except RunError as error:
        errors[error.where or Origin()] = math.inf
    return errors


def _computes(node: Node) -> bool:
    """Whether the node rounds. One that moves, casts or holds numbers leaves that to whatever reads them."""
    if node.regions or node.op in (*MOVES, ops.constant, ops.cast, ops.bitcast):
        return False
    return any(value.dtype in FLOATS for value in (*node.inputs, *node.outputs))


def key_of(node: Node) -> str:
    """What a list calls the node: the most specific of its names that can stand on a line."""
    names = (node.origin.name, node.origin.operation, node.op.name)
    return next(name for name in names if name and name.isprintable() and name == name.strip() and name[0] != "#")


class _Half(Interpreter):
    """Rounds the operands and results of every operation to float16, except of those that `keep` names."""

    def __init__(self, sizes: dict[str, int], keep: set[str]) -> None:
        super().__init__("float64", sizes)  # which makes the graph's own casts change nothing
        self._keep = keep
        self._rounded: set[Value] = set()

    def _working_type(self, dtype: DType) -> DType:
        return F32 if dtype in FLOATS else dtype

    def run_node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        if not _computes(node) or not self._keep.isdisjoint((node.origin.name, node.origin.operation, node.op.name)):
            return super().run_node(node, operands)
        operands = [array if value in self._rounded else halved(array) for value, array in zip(node.inputs, operands)]
        self._rounded.update(node.outputs)
        return [halved(np.asarray(array)) for array in super().run_node(node, operands)]


def _ranked(graph: Graph, hazards: Mapping[Node, Hazard]) -> list[str]:
    """The names of all operations, the likeliest to need float32 first."""
    scores: dict[Node, float] = defaultdict(float, {node: min(hazard.error, 1.0) for node, hazard in hazards.items()})
    for node in reversed(list(graph.body.walk())):
        for value in node.inputs:
            if value.node:
                scores[value.node] = max(scores[value.node], scores[node] * (_INHERITED if node in hazards else 1))
    return list(dict.fromkeys(map(key_of, sorted(hazards, key=lambda node: -scores[node]))))


def search(
    ranked: Sequence[str],
    order: Sequence[str],
    is_enough: Callable[[Collection[str]], bool],
    trials: int,
    progress: Progress,
) -> list[str] | None:
    count = 1
    while not is_enough(ranked[:count]):
        if count >= len(ranked):
            return None
        progress("lengthening the list", count, len(ranked))
        count *= 2
    keep, run, spent = list(ranked[:count]), max(count // 4, 1), 0
    while run and spent < trials:
        # Runs are dropped from the unlikely end. Single names go in the model's order, so the first is surely needed.
        names = keep[::-1] if run > 1 else [name for name in order if name in keep]
        parts = [set(names[at : at + run]) for at in range(0, len(names), run)][: trials - spent]
        for part in parts:
            progress("shortening the list", spent, trials)
            spent += 1
            if is_enough(rest := [name for name in keep if name not in part]):
                keep = rest
        run //= 2
    return [name for name in order if name in keep]
