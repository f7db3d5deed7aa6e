"""Scheduling a lowered graph: one walk over its nodes that gives each sink a home and a kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphweld import ops
from graphweld.backends.cpu.machine import Machine
from graphweld.backends.cpu.schedule.gemm import reserve_panels, schedule_product
from graphweld.backends.cpu.schedule.layouts import choose_layouts
from graphweld.backends.cpu.schedule.nests import plan_nest
from graphweld.backends.cpu.schedule.tile_fusion import form_chains
from graphweld.fusion.buffers import Buffer, Placement, dense_strides, new_placement, with_whole_lines
from graphweld.fusion.faults import Fault
from graphweld.fusion.formula import Store
from graphweld.fusion.fuser import Fuser, axes_for
from graphweld.fusion.groups import Group
from graphweld.fusion.indices import note_batches, typical
from graphweld.fusion.kinds import OPAQUE, is_product
from graphweld.fusion.magnitudes import variable_sizes
from graphweld.fusion.materialization import choose_sinks
from graphweld.fusion.steps import Branch, Check, Define, Launch, Loop, Opaque, Plan, Require, bodies, buffers_of
from graphweld.fusion.tracing import Scene
from graphweld.interpreter import CHECK_REMEDY, SIZE_PROBLEM
from graphweld.ir import Dim, Graph, Node, Region, Value, dims
from graphweld.passes.expansion import expand

_LONG_ROW = 64
_OWN_RULES = (ops.entropy, ops.scatter, ops.require, ops.check, ops.define_size, ops.branch, ops.scan, ops.while_loop)


def schedule(graph: Graph, machine: Machine) -> Plan:
    body, count = expand(graph.body), len(graph.output_names)
    plan = Plan([value.type for value in body.params], [value.type for value in body.results[:count]])
    plan.sizes = variable_sizes(body)
    note_batches(plan.inputs)
    planner = _Planner(plan, machine)
    homes = planner.scene.homes
    homes |= {param: new_placement(param.type, tensor=at) for at, param in enumerate(body.params)}
    targets = []
    for at, type in enumerate(plan.outputs):
        is_late = any(not dims.symbols(size) <= planner.given_symbols for size in type.shape)
        targets.append(new_placement(type, tensor=None if is_late else len(body.params) + at))
        if is_late:
            targets[-1].buffer.is_pinned, plan.late[at] = True, targets[-1].buffer
    written = [homes[body.params[graph.input_names.index(name)]] for name in graph.written]
    plan.steps = _finish(planner.region(body, targets, written), machine)
    form_chains(plan.steps, machine)
    return plan


def _folds_long_rows(reduce: Node) -> bool:
    (x,) = reduce.inputs
    is_made_here = x.node is not None and (x.node.op is ops.matmul or isinstance(x.node.op, ops.Elementwise))
    return is_made_here and reduce.attrs["axes"] == (x.rank - 1,) and x.rank > 2 and typical(x.shape[-1]) >= _LONG_ROW


def _only_appends(loop: Node, at: int) -> bool:
    """Whether all that a loop does to a carried value is to append to it."""
    if loop.op is not ops.scan:
        return False
    old, new = loop.attrs["body"].params[1 + at], loop.attrs["body"].results[at]
    if inner := new.made_by(ops.scan):
        place = inner.outputs.index(new)
        return place < inner.attrs["carried"] and inner.inputs[place] is old and _only_appends(inner, place)
    last = new.made_by(ops.scatter)
    return last is not None and last.attrs["kind"] == "append" and last.inputs[0] is old


def _finish(steps: Sequence[Any], machine: Machine) -> list[Any]:
    """Turns groups into launches, from the last to the first, so that each knows which of its results are read."""
    read_later: set[Buffer] = set()
    plan = functools.cache(plan_nest)  # repeated layers have equal formulas

    def backwards(steps: Sequence[Any]) -> Iterator[Any]:
        for step in reversed(steps):
            for body in bodies(step):
                body[:] = reversed([*backwards(body)])
            if step := step.finish(read_later, machine, plan) if isinstance(step, Group) else step:
                read_later.update(buffers_of(step))
                yield step

    return [*backwards(steps)][::-1]


class _Planner:
    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine = plan, machine
        self.given_symbols = {name for type in plan.inputs for size in type.shape for name in dims.symbols(size)}
        self.scene = Scene()
        self.fuser = Fuser(self.scene)
        self._wanted: dict[Value, Placement] = {}  # where a region's results must end up
        self._before_loop: list[Any] | None = None  # the steps around this region, if it is a loop's body
        self._counters: list[Dim] = []  # of the loops around this region
        self._folded: set[Value] = set()  # the values whose rows are long, and read in several passes
        self._depth = 0
        self._numbers = itertools.count()

    def region(self, region: Region, targets: Sequence[Placement], written: Sequence[Placement] = ()) -> list[Any]:
        """The steps that leave the results in `targets`, and any further ones in the inputs that are `written`."""
        scene, fuser = self.scene, self.fuser
        outer = fuser.steps, fuser.barrier
        fuser.steps, fuser.barrier = [], fuser.now()
        captured = {param: scene.layouts[scene.captured[param]] for param in region.params if param in scene.captured}
        scene.layouts |= choose_layouts(region, captured)
        self._wanted |= zip(region.results, targets)
        updates = region.results[len(targets) :]
        sinks = choose_sinks(region, updates)
        for node in region.nodes:
            if node.op is ops.reduce and _folds_long_rows(node):
                self._folded.add(node.inputs[0])
            if node.op is ops.matmul and is_product(node):
                reserve_panels(node, scene, self.machine)
        for node in region.nodes:
            if node.op in _OWN_RULES or (node.op is ops.concat and node.output in sinks):
                getattr(self, f"_{node.op}")(node)
            elif node.op in OPAQUE:
                self._opaque(node)
            elif node.output in sinks:
                self._compute(node)
        for value, target in zip(region.results, targets):
            if scene.homes.get(value) != target:
                fuser.write(value, target)
        if pending := [(value, target) for value, target in zip(updates, written) if scene.homes.get(value) != target]:
            fuser.overwrite([(self._detached(value), target) for value, target in pending])
        steps = fuser.steps
        fuser.steps, fuser.barrier = outer
        return steps

    def _detached(self, value: Value) -> Value:
        """A value that stays what it is while inputs are overwritten."""
        if value.node and value in self.scene.homes:
            return value
        copy, home = Value(value.type), new_placement(value.type)
        self.fuser.write(value, home)
        self.fuser.settle(copy, home)
        return copy

    def _home(self, value: Value) -> Placement:
        """A place for a sink: where it must end up anyway, if that is contiguous along the axis that it likes."""
        own, wanted = new_placement(value.type, self.scene.layouts[value].order), self._wanted.get(value)
        if value in self._folded and own.strides == dense_strides(value.shape):
            own = with_whole_lines(value.type)
        return wanted if wanted and all((a == 1) == (b == 1) for a, b in zip(wanted.strides, own.strides)) else own

    def _add(self, step: Any, results: Mapping[Value, Placement] = {}, *, is_barrier: bool = False) -> None:
        self.fuser.steps.append(step)
        for value, home in results.items():
            self.fuser.settle(value, home)
        if is_barrier:
            self.fuser.barrier, self._before_loop = self.fuser.now(), None

    # Kernels

    def _compute(self, node: Node) -> None:
        value, home = node.output, self._home(node.output)
        if is_product(node) and value.type.size != 0:
            part, index = point = schedule_product(node, self.fuser, self.machine, self._before_loop)
            part.stores.append(Store(home.buffer, home.at(index), part.tracer.read(value, index)))
            self.fuser.settle(value, home, point)
        else:
            self.fuser.settle(value, home, self.fuser.write(value, home))

    def _entropy(self, node: Node) -> None:
        self.scene.draws[node] = (next(self._numbers), *self._counters)

    def _concat(self, node: Node) -> None:
        """Each piece is written straight into its place, often by the kernel that makes it."""
        home, axis = self._home(node.output), node.attrs["axis"]
        piece = home
        for value in node.inputs:
            self.fuser.write(value, piece)
            piece = piece._replace(offset=piece.offset + value.shape[axis] * home.strides[axis])
        self.fuser.settle(node.output, home)

    def _scatter(self, node: Node) -> None:
        (x, updates, *indices), kind = node.inputs, node.attrs["kind"]
        if kind == "append" and x.node is None and x in self.scene.homes:
            home = self.scene.homes[x]
        else:
            self.fuser.write(x, home := self._home(node.output))
        if updates.type.size != 0:
            axes, index = axes_for(updates.shape)
            part = self.fuser.start(ordered=indices[0].rank, is_serial=True, nodes={node: None}).add_part(axes)
            target, checks = part.tracer.pick(node, indices, index, ())
            term = part.tracer.add("after", x.dtype, part.tracer.read(updates, index), *checks)
            part.stores.append(Store(home.buffer, home.at(target), term, "set" if kind == "append" else kind))
            for size in x.shape[: len(indices)]:
                if not dims.proves(size - 1):  # there is no element to stand in for a bad index
                    fault = Fault(ops.indexing.INDEX_PROBLEM, node.origin, ops.indexing.INDEX_REMEDY)
                    self.fuser.steps.insert(-1, Require(dims.maximum(size - 1, -updates.type.size), fault))
        self.fuser.settle(node.output, home)

    def _opaque(self, node: Node) -> None:
        homes = {value: self._home(value) for value in node.outputs}
        operands = [place.address for place in (*map(self.fuser.dense, node.inputs), *homes.values())]
        kernel = Opaque(node.op, tuple(value.type for value in node.inputs), tuple(node.attrs.items()))
        self._add(Launch(kernel, operands, [node]), homes)

    # Checks and sizes

    def _require(self, node: Node) -> None:
        condition = node.attrs["condition"]
        step = Require(
            condition, Fault(node.attrs["problem"], node.origin, symbols=tuple(sorted(dims.symbols(condition))))
        )
        if not self._depth and dims.symbols(condition) <= self.given_symbols:
            self.plan.requirements.append(step)
        else:
            self._add(step, is_barrier=True)

    def _check(self, node: Node) -> None:
        self._add(
            Check(self.fuser.dense(node.inputs[0]).address, Fault(node.attrs["problem"], node.origin, CHECK_REMEDY))
        )

    def _define_size(self, node: Node) -> None:
        count, fault = self.fuser.dense(node.inputs[0]).address, Fault(SIZE_PROBLEM, node.origin, CHECK_REMEDY)
        (name,) = dims.symbols(node.attrs["symbol"])
        self._add(Define(name, count, node.attrs["bound"], fault), is_barrier=True)

    # Control flow

    def _nested(self, region: Region, targets: Sequence[Placement], counter: Dim | None = None) -> list[Any]:
        outer = self._before_loop, self._counters
        if counter is not None:
            self._counters = [*self._counters, counter]
        self._before_loop = None if counter is None else self.fuser.steps
        self._depth += 1
        steps = self.region(region, targets)
        self._depth -= 1
        self._before_loop, self._counters = outer
        return steps

    def _branch(self, node: Node) -> None:
        flag, homes = self.fuser.dense(node.inputs[0]).address, {value: self._home(value) for value in node.outputs}
        arms = []
        for region in (node.attrs["then"], node.attrs["otherwise"]):
            self.scene.captured |= zip(region.params, node.inputs[1:])
            arms.append(self._nested(region, list(homes.values())))
        self._add(Branch(flag, *arms), homes)

    def _scan(self, node: Node) -> None:
        length, carried, scanned = node.attrs["length"], node.attrs["carried"], node.attrs["scanned"]
        name = f"·step{next(self._numbers)}"
        count = dims.symbol(name, 0, length - 1)
        row = length - 1 - count if node.attrs["reverse"] else count
        params = node.attrs["body"].params[1 + carried :]
        self.scene.rows |= {param: (value, row) for param, value in zip(params[:scanned], node.inputs[carried:])}
        self._loop(
            node, Loop(name, length, []), node.inputs[:carried], node.inputs[carried + scanned :], count, row, length
        )

    def _while_loop(self, node: Node) -> None:
        carried, total = node.attrs["carried"], node.attrs["symbol"]
        flag = new_placement(node.inputs[0].type)
        flag.buffer.is_pinned = True
        self.fuser.write(node.inputs[0], flag)
        (name,) = dims.symbols(total)
        loop = Loop(name, node.attrs["limit"], [], flag.address, len(node.outputs) > carried)
        self._loop(node, loop, node.inputs[1 : 1 + carried], node.inputs[1 + carried :], total, total, total)

    def _loop(
        self,
        node: Node,
        loop: Loop,
        initial: Sequence[Value],
        captured: Sequence[Value],
        count: Dim,
        row: Dim,
        total: Dim,
    ) -> None:
        """A carried value has two places, and each step reads the one and writes the other, unless it appends."""
        body, scene = node.attrs["body"], self.scene
        pairs = [Buffer(value.dtype, 2 * value.type.size, is_pinned=True) for value in initial]

        def state(step: Dim) -> list[Placement]:
            return [
                scene.homes[x]
                if x.node is None and x in scene.homes and _only_appends(node, at)
                else Placement(pair, step % 2 * x.type.size, dense_strides(x.shape))
                for at, (pair, x) in enumerate(zip(pairs, initial))
            ]

        for value, target in zip(initial, state(0)):
            if scene.homes.get(value) != target:
                self.fuser.write(value, target)
        scene.counters[body.params[0]] = row
        scene.homes |= zip(body.params[1:], state(count))
        scene.captured |= zip(reversed(body.params), reversed(captured))
        stacks = [self._home(value) for value in node.outputs[len(initial) :]]
        for stack in stacks:
            stack.buffer.is_pinned = True
        rows = [Placement(stack.buffer, stack.offset + row * stack.strides[0], stack.strides[1:]) for stack in stacks]
        flags = [Placement(*loop.flag, ())] if loop.flag else []
        loop.body = self._nested(body, [*flags, *state(count + 1), *rows], count)
        self._add(loop, dict(zip(node.outputs, [*state(total), *stacks])), is_barrier=bool(loop.flag))
