"""Where the boxes go. Graphviz places them, and blocks that repeat are shown once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from graphweld.errors import UnsupportedError

WIDTH, MARGIN = 264, 24  # pixels
_POINTS_PER_INCH = 72
_GAP = 30
_LONGEST_BLOCK = 64
_PIECE = 200  # Graphviz's time grows faster than a graph's size, so a long one is laid out in pieces


class Repeat(NamedTuple):
    start: int
    length: int
    times: int


def find_repeats(signatures: Sequence[Hashable]) -> list[Repeat]:
    """Cuts a sequence into blocks, each of which stands there some number of times in a row."""
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
    repeats, at = [], 0
    while at < len(codes):
        best = Repeat(at, 1, 1)
        for length in range(1, _LONGEST_BLOCK + 1):
            block, times = codes[at : at + length], 1
            while codes[at + times * length : at + (times + 1) * length] == block:
                times += 1
            if length * (times - 1) > best.length * (best.times - 1):
                best = Repeat(at, length, times)
        repeats.append(best)
        at += best.length * best.times
    return repeats


def lay_out(repeats: Sequence[Repeat], heights: Sequence[int], inputs: Sequence[Sequence[int]]) -> dict[str, Any]:
    """A view of the kernels. Each of its boxes stands for one kernel in every repetition of a block."""
    boxes: list[dict[str, Any]] = [
        {"members": list(range(start + at, start + length * times, length)), "height": heights[start + at]}
        for start, length, times in repeats
        for at in range(length)
    ]
    shown = {member: at for at, box in enumerate(boxes) for member in box["members"]}
    pairs = sorted({(shown[source], shown[target]) for target, sources in enumerate(inputs) for source in sources})
    edges = {pair: list[list[int]]() for pair in pairs if pair[0] < pair[1]}
    top = MARGIN
    for first in range(0, len(boxes), _PIECE):
        top += _place(boxes, edges, range(first, min(first + _PIECE, len(boxes))), top) + _GAP
    firsts = itertools.accumulate((repeat.length for repeat in repeats), initial=0)
    return {
        "boxes": boxes,
        "edges": [{"from": source, "to": target, "points": points} for (source, target), points in edges.items()],
        "blocks": [[first, repeat.length, repeat.times] for first, repeat in zip(firsts, repeats) if repeat.times > 1],
        "width": max((box["x"] for box in boxes), default=0) + WIDTH + 3 * MARGIN,
        "height": top + MARGIN,
    }


def _place(boxes: Sequence[dict[str, Any]], edges: dict[tuple[int, int], Any], piece: range, top: int) -> int:
    """Gives some boxes their corners, and the edges among them their curves. Returns the piece's height."""
    try:
        import pygraphviz
    except ImportError:
        raise UnsupportedError("a page needs Graphviz", remedy="Run `pip install 'graphweld[report]'`.") from None

    # Graphviz sees numbers alone, never a model's text.
    graph = pygraphviz.AGraph(directed=True, ranksep=_GAP / _POINTS_PER_INCH, nslimit=4, mclimit=0.5)
    graph.node_attr.update(shape="box", fixedsize=True, label="", width=WIDTH / _POINTS_PER_INCH)
    for at in piece:
        graph.add_node(at, height=boxes[at]["height"] / _POINTS_PER_INCH)
    inside = [pair for pair in edges if pair[0] in piece and pair[1] in piece]
    graph.add_edges_from(inside, arrowhead="none")
    # Kernels run in order, and showing them so keeps a block together and the page narrow.
    graph.add_edges_from([pair for pair in itertools.pairwise(piece) if pair not in edges], style="invis")
    graph.layout("dot")
    height = round(float(graph.graph_attr["bb"].split(",")[3]))

    def point(text: str) -> list[int]:
        x, y = map(float, text.split(","))
        return [round(x) + MARGIN, top + height - round(y)]

    for at in piece:
        x, y = point(graph.get_node(at).attr["pos"])
        boxes[at].update(x=x - WIDTH // 2, y=y - boxes[at]["height"] // 2)
    for pair in inside:
        edges[pair] = [point(text) for text in (graph.get_edge(*pair).attr["pos"] or "").split()]
    return height
