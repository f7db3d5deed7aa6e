"""Branches, loops, run-time checks and sizes that depend on data. The interpreter runs these itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from graphweld.errors import GraphError, UnsupportedError
from graphweld.ir import Builder, Dim, Expr, Op, Region, TensorType, Value, current, dims
from graphweld.ir.types import BOOL, I64
from graphweld.ops.elementwise import cast
from graphweld.ops.operands import common_dtype
from graphweld.ops.sources import scalar
from graphweld.ops.views import pad, relabel, reshape, slice

_FLAG, _COUNTER = TensorType((), BOOL), TensorType((), I64)


class Check(Op):
    """Fails the run unless every element of a bool tensor is true."""

    has_effect = True

    def __call__(self, ok: Value, problem: str) -> None:
        current().emit(self, [ok], problem=problem)

    def infer(self, ok: TensorType, *, problem: str) -> Sequence[TensorType]:
        common_dtype(self, [ok], {BOOL})
        return ()


class DefineSize(Op):
    """Names the value of an integer scalar, so that later shapes can use it. It fails outside 0..`bound`."""

    has_effect = True

    def __call__(self, count: Value, bound: Dim | None = None) -> Expr:
        size = current().new_symbol("n", high=bound)
        current().emit(self, [cast(reshape(count, ()), I64)], symbol=size, bound=bound)
        return size

    def infer(self, count: TensorType, *, symbol: Expr, bound: Dim | None) -> Sequence[TensorType]:
        _expect("the size", [count], [_COUNTER])
        return ()


class Branch(Op):
    """Runs one of two regions. Both take the operands after the condition."""

    has_regions = True

    def __call__(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Traces both functions, which may use outer values. Sizes that differ between them become data-dependent."""
        arms = [Builder(current()), Builder(current())]
        results = []
        for arm, function in zip(arms, (then, otherwise)):
            with arm:
                results.append(list(function()))
        return self.join(condition, arms, results)

    def join(self, condition: Value, arms: Sequence[Builder], results: Sequence[list[Value]]) -> list[Value]:
        """Makes the branch from two children of the open builder, and what each gives."""
        first, second = ([(value.rank, value.dtype) for value in values] for values in results)
        if first != second:
            types = [[value.type for value in values] for values in results]
            raise GraphError(f"the branches give {types[0]} and {types[1]}, which differ in rank or dtype")
        count = len(results[0])
        varying = self._equalize(arms, results)
        for arm, values in zip(arms, results):
            values[:] = [arm.local(value) for value in values]
        shared = list({**arms[0].captured, **arms[1].captured})
        for arm in arms:
            arm.captured = {value: arm.local(value) for value in shared}
        then_region, else_region = (arm.finish(values) for arm, values in zip(arms, results))
        flag = reshape(cast(condition, BOOL), ())
        outputs = list(current().emit(self, [flag, *shared], then=then_region, otherwise=else_region))
        shapes = [list(value.shape) for value in outputs[:count]]
        for (at, axis), size in zip(varying, outputs[count:]):
            shapes[at][axis] = define_size(size, shapes[at][axis])
        return [slice(value, [0] * value.rank, shape) for value, shape in zip(outputs, shapes)]

    @staticmethod
    def _equalize(arms: Sequence[Builder], results: Sequence[list[Value]]) -> list[tuple[int, int]]:
        """Pads results to common shapes, and appends each true size that this hides. Returns where those belong."""
        limits: dict[str, Dim] = {}
        for node in (node for arm in arms for node in arm.nodes if node.attrs.get("symbol") is not None):
            if (bound := node.attrs.get("bound", node.attrs.get("limit"))) is None:
                if any(node.attrs["symbol"].symbols & dims.symbols(n) for x in chain(*results) for n in x.shape):
                    raise UnsupportedError(
                        "a branch gives a result whose size depends on the data and has no bound",
                        remedy="Work out that size before the branch.",
                    )
            else:
                limits[str(node.attrs["symbol"])] = dims.upper_bound(bound, limits)
        varying = []
        for at, (a, b) in enumerate(list(zip(*results))):
            shape = [
                dims.maximum(dims.upper_bound(m, limits), dims.upper_bound(n, limits)) for m, n in zip(a.shape, b.shape)
            ]
            axes = [axis for axis in range(a.rank) if a.shape[axis] != b.shape[axis]]
            varying += [(at, axis) for axis in axes]
            for arm, values, value in zip(arms, results, (a, b)):
                with arm:
                    values[at] = relabel(pad(value, [(0, m - n) for m, n in zip(shape, value.shape)]), shape)
                    values += [scalar(value.shape[axis], I64) for axis in axes]
        return varying

    def infer(self, flag: TensorType, *shared: TensorType, then: Region, otherwise: Region) -> Sequence[TensorType]:
        _expect("the condition", [flag], [_FLAG])
        for region in (then, otherwise):
            _expect("a branch's parameters", _types(region.params), shared)
        _expect("the second branch's results", _types(otherwise.results), _types(then.results))
        return _types(then.results)


