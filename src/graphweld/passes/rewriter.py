"""The pattern rewriter: it copies a region, and offers each new node to the rules for its operation.

A rule gets a node whose operands are already rewritten. It builds something else with the usual operations and
returns that, or returns None. What it builds meets the rules in turn, so one copy does nearly all there is to do.
A rewrite that must know a value's users is found beforehand, as one rule for each node that it changes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from graphweld import ops
from graphweld.constants import is_large
from graphweld.ir import Builder, Node, Op, Region, TensorType, Value, current
from graphweld.passes.cse import identity

Rule: TypeAlias = Callable[[Node], Value | Sequence[Value] | None]
Rewrites: TypeAlias = dict[Node, Rule]

# How deeply rules may set off further rules. Without a limit, a rule that walks up a chain would recurse on its length.
_NESTING = 24


class Rules:
    """Rules in the order in which they are tried, each for some operations or classes of operation."""

    def __init__(self, *parts: Rules) -> None:
        self._entries: list[tuple[tuple[Op | type[Op], ...], Rule]] = [e for part in parts for e in part._entries]
        self._by_op: dict[Op, list[Rule]] = {}

    def on(self, *subjects: Op | type[Op]) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self._entries.append((subjects, rule))
            return rule

        return register

    def __getitem__(self, op: Op) -> list[Rule]:
        if op not in self._by_op:
            kinds = {op, *type(op).__mro__}
            self._by_op[op] = [rule for subjects, rule in self._entries if not kinds.isdisjoint(subjects)]
        return self._by_op[op]


def rewrite(region: Region, rules: Rules, rewrites: Rewrites | None = None, *, consume: bool = False) -> Region:
    """A copy of `region` and its nested regions, rewritten, with equal nodes merged and dead ones gone.

    With `consume`, the original gives up its large constants as they are copied, and must not be used again.
    """
    with _Rewriter(rules, rewrites or {}, consume) as rewriter:
        return rewriter.finish(rewriter.copy(region, [rewriter.parameter(param.type) for param in region.params]))


def nested(types: Sequence[TensorType], build: Callable[[list[Value]], Sequence[Value]]) -> Region:
    """For a rule: the region that `build` makes from parameters of these types, under the rules now in force."""
    outer = current()
    assert isinstance(outer, _Rewriter)
    with _Rewriter(outer.rules, {}, consume=False) as inner:
        inner.origin = outer.origin
        return inner.finish(build([inner.parameter(type) for type in types]))


class _Rewriter(Builder):
    def __init__(self, rules: Rules, rewrites: Rewrites, consume: bool) -> None:
        super().__init__()
        self.rules, self._rewrites, self._consume = rules, rewrites, consume
        self._seen: dict[Hashable, tuple[Value, ...]] = {}
        self._used: set[Value] = set()
        self._depth = 0

    def copy(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        translated = dict(zip(region.params, arguments, strict=True))
        uses = region.use_counts()
        awaited: Counter[Value] = Counter()  # for each new value, the uses that have yet to be copied
        for node in region.nodes:
            self.origin = node.origin
            inputs = [translated[value] for value in node.inputs]
            for old, new in zip(node.outputs, self._copy_node(node, inputs), strict=True):
                assert old.type == new.type, f"a rewrite of {node.op} turned {old.type} into {new.type}"
                translated[old] = new
                awaited[new] += uses[old]
            for value in inputs:
                awaited[value] -= 1
                if not awaited[value] and value not in self._used and value.node and _holds_large_array(value.node):
                    _release(value.node)
            if self._consume and _holds_large_array(node):
                _release(node)
        return [translated[value] for value in region.results]

    def emit(self, op: Op, inputs: Sequence[Value], /, **attrs: Any) -> tuple[Value, ...]:
        super().emit(op, inputs, **attrs)
        return self._offer(self.nodes.pop())

    def finish(self, results: Sequence[Value]) -> Region:
        live, kept = set(results), []
        for node in reversed(self.nodes):
            # A missing constant stays even if it is unused, so that the same names can be bound as before.
            if not live.isdisjoint(node.outputs) or node.op is ops.missing or node.has_effect:
                kept.append(node)
                live.update(node.inputs)
            elif _holds_large_array(node):
                _release(node)
        return Region(tuple(self.params), tuple(reversed(kept)), tuple(results))

    def _copy_node(self, old: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if old.op is ops.require:
            self.require(**old.attrs)
            return ()
        attrs = old.attrs
        if regions := old.regions:
            inner = {key: rewrite(r, self.rules, self._rewrites, consume=self._consume) for key, r in regions.items()}
            attrs = {**attrs, **inner}
        node = Node(old.op, inputs, attrs, [value.type for value in old.outputs], old.origin)
        self._own.update(node.outputs)
        results = _as_tuple(self._rewrites.pop(old)(node)) if old in self._rewrites else None
        return self._offer(node) if results is None else results

    def _offer(self, node: Node) -> tuple[Value, ...]:
        """What stands for `node`: an earlier equal, a rule's replacement, or the node itself, now added."""
        key = identity(node)
        results = self._seen.get(key)
        if results is not None and not any(map(_is_released, results)):
            return results
        results = self._apply_rules(node)
        if results is None:
            results = node.outputs
            self.nodes.append(node)
            self._used.update(node.inputs)
        if key is not None:
            self._seen[key] = results
        return results

    def _apply_rules(self, node: Node) -> tuple[Value, ...] | None:
        if self._depth == _NESTING:
            return None
        self._depth += 1
        try:
            for rule in self.rules[node.op]:
                if (results := rule(node)) is not None:
                    return _as_tuple(results)
            return None
        finally:
            self._depth -= 1


def _as_tuple(results: Value | Sequence[Value] | None) -> tuple[Value, ...] | None:
    return None if results is None else (results,) if isinstance(results, Value) else tuple(results)


def _holds_large_array(node: Node) -> bool:
    return node.op is ops.constant and "value" in node.attrs and is_large(node.attrs["value"])


def _release(node: Node) -> None:
    """Frees a dead constant's array now. Nodes and values form cycles, which the collector frees too late."""
    node.attrs = {}


def _is_released(value: Value) -> bool:
    return (node := value.made_by(ops.constant)) is not None and not node.attrs
