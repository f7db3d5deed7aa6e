"""A tiled kernel as Triton source. A term is computed when first needed, outside any loop that cannot change it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np

from graphweld.backends.cuda.codegen import arithmetic
from graphweld.backends.cuda.codegen.source import ENTROPY, INDEX, STATUS, Function, Shape, Source, Var
from graphweld.backends.cuda.schedule.specs import DOWN, Tile, Tiled, is_dot
from graphweld.fusion.formula import Store, Term
from graphweld.fusion.indices import unflatten
from graphweld.ir import Dim, DType, dims
from graphweld.ir.types import BOOL, F32, F64, FLOATS, I32, I64, U8, U64
from graphweld.ops.reductions import identity

_LONGEST_NARROW_SUM = 512  # terms that one lane adds in float32. More would lose digits that users can see
_LONGEST_NARROW_DOT = 1 << 13


def emit(kernel: Tiled, operands: int) -> Source:
    return _Emitter(kernel, operands).source()


class _Emitter:
    def __init__(self, kernel: Tiled, operands: int) -> None:
        self.kernel, self.formula, self.code = kernel, kernel.formula, Function(operands)
        self.terms, self.needs = kernel.formula.terms, kernel.formula.needs
        self.tiles = {tile.axis.name: tile for tile in kernel.tiles}
        self.picks = {term.detail: at for at, term in enumerate(self.terms) if term.op == "pick"}
        self.counters: dict[str, Dim] = {}  # of the axes in scope, in terms of their steps and lanes
        self.values: dict[int, Var] = {}
        self.levels: list[int] = []  # how many reductions must run one after another to give each term
        for term in self.terms:
            self.levels.append(max((self.levels[arg] for arg in term.args), default=0) + (term.op == "reduction"))

    def source(self) -> Source:
        kernel, code = self.kernel, self.code
        if kernel.needs_success:
            code.put(f"if tl.load({code.extra(STATUS)}) != 0:", "    return")
        spread = [tile for tile in kernel.tiles if tile.is_spread]
        programs = dims.product(counts := list(map(_steps, spread)))
        for tile, step in zip(spread, unflatten(code.program(programs), counts)):
            name = f"{tile.axis.name} step"
            code.symbols[name] = code.index(step)
            self._enter(tile, 0 if step == 0 else dims.symbol(name, 0, _steps(tile) - 1))
        for tile in kernel.tiles:
            if not tile.is_spread and _steps(tile) == 1:
                self._enter(tile, 0)
        self._stores()
        dots = sum(map(is_dot, self.terms))
        name = ("reduction" if self.formula.reductions else "loops", "product", "attention")[dots]
        return code.finish(name, programs, kernel.warps, kernel.stages)

    # Axes

    def _enter(self, tile: Tile, step: Dim, side: int | None = None) -> None:
        shape = (tile.size, 1) if (tile.side if side is None else side) == DOWN else (1, tile.size)
        lanes = self.code.lanes(f"{tile.axis.name} lane", shape) if tile.size > 1 else 0
        self.counters[tile.axis.name] = step * tile.size + lanes

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = dict(self.counters), dict(self.values)
        with self.code.scope():
            yield
        self.counters, self.values = outer

    @contextmanager
    def _loop(self, tile: Tile) -> Iterator[None]:
        with self._scope(), self.code.loop(f"{tile.axis.name} step", _steps(tile)) as step:
            self._enter(tile, step)
            yield

    def _hoist(self, numbers: Iterable[int]) -> None:
        """Computes as much of these terms as the axes in scope allow."""
        seen: set[int] = set()
        pending = list(numbers)
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                if self.needs[at] <= self.counters.keys():
                    self._value(at)
                else:
                    pending += self.terms[at].args[: 1 if is_dot(self.terms[at]) else None]

    def _shape(self, need: Iterable[str]) -> Shape:
        sides = [1, 1]
        for tile in map(self.tiles.__getitem__, need):
            sides[tile.side] = max(sides[tile.side], tile.size)
        return () if sides == [1, 1] else tuple(sides)

    def _placed(self, index: Dim) -> Dim:
        for name in sorted(dims.symbols(index) & self.picks.keys()):
            self._value(self.picks[name])
        return dims.substitute(index, self.counters)

    def _mask(self, need: Iterable[str], guards: Sequence[Dim] = ()) -> Var | None:
        """The lanes that lie within these axes, and for which the guards hold."""
        tiles = (self.tiles[name] for name in sorted(need))
        ends = (x.axis.extent - 1 - self.counters[x.axis.name] for x in tiles if x.axis.extent % x.size != 0)
        return self.code.holds([*ends, *map(self._placed, guards)])

    def _pointer(self, operand: int, offset: Dim, *like: Var | None) -> Var:
        index = self.code.index(self._placed(offset))
        return self.code.broadcast(self.code.let(f"p{operand} + {index}", U64, index), *filter(None, like))

    # Stores

    def _stores(self) -> None:
        def need(store: Store) -> frozenset[str]:
            names = dims.symbols(store.offset)
            picked = (self.needs[self.picks[name]] for name in names & self.picks.keys())
            return self.needs[store.term].union(names & self.tiles.keys(), *picked)

        def looped(store: Store) -> list[str]:
            return sorted((need(store) if store.kind == "set" else self.tiles.keys()) - self.counters.keys())

        for names, group in itertools.groupby(sorted(self.formula.stores, key=looped), looped):
            stores = list(group)
            if names:
                self._hoist(store.term for store in stores)
            with self._loop(self.tiles[names[0]]) if names else nullcontext():
                values = [self._value(store.term) for store in stores]
                loaded = {term.operand for term in self.terms if term.op == "load"}
                if any(store.operand in loaded for store in stores):  # another thread may yet have to read it
                    self.code.put("tl.debug_barrier()")
                for store, value in zip(stores, values):
                    self._store(store, value, need(store) if store.kind == "set" else self.tiles)

    def _store(self, store: Store, value: Var, need: Iterable[str]) -> None:
        code, term = self.code, self.terms[store.term]
        mask = self._mask(need, term.guards if term.op == "after" else ())
        pointer = self._pointer(store.operand, store.offset, mask, value)
        if store.kind != "set":
            pointer = code.broadcast(pointer, self._shape(need))
        masking = f", {code.broadcast(mask, pointer)}" if mask else ""
        if store.kind != "set" and all(tile.is_spread for tile in self.kernel.tiles):
            operation = "add" if store.kind == "sum" else store.kind
            code.put(f'tl.atomic_{operation}({pointer}, {code.broadcast(value, pointer)}{masking}, sem="relaxed")')
            return
        if store.kind != "set":
            old = self._loaded(pointer, mask, value.dtype)
            value = code.variable(self._combined(store.kind, old, value), value.dtype, pointer.shape)
        value = code.broadcast(code.cast(value, U8) if value.dtype == BOOL else value, pointer)
        code.put(f"tl.store({pointer}, {value}{masking})")

    def _loaded(self, pointer: Var, mask: Var | None, dtype: DType) -> Var:
        stored = U8 if dtype == BOOL else dtype
        masking = f", {self.code.broadcast(mask, pointer)}, {self.code.literal(0, stored)}" if mask else ""
        return self.code.cast(self.code.let(f"tl.load({pointer}{masking})", stored, pointer), dtype)

    # Terms

    def _value(self, at: int) -> Var:
        if at not in self.values:
            if self.terms[at].op == "reduction":
                self._reductions(at)
            else:
                self.values[at] = self._term(self.terms[at], self.needs[at])
        return self.values[at]

    def _term(self, term: Term, need: frozenset[str]) -> Var:
        code, dtype = self.code, term.dtype
        args = [self._value(arg) for arg in term.args[::-1]][::-1]  # "after" has its checks last
        match term.op:
            case "literal":
                return code.literal(np.frombuffer(term.detail, dtype)[0], dtype)
            case "index":
                return self._wide(term.offset)
            case "holds":
                return code.holds(list(map(self._placed, term.guards))) or code.literal(True, BOOL)
            case "load":
                mask = self._mask(need, term.guards)
                return self._loaded(self._pointer(term.operand, term.offset, mask), mask, dtype)
            case "pick":
                is_good = code.let(f"({args[0]} >= 0) & ({args[0]} < {self._wide(term.offset)})", BOOL, args[0])
                self._fail_unless(is_good, term, need)
                code.symbols[term.detail] = code.let(f"tl.where({is_good}, {args[0]}, 0).to({INDEX})", I64, args[0])
                return args[0]
            case "nonzero":
                self._fail_unless(code.cast(args[0], BOOL), term, need)
                return args[0]
            case "after":
                return args[0]
            case "entropy":
                bits = args[0] if args else code.let(arithmetic.bitcast(code.extra(ENTROPY), U64), U64)
                number = self._wide(term.offset + 1)
                return code.let(f"split_mix({bits}, {arithmetic.bitcast(number.name, U64)})", U64, bits, number)
            case "cast":
                return code.cast(args[0], dtype)
            case "convert":
                return code.let(f"{args[0]}.to({arithmetic.type_name(dtype)})", dtype, *args)
            case "bitcast":
                return code.let(arithmetic.bitcast(args[0].name, dtype), dtype, *args)
        return code.let(arithmetic.apply(term.op, args[-1].dtype, *map(str, args)), dtype, *args)

    def _wide(self, index: Dim) -> Var:
        narrow = self.code.index(self._placed(index))
        return self.code.let(f"{narrow}.to(tl.int64)", I64, narrow)

    def _fail_unless(self, is_good: Var, term: Term, need: frozenset[str]) -> None:
        """A fault's operand is its number. The kernel goes on, harmlessly, and the host finds the number later."""
        code = self.code
        if term.operand is not None:
            is_bad = code.both(self._mask(need, term.guards), code.let(f"{is_good} == 0", BOOL, is_good))
            assert is_bad
            status, number = (code.broadcast(Var(x, I64), is_bad) for x in (code.extra(STATUS), f"p{term.operand}"))
            code.put(f'tl.atomic_max({status}, {number}, {is_bad}, sem="relaxed")')

    # Reductions

    def _reductions(self, first: int) -> None:
        """Computes one, and in the same loop any others that can share it."""
        (axis,) = self.terms[first].detail.axes
        tile = self.tiles[axis.name]
        group = [
            at
            for at, term in enumerate(self.terms)
            if term.op == "reduction" and term.detail.axes == (axis,) and self.levels[at] == self.levels[first]
            if at not in self.values and self.needs[at] <= self.counters.keys()
        ]
        self._hoist(self.terms[at].args[0] for at in group)
        totals = [self._start(self.terms[at], self.needs[at], tile) for at in group]
        with nullcontext() if _steps(tile) == 1 else self._loop(tile):
            for at, total in zip(group, totals):
                self.code.put(f"{total} = {self._advanced(self.terms[at], total, tile)}")
        for at, total in zip(group, totals):
            term = self.terms[at]
            if tile.size > 1 and not is_dot(term):
                total = self.code.let(f"reduce({total}, {term.detail.kind!r})", total.dtype, (total.shape[0], 1))
            self.values[at] = self.code.cast(total, term.dtype)

    def _start(self, term: Term, need: frozenset[str], tile: Tile) -> Var:
        dtype, kind, length = term.dtype, term.detail.kind, tile.axis.extent
        if is_dot(term):
            is_long = self._is_exact(term) and isinstance(length, int) and length > _LONGEST_NARROW_DOT
            dtype, nothing, shape = F64 if is_long else dtype, 0, self._shape(need)
        else:
            is_long = kind == "sum" and dtype == F32 and not dims.proves(_LONGEST_NARROW_SUM * tile.size - length)
            # Never a scalar, since what it adds may be another reduction's column of one.
            nothing, shape = identity(kind, dtype), self._shape([*need, tile.axis.name]) or (1, 1)
            dtype = F64 if is_long else I32 if dtype not in FLOATS and dtype.itemsize < 4 else dtype
        return self.code.variable(arithmetic.literal(nothing, dtype, shape), dtype, shape)

    def _is_exact(self, dot: Term) -> bool:
        return self.terms[dot.args[0]].dtype == F32 and not self.kernel.has_tf32

    def _advanced(self, term: Term, total: Var, tile: Tile) -> str:
        """A reduction's total after one more tile."""
        code, kind = self.code, term.detail.kind
        if is_dot(term):
            return self._dot(term, total, tile)
        value = code.cast(self._value(term.args[0]), total.dtype)
        if mask := self._mask([tile.axis.name], term.guards):
            nothing = code.literal(identity(kind, term.dtype), total.dtype)
            value = code.let(f"tl.where({mask}, {value}, {nothing})", total.dtype, mask, value)
        return self._combined(kind, total, value)

    def _combined(self, kind: str, a: Var, b: Var) -> str:
        return arithmetic.apply(arithmetic.COMBINERS[kind], a.dtype, a.name, b.name)

    def _dot(self, term: Term, total: Var, tile: Tile) -> str:
        code, name, (rows, columns) = self.code, tile.axis.name, total.shape
        lhs = code.broadcast(self._factor(term.args[0], name), (rows, tile.size))
        with self._scope():  # in the rhs, the depth runs down
            self.values = {at: value for at, value in self.values.items() if name not in self.needs[at]}
            self._enter(tile, self.counters[name] // tile.size, DOWN)
            rhs = code.broadcast(self._factor(term.args[1], name), (tile.size, columns))
        dot = functools.partial("dot({}, {}, {}, {!r})".format, lhs, rhs)
        if not self._is_exact(term):
            return dot(total, "tf32")
        if dims.proves(_LONGEST_NARROW_DOT - tile.axis.extent):
            return dot(total, "ieee")
        # A deep sum stays accurate if each tile's starts from zero. Triton would undo that after a plain addition.
        part = code.cast(code.let(dot(arithmetic.literal(0, F32, total.shape), "ieee"), F32, total), total.dtype)
        return f"tl.fma({part}, {code.literal(1, total.dtype)}, {total})"

    def _factor(self, at: int, depth: str) -> Var:
        """A dot's operand, with zeros beyond the depth. A masked load has them already."""
        value, mask = self._value(at), self._mask([depth])
        while self.terms[at].op == "cast":
            (at,) = self.terms[at].args
        if mask is None or (self.terms[at].op == "load" and depth in self.needs[at]):
            return value
        return self.code.let(
            f"tl.where({mask}, {value}, {self.code.literal(0, value.dtype)})", value.dtype, mask, value
        )


def _steps(tile: Tile) -> Dim:
    return dims.ceil_div(tile.axis.extent, tile.size)