class Scan(Op):
    """A loop with a known number of steps.

    Operands: `carried` initial values, `scanned` sequences, then values that stay the same. The body takes the step's
    number, the carried values, one row of each sequence and the rest. It returns the next carried values, then rows
    that are stacked into the remaining results. With `reverse`, the steps run from the last row to the first.
    """

    has_regions = True

    def __call__(
        self,
        body: Callable[[Value, list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]],
        length: Dim,
        initial: Sequence[Value],
        sequences: Sequence[Value] = (),
        reverse: bool = False,
    ) -> tuple[list[Value], list[Value]]:
        """Traces `body(step, carried, rows) -> (carried, rows)`, and returns the final values and the stacks."""
        sequences = [relabel(x, (length, *x.shape[1:])) for x in sequences]
        with Builder(current()) as inner:
            step, carried = inner.parameter(_COUNTER), [inner.parameter(x.type) for x in initial]
            rows = [inner.parameter(TensorType(x.shape[1:], x.dtype)) for x in sequences]
            following, stacked = body(step, carried, rows)
            region = inner.finish([*_carry(following, initial), *stacked])
        attrs = {"length": length, "carried": len(initial), "scanned": len(sequences), "reverse": reverse}
        outputs = current().emit(self, [*initial, *sequences, *inner.captured], body=region, **attrs)
        return list(outputs[: len(initial)]), list(outputs[len(initial) :])

    def infer(
        self, *operands: TensorType, body: Region, length: Dim, carried: int, scanned: int, reverse: bool
    ) -> Sequence[TensorType]:
        params, results = _types(body.params), _types(body.results)
        sequences = _stacked(params[1 + carried : 1 + carried + scanned], length)
        _expect("a loop's operands", operands, [*params[1 : 1 + carried], *sequences, *params[1 + carried + scanned :]])
        _expect("the carried values", results[:carried], operands[:carried])
        return [*results[:carried], *_stacked(results[carried:], length)]

    def conditions(self, *operands: TensorType, length: Dim, **attrs: object) -> Sequence[Dim]:
        return (length,)


class While(Op):
    """A loop that runs while a flag holds, for at most `limit` steps if that is given.

    Operands: the first flag, `carried` initial values, then values that stay the same. The body takes the step's
    number and the operands after the flag. It returns the next flag, the next carried values, then rows to stack.
    The node defines `symbol` as the number of steps taken.
    """

    has_regions = True

    has_effect = True  # later shapes may use the symbol

    def __call__(
        self,
        body: Callable[[Value, list[Value]], tuple[Value, Sequence[Value], Sequence[Value]]],
        flag: Value,
        initial: Sequence[Value],
        limit: Dim | None = None,
    ) -> tuple[list[Value], list[Value]]:
        """Traces `body(step, carried) -> (flag, carried, rows)`, and returns the final values and the stacks."""
        with Builder(current()) as inner:
            again, following, stacked = body(inner.parameter(_COUNTER), [inner.parameter(x.type) for x in initial])
            region = inner.finish([reshape(cast(again, BOOL), ()), *_carry(following, initial), *stacked])
        attrs = {"carried": len(initial), "limit": limit, "symbol": current().new_symbol("steps", high=limit)}
        outputs = current().emit(self, [reshape(cast(flag, BOOL), ()), *initial, *inner.captured], body=region, **attrs)
        return list(outputs[: len(initial)]), list(outputs[len(initial) :])

    def infer(
        self, flag: TensorType, *operands: TensorType, body: Region, carried: int, limit: Dim | None, symbol: Expr
    ) -> Sequence[TensorType]:
        results = _types(body.results)
        _expect("a loop's operands", operands, _types(body.params)[1:])
        _expect("the flags and carried values", [flag, *results[: 1 + carried]], [_FLAG, _FLAG, *operands[:carried]])
        return [*results[1 : 1 + carried], *_stacked(results[1 + carried :], symbol)]


def _carry(following: Sequence[Value], initial: Sequence[Value]) -> list[Value]:
    try:
        return [relabel(new, old.shape) for new, old in zip(following, initial, strict=True)]
    except (GraphError, ValueError):
        raise UnsupportedError(
            f"a loop turns {_types(initial)} into {_types(following)}",
            remedy="Carry values whose shapes stay the same, and collect growing ones as stacked outputs.",
        ) from None


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _stacked(rows: Sequence[TensorType], length: Dim) -> list[TensorType]:
    return [TensorType((length, *row.shape), row.dtype) for row in rows]


def _expect(what: str, found: Sequence[TensorType], wanted: Sequence[TensorType]) -> None:
    if list(found) != list(wanted):
        raise GraphError(f"{what} should be {list(wanted)}, not {list(found)}")


check = Check("check")
define_size = DefineSize("define_size")
branch = Branch("branch")
scan = Scan("scan")
while_loop = While("while_loop")
