"""Whether two models give the same results, and if they do not, whether rounding or a fault is why.

Both run as declared, which decides whether they agree. Then both run in float64, where only their weights are rounded.
A third run, of A with its weights rounded as the narrower model's are, shows how far that alone moves each tensor. A
difference far beyond it is a fault, unless it is gone once the models' quantisation is undone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from graphweld import ops
from graphweld.errors import Origin
from graphweld.explain.alignment import align, distance
from graphweld.explain.comparison import NARROW_TOLERANCE, TOLERANCE, relative_error, weakness
from graphweld.explain.divergence import Divergence, hidden_changes, locate
from graphweld.explain.hazards import Hazard, survey
from graphweld.explain.quantization import is_quantized, unrounded
from graphweld.explain.recording import Recording, Reference, Tensor, narrow_type, record, refuse_if_random, sizes_of
from graphweld.explain.signatures import Correspondence, result_types
from graphweld.ir import Array, DType, Graph, Node, Region, Value
from graphweld.ir.copying import copy_node, rebuild
from graphweld.ir.types import BF16, F64, FLOATS

Arrays = Mapping[str, Array]

_MARGIN = 6  # two roundings of the same weights move a tensor by amounts within this factor
_FINEST = 2e-6  # what folding float32 weights can change
_COARSEST = 0.1  # tensors further apart than this are not equal, however noisy the model
_MANY = 64  # elements, enough for their largest error to be steady
_TIES = 8  # near ties that are settled, each by another run, in search of a fault behind them
_GROWTH = 100  # how much an error is assumed to grow, at most, on its way to the outputs


@dataclass(frozen=True)
class Feed:
    """The inputs of each step, by A's names. `state` maps an input to the result that replaces it after a step."""

    inputs: Callable[[int], Arrays]
    steps: int = 1
    state: Mapping[str, str] = field(default_factory=dict)

    def play(self, run: Callable[[Arrays], Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
        """The inputs and the results of each step."""
        carried: Arrays = {}
        for step in range(self.steps):
            inputs = {**self.inputs(step), **carried}
            results = run(inputs)
            carried = {name: results[result] for name, result in self.state.items()}
            yield inputs, results


@dataclass(frozen=True)
class Diff:
    tolerance: float
    drift: Sequence[Mapping[str, float]]  # the error of each result, at each step
    step: int  # the first step beyond the tolerance, or else the worst
    warnings: Sequence[str] = ()
    cause: str | None = None  # "fault", "rounding" or "quantization", if there is a difference to explain
    divergence: Divergence | None = None
    hazard: Hazard | None = None  # what makes the rounding so large
    lined_up: int = 0  # how many of B's operations have an equal in A
    operations: int = 0
    errors: Mapping[Origin, float] = field(default_factory=dict)  # by B's operations

    @property
    def ok(self) -> bool:
        return all(error <= self.tolerance for error in self.drift[self.step].values())


@dataclass(frozen=True)
class Side:
    """A model that answers to A's names."""

    graph: Graph
    names: Correspondence

    @classmethod
    def of(cls, graph: Graph) -> Side:
        return cls(graph, Correspondence({n: n for n in graph.inputs}, {n: n for n in result_types(graph)}))

    def arguments(self, inputs: Arrays, precision: str = "default") -> dict[str, Array]:
        given = {self.names.inputs[name]: array for name, array in inputs.items()}
        arguments = {}
        for name, type in self.graph.inputs.items():
            array = given[name].reshape(type.shape) if type.size == 1 == given[name].size else given[name]
            with np.errstate(all="ignore"):
                arguments[name] = array.astype(F64 if precision == "float64" and type.dtype in FLOATS else type.dtype)
        return arguments

    def runner(self, precision: str) -> Callable[[Arrays], Arrays]:
        def run(inputs: Arrays) -> Arrays:
            arguments = self.arguments(inputs, precision)
            interpreter = Reference(precision, sizes_of(self.graph, arguments))
            arrays = interpreter.run(self.graph.body, list(arguments.values()))
            if precision != "float64":
                with np.errstate(all="ignore"):
                    arrays = [array.astype(value.dtype) for array, value in zip(arrays, self.graph.body.results)]
            results = dict(zip(result_types(self.graph), arrays))
            return {name: results[own] for name, own in self.names.results.items()}

        return run

    def record(
        self, inputs: Arrays, precision: str, forced: Mapping[int, Array] | None = None
    ) -> tuple[Recording, dict[str, Tensor]]:
        recording = record(self.graph, self.arguments(inputs, precision), precision, forced)
        results = dict(zip(result_types(self.graph), recording.results))
        return recording, {name: results[own] for name, own in self.names.results.items()}


def diff(
    a: Graph, b: Graph, names: Correspondence, feed: Feed, tolerance: float | None = None, precision: str = "default"
) -> Diff:
    refuse_if_random(a)
    refuse_if_random(b)
    a, b = (graph.with_body(ops.with_explicit_loops(ops.without_slopes(graph.body))) for graph in (a, b))
    narrow = narrow_type(b) or narrow_type(a)
    tolerance = (NARROW_TOLERANCE if narrow else TOLERANCE) if tolerance is None else tolerance
    as_given = partial(_explain, a, b, names, feed, tolerance, precision, narrow)
    if not (is_quantized(a) or is_quantized(b)):
        return as_given()
    seen, _ = measure(Side.of(a).runner(precision), Side(b, names).runner(precision), feed, tolerance)
    if max(seen.drift[seen.step].values(), default=0.0) <= TOLERANCE:
        return as_given()
    # A weight that is fitted to its codes is about as exact as one in bfloat16.
    smooth = _explain(unrounded(a, b), unrounded(b, a), names, feed, NARROW_TOLERANCE, precision, BF16)
    smooth = replace(smooth, tolerance=tolerance, drift=seen.drift, step=seen.step, hazard=None)
    if smooth.cause != "fault":
        return replace(smooth, cause="quantization")
    result = as_given()  # one model may spell its quantisation out in other operations, which were not undone
    return result if result.cause != "fault" or result.lined_up > smooth.lined_up else smooth


def _explain(
    a: Graph, b: Graph, names: Correspondence, feed: Feed, tolerance: float, precision: str, narrow: DType | None
) -> Diff:
    first, second = Side.of(a), Side(b, names)
    result, inputs = measure(first.runner(precision), second.runner(precision), feed, tolerance)
    finest = min(max(tolerance / 2, _FINEST), TOLERANCE / 2)
    noisy = Side.of(a.with_body(_with_rounded_weights(a.body, narrow))) if narrow else None
    has_added_up = False
    if result.step:  # a fault too small to see in one step may still add up
        so_far = replace(feed, steps=result.step + 1)
        exact = [results for _, results in so_far.play(first.runner("float64"))]
        noise = _worst_error(noisy, so_far, exact) if noisy else 0.0
        has_added_up = _worst_error(second, so_far, exact) > max(_MARGIN * noise, finest)
        finest = _FINEST if has_added_up else finest
    result = _examine(result, first, second, noisy, inputs, finest)
    if has_added_up or (result.divergence and not result.divergence.is_near_tie):
        return replace(result, cause="fault")
    if result.ok:
        return replace(result, cause="rounding" if max(result.drift[result.step].values()) > finest else None)
    rounded = second if narrow_type(b) else first
    hazard = _hazard(rounded.graph, rounded.arguments(inputs), precision) if narrow and not result.divergence else None
    return replace(result, cause="rounding", hazard=hazard)


def measure(
    first: Callable[[Arrays], Arrays], second: Callable[[Arrays], Arrays], feed: Feed, tolerance: float
) -> tuple[Diff, Arrays]:
    """Runs both, each on its own state. Also returns the inputs that the first had at the step worth a closer look."""
    drift: list[Mapping[str, float]] = []
    worst, chosen, scales = -1.0, None, _Scales()
    for step, ((inputs, ours), (_, theirs)) in enumerate(zip(feed.play(first), feed.play(second))):
        drift.append(scales.errors(theirs, ours))
        error = max(drift[-1].values(), default=0.0)
        if worst <= tolerance and error > worst:
            worst, chosen = error, (step, inputs, ours)
    assert chosen
    step, inputs, ours = chosen
    warnings = [f"{name} {why}, which proves little" for name, array in ours.items() if (why := weakness(array))]
    return Diff(tolerance, drift, step, warnings), inputs


class _Scales:
    """Errors over each result's largest value in any step so far, since a stream may pass close to zero."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}

    def errors(self, actual: Arrays, expected: Arrays) -> dict[str, float]:
        errors = {}
        for name, array in expected.items():
            pair, earlier = [actual[name], array], self._largest.get(name, 0.0)
            if earlier and (actual[name].shape == array.shape or actual[name].size == 1 == array.size):
                pair = [np.append(x.astype(F64), earlier) for x in pair]
            errors[name] = _error(*pair)
            if array.dtype in FLOATS:
                self._largest[name] = max(earlier, float(np.abs(array[np.isfinite(array)].astype(F64)).max(initial=0)))
        return errors


def _error(actual: Array, expected: Array) -> float:
    return relative_error(actual.reshape(expected.shape) if actual.size == 1 == expected.size else actual, expected)


def _worst_error(side: Side, feed: Feed, expected: Sequence[Arrays]) -> float:
    steps, scales = zip(feed.play(side.runner("float64")), expected), _Scales()
    return max(error for (_, theirs), ours in steps for error in scales.errors(theirs, ours).values())


def _examine(result: Diff, first: Side, second: Side, noisy: Side | None, inputs: Arrays, finest: float) -> Diff:
    """Looks inside one step, in float64 and with the same state on both sides."""
    recording, ours = first.record(inputs, "float64")
    noise = noise_between(recording, noisy.record(inputs, "float64")[0]) if noisy else {}
    forced: dict[int, Array] = {}

    def compare() -> Diff:
        other, theirs = second.record(inputs, "float64", forced)
        return _compare(result, recording, other, [(x, theirs[name]) for name, x in ours.items()], noise, finest)

    found = latest = compare()
    # A near tie is the cause only if the models agree once B decides as A did.
    while latest.divergence and latest.divergence.tie and len(forced) < _TIES:
        a, b = latest.divergence.tie
        if b.at in forced:
            break
        forced[b.at] = a.array.astype(b.array.dtype)
        latest = compare()
    return latest if latest.divergence and not latest.divergence.tie else found


def _compare(
    result: Diff,
    recording: Recording,
    other: Recording,
    pairs: Sequence[tuple[Tensor, Tensor]],
    noise: Mapping[Tensor, float],
    finest: float,
) -> Diff:
    """Lines up two runs, whose results are `pairs`."""
    errors = [_error(b.array, a.array) for a, b in pairs]
    differing = [(a, b) for (a, b), error in zip(pairs, errors) if error > allowance(noise.get(a, 0.0), finest)]
    floor = min(max(max(errors, default=0.0) / _GROWTH, _FINEST), TOLERANCE) if differing else TOLERANCE
    tolerances = {tensor: allowance(noise.get(tensor, 0.0), floor) for tensor in recording.tensors}
    is_range_at_fault = any(np.isfinite(a.array).all() != np.isfinite(b.array).all() for a, b in differing)
    alignment = align(recording.tensors, other.tensors, tolerances, exact_infinities=is_range_at_fault)
    divergence, suspects = locate(differing, alignment) if differing else (None, [])
    hidden = [] if differing else list(hidden_changes(recording, other, alignment))
    measured = alignment.errors | {b: alignment.error(a, b) for a, b in suspects}
    last = {tensor.origin: tensor for tensor in other.tensors if tensor.varies and tensor.node}
    return replace(
        result,
        warnings=[*result.warnings, *hidden[:1]],
        divergence=divergence,
        lined_up=sum(tensor in alignment.errors for tensor in last.values()),
        operations=len(last),
        errors={b.node.origin: measured[b] for b in other.tensors if b in measured and b.node},
    )


def allowance(noise: float, floor: float) -> float:
    return min(max(_MARGIN * noise, floor), _COARSEST)


def noise_between(exact: Recording, rounded: Recording) -> dict[Tensor, float]:
    """How far rounding moved each tensor, or for one so small that it may be spared by chance, its operands."""
    noise: dict[Tensor, float] = {}
    for a, b in itertools.zip_longest(exact.tensors, rounded.tensors[: len(exact.tensors)]):
        own = distance(b.array, a.array) if b and a.kind == b.kind else 0.0
        inherited = max((noise[operand] for operand in a.operands), default=0.0)
        noise[a] = inherited if own > _COARSEST else max(own, inherited if a.array.size < _MANY else inherited / 2)
    return noise


def _with_rounded_weights(region: Region, dtype: DType) -> Region:
    """Each constant moves by up to half a step of `dtype`, at random, since it may be rounded already."""
    rng = np.random.default_rng(0)
    half_step = 2.0**-11 if dtype == np.float16 else 2.0**-8

    def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node.op is not ops.constant or node.output.dtype not in FLOATS:
            return copy_node(node, inputs, **{key: rebuild(inner, visit) for key, inner in node.regions.items()})
        value = node.attrs["value"]
        with np.errstate(all="ignore"):
            wide = value.astype(np.float32)
            moved = wide * (1 + half_step * (2 * rng.random(value.shape, np.float32) - 1))
            moved = np.where(wide == np.round(2 * wide) / 2, wide, moved)  # exponents and the like stay exact
            return copy_node(node, [], value=np.asarray(np.where(np.isfinite(moved), moved, wide)).astype(value.dtype))

    return rebuild(region, visit)


def _hazard(graph: Graph, inputs: Arrays, precision: str) -> Hazard | None:
    """The first of the worst things that the graph's own 16-bit operations do."""

    def rounds(node: Node) -> bool:
        is_half = any(value.dtype == np.float16 for value in node.outputs)
        return is_half and (precision == "strict" or node.op is ops.cast)

    hazards = [hazard for hazard in survey(graph, inputs, rounds)[1].values() if hazard.kind != "rounding"]
    return max(hazards, key=lambda hazard: min(hazard.error, _COARSEST), default=None)
