"""Shrinking a graph while it still fails.

Delta debugging looks for a small set of nodes that fails alone. A loop or a branch among them is then opened, and the
search starts again on what was inside.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from graphweld import ops
from graphweld.errors import InputError
from graphweld.explain.region_reduction import Branch, Loop
from graphweld.explain.subgraphs import Case, SubgraphExtractor, computes
from graphweld.ir import Node, Region

Item = TypeVar("Item")
Test = Callable[[Case | None], bool]

_FEW_STEPS = 4  # that are tried unrolled


def reduce_case(case: Case, fails: Callable[[Case], bool], progress: Callable[[int], None] = lambda _: None) -> Case:
    """A case that still fails, and would not without any one of its nodes. `progress` hears how many are left."""
    latest = case

    def attempt(candidate: Case | None) -> bool:
        nonlocal latest
        if not (candidate and fails(candidate)):
            return False
        latest = candidate
        progress(len(candidate.all_nodes))
        return True

    extractor = SubgraphExtractor(case)
    if not attempt(extractor.cut(case.nodes)):
        raise InputError(
            "the failure goes away when the sizes are fixed and written inputs become outputs",
            remedy="Reduce this one by hand, with --output.",
        )
    _drop_nodes(extractor, case.nodes, attempt)
    while any(_open(latest, node, attempt) for node in latest.nodes):
        _drop_nodes(SubgraphExtractor(latest), latest.nodes, attempt)
    return latest


def _drop_nodes(extractor: SubgraphExtractor, nodes: Sequence[Node], attempt: Test) -> None:
    kept = _minimize(nodes, lambda nodes: attempt(extractor.cut(nodes)))
    _minimize(extractor.exposed(kept), lambda outputs: attempt(extractor.cut(kept, outputs)))


def _open(case: Case, node: Node, attempt: Test) -> bool:
    """Whether the case still fails with something simpler in a loop's or a branch's place."""
    if isinstance(node.op, ops.Recurrent):
        return attempt(Case(case.graph.with_body(ops.with_explicit_loops(case.graph.body, [node])), case.inputs))
    if not node.regions:
        return False
    if node.op is ops.branch:
        branch = Branch(case, node)
        return any(attempt(branch.inlined(arm)) for arm in branch.arms) or any(
            _thin(arm, functools.partial(branch.thinned, arm), attempt) for arm in branch.arms
        )
    loop = Loop(case, node)
    return bool(loop.steps) and (
        any(map(attempt, _fewer_steps(loop)))
        or _thin(loop.body, functools.partial(loop.shortened, loop.steps), attempt)
    )


def _thin(body: Region, keeping: Callable[[Sequence[Node]], Case | None], attempt: Test) -> bool:
    """For a failure that needs the loop or the branch itself, but perhaps little of what is in it."""
    nodes = [node for node in body.nodes if computes(node)]
    return len(_minimize(nodes, lambda kept: attempt(keeping(kept)))) < len(nodes)


def _fewer_steps(loop: Loop) -> Iterator[Case | None]:
    steps, count = loop.steps, len(loop.steps)
    yield loop.unrolled(steps[:1])
    if count > 1:
        half = (count + 1) // 2
        for start in dict.fromkeys([0, count - half, half // 2]):  # the middle is for steps that fail only together
            yield (loop.unrolled if half == 1 else loop.shortened)(steps[start : start + half])
    if 1 < count <= _FEW_STEPS:
        yield loop.unrolled(steps)


def _minimize(items: Sequence[Item], fails: Callable[[Sequence[Item]], bool]) -> Sequence[Item]:
    pieces = 2
    while len(items) > 1:
        pieces = min(pieces, len(items))
        if smaller := next(filter(fails, _parts(items, pieces)), None):
            items, pieces = smaller, 2 if len(smaller) * 2 <= len(items) + 1 else max(pieces - 1, 2)
        elif pieces == len(items):
            break
        else:
            pieces *= 2
    return items


def _parts(items: Sequence[Item], pieces: int) -> Iterator[Sequence[Item]]:
    spans = [(at * len(items) // pieces, (at + 1) * len(items) // pieces) for at in range(pieces)]
    yield from (items[start:stop] for start, stop in spans)
    if pieces > 2:
        yield from ([*items[:start], *items[stop:]] for start, stop in spans)
